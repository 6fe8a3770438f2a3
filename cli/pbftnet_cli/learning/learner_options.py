"""The options that choose a learner, for `train` and `task guide`."""

import logging
import sys
from typing import Annotated

import typer

import pbftnet
from pbftnet.loading import load_object
from pbftnet_cli.text import one_line
lazy from pbftnet_learner.models.datasets import load_dataset
lazy from pbftnet_learner.models.sgd import Recipe
lazy from pbftnet_learner.trainer.adapting import as_learner
lazy from pbftnet_learner.trainer.classifier import DatasetLearner
lazy from pbftnet_learner.trainer.learners import Learner

# A reference steps on all of its examples at once, so that it has no noise of its own.
_LARGEST_REFERENCE_BATCH = 512

DatasetOption = Annotated[
    str | None, typer.Option(help="digits, a torchvision name, an .npz file or a folder.")
]
ModelOption = Annotated[str, typer.Option(help="mlp, or a WideResNet such as wrn-10-1.")]
ClassesOption = Annotated[
    int | None, typer.Option(min=2, help="The model's outputs; by default, as the task has them.")
]
StepsOption = Annotated[int | None, typer.Option(min=1, help="SGD steps a round; 10 by default.")]
BatchSizeOption = Annotated[
    int | None, typer.Option(min=1, help="By default 32, or for a guide up to 512.")
]
LearningRateOption = Annotated[float | None, typer.Option(min=0, help="0.1 by default.")]
LearnerOption = Annotated[
    str | None,
    typer.Option(
        help="Instead of --dataset: module:name of your own Learner, or of a Flower ClientApp, "
        "client_fn or client, or of a class or function that makes one."
    ),
]
NodeConfigOption = Annotated[
    str | None, typer.Option(help="For a Flower app, such as 'partition-id=0 num-partitions=2'.")
]


def choose_learner(
    *,
    dataset: str | None,
    learner: str | None,
    seed: object,
    model: str = "mlp",
    classes: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    node_config: str | None = None,
    validating: bool = False,
) -> Learner:
    """With `validating`, a built-in learner uses the data set's validation examples."""
    if dataset is None and learner is not None:
        return as_learner(load_object(learner), node_config)
    if dataset is None or learner is not None:
        raise pbftnet.ConfigError("give either --dataset, or --learner for your own code.")
    data = load_dataset(dataset)
    examples = data.validation if validating else data.train
    usual_batch = min(len(examples), _LARGEST_REFERENCE_BATCH) if validating else Recipe.batch_size
    recipe = Recipe(
        steps or Recipe.steps,
        batch_size or usual_batch,
        Recipe.learning_rate if learning_rate is None else learning_rate,
    )
    built_in = DatasetLearner(model, data, examples, recipe, seed=seed, outputs=classes)
    return as_learner(built_in, node_config)


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(one_line(record.getMessage()), file=sys.stderr, flush=True)


def show_progress() -> None:
    """Print what the learner's log says to standard error, one line at a time."""
    log = logging.getLogger("pbftnet.learner")
    log.addHandler(_Progress())
    log.setLevel(logging.INFO)
    log.propagate = False
