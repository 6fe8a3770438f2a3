import random
from fractions import Fraction
from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from pbftnet_learner.rules import Paper, Robust
from pbftnet_learner.selection import Offer


def benefit(offers):
    return sum(Fraction(offer.score, offer.bid) for offer in offers)


@settings(max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(-3, 30)), max_size=8),
    st.integers(0, 120),
    st.sampled_from([1, 10**18 + 1]),
)
def test_the_purchase_is_the_best_that_the_budget_allows(pairs, budget, unit):
    offers = [Offer(str(i), bid * unit, score) for i, (bid, score) in enumerate(pairs)]
    winners = Paper().select(offers, budget * unit, 1)
    bought = [offer for offer in offers if offer.trainer in winners]
    affordable = (
        subset
        for size in range(len(offers) + 1)
        for subset in combinations(offers, size)
        if sum(offer.bid for offer in subset) <= budget * unit
    )
    assert sum(offer.bid for offer in bought) <= budget * unit
    assert benefit(bought) == max(map(benefit, affordable))


def test_ties_go_to_the_earlier_name_in_any_order():
    offers = [Offer(name, 5, 100) for name in "dbca"]
    assert Robust().select(offers, 11, 1) == Robust().select(offers[::-1], 11, 1) == ["a", "b"]


def test_256_bids_built_to_be_hard_still_come_close_to_the_bound():
    draw = random.Random(0)
    bids = [draw.randrange(10**17, 10**18) for _ in range(256)]
    budget = sum(bids) // 2
    # Each benefit equals its bid, so no purchase can be worth more than the budget.
    winners = Paper().select([Offer(str(i), bid, bid**2) for i, bid in enumerate(bids)], budget, 1)
    assert budget - budget // 10_000 < sum(bids[int(winner)] for winner in winners) <= budget
