"""Learners for the built-in classifiers."""

import contextlib
import zlib

from torch import nn

import pbftnet
from pbftnet_learner.formats.container import Tensors
from pbftnet_learner.models.datasets import MAX_CLASSES, Dataset, Examples
from pbftnet_learner.models.modules import Binding, Misfit
from pbftnet_learner.models.networks import build_model
from pbftnet_learner.models.sgd import Recipe, accuracy, train_locally
from pbftnet_learner.trainer.learners import Assignment, Learner, Metrics


class Classifier(Learner):
    """Plain SGD on labelled examples. Trainers with the same data need different seeds."""

    def __init__(self, module: nn.Module, examples: Examples, recipe: Recipe, seed: object) -> None:
        self._module = module
        self._examples = examples
        self._recipe = recipe
        self._seed = seed

    def check(self, assignment: Assignment) -> None:
        self._bind(assignment)

    def fit(self, assignment: Assignment) -> Tensors:
        binding = self._bind(assignment)
        binding.load()
        seed = zlib.crc32(repr((self._seed, assignment.round)).encode())
        train_locally(self._module, self._examples, self._recipe, seed)
        return binding.read()

    def evaluate(self, assignment: Assignment) -> Metrics:
        self._bind(assignment).load()
        return {"accuracy": accuracy(self._module, self._examples)}

    def _bind(self, assignment: Assignment) -> Binding:
        binding = Binding(self._module, assignment.weights)
        shared = binding.tensors()
        if not set(self._module.parameters()) <= set(shared.values()):
            raise Misfit("it has layers that the task lacks")
        binding.check_roles(assignment.layout, set(self._module.parameters()))
        for name in shared.keys() & assignment.layout.frozen:
            shared[name].requires_grad_(False)
        return binding


class DatasetLearner(Learner):
    """A built-in network, which takes its outputs and their class names from the task."""

    def __init__(
        self,
        network: str,
        dataset: Dataset,
        examples: Examples,
        recipe: Recipe,
        *,
        seed: object,
        outputs: int | None = None,
    ) -> None:
        self._network = network
        self._dataset = dataset
        self._examples = examples
        self._recipe = recipe
        self._seed = seed
        self._outputs = outputs
        self._output_bias = [*build_model(network, dataset.shape, 1).state_dict()][-1]

    def check(self, assignment: Assignment) -> None:
        self._classifier(assignment).check(assignment)

    def fit(self, assignment: Assignment) -> Tensors:
        return self._classifier(assignment).fit(assignment)

    def evaluate(self, assignment: Assignment) -> Metrics:
        return self._classifier(assignment).evaluate(assignment)

    def _classifier(self, assignment: Assignment) -> Classifier:
        weights, classes = assignment.weights, assignment.classes
        # In a Flower list, the tensors have no names, and the output's bias comes last.
        bias = weights.get(self._output_bias, [*weights.values()][-1])
        outputs = self._outputs or max(1, len(bias) if bias.ndim else 1)
        if outputs > MAX_CLASSES:
            raise Misfit(f"it cannot have {outputs} outputs")
        module = self._fitting_module(weights, outputs)
        if classes and not len(classes) == len(set(classes)) == outputs:
            raise pbftnet.ConfigError(
                f"the task's `classes` must be {outputs} different names, one for each output."
            )
        labels = self._dataset.task_labels(classes, outputs)[self._examples.labels]
        return Classifier(module, Examples(self._examples.inputs, labels), self._recipe, self._seed)

    def _fitting_module(self, weights: Tensors, outputs: int) -> nn.Module:
        def fitted(examples: Examples) -> nn.Module:
            module = build_model(self._network, examples.inputs.shape[1:], outputs)
            Binding(module, weights)
            self._examples = examples
            return module

        try:
            return fitted(self._examples)
        except Misfit:
            if recoloured := self._examples.in_other_channels():
                with contextlib.suppress(Misfit):
                    return fitted(recoloured)
            raise
