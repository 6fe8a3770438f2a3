"""A deployed meta contract whose members are only keys, so that a test can play every part."""

import asyncio
import contextlib
import re
import secrets

import pytest

from pbftnet import Committee, Member
from pbftnet_chain import (
    Award,
    ChainKey,
    ChainSettings,
    Meta,
    Reverted,
    Role,
    TaskSettings,
    cid_of,
    open_chain,
)

TERMS = {"rounds": 3, "budget": 1000, "bid_cap": 500, "initial_model": cid_of(b"initial")}


def make_members(keys, first_id=0):
    return tuple(
        Member(id, secrets.token_bytes(32), f"/ip4/127.0.0.1/tcp/{7400 + id}", key.address)
        for id, key in enumerate(keys, first_id)
    )


def refused(reason):
    return pytest.raises(Reverted, match=re.escape(reason))


async def send_dearly(binding, key, *call, price=10**13):
    """Gives the gas used. By default at a price that sends a task's fees to a block's builder."""
    chain, contract = binding.contract.chain, binding.contract
    nonce = int(await chain.rpc.request("eth_getTransactionCount", key.address, "latest"), 16)
    fields = {"to": contract.address, "data": contract.calldata(*call), "gas": 1_000_000}
    fields |= {"maxFeePerGas": price, "maxPriorityFeePerGas": price}
    raw = key.sign_transaction(fields | {"chainId": chain.id, "nonce": nonce})
    hash = await chain.rpc.request("eth_sendRawTransaction", "0x" + raw.hex())
    while not (receipt := await chain.rpc.request("eth_getTransactionReceipt", hash)):
        await asyncio.sleep(chain.poll_seconds)
    return int(receipt["gasUsed"], 16)


class World:
    def __init__(self, meta, committee, members):
        self.chain = meta.chain
        self.meta = meta
        self.committee = committee
        self.members = members
        self.quorum = members[: committee.quorum]

    async def accounts(self, count, role=None):
        """New keys with money, admitted if a role is given."""
        keys = await funded_keys(self.chain, count)
        if role is not None:
            await self.meta.admit(self.quorum, role, [key.address for key in keys])
        return keys

    async def task(self, trainers=3, publisher=None, **terms):
        """A task whose first round is open: gives it, its publisher and its trainers."""
        if publisher is None:
            (publisher,) = await self.accounts(1, Role.PUBLISHER)
        if isinstance(trainers, int):
            trainers = await self.accounts(trainers, Role.TRAINER)
        settings = TaskSettings(**TERMS | {"first_roster": len(trainers) or 1} | terms)
        task = await self.meta.publish(publisher, settings, label=secrets.token_hex())
        for trainer in trainers:
            await task.join(trainer)
        return task, publisher, trainers

    async def upload(self, task, trainers, bid=100):
        round = (await task.status(confirmed=False)).round
        for trainer in trainers:
            await task.upload(trainer, round, cid_of(f"{round} {trainer.address}".encode()), bid)

    async def propose(self, task, awards=()):
        """A settlement with a new model, if it pays for one."""
        status = await task.status(confirmed=False)
        name = f"model {status.round} of {task.address}"
        is_bought = any(award.payment for award in awards)
        return status.settlement(
            epoch=status.epoch,
            model=cid_of(f"sealed {name}".encode()) if is_bought else None,
            plain_model=cid_of(name.encode()) if is_bought else None,
            verdict=cid_of(f"verdict {status.round}".encode()),
            awards=awards,
        )

    def sign(self, settlement, signers=None):
        return [key.sign(settlement.digest()) for key in signers or self.quorum]

    async def settle(self, task, awards=()):
        settlement = await self.propose(task, awards)
        return await task.settle(self.members[0], settlement, self.sign(settlement))

    async def play_round(self, task, trainers, scores=None, payment=100):
        await self.upload(task, trainers)
        scores = scores or [0] * len(trainers)
        awards = [Award(t.address, s, payment) for t, s in zip(trainers, scores, strict=True)]
        return await self.settle(task, awards)

    async def pass_time(self, seconds):
        await self.chain.rpc.request("evm_increaseTime", seconds)
        await self.chain.rpc.request("evm_mine")


async def funded_keys(chain, count):
    keys = [ChainKey.generate() for _ in range(count)]
    for key in keys:
        await chain.fund(key.address)
    return keys


@contextlib.asynccontextmanager
async def open_world(rpc, nodes=4, **rules):
    async with open_chain(ChainSettings(rpc=rpc)) as chain:
        chain.poll_seconds = 0.005
        keys = await funded_keys(chain, nodes)
        committee = Committee(id=secrets.token_bytes(32), members=make_members(keys))
        yield World(await Meta.deploy(chain, keys[0], committee, **rules), committee, keys)
