"""Batches in the shapes that loaders give them."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch


def to_device(batch: Any, device: torch.device) -> Any:
    """A batch of the same kind, with its tensors on `device`."""
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, list | tuple):
        items = [to_device(each, device) for each in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, each in batch.items():
            moved[key] = to_device(each, device)
        return moved
    if attributes := _attributes(batch):
        moved = copy.copy(batch)
        for name, each in attributes.items():
            object.__setattr__(moved, name, to_device(each, device))  # It may be frozen.
        return moved
    return batch


def batch_length(batch: Any) -> int:
    """The number of examples, going by the first tensor. A batch without one counts as one."""
    length = _first_length(batch)
    return 1 if length is None else length


def _first_length(batch: Any) -> int | None:
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim else None
    named = batch if isinstance(batch, Mapping) else _attributes(batch)
    parts = batch if isinstance(batch, list | tuple) else named.values()
    return next((found for part in parts if (found := _first_length(part)) is not None), None)


def _attributes(batch: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return vars(batch) if isinstance(batch, SimpleNamespace) else {}
