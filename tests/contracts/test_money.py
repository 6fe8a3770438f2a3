"""Escrow, claims, stopping and refunds."""

import asyncio
from pathlib import Path

import eth_abi
import pytest
from eth_utils import keccak

from pbftnet import ConfigError
from pbftnet_chain import ONE, Award, ChainKey, Funds, Phase, Refusal, Role, TaskSettings, cid_of
from pbftnet_chain.contracts.__main__ import compile_contract
from pbftnet_chain.evm.transactions import Transaction
from pbftnet_chain.stores.cid import split_cid
from tests.chain.world import TERMS, open_world, refused, send_dearly

GRACE_S = 14 * 86400
FEE = 10**15


async def unspent(task, payments):
    return task.settings.escrow - payments - (await task.funds()).fees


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
    escrow, fees = 2000 + 4 * task.settings.fee, (await task.funds()).fees
    rest = escrow - 320 - fees
    assert [await task.refund(publisher, savings) for _ in range(2)] == [rest, 0]
    assert await task.funds() == Funds(escrow, 160, 160, fees, refunded=rest, remaining=0)
    assert await world.chain.balance(savings) == 160 + rest
    assert await task.claim(trainers[1]) == 160
    assert await world.chain.balance(task.address) == 0


async def test_the_escrow_must_be_exact_and_is_never_paid_twice(world):
    (publisher,) = await world.accounts(1, Role.PUBLISHER)
    settings = TaskSettings(**TERMS, fee=FEE)
    call = (publisher, "addTaskAddress", *settings.to_fields(), bytes(32), 0)
    for value in (settings.escrow - 1, settings.escrow + 1):
        with refused(Refusal.WRONG_ESCROW):
            await world.meta.contract.send(*call, value=value)
    await world.meta.contract.send(*call, value=settings.escrow)
    with refused(Refusal.ALREADY_PUBLISHED):
        await world.meta.contract.send(*call, value=settings.escrow)
    assert len(await world.meta.open_tasks()) == 1
    assert await world.chain.balance(world.meta.address) == 0


async def test_publishing_again_pays_nothing_while_the_task_runs(world):
    (publisher,) = await world.accounts(1, Role.PUBLISHER)
    settings = TaskSettings(**TERMS)
    resealed = settings.model_copy(update={"initial_model": cid_of(b"sealed anew")})
    first, rival = await asyncio.gather(
        world.meta.publish(publisher, settings), world.meta.publish(publisher, resealed)
    )
    balance = await world.chain.balance(publisher.address)
    repeat = await world.meta.publish(publisher, resealed)
    assert first.address == rival.address == repeat.address
    assert await world.chain.balance(publisher.address) == balance

    twin = await world.meta.publish(publisher, settings, label="twin")
    await first.stop(publisher)
    assert await world.meta.published(publisher.address, settings) is None
    rerun = await world.meta.publish(publisher, settings)
    assert await world.meta.all_tasks() == [first.address, twin.address, rerun.address]


async def test_members_get_their_gas_back(world):
    task, _, trainers = await world.task(3)
    member = world.members[0]

    async def share_repaid(call):
        balance, fees = await world.chain.balance(member.address), (await task.funds()).fees
        await call
        repaid = (await task.funds()).fees - fees
        return repaid / (balance + repaid - await world.chain.balance(member.address))

    shares = [await share_repaid(task.post_keys(member, cid_of(b"keys"), n)) for n in (2, 3)]
    for _ in range(3):
        shares.append(await share_repaid(world.play_round(task, trainers, [ONE] * 3)))
    shares.append(await share_repaid(world.meta.finish_task(member, task.address)))
    assert all(0.9 < share < 1.05 for share in shares), shares


async def test_the_default_fee_pays_for_the_keys_of_trainers_who_come_one_by_one(anvil):
    async with open_world(anvil) as world:
        trainers = await world.accounts(24, Role.TRAINER)
        posters, price = world.members[:2], await world.chain.gas_price()
        task, _, _ = await world.task([], rounds=20, first_roster=len(trainers))
        gas = 0
        for count, trainer in enumerate(trainers, 1):
            await task.enrol(trainer)
            for member in posters:
                call = ("postKeys", split_cid(cid_of(bytes(count))), count)
                gas += await send_dearly(task, member, *call, price=price)
        assert (await task.funds()).fees == pytest.approx(gas * price, rel=0.1)


async def test_a_wasteful_member_gets_little_from_a_long_task_that_is_stopped(world):
    task, publisher, _ = await world.task(4, rounds=1000, first_roster=5, fee=FEE)
    await task.stop(publisher)
    await send_dearly(task, world.members[3], "postKeys", split_cid(cid_of(b"junk")), 1)
    await send_dearly(world.meta, world.members[3], "finishTask", task.address)
    assert await task.refund(publisher) == task.settings.escrow - 3 * FEE


async def test_a_wasteful_member_leaves_the_budget_and_half_of_each_later_fee(world):
    task, publisher, trainers = await world.task(5, rounds=1, fee=FEE, bid_cap=1000)
    wasteful, honest = world.members[3], world.members[0]
    for count in (1, 2):
        await send_dearly(task, wasteful, "postKeys", split_cid(cid_of(b"junk")), count)
    assert (await task.funds()).fees == 2 * FEE

    await world.upload(task, trainers, bid=1000)
    await world.settle(task, [Award(trainers[0].address, 0, 1000)])
    assert (await task.funds()).fees > 2 * FEE
    await send_dearly(world.meta, wasteful, "finishTask", task.address)
    await task.post_keys(honest, cid_of(b"keys"), 3)
    assert (await task.funds()).fees == 3 * FEE
    assert (await task.refund(publisher), await task.claim(trainers[0])) == (0, 1000)


async def test_a_fee_that_would_not_pay_for_a_settlement_is_refused(world):
    (publisher,) = await world.accounts(1, Role.PUBLISHER)
    with pytest.raises(ConfigError, match="fee"):
        await world.task(0, publisher, fee=1)


async def test_the_largest_amounts_do_not_spill_into_other_fields(world):
    (publisher,) = await world.accounts(1, Role.PUBLISHER)
    await world.chain.fund(publisher.address, 2**90)
    bid = 2**80 - 1
    task, _, (trainer,) = await world.task(1, publisher, rounds=255, budget=bid, bid_cap=bid)
    for _ in range(2):
        await world.upload(task, [trainer], bid)
        await world.settle(task, [Award(trainer.address, -ONE, bid)])
    assert await task.account(trainer.address) == (2 * bid, 0, 1, 2, 0, 200, 0)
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
    assert await task.refund(publisher) == await unspent(task, 200)


async def test_a_task_that_nobody_joins_can_be_stopped_at_once(world):
    task, publisher, _ = await world.task(0)
    await world.meta.admit(world.quorum, Role.PUBLISHER, [publisher.address], remove=True)
    await task.stop(world.members[0])
    assert await task.refund(publisher) == task.settings.escrow


async def test_a_task_left_idle_ends_by_itself_and_counts(world):
    task, publisher, trainers = await world.task(3, rounds=9)
    for _ in range(3):
        await world.play_round(task, trainers, [ONE] * 3)
    await world.pass_time(GRACE_S)
    assert (await task.status()).phase is Phase.UPLOADING
    await world.pass_time(3600)
    status = await task.status()
    assert (status.phase, status.last_round) == (Phase.ENDED, 3)
    with refused(Refusal.UPLOADS_NOT_OPEN):
        await world.upload(task, trainers)

    assert await task.release_time() is None
    await world.meta.finish_task(trainers[0], task.address)
    assert GRACE_S - 600 < await task.release_time() - (await task.status()).time <= GRACE_S
    assert (await world.meta.reputation(trainers[0].address)).indirect > 0.5
    assert await task.refund(publisher) == await unspent(task, 900)


async def test_a_stopped_round_that_gets_no_upload_needs_no_committee(world):
    task, publisher, _ = await world.task(2)
    await task.stop(publisher)
    assert (await task.status()).phase is Phase.UPLOADING
    await world.pass_time(3600)
    assert await task.refund(publisher) == task.settings.escrow


async def test_anyone_can_end_a_task_whose_publisher_and_committee_are_gone(world):
    task, _, trainers = await world.task(1)
    await world.upload(task, trainers)
    with refused(Refusal.NOT_THE_PUBLISHER):
        await task.stop(trainers[0])
    await world.pass_time(GRACE_S + task.settings.publish_seconds)
    await task.stop(trainers[0])
    await world.meta.finish_task(trainers[0], task.address)
    assert await world.meta.open_tasks() == []


async def test_a_dead_committee_strands_nothing_and_cannot_settle_afterwards(world):
    task, publisher, trainers = await world.task(1)
    await world.play_round(task, trainers)
    await world.upload(task, trainers)
    await world.pass_time(GRACE_S + task.settings.publish_seconds - 600)
    with refused("has not ended"):
        await task.refund(publisher)

    await world.pass_time(600)
    assert await task.refund(publisher) == await unspent(task, 100)
    with refused("has not closed"):
        await world.settle(task, [Award(trainers[0].address, 0, 100)])
    assert await task.claim(trainers[0]) == 100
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

    settings = TaskSettings(**TERMS | {"rounds": 1, "first_roster": 2, "fee": FEE})
    call = ("addTaskAddress", *settings.to_fields(), bytes(32), 0)
    await forward(world.meta.contract, *call, value=settings.escrow)
    task = await world.meta.task(*await world.meta.open_tasks())
    (honest,) = await world.accounts(1, Role.TRAINER)
    await task.join(honest)
    await forward(task.contract, "join", b"k" * 32)
    await forward(task.contract, "uploadLocalModel", 1, split_cid(cid_of(b"")), 100)
    await world.upload(task, [honest], bid=500)
    await world.settle(task, [Award(greedy, 0, 100), Award(honest.address, 0, 500)])
    await world.meta.finish_task(owner, task.address)

    for function, balance in [("claim", 100), ("refund", 100 + await unspent(task, 600))]:
        await forward(task.contract, function, greedy)
        assert await world.chain.balance(greedy) == balance
    assert await task.claim(honest) == 500
