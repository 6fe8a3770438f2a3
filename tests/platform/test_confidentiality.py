"""Who can read a task's updates, memory and models, and what bad keys cost."""

import asyncio
import contextlib
import logging
from itertools import permutations

import psutil
import pytest

import pbftnet
from pbftnet_chain import (
    ChainKey,
    ModelStore,
    Phase,
    Role,
    Task,
    TaskSettings,
    cid_of,
    deploy,
    open_meta,
    open_store,
)
from pbftnet_chain.sealing import FileKey, SealedFile, SealingKey, is_sealed, publishers_key
from pbftnet_learner.formats.model import encode_model
from pbftnet_learner.formats.sealed import read_key_file
from pbftnet_learner.model_reader import KeyPending
from pbftnet_learner.verdict_file import OUTDATED, UNOPENED
from tests.chain.services import Kubo, run_anvil, until
from tests.platform.sites import TARGET, WEIGHTS, Seeker, open_site, reach, until_status


@pytest.fixture
def published(monkeypatch):
    """Every file that anyone puts in the store, even for a moment, by CID."""
    files, put = {}, ModelStore.put

    async def recording_put(store, data, **options):
        files[cid_of(data)] = data
        return await put(store, data, **options)

    monkeypatch.setattr(ModelStore, "put", recording_put)
    return files


@pytest.fixture
def secrets(monkeypatch):
    """The content and the key of every file that is opened, by the kind of file."""
    found, open_into = {"update": set(), "memory": set(), "model": set()}, SealedFile.open_into

    class Tee:
        def __init__(self, output, kind):
            self.output, self.kind = output, kind

        def write(self, chunk):
            found[self.kind].add(chunk)
            self.output.write(chunk)

    def recording_open(file, output, key):
        found[key.label.kind].add(key.secret)
        open_into(file, Tee(output, key.label.kind), key)

    monkeypatch.setattr(SealedFile, "open_into", recording_open)
    return found


def telling_pieces(content):
    """Stretches of numbers, rather than of zeros or of a header's text."""
    pieces = (content[at : at + 16] for at in range(0, len(content), 16))
    return {piece for piece in pieces if len(set(piece)) > 10 and sum(b > 127 for b in piece) > 3}


def leaks(pieces, data):
    return any(data[at : at + 16] in pieces for at in range(len(data)))


def files_under(folder):
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            yield path.read_bytes().rstrip(b"\0")


@pytest.fixture
def transactions(monkeypatch):
    sent, sign = [], ChainKey.sign_transaction

    def recording_sign(key, fields):
        sent.append(sign(key, fields))
        return sent[-1]

    monkeypatch.setattr(ChainKey, "sign_transaction", recording_sign)
    return sent


@pytest.fixture(params=["folder", "kubo"])
def store(request, tmp_path_factory):
    if request.param == "folder":
        yield {}
    else:
        with Kubo(tmp_path_factory.mktemp("kubo"), listens=False).running() as kubo:
            yield {"store": kubo.api}


async def test_a_whole_task_leaves_nothing_readable(
    idle_site, store, published, transactions, secrets, caplog
):
    site = idle_site
    caplog.set_level(logging.DEBUG, "pbftnet")
    await site.start_all(**store)
    task = await site.publish(encode_model({"w": TARGET[::-1]}), rounds=2, first_roster=2, **store)
    guiding = site.guide(task, Seeker(9), **store)
    runs, allow = await site.start_training(task, allowed=1, **store)
    await reach(task, 2)
    seen = set(files_under(site.config.folder))
    allow(2)
    await asyncio.gather(guiding, *runs)
    await site.model(task, **store)
    await until(lambda: not list(site.config.folder.glob("data/*/rounds/*")))

    seen |= {*files_under(site.config.folder), *published.values(), caplog.text.encode()}
    assert len(transactions) > 10
    seen |= set(transactions)
    by_kind = [set().union(*map(telling_pieces, contents)) for contents in secrets.values()]
    assert all(len(pieces) > 20 for pieces in by_kind)
    pieces = set().union(*by_kind)
    assert leaks(pieces, b"?" + TARGET[::-1].tobytes()), "the search finds a plain tensor"
    assert not any(leaks(pieces, data) for data in seen)
    assert not any(piece.hex() in caplog.text for piece in pieces)

    def working_copies():
        return [m for m in psutil.Process().memory_maps() if str(site.config.folder) in m.path]

    await until(lambda: not working_copies())


async def test_another_tasks_trainer_and_publisher_open_nothing(site, published):
    insider, outsider, rival = await site.new_trainers(3)
    await site.admit(Role.PUBLISHER, [rival])
    task = await site.publish(first_roster=1, trainers={insider.address: 1})
    await site.train(task, insider, Seeker(0))
    assert await site.model(task, insider) == await site.model(task) != WEIGHTS

    # The rival names the sealed model as its own, so that members might hand over its key.
    terms = {"rounds": 1, "budget": 10, "bid_cap": 10, "first_roster": 1}
    cids = {"initial_model": task.settings.initial_model, "plain_model": cid_of(WEIGHTS)}
    bait = await site.meta.publish(rival, TaskSettings(**terms, **cids))
    await site.upload_by_hand(bait, {outsider: b"an update"})
    await reach(bait, 2, Phase.ENDED)
    [verdict] = await site.verdicts(bait)
    assert verdict.void == "the model was not sealed by this task's publisher"
    assert not await bait.key_files()

    files = [SealedFile(data) for data in published.values() if is_sealed(data)]
    assert {file.lock.label.kind for file in files} == {"update", "memory", "model"}
    for stranger in (outsider, rival):
        with pytest.raises(KeyPending, match="Only its publisher and its trainers"):
            await site.model(task, stranger)
        own = SealingKey.of_account(stranger)
        for file in files:
            assert publishers_key(stranger, file.lock.label).lock != file.lock
            assert not any(own.unwrap(file.lock, wrap) for wrap in file.wraps.values())
            assert not any(read_key_file(data, file.lock, own) for data in published.values())
    # Nor do this task's own parties read more than its models.
    for file in files:
        if file.lock.label.kind != "model":
            assert not any(
                file.key_for(SealingKey.of_account(k)) for k in (insider, site.publisher)
            )


def member_key(site, id):
    return SealingKey.of_member(pbftnet.Key.load(site.config.node_key_path(id)))


async def test_bad_keys_cost_only_their_authors_and_split_nobody(idle_site, monkeypatch):
    site = idle_site
    honest, partial, keyless, thief = await site.new_trainers(4)
    task = await site.publish(first_roster=4, publish_seconds=1, rule="fedavg")
    files = {honest: site.sealed(task, honest.address)}
    stolen, wrap_for = SealedFile(files[honest]), FileKey.wrap_for

    def other_keys(key, readers):
        return {reader: wrap_for(FileKey(key.label), [reader])[reader] for reader in readers}

    def one_sound_key(key, readers):
        return other_keys(key, readers) | wrap_for(key, [member_key(site, 2).public])

    for author, wraps in ((partial, one_sound_key), (keyless, other_keys)):
        with monkeypatch.context() as patch:
            patch.setattr(FileKey, "wrap_for", wraps)
            files[author] = site.sealed(task, author.address)
    files[thief] = files[honest].replace(honest.address.encode(), thief.address.encode())
    assert SealedFile(files[thief]).wraps == stolen.wraps
    await site.upload_by_hand(task, files)
    # With three members, each must reach the same verdict for the round to settle.
    for id in range(3):
        await site.start(id)
    await reach(task, 2, Phase.ENDED)

    [file] = await site.verdicts(task)
    assert file.verdict.winners == sorted([honest.address, partial.address])
    assert file.verdict.flags == dict.fromkeys([keyless.address, thief.address], UNOPENED)


async def test_a_newcomer_settles_the_open_round_and_the_leaver_reads_no_later_one(site, published):
    task = await site.publish(rounds=3, first_roster=2)
    slow, quick = Seeker(0, allowed=1), Seeker(1, allowed=2)
    keys = await site.new_trainers(2)
    runs = [
        site.train(task, key, learner) for key, learner in zip(keys, (slow, quick), strict=True)
    ]
    await until_status(task, lambda status: (status.round, status.upload_count) == (2, 1))
    await site.replace_member(0)
    await until_status(task, lambda status: status.epoch == 1)
    # From here on, no step is taken without the newcomer.
    await site.stop(1)
    slow.allowed = quick.allowed = 3
    await site.check_settled_once(task, await asyncio.gather(*runs))

    leaver, newcomer = member_key(site, 0), member_key(site, 4)
    first, second, third = await site.verdicts(task)
    early = SealedFile(published[second.updates[keys[1].address]])
    assert early.key_for(leaver) and not early.key_for(newcomer)
    for cid in (second.updates[keys[0].address], *third.updates.values()):
        file = SealedFile(published[cid])
        assert file.key_for(newcomer)
        assert not any(leaver.unwrap(file.lock, wrap) for wrap in file.wraps.values())

    # Each memory's key needs the one before, and the keys of that round's updates.
    key = SealedFile(published[task.settings.initial_model]).key_for(leaver)
    for verdict in (first, second, third):
        memory = SealedFile(published[verdict.memory])
        updates = [SealedFile(published[cid]) for cid in verdict.updates.values()]
        orders = permutations(file.key_for(member_key(site, 2)) for file in updates)
        guesses = [FileKey.derived(memory.lock.label, [key, *order]) for order in orders]
        [key] = [guess for guess in guesses if guess.lock == memory.lock]
        assert memory.open(key) and not memory.wraps


async def test_only_members_who_left_during_its_round_excuse_an_unreadable_update(site):
    honest, cheat = await site.new_trainers(2)
    task = await site.publish(rounds=2, first_roster=2, publish_seconds=1)
    files = {key: site.sealed(task, key.address) for key in (honest, cheat)}
    # The cheat keeps a file for the founders, so as to hold up a later round at no cost.
    stale = site.sealed(task, cheat.address, round=2)
    for key in files:
        await task.join(key)
    for id in range(3):
        await site.replace_member(id)
        await until(lambda: list(site.config.folder.glob(f"data/*{4 + id}/rounds/*/keys/*")))  # noqa: B023
    await until_status(task, lambda status: status.epoch == 3)
    await site.stop(3)
    await site.upload_by_hand(task, files)
    await reach(task, 2)
    await task.leave(honest)
    await site.upload_by_hand(task, {cheat: stale}, round=2)
    await reach(task, 3, Phase.ENDED)

    first, second = await site.verdicts(task)
    account = await task.account(honest.address)
    assert first.outcome(honest.address)[1:] == (None, 0, False, OUTDATED)
    assert (account.lost, account.faults) == (0, 0)
    assert second.verdict.flags == {cheat.address: UNOPENED}


async def test_the_keys_outlast_a_restart_of_everyone_and_a_late_trainer_gets_them(site):
    task = await site.publish(rounds=2, first_roster=2)
    runs, allow = await site.start_training(task, allowed=1)
    await reach(task, 2)
    for id in range(4):
        await site.stop(id)
    await site.start_all()
    [late] = await site.new_trainers(1)
    runs.append(site.train(task, late, Seeker(7)))
    await until_status(task, lambda status: status.upload_count == 1)
    allow(2)
    *_, earnings = await asyncio.gather(*runs)
    assert [(outcome.round, outcome.payment) for outcome in earnings.outcomes] == [(2, 10)]
    async with open_store(site.config, user="reader") as store:
        assert is_sealed(await store.get(await task.model()))


async def test_a_trainer_who_takes_anothers_place_in_a_reorg_gets_the_key(tmp_path, monkeypatch):
    postings, post_keys = [], Task.post_keys

    async def recording_post(*arguments, **options):
        postings.append(await post_keys(*arguments, **options))

    monkeypatch.setattr(Task, "post_keys", recording_post)
    monkeypatch.setattr("pbftnet_learner.committee.key_files._RECHECK_POLLS", 5)
    with run_anvil(tmp_path) as url:
        async with open_site(tmp_path, url) as site:
            # Two, so that the same members post both times.
            for id in range(2):
                await site.start(id)
            task, rpc = await site.publish(), site.meta.chain.rpc
            undone, trainer = await site.new_trainers(2)
            before = await rpc.quantity("eth_blockNumber")
            await task.enrol(undone)
            await until(lambda: len(postings) == 2)
            await rpc.request("anvil_reorg", await rpc.quantity("eth_blockNumber") - before, [])
            await task.enrol(trainer)
            await until(lambda: len(postings) == 4)
            assert await site.model(task, trainer) == WEIGHTS


async def test_models_still_open_after_the_committee_has_moved_to_new_contracts(site):
    [trainer], task = await site.new_trainers(1), await site.publish(first_roster=1)
    await site.train(task, trainer, Seeker(0))
    model = await site.model(task)
    site.config = await deploy(site.config, predecessor=site.meta.address)
    async with open_meta(site.config) as site.meta:
        earlier = await site.meta.task(task.address)
        assert await site.model(earlier) == await site.model(earlier, trainer) == model
