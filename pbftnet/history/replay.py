"""Running a past through an application's code, with no committee."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from pbftnet.errors import Diverged
from pbftnet.history.past import Past, Step, Undecided
from pbftnet.keys import Key, signer_of
from pbftnet.protocol.execution.application import Application, versions_of
from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.execution.snapshots import StateReader, read_state, restore
from pbftnet.protocol.execution.state import Header
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import Batch
from pbftnet.protocol.wire.certificates import Certificate, Kind
from pbftnet.protocol.wire.messages import Manifest


class Reproduced(NamedTuple):
    """What a replay covered."""

    sequences: range
    requests: int
    states: int
    """The number of times that the state was compared."""


class Replay:
    """Raises Diverged wherever the code does not give what the past recorded."""

    def __init__(self, past: Past, app: Application, start: Manifest | None) -> None:
        self._past = past
        origin, signer = past.outline.origins[0], signer_of(Key.generate())
        self._executor = Executor(app, origin, signer, Limits(), report=lambda _: None)
        self._histories = {each.sequence: each.state.history for each in past.outline.checkpoints}
        if start is not None:
            self._need(version_at(past, start))
            restore(self._executor, past.chunks(start))
            # A folder's first state may be from before its committee file was mended.
            if start.sequence == 0:
                fresh = Executor(app, origin, signer, Limits(), report=lambda _: None)
                self._executor.system = fresh.system
        self._agreed = self._executor.system.sequence

    def run(self) -> Reproduced:
        system = self._executor.system
        first, index = system.sequence + 1, system.index
        states = sum(map(self._take, self._past.steps(after=system.sequence)))
        return Reproduced(range(first, system.sequence + 1), system.index - index, states)

    def run_believed(self) -> None:
        """Like `run`, but what a node logged once its state had gone wrong is not compared."""
        doubted_after = self._past.outline.doubted_after
        for step in self._past.steps(after=self._executor.system.sequence):
            certificate = step.decided.certificate
            if doubted_after is None or certificate.sequence <= doubted_after:
                self._take(step)
            else:
                self._execute(certificate, step.batch)

    def run_undecided(self, votes: list[Undecided]) -> None:
        for vote in votes:
            if vote.epoch != self._executor.epoch:
                return  # A change of members voids the slots after it.
            place = (vote.epoch, vote.view, vote.sequence, vote.batch.digest)
            self._execute(Certificate(Kind.PREPARE, *place, ()), vote.batch)

    def state(self) -> tuple[Header, Iterator[bytes]]:
        """As `read_state` gives a snapshot's."""
        executor = self._executor
        pieces = StateReader(executor.app)
        return Header(executor.system, executor.sessions.clients, pieces.yielded), iter(pieces)

    def _take(self, step: Step) -> bool:
        """Returns whether the state was compared."""
        sequence = step.decided.certificate.sequence
        self._execute(step.decided.certificate, step.batch)
        # Format 1 logged the running digest at checkpoints only.
        history = step.decided.history or self._histories.get(sequence)
        if history and history != self._executor.system.history:
            raise self._differs("replies", sequence - 1 if step.decided.history else self._agreed)
        if step.state_digest:
            deque(state := StateReader(self._executor.app), maxlen=0)
            if state.digest != step.state_digest:
                raise self._differs("states", self._agreed)
            self._agreed = sequence
        return bool(step.state_digest)

    def _execute(self, certificate: Certificate, batch: Batch) -> None:
        self._need(self._executor.version_of(batch))
        self._executor.execute(certificate, batch)

    def _need(self, version: int) -> None:
        versions = self._executor.versions
        if version and version not in versions:
            raise Diverged(
                f"{self._past.name} needs version {version} of the application's rules, and this "
                f"code has {' to '.join(map(str, sorted({versions[0], versions[-1]})))}. "
                "See its `version` and `oldest_version`."
            )

    def _differs(self, what: str, after: int) -> Diverged:
        return Diverged(
            f"this code does not reproduce {self._past.name}: it gives other {what} after sequence "
            f"number {after}, by {self._executor.system.sequence}. Use the code that wrote it, and "
            "put new rules behind `context.version`. `pbftnet inspect` shows those requests."
        )


def version_at(past: Past, state: Manifest) -> int:
    """The version of the rules that the batch after this state ran under; 0 if none has run."""
    if state.sequence:
        return read_state(past.chunks(state))[0].system.version
    return _first_version(past)


def _first_version(past: Past) -> int:
    batches = (step.batch for step in past.steps(after=0))
    return next((batch.version or 1 for batch in batches if batch.timestamp_ms), 0)


def reproduce(past: Past, app: Application) -> Reproduced:
    """Replay from the earliest state that `past` reaches back to and that this code can take."""
    certified, earlier, versions = past.outline.certified, past.earlier, versions_of(app)
    if certified is None or (1 in past.sequences and _first_version(past) in versions):
        start = past.outline.initial
    elif earlier and earlier.sequence + 1 in past.sequences:
        start = earlier if max(1, version_at(past, earlier)) in versions else certified.manifest
    else:
        start = certified.manifest
    return Replay(past, app, start).run()


def is_state_saved(past: Past) -> bool:
    """Whether its last state can be had without the application's code."""
    latest = past.outline.latest_state
    return latest is not None and latest.sequence == past.executed and not past.pending


def last_state(past: Past, app: Application | None) -> tuple[Header, Iterator[bytes]]:
    """The state after every batch that may have run. Without `app`, the latest that was saved."""
    latest = past.outline.latest_state
    if app is None:
        assert latest is not None
        return read_state(past.chunks(latest))
    replay = Replay(past, app, latest)
    replay.run_believed()
    replay.run_undecided(past.pending)
    return replay.state()
