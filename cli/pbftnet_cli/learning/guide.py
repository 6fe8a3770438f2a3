"""`pbftnet task guide`."""

from pathlib import Path
from typing import Annotated

import typer

import pbftnet
import pbftnet_learner
from pbftnet_cli.chain.options import KeyOption, TaskArgument, report, unlock
from pbftnet_cli.learning import learner_options as options
from pbftnet_cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from pbftnet_learner.progress import describe_metrics


def guide(
    task: TaskArgument,
    key: KeyOption,
    dataset: options.DatasetOption = None,
    model: options.ModelOption = "mlp",
    classes: options.ClassesOption = None,
    steps: options.StepsOption = None,
    batch_size: options.BatchSizeOption = None,
    learning_rate: options.LearningRateOption = None,
    learner: options.LearnerOption = None,
    node_config: options.NodeConfigOption = None,
    state: Annotated[
        Path | None, typer.Option(help="The folder to resume from; trainer/ by default.")
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """As the publisher, evaluate each model on your data, and give each round its reference."""
    committee, publisher = pbftnet.load_config(config), unlock(key)
    chosen = options.choose_learner(
        dataset=dataset,
        model=model,
        classes=classes,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        learner=learner,
        node_config=node_config,
        seed=publisher.address,
        validating=True,
    )
    options.show_progress()
    metrics = pbftnet_learner.guide(task, chosen, key=publisher, config=committee, state=state)
    last = (
        [f"After round {max(metrics)}: {describe_metrics(metrics[max(metrics)])}."]
        if metrics
        else []
    )
    rounds = [{"round": round, "metrics": values} for round, values in metrics.items()]
    report(as_json, {"rounds": rounds}, "The task has ended.", *last)
