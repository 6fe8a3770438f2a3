"""A learner for your own PyTorch module, loader and training step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

import pbftnet
from pbftnet_learner.formats.container import Tensors, quoted
from pbftnet_learner.models.batches import batch_length, to_device
from pbftnet_learner.models.datasets import class_places, composed
from pbftnet_learner.models.modules import Binding, Misfit, state_of
from pbftnet_learner.models.sgd import best_device
from pbftnet_learner.trainer.kept_state import KeptState
from pbftnet_learner.trainer.learners import Assignment, Learner, Metrics, foreign_state


class TorchLearner(Learner):
    """Each round loads the task's weights into `module`, and calls `step` with every batch.

    The module may be wrapped, and may hold frozen layers that the task lacks. It and each batch's
    tensors go to `device`. By default that is a GPU if there is one, and a module that is on GPUs
    already stays there. The `state_dict` of everything in `keep`, such as an optimizer, outlasts a
    restart. `metrics` gives a batch's mean values, such as `{"accuracy": 0.9}`, for a `guide`.
    """

    def __init__(
        self,
        module: nn.Module,
        loader: Iterable[Any],
        step: Callable[[Any], object],
        *,
        epochs: int = 1,
        keep: Sequence[Any] = (),
        metrics: Callable[[Any], Mapping[str, Any]] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.module = module
        self._loader = loader
        self._step = step
        self._epochs = epochs
        self._kept = KeptState(module, keep)
        self._metrics = metrics
        self.device = self._place(device)

    def check(self, assignment: Assignment) -> None:
        self._bind(assignment)
        _check_classes(self._loader, assignment.classes)
        self.save()

    def fit(self, assignment: Assignment) -> Tensors:
        binding = self._bind(assignment)
        binding.load()
        self._start_training(binding.tensors(), set(assignment.layout.frozen))
        steps = 0
        for _ in range(self._epochs):
            for batch in self._loader:
                self._step(to_device(batch, self.device))
                steps += 1
        if not steps:
            # An unchanged model would be flagged, at a cost in reputation.
            raise _no_batch()
        return binding.read()

    def evaluate(self, assignment: Assignment) -> Metrics:
        if self._metrics is None:
            return {}
        self._bind(assignment).load()
        self.module.eval()
        sums, count = defaultdict[str, float](float), 0
        with torch.no_grad():
            for batch in self._loader:
                if length := batch_length(batch):
                    count += length
                    for name, value in self._metrics(to_device(batch, self.device)).items():
                        sums[name] += length * float(value)
        if not count:
            raise _no_batch()
        return {name: total / count for name, total in sums.items()}

    def save(self) -> bytes:
        return self._kept.save()

    def load(self, saved: bytes) -> None:
        if saved and not self._kept.load(saved):
            raise foreign_state(self)

    def _place(self, device: torch.device | str | None) -> torch.device:
        """Gives the device for batches."""
        gpus = [each.device for each in self.module.parameters() if not each.is_cpu]
        if device is None and gpus:
            return gpus[0]
        chosen = best_device() if device is None else torch.device(device)
        self.module.to(chosen)
        for optimizer in self._kept.optimizers():
            if optimizer.state:
                # Loading moves each state to its parameter's device.
                optimizer.load_state_dict(optimizer.state_dict())
        return chosen

    def _bind(self, assignment: Assignment) -> Binding:
        """Refuse a module whose training would not arrive in the task's model."""
        binding = Binding(self.module, assignment.weights)
        shared, trained = binding.tensors(), self._trained()
        accounted_for = {*shared.values(), *self._kept.tensors()}
        for key, tensor in state_of(self.module).items():
            if tensor in trained and tensor not in accounted_for:
                raise Misfit(
                    f"it trains {quoted(key)}, which the task lacks. If the task is only an "
                    "adapter or a head, freeze the rest with requires_grad_(False)"
                )
        binding.check_roles(assignment.layout, trained)
        return binding

    def _trained(self) -> set[torch.Tensor]:
        """With no optimizer to ask, whatever needs a gradient may be trained."""
        parameters = set[torch.Tensor](p for p in self.module.parameters() if p.requires_grad)
        groups = [group for each in self._kept.optimizers() for group in each.param_groups]
        optimized = {each for group in groups for each in group["params"]}
        return parameters & optimized or parameters

    def _start_training(self, shared: Mapping[str, torch.Tensor], frozen: set[str]) -> None:
        """What the task will not take up must not drift here, or the rest would adapt to it."""
        self.module.train()
        changing = {each for name, each in shared.items() if name not in frozen}
        for tensor in set(shared.values()) - changing:
            tensor.requires_grad_(False).grad = None
        changing.update(self._kept.tensors())
        for layer in self.module.modules():
            statistic = dict(layer.named_buffers(recurse=False)).get("running_mean")
            if statistic is not None and statistic not in changing:
                layer.eval()


def _check_classes(loader: Any, classes: Sequence[str]) -> None:
    """torchvision's ImageFolder numbers the folders that one site happens to have."""
    data = loader
    while hasattr(data, "dataset"):
        data = data.dataset
    if not classes or not hasattr(data, "find_classes") or data.target_transform is not None:
        return
    places = class_places(classes)
    for name, label in data.class_to_idx.items():
        if places.get(composed(name)) != label:
            raise pbftnet.ConfigError(
                f"the data set takes {quoted(name)} for class {label}, and the task does not. Give "
                "it a target_transform to each class's place in the task's `classes`."
            )


def _no_batch() -> pbftnet.ConfigError:
    return pbftnet.ConfigError(
        "the loader gave no batch. It must start afresh each time, as a DataLoader does."
    )
