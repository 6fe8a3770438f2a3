"""Flower's `NumPyClient` as a learner. It sees the model as a list of arrays."""

import contextlib
import copy
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import pbftnet
from pbftnet_learner.formats.container import Tensors
from pbftnet_learner.models.rounding import widened
from pbftnet_learner.trainer.learners import Assignment, Learner, Metrics


class NumPyClientLearner(Learner):
    def __init__(self, client: Any) -> None:
        self._client = client

    def check(self, assignment: Assignment) -> None:
        if self._check_parameters(assignment):
            return
        try:
            trial = NumPyClientLearner(copy.deepcopy(self._client))
        except TypeError, RuntimeError, copy.Error:
            return  # It holds a lock or a file, so there is no copy to try.
        try_out(trial.fit, assignment)

    def fit(self, assignment: Assignment) -> Tensors:
        given = self._parameters(assignment)
        trained, _, _ = self._client.fit(list(given.values()), config_of(assignment))
        return as_weights(by_position(trained, given), assignment)

    def evaluate(self, assignment: Assignment) -> Metrics:
        if not hasattr(self._client, "evaluate"):
            return {}
        given = self._parameters(assignment)
        loss, count, metrics = self._client.evaluate(list(given.values()), config_of(assignment))
        # Flower's stand-in for a missing `evaluate` counts no examples.
        return numbers_of({**metrics, "loss": loss}) if count else {}

    def _parameters(self, assignment: Assignment) -> Tensors:
        own = self._check_parameters(assignment)
        doubles = [name for name, values in own.items() if values.dtype == np.float64]
        arrays = writable_weights(assignment, doubles)
        return {name: arrays[name] for name in self._order(assignment.weights)}

    def _check_parameters(self, assignment: Assignment) -> Tensors:
        """The client's own arrays, if it has any yet."""
        own = []
        # A scikit-learn model has no coefficients until it is first fitted.
        with contextlib.suppress(AttributeError):
            own = self._client.get_parameters(config_of(assignment))
        expected = {name: assignment.weights[name] for name in self._order(assignment.weights)}
        return by_position(own, expected) if len(own) else {}

    def _order(self, weights: Tensors) -> list[str]:
        """A plain safetensors file has lost the order, which the client's module still knows."""
        for attribute in getattr(self._client, "__dict__", {}).values():
            is_module = hasattr(attribute, "named_parameters")
            if is_module and list(weights) == sorted(names := list(attribute.state_dict())):
                return names
        return list(weights)


def config_of(assignment: Assignment) -> dict[str, Any]:
    scalars = {k: v for k, v in assignment.extra.items() if isinstance(v, int | float | str)}
    return scalars | {"server_round": assignment.round}


def writable_weights(assignment: Assignment, doubles: Sequence[str] = ()) -> Tensors:
    """Copies, in float64 where the publisher or the client has that: scikit-learn insists on it."""
    wide = {*assignment.layout.doubles, *doubles}
    return {
        name: np.array(values, np.float64 if name in wide else None)
        for name, values in assignment.weights.items()
    }


def by_position(arrays: Sequence[Any], weights: Tensors) -> Tensors:
    found, expected = [np.shape(each) for each in arrays], [each.shape for each in weights.values()]
    if found == expected:
        return dict(zip(weights, map(np.asarray, arrays), strict=True))
    cause = f"it has {len(found)} arrays, and the task {len(expected)}"
    if len(found) == len(expected):
        place = next(i for i in range(len(found)) if found[i] != expected[i])
        cause = f"its array {place} has the shape {found[place]}, and the task's {expected[place]}"
    raise pbftnet.ConfigError(
        f"this Flower client does not fit the task's model: {cause}. The publisher fixes their "
        "order with pbftnet_learner.save_weights."
    )


def as_weights(trained: Tensors, assignment: Assignment) -> Tensors:
    return {name: widened(assignment.weights[name], values) for name, values in trained.items()}


def numbers_of(metrics: Mapping[str, Any]) -> Metrics:
    return {name: float(v) for name, v in metrics.items() if isinstance(v, numbers.Real)}


def try_out(work: Callable[[Assignment], object], assignment: Assignment) -> None:
    """For a client that shows its model only by using it. What the trial makes is thrown away."""
    try:
        work(assignment)
    except pbftnet.PbftnetError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        hint = "Does its model fit the task's?"
        if isinstance(error, KeyError):
            hint = "If that is a setting, it belongs in the task's [extra], or in the node config."
        raise pbftnet.ConfigError(
            f"this Flower client fails on the task's model, with {cause}. {hint}"
        ) from error
