"""The way between a PyTorch module and a model file's tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

import pbftnet
from pbftnet_learner.formats.container import Tensors, quoted
from pbftnet_learner.formats.model import Layout
from pbftnet_learner.models.roles import (
    EXTRA_STATE,
    LARGEST_WEIGHT,
    Roles,
    is_list,
    is_mask,
    roles_of_arrays,
)
from pbftnet_learner.models.rounding import without_rounding

# What torch.compile, Opacus, activation checkpointing and FSDP put into a tensor's name.
_WRAPPERS = {"_orig_mod", "_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# PEFT has these in a live module's names, and leaves them out of the adapters that it saves.
_ADAPTER_PARTS = {"default", "modules_to_save"}
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class Misfit(pbftnet.ConfigError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"this module does not fit the task's model: {cause}.")


class Binding:
    """Finds each of a task's tensors in a module, which may be wrapped, or hold more."""

    def __init__(self, module: nn.Module, weights: Tensors) -> None:
        self._module = module
        self._weights = weights
        try:
            self._keys = _locate(module, weights)
        except Misfit:
            # Older checkpoints hold masks and position numbers that a module now makes itself.
            needed = {n: v for n, v in weights.items() if v.dtype.kind == "f" and not is_mask(v)}
            if is_list(weights) or len(needed) == len(weights):
                raise
            self._keys = _locate(module, needed)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The module's own tensors, under the task's names."""
        state = state_of(self._module)
        return {name: state[key] for name, key in self._keys.items()}

    def check_roles(self, layout: Layout, trained: set[torch.Tensor]) -> None:
        """Refuse a task that would not score what the module trains."""
        names = {name for name, each in self.tensors().items() if each in trained}
        names.difference_update(layout.frozen)
        if mistaken := names.intersection(layout.buffers + layout.variances):
            raise Misfit(f"it trains {quoted(min(mistaken))}, which the task takes for a statistic")
        if not names:
            raise Misfit("it trains none of the tensors that the task asks for")

    def load(self) -> None:
        state = {key: torch.tensor(self._weights[name]) for name, key in self._keys.items()}
        try:
            self._module.load_state_dict(state, strict=False)
        except RuntimeError as error:
            raise Misfit(str(error).splitlines()[-1].strip().rstrip(".")) from error

    def read(self) -> Tensors:
        """The task's weights, plus what has changed in the module since `load`."""
        read = {name: self._read(name, tensor) for name, tensor in self.tensors().items()}
        return {**self._weights, **read}

    def _read(self, name: str, tensor: torch.Tensor) -> NDArray[Any]:
        values = _as_array(tensor)
        if not tensor.is_floating_point() or tensor.itemsize >= 4:
            return values.astype(self._weights[name].dtype)
        loaded = _as_array(torch.tensor(self._weights[name]).to(tensor.dtype))
        return without_rounding(self._weights[name], loaded, values)


def get_weights(module: nn.Module) -> Tensors:
    """A copy of the module's state on the CPU, with every float as float32."""
    arrays = {name: _as_array(tensor) for name, tensor in _unwrapped_state(module).items()}
    return {
        n: each.astype("f4" if each.dtype == "f8" else each.dtype) for n, each in arrays.items()
    }


def set_weights(module: nn.Module, weights: Tensors) -> None:
    """Load a task's weights into a module, which may be wrapped, or hold more."""
    Binding(module, weights).load()


def state_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's very tensors, without the other objects that `get_extra_state` may add."""
    state = module.state_dict(keep_vars=True)
    return {key: each for key, each in state.items() if isinstance(each, torch.Tensor)}


def describe(module: Any, trained_only: bool) -> tuple[Tensors, Roles]:
    """A module's arrays, and the role that the module gives each."""
    state = _unwrapped_state(module)
    arrays, roles = describe_tensors(state, trained_only)
    roles.buffers = {name for name in arrays if not isinstance(state[name], nn.Parameter)}
    # In eval mode, a frozen layer's statistics stand still too.
    resting = {
        buffer
        for layer in module.modules()
        if not layer.training
        for buffer in layer.buffers(False)
    }
    roles.frozen |= {name for name in _untrained(state) if state[name] in resting}
    floats = (name for name in roles.buffers if arrays[name].dtype.kind == "f")
    roles.frozen |= {n for n in floats if float(np.abs(arrays[n]).max(initial=0)) > LARGEST_WEIGHT}
    return arrays, roles


def describe_tensors(named: Mapping[str, Any], trained_only: bool) -> tuple[Tensors, Roles]:
    """As `describe`, for a `state_dict`, or the parameters by name."""
    named = {
        _without(_WRAPPERS, name): each
        for name, each in named.items()
        if isinstance(each, torch.Tensor) or not name.endswith(EXTRA_STATE)
    }
    trained, untrained = _trained(named), _untrained(named)
    if trained_only and not trained:
        raise pbftnet.ConfigError(
            "`trained_only` found no parameter that needs a gradient. Give the module itself, and "
            "not its state_dict, with the trained parameters unfrozen."
        )
    # A large frozen base is never copied, and may be of any type.
    left_out = untrained if trained_only else set()
    arrays = {name: _as_array(each) for name, each in named.items() if name not in left_out}
    roles = roles_of_arrays(arrays)
    roles.buffers -= trained
    roles.variances -= trained
    roles.frozen -= trained
    roles.frozen |= {name for name in untrained if isinstance(named[name], nn.Parameter)}
    return arrays, roles


def _trained(named: Mapping[str, Any]) -> set[str]:
    return {n for n, each in named.items() if isinstance(each, nn.Parameter) and each.requires_grad}


def _untrained(named: Mapping[str, Any]) -> set[str]:
    """The frozen parameters, and the buffers of the layers whose parameters are all frozen."""
    # A module that is frozen all through was set up for inference, and says nothing of training.
    if not (trained := _trained(named)):
        return set()
    parameters = {name for name, each in named.items() if isinstance(each, nn.Parameter)}
    layers = {layer for name in parameters for layer in _layers_around(name)}
    trained_layers = {layer for name in trained for layer in _layers_around(name)}
    return (parameters - trained) | {
        name
        for name in named.keys() - parameters
        if next(layer for layer in _layers_around(name) if layer in layers) not in trained_layers
    }


def _layers_around(name: str) -> Iterator[str]:
    """From the innermost to the whole module."""
    while name:
        yield (name := name.rpartition(".")[0])


def _as_array(tensor: Any) -> NDArray[Any]:
    """It may share the tensor's memory."""
    if not isinstance(tensor, torch.Tensor):
        return np.asarray(tensor)
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        raise pbftnet.ConfigError(
            "the module has lazy, meta or quantized tensors. Give it plain values first; for a "
            "lazy layer, run one batch through it."
        )
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    return (tensor.float() if is_narrow else tensor).to_dense().numpy(force=True)


def _unwrapped_state(module: nn.Module) -> dict[str, torch.Tensor]:
    state = {_without(_WRAPPERS, key): each for key, each in state_of(module).items()}
    for path, layer in reversed(list(module.named_modules())):
        if isinstance(layer, _PARALLEL):
            outer = _without(_WRAPPERS, f"{path}." if path else "")
            inner = f"{outer}module."
            state = {
                outer + key.removeprefix(inner) if key.startswith(inner) else key: each
                for key, each in state.items()
            }
    return state


def _without(parts: set[str], name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in parts)


def _locate(module: nn.Module, weights: Tensors) -> dict[str, str]:
    """The module's key for each of the task's names."""
    state = state_of(module)
    fitting: list[dict[str, str]] = []
    complaint = None
    for keys in _readings(module, state, list(weights)):
        if cause := _shapes_differ(state, weights, keys):
            complaint = complaint or cause
        elif all(key == name for name, key in keys.items()):
            return keys
        elif keys not in fitting:
            fitting.append(keys)
    if len(fitting) > 1:
        fitting = [keys for keys in fitting if any(state[k].requires_grad for k in keys.values())]
        complaint = "several of its layers could be the task's; freeze the others"
    if len(fitting) == 1:
        return fitting[0]
    own = {_alias(key) for key in state}
    missing = next((name for name in weights if _alias(name) not in own), "")
    raise Misfit(complaint or f"it has no tensor named {quoted(missing)}")


def _readings(
    module: nn.Module, state: dict[str, torch.Tensor], names: list[str]
) -> Iterator[dict[str, str]]:
    """Each way in which the module has all of the task's names."""
    if all(name in state for name in names):
        yield {name: name for name in names}
        return
    if is_list(names):
        parameters = [key for key, each in state.items() if isinstance(each, nn.Parameter)]
        for keys in (list(state), parameters, [k for k in parameters if state[k].requires_grad]):
            if len(keys) == len(names):
                yield dict(zip(names, keys, strict=True))
        return
    own = {_alias(key): key for key in state}
    # The task may be one layer of the module, or come from inside a DataParallel.
    prefixes = dict.fromkeys(_alias(f"{path}.").lstrip(".") for path, _ in module.named_modules())
    for surplus in ("", "module."):
        wanted = {name: _alias(name).removeprefix(surplus) for name in names}
        for prefix in prefixes:
            if all(prefix + alias in own for alias in wanted.values()):
                yield {name: own[prefix + alias] for name, alias in wanted.items()}


def _alias(name: str) -> str:
    return _without(_WRAPPERS | _ADAPTER_PARTS, name)


def _shapes_differ(
    state: dict[str, torch.Tensor], weights: Tensors, keys: dict[str, str]
) -> str | None:
    for name, key in keys.items():
        if not nn.parameter.is_lazy(state[key]) and state[key].shape != weights[name].shape:
            found = tuple(state[key].shape)
            return f"its {quoted(key)} has the shape {found}, and the task's {weights[name].shape}"
    return None
