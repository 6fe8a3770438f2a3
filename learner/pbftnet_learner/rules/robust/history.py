"""What the robust rule carries from round to round. Its size does not depend on the model's."""

from typing import Literal

import msgspec
import numpy as np

from pbftnet_learner.exact import Floats, ratio, root, total
from pbftnet_learner.geometry import SKETCH_SIZE

_FORGET_AFTER_ROUNDS = 200


class Record(msgspec.Struct, frozen=True):
    """One trainer's past."""

    round: int = 0
    suspicion: float = 0.0
    """A decaying share of flagged uploads, from 0 to 1."""
    rounds: int = 0
    with_model: float = 0.0
    response: float = 0.0
    """Running means of two figures of `Evidence`, over this many rounds."""
    last: bytes = bytes(SKETCH_SIZE)
    """The direction of the last upload."""
    habit: bytes = bytes(SKETCH_SIZE)
    """The smoothed direction of earlier uploads."""


class Memory(msgspec.Struct, frozen=True):
    first_model: bytes
    last_model: bytes
    usual_length: float = 0.0
    records: dict[str, Record] = {}
    format: Literal[1] = 1

    @staticmethod
    def open(state: bytes, model_sketch: Floats) -> Memory:
        if state:
            return msgspec.msgpack.decode(state, type=Memory)
        return Memory(pack_floats(model_sketch), pack_floats(model_sketch))

    def next_state(
        self, round: int, model_sketch: Floats, usual_length: float, records: dict[str, Record]
    ) -> bytes:
        kept = {
            trainer: record
            for trainer, record in sorted((self.records | records).items())
            if round - record.round < _FORGET_AFTER_ROUNDS
        }
        memory = Memory(self.first_model, pack_floats(model_sketch), usual_length, kept)
        return msgspec.msgpack.encode(memory)


def pack_floats(values: Floats) -> bytes:
    # Adding zero turns −0 into +0, which would otherwise depend on the CPU's kernels.
    return (values + 0.0).astype("<f8").tobytes()


def unpack_floats(data: bytes) -> Floats:
    return np.frombuffer(data, "<f8")


def pack_direction(sketch: Floats) -> bytes:
    return np.rint(ratio(sketch, np.abs(sketch).max()) * 127).astype(np.int8).tobytes()


def unpack_directions(packed: list[bytes]) -> Floats:
    """Rows of small whole numbers, whose matrix products are exact."""
    return np.frombuffer(b"".join(packed), np.int8).reshape(-1, SKETCH_SIZE).astype(np.float64)


def dot(left: Floats, right: Floats) -> Floats:
    """Inner products along the last axis."""
    return np.asarray(total((left * right).T))


def unit(sketches: Floats) -> Floats:
    return ratio(sketches, root(dot(sketches, sketches))[..., None])
