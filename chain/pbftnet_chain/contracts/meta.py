"""The meta contract. Reads give confirmed state, and writes return once they are confirmed."""

import asyncio
import secrets
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple, Self

from pbftnet import Committee, ConfigError, Member
from pbftnet_chain.contracts.eip712 import admissions_digest, member_fields
from pbftnet_chain.contracts.task import Task
from pbftnet_chain.errors import Reverted
from pbftnet_chain.evm.client import Chain, check_chain_id
from pbftnet_chain.evm.contract import Contract, create_contract
from pbftnet_chain.evm.transactions import Receipt
from pbftnet_chain.keys import ChainKey
from pbftnet_chain.stores.cid import split_cid
from pbftnet_chain.task_settings import TaskSettings
from pbftnet_chain.units import ONE, parse_address, to_fixed

VERSION = 1
NOBODY = "0x" + "00" * 20
MAX_ADMISSIONS = 128


class Role(IntEnum):
    PUBLISHER = 0
    TRAINER = 1


class ChainView(NamedTuple):
    committee: Committee
    view: int

    @property
    def primary(self) -> Member:
        return self.committee.primary(self.view)


class Reputation(NamedTuple):
    direct: float
    indirect: float
    combined: float


class ModelRecord(NamedTuple):
    owner: str
    task: str
    round: int
    block: int


class Meta:
    def __init__(self, chain: Chain, address: str) -> None:
        self.chain = chain
        self.address = parse_address(address)
        self.contract = Contract(chain, "Meta", self.address)

    @classmethod
    async def deploy(
        cls,
        chain: Chain,
        key: ChainKey,
        committee: Committee,
        *,
        grace_days: int = 14,
        min_rounds: int = 3,
        min_trainers: int = 3,
    ) -> Self:
        """`key` only pays. A task with fewer scored rounds or trainers gives no reputation."""
        members = member_fields(committee.members)
        blueprint = await create_contract(chain, key, "Task", confirm=False)
        rules = (grace_days * 86400, min_rounds, min_trainers)
        arguments = (committee.id, committee.epoch, members, blueprint.created, *rules)
        return cls(chain, str((await create_contract(chain, key, "Meta", *arguments)).created))

    async def check(self) -> None:
        """Raises unless the RPC address serves the right chain, with a meta contract here."""
        await check_chain_id(self.chain)
        try:
            version = await self.contract.read("VERSION", confirmed=False)
        except Reverted:
            raise self.contract.impostor() from None
        if version != VERSION:
            raise ConfigError(f"{self.address} is from a later pbftnet. Upgrade to use it.")

    async def coordinates(self) -> dict[str, object]:
        """What a [chain] table needs to find this contract."""
        first_block = await self.contract.read("firstBlock", confirmed=False)
        return {"chain_id": self.chain.id, "meta": self.address, "first_block": first_block}

    async def view(self, *, confirmed: bool = True) -> ChainView:
        id, epoch, view, fields = await self.contract.read("getCommittee", confirmed=confirmed)
        members = tuple(
            Member(number, public_key, multiaddr, parse_address(account))
            for number, account, public_key, multiaddr in fields
        )
        return ChainView(Committee(id=id, members=members, epoch=epoch), view)

    async def change_view(
        self,
        key: ChainKey,
        epoch: int,
        view: int,
        signatures: Iterable[bytes] = (),
        *,
        confirm: bool = True,
    ) -> Receipt:
        """Vote as `key`, and carry others' signatures on `view_digest`."""
        arguments = (epoch, view, b"".join(signatures))
        return await self.contract.send(key, "changeView", *arguments, confirm=confirm)

    async def hand_over(
        self,
        key: ChainKey,
        epoch: int,
        members: Iterable[Member],
        signatures: Iterable[bytes],
        *,
        confirm: bool = True,
    ) -> Receipt:
        """Relay the old members' signatures on `handover_digest`."""
        arguments = (epoch, member_fields(members), b"".join(signatures))
        return await self.contract.send(key, "handOver", *arguments, confirm=confirm)

    async def is_admitted(self, account: str, role: Role, *, confirmed: bool = True) -> bool:
        standing = await self.contract.read("standings", account, role, confirmed=confirmed)
        return bool(standing % 2)

    async def admit(
        self, keys: Sequence[ChainKey], role: Role, accounts: Iterable[str], *, remove: bool = False
    ) -> dict[str, bool]:
        """Cast these members' votes; the first pays. Says who is admitted afterwards.

        Votes add up over calls within an epoch, so each operator may call with its own key alone.
        """
        epoch = await self.contract.read("epoch", confirmed=False)
        unique = list(dict.fromkeys(map(parse_address, accounts)))
        standings = await asyncio.gather(
            *(self.contract.read("standings", a, role, confirmed=False) for a in unique)
        )
        moves = [(a, role, s) for a, s in zip(unique, standings, strict=True) if s % 2 == remove]
        for start in range(0, len(moves), MAX_ADMISSIONS):
            batch = moves[start : start + MAX_ADMISSIONS]
            digest = admissions_digest(self.chain.id, self.address, epoch, batch)
            signatures = b"".join({key.sign(digest) for key in keys})
            await self.contract.send(keys[0], "voteAdmissions", epoch, batch, signatures)
        admitted = await asyncio.gather(
            *(self.is_admitted(a, role, confirmed=False) for a in unique)
        )
        return dict(zip(unique, admitted, strict=True))

    async def publish(self, key: ChainKey, settings: TaskSettings) -> Task:
        """Create a task and pay its escrow. The initial model should be in the store already."""
        lag = await self.chain.confirmation_seconds()
        if min(settings.upload_seconds, settings.publish_seconds) <= lag:
            raise ConfigError(
                f"this chain takes {lag} s to confirm a block, so trainers would miss every "
                "deadline. Make upload_seconds and publish_seconds well longer than that."
            )
        arguments = (settings.to_fields(), secrets.token_bytes(32))
        receipt = await self.contract.send(key, "addTaskAddress", *arguments, value=settings.escrow)
        return await self.task(self.contract.event_in(receipt, "TaskAdded")[0])

    async def task(self, address: str) -> Task:
        """Keep the result: a task's address fixes its publisher and settings."""
        address = parse_address(address)
        publisher, _, _ = await self.contract.read("tasks", address, confirmed=False)
        if publisher == NOBODY:
            raise ConfigError(f"{address} is no task of this committee. See `pbftnet task list`.")
        contract = Contract(self.chain, "Task", address)
        _, fields = await contract.read("getSettings", confirmed=False)
        return Task(contract, parse_address(publisher), TaskSettings.from_fields(fields))

    async def open_tasks(self) -> list[str]:
        """Those that `finish_task` has not dealt with, in no fixed order. Some may have ended."""
        return [parse_address(address) for address in await self.contract.read("getOpenTasks")]

    async def all_tasks(self) -> list[str]:
        """Oldest first. This searches the logs, so it is slow on a long chain."""
        return [parse_address(fields[0]) async for _, fields in self.contract.events("TaskAdded")]

    async def finish_task(self, key: ChainKey, task: str, *, confirm: bool = True) -> None:
        """Credit an ended task's scores to reputations. Anyone may, and a repeat does nothing."""
        try:
            while True:
                await self.contract.send(key, "finishTask", task, confirm=confirm)
                _, place, _ = await self.contract.read("tasks", task, confirmed=False)
                if place == 0:
                    return
        except Reverted as refusal:
            if refusal.reason != "already finished":
                raise

    async def reputation(
        self, trainer: str, publisher: str = NOBODY, alpha: float = 0.5
    ) -> Reputation:
        """With no publisher, `indirect` is the mean score of all the trainer's tasks."""
        fixed = await self.contract.read("getReputation", trainer, publisher, to_fixed(alpha))
        return Reputation(*(value / ONE for value in fixed))

    async def model_records(self, cid: str) -> list[ModelRecord]:
        """The settlements that made this model, oldest first."""
        codec, digest = split_cid(cid)
        events = self.contract.events("ModelRecorded", digest)
        return [
            ModelRecord(parse_address(owner), parse_address(task), round, block)
            async for block, (_, task, owner, recorded_codec, round) in events
            if recorded_codec == codec
        ]
