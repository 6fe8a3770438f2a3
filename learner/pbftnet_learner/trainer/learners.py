"""What a trainer brings: something that turns a round's weights into better ones."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import pbftnet
from pbftnet_learner.formats.container import Tensors
from pbftnet_learner.formats.model import Layout, Model

type Metrics = Mapping[str, float]

_NO_LAYOUT = Layout(format=1, order=(), buffers=())


@dataclass(frozen=True)
class Assignment:
    """One round's work: the model to start from, and what the task says about it."""

    round: int
    """From 1."""
    rounds: int
    weights: Tensors
    """Read-only arrays, in the publisher's order."""
    extra: Mapping[str, Any]
    """The task file's free settings. They are a stranger's data."""
    layout: Layout = _NO_LAYOUT
    """Names the `buffers` among the weights, and the `frozen` ones, whose changes are ignored."""

    @classmethod
    def of(cls, model: Model, round: int, rounds: int, extra: Mapping[str, Any]) -> Self:
        return cls(round, rounds, model.tensors, extra, model.layout)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names that `extra` lists as `classes`, in the order of the model's outputs."""
        listed = self.extra.get("classes")
        return tuple(map(str, listed)) if isinstance(listed, list | tuple) else ()


class Learner(ABC):
    """One object serves every round, so it keeps whatever it likes between them."""

    @abstractmethod
    def fit(self, assignment: Assignment) -> Tensors:
        """Train from `assignment.weights`, and return the new weights under the same names."""

    def check(self, assignment: Assignment) -> None:  # noqa: B027
        """Raise `pbftnet.ConfigError` if this learner cannot train the task's model.

        It is called once, before the trainer joins, and must leave the learner as it was.
        """

    def evaluate(self, assignment: Assignment) -> Metrics:
        """How good `assignment.weights` are on this learner's data, such as `{"accuracy": 0.9}`."""
        return {}

    def save(self) -> bytes:
        """What should outlast a restart. It is stored with each update, and never published."""
        return b""

    def load(self, saved: bytes) -> None:
        """Take up what `save` returned before a restart."""
        if saved:
            raise foreign_state(self)


def foreign_state(learner: Learner) -> pbftnet.ConfigError:
    return pbftnet.ConfigError(
        f"{type(learner).__name__} cannot load the state that another learner saved for this "
        "task. Go on with that learner, or choose another state folder."
    )
