"""A member's part in one closed round: list, verdict, model, signature, settlement.

It does whatever the docket lacks, and keeps nothing that it cannot work out again. So a restart, a
new primary or a change of members needs no handling of its own.
"""

import asyncio
import contextlib
import time
from functools import partial

import pbftnet
from pbftnet_chain import RoundState, Settlement, recover
from pbftnet_learner.committee.context import Seat
from pbftnet_learner.committee.round_files import Dossier, Void
from pbftnet_learner.committee.state import (
    Case,
    Holdings,
    ModelProposal,
    Proposal,
    Request,
    Signature,
    VerdictProposal,
    to_value,
)
from pbftnet_learner.formats.verdict import VerdictFile
from pbftnet_learner.watching import Watch, log, persevere, running

# A new epoch executes nothing that would wake the desk.
_EPOCH_GLANCE_S = 0.5


class Settling:
    def __init__(self, seat: Seat, watch: Watch, state: RoundState) -> None:
        self._seat = seat
        self._watch = watch
        self._state = state
        self._dossier = Dossier(seat, watch.task.settings, state)
        self._subject = self._dossier.subject
        self._name = f"round {state.round} of task {state.task}"

    async def run(self) -> None:
        """Until cancelled, which is when the chain has confirmed a settlement."""
        changed = self._seat.desk.changed
        while True:
            has_moved_on = partial(self._is_past, self._stage())
            async with running(persevere(self._take_step, self._name)):
                while not await changed.until(has_moved_on, _EPOCH_GLANCE_S):
                    pass

    def _stage(self) -> tuple[object, ...]:
        case = self._seat.desk.docket.case(self._subject)
        return self._seat.node.committee.epoch, case and (case.lists, case.verdict, case.model)

    def _is_past(self, stage: tuple[object, ...]) -> bool:
        return self._stage() != stage

    async def _take_step(self) -> None:
        node, subject, started = self._seat.node, self._subject, time.monotonic()
        case = self._seat.desk.docket.case(subject)
        if node.id not in node.committee.by_id:
            return
        if case is None:
            await self._list_holdings()
        elif (verdict := case.verdict) is None:
            cid = await self._dossier.judge(case)
            await self._propose(VerdictProposal(subject, case.lists, cid), started)
        elif case.model is None:
            cid = await self._dossier.aggregate(verdict)
            await self._propose(ModelProposal(subject, verdict, cid), started)
        else:
            await self._settle(case, verdict)

    async def _list_holdings(self) -> None:
        try:
            missing = await self._dossier.collect()
        except Void as void:
            await self._submit(Holdings(self._subject, void=str(void)))
            raise  # And so try again: other members may have what this one lacks.
        await self._submit(Holdings(self._subject, missing))

    async def _propose(self, proposal: Proposal, started: float) -> None:
        seat = self._seat
        seat.desk.findings[self._subject.task] = proposal
        seat.desk.changed.notify()
        # Those before this member may take as long to compute as it did.
        turn_s = seat.node.config.timeout + time.monotonic() - started
        await seat.wait_for_turn(turn_s)
        while True:
            with contextlib.suppress(pbftnet.NotEndorsed, pbftnet.OutcomeUnknown):
                await self._submit(proposal)
                return
            log.warning("%s: no quorum has endorsed %s yet", self._name, proposal.cid)
            await asyncio.sleep(turn_s)

    async def _settle(self, case: Case, verdict: str) -> None:
        seat, task, committee = self._seat, self._watch.task, self._seat.node.committee
        file = await VerdictFile.fetch(seat.store, verdict, pin=True)
        awards = file.awards(task.settings.rounds)
        settlement = self._state.settlement(
            epoch=committee.epoch, model=case.model, verdict=verdict, awards=awards
        )
        digest = await asyncio.to_thread(Settlement.digest, settlement)
        if case.signatures.get(seat.node.id) != (signature := seat.key.sign(digest)):
            await self._submit(Signature(self._subject, signature))
        winners, flags = len(file.verdict.winners), len(file.verdict.flags)
        log.info("signed %s: %d updates bought, %d flagged", self._name, winners, flags)

        signatures: list[bytes] = []

        def has_quorum() -> bool:
            signatures[:] = self._valid_signatures(digest, committee)
            return len(signatures) >= committee.quorum

        await seat.desk.changed.until(has_quorum)
        while True:
            await self._watch.changed.until(lambda: self._watch.status.epoch == committee.epoch)
            await seat.wait_for_turn(seat.sending_turn_s)
            quorum = signatures[: committee.quorum]
            await task.settle(seat.key, settlement, quorum, confirm=False)
            # If this is still running after the pause, a reorg may have undone the settlement.
            await asyncio.sleep(seat.sending_turn_s)

    def _valid_signatures(self, digest: bytes, committee: pbftnet.Committee) -> list[bytes]:
        case = self._seat.desk.docket.case(self._subject)
        return [
            signature
            for id, signature in (case.signatures if case else {}).items()
            if id in committee.by_id
            and (recover(digest, signature) or "?").lower() == committee.by_id[id].account.lower()
        ]

    async def _submit(self, request: Request) -> None:
        endorse = isinstance(request, Proposal)
        await self._seat.node.client.submit(to_value(request), endorse=endorse)
