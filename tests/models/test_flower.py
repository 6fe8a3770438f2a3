"""Flower's clients and apps, unchanged."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.linear_model import SGDClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
lazy from flwr import app as flower
lazy from flwr import client, clientapp, common
lazy from flwr.clientapp import mod

import pbftnet
from pbftnet_learner import FlowerLearner, rehearse
from pbftnet_learner.trainer.adapting import as_learner
from pbftnet_learner.weights import read_base
from tests.models.rounds import assigned, changed, published, update_of

pytestmark = pytest.mark.flower

EXAMPLES = Path(__file__).parents[2] / "examples" / "learning"
ARRAYS = [np.full(size, 1.0) for size in range(1, 13)]


def doubler(seen, arrays=None):
    class Doubler(client.NumPyClient):
        def fit(self, parameters, config):
            seen.append(config)
            for each in parameters:
                each *= 2
            return parameters, 1, {}

        def evaluate(self, parameters, config):
            return float(parameters[0][0]), 1, {"accuracy": 0.5, "note": "no number"}

    if arrays is not None:
        Doubler.get_parameters = lambda self, config: arrays
    return Doubler()


def low_level(numpy_client):
    class LowLevel(client.Client):
        def get_parameters(self, ins):
            return numpy_client.to_client().get_parameters(ins)

        def fit(self, ins):
            return numpy_client.to_client().fit(ins)

        def evaluate(self, ins):
            return numpy_client.to_client().evaluate(ins)

    return LowLevel()


FORMS = {
    "NumPyClient": lambda each: each,
    "function": lambda each: lambda: each,
    "to_client": lambda each: each.to_client(),
    "Client": low_level,
    "client_fn": lambda each: lambda context: each.to_client(),
    "client_fn of a cid": lambda each: lambda cid: each.to_client(),
    "ClientApp": lambda each: clientapp.ClientApp(client_fn=lambda context: each.to_client()),
}


@pytest.mark.parametrize("own", [None, ARRAYS], ids=["no get_parameters", "get_parameters"])
@pytest.mark.parametrize("form", FORMS)
def test_a_client_gets_its_parameters_in_order_and_its_config(form, own):
    base, seen = published(ARRAYS), []
    learner = as_learner(FORMS[form](doubler(seen, own)))
    update = update_of(learner, base, lr=0.1, nested=[1])
    assert [update.change(name).tolist() for name in base.updated] == [
        pytest.approx(each.tolist()) for each in ARRAYS
    ]
    assert seen[-1] == {"lr": 0.1, "server_round": 1}
    assert learner.evaluate(assigned(base)) == {"loss": 1, "accuracy": 0.5}


@pytest.mark.parametrize("form", FORMS)
def test_a_client_with_another_model_is_refused_before_joining(form):
    learner = as_learner(FORMS[form](doubler([], ARRAYS[::-1])))
    with pytest.raises(pbftnet.ConfigError, match=r"array 0 has the shape \(12,\).*order"):
        learner.check(assigned(published(ARRAYS)))


@pytest.mark.parametrize("form", ["NumPyClient", "ClientApp"])
def test_a_scikit_learn_client_that_has_never_been_fitted(form):
    inputs, labels = np.eye(4), np.arange(4) % 2

    class Client(client.NumPyClient):
        def __init__(self):
            self.model = SGDClassifier()

        def get_parameters(self, config):
            return [self.model.coef_, self.model.intercept_]

        def fit(self, parameters, config):
            self.model.coef_, self.model.intercept_ = parameters
            self.model.partial_fit(inputs, labels, classes=[0, 1])
            return self.get_parameters(config), len(labels), {}

    base = published([np.zeros((1, 4)), np.zeros(1)])
    assert "0" in changed(as_learner(FORMS[form](Client())), base)
    with pytest.raises(pbftnet.ConfigError, match="fails on the task's model"):
        as_learner(FORMS[form](Client())).check(
            assigned(published([np.zeros((1, 5)), np.zeros(1)]))
        )


def test_a_client_trains_a_plain_file_in_its_modules_order():
    class Client(client.NumPyClient):
        def __init__(self):
            self.net = nn.LayerNorm(3)

        def fit(self, parameters, config):
            weight, bias = parameters
            return [weight + 1, bias], 1, {}

    base = read_base(safetensors.torch.save(nn.LayerNorm(3).state_dict()))
    assert changed(as_learner(Client), base) == {"weight"}


@pytest.mark.parametrize(
    ("trained_in", "returned_in"),
    [("float16", "float16"), ("float16", "float32"), ("bfloat16", "float32")],
)
def test_rounding_to_a_narrow_type_is_no_update(trained_in, returned_in):
    def fit(given, config):
        tensor = torch.tensor(given[0]).to(getattr(torch, trained_in))
        tensor[0] += 0.5
        return [tensor.to(getattr(torch, returned_in)).numpy()], 1, {}

    narrow = doubler([])
    narrow.fit = fit
    update = update_of(as_learner(narrow), published([np.linspace(0, 1, 30)]))
    assert update.change("0").tolist() == [pytest.approx(0.5), *[0] * 29]


def test_round_numbers_from_a_float32_client_are_taken_as_they_are():
    pruning = doubler([])
    pruning.fit = lambda given, config: ([np.array([0, 0, 1], "f4")], 1, {})
    trained = as_learner(pruning).fit(assigned(published([np.array([0, 0.3, 0.7], "f4")])))
    assert trained["0"].tolist() == [0, 0, 1]


@pytest.mark.parametrize("wrap", [lambda each: each, FlowerLearner], ids=["plain", "wrapped"])
def test_the_trial_before_joining_leaves_a_client_as_it_was(wrap):
    class Counting(client.NumPyClient):
        rounds = 0

        def fit(self, parameters, config):
            self.rounds += 1
            return [each + self.rounds for each in parameters], 1, {}

    update = update_of(as_learner(wrap(Counting())), published([np.zeros(1)]))
    assert update.change("0") == pytest.approx([1])


@pytest.mark.parametrize("guided", [False, True])
def test_honest_clients_of_a_list_with_batch_statistics_are_never_flagged(guided, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(EXAMPLES / "flower_client.py")
    torch.manual_seed(0)
    *sites, validation = clients = [example["Client"]() for _ in range(5)]
    digits = example["loader"](0).dataset
    for place, each in enumerate(clients):
        each.loader = DataLoader(TensorDataset(*digits[place::5]), 32, shuffle=True)
    result = rehearse(
        validation.get_parameters({}),
        dict(zip("abcd", sites, strict=True)),
        rounds=8,
        reference=validation if guided else None,
    )
    assert not any(verdict.flags for verdict in result.verdicts)
    variance = result.weights["5"]
    assert 0 < variance.min() <= variance.max() < 0.5


def message_app(seen, mods=None, norm=nn.BatchNorm1d):
    app = clientapp.ClientApp(mods=mods)

    @app.train()
    def train(message, context):
        module = nn.Sequential(nn.Linear(2, 2), norm(2))
        module.load_state_dict(message.content["arrays"].to_torch_state_dict())
        calls = context.state.setdefault("calls", flower.ConfigRecord({"count": 0}))
        calls["count"] += 1
        seen.update(context.run_config | context.node_config, calls=calls["count"])
        seen["round"] = message.content["config"]["server-round"]
        with torch.no_grad():
            module[0].bias += message.content["config"]["lr"]
        content = flower.RecordDict({"arrays": flower.ArrayRecord(module.state_dict())})
        return flower.Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        metrics = flower.MetricRecord({"eval_acc": 0.75, "num-examples": 4})
        return flower.Message(flower.RecordDict({"metrics": metrics}), reply_to=message)

    return app


def test_an_app_gets_flowers_records_and_its_state_outlasts_a_restart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text('[tool.flwr.app.config]\ndata.path = "mine"')
    base, seen = published(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))), {}
    learner = as_learner(message_app(seen), "partition-id=1 num-partitions=3")
    assert changed(learner, base, lr=0.5, **{"data.path": "theirs"}) == {"0.bias"}
    expected = {"data.path": "mine", "lr": 0.5, "partition-id": 1, "num-partitions": 3, "calls": 1}
    assert expected.items() <= seen.items()
    assert learner.evaluate(assigned(base)) == {"eval_acc": 0.75}

    restarted = FlowerLearner(message_app(seen))
    restarted.load(learner.save())
    restarted.fit(assigned(base, 2, lr=0.5))
    assert (seen["calls"], seen["round"], seen["num-partitions"]) == (2, 2, 1)
    with pytest.raises(pbftnet.ConfigError, match="another learner"):
        restarted.load(b"an optimizer")


def test_an_app_finds_its_run_config_where_its_server_would_put_it():
    base = published(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    learner = FlowerLearner(message_app({}), run_config={"lr": 0.5})
    for extra, rate in (({}, 0.5), ({"lr": 0.25}, 0.25)):
        assert update_of(learner, base, **extra).change("0.bias") == pytest.approx([rate] * 2)


def test_flowers_own_mods_run():
    clipping = mod.LocalDpMod(clipping_norm=0.1, sensitivity=0, epsilon=1, delta=0.1)
    # The mod refuses integers, such as BatchNorm's count of batches.
    base = published(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)))
    update = update_of(as_learner(message_app({}, [clipping], nn.LayerNorm)), base, lr=5.0)
    assert np.linalg.norm(update.change("0.bias")) == pytest.approx(0.1, rel=1e-3)


def test_an_app_that_cannot_train_the_task_is_refused_before_joining():
    learner = as_learner(message_app({}))
    with pytest.raises(pbftnet.ConfigError, match="size mismatch"):
        learner.check(assigned(published(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))))
    with pytest.raises(pbftnet.ConfigError, match=r"'lr'.*\[extra\]"):
        learner.check(assigned(published(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))))


def test_a_client_that_reports_a_failure_is_not_taken_for_trained():
    class Failing(client.Client):
        def fit(self, ins):
            status = common.Status(common.Code.FIT_NOT_IMPLEMENTED, "no data today")
            return common.FitRes(status, ins.parameters, 0, {})

    with pytest.raises(pbftnet.ConfigError, match="no data today"):
        as_learner(Failing).fit(assigned(published(ARRAYS)))


def test_what_cannot_train_is_refused():
    with pytest.raises(pbftnet.ConfigError, match="a Linear cannot train"):
        as_learner(nn.Linear(1, 1))
    with pytest.raises(pbftnet.ConfigError, match="node config"):
        as_learner(message_app({}), "partition 1")
