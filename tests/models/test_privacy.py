"""Differential privacy with Opacus."""

import numpy as np
import opacus
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pbftnet
from pbftnet_learner import TorchLearner
from tests.models.rounds import assigned, changed, published

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BASE = published(nn.Linear(4, 2))


def start(keep, **options):
    """The program of a trainer who sets a seed."""
    torch.manual_seed(0)
    engine, plain = opacus.PrivacyEngine(accountant="rdp"), nn.Linear(4, 2)
    module, optimizer, loader = engine.make_private(
        module=plain,
        optimizer=torch.optim.SGD(plain.parameters(), 0.1, momentum=0.5),
        data_loader=DataLoader(TensorDataset(torch.randn(20, 4), torch.arange(20) % 2), 2),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        **options,
    )
    module = module if isinstance(module, nn.Module) else plain

    def step(batch):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(batch[0]), batch[1]).backward()
        optimizer.step()

    return TorchLearner(module, loader, step, keep=keep(optimizer, engine), device="cpu"), engine


@pytest.mark.parametrize("options", [{}, {"wrap_model": False}], ids=["wrapped", "hooks only"])
@pytest.mark.parametrize(
    "keep",
    [
        lambda optimizer, engine: [optimizer],
        lambda optimizer, engine: [optimizer, engine],
        lambda optimizer, engine: [optimizer, engine.accountant],
    ],
)
def test_a_restart_forgets_no_privacy_spent_and_repeats_no_noise(keep, options):
    unbroken, engine = start(keep, **options)
    assert changed(unbroken, BASE) == {"weight", "bias"}
    saved, after_one_round = unbroken.save(), engine.get_epsilon(1e-5)
    expected = unbroken.fit(assigned(BASE, 2))

    restarted, new_engine = start(keep, **options)
    restarted.load(saved)
    assert new_engine.get_epsilon(1e-5) == after_one_round > 0
    assert np.array_equal(restarted.fit(assigned(BASE, 2))["weight"], expected["weight"])
    assert new_engine.get_epsilon(1e-5) == engine.get_epsilon(1e-5) > after_one_round


@pytest.mark.parametrize("wrap", [True, False])
def test_a_learner_that_would_forget_its_privacy_is_refused(wrap):
    for keep in (lambda optimizer, _: [], lambda optimizer, _: [optimizer.original_optimizer]):
        with pytest.raises(pbftnet.ConfigError, match=r"keep=\[optimizer\]"):
            start(keep, wrap_model=wrap)
