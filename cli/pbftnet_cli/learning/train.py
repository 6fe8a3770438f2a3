"""`pbftnet train`."""

from pathlib import Path
from typing import Annotated

import typer

import pbftnet
import pbftnet_learner
from pbftnet_chain import format_amount
from pbftnet_cli.chain.options import KeyOption, TaskArgument, report, unlock
from pbftnet_cli.learning import learner_options as options
from pbftnet_cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption


def train(
    task: TaskArgument,
    key: KeyOption,
    bid: Annotated[str, typer.Option(help='The price of each update: wei, or such as "2 gwei".')],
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
    """Train in every round of a task, then claim the pay. Run it again to resume."""
    committee, trainer = pbftnet.load_config(config), unlock(key)
    chosen = options.choose_learner(
        dataset=dataset,
        model=model,
        classes=classes,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        learner=learner,
        node_config=node_config,
        seed=trainer.address,
    )
    options.show_progress()
    outcomes, claimed = pbftnet_learner.train(
        task, chosen, key=trainer, bid=bid, config=committee, state=state
    )
    report(
        as_json,
        {"claimed": claimed, "rounds": [outcome._asdict() for outcome in outcomes]},
        f"The task has ended. Claimed {format_amount(claimed)}.",
    )
