"""A learning committee inside the test's process, with a publisher and trainers around it."""

import asyncio
import contextlib
import secrets
import threading
from dataclasses import replace

import numpy as np

import pbftnet
from pbftnet.admin.bootstrap import free_addresses
from pbftnet.admin.reconfigure import approve_change
from pbftnet.storage.folder import create_data_folder
from pbftnet_chain import (
    ChainKey,
    Phase,
    Role,
    TaskSettings,
    anchor,
    cid_of,
    create_key,
    deploy,
    local_member_keys,
    member_key_path,
    open_meta,
    open_store,
    publish_task,
    vet_approval,
)
from pbftnet_chain.sealing import FileKey, Label, member_keys, seal
from pbftnet_learner import Learner, Referee, fetch_model, guide_async, train_async
from pbftnet_learner.formats.model import encode_model, read_model
from pbftnet_learner.formats.update import encode_update
from pbftnet_learner.verdict_file import VerdictFile
from tests.chain.services import until

TARGET = np.random.default_rng(0).normal(size=256).astype(np.float32)
WEIGHTS = encode_model({"w": np.zeros_like(TARGET)})
LONG = 3600


class Seeker(Learner):
    """Moves a tenth of the way to its own noisy view of TARGET. Later rounds can be held back."""

    def __init__(self, seed, allowed=10_000):
        self.seed = seed
        self.allowed = allowed
        self.rounds = []

    def fit(self, assignment):
        while assignment.round > self.allowed:
            threading.Event().wait(0.01)
        self.rounds.append(assignment.round)
        noise = np.random.default_rng([self.seed, assignment.round]).normal(size=TARGET.shape)
        weights = assignment.weights["w"]
        return {"w": weights + 0.1 * (TARGET + 0.5 * noise - weights)}

    def evaluate(self, assignment):
        return {"distance": float(np.linalg.norm(assignment.weights["w"] - TARGET))}

    def save(self):
        return bytes(self.rounds)

    def load(self, saved):
        self.rounds = list(saved)


class Site:
    def __init__(self, config, meta):
        self.config = config
        self.meta = meta
        self.nodes = {}
        self.publisher = ChainKey.generate()
        self._running = {}
        self._trainings = []

    def seen_with(self, **chain):
        return replace(self.config, chain={**self.config.chain, **chain})

    async def start(self, id, app=None, **chain):
        config, app = self.seen_with(**chain), app or Referee()

        async def run():
            vet = vet_approval(config)
            async with pbftnet.serve(config, id=id, app=app, vet_approval=vet) as node:
                self.nodes[id] = node
                await asyncio.gather(anchor(node), app.run(node))

        task = self._running[id] = asyncio.create_task(run())
        await until(lambda: id in self.nodes or (task.done() and task.result()))

    async def start_all(self, **chain):
        for id in self.config.committee.by_id:
            await self.start(id, **chain)

    async def stop(self, id):
        self.nodes.pop(id, None)
        await finish(self._running.pop(id))

    async def replace_member(self, old, **chain):
        """Swap `old` for a newcomer with an empty disk, without touching the chain."""
        config, id, key = self.config, max(self.config.committee.by_id) + 1, pbftnet.Key.generate()
        key.save(config.node_key_path(id))
        create_data_folder(config.data_path(id), key.public_key)
        account = create_key(member_key_path(config, id))
        await self.meta.chain.fund(account)
        newcomer = pbftnet.Member(id, key.public_key, *free_addresses(1), account)
        _, self.config = await approve_change(
            config,
            pbftnet.Change(add=newcomer, remove=old),
            timeout=120,
        )
        await self.start(id, **chain)
        await until(lambda: self.nodes[id].report().role in ("primary", "backup"))
        await until(lambda: len(self.nodes[id].handovers) == self.config.committee.epoch)
        await self.stop(old)

    async def admit(self, role, keys):
        for key in keys:
            await self.meta.chain.fund(key.address)
        await self.meta.admit(local_member_keys(self.config), role, [k.address for k in keys])
        return keys

    async def new_trainers(self, count):
        return await self.admit(Role.TRAINER, [ChainKey.generate() for _ in range(count)])

    async def publish(self, weights=WEIGHTS, store=None, unchecked=(), **terms):
        """`unchecked` are settings that no task file could give."""
        usual = {"rounds": 1, "budget": 100, "bid_cap": 50, "score_floor": 0.0}
        windows = {"upload_seconds": LONG, "publish_seconds": LONG}
        settings = TaskSettings(initial_model=cid_of(weights), **usual | windows | terms)
        settings, label = settings.model_copy(update=dict(unchecked)), secrets.token_hex()
        config = self.seen_with(store=store) if store else self.config
        async with open_store(config, user="publisher") as opened:
            return await publish_task(
                self.meta, opened, self.publisher, settings, weights, label=label
            )

    def train(self, task, key, learner, bid=10, **chain):
        config = self.seen_with(**chain)
        run = asyncio.create_task(
            train_async(task.address, learner, key=key, bid=bid, config=config)
        )
        self._trainings.append((run, learner))
        return run

    def guide(self, task, learner, **chain):
        config = self.seen_with(**chain)
        run = asyncio.create_task(
            guide_async(task.address, learner, key=self.publisher, config=config)
        )
        self._trainings.append((run, learner))
        return run

    async def start_training(self, task, allowed, count=2, **chain):
        """Gives the runs of new trainers, and a function that lets them go on up to a round."""
        learners = [Seeker(seed, allowed) for seed in range(count)]

        def allow(round):
            for learner in learners:
                learner.allowed = round

        pairs = zip(await self.new_trainers(count), learners, strict=True)
        return [self.train(task, key, learner, **chain) for key, learner in pairs], allow

    def sealed(self, task, author, content=None, round=1):
        """An update as a trainer would seal it; by default, from WEIGHTS to near TARGET."""
        if content is None:
            content = plain_update(task, author, round)
        key = FileKey(Label("update", self.meta.chain.id, task.address, author, round))
        return seal(content, key, member_keys(self.config.committee).values())

    async def upload_by_hand(self, task, files, withheld=(), round=1):
        """With a file for each key."""
        for key in files:
            await task.join(key)
        async with open_store(self.config, user="by hand") as store:
            for key, data in files.items():
                await task.upload(key, round, cid_of(data), 10)
                if key not in withheld:
                    await store.put(data)

    async def model(self, task, key=None, round=None, **chain):
        async with open_store(self.seen_with(**chain), user="reader") as store:
            return await fetch_model(task, store, key or self.publisher, round=round)

    def stored(self):
        return {path.name for path in (self.config.folder / "store").glob("baf*")}

    async def verdicts(self, task, **chain):
        async with open_store(self.seen_with(**chain), user="reader") as store:
            return [await VerdictFile.fetch(store, s.verdict) for s in await task.history()]

    async def check_settled_once(self, task, earnings, **chain):
        """Each round has one settlement, which paid what its verdict says, to honest trainers."""
        history, files = await task.history(), await self.verdicts(task, **chain)
        assert [settled.round for settled in history] == list(range(1, task.settings.rounds + 1))
        assert [settled.spent for settled in history] == [
            sum(file.verdict.payments.values()) for file in files
        ]
        assert all(settled.spent for settled in history)
        assert all(len(file.verdict.scores) == len(earnings) for file in files)
        assert not any(file.verdict.flags for file in files)
        funds = await task.funds()
        assert funds.paid == sum(s.spent for s in history) == sum(e.claimed for e in earnings)
        assert funds.claimable == 0

    async def close(self):
        for run, learner in self._trainings:
            learner.allowed = 10_000
            run.cancel()
        await asyncio.gather(*(run for run, _ in self._trainings), return_exceptions=True)
        await asyncio.gather(*map(self.stop, list(self._running)))


@contextlib.asynccontextmanager
async def open_site(folder, rpc, app=None):
    """Deployed, with an admitted publisher. No node runs yet."""
    config = await deploy(pbftnet.found_committee(folder, app=app), rpc=rpc)
    async with open_meta(config) as meta:
        site = Site(config, meta)
        try:
            await site.admit(Role.PUBLISHER, [site.publisher])
            yield site
        finally:
            await site.close()


def plain_update(task, author, round=1):
    trained = {
        "w": TARGET + np.random.default_rng(int.from_bytes(author.encode())).normal(size=256) / 4
    }
    return encode_update(
        read_model(WEIGHTS), trained, author=author, task=task.address, round=round
    )


async def finish(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def until_status(task, condition):
    async def holds():
        return condition(await task.status())

    await until(holds)


async def reach(task, round, phase=Phase.UPLOADING):
    await until_status(task, lambda status: (status.round, status.phase) == (round, phase))
