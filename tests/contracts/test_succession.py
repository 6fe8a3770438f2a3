"""From the first contracts to these with `deploy --from`, and a deployment that is interrupted."""

import asyncio

import pytest

from pbftnet import ConfigError, found_committee, load_config, update_config
from pbftnet_chain import (
    ChainSettings,
    Meta,
    Phase,
    Refusal,
    Role,
    TaskSettings,
    deploy,
    open_chain,
    open_meta,
)
from pbftnet_chain.contracts.eip712 import handover_digest
from pbftnet_chain.contracts.meta import NOBODY
from pbftnet_chain.deployment import _record_accounts
from tests.chain.world import TERMS, refused
from tests.contracts.first_world import INITIAL, TRAINED, FirstWorld


@pytest.fixture
def path(tmp_path, anvil):
    found_committee(tmp_path / "committee")
    path = tmp_path / "committee" / "pbftnet.toml"
    update_config(path, chain={"rpc": anvil})
    return path


@pytest.fixture
async def first(path, anvil):
    async with open_chain(ChainSettings(rpc=anvil)) as chain:
        chain.poll_seconds = 0.005
        yield await FirstWorld.deploy(chain, _record_accounts(load_config(path)))


async def test_users_of_the_first_contracts_lose_nothing(path, first, caplog):
    publisher, rival = await first.accounts(2, Role.PUBLISHER)
    good, bad, removed = trainers = await first.accounts(3, Role.TRAINER)
    ended = await first.task(publisher, trainers, [0.75, -0.875, 1])
    other = await first.task(rival, [good, removed], [0.25, 1])
    running = await first.task(publisher, [good, bad], [0, 0], rounds=2)
    await first.meta.finish_task(rival, other.address)
    await first.meta.admit(first.quorum, Role.TRAINER, [removed.address], remove=True)

    config = await deploy(load_config(path), predecessor=first.meta.address, min_rounds=5)

    assert f"{running.address} is still open" in caplog.text
    async with open_meta(config) as meta:
        assert await meta.rules() == {"grace_days": 7, "min_rounds": 5, "min_trainers": 2}
        assert [await meta.is_admitted(t.address, Role.TRAINER) for t in trainers] == [1, 1, 0]
        assert not await meta.is_admitted(publisher.address, Role.TRAINER)
        for trainer in (good, bad):
            for viewer in (publisher, rival, removed):
                before = await first.meta.reputation(trainer.address, viewer.address)
                after = await meta.reputation(trainer.address, viewer.address)
                assert after == pytest.approx(before, abs=0.001) and any(before)

        fresh = await meta.publish(publisher, TaskSettings(**TERMS))
        await fresh.join(good)
        assert await meta.open_tasks() == [fresh.address]
        assert await meta.all_tasks() == [t.address for t in (ended, other, running, fresh)]
        assert (await meta.model_records(TRAINED))[0][:3] == (publisher.address, ended.address, 1)

        ended, running = await meta.task(ended.address), await meta.task(running.address)
        assert (ended.version, ended.settings.extra) == (1, {"lr": 0.5})
        assert [await ended.model(round) for round in (0, 1)] == [INITIAL, TRAINED]
        assert [await ended.claim(bad), await ended.refund(publisher)] == [100, 700]
        assert await ended.funds() == (1000, 100, 200, 0, 700, 0)
        with pytest.raises(ConfigError, match="first contracts"):
            await running.join(good)
        assert await running.leave(bad) and not await running.leave(bad)
        await running.stop(publisher)
        await first.pass_time(8 * 86400)
        assert await running.refund(publisher) == 1800
        assert (await running.state()).phase is Phase.ENDED

        await first.pass_time(240 * 86400)
        assert -0.5 < (await meta.reputation(bad.address)).indirect < 0


async def test_a_second_move_keeps_what_the_first_one_carried(path, first):
    (publisher,) = await first.accounts(1, Role.PUBLISHER)
    trainers = await first.accounts(2, Role.TRAINER)
    task = await first.task(publisher, trainers, [0.5, 1])
    for _ in range(2):
        config = load_config(path)
        config = await deploy(config, predecessor=config.chain["meta"])
    async with open_meta(config) as meta:
        found = await meta.reputation(trainers[0].address, publisher.address)
        assert found == pytest.approx((0.5, 0, 0.25), abs=0.001)
        assert await (await meta.task(task.address)).claim(trainers[0]) == 100


async def test_the_old_members_have_no_say_once_the_move_is_made(path, first):
    config = await deploy(load_config(path), predecessor=first.meta.address)
    (latecomer,) = await first.accounts(1, Role.TRAINER)
    async with open_meta(config) as meta:
        with refused(Refusal.NOT_CARRYING_OVER):
            entries = [(latecomer.address, NOBODY)]
            await meta.contract.send(first.members[0], "carryOver", entries, True)
        assert not await meta.is_admitted(latecomer.address, Role.TRAINER)


async def test_a_deployer_cannot_keep_a_door_open_for_former_members(first):
    deployer, members = first.members[0], first.committee.members[1:]
    meta = await Meta.deploy(first.chain, deployer, first.committee, predecessor=first.meta.address)
    digest = handover_digest(first.chain.id, meta.address, 1, members)
    await meta.hand_over(deployer, 1, members, [key.sign(digest) for key in first.quorum])

    (crony,) = await first.accounts(1, Role.TRAINER)
    with refused(Refusal.NOT_CARRYING_OVER):
        await meta.contract.send(deployer, "carryOver", [(crony.address, NOBODY)], False)


async def test_the_first_contracts_take_no_new_task_and_say_what_to_do(path, first):
    (publisher,) = await first.accounts(1, Role.PUBLISHER)
    with pytest.raises(ConfigError, match=f"deploy --from {first.meta.address}"):
        await first.meta.publish(publisher, TaskSettings(**TERMS))
    with pytest.raises(ConfigError, match=f"--from {first.meta.address}"):
        await deploy(load_config(path))


async def test_a_committee_file_that_is_out_of_date_is_not_deployed(path, first):
    members = first.committee.members
    digest = handover_digest(first.chain.id, first.meta.address, 1, members)
    await first.meta.hand_over(first.members[0], 1, members, [k.sign(digest) for k in first.quorum])
    with pytest.raises(ConfigError, match=r"epoch 1.*member update"):
        await deploy(load_config(path), predecessor=first.meta.address)


@pytest.mark.parametrize("sent", [1, 2, 3])
async def test_an_interrupted_deployment_goes_on_and_pays_for_nothing_twice(path, first, sent):
    (trainer,) = await first.accounts(1, Role.TRAINER)
    request, payer = first.chain.rpc.request, first.members[0].address

    async def count(tag):
        return int(await request("eth_getTransactionCount", payer, tag), 16)

    start = await count("latest")
    await request("evm_setAutomine", False)
    attempt = asyncio.create_task(deploy(load_config(path), predecessor=first.meta.address))
    for number in range(1, sent + 1):
        while await count("pending") < start + number:
            assert not attempt.done(), attempt.result()
            await asyncio.sleep(0.01)
        if number == sent:
            attempt.cancel()
            await asyncio.wait([attempt])
        await request("evm_mine")
    await request("evm_setAutomine", True)

    config = await deploy(load_config(path), predecessor=first.meta.address)

    assert (await deploy(config, predecessor=first.meta.address)).chain == config.chain
    assert await count("latest") == start + 3
    assert [file.name for file in path.parent.glob("*journal*")] == []
    async with open_meta(config) as meta:
        assert await meta.is_admitted(trainer.address, Role.TRAINER)
