"""The meta contract. Reads give confirmed state, and writes return once they are confirmed."""

import asyncio
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple, Self

from pbftnet import Committee, ConfigError, Member
from pbftnet_chain.contracts.calls import finish_task, read_pages, send_unless
from pbftnet_chain.contracts.eip712 import admissions_digest, member_fields
from pbftnet_chain.contracts.first.task import FirstTask
from pbftnet_chain.contracts.refusals import Refusal
from pbftnet_chain.contracts.reputation import Reputation
from pbftnet_chain.contracts.rounds import Phase
from pbftnet_chain.contracts.task import Task
from pbftnet_chain.errors import Reverted
from pbftnet_chain.evm.client import Chain, check_chain_id
from pbftnet_chain.evm.contract import Contract, create_contract
from pbftnet_chain.evm.journal import Journal
from pbftnet_chain.evm.transactions import Receipt
from pbftnet_chain.keys import ChainKey
from pbftnet_chain.stores.cid import split_cid
from pbftnet_chain.task_settings import TaskSettings
from pbftnet_chain.units import ONE, parse_address, to_fixed

NOBODY = "0x" + "00" * 20
MAX_ADMISSIONS = 128
DAY_S = 86400


class Role(IntEnum):
    """What the committee admits an account as."""

    PUBLISHER = 0
    TRAINER = 1


class ChainView(NamedTuple):
    """The committee and its view, as far as the chain knows."""

    committee: Committee
    view: int

    @property
    def primary(self) -> Member:
        return self.committee.primary(self.view)


class ModelRecord(NamedTuple):
    """A settlement that made a model. It shows where the file came from, and no right to it."""

    owner: str
    """The publisher of the task."""
    task: str
    round: int
    block: int


class Origin(NamedTuple):
    """What never changes about a meta contract."""

    version: int
    created_at: int
    predecessor: Meta | None


class Meta:
    """A committee's meta contract. Get one from `open_meta`.

    Its predecessors are those that `deploy --from` replaced. Their tasks are reached through it.
    """

    def __init__(self, chain: Chain, address: str) -> None:
        self.chain = chain
        self.address = parse_address(address)
        # A function that both versions have is the same in each.
        self.contract = Contract(chain, "Meta", self.address)
        self._origin: Origin | None = None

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
        predecessor: str = NOBODY,
        journal: Journal | None = None,
    ) -> Self:
        """`key` only pays. A task with fewer scored rounds or trainers gives no gain.

        With a `journal`, a call after an interrupted one goes on from there.
        """
        members = member_fields(committee.members)
        blueprint = await create_contract(chain, key, "Task", journal=journal, confirm=False)
        rules = (grace_days * DAY_S, min_rounds, min_trainers, predecessor)
        arguments = (committee.id, committee.epoch, members, blueprint.created, *rules)
        receipt = await create_contract(chain, key, "Meta", *arguments, journal=journal)
        return cls(chain, str(receipt.created))

    async def check(self) -> None:
        """Raises unless the RPC address serves the right chain, with a meta contract here."""
        await check_chain_id(self.chain)
        await self.origin()

    async def origin(self) -> Origin:
        self._origin = self._origin or await self._read_origin()
        return self._origin

    async def check_current(self) -> None:
        """Raises if this is one of the first contracts, which run no new task."""
        if (await self.origin()).version != Task.version:
            raise ConfigError(
                f"{self.address} is a meta contract of pbftnet 0.1, which this release only reads "
                f"and withdraws from. An operator runs `pbftnet deploy --from {self.address}`, and "
                "shares the new committee file."
            )

    async def rules(self) -> dict[str, int]:
        """The `grace_days`, `min_rounds` and `min_trainers` that it was deployed with."""
        grace, rounds, trainers = [
            await self.contract.read(name, confirmed=False)
            for name in ("graceSeconds", "minRounds", "minTrainers")
        ]
        return {"grace_days": grace // DAY_S, "min_rounds": rounds, "min_trainers": trainers}

    async def coordinates(self) -> dict[str, object]:
        """What a [chain] table needs to find this contract."""
        _, oldest = (await self._lineage())[-1]
        first_block = await self.chain.block_at(oldest.created_at)
        return {"chain_id": self.chain.id, "meta": self.address, "first_block": first_block}

    # The committee

    async def view(self, *, confirmed: bool = True) -> ChainView:
        id, epoch, view, fields = await self.contract.read("getCommittee", confirmed=confirmed)
        members = tuple(
            Member(number, public_key, multiaddr, account)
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

    async def ever_admitted(self) -> dict[Role, set[str]]:
        """Those who have since been removed too. This searches the logs, and the predecessors'."""
        accounts: dict[Role, set[str]] = {role: set() for role in Role}
        for meta, origin in await self._lineage():
            events = meta.contract.events("StandingChanged", since=origin.created_at)
            async for _, (account, role, _) in events:
                accounts[Role(role)].add(account)
        return accounts

    # Tasks

    async def publish(self, key: ChainKey, settings: TaskSettings, *, label: str = "") -> Task:
        """Create a task and pay its escrow. The initial model should be in the store already.

        If `published` finds one, that is given and nothing is paid. To run the same task twice at
        once, give each a `label` of its own.
        """
        await self.check_current()
        identity = settings.identity(label)
        serial, latest = await self._publications(key.address, identity)
        if running := await self._if_running(latest):
            return running
        lag = await self.chain.confirmation_seconds()
        if min(settings.upload_seconds, settings.publish_seconds) <= lag:
            raise ConfigError(
                f"this chain takes {lag} s to confirm a block, so trainers would miss every "
                "deadline. Make upload_seconds and publish_seconds well longer than that."
            )
        size = len((await self.view(confirmed=False)).committee.members)
        settings = settings.priced(await self.chain.gas_price(), members=size)
        call = (key, "addTaskAddress", *settings.to_fields(), identity, serial)
        # Another process may be first. The contract takes a serial once, so a repeat pays nothing.
        while (found := await self._publications(key.address, identity))[0] <= serial:
            await send_unless(
                Refusal.ALREADY_PUBLISHED, self.contract, *call, value=settings.escrow
            )
        return await self.task(found[1])

    async def published(
        self, publisher: str, settings: TaskSettings, *, label: str = ""
    ) -> Task | None:
        """Its newest task with these terms, plain model and label, unless that has ended."""
        await self.check_current()
        _, latest = await self._publications(publisher, settings.identity(label))
        return await self._if_running(latest)

    async def task(self, address: str) -> Task:
        """Keep the result: a task's address fixes its publisher and settings."""
        address = parse_address(address)
        for meta, origin in await self._lineage():
            publisher, _, _ = await meta.contract.read("tasks", address, confirmed=False)
            if publisher != NOBODY:
                kind = FirstTask if origin.version == FirstTask.version else Task
                return await kind.open(meta.contract, address, publisher, origin.created_at)
        raise ConfigError(f"{address} is no task of this committee. See `pbftnet task list`.")

    async def open_tasks(self, *, confirmed: bool = True) -> list[str]:
        """Those that `finish_task` has not dealt with, in no fixed order. Some may have ended."""
        return list(await self.contract.read("getOpenTasks", confirmed=confirmed))

    async def all_tasks(self) -> list[str]:
        """Oldest first, the predecessors' too."""
        addresses: list[str] = []
        for meta, origin in reversed(await self._lineage()):
            if origin.version == FirstTask.version:
                events = meta.contract.events("TaskAdded", since=origin.created_at)
                addresses += [fields[0] async for _, fields in events]
            else:
                addresses += await read_pages(meta.contract, "getTasks")
        return addresses

    async def finish_task(self, key: ChainKey, task: str, *, confirm: bool = True) -> None:
        """Credit an ended task's scores to reputations. Anyone may, and a repeat does nothing."""
        await finish_task(self.contract, key, task, confirm=confirm)

    async def reputation(
        self, trainer: str, publisher: str = NOBODY, alpha: float = 0.5, *, confirmed: bool = True
    ) -> Reputation:
        """With no publisher, `indirect` is what one who has never met the trainer sees."""
        arguments = (trainer, publisher, to_fixed(alpha))
        fixed = await self.contract.read("getReputation", *arguments, confirmed=confirmed)
        return Reputation(*(value / ONE for value in fixed))

    async def model_records(self, cid: str) -> list[ModelRecord]:
        """The settlements that made the plain file with this CID, oldest first."""
        codec, digest = split_cid(cid)
        return [
            ModelRecord(owner, task, round, block)
            for meta, origin in reversed(await self._lineage())
            async for block, (_, task, owner, recorded_codec, round) in meta.contract.events(
                "ModelRecorded", digest, since=origin.created_at
            )
            if recorded_codec == codec
        ]

    async def _publications(self, publisher: str, identity: bytes) -> tuple[int, str]:
        count, latest = await self.contract.read(
            "publications", publisher, identity, confirmed=False
        )
        return count, latest

    async def _if_running(self, address: str) -> Task | None:
        if address == NOBODY:
            return None
        task = await self.task(address)
        return None if (await task.status(confirmed=False)).phase is Phase.ENDED else task

    async def _lineage(self) -> list[tuple[Meta, Origin]]:
        """This contract and its predecessors, newest first."""
        origin = await self.origin()
        earlier = await origin.predecessor._lineage() if origin.predecessor else []
        return [(self, origin), *earlier]

    async def _read_origin(self) -> Origin:
        try:
            version = await self.contract.read("VERSION", confirmed=False)
        except Reverted:
            raise self.contract.impostor() from None
        if version == FirstTask.version:
            first = Contract(self.chain, "first/Meta", self.address)
            block = await self.chain.block(hex(await first.read("firstBlock", confirmed=False)))
            return Origin(version, int(block["timestamp"], 16), None)
        if version != Task.version:
            raise ConfigError(f"{self.address} is from a later pbftnet. Upgrade to use it.")
        created_at = await self.contract.read("createdAt", confirmed=False)
        earlier = await self.contract.read("predecessor", confirmed=False)
        return Origin(version, created_at, None if earlier == NOBODY else Meta(self.chain, earlier))
