"""Rosters, deadlines and uploads."""

import random

import pytest

from pbftnet import ConfigError
from pbftnet_chain import Phase, Role, TaskSettings, cid_of
from pbftnet_chain.stores.cid import join_cid
from tests.chain.world import TERMS, refused

UPDATE = cid_of(b"update")


def addresses(keys):
    return {key.address for key in keys}


async def test_a_round_opens_with_enough_trainers_and_closes_when_all_are_in(world):
    task, _, (first,) = await world.task(1, first_roster=2, extra={"name": "é"}, score_floor=0.3)
    second, late = await world.accounts(2, Role.TRAINER)
    assert (await task.status()).phase is Phase.WAITING
    assert (task.settings.extra, task.settings.score_floor) == ({"name": "é"}, 0.3)

    await task.join(second)
    await task.join(late)
    assert await task.join(late) is None
    with refused("not on this round's roster"):
        await task.upload(late, 1, UPDATE, 5)
    await task.upload(second, 1, UPDATE, 7)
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
    await world.play_round(task, [steady, patchy])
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


async def test_a_round_awaits_exactly_its_roster_through_any_comings_and_goings(world):
    task, _, trainers = await world.task(3, rounds=99)
    choose = random.Random(1).choice
    # For each trainer on the roster, the first round that it has neither joined after nor served.
    owed = dict.fromkeys(trainers, 1)
    round, phase, seen = 1, Phase.UPLOADING, set()
    for _ in range(60):
        trainer, step = choose(trainers), choose(["move", "upload", "upload", "settle"])
        if step == "move" and trainer in owed:
            await task.leave(trainer)
            seen.add(("left", owed.pop(trainer) - round))
        elif trainer not in owed and step != "settle":
            await task.join(trainer)
            owed[trainer] = round if phase is Phase.WAITING else round + 1
            phase = Phase.UPLOADING if phase is Phase.WAITING else phase
        elif step == "upload" and phase is Phase.UPLOADING and owed[trainer] <= round:
            await world.upload(task, [trainer])
            seen.add(("uploaded", owed[trainer] - round))
            owed[trainer] = round + 1
        elif step == "settle" and phase is not Phase.WAITING:
            await world.pass_time(3600)
            await world.settle(task)
            round += 1
            seen.update("dropped" for first in owed.values() if first < round - 1)
            owed = {key: first for key, first in owed.items() if first >= round - 1}
            phase = Phase.UPLOADING if owed else Phase.WAITING
        if phase is Phase.UPLOADING and all(first > round for first in owed.values()):
            phase = Phase.CLOSED
        seen.add(phase)
        assert (await task.status()).phase is phase
        assert bool((await task.account(trainer.address)).since) == (trainer in owed)
    assert seen == {
        *(("left", lead) for lead in (-1, 0, 1)),
        *(("uploaded", lead) for lead in (-1, 0)),
        *(Phase.WAITING, Phase.UPLOADING, Phase.CLOSED, "dropped"),
    }


async def test_only_admitted_accounts_take_part(world):
    task, publisher, (trainer,) = await world.task(1)
    with refused("not an admitted trainer"):
        await task.join(publisher)
    with refused("not an admitted publisher"):
        await world.task(0, publisher=trainer)
    await world.meta.admit(world.quorum, Role.TRAINER, [trainer.address], remove=True)
    with refused("not an admitted trainer"):
        await world.upload(task, [trainer])


async def test_settings_sent_without_this_package_cannot_break_a_reader(world):
    (publisher,) = await world.accounts(1, Role.PUBLISHER)
    fields = (*TaskSettings(**TERMS).to_fields()[:-2], b"\xff\x1b[2J", b"[" * 1024)
    await world.meta.contract.send(publisher, "addTaskAddress", fields, bytes(32), value=3000)
    task = await world.meta.task(*await world.meta.open_tasks())
    assert (task.settings.rule, task.settings.extra) == ("\ufffd\x1b[2J", {})
    with pytest.raises(ConfigError, match="no task of this committee"):
        await world.meta.task(publisher.address)
