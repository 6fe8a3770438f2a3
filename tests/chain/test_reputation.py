"""Reputation across tasks and publishers, and who can mint it."""

import pytest

from pbftnet_chain import ONE, Award, Role, TaskSettings, cid_of, to_fixed
from pbftnet_chain.evm.contract import Contract, artefact
from pbftnet_chain.evm.transactions import Transaction
from pbftnet_chain.stores.cid import split_cid
from tests.chain.world import TERMS, open_world, refused

BLUEPRINT_HEADER_BYTES = 13


@pytest.fixture
async def world(rpc):
    async with open_world(rpc, min_rounds=1, min_trainers=2) as world:
        yield world


async def run_task(world, publisher, trainers, scores):
    task, _, _ = await world.task(trainers, publisher, rounds=1, reputation_threshold=-1)
    await world.play_round(task, trainers, [to_fixed(score) for score in scores])
    await world.meta.finish_task(publisher, task.address)
    return task


async def test_reputation_follows_formulas_1_6_and_7(world):
    first, second, third = await world.accounts(3, Role.PUBLISHER)
    trainers = await world.accounts(2, Role.TRAINER)
    for publisher, score in [(first, 0.8), (first, 0.4), (second, -0.9), (third, 0.3)]:
        task = await run_task(world, publisher, trainers, [score, 1])
    await world.meta.finish_task(first, task.address)

    mixed, perfect = (trainer.address for trainer in trainers)
    assert await world.meta.reputation(mixed, first.address, 0.75) == (0.6, -0.3, 0.375)
    assert await world.meta.reputation(mixed, second.address, 1) == (-0.9, 0.5, -0.9)
    assert await world.meta.reputation(perfect) == (0, 1, 0.5)

    task, _, _ = await world.task(trainers, first, alpha=0.75)
    await world.upload(task, trainers)
    await run_task(world, first, trainers, [-1, -1])
    assert [u[3:] for u in (await task.state()).uploads] == [(6e8, 3.75e8), (ONE, ONE)]


async def test_an_earlier_task_puts_a_trainer_below_the_threshold(world):
    first, second = await world.accounts(2, Role.PUBLISHER)
    bad, good = trainers = await world.accounts(2, Role.TRAINER)
    running, _, _ = await world.task(trainers, second)
    await run_task(world, first, trainers, [-0.5, 0.5])

    task, _, _ = await world.task([good], second)
    with refused("below the threshold"):
        await task.join(bad)
    with refused("below the threshold"):
        await world.upload(running, [bad])


async def test_staying_away_costs_nothing_and_scores_are_clamped(world):
    task, publisher, (good, bad, absent) = await world.task(3, rounds=2)
    for _ in range(2):
        await world.upload(task, [good, bad])
        await world.pass_time(3600)
        with refused("has not ended"):
            await world.meta.finish_task(good, task.address)
        await world.settle(task, [Award(good.address, ONE), Award(bad.address, -ONE)])
    await world.meta.finish_task(good, task.address)
    await run_task(world, publisher, [absent, good], [0.5, 1])

    means = [(await world.meta.reputation(t.address)).indirect for t in (good, bad, absent)]
    assert means == [1, -1, 0.5]


@pytest.mark.parametrize(("rounds", "trainers"), [(2, 3), (3, 2)])
async def test_a_task_too_small_gives_no_reputation(rpc, rounds, trainers):
    async with open_world(rpc) as world:
        task, publisher, keys = await world.task(trainers, rounds=rounds + 1)
        for _ in range(rounds):
            await world.play_round(task, keys, [ONE // 4] * trainers)
        await world.pass_time(3600)
        await world.settle(task)
        await world.meta.finish_task(publisher, task.address)
        assert await world.meta.reputation(keys[0].address) == (0, 0, 0)
        assert await world.meta.open_tasks() == []


async def test_a_fake_task_mints_neither_reputation_nor_ownership(world):
    (forger,) = await world.accounts(1, Role.PUBLISHER)
    task_code = artefact("Task")
    arguments = (forger.address, 0, TaskSettings(**TERMS).to_fields())
    plain = world.chain.web3.eth.contract(
        abi=task_code.abi, bytecode=task_code.code[BLUEPRINT_HEADER_BYTES:]
    )
    code = bytes.fromhex(plain.constructor(*arguments).data_in_transaction[2:])
    fake = (await Transaction(world.chain, forger, None, code, 3000).send()).created
    await Contract(world.chain, "Task", fake).send(forger, "stop")

    with refused("not a task"):
        await world.meta.finish_task(forger, fake)
    with refused("not a task"):
        await world.meta.contract.send(forger, "recordModel", 1, split_cid(cid_of(b"")))


async def test_finishing_a_task_leaves_the_others_listed(world):
    (publisher,) = await world.accounts(1, Role.PUBLISHER)
    tasks = [(await world.task(0, publisher))[0] for _ in range(3)]
    left = {task.address for task in tasks}
    for task in (tasks[0], tasks[2], tasks[1]):
        await task.stop(publisher)
        await world.meta.finish_task(publisher, task.address)
        left.remove(task.address)
        assert set(await world.meta.open_tasks()) == left
    assert await world.meta.all_tasks() == [task.address for task in tasks]
