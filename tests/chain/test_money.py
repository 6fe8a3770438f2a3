"""Escrow, claims, stopping and refunds."""

from pathlib import Path

import eth_abi
import pytest
from eth_utils import keccak

from pbftnet_chain import Award, ChainKey, Funds, Phase, Reverted, Role, TaskSettings, cid_of
from pbftnet_chain.contracts.__main__ import compile_contract
from pbftnet_chain.evm.transactions import Transaction
from pbftnet_chain.stores.cid import split_cid
from tests.chain.world import TERMS, refused

GRACE_S = 14 * 86400


@pytest.fixture(scope="module")
def greedy_code():
    return bytes.fromhex(compile_contract(Path(__file__).with_name("Greedy.vy"))["code"][2:])


async def test_winners_claim_and_the_publisher_gets_the_rest(world):
    task, publisher, trainers = await world.task(2, rounds=2)
    savings = ChainKey.generate().address
    await world.play_round(task, trainers)
    with refused("has not ended"):
        await task.refund(publisher)
    await world.play_round(task, trainers, payment=60)
    with refused("not the publisher"):
        await task.refund(trainers[0])
    with refused("no recipient"):
        await task.claim(trainers[0], "0x" + "00" * 20)

    assert [await task.claim(trainers[0], savings) for _ in range(2)] == [160, 0]
    assert [await task.refund(publisher, savings) for _ in range(2)] == [1680, 0]
    assert await task.funds() == Funds(2000, paid=160, claimable=160, refunded=1680, remaining=0)
    assert await world.chain.balance(savings) == 1840
    assert await task.claim(trainers[1]) == 160
    assert await world.chain.balance(task.address) == 0


async def test_the_escrow_must_be_exact_and_is_never_paid_twice(world):
    (publisher,) = await world.accounts(1, Role.PUBLISHER)
    call = (publisher, "addTaskAddress", TaskSettings(**TERMS).to_fields(), bytes(32))
    for value in (2999, 3001):
        with refused("escrow"):
            await world.meta.contract.send(*call, value=value)
    await world.meta.contract.send(*call, value=3000)
    with pytest.raises(Reverted):
        await world.meta.contract.send(*call, value=3000)
    assert len(await world.meta.open_tasks()) == 1
    assert await world.chain.balance(world.meta.address) == 0


async def test_the_largest_amounts_do_not_spill_into_other_fields(world):
    (publisher,) = await world.accounts(1, Role.PUBLISHER)
    await world.chain.fund(publisher.address, 2**90)
    bid = 2**80 - 1
    task, _, (trainer,) = await world.task(1, publisher, rounds=256, budget=bid, bid_cap=bid)
    for _ in range(2):
        await world.upload(task, [trainer], bid)
        await world.settle(task, [Award(trainer.address, -7, bid)])
    assert await task.account(trainer.address) == (2 * bid, bid, -14, 1, 2, 2)
    assert await task.claim(trainer) == 2 * bid


async def test_stop_waits_for_the_open_round(world):
    task, publisher, trainers = await world.task(2)
    await world.upload(task, trainers[:1])
    with refused("not the publisher"):
        await task.stop(trainers[0])
    await task.stop(publisher)
    with refused("has not ended"):
        await task.refund(publisher)

    await world.upload(task, trainers[1:])
    await world.settle(task, [Award(trainer.address, 0, 100) for trainer in trainers])
    assert (await task.status()).phase is Phase.ENDED
    assert await task.refund(publisher) == 2800


async def test_a_task_that_nobody_joins_can_be_stopped_at_once(world):
    task, publisher, _ = await world.task(0)
    await world.meta.admit(world.quorum, Role.PUBLISHER, [publisher.address], remove=True)
    await task.stop(world.members[0])
    assert await task.refund(publisher) == 3000


async def test_a_dead_committee_strands_nothing_and_cannot_settle_afterwards(world):
    task, publisher, trainers = await world.task(1)
    await world.play_round(task, trainers)
    await world.upload(task, trainers)
    await world.pass_time(GRACE_S + task.settings.publish_seconds - 600)
    with refused("has not ended"):
        await task.refund(publisher)

    await world.pass_time(600)
    assert await task.refund(publisher) == 2900
    with refused("has not closed"):
        await world.settle(task, [Award(trainers[0].address, 0, 100)])
    assert await task.claim(trainers[0]) == 100
    await world.meta.finish_task(publisher, task.address)
    assert await world.meta.open_tasks() == []


async def test_a_reentrant_claim_or_refund_pays_once(world, greedy_code):
    (owner,) = await world.accounts(1)
    greedy = (await Transaction(world.chain, owner, None, greedy_code).send()).created
    for role in Role:
        await world.meta.admit(world.quorum, role, [greedy])

    async def forward(contract, *call, value=0):
        arguments = eth_abi.encode(
            ["address", "bytes"], [contract.address, contract.calldata(*call)]
        )
        data = keccak(b"forward(address,bytes)")[:4] + arguments
        await Transaction(world.chain, owner, greedy, data, value).send()

    fields = TaskSettings(**TERMS | {"rounds": 1, "first_roster": 2}).to_fields()
    await forward(world.meta.contract, "addTaskAddress", fields, bytes(32), value=1000)
    task = await world.meta.task(*await world.meta.open_tasks())
    (honest,) = await world.accounts(1, Role.TRAINER)
    await task.join(honest)
    await forward(task.contract, "join")
    await forward(task.contract, "uploadLocalModel", 1, split_cid(cid_of(b"")), 100)
    await world.upload(task, [honest], bid=500)
    await world.settle(task, [Award(greedy, 0, 100), Award(honest.address, 0, 500)])

    for function, balance in [("claim", 100), ("refund", 500)]:
        await forward(task.contract, function, greedy)
        assert await world.chain.balance(greedy) == balance
    assert await task.claim(honest) == 500
