import json
from itertools import islice

import numpy as np
import pytest
import torch
import typer
from typer.testing import CliRunner

import pbftnet
from pbftnet_bench.experiments.baselines import BASELINES
from pbftnet_bench.experiments.cohort import train_in_turn, train_mlps_together
from pbftnet_bench.experiments.results import Settings, summarize
from pbftnet_bench.experiments.roster import BUDGET, split
from pbftnet_bench.experiments.runner import Experiment
from pbftnet_cli.learning.experiment import experiment
from pbftnet_learner.formats.model import read_model
from pbftnet_learner.models import build_model
from pbftnet_learner.models.sgd import Recipe
from pbftnet_learner.weights import encode_weights

USERS_MODULE = """
import numpy as np
from pbftnet_learner.rules import Judgement, Rule

class Shortest(Rule):
    def judge(self, uploads, state):
        lengths = uploads.geometry.parameters.norms
        return Judgement(np.where(lengths == lengths.min(), 1.0, 0.0))

def spoil_in_place(own, honest, round):
    honest.zero_()
    return own.mul_(float("nan"))
"""


def flip_last_layer(own, honest, round):
    own[-650:] *= -1
    return own


def rates(digits, rounds=12, **settings):
    return summarize(list(Experiment(Settings(**settings), digits).run(rounds)))


def run_command(*arguments):
    app = typer.Typer()
    app.command()(experiment)
    return json.loads(
        CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout
    )


@pytest.mark.parametrize(
    "attack",
    "paper sign-flip late-sign-flip inner-product zero copy stale label-flip noise".split(),  # noqa: SIM905
)
def test_robust_pays_attackers_little_and_keeps_learning(digits, attack):
    result = rates(digits, attack=attack)
    assert result["accuracy"] >= 0.9 and result["paid_to_attackers"] <= 0.05
    # Wrong labels show only once the model has learnt something.
    assert result["true_positive_rate"] >= {"paper": 0.5, "label-flip": 0.8}.get(attack, 0.85)
    assert result["false_positive_rate"] <= 0.02


@pytest.mark.parametrize("attack", ["paper", "masked", "alie-noise", "on-off", "stale"])
def test_with_a_reference_six_attackers_of_ten_are_paid_little(digits, attack):
    result = rates(digits, attack=attack, users=10, reference=300, listed=True)
    assert result["accuracy"] >= 0.9 and result["paid_to_attackers"] <= 0.05


def test_robust_catches_an_update_with_one_layer_reversed(digits):
    found = rates(digits, attack=f"{__name__}:flip_last_layer", dirichlet=0.5)
    assert found["true_positive_rate"] >= 0.8
    assert found["false_positive_rate"] <= 0.02


@pytest.mark.parametrize("dirichlet", [None, 0.5, 0.1])
def test_robust_spares_honest_trainers_where_the_paper_does_not(digits, dirichlet):
    robust, paper = (
        rates(digits, rule=rule, attack="none", dirichlet=dirichlet) for rule in ("robust", "paper")
    )
    assert robust["false_positive_rate"] <= 0.02 < 0.25 < paper["false_positive_rate"]


def test_colluders_who_hide_in_noise_share_one_voice(digits):
    rounds = list(Experiment(Settings(attack="alie-noise", dirichlet=0.5), digits).run(10))
    weights = [sum(r.verdict.weights.get(name, 0) for name in r.attacked) for r in rounds]
    assert np.mean(weights) < 1.5 / 20


def test_reversed_updates_stay_unpaid_near_convergence(digits):
    rounds = list(Experiment(Settings(attack="sign-flip", dirichlet=0.5), digits).run(80))
    late = summarize(rounds[60:])
    assert late["paid_to_attackers"] <= 0.02 and late["false_positive_rate"] <= 0.02


@pytest.mark.parametrize("rule", BASELINES)
def test_baselines_behave_as_named(digits, rule):
    rounds = list(Experiment(Settings(rule=rule, attack="masked"), digits).run(3))
    winners = {tuple(round.verdict.winners) for round in rounds}
    if rule in ("random", "greedy"):
        assert all(sum(round.verdict.payments.values()) <= BUDGET for round in rounds)
        assert len(winners) == (3 if rule == "random" else 1)
        assert rounds[-1].accuracy < 0.5
    else:
        assert rounds[-1].accuracy > 0.8


def test_a_resumed_run_equals_an_unbroken_one(digits, tmp_path):
    settings, checkpoint = Settings(attack="stale", dirichlet=0.5), tmp_path / "run"
    list(islice(Experiment(settings, digits).run(4, checkpoint), 2))
    resumed = list(Experiment(settings, digits).run(4, checkpoint))
    assert resumed == list(Experiment(settings, digits).run(4))
    with pytest.raises(pbftnet.ConfigError, match="other settings"):
        next(Experiment(Settings(seed=1), digits).run(4, checkpoint))


def test_training_together_equals_training_in_turn(digits):
    module = build_model("mlp", digits.shape, digits.classes)
    base = read_model(encode_weights(module))
    job = (base, split(digits.train, 3, 0, 0.5), Recipe(), [1, 2, 3])
    torch.testing.assert_close(train_mlps_together(*job), train_in_turn(module, *job))


def test_a_wide_resnet_round_trains_parameters_and_buffers(digits):
    run = Experiment(Settings(model="wrn-10-1", recipe=Recipe(steps=1)), digits)
    next(run.run(1))
    before, after = read_model(run.progress.previous_model), read_model(run.progress.model)
    assert len(after.buffers) == 14
    assert not any(np.array_equal(before.tensors[n], after.tensors[n]) for n in after.updated)


def test_a_dirichlet_split_is_skewed_and_loses_nothing(digits):
    shares = split(digits.train, 20, 0, 0.1)
    assert sum(map(len, shares)) == len(digits.train) and min(map(len, shares)) > 0
    assert np.mean([share.labels.bincount().max() / len(share) for share in shares]) > 0.5


def test_the_command_compares_rules_and_leaves_verdicts_and_a_plot(digits, tmp_path):
    result = run_command("--rounds=2", "--rule=oracle", "--rule=greedy", f"--out={tmp_path}")
    assert result["oracle"]["paid_to_attackers"] == 0 < result["greedy"]["paid_to_attackers"]
    assert len(json.loads((tmp_path / "results.json").read_text())["oracle"]["rounds"]) == 2
    assert (tmp_path / "figures.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_takes_a_users_rule_and_attack(digits, tmp_path, monkeypatch):
    (tmp_path / "my_ideas.py").write_text(USERS_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    result = run_command(
        "--rounds=3", "--rule=my_ideas:Shortest", "--attack=my_ideas:spoil_in_place"
    )
    assert (result["true_positive_rate"], result["false_positive_rate"]) == (1, 0)
    assert result["accuracy"] > 0.4


@pytest.mark.parametrize(
    "settings", [{"rule": "krum"}, {"attack": "x"}, {"model": "wrn-11-1"}, {"dirichlet": 0.0}]
)
def test_a_wrong_setting_is_named(digits, settings):
    with pytest.raises(pbftnet.ConfigError, match=r"krum|'x'|not 11|not 0"):
        Experiment(Settings(**settings), digits)
