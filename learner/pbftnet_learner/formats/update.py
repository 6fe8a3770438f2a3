"""A trainer's update: the change to each tensor as int16, with one scale for each tensor."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from pbftnet_learner.exact import Floats, quantize
from pbftnet_learner.formats.container import BadFile, Buffer, Tensors, pack, quoted, unpack
from pbftnet_learner.formats.model import SCALES, Model

# Far above any real training step, and low enough that no run of rounds overflows float32.
MAX_SCALE = 2.0**40


class _Label(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal[1]
    author: str
    task: str
    round: int
    base: str


@dataclass(frozen=True, eq=False)
class Update:
    """An update that has passed every check. Its tensors are views of the file."""

    values: dict[str, NDArray[np.int16]]
    scales: dict[str, float]

    def change(self, name: str) -> Floats:
        return self.values[name].astype(np.float64) * self.scales[name]


def max_update_bytes(base: Model) -> int:
    """No valid update of this model is larger, so a download may stop here."""
    return 2048 + sum(
        2 * base.tensors[name].size + 6 * len(name) + 16 * base.tensors[name].ndim + 128
        for name in base.updated
    )


def encode_update(base: Model, trained: Tensors, *, author: str, task: str, round: int) -> bytes:
    """The file that takes `base` to the weights `trained`."""
    _check_shapes(base, {name: trained[name] for name in base.updated if name in trained})
    changes = {name: trained[name] - base.tensors[name] for name in base.updated}
    return encode_changes(base, changes, author=author, task=task, round=round)


def encode_changes(base: Model, changes: Tensors, *, author: str, task: str, round: int) -> bytes:
    """As `encode_update`, from the differences themselves."""
    tensors: dict[str, NDArray[Any]] = {}
    scales = []
    for name in base.updated:
        if not np.isfinite(changes[name]).all():
            raise BadFile(
                f"training left NaN or infinite values in {quoted(name)}; lower the learning rate"
            )
        tensors[name], scale = quantize(changes[name])
        scales.append(scale)
    tensors[SCALES] = np.array(scales, np.float32)
    return pack(tensors, _Label(1, author, task, round, base.digest))


def read_update(data: Buffer, base: Model, *, author: str, task: str, round: int) -> Update:
    """Check a stranger's file. `BadFile` gives the reason that goes into the verdict."""
    if len(data) > (limit := max_update_bytes(base)):
        raise BadFile(f"the file is larger than the {limit} bytes that this model's updates take")
    tensors, label = unpack(data, _Label)
    if label.author != author:
        raise BadFile(f"the file names another author, {quoted(label.author)}")
    if label.task != task:
        raise BadFile(f"the file is for another task, {quoted(label.task)}")
    if label.round != round:
        raise BadFile(f"the file is for another round than round {round}")
    if label.base != base.digest:
        raise BadFile("the file was trained from another model than this round's")

    values = {name: tensor for name, tensor in tensors.items() if name != SCALES}
    _check_shapes(base, values)
    scales = tensors.get(SCALES)
    if scales is None or scales.dtype != np.float32 or scales.shape != (len(values),):
        raise BadFile("the file lacks one float32 scale for each tensor")
    update = Update(values, dict(zip(base.updated, scales.tolist(), strict=True)))
    for name in base.updated:
        _check_values(base, update, name)
    return update


def _check_shapes(base: Model, tensors: Tensors) -> None:
    if unknown := tensors.keys() - base.updated:
        raise BadFile(f"the model has no float tensor named {quoted(min(unknown))}")
    for name in base.updated:
        if name not in tensors:
            raise BadFile(f"tensor {quoted(name)} is missing")
        found, expected = tensors[name].shape, base.tensors[name].shape
        if found != expected:
            raise BadFile(f"tensor {quoted(name)} has the shape {found}, not {expected}")


def _check_values(base: Model, update: Update, name: str) -> None:
    scale = update.scales[name]
    if update.values[name].dtype != np.int16:
        raise BadFile(f"tensor {quoted(name)} is not int16")
    if not 0 <= scale <= MAX_SCALE:
        raise BadFile(f"the scale of tensor {quoted(name)} is NaN, infinite, negative or too large")
    # Rounding may take an honest variance of zero one step below it.
    if name in base.variances and (base.tensors[name] + update.change(name) < -scale).any():
        raise BadFile(f"the update makes the variance {quoted(name)} negative")
