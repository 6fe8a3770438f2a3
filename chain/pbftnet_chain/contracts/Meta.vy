# pragma version 0.4.3
# pragma evm-version cancun
"""
@title The committee on the chain
@notice Its members and view, who may publish and train, the tasks, and trainers' reputations.
        It holds no money and has no owner.
"""

from . import blobs
from . import reputation
from . import shared

initializes: reputation


interface Task:
    def getOutcome() -> shared.Outcome: view
    def getResults(start: uint256) -> DynArray[shared.Result, shared.PAGE]: view
    def repayFinisher(member: address, work: uint256): nonpayable


interface Predecessor:
    def isPublisher(account: address) -> bool: view
    def isTrainer(account: address) -> bool: view
    def getReputation(trainer: address, publisher: address, alpha: int256) -> shared.Reputation: view


struct Member:
    id: uint256
    account: address
    publicKey: bytes32
    multiaddr: String[320]


# Moves an account's standing in a role from `standing` to the next. Odd means admitted, and a
# standing never comes back, so neither does a vote.
struct Admission:
    account: address
    role: uint256
    standing: uint256


struct TaskEntry:
    publisher: address
    # Its place in `openTasks`, from 1; 0 once finished.
    place: uint256
    credited: uint256


# How often a publisher has published the same thing, and the task that it made last.
struct Publications:
    count: uint256
    latest: address


# An account of the predecessor. With a publisher, only its reputation as that publisher sees it.
struct Carried:
    account: address
    publisher: address


event ViewChanged:
    epoch: indexed(uint256)
    viewNumber: uint256


event EpochStarted:
    epoch: indexed(uint256)


event StandingChanged:
    account: indexed(address)
    role: indexed(uint256)
    admitted: bool


event TaskAdded:
    task: indexed(address)
    publisher: indexed(address)


event ModelRecorded:
    digest: indexed(bytes32)
    task: indexed(address)
    publisher: address
    codec: uint8
    round: uint256


event TaskFinished:
    task: indexed(address)
    counted: bool


VERSION: public(constant(uint256)) = 2
PUBLISHER: constant(uint256) = 0
TRAINER: constant(uint256) = 1
MAX_OPEN_TASKS: constant(uint256) = 1024
MAX_OPEN_TASKS_EACH: constant(uint256) = 64
MAX_MEMBER_BYTES: constant(uint256) = 512
MAX_ADMISSIONS: constant(uint256) = 128
DAY: constant(uint256) = 86400

committeeId: public(immutable(bytes32))
# A time, since on some chains `block.number` counts the blocks of another.
createdAt: public(immutable(uint256))
taskBlueprint: public(immutable(address))
graceSeconds: public(immutable(uint256))
minRounds: public(immutable(uint256))
minTrainers: public(immutable(uint256))
# The meta contract that this one succeeds, if any.
predecessor: public(immutable(address))
# The deployer, until it has carried the predecessor's accounts over or the members change.
carrier: public(address)

epoch: public(uint256)
viewNumber: public(uint256)
# A blob for each. In storage, the largest committee would not fit in one transaction's gas.
members: DynArray[address, shared.MAX_MEMBERS]
# A member's bit in a set of voters; 0 for anybody else.
seats: HashMap[address, uint256]
# The voters so far, by the digest of a motion.
ballots: HashMap[bytes32, uint256]

standings: public(HashMap[address, HashMap[uint256, uint256]])
tasks: public(HashMap[address, TaskEntry])
finishedAt: public(HashMap[address, uint256])
openTasks: DynArray[address, MAX_OPEN_TASKS]
openTaskCounts: HashMap[address, uint256]
allTasks: HashMap[uint256, address]
taskCount: public(uint256)
publications: public(HashMap[address, HashMap[bytes32, Publications]])


@deploy
def __init__(
    committee: bytes32,
    epoch: uint256,
    members: DynArray[Member, shared.MAX_MEMBERS],
    blueprint: address,
    grace: uint256,
    rounds: uint256,
    trainers: uint256,
    earlier: address,
):
    assert blueprint.is_contract, "no blueprint"
    assert grace >= DAY and grace <= 365 * DAY, "grace out of range"
    committeeId = committee
    createdAt = block.timestamp
    taskBlueprint = blueprint
    graceSeconds = grace
    minRounds = rounds
    minTrainers = trainers
    predecessor = earlier
    if earlier != empty(address):
        self.carrier = msg.sender
    reputation.__init__()
    self._seat(epoch, members)


# The committee


@external
@view
def getCommittee() -> (bytes32, uint256, uint256, DynArray[Member, shared.MAX_MEMBERS]):
    members: DynArray[Member, shared.MAX_MEMBERS] = []
    for blob: address in self.members:
        members.append(self._member(blob))
    return committeeId, self.epoch, self.viewNumber, members


@external
@view
def isMember(account: address) -> bool:
    return self.seats[account] != 0


@external
@view
def getPrimaryAddress() -> address:
    return self._member(self.members[self.viewNumber % len(self.members)]).account


@external
@view
def getPrimaryIp() -> String[320]:
    return self._member(self.members[self.viewNumber % len(self.members)]).multiaddr


@external
@view
def hasVotedForView(account: address, viewNumber: uint256) -> bool:
    return self.ballots[self._view_motion(viewNumber)] & self.seats[account] != 0


@external
def changeView(epoch: uint256, viewNumber: uint256, signatures: Bytes[shared.MAX_SIGNATURES_BYTES]):
    """
    @notice Count the caller's vote and the signed ones. At a quorum, the view is `viewNumber`.
    """
    assert epoch == self.epoch, "wrong epoch"
    motion: bytes32 = self._view_motion(viewNumber)
    voters: uint256 = self._voters(motion, signatures)
    # The slowest members' votes arrive after the quorum's, which is no mistake of theirs.
    if viewNumber > self.viewNumber and self._carries(motion, voters):
        self.viewNumber = viewNumber
        log ViewChanged(epoch=epoch, viewNumber=viewNumber)


@external
def handOver(
    epoch: uint256,
    members: DynArray[Member, shared.MAX_MEMBERS],
    signatures: Bytes[shared.MAX_SIGNATURES_BYTES],
):
    """
    @notice Start the next epoch. Anyone may relay a quorum of the present members' signatures.
    """
    assert epoch == self.epoch + 1, "wrong epoch"
    digest: bytes32 = shared._typed_digest(
        keccak256(
            abi_encode(
                keccak256("Handover(uint256 epoch,bytes32 members)"),
                epoch,
                keccak256(abi_encode(members)),
            )
        )
    )
    assert self._is_quorum(self._signers(digest, signatures)), "too few signatures"
    for blob: address in self.members:
        self.seats[self._member(blob).account] = 0
    # Those who leave may still control the predecessor.
    self.carrier = empty(address)
    self._seat(epoch, members)


@external
@view
def hasQuorum(epoch: uint256, digest: bytes32, signatures: Bytes[shared.MAX_SIGNATURES_BYTES]) -> bool:
    """
    @notice Whether a quorum of the present members signed `digest`.
    """
    assert epoch == self.epoch, "wrong epoch"
    return self._is_quorum(self._signers(digest, signatures))


@internal
def _seat(epoch: uint256, members: DynArray[Member, shared.MAX_MEMBERS]):
    assert len(members) > 0, "no members"
    self.members = []
    for i: uint256 in range(len(members), bound=shared.MAX_MEMBERS):
        account: address = members[i].account
        # A bad signature recovers to the zero address, so that must never have a seat.
        assert account != empty(address), "member without an account"
        assert self.seats[account] == 0, "members share an account"
        assert i == 0 or members[i - 1].id < members[i].id, "members out of order"
        self.seats[account] = 1 << i
        self.members.append(raw_create(concat(blobs.ECHO, blobs.ECHO, abi_encode(members[i]))))
    self.epoch = epoch
    self.viewNumber = 0
    log EpochStarted(epoch=epoch)


@internal
@view
def _member(blob: address) -> Member:
    return abi_decode(raw_call(blob, b"", max_outsize=MAX_MEMBER_BYTES, is_static_call=True), Member)


@internal
@view
def _view_motion(viewNumber: uint256) -> bytes32:
    return shared._typed_digest(
        keccak256(abi_encode(keccak256("View(uint256 epoch,uint256 view)"), self.epoch, viewNumber))
    )


@internal
@view
def _signers(digest: bytes32, signatures: Bytes[shared.MAX_SIGNATURES_BYTES]) -> uint256:
    assert len(signatures) % shared.SIGNATURE_BYTES == 0, "malformed signatures"
    signers: uint256 = 0
    for i: uint256 in range(len(signatures) // shared.SIGNATURE_BYTES, bound=shared.MAX_MEMBERS):
        start: uint256 = i * shared.SIGNATURE_BYTES
        signer: address = ecrecover(
            digest,
            convert(slice(signatures, start + 64, 1), uint8),
            extract32(signatures, start),
            extract32(signatures, start + 32),
        )
        seat: uint256 = self.seats[signer]
        assert seat != 0, "not a member's signature"
        assert signers & seat == 0, "repeated signature"
        signers |= seat
    return signers


@internal
@view
def _voters(digest: bytes32, signatures: Bytes[shared.MAX_SIGNATURES_BYTES]) -> uint256:
    voters: uint256 = self._signers(digest, signatures) | self.seats[msg.sender]
    assert voters != 0, "not a member"
    return voters


@internal
@view
def _is_quorum(voters: uint256) -> bool:
    size: uint256 = len(self.members)
    count: uint256 = 0
    for i: uint256 in range(size, bound=shared.MAX_MEMBERS):
        count += (voters >> i) & 1
    return count >= (size + (size - 1) // 3 + 2) // 2


@internal
def _carries(motion: bytes32, voters: uint256) -> bool:
    everyone: uint256 = self.ballots[motion] | voters
    if self._is_quorum(everyone):
        return True
    self.ballots[motion] = everyone
    return False


# Publishers and trainers


@external
def voteAdmissions(
    epoch: uint256,
    admissions: DynArray[Admission, MAX_ADMISSIONS],
    signatures: Bytes[shared.MAX_SIGNATURES_BYTES],
):
    """
    @notice Count the caller's vote and the signed ones for admitting or removing each account.
    """
    assert epoch == self.epoch, "wrong epoch"
    digest: bytes32 = shared._typed_digest(
        keccak256(
            abi_encode(
                keccak256("Admissions(uint256 epoch,bytes32 admissions)"),
                epoch,
                keccak256(abi_encode(admissions)),
            )
        )
    )
    voters: uint256 = self._voters(digest, signatures)
    for admission: Admission in admissions:
        assert admission.role <= TRAINER, "unknown role"
        if admission.standing != self.standings[admission.account][admission.role]:
            continue
        if self._carries(keccak256(abi_encode(epoch, admission)), voters):
            self._advance_standing(admission.account, admission.role)


@external
def carryOver(entries: DynArray[Carried, MAX_ADMISSIONS], isLast: bool):
    """
    @notice Copy admissions and reputations from the predecessor. The deployer only says which.
    @dev A copy, since whoever are the predecessor's members can go on changing what it says.
    """
    assert msg.sender == self.carrier, "not carrying over"
    earlier: Predecessor = Predecessor(predecessor)
    for entry: Carried in entries:
        account: address = entry.account
        reputation._carry(
            account, entry.publisher, staticcall earlier.getReputation(account, entry.publisher, 0)
        )
        if entry.publisher != empty(address):
            continue
        if self.standings[account][PUBLISHER] == 0 and staticcall earlier.isPublisher(account):
            self._advance_standing(account, PUBLISHER)
        if self.standings[account][TRAINER] == 0 and staticcall earlier.isTrainer(account):
            self._advance_standing(account, TRAINER)
    if isLast:
        self.carrier = empty(address)


@internal
def _advance_standing(account: address, role: uint256):
    self.standings[account][role] += 1
    log StandingChanged(account=account, role=role, admitted=self._is_admitted(account, role))


@external
@view
def isPublisher(account: address) -> bool:
    return self._is_admitted(account, PUBLISHER)


@external
@view
def isTrainer(account: address) -> bool:
    return self._is_admitted(account, TRAINER)


@internal
@view
def _is_admitted(account: address, role: uint256) -> bool:
    return self.standings[account][role] % 2 == 1


# Tasks


@external
@payable
def addTaskAddress(
    settings: shared.Settings,
    trainers: DynArray[uint256, shared.MAX_TRAINERS],
    description: Bytes[blobs.MAX_BYTES],
    identity: bytes32,
    serial: uint256,
) -> address:
    """
    @notice Create a task, with the money sent as its escrow.
    @param trainers Who may join, in rising order: address << 64 | weight. Empty for anyone admitted.
    @param description What only members and trainers read, such as the rule's name.
    @param identity The publisher's name for what it publishes.
    @param serial How often it has published that before. So sending this twice cannot pay twice.
    @dev The address follows from all of these, so no reorganisation puts another task there.
    """
    assert self._is_admitted(msg.sender, PUBLISHER), "not an admitted publisher"
    assert serial == self.publications[msg.sender][identity].count, "already published"
    assert len(self.openTasks) < MAX_OPEN_TASKS, "too many open tasks"
    assert self.openTaskCounts[msg.sender] < MAX_OPEN_TASKS_EACH, "too many open tasks of this publisher"
    salt: bytes32 = keccak256(abi_encode(msg.sender, identity, serial))
    blob: address = raw_create(concat(blobs.ECHO, blobs.ECHO, description), salt=salt)
    task: address = create_from_blueprint(
        taskBlueprint, msg.sender, graceSeconds, settings, trainers, blob, value=msg.value, salt=salt
    )
    self.publications[msg.sender][identity] = Publications(count=serial + 1, latest=task)
    self.openTaskCounts[msg.sender] += 1
    self.openTasks.append(task)
    self.tasks[task].publisher = msg.sender
    self.tasks[task].place = len(self.openTasks)
    self.allTasks[self.taskCount] = task
    self.taskCount += 1
    log TaskAdded(task=task, publisher=msg.sender)
    return task


@external
@view
def getTasks(start: uint256) -> DynArray[address, shared.PAGE]:
    """
    @notice A page of all the tasks that there have been, oldest first.
    """
    page: DynArray[address, shared.PAGE] = []
    end: uint256 = min(start + shared.PAGE, self.taskCount)
    for i: uint256 in range(min(start, end), end, bound=shared.PAGE):
        page.append(self.allTasks[i])
    return page


@external
@view
def getOpenTasks() -> DynArray[address, MAX_OPEN_TASKS]:
    return self.openTasks


@external
def recordModel(round: uint256, model: shared.Cid):
    publisher: address = self.tasks[msg.sender].publisher
    assert publisher != empty(address), "not a task"
    log ModelRecorded(
        digest=model.digest, task=msg.sender, publisher=publisher, codec=model.codec, round=round
    )


@external
def finishTask(task: address):
    """
    @notice Add an ended task's scores to its trainers' reputations, and take it off the open list.
            Anyone may call this. It takes one call for every 128 trainers.
    """
    gasAtStart: uint256 = msg.gas
    entry: TaskEntry = self.tasks[task]
    assert entry.publisher != empty(address), "not a task"
    assert entry.place != 0, "already finished"
    outcome: shared.Outcome = staticcall Task(task).getOutcome()
    assert outcome.ended, "the task has not ended"

    counted: bool = outcome.scoredRounds >= minRounds and outcome.scoredTrainers >= minTrainers
    results: DynArray[shared.Result, shared.PAGE] = staticcall Task(task).getResults(entry.credited)
    for result: shared.Result in results:
        reputation._credit(entry.publisher, result if counted else self._faults_only(result))
    self.tasks[task].credited = entry.credited + len(results)

    if entry.credited + len(results) == outcome.participants:
        last: address = self.openTasks.pop()
        if last != task:
            self.openTasks[entry.place - 1] = last
            self.tasks[last].place = entry.place
        self.tasks[task].place = 0
        self.finishedAt[task] = block.timestamp
        self.openTaskCounts[entry.publisher] -= 1
        log TaskFinished(task=task, counted=counted)
    if self.seats[msg.sender] != 0:
        extcall Task(task).repayFinisher(msg.sender, gasAtStart - msg.gas)


@internal
@pure
def _faults_only(result: shared.Result) -> shared.Result:
    """
    @dev A small task's gains are cheap to stage, but nobody can stage another's fault. The gains
         still make up for faults, or else a trainer of small tasks could only ever lose.
    """
    madeUp: uint256 = min(result.faults, result.gained // shared.WHOLE_ROUND)
    return shared.Result(trainer=result.trainer, gained=0, lost=0, faults=result.faults - madeUp)


# Reputation


@external
@view
def getReputation(trainer: address, publisher: address, alpha: int256) -> shared.Reputation:
    """
    @notice Reputation with this publisher, with all others, and their mix by `alpha`.
    """
    assert alpha >= 0 and alpha <= shared.ONE, "alpha out of range"
    direct: int256 = 0
    indirect: int256 = 0
    direct, indirect = reputation._read(trainer, publisher, predecessor != empty(address))
    return shared.Reputation(
        direct=direct,
        indirect=indirect,
        combined=(alpha * direct + (shared.ONE - alpha) * indirect) // shared.ONE,
    )
