"""A trainer with differential privacy, by Opacus: python private_trainer.py TASK"""

import sys

import torch
from digits import loader
from opacus import PrivacyEngine

from pbftnet_learner import TorchLearner, train
from pbftnet_learner.models import build_model

plain = build_model("mlp", (1, 8, 8), 10)
engine = PrivacyEngine()
module, optimizer, private_loader = engine.make_private(
    module=plain,
    optimizer=torch.optim.SGD(plain.parameters(), lr=0.5),
    data_loader=loader(0),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
)


def step(batch: list[torch.Tensor]) -> None:
    images, labels = batch
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(module(images), labels).backward()
    optimizer.step()


learner = TorchLearner(module, private_loader, step, keep=[optimizer, engine])
train(sys.argv[1], learner, key="alice.json", bid="30 gwei", on_outcome=print)
print(f"Spent ε = {engine.get_epsilon(delta=1e-5):.2f} at δ = 0.00001.")
