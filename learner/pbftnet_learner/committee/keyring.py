"""The keys of one task's files that a member holds, and how members pass them to each other.

A member who cannot open a file asks for its key through the replicated state, and every holder
answers with a wrap. So a key that one honest member has, all of them get.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

import pbftnet
from pbftnet_chain.sealing import FileKey, Lock, SealedFile, SealingKey, member_keys
from pbftnet_learner.committee.shared_state import SharedState
from pbftnet_learner.committee.state import (
    MAX_WANTED_KEYS,
    KeyGrant,
    KeyRequest,
    Request,
    to_value,
)

# A new epoch executes nothing that would wake a waiter.
_GLANCE_S = 0.5
# Lets requests gather, and this member's replica catch up with its client.
_PAUSE_S = 0.1


class Keyring:
    def __init__(
        self, node: pbftnet.Node, shared: SharedState, own: SealingKey, task: str, folder: Path
    ) -> None:
        self._node = node
        self._shared = shared
        self._own = own
        self._task = task
        self._folder = folder
        self._held = {key.lock.commitment: key for key in self._load()}
        self._wanted: list[bytes] = []

    @property
    def model_key(self) -> FileKey | None:
        return next((key for key in self._held.values() if key.label.kind == "model"), None)

    async def at_hand(self, file: SealedFile) -> FileKey | None:
        """The key, if it is held or in the header. The caller has checked the file's label."""
        held = self._held.get(file.lock.commitment)
        if held is not None and held.lock == file.lock:
            return held
        key = file.key_for(self._own)
        if key is not None and key.label.kind == "model":
            await self.keep(key)  # Only the first model has wraps.
        elif key is not None:
            self._hold(key)
        return key

    async def ask(self, lock: Lock) -> FileKey:
        """Wait until another member has granted the key. There is no time limit."""
        tried: set[bytes] = set()

        def new_wraps() -> set[bytes]:
            return {*self._requested().get(lock.commitment, {}).values()} - tried

        with self._wanting(lock.commitment):
            while True:
                await self._shared.changed.until(new_wraps)
                for wrap in new_wraps():
                    tried.add(wrap)
                    if key := self._own.unwrap(lock, wrap):
                        await self.keep(key)
                        return key

    async def until_asked(self, lock: Lock) -> None:
        """Wait until the committee has ordered this member's request for that key."""
        await self._shared.changed.until(lambda: lock.commitment in self._requested())

    async def keep(self, key: FileKey) -> None:
        """Hold a key that no header would give this member after a restart."""
        await asyncio.to_thread(self._save, key)
        self._hold(key)

    def forget_before(self, round: int) -> None:
        for commitment, key in list(self._held.items()):
            if key.label.kind != "model" and key.label.round < round:
                del self._held[commitment]
                (self._folder / commitment.hex()).unlink(missing_ok=True)

    async def exchange(self) -> None:
        """Send this member's requests and answer the others', until cancelled."""
        while True:
            if await self._shared.changed.until(self._has_work, _GLANCE_S):
                client = self._node.client
                await asyncio.gather(*(client.submit(to_value(each)) for each in self._due()))
                await asyncio.sleep(_PAUSE_S)

    def _has_work(self) -> bool:
        is_seated = self._node.id in self._node.committee.by_id
        return is_seated and (self._new_request() is not None or bool(self._unanswered()))

    def _due(self) -> list[Request]:
        due: list[Request] = [request] if (request := self._new_request()) else []
        readers = member_keys(self._node.committee)
        for member, keys in self._unanswered().items():
            reader = readers.get(member, b"")
            wraps = {key.lock.commitment: key.wrap_for([reader]).get(reader, b"") for key in keys}
            due.append(KeyGrant(self._task, member, wraps))
        return due

    def _new_request(self) -> KeyRequest | None:
        wanted = sorted(set(self._wanted))[:MAX_WANTED_KEYS]
        return None if wanted == sorted(self._requested()) else KeyRequest(self._task, wanted)

    def _unanswered(self) -> dict[int, list[FileKey]]:
        me, state = self._node.id, self._shared.replicated
        owed = {
            member: [
                self._held[commitment]
                for commitment, wraps in state.wanted_keys(member, self._task).items()
                if commitment in self._held and me not in wraps
            ]
            for member in state.key_requests
            if member != me and member in self._node.committee.by_id
        }
        return {member: keys for member, keys in owed.items() if keys}

    def _requested(self) -> dict[bytes, dict[int, bytes]]:
        return self._shared.replicated.wanted_keys(self._node.id, self._task)

    @contextlib.contextmanager
    def _wanting(self, commitment: bytes) -> Iterator[None]:
        self._wanted.append(commitment)
        self._shared.changed.notify()
        try:
            yield
        finally:
            self._wanted.remove(commitment)

    def _hold(self, key: FileKey) -> None:
        self._held[key.lock.commitment] = key
        self._shared.changed.notify()

    def _save(self, key: FileKey) -> None:
        """Wrapped for this member, so that a copy of the data folder alone opens nothing."""
        [wrap] = key.wrap_for([self._own.public]).values()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        data = msgspec.msgpack.encode((key.lock, wrap))
        path = self._folder / key.lock.commitment.hex()
        pbftnet.write_atomically(path, data, mode=0o600, replace=True)

    def _load(self) -> Iterator[FileKey]:
        """A damaged file is passed over: the other members have its key."""
        for path in self._folder.glob("[0-9a-f]*"):
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                lock, wrap = msgspec.msgpack.decode(path.read_bytes(), type=tuple[Lock, bytes])
                if key := self._own.unwrap(lock, wrap):
                    yield key
