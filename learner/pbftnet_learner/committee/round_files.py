"""One closed round's files as one member has them, and the results that follow from them."""

import asyncio
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pbftnet
from pbftnet_chain import (
    FileInvalid,
    FileUnavailable,
    Phase,
    RoundState,
    RoundStatus,
    TaskSettings,
    Upload,
    cid_of,
)
from pbftnet_learner.committee.context import Seat
from pbftnet_learner.committee.state import MAX_REASON_LENGTH, WITHHELD, Case, Subject, digest_of
from pbftnet_learner.formats.container import BadFile, quoted
from pbftnet_learner.formats.model import Model
from pbftnet_learner.formats.update import Update, max_update_bytes, read_update
from pbftnet_learner.formats.verdict import CHAIN_UNITS, VerdictFile
from pbftnet_learner.rules import RULES, builtin_rule
from pbftnet_learner.verdict import ONE, Terms, Verdict, next_model, reach_verdict
from pbftnet_learner.weights import read_base

_DOWNLOAD_BYTES = 128 << 20
_MOST_DOWNLOADS = 32
_FIRST_TRY_S = 1.0
_LONGEST_TRY_S = 30.0
_MEMORY_HEADER = b"pbftnet rule memory 1\n"


class Void(pbftnet.PbftnetError):
    """No update of this round can be judged. The text is the same at every member."""


class _Start(NamedTuple):
    base: Model
    memory: bytes


class Dossier:
    def __init__(self, seat: Seat, settings: TaskSettings, state: RoundState) -> None:
        self._seat = seat
        self._settings = settings
        self._state = state
        inputs = digest_of(state.chain_id, state.uploads_digest, state.model, state.verdict)
        self.subject = Subject(state.task, state.round, inputs)
        self._uploads = {upload.trainer: upload for upload in state.uploads}
        self._start: _Start | None = None
        self._held: dict[str, Path] = {}

    async def collect(self) -> dict[str, str]:
        """Fetch, check and pin the updates. Gives the reason for each that it does not hold."""
        # The whole window runs by this member's clock, and anew after any failure of its own.
        # So neither slow confirmation nor a member's outage is held against a trainer.
        return await self._fetch_all(self._uploads, self._settings.publish_seconds)

    async def judge(self, case: Case) -> str:
        """Reach the verdict and put it in the store. Gives the verdict file's CID."""
        state, memory_cid = self._state, None
        verdict = Verdict(state.round, {}, {}, {}, {}, {})
        if case.void is None:
            admitted = [trainer for trainer in self._uploads if trainer not in case.refused]
            start = await self._require(admitted)
            verdict, memory = await self._seat.compute(
                partial(self._reach_verdict, start, admitted, case.refused)
            )
            data = _MEMORY_HEADER + digest_of(self.subject, case.lists) + memory
            memory_cid = cid_of(data)
            await self._seat.shelf.keep(state.task, state.round + 1, memory_cid, data)
        updates = {trainer: upload.cid for trainer, upload in self._uploads.items()}
        file = VerdictFile(
            state.task, state.model, updates, state.verdict, verdict, memory_cid, case.void
        )
        return await self._seat.store.put(file.to_bytes())

    async def aggregate(self, verdict_cid: str) -> str:
        """Make the next model and put it in the store. Gives its CID."""
        verdict = (await VerdictFile.fetch(self._seat.store, verdict_cid, pin=True)).verdict
        if not verdict.winners:
            return self._state.model
        start = await self._require(verdict.winners)
        model = await self._seat.compute(partial(self._next_model, start.base, verdict))
        return await self._seat.store.put(model)

    async def _begin(self) -> _Start:
        if self._start is not None:
            return self._start
        if self._settings.rule not in RULES:
            raise Void(f"the committee has no rule named {quoted(self._settings.rule)}")
        patience = self._settings.publish_seconds
        try:
            model, memory = await fetch_start(self._seat, self._state, patience)
            self._start = _Start(await self._seat.compute(partial(read_base, model)), memory)
        except FileUnavailable:
            raise Void("the model or the last verdict is not in the store") from None
        except (FileInvalid, BadFile) as error:
            raise Void(str(error)[:MAX_REASON_LENGTH]) from None
        return self._start

    async def _require(self, trainers: list[str]) -> _Start:
        """An honest member has pinned each of these, so they will come."""
        if missing := await self._fetch_all(trainers, _LONGEST_TRY_S):
            raise FileUnavailable(f"the update of {min(missing)} has not reached this member.")
        return await self._begin()

    async def _fetch_all(self, trainers: Iterable[str], patience: float) -> dict[str, str]:
        base = (await self._begin()).base
        deadline = time.monotonic() + patience
        at_once = min(max(2, _DOWNLOAD_BYTES // max_update_bytes(base)), _MOST_DOWNLOADS)
        slots = asyncio.Semaphore(at_once)
        async with asyncio.TaskGroup() as group:
            fetches = {
                name: group.create_task(self._fetch(self._uploads[name], base, slots, deadline))
                for name in trainers
                if name not in self._held
            }
        reasons = {name: fetch.result() for name, fetch in fetches.items()}
        return {name: reason[:MAX_REASON_LENGTH] for name, reason in reasons.items() if reason}

    async def _fetch(
        self, upload: Upload, base: Model, slots: asyncio.Semaphore, deadline: float
    ) -> str | None:
        """In short tries, so that withheld files cannot keep the others from their turn."""
        seat, state, try_s = self._seat, self._state, _FIRST_TRY_S
        while True:
            async with slots:
                left = deadline - time.monotonic()
                try:
                    data = await seat.store.get(
                        upload.cid,
                        max_bytes=max_update_bytes(base),
                        timeout=max(min(try_s, left), _FIRST_TRY_S),
                    )
                    await asyncio.to_thread(self._read, data, base, upload.trainer)
                except (FileInvalid, BadFile) as error:
                    return str(error)
                except FileUnavailable:
                    if left <= 0:
                        return WITHHELD
                else:
                    path = await seat.shelf.keep(state.task, state.round, upload.cid, data)
                    self._held[upload.trainer] = path
                    return None
            try_s = min(2 * try_s, _LONGEST_TRY_S)
            await asyncio.sleep(seat.meta.chain.poll_seconds)

    def _read(self, source: bytes | Path, base: Model, trainer: str) -> Update:
        state = self._state
        return read_update(source, base, author=trainer, task=state.task, round=state.round)

    def _updates(self, base: Model, trainers: list[str]) -> dict[str, Update]:
        return {trainer: self._read(self._held[trainer], base, trainer) for trainer in trainers}

    def _reach_verdict(
        self, start: _Start, admitted: list[str], refused: dict[str, str]
    ) -> tuple[Verdict, bytes]:
        settings, uploads = self._settings, self._state.uploads
        return reach_verdict(
            rule=builtin_rule(settings.rule),
            terms=Terms(settings.budget, settings.bid_cap, round(settings.score_floor * ONE)),
            round=self._state.round,
            base=start.base,
            updates=self._updates(start.base, admitted),
            refused=refused,
            bids={each.trainer: each.bid for each in uploads},
            reputations={each.trainer: each.direct_reputation // CHAIN_UNITS for each in uploads},
            state=start.memory,
        )

    def _next_model(self, base: Model, verdict: Verdict) -> bytes:
        rule, updates = builtin_rule(self._settings.rule), self._updates(base, verdict.winners)
        return next_model(rule=rule, base=base, updates=updates, verdict=verdict)


async def fetch_start(seat: Seat, status: RoundStatus, timeout: float) -> tuple[bytes, bytes]:
    """Pin what a round starts from. Gives the model's file and the rule's memory."""
    store, memory = seat.store, b""
    model = await store.get(status.model, timeout=timeout, pin=True)
    if status.verdict is not None:
        last = await VerdictFile.fetch(store, status.verdict, timeout=timeout, pin=True)
        if last.memory is not None and status.phase is not Phase.ENDED:
            data = await store.get(last.memory, timeout=timeout)
            await seat.shelf.keep(status.task, status.round, last.memory, data)
            memory = data[len(_MEMORY_HEADER) + len(digest_of()) :]
    return model, memory
