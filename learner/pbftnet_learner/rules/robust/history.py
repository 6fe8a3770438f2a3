"""What the robust rule carries from round to round. Its size does not depend on the model's."""

from typing import Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from pbftnet_learner.exact import Floats, ratio
from pbftnet_learner.geometry import SKETCH_SIZE
from pbftnet_learner.rules.robust import thresholds


class Trend(msgspec.Struct, frozen=True):
    """Where one author's updates have been going."""

    round: int = 0
    """Of its last update."""
    last: bytes = bytes(SKETCH_SIZE)
    """The direction of that update."""
    smoothed: bytes = bytes(SKETCH_SIZE)
    """The smoothed direction of all its updates."""
    alignment: float = 0.0
    recoil: float = 0.0
    """Both are running means, over this many `turns`."""
    turns: int = 0
    aligned: float = 0.0
    usual: float = 0.0
    """Sums of its alignment, and of the usual one, each times the usual one of its round."""


class Credit(msgspec.Struct, frozen=True):
    """What one trainer's updates have been worth."""

    worth: float = 1.0
    agreement: float = 0.0
    """Both are running means, over this many `rounds`."""
    rounds: int = 0
    record: float = 0.0
    """The sum of its cosines with the reference, each times the usual one of its round."""
    novelty: float = 0.0
    overlap: float = 0.0
    """Sums over its rounds in a colluding group, of how far each was above its bar."""
    in_group: bool = False
    offences: int = 0
    barred_until: int = 0


class Memory(msgspec.Struct, frozen=True):
    first_model: bytes
    last_model: bytes
    round: int = 0
    trends: dict[str, Trend] = {}
    credits: dict[str, Credit] = {}
    reference: Trend = Trend()
    format: Literal[2] = 2

    @staticmethod
    def open(state: bytes, model_sketch: Floats) -> Memory:
        if state:
            return msgspec.msgpack.decode(state, type=Memory)
        return Memory(pack_floats(model_sketch), pack_floats(model_sketch))

    def next_state(
        self,
        round: int,
        model_sketch: Floats,
        trends: dict[str, Trend],
        credits: dict[str, Credit],
        reference: Trend,
    ) -> bytes:
        trends, credits = self.trends | trends, self.credits | credits
        oldest = round - thresholds.FORGET_AFTER_ROUNDS
        kept = sorted(trainer for trainer, trend in trends.items() if trend.round > oldest)
        memory = Memory(
            first_model=self.first_model,
            last_model=pack_floats(model_sketch),
            round=round,
            trends={trainer: trends[trainer] for trainer in kept},
            credits={trainer: credits[trainer] for trainer in kept},
            reference=reference,
        )
        return msgspec.msgpack.encode(memory)


def running_mean(before: Floats, now: Floats, count: ArrayLike) -> Floats:
    """A plain mean of the first few values, of which `now` is number `count`; later they fade."""
    uptake = np.maximum(ratio(1, count), thresholds.UPTAKE)
    mean: Floats = (1 - uptake) * before + uptake * now + 0.0
    return mean


def pack_floats(values: Floats) -> bytes:
    # Adding zero turns −0 into +0, which would otherwise depend on the CPU's kernels.
    return (values + 0.0).astype("<f8").tobytes()


def unpack_floats(data: bytes) -> Floats:
    return np.frombuffer(data, "<f8")


def pack_directions(sketches: Floats) -> list[bytes]:
    rows = np.rint(ratio(sketches, np.abs(sketches).max(axis=1, keepdims=True)) * 127)
    return [row.tobytes() for row in rows.astype(np.int8)]


def unpack_directions(packed: list[bytes]) -> Floats:
    """Rows of small whole numbers, whose matrix products are exact."""
    return np.frombuffer(b"".join(packed), np.int8).reshape(-1, SKETCH_SIZE).astype(np.float64)
