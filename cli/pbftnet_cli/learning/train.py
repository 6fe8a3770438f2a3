"""`pbftnet train`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

import pbftnet
import pbftnet_learner
from pbftnet_chain import format_amount
from pbftnet_cli.chain.options import KeyOption, TaskArgument, report, unlock
from pbftnet_cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from pbftnet_cli.text import one_line
lazy from pbftnet_learner.models.datasets import load_dataset
lazy from pbftnet_learner.models.networks import build_model
lazy from pbftnet_learner.models.sgd import Recipe
lazy from pbftnet_learner.trainer.torch_learner import Classifier


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(one_line(record.getMessage()), file=sys.stderr, flush=True)


def train(
    task: TaskArgument,
    key: KeyOption,
    bid: Annotated[str, typer.Option(help='The price of each update: wei, or such as "2 gwei".')],
    dataset: Annotated[
        str | None, typer.Option(help="digits, a torchvision name, an .npz file or a folder.")
    ] = None,
    model: Annotated[str, typer.Option(help="mlp, or a WideResNet such as wrn-10-1.")] = "mlp",
    classes: Annotated[
        int | None, typer.Option(min=2, help="The model's outputs, if your data has fewer.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="SGD steps in each round.")] = 10,
    batch_size: Annotated[int, typer.Option(min=1)] = 32,
    learning_rate: Annotated[float, typer.Option(min=0)] = 0.1,
    learner: Annotated[
        str | None,
        typer.Option(
            help="Instead of --dataset: module:name of your own Learner or Flower NumPyClient, "
            "or of a class or function that makes one."
        ),
    ] = None,
    state: Annotated[
        Path | None, typer.Option(help="The folder to resume from; trainer/ by default.")
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Train in every round of a task, then claim the pay. Run it again to resume."""
    if (dataset is None) == (learner is None):
        raise pbftnet.ConfigError("give either --dataset, or --learner for your own code.")
    committee, trainer = pbftnet.load_config(config), unlock(key)
    chosen: object
    if dataset is not None:
        data = load_dataset(dataset)
        module = build_model(model, data.shape, max(classes or 0, data.classes))
        recipe = Recipe(steps, batch_size, learning_rate)
        chosen = Classifier(module, data.train, recipe, seed=trainer.address)
    else:
        named = pbftnet.load_object(str(learner))
        chosen = named() if callable(named) else named

    log = logging.getLogger("pbftnet.learner")
    log.addHandler(_Progress())
    log.setLevel(logging.INFO)
    log.propagate = False
    outcomes, claimed = pbftnet_learner.train(
        task, chosen, key=trainer, bid=bid, config=committee, state=state
    )
    report(
        as_json,
        {"claimed": claimed, "rounds": [outcome._asdict() for outcome in outcomes]},
        f"The task has ended. Claimed {format_amount(claimed)}.",
    )
