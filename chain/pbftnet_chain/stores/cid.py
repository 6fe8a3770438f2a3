"""The CID that `ipfs add --cid-version=1` gives a file, computed without IPFS."""

import base64
import hashlib
import re
from typing import NamedTuple

import varint

from pbftnet import ConfigError

RAW = 0x55
DAG_PB = 0x70
CHUNK_BYTES = 256 * 1024
MAX_LINKS = 174
UNIXFS_FILE = 2
CID_TEXT = re.compile(r"baf[ky][rb]ei[a-h][a-z2-7]{51}")


class Block(NamedTuple):
    codec: int
    digest: bytes
    content_bytes: int
    tree_bytes: int


def cid_of(data: bytes) -> str:
    """Raw leaves under a balanced tree of dag-pb nodes; a single leaf is its own root."""
    view = memoryview(data)
    chunks = (view[at : at + CHUNK_BYTES] for at in range(0, len(data) or 1, CHUNK_BYTES))
    level = [Block(RAW, hashlib.sha256(c).digest(), len(c), len(c)) for c in chunks]
    while len(level) > 1:
        level = [_parent(level[at : at + MAX_LINKS]) for at in range(0, len(level), MAX_LINKS)]
    return join_cid(level[0].codec, level[0].digest)


def join_cid(codec: int, digest: bytes) -> str:
    return "b" + base64.b32encode(_binary(codec, digest)).decode().lower().rstrip("=")


def split_cid(cid: str) -> tuple[int, bytes]:
    """The codec and the SHA-256 digest, which is how the contracts hold a CID."""
    if CID_TEXT.fullmatch(cid):
        binary = base64.b32decode(cid[1:].upper() + "======")
        if binary[1] in (RAW, DAG_PB) and join_cid(binary[1], binary[4:]) == cid:
            return binary[1], binary[4:]
    raise ConfigError(f"{cid[:70]!r} is not a CID as `ipfs add --cid-version=1` prints it.")


def _binary(codec: int, digest: bytes) -> bytes:
    return bytes([1, codec, 0x12, len(digest)]) + digest


def _parent(children: list[Block]) -> Block:
    content_bytes = sum(child.content_bytes for child in children)
    unixfs = _number(1, UNIXFS_FILE) + _number(3, content_bytes)
    unixfs += b"".join(_number(4, child.content_bytes) for child in children)
    links = (
        _bytes(1, _binary(child.codec, child.digest))
        + _bytes(2, b"")
        + _number(3, child.tree_bytes)
        for child in children
    )
    # dag-pb puts field 2 before field 1, which a protobuf library would not do.
    node = b"".join(_bytes(2, link) for link in links) + _bytes(1, unixfs)
    tree_bytes = len(node) + sum(child.tree_bytes for child in children)
    return Block(DAG_PB, hashlib.sha256(node).digest(), content_bytes, tree_bytes)


def _number(field: int, value: int) -> bytes:
    return bytes([field << 3, *varint.encode(value)])


def _bytes(field: int, value: bytes) -> bytes:
    return bytes([field << 3 | 2, *varint.encode(len(value))]) + value
