"""A trainer with its own module, loader and step: python trainer.py TASK"""

import sys

import torch
from digits import loader
from model import build

from pbftnet_learner import TorchLearner, train

module = build()
optimizer = torch.optim.SGD(module.parameters(), lr=0.02, momentum=0.5)


def step(batch: list[torch.Tensor]) -> None:
    images, labels = batch
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(module(images), labels).backward()
    optimizer.step()


learner = TorchLearner(module, loader(0), step, keep=[optimizer])
earnings = train(sys.argv[1], learner, key="alice.json", bid="30 gwei", on_outcome=print)
print(f"Alice claimed {earnings.claimed} wei.")
