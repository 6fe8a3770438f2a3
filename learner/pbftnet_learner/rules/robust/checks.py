"""The robust rule's checks. Each gives a reason for every update that it doubts, by its index.

docs/scoring.md has the reasoning.
"""

from copy import replace
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pbftnet_learner.exact import Floats, Mask, dot, ratio, root, total, unit
from pbftnet_learner.geometry import Geometry
from pbftnet_learner.rules.robust import thresholds
from pbftnet_learner.rules.robust.features import Features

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
        ranked = np.sort(figures[self.baseline & among])
        return float(ranked[len(ranked) // 2]) if len(ranked) else 0.0

    @cached_property
    def others(self) -> Mask:
        """A row for each update, which leaves it out."""
        return ~np.eye(len(self.baseline), dtype=bool)

    @cached_property
    def is_real(self) -> Mask:
        """Whose updates recoil as clearly as only real data makes them."""
        usual = thresholds.REAL_SHARE * self.usual(self.features.recoil)
        return self.features.recoil > max(thresholds.REAL_RECOIL, usual)


def unlearning(seen: Comparison) -> Findings:
    """Wrong labels, fabricated data and reversed updates.

    The model is wrong about rare data too, but real data makes up for that with its recoil.
    """
    features = seen.features
    conduct, known = features.conduct, features.turns > 0
    bar = min(seen.usual(conduct), 0) - thresholds.UNLEARNING - seen.geometry.chance
    reason = "it works against what the model has learnt: cosine {:z.2f}"
    return findings(known & (conduct < bar), reason, features.alignment)


def no_recoil(seen: Comparison, reference_recoil: float) -> Findings:
    """Reversed updates in disguise, and echoes of the model's own steps."""
    recoil, turns = seen.features.recoil, seen.features.turns
    if max(seen.usual(recoil, turns > 0), reference_recoil) < thresholds.CLEAR_RECOIL:
        return {}
    bar = -thresholds.WRONG_RECOIL - seen.geometry.chance - ratio(thresholds.CLEAR_RECOIL, turns)
    reason = "it asks for more of each step that the model has taken: recoil {:z.2f}"
    return findings(recoil < bar, reason, recoil)


def reversal(seen: Comparison) -> Findings:
    """A trainer who turns. For a newcomer, the other updates stand in for its past."""
    features, found = seen.features, {}
    comparisons = [(features.with_own_past, features.has_past, "its author's earlier updates")]
    if not features.has_past.all() and seen.baseline.sum() > 2:
        rows = zip(seen.geometry.parameters.cosines, seen.others & seen.baseline, strict=True)
        with_peers = np.array([np.sort(row[peers])[peers.sum() // 2] for row, peers in rows])
        comparisons += [(with_peers, ~features.has_past, "what the other updates agree on")]
    for cosines, judged, what in comparisons:
        if (usual := seen.usual(cosines, judged)) > thresholds.REVERSAL:
            bar = -max(thresholds.REVERSAL, usual / 2) - seen.geometry.chance
            reason = f"it reverses {what}: cosine {{:z.2f}}"
            found |= findings(judged & (cosines < bar), reason, cosines)
    return found


def opposed_layers(seen: Comparison) -> Findings:
    """Whatever the data, backpropagation moves all layers with the model or all against it."""
    layers, error = seen.geometry.layers, thresholds.SKETCH_ERROR
    usual = np.median(layers.with_model[:, seen.baseline], axis=1, keepdims=True)
    # A small tensor has a large cosine by chance.
    chance = 2 * np.maximum(error, ratio(1, root(layers.sizes)))
    opposed = (usual > error) & (layers.with_model < -np.maximum(usual / 2, chance))
    share, rest_learns = layers.share(opposed), layers.with_model_over(~opposed) > 2 * error
    reason = "its layers contradict each other: {:.0%} of it unlearns what the rest learns"
    return findings(
        (share > thresholds.OPPOSED_LAYERS) & rest_learns & ~seen.is_real, reason, share
    )


def no_overlap(seen: Comparison) -> Findings:
    """Free riders. Real gradients have a few directions in common, however different the data.

    Noise overlaps with nothing, and neither does the model's own path once that is left out.
    """
    features, geometry = seen.features, seen.geometry
    overlaps, public = geometry.parameters.cosines, np.zeros(len(seen.baseline))
    step = features.last_step
    earlier = features.progress - step * dot(features.progress, step)
    for direction in (step, unit(earlier) * (dot(earlier, earlier) > thresholds.EQUAL_GAP)):
        along = dot(features.directions, direction)
        overlaps, public = overlaps - along[:, None] * along[None, :], public + along * along
    peers = seen.others & seen.original
    overlap = ratio(total((np.abs(overlaps) * peers).T), peers.sum(axis=1))
    public, error = root(public), thresholds.SKETCH_ERROR
    by_chance = thresholds.CHANCES * (geometry.chance + error * public)
    # Noise that is added for privacy dilutes both parts alike.
    strength = np.where(public > 3 * error, np.minimum(1, ratio(public, seen.usual(public))), 1)
    expected = seen.usual(overlap) * strength
    is_empty = overlap < np.minimum(by_chance, thresholds.LEAST_OVERLAP * expected)
    reason = "it looks like noise or the model's own steps: it has {:.2f} of the usual overlap"
    return findings(is_empty & ~seen.is_real, reason, ratio(overlap, expected))


def wild_buffers(seen: Comparison) -> Findings:
    """The median keeps them out of the model, and this keeps them from being paid."""
    lengths = seen.geometry.buffers.norms
    lower_median = -seen.usual(-lengths)
    relative = ratio(lengths, max(lower_median, seen.geometry.model_buffers))
    reason = "its buffers move {:.3g} times as far as is usual"
    return findings(relative > thresholds.ABSURD_BUFFERS, reason, relative)


def findings(chosen: Mask, reason: str, *figures: Floats) -> Findings:
    """The reason for each chosen update, with its own figures filled in."""
    indices = np.flatnonzero(chosen).tolist()
    return {index: reason.format(*(each[index] for each in figures)) for index in indices}
