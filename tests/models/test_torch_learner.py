"""People's own modules, loaders and optimizers in a `TorchLearner`."""

import collections
import dataclasses
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

import pbftnet
from pbftnet_learner import TorchLearner
from pbftnet_learner.formats.model import encode_model, read_model
from pbftnet_learner.models import get_weights
from pbftnet_learner.models.batches import to_device
from tests.models.rounds import assigned, changed, published, update_file

STORED = Path(__file__).parents[1] / "stored" / "learning" / "trainer"
INPUTS = torch.linspace(-1, 1, 32).reshape(8, 4).sin()


def learner_of(module, *, trains=None, keep=True, lr=0.01, loader=None, **options):
    optimizer = torch.optim.Adam((trains or module).parameters(), lr)

    def step(batch):
        optimizer.zero_grad()
        module(batch["x"]).square().mean().backward()
        optimizer.step()

    loader = loader or [{"x": INPUTS.to(next(module.parameters()).dtype), "name": "one batch"}]
    keep = [optimizer] if keep is True else keep
    return TorchLearner(module, loader, step, epochs=2, keep=keep, **options)


def pretrained(frozen=True):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(4, 2000), nn.BatchNorm1d(2000), nn.Linear(2000, 3))
    layers = collections.OrderedDict(body=body.requires_grad_(not frozen), head=nn.Linear(3, 2))
    return nn.Sequential(layers)


def test_a_restarted_learner_goes_on_as_an_unbroken_one():
    base = published(nn.Linear(4, 1))
    unbroken, restarted, forgetful = (learner_of(nn.Linear(4, 1)) for _ in range(3))
    second = assigned(published(unbroken.fit(assigned(base))), 2)
    restarted.load(unbroken.save())
    expected = unbroken.fit(second)["weight"]
    assert np.array_equal(restarted.fit(second)["weight"], expected)
    assert not np.array_equal(forgetful.fit(second)["weight"], expected)


def test_the_state_that_the_first_release_saved_still_loads():
    saved = msgspec.msgpack.decode(next(STORED.glob("*/*.state")).read_bytes())["learner"]
    module = nn.Linear(8, 3)
    optimizer = torch.optim.Adam(module.parameters())
    TorchLearner(module, [], print, keep=[optimizer]).load(saved)
    assert optimizer.state[module.weight]["exp_avg"].abs().sum() > 0
    for keep in ([], [optimizer, optimizer], [module]):
        with pytest.raises(pbftnet.ConfigError, match="another learner"):
            TorchLearner(module, [], print, keep=keep).load(saved)


def test_a_schedule_written_with_numpy_outlasts_a_restart():
    def build():
        module = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 4))
        schedule.history = np.arange(3, dtype=np.int16)

        def step(_):
            optimizer.step()
            schedule.step()

        return TorchLearner(module, [1, 2], step, keep=[optimizer, schedule]), schedule

    (first, _), (second, schedule) = build(), build()
    first.fit(assigned(published(first.module)))
    second.load(first.save())
    assert schedule.get_last_lr() == [pytest.approx(0.1 * np.cos(0.5))]


def test_state_that_could_not_be_loaded_is_refused_before_joining():
    kept = SimpleNamespace(state_dict=lambda: {"logs": Path()}, load_state_dict=print)
    learner = learner_of(nn.Linear(4, 1), keep=[kept])
    with pytest.raises(pbftnet.ConfigError, match="add_safe_globals"):
        learner.check(assigned(published(learner.module)))


def test_an_optimizers_state_moves_with_the_module():
    module = nn.Linear(4, 1)
    optimizer = torch.optim.Adagrad(module.parameters())
    # A move to a GPU keeps each parameter's identity. One to "meta" does only in this mode.
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        TorchLearner(module, [], print, keep=[optimizer], device="meta")
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert optimizer.state[module.weight]["sum"].is_meta


def test_a_module_that_its_owner_has_placed_stays_there():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1, device="meta"))
    assert learner_of(module).device.type == "meta" and module[0].weight.is_cpu


def test_every_kind_of_batch_goes_to_the_device():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: object
        text: str = "stays"

    pair = collections.namedtuple("pair", "x y")
    inner = collections.UserDict(x=[pair(INPUTS, 1), SimpleNamespace(x=(INPUTS,))])
    moved = to_device(Batch(inner), torch.device("meta"))
    assert moved.x["x"][0].x.is_meta and moved.x["x"][1].x[0].is_meta
    assert (moved.text, type(moved.x)) == ("stays", collections.UserDict)
    assert inner["x"][0].x is INPUTS


def test_a_spent_loader_is_refused():
    learner = learner_of(nn.Linear(4, 1), loader=iter([{"x": INPUTS}]))
    assignment = assigned(published(nn.Linear(4, 1)))
    learner.check(assignment)
    learner.fit(assignment)
    with pytest.raises(pbftnet.ConfigError, match="no batch"):
        learner.fit(assignment)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([nn.Linear(5, 4), nn.Linear(4, 1)], r"'0.weight' has the shape \(4, 5\)"),
        ([nn.Linear(4, 4)], "no tensor named '1.weight'"),
        ([nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(1, 1)], "trains '2.weight'"),
    ],
)
def test_another_network_is_refused_before_joining(layers, cause):
    base = published(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
    with pytest.raises(pbftnet.ConfigError, match=f"does not fit.*{cause}"):
        learner_of(nn.Sequential(*layers)).check(assigned(base))


def test_a_task_that_takes_trained_weights_for_statistics_is_refused():
    base = read_model(encode_model(get_weights(nn.Linear(4, 1)), buffers=["weight"]))
    with pytest.raises(pbftnet.ConfigError, match="takes for a statistic"):
        learner_of(nn.Linear(4, 1)).check(assigned(base))


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_a_wrapped_module_trains_the_plain_ones_task(wrap):
    learner = learner_of(wrap(nn.Linear(4, 1)))
    assert changed(learner, published(nn.Linear(4, 1))) == {"weight", "bias"}


@pytest.mark.parametrize(
    "publish",
    [
        lambda module: published(module, trained_only=True),
        lambda module: published(module.head),
        lambda module: published({n: p for n, p in module.named_parameters() if p.requires_grad}),
    ],
)
@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "not in the optimizer"])
def test_a_head_is_published_alone(publish, frozen):
    base, module = publish(pretrained()), pretrained(frozen)
    assert [each.shape for each in base.tensors.values()] == [(2, 3), (2,)]
    assert changed(learner_of(module, trains=module.head), base) == set(base.tensors)
    assert not module.body[1].running_mean.any(), "the head would learn from drifting statistics"


def test_frozen_layers_reach_trainers_and_cost_no_bytes():
    publisher, trainer = pretrained(), pretrained(frozen=False)
    publisher.body[0].weight.data += 1
    base = published(publisher)
    statistics = 2 * 2000
    assert len(update_file(learner_of(trainer), base)) < 2 * statistics + 1000
    assert torch.equal(trainer.body[0].weight, publisher.body[0].weight)
    publisher.body.eval()
    assert published(publisher).updated == ("head.weight", "head.bias")


def test_an_image_folder_that_numbers_its_own_classes_is_refused(tmp_path):
    for name in ("cat", "fox"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.png").touch()
    images, module = ImageFolder(tmp_path), nn.Linear(4, 3)
    learner = learner_of(module, loader=DataLoader(Subset(images, [0, 1])))
    learner.check(assigned(published(module), classes=["cat", "fox", "owl"]))
    assignment = assigned(published(module), classes=["cat", "dog", "fox"])
    with pytest.raises(pbftnet.ConfigError, match="takes 'fox' for class 1"):
        learner.check(assignment)
    images.target_transform = lambda label: assignment.classes.index(images.classes[label])
    learner.check(assignment)


def test_a_kept_layer_is_trained_for_its_trainer_alone():
    module, restarted = pretrained(frozen=False), pretrained(frozen=False)
    learner = learner_of(module, keep=[module.head])
    assert changed(learner, published(pretrained(frozen=False).body)) >= {"0.weight", "2.weight"}
    learner_of(restarted, keep=[restarted.head]).load(learner.save())
    assert torch.equal(restarted.head.weight, module.head.weight)
    assert not torch.equal(pretrained().head.weight, module.head.weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_to_a_narrow_type_is_no_update(dtype):
    module = nn.Linear(4, 30).to(dtype)
    learner = TorchLearner(module, [1], lambda _: module.bias.data.add_(1))
    assert changed(learner, published(nn.Linear(4, 30))) == {"bias"}


def test_metrics_are_of_the_given_weights_and_count_each_example_once():
    module = nn.Sequential(nn.Dropout(0.9), nn.Linear(4, 1))
    learner = learner_of(
        module,
        loader=[{"x": INPUTS[:7]}, {"x": INPUTS[7:]}],
        metrics=lambda batch: {"output": module(batch["x"]).mean()},
    )
    given = nn.Sequential(nn.Identity(), nn.Linear(4, 1))
    expected = pytest.approx(given(INPUTS).mean().item(), abs=1e-6)
    assert learner.evaluate(assigned(published(given))) == {"output": expected}
