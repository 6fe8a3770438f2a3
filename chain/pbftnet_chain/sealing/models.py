"""The key to a task's models. The publisher draws it, and can always derive it again."""

import secrets

import msgspec

import pbftnet
from pbftnet_chain.keys import ChainKey
from pbftnet_chain.sealing.files import seal
from pbftnet_chain.sealing.keys import FileKey, Label, member_keys


def publishers_key(publisher: ChainKey, label: Label) -> FileKey:
    """The key to the models with this label, if `publisher` made the label."""
    return FileKey(label, publisher.derive(b"model key" + msgspec.msgpack.encode(label)))


def seal_initial_model(
    weights: bytes, *, publisher: ChainKey, chain_id: int, meta: str, committee: pbftnet.Committee
) -> bytes:
    """The file that starts a task. It carries a new key to the members."""
    label = Label("model", chain_id, meta, publisher.address, nonce=secrets.token_bytes(32))
    return seal(weights, publishers_key(publisher, label), member_keys(committee).values())
