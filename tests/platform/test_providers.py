"""A whole task runs on every kind of provider, and through a restart of kubo, blaming nobody."""

import asyncio

import numpy as np
import pytest

from pbftnet_chain import ModelStore, cid_of
from pbftnet_chain.evm import client, heads
from pbftnet_chain.stores.cid import CHUNK_BYTES
from pbftnet_learner.formats.model import encode_model
from pbftnet_learner.watching import running
from tests.chain.providers import MODES, run_proxy
from tests.chain.services import Kubo, until
from tests.platform.sites import TARGET, Seeker, open_site

PADDING = np.zeros(CHUNK_BYTES, np.float32)
"""It makes an update longer than one block."""


async def check_nobody_is_blamed(site, task, keys, runs, **chain):
    await site.check_settled_once(task, await asyncio.gather(*runs), **chain)
    for key in keys:
        account = await task.account(key.address)
        assert account.gained and not account.lost and not account.faults


@pytest.mark.parametrize("mode", MODES)
async def test_a_whole_task_from_deployment_to_refund(tmp_path, devnet, mode, monkeypatch):
    # A real network's defaults, on a chain that needs fewer blocks to get as far.
    monkeypatch.setattr(client, "DEVNET_CONFIRMATIONS", None)
    monkeypatch.setattr(heads, "FALLBACK_DEPTH", 2)
    monkeypatch.setattr(heads, "LEAST_FALLBACK_DEPTH", 2)

    async def make_blocks():
        while True:
            await proxy.forward("evm_mine")
            await asyncio.sleep(0.05)

    async with run_proxy(devnet, mode) as proxy:
        await proxy.forward("anvil_mine", 700)
        async with running(make_blocks()), open_site(tmp_path, proxy.url) as site:
            await site.start_all()
            task = await site.publish(rounds=2, first_roster=2)
            keys = await site.new_trainers(2)
            runs = [site.train(task, key, Seeker(seed)) for seed, key in enumerate(keys)]
            await check_nobody_is_blamed(site, task, keys, runs)
            (record,) = await site.meta.model_records(cid_of(await site.model(task)))
            assert (record.task, record.round) == (task.address, 2)
            assert await task.refund(site.publisher) == (await task.funds()).refunded > 0


class PaddedSeeker(Seeker):
    def fit(self, assignment):
        noise = np.random.default_rng(self.seed).normal(0, 1e-6, PADDING.shape)
        return super().fit(assignment) | {"padding": noise}


async def test_a_restart_of_kubo_while_members_are_in_mid_fetch(tmp_path, devnet, monkeypatch):
    put, restarted, missing = ModelStore.put, asyncio.Event(), []
    scratch = Kubo(tmp_path / "scratch")

    async def put_only_the_start_at_first(store, data, **options):
        is_update = cid_of(data) in [upload.cid for upload in (await task.state()).uploads]
        if is_update and not missing:
            missing.append(cid_of(data[CHUNK_BYTES : 2 * CHUNK_BYTES]))
            await put(store, data[:CHUNK_BYTES])
            await asyncio.to_thread(copy_root_block, data, scratch, kubo)
            await restarted.wait()
        return await put(store, data)

    async def members_wait_for_it():
        assert not any(run.done() and run.result() for run in runs)
        if missing:
            return missing[0] in (await asyncio.to_thread(kubo.ipfs, "bitswap", "wantlist")).stdout
        return False

    # One node serves all members, so that its restart hits more than f of them.
    with Kubo(tmp_path / "kubo").running() as kubo:
        async with open_site(tmp_path, devnet) as site:
            await site.start_all(store=kubo.api)
            weights = encode_model({"w": np.zeros_like(TARGET), "padding": PADDING})
            task = await site.publish(weights, store=kubo.api, first_roster=2)
            keys = await site.new_trainers(2)
            monkeypatch.setattr(ModelStore, "put", put_only_the_start_at_first)
            runs = [
                site.train(task, key, PaddedSeeker(seed), store=kubo.api)
                for seed, key in enumerate(keys)
            ]
            await until(members_wait_for_it)
            await asyncio.to_thread(kubo.stop)
            await asyncio.to_thread(kubo.start)
            restarted.set()
            await check_nobody_is_blamed(site, task, keys, runs, store=kubo.api)


def copy_root_block(data, scratch, kubo):
    """The block that names a file's chunks, without the chunks."""
    file = scratch.folder / "file"
    file.write_bytes(data)
    scratch.ipfs("add", "--cid-version=1", file)
    file.write_text(scratch.ipfs("dag", "get", cid_of(data)).stdout)
    assert kubo.ipfs("dag", "put", "--store-codec=dag-pb", file).stdout.strip() == cid_of(data)
