"""The task contract. Reads give confirmed state, and writes return once they are confirmed."""

from collections.abc import Iterable
from typing import Any

from pbftnet import ConfigError
from pbftnet_chain.contracts.eip712 import Settlement
from pbftnet_chain.contracts.rounds import (
    Funds,
    Phase,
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
from pbftnet_chain.stores.cid import join_cid, split_cid
from pbftnet_chain.task_settings import TaskSettings
from pbftnet_chain.units import parse_address


class Task:
    """Get one from `Meta.task`, which checks that the meta contract made it."""

    def __init__(self, contract: Contract, publisher: str, settings: TaskSettings) -> None:
        self.contract = contract
        self.address = contract.address
        self.publisher = publisher
        self.settings = settings

    async def status(self, *, confirmed: bool = True) -> RoundStatus:
        """Cheap whatever the number of trainers, so this is the one to poll."""
        fields = await self.contract.read("getStatus", confirmed=confirmed)
        return RoundStatus(**self._status(fields))

    async def state(self, *, confirmed: bool = True) -> RoundState:
        status, roster, uploads = await self.contract.read("getRound", confirmed=confirmed)
        return RoundState(
            **self._status(status),
            roster=tuple(map(parse_address, roster)),
            uploads=tuple(
                Upload(parse_address(trainer), join_cid(*cid), *numbers)
                for trainer, cid, *numbers in uploads
            ),
        )

    async def account(self, trainer: str, *, confirmed: bool = True) -> TrainerAccount:
        *fields, _ = await self.contract.read("getAccount", trainer, confirmed=confirmed)
        return TrainerAccount(*fields)

    async def funds(self) -> Funds:
        return Funds(*await self.contract.read("getFunds"))

    async def history(self) -> list[SettledRound]:
        return [
            SettledRound(round, block, join_cid(*model), _optional_cid(*verdict), spent)
            async for block, (round, model, verdict, spent) in self.contract.events("RoundSettled")
        ]

    async def model(self, round: int | None = None) -> str:
        """The CID of the newest model, or of the one after `round`; round 0 gives the initial."""
        if round is None:
            return (await self.status()).model
        models = [self.settings.initial_model, *(settled.model for settled in await self.history())]
        if not 0 <= round < len(models):
            raise ConfigError(f"round {round} is not settled; {len(models) - 1} rounds are.")
        return models[round]

    async def join(self, key: ChainKey, *, confirm: bool = True) -> Receipt | None:
        """None if it is on the roster already."""
        return await self._send_unless("already joined", key, "join", confirm=confirm)

    async def leave(self, key: ChainKey) -> Receipt | None:
        return await self._send_unless("not on the roster", key, "leave")

    async def upload(
        self, key: ChainKey, round: int, cid: str, bid: int, *, confirm: bool = True
    ) -> Receipt:
        """Commit to an update. Put its file in the store only once the round shows as closed."""
        arguments = (round, split_cid(cid), bid)
        return await self.contract.send(key, "uploadLocalModel", *arguments, confirm=confirm)

    async def settle(
        self,
        key: ChainKey,
        settlement: Settlement,
        signatures: Iterable[bytes],
        *,
        confirm: bool = True,
    ) -> Receipt | None:
        """None if the round is settled already. `key` only pays for the gas."""
        return await self._send_unless(
            "already settled",
            key,
            "settleRound",
            settlement.epoch,
            settlement.round,
            split_cid(settlement.model),
            settlement.verdict_fields,
            settlement.awards,
            b"".join(signatures),
            confirm=confirm,
        )

    async def claim(self, key: ChainKey, to: str | None = None) -> int:
        """The wei paid out, which may be 0."""
        receipt = await self._send_unless("nothing to claim", key, "claim", to or key.address)
        return int(self.contract.event_in(receipt, "Claimed")[1]) if receipt else 0

    async def stop(self, key: ChainKey) -> Receipt | None:
        """End the task once the open round is settled."""
        return await self._send_unless("the task has ended", key, "stop")

    async def refund(self, key: ChainKey, to: str | None = None) -> int:
        """The unspent wei paid back, once the task has ended or the committee is overdue."""
        receipt = await self._send_unless("nothing to refund", key, "refund", to or key.address)
        return int(self.contract.event_in(receipt, "Refunded")[0]) if receipt else 0

    async def _send_unless(
        self, done: str, key: ChainKey, function: str, *arguments: object, confirm: bool = True
    ) -> Receipt | None:
        try:
            return await self.contract.send(key, function, *arguments, confirm=confirm)
        except Reverted as refusal:
            if refusal.reason != done:
                raise
            return None

    def _status(self, fields: tuple[Any, ...]) -> dict[str, Any]:
        block, time, epoch, phase, round, last, closes_at, count, digest, model, verdict = fields
        return {
            "chain_id": self.contract.chain.id,
            "task": self.address,
            "block": block,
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
            "verdict": _optional_cid(*verdict),
        }


def _optional_cid(codec: int, digest: bytes) -> str | None:
    return join_cid(codec, digest) if codec else None
