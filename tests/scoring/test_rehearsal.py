import numpy as np
import pytest
from torch import nn

import pbftnet
from pbftnet_bench.experiments.cases import CASES
from pbftnet_learner import Learner, rehearse

TRUTH = np.linspace(-1, 1, 12)
START = {"slopes": np.zeros(12, np.float32)}


class Regression(Learner):
    def __init__(self, seed, factor=1):
        self.inputs = np.random.default_rng(seed).normal(size=(200, 12))
        self.factor = factor

    def errors(self, assignment):
        return self.inputs @ (assignment.weights["slopes"] - TRUTH)

    def fit(self, assignment):
        gradient = self.inputs.T @ self.errors(assignment) / len(self.inputs)
        return {"slopes": assignment.weights["slopes"] - self.factor * 0.3 * gradient}

    def evaluate(self, assignment):
        return {"loss": float(np.mean(self.errors(assignment) ** 2))}


class Broken(Regression):
    def fit(self, assignment):
        raise RuntimeError("the validation data is gone")


def two_sites():
    return {"a": Regression(1), "b": Regression(2)}


def test_a_rehearsal_gives_the_model_outcomes_and_reputations():
    result = rehearse(
        START,
        two_sites(),
        rounds=20,
        rule="robust",
        trainers={"a": 5000, "b": 100},
        reference=Regression(3),
        bids={"a": 10, "b": 10},
        budget=20,
    )
    assert result.weights["slopes"] == pytest.approx(TRUTH, abs=0.01)
    assert [(o.round, o.payment) for o in result.outcomes["b"]] == [(r, 10) for r in range(1, 21)]
    assert all(0 < reputation < 1 for reputation in result.reputation.values())
    assert len(result.metrics) == 21 and result.metrics[-1]["loss"] < result.metrics[0]["loss"]


def test_the_weights_may_be_a_module():
    class Shift(Learner):
        def fit(self, assignment):
            return {name: values + 1 for name, values in assignment.weights.items()}

    module = nn.Linear(3, 2)
    result = rehearse(module, {"only": Shift()}, rounds=2, rule="fedavg")
    assert result.weights["bias"] == pytest.approx(module.bias.detach().numpy() + 2, abs=1e-4)


def test_the_budget_limits_what_is_bought():
    result = rehearse(START, two_sites(), rounds=3, bids={"a": 10, "b": 30}, budget=20)
    assert [verdict.payments for verdict in result.verdicts] == [{"a": 10}] * 3


@pytest.mark.parametrize("reference", [None, Regression(4)])
def test_one_of_three_who_reverses_a_tiny_model_is_paid_at_most_once(reference):
    sites = two_sites() | {"liar": Regression(3, factor=-1)}
    result = rehearse(START, sites, rounds=10, reference=reference)
    assert sum(outcome.payment for outcome in result.outcomes["liar"]) <= 1
    assert all(outcome.payment for name in "ab" for outcome in result.outcomes[name])
    assert (result.reputation["liar"] < 0) == (reference is not None)


def test_a_guide_that_fails_stalls_no_round():
    result = rehearse(START, two_sites(), rounds=2, reference=Broken(3))
    assert [(v.reference, v.winners) for v in result.verdicts] == [
        ("there was none", ["a", "b"])
    ] * 2


def test_diverged_weights_are_refused_and_the_task_goes_on():
    result = rehearse(START, two_sites() | {"nan": Regression(3, np.nan)}, rounds=2)
    assert "NaN" in result.outcomes["nan"][0].reason
    assert result.reputation["nan"] < 0 < result.reputation["a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": 0}, "rounds must be"),
        ({"bids": {"a": 1}}, "`bids` lacks 'b'"),
        ({"trainers": {"a": 1, "b": -1}}, r"trainers\['b'\] must be"),
        ({"rule": "Robust"}, "choose robust"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(pbftnet.ConfigError, match=message):
        rehearse(START, two_sites(), **{"rounds": 1} | options)


def test_the_only_site_with_two_of_the_classes_is_always_bought(digits):
    sites = CASES["1 of 5 alone has two classes"](digits, 0)
    result = sites.run(guided=True)
    assert sites.quality(result) > sites.quality(sites.run_honest()) - 1
    assert all(outcome.payment for each in result.outcomes.values() for outcome in each)


def test_honest_sites_with_like_data_soon_show_that_it_is_their_own(digits):
    result = CASES["3 of 8 have only the same three classes"](digits, 0).run(guided=True)
    assert not any(verdict.passed_over for verdict in result.verdicts[4:])


@pytest.mark.parametrize("guided", [True, False])
def test_a_site_with_some_wrong_labels_loses_no_reputation(digits, guided):
    result = CASES["1 of 5 has a fifth of its labels mixed up"](digits, 0).run(guided=guided)
    assert min(outcome.score for each in result.outcomes.values() for outcome in each) >= 0


@pytest.mark.parametrize(
    ("case", "most"),
    [("6 of 10 flip their labels", 0.1), ("4 of 10 take one step; the budget buys 4", 0.25)],
)
def test_cheats_get_little_of_the_pay(digits, case, most):
    sites = CASES[case](digits, 0)
    result = sites.run(guided=True)
    pay = {name: sum(o.payment for o in each) for name, each in result.outcomes.items()}
    assert sum(pay[name] for name in sites.attackers) <= most * sum(pay.values())
    assert sites.quality(result) > 85
