"""Rules to compare with. The last three are given the truth about the attackers, and no budget."""

from collections.abc import Sequence

import numpy as np

import pbftnet
from pbftnet.loading import load_object
from pbftnet_bench.experiments.roster import seed_for
from pbftnet_learner.exact import Floats
from pbftnet_learner.formats.update import Update
from pbftnet_learner.rules import RULES, Judgement, Rule, Uploads
from pbftnet_learner.selection import Offer

BASELINES = ("random", "greedy", "multi-krum", "nnm-trimmed-mean", "oracle")


class Blind(Rule):
    """Never looks at an update. Buys the cheapest first, or given a seed, in a random order."""

    def __init__(self, seed: int | None = None) -> None:
        self._seed = seed

    def judge(self, uploads: Uploads, state: bytes) -> Judgement:
        return Judgement(np.ones(len(uploads.trainers)))

    def select(self, offers: Sequence[Offer], budget: int, round: int) -> list[str]:
        def place(offer: Offer) -> float:
            if self._seed is None:
                return offer.bid
            return np.random.default_rng(seed_for(self._seed, round, offer.trainer)).random()

        winners = []
        for offer in sorted(offers, key=place):
            if offer.bid <= budget:
                budget -= offer.bid
                winners.append(offer.trainer)
        return winners


class _Unbudgeted(Rule):
    def __init__(self, faulty: int = 0) -> None:
        self._faulty = faulty

    def select(self, offers: Sequence[Offer], budget: int, round: int) -> list[str]:
        return [offer.trainer for offer in offers]

    @staticmethod
    def _exclude(uploads: Uploads, names: Sequence[str], reason: str) -> Judgement:
        scores = np.array([-1.0 if name in names else 1.0 for name in uploads.trainers])
        return Judgement(scores, dict.fromkeys(names, reason))


class MultiKrum(_Unbudgeted):
    """Blanchard et al.: keep the n − f updates that are closest to their n − f − 2 neighbours."""

    def judge(self, uploads: Uploads, state: bytes) -> Judgement:
        kept = max(1, len(uploads.trainers) - self._faulty)
        squares = np.sort(uploads.geometry.parameters.distances**2, axis=1)
        ranking = np.argsort(squares[:, 1 : kept - 1].sum(axis=1), kind="stable")
        farthest = [uploads.trainers[index] for index in ranking[kept:]]
        return self._exclude(uploads, farthest, "it is among the farthest from its neighbours")


class NnmTrimmedMean(_Unbudgeted):
    """Allouah et al.: average each update with its n − f nearest, then take a trimmed mean."""

    _mixing: Floats

    def judge(self, uploads: Uploads, state: bytes) -> Judgement:
        count = len(uploads.trainers)
        kept = max(1, count - self._faulty)
        ranks = uploads.geometry.parameters.distances.argsort(axis=1).argsort(axis=1)
        self._mixing = (ranks < kept) / kept
        return Judgement(np.ones(count))

    def combine(self, name: str, updates: Sequence[Update], weights: Floats) -> Floats:
        mixed = self._mixing @ np.stack([update.change(name).reshape(-1) for update in updates])
        trim = min(self._faulty, (len(updates) - 1) // 2)
        return np.asarray(np.sort(mixed, axis=0)[trim : len(updates) - trim].mean(axis=0))


class Oracle(_Unbudgeted):
    """The mean of all honest users' updates, by their listed weights if they have any."""

    def __init__(self, attackers: Sequence[str]) -> None:
        super().__init__()
        self._attackers = attackers

    def judge(self, uploads: Uploads, state: bytes) -> Judgement:
        present = [name for name in self._attackers if name in uploads.trainers]
        return self._exclude(uploads, present, "it is a known attacker's")


def load_rule(name: str, seed: int, attackers: Sequence[str], faulty: int) -> Rule:
    """The product's rule, the baseline or the user's `module:Class` of this name.

    `faulty` is the number of attackers that a baseline is told to expect.
    """
    baselines = [Blind(seed), Blind(), MultiKrum(faulty), NnmTrimmedMean(faulty), Oracle(attackers)]
    rules = {name: rule() for name, rule in RULES.items()}
    rules.update(zip(BASELINES, baselines, strict=True))
    if name in rules:
        return rules[name]
    if ":" not in name:
        raise pbftnet.ConfigError(
            f"there is no rule {name!r}; use {', '.join(rules)} or module:Class"
        )
    found = load_object(name)
    if not (isinstance(found, type) and issubclass(found, Rule)):
        raise pbftnet.ConfigError(f"{name} must be a subclass of pbftnet_learner.rules.Rule")
    return found()
