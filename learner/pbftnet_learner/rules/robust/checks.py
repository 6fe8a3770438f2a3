"""The robust rule's checks. Each gives a reason for every update that it doubts, by its index.

docs/explanation/scoring.md has the reasoning.
"""

from copy import replace
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pbftnet_learner.exact import Floats, Mask, dot, ratio, root, total, unit
from pbftnet_learner.geometry import Geometry
from pbftnet_learner.rules.robust import thresholds
from pbftnet_learner.rules.robust.features import Features, chance

type Findings = dict[int, str]


@dataclass(frozen=True, eq=False)
class Comparison:
    """A round's updates, and the baseline set: those that show what is usual."""

    geometry: Geometry
    features: Features
    original: Mask
    """The updates that are neither empty nor copies."""
    baseline: Mask

    @classmethod
    def of(cls, geometry: Geometry, features: Features, original: Mask) -> Comparison:
        everyone = cls(geometry, features, original, np.ones_like(original))
        return everyone.narrowed(original)

    def narrowed(self, chosen: Mask) -> Comparison:
        """With only these in the baseline, if that leaves any."""
        baseline = self.baseline & chosen
        return replace(self, baseline=baseline) if baseline.any() else self

    def usual(self, figures: Floats, among: Mask | bool = True) -> float:
        """The baseline's median. Of two in the middle it is the higher, so two can be compared."""
        return _upper_median(figures[self.baseline & among])

    @cached_property
    def others(self) -> Mask:
        """A row for each update, which leaves it out."""
        return ~np.eye(len(self.baseline), dtype=bool)

    @cached_property
    def recoils(self) -> Mask:
        """Whose updates recoil about as clearly as is usual, which takes real data."""
        usual = self.usual(self.features.recoil)
        return self.features.recoil > max(thresholds.REAL_SHARE * usual, thresholds.WRONG_RECOIL)


def unlearning(seen: Comparison) -> Findings:
    """Wrong labels, fabricated data and reversed updates.

    The model is wrong about rare data too, but real data makes up for that with its recoil.
    """
    features = seen.features
    recoil = np.minimum(features.recoil, max(seen.usual(features.recoil), 0))
    conduct, known = features.alignment + thresholds.RECOIL_WEIGHT * recoil, features.turns > 0
    bar = min(seen.usual(conduct), 0) - thresholds.UNLEARNING - chance(seen.geometry)
    reason = "it works against what the model has learnt: cosine {:z.2f}"
    return findings(known & (conduct < bar), reason, features.alignment)


def no_recoil(seen: Comparison, reference_recoil: float) -> Findings:
    """Reversed updates in disguise, and echoes of the model's own steps."""
    recoil, turns = seen.features.recoil, seen.features.turns
    if max(seen.usual(recoil, turns > 0), reference_recoil) < thresholds.CLEAR_RECOIL:
        return {}
    by_chance = ratio(chance(seen.geometry), root(np.minimum(turns, 1 / thresholds.UPTAKE)))
    bar = -thresholds.WRONG_RECOIL - by_chance - ratio(thresholds.CLEAR_RECOIL, turns)
    reason = "it asks for more of each step that the model has taken: recoil {:z.2f}"
    return findings(recoil < bar, reason, recoil)


def reversal(seen: Comparison) -> Findings:
    """A trainer who turns. Data may change, so a mere lack of resemblance does not count."""
    cosines, has_past = seen.features.with_own_past, seen.features.has_past
    if (usual := seen.usual(cosines, has_past)) < thresholds.REVERSAL:
        return {}
    reason = "it reverses its author's earlier updates: cosine {:z.2f}"
    return findings(cosines < _reversed_below(seen, usual), reason, cosines)


def dissent(seen: Comparison, guided: bool) -> Findings:
    """A newcomer has no past, so the baseline stands in: if it agrees, or a reference chose it."""
    newcomers = ~seen.features.has_past
    if not (newcomers.any() and (guided or seen.baseline.sum() > 2)):
        return {}
    rows = zip(seen.geometry.parameters.cosines, seen.others & seen.baseline, strict=True)
    cosines = np.array([_upper_median(row[peers]) for row, peers in rows])
    if (usual := seen.usual(cosines)) < thresholds.REVERSAL and not guided:
        return {}
    reason = "it disagrees with a consensus of the other updates: cosine {:z.2f}"
    return findings(newcomers & (cosines < _reversed_below(seen, usual)), reason, cosines)


def opposed_layers(seen: Comparison) -> Findings:
    """Whatever the data, backpropagation moves all layers with the model or all against it."""
    layers, error = seen.geometry.layers, thresholds.SKETCH_ERROR
    usual = np.median(layers.with_model[:, seen.baseline], axis=1, keepdims=True)
    # A small tensor has a large cosine by chance.
    by_chance = 2 * np.maximum(error, ratio(1, root(layers.sizes)))
    opposed = (usual > error) & (layers.with_model < -np.maximum(usual / 2, by_chance))
    share, rest_learns = layers.share(opposed), layers.with_model_over(~opposed) > 2 * error
    reason = "its layers contradict each other: {:.0%} of it unlearns what the rest learns"
    return findings(
        (share > thresholds.OPPOSED_LAYERS) & rest_learns & ~seen.recoils, reason, share
    )


def no_overlap(seen: Comparison, needed: Mask) -> Findings:
    """Free riders. Real gradients have a few directions in common, however different the data.

    Noise overlaps with nothing, and neither does the model's own path once that is left out. Nor
    does data with features of its own, but a reference shows that it is `needed`.
    """
    features, geometry, error = seen.features, seen.geometry, thresholds.SKETCH_ERROR
    cosines, peers = geometry.parameters.cosines, seen.others & seen.original
    rest, squares, step = cosines, np.zeros(len(peers)), features.last_step
    earlier = features.progress - step * dot(features.progress, step)
    for direction in (step, unit(earlier) * (dot(earlier, earlier) > thresholds.EQUAL_GAP)):
        along = dot(features.directions, direction)
        rest, squares = rest - along[:, None] * along, squares + along * along
    on_path = root(squares)
    whole, off_path = (
        ratio(total((np.abs(each) * peers).T), peers.sum(axis=1)) for each in (cosines, rest)
    )
    follows_path = on_path > thresholds.ON_PATH
    # Noise that is added for privacy dilutes the parts on and off the path alike.
    strength = np.minimum(1, ratio(on_path, seen.usual(on_path)))
    overlap = np.where(follows_path, off_path, whole)
    usual = np.where(follows_path, seen.usual(off_path), seen.usual(whole))
    relative = ratio(overlap, usual * np.where(follows_path, strength, 1))
    by_chance = thresholds.NOISE_CHANCES * (chance(geometry) + 2 * error * on_path)
    was_aligned = features.mean_alignment > chance(geometry) + error
    has_signal = seen.recoils | (was_aligned | needed) & ~follows_path
    is_empty = (overlap < by_chance) & (relative < thresholds.LEAST_OVERLAP)
    reason = "it looks like noise or the model's own steps: it has {:.2f} of the usual overlap"
    return findings(is_empty & (usual > chance(geometry)) & ~has_signal, reason, relative)


def wild_buffers(seen: Comparison) -> Findings:
    """The median keeps them out of the model, and this keeps them from being paid."""
    lengths = seen.geometry.buffers.norms
    lower_median = -seen.usual(-lengths)
    relative = ratio(lengths, max(lower_median, seen.geometry.model_buffers))
    reason = "its buffers move {:.3g} times as far as is usual"
    return findings(relative > thresholds.ABSURD_BUFFERS, reason, relative)


def _reversed_below(seen: Comparison, usual: float) -> float:
    return -max(thresholds.REVERSAL, usual / 2) - chance(seen.geometry)


def _upper_median(figures: Floats) -> float:
    return float(np.sort(figures)[len(figures) // 2]) if len(figures) else 0.0


def findings(chosen: Mask, reason: str, *figures: NDArray[np.number]) -> Findings:
    """The reason for each chosen update, with its own figures filled in."""
    indices = np.flatnonzero(chosen).tolist()
    return {index: reason.format(*(each[index] for each in figures)) for index in indices}
