"""The robust rule's checks on one round's updates. docs/scoring.md gives the reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pbftnet_learner.exact import Floats, Mask, ratio, root, total
from pbftnet_learner.rules.robust.features import Evidence
from pbftnet_learner.rules.robust.history import Memory

# The fewest updates that have a majority, and the fewest whose overlaps say anything.
_SMALL_CROWD, _LARGE_CROWD = 3, 8
_TRUSTED_BELOW_SUSPICION = 0.2
# Multiples of the median.
_EMPTY, _ABSURD = 0.05, 8.0
_LEAST_SUBSTANCE = 0.3
# Distances between directions.
_ROUNDING, _SAME_WORK = 1e-3, 0.05
# Shares of the usual distance to the second nearest direction.
_TOGETHER, _APART = 0.6, 0.9
_BLOC = 3
_CONSENSUS = 0.15
_RESPONSIVE = 0.25
_ALLOWANCE = 0.6
_SETTLED_AFTER_ROUNDS = 5
# Allies overlap this many times more with each other than with the rest.
_ALLIED = 8.0
# Of an update's squared length.
_TELLING_SHARE = 0.15
# Cosines between sketches are no more precise than this.
_LEAST_SPREAD = 0.02


@dataclass(frozen=True)
class _Norm:
    """What the crowd shows on one cosine."""

    median: float
    spread: float

    @property
    def opposed_below(self) -> float:
        """Negative, and too low to be an honest trainer's bad day."""
        return min(0, self.median - 2 * self.spread) - 0.75 * self.spread

    @property
    def absent_below(self) -> float:
        """Far short of a crowd that is nearly unanimous."""
        return min(self.median / 3, self.median - 5 * self.spread)


class Hearing:
    """Each check compares with the updates that the earlier ones have left clear."""

    def __init__(self, trainers: Sequence[str], evidence: Evidence, memory: Memory) -> None:
        self.flags: dict[str, str] = {}
        self.clear = np.ones(len(trainers), bool)
        self.margin = np.ones(len(trainers))
        """1 for an update well clear of every bar, down to 0.1 for one that barely passed."""
        self.bloc_sizes = np.ones(len(trainers))
        self.response = np.zeros(len(trainers))
        self.usual_length = memory.usual_length
        self._trainers = trainers
        self._evidence = evidence
        self._memory = memory
        self._gram = evidence.geometry.parameters
        self._gaps = root(2 - 2 * self._gram.cosines)

    def hold(self) -> None:
        self._check_lengths()
        self._check_duplicates()
        self._check_replays()
        self._check_buffers()
        self._check_layers()
        self._find_blocs()
        self.response = self._evidence.mean_response(self._crowd())
        # The second pass sets its bars without those whom the first has caught.
        for _ in range(2):
            self._check_against_model()
            self._check_against_own_past()
            self._check_against_peers()
        self._check_conduct()
        self._check_substance()

    def _check_lengths(self) -> None:
        lengths, remembered = self._gram.norms, self._memory.usual_length
        self._flag(lengths == 0, "it changes no parameter")
        crowd = lengths[self._crowd()]
        if len(crowd) >= _SMALL_CROWD:
            self.usual_length = float(np.median(crowd))
        elif remembered and len(crowd):
            # With no majority, the past stands in for one, and is let go of gradually.
            self.usual_length = float(np.clip(crowd.min(), remembered / 2, remembered * 2))
        elif len(crowd):
            # With no past either, nobody can be blamed. Clipping limits the harm.
            model_norm = self._evidence.geometry.model.norm
            self.usual_length = min(float(crowd.min()), model_norm or np.inf)
            return
        relative = ratio(lengths, self.usual_length)
        self._flag(relative > _ABSURD, "it is {:.3g} times as long as the usual update", relative)
        self._flag(relative < _EMPTY, "it is only {:.2g} of the usual update's length", relative)

    def _check_duplicates(self) -> None:
        """The same work is bought once, from whoever has the better record."""
        limit = _same_work_limit(self._gaps[np.triu(self.clear[:, None] & self.clear, 1)])
        kept = np.zeros_like(self.clear)
        for index in np.argsort(self._evidence.suspicion, kind="stable"):
            if (twins := kept & (self._gaps[index] <= max(limit, _ROUNDING))).any():
                original = self._trainers[twins.argmax()]
                self._flag_one(index, f"it duplicates the update of {original}")
            kept[index] = self.clear[index]

    def _check_replays(self) -> None:
        """Where most repeat themselves, as when the model has not moved, no limit is reached."""
        authors = sorted(self._memory.records.keys() | set(self._trainers))
        if not self._memory.records or self.clear.sum() < _SMALL_CROWD:
            return
        gaps = self._evidence.gaps_to_past(authors)
        own = gaps[np.arange(len(gaps)), np.searchsorted(authors, self._trainers)]
        nearest = gaps.min(axis=1)
        limit = _same_work_limit(nearest[self.clear]) - _ROUNDING
        self._flag(own < limit, "it repeats its author's last update")
        usual = np.median(nearest[self.clear])
        for index in np.flatnonzero(nearest < np.minimum(own, usual) / 2 - _ROUNDING):
            self._flag_one(index, f"it repeats the last update of {authors[gaps[index].argmin()]}")

    def _check_buffers(self) -> None:
        if (crowd := self._crowd()).sum() >= _SMALL_CROWD:
            distances = np.median(self._evidence.geometry.buffers.distances[:, crowd], axis=1)
            relative = ratio(distances, np.median(distances[crowd]))
            reason = "its buffers lie {:.3g} times as far from the others' as is usual"
            self._flag(relative > _ABSURD, reason, relative)

    def _check_layers(self) -> None:
        """Whatever the data, backpropagation moves all layers with the model or all against it."""
        if (crowd := self._crowd()).sum() < _SMALL_CROWD:
            return
        layers = self._evidence.geometry.layers
        usual = np.median(layers.with_model[:, crowd], axis=1, keepdims=True)
        # A small tensor has a large cosine by chance.
        chance = np.maximum(2 * _LEAST_SPREAD, ratio(2, root(layers.sizes)))
        opposed = (usual > _LEAST_SPREAD) & (layers.with_model < -np.maximum(usual / 2, chance))
        share, rest = layers.share(opposed), layers.with_model_over(~opposed)
        reason = "its layers contradict each other: {:.0%} of it unlearns what the rest learns"
        learns = rest > 2 * _LEAST_SPREAD * (1 - self._evidence.suspicion)
        self._flag((share > _TELLING_SHARE) & learns, reason, share)

    def _find_blocs(self) -> None:
        """Those who move as one share one voice. That is no accusation: their data may be alike."""
        if self.clear.sum() < _LARGE_CROWD:
            return
        others = self.clear & ~np.eye(len(self.clear), dtype=bool)
        second_nearest = np.sort(np.where(others, self._gaps, np.inf), axis=1)[:, 1]
        relative = ratio(self._gaps, np.median(second_nearest[self.clear]))
        closeness = np.clip((_APART - relative) / (_APART - _TOGETHER), 0, 1)
        # Noise hides closeness, but not that allies have far more in common than with the rest.
        background = np.maximum(self._evidence.substance(self.clear, 2 / 3), _LEAST_SPREAD)
        contrasts = np.where(others, self._evidence.overlaps / background[:, None], 0.0)
        usual_contrast = np.median(np.sort(contrasts, axis=1)[self.clear, -2])
        aloof = contrasts > max(_ALLIED, 2 * usual_contrast)
        ties = np.where(others, np.maximum(closeness, aloof & aloof.T), 0.0)
        # One close neighbour is common by chance, so a first ally counts for nothing.
        allies = total(ties.T)
        self.bloc_sizes = 1 + allies * np.clip(allies - 1, 0, 1)

    def _check_against_model(self) -> None:
        cosines = self._evidence.with_model
        if self._memory.records and (norm := self._norm(cosines, self._crowd())):
            # The model is wrong about rare data too. Unlike fabricated data, that overlaps with
            # the crowd's and responds to the model, and so earns a lower bar.
            strict = max(norm.opposed_below, norm.absent_below)
            allowance = max(strict, 0) + _ALLOWANCE * np.maximum(self.response, 0)
            realness = np.clip(self._substance() / _LEAST_SUBSTANCE - 1.5, 0, 1)
            bar = strict - np.maximum(realness, self._responsive()) * allowance
            self._require(cosines, bar, norm, "it works against what the model has learnt")

    def _check_against_own_past(self) -> None:
        has_past = np.asarray(self._evidence.habits.any(axis=1))
        cosines = self._evidence.with_own_past
        if (norm := self._norm(cosines, self._crowd() & has_past)) and norm.median > norm.spread:
            # Data may change, so only a reversal counts, and not a lack of resemblance.
            bar = min(norm.opposed_below, -norm.median / 2)
            reason = "it reverses its author's earlier updates"
            self._require(np.where(has_past, cosines, 1), bar, norm, reason)

    def _check_against_peers(self) -> None:
        if (crowd := self._crowd()).sum() < _SMALL_CROWD:
            return
        cosines = self._evidence.with_peers(crowd)
        # Trainers with skewed data disagree as a matter of course; then there is no consensus.
        if (norm := self._norm(cosines, crowd)) and norm.median > max(norm.spread, _CONSENSUS):
            bar = min(norm.opposed_below, -norm.median / 2)
            if not self._memory.records:
                # In the first round there is no other witness against labels that mean nothing.
                bar = max(bar, norm.absent_below)
            self._require(cosines, bar, norm, "it disagrees with a consensus of the other updates")

    def _check_conduct(self) -> None:
        crowd = self._crowd()
        evidence = self._evidence
        conduct = evidence.mean_with_model + self.response / 2
        settled = evidence.rounds >= _SETTLED_AFTER_ROUNDS
        if norm := self._norm(conduct, crowd & settled):
            # A bad past is not held against an update that is better than most.
            doubtful = settled & (evidence.with_model < np.median(evidence.with_model[crowd]))
            cosines = np.where(doubtful, conduct, 1)
            reason = "its author's updates have long run against the model and the others"
            self._require(cosines, norm.opposed_below, norm, reason)

    def _check_substance(self) -> None:
        if self._crowd().sum() >= _LARGE_CROWD:
            substance = self._substance()
            bars = _LEAST_SUBSTANCE * (1 + self._evidence.suspicion / 2)
            reason = (
                "it looks like noise or the model's own past steps: "
                "it has {:.2f} of the usual overlap with the other updates"
            )
            self._flag((substance < bars) & ~self._responsive(), reason, substance)

    def _responsive(self) -> Mask:
        """Who responds to the model's steps as clearly as only real data does."""
        return self.response > max(float(np.median(self.response[self._crowd()])) / 2, _RESPONSIVE)

    def _substance(self) -> Floats:
        """As a share of the crowd's median. Too small a crowd gives everyone 1."""
        if (crowd := self._crowd()).sum() >= _LARGE_CROWD:
            substance = self._evidence.substance(crowd)
            if (usual := float(np.median(substance[crowd]))) > 0:
                return substance / usual
        return np.ones(len(crowd))

    def _crowd(self) -> Mask:
        """Who sets the bars: independent trainers with a clean record, if they are the majority."""
        trusted = self.clear & (self._evidence.suspicion < _TRUSTED_BELOW_SUSPICION)
        trusted &= self.bloc_sizes < _BLOC
        return trusted if 2 * trusted.sum() > self.clear.sum() else self.clear.copy()

    @staticmethod
    def _norm(cosines: Floats, crowd: Mask) -> _Norm | None:
        if (count := int(crowd.sum())) < _SMALL_CROWD:
            return None
        median = float(np.median(cosines[crowd]))
        deviation = 1.4826 * float(np.median(np.abs(cosines[crowd] - median)))
        # A few updates often look more alike than their kind really is.
        return _Norm(median, max(deviation, _LEAST_SPREAD) * (1 + 4 / count))

    def _require(self, cosines: Floats, bar: float | Floats, norm: _Norm, reason: str) -> None:
        """Recent flags raise a trainer's bar, by up to one spread."""
        reason += f": cosine {{:z.2f}}, where the median is {norm.median:z.2f}"
        self._flag(cosines < bar + norm.spread * self._evidence.suspicion, reason, cosines)
        self.margin = np.minimum(self.margin, np.clip((cosines - bar) / norm.spread, 0.1, 1))

    def _flag(self, guilty: Mask, reason: str, figures: Floats | None = None) -> None:
        for index in np.flatnonzero(guilty):
            self._flag_one(index, reason if figures is None else reason.format(figures[index]))

    def _flag_one(self, index: np.intp, reason: str) -> None:
        self.flags.setdefault(self._trainers[int(index)], reason)
        self.clear[index] = False


def _same_work_limit(gaps: Floats) -> float:
    """Honest trainers with the same data and large batches come close too, so look at the rest."""
    return min(_SAME_WORK, float(np.median(gaps)) / 4) if gaps.size else 0.0
