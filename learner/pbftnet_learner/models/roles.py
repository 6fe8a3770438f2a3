"""Which of a model's tensors are trained, measured or fixed, when only the arrays are known."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbftnet_learner.formats.container import Tensors
from pbftnet_learner.formats.update import MAX_SCALE

# As PyTorch, Keras and MXNet name a normalisation layer's statistics.
_MEANS = ("running_mean", "moving_mean")
_VARIANCES = ("running_var", "moving_variance", "moving_var")
# A `state_dict` has what `get_extra_state` returns under this name.
EXTRA_STATE = "_extra_state"
# The largest change that an update can carry. Only a constant, such as a mask's −inf, is larger.
LARGEST_WEIGHT = MAX_SCALE * np.iinfo(np.int16).max


@dataclass
class Roles:
    buffers: set[str] = field(default_factory=set)
    variances: set[str] = field(default_factory=set)
    frozen: set[str] = field(default_factory=set)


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
    """It has two values at most: one of them is about −inf, or they form a causal triangle."""
    if values.dtype.kind != "f" or not values.size:
        return False
    low, high = values.min(), values.max()
    if float(low) < -LARGEST_WEIGHT:
        return float(high) <= LARGEST_WEIGHT and bool(((values == low) | (values == high)).all())
    if values.ndim < 2 or not values.shape[-2] == values.shape[-1] > 3 or low == high:
        return False
    past = np.tri(values.shape[-1], dtype=bool)
    orders = ((low, high), (high, low))
    return any((values == np.where(past, *order)).all() for order in orders)


def _statistics(arrays: Tensors) -> Iterator[tuple[str, str]]:
    """A batch normalisation is vectors of one length: scale, shift, mean and variance.

    PyTorch ends it with a counter, and may have no scale and shift. Without a counter, the signs
    tell it from a row of layer normalisations: a variance is positive, and a shift is not.
    """
    runs = [list(run) for _, run in groupby(arrays, lambda name: _vector_length(arrays[name]))]
    for run, following in zip(runs, [*runs[1:], None], strict=False):
        if not _vector_length(arrays[run[0]]):
            continue
        is_counted = following is not None and _is_counter(arrays[following[0]])
        while len(run) >= (2 if is_counted else 4) and _is_positive(arrays[run[-1]]):
            if not is_counted and _is_positive(arrays[run[-3]]):
                break
            yield run[-2], run[-1]
            run, is_counted = run[:-4], False


def _is_positive(values: NDArray[Any]) -> bool:
    return bool(values.min() >= 0 and values.any())


def _vector_length(values: NDArray[Any]) -> int:
    return values.size if values.ndim == 1 and values.dtype.kind == "f" else 0


def _is_counter(values: NDArray[Any]) -> bool:
    return values.size == 1 and np.issubdtype(values.dtype, np.integer)
