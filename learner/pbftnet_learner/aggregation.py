"""Formula 2: the winners' updates become the next model."""

from collections.abc import Sequence

import numpy as np

from pbftnet_learner.exact import Floats, total
from pbftnet_learner.formats.update import Update
from pbftnet_learner.geometry import blocks

# Integer factors that add up to this keep every sum of int16 products exact in float64.
_FACTOR_TOTAL = 2.0**36


def weighted_sum(name: str, updates: Sequence[Update], weights: Floats) -> Floats:
    """Σ weight × change of one tensor, flat."""
    tensors = [update.values[name] for update in updates]
    factors = weights * np.array([update.scales[name] for update in updates])
    unit = float(total(np.abs(factors))) / _FACTOR_TOTAL
    result = np.zeros(tensors[0].size)
    if unit > 0:
        whole_factors = np.rint(factors / unit)
        start = 0
        for block in blocks(tensors):
            end = start + block.shape[1]
            np.multiply(whole_factors @ block, unit, out=result[start:end])
            start = end
    return result


def median(name: str, updates: Sequence[Update]) -> Floats:
    """The median change at each position of one tensor, flat."""
    tensors = [update.values[name] for update in updates]
    scales = np.array([[update.scales[name]] for update in updates])
    if len(updates) == 2:
        # The median of two is their mean, which either could ruin. So "no change" gets a vote.
        tensors, scales = [*tensors, tensors[0]], np.vstack([scales, [0.0]])
    parts = [np.median(block * scales, axis=0) for block in blocks(tensors)]
    return np.concatenate([*parts, np.zeros(0)])
