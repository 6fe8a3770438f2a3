"""What a publisher's reference and listed weights change, on made-up updates."""

import numpy as np
import pytest

from pbftnet_learner.rules import Robust
from pbftnet_learner.selection import Offer
from pbftnet_learner.verdict import ONE, Terms
from tests.scoring.rounds import Task, honest, noise, reference, scaled


def listed(*weights):
    return Terms(10**6, trainers={f"t{i:03}": weight for i, weight in enumerate(weights)})


def with_scaled(changes, factor, *names):
    return changes | {name: scaled(changes[name], factor) for name in names}


def test_doubt_alone_costs_the_sale_and_the_references_word_costs_reputation():
    changes = with_scaled(honest(9), -1, "t004")
    alone, guided = Task().play(changes), Task().play(changes, reference=reference())
    assert list(alone.flags) == list(guided.flags) == ["t004"]
    assert (alone.scores["t004"], guided.scores["t004"]) == (0, -ONE)
    assert guided.refused == [], "only a refused file counts with other publishers"


def test_a_dishonest_majority_is_not_bought():
    liars = [f"t{i:03}" for i in range(4, 10)]
    verdict = Task().play(with_scaled(honest(10), -1, *liars), reference=reference())
    assert list(verdict.flags) == liars
    assert verdict.winners == ["t000", "t001", "t002", "t003"]


def test_a_harmful_update_is_followed_by_three_rounds_of_probation():
    task = Task()
    task.play(with_scaled(honest(6), -1, "t000"), reference=reference())
    later = [task.play(honest(6, round), reference=reference(round)) for round in range(2, 6)]
    assert ["t000" in verdict.winners for verdict in later] == [False, False, False, True]
    assert all(verdict.scores["t000"] >= 0 for verdict in later)


def test_the_only_site_with_what_the_reference_wants_is_worth_most():
    rare = noise(77)
    wanted = {name: change + rare[name] for name, change in reference().items()}
    verdict = Task().play(honest(4) | {"rare": rare}, reference=wanted)
    assert len(verdict.winners) == 5
    assert max(verdict.weights, key=verdict.weights.get) == "rare"


@pytest.mark.parametrize(
    "bad", [scaled(reference(), -1), scaled(reference(), 0), noise(77), scaled(noise(77), 1e8)]
)
def test_a_bad_reference_changes_neither_pay_nor_the_model(bad):
    plain, misled = Task(), Task()
    expected, verdict = plain.play(honest(6)), misled.play(honest(6), reference=bad)
    assert verdict.reference == "no mix of the updates resembles it"
    assert (verdict.scores, verdict.payments) == (expected.scores, expected.payments)
    assert misled.model.digest == plain.model.digest


def test_the_reference_never_reaches_the_model():
    task, changes = Task(), honest(5)
    verdict = task.play(changes, reference=reference())
    bought = sum(weight * changes[name]["weight"] for name, weight in verdict.weights.items())
    assert verdict.reference == "" and task.moved == pytest.approx(bought, abs=1e-6)


def test_a_site_listed_as_large_may_send_a_long_update():
    changes = with_scaled(honest(5), 30, "t000")
    large = Task(terms=listed(5000, 100, 100, 100, 100)).play(changes, reference=reference())
    assert large.flags == {} and large.weights["t000"] > 0.85


@pytest.mark.parametrize(
    ("terms", "guidance", "flagged"),
    [
        (None, None, []),
        (None, reference(), []),
        (listed(1, 1, 1, 1, 1), None, []),
        (listed(1, 1, 1, 1, 1), reference(), ["t000"]),
    ],
)
def test_length_is_flagged_only_given_a_reference_and_weights(terms, guidance, flagged):
    task, changes = Task(terms=terms), with_scaled(honest(5), 1000, "t000")
    verdict = task.play(changes, reference=guidance)
    assert list(verdict.flags) == flagged and min(verdict.scores.values()) >= 0
    assert np.linalg.norm(task.moved) < np.linalg.norm(changes["t001"]["weight"])


def test_fedavg_is_the_mean_by_listed_weights_whatever_the_updates_and_reputations():
    task, changes = Task("fedavg", listed(6, 3, 1)), with_scaled(honest(3), -20, "t002")
    verdict = task.play(changes, reputations={"t000": -ONE // 2})
    mean = np.average([change["weight"] for change in changes.values()], axis=0, weights=[6, 3, 1])
    assert verdict.flags == {} and task.moved == pytest.approx(mean, abs=1e-5)


def test_a_low_bid_does_not_displace_a_good_update():
    offers = [Offer("cheap", 1, ONE * 11 // 100), Offer("good", 100, ONE)]
    assert Robust().select(offers, 100, 1) == ["good"]
