"""The task contract. Reads give confirmed state, and writes return once they are confirmed."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from pbftnet import ConfigError
from pbftnet_chain.contracts.calls import finish_task, read_pages, send_unless
from pbftnet_chain.contracts.eip712 import Settlement
from pbftnet_chain.contracts.metrics import decode_metrics, encode_metrics
from pbftnet_chain.contracts.refusals import Refusal
from pbftnet_chain.contracts.rounds import (
    Funds,
    KeyFile,
    Phase,
    Reader,
    RoundState,
    RoundStatus,
    SettledRound,
    TrainerAccount,
    Upload,
)
from pbftnet_chain.errors import Reverted
from pbftnet_chain.evm.contract import Contract
from pbftnet_chain.evm.transactions import Receipt
from pbftnet_chain.keys import ChainKey
from pbftnet_chain.sealing import SealingKey
from pbftnet_chain.stores.cid import join_cid, split_cid
from pbftnet_chain.task_settings import TaskSettings


class Task:
    """One learning task and its escrow. Get one from `Meta.task`."""

    version: ClassVar[int] = 2
    """Of the contracts."""

    def __init__(
        self,
        contract: Contract,
        meta: Contract,
        publisher: str,
        settings: TaskSettings,
        created_at: int,
    ) -> None:
        self.contract = contract
        self.address = contract.address
        self.publisher = publisher
        self.settings = settings
        self.created_at = created_at
        self.meta_address = meta.address
        """Of the meta contract that made it, which may have a successor by now."""
        self._meta = meta

    @classmethod
    async def open(cls, meta: Contract, address: str, publisher: str, not_before: int) -> Self:
        """`not_before` is a time at which it did not exist yet."""
        contract = Contract(meta.chain, "Task", address)
        created_at, *given = await contract.read("getSettings", confirmed=False)
        return cls(contract, meta, publisher, TaskSettings.from_fields(*given), created_at)

    # Reading

    async def status(self, *, confirmed: bool = True) -> RoundStatus:
        """Cheap whatever the number of trainers, so this is the one to poll."""
        fields = await self.contract.read("getStatus", confirmed=confirmed)
        return RoundStatus(**self._status(fields))

    async def state(self, *, confirmed: bool = True) -> RoundState:
        status, roster, uploads = await self.contract.read("getRound", confirmed=confirmed)
        return RoundState(
            **self._status(status),
            roster=tuple(roster),
            uploads=tuple(
                Upload(trainer, join_cid(*cid), *rest) for trainer, cid, *rest in uploads
            ),
        )

    async def account(self, trainer: str, *, confirmed: bool = True) -> TrainerAccount:
        *fields, _, _ = await self.contract.read("getAccount", trainer, confirmed=confirmed)
        return TrainerAccount(*fields)

    async def funds(self) -> Funds:
        return Funds(*await self.contract.read("getFunds"))

    async def readers(self, *, confirmed: bool = True) -> list[Reader]:
        """Every trainer who has enrolled or joined, oldest first."""
        readers = await read_pages(self.contract, "getReaders", confirmed=confirmed)
        return [Reader(*fields) for fields in readers]

    async def key_files(self, *, confirmed: bool = True) -> list[KeyFile]:
        """The newest of each member who has posted one, former members included."""
        files = await read_pages(self.contract, "getKeyFiles", confirmed=confirmed)
        return [KeyFile(member, join_cid(*cid), count) for member, cid, count in files]

    async def history(self) -> list[SettledRound]:
        """The settled rounds, oldest first."""
        count = (await self.status()).round - 1
        rounds: list[SettledRound] = []
        events = self.contract.events("RoundSettled", since=self.created_at)
        # Stopping at the last one spares a search of all the blocks since.
        while len(rounds) < count and (event := await anext(events, None)):
            rounds.append(self._settled(*event))
        return rounds

    async def model(self, round: int | None = None) -> str:
        """The CID of the newest model, or of the one after `round`; round 0 gives the initial."""
        if round is None:
            return (await self.status()).model
        models = [self.settings.initial_model, *(settled.model for settled in await self.history())]
        if not 0 <= round < len(models):
            raise ConfigError(f"round {round} is not settled; {len(models) - 1} rounds are.")
        return models[round]

    async def metrics(self) -> dict[int, dict[str, float]]:
        """What the publisher last reported of the model after each round; 0 is the initial one."""
        events = self.contract.events("Measured", since=self.created_at)
        return {round: decode_metrics(encoded) async for _, (round, encoded) in events}

    async def release_time(self) -> int | None:
        """The chain time from which members keep only the final model; None if unfinished."""
        finished_at = await self._meta.read("finishedAt", self.address)
        return finished_at + await self.contract.read("graceSeconds") if finished_at else None

    # Trainers

    async def enrol(self, key: ChainKey, *, confirm: bool = True) -> Receipt | None:
        """Ask for the key to the models, without getting on the roster. None if it has asked."""
        public = SealingKey.of_account(key).public
        return await self._send_unless(
            Refusal.ALREADY_ENROLLED, key, "enrol", public, confirm=confirm
        )

    async def join(self, key: ChainKey, *, confirm: bool = True) -> Receipt | None:
        """Enrol, and get on the roster. None if it is on the roster already."""
        public = SealingKey.of_account(key).public
        return await self._send_unless(Refusal.ALREADY_JOINED, key, "join", public, confirm=confirm)

    async def leave(self, key: ChainKey) -> Receipt | None:
        return await self._send_unless(Refusal.NOT_ON_THE_ROSTER, key, "leave")

    async def upload(
        self, key: ChainKey, round: int, cid: str, bid: int, *, confirm: bool = True
    ) -> Receipt:
        """Commit to an update. Put its file in the store only once the round shows as closed."""
        return await self._send(
            key, "uploadLocalModel", round, split_cid(cid), bid, confirm=confirm
        )

    async def claim(self, key: ChainKey, to: str | None = None) -> int:
        """The wei paid out, which may be 0."""
        receipt = await self._send_unless(Refusal.NOTHING_TO_CLAIM, key, "claim", to or key.address)
        return int(self.contract.event_in(receipt, "Claimed")[1]) if receipt else 0

    # Members

    async def post_keys(
        self, key: ChainKey, cid: str, count: int, *, confirm: bool = True
    ) -> Receipt | None:
        """Name this member's key file for the first `count` readers. None if it has done so."""
        arguments = (split_cid(cid), count)
        return await self._send_unless(
            Refusal.KEYS_POSTED, key, "postKeys", *arguments, confirm=confirm
        )

    async def settle(
        self,
        key: ChainKey,
        settlement: Settlement,
        signatures: Iterable[bytes],
        *,
        confirm: bool = True,
    ) -> Receipt | None:
        """None if the round is settled already. `key` pays the gas; a member gets it back."""
        return await self._send_unless(
            Refusal.ALREADY_SETTLED,
            key,
            "settleRound",
            settlement.epoch,
            settlement.round,
            *settlement.cid_fields,
            [award.packed() for award in settlement.awards],
            b"".join(signatures),
            confirm=confirm,
        )

    # The publisher

    async def expect_reference(self, key: ChainKey, *, confirm: bool = True) -> Receipt:
        """Make the first round that can still take a reference wait a while for one."""
        return await self._send(key, "expectReference", confirm=confirm)

    async def upload_reference(
        self,
        key: ChainKey,
        round: int,
        cid: str,
        metrics: Mapping[str, float] | None = None,
        *,
        confirm: bool = True,
    ) -> Receipt:
        """Commit to the round's reference. `metrics` are of the model that it starts from."""
        arguments = (round, split_cid(cid), encode_metrics(metrics) if metrics else b"")
        return await self._send(key, "uploadReference", *arguments, confirm=confirm)

    async def report_metrics(
        self, key: ChainKey, round: int, metrics: Mapping[str, float], *, confirm: bool = True
    ) -> Receipt:
        """Of the model after `round`."""
        return await self._send(
            key, "reportMetrics", round, encode_metrics(metrics), confirm=confirm
        )

    async def stop(self, key: ChainKey) -> Receipt | None:
        """End the task once the open round is settled. Anyone may end it if that is overdue."""
        return await self._abandon(key) or await self._send_unless(Refusal.TASK_ENDED, key, "stop")

    async def refund(self, key: ChainKey, to: str | None = None) -> int:
        """The unspent wei paid back, once the task has ended or the committee is overdue."""
        while True:
            try:
                receipt = await self._send_unless(
                    Refusal.NOTHING_TO_REFUND, key, "refund", to or key.address
                )
            except Reverted as refusal:
                if refusal.reason == Refusal.TASK_NOT_FINISHED:
                    await finish_task(self._meta, key, self.address, confirm=False)
                elif refusal.reason != Refusal.TASK_NOT_ENDED or not await self._abandon(key):
                    raise
            else:
                return int(self.contract.event_in(receipt, "Refunded")[0]) if receipt else 0

    async def _abandon(self, key: ChainKey) -> Receipt | None:
        return await self._send_unless(Refusal.NOT_OVERDUE, key, "abandon")

    async def _send(
        self, key: ChainKey, function: str, *arguments: object, confirm: bool = True
    ) -> Receipt:
        self._check_callable(function)
        return await self.contract.send(key, function, *arguments, confirm=confirm)

    async def _send_unless(
        self,
        needless: Refusal,
        key: ChainKey,
        function: str,
        *arguments: object,
        confirm: bool = True,
    ) -> Receipt | None:
        self._check_callable(function)
        return await send_unless(
            needless, self.contract, key, function, *arguments, confirm=confirm
        )

    def _check_callable(self, function: str) -> None:
        """Tasks of earlier contracts refuse some functions."""

    def _settled(self, block: int, fields: list[Any]) -> SettledRound:
        round, model, plain, verdict, spent = fields
        return SettledRound(
            round, block, join_cid(*model), _optional_cid(*verdict), spent, join_cid(*plain)
        )

    def _status(self, fields: tuple[Any, ...]) -> dict[str, Any]:
        time, epoch, phase, round, last, closes_at, count, digest, *rest = fields
        model, plain, verdict, reference, awaits_reference, reader_count = rest
        return {
            "chain_id": self.contract.chain.id,
            "task": self.address,
            "time": time,
            "epoch": epoch,
            "phase": Phase(phase),
            "round": round,
            "last_round": last,
            "closes_at": closes_at,
            "publish_until": closes_at and closes_at + self.settings.publish_seconds,
            "upload_count": count,
            "uploads_digest": digest,
            "model": join_cid(*model),
            "plain_model": join_cid(*plain),
            "verdict": _optional_cid(*verdict),
            "reference": _optional_cid(*reference),
            "awaits_reference": awaits_reference,
            "reader_count": reader_count,
        }


def _optional_cid(codec: int, digest: bytes) -> str | None:
    return join_cid(codec, digest) if codec else None
