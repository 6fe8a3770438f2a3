"""Fetching, opening and checking the updates of one closed round."""

import asyncio
import mmap
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO

from pbftnet_chain import FileInvalid, FileUnavailable, RoundState
from pbftnet_chain.sealing import BadSeal, FileKey, Lock, SealedFile, max_sealed_bytes, member_keys
from pbftnet_learner.committee.context import TaskContext
from pbftnet_learner.committee.state import MAX_REASON_LENGTH
from pbftnet_learner.formats.container import BadFile, Buffer
from pbftnet_learner.formats.model import Model
from pbftnet_learner.formats.sealed import REFERENCE, sealed_update
from pbftnet_learner.formats.update import Update, max_update_bytes, read_update
from pbftnet_learner.verdict_file import OUTDATED, UNOPENED, WITHHELD

_DOWNLOAD_BYTES = 128 << 20
_MOST_DOWNLOADS = 32
_FIRST_TRY_S = 1.0
_LONGEST_TRY_S = 30.0
_LEAST_REFERENCE_PATIENCE_S = 30.0
_LEAST_KEY_PATIENCE_S = 3.0

type _TimeLeft = Callable[[], float]


class RoundUploads:
    """By author: a trainer's address, or `REFERENCE`."""

    def __init__(self, context: TaskContext, state: RoundState, base: Model) -> None:
        self.updates: dict[str, Update] = {}
        self.keys: dict[str, FileKey] = {}
        self._context = context
        self._state = state
        self._base = base
        self._cids = cids_of(state)
        self._max_bytes = max_sealed_bytes(max_update_bytes(base))
        at_once = min(max(2, _DOWNLOAD_BYTES // self._max_bytes), _MOST_DOWNLOADS)
        self._slots = asyncio.Semaphore(at_once)

    async def fetch(self, authors: Collection[str], patience_s: float) -> dict[str, str]:
        """Pin and open these updates. Gives the reason for each that this member does not hold.

        The patience runs only while the chain answers, and a failure of the store raises. So no
        outage is held against a trainer.
        """
        watch = self._context.watch
        started, windows = watch.uptime_s, dict.fromkeys(authors, patience_s)

        def time_left(author: str) -> _TimeLeft:
            return lambda: started + windows[author] - watch.uptime_s

        async with asyncio.TaskGroup() as group:
            fetches = {
                author: group.create_task(self._fetch(author, time_left(author)))
                for author in authors
                if author not in self.updates
            }
            await asyncio.gather(*(each for name, each in fetches.items() if name != REFERENCE))
            # The round can do without a reference, so that gets only as long again.
            taken_s = watch.uptime_s - started
            windows[REFERENCE] = min(patience_s, max(2 * taken_s, _LEAST_REFERENCE_PATIENCE_S))
        reasons = {author: fetch.result() for author, fetch in fetches.items()}
        return {author: why[:MAX_REASON_LENGTH] for author, why in reasons.items() if why}

    async def _fetch(self, author: str, time_left: _TimeLeft) -> str | None:
        """In short tries, so that withheld files cannot keep the others from their turn."""
        try_s, key = _FIRST_TRY_S, None
        while True:
            try:
                async with self._slots:
                    is_last_try = time_left() <= 0
                    timeout = max(min(try_s, time_left()), _FIRST_TRY_S)
                    locked = await self._take_in(author, timeout, key)
            except (FileInvalid, BadFile, BadSeal) as error:
                return str(error)
            except FileUnavailable:
                if is_last_try:
                    return WITHHELD
                try_s = min(2 * try_s, _LONGEST_TRY_S)
                await asyncio.sleep(self._context.watch.poll_seconds)
                continue
            if locked is None:
                return None
            # The file is fetched again afterwards, so that those who wait take no memory.
            lock, reason = locked
            if (key := await self._ask(lock, time_left)) is None:
                return reason

    async def _take_in(
        self, author: str, timeout: float, key: FileKey | None
    ) -> tuple[Lock, str] | None:
        """None if it is held now. If the key is lacking: its lock, and the reason to give."""
        context, cid = self._context, self._cids[author]
        data = await context.member.store.get(cid, max_bytes=self._max_bytes, timeout=timeout)
        file = sealed_update(data, self._state, author)
        if (key := key or await context.keyring.at_hand(file)) is None:
            return file.lock, OUTDATED if self._is_for_former_members(file) else UNOPENED
        update = await asyncio.to_thread(self._open, file, key, author)
        await context.pins.keep_for_round(self._state.round, data, cid)
        self.updates[author], self.keys[author] = update, key
        return None

    async def _ask(self, lock: Lock, time_left: _TimeLeft) -> FileKey | None:
        async def give_up() -> None:
            await self._context.keyring.until_asked(lock)
            await asyncio.sleep(_LEAST_KEY_PATIENCE_S)
            await self._context.watch.changed.until(lambda: time_left() <= 0)

        async with asyncio.TaskGroup() as group:
            asking = group.create_task(self._context.keyring.ask(lock))
            waiting = group.create_task(give_up())
            await asyncio.wait([asking, waiting], return_when=asyncio.FIRST_COMPLETED)
            asking.cancel()
            waiting.cancel()
        return None if asking.cancelled() else asking.result()

    def _is_for_former_members(self, file: SealedFile) -> bool:
        """Whether so many members have left during the round that its key may have gone with them.

        An epoch brings one newcomer at most. A file that leaves out more members is no honest one.
        """
        committee = self._context.member.node.committee
        readers = sum(key in file.wraps for key in member_keys(committee).values())
        newcomers = committee.epoch - self._context.watch.earliest_epoch
        return len(committee.members) - newcomers <= readers <= committee.f

    def _open(self, file: SealedFile, key: FileKey, author: str) -> Update:
        plain = _working_copy(self._context.pins.folder, lambda copy: file.open_into(copy, key))
        state = self._state
        return read_update(plain, self._base, author=author, task=state.task, round=state.round)


def cids_of(state: RoundState) -> dict[str, str]:
    """By author, in the order of upload, and then the reference if there is one."""
    cids = {upload.trainer: upload.cid for upload in state.uploads}
    return cids | ({REFERENCE: state.reference} if state.reference else {})


def _working_copy(folder: Path, write: Callable[[IO[bytes]], None]) -> Buffer:
    """On disk, so that a round may be larger than memory.

    The file has no name: nobody else can open it, and it goes with its last use or the process.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as copy:
        write(copy)
        copy.flush()
        if not copy.tell():
            return b""
        return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
