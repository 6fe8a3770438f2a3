"""The weights that a publisher posts, and the model that a round starts from."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
lazy from torch import nn

import pbftnet
from pbftnet_chain.stores.stores import MAX_FILE_BYTES
from pbftnet_learner.formats.container import BadFile, Tensors
from pbftnet_learner.formats.model import Model, encode_model, read_model
lazy from pbftnet_learner.models.networks import encode_module


def save_weights(
    model: nn.Module | Tensors | Sequence[NDArray[Any]], path: str | os.PathLike[str]
) -> None:
    """Write a task's `weights` from a PyTorch module, named arrays, or a Flower parameter list."""
    if hasattr(model, "state_dict"):
        data = encode_module(model)  # type: ignore[arg-type]
    else:
        named = model.items() if isinstance(model, Mapping) else enumerate(model)
        data = encode_model({str(name): np.asarray(values) for name, values in named})
    try:
        pbftnet.write_atomically(Path(path), data, mode=0o644, replace=True)
    except OSError as error:
        raise pbftnet.ConfigError(f"cannot write {path}: {error.strerror}.") from error


def read_base(data: bytes) -> Model:
    """A model file, or a publisher's plain safetensors file, whose tensors then go by name."""
    try:
        return read_model(data)
    except BadFile:
        pass
    try:
        tensors = safetensors.numpy.load(data)
    except safetensors.SafetensorError, KeyError, TypeError, ValueError:
        raise BadFile(
            "the model is not a safetensors file of NumPy's types; write it with save_weights"
        ) from None
    converted = encode_model(dict(sorted(tensors.items())))
    if len(converted) > MAX_FILE_BYTES:
        raise BadFile(f"in float32 the model takes over {MAX_FILE_BYTES >> 30} GiB, the limit")
    return read_model(converted)
