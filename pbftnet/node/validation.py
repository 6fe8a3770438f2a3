"""Running the validations that a replica asks for, beside it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from pbftnet.config.address_book import locate
from pbftnet.config.file import Config
from pbftnet.node.engine import Engine
from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.execution.changes import Consent, read_consent
from pbftnet.protocol.execution.request_types import converter
from pbftnet.protocol.outbox import Validation
from pbftnet.protocol.wire.bundles import Mode
from pbftnet.protocol.wire.committee import Committee, Member

log = logging.getLogger("pbftnet.node")

VetApproval = Callable[[Committee, Member, bytes], Awaitable[bool]]
"""Takes the next committee, the approving member and what it attached.

On a chain, an empty attachment asks whether that committee could be signed for at all.
"""


class Validator:
    def __init__(
        self, engine: Engine, app: Application, config: Config, vet_approval: VetApproval | None
    ) -> None:
        self._app = app
        self._convert = converter(app.validate) or converter(app.execute)
        self._engine = engine
        self._config = config
        self._vet_approval = vet_approval
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, job: Validation) -> None:
        task = asyncio.create_task(self._run(job))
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
            log.exception("validation failed, so this node declines")
        finally:
            self._engine.driver.validated(job, passed)
            self._engine.wake()

    async def _judge(self, job: Validation) -> bool:
        if job.mode is Mode.APPROVE:
            return await self._judge_consent(job.client, read_consent(job.request))
        if job.mode is not Mode.EXECUTE:
            return False
        return await self._app.validate(
            self._convert(job.request) if self._convert else job.request
        )

    async def _judge_consent(self, client: bytes, consent: Consent) -> bool:
        status, change = self._engine.driver.status(), consent.change
        committee = locate(status.committee, self._config)
        member = committee.by_key.get(client)
        if member is None or consent.epoch > committee.epoch:
            return False
        if consent.epoch < committee.epoch or not change.changes_members:
            return True  # Its execution will say what came of it.
        if self._config.is_on_chain:
            # No chain signature may count before the committee is bound to that very change.
            is_in_order = not consent.attachment if consent.locks else change == status.locked
            if not is_in_order or not (consent.locks or consent.attachment):
                return False
        elif consent.locks:
            return False
        vet = self._vet_approval
        return vet is None or await vet(change.successor(committee), member, consent.attachment)
