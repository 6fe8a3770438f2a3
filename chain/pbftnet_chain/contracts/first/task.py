"""A task of the first contracts. Its files are not sealed, and it has no fee and no reference."""

import json
from typing import Any, Self, override

from pbftnet import ConfigError
from pbftnet_chain.contracts.eip712 import NO_CID
from pbftnet_chain.contracts.reputation import WHOLE_ROUND
from pbftnet_chain.contracts.rounds import Funds, KeyFile, Reader, SettledRound, TrainerAccount
from pbftnet_chain.contracts.task import Task
from pbftnet_chain.evm.contract import Contract
from pbftnet_chain.evm.transactions import Receipt
from pbftnet_chain.keys import ChainKey
from pbftnet_chain.task_settings import TaskSettings
from pbftnet_chain.units import ONE

_WAYS_OUT = {"claim", "leave", "refund", "stop"}


class FirstTask(Task):
    version = 1

    @classmethod
    @override
    async def open(cls, meta: Contract, address: str, publisher: str, not_before: int) -> Self:
        contract = Contract(meta.chain, "first/Task", address)
        _, fields = await contract.read("getSettings", confirmed=False)
        rounds, budget, *numbers, model, rule, extra = fields
        name = json.dumps(rule.decode(errors="replace")).encode()
        description = b'{"rule":%b,"rule_version":1,"extra":%b}' % (name, extra)
        fields = (rounds, budget, 0, *numbers, model, model)
        settings = TaskSettings.from_fields(fields, [], description)
        return cls(contract, meta, publisher, settings, not_before)

    @override
    async def account(self, trainer: str, *, confirmed: bool = True) -> TrainerAccount:
        fields = await self.contract.read("getAccount", trainer, confirmed=confirmed)
        claimable, bid, score, since, last_upload, *_ = fields
        gained, lost = (max(signed, 0) * WHOLE_ROUND // ONE for signed in (score, -score))
        return TrainerAccount(claimable, bid, since, last_upload, gained, lost, faults=0)

    @override
    async def funds(self) -> Funds:
        escrow, paid, claimable, refunded, remaining = await self.contract.read("getFunds")
        return Funds(escrow, paid, claimable, 0, refunded, remaining)

    @override
    async def readers(self, *, confirmed: bool = True) -> list[Reader]:
        return []

    @override
    async def key_files(self, *, confirmed: bool = True) -> list[KeyFile]:
        return []

    @override
    async def metrics(self) -> dict[int, dict[str, float]]:
        return {}

    @override
    async def release_time(self) -> int | None:
        return None

    @override
    async def _abandon(self, key: ChainKey) -> Receipt | None:
        """Here the refund itself ends an overdue task."""
        return None

    @override
    def _check_callable(self, function: str) -> None:
        if function not in _WAYS_OUT:
            raise ConfigError(
                f"{self.address} is a task of the first contracts, in which only pbftnet 0.1 can "
                "take part. Ask its publisher to stop it, and to publish it again."
            )

    @override
    def _settled(self, block: int, fields: list[Any]) -> SettledRound:
        round, model, verdict, spent = fields
        return super()._settled(block, [round, model, model, verdict, spent])

    @override
    def _status(self, fields: tuple[Any, ...]) -> dict[str, Any]:
        _, *common, model, verdict = fields
        return super()._status((*common, model, model, verdict, NO_CID, False, 0))
