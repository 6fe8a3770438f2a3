"""A publisher's guide: it evaluates each model on validation data, and makes the reference.

The reference is the update that a little training on that data gives. The committee pays trainers
by how much their updates share of it.
"""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

import pbftnet
from pbftnet_chain import (
    ChainKey,
    FileUnavailable,
    Phase,
    Refusal,
    Reverted,
    RoundStatus,
    retry_forever,
)
from pbftnet_learner.formats.container import BadFile
from pbftnet_learner.formats.sealed import REFERENCE
from pbftnet_learner.progress import describe_metrics
from pbftnet_learner.trainer.adapting import as_learner
from pbftnet_learner.trainer.blocking import run_blocking
from pbftnet_learner.trainer.learners import Metrics
from pbftnet_learner.trainer.participant import (
    OUTAGES,
    RECHECK_POLLS,
    Participant,
    PathLike,
    open_participant,
)
from pbftnet_learner.watching import log

type OnMetrics = Callable[[int, Metrics], object]
type MetricsByRound = dict[int, dict[str, float]]

_OLD_MODEL_PATIENCE_S = 10.0


class Guide:
    def __init__(self, participant: Participant, on_metrics: OnMetrics | None = None) -> None:
        if participant.key.address != participant.task.publisher:
            raise pbftnet.ConfigError(
                f"only this task's publisher, {participant.task.publisher}, can guide it, and "
                f"this key is {participant.key.address}'s."
            )
        self._participant = participant
        self._watch = participant.watch
        self._task = participant.task
        self._key = participant.key
        self._on_metrics = on_metrics
        self._told: set[int] = set()
        self._skipped = 0

    async def run(self) -> MetricsByRound:
        """Until the task has ended and every model is evaluated."""
        while True:
            status = await retry_forever(self._take_step, "guiding", OUTAGES, log=log)
            if status.phase is Phase.ENDED:
                break
            await self._watch.moved_on(status, RECHECK_POLLS * self._watch.poll_seconds)
        metrics = await retry_forever(self._evaluate_the_rest, "evaluating", OUTAGES, log=log)
        await self._participant.finish()
        return metrics

    async def _take_step(self) -> RoundStatus:
        status = self._watch.status
        entry = self._participant.entry_for(status)
        if status.phase is Phase.ENDED or self._skipped == status.round:
            return status
        if status.phase is not Phase.CLOSED:
            if status.reference is None:
                await self._upload(status)
        elif entry is not None and entry.cid == status.reference:
            await self._participant.publish(entry)
        else:
            log.warning("round %d closed without this guide's reference", status.round)
            if status.round < status.last_round:
                await self._task.expect_reference(self._key, confirm=False)
            self._skipped = status.round
        return status

    async def _upload(self, status: RoundStatus) -> None:
        participant = self._participant
        base = await participant.open_model(status.model, status.plain_model)
        if not status.awaits_reference:
            await self._task.expect_reference(self._key, confirm=False)
        metrics = self._tell(status.round - 1, await participant.evaluate(base, status.round))
        try:
            entry = participant.entry_for(status) or await participant.make_update(status, base)
        except BadFile as error:
            if participant.entry is None:
                raise
            # It has worked before, so it may again: a model can fit the validation data exactly.
            log.warning("round %d goes without a reference: %s", status.round, error)
            self._skipped = status.round
            return
        try:
            await self._task.upload_reference(self._key, status.round, entry.cid, metrics)
        except Reverted as refusal:
            if refusal.reason not in (Refusal.ALREADY_UPLOADED, Refusal.UPLOADS_NOT_OPEN):
                raise

    async def _evaluate_the_rest(self) -> MetricsByRound:
        """The final model, and those of the rounds that went without a reference."""
        settings, known = self._task.settings, await self._task.metrics()
        models = [(settings.initial_model, settings.plain_model)]
        models += [(settled.model, settled.plain_model) for settled in await self._task.history()]
        for round in sorted(set(range(len(models))) - known.keys(), reverse=True):
            try:
                model = await self._participant.open_model(
                    *models[round], timeout=_OLD_MODEL_PATIENCE_S
                )
            except FileUnavailable as error:
                log.warning("the model after round %d is not evaluated: %s", round, error)
                continue
            if not (metrics := await self._participant.evaluate(model, round + 1)):
                break
            await self._task.report_metrics(self._key, round, self._tell(round, metrics))
        return dict(sorted((await self._task.metrics()).items()))

    def _tell(self, round: int, metrics: Metrics) -> Metrics:
        if metrics and round not in self._told:
            self._told.add(round)
            if self._on_metrics is None:
                log.info("after round %d: %s", round, describe_metrics(metrics))
            else:
                self._on_metrics(round, metrics)
        return metrics


async def guide_async(
    task: str,
    learner: object,
    *,
    key: ChainKey | PathLike,
    config: pbftnet.Config | PathLike = "pbftnet.toml",
    state: PathLike | None = None,
    on_metrics: OnMetrics | None = None,
    executor: Executor | None = None,
) -> MetricsByRound:
    """Guide `task` as its publisher until it ends. `learner` holds the validation data.

    Gives the metrics of the model after each round, where round 0 is the initial model.
    `on_metrics(round, metrics)` gets them as they come. The rest is as in `train_async`.
    """
    async with open_participant(
        task,
        as_learner(learner),
        key=key,
        config=config,
        state=state,
        executor=executor,
        author=REFERENCE,
    ) as participant:
        return await Guide(participant, on_metrics).run()


def guide(
    task: str,
    learner: object,
    *,
    key: ChainKey | PathLike,
    config: pbftnet.Config | PathLike = "pbftnet.toml",
    state: PathLike | None = None,
    on_metrics: OnMetrics | None = None,
) -> MetricsByRound:
    """As `guide_async`. The learner runs in this thread, and the network in another."""
    work = partial(
        guide_async, task, learner, key=key, config=config, state=state, on_metrics=on_metrics
    )
    return run_blocking(lambda executor: work(executor=executor))
