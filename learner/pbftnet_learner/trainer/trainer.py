"""A trainer's way through a task: enrol, join, train, bid, publish, read the verdict, claim.

Each step follows from the chain and the journal alone, so a trainer may stop or sleep anywhere.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import pbftnet
from pbftnet_chain import (
    ChainKey,
    FileInvalid,
    FileUnavailable,
    Phase,
    Refusal,
    Reverted,
    RoundStatus,
    Task,
    format_amount,
    parse_amount,
    retry_forever,
)
from pbftnet_learner.formats.container import BadFile
from pbftnet_learner.model_reader import KeyPending
from pbftnet_learner.rules import builtin_rule
from pbftnet_learner.trainer.adapting import as_learner
from pbftnet_learner.trainer.blocking import run_blocking
from pbftnet_learner.trainer.participant import (
    OUTAGES,
    RECHECK_POLLS,
    Participant,
    PathLike,
    open_participant,
)
from pbftnet_learner.verdict import Outcome
from pbftnet_learner.verdict_file import VerdictFile
from pbftnet_learner.watching import log

_OVERTAKEN = {
    Refusal.ALREADY_UPLOADED,
    Refusal.NO_ROUND_LEFT,
    Refusal.NOT_ON_THIS_ROSTER,
    Refusal.ROSTER_FULL,
    Refusal.UPLOADS_NOT_OPEN,
}
_LONGEST_KEY_WAIT_POLLS = 30
_WAITS_PER_ENROLMENT = 20
_VERDICT_PATIENCE_S = 10.0
_SHORTEST_WINDOW_S = 60


class Earnings(NamedTuple):
    """What a task gave one trainer."""

    outcomes: list[Outcome]
    """Those that this run has read, oldest first."""
    claimed: int
    """Wei."""


class Trainer:
    def __init__(
        self,
        participant: Participant,
        *,
        bid: int,
        on_outcome: Callable[[Outcome], object] | None = None,
    ) -> None:
        _check_terms(participant.task, bid)
        self._participant = participant
        self._watch = participant.watch
        self._task = participant.task
        self._key = participant.key
        self._bid = bid
        self._on_outcome = on_outcome
        self._key_waits = 0
        self._read_up_to = 0
        self._outcomes: list[Outcome] = []

    async def run(self) -> Earnings:
        """Until the task has ended and the pay is claimed."""
        while True:
            status, polls = await retry_forever(self._take_step, "training", OUTAGES, log=log)
            if status.phase is Phase.ENDED:
                break
            await self._watch.moved_on(status, polls * self._watch.poll_seconds)
        claim = partial(self._task.claim, self._key)
        claimed = await retry_forever(claim, "claiming", OUTAGES, log=log)
        await self._participant.finish()
        return Earnings(self._outcomes, claimed)

    async def _take_step(self) -> tuple[RoundStatus, int]:
        """Gives the status that it acted on, and how many polls may pass before the next step."""
        status, entry = self._watch.status, self._participant.entry
        if entry is not None and entry.round < status.round:
            await self._read_verdict(entry.round, status)
        if status.phase is Phase.ENDED:
            return status, 0
        account = await self._task.account(self._key.address)
        # An update whose bid came too late is nobody's business.
        if (
            entry
            and status.phase is Phase.CLOSED
            and entry.round == account.last_upload == status.round
        ):
            await self._participant.publish(entry)
        is_due = account.since <= status.round and account.last_upload < status.round
        try:
            if account.since == 0 and (status.round < status.last_round or not status.upload_count):
                await self._join(status)
                return status, 1
            if account.since and status.phase is Phase.UPLOADING and is_due:
                await self._upload(status)
        except KeyPending:
            self._key_waits += 1
            if self._key_waits == 1:
                log.info("waiting for the committee to hand over the key to the task's models")
            return status, min(2 * self._key_waits, _LONGEST_KEY_WAIT_POLLS)
        except Reverted as refusal:
            if refusal.reason not in _OVERTAKEN:
                raise self._explained(refusal) from None
            log.warning("round %d: %s", status.round, refusal)
        return status, RECHECK_POLLS

    async def _join(self, status: RoundStatus) -> None:
        """Only once the learner has taken the model, since rounds wait for all who have joined."""
        if not self._participant.is_ready:
            # Again now and then, since a reorg may drop an enrolment.
            if self._key_waits % _WAITS_PER_ENROLMENT == 0:
                await self._task.enrol(self._key)
            await self._participant.open_model(status.model, status.plain_model)
        await self._task.join(self._key)
        log.info("%s has joined task %s", self._key.address, self._task.address)

    async def _upload(self, status: RoundStatus) -> None:
        participant = self._participant
        if (entry := participant.entry_for(status)) is None:
            base = await participant.open_model(status.model, status.plain_model)
            entry = await participant.make_update(status, base)
        await self._task.upload(self._key, entry.round, entry.cid, self._bid)
        log.info("round %d: bid on an update; stay until it is published", entry.round)

    async def _read_verdict(self, round: int, status: RoundStatus) -> None:
        if round <= self._read_up_to:
            return
        cid, store = status.verdict, self._participant.store
        if round < status.round - 1:
            cid = next((s.verdict for s in await self._task.history() if s.round == round), None)
        try:
            file = cid and await VerdictFile.fetch(store, cid, timeout=_VERDICT_PATIENCE_S)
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

    def _explained(self, refusal: Reverted) -> pbftnet.PbftnetError:
        address = self._key.address
        match refusal.reason:
            case Refusal.NOT_A_TRAINER:
                return pbftnet.ConfigError(
                    f"{address} is not an admitted trainer. "
                    f"Ask the operators to run `pbftnet admit trainer {address}`."
                )
            case Refusal.NOT_LISTED:
                return pbftnet.ConfigError(
                    f"this task takes only the trainers that its publisher has listed, and "
                    f"{address} is not among them. `pbftnet task show` lists them."
                )
            case Refusal.LOW_REPUTATION:
                threshold = self._task.settings.reputation_threshold
                return pbftnet.ConfigError(
                    f"this task asks for a reputation of {threshold:g}, which {address} lacks. "
                    "See `pbftnet reputation`."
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

    `learner` is a `Learner` or a Flower client, and runs in a thread of `executor`. `bid` is the
    price of each update, in wei or as text such as "2 gwei". `state` is the folder from which a
    restart resumes; by default, `trainer/` beside the committee file.
    """
    chosen, price = as_learner(learner), _price(bid)
    async with open_participant(
        task, chosen, key=key, config=config, state=state, executor=executor
    ) as participant:
        return await Trainer(participant, bid=price, on_outcome=on_outcome).run()


def train(
    task: str,
    learner: object,
    *,
    key: ChainKey | PathLike,
    bid: int | str,
    config: pbftnet.Config | PathLike = "pbftnet.toml",
    state: PathLike | None = None,
    on_outcome: Callable[[Outcome], object] | None = None,
) -> Earnings:
    """As `train_async`. The learner runs in this thread, and the network in another."""
    work = partial(
        train_async,
        task,
        learner,
        key=key,
        bid=bid,
        config=config,
        state=state,
        on_outcome=on_outcome,
    )
    return run_blocking(lambda executor: work(executor=executor))


def _check_terms(task: Task, bid: int) -> None:
    """Stay out of a task whose terms take an honest trainer's work or its reputation."""
    settings = task.settings
    if not 1 <= bid <= settings.bid_cap:
        cap = format_amount(settings.bid_cap)
        raise pbftnet.ConfigError(f"this task takes bids from 1 wei to {cap}.")
    try:
        builtin_rule(settings.rule, settings.rule_version)
    except pbftnet.ConfigError as error:
        raise pbftnet.ConfigError(f"this task might pay nobody: {error}") from None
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
