"""What a `TorchLearner` keeps over a restart: optimizers, schedules, and the privacy spent."""

import inspect
import io
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

import pbftnet
from pbftnet_learner.models.modules import state_of

# Loading runs no code from the file. Besides PyTorch's own types, it builds only plain data.
_PLAIN_DATA: list[Any] = [
    np.float64(0).__reduce__()[0],
    np.zeros(0).__reduce__()[0],
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
    range,
]


class KeptState:
    def __init__(self, module: nn.Module, keep: Sequence[Any]) -> None:
        # An Opacus PrivacyEngine has no state but its accountant's.
        self._kept = [getattr(each, "accountant", each) for each in keep]
        for each in self._kept:
            if not hasattr(each, "load_state_dict"):
                raise pbftnet.ConfigError(
                    f"a {type(each).__name__} cannot be kept: it needs state_dict and "
                    "load_state_dict methods."
                )
        self._accountants = [a for each in self.optimizers() for a in _accountants_of(each)]
        self._is_private = any(map(_is_from_opacus, self._kept))
        is_watched_by_opacus = any(hasattr(each, "grad_sample") for each in module.parameters())
        counts_privacy = any(hasattr(each, "get_epsilon") for each in self._kept)
        if is_watched_by_opacus and not (counts_privacy or any(map(_adds_noise, self._kept))):
            raise pbftnet.ConfigError(
                "a restart would forget the privacy that this module has spent. Give "
                "TorchLearner keep=[optimizer], with the optimizer that make_private returned."
            )

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [each for each in self._kept if isinstance(each, torch.optim.Optimizer)]

    def tensors(self) -> list[torch.Tensor]:
        """Those of the kept layers, which a trainer may train for itself alone."""
        layers = [each for each in self._kept if isinstance(each, nn.Module)]
        return [tensor for layer in layers for tensor in state_of(layer).values()]

    def save(self) -> bytes:
        if not self._kept:
            return b""
        states = [each.state_dict() for each in self._kept]
        buffer = io.BytesIO()
        try:
            torch.save({"kept": states, **self._privacy()} if self._is_private else states, buffer)
            # Better to find out now than after a restart.
            _decode(buffer.getvalue())
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise pbftnet.ConfigError(
                "the state in `keep` could not be loaded again after a restart. It may hold "
                "tensors, NumPy values, plain containers, and classes that you allow with "
                "torch.serialization.add_safe_globals."
            ) from error
        return buffer.getvalue()

    def load(self, saved: bytes) -> bool:
        """False if other objects saved it."""
        try:
            decoded = _decode(saved)
            states = decoded["kept"] if isinstance(decoded, dict) else decoded
            for kept, state in zip(self._kept, states, strict=True):
                kept.load_state_dict(state)
            if isinstance(decoded, dict):
                self._restore_privacy(decoded)
        except pickle.PickleError, EOFError, LookupError, RuntimeError, TypeError, ValueError:
            return False
        return True

    def _privacy(self) -> dict[str, Any]:
        return {
            "accountants": [each.state_dict() for each in self._accountants],
            "noise": [each.get_state() for each in self._generators()],
        }

    def _restore_privacy(self, saved: dict[str, Any]) -> None:
        for accountant, state in zip(self._accountants, saved["accountants"], strict=True):
            accountant.load_state_dict(state)
        # A program that sets a seed would draw the same noise again, and two updates with the
        # same noise cancel it.
        for generator, state in zip(self._generators(), saved["noise"], strict=False):
            generator.set_state(state)

    def _generators(self) -> list[torch.Generator]:
        chosen = [getattr(each, "generator", None) for each in self.optimizers()]
        seeded = [each for each in chosen if type(each) is torch.Generator]
        return [*seeded, torch.default_generator, *torch.cuda.default_generators]


def _decode(saved: bytes) -> Any:
    with torch.serialization.safe_globals(_PLAIN_DATA):
        return torch.load(io.BytesIO(saved), "cpu", weights_only=True)


def _is_from_opacus(thing: object) -> bool:
    return any(kind.__module__.startswith("opacus.") for kind in type(thing).__mro__)


def _adds_noise(thing: object) -> bool:
    return isinstance(thing, torch.optim.Optimizer) and _is_from_opacus(thing)


def _accountants_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Opacus ties its accountant to an optimizer only through the hook that counts the steps."""
    hook = getattr(optimizer, "step_hook", None)
    captured = inspect.getclosurevars(hook).nonlocals.values() if inspect.isfunction(hook) else ()
    return [each for each in captured if hasattr(each, "get_epsilon")]
