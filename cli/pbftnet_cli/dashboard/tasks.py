"""One task's part of the page. Amounts go as text, since JavaScript would round them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from pbftnet_chain import Funds, RoundState, Task, format_amount
from pbftnet_learner import Outcome, RoundReport

STRIP_ROUNDS = 20
"""How many rounds' scores stand side by side."""
_MOST_METRICS = 6
_MOST_REPUTATION_POINTS = 100


class TaskRecord(NamedTuple):
    task: Task
    state: RoundState
    funds: Funds
    metrics: dict[int, dict[str, float]]
    rounds: list[RoundReport]
    store_error: str | None


def describe_task(record: TaskRecord, round: int | None) -> dict[str, Any]:
    """With the trainers as of `round`, or of the last settled one."""
    task, state, rounds = record.task, record.state, record.rounds
    return {
        "publisher": task.publisher,
        "rule": task.settings.rule,
        "status": {
            "phase": state.phase.name.lower(),
            "round": state.round,
            "last_round": state.last_round,
            "uploads": state.upload_count,
        },
        "budget": format_amount(task.settings.budget),
        "paid": format_amount(record.funds.paid + record.funds.claimable),
        "store_error": record.store_error,
        "settled": len(rounds),
        "metrics": describe_metrics(record.metrics),
        "reputations": _reputations(rounds),
    } | describe_round(rounds, round, state.roster)


def describe_metrics(metrics: dict[int, dict[str, float]]) -> list[dict[str, Any]]:
    """A publisher can use new names in every round, so only the most used are drawn."""
    rounds = sorted(metrics)
    uses = Counter(name for round in rounds for name in metrics[round])
    return [
        {"name": name, "points": [(r, metrics[r][name]) for r in rounds if name in metrics[r]]}
        for name, _ in uses.most_common(_MOST_METRICS)
    ]


def describe_round(
    rounds: Sequence[RoundReport], round: int | None, roster: Sequence[str]
) -> dict[str, Any]:
    if not rounds:
        return {"round": None, "trainers": [_trainer(each, [], []) for each in sorted(roster)]}
    round = len(rounds) if round is None else min(max(round, 1), len(rounds))
    shown = rounds[round - 1]
    # Strips are counted back from the last round, so that one stays put as its rounds are chosen.
    end = round + (len(rounds) - round) % STRIP_ROUNDS
    strip = rounds[max(0, end - STRIP_ROUNDS) : end]
    return {
        "round": {
            "number": round,
            "spent": format_amount(shown.spent),
            "problem": shown.problem,
            "no_reference": shown.no_reference,
            "strip": [each.round for each in strip],
        },
        "trainers": [
            _trainer(each, rounds[:round], strip) for each in sorted({*shown.reputation, *roster})
        ],
    }


def _trainer(
    address: str, so_far: Sequence[RoundReport], strip: Sequence[RoundReport]
) -> dict[str, Any]:
    earned = sum(each.outcomes[address].payment for each in so_far if address in each.outcomes)
    return {
        "address": address,
        "earned": format_amount(earned),
        "reputation": so_far[-1].reputation.get(address, 0.0) if so_far else 0.0,
        "outcomes": [_outcome(each.outcomes.get(address)) for each in strip],
    }


def _outcome(outcome: Outcome | None) -> dict[str, Any] | None:
    if outcome is None:
        return None
    if outcome.payment:
        return {"score": outcome.score, "result": "paid", "detail": format_amount(outcome.payment)}
    result = "flagged" if outcome.flagged else "not bought"
    return {"score": outcome.score, "result": result, "detail": outcome.reason}


def _reputations(rounds: Sequence[RoundReport]) -> dict[str, Any]:
    stride = math.ceil(len(rounds) / _MOST_REPUTATION_POINTS) or 1
    drawn = rounds[::-stride][::-1]
    return {
        "rounds": [0, *(each.round for each in drawn)],
        "trainers": {
            trainer: [0, *(round(each.reputation[trainer], 3) for each in drawn)]
            for trainer in (rounds[-1].reputation if rounds else ())
        },
    }
