"""The demo: train with attackers, kill the primary, and read the outcome back from the chain."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pbftnet import Config
from pbftnet_bench.demo.deployment import Deployment, open_deployment
from pbftnet_chain import Task
from pbftnet_learner.model_reader import ModelReader
from pbftnet_learner.rules import builtin_rule
from pbftnet_learner.verdict_file import VerdictFile
from pbftnet_learner.watching import Watch, watch_task
lazy from pbftnet_bench.demo.trainers import DemoTrainers

Tell = Callable[[str], object]
Onlooker = Callable[[Config], AbstractAsyncContextManager[object]]


@dataclass(frozen=True)
class DemoSettings:
    dataset: str
    model: str
    rule: str
    rounds: int
    seed: int
    output: Path


@asynccontextmanager
async def run_demo(
    settings: DemoSettings, tell: Tell, onlooker: Onlooker = nullcontext
) -> AsyncIterator[dict[str, Any]]:
    """Gives the result. The chain, the nodes and `onlooker` run on until the block ends."""
    builtin_rule(settings.rule)
    started, loop = time.monotonic(), asyncio.get_running_loop()
    with ThreadPoolExecutor(os.cpu_count(), "pbftnet-demo") as worker:
        # torch loads while the chain and the nodes start.
        loading = loop.run_in_executor(worker, _load_users, settings)
        async with (
            open_deployment(settings.output, tell) as deployment,
            onlooker(deployment.config),
        ):
            users = await loading
            task = await deployment.publish(
                users.weights,
                users.trainers,
                rounds=settings.rounds,
                budget=users.budget,
                rule=settings.rule,
            )
            tell(
                f"Task {task.address}: {len(users.trainers)} trainers, of whom "
                f"{len(users.attackers)} attack. The committee is not told which."
            )
            # So that round 1 has a reference however the guide and the trainers race.
            await task.expect_reference(deployment.publisher)
            async with watch_task(task) as watch, asyncio.TaskGroup() as group:
                group.create_task(deployment.guide(watch, users.reference, worker))
                training = group.create_task(deployment.train(watch, users.trainers, worker))
                killing = group.create_task(_kill_primary(deployment, watch, tell))
                await _review_rounds(deployment, watch, users, tell)
            reputations = await _final_reputations(deployment, task, users)
            funds, seen = await task.funds(), await deployment.meta.view()
            model = (await task.status()).plain_model
            plot = settings.output / "demo.png"
            await loop.run_in_executor(worker, users.plot, settings.rule, plot)
            yield (
                users.rates()
                | reputations
                | {
                    "chain_view": seen.view,
                    "killed_node": killing.result(),
                    "primary": seen.primary.id,
                    "rounds": len(users.rounds),
                    "paid": funds.paid,
                    "unclaimed": funds.claimable,
                    "claimed": training.result(),
                    "model": model,
                    "plot": str(plot),
                    "seconds": round(time.monotonic() - started, 1),
                }
            )


def _load_users(settings: DemoSettings) -> DemoTrainers:
    return DemoTrainers(settings.dataset, settings.model, settings.seed)


async def _review_rounds(
    deployment: Deployment, watch: Watch, users: DemoTrainers, tell: Tell
) -> None:
    """Every figure comes from the contract's log and the files that it names."""
    task = watch.task
    models = ModelReader(task, deployment.store, deployment.publisher)
    while len(users.rounds) < task.settings.rounds:
        await watch.changed.until(lambda: watch.status.round > len(users.rounds) + 1)
        for settled in (await task.history())[len(users.rounds) :]:
            verdict = (await VerdictFile.fetch(deployment.store, str(settled.verdict))).verdict
            model = await models.read(settled.model, settled.plain_model)
            round = await asyncio.to_thread(users.review, verdict, model)
            caught = len(verdict.flags.keys() & set(round.attacked))
            tell(
                f"Round {settled.round:2} of {task.settings.rounds}: "
                f"accuracy {round.accuracy:6.1%}, "
                f"flagged {caught} of {len(round.attacked)} attackers and "
                f"{len(verdict.flags) - caught} honest, "
                f"paid {settled.spent} wei to {len(verdict.winners)} winners; "
                f"reputation {users.reputation(users.honest):+.2f} honest, "
                f"{users.reputation(users.attackers):+.2f} attackers"
            )


async def _final_reputations(
    deployment: Deployment, task: Task, users: DemoTrainers
) -> dict[str, float]:
    """The means that the meta contract holds with this publisher, once it has counted the task."""
    meta, publisher = deployment.meta, deployment.publisher.address
    while await task.release_time() is None:
        await asyncio.sleep(meta.chain.poll_seconds)
    groups = {"honest_reputation": users.honest, "attackers_reputation": users.attackers}
    return {
        name: fmean([(await meta.reputation(each, publisher)).direct for each in addresses])
        for name, addresses in groups.items()
    }


async def _kill_primary(deployment: Deployment, watch: Watch, tell: Tell) -> int:
    """In the middle round. Returns its id once the chain shows a later view."""
    middle = watch.task.settings.rounds // 2 + 1
    await watch.changed.until(lambda: watch.status.round >= middle)
    latest = max(await deployment.reports(), key=lambda report: report.view)
    primary = deployment.nodes[latest.primary]
    await primary.kill()
    tell(f"Killed the primary, node {latest.primary} (process {primary.pid}), with SIGKILL.")
    while (seen := await deployment.meta.view()).view <= latest.view:
        await asyncio.sleep(2 * watch.poll_seconds)
    tell(f"A quorum has moved the chain to view {seen.view}. Node {seen.primary.id} now leads.")
    return latest.primary
