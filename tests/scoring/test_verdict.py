import numpy as np
import pytest

import pbftnet
from pbftnet_learner.rules import builtin_rule
from pbftnet_learner.verdict import ONE, Terms, Verdict
from tests.scoring.rounds import Task, honest, noise, scaled

both_rules = pytest.mark.parametrize("rule", ["robust", "paper"])
USUAL_MOVE = np.linalg.norm(honest(1)["t000"]["weight"])


def test_the_paper_rule_follows_formulas_2_and_3():
    changes = honest(6)
    changes["t000"] = scaled(changes["t000"], -1)
    standing = np.array([1, 1.5, 0.1, 1, 1, 1])
    task = Task("paper")
    verdict = task.play(changes, reputations={"t001": ONE // 2, "t002": -ONE})

    rows = np.array([np.r_[c["weight"].ravel(), c["bias"], c["gain"]] for c in changes.values()])
    squares = ((rows - np.average(rows, axis=0, weights=standing)) ** 2).sum(axis=1)
    scores = np.clip(1 - squares / squares.mean(), -1, 1)
    assert np.array(list(verdict.scores.values())) / ONE == pytest.approx(scores, abs=1e-4)
    assert list(verdict.flags) == ["t000"]
    mean = np.average(rows[1:], axis=0, weights=standing[1:])
    assert task.moved.ravel() == pytest.approx(mean[: task.moved.size], abs=1e-6)
    assert task.model.tensors["steps"] == 7
    assert Verdict.from_bytes(verdict.to_bytes()) == verdict


@both_rules
def test_a_refused_file_costs_only_its_author(rule):
    plain, troubled = Task(rule), Task(rule)
    expected = plain.play(honest(5))
    verdict = troubled.play(honest(5), refused={"late": "the file was withheld"})
    assert (verdict.scores["late"], verdict.flags["late"]) == (-ONE, "the file was withheld")
    assert verdict.payments == expected.payments
    assert troubled.model.digest == plain.model.digest


@both_rules
@pytest.mark.parametrize(("count", "budget"), [(0, 100), (5, 9)])
def test_with_nothing_to_buy_the_model_stays(rule, count, budget):
    task = Task(rule, Terms(budget))
    before = task.model.digest
    assert task.play(honest(count)).payments == {}
    assert task.model.digest == before


@both_rules
@pytest.mark.parametrize("count", [1, 2])
def test_one_or_two_uploads_are_bought(rule, count):
    task = Task(rule)
    for round in (1, 2, 3):
        changes = honest(count, round)
        assert task.play(changes).winners == list(changes)
        mean = np.mean([change["weight"] for change in changes.values()], axis=0)
        assert task.moved == pytest.approx(mean, abs=1e-6)


@pytest.mark.parametrize(("rule", "paid"), [("robust", 1), ("paper", 5)])
def test_identical_uploads_move_the_model_once(rule, paid):
    task = Task(rule)
    assert len(task.play(dict.fromkeys("abcde", noise(1))).winners) == paid
    assert task.moved == pytest.approx(noise(1)["weight"], abs=1e-6)


def test_bids_over_the_cap_and_scores_under_the_floor_are_passed_over_with_reasons():
    changes = honest(8)
    changes["t001"] = scaled(changes["t001"], 0.1)
    task = Task(terms=Terms(budget=65, max_bid=20, min_score=ONE // 2))
    verdict = task.play(changes, bids={"t000": 21, "t002": 0, "t003": 20, "t004": 16})
    assert verdict.flags == {}
    assert verdict.payments == {"t004": 16, "t005": 10, "t006": 10, "t007": 10}
    assert verdict.passed_over == {
        "t000": "the bid is above the task's cap of 20",
        "t001": "the score is under the task's floor of 0.5",
        "t002": "a bid must be positive",
        "t003": "the budget bought better value from others",
    }


@both_rules
@pytest.mark.parametrize("count", [2, 7])
def test_poisoned_buffers_do_not_reach_the_model(rule, count):
    changes = honest(count)
    changes["t000"]["norm.running_var"] = np.full(16, 1e9, np.float32)
    task = Task(rule)
    verdict = task.play(changes)
    assert task.model.tensors["norm.running_var"] == pytest.approx(1, abs=0.03)
    if (rule, count) == ("robust", 7):
        assert list(verdict.flags) == ["t000"] and "buffers" in verdict.flags["t000"]


@pytest.mark.parametrize(
    ("factor", "score", "reason"),
    [(0, -1, "changes no parameter"), (1e-3, 0, "too short"), (-1, 0, "disagrees")],
)
def test_robust_says_why_it_does_not_buy(factor, score, reason):
    changes = honest(9)
    changes["t004"] = scaled(changes["t004"], factor)
    verdict = Task().play(changes)
    outcome = verdict.outcome("t004")
    assert outcome.score == score and reason in outcome.reason and len(verdict.winners) == 8


def test_a_long_update_is_clipped_and_not_flagged():
    changes = honest(9)
    changes["t004"] = scaled(changes["t004"], 5)
    verdict = Task().play(changes)
    assert verdict.flags == {}
    assert verdict.weights["t004"] == pytest.approx(1.5 / 5 / 9, rel=0.05)


@pytest.mark.parametrize("factor", [1e6, 1e-4])
def test_one_of_two_can_neither_wreck_the_model_nor_get_the_other_flagged(factor):
    task = Task()
    for round in (1, 2):
        changes = honest(2, round)
        changes["t000"] = scaled(changes["t000"], factor)
        verdict = task.play(changes)
        assert verdict.flags == {} and "t001" in verdict.winners
        assert USUAL_MOVE / 2 < np.linalg.norm(task.moved) < 2 * USUAL_MOVE


def test_last_rounds_updates_cannot_be_sold_again():
    task, first = Task(), honest(9)
    task.play(first)
    verdict = task.play(honest(9, 2) | {"t000": first["t000"], "t001": scaled(first["t005"], 1.3)})
    assert verdict.flags == {
        "t000": "it repeats its author's last update",
        "t001": "it repeats the last update of t005",
    }


def test_of_two_equal_updates_the_first_to_be_uploaded_is_bought():
    changes = honest(9)
    verdict = Task().play(changes | {"a copier": changes["t005"]})
    assert verdict.flags == {"a copier": "it duplicates the update of t005"}
    assert verdict.scores["a copier"] == -ONE


def test_the_state_of_200_trainers_is_under_a_megabyte():
    task = Task()
    assert len(task.play(honest(200)).winners) == 200
    assert len(task.state) < 1_000_000


def test_a_rule_named_by_a_task_is_never_imported():
    with pytest.raises(pbftnet.ConfigError, match="choose robust, fedavg, paper"):
        builtin_rule("os:getcwd")
