"""The three protobuf messages of libp2p's specification that a host needs."""

from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto

ED25519 = 1
"""The `key_type` of an Ed25519 key."""

_BYTES, _STRING, _NUMBER = Field.TYPE_BYTES, Field.TYPE_STRING, Field.TYPE_INT32
_OPTIONAL, _REPEATED = Field.LABEL_OPTIONAL, Field.LABEL_REPEATED


def _message(name: str, **fields: tuple[int, Field.Type.ValueType, Field.Label.ValueType]) -> Any:
    file = FileDescriptorProto(name=f"{name}.proto", syntax="proto2")
    message = file.message_type.add(name=name)
    for field, (number, kind, label) in fields.items():
        message.field.add(name=field, number=number, type=kind, label=label)
    # A pool of its own cannot clash with another library's messages of the same name.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


# peer-ids/peer-ids.md, "Keys"
PublicKey = _message("PublicKey", key_type=(1, _NUMBER, _OPTIONAL), data=(2, _BYTES, _OPTIONAL))

# noise/README.md, "The libp2p Handshake Payload"
NoiseHandshakePayload = _message(
    "NoiseHandshakePayload",
    identity_key=(1, _BYTES, _OPTIONAL),
    identity_sig=(2, _BYTES, _OPTIONAL),
)

# identify/README.md, "The Identify Message"
Identify = _message(
    "Identify",
    public_key=(1, _BYTES, _OPTIONAL),
    listen_addrs=(2, _BYTES, _REPEATED),
    protocols=(3, _STRING, _REPEATED),
    observed_addr=(4, _BYTES, _OPTIONAL),
    protocol_version=(5, _STRING, _OPTIONAL),
    agent_version=(6, _STRING, _OPTIONAL),
)
