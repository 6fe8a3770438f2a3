"""Every rule against every attack, as the Markdown tables of docs/experiments.md.

python -m pbftnet_bench.experiments.grid FASHION_MNIST_FOLDER
"""

from collections.abc import Iterator
from statistics import fmean
from typing import Annotated

import torch
import typer

from pbftnet_bench.experiments.attacks import ATTACKS
from pbftnet_bench.experiments.cohort import flatten, train_mlps_together, unflatten
from pbftnet_bench.experiments.results import Settings, summarize
from pbftnet_bench.experiments.roster import ROSTER, seed_for, split
from pbftnet_bench.experiments.runner import Experiment, prepare_dataset
from pbftnet_learner.formats.model import read_model
from pbftnet_learner.models import build_model, set_weights
from pbftnet_learner.models.datasets import Dataset
from pbftnet_learner.models.sgd import Recipe, accuracy
from pbftnet_learner.weights import encode_weights

RULES = ("oracle", "robust", "paper", "multi-krum", "nnm-trimmed-mean")
# The robust rule was tuned on seeds 0, 1 and 2.
SEEDS = (10, 11, 12)
ROUNDS = 30


def cell(dataset: Dataset, rule: str, attack: str, dirichlet: float | None) -> str:
    """Accuracy, and the true and false positive rates, as percentages averaged over the seeds."""
    runs = [
        Experiment(Settings(rule=rule, attack=attack, dirichlet=dirichlet, seed=seed), dataset)
        for seed in SEEDS
    ]
    summaries = [summarize(list(run.run(ROUNDS))) for run in runs]
    mean = {key: 100 * fmean(summary[key] for summary in summaries) for key in summaries[0]}
    text = f"{mean['accuracy']:.2f}"
    if rule in ("oracle", "nnm-trimmed-mean"):
        return text
    caught = "–" if attack == "none" else f"{mean['true_positive_rate']:.1f}"
    return f"{text} ({caught}/{mean['false_positive_rate']:.1f})"


def table(dataset: Dataset, dirichlet: float | None) -> Iterator[list[str]]:
    yield ["IID" if dirichlet is None else f"Dirichlet {dirichlet}", *RULES]
    yield ["---"] * (1 + len(RULES))
    # The oracle drops the same six users whatever they do, so one run serves every attack.
    oracle = {name: cell(dataset, "oracle", name, dirichlet) for name in ("none", "paper")}
    for attack in ATTACKS:
        others = [cell(dataset, rule, attack, dirichlet) for rule in RULES[1:]]
        yield [f"`{attack}`", oracle.get(attack, oracle["paper"]), *others]


def accuracy_in_floats(dataset: Dataset, dirichlet: float | None, seed: int) -> float:
    """The oracle's run with no attack, by a plain mean of floats that never become int16."""
    module = build_model("mlp", dataset.shape, dataset.classes, seed)
    shares = split(dataset.train, len(ROSTER), seed, dirichlet)
    for round in range(1, ROUNDS + 1):
        base = read_model(encode_weights(module))
        seeds = [seed_for("train", seed, round, user.number) for user in ROSTER]
        change = train_mlps_together(base, shares, Recipe(), seeds).mean(0)
        set_weights(module, unflatten(base, flatten(base, base.tensors) + change))
    return accuracy(module, dataset.test)


def main(dataset: Annotated[str, typer.Argument(help="Fashion-MNIST's name or folder.")]) -> None:
    torch.set_num_threads(1)
    examples = prepare_dataset(Settings(dataset, downsample=2))
    for dirichlet in (0.5, None):
        for row in table(examples, dirichlet):
            print("|", " | ".join(row), "|", flush=True)
        floats = fmean(accuracy_in_floats(examples, dirichlet, seed) for seed in SEEDS)
        print(f"\nThe oracle with no attack, without int16: {100 * floats:.2f}\n")


if __name__ == "__main__":
    typer.run(main)
