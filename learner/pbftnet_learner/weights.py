"""A publisher's weights, in whatever form they come, as a model file."""

import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors
from numpy.typing import NDArray

import pbftnet
from pbftnet_chain.stores.stores import MAX_FILE_BYTES
from pbftnet_learner.formats.container import BadFile, Tensors, quoted, unpack
from pbftnet_learner.formats.model import VARIANCE_SUFFIX, Layout, Model, encode_model, read_model
from pbftnet_learner.models.roles import (
    EXTRA_STATE,
    LARGEST_WEIGHT,
    Roles,
    is_list,
    roles_of_arrays,
)
lazy from pbftnet_learner.models import modules

if TYPE_CHECKING:
    from torch import nn

type Weights = nn.Module | Mapping[str, Any] | Sequence[NDArray[Any]]

_PLAIN_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "BOOL": "?",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip


def save_weights(
    model: Weights,
    path: str | os.PathLike[str],
    *,
    trained_only: bool = False,
    frozen: Collection[str | int] = (),
) -> None:
    """Write a task's `weights` from a PyTorch module, named tensors, or a Flower parameter list.

    Parameters that need no gradient are frozen: no update holds them. `trained_only` leaves them
    out of the file too, for trainers who have them already. `frozen` gives further tensors that
    never change, by name or by their place in a list.
    """
    data = encode_weights(model, trained_only=trained_only, frozen=frozen)
    try:
        pbftnet.write_atomically(Path(path), data, mode=0o600, replace=True)
    except OSError as error:
        raise pbftnet.ConfigError(f"cannot write {path}: {error.strerror}.") from error


def encode_weights(
    model: Weights, *, trained_only: bool = False, frozen: Collection[str | int] = ()
) -> bytes:
    """The bytes that `save_weights` writes."""
    arrays, roles = _describe(model, trained_only)
    if unknown := set(map(str, frozen)) - arrays.keys():
        raise pbftnet.ConfigError(f"the model has no tensor {quoted(min(unknown))} to freeze.")
    arrays = {name: _storable(values) for name, values in arrays.items()}
    data = encode_model(
        arrays,
        roles.buffers,
        frozen=roles.frozen.union(map(str, frozen)),
        variances=[name for name in roles.variances if not name.endswith(VARIANCE_SUFFIX)],
        doubles=[name for name, values in arrays.items() if values.dtype == np.float64],
    )
    if len(data) > MAX_FILE_BYTES:
        raise BadFile(
            f"in float32 the model takes over {MAX_FILE_BYTES >> 30} GiB, the limit; publish only "
            "an adapter or a head, with save_weights(..., trained_only=True)"
        )
    # Whatever is written must open, and the container has limits of its own.
    unpack(data, Layout)
    return data


def as_model_file(data: bytes) -> bytes:
    """A model file as it is, or the one for a plain safetensors file, whose tensors go by name."""
    try:
        unpack(data, Layout)
    except BadFile:
        return encode_weights(_read_plain(data))
    return data


def publishable(data: bytes) -> bytes:
    """The model file for a task's `weights`, or `BadFile` if nobody could train it."""
    data = as_model_file(data)
    model = read_model(data)
    for name in model.updated:
        if np.abs(model.tensors[name]).max(initial=0) > LARGEST_WEIGHT:
            raise BadFile(
                f"the model's tensor {quoted(name)} is too large for an update to change; "
                "if it is a constant, name it in save_weights(..., frozen=[...])"
            )
    return data


def read_base(data: bytes) -> Model:
    """The model that a round starts from, which may be a publisher's plain safetensors file."""
    return read_model(as_model_file(data))


def _describe(model: Any, trained_only: bool) -> tuple[Tensors, Roles]:
    if hasattr(model, "named_parameters"):
        return modules.describe(model, trained_only)
    if hasattr(model, "to_numpy_ndarrays"):  # Flower's ArrayRecord
        model = dict(zip(model, model.to_numpy_ndarrays(), strict=True))
    if not isinstance(model, Iterable) or isinstance(model, str | bytes):
        raise _no_weights(f"a {type(model).__name__} is no set of weights")
    pairs = model.items() if isinstance(model, Mapping) else enumerate(model)
    named = {str(name): values for name, values in pairs}
    for name, values in named.items():
        if isinstance(values, Mapping | tuple) and not name.endswith(EXTRA_STATE):
            raise _no_weights(f"{quoted(name)} is a {type(values).__name__}, and no array")
    torch = sys.modules.get("torch")
    if torch and any(isinstance(each, torch.Tensor) for each in named.values()):
        return modules.describe_tensors(named, trained_only)
    if trained_only:
        raise pbftnet.ConfigError("`trained_only` needs a PyTorch module, and not arrays.")
    arrays = {name: np.asarray(values) for name, values in named.items()}
    return arrays, roles_of_arrays(arrays)


def _no_weights(cause: str) -> pbftnet.ConfigError:
    return pbftnet.ConfigError(
        f"{cause}. Give a PyTorch module, a dict of arrays or tensors, or a list of them."
    )


def _storable(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.int64) if values.dtype in ("u2", "u4") else values


def _read_plain(data: bytes) -> Tensors:
    try:
        entries = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError:
        raise BadFile("the model is not a safetensors file; write it with save_weights") from None
    tensors = {}
    for name in sorted(entries, key=int if is_list(entries) else str):
        entry = entries[name]
        if entry["dtype"] not in _PLAIN_TYPES:
            raise BadFile(
                f"the model's tensor {quoted(name)} has the type {entry['dtype']}; convert it to "
                "float32, and write the model with save_weights"
            )
        values = np.frombuffer(entry["data"], _PLAIN_TYPES[entry["dtype"]])
        if entry["dtype"] == "BF16":  # NumPy lacks this type, which is the top half of a float32.
            values = (values.astype("<u4") << 16).view("<f4")
        try:
            tensors[name] = values.reshape(entry["shape"])
        except ValueError:
            raise BadFile(f"the model's tensor {quoted(name)} has an impossible shape") from None
    return tensors
