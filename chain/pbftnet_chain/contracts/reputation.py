"""Reputations, as `reputation.vy` computes them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pbftnet_chain.units import ONE, to_fixed

WHOLE_ROUND = 100
"""Scores add up in hundredths of a round."""
PRIOR = 2 * WHOLE_ROUND


class Reputation(NamedTuple):
    """A trainer as one publisher sees it. Each part is from −1 to 1."""

    direct: float
    """From that publisher's own tasks."""
    indirect: float
    """From all other tasks."""
    combined: float


def to_hundredths(score: int) -> int:
    """Of a score in fixed point."""
    return round(score * WHOLE_ROUND / ONE)


def reputation_of(scores: Iterable[float]) -> float:
    """The direct reputation that these rounds' scores give a newcomer, before they fade."""
    return [0.0, *running_reputation(scores)][-1]


def running_reputation(scores: Iterable[float]) -> Iterator[float]:
    """`reputation_of` the first score, of the first two, and so on."""
    balance = weight = 0
    for score in scores:
        amount = to_hundredths(to_fixed(score))
        balance, weight = balance + amount, weight + abs(amount)
        yield balance / (weight + PRIOR)
