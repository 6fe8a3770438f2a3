# pragma version 0.4.3
# pragma evm-version cancun
"""
@title One federated-learning task
@notice It holds the publisher's escrow, takes trainers' uploads, and pays what a quorum of the
        committee settles. Always: escrow = paid + claimable + refunded + remaining.
"""

from . import shared


interface Meta:
    def epoch() -> uint256: view
    def isPublisher(account: address) -> bool: view
    def isTrainer(account: address) -> bool: view
    def getReputation(trainer: address, publisher: address, alpha: int256) -> shared.Reputation: view
    def hasQuorum(epoch: uint256, digest: bytes32, signatures: Bytes[shared.MAX_SIGNATURES_BYTES]) -> bool: view
    def recordModel(round: uint256, model: shared.Cid): nonpayable


# Kept in one slot, since a settlement writes one for every trainer.
struct Account:
    claimable: uint256  # 88 bits
    bid: uint256  # 80 bits
    score: int256  # 32 bits
    # The first round for which it is on the roster; 0 if it has left or dropped off.
    since: uint256  # 16 bits
    lastUpload: uint256  # 16 bits
    lastScored: uint256  # 16 bits
    # Whether `roster` has an entry for it. Leavers keep theirs until the next round opens.
    listed: bool


struct Upload:
    trainer: address
    update: shared.Cid
    bid: uint256
    direct: int256
    combined: int256


struct Award:
    trainer: address
    score: int256
    payment: uint256


struct Status:
    blockNumber: uint256
    timestamp: uint256
    epoch: uint256
    phase: uint256
    round: uint256
    lastRound: uint256
    closesAt: uint256
    uploadCount: uint256
    uploadsDigest: bytes32
    model: shared.Cid
    verdict: shared.Cid


event Joined:
    trainer: indexed(address)


event Left:
    trainer: indexed(address)


event Uploaded:
    round: indexed(uint256)
    upload: Upload


event RoundSettled:
    round: indexed(uint256)
    model: shared.Cid
    verdict: shared.Cid
    spent: uint256


event Stopped:
    lastRound: uint256


event Claimed:
    trainer: indexed(address)
    amount: uint256


event Refunded:
    amount: uint256


WAITING: constant(uint256) = 0
UPLOADING: constant(uint256) = 1
CLOSED: constant(uint256) = 2
ENDED: constant(uint256) = 3

MAX_TRAINERS: constant(uint256) = 256
MAX_ROUNDS: constant(uint256) = 10_000
MAX_WINDOW_SECONDS: constant(uint256) = 30 * 86400
MISSED_ROUNDS: constant(uint256) = 2
SETTLEMENT_TYPE: constant(bytes32) = keccak256(
    "Settlement(uint256 epoch,uint256 round,bytes32 uploads,bytes32 previousModel,bytes32 model,bytes32 verdict,bytes32 awards)"
)

meta: public(immutable(Meta))
publisher: public(immutable(address))
graceSeconds: public(immutable(uint256))
settings: immutable(shared.Settings)

# The round in progress or awaited. The task has ended once it is past `lastRound`.
round: uint256
lastRound: uint256
# When this round's uploads close; 0 until it opens.
closesAt: uint256
# How many uploads make this round complete: its roster, less those who left without uploading.
expected: uint256
# Whether `roster` may have entries of trainers who have left or stayed away.
sweepDue: bool
roster: DynArray[address, MAX_TRAINERS]
accounts: HashMap[address, uint256]

# Two slots for an upload, reused in every round: the CID's digest, and the rest but the bid.
uploads: DynArray[uint256[2], MAX_TRAINERS]
uploadsDigest: bytes32
model: shared.Cid
verdict: shared.Cid

participants: HashMap[uint256, address]
participantCount: uint256
scoredTrainers: uint256
unscoredRounds: uint256

remaining: uint256
paid: uint256
refunded: uint256


@deploy
@payable
def __init__(owner: address, grace: uint256, chosen: shared.Settings):
    assert chosen.rounds >= 1 and chosen.rounds <= MAX_ROUNDS, "rounds out of range"
    assert msg.value == chosen.rounds * chosen.budget, "the escrow must be rounds times budget"
    assert msg.value < 2**88, "escrow too large"
    assert chosen.bidCap >= 1 and chosen.bidCap <= min(chosen.budget, 2**80 - 1), "bid cap out of range"
    assert chosen.firstRoster >= 1 and chosen.firstRoster <= MAX_TRAINERS, "roster out of range"
    assert min(chosen.uploadSeconds, chosen.publishSeconds) >= 1, "window too short"
    assert max(chosen.uploadSeconds, chosen.publishSeconds) <= MAX_WINDOW_SECONDS, "window too long"
    assert abs(chosen.scoreFloor) <= shared.ONE, "score floor out of range"
    assert abs(chosen.reputationThreshold) <= shared.ONE, "threshold out of range"
    assert chosen.alpha >= 0 and chosen.alpha <= shared.ONE, "alpha out of range"
    assert shared._is_cid(chosen.initialModel), "not a CID"
    meta = Meta(msg.sender)
    publisher = owner
    graceSeconds = grace
    settings = chosen
    self.round = 1
    self.lastRound = chosen.rounds
    self.model = chosen.initialModel
    self.remaining = msg.value


# Trainers


@external
def join():
    """
    @notice Get on the roster of every round that has not opened yet.
    """
    first: uint256 = self.round
    if self.closesAt != 0:
        first += 1
    assert first <= self.lastRound, "no round is left to join"
    self._vet(msg.sender)
    account: Account = self._load(msg.sender)
    assert account.since == 0, "already joined"
    if not account.listed:
        assert len(self.roster) < MAX_TRAINERS, "the roster is full"
        self.roster.append(msg.sender)
    account.since = first
    account.listed = True
    self._store(msg.sender, account)
    log Joined(trainer=msg.sender)
    if self.closesAt == 0:
        self._open_round()


@external
def leave():
    """
    @notice Get off the roster. An upload already made is still settled, and pay stays claimable.
    """
    account: Account = self._load(msg.sender)
    assert account.since != 0, "not on the roster"
    if self._phase() == UPLOADING and account.since <= self.round and account.lastUpload != self.round:
        self.expected -= 1
        self._close_if_complete()
    account.since = 0
    self._store(msg.sender, account)
    self.sweepDue = True
    log Left(trainer=msg.sender)


@external
def uploadLocalModel(round: uint256, update: shared.Cid, bid: uint256):
    """
    @notice Commit to an update and name its price. Publish the file only once uploads have closed.
    """
    account: Account = self._load(msg.sender)
    assert account.lastUpload != round or round == 0, "already uploaded"
    assert round == self.round and self._phase() == UPLOADING, "uploads for that round are not open"
    assert account.since != 0 and account.since <= round, "not on this round's roster"
    assert bid >= 1 and bid <= settings.bidCap, "bid out of range"
    assert shared._is_cid(update), "not a CID"
    reputation: shared.Reputation = self._vet(msg.sender)

    if account.lastUpload == 0:
        self.participants[self.participantCount] = msg.sender
        self.participantCount += 1
    account.lastUpload = round
    account.bid = bid
    self._store(msg.sender, account)

    # The reputation is copied, so that every member reads the same whenever it looks.
    self.uploads.append(
        [
            convert(update.digest, uint256),
            convert(msg.sender, uint256)
            | convert(update.codec, uint256) << 160
            | self._to_bits(reputation.direct) << 168
            | self._to_bits(reputation.combined) << 200,
        ]
    )
    upload: Upload = Upload(
        trainer=msg.sender,
        update=update,
        bid=bid,
        direct=reputation.direct,
        combined=reputation.combined,
    )
    self.uploadsDigest = keccak256(abi_encode(self.uploadsDigest, upload))
    self._close_if_complete()
    log Uploaded(round=round, upload=upload)


@external
@nonreentrant
def claim(recipient: address):
    """
    @notice Send all that the caller has earned to `recipient`. There is no deadline.
    """
    account: Account = self._load(msg.sender)
    amount: uint256 = account.claimable
    assert amount != 0, "nothing to claim"
    account.claimable = 0
    self._store(msg.sender, account)
    self.paid += amount
    log Claimed(trainer=msg.sender, amount=amount)
    self._pay(recipient, amount)


@internal
@view
def _vet(trainer: address) -> shared.Reputation:
    assert staticcall meta.isTrainer(trainer), "not an admitted trainer"
    reputation: shared.Reputation = staticcall meta.getReputation(trainer, publisher, settings.alpha)
    assert reputation.combined >= settings.reputationThreshold, "reputation below the threshold"
    return reputation


@internal
def _close_if_complete():
    if len(self.uploads) == self.expected:
        self.closesAt = block.timestamp


# The committee


@external
@nonreentrant
def settleRound(
    epoch: uint256,
    round: uint256,
    model: shared.Cid,
    verdict: shared.Cid,
    awards: DynArray[Award, MAX_TRAINERS],
    signatures: Bytes[shared.MAX_SIGNATURES_BYTES],
):
    """
    @notice Score, pay and record a closed round at once. Anyone may relay a quorum's signatures.
    @param verdict All zeros if there is none.
    """
    assert round >= self.round, "already settled"
    assert round == self.round and self._phase() == CLOSED, "that round has not closed"
    digest: bytes32 = shared._typed_digest(
        keccak256(
            abi_encode(
                SETTLEMENT_TYPE,
                epoch,
                round,
                self.uploadsDigest,
                keccak256(abi_encode(self.model)),
                keccak256(abi_encode(model)),
                keccak256(abi_encode(verdict)),
                keccak256(abi_encode(awards)),
            )
        )
    )
    assert staticcall meta.hasQuorum(epoch, digest, signatures), "too few signatures"

    spent: uint256 = 0
    for award: Award in awards:
        account: Account = self._load(award.trainer)
        assert account.lastUpload == round, "an award without an upload"
        account = self._updateReputation(account, award.score, round)
        account = self._selectLocalModel(account, award.payment)
        self._store(award.trainer, account)
        spent += award.payment
    assert spent <= settings.budget, "over the budget"
    self.remaining -= spent
    if len(awards) == 0:
        self.unscoredRounds += 1

    self._updateGlobalModel(model, round)
    assert shared._is_cid(verdict) or verdict.codec == 0, "not a CID"
    self.verdict = verdict
    log RoundSettled(round=round, model=model, verdict=verdict, spent=spent)

    if len(self.uploads) != self.expected:
        self.sweepDue = True
    self.round = round + 1
    self.closesAt = 0
    self.uploads = []
    self.uploadsDigest = empty(bytes32)
    if round < self.lastRound:
        self._open_round()


@internal
def _updateReputation(before: Account, increment: int256, round: uint256) -> Account:
    assert before.lastScored != round, "two awards for one trainer"
    assert abs(increment) <= shared.ONE, "score out of range"
    if before.lastScored == 0:
        self.scoredTrainers += 1
    account: Account = before
    account.lastScored = round
    account.score = max(-shared.ONE, min(shared.ONE, before.score + increment))
    return account


@internal
@pure
def _selectLocalModel(before: Account, payment: uint256) -> Account:
    assert payment <= before.bid, "a payment above the bid"
    account: Account = before
    account.claimable += payment
    return account


@internal
def _updateGlobalModel(model: shared.Cid, round: uint256):
    assert shared._is_cid(model), "not a CID"
    # An unchanged model is not recorded: naming another's as the initial one must prove nothing.
    if model.digest != self.model.digest:
        self.model = model
        extcall meta.recordModel(round, model)


@internal
def _open_round():
    """
    @dev Freezes the roster and starts the clock, if there are enough trainers.
    """
    round: uint256 = self.round
    if self.sweepDue:
        self._sweep_roster(round)
    size: uint256 = len(self.roster)
    if size == 0 or (round == 1 and size < settings.firstRoster):
        return
    self.expected = size
    self.closesAt = block.timestamp + settings.uploadSeconds


@internal
def _sweep_roster(round: uint256):
    size: uint256 = len(self.roster)
    # Backwards, so that the entry that fills a gap has been looked at already.
    for step: uint256 in range(size, bound=MAX_TRAINERS):
        place: uint256 = size - 1 - step
        trainer: address = self.roster[place]
        account: Account = self._load(trainer)
        if account.since != 0:
            if round < max(account.since, account.lastUpload + 1) + MISSED_ROUNDS:
                continue
            log Left(trainer=trainer)
        account.since = 0
        account.listed = False
        self._store(trainer, account)
        last: address = self.roster.pop()
        if last != trainer:
            self.roster[place] = last
    self.sweepDue = False


# The publisher


@external
def stop():
    """
    @notice End the task once the open round, if any, is settled. If the committee has removed the
            publisher, anyone may.
    """
    assert msg.sender == publisher or not staticcall meta.isPublisher(publisher), "not the publisher"
    phase: uint256 = self._phase()
    assert phase != ENDED, "the task has ended"
    self._end_after(self.round - 1 if phase == WAITING else self.round)


@external
@nonreentrant
def refund(recipient: address):
    """
    @notice Send what was not spent to `recipient`, once the task has ended. A round left unsettled
            for the whole grace period ends it too, and can then never be settled.
    """
    assert msg.sender == publisher, "not the publisher"
    phase: uint256 = self._phase()
    if phase == ENDED:
        assert self.remaining != 0, "nothing to refund"
    else:
        overdue: uint256 = self.closesAt + settings.publishSeconds + graceSeconds
        assert phase == CLOSED and block.timestamp >= overdue, "the task has not ended"
        self._end_after(self.round - 1)
    amount: uint256 = self.remaining
    self.remaining = 0
    self.refunded += amount
    log Refunded(amount=amount)
    self._pay(recipient, amount)


@internal
def _end_after(round: uint256):
    self.lastRound = round
    log Stopped(lastRound=round)


@internal
def _pay(recipient: address, amount: uint256):
    assert recipient != empty(address), "no recipient"
    raw_call(recipient, b"", value=amount)


# Reading


@external
@view
def getSettings() -> (address, shared.Settings):
    return publisher, settings


@external
@view
def getGlobalModel() -> shared.Cid:
    return self.model


@external
@view
def getAllLocalModel() -> DynArray[Upload, MAX_TRAINERS]:
    return self._uploads()


@external
@view
def getStatus() -> Status:
    return self._status()


@external
@view
def getRound() -> (Status, DynArray[address, MAX_TRAINERS], DynArray[Upload, MAX_TRAINERS]):
    """
    @notice The status, this round's roster and its uploads, all as of one block.
    """
    round: uint256 = self.round
    roster: DynArray[address, MAX_TRAINERS] = []
    for trainer: address in self.roster:
        since: uint256 = (self.accounts[trainer] >> 200) & (2**16 - 1)
        if since != 0 and since <= round:
            roster.append(trainer)
    return self._status(), roster, self._uploads()


@external
@view
def getAccount(trainer: address) -> Account:
    return self._load(trainer)


@external
@view
def getFunds() -> (uint256, uint256, uint256, uint256, uint256):
    """
    @return escrow, paid, claimable, refunded, remaining
    """
    escrow: uint256 = settings.rounds * settings.budget
    claimable: uint256 = escrow - self.paid - self.refunded - self.remaining
    return escrow, self.paid, claimable, self.refunded, self.remaining


@external
@view
def getOutcome() -> shared.Outcome:
    return shared.Outcome(
        ended=self._phase() == ENDED,
        scoredRounds=self.round - 1 - self.unscoredRounds,
        scoredTrainers=self.scoredTrainers,
        participants=self.participantCount,
    )


@external
@view
def getResults(start: uint256) -> DynArray[shared.Result, shared.RESULTS_PAGE]:
    results: DynArray[shared.Result, shared.RESULTS_PAGE] = []
    end: uint256 = min(start + shared.RESULTS_PAGE, self.participantCount)
    for i: uint256 in range(min(start, end), end, bound=shared.RESULTS_PAGE):
        trainer: address = self.participants[i]
        account: Account = self._load(trainer)
        results.append(
            shared.Result(trainer=trainer, scored=account.lastScored != 0, score=account.score)
        )
    return results


@internal
@view
def _phase() -> uint256:
    if self.round > self.lastRound:
        return ENDED
    closesAt: uint256 = self.closesAt
    if closesAt == 0:
        return WAITING
    return UPLOADING if block.timestamp < closesAt else CLOSED


@internal
@view
def _status() -> Status:
    return Status(
        blockNumber=block.number,
        timestamp=block.timestamp,
        epoch=staticcall meta.epoch(),
        phase=self._phase(),
        round=self.round,
        lastRound=self.lastRound,
        closesAt=self.closesAt,
        uploadCount=len(self.uploads),
        uploadsDigest=self.uploadsDigest,
        model=self.model,
        verdict=self.verdict,
    )


@internal
@view
def _uploads() -> DynArray[Upload, MAX_TRAINERS]:
    uploads: DynArray[Upload, MAX_TRAINERS] = []
    for slots: uint256[2] in self.uploads:
        trainer: address = convert(slots[1] & (2**160 - 1), address)
        uploads.append(
            Upload(
                trainer=trainer,
                update=shared.Cid(
                    codec=convert((slots[1] >> 160) & 255, uint8), digest=convert(slots[0], bytes32)
                ),
                bid=(self.accounts[trainer] >> 88) & (2**80 - 1),
                direct=self._from_bits(slots[1] >> 168),
                combined=self._from_bits(slots[1] >> 200),
            )
        )
    return uploads


# Packing. The constructor's limits keep every field within its bits.


@internal
@view
def _load(trainer: address) -> Account:
    slot: uint256 = self.accounts[trainer]
    return Account(
        claimable=slot & (2**88 - 1),
        bid=(slot >> 88) & (2**80 - 1),
        score=self._from_bits(slot >> 168),
        since=(slot >> 200) & (2**16 - 1),
        lastUpload=(slot >> 216) & (2**16 - 1),
        lastScored=(slot >> 232) & (2**16 - 1),
        listed=slot >> 248 != 0,
    )


@internal
def _store(trainer: address, account: Account):
    self.accounts[trainer] = (
        account.claimable
        | account.bid << 88
        | self._to_bits(account.score) << 168
        | account.since << 200
        | account.lastUpload << 216
        | account.lastScored << 232
        | convert(account.listed, uint256) << 248
    )


@internal
@pure
def _to_bits(score: int256) -> uint256:
    """
    @dev The low 32 bits of the two's complement.
    """
    return convert(convert(score, bytes32), uint256) & (2**32 - 1)


@internal
@pure
def _from_bits(bits: uint256) -> int256:
    return convert(convert(bits << 224, bytes32), int256) >> 224
