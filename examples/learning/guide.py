"""The publisher's guide, on its validation data: python guide.py TASK"""

import sys

import torch
from digits import loader
from model import build

from pbftnet_learner import TorchLearner, guide

module = build()
optimizer = torch.optim.SGD(module.parameters(), lr=0.02)


def step(batch: list[torch.Tensor]) -> None:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(module(batch[0]), batch[1]).backward()
    optimizer.step()


def accuracy(batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"accuracy": (module(batch[0]).argmax(1) == batch[1]).float().mean()}


learner = TorchLearner(module, loader(2), step, metrics=accuracy)
guide(sys.argv[1], learner, key="publisher.json", on_metrics=print)
