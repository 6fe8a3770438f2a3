"""The Markdown tables of docs/reference/experiments.md.

python -m pbftnet_bench.experiments.grid FASHION_MNIST [--table NAME]
"""

from collections.abc import Callable, Iterator, Sequence
from copy import replace
from enum import StrEnum
from statistics import fmean
from typing import Annotated

import torch
import typer

from pbftnet_bench.experiments.attacks import ATTACKS
from pbftnet_bench.experiments.cases import CASES, REFERENCE_EXAMPLES, Federation
from pbftnet_bench.experiments.results import Settings, summarize
from pbftnet_bench.experiments.roster import roster
from pbftnet_bench.experiments.runner import Experiment, prepare_dataset
from pbftnet_bench.experiments.sites import quality
from pbftnet_chain import reputation_of
from pbftnet_learner import Rehearsal
from pbftnet_learner.formats.model import read_model
from pbftnet_learner.models import build_model
from pbftnet_learner.models.datasets import Dataset
from pbftnet_learner.verdict import ONE

# The robust rule was tuned on seeds 0 to 12. The other rules have nothing to tune.
SEEDS, OTHER_RULES_SEEDS = (30, 31, 32), (10, 11, 12)
ROUNDS = 30

type Rows = Iterator[Sequence[str]]


class Table(StrEnum):
    SITES = "sites"
    GUIDED = "guided"
    UNGUIDED = "unguided"
    OTHER_RULES = "other-rules"


def measure(dataset: Dataset, settings: Settings, seeds: Sequence[int]) -> dict[str, float]:
    """The rates in percent as means over the seeds, and the lowest honest reputation in any."""
    attackers = 0 if settings.attack == "none" else settings.attackers
    honest = [user.name for user in roster(settings.users, attackers) if not user.attacker_type]
    module = build_model(settings.model, dataset.shape, dataset.classes)
    summaries, reputations = [], []
    for seed in seeds:
        # Only the last model is tested, which saves a quarter of the time.
        run = Experiment(replace(settings, seed=seed), replace(dataset, test=dataset.test[:1]))
        rounds = list(run.run(ROUNDS))
        accuracy = quality(module, read_model(run.progress.model).tensors, dataset.test)
        summaries.append(summarize(rounds) | {"accuracy": accuracy / 100})
        reputations += [reputation_of(r.verdict.scores[n] / ONE for r in rounds) for n in honest]
    means = {key: 100 * fmean(summary[key] for summary in summaries) for key in summaries[0]}
    return means | {"reputation": min(reputations)}


def attacks(
    dataset: Dataset, columns: dict[str, Settings], cell: str, seeds: Sequence[int] = SEEDS
) -> Rows:
    """A row for each attack, under two for the oracle, which ignores what attackers do."""
    yield ["Attack", *columns]
    yield ["---"] * (1 + len(columns))
    for attack, label in (("none", "FedAvg of all"), ("zero", "FedAvg of the honest")):
        oracles = (replace(each, rule="oracle", attack=attack) for each in columns.values())
        yield [label, *(f"{measure(dataset, each, seeds)['accuracy']:.2f}" for each in oracles)]
    lowest = [1.0] * len(columns)
    for attack in ATTACKS:
        found = [measure(dataset, replace(each, attack=attack), seeds) for each in columns.values()]
        lowest = [min(low, each["reputation"]) for low, each in zip(lowest, found, strict=True)]
        yield [f"`{attack}`", *map(cell.format_map, found)]
    yield ["Lowest honest reputation", *(f"{each:.2f}" for each in lowest)]


def sites(dataset: Dataset) -> Rows:
    figures = ("pay", "bought", "reputation")
    yield ["Sites", "FedAvg", "With both", *figures, "With neither", *figures]
    yield ["---"] * 10
    for name, case in CASES.items():
        federations = [case(dataset, seed) for seed in SEEDS]
        fedavg = fmean(each.quality(each.run_honest()) for each in federations)
        row = [name, f"{fedavg:.1f}"]
        for guided in (True, False):
            row += _describe([(each, each.run(guided=guided)) for each in federations])
        yield row


def _describe(runs: Sequence[tuple[Federation, Rehearsal]]) -> list[str]:
    """Quality, the attackers' pay, and the least bought and least reputed honest sites."""

    def mean(figure: Callable[[Federation, Rehearsal], float]) -> float:
        return fmean(figure(*run) for run in runs)

    def attackers_pay(sites: Federation, result: Rehearsal) -> float:
        pay = {name: sum(o.payment for o in each) for name, each in result.outcomes.items()}
        return sum(pay[name] for name in sites.attackers) / sum(pay.values())

    def least_bought(sites: Federation, result: Rehearsal) -> float:
        return min(fmean(o.payment > 0 for o in result.outcomes[name]) for name in sites.honest)

    score = f"{mean(Federation.quality):.1f}"
    if runs[0][0].triggered:
        score += f" (backdoor {mean(lambda f, result: f.quality(result, f.triggered)):.0f})"
    pay = f"{mean(attackers_pay):.1%}" if runs[0][0].attackers else ""
    reputation = min(result.reputation[name] for sites, result in runs for name in sites.honest)
    return [score, pay, f"{mean(least_bought):.0%}", f"{reputation:.2f}"]


def rows(table: Table, dataset: Dataset) -> Rows:
    splits = {"Dirichlet 0.5": Settings(dirichlet=0.5), "IID": Settings()}
    flagged = "{true_positive_rate:.0f}/{false_positive_rate:.1f}"
    cell = f"{{accuracy:.2f}} ({flagged}, {{paid_to_attackers:.1f}})"
    match table:
        case Table.SITES:
            return sites(dataset)
        case Table.UNGUIDED:
            return attacks(dataset, splits, cell)
        case Table.GUIDED:
            columns = {
                f"6 of {users}, {name}": replace(
                    settings, users=users, reference=REFERENCE_EXAMPLES, listed=True
                )
                for users in (20, 10)
                for name, settings in splits.items()
            }
            return attacks(dataset, columns, cell)
        case Table.OTHER_RULES:
            columns = {
                f"`{rule}`, {name}": replace(settings, rule=rule)
                for name, settings in splits.items()
                for rule in ("paper", "multi-krum", "nnm-trimmed-mean")
            }
            return attacks(dataset, columns, f"{{accuracy:.2f}} ({flagged})", OTHER_RULES_SEEDS)


def main(
    dataset: Annotated[str, typer.Argument(help="Fashion-MNIST's name or folder.")],
    table: Annotated[list[Table] | None, typer.Option(help="Default: all of them.")] = None,
) -> None:
    torch.set_num_threads(1)
    examples = prepare_dataset(Settings(dataset, downsample=2))
    for each in table or Table:
        for row in rows(each, examples):
            print("|", " | ".join(row), "|", flush=True)
        print()


if __name__ == "__main__":
    typer.run(main)
