"""The safetensors container that models and updates share.

The library writes the files. They are read here, because members need views without a copy, and
reasons for a refusal that do not vary with the library's version.
"""

import math
import mmap
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

import pbftnet

FORMAT = 1
MAX_HEADER_BYTES = 16 << 20

Tensors = Mapping[str, NDArray[Any]]
Buffer = bytes | mmap.mmap
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]

_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BOOL": "?",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1",
}  # fmt: skip


class BadFile(pbftnet.PbftnetError):
    """A model or update cannot be used. The text is the same on every machine."""


# Unknown fields are refused unread, so no nesting in a header can exhaust the stack.
class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    dtype: str = ""
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=16)] = ()
    data_offsets: tuple[_Count, _Count] = (0, 0)
    pbftnet: str = ""


def quoted(text: str) -> str:
    """A stranger's text, made short and printable."""
    return ascii(text[:80])


def pack(tensors: Tensors, label: msgspec.Struct) -> bytes:
    # One metadata key, since safetensors writes several in a random order.
    metadata = {"pbftnet": msgspec.json.encode(label).decode()}
    contiguous = {name: np.asarray(values, order="C") for name, values in tensors.items()}
    return safetensors.numpy.save(contiguous, metadata)


def unpack[Label](data: Buffer, label_type: type[Label]) -> tuple[Tensors, Label]:
    """Read-only views of the tensors, and the label that `pack` was given."""
    start = 8 + int.from_bytes(data[:8], "little")
    if data[8:9] != b"{" or start > MAX_HEADER_BYTES:
        raise BadFile("the file is not in the safetensors format")
    if start > len(data):
        raise BadFile("the file is truncated")
    try:
        entries = msgspec.json.decode(data[8:start], type=dict[str, _Entry])
        label = msgspec.json.decode(entries.pop("__metadata__", _Entry()).pbftnet, type=label_type)
    except msgspec.DecodeError, UnicodeError:
        raise BadFile(f"the file's header is not that of pbftnet's format {FORMAT}") from None

    tensors = {}
    position = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _DTYPES:
            raise BadFile(f"tensor {quoted(name)} has the unsupported type {quoted(entry.dtype)}")
        dtype, count = np.dtype(_DTYPES[entry.dtype]), math.prod(entry.shape)
        end = position + count * dtype.itemsize
        if entry.data_offsets != (position, end) or math.prod(filter(None, entry.shape)) >> 40:
            raise BadFile(f"the bytes of tensor {quoted(name)} do not match its shape")
        if start + end > len(data):
            raise BadFile("the file is truncated")
        tensors[name] = np.frombuffer(data, dtype, count, start + position).reshape(entry.shape)
        position = end
    if start + position != len(data):
        raise BadFile("the file has bytes after its last tensor")
    return tensors, label
