"""The global model: a safetensors file of float32 tensors, which any framework can open."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from pbftnet_learner.formats.container import BadFile, Tensors, open_buffer, pack, quoted, unpack

VARIANCE_SUFFIX = "running_var"
# An update keeps its scales under this name.
SCALES = "__scales__"


class _Label(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal[1]
    order: list[str]
    buffers: list[str]


@dataclass(frozen=True, eq=False)
class Model:
    tensors: Tensors
    """In the order that the publisher gave. Integer tensors are carried along and never change."""
    parameters: tuple[str, ...]
    buffers: tuple[str, ...]
    """Float tensors that are measured and not trained, such as BatchNorm's statistics."""
    digest: str
    """The file's SHA-256, by which an update names its base."""

    @property
    def updated(self) -> tuple[str, ...]:
        """The tensors that an update holds, in the order of its scales."""
        return self.parameters + self.buffers


def encode_model(weights: Tensors, buffers: Collection[str] | None = None) -> bytes:
    """The file for these weights. By default the buffers are found by PyTorch's names for them."""
    if buffers is None:
        buffers = [name for name in weights if name.endswith(("running_mean", VARIANCE_SUFFIX))]
    tensors = {
        name: values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values
        for name, values in weights.items()
    }
    floats = {name for name, values in tensors.items() if values.dtype == np.float32}
    label = _Label(1, list(tensors), sorted(floats.intersection(buffers)))
    _check(tensors, label)
    return pack(tensors, label)


def read_model(source: bytes | Path) -> Model:
    data = open_buffer(source)
    tensors, label = unpack(data, _Label)
    _check(tensors, label)
    floats = [name for name in label.order if tensors[name].dtype == np.float32]
    buffers = set(label.buffers)
    return Model(
        tensors={name: tensors[name] for name in label.order},
        parameters=tuple(name for name in floats if name not in buffers),
        buffers=tuple(name for name in floats if name in buffers),
        digest=hashlib.sha256(data).hexdigest(),
    )


def _check(tensors: Tensors, label: _Label) -> None:
    if sorted(label.order) != sorted(tensors):
        raise BadFile("the model's header does not list its tensors")
    for name, values in tensors.items():
        if name in (SCALES, "__metadata__"):
            raise BadFile(f"the tensor name {name} is reserved; rename that tensor")
        if values.dtype not in ("f4", "i8", "i4", "i2", "i1", "u1", "?"):
            raise BadFile(f"the model's tensor {quoted(name)} has the type {values.dtype.name}")
        if not np.isfinite(values).all():
            raise BadFile(f"the model's tensor {quoted(name)} holds NaN or infinite values")
    trained = tensors.keys() - label.buffers
    if not any(tensors[name].dtype == np.float32 and tensors[name].size for name in trained):
        raise BadFile("the model has no floating-point parameters to train")
