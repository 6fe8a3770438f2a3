"""`pbftnet task rounds`."""

from collections.abc import Iterator
from typing import Any

from pbftnet_chain import Meta, format_amount, open_store
from pbftnet_cli.chain.options import TaskArgument, report, with_meta
from pbftnet_cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from pbftnet_learner.progress import RoundReport, describe_metrics, read_rounds


def rounds(
    task: TaskArgument, config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False
) -> None:
    """Show each settled round's metrics, scores, payments and reasons. It needs no key."""

    async def read(meta: Meta) -> list[RoundReport]:
        async with open_store(meta.chain.settings, user="reader") as store:
            return await read_rounds(await meta.task(task), store)

    reports = with_meta(config, read)
    lines = [line for each in reports for line in _lines(each)] or ["No round is settled yet."]
    report(as_json, {"rounds": [_as_json(each) for each in reports]}, *lines)


def _lines(round: RoundReport) -> Iterator[str]:
    metrics = f"{describe_metrics(round.metrics)}; " if round.metrics else ""
    yield f"Round {round.round}: {metrics}paid {format_amount(round.spent)}"
    if round.problem:
        yield f"  Nobody has a score: {round.problem}"
        return
    if round.no_reference:
        yield f"  Scored without a reference: {round.no_reference}"
    for trainer, outcome in round.outcomes.items():
        score = "none " if outcome.score is None else f"{outcome.score:+.2f}"
        result = f"{'flagged' if outcome.flagged else 'not bought'}: {outcome.reason}"
        if outcome.payment:
            result = f"paid {format_amount(outcome.payment)}"
        yield f"  {trainer}  score {score}  reputation {round.reputation[trainer]:+.2f}  {result}"


def _as_json(round: RoundReport) -> dict[str, Any]:
    names = ("round", "model", "spent", "metrics", "no_reference", "problem")
    return {name: getattr(round, name) for name in names} | {
        "trainers": [
            {
                "trainer": trainer,
                "score": outcome.score,
                "payment": outcome.payment,
                "flagged": outcome.flagged,
                "reason": outcome.reason,
                "reputation": round.reputation[trainer],
            }
            for trainer, outcome in round.outcomes.items()
        ]
    }
