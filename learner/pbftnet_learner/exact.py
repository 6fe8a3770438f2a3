"""Arithmetic that gives the same bits on every CPU, thread count and library version.

Safe: elementwise + − × ÷ √, comparisons, sorting and medians, and matrix products of integers whose
sums stay under 2^53. Not safe: `sum`, `mean`, `dot` or `@` of other floats, and exp, log or pow.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_INT16_MAX = 32767


def quantize(values: NDArray[Any]) -> tuple[NDArray[np.int16], float]:
    """Integers and a float32 scale whose product is `values`, to within half a step."""
    values = np.asarray(values, np.float32)
    scale = max(values.max(initial=0), -values.min(initial=0)) / np.float32(_INT16_MAX)
    if scale < np.finfo(np.float32).tiny:
        return np.zeros(values.shape, np.int16), 0.0
    integers = np.rint(values / scale, out=np.empty(values.shape, np.int16), casting="unsafe")
    return integers, float(scale)


def total(values: Floats) -> Any:
    """The sum over the first axis, strictly from first to last."""
    if len(values) == 0:
        return np.zeros(values.shape[1:])
    return np.add.accumulate(values)[-1]


def ratio(numerator: Any, denominator: Any) -> Floats:
    """The quotient, or 0 where the denominator is not positive."""
    positive = np.greater(denominator, 0)
    quotient: Floats = np.where(positive, numerator / np.where(positive, denominator, 1.0), 0.0)
    return quotient


def root(squares: Any) -> Floats:
    """The square root of what only rounding can have made negative."""
    return np.asarray(np.sqrt(np.maximum(squares, 0.0)))


def dot(left: Floats, right: Floats) -> Floats:
    """Inner products along the last axis."""
    return np.asarray(total((left * right).T))


def unit(vectors: Floats) -> Floats:
    """Each vector along the last axis at length 1, or 0 if it has none."""
    return ratio(vectors, root(dot(vectors, vectors))[..., None])
