"""Colluding groups: three or more updates that are unusually alike.

To be in one is no accusation, since honest sites can have like data.
"""

import numpy as np

from pbftnet_learner.exact import Floats, Mask, ratio, root, total
from pbftnet_learner.geometry import Gram
from pbftnet_learner.rules.robust import thresholds
from pbftnet_learner.rules.robust.checks import Comparison, Findings, findings
from pbftnet_learner.rules.robust.features import is_roomy


def ties(seen: Comparison, was_in_group: Mask) -> Mask:
    """A row for each update: the others in its group.

    They are alike as they stand, or once the consensus of the rest is left out.
    """
    if not is_roomy(seen.geometry):
        return np.zeros_like(seen.others)
    were_tied = was_in_group & was_in_group[:, None]
    shares = np.where(were_tied, thresholds.LOOSELY_COLLUDING_SHARE, thresholds.COLLUDING_SHARE)
    directions = Gram(seen.geometry.parameters.cosines)
    plain = _close(seen, directions, shares)
    seen = seen.narrowed(~plain.any(axis=1))
    return plain | _close(seen, _beyond_consensus(directions, seen.baseline), shares)


def own_overlap(seen: Comparison, in_group: Mask) -> Floats:
    """Each update's mean overlap with those in no group, once their consensus is left out.

    What sets real data apart from the consensus also brings it nearer to some updates, and farther
    from others. What is added to a mean of other updates does not.
    """
    outsiders = seen.original & ~in_group
    rest = _beyond_consensus(Gram(seen.geometry.parameters.cosines), outsiders)
    return ratio(total(np.abs(rest.cosines[outsiders])), outsiders.sum() * (outsiders.sum() > 1))


def minorities(ties: Mask) -> Mask:
    """The groups of at most half of the updates. A larger one is simply what is usual."""
    ties = _among_those_with(2, ties)
    return np.asarray(ties & (2 * (1 + ties.sum(axis=1, keepdims=True)) <= len(ties)))


def out_of_turn(allies: Mask, round: int) -> Findings:
    """A group may be one data set under several names, so its members take turns at one sale."""
    earlier, size = np.tril(allies).sum(axis=1), 1 + allies.sum(axis=1)
    reason = (
        "it is one of {} like updates, which take turns at one sale "
        "unless the task lists its [trainers]"
    )
    return findings(earlier != round % size, reason, size)


def _beyond_consensus(directions: Gram, of: Mask) -> Gram:
    """The directions, without their parts along the mean of these."""
    weights = of.astype(float)
    products = directions.products_with(weights)
    along = ratio(products, root(total(products * weights)))
    return Gram(directions.products - along[:, None] * along)


def _close(seen: Comparison, vectors: Gram, shares: Floats) -> Mask:
    """One close neighbour is common by chance. Two are not, and four stand out even more."""
    ranked = np.sort(np.where(seen.others & seen.original, vectors.gaps, np.inf), axis=1)
    # A copy is tied only to its original, and does not make its neighbours a group.
    twins = seen.geometry.parameters.gaps <= thresholds.ALIKE_GAP
    pairs = seen.others & (twins | seen.original & seen.original[:, None])
    close = np.zeros_like(pairs)
    for count, share in ((2, shares), (4, thresholds.LOOSELY_COLLUDING_SHARE)):
        if seen.baseline.sum() > 2 and seen.original.sum() > count + 1:
            usual = min(seen.usual(ranked[:, count - 1]), float(root(2)))
            close |= _among_those_with(count, pairs & (vectors.gaps < share * usual))
    return close


def _among_those_with(count: int, ties: Mask) -> Mask:
    """The ties that are left once everyone with fewer has been dropped."""
    while True:
        members = ties.sum(axis=1) >= count
        if (kept := ties & members & members[:, None]).sum() == ties.sum():
            return ties
        ties = kept
