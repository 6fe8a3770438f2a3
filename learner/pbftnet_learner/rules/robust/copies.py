"""The same work, offered more than once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pbftnet_learner.exact import Floats, Mask, dot, ratio, root
from pbftnet_learner.rules.interface import Uploads
from pbftnet_learner.rules.robust import thresholds
from pbftnet_learner.rules.robust.checks import Findings, findings
from pbftnet_learner.rules.robust.features import Features, is_roomy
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
    if roomy := is_roomy(uploads.geometry):
        gaps = gram.gaps
        limit = _alike_limit(gaps[np.triu_indices(len(gram), 1)])
    else:
        gaps, limit = ratio(gram.distances, gram.norms), thresholds.EQUAL_GAP
    originals = np.zeros(len(gram), bool)
    for index in np.argsort(uploads.places).tolist():
        if (twins := originals & (gaps[index] <= limit)).any():
            reason = f"it duplicates the update of {uploads.trainers[twins.argmax()]}"
            yield _Copy(index, reason, roomy and gaps[index, twins].min() <= thresholds.EQUAL_GAP)
        else:
            originals[index] = gram.norms[index] > 0


def _replays(uploads: Uploads, features: Features, memory: Memory) -> Iterator[_Copy]:
    """Updates of the last round. Where most repeat themselves, the model has hardly moved."""
    if not (memory.trends and features.last_step.any() and is_roomy(uploads.geometry)):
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


def _alike_limit(gaps: Floats) -> float:
    """Honest trainers with like data and large batches come close too, so look at the rest."""
    diverse = gaps.size and np.median(gaps) > thresholds.DIVERSE_GAP
    return thresholds.ALIKE_GAP if diverse else thresholds.EQUAL_GAP
