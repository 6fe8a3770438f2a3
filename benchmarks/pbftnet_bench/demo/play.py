"""The demo: train with attackers, kill the primary, and read the outcome back from the chain."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pbftnet_bench.demo.stage import Stage, open_stage
from pbftnet_learner.formats.verdict import VerdictFile
from pbftnet_learner.rules import builtin_rule
from pbftnet_learner.watching import Watch, watch_task
lazy from pbftnet_bench.demo.cast import Cast

Tell = Callable[[str], object]


@dataclass(frozen=True)
class Script:
    dataset: str
    model: str
    rule: str
    rounds: int
    seed: int
    output: Path


async def play(script: Script, tell: Tell) -> dict[str, Any]:
    builtin_rule(script.rule)
    started, loop = time.monotonic(), asyncio.get_running_loop()
    with ThreadPoolExecutor(os.cpu_count(), "pbftnet-demo") as worker:
        # torch loads while the chain and the nodes start.
        casting = loop.run_in_executor(worker, _assemble_cast, script)
        async with open_stage(script.output, tell) as stage:
            cast = await casting
            task = await stage.publish(
                cast.weights,
                cast.entrants,
                rounds=script.rounds,
                budget=cast.budget,
                rule=script.rule,
            )
            tell(
                f"Task {task.address}: {len(cast.entrants)} trainers, of whom "
                f"{len(cast.attackers)} attack. The committee is not told which."
            )
            async with watch_task(task) as watch, asyncio.TaskGroup() as group:
                training = group.create_task(stage.train(watch, cast.entrants, worker))
                killing = group.create_task(_kill_primary(stage, watch, tell))
                await _review_rounds(stage, watch, cast, tell)
            funds, seen = await task.funds(), await stage.meta.view()
            model = await task.model()
        plot = script.output / "demo.png"
        await loop.run_in_executor(worker, cast.plot, script.rule, plot)
    return cast.rates() | {
        "chain_view": seen.view,
        "killed_node": killing.result(),
        "primary": seen.primary.id,
        "rounds": len(cast.rounds),
        "paid": funds.paid,
        "unclaimed": funds.claimable,
        "claimed": training.result(),
        "model": model,
        "plot": str(plot),
        "seconds": round(time.monotonic() - started, 1),
    }


def _assemble_cast(script: Script) -> Cast:

    return Cast(script.dataset, script.model, script.seed)


async def _review_rounds(stage: Stage, watch: Watch, cast: Cast, tell: Tell) -> None:
    """Every figure comes from the contract's log and the files that it names."""
    task = watch.task
    while len(cast.rounds) < task.settings.rounds:
        await watch.changed.until(lambda: watch.status.round > len(cast.rounds) + 1)
        for settled in (await task.history())[len(cast.rounds) :]:
            verdict = (await VerdictFile.fetch(stage.store, str(settled.verdict))).verdict
            model = await stage.store.get(settled.model)
            round = await asyncio.to_thread(cast.review, verdict, model)
            caught = len(verdict.flags.keys() & set(round.attacked))
            tell(
                f"Round {settled.round:2} of {task.settings.rounds}: "
                f"accuracy {round.accuracy:6.1%}, "
                f"flagged {caught} of {len(round.attacked)} attackers and "
                f"{len(verdict.flags) - caught} honest, "
                f"paid {settled.spent} wei to {len(verdict.winners)} winners"
            )


async def _kill_primary(stage: Stage, watch: Watch, tell: Tell) -> int:
    """In the middle round. Returns its id once the chain shows a later view."""
    middle = watch.task.settings.rounds // 2 + 1
    await watch.changed.until(lambda: watch.status.round >= middle)
    latest = max(await stage.reports(), key=lambda report: report.view)
    primary = stage.nodes[latest.primary]
    await primary.kill()
    tell(f"Killed the primary, node {latest.primary} (process {primary.pid}), with SIGKILL.")
    while (seen := await stage.meta.view()).view <= latest.view:
        await asyncio.sleep(2 * watch.poll_seconds)
    tell(f"A quorum has moved the chain to view {seen.view}. Node {seen.primary.id} now leads.")
    return latest.primary
