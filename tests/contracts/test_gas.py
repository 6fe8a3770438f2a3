import asyncio
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from pbftnet import Committee
from pbftnet_chain import MAX_TRAINERS, ONE, Award, Meta, Phase, Refusal, Role, TaskSettings, cid_of
from pbftnet_chain.contracts.eip712 import handover_digest
from pbftnet_chain.task_settings import MAX_EXTRA_BYTES
from tests.chain.world import TERMS, make_members, open_world, refused
from tests.contracts.gas import measure

DOCS = Path(__file__).parents[2] / "docs/reference/contracts.md"
TRANSACTION_GAS_CAP = 2**24
"""EIP-7825, which is less than any block holds."""


def is_later_settlement(name):
    return "settleRound" in name and "first round" not in name


async def test_the_documented_gas_is_true_and_settling_20_trainers_costs_under_250k(anvil):
    rows = re.findall(
        r"^\| (.+) \| ([\d,]+) \|$", DOCS.read_text().split("## Gas")[1], re.MULTILINE
    )
    gas = await measure(anvil)
    assert gas == pytest.approx({name: int(n.replace(",", "")) for name, n in rows}, rel=0.01)
    assert max(used for name, used in gas.items() if is_later_settlement(name)) <= 250_000


async def test_a_full_roster_settles_and_finishes_within_a_transactions_gas(anvil):
    async with open_world(anvil, min_rounds=1) as world:
        extra, *trainers = await world.accounts(MAX_TRAINERS + 1, Role.TRAINER)
        task, publisher, _ = await world.task([], rounds=2, first_roster=MAX_TRAINERS)
        await asyncio.gather(*(task.join(trainer) for trainer in trainers))
        with refused("roster is full"):
            await task.join(extra)
        await asyncio.gather(*(task.upload(t, 1, cid_of(t.address.encode()), 3) for t in trainers))
        state = await task.state()
        assert (state.phase, len(state.uploads)) == (Phase.CLOSED, MAX_TRAINERS)
        await task.leave(trainers[0])
        assert (await task.join(extra)).gas_used < TRANSACTION_GAS_CAP / 8
        with refused("roster is full"):
            await task.join(trainers[0])

        receipt = await world.settle(task, [Award(t.address, ONE, 3) for t in trainers])
        assert receipt.gas_used < TRANSACTION_GAS_CAP / 4
        assert sorted((await task.state()).roster) == sorted(
            trainer.address for trainer in (extra, *trainers[1:])
        )
        await task.stop(publisher)
        await world.pass_time(3600)
        for _ in range(3):
            assert await world.meta.open_tasks() == [task.address]
            receipt = await world.meta.contract.send(publisher, "finishTask", task.address)
            assert receipt.gas_used < TRANSACTION_GAS_CAP / 2
        assert await world.meta.open_tasks() == []
        means = await asyncio.gather(*(world.meta.reputation(t.address) for t in trainers))
        assert [mean.indirect for mean in means] == pytest.approx([1 / 3] * len(means), abs=0.001)


async def test_the_largest_task_can_be_published(anvil):
    async with open_world(anvil) as world:
        *absent, last = sorted(
            await world.accounts(3, Role.TRAINER), key=lambda k: k.address.lower()
        )
        weights = {f"{number:#042x}": number for number in range(1, MAX_TRAINERS)}
        extra = {"notes": "é" * (MAX_EXTRA_BYTES // 2 - 6)}
        (publisher,) = await world.accounts(1, Role.PUBLISHER)
        settings = TaskSettings(**TERMS, trainers=weights | {last.address: 1}, extra=extra)
        task = await world.meta.publish(publisher, settings)
        assert int((await world.chain.block("latest"))["gasUsed"], 16) < TRANSACTION_GAS_CAP
        assert (task.settings.trainers, task.settings.extra) == (settings.trainers, extra)
        await task.join(last)
        with refused(Refusal.NOT_LISTED):
            await task.join(absent[0])


async def test_the_largest_committee_can_be_deployed_and_replaced(anvil):
    async with open_world(anvil, 1) as world:
        keys = await world.accounts(64)
        members = tuple(replace(m, address="/dns/" + "x" * 315) for m in make_members(keys))
        committee = Committee(id=bytes(32), members=members)
        meta = await Meta.deploy(world.chain, keys[0], committee)
        digest = handover_digest(world.chain.id, meta.address, 1, members)
        receipt = await meta.hand_over(keys[0], 1, members, [key.sign(digest) for key in keys])
        assert receipt.gas_used < TRANSACTION_GAS_CAP
        assert (await meta.view()).committee.members == members


async def test_one_publisher_cannot_take_every_place_for_a_task(anvil):
    async with open_world(anvil) as world:
        greedy, other = await world.accounts(2, Role.PUBLISHER)
        for _ in range(64):
            task, _, _ = await world.task([], greedy)
        with refused(Refusal.TOO_MANY_OWN_TASKS):
            await world.task([], greedy)
        await world.task([], other)
        await task.stop(greedy)
        await task.refund(greedy)
        await world.task([], greedy)
