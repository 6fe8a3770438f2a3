"""`pbftnet experiment`: scoring rules against an attack, without the network."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from rich.table import Table

from pbftnet_bench.experiments.attacks import ATTACKS
from pbftnet_bench.experiments.baselines import BASELINES
from pbftnet_bench.experiments.comparison import compare
from pbftnet_bench.experiments.results import Round, Settings, summarize
from pbftnet_learner.models.sgd import Recipe
from pbftnet_learner.rules import RULES

DEFAULT = Settings()
RULE_HELP = f"{', '.join([*RULES, *BASELINES])} or module:Class. Repeat it to compare several."


def experiment(
    dataset: Annotated[
        str, typer.Option(help="digits, a torchvision name, an .npz file or a folder.")
    ] = DEFAULT.dataset,
    model: Annotated[str, typer.Option(help="mlp or wrn-DEPTH-WIDTH.")] = DEFAULT.model,
    rule: Annotated[list[str] | None, typer.Option(help=RULE_HELP, show_default="robust")] = None,
    attack: Annotated[
        str, typer.Option(help=f"{', '.join(ATTACKS)} or module:function.")
    ] = DEFAULT.attack,
    dirichlet: Annotated[
        float | None, typer.Option(metavar="ALPHA", help="Skew the users' classes. Default: IID.")
    ] = None,
    users: Annotated[int, typer.Option(help="How many of the paper's take part.")] = DEFAULT.users,
    attackers: Annotated[int, typer.Option(help="How many of them attack.")] = DEFAULT.attackers,
    reference: Annotated[
        int, typer.Option(min=0, metavar="EXAMPLES", help="Keep these for a publisher's reference.")
    ] = DEFAULT.reference,
    listed: Annotated[
        bool, typer.Option("--listed", help="Weigh the users by their numbers of examples.")
    ] = DEFAULT.listed,
    rounds: Annotated[int, typer.Option(min=1)] = 30,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = DEFAULT.seed,
    budget: Annotated[int, typer.Option(min=0, help="For each round.")] = DEFAULT.budget,
    steps: Annotated[int, typer.Option(help="Of SGD, in a round.")] = DEFAULT.recipe.steps,
    batch_size: int = DEFAULT.recipe.batch_size,
    learning_rate: float = DEFAULT.recipe.learning_rate,
    momentum: float = DEFAULT.recipe.momentum,
    downsample: Annotated[int, typer.Option(min=1, help="Shrink images by this factor.")] = 1,
    out: Annotated[
        Path | None,
        typer.Option(help="Keep progress and plots in this folder, and resume from it."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the rates as JSON.")] = False,
) -> None:
    """Run the paper's users through the committee's own scoring, selection and aggregation."""
    settings = Settings(
        dataset=dataset,
        model=model,
        attack=attack,
        dirichlet=dirichlet,
        seed=seed,
        downsample=downsample,
        budget=budget,
        recipe=Recipe(steps, batch_size, learning_rate, momentum),
        users=users,
        attackers=attackers,
        reference=reference,
        listed=listed,
    )
    runs: dict[str, list[Round]] = {name: [] for name in rule or [DEFAULT.rule]}
    progress = Console(stderr=True)
    for name, played in track(
        compare(settings, list(runs), rounds, out),
        total=rounds * len(runs),
        console=progress,
        transient=True,
        disable=not progress.is_terminal,
    ):
        runs[name].append(played)
        verdict = played.verdict
        progress.out(
            f"{name} round {verdict.round}/{rounds}: accuracy {played.accuracy:.1%}, "
            f"{len(verdict.flags)} flagged, {len(verdict.payments)} paid",
            highlight=False,
        )

    summaries = {name: summarize(played_rounds) for name, played_rounds in runs.items()}
    if as_json:
        print(json.dumps(summaries if len(summaries) > 1 else summaries[name]))
        return
    table = Table("Rule", "Accuracy", "Attacks flagged", "Honest flagged", "Pay to attackers")
    for name, summary in summaries.items():
        table.add_row(escape(name), *(f"{value:.1%}" for value in summary.values()))
    Console().print(table)
