"""PyTorch modules and Flower clients, as learners and as a publisher's weights."""

import importlib

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import pbftnet
from pbftnet_learner import Assignment, TorchLearner, save_weights
from pbftnet_learner.formats.update import encode_update, read_update
from pbftnet_learner.trainer.adapting import as_learner
from pbftnet_learner.weights import read_base


def published(model, folder):
    save_weights(model, folder / "modèle 1.safetensors")
    return read_base((folder / "modèle 1.safetensors").read_bytes())


def new_learner(device=None, loader=None):
    module = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(module.parameters())

    def step(batch):
        optimizer.zero_grad()
        module(batch["x"]).square().mean().backward()
        optimizer.step()

    loader = loader or [{"x": torch.eye(4), "name": "one batch"}]
    return TorchLearner(module, loader, step, epochs=2, keep=[optimizer], device=device)


def test_a_restarted_torch_learner_goes_on_as_an_unbroken_one(tmp_path):
    weights = published(nn.Linear(4, 1), tmp_path).tensors
    unbroken, restarted, forgetful = new_learner(), new_learner(), new_learner()
    second = Assignment(2, 2, unbroken.fit(Assignment(1, 2, weights, {})), {})
    restarted.load(unbroken.save())
    expected = unbroken.fit(second)["weight"]
    assert np.array_equal(restarted.fit(second)["weight"], expected)
    assert not np.array_equal(forgetful.fit(second)["weight"], expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_torch_learner_uses_the_gpu(tmp_path):
    learner, weights = new_learner(), published(nn.Linear(4, 1), tmp_path).tensors
    trained = learner.fit(Assignment(1, 1, weights, {}))
    assert learner.module.weight.is_cuda and not np.array_equal(trained["bias"], weights["bias"])


def test_a_spent_loader_and_another_model_are_refused(tmp_path):
    assignment = Assignment(1, 2, published(nn.Linear(4, 1), tmp_path).tensors, {})
    learner = new_learner(loader=iter([{"x": torch.eye(4)}]))
    learner.fit(assignment)
    with pytest.raises(pbftnet.ConfigError, match="no batch"):
        learner.fit(assignment)
    with pytest.raises(pbftnet.ConfigError, match="does not fit"):
        learner.fit(Assignment(1, 2, published(nn.Linear(5, 1), tmp_path).tensors, {}))


def test_tied_and_bfloat16_weights_can_be_published(tmp_path):
    module = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5)).bfloat16()
    module[2].weight = module[0].weight
    base = published(module, tmp_path)
    assert list(base.tensors) == list(module.state_dict())
    assert base.buffers == ("1.running_mean", "1.running_var")
    assert np.array_equal(base.tensors["2.weight"], module[0].weight.detach().float())
    assert read_base(safetensors.torch.save({"w": torch.ones(2).bfloat16()})).parameters == ("w",)


@pytest.mark.flower
def test_a_flower_client_gets_its_parameters_in_order_and_its_config(tmp_path):
    flower = importlib.import_module("flwr.client")
    arrays = [np.full(size, 1.0) for size in range(1, 13)]

    class Doubler(flower.NumPyClient):
        def fit(self, parameters, config):
            self.config = config
            for each in parameters:
                each *= 2
            return parameters, 1, {}

    base, client = published(arrays, tmp_path), Doubler()
    assignment = Assignment(3, 5, base.tensors, {"lr": 0.1, "nested": [1]})
    names = {"author": "a", "task": "t", "round": 3}
    update = read_update(
        encode_update(base, as_learner(client).fit(assignment), **names), base, **names
    )
    assert [update.change(name).tolist() for name in base.updated] == [
        pytest.approx(each.tolist()) for each in arrays
    ]
    assert client.config == {"lr": 0.1, "server_round": 3}

    client.get_parameters = lambda config: arrays[::-1]
    with pytest.raises(pbftnet.ConfigError, match="order"):
        as_learner(client).fit(assignment)
