"""The paper's figures 3, 4 and 5, side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pbftnet_bench.experiments.results import Round
from pbftnet_learner.verdict import ONE

_KINDS = {0: "honest", 1: "type 1 attackers", 2: "type 2 attackers"}
_KIND_STYLES = {0: "-", 1: "--", 2: ":"}

Runs = Mapping[str, Sequence[Round]]


def plot_runs(runs: Runs, path: Path, types: Mapping[str, int]) -> None:
    """`runs` is by rule, and `types` gives each trainer's attacker type, or 0."""
    figure = Figure(figsize=(14, 4.2), layout="constrained")
    accuracy, detection, scores = (figure.add_subplot(1, 3, place) for place in (1, 2, 3))
    for index, (rule, rounds) in enumerate(runs.items()):
        numbers = range(1, len(rounds) + 1)
        color, label = f"C{index}", rule.replace("$", r"\$")
        accuracy.plot(numbers, [100 * r.accuracy for r in rounds], color=color, label=label)
        # A rule that never judges anyone has no place in the other two figures.
        if len(runs) == 1 or any(round.verdict.flags for round in rounds):
            detection.plot(numbers, list(map(_judged_rightly, rounds)), color=color, label=label)
            for kind, name in _KINDS.items():
                if trainers := [trainer for trainer in types if types[trainer] == kind]:
                    earned = _cumulative_score(rounds, trainers)
                    style = _KIND_STYLES[kind]
                    scores.plot(numbers, earned, style, color=color, label=f"{label}: {name}")
    detection.set_ylim(0, 102)
    _finish(accuracy, "Test accuracy (%)")
    _finish(detection, "Uploads judged rightly (%)")
    _finish(scores, "Cumulative score, mean per user")
    figure.savefig(path, dpi=100)


def _judged_rightly(round: Round) -> float:
    mistakes = round.verdict.flags.keys() ^ set(round.attacked)
    return 100 * (1 - len(mistakes) / max(len(round.verdict.scores), 1))


def _cumulative_score(rounds: Sequence[Round], trainers: Sequence[str]) -> list[float]:
    """The running sum of formula 4, with formula 5's weight on later rounds."""
    count = len(rounds)
    means = np.array([[r.verdict.scores.get(t, 0) for t in trainers] for r in rounds]).mean(axis=1)
    weights = (1 + np.arange(1, count + 1)) / (1 + count)
    return list(np.cumsum(means / ONE * weights / count))


def _finish(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="Round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend(fontsize="small")
