"""The default rule.

Checks raise doubts about updates that lack what honest training has, whatever the data. The
publisher's reference, if there is one, says what each update is worth, and so confirms a doubt or
lifts it. What passes is clipped, so that no one update can do much.
"""

from collections.abc import Sequence
from math import isqrt

import numpy as np

from pbftnet_learner.exact import Floats, Mask, total
from pbftnet_learner.rules.interface import Judgement, Rule, Uploads
from pbftnet_learner.rules.robust import checks, copies, groups, thresholds
from pbftnet_learner.rules.robust.checks import Comparison, Findings, findings
from pbftnet_learner.rules.robust.features import Features
from pbftnet_learner.rules.robust.history import Credit, Memory, Trend
from pbftnet_learner.rules.robust.lengths import Lengths
from pbftnet_learner.rules.robust.worth import Appraisal
from pbftnet_learner.selection import Offer, knapsack


class Robust(Rule):
    """Assumes that most trainers are honest, or else that the publisher sends a reference."""

    version = 2

    def judge(self, uploads: Uploads, state: bytes) -> Judgement:
        geometry, trainers, round = uploads.geometry, uploads.trainers, uploads.round
        memory = Memory.open(state, geometry.model.sketch)
        trends = [memory.trends.get(trainer, Trend()) for trainer in trainers]
        credits = [memory.credits.get(trainer, Credit()) for trainer in trainers]
        features = Features(
            geometry.sketches, geometry.model.cosines, trends, geometry.model, memory
        )
        appraisal = Appraisal(geometry, memory, credits, round)

        def among(found: Findings) -> Mask:
            return np.array([index in found for index in range(len(trainers))])

        flags, proven = copies.no_new_work(uploads, features, memory)
        seen = Comparison.of(geometry, features, ~among(flags)).narrowed(appraisal.useful)
        doubts = _doubts(seen, appraisal)
        harmful = among(doubts) & appraisal.accuses
        proven |= harmful & ~appraisal.excuses
        useless = findings(appraisal.rejects, "it does not help on the publisher's validation data")
        flags = useless | doubts | flags

        lengths = Lengths(uploads, ~among(flags), appraisal)
        flags = lengths.absurd() | flags
        flagged = among(flags)
        seen = seen.narrowed(~flagged)
        ties = groups.ties(seen.narrowed(appraisal.worth >= 1), appraisal.was_in_group)
        in_group = np.asarray(ties.any(axis=1))
        passed_over = _not_worth_buying(seen, appraisal, lengths, in_group)

        # A group has one trainer's say, which the reference's mix has shared out already.
        allies = groups.minorities(ties & ~flagged & ~among(passed_over))
        members = 1 + allies.sum(axis=1)
        worth = appraisal.worth if appraisal.used else appraisal.worth / members
        if uploads.listed is None:
            passed_over = groups.out_of_turn(allies, round) | passed_over
            worth = worth * members
        worth = np.minimum(worth, thresholds.MOST_WORTH)

        # The model has already learnt most from the largest site, so its worth says least.
        share = uploads.sizes / total(uploads.sizes) / members
        kept = thresholds.BASE_INFLUENCE + (1 - thresholds.BASE_INFLUENCE) * share
        usefulness = worth / thresholds.FULL_WORTH if appraisal.used else worth
        merit = np.maximum(_quality(seen) * usefulness, share) * lengths.effort
        scores = np.where(flagged | among(passed_over), 0, merit.clip(thresholds.LEAST_SCORE, 1))
        return Judgement(
            scores=np.where(proven, -1, scores),
            flags={trainers[index]: reason for index, reason in flags.items()},
            passed_over={trainers[index]: reason for index, reason in passed_over.items()},
            influence=(kept + (1 - kept) * worth) * lengths.effort,
            shrink=lengths.shrink,
            state=memory.next_state(
                round,
                geometry.model.sketch,
                dict(zip(trainers, features.trends(round, flagged), strict=True)),
                dict(zip(trainers, appraisal.credits(in_group, harmful), strict=True)),
                appraisal.reference_trend,
            ),
            no_reference=appraisal.unused,
        )

    def select(self, offers: Sequence[Offer], budget: int, round: int) -> list[str]:
        """Four times the data halves an update's error, and so counts twice."""
        return knapsack(offers, budget, lambda offer: offer.score * isqrt(offer.weight << 20))


def _doubts(seen: Comparison, appraisal: Appraisal) -> Findings:
    """Unusual data can trip most checks, so the reference may lift their doubts."""

    def unless(lifted: Mask, found: Findings) -> Findings:
        return {index: reason for index, reason in found.items() if not lifted[index]}

    needed = appraisal.vouches & (appraisal.worth > 1)
    witness = appraisal.reference_trend.recoil if appraisal.used else 0.0
    turned = checks.reversal(seen) | checks.dissent(seen, appraisal.used)
    return (
        checks.wild_buffers(seen)
        | checks.no_overlap(seen, needed)
        # An echo of the model's steps has some worth, as momentum has.
        | unless(needed, checks.no_recoil(seen, witness))
        | unless(appraisal.vouches, checks.opposed_layers(seen) | turned | checks.unlearning(seen))
    )


def _not_worth_buying(
    seen: Comparison, appraisal: Appraisal, lengths: Lengths, in_group: Mask
) -> Findings:
    redundant = appraisal.find_redundant(in_group, groups.own_overlap(seen, in_group))
    return (
        findings(lengths.negligible, "it is too short to change the model")
        | findings(redundant, "it is one of a group of like updates that adds little")
        | findings(appraisal.on_probation, "its author is on probation after a harmful update")
    )


def _quality(seen: Comparison) -> Floats:
    """A step on a few examples is mostly noise, and so has little of the usual alignment."""
    features = seen.features
    share = features.share_of(seen.usual(features.alignment, features.turns > 0))
    return (share / thresholds.FULL_QUALITY).clip(thresholds.LEAST_QUALITY, 1)
