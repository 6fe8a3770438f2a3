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
    claimable: uint256
    bid: uint256
    score: int256
    # The first round for which it is on the roster; 0 if it has left or dropped off.
    since: uint256
    lastUpload: uint256
    lastScored: uint256
    # Whether `roster` has an entry for it. Those who have gone keep theirs until room is needed.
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
SETTLEMENT_TYPE: constant(bytes32) = keccak256(
    "Settlement(uint256 epoch,uint256 round,bytes32 uploads,bytes32 previousModel,bytes32 model,bytes32 verdict,bytes32 awards)"
)

# Where each field of an account starts in its slot, and how wide it is.
BID: constant(uint256) = 88
SCORE: constant(uint256) = 168
SINCE: constant(uint256) = 200
LAST_UPLOAD: constant(uint256) = 216
LAST_SCORED: constant(uint256) = 232
LISTED: constant(uint256) = 248
CLAIMABLE_MASK: constant(uint256) = 2**88 - 1
BID_MASK: constant(uint256) = 2**80 - 1
SCORE_MASK: constant(uint256) = 2**32 - 1
ROUND_MASK: constant(uint256) = 2**16 - 1

# Where each field of `progress` starts. They share a slot to save gas.
# The round in progress or awaited. The task has ended once that is past the last round.
ROUND: constant(uint256) = 0
LAST_ROUND: constant(uint256) = 24
UNSCORED_ROUNDS: constant(uint256) = 48
SCORED_TRAINERS: constant(uint256) = 72
MODEL_CODEC: constant(uint256) = 96
VERDICT_CODEC: constant(uint256) = 120
# The roster is counted by the round whose upload a trainer owes: the last, this or the next. Each
# settlement moves the counts down by one, so those who miss two rounds drop off at no cost in gas.
BEHIND: constant(uint256) = 144
DUE: constant(uint256) = 168
AHEAD: constant(uint256) = 192
# When this round's uploads close; 0 until it opens. It alone is wider than the others.
CLOSES_AT: constant(uint256) = 216
FIELD_MASK: constant(uint256) = 2**24 - 1
TIME_MASK: constant(uint256) = 2**40 - 1

meta: public(immutable(Meta))
publisher: public(immutable(address))
graceSeconds: public(immutable(uint256))
settings: immutable(shared.Settings)

progress: uint256
roster: DynArray[address, MAX_TRAINERS]
accounts: HashMap[address, uint256]

# Two slots for an upload, reused in every round: the CID's digest, and the rest but the bid.
uploads: DynArray[uint256[2], MAX_TRAINERS]
uploadsDigest: bytes32
modelDigest: bytes32
verdictDigest: bytes32

participants: HashMap[uint256, address]
participantCount: uint256

remaining: uint256
paid: uint256
refunded: uint256


@deploy
@payable
def __init__(owner: address, grace: uint256, chosen: shared.Settings):
    assert chosen.rounds >= 1 and chosen.rounds <= MAX_ROUNDS, "rounds out of range"
    assert msg.value == chosen.rounds * chosen.budget, "the escrow must be rounds times budget"
    assert msg.value <= CLAIMABLE_MASK, "escrow too large"
    assert chosen.bidCap >= 1 and chosen.bidCap <= min(chosen.budget, BID_MASK), "bid cap out of range"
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
    self._set(ROUND, 1)
    self._set(LAST_ROUND, chosen.rounds)
    self._set(MODEL_CODEC, convert(chosen.initialModel.codec, uint256))
    self.modelDigest = chosen.initialModel.digest
    # Never zero, since filling an empty slot would cost a settlement four times as much.
    self.verdictDigest = convert(1, bytes32)
    self.remaining = msg.value


# Trainers


@external
def join():
    """
    @notice Get on the roster of every round that has not opened yet.
    """
    first: uint256 = self._get(ROUND)
    if self._get(CLOSES_AT) != 0:
        first += 1
    assert first <= self._get(LAST_ROUND), "no round is left to join"
    self._vet(msg.sender)
    account: Account = self._load(msg.sender)
    assert account.since == 0, "already joined"
    assert self._awaited() + self._get(AHEAD) < MAX_TRAINERS, "the roster is full"
    if not account.listed:
        if len(self.roster) == MAX_TRAINERS:
            self._sweep_roster()
        self.roster.append(msg.sender)
    account.since = first
    account.listed = True
    self._increase(self._tally_of(account))
    self._store(msg.sender, account)
    log Joined(trainer=msg.sender)
    if self._get(CLOSES_AT) == 0:
        self._open_round()


@external
def leave():
    """
    @notice Get off the roster. An upload already made is still settled, and pay stays claimable.
    """
    account: Account = self._load(msg.sender)
    assert account.since != 0, "not on the roster"
    self._decrease(self._tally_of(account))
    account.since = 0
    self._store(msg.sender, account)
    if self._phase() == UPLOADING:
        self._close_if_complete()
    log Left(trainer=msg.sender)


@external
def uploadLocalModel(round: uint256, update: shared.Cid, bid: uint256):
    """
    @notice Commit to an update and name its price. Publish the file only once uploads have closed.
    """
    account: Account = self._load(msg.sender)
    assert account.lastUpload != round or round == 0, "already uploaded"
    assert round == self._get(ROUND) and self._phase() == UPLOADING, "uploads for that round are not open"
    assert account.since != 0 and account.since <= round, "not on this round's roster"
    assert bid >= 1 and bid <= settings.bidCap, "bid out of range"
    assert shared._is_cid(update), "not a CID"
    reputation: shared.Reputation = self._vet(msg.sender)

    if account.lastUpload == 0:
        self.participants[self.participantCount] = msg.sender
        self.participantCount += 1
    self._decrease(self._tally_of(account))
    self._increase(AHEAD)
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
@view
def _tally_of(account: Account) -> uint256:
    """
    @dev The field of `progress` that counts this trainer, who must be on the roster.
    """
    owed: uint256 = max(account.since, account.lastUpload + 1)
    round: uint256 = self._get(ROUND)
    if owed == round:
        return DUE
    return AHEAD if owed > round else BEHIND


@internal
@view
def _awaited() -> uint256:
    return self._get(BEHIND) + self._get(DUE)


@internal
def _close_if_complete():
    if self._awaited() == 0:
        self._set(CLOSES_AT, block.timestamp)


@internal
def _sweep_roster():
    size: uint256 = len(self.roster)
    # Backwards, so that the entry that fills a gap has been looked at already.
    for step: uint256 in range(size, bound=MAX_TRAINERS):
        place: uint256 = size - 1 - step
        trainer: address = self.roster[place]
        if self._since(self.accounts[trainer]) == 0:
            self.accounts[trainer] &= ~(1 << LISTED)
            last: address = self.roster.pop()
            if last != trainer:
                self.roster[place] = last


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
    current: uint256 = self._get(ROUND)
    assert round >= current, "already settled"
    assert round == current and self._phase() == CLOSED, "that round has not closed"

    spent: uint256 = 0
    # A chain of hashes, since encoding the list at once would pay for memory at its largest size.
    awardsDigest: bytes32 = empty(bytes32)
    for award: Award in awards:
        slot: uint256 = self.accounts[award.trainer]
        assert (slot >> LAST_UPLOAD) & ROUND_MASK == round, "an award without an upload"
        slot = self._updateReputation(slot, award.score, round)
        self.accounts[award.trainer] = self._selectLocalModel(slot, award.payment)
        spent += award.payment
        awardsDigest = keccak256(abi_encode(awardsDigest, award))

    # The signatures come second so that the awards take one pass. A refusal undoes them.
    digest: bytes32 = shared._typed_digest(
        keccak256(
            abi_encode(
                SETTLEMENT_TYPE,
                epoch,
                round,
                self.uploadsDigest,
                keccak256(abi_encode(self._model())),
                keccak256(abi_encode(model)),
                keccak256(abi_encode(verdict)),
                awardsDigest,
            )
        )
    )
    assert staticcall meta.hasQuorum(epoch, digest, signatures), "too few signatures"
    assert spent <= settings.budget, "over the budget"
    self.remaining -= spent
    if len(awards) == 0:
        self._increase(UNSCORED_ROUNDS)

    self._updateGlobalModel(model, round)
    if verdict.codec != 0:
        assert shared._is_cid(verdict), "not a CID"
        self.verdictDigest = verdict.digest
    self._set(VERDICT_CODEC, convert(verdict.codec, uint256))
    log RoundSettled(round=round, model=model, verdict=verdict, spent=spent)

    self._set(BEHIND, self._get(DUE))
    self._set(DUE, self._get(AHEAD))
    self._set(AHEAD, 0)
    self._set(ROUND, round + 1)
    self._set(CLOSES_AT, 0)
    self.uploads = []
    self.uploadsDigest = empty(bytes32)
    if round < self._get(LAST_ROUND):
        self._open_round()


# These two work on the packed account: unpacking it would add a tenth to a settlement's gas.


@internal
def _updateReputation(slot: uint256, increment: int256, round: uint256) -> uint256:
    lastScored: uint256 = (slot >> LAST_SCORED) & ROUND_MASK
    assert lastScored != round, "two awards for one trainer"
    assert increment >= -shared.ONE and increment <= shared.ONE, "score out of range"
    if lastScored == 0:
        self._increase(SCORED_TRAINERS)
    score: int256 = max(-shared.ONE, min(shared.ONE, self._from_bits(slot >> SCORE) + increment))
    kept: uint256 = slot & ~(SCORE_MASK << SCORE | ROUND_MASK << LAST_SCORED)
    return kept | self._to_bits(score) << SCORE | round << LAST_SCORED


@internal
@pure
def _selectLocalModel(slot: uint256, payment: uint256) -> uint256:
    assert payment <= (slot >> BID) & BID_MASK, "a payment above the bid"
    # The lowest field is `claimable`, and even the whole escrow fits in it.
    return slot + payment


@internal
def _updateGlobalModel(model: shared.Cid, round: uint256):
    assert shared._is_cid(model), "not a CID"
    # An unchanged model is not recorded: naming another's as the initial one must prove nothing.
    if model.digest != self.modelDigest:
        self._set(MODEL_CODEC, convert(model.codec, uint256))
        self.modelDigest = model.digest
        extcall meta.recordModel(round, model)


@internal
def _open_round():
    """
    @dev Freezes the roster and starts the clock, if there are enough trainers.
    """
    if self._awaited() >= (settings.firstRoster if self._get(ROUND) == 1 else 1):
        self._set(CLOSES_AT, block.timestamp + settings.uploadSeconds)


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
    self._end_after(self._get(ROUND) - 1 if phase == WAITING else self._get(ROUND))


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
        overdue: uint256 = self._get(CLOSES_AT) + settings.publishSeconds + graceSeconds
        assert phase == CLOSED and block.timestamp >= overdue, "the task has not ended"
        self._end_after(self._get(ROUND) - 1)
    amount: uint256 = self.remaining
    self.remaining = 0
    self.refunded += amount
    log Refunded(amount=amount)
    self._pay(recipient, amount)


@internal
def _end_after(round: uint256):
    self._set(LAST_ROUND, round)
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
    return self._model()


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
    round: uint256 = self._get(ROUND)
    roster: DynArray[address, MAX_TRAINERS] = []
    for trainer: address in self.roster:
        since: uint256 = self._since(self.accounts[trainer])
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
        scoredRounds=self._get(ROUND) - 1 - self._get(UNSCORED_ROUNDS),
        scoredTrainers=self._get(SCORED_TRAINERS),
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
    if self._get(ROUND) > self._get(LAST_ROUND):
        return ENDED
    closesAt: uint256 = self._get(CLOSES_AT)
    if closesAt == 0:
        return WAITING
    return UPLOADING if block.timestamp < closesAt else CLOSED


@internal
@view
def _model() -> shared.Cid:
    return shared.Cid(codec=convert(self._get(MODEL_CODEC), uint8), digest=self.modelDigest)


@internal
@view
def _status() -> Status:
    codec: uint8 = convert(self._get(VERDICT_CODEC), uint8)
    return Status(
        blockNumber=block.number,
        timestamp=block.timestamp,
        epoch=staticcall meta.epoch(),
        phase=self._phase(),
        round=self._get(ROUND),
        lastRound=self._get(LAST_ROUND),
        closesAt=self._get(CLOSES_AT),
        uploadCount=len(self.uploads),
        uploadsDigest=self.uploadsDigest,
        model=self._model(),
        verdict=shared.Cid(codec=codec, digest=self.verdictDigest if codec != 0 else empty(bytes32)),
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
                bid=(self.accounts[trainer] >> BID) & BID_MASK,
                direct=self._from_bits(slots[1] >> 168),
                combined=self._from_bits(slots[1] >> 200),
            )
        )
    return uploads


# Packing. The constructor's limits keep every field within its bits.


@internal
@view
def _get(field: uint256) -> uint256:
    return (self.progress >> field) & (TIME_MASK if field == CLOSES_AT else FIELD_MASK)


@internal
def _set(field: uint256, number: uint256):
    mask: uint256 = TIME_MASK if field == CLOSES_AT else FIELD_MASK
    self.progress = self.progress & ~(mask << field) | number << field


@internal
def _increase(field: uint256):
    self.progress += 1 << field


@internal
def _decrease(field: uint256):
    self._set(field, self._get(field) - 1)


@internal
@view
def _since(slot: uint256) -> uint256:
    """
    @dev A packed account's `since`, or 0 if it has missed two rounds in a row.
    """
    since: uint256 = (slot >> SINCE) & ROUND_MASK
    owed: uint256 = max(since, ((slot >> LAST_UPLOAD) & ROUND_MASK) + 1)
    return since if owed + 1 >= self._get(ROUND) else 0


@internal
@view
def _load(trainer: address) -> Account:
    slot: uint256 = self.accounts[trainer]
    return Account(
        claimable=slot & CLAIMABLE_MASK,
        bid=(slot >> BID) & BID_MASK,
        score=self._from_bits(slot >> SCORE),
        since=self._since(slot),
        lastUpload=(slot >> LAST_UPLOAD) & ROUND_MASK,
        lastScored=(slot >> LAST_SCORED) & ROUND_MASK,
        listed=slot >> LISTED != 0,
    )


@internal
def _store(trainer: address, account: Account):
    self.accounts[trainer] = (
        account.claimable
        | account.bid << BID
        | self._to_bits(account.score) << SCORE
        | account.since << SINCE
        | account.lastUpload << LAST_UPLOAD
        | account.lastScored << LAST_SCORED
        | convert(account.listed, uint256) << LISTED
    )


@internal
@pure
def _to_bits(score: int256) -> uint256:
    """
    @dev The low 32 bits of the two's complement.
    """
    return convert(convert(score, bytes32), uint256) & SCORE_MASK


@internal
@pure
def _from_bits(bits: uint256) -> int256:
    return convert(convert(bits << 224, bytes32), int256) >> 224
