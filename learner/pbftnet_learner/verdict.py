"""The committee's two pure functions: a round's verdict, and the model that follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
import numpy as np

import pbftnet
import pbftnet_chain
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
    trainers: Mapping[str, int] = field(default_factory=dict)
    """The weights in the task's `[trainers]`, such as numbers of examples. It may list none."""


class Outcome(NamedTuple):
    """What one round's verdict says of one trainer."""

    round: int
    score: float | None
    """From −1 to 1; None if the round was void."""
    payment: int
    flagged: bool
    reason: str
    """Why the update was flagged or not bought; empty if it was bought."""

    def __str__(self) -> str:
        if self.score is None:
            return f"round {self.round} was void: {self.reason}"
        if self.payment:
            result = f"bought for {pbftnet_chain.format_amount(self.payment)}"
        else:
            result = f"{'flagged' if self.flagged else 'not bought'}: {self.reason}"
        return f"round {self.round}: score {self.score:.2f}, {result}"


class Verdict(msgspec.Struct, frozen=True):
    """What the committee decided about one round's uploads."""

    round: int
    scores: dict[str, int]
    """Of everyone who bid, from −ONE to ONE. Reputation rises and falls by them."""
    flags: dict[str, str]
    """Why an update was refused, or kept out by the rule."""
    passed_over: dict[str, str]
    """Why an update with no flag was not bought."""
    payments: dict[str, int]
    weights: dict[str, float]
    """Each winner's factor in the next model."""
    refused: list[str] = []
    """Whose files were withheld or malformed. No other loss counts with other publishers, since
    this one's choice of model, rule or reference may be behind it."""
    reference: str = "there was none"
    """Why the publisher's reference played no part; empty if it did."""
    format: Literal[1] = 1

    @property
    def winners(self) -> list[str]:
        return sorted(self.payments)

    def outcome(self, trainer: str) -> Outcome:
        return Outcome(
            self.round,
            self.scores[trainer] / ONE,
            self.payments.get(trainer, 0),
            trainer in self.flags,
            self.flags.get(trainer) or self.passed_over.get(trainer, ""),
        )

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
    reference: Update | None = None,
) -> tuple[Verdict, bytes]:
    """The verdict and the rule's next state.

    `refused` gives the reason for each unusable file, and `bids` is in the order of upload.
    """
    trainers = sorted(updates)
    reputation = np.array([reputations.get(trainer, 0) / ONE for trainer in trainers])
    standing = np.clip(1 + reputation, *_STANDING_RANGE)
    listed = {trainer: terms.trainers.get(trainer, 1) for trainer in trainers}
    sizes = np.array([float(weight) for weight in listed.values()])
    judgement = Judgement(np.zeros(0), state=state, no_reference="there was no update to judge")
    if trainers:
        places = {trainer: place for place, trainer in enumerate(bids)}
        uploads = Uploads(
            round=round,
            base=base,
            trainers=trainers,
            updates=[updates[trainer] for trainer in trainers],
            standing=standing,
            places=[places[trainer] for trainer in trainers],
            listed=sizes if terms.trainers else None,
            reference=reference,
        )
        judgement = rule.judge(uploads, state)
    if np.shape(judgement.scores) != (len(trainers),) or np.isnan(judgement.scores).any():
        raise pbftnet.ConfigError(f"{type(rule).__name__}.judge must give one score per trainer")

    fixed_point = np.rint(np.clip(judgement.scores, -1, 1) * ONE).astype(np.int64).tolist()
    scores = dict(zip(trainers, fixed_point, strict=True)) | dict.fromkeys(refused, -ONE)
    flags = {**judgement.flags, **refused}
    offers = [Offer(t, bids[t], scores[t], listed[t]) for t in trainers if t not in flags]
    objections = {
        offer.trainer: judgement.passed_over.get(offer.trainer) or _objection(offer, terms)
        for offer in offers
    }
    eligible = [offer for offer in offers if objections[offer.trainer] is None]
    winners = set(rule.select(eligible, terms.budget, round))

    bought = np.array([trainer in winners for trainer in trainers], bool)
    shares = sizes * (standing if rule.weighs_reputation else 1) * judgement.influence
    weights = ratio(shares * judgement.shrink, total(shares[bought]))[bought]
    verdict = Verdict(
        round=round,
        scores=dict(sorted(scores.items())),
        flags=dict(sorted(flags.items())),
        passed_over={
            trainer: objection or "the budget bought better value from others"
            for trainer, objection in objections.items()
            if trainer not in winners
        },
        payments={winner: bids[winner] for winner in sorted(winners)},
        weights=dict(zip(sorted(winners), weights.tolist(), strict=True)),
        refused=sorted(refused),
        reference="there was none" if reference is None else judgement.no_reference,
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
        combine = rule.combine_buffer if name in base.buffers else rule.combine
        change = combine(name, bought, weights)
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
