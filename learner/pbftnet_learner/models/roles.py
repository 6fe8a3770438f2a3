"""Which of a model's tensors are trained, measured or fixed, when only the arrays are known."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbftnet_learner.formats.container import Tensors

# As PyTorch, Keras and MXNet name a normalisation layer's statistics.
_MEANS = ("running_mean", "moving_mean")
_VARIANCES = ("running_var", "moving_variance", "moving_var")
# No trained weight gets here, and a mask's −inf or lowest float does.
_MASKED = -(2.0**100)


@dataclass
class Roles:
    buffers: set[str] = field(default_factory=set)
    variances: set[str] = field(default_factory=set)
    frozen: set[str] = field(default_factory=set)
    pretrained: set[str] = field(default_factory=set)
    """Everything in the layers that training leaves alone."""


def roles_of_arrays(arrays: Tensors) -> Roles:
    """By the usual names, or in a list by the place that a layer's statistics have."""
    roles = Roles(
        buffers={name for name in arrays if name.endswith(_MEANS + _VARIANCES)},
        variances={name for name in arrays if name.endswith(_VARIANCES)},
        frozen={name for name, values in arrays.items() if is_mask(values)},
    )
    if is_list(arrays):
        for mean, variance in _statistics(arrays):
            roles.buffers |= {mean, variance}
            roles.variances.add(variance)
    return roles


def is_list(names: Collection[str]) -> bool:
    """Whether these are the names that the items of a list get: "0", "1" and so on."""
    return set(names) == set(map(str, range(len(names))))


def is_mask(values: NDArray[Any]) -> bool:
    return values.dtype.kind == "f" and float(values.min(initial=0)) <= _MASKED


def _statistics(arrays: Tensors) -> Iterator[tuple[str, str]]:
    """A batch normalisation is vectors of one length: scale, shift, mean and variance.

    PyTorch ends it with a counter, and may have no scale and shift. Without a counter, a positive
    last vector tells it from two layer normalisations, which end in a shift.
    """
    runs = [list(run) for _, run in groupby(arrays, lambda name: _vector_length(arrays[name]))]
    for run, following in zip(runs, [*runs[1:], None], strict=False):
        if not _vector_length(arrays[run[0]]):
            continue
        shortest = 2 if following and _is_counter(arrays[following[0]]) else 4
        while len(run) >= shortest and (last := arrays[run[-1]]).min() >= 0 and last.any():
            yield run[-2], run[-1]
            run, shortest = run[:-4], 4


def _vector_length(values: NDArray[Any]) -> int:
    return values.size if values.ndim == 1 and values.dtype.kind == "f" else 0


def _is_counter(values: NDArray[Any]) -> bool:
    return values.size == 1 and np.issubdtype(values.dtype, np.integer)
