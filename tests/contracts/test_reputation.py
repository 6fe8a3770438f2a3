"""Reputation across tasks and publishers, and who can mint it."""

import eth_abi
import pytest
from eth_utils import filter_abi_by_type, get_abi_input_types

from pbftnet_chain import (
    ONE,
    Award,
    Fault,
    Refusal,
    Role,
    TaskSettings,
    cid_of,
    reputation_of,
    to_fixed,
)
from pbftnet_chain.evm.contract import Contract, artefact
from pbftnet_chain.evm.transactions import Transaction
from pbftnet_chain.stores.cid import split_cid
from tests.chain.world import TERMS, open_world, refused

BLUEPRINT_HEADER_BYTES = 13
HALF_LIFE_S = 60 * 86400


@pytest.fixture
async def world(anvil):
    async with open_world(anvil, min_rounds=1, min_trainers=2) as world:
        yield world


async def run_task(world, publisher, trainers, *rounds, **terms):
    """Each round has a score or a `Fault` for each trainer. The task is then stopped."""
    terms = {"rounds": 100, "reputation_threshold": -1} | terms
    task, _, _ = await world.task(trainers, publisher, **terms)
    for results in rounds:
        await world.upload(task, trainers)
        awards = [
            Award(t.address, 0, fault=r) if isinstance(r, Fault) else Award(t.address, to_fixed(r))
            for t, r in zip(trainers, results, strict=True)
        ]
        await world.settle(task, awards)
    await task.stop(publisher)
    await world.pass_time(3600)
    await world.meta.finish_task(publisher, task.address)
    return task


def about(expected):
    """A few hours of fading lie between the tasks of a test."""
    return pytest.approx(expected, abs=0.003)


async def test_reputation_weighs_rounds_and_mixes_direct_with_indirect(world):
    first, second = await world.accounts(2, Role.PUBLISHER)
    trainers = await world.accounts(2, Role.TRAINER)
    await run_task(world, first, trainers, [0.8, 1], [0.7, 1], [-0.5, 1])
    task = await run_task(world, second, trainers, [0.5, 1])
    await world.meta.finish_task(first, task.address)

    mixed, perfect = (trainer.address for trainer in trainers)
    assert reputation_of([0.8, 0.7, -0.5]) == 0.25
    assert await world.meta.reputation(mixed, first.address, 0.75) == about((0.25, 0.2, 0.2375))
    assert await world.meta.reputation(perfect) == about((0, 4 / 6, 2 / 6))

    task, _, _ = await world.task(trainers, first, alpha=0.75)
    await world.upload(task, trainers)
    await run_task(world, first, trainers, [-1, -1])
    assert [n / ONE for n in (await task.state()).uploads[0][3:]] == about([0.25, 0.2375])


async def test_good_work_never_lowers_a_reputation(world):
    (publisher,) = await world.accounts(1, Role.PUBLISHER)
    trainers = await world.accounts(2, Role.TRAINER)
    await run_task(world, publisher, trainers, *[[1, 1]] * 3)
    await run_task(world, publisher, trainers, [0.05, 0])
    modest, idle = [(await world.meta.reputation(t.address)).indirect for t in trainers]
    assert modest > idle == about(0.6)


async def test_only_proof_lowers_a_reputation_with_other_publishers(world):
    hostile, other = await world.accounts(2, Role.PUBLISHER)
    trainers = await world.accounts(3, Role.TRAINER)
    await run_task(
        world, hostile, trainers, [-1, Fault.WITHHELD, Fault.PROVEN], publish_seconds=1799
    )

    own = [(await world.meta.reputation(t.address, hostile.address)).direct for t in trainers]
    seen = [(await world.meta.reputation(t.address, other.address)).indirect for t in trainers]
    assert own == about([-1 / 3] * 3)
    assert seen == [0, 0, about(-1 / 3)]


async def test_one_missed_file_bars_nobody_and_many_bar_for_a_while(world):
    first, second = await world.accounts(2, Role.PUBLISHER)
    unlucky, bad = trainers = await world.accounts(2, Role.TRAINER)
    running, _, _ = await world.task(trainers, second)
    await run_task(world, first, trainers, [Fault.WITHHELD] * 2, *[[0, Fault.WITHHELD]] * 3)

    await world.upload(running, [unlucky])
    with refused(Refusal.LOW_REPUTATION):
        await world.upload(running, [bad])
    with refused(Refusal.LOW_REPUTATION):
        await world.task([bad], second)

    await world.pass_time(2 * HALF_LIFE_S)
    assert (await world.meta.reputation(bad.address)).indirect == about(-1 / 3)
    await world.task([bad], second)
    await world.pass_time(7 * HALF_LIFE_S)
    await world.task([bad], first, reputation_threshold=0)


async def test_staying_away_costs_nothing(world):
    task, _, (good, other, absent) = await world.task(3, rounds=2)
    for _ in range(2):
        await world.upload(task, [good, other])
        await world.pass_time(3600)
        with refused(Refusal.TASK_NOT_ENDED):
            await world.meta.finish_task(good, task.address)
        await world.settle(task, [Award(good.address, ONE), Award(other.address, 0)])
    await world.meta.finish_task(good, task.address)
    assert await world.meta.reputation(absent.address, task.publisher) == (0, 0, 0)
    assert (await world.meta.reputation(good.address)).indirect == about(0.5)


@pytest.mark.parametrize(("rounds", "trainers"), [(2, 3), (3, 2)])
async def test_a_task_too_small_gives_no_gain(rpc, rounds, trainers):
    async with open_world(rpc) as world:
        task, publisher, keys = await world.task(trainers, rounds=rounds + 1)
        for _ in range(rounds):
            await world.play_round(task, keys, [ONE // 4] * trainers)
        await world.upload(task, keys)
        await world.settle(task)
        await world.meta.finish_task(publisher, task.address)
        assert await world.meta.reputation(keys[0].address) == (0, 0, 0)
        assert await world.meta.open_tasks() == []


@pytest.mark.parametrize(
    ("rounds", "seen"),
    [
        ([[Fault.WITHHELD, Fault.PROVEN, 1]] * 3, [-0.6, -0.6, 0.6]),
        ([[Fault.WITHHELD, Fault.PROVEN, -1]] * 2, [-0.5, -0.5, 0]),
        ([[Fault.WITHHELD] * 2, [Fault.PROVEN, 1], [1, 1]], [-1 / 3, 0]),
    ],
    ids=["large enough", "too few rounds", "too few trainers"],
)
async def test_by_default_proof_counts_with_everyone_even_from_a_small_task(anvil, rounds, seen):
    """A small task's good rounds give no gain, but they make up for its faults."""
    async with open_world(anvil) as world:
        (publisher,) = await world.accounts(1, Role.PUBLISHER)
        trainers = await world.accounts(len(seen), Role.TRAINER)
        await run_task(world, publisher, trainers, *rounds)
        assert [(await world.meta.reputation(t.address)).indirect for t in trainers] == about(seen)


async def test_a_fake_task_mints_neither_reputation_nor_ownership(world):
    (forger,) = await world.accounts(1, Role.PUBLISHER)
    task_code = artefact("Task")
    settings = TaskSettings(**TERMS, fee=10**15)
    types = get_abi_input_types(*filter_abi_by_type("constructor", task_code.abi))
    arguments = (forger.address, 0, *settings.to_fields()[:2], forger.address)
    code = task_code.code[BLUEPRINT_HEADER_BYTES:] + eth_abi.encode(types, arguments)
    fake = (await Transaction(world.chain, forger, None, code, settings.escrow).send()).created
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
