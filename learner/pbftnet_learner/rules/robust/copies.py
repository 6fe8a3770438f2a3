"""The same work, offered more than once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pbftnet_learner.exact import Floats, Mask, dot, ratio, root, total
from pbftnet_learner.geometry import Geometry, Gram
from pbftnet_learner.rules.interface import Uploads
from pbftnet_learner.rules.robust import thresholds
from pbftnet_learner.rules.robust.checks import Comparison, Findings, findings
from pbftnet_learner.rules.robust.features import Features
from pbftnet_learner.rules.robust.history import Memory, unpack_directions


class _Copy(NamedTuple):
    update: int
    reason: str
    proven: bool


def no_new_work(uploads: Uploads, features: Features, memory: Memory) -> tuple[Findings, Mask]:
    """The updates that are empty or copied, and those among them that are so beyond doubt."""
    proven = uploads.geometry.parameters.norms == 0
    found = findings(proven, "it changes no parameter")
    for copy in (*_duplicates(uploads), *_replays(uploads, features, memory)):
        found.setdefault(copy.update, copy.reason)
        proven[copy.update] |= copy.proven
    return found, proven


def _duplicates(uploads: Uploads) -> Iterator[_Copy]:
    """Of updates that are all but equal, the first to be uploaded is the original."""
    gram = uploads.geometry.parameters
    if is_roomy := _is_roomy(uploads.geometry):
        gaps = gram.gaps
        limit = _alike_limit(gaps[np.triu_indices(len(gram), 1)])
    else:
        gaps, limit = ratio(gram.distances, gram.norms), thresholds.EQUAL_GAP
    originals = np.zeros(len(gram), bool)
    for index in np.argsort(uploads.places).tolist():
        if (twins := originals & (gaps[index] <= limit)).any():
            reason = f"it duplicates the update of {uploads.trainers[twins.argmax()]}"
            yield _Copy(
                index, reason, is_roomy and gaps[index, twins].min() <= thresholds.EQUAL_GAP
            )
        else:
            originals[index] = gram.norms[index] > 0


def _replays(uploads: Uploads, features: Features, memory: Memory) -> Iterator[_Copy]:
    """Updates of the last round. Where most repeat themselves, the model has hardly moved."""
    if not (memory.trends and features.last_step.any() and _is_roomy(uploads.geometry)):
        return
    authors = list(memory.trends)
    now = unpack_directions(features.packed)
    past = unpack_directions([trend.last for trend in memory.trends.values()])
    gaps = root(2 - 2 * ratio(now @ past.T, root(dot(now, now)[:, None] * dot(past, past))))
    nearest = gaps.min(axis=1)
    if (usual := float(np.median(nearest))) < thresholds.DIVERSE_GAP:
        return
    for index, trainer in enumerate(uploads.trainers):
        author, gap = authors[gaps[index].argmin()], nearest[index]
        own = gaps[index, authors.index(trainer)] if trainer in memory.trends else 0.0
        if gap < max(thresholds.ALIKE_GAP, thresholds.REPLAY_SHARE * min(own, usual)):
            own_past = "its author's last update"
            what = own_past if author == trainer else f"the last update of {author}"
            yield _Copy(index, f"it repeats {what}", gap <= thresholds.EQUAL_GAP)


def allies(seen: Comparison) -> Mask:
    """A row for each update: the others of its colluding group, if it is in one.

    They are unusually alike, as they stand or once the consensus is left out. That is no
    accusation, since their data may be alike.
    """
    if not _is_roomy(seen.geometry):
        return np.zeros_like(seen.others)
    directions = Gram(seen.geometry.parameters.cosines)
    plainly = _close(seen, directions)
    seen = seen.narrowed(~plainly.any(axis=1))
    baseline = seen.baseline.astype(float)
    products = directions.products_with(baseline)
    along = ratio(products, root(total(products * baseline)))
    return plainly | _close(seen, Gram(directions.products - along[:, None] * along))


def groups(ties: Mask, least: int = 2) -> Mask:
    """The ties among those who have that many. One close neighbour is common by chance."""
    while True:
        members = ties.sum(axis=1) >= least
        if (kept := ties & members & members[:, None]).sum() == ties.sum():
            return ties
        ties = kept


def _close(seen: Comparison, vectors: Gram) -> Mask:
    """A larger group stands out more, since its farthest member is still near."""
    ranked = np.sort(np.where(seen.others & seen.original, vectors.gaps, np.inf), axis=1)
    close = np.zeros_like(seen.others)
    for count in (2, 4):
        if seen.baseline.sum() > 2 and seen.original.sum() > count + 1:
            usual = min(seen.usual(ranked[:, count - 1]), float(root(2)))
            ties = seen.others & (vectors.gaps < thresholds.COLLUDING_SHARE * usual)
            close |= groups(ties, count)
    return close


def out_of_turn(allies: Mask, round: int) -> Findings:
    """A group may be one data set under several names, so its members take turns at one sale."""
    earlier = np.tril(allies).sum(axis=1)
    reason = (
        "it is one of {} like updates, which take turns at one sale "
        "unless the task lists its [trainers]"
    )
    size = 1 + allies.sum(axis=1)
    return findings(earlier != round % size, reason, size)


def _is_roomy(geometry: Geometry) -> bool:
    return geometry.size >= thresholds.FEW_PARAMETERS


def _alike_limit(gaps: Floats) -> float:
    """Honest trainers with like data and large batches come close too, so look at the rest."""
    diverse = gaps.size and np.median(gaps) > thresholds.DIVERSE_GAP
    return thresholds.ALIKE_GAP if diverse else thresholds.EQUAL_GAP
