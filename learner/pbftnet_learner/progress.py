"""A task's settled rounds as data, read from the chain and the public verdicts. It needs no key."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from pbftnet_chain import (
    FileInvalid,
    FileUnavailable,
    ModelStore,
    SettledRound,
    Task,
    running_reputation,
)
from pbftnet_learner.formats.container import BadFile
from pbftnet_learner.formats.sealed import REFERENCE
from pbftnet_learner.verdict import Outcome
from pbftnet_learner.verdict_file import VerdictFile

_MOST_DOWNLOADS = 32


@dataclass(frozen=True)
class RoundReport:
    """One settled round. Its texts and the metrics' names may be a stranger's."""

    round: int
    model: str
    """The CID of the plain model after it."""
    spent: int
    """Wei."""
    metrics: dict[str, float]
    """What the publisher's guide measured of that model; empty until it has."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    """Each uploader's score, payment and reason."""
    reputation: dict[str, float] = field(default_factory=dict)
    """What this task alone gives each trainer so far, from −1 to 1."""
    no_reference: str | None = None
    """Why the publisher's reference played no part."""
    problem: str | None = None
    """Why nobody has a score: the round was void, or its verdict cannot be read."""


async def read_rounds(task: Task, store: ModelStore, *, timeout: float = 10) -> list[RoundReport]:
    """Oldest first. `timeout` is how many seconds the store may take for a verdict."""
    history, metrics = await task.history(), await task.metrics()
    slots = asyncio.Semaphore(_MOST_DOWNLOADS)

    async def fetch(settled: SettledRound) -> VerdictFile | str:
        if settled.verdict is None:
            return "the settlement names no verdict"
        try:
            async with slots:
                return await VerdictFile.fetch(store, settled.verdict, timeout=timeout)
        except (FileUnavailable, FileInvalid, BadFile) as error:
            return f"the verdict cannot be read: {error}"

    files = await asyncio.gather(*map(fetch, history))
    reports = [
        _report(settled, file, metrics.get(settled.round, {}))
        for settled, file in zip(history, files, strict=True)
    ]
    for trainer in sorted({trainer for report in reports for trainer in report.outcomes}):
        outcomes = [report.outcomes.get(trainer) for report in reports]
        scores = [(outcome and outcome.score) or 0.0 for outcome in outcomes]
        for report, reputation in zip(reports, running_reputation(scores), strict=True):
            report.reputation[trainer] = reputation
    return reports


def _report(
    settled: SettledRound, file: VerdictFile | str, metrics: dict[str, float]
) -> RoundReport:
    basics = settled.round, settled.plain_model, settled.spent, metrics
    if isinstance(file, str):
        return RoundReport(*basics, problem=file)
    return RoundReport(
        *basics,
        outcomes={name: each for name in sorted(file.updates) if (each := file.outcome(name))},
        no_reference=file.excused.get(REFERENCE) or file.verdict.reference or None,
        problem=file.void,
    )


def describe_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
