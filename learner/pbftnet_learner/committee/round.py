"""A member's part in one closed round: list, verdict, model, signature, settlement.

It does whatever the replicated state lacks, and keeps nothing that it cannot work out again. So a
restart, a new primary or a change of members needs no handling of its own.
"""

import asyncio
import contextlib
import time
from functools import partial

import pbftnet
from pbftnet_chain import RoundState, Settlement, recover, retry_forever
from pbftnet_learner.committee.context import TaskContext
from pbftnet_learner.committee.round_files import RoundFiles
from pbftnet_learner.committee.round_start import Void
from pbftnet_learner.committee.state import (
    Holdings,
    ModelProposal,
    Proposal,
    Request,
    RoundRecord,
    Signature,
    VerdictProposal,
    to_value,
)
from pbftnet_learner.verdict_file import VerdictFile
from pbftnet_learner.watching import log, running

# A new epoch executes nothing that would wake a waiter.
_EPOCH_GLANCE_S = 0.5


class Settling:
    def __init__(self, context: TaskContext, state: RoundState) -> None:
        self._member = context.member
        self._watch = context.watch
        self._state = state
        self._files = RoundFiles(context, state)
        self._subject = self._files.subject
        self._name = self._files.name

    async def run(self) -> None:
        """Until cancelled, which is when the chain has confirmed a settlement."""
        changed = self._member.shared.changed
        try:
            while True:
                has_moved_on = partial(self._is_past, self._stage())
                async with running(retry_forever(self._take_step, self._name, log=log)):
                    while not await changed.until(has_moved_on, _EPOCH_GLANCE_S):
                        pass
        finally:
            self._files.close()

    def _stage(self) -> tuple[object, ...]:
        record = self._member.shared.replicated.record(self._subject)
        return self._member.node.committee.epoch, record and (
            record.lists,
            record.verdict,
            record.model,
        )

    def _is_past(self, stage: tuple[object, ...]) -> bool:
        return self._stage() != stage

    async def _take_step(self) -> None:
        subject, started = self._subject, time.monotonic()
        record = self._member.shared.replicated.record(subject)
        if not self._member.is_seated:
            return
        if record is None:
            await self._list_holdings()
        elif (verdict := record.verdict) is None:
            cid = await self._files.judge(record)
            await self._propose(VerdictProposal(subject, record.lists, cid), started)
        elif record.model is None:
            cid = await self._files.aggregate(verdict)
            await self._propose(ModelProposal(subject, verdict, cid), started)
        else:
            await self._settle(record, verdict, record.model)

    async def _list_holdings(self) -> None:
        try:
            missing = await self._files.collect()
        except Void as void:
            await self._submit(Holdings(self._subject, void=str(void)))
            raise  # And so try again: other members may have what this one lacks.
        await self._submit(Holdings(self._subject, missing))

    async def _propose(self, proposal: Proposal, started: float) -> None:
        member = self._member
        member.shared.findings[self._subject.task] = proposal
        member.shared.changed.notify()
        # Those before this member may take as long to compute as it did.
        turn_s = member.node.config.timeout + time.monotonic() - started
        await member.wait_for_turn(turn_s)
        while True:
            with contextlib.suppress(pbftnet.NotEndorsed, pbftnet.OutcomeUnknown):
                await self._submit(proposal)
                return
            log.warning("%s: no quorum has endorsed %s yet", self._name, proposal.cid)
            await asyncio.sleep(turn_s)

    async def _settle(self, record: RoundRecord, verdict: str, model: str) -> None:
        member, task, committee = self._member, self._watch.task, self._member.node.committee
        file = await VerdictFile.fetch(member.store, verdict, pin=True)
        settlement = self._state.settlement(
            epoch=committee.epoch,
            model=model,
            plain_model=await self._files.plain_cid(model),
            verdict=verdict,
            awards=file.awards(),
        )
        digest = await asyncio.to_thread(Settlement.digest, settlement)
        if record.signatures.get(member.node.id) != (signature := member.key.sign(digest)):
            await self._submit(Signature(self._subject, signature))
        winners, flags = len(file.verdict.winners), len(file.verdict.flags)
        log.info("signed %s: %d updates bought, %d flagged", self._name, winners, flags)

        signatures: list[bytes] = []

        def has_quorum() -> bool:
            signatures[:] = self._valid_signatures(digest, committee)
            return len(signatures) >= committee.quorum

        await member.shared.changed.until(has_quorum)
        while True:
            await self._watch.changed.until(lambda: self._watch.status.epoch == committee.epoch)
            await member.wait_for_turn(member.sending_turn_s)
            quorum = signatures[: committee.quorum]
            await task.settle(member.key, settlement, quorum, confirm=False)
            # If this is still running after the pause, a reorg may have undone the settlement.
            await asyncio.sleep(member.sending_turn_s)

    def _valid_signatures(self, digest: bytes, committee: pbftnet.Committee) -> list[bytes]:
        record = self._member.shared.replicated.record(self._subject)
        return [
            signature
            for id, signature in (record.signatures if record else {}).items()
            if id in committee.by_id
            and (recover(digest, signature) or "?").lower() == committee.by_id[id].account.lower()
        ]

    async def _submit(self, request: Request) -> None:
        endorse = isinstance(request, Proposal)
        await self._member.node.client.submit(to_value(request), endorse=endorse)
