"""Whatever people hand to `train`, as a `Learner`."""

import inspect
import sys
from functools import partial
from typing import Any

import pbftnet
from pbftnet_learner.trainer.flower_client import NumPyClientLearner
from pbftnet_learner.trainer.learners import Learner
lazy from pbftnet_learner.trainer.flower_app import FlowerLearner


def as_learner(given: Any, node_config: str | None = None) -> Learner:
    """A learner or any kind of Flower client, or a class or function that makes one."""
    if _is_code(given) and _takes(given, 0):
        given = given()
    given = getattr(given, "numpy_client", given)
    if _needs_flower(given):
        return FlowerLearner(given, node_config=node_config)
    if node_config is not None:
        raise pbftnet.ConfigError("only a Flower ClientApp or client_fn takes a node config.")
    if isinstance(given, Learner):
        return given
    if hasattr(given, "fit") and hasattr(given, "get_parameters") and not _is_code(given):
        return NumPyClientLearner(given)
    kind = given.__name__ if hasattr(given, "__name__") else f"a {type(given).__name__}"
    raise pbftnet.ConfigError(
        f"{kind} cannot train. Give a pbftnet_learner.Learner, such as a TorchLearner; a Flower "
        "ClientApp, client_fn or client; or a class or function that makes one with no arguments."
    )


def _needs_flower(given: Any) -> bool:
    if "flwr" not in sys.modules:
        return False
    is_client_fn = _is_code(given) and not inspect.isclass(given) and _takes(given, 1)
    kinds = {kind.__name__ for kind in type(given).__mro__ if kind.__module__.startswith("flwr.")}
    return is_client_fn or bool(kinds & {"ClientApp", "Client"})


def _is_code(given: Any) -> bool:
    return inspect.isclass(given) or inspect.isroutine(given) or isinstance(given, partial)


def _takes(code: Any, count: int) -> bool:
    try:
        inspect.signature(code).bind(*[None] * count)
    except TypeError, ValueError:
        return False
    return True
