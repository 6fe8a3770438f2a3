"""The built-in networks."""

import math
import re
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import nn

import pbftnet

_MLP_WIDTH = 64


def build_model(name: str, shape: Sequence[int], classes: int, seed: int = 0) -> nn.Module:
    """`mlp`, or a WideResNet as `wrn-DEPTH-WIDTH`, for inputs of this shape."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if name == "mlp":
            hidden, output = nn.Linear(math.prod(shape), _MLP_WIDTH), nn.Linear(_MLP_WIDTH, classes)
            return nn.Sequential(
                OrderedDict(flatten=nn.Flatten(), hidden=hidden, relu=nn.ReLU(), output=output)
            )
        if match := re.fullmatch(r"wrn-(\d{2,3})-([1-9]\d?)", name):
            return _wide_resnet(int(match[1]), int(match[2]), shape, classes)
    raise pbftnet.ConfigError(f"there is no model {name!r}; choose mlp, or one such as wrn-10-1")


class _Block(nn.Module):
    """The pre-activation residual block of Zagoruyko and Komodakis."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.shortcut = None
        if inputs != outputs or stride != 1:
            self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        activated = self.norm1(inputs).relu_()
        residual: torch.Tensor = self.conv2(self.norm2(self.conv1(activated)).relu_())
        return residual.add_(inputs if self.shortcut is None else self.shortcut(activated))


def _wide_resnet(depth: int, width: int, shape: Sequence[int], classes: int) -> nn.Module:
    if depth < 10 or depth % 6 != 4:
        raise pbftnet.ConfigError(f"a WideResNet's depth is 10, 16, 22, 28 and so on, not {depth}")
    if len(shape) != 3:
        raise pbftnet.ConfigError("a WideResNet needs images; use mlp for rows of features")
    channels = 16
    layers: list[nn.Module] = [nn.Conv2d(shape[0], channels, 3, padding=1, bias=False)]
    for group in range(3):
        for block in range((depth - 4) // 6):
            outputs = (16 << group) * width
            layers.append(_Block(channels, outputs, stride=2 if group and not block else 1))
            channels = outputs
    head = [nn.BatchNorm2d(channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, *head, nn.Linear(channels, classes))
