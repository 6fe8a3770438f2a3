"""Rosters, deadlines and uploads."""

import random

import pytest

from pbftnet import ConfigError
from pbftnet_chain import Phase, Refusal, Role, TaskSettings, cid_of
from pbftnet_chain.sealing import SealingKey
from pbftnet_chain.stores.cid import join_cid
from tests.chain.world import TERMS, refused

UPDATE = cid_of(b"update")
SEED = 1


def addresses(keys):
    return {key.address for key in keys}


async def test_a_round_opens_with_enough_trainers_and_closes_when_all_are_in(world):
    task, _, (first,) = await world.task(1, first_roster=2, extra={"name": "é"}, score_floor=0.3)
    second, late = await world.accounts(2, Role.TRAINER)
    assert (await task.status()).phase is Phase.WAITING
    assert (task.settings.extra, task.settings.score_floor) == ({"name": "é"}, 0.3)

    await task.join(second)
    await task.upload(second, 1, UPDATE, 7)
    await task.join(late)
    assert await task.join(late) is None
    with refused("not on this round's roster"):
        await task.upload(late, 1, UPDATE, 5)
    assert (await task.status()).phase is Phase.UPLOADING
    await task.upload(first, 1, cid_of(bytes(300_000)), 500)

    state = await task.state()
    assert state.phase is Phase.CLOSED
    assert state.publish_until == state.closes_at + task.settings.publish_seconds
    assert set(state.roster) == addresses([first, second])
    expected = [(second.address, UPDATE, 7), (first.address, cid_of(bytes(300_000)), 500)]
    assert [upload[:3] for upload in state.uploads] == expected
    assert [row[2] for row in await task.contract.read("getAllLocalModel")] == [7, 500]

    await world.settle(task)
    state = await task.state()
    assert (state.round, state.uploads) == (2, ())
    assert set(state.roster) == addresses([first, second, late])
    assert join_cid(*await task.contract.read("getGlobalModel")) == state.model


async def test_late_repeated_and_overpriced_uploads_are_refused(world):
    task, _, (prompt, slow) = await world.task(2, upload_seconds=600)
    for bid in (0, 501):
        with refused("bid out of range"):
            await task.upload(prompt, 1, UPDATE, bid)
    with refused("not a CID"):
        await task.contract.send(prompt, "uploadLocalModel", 1, (0, bytes(32)), 5)
    await task.upload(prompt, 1, UPDATE, 5)
    with refused("already uploaded"):
        await task.upload(prompt, 1, cid_of(b"a better one"), 1)

    await world.pass_time(600)
    with refused("not open"):
        await task.upload(slow, 1, UPDATE, 5)
    await world.settle(task)
    with refused("not open"):
        await task.upload(slow, 1, UPDATE, 5)


async def test_a_trainer_who_misses_two_rounds_drops_off_and_may_return(world):
    task, _, (absent, steady, patchy) = await world.task(3, rounds=9)
    rosters = []
    for present in ([steady], [steady, patchy], [steady]):
        await world.upload(task, present)
        await world.pass_time(3600)
        await world.settle(task)
        rosters.append(set((await task.state()).roster))
    assert rosters == [addresses([absent, steady, patchy]), *[addresses([steady, patchy])] * 2]

    await task.join(absent)
    assert absent.address in (await task.state()).roster


async def test_a_round_does_not_wait_for_a_leaver_nor_run_without_trainers(world):
    task, _, (stayer, leaver) = await world.task(2)
    await world.upload(task, [stayer])
    await task.leave(leaver)
    assert (await task.status()).phase is Phase.CLOSED
    await task.leave(stayer)
    await world.settle(task)
    assert (await task.status()).phase is Phase.WAITING

    await task.join(leaver)
    state = await task.state()
    assert (state.phase, state.round, state.roster) == (Phase.UPLOADING, 2, (leaver.address,))


async def test_joining_and_leaving_use_up_no_round(world):
    task, _, (fickle,) = await world.task(1, rounds=1)
    await task.leave(fickle)
    assert (await task.status()).phase is Phase.WAITING
    await task.join(fickle)
    await world.pass_time(2 * 3600)
    with refused(Refusal.ROUND_NOT_CLOSED):
        await world.settle(task)

    (steady,) = await world.accounts(1, Role.TRAINER)
    await task.join(steady)
    await world.upload(task, [steady])
    status = await task.status()
    assert (status.phase, status.round) == (Phase.UPLOADING, 1)
    assert 3000 < status.closes_at - status.time <= 3600


async def test_a_round_awaits_exactly_its_roster_through_any_comings_and_goings(world):
    task, _, trainers = await world.task(3, rounds=99, first_roster=1)
    choose = random.Random(SEED).choice
    # For each trainer on the roster, the first round that it has neither joined after nor served.
    owed = dict.fromkeys(trainers, 1)
    round, has_upload, is_closed, seen = 1, False, False, set()
    for _ in range(60):
        trainer, step = choose(trainers), choose(["move", "upload", "upload", "settle"])
        if step == "move" and trainer in owed:
            await task.leave(trainer)
            seen.add(("left", owed.pop(trainer) - round))
        elif trainer not in owed and step != "settle":
            await task.join(trainer)
            owed[trainer] = round + has_upload
        elif step == "upload" and not is_closed and owed[trainer] <= round:
            await world.upload(task, [trainer])
            seen.add(("uploaded", owed[trainer] - round))
            owed[trainer], has_upload = round + 1, True
        elif step == "settle" and has_upload:
            await world.pass_time(3600)
            await world.settle(task)
            round, has_upload = round + 1, False
            seen.update("dropped" for first in owed.values() if first < round - 1)
            owed = {key: first for key, first in owed.items() if first >= round - 1}
        is_closed = has_upload and all(first > round for first in owed.values())
        phase = Phase.CLOSED if is_closed else Phase.UPLOADING if owed else Phase.WAITING
        seen.add(phase)
        assert (await task.status()).phase is phase
        assert bool((await task.account(trainer.address)).since) == (trainer in owed)
    assert seen == {
        *(("left", lead) for lead in (-1, 0, 1)),
        *(("uploaded", lead) for lead in (-1, 0)),
        *(Phase.WAITING, Phase.UPLOADING, Phase.CLOSED, "dropped"),
    }


async def test_only_the_listed_trainers_get_in(world):
    keys = sorted(await world.accounts(7, Role.TRAINER), key=lambda key: key.address.lower())
    weights = {
        key.address: weight for key, weight in zip(keys[1::2], [1, 2**64 - 1, 7], strict=True)
    }
    (publisher,) = await world.accounts(1, Role.PUBLISHER)
    task = await world.meta.publish(publisher, TaskSettings(**TERMS, trainers=weights))
    assert task.settings.trainers == weights
    for key in keys[1::2]:
        await task.join(key)
    for key in keys[::2]:
        for call in (task.join, task.enrol):
            with refused(Refusal.NOT_LISTED):
                await call(key)


async def test_a_trainer_can_get_the_models_key_before_it_joins(world):
    task, _, (joined,) = await world.task(1)
    (curious,) = await world.accounts(1, Role.TRAINER)
    assert await task.enrol(curious)
    assert await task.enrol(curious) is None
    assert (await task.state()).roster == (joined.address,)
    await task.join(curious)
    readers = [(key.address, SealingKey.of_account(key).public) for key in (joined, curious)]
    assert await task.readers() == readers

    first, second, *_ = world.members
    with refused(Refusal.NOT_A_MEMBER):
        await task.post_keys(curious, UPDATE, 1)
    with refused(Refusal.TOO_MANY_KEYS):
        await task.post_keys(first, UPDATE, 3)
    for member, name, count in [
        (first, b"a", 1),
        (second, b"b", 2),
        (first, b"c", 2),
        (first, b"d", 2),
    ]:
        await task.post_keys(member, cid_of(name), count)
    expected = [(first.address, cid_of(b"c"), 2), (second.address, cid_of(b"b"), 2)]
    assert await task.key_files() == expected


async def test_a_round_waits_for_the_reference_but_not_for_long(world):
    task, publisher, trainers = await world.task(1)
    await task.expect_reference(publisher)
    await world.pass_time(600)
    await world.upload(task, trainers)
    before = await task.status()
    assert (before.phase, before.awaits_reference) == (Phase.UPLOADING, True)
    with refused(Refusal.NOT_THE_PUBLISHER):
        await task.upload_reference(trainers[0], 1, UPDATE)
    await task.upload_reference(publisher, 1, UPDATE, {"accuracy": 0.25, "loss": float("nan")})
    status = await task.status()
    assert (status.phase, status.reference) == (Phase.CLOSED, UPDATE)
    assert status.uploads_digest != before.uploads_digest
    with refused(Refusal.ALREADY_UPLOADED):
        await task.upload_reference(publisher, 1, cid_of(b"another"))
    await world.settle(task)

    await world.pass_time(900)
    await world.upload(task, trainers)
    status = await task.status()
    assert (status.phase, status.reference) == (Phase.UPLOADING, None)
    assert 600 < status.closes_at - status.time < 1800
    await world.pass_time(status.closes_at - status.time)
    with refused(Refusal.UPLOADS_NOT_OPEN):
        await task.upload_reference(publisher, 2, UPDATE)
    await world.settle(task)

    await world.play_round(task, trainers)
    await task.report_metrics(publisher, 3, {"accuracy": 0.875})
    await task.contract.send(publisher, "reportMetrics", 2, b"\xff{")
    assert await task.metrics() == {0: {"accuracy": 0.25}, 2: {}, 3: {"accuracy": 0.875}}


async def test_only_admitted_accounts_take_part(world):
    task, publisher, (trainer,) = await world.task(1)
    with refused("not an admitted trainer"):
        await task.join(publisher)
    with refused("not an admitted publisher"):
        await world.task(0, publisher=trainer)
    await world.meta.admit(world.quorum, Role.TRAINER, [trainer.address], remove=True)
    with refused("not an admitted trainer"):
        await world.upload(task, [trainer])


@pytest.mark.parametrize(
    ("description", "rule"),
    [
        (b"\xff\x1b[2J", ("", 0)),
        (b'{"extra":' + b"[" * 20_000, ("", 0)),
        (b'{"extra":{"lr":NaN,"decay":1e999}}', ("", 0)),
        (b'{"rule":"robust","rule_version":9}', ("robust", 9)),
    ],
    ids=["bytes", "nesting", "no numbers", "a later rule"],
)
async def test_settings_sent_without_this_package_cannot_break_a_reader(world, description, rule):
    (publisher,) = await world.accounts(1, Role.PUBLISHER)
    settings = TaskSettings(**TERMS, fee=10**15)
    call = ("addTaskAddress", *settings.to_fields()[:2], description, bytes(32), 0)
    await world.meta.contract.send(publisher, *call, value=settings.escrow)
    found = (await world.meta.task(*await world.meta.open_tasks())).settings
    assert (found.rule, found.rule_version, found.extra) == (*rule, {})
    with pytest.raises(ConfigError, match="no task of this committee"):
        await world.meta.task(publisher.address)
