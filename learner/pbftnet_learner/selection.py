"""Formulas 8 and 9: buy the updates with the most score for their price, within the budget."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

# How many partial purchases the search may carry through all its steps together.
_WORK_LIMIT = 100_000


@dataclass(frozen=True)
class Offer:
    trainer: str
    bid: int
    score: int


def knapsack(offers: Sequence[Offer], budget: int) -> list[str]:
    """The trainers who maximise Σ score/bid with Σ bid ≤ budget. Ties go to the earlier name.

    Dynamic programming over undominated (cost, benefit) pairs, so the unit of money does not
    matter. Pairs that cannot beat the best purchase so far are dropped. Only bids built to be
    hard leave more than the work limit allows; then the most promising pairs are kept.
    """
    ranked = sorted(
        (offer for offer in offers if offer.score > 0 and 0 < offer.bid <= budget),
        key=lambda offer: (-Fraction(offer.score, offer.bid**2), offer.trainer),
    )
    if not ranked:
        return []
    bids = [offer.bid for offer in ranked]
    unit = max(bids) << 32
    benefits = [offer.score * unit // offer.bid for offer in ranked]
    bids_before = list(accumulate(bids, initial=0))
    benefits_before = list(accumulate(benefits, initial=0))
    count = len(ranked)

    best_benefit = best_chosen = 0
    purchases = [(0, 0, 0)]  # cost, benefit, and a bit for each chosen offer
    for index, (bid, gain) in enumerate(zip(bids, benefits, strict=True)):
        bit, rest = 1 << index, index + 1
        extended = [(c + bid, b + gain, chosen | bit) for c, b, chosen in purchases]
        promising = []
        to_dominate = -1
        for purchase in sorted(purchases + extended):
            cost, benefit, chosen = purchase
            if cost > budget:
                break
            if benefit <= to_dominate:
                continue
            to_dominate = benefit
            # The next offers in rank order complete it, and part of one more bounds it.
            reach = budget - cost + bids_before[rest]
            stop = bisect_right(bids_before, reach) - 1
            completed = benefit + benefits_before[stop] - benefits_before[rest]
            if completed > best_benefit:
                best_benefit, best_chosen = completed, chosen | ((1 << stop) - (1 << rest))
            if stop < count:
                bound = completed + benefits[stop] * (reach - bids_before[stop]) // bids[stop]
                if bound > best_benefit:
                    promising.append((bound, purchase))
        promising.sort(reverse=True)
        purchases = [purchase for _, purchase in promising[: _WORK_LIMIT // count + 1]]
    return sorted(offer.trainer for index, offer in enumerate(ranked) if best_chosen >> index & 1)
