"""One closed round's files as one member has them, and the results that follow from them."""

import asyncio
from collections.abc import Collection
from functools import partial

import pbftnet
from pbftnet_chain import MAX_FILE_BYTES, FileUnavailable, RoundState, cid_of
from pbftnet_chain.sealing import FileKey, Label, seal
from pbftnet_learner.committee.context import TaskContext
from pbftnet_learner.committee.round_start import RoundStart, obtain_key, open_start, pin_model
from pbftnet_learner.committee.state import RoundRecord, Subject, digest_of
from pbftnet_learner.committee.uploads import RoundUploads, cids_of
from pbftnet_learner.formats.sealed import REFERENCE
from pbftnet_learner.verdict import ONE, Terms, Verdict, next_model, reach_verdict
from pbftnet_learner.verdict_file import CHAIN_UNITS, OUTDATED, VerdictFile
from pbftnet_learner.watching import log

_PATIENCE_S = 30.0
# What the same inputs would raise again at every member, unlike a lack of memory or disk.
_REPEATABLE = (pbftnet.PbftnetError, ArithmeticError, LookupError, ValueError)


class RoundFiles:
    def __init__(self, context: TaskContext, state: RoundState) -> None:
        inputs = digest_of(state.chain_id, state.uploads_digest, state.model, state.verdict)
        self.subject = Subject(state.task, state.round, inputs)
        self.name = f"round {state.round} of task {state.task}"
        self._context = context
        self._member = context.member
        self._settings = context.watch.task.settings
        self._state = state
        self._cids = cids_of(state)
        self._opened: tuple[RoundStart, RoundUploads] | None = None
        self._plain_cids = {state.model: state.plain_model}

    async def collect(self) -> dict[str, str]:
        """Fetch, check and pin the updates. Gives the reason for each that it does not hold."""
        _, uploads = await self._open()
        return await uploads.fetch(self._cids, self._settings.publish_seconds)

    async def judge(self, record: RoundRecord) -> str:
        """Reach the verdict and put it in the store. Gives the verdict file's CID."""
        state, void, memory_cid = self._state, record.void, None
        verdict = Verdict(state.round, {}, {}, {}, {}, {})
        updates = {upload.trainer: upload.cid for upload in state.uploads}
        reasons = {name: why for name, why in record.refused.items() if name in self._cids}
        excused = {n: why for n, why in reasons.items() if n == REFERENCE or why == OUTDATED}
        if void is None:
            admitted = [author for author in self._cids if author not in reasons]
            refused = {name: why for name, why in reasons.items() if name not in excused}
            start, uploads = await self._require(admitted)
            try:
                verdict, memory = await self._member.compute(
                    partial(self._reach_verdict, start, uploads, admitted, refused)
                )
            except _REPEATABLE:
                log.exception("%s: the rule failed, so the round is void", self.name)
                void = "the rule could not score this round's updates"
            else:
                sources = [
                    start.memory_key or start.model_key,
                    *(uploads.keys[n] for n in admitted),
                ]
                memory_cid = await self._keep_memory(memory, sources, record)
        file = VerdictFile(
            task=state.task,
            base=state.model,
            updates=updates,
            previous=state.verdict,
            verdict=verdict,
            memory=memory_cid,
            void=void,
            reference=state.reference,
            excused=excused,
        )
        return await self._member.store.put(file.to_bytes())

    async def aggregate(self, verdict_cid: str) -> str:
        """Make the next model and put it in the store. Gives its CID."""
        verdict = (await VerdictFile.fetch(self._member.store, verdict_cid, pin=True)).verdict
        if not verdict.winners:
            return self._state.model
        try:
            plain, key = await self._next_model(verdict)
            # Nothing else needs the working copies, and sealing needs memory.
            await self.close()
            plain_cid = await asyncio.to_thread(cid_of, plain)
            if plain_cid == self._state.plain_model:
                return self._state.model
            sealed = await self._member.compute(partial(_seal_model, plain, key))
        except _Unusable as error:
            log.warning("%s pays its winners, but keeps its model: %s", self.name, error)
            return self._state.model
        cid = await self._context.pins.keep_for_task(sealed)
        self._plain_cids[cid] = plain_cid
        return cid

    async def plain_cid(self, model: str) -> str:
        """The CID of what the round's agreed model opens to."""
        await self.close()
        if model not in self._plain_cids:
            file = await pin_model(self._context, model, _PATIENCE_S)
            key = await obtain_key(self._context, file)
            self._plain_cids[model] = await self._member.compute(lambda: cid_of(file.open(key)))
        return self._plain_cids[model]

    def close(self) -> asyncio.Future[None]:
        """Delete the working copies, off the loop, since freeing gigabytes takes seconds."""
        updates = self._opened[1].updates if self._opened else {}
        self._opened = None
        return asyncio.get_running_loop().run_in_executor(None, updates.clear)

    async def _open(self) -> tuple[RoundStart, RoundUploads]:
        if self._opened is None:
            start = await open_start(self._context, self._state)
            self._opened = start, RoundUploads(self._context, self._state, start.base)
        return self._opened

    async def _require(self, authors: Collection[str]) -> tuple[RoundStart, RoundUploads]:
        """An honest member has pinned each of these and has its key, so they will come."""
        start, uploads = await self._open()
        if missing := await uploads.fetch(authors, _PATIENCE_S):
            raise FileUnavailable(f"the update of {min(missing)} has not reached this member.")
        return start, uploads

    async def _keep_memory(self, memory: bytes, sources: list[FileKey], record: RoundRecord) -> str:
        """Under a key that needs this round's update keys, which a former member lacks."""
        state, nonce = self._state, digest_of(self.subject, record.lists)
        label = Label("memory", state.chain_id, state.task, round=state.round + 1, nonce=nonce)
        key = FileKey.derived(label, sources)
        await self._context.keyring.keep(key)
        return await self._context.pins.keep_for_round(label.round, seal(memory, key))

    def _reach_verdict(
        self, start: RoundStart, uploads: RoundUploads, admitted: list[str], refused: dict[str, str]
    ) -> tuple[Verdict, bytes]:
        settings, updates = self._settings, {name: uploads.updates[name] for name in admitted}
        reference = updates.pop(REFERENCE, None)
        bidders = [each for each in self._state.uploads if each.trainer in {*updates, *refused}]
        floor = round(settings.score_floor * ONE)
        return reach_verdict(
            rule=start.rule,
            terms=Terms(settings.budget, settings.bid_cap, floor, settings.trainers),
            round=self._state.round,
            base=start.base,
            updates=updates,
            reference=reference,
            refused=refused,
            bids={each.trainer: each.bid for each in bidders},
            reputations={each.trainer: each.direct_reputation // CHAIN_UNITS for each in bidders},
            state=start.memory,
        )

    async def _next_model(self, verdict: Verdict) -> tuple[bytes, FileKey]:
        start, uploads = await self._require(verdict.winners)
        updates = {winner: uploads.updates[winner] for winner in verdict.winners}
        work = partial(
            next_model, rule=start.rule, base=start.base, updates=updates, verdict=verdict
        )
        try:
            return await self._member.compute(work), start.model_key
        except _REPEATABLE as error:
            raise _Unusable(error) from error


class _Unusable(Exception):
    """The next model cannot be made or stored, and trying again would not help."""


def _seal_model(plain: bytes, key: FileKey) -> bytes:
    sealed = seal(plain, key)
    if len(sealed) > MAX_FILE_BYTES:
        raise _Unusable(f"the next one is larger than {MAX_FILE_BYTES} bytes, the limit")
    return sealed
