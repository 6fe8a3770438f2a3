"""Learners on a GPU. Their programs are written for the CPU, and name no device."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pbftnet_learner import TorchLearner
from pbftnet_learner.models import build_model
from pbftnet_learner.models.datasets import load_dataset
from pbftnet_learner.models.sgd import Recipe
from pbftnet_learner.trainer.classifier import Classifier
from tests.models.rounds import assigned, changed, published, update_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

DATA = TensorDataset(torch.linspace(-9, 9, 64).reshape(16, 4).sin(), torch.arange(16) % 2)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.GroupNorm(2, 8), nn.Linear(8, 2))


def learner_of(module, optimizer, loader=None, **options):
    def step(batch):
        optimizer.zero_grad()
        inputs = batch[0].to(next(module.parameters()).dtype)
        nn.functional.cross_entropy(module(inputs), batch[1]).backward()
        optimizer.step()

    return TorchLearner(module, loader or DataLoader(DATA, 4), step, keep=[optimizer], **options)


# Adagrad makes its state at once, where the module is at that time.
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adagrad])
def test_a_gpu_gives_the_cpus_update_and_takes_over_its_state(kind):
    def start(**options):
        module = network()
        return learner_of(module, kind(module.parameters(), 0.01), **options)

    base, on_cpu, on_gpu, moved = published(network()), start(device="cpu"), start(), start()
    expected, found = (update_of(each, base).change("0.weight") for each in (on_cpu, on_gpu))
    assert on_gpu.module[0].weight.is_cuda and np.allclose(found, expected, atol=1e-4)
    moved.load(on_cpu.save())
    expected, found = (update_of(each, base).change("0.weight") for each in (on_cpu, moved))
    assert np.allclose(found, expected, atol=1e-4)


def test_a_module_that_is_spread_over_devices_stays_so():
    module = network()
    module[0].cuda()
    module[0].register_forward_hook(lambda *arguments: arguments[2].cpu())
    module.register_forward_hook(lambda *arguments: arguments[2].cuda())
    learner = learner_of(module, torch.optim.SGD(module.parameters(), 0.1))
    assert changed(learner, published(network())) and not module[2].weight.is_cuda


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, nn.Module.bfloat16])
def test_a_wrapped_or_narrow_module_trains_only_what_it_steps_on(wrap):
    plain = network()
    learner = learner_of(wrap(plain), torch.optim.SGD(plain[2].parameters(), 0.1))
    assert changed(learner, published(network())) == {"2.weight", "2.bias"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_restart_repeats_none_of_the_gpus_noise():
    opacus = pytest.importorskip("opacus")

    def start():
        module = network()
        return learner_of(
            *opacus.PrivacyEngine(accountant="rdp").make_private(
                module=module,
                optimizer=torch.optim.SGD(module.parameters(), 0.1),
                data_loader=DataLoader(DATA, 8),
                noise_multiplier=1.0,
                max_grad_norm=1.0,
            )
        )

    assignment, unbroken = assigned(published(network())), start()
    first, saved = unbroken.fit(assignment)["0.weight"], unbroken.save()
    second = unbroken.fit(assignment)["0.weight"]
    restarted = start()
    restarted.load(saved)
    assert np.allclose(restarted.fit(assignment)["0.weight"], second, atol=1e-5)
    assert not np.allclose(first, second, atol=1e-3)


def test_a_built_in_network_learns():
    data = load_dataset("digits")
    module = build_model("wrn-10-1", data.shape, data.classes)
    base, learner = published(module), Classifier(module, data.train, Recipe(steps=200), 0)
    update = update_of(learner, base)
    trained = {name: base.tensors[name] + update.change(name) for name in base.updated}
    assert next(module.parameters()).is_cuda
    assert learner.evaluate(assigned(published(base.tensors | trained)))["accuracy"] > 0.9
