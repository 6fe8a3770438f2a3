# pragma version 0.4.3
# pragma evm-version cancun
"""
@title One federated-learning task
@notice It holds the publisher's escrow, takes trainers' uploads, and pays what a quorum of the
        committee settles. Always: escrow = paid + claimable + fees + refunded + remaining.
"""

from . import blobs
from . import shared


interface Meta:
    def epoch() -> uint256: view
    def isMember(account: address) -> bool: view
    def finishedAt(task: address) -> uint256: view
    def isPublisher(account: address) -> bool: view
    def isTrainer(account: address) -> bool: view
    def getReputation(trainer: address, publisher: address, alpha: int256) -> shared.Reputation: view
    def hasQuorum(epoch: uint256, digest: bytes32, signatures: Bytes[shared.MAX_SIGNATURES_BYTES]) -> bool: view
    def recordModel(round: uint256, model: shared.Cid): nonpayable


# Kept in one slot, since a settlement writes one for every trainer.
struct Account:
    claimable: uint256
    # Of the upload that awaits its award; otherwise 0.
    bid: uint256
    # The first round for which it is on the roster; 0 if it has left or dropped off.
    since: uint256
    lastUpload: uint256
    # As in `shared.Result`.
    gained: uint256
    lost: uint256
    faults: uint256
    scored: bool
    # Whether `roster` has an entry for it. Those who have gone keep theirs until room is needed.
    hasEntry: bool


struct Upload:
    trainer: address
    update: shared.Cid
    bid: uint256
    direct: int256
    combined: int256


# Someone who has enrolled, and so may read the task's models.
struct Reader:
    account: address
    sealingKey: bytes32


# A file in which a member has wrapped the model key for the first `count` readers.
struct KeyFile:
    member: address
    file: shared.Cid
    count: uint256


struct Status:
    timestamp: uint256
    epoch: uint256
    phase: uint256
    round: uint256
    lastRound: uint256
    closesAt: uint256
    uploadCount: uint256
    uploadsDigest: bytes32
    model: shared.Cid
    plainModel: shared.Cid
    verdict: shared.Cid
    reference: shared.Cid
    awaitsReference: bool
    readerCount: uint256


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
    plainModel: shared.Cid
    verdict: shared.Cid
    spent: uint256


# The publisher's figures for the model after a round. Round 0 stands for the initial model.
event Measured:
    round: indexed(uint256)
    metrics: Bytes[MAX_METRICS_BYTES]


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

# An award is one word: trainer << 96 | payment << 16 | fault << 8 | score + 100, with the score in
# hundredths. These are its faults.
NO_FAULT: constant(uint256) = 0
PROVEN: constant(uint256) = 1
WITHHELD: constant(uint256) = 2
# In a shorter window, a missing file may be the publisher's doing: finality can take 20 minutes.
FAIR_PUBLISH_SECONDS: constant(uint256) = 1800
LEAST_PATIENCE_SECONDS: constant(uint256) = 30

# Members are repaid for the gas that a call measures, and for what it cannot: the transaction's own
# cost, its data and the repayment.
UNMEASURED_GAS: constant(uint256) = 30_000
# The repayment costs more in a call that has not changed `funds` before.
FUNDS_GAS: constant(uint256) = 5_000
GAS_PER_BYTE: constant(uint256) = 14
LEAST_SETTLING_GAS: constant(uint256) = 125_000
READERS_PER_FEE: constant(uint256) = 4

MAX_TRAINERS: constant(uint256) = shared.MAX_TRAINERS
MAX_METRICS_BYTES: constant(uint256) = 256
MAX_ROUNDS: constant(uint256) = 10_000
MAX_WINDOW_SECONDS: constant(uint256) = 30 * 86400
SETTLEMENT_TYPE: constant(bytes32) = keccak256(
    "Settlement(uint256 epoch,uint256 round,bytes32 uploads,bytes32 previousModel,bytes32 model,bytes32 plainModel,bytes32 verdict,bytes32 awards)"
)

# Where each field of an account starts in its slot, and how wide it is.
BID: constant(uint256) = 88
SINCE: constant(uint256) = 168
LAST_UPLOAD: constant(uint256) = 182
GAINED: constant(uint256) = 196
LOST: constant(uint256) = 216
FAULTS: constant(uint256) = 236
SCORED: constant(uint256) = 250
HAS_ENTRY: constant(uint256) = 251
CLAIMABLE_MASK: constant(uint256) = 2**88 - 1
BID_MASK: constant(uint256) = 2**80 - 1
ROUND_MASK: constant(uint256) = 2**14 - 1
SUM_MASK: constant(uint256) = 2**20 - 1

# Where each field of `progress` starts. They share a slot to save gas.
# The round in progress or awaited. The task has ended once that is past the last round.
ROUND: constant(uint256) = 0
LAST_ROUND: constant(uint256) = 16
UNSCORED_ROUNDS: constant(uint256) = 32
SCORED_TRAINERS: constant(uint256) = 48
MODEL_CODEC: constant(uint256) = 64
PLAIN_CODEC: constant(uint256) = 80
VERDICT_CODEC: constant(uint256) = 96
# The round that waits for the publisher's reference.
GUIDED_ROUND: constant(uint256) = 112
# The roster is counted by the round whose upload a trainer owes: the last, this or the next. Each
# settlement moves the counts down by one, so those who miss two rounds drop off at no cost in gas.
BEHIND: constant(uint256) = 128
DUE: constant(uint256) = 144
AHEAD: constant(uint256) = 160
# Two times, which are wider than the other fields. When this round's uploads close; 0 until it opens.
CLOSES_AT: constant(uint256) = 176
# When the task ends if this round has had no upload.
EXPIRES_AT: constant(uint256) = 216
FIELD_MASK: constant(uint256) = 2**16 - 1
TIME_MASK: constant(uint256) = 2**40 - 1

meta: public(immutable(Meta))
publisher: public(immutable(address))
graceSeconds: public(immutable(uint256))
createdAt: immutable(uint256)
settings: immutable(shared.Settings)
description: immutable(address)
# Who may join, in rising order: address << 64 | weight. Empty if any admitted trainer may.
chosenTrainers: DynArray[uint256, MAX_TRAINERS]

progress: uint256
roster: DynArray[address, MAX_TRAINERS]
accounts: HashMap[address, uint256]

# Two slots for an upload, reused in every round: the CID's digest, and the rest but the bid.
uploads: DynArray[uint256[2], MAX_TRAINERS]
uploadsDigest: bytes32
modelDigest: bytes32
plainDigest: bytes32
verdictDigest: bytes32
reference: shared.Cid
referenceRound: uint256

readers: HashMap[uint256, address]
readerCount: uint256
sealingKeys: HashMap[address, bytes32]
# By member: the CID's digest, and count << 8 | codec.
keyFiles: HashMap[address, uint256[2]]
posters: HashMap[uint256, address]
posterCount: uint256

# fees << 128 | remaining, since a settlement changes both.
funds: uint256
paid: uint256
refunded: uint256


@deploy
@payable
def __init__(
    owner: address,
    grace: uint256,
    chosen: shared.Settings,
    trainers: DynArray[uint256, MAX_TRAINERS],
    blob: address,
):
    assert chosen.rounds >= 1 and chosen.rounds <= MAX_ROUNDS, "rounds out of range"
    assert msg.value == self._escrow(chosen), "the escrow must be the budgets and the fees"
    assert chosen.fee >= block.basefee * LEAST_SETTLING_GAS, "the fee is below the price of gas"
    assert msg.value <= CLAIMABLE_MASK, "escrow too large"
    assert chosen.bidCap >= 1 and chosen.bidCap <= min(chosen.budget, BID_MASK), "bid cap out of range"
    assert chosen.firstRoster >= 1 and chosen.firstRoster <= MAX_TRAINERS, "roster out of range"
    assert min(chosen.uploadSeconds, chosen.publishSeconds) >= 1, "window too short"
    assert max(chosen.uploadSeconds, chosen.publishSeconds) <= MAX_WINDOW_SECONDS, "window too long"
    assert abs(chosen.scoreFloor) <= shared.ONE, "score floor out of range"
    assert abs(chosen.reputationThreshold) <= shared.ONE, "threshold out of range"
    assert chosen.alpha >= 0 and chosen.alpha <= shared.ONE, "alpha out of range"
    assert shared._is_cid(chosen.initialModel) and shared._is_cid(chosen.plainModel), "not a CID"
    assert len(trainers) == 0 or len(trainers) >= chosen.firstRoster, "roster out of range"
    previous: uint256 = 0
    for entry: uint256 in trainers:
        assert entry >> 64 > previous and entry >> 224 == 0, "trainers out of order"
        assert entry & (2**64 - 1) != 0, "a weight of zero"
        previous = entry >> 64
    self.chosenTrainers = trainers
    meta = Meta(msg.sender)
    publisher = owner
    graceSeconds = grace
    createdAt = block.timestamp
    settings = chosen
    description = blob
    self._set(ROUND, 1)
    self._set(LAST_ROUND, chosen.rounds)
    self._set(MODEL_CODEC, convert(chosen.initialModel.codec, uint256))
    self._set(PLAIN_CODEC, convert(chosen.plainModel.codec, uint256))
    self._set(EXPIRES_AT, block.timestamp + chosen.uploadSeconds + grace)
    self.modelDigest = chosen.initialModel.digest
    self.plainDigest = chosen.plainModel.digest
    # Never zero, since filling an empty slot would cost a settlement four times as much.
    self.verdictDigest = convert(1, bytes32)
    self.funds = msg.value


# Trainers


@external
def enrol(sealingKey: bytes32):
    """
    @notice Become a reader of the task's models, so as to look at one before joining.
    @param sealingKey The public key for which members wrap the model key.
    """
    assert self._phase() != ENDED, "no round is left to join"
    assert self.sealingKeys[msg.sender] == empty(bytes32), "already enrolled"
    self._enrol(sealingKey)


@external
def join(sealingKey: bytes32):
    """
    @notice Get on the roster, from the first round that has no upload yet.
    @param sealingKey As in `enrol`; ignored if the caller has enrolled.
    """
    first: uint256 = self._get(ROUND) + min(len(self.uploads), 1)
    assert first <= self._get(LAST_ROUND) and self._phase() != ENDED, "no round is left to join"
    self._enrol(sealingKey)
    account: Account = self._load(msg.sender)
    assert account.since == 0, "already joined"
    assert self._awaited() + self._get(AHEAD) < MAX_TRAINERS, "the roster is full"
    if not account.hasEntry:
        if len(self.roster) == MAX_TRAINERS:
            self._sweep_roster()
        self.roster.append(msg.sender)
    account.since = first
    account.hasEntry = True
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
        if len(self.uploads) == 0 and not self._has_enough_trainers():
            self._set(CLOSES_AT, 0)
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

    if len(self.uploads) == 0:
        self._set(CLOSES_AT, self._deadline())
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
def _enrol(sealingKey: bytes32):
    assert self._is_chosen(msg.sender), "not among the task's trainers"
    self._vet(msg.sender)
    if self.sealingKeys[msg.sender] == empty(bytes32):
        assert sealingKey != empty(bytes32), "no sealing key"
        self.sealingKeys[msg.sender] = sealingKey
        self.readers[self.readerCount] = msg.sender
        self.readerCount += 1


@internal
@view
def _vet(trainer: address) -> shared.Reputation:
    assert staticcall meta.isTrainer(trainer), "not an admitted trainer"
    reputation: shared.Reputation = staticcall meta.getReputation(trainer, publisher, settings.alpha)
    assert reputation.combined >= settings.reputationThreshold, "reputation below the threshold"
    return reputation


@internal
@view
def _is_chosen(trainer: address) -> bool:
    low: uint256 = 0
    high: uint256 = len(self.chosenTrainers)
    if high == 0:
        return True
    for _: uint256 in range(8):  # Halvings of MAX_TRAINERS.
        middle: uint256 = (low + high) // 2
        if self.chosenTrainers[middle] >> 64 <= convert(trainer, uint256):
            low = middle
        else:
            high = middle
    return self.chosenTrainers[low] >> 64 == convert(trainer, uint256)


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
@view
def _has_enough_trainers() -> bool:
    return self._awaited() >= (settings.firstRoster if self._get(ROUND) == 1 else 1)


@internal
def _close_if_complete():
    if len(self.uploads) == 0 or self._awaited() != 0:
        return
    closesAt: uint256 = self._get(CLOSES_AT)
    patience: uint256 = 0
    if self._get(GUIDED_ROUND) == self._get(ROUND):
        # The reference gets as long again as the trainers took.
        patience = max(block.timestamp + settings.uploadSeconds - closesAt, LEAST_PATIENCE_SECONDS)
    self._set(CLOSES_AT, min(closesAt, block.timestamp + patience))


@internal
def _sweep_roster():
    size: uint256 = len(self.roster)
    # Backwards, so that the entry that fills a gap has been looked at already.
    for step: uint256 in range(size, bound=MAX_TRAINERS):
        place: uint256 = size - 1 - step
        trainer: address = self.roster[place]
        if self._since(self.accounts[trainer]) == 0:
            self.accounts[trainer] &= ~(1 << HAS_ENTRY)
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
    plainModel: shared.Cid,
    verdict: shared.Cid,
    awards: DynArray[uint256, MAX_TRAINERS],
    signatures: Bytes[shared.MAX_SIGNATURES_BYTES],
):
    """
    @notice Score, pay and record a closed round at once. Anyone may relay a quorum's signatures.
    @param model The sealed file; `plainModel` is what it opens to.
    @param verdict All zeros if there is none.
    """
    gasAtStart: uint256 = msg.gas
    current: uint256 = self._get(ROUND)
    assert round >= current, "already settled"
    assert round == current and self._phase() == CLOSED, "that round has not closed"

    spent: uint256 = 0
    for award: uint256 in awards:
        trainer: address = convert(award >> 96, address)
        payment: uint256 = (award >> 16) & BID_MASK
        slot: uint256 = self.accounts[trainer]
        assert (slot >> LAST_UPLOAD) & ROUND_MASK == round, "an award without an upload"
        assert (slot >> BID) & BID_MASK != 0, "two awards for one trainer"
        slot = self._updateReputation(slot, award & 255, (award >> 8) & 255)
        self.accounts[trainer] = self._selectLocalModel(slot, payment)
        spent += payment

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
                keccak256(abi_encode(plainModel)),
                keccak256(abi_encode(verdict)),
                keccak256(abi_encode(awards)),
            )
        )
    )
    assert staticcall meta.hasQuorum(epoch, digest, signatures), "too few signatures"
    assert spent <= settings.budget, "over the budget"
    isUnchanged: bool = model.digest == self.modelDigest and plainModel.digest == self.plainDigest
    assert spent != 0 or isUnchanged, "a new model without a payment"
    self.funds -= spent
    if len(awards) == 0:
        self._increase(UNSCORED_ROUNDS)

    self._updateGlobalModel(model, plainModel, round)
    if verdict.codec != 0:
        assert shared._is_cid(verdict), "not a CID"
        self.verdictDigest = verdict.digest
    self._set(VERDICT_CODEC, convert(verdict.codec, uint256))
    log RoundSettled(round=round, model=model, plainModel=plainModel, verdict=verdict, spent=spent)

    self._set(BEHIND, self._get(DUE))
    self._set(DUE, self._get(AHEAD))
    self._set(AHEAD, 0)
    self._set(ROUND, round + 1)
    self._set(CLOSES_AT, 0)
    self._set(EXPIRES_AT, block.timestamp + settings.uploadSeconds + graceSeconds)
    self.uploads = []
    self.uploadsDigest = empty(bytes32)
    if round < self._get(LAST_ROUND):
        self._open_round()

    if staticcall meta.isMember(msg.sender):
        dataGas: uint256 = GAS_PER_BYTE * (32 * len(awards) + len(signatures))
        self._repay(msg.sender, gasAtStart - msg.gas + dataGas, round + 1)


@external
@nonreentrant
def postKeys(file: shared.Cid, count: uint256):
    """
    @notice Name the file in which the caller has wrapped the model key for the first `count` readers.
    """
    gasAtStart: uint256 = msg.gas
    assert staticcall meta.isMember(msg.sender), "not a member"
    assert shared._is_cid(file), "not a CID"
    assert count <= self.readerCount, "more keys than readers"
    assert count > self.keyFiles[msg.sender][1] >> 8, "keys already posted"
    if self.keyFiles[msg.sender][1] == 0:
        self.posters[self.posterCount] = msg.sender
        self.posterCount += 1
    self.keyFiles[msg.sender] = [convert(file.digest, uint256), count << 8 | convert(file.codec, uint256)]
    self._repay(msg.sender, gasAtStart - msg.gas + FUNDS_GAS, self._get(ROUND))


@external
@nonreentrant
def repayFinisher(member: address, work: uint256):
    assert msg.sender == meta.address, "not the meta contract"
    self._repay(member, work, self._get(ROUND) + 1)


@internal
def _repay(member: address, work: uint256, released: uint256):
    """
    @dev Pays for `work` gas, as far as `released` fees cover it. One is released at the start, one
         with each settlement and one at the end. Most keys are posted before the first settlement,
         so each reader also releases part of a fee early. But half of every later fee is kept
         back, so that no member can leave a later call with nothing.
    """
    unreleased: uint256 = (settings.rounds + 2 - released) * settings.fee
    advance: uint256 = min(self.readerCount * settings.fee // READERS_PER_FEE, unreleased // 2)
    fees: uint256 = self.funds >> 128
    allowance: uint256 = min(max(released * settings.fee + advance, fees) - fees, self._remaining())
    amount: uint256 = min((work + UNMEASURED_GAS) * tx.gasprice, allowance)
    self.funds = self.funds - amount + (amount << 128)
    self._pay(member, amount)


# These two work on the packed account: unpacking it would add a tenth to a settlement's gas.


@internal
def _updateReputation(slot: uint256, level: uint256, fault: uint256) -> uint256:
    """
    @param level The score in hundredths, plus 100.
    @dev No sum can spill: a trainer has one award a round, and each adds at most a whole round.
    """
    assert level <= 2 * shared.WHOLE_ROUND, "score out of range"
    assert fault <= WITHHELD, "unknown fault"
    if (slot >> SCORED) & 1 == 0:
        self._set(SCORED_TRAINERS, min(self._get(SCORED_TRAINERS) + 1, FIELD_MASK))
    marked: uint256 = slot | 1 << SCORED
    if fault == NO_FAULT:
        if level >= shared.WHOLE_ROUND:
            return marked + ((level - shared.WHOLE_ROUND) << GAINED)
        return marked + ((shared.WHOLE_ROUND - level) << LOST)
    if fault == WITHHELD and settings.publishSeconds < FAIR_PUBLISH_SECONDS:
        return marked + (shared.WHOLE_ROUND << LOST)
    return marked + (1 << FAULTS)


@internal
@pure
def _selectLocalModel(slot: uint256, payment: uint256) -> uint256:
    assert payment <= (slot >> BID) & BID_MASK, "a payment above the bid"
    # The lowest field is `claimable`, and even the whole escrow fits in it.
    return (slot & ~(BID_MASK << BID)) + payment


@internal
def _updateGlobalModel(model: shared.Cid, plainModel: shared.Cid, round: uint256):
    assert shared._is_cid(model) and shared._is_cid(plainModel), "not a CID"
    self._set(MODEL_CODEC, convert(model.codec, uint256))
    self.modelDigest = model.digest
    # An unchanged model is not recorded: naming another's as the initial one must prove nothing.
    if plainModel.digest != self.plainDigest:
        self._set(PLAIN_CODEC, convert(plainModel.codec, uint256))
        self.plainDigest = plainModel.digest
        extcall meta.recordModel(round, plainModel)


@internal
def _open_round():
    """
    @dev Starts the clock, if there are enough trainers.
    """
    if self._has_enough_trainers():
        self._set(CLOSES_AT, block.timestamp + settings.uploadSeconds)


# The publisher


@external
def expectReference():
    """
    @notice Make the first round that can still take a reference wait a while for one.
    """
    assert msg.sender == publisher, "not the publisher"
    round: uint256 = self._get(ROUND)
    isTooLate: bool = self.referenceRound == round or self._phase() == CLOSED
    self._set(GUIDED_ROUND, round + 1 if isTooLate else round)


@external
def uploadReference(round: uint256, reference: shared.Cid, metrics: Bytes[MAX_METRICS_BYTES]):
    """
    @notice Commit to this round's reference update. The next round then waits for one too.
    @param metrics Of the model that the round starts from; may be empty.
    """
    assert msg.sender == publisher, "not the publisher"
    assert self.referenceRound != round or round == 0, "already uploaded"
    assert round == self._get(ROUND) and self._phase() <= UPLOADING, "uploads for that round are not open"
    assert shared._is_cid(reference), "not a CID"
    self.reference = reference
    self.referenceRound = round
    self.uploadsDigest = keccak256(abi_encode(self.uploadsDigest, reference))
    self._set(GUIDED_ROUND, round + 1)
    self._close_if_complete()
    if len(metrics) != 0:
        log Measured(round=round - 1, metrics=metrics)


@external
def reportMetrics(round: uint256, metrics: Bytes[MAX_METRICS_BYTES]):
    assert msg.sender == publisher, "not the publisher"
    assert round < self._get(ROUND), "that round is not settled"
    log Measured(round=round, metrics=metrics)


@external
def stop():
    """
    @notice Make the open round the last, or end a waiting task. If the committee has removed the
            publisher, anyone may.
    """
    assert msg.sender == publisher or not staticcall meta.isPublisher(publisher), "not the publisher"
    phase: uint256 = self._phase()
    assert phase != ENDED, "the task has ended"
    # Trainers who are at work keep their window, but it no longer starts anew.
    self._set(EXPIRES_AT, min(self._get(EXPIRES_AT), self._get(CLOSES_AT)))
    self._end_after(self._get(ROUND) - 1 if phase == WAITING else self._get(ROUND))


@external
def abandon():
    """
    @notice End a task whose round the committee has left unsettled for the whole grace period.
            Anyone may. That round can then never be settled.
    """
    overdueAt: uint256 = self._get(CLOSES_AT) + settings.publishSeconds + graceSeconds
    assert self._phase() == CLOSED and block.timestamp >= overdueAt, "no round is overdue"
    self._end_after(self._get(ROUND) - 1)


@external
@nonreentrant
def refund(recipient: address):
    """
    @notice Send what was not spent to `recipient`, once the task's scores have been counted.
    """
    assert msg.sender == publisher, "not the publisher"
    assert self._phase() == ENDED, "the task has not ended"
    amount: uint256 = self._remaining()
    assert amount != 0, "nothing to refund"
    assert staticcall meta.finishedAt(self) != 0, "the task is not finished"
    self.funds -= amount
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
def getSettings() -> (uint256, shared.Settings, DynArray[uint256, MAX_TRAINERS], Bytes[blobs.MAX_BYTES]):
    """
    @return When the task was created, and what its publisher gave to `addTaskAddress`.
    """
    text: Bytes[blobs.MAX_BYTES] = raw_call(description, b"", max_outsize=blobs.MAX_BYTES, is_static_call=True)
    return createdAt, settings, self.chosenTrainers, text


@external
@view
def getReaders(start: uint256) -> DynArray[Reader, shared.PAGE]:
    page: DynArray[Reader, shared.PAGE] = []
    end: uint256 = min(start + shared.PAGE, self.readerCount)
    for i: uint256 in range(min(start, end), end, bound=shared.PAGE):
        page.append(Reader(account=self.readers[i], sealingKey=self.sealingKeys[self.readers[i]]))
    return page


@external
@view
def getKeyFiles(start: uint256) -> DynArray[KeyFile, shared.PAGE]:
    page: DynArray[KeyFile, shared.PAGE] = []
    end: uint256 = min(start + shared.PAGE, self.posterCount)
    for i: uint256 in range(min(start, end), end, bound=shared.PAGE):
        slots: uint256[2] = self.keyFiles[self.posters[i]]
        file: shared.Cid = shared.Cid(codec=convert(slots[1] & 255, uint8), digest=convert(slots[0], bytes32))
        page.append(KeyFile(member=self.posters[i], file=file, count=slots[1] >> 8))
    return page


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
def getFunds() -> (uint256, uint256, uint256, uint256, uint256, uint256):
    """
    @return escrow, paid, claimable, fees, refunded, remaining
    """
    escrow: uint256 = self._escrow(settings)
    fees: uint256 = self.funds >> 128
    claimable: uint256 = escrow - self.paid - fees - self.refunded - self._remaining()
    return escrow, self.paid, claimable, fees, self.refunded, self._remaining()


@external
@view
def getOutcome() -> shared.Outcome:
    return shared.Outcome(
        ended=self._phase() == ENDED,
        scoredRounds=self._get(ROUND) - 1 - self._get(UNSCORED_ROUNDS),
        scoredTrainers=self._get(SCORED_TRAINERS),
        participants=self.readerCount,
    )


@external
@view
def getResults(start: uint256) -> DynArray[shared.Result, shared.PAGE]:
    results: DynArray[shared.Result, shared.PAGE] = []
    end: uint256 = min(start + shared.PAGE, self.readerCount)
    for i: uint256 in range(min(start, end), end, bound=shared.PAGE):
        trainer: address = self.readers[i]
        account: Account = self._load(trainer)
        results.append(
            shared.Result(trainer=trainer, gained=account.gained, lost=account.lost, faults=account.faults)
        )
    return results


@internal
@view
def _phase() -> uint256:
    """
    @dev A round with no upload never closes. So it costs the publisher no round, and members no gas.
    """
    if self._get(ROUND) > self._get(LAST_ROUND):
        return ENDED
    closesAt: uint256 = self._get(CLOSES_AT)
    if len(self.uploads) != 0:
        return UPLOADING if block.timestamp < closesAt else CLOSED
    if block.timestamp >= self._get(EXPIRES_AT):
        return ENDED
    return WAITING if closesAt == 0 else UPLOADING


@internal
@view
def _deadline() -> uint256:
    """
    @dev If it passes with no upload, the first one starts the window anew.
    """
    closesAt: uint256 = self._get(CLOSES_AT)
    if self._phase() == UPLOADING and block.timestamp >= closesAt:
        return block.timestamp + settings.uploadSeconds
    return closesAt


@internal
@pure
def _escrow(chosen: shared.Settings) -> uint256:
    return chosen.rounds * chosen.budget + (chosen.rounds + 2) * chosen.fee


@internal
@view
def _remaining() -> uint256:
    return self.funds & (2**128 - 1)


@internal
@view
def _model() -> shared.Cid:
    return shared.Cid(codec=convert(self._get(MODEL_CODEC), uint8), digest=self.modelDigest)


@internal
@view
def _status() -> Status:
    codec: uint8 = convert(self._get(VERDICT_CODEC), uint8)
    phase: uint256 = self._phase()
    round: uint256 = self._get(ROUND)
    return Status(
        timestamp=block.timestamp,
        epoch=staticcall meta.epoch(),
        phase=phase,
        round=round,
        lastRound=round - 1 if phase == ENDED else self._get(LAST_ROUND),
        closesAt=self._deadline() if len(self.uploads) != 0 else min(self._deadline(), self._get(EXPIRES_AT)),
        uploadCount=len(self.uploads),
        uploadsDigest=self.uploadsDigest,
        model=self._model(),
        plainModel=shared.Cid(codec=convert(self._get(PLAIN_CODEC), uint8), digest=self.plainDigest),
        verdict=shared.Cid(codec=codec, digest=self.verdictDigest if codec != 0 else empty(bytes32)),
        reference=self.reference if self.referenceRound == round else empty(shared.Cid),
        awaitsReference=self._get(GUIDED_ROUND) == round and phase <= UPLOADING,
        readerCount=self.readerCount,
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
    return (self.progress >> field) & (TIME_MASK if field >= CLOSES_AT else FIELD_MASK)


@internal
def _set(field: uint256, number: uint256):
    mask: uint256 = TIME_MASK if field >= CLOSES_AT else FIELD_MASK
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
        since=self._since(slot),
        lastUpload=(slot >> LAST_UPLOAD) & ROUND_MASK,
        gained=(slot >> GAINED) & SUM_MASK,
        lost=(slot >> LOST) & SUM_MASK,
        faults=(slot >> FAULTS) & ROUND_MASK,
        scored=(slot >> SCORED) & 1 != 0,
        hasEntry=slot >> HAS_ENTRY != 0,
    )


@internal
def _store(trainer: address, account: Account):
    self.accounts[trainer] = (
        account.claimable
        | account.bid << BID
        | account.since << SINCE
        | account.lastUpload << LAST_UPLOAD
        | account.gained << GAINED
        | account.lost << LOST
        | account.faults << FAULTS
        | convert(account.scored, uint256) << SCORED
        | convert(account.hasEntry, uint256) << HAS_ENTRY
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
