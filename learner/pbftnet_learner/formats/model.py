"""The global model: a safetensors file of float32 tensors, which any framework can open."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np

from pbftnet_learner.formats.container import BadFile, Tensors, pack, quoted, unpack

VARIANCE_SUFFIX = "running_var"
# An update keeps its scales under this name.
SCALES = "__scales__"

_TYPES = ("f4", "i8", "i4", "i2", "i1", "u1", "?")


class Layout(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a model file says about its tensors."""

    format: Literal[1]
    order: tuple[str, ...]
    buffers: tuple[str, ...]
    """Float tensors that are measured and not trained, such as BatchNorm's statistics."""
    frozen: tuple[str, ...] = ()
    """Float tensors that never change, and that no update holds. They may be infinite."""
    variances: tuple[str, ...] = ()
    """Buffers that must not turn negative, besides those that have PyTorch's name for one."""
    doubles: tuple[str, ...] = ()
    """Tensors that were float64 before they were stored."""


@dataclass(frozen=True, eq=False)
class Model:
    tensors: Tensors
    """In the order that the publisher gave. Integer and frozen tensors are only carried along."""
    layout: Layout
    digest: str
    """The file's SHA-256, by which an update names its base."""

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """The tensors that training changes."""
        others = {*self.layout.buffers, *self.layout.frozen}
        return tuple(name for name in self._floats if name not in others)

    @cached_property
    def buffers(self) -> tuple[str, ...]:
        measured = set(self.layout.buffers).difference(self.layout.frozen)
        return tuple(name for name in self._floats if name in measured)

    @cached_property
    def variances(self) -> frozenset[str]:
        listed = set(self.layout.variances)
        return frozenset(n for n in self.updated if n in listed or n.endswith(VARIANCE_SUFFIX))

    @property
    def updated(self) -> tuple[str, ...]:
        """The tensors that an update holds, in the order of its scales."""
        return self.parameters + self.buffers

    @property
    def _floats(self) -> list[str]:
        return [name for name, values in self.tensors.items() if values.dtype == np.float32]

    def encode(self, tensors: Tensors) -> bytes:
        """The file of this model with other values."""
        return _encode(tensors, self.layout)


def encode_model(
    weights: Tensors,
    buffers: Collection[str] | None = None,
    *,
    frozen: Collection[str] = (),
    variances: Collection[str] = (),
    doubles: Collection[str] = (),
) -> bytes:
    """The file for these weights. By default the buffers are found by PyTorch's names for them."""
    if buffers is None:
        buffers = [name for name in weights if name.endswith(("running_mean", VARIANCE_SUFFIX))]
    with np.errstate(over="ignore"):
        tensors = {
            name: values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values
            for name, values in weights.items()
        }
    floats = {name for name, values in tensors.items() if values.dtype == np.float32}

    def listed(names: Collection[str]) -> tuple[str, ...]:
        return tuple(sorted(floats.intersection(names)))

    layout = Layout(
        format=1,
        order=tuple(tensors),
        buffers=listed(buffers),
        frozen=listed(frozen),
        variances=listed(variances),
        doubles=listed(doubles),
    )
    return _encode(tensors, layout)


def read_model(data: bytes) -> Model:
    tensors, layout = unpack(data, Layout)
    return _checked(tensors, layout, hashlib.sha256(data).hexdigest())


def _encode(tensors: Tensors, layout: Layout) -> bytes:
    _checked(tensors, layout, digest="")
    return pack(tensors, layout)


def _checked(tensors: Tensors, layout: Layout, digest: str) -> Model:
    if sorted(layout.order) != sorted(tensors):
        raise BadFile("the model's header does not list its tensors")
    model = Model({name: tensors[name] for name in layout.order}, layout, digest)
    frozen = set(layout.frozen)
    for name, values in tensors.items():
        if name in (SCALES, "__metadata__"):
            raise BadFile(f"the tensor name {name} is reserved; rename that tensor")
        if values.dtype not in _TYPES:
            raise BadFile(f"the model's tensor {quoted(name)} has the type {values.dtype.name}")
        if np.isnan(values).any() if name in frozen else not np.isfinite(values).all():
            raise BadFile(f"the model's tensor {quoted(name)} holds NaN or infinite values")
        if name in model.variances and (values < 0).any():
            raise BadFile(f"the model's variance {quoted(name)} is negative")
    if not any(tensors[name].size for name in model.parameters):
        raise BadFile("the model has no floating-point parameters to train")
    return model
