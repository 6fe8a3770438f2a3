"""Running the validations that a replica asks for, beside it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from pbftnet.config.address_book import locate
from pbftnet.config.file import Config
from pbftnet.node.engine import Engine
from pbftnet.protocol.execution.endorsement import Validation
from pbftnet.protocol.execution.membership import read_consent
from pbftnet.protocol.wire.bundles import Mode
from pbftnet.protocol.wire.committee import Committee, Member

log = logging.getLogger("pbftnet.node")

VetApproval = Callable[[Committee, Member, bytes], Awaitable[bool]]
"""Takes the next committee, the approving member and what it attached."""


class Validator:
    def __init__(self, engine: Engine, config: Config, vet_approval: VetApproval | None) -> None:
        self._engine = engine
        self._config = config
        self._vet_approval = vet_approval
        self._tasks: set[asyncio.Task[None]] = set()

    def start_new(self) -> None:
        jobs = self._engine.driver.endorser.new_jobs
        while jobs:
            task = asyncio.create_task(self._run(jobs.pop(0)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run(self, job: Validation) -> None:
        passed = False
        try:
            passed = bool(await self._judge(job))
        except Exception:
            log.exception("validation failed, so node %d declines", self._engine.driver.id)
        finally:
            self._engine.driver.validated(job, passed)
            self._engine.wake()

    async def _judge(self, job: Validation) -> bool:
        driver = self._engine.driver
        if job.mode is not Mode.APPROVE:
            return job.mode is Mode.EXECUTE and await driver.executor.app.validate(job.request)
        consent, committee = read_consent(job.request), locate(driver.epochs.current, self._config)
        member = committee.by_key.get(job.client)
        if member is None or consent.epoch < committee.epoch:
            return True  # It can change nothing, and its execution will say why.
        if consent.epoch > committee.epoch:
            return False
        if self._vet_approval is None or not consent.change.changes_members:
            return True
        successor = consent.change.successor(committee)
        return await self._vet_approval(successor, member, consent.attachment)
