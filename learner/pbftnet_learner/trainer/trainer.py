"""A trainer's way through a task: join, train, bid, publish, read the verdict, claim.

Each step follows from the chain and the journal alone, so a trainer may stop or sleep anywhere.
"""

import asyncio
import logging
import os
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pbftnet
from pbftnet_chain import (
    ChainKey,
    ChainUnavailable,
    FileInvalid,
    FileUnavailable,
    ModelStore,
    Phase,
    Reverted,
    RoundStatus,
    RpcError,
    StoreError,
    Task,
    Unconfirmed,
    cid_of,
    format_amount,
    open_meta,
    open_store,
    parse_amount,
)
from pbftnet_learner.formats.container import BadFile, quoted
from pbftnet_learner.formats.update import encode_update
from pbftnet_learner.formats.verdict import VerdictFile
from pbftnet_learner.rules import RULES
from pbftnet_learner.trainer.adapting import as_learner
from pbftnet_learner.trainer.journal import Entry, Journal, open_journal
from pbftnet_learner.trainer.learners import Assignment, Learner
from pbftnet_learner.verdict import Outcome
from pbftnet_learner.watching import Watch, log, persevere, watch_task
from pbftnet_learner.weights import read_base

PathLike = str | os.PathLike[str]

_OUTAGES = (ChainUnavailable, RpcError, Unconfirmed, StoreError)
_OVERTAKEN = {
    "already uploaded",
    "no round is left to join",
    "not on this round's roster",
    "the roster is full",
    "uploads for that round are not open",
}
# A reorg can drop a transaction without changing the phase.
_RECHECK_POLLS = 300
_VERDICT_PATIENCE_S = 10.0
_SHORTEST_WINDOW_S = 60


class Earnings(NamedTuple):
    outcomes: list[Outcome]
    """Those that this run has read, oldest first."""
    claimed: int
    """Wei."""


class Trainer:
    """Many may share one `watch`. The learner is only ever called through `executor`."""

    def __init__(
        self,
        watch: Watch,
        store: ModelStore,
        journal: Journal,
        learner: Learner,
        *,
        key: ChainKey,
        bid: int,
        executor: Executor | None = None,
        on_outcome: Callable[[Outcome], object] | None = None,
    ) -> None:
        _check_terms(watch.task, bid)
        self._watch = watch
        self._task = watch.task
        self._store = store
        self._journal = journal
        self._learner = learner
        self._key = key
        self._bid = bid
        self._executor = executor
        self._on_outcome = on_outcome
        self._entry: Entry | None = None
        self._published: str | None = None
        self._read_up_to = 0
        self._outcomes: list[Outcome] = []

    async def run(self) -> Earnings:
        """Until the task has ended and the pay is claimed."""
        self._entry = await asyncio.to_thread(self._journal.read)
        if self._entry is not None:
            await self._call(partial(self._learner.load, self._entry.learner))
        while True:
            status = await persevere(self._take_step, "training", _OUTAGES)
            if status.phase is Phase.ENDED:
                break
            await self._watch.moved_on(status, _RECHECK_POLLS * self._watch.poll_seconds)
        claimed = await persevere(partial(self._task.claim, self._key), "claiming", _OUTAGES)
        await persevere(self._release, "releasing the last update", _OUTAGES)
        return Earnings(self._outcomes, claimed)

    async def _take_step(self) -> RoundStatus:
        status, entry = self._watch.status, self._entry
        if entry is not None and entry.round < status.round:
            await self._read_verdict(entry.round, status)
        elif entry is not None and (entry.round, Phase.CLOSED) == (status.round, status.phase):
            await self._publish(entry)
        if status.phase is Phase.ENDED:
            return status
        account = await self._task.account(self._key.address)
        is_due = account.since <= status.round and account.last_upload < status.round
        try:
            if account.since == 0:
                await self._join(status)
            elif status.phase is Phase.UPLOADING and is_due:
                await self._upload(status)
        except Reverted as refusal:
            if refusal.reason not in _OVERTAKEN:
                raise self._explained(refusal) from None
            log.warning("round %d: %s", status.round, refusal)
        return status

    async def _join(self, status: RoundStatus) -> None:
        if status.phase is Phase.WAITING or status.round < status.last_round:
            await self._task.join(self._key)
            log.info("%s has joined task %s", self._key.address, self._task.address)

    async def _upload(self, status: RoundStatus) -> None:
        entry = self._entry
        if entry is None or (entry.round, entry.base) != (status.round, status.model):
            try:
                model = await self._store.get(status.model)
            except FileInvalid as error:
                raise BadFile(f"the task's model cannot be used: {error}") from None
            entry = await self._call(partial(self._train, status, model))
            await self._release()
            # On disk before the bid: a trainer who cannot publish what it bid on is flagged.
            await asyncio.to_thread(self._journal.write, entry)
            self._entry = entry
        await self._task.upload(self._key, entry.round, entry.cid, self._bid)
        log.info("round %d: bid on an update; stay until it is published", entry.round)

    def _train(self, status: RoundStatus, model: bytes) -> Entry:
        base, round = read_base(model), status.round
        assignment = Assignment.of(base, round, status.last_round, self._task.settings.extra)
        trained = self._learner.fit(assignment)
        author = self._key.address
        update = encode_update(base, trained, author=author, task=status.task, round=round)
        return Entry(round, status.model, cid_of(update), update, self._learner.save())

    async def _publish(self, entry: Entry) -> None:
        if self._published == entry.cid:
            return
        # An update whose bid came too late is nobody's business.
        if (await self._task.account(self._key.address)).last_upload == entry.round:
            await self._store.put(entry.update)
            self._published = entry.cid
            log.info("round %d: published the update", entry.round)

    async def _release(self) -> None:
        if self._entry is not None:
            await self._store.release(self._entry.cid)

    async def _read_verdict(self, round: int, status: RoundStatus) -> None:
        if round <= self._read_up_to:
            return
        cid = status.verdict
        if round < status.round - 1:
            cid = next((s.verdict for s in await self._task.history() if s.round == round), None)
        try:
            file = cid and await VerdictFile.fetch(self._store, cid, timeout=_VERDICT_PATIENCE_S)
        except (FileUnavailable, FileInvalid, BadFile) as error:
            log.warning("round %d: cannot read the verdict: %s", round, error)
            file = None
        self._read_up_to = round
        if file and (outcome := file.outcome(self._key.address)):
            self._outcomes.append(outcome)
            if self._on_outcome is None:
                log.log(logging.WARNING if outcome.flagged else logging.INFO, "%s", outcome)
            else:
                self._on_outcome(outcome)

    async def _call[Result](self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, work)

    def _explained(self, refusal: Reverted) -> pbftnet.PbftnetError:
        address = self._key.address
        if refusal.reason == "not an admitted trainer":
            return pbftnet.ConfigError(
                f"{address} is not an admitted trainer. "
                f"Ask the operators to run `pbftnet admit trainer {address}`."
            )
        if refusal.reason == "reputation below the threshold":
            return pbftnet.ConfigError(
                f"this task asks for a reputation of {self._task.settings.reputation_threshold:g}, "
                f"which {address} lacks. See `pbftnet reputation`."
            )
        return refusal


async def train_async(
    task: str,
    learner: object,
    *,
    key: ChainKey | PathLike,
    bid: int | str,
    config: pbftnet.Config | PathLike = "pbftnet.toml",
    state: PathLike | None = None,
    on_outcome: Callable[[Outcome], object] | None = None,
    executor: Executor | None = None,
) -> Earnings:
    """Take part in `task` until it ends, then claim the pay.

    `learner` is a `Learner` or a Flower `NumPyClient`, and runs in a thread of `executor`. `bid`
    is the price of each update, in wei or as text such as "2 gwei". `state` is the folder from
    which a restart resumes; by default, `trainer/` beside the committee file.
    """
    chosen, price = as_learner(learner), _price(bid)
    config = config if isinstance(config, pbftnet.Config) else pbftnet.load_config(config)
    key = key if isinstance(key, ChainKey) else await asyncio.to_thread(ChainKey.load, key)
    folder = config.folder / "trainer" if state is None else Path(state)
    async with open_meta(config) as meta, open_store(config, user=key.address) as store:
        await meta.check()
        async with watch_task(await meta.task(task)) as watch:
            with open_journal(folder, watch.task.address, key.address) as journal:
                return await Trainer(
                    watch,
                    store,
                    journal,
                    chosen,
                    key=key,
                    bid=price,
                    executor=executor,
                    on_outcome=on_outcome,
                ).run()


def _check_terms(task: Task, bid: int) -> None:
    """Stay out of a task whose terms take an honest trainer's work or its reputation."""
    settings = task.settings
    if not 1 <= bid <= settings.bid_cap:
        cap = format_amount(settings.bid_cap)
        raise pbftnet.ConfigError(f"this task takes bids from 1 wei to {cap}.")
    if settings.rule not in RULES:
        raise pbftnet.ConfigError(
            f"this task names the unknown rule {quoted(settings.rule)}, so it would pay nobody."
        )
    if settings.publish_seconds < _SHORTEST_WINDOW_S and not task.contract.chain.is_devnet:
        raise pbftnet.ConfigError(
            f"this task leaves {settings.publish_seconds} s to publish an update, and a late one "
            f"costs reputation. Ask its publisher for at least {_SHORTEST_WINDOW_S} s."
        )


def _price(bid: int | str) -> int:
    try:
        return parse_amount(bid)
    except ValueError as error:
        raise pbftnet.ConfigError(f"the bid is wrong: {error}") from None
