"""Whatever a publisher can publish, trainers and members can use."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import torchvision
from torch import nn

import pbftnet
from pbftnet_learner import TorchLearner, save_weights
from pbftnet_learner.formats.container import BadFile
from pbftnet_learner.formats.model import encode_model, read_model
from pbftnet_learner.formats.update import encode_changes, read_update
from pbftnet_learner.trainer.own_update import checked_update
from pbftnet_learner.weights import publishable, read_base
from tests.models.rounds import NAMES, changed, published


class LanguageModel(nn.Module):
    """It has tied weights, a causal mask, and state that is no tensor."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight = self.embedding.weight
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))

    def forward(self, tokens):
        return self.head(self.mask.softmax(1) @ self.embedding(tokens))

    def get_extra_state(self):
        return {"vocabulary": "seven words"}

    def set_extra_state(self, state):
        assert state == self.get_extra_state()


def language_learner(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5)

    def step(tokens):
        nn.functional.cross_entropy(module(tokens), tokens.roll(1)).backward()
        optimizer.step()

    return TorchLearner(module, [torch.arange(3)], step, device="cpu")


def plain(module):
    state = module.state_dict()
    return {name: each.clone() for name, each in state.items() if torch.is_tensor(each)}


FORMS = {
    "module": lambda module, path: save_weights(module, path),
    "compiled": lambda module, path: save_weights(torch.compile(module, backend="eager"), path),
    "parallel": lambda module, path: save_weights(nn.DataParallel(module), path),
    "parallel state": lambda module, path: save_weights(nn.DataParallel(module).state_dict(), path),
    "state": lambda module, path: save_weights(module.state_dict(), path),
    "parameters": lambda module, path: save_weights(dict(module.named_parameters()), path),
    "list": lambda module, path: save_weights(list(plain(module).values()), path),
    "plain file": lambda module, path: safetensors.torch.save_file(plain(module), path),
    "plain file, tied": lambda module, path: safetensors.torch.save_file(
        {name: each.detach() for name, each in module.named_parameters()}, path, {"format": "pt"}
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_a_language_model_is_trained_however_it_was_saved(form, dtype, tmp_path):
    publisher, trainer = LanguageModel().to(dtype), LanguageModel().to(dtype)
    FORMS[form](publisher, path := tmp_path / "modèle 1.safetensors")
    base = read_base(publishable(path.read_bytes()))
    shapes = {base.tensors[name].shape for name in base.updated}
    assert shapes == {(7, 4), (7,)}
    assert changed(language_learner(trainer), base) == set(base.updated)
    language_learner(publisher)._step(torch.arange(3))
    assert torch.equal(trainer.head.weight, publisher.head.weight)
    assert read_model(base.encode(base.tensors)).layout == base.layout


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_a_wrapped_module_is_published_under_its_plain_names(wrap):
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    for wrapped in (wrap(module), nn.Sequential(wrap(module[0]), module[1])):
        base = published(wrapped)
        assert list(base.tensors) == list(module.state_dict())
        assert base.buffers == ("1.running_mean", "1.running_var")


@pytest.mark.parametrize("counters", [True, False], ids=["PyTorch", "Keras"])
@pytest.mark.parametrize(
    "build",
    [
        torchvision.models.shufflenet_v2_x0_5,
        lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4)),
        lambda: nn.Transformer(4, 2, 1, 1, 4, batch_first=True),
        lambda: nn.Sequential(*(nn.RMSNorm(4) for _ in range(5))),
    ],
)
def test_the_statistics_in_a_flower_list_are_found_without_names(build, counters):
    state = {n: each.numpy() for n, each in build().state_dict().items() if counters or each.ndim}
    base, names = published(list(state.values())), list(state)
    assert [names[int(n)] for n in base.buffers] == [n for n in names if "running_" in n]
    assert {names[int(n)] for n in base.variances} == {n for n in names if "running_var" in n}


def test_a_variance_in_a_flower_list_cannot_turn_negative():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False))
    base = published([each.numpy() for each in module.state_dict().values()])
    changes = {name: np.full_like(base.tensors[name], -2) for name in base.updated}
    with pytest.raises(BadFile, match="variance '3' negative"):
        read_update(encode_changes(base, changes, **NAMES), base, **NAMES)


@pytest.mark.parametrize("form", [lambda module: module, nn.Module.state_dict])
@pytest.mark.parametrize(
    "mask",
    [
        torch.ones(1, 1, 8, 8).tril(),
        torch.full((8, 8), -1e4).triu(1),
        torch.tensor([0, 0, torch.finfo().min]),
    ],
)
def test_a_mask_of_any_style_costs_no_bytes(mask, form):
    module = nn.Linear(8, 8)
    nn.init.eye_(module.weight)
    module.register_buffer("mask", mask)
    assert published(form(module)).updated == ("weight", "bias")


def test_a_publisher_can_name_further_constants():
    arrays = [np.ones(3), np.array([1, 2, -np.inf])]
    assert published(arrays, frozen=[1]).updated == ("0",)
    with pytest.raises(pbftnet.ConfigError, match="no tensor '2' to freeze"):
        published(arrays, frozen=[1, 2])


def test_a_frozen_base_that_is_left_out_need_not_be_in_memory():
    base = nn.Sequential(nn.Linear(3, 3, device="meta")).requires_grad_(False)
    base.add_module("table", nn.Module())
    base.table.register_buffer("positions", torch.ones(3))
    module = nn.Sequential(base, nn.BatchNorm1d(3))
    assert [*published(module, trained_only=True).tensors] == [
        f"1.{name}" for name in module[1].state_dict()
    ]
    for no_gradients in (module[1].state_dict(), [np.ones(2)]):
        with pytest.raises(pbftnet.ConfigError, match="trained_only"):
            published(no_gradients, trained_only=True)


def test_a_plain_file_of_a_list_keeps_its_order():
    arrays = {str(place): np.zeros(place + 1, np.float16) for place in range(12)}
    assert list(read_base(safetensors.numpy.save(arrays)).tensors) == list(arrays)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"w": torch.tensor([1.0, torch.nan])}, "NaN"),
        ({"w": torch.tensor([1.0, torch.inf])}, "infinite"),
        ({"w": torch.tensor([1.0, 2.0, -torch.inf]), "b": torch.ones(1)}, "infinite"),
        ({"w": torch.tensor([1.0, 1e30])}, "too large for an update"),
        ({"w": torch.tensor([1e300], dtype=torch.float64)}, "infinite"),
        ({"w": torch.ones(2), "running_var": -torch.ones(2)}, "negative"),
        ({"w": torch.ones(2, dtype=torch.int32)}, "no floating-point parameters"),
        ({"mask": torch.tensor([0, -torch.inf])}, "no floating-point parameters"),
        ({"w": torch.ones(2).to(torch.float8_e5m2)}, "convert it to float32"),
        ({"w": torch.ones([1] * 17)}, "header"),
    ],
)
def test_weights_that_nobody_could_train_are_refused(tensors, cause):
    with pytest.raises(BadFile, match=cause):
        publishable(safetensors.torch.save(tensors))


@pytest.mark.parametrize(
    ("roles", "cause"),
    [
        ({"buffers": ["w"]}, "changed none of the task's parameters"),
        ({"frozen": ["w"]}, "changed none of the task's parameters"),
        ({"variances": ["w"]}, "would refuse this update.*negative"),
    ],
)
def test_a_trainer_makes_no_update_that_a_mislabelled_model_would_get_flagged(roles, cause):
    weights = {"w": np.ones(3), "decoy": np.ones(1)}
    trained = weights | {"w": -np.ones(3)}
    assert checked_update(read_model(encode_model(weights)), trained, **NAMES)
    with pytest.raises(BadFile, match=cause):
        checked_update(read_model(encode_model(weights, **roles)), trained, **NAMES)


def test_other_things_than_weights_are_refused_with_the_way_out(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "model.pt")
    with pytest.raises(BadFile, match="write it with save_weights"):
        read_base((tmp_path / "model.pt").read_bytes())
    with pytest.raises(pbftnet.ConfigError, match="run one batch"):
        published(nn.LazyLinear(2))
    for wrong in ("model.pt", None, {"state_dict": nn.Linear(2, 2).state_dict(), "epoch": 3}):
        with pytest.raises(pbftnet.ConfigError, match="dict of arrays"):
            published(wrong)


def test_members_read_any_model_without_torch():
    data = safetensors.torch.save({"w": torch.tensor([1.5, -3]).bfloat16()})
    program = (
        "import sys; from pbftnet_learner.weights import read_base; "
        f"print(read_base({data!r}).tensors['w'].tolist(), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"[1.5, -3.0] False\n"
