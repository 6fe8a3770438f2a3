"""The knapsack that chooses which updates a round's budget buys."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

# How many partial purchases the search may carry through all its steps together.
_WORK_LIMIT = 100_000


@dataclass(frozen=True)
class Offer:
    """An update for sale."""

    trainer: str
    bid: int
    score: int
    weight: int = 1
    """The trainer's listed weight."""


def knapsack(offers: Sequence[Offer], budget: int, value: Callable[[Offer], int]) -> list[str]:
    """The trainers who maximise Σ value with Σ bid ≤ budget.

    Of equal purchases it takes the cheapest, and then the one with the earlier names.

    Dynamic programming over undominated (cost, benefit) pairs, so the unit of money does not
    matter. Pairs that cannot beat the best purchase so far are dropped. Only bids built to be
    hard leave more than the work limit allows; then the most promising pairs are kept.
    """
    viable = [offer for offer in offers if 0 < offer.bid <= budget and value(offer) > 0]
    if not viable:
        return []
    viable.sort(key=lambda offer: offer.trainer, reverse=True)
    count, unit = len(viable), sum(offer.bid for offer in viable) + 1
    # Each benefit has a low bit of its own. So a sum names its offers, and no two sums are equal.
    items = [
        (offer.bid, (value(offer) * unit - offer.bid << count) + (1 << index))
        for index, offer in enumerate(viable)
    ]
    items.sort(key=lambda item: Fraction(item[1], item[0]), reverse=True)
    best = _best_benefit(items, budget)
    return sorted(offer.trainer for index, offer in enumerate(viable) if best >> index & 1)


def _best_benefit(items: list[tuple[int, int]], budget: int) -> int:
    """`items` are (cost, benefit) pairs, with the most benefit for their cost first."""
    costs_before = list(accumulate((cost for cost, _ in items), initial=0))
    benefits_before = list(accumulate((benefit for _, benefit in items), initial=0))
    best = 0
    purchases = [(0, 0)]
    for rest, (price, gain) in enumerate(items, 1):
        extended = [(cost + price, benefit + gain) for cost, benefit in purchases]
        promising = []
        cheaper_benefit = -1
        for cost, benefit in sorted(purchases + extended):
            if cost > budget or benefit <= cheaper_benefit:
                continue
            cheaper_benefit = benefit
            # The next items in order complete the purchase, and part of one more bounds it.
            reach = budget - cost + costs_before[rest]
            stop = bisect_right(costs_before, reach) - 1
            completed = benefit + benefits_before[stop] - benefits_before[rest]
            best = max(best, completed)
            if stop < len(items):
                next_cost, next_benefit = items[stop]
                bound = completed + next_benefit * (reach - costs_before[stop]) // next_cost
                if bound > best:
                    promising.append((bound, (cost, benefit)))
        promising.sort(reverse=True)
        purchases = [purchase for _, purchase in promising[: _WORK_LIMIT // len(items) + 1]]
    return best
