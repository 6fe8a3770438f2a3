# pragma version 0.4.3
"""
@title Trainers' reputations
@notice A reputation is (gained - lost) / (gained + lost + PRIOR), over all the rounds in which a
        trainer was scored. So a gain never lowers it, and as old rounds fade it returns to 0.
@dev Fading is done by weighing new rounds more: the weight doubles over each half-life, and then
     all amounts are halved. So the result does not depend on when a record was last written.
"""

from . import shared


# Hundredths of a round, times the weight that a round had when it was added.
struct Record:
    gained: uint256
    # Losses that every publisher sees.
    faults: uint256
    # Losses that rest on something that the task's publisher controls. Only it sees them.
    disputed: uint256


HALF_LIFE: constant(uint256) = 60 * 86400
PRIOR: constant(uint256) = 2 * shared.WHOLE_ROUND
# A loss that has faded below this part of a round is forgotten.
FORGOTTEN_BELOW: constant(uint256) = 64
AMOUNT_MASK: constant(uint256) = 2**72 - 1
# No finite record gives exactly 1 or -1.
MOST_CARRIED: constant(int256) = shared.ONE * 99 // 100
CARRIED_OFFSET: constant(int256) = 2**100

started: immutable(uint256)
# Packed records, by trainer, and by trainer and publisher.
overall: HashMap[address, uint256]
byPublisher: HashMap[address, HashMap[address, uint256]]
# The direct and indirect balance that a trainer brought along, by publisher. The zero address stands
# for every publisher without an entry.
carried: HashMap[address, HashMap[address, uint256]]


@deploy
def __init__():
    started = block.timestamp


@internal
def _credit(publisher: address, result: shared.Result):
    weight: uint256 = self._weight()
    gained: uint256 = result.gained * weight
    faults: uint256 = result.faults * shared.WHOLE_ROUND * weight
    disputed: uint256 = result.lost * weight
    if gained + faults != 0:
        self.overall[result.trainer] = self._added(self.overall[result.trainer], gained, faults, 0)
    if gained + faults + disputed != 0:
        own: uint256 = self.byPublisher[result.trainer][publisher]
        self.byPublisher[result.trainer][publisher] = self._added(own, gained, faults, disputed)


@internal
def _carry(trainer: address, publisher: address, before: shared.Reputation):
    """
    @dev Gives the trainer as many rounds as make these reputations, which then fade like any other.
    """
    direct: uint256 = convert(self._balance_for(before.direct) + CARRIED_OFFSET, uint256)
    indirect: uint256 = convert(self._balance_for(before.indirect) + CARRIED_OFFSET, uint256)
    self.carried[trainer][publisher] = direct << 128 | indirect


@internal
@view
def _read(trainer: address, publisher: address, mayHaveCarried: bool) -> (int256, int256):
    """
    @return The direct reputation, with this publisher, and the indirect one, with all others.
    """
    own: Record = self._unpacked(self.byPublisher[trainer][publisher])
    total: Record = self._unpacked(self.overall[trainer])
    direct: int256 = 0
    indirect: int256 = 0
    if mayHaveCarried:
        slot: uint256 = self.carried[trainer][publisher]
        if slot == 0:
            slot = self.carried[trainer][empty(address)]
        if slot != 0:
            direct = convert(slot >> 128, int256) - CARRIED_OFFSET
            indirect = convert(slot & (2**128 - 1), int256) - CARRIED_OFFSET
    return (
        self._reputation(own.gained, own.faults + own.disputed, direct),
        self._reputation(total.gained - own.gained, total.faults - own.faults, indirect),
    )


@internal
@view
def _reputation(gains: uint256, losses: uint256, carried: int256) -> int256:
    weight: uint256 = self._weight()
    gained: uint256 = gains + (convert(max(carried, 0), uint256) >> self._halvings())
    lost: uint256 = losses + (convert(max(-carried, 0), uint256) >> self._halvings())
    if lost * FORGOTTEN_BELOW < shared.WHOLE_ROUND * weight:
        lost = 0
    balance: int256 = convert(gained, int256) - convert(lost, int256)
    return balance * shared.ONE // convert(gained + lost + PRIOR * weight, int256)


@internal
@pure
def _balance_for(reputation: int256) -> int256:
    bounded: int256 = max(-MOST_CARRIED, min(MOST_CARRIED, reputation))
    return convert(PRIOR * HALF_LIFE, int256) * bounded // (shared.ONE - abs(bounded))


@internal
@view
def _halvings() -> uint256:
    return (block.timestamp - started) // HALF_LIFE


@internal
@view
def _weight() -> uint256:
    return HALF_LIFE + (block.timestamp - started) % HALF_LIFE


@internal
@view
def _unpacked(slot: uint256) -> Record:
    due: uint256 = self._halvings() - (slot >> 216)
    return Record(
        gained=(slot & AMOUNT_MASK) >> due,
        faults=((slot >> 72) & AMOUNT_MASK) >> due,
        disputed=((slot >> 144) & AMOUNT_MASK) >> due,
    )


@internal
@view
def _added(slot: uint256, gained: uint256, faults: uint256, disputed: uint256) -> uint256:
    """
    @dev A field holds four million million rounds, so none spills into the next.
    """
    record: Record = self._unpacked(slot)
    return (
        (record.gained + gained)
        | (record.faults + faults) << 72
        | (record.disputed + disputed) << 144
        | self._halvings() << 216
    )
