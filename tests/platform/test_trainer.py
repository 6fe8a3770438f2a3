"""Trainers that stop, sleep, lose their connection, or are set up wrongly."""

import asyncio
import inspect
import threading

import numpy as np
import pytest
import safetensors.numpy

import pbftnet
import pbftnet_learner
from pbftnet_chain import ChainKey, Phase, Task, cid_of, open_store
from pbftnet_chain.stores.stores import ModelStore
from pbftnet_learner.formats.model import encode_model
from pbftnet_learner.trainer.journal import Entry, Journal
from pbftnet_learner.trainer.trainer import Trainer
from tests.chain.providers import run_proxy
from tests.chain.services import until
from tests.platform.sites import TARGET, WEIGHTS, Seeker, finish, reach


class PowerCut(BaseException):
    pass


async def test_a_trainer_resumes_after_a_restart_at_every_step(site, monkeypatch):
    [key] = await site.new_trainers(1)
    task = await site.publish(rounds=2, first_roster=1)
    steps = [
        (Task, "enrol", "after"),
        (Task, "join", "after"),
        (Journal, "write", "before"),
        (Task, "upload", "before"),
        (Task, "upload", "after"),
        (ModelStore, "put", "after"),
        (Task, "upload", "after"),
        (Task, "claim", "before"),
    ]
    for owner, name, when in steps:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, cutting(getattr(owner, name), when))
            with pytest.raises(PowerCut):
                await site.train(task, key, Seeker(0))

    learner = Seeker(0)
    earnings = await site.train(task, key, learner)
    assert learner.rounds == [1, 2], "its state came back, and it trained no round twice"
    assert [(outcome.round, outcome.payment) for outcome in earnings.outcomes] == [(2, 10)]
    await site.check_settled_once(task, [earnings])


def cutting(step, when):
    """`step`, with the power failing around it. Members share the store's code, and go on."""
    if not inspect.iscoroutinefunction(step):

        def cut_at_once(*_):
            raise PowerCut

        return cut_at_once

    async def cut(*arguments, **options):
        if asyncio.current_task().get_coro().__name__ != "train_async":
            return await step(*arguments, **options)
        if when == "after":
            await step(*arguments, **options)
        raise PowerCut

    return cut


async def test_a_trainer_who_sleeps_is_flagged_reads_why_and_rejoins(site, devnet):
    steady, sleeper = await site.new_trainers(2)
    task = await site.publish(rounds=5, first_roster=2, publish_seconds=1, upload_seconds=1000)
    pace, rpc = Seeker(0, allowed=0), site.meta.chain.rpc

    async def has_uploads(count):
        return (await task.status()).upload_count == count

    async with run_proxy(devnet) as proxy:
        runs = [site.train(task, steady, pace), site.train(task, sleeper, Seeker(1), rpc=proxy.url)]
        await until(lambda: has_uploads(1))
        proxy.down = True
        pace.allowed = 3
        for round in (2, 3):
            await reach(task, round)
            await until(lambda: has_uploads(1))
            await rpc.request("evm_increaseTime", 1000)
        await reach(task, 4)
        assert (await task.account(sleeper.address)).since == 0
        proxy.down = False

        async def has_rejoined():
            return (await task.account(sleeper.address)).since

        await until(has_rejoined)
        pace.allowed = 5
        _, earnings = await asyncio.gather(*runs)
    first, *later = earnings.outcomes
    assert str(first) == "round 1: score -1.00, flagged: the file was not published in time"
    assert [outcome.round for outcome in later] == [4, 5]


async def test_an_update_stays_out_of_the_store_until_uploads_have_closed(site, monkeypatch):
    eager, slow = await site.new_trainers(2)
    task = await site.publish(first_roster=2)
    await task.join(slow)
    run = site.train(task, eager, Seeker(0))

    async def first_upload():
        return (await task.state()).uploads

    [upload] = await until(first_upload)
    with pytest.raises(pbftnet.StorageError, match="another process"):
        await site.train(task, eager, Seeker(0))
    await finish(run)
    take_step, has_stepped = Trainer._take_step, asyncio.Event()

    async def noticed_step(trainer):
        result = await take_step(trainer)
        has_stepped.set()
        return result

    monkeypatch.setattr(Trainer, "_take_step", noticed_step)
    site.train(task, eager, Seeker(0))
    await has_stepped.wait()
    assert upload.cid not in site.stored()

    await task.upload(slow, 1, cid_of(b"an update"), 1)
    await reach(task, 1, Phase.CLOSED)
    async with open_store(site.config, user="reader") as store:
        assert await store.get(upload.cid)


class Diverging(Seeker):
    def fit(self, assignment):
        return {"w": assignment.weights["w"] + np.nan}


class Misfit(Seeker):
    def check(self, assignment):
        raise pbftnet.ConfigError(f"I need more than {assignment.weights['w'].size} weights")


async def test_a_learner_that_does_not_fit_finds_out_before_it_joins(site):
    [key] = await site.new_trainers(1)
    task = await site.publish(first_roster=1)
    with pytest.raises(pbftnet.ConfigError, match="more than 256 weights"):
        await site.train(task, key, Misfit(0))
    state = await task.state()
    assert (state.phase, state.roster) == (Phase.WAITING, ())


async def test_a_hostile_model_gets_no_bid_and_costs_no_reputation(site):
    [key] = await site.new_trainers(1)
    zeros, decoy = np.zeros_like(TARGET), np.zeros(1, np.float32)
    models = {
        "is negative": safetensors.numpy.save({"w": zeros, "running_var": decoy - 1}),
        "as buffers": encode_model({"w": zeros, "decoy": decoy}, buffers=["w"]),
        "committee would refuse": encode_model(
            {"w": zeros, "decoy": decoy}, ["w"], variances=["w"]
        ),
    }

    class Honest(Seeker):
        def fit(self, assignment):
            return {**assignment.weights, **super().fit(assignment)}

    for reason, weights in models.items():
        task = await site.publish(weights, first_roster=1)
        with pytest.raises(pbftnet.PbftnetError, match=reason):
            await site.train(task, key, Honest(0))
        assert (await task.status()).upload_count == 0


async def test_mistakes_are_explained_before_any_bid(site):
    stranger = ChainKey.generate()
    [key] = await site.new_trainers(1)
    await site.meta.chain.fund(stranger.address)
    task = await site.publish(first_roster=1)
    picky = await site.publish(reputation_threshold=0.5)
    closed = await site.publish(trainers={stranger.address: 1})
    for message, run in {
        "pbftnet admit trainer": lambda: site.train(task, stranger, Seeker(0)),
        "reputation of 0.5": lambda: site.train(picky, key, Seeker(0)),
        "not among them": lambda: site.train(closed, key, Seeker(0)),
        "bids from 1 wei to 50 wei": lambda: site.train(task, key, Seeker(0), bid=51),
        "the bid is wrong": lambda: site.train(task, key, Seeker(0), bid="a lot"),
        "cannot train": lambda: site.train(task, key, threading.Event()),
        "NaN": lambda: site.train(task, key, Diverging(0)),
    }.items():
        with pytest.raises(pbftnet.PbftnetError, match=message):
            await run()
    assert (await task.status()).upload_count == 0


async def test_the_blocking_call_trains_in_its_own_thread_and_passes_an_interrupt_on(site):
    threads = []
    [key] = await site.new_trainers(1)
    task = await site.publish(first_roster=1)

    class Interrupted(Seeker):
        def fit(self, assignment):
            threads.append(threading.current_thread())
            raise KeyboardInterrupt

    def call():
        threads.append(threading.current_thread())
        with pytest.raises(KeyboardInterrupt):
            pbftnet_learner.train(task.address, Interrupted(0), key=key, bid=1, config=site.config)

    await asyncio.to_thread(call)
    assert threads[0] is threads[1]
    assert not [each for each in threading.enumerate() if each.name.startswith("pbftnet-trainer")]


def test_the_journal_is_private_and_a_damaged_one_is_left_alone(tmp_path):
    journal = Journal(tmp_path / "journal")
    journal.write(entry := Entry(1, "base", "cid", WEIGHTS, b"state"))
    assert journal.read() == entry and journal.path.stat().st_mode & 0o777 == 0o600
    journal.path.write_bytes(damaged := journal.path.read_bytes()[:-5])
    with pytest.raises(pbftnet.StorageError, match="damaged"):
        journal.read()
    assert journal.path.read_bytes() == damaged
