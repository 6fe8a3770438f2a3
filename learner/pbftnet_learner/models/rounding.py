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
