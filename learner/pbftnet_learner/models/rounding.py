"""Training in a type narrower than the model's float32."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def without_rounding(
    base: NDArray[Any], loaded: NDArray[Any], trained: NDArray[Any]
) -> NDArray[np.float32]:
    """`base` plus the change from `loaded`, its rounded copy, so that rounding is no update."""
    with np.errstate(invalid="ignore"):  # A mask's −inf has not changed, but −inf − −inf is NaN.
        change = np.where(trained == loaded, 0, np.subtract(trained, loaded, dtype=np.float32))
    return np.asarray(base + change, np.float32)


def widened(base: NDArray[Any], trained: NDArray[Any]) -> NDArray[Any]:
    """As `without_rounding`, for an array that does not say in which type it was trained.

    NumPy has no bfloat16, so such weights come back as float32. They give themselves away: all
    fit the narrow type, and some are the base's own, only rounded. Were none, each change would
    be larger than the rounding.
    """
    if base.dtype != np.float32:
        return trained
    if trained.dtype == np.float16:
        return without_rounding(base, _to_float16(base), trained)
    for narrowed in (_to_bfloat16, _to_float16):
        if np.array_equal(narrowed(trained), trained):
            loaded = narrowed(base)
            if ((trained == loaded) & (loaded != base)).any():
                return without_rounding(base, loaded, trained)
    return trained


def _to_float16(values: NDArray[Any]) -> NDArray[np.float16]:
    with np.errstate(over="ignore"):
        return values.astype(np.float16)


def _to_bfloat16(values: NDArray[Any]) -> NDArray[np.float32]:
    """The upper half of each float32, rounded to the nearest, and to even on a tie."""
    bits = values.astype(np.float32).view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
