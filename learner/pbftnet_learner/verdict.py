"""The committee's two pure functions: a round's verdict, and the model that follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

import pbftnet
from pbftnet_learner.aggregation import median
from pbftnet_learner.exact import ratio, total
from pbftnet_learner.formats.model import Model
from pbftnet_learner.formats.update import Update
from pbftnet_learner.rules import Judgement, Rule, Uploads
from pbftnet_learner.selection import Offer

# Scores and reputations are integers, and this one stands for 1.
ONE = 1_000_000
_STANDING_RANGE = (0.1, 2.0)


@dataclass(frozen=True)
class Terms:
    """What a task pays for in each round."""

    budget: int
    max_bid: int | None = None
    min_score: int = 0


class Verdict(msgspec.Struct, frozen=True):
    round: int
    scores: dict[str, int]
    """Of everyone who bid, from −ONE to ONE."""
    flags: dict[str, str]
    """Why an update was refused or taken for an attack."""
    passed_over: dict[str, str]
    """Why an update with no flag was not bought."""
    payments: dict[str, int]
    weights: dict[str, float]
    """Each winner's factor in the next model."""
    format: Literal[1] = 1

    @property
    def winners(self) -> list[str]:
        return sorted(self.payments)

    def to_bytes(self) -> bytes:
        return msgspec.json.encode(self, order="sorted")

    @staticmethod
    def from_bytes(data: bytes) -> Verdict:
        return msgspec.json.decode(data, type=Verdict)


def reach_verdict(
    *,
    rule: Rule,
    terms: Terms,
    round: int,
    base: Model,
    updates: Mapping[str, Update],
    refused: Mapping[str, str],
    bids: Mapping[str, int],
    reputations: Mapping[str, int],
    state: bytes,
) -> tuple[Verdict, bytes]:
    """The verdict and the rule's next state. `refused` gives the reason for each unusable file."""
    trainers = sorted(updates)
    reputation = np.array([reputations.get(trainer, 0) / ONE for trainer in trainers])
    standing = np.clip(1 + reputation, *_STANDING_RANGE)
    judgement = Judgement(np.zeros(0), state=state)
    if trainers:
        uploads = Uploads(round, base, trainers, [updates[name] for name in trainers], standing)
        judgement = rule.judge(uploads, state)
    if np.shape(judgement.scores) != (len(trainers),) or np.isnan(judgement.scores).any():
        raise pbftnet.ConfigError(f"{type(rule).__name__}.judge must give one score per trainer")

    fixed_point = np.rint(np.clip(judgement.scores, -1, 1) * ONE).astype(np.int64).tolist()
    scores = dict(zip(trainers, fixed_point, strict=True)) | dict.fromkeys(refused, -ONE)
    flags = {**judgement.flags, **refused}
    offers = [Offer(name, bids[name], scores[name]) for name in trainers if name not in flags]
    eligible = [offer for offer in offers if _objection(offer, terms) is None]
    winners = set(rule.select(eligible, terms.budget, round))

    bought = np.array([trainer in winners for trainer in trainers], bool)
    shares = standing * judgement.influence
    weights = ratio(shares * judgement.shrink, total(shares[bought]))[bought]
    verdict = Verdict(
        round=round,
        scores=dict(sorted(scores.items())),
        flags=dict(sorted(flags.items())),
        passed_over={
            offer.trainer: _objection(offer, terms) or "the budget bought better value from others"
            for offer in offers
            if offer.trainer not in winners
        },
        payments={winner: bids[winner] for winner in sorted(winners)},
        weights=dict(zip(sorted(winners), weights.tolist(), strict=True)),
    )
    return verdict, judgement.state


def next_model(
    *, rule: Rule, base: Model, updates: Mapping[str, Update], verdict: Verdict
) -> bytes:
    """The next model's file. With no winner it is the base model's."""
    tensors = dict(base.tensors)
    bought = [updates[winner] for winner in verdict.winners]
    weights = np.array([verdict.weights[winner] for winner in verdict.winners])
    for name in base.updated if bought else ():
        # One wild statistic can silence a whole layer, so buffers take the median.
        is_buffer = name in base.buffers
        change = median(name, bought) if is_buffer else rule.combine(name, bought, weights)
        values = np.empty(tensors[name].shape, np.float32)
        np.add(tensors[name], change.reshape(values.shape), out=values)
        if name in base.variances:
            values = np.where(values > 0, values, np.float32(0))
        # Adding zero turns −0 into +0: kernels differ in which of them a sum of zeros gives.
        tensors[name] = np.add(values, np.float32(0), out=values)
    return base.encode(tensors)


def _objection(offer: Offer, terms: Terms) -> str | None:
    if offer.bid <= 0:
        return "a bid must be positive"
    if offer.bid > terms.budget:
        return f"the bid is above the round's budget of {terms.budget}"
    if terms.max_bid is not None and offer.bid > terms.max_bid:
        return f"the bid is above the task's cap of {terms.max_bid}"
    if offer.score < max(terms.min_score, 1):
        return f"the score is under the task's floor of {max(terms.min_score, 1) / ONE:g}"
    return None
