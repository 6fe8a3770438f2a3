"""Rounds through a committee on the devnet, with trainers and members who misbehave."""

import asyncio

import numpy as np
import pytest
import safetensors.numpy

import pbftnet
from pbftnet_chain import Phase, TaskSettings, cid_of, open_store
from pbftnet_learner import Referee
from pbftnet_learner.committee.state import (
    WITHHELD,
    Holdings,
    Signature,
    Subject,
    VerdictProposal,
    to_value,
)
from pbftnet_learner.formats.model import read_model
from pbftnet_learner.formats.update import encode_update
from tests.chain.services import until
from tests.platform.sites import LONG, TARGET, WEIGHTS, Seeker, reach


def stored(site):
    return {path.name for path in (site.config.folder / "store").glob("baf*")}


async def test_two_tasks_run_at_once_and_leave_only_models_and_verdicts(site):
    keys = await site.new_trainers(3)
    plain = safetensors.numpy.save({"w": np.zeros_like(TARGET)})
    tasks = [await site.publish(rounds=3), await site.publish(plain, rounds=2)]
    runs = [[site.train(t, key, Seeker(seed)) for seed, key in enumerate(keys)] for t in tasks]
    kept = {cid_of(WEIGHTS), cid_of(plain)}
    for task, trainers in zip(tasks, runs, strict=True):
        await site.check_settled_once(task, await asyncio.gather(*trainers))
        kept |= {cid for s in await task.history() for cid in (s.model, s.verdict)}

    async with open_store(site.config, user="reader") as store:
        final = read_model(await store.get(await tasks[0].model())).tensors["w"]
    assert np.linalg.norm(final - TARGET) < 0.8 * np.linalg.norm(TARGET)

    async def are_finished():
        return not await site.meta.open_tasks()

    await until(are_finished)
    scores = [file.outcome(keys[0].address).score for file in await site.verdicts(tasks[0])]
    expected = sum(q * (1 + r) / 4 / 3 for r, q in enumerate(scores, 1))
    reputation = await site.meta.reputation(keys[0].address, site.publisher.address)
    assert reputation.direct == pytest.approx(expected, abs=1e-6) and expected > 0
    await until(lambda: stored(site) == kept)
    await until(lambda: not list(site.config.folder.glob("data/*/rounds/*")))


async def test_bad_files_cost_only_their_authors(idle_site):
    site = idle_site
    honest, *cheats = await site.new_trainers(7)
    task = await site.publish(first_roster=7, publish_seconds=1)
    base = read_model(WEIGHTS)

    def update(author, round=1):
        return encode_update(base, {"w": TARGET}, author=author, task=task.address, round=round)

    files = {
        WITHHELD: update(cheats[0].address),
        "another author": update(honest.address),
        "another round": update(cheats[2].address, round=2),
        "truncated": update(cheats[3].address)[:-9],
        "larger than": bytes(100_000),
        "header": WEIGHTS,
    }
    async with open_store(site.config, user="cheats") as store:
        for key in (honest, *cheats):
            await task.join(key)
        for key, data in zip(
            [honest, *cheats], [update(honest.address), *files.values()], strict=True
        ):
            await task.upload(key, 1, cid_of(data), 10)
            if data is not files[WITHHELD]:
                await store.put(data)
    await site.start_all()
    await reach(task, 2, Phase.ENDED)

    [file] = await site.verdicts(task)
    assert file.verdict.payments == {honest.address: 10}
    for key, reason in zip(cheats, files, strict=True):
        outcome = file.outcome(key.address)
        assert outcome.flagged and outcome.score == -1 and reason in outcome.reason
        assert (await task.account(key.address)).score < 0


async def test_rounds_that_cannot_be_judged_are_settled_at_nobodys_cost(site):
    [key] = await site.new_trainers(1)
    unpublished = TaskSettings(
        initial_model=cid_of(b"never published"),
        **{"rounds": 1, "budget": 9, "bid_cap": 9, "first_roster": 1, "publish_seconds": 1},
    )
    tasks = {
        "no rule named": await site.publish(first_roster=1, rule="os"),
        "not a safetensors file": await site.publish(b"junk", first_roster=1),
        "not in the store": await site.meta.publish(site.publisher, unpublished),
    }
    for task in tasks.values():
        await task.join(key)
        await task.upload(key, 1, cid_of(b"an update"), 5)
    empty = await site.publish(first_roster=1, upload_seconds=LONG)
    await empty.join(key)
    await empty.leave(key)

    for task in (*tasks.values(), empty):
        await reach(task, 2, Phase.ENDED)
        assert await task.model() == task.settings.initial_model
        assert (await task.account(key.address))[:3:2] == (0, 0)
    for reason, task in tasks.items():
        [file] = await site.verdicts(task)
        assert reason in str(file.outcome(key.address))


async def test_a_trainer_stays_out_of_a_task_that_can_only_cost_it(idle_site, monkeypatch):
    [key] = await idle_site.new_trainers(1)
    tasks = {
        "unknown rule": await idle_site.publish(rule="os"),
        "leaves 5 s to publish": await idle_site.publish(publish_seconds=5),
    }
    monkeypatch.setattr("pbftnet_chain.evm.client.DEVNET_CHAIN_ID", 0)
    for reason, task in tasks.items():
        with pytest.raises(pbftnet.ConfigError, match=reason):
            await idle_site.train(task, key, Seeker(0), confirmations=0)
        assert (await task.account(key.address)).since == 0


class Liar(Referee):
    """Says that every file is missing, proposes its own verdict, and signs junk."""

    declined = False

    async def validate(self, request):
        return request["cid"] == cid_of(b"all to me")

    async def run(self, node):
        docket = self.desk.docket
        await until(lambda: any(docket.holdings.values()) or docket.cases)
        known = [*docket.cases.values(), *(h for t in docket.holdings.values() for h in t.values())]
        subject = known[0].subject
        await node.client.submit(to_value(Holdings(subject, self.slander)), timeout=None)
        case = await until(lambda: docket.case(subject))
        forged = to_value(VerdictProposal(subject, case.lists, cid_of(b"all to me")))
        for endorse in (False, True):
            with pytest.raises(pbftnet.NotEndorsed):
                await node.client.submit(forged, timeout=None, endorse=endorse)
        self.declined = True
        await until(lambda: case.model)
        await node.client.submit(to_value(Signature(subject, b"junk")), timeout=None)


async def test_a_lying_primary_is_passed_over(idle_site):
    site, liar = idle_site, Liar()
    keys = await site.new_trainers(3)
    liar.slander = {key.address: "a lie" for key in keys}
    for id in range(3):
        await site.start(id, liar if id == 0 else None)
    task = await site.publish()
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
