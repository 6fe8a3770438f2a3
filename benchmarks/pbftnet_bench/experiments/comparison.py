"""One experiment for each of several rules, with the files that they leave."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import msgspec

from pbftnet_bench.experiments.results import Round, Settings, summarize
from pbftnet_bench.experiments.roster import roster
from pbftnet_bench.experiments.runner import Experiment, prepare_dataset
lazy from pbftnet_bench.experiments.plots import plot_runs


def compare(
    settings: Settings, rules: Sequence[str], rounds: int, folder: Path | None
) -> Iterator[tuple[str, Round]]:
    """Yield each rule's rounds. `folder` gets progress to resume from, verdicts and the plot."""
    dataset = prepare_dataset(settings)
    # All are set up first, so that a misspelt rule shows before hours of training.
    experiments = {
        rule: Experiment(msgspec.structs.replace(settings, rule=rule), dataset) for rule in rules
    }
    runs: dict[str, list[Round]] = {rule: [] for rule in rules}
    for rule, experiment in experiments.items():
        checkpoint = folder / f"{quote(rule, safe='')}.progress" if folder else None
        for played in experiment.run(rounds, checkpoint):
            runs[rule].append(played)
            yield rule, played
    if folder:
        _report(settings, runs, folder)


def _report(settings: Settings, runs: dict[str, list[Round]], folder: Path) -> None:
    results = {rule: {**summarize(rounds), "rounds": rounds} for rule, rounds in runs.items()}
    (folder / "results.json").write_text(json.dumps(msgspec.to_builtins(results), indent=1))
    users = roster(settings.users, 0 if settings.attack == "none" else settings.attackers)
    types = {user.name: user.attacker_type for user in users}
    plot_runs(runs, folder / "figures.png", types)
