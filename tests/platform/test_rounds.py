"""Rounds through a committee on the devnet, with trainers and members who misbehave."""

import asyncio

import numpy as np
import pytest
import safetensors.numpy

import pbftnet
from pbftnet_chain import Phase, TaskSettings, cid_of, load_member_key, open_store, reputation_of
from pbftnet_chain.sealing import FileKey, Label, seal
from pbftnet_learner import Referee
from pbftnet_learner.committee.state import Holdings, Signature, Subject, VerdictProposal, to_value
from pbftnet_learner.formats.container import BadFile
from pbftnet_learner.formats.model import read_model
from pbftnet_learner.rules import Robust
from pbftnet_learner.verdict_file import WITHHELD
from tests.chain.services import until
from tests.platform.sites import TARGET, WEIGHTS, Seeker, plain_update, reach

GRACE_S = 14 * 86400


async def test_two_tasks_run_at_once_and_in_the_end_leave_only_their_results(site):
    keys = await site.new_trainers(3)
    plain = safetensors.numpy.save({"w": np.zeros_like(TARGET)})
    tasks = [await site.publish(rounds=3), await site.publish(plain, rounds=2)]
    runs = [[site.train(t, key, Seeker(seed)) for seed, key in enumerate(keys)] for t in tasks]
    results, old_models = set(), set()
    for task, trainers in zip(tasks, runs, strict=True):
        await site.check_settled_once(task, await asyncio.gather(*trainers))
        *earlier, last = history = await task.history()
        # The initial model is the publisher's to release.
        results |= {task.settings.initial_model, last.model, *(each.verdict for each in history)}
        results |= {file.cid for file in await task.key_files()}
        old_models |= {each.model for each in earlier}

    final = read_model(await site.model(tasks[0])).tensors["w"]
    assert np.linalg.norm(final - TARGET) < 0.8 * np.linalg.norm(TARGET)

    await until(lambda: not list(site.config.folder.glob("data/*/rounds/*")))
    scores = [file.outcome(keys[0].address).score for file in await site.verdicts(tasks[0])]
    reputation = await site.meta.reputation(keys[0].address, site.publisher.address)
    assert reputation.direct == pytest.approx(reputation_of(scores), abs=1e-3) and min(scores) > 0

    assert site.stored() >= results | old_models
    await site.stop(0)
    await site.meta.chain.rpc.request("evm_increaseTime", GRACE_S)
    await site.start(0)
    await until(lambda: not list(site.config.folder.glob("data/*/models/*")))
    assert site.stored() == results
    assert np.array_equal(read_model(await site.model(tasks[0], keys[0])).tensors["w"], final)


async def test_bad_files_cost_only_their_authors(idle_site):
    site = idle_site
    honest, *cheats = keys = await site.new_trainers(10)
    task = await site.publish(first_roster=len(keys), publish_seconds=1)
    good, authors = site.sealed(task, honest.address), iter(key.address for key in cheats)
    makers = {
        WITHHELD: lambda author: site.sealed(task, author),
        "another author": lambda author: good,
        "another round": lambda author: site.sealed(task, author, round=2),
        "another task": lambda author: seal(b"", FileKey(Label("update", 1, "0x", author, 1))),
        "truncated or altered": lambda author: site.sealed(task, author)[:-9],
        "larger than": lambda author: bytes(100_000),
        "not sealed": lambda author: plain_update(task, author),
        "header": lambda author: site.sealed(task, author, WEIGHTS),
        "safetensors": lambda author: site.sealed(task, author, b""),
    }
    files = [good, *(make(next(authors)) for make in makers.values())]
    await site.upload_by_hand(task, dict(zip(keys, files, strict=True)), withheld=cheats[:1])
    await site.start_all()
    await reach(task, 2, Phase.ENDED)

    [file] = await site.verdicts(task)
    assert file.verdict.payments == {honest.address: 10}
    for key, reason in zip(cheats, makers, strict=True):
        outcome, account = file.outcome(key.address), await task.account(key.address)
        assert outcome.flagged and outcome.score == -1 and reason in outcome.reason
        # So short a window may be to blame for a late file, so only this publisher counts that.
        assert (account.lost, account.faults) == ((100, 0) if reason == WITHHELD else (0, 1))


async def test_rounds_that_cannot_be_judged_are_settled_at_nobodys_cost(site, caplog):
    [key] = await site.new_trainers(1)
    terms = {"rounds": 1, "budget": 9, "bid_cap": 9, "first_roster": 1, "publish_seconds": 1}
    async with open_store(site.config, user="publisher") as store:
        cids = await store.put(WEIGHTS), cid_of(b"never published")
    plain, unpublished = (TaskSettings(initial_model=cid, **terms) for cid in cids)
    negative = safetensors.numpy.save({"w": TARGET, "running_var": -np.ones(3, np.float32)})
    tasks = {
        "no rule 'os'": await site.publish(first_roster=1, unchecked={"rule": "os"}),
        "names version 99": await site.publish(first_roster=1, unchecked={"rule_version": 99}),
        "not a safetensors file": await site.publish(b"junk", first_roster=1),
        "is negative": await site.publish(negative, first_roster=1),
        "not sealed": await site.meta.publish(site.publisher, plain),
        "not in the store": await site.meta.publish(site.publisher, unpublished),
    }
    for task in tasks.values():
        await task.join(key)
        await task.upload(key, 1, cid_of(b"an update"), 5)

    for reason, task in tasks.items():
        await reach(task, 2, Phase.ENDED)
        assert await task.model() == task.settings.initial_model
        account, [file] = await task.account(key.address), await site.verdicts(task)
        assert (account.claimable, account.gained, account.lost, account.faults) == (0, 0, 0, 0)
        assert reason in str(file.outcome(key.address))
    assert f"cannot score task {tasks['names version 99'].address}" in caplog.text


def fail(*_, **__):
    raise BadFile("it happens every time")


@pytest.mark.parametrize("name, value", [("next_model", fail), ("MAX_FILE_BYTES", 100)])
async def test_a_model_that_cannot_be_made_is_paid_for_and_the_old_one_stays(
    site, monkeypatch, name, value
):
    monkeypatch.setattr(f"pbftnet_learner.committee.round_files.{name}", value)
    task = await site.publish(first_roster=2)
    runs, _ = await site.start_training(task, allowed=1)
    await site.check_settled_once(task, await asyncio.gather(*runs))
    assert await site.model(task) == WEIGHTS


async def test_a_rule_that_fails_voids_the_round(site, monkeypatch):
    monkeypatch.setattr(Robust, "judge", fail)
    task = await site.publish(first_roster=1)
    [run], _ = await site.start_training(task, allowed=1, count=1)
    [outcome] = (await run).outcomes
    assert str(outcome) == "round 1 was void: the rule could not score this round's updates"


async def test_a_trainer_stays_out_of_a_task_that_can_only_cost_it(idle_site, monkeypatch):
    [key] = await idle_site.new_trainers(1)
    tasks = {
        "no rule 'os'": await idle_site.publish(unchecked={"rule": "os"}),
        "names version 99": await idle_site.publish(unchecked={"rule_version": 99}),
        "leaves 5 s to publish": await idle_site.publish(publish_seconds=5),
    }
    monkeypatch.setattr("pbftnet_chain.evm.client.DEVNET_CHAIN_ID", 0)
    for reason, task in tasks.items():
        with pytest.raises(pbftnet.ConfigError, match=reason):
            await idle_site.train(task, key, Seeker(0), confirmations=0)
        assert not await task.readers()


class Liar(Referee):
    """Says that every file is missing, proposes its own verdict, and signs junk."""

    declined = False

    async def validate(self, request):
        return request["cid"] == cid_of(b"all to me")

    async def run(self, node):
        state = self.shared.replicated
        await until(lambda: any(state.holdings.values()) or state.rounds)
        known = [*state.rounds.values(), *(h for t in state.holdings.values() for h in t.values())]
        subject = known[0].subject
        await node.client.submit(to_value(Holdings(subject, self.slander)), timeout=None)
        record = await until(lambda: state.record(subject))
        forged = to_value(VerdictProposal(subject, record.lists, cid_of(b"all to me")))
        for endorse in (False, True):
            with pytest.raises(pbftnet.NotEndorsed):
                await node.client.submit(forged, timeout=None, endorse=endorse)
        self.declined = True
        await until(lambda: record.model)
        await node.client.submit(to_value(Signature(subject, b"junk")), timeout=None)


async def test_a_lying_primary_is_passed_over(idle_site):
    site, liar = idle_site, Liar()
    keys = await site.new_trainers(3)
    liar.slander = {key.address: "a lie" for key in keys}
    for id in range(3):
        await site.start(id, liar if id == 0 else None)
    task = await site.publish()
    # It also posts a file of keys that does not exist.
    for key in keys:
        await task.enrol(key)
    await task.post_keys(load_member_key(site.config, 0), cid_of(b"no keys"), len(keys))
    runs = [site.train(task, key, Seeker(seed)) for seed, key in enumerate(keys)]
    # Without the fourth member, the liar's list is sure to be one of those that count.
    await until(lambda: liar.declined)
    await site.start(3)
    await site.check_settled_once(task, await asyncio.gather(*runs))


async def test_a_client_cannot_take_part_in_settling(site):
    async with pbftnet.connect(site.config) as client:
        with pytest.raises(pbftnet.ApplicationError, match="only members"):
            await client.submit(to_value(Holdings(Subject("task", 1, b""))), timeout=None)
        assert await client.query(None, timeout=None) == {}


async def test_a_committee_without_a_chain_says_so():
    async with pbftnet.LocalCluster(Referee, nodes=1) as cluster:
        with pytest.raises(pbftnet.ConfigError, match="pbftnet deploy"):
            await cluster.nodes[0].app.run(cluster.nodes[0])
