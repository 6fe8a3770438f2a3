"""The publisher's reference and metrics, listed weights, and the commands that show them."""

import asyncio
import json

import numpy as np
import pytest
import safetensors.numpy

import pbftnet
from pbftnet.local.supervisor import COMMAND
from pbftnet_chain import Phase, cid_of, open_store
from pbftnet_learner import read_rounds
from pbftnet_learner.formats.model import read_model
from pbftnet_learner.formats.sealed import REFERENCE
from pbftnet_learner.verdict_file import WITHHELD
from tests.chain.services import until
from tests.platform.sites import TARGET, Seeker, finish, reach, until_status


class Saboteur(Seeker):
    def fit(self, assignment):
        return {"w": 2 * assignment.weights["w"] - super().fit(assignment)["w"]}


async def rounds_of(site, task):
    async with open_store(site.config, user="reader") as store:
        return await read_rounds(task, store)


async def guided(site, task, learner):
    run = site.guide(task, learner)
    await until_status(task, lambda status: status.awaits_reference or status.reference)
    return run


async def test_a_reference_outweighs_a_dishonest_majority(site):
    honest, *saboteurs = keys = await site.new_trainers(3)
    task = await site.publish(rounds=3)
    guiding = await guided(site, task, Seeker(9))
    learners = Seeker(0), Saboteur(1), Saboteur(2)
    await asyncio.gather(*(site.train(task, *pair) for pair in zip(keys, learners, strict=True)))
    metrics, rounds = await guiding, await rounds_of(site, task)

    distances = [metrics[round]["distance"] for round in range(4)]
    final = read_model(await site.model(task)).tensors["w"]
    assert distances == sorted(set(distances), reverse=True)
    assert distances[-1] == pytest.approx(np.linalg.norm(final - TARGET), rel=1e-5)
    assert [(each.metrics, each.no_reference) for each in rounds] == [
        (metrics[round], None) for round in (1, 2, 3)
    ]
    assert [each.spent for each in rounds] == [10] * 3
    assert all(each.outcomes[honest.address].payment == 10 for each in rounds)

    await until(task.release_time)
    assert rounds[-1].reputation[honest.address] > 0
    for key in saboteurs:
        history = [each.reputation[key.address] for each in rounds]
        assert history == sorted(history, reverse=True) and history[-1] < 0
        reputation = await site.meta.reputation(key.address, site.publisher.address)
        assert reputation.direct == pytest.approx(history[-1], abs=1e-3)
        assert (await site.meta.reputation(key.address)).indirect >= 0, "with other publishers"


@pytest.mark.parametrize("reason", [WITHHELD, "not sealed", "another author"])
async def test_a_missing_or_bad_reference_stalls_nothing_and_gets_nothing_free(idle_site, reason):
    site = idle_site
    keys = await site.new_trainers(2)
    task = await site.publish(first_roster=2, publish_seconds=1)
    files = {key: site.sealed(task, key.address) for key in keys}
    reference = {
        WITHHELD: site.sealed(task, REFERENCE),
        "not sealed": b"junk",
        "another author": files[keys[0]],
    }[reason]
    await task.upload_reference(site.publisher, 1, cid_of(reference))
    if reason != WITHHELD:
        async with open_store(site.config, user="publisher") as store:
            await store.put(reference)
    await site.upload_by_hand(task, files)
    await site.start_all()
    await reach(task, 2, Phase.ENDED)
    [round] = await rounds_of(site, task)
    assert reason in round.no_reference
    assert [outcome.payment for outcome in round.outcomes.values()] == [10, 10]


async def test_a_guide_that_was_away_resumes_and_evaluates_what_it_missed(site):
    task = await site.publish(rounds=3, first_roster=2)
    runs, allow = await site.start_training(task, allowed=1)
    await reach(task, 2)
    first = site.guide(task, Seeker(9))
    await until_status(task, lambda status: status.reference)
    await finish(first)
    guiding = site.guide(task, learner := Seeker(9))
    allow(3)
    await asyncio.gather(*runs)
    assert list(await guiding) == [0, 1, 2, 3] and learner.rounds == [2, 3]
    assert [bool(each.no_reference) for each in await rounds_of(site, task)] == [True, False, False]


async def test_only_the_publisher_guides(idle_site):
    task = await idle_site.publish()
    [idle_site.publisher] = await idle_site.new_trainers(1)
    with pytest.raises(pbftnet.ConfigError, match="only this task's publisher"):
        await idle_site.guide(task, Seeker(0))


async def test_updates_are_averaged_by_their_listed_weights(site):
    large, small = keys = await site.new_trainers(2)
    weights = {large.address: 300, small.address: 100}
    task = await site.publish(rule="fedavg", trainers=weights)
    await asyncio.gather(*(site.train(task, key, Seeker(i)) for i, key in enumerate(keys)))
    [file] = await site.verdicts(task)
    assert file.verdict.weights == pytest.approx({large.address: 0.75, small.address: 0.25})


async def test_the_commands_fetch_a_model_with_a_key_and_show_the_rounds_without(site):
    folder = site.config.folder
    trainer, stranger = await site.new_trainers(2)
    trainer.save(folder / "trainer.json")
    stranger.save(folder / "stranger.json")
    task = await site.publish(first_roster=1)
    await asyncio.gather(await guided(site, task, Seeker(9)), site.train(task, trainer, Seeker(0)))

    async def pbftnet_(*arguments):
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
        process = await asyncio.create_subprocess_exec(*COMMAND, *arguments, cwd=folder, **pipes)
        return (await process.communicate())[0].decode()

    get, saved = ("model", "get", task.address), folder / "model.safetensors"
    assert "with --key" in await pbftnet_(*get)
    assert "has no key" in await pbftnet_(*get, "--key", "stranger.json")
    assert not saved.exists()
    await pbftnet_(*get, "--key", "trainer.json")
    assert safetensors.numpy.load_file(saved)["w"].any() and saved.stat().st_mode & 0o777 == 0o600
    record = json.loads(await pbftnet_("model", "verify", saved.name, "--json"))
    assert (record["task"], record["round"]) == (task.address, 1)

    [round] = json.loads(await pbftnet_("task", "rounds", task.address, "--json"))["rounds"]
    assert round["model"] == record["cid"] and round["metrics"]["distance"] > 0
    assert [(each["trainer"], each["payment"]) for each in round["trainers"]] == [
        (trainer.address, 10)
    ]
