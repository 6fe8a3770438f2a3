import asyncio
import re
from pathlib import Path

import pytest

from pbftnet_chain import MAX_TRAINERS, ONE, Award, Phase, Role, cid_of
from tests.chain.gas import measure
from tests.chain.world import open_world, refused

DOCS = Path(__file__).parents[2] / "docs" / "contracts.md"
TRANSACTION_GAS_CAP = 2**24
"""EIP-7825, which is less than any block holds."""


async def test_the_documented_gas_is_true_and_settling_20_trainers_costs_under_250k(anvil):
    rows = re.findall(
        r"^\| (.+) \| ([\d,]+) \|$", DOCS.read_text().split("## Gas")[1], re.MULTILINE
    )
    gas = await measure(anvil)
    assert gas == pytest.approx({name: int(n.replace(",", "")) for name, n in rows}, rel=0.01)
    assert max(used for name, used in gas.items() if "settleRound" in name) <= 250_000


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

        receipt = await world.settle(task, [Award(t.address, -ONE, 3) for t in trainers])
        assert receipt.gas_used < TRANSACTION_GAS_CAP / 4
        assert sorted((await task.state()).roster) == sorted(
            trainer.address for trainer in (extra, *trainers[1:])
        )
        await world.pass_time(3600)
        await world.settle(task)
        for _ in range(2):
            assert await world.meta.open_tasks() == [task.address]
            receipt = await world.meta.contract.send(publisher, "finishTask", task.address)
            assert receipt.gas_used < TRANSACTION_GAS_CAP / 2
        assert await world.meta.open_tasks() == []
        means = await asyncio.gather(*(world.meta.reputation(t.address) for t in trainers))
        assert {mean.indirect for mean in means} == {-1}
