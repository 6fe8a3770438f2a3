"""How a task's files are sealed: their labels, and the key files that members post for trainers."""

from collections.abc import Iterable

import msgspec

from pbftnet_chain import RoundStatus, Task, cid_of
from pbftnet_chain.sealing import BadSeal, FileKey, Label, Lock, SealedFile, SealingKey
from pbftnet_learner.formats.container import BadFile, quoted

REFERENCE = "reference"
"""Stands for the publisher's update wherever a trainer's address names an update."""

_KEY_FILE_BYTES_PER_READER = 120


def update_label(status: RoundStatus, author: str) -> Label:
    return Label("update", status.chain_id, status.task, author, status.round)


def sealed_update(data: bytes, status: RoundStatus, author: str) -> SealedFile:
    """Raises `BadSeal` unless the file is sealed as that author's update of that round."""
    file = SealedFile(data)
    label, expected = file.lock.label, update_label(status, author)
    if label.kind != expected.kind:
        raise BadSeal("the file is not an update")
    if label.author != author:
        raise BadSeal(f"the file names another author, {quoted(label.author)}")
    if label.round != status.round:
        raise BadSeal(f"the file is for another round than round {status.round}")
    if label != expected:
        raise BadSeal("the file is for another task")
    return file


def sealed_model(data: bytes, task: Task) -> SealedFile:
    """Members hand this file's key to the task's trainers, so it must be the publisher's own."""
    try:
        file = SealedFile(data)
    except BadSeal as error:
        raise BadSeal(f"the model cannot be used, because {error}") from None
    label, chain = file.lock.label, task.contract.chain.id
    if label != Label("model", chain, task.meta_address, task.publisher, nonce=label.nonce):
        raise BadSeal("the model was not sealed by this task's publisher")
    return file


def open_model(file: SealedFile, key: FileKey, plain_cid: str) -> bytes:
    """The plain file, checked against the CID that the chain has for it."""
    plain = file.open(key)
    if cid_of(plain) != plain_cid:
        raise BadFile("the model does not open to the file that the chain names")
    return plain


def encode_key_file(key: FileKey, readers: Iterable[bytes]) -> bytes:
    return msgspec.msgpack.encode(key.wrap_for(readers))


def max_key_file_bytes(readers: int) -> int:
    return _KEY_FILE_BYTES_PER_READER * (readers + 1)


def read_key_file(data: bytes, lock: Lock, reader: SealingKey) -> FileKey | None:
    """None unless the file has a sound wrap for `reader`. A faulty member may post anything."""
    try:
        wraps = msgspec.msgpack.decode(data, type=dict[bytes, bytes])
    except msgspec.DecodeError:
        return None
    return reader.unwrap(lock, wraps.get(reader.public))
