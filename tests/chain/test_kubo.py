"""A kubo node's own trouble is never a file's fault, and nothing goes to a public node."""

import asyncio
import json
import random
import signal
import socket

import pytest
from aiohttp import web

from pbftnet_chain import FileInvalid, FileUnavailable, StoreError, cid_of, store_at
from pbftnet_chain.stores import kubo as kubo_module
from pbftnet_chain.stores.cid import CHUNK_BYTES, MAX_LINKS
from pbftnet_chain.stores.exposure import exposure
from tests.chain.providers import serve
from tests.chain.services import Kubo, until

DATA = random.Random(0).randbytes(4 * CHUNK_BYTES)
PRIVATE = {"AutoConf": {"Enabled": False}, "Bootstrap": None, "Routing": {"Type": "none"}}


@pytest.fixture(scope="module")
def kubo(tmp_path_factory):
    node = Kubo(tmp_path_factory.mktemp("kubo"))
    node.ipfs("config", "profile", "apply", "unixfs-v1-2025")
    with node.running():
        yield node


async def assert_blames_nobody(fetch, match=None):
    with pytest.raises(StoreError, match=match) as raised:
        await fetch
    assert not isinstance(raised.value, FileInvalid | FileUnavailable)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
async def test_a_restart_in_mid_fetch_is_not_taken_for_a_corrupt_file(kubo, how):
    last_block = cid_of(DATA[-CHUNK_BYTES:])
    async with store_at(kubo.api, user="me") as store:
        cid = await store.put(DATA)
        await store.release(cid)
        kubo.ipfs("block", "rm", last_block)
        fetching = asyncio.create_task(store.get(cid))
        await until(lambda: last_block in kubo.ipfs("bitswap", "wantlist").stdout)
        await asyncio.to_thread(kubo.stop, how)
        try:
            await assert_blames_nobody(fetching)
        finally:
            kubo.start()
        await store.put(DATA[-CHUNK_BYTES:])
        assert await store.get(cid) == DATA
        await store.release(last_block)


async def test_a_node_that_hangs_is_not_taken_for_a_missing_file(kubo, monkeypatch):
    monkeypatch.setattr(kubo_module, "PROBE_TIMEOUT_S", 0.1)
    kubo.process.send_signal(signal.SIGSTOP)
    try:
        async with store_at(kubo.api, user="me") as store:
            await assert_blames_nobody(store.get(cid_of(b"update"), timeout=0.1))
    finally:
        kubo.process.send_signal(signal.SIGCONT)


async def test_a_file_that_always_breaks_off_is_its_authors_fault(kubo, tmp_path):
    """Else one such file would hold a round up for ever."""
    async with store_at(kubo.api, user="me") as store:
        whole = json.loads(kubo.ipfs("dag", "get", await store.put(DATA)).stdout)
        (tmp_path / "short").write_text(json.dumps(whole | {"Links": whole["Links"][:-1]}))
        short = kubo.ipfs("dag", "put", "--store-codec=dag-pb", tmp_path / "short").stdout.strip()
        with pytest.raises((FileUnavailable, FileInvalid)):
            await store.get(short, timeout=0.2)


async def test_a_stream_that_was_cut_is_fetched_again():
    bodies = [DATA[:1000], DATA]

    async def node(request):
        if request.path.endswith("/cat"):
            return web.Response(body=bodies.pop(0))
        return web.json_response({"Size": len(DATA)})

    async with serve(node) as port, store_at(f"localhost:{port}", user="me") as store:
        assert await store.get(cid_of(DATA)) == DATA


@pytest.mark.parametrize("status", [200, 401, 404, 500, 502])
async def test_another_servers_page_is_not_taken_for_the_file(status):
    async def page(request):
        return web.Response(status=status, text="<html>")

    async with serve(page) as port, store_at(f"127.0.0.1:{port}", user="me") as store:
        for call in (store.get(cid_of(DATA)), store.put(DATA), store.release(cid_of(DATA))):
            await assert_blames_nobody(call, match="IPFS node at")


async def test_the_nodes_import_profile_does_not_change_a_cid(kubo):
    data = bytes(CHUNK_BYTES * MAX_LINKS + 1)
    async with store_at(kubo.api, user="me") as store:
        assert await store.put(data) == cid_of(data)


async def test_a_node_that_wants_a_secret_says_where_it_goes(tmp_path, monkeypatch):
    node, secrets = Kubo(tmp_path), ["bearer:hunter2", "basic:me:hunter2"]
    users = {secret[:5]: {"AuthSecret": secret, "AllowedPaths": ["/api/v0"]} for secret in secrets}
    node.ipfs("config", "--json", "API.Authorizations", json.dumps(users))
    with node.running("--offline"):
        async with store_at(node.api, user="me") as store:
            for call in (store.put(b"update"), store.get(cid_of(b"update"))):
                await assert_blames_nobody(call, match="PBFTNET_STORE_AUTH")
        for secret in secrets:
            monkeypatch.setenv("PBFTNET_STORE_AUTH", secret)
            async with store_at(node.api, user="me") as store:
                assert await store.get(await store.put(b"update")) == b"update"


@pytest.mark.parametrize(
    ("changes", "addresses", "reason"),
    [
        ({"Bootstrap": ["/ip4/104.131.131.82/tcp/4001/p2p/Qm"]}, [], "Bootstrap"),
        ({"Peering": {"Peers": [{"Addrs": ["/dnsaddr/bootstrap.libp2p.io"]}]}}, [], "Peering"),
        ({"Routing": {"DelegatedRouters": ["auto"]}}, [], "Routing"),
        ({"AutoConf": {}}, [], "AutoConf"),
        ({}, ["/ip4/10.0.0.2/udp/4001/quic-v1", "/ip4/1.2.3.4/tcp/4001"], "without a swarm key"),
    ],
)
def test_a_public_node_is_known_by_more_than_its_bootstrap_list(changes, addresses, reason):
    assert reason in exposure(PRIVATE | changes, addresses)


def test_a_private_swarm_across_the_internet_and_a_closed_network_pass():
    own_peers = {"Bootstrap": ["/dns/node0.example.org/tcp/4001/p2p/12D3Koo"]}
    assert exposure(PRIVATE | own_peers, ["/ip4/1.2.3.4/tcp/4001"]) is None
    assert exposure(PRIVATE, ["/ip4/10.0.0.2/udp/4001/quic-v1"]) is None


async def test_nothing_goes_to_a_node_set_up_for_the_public_network_unasked(tmp_path):
    with Kubo(tmp_path).running("--offline") as node:
        node.ipfs("config", "--json", "Routing.DelegatedRouters", '["auto"]')
        async with store_at(node.api, user="me") as store:
            with pytest.raises(StoreError, match="public network"):
                await store.put(b"update")
            with pytest.raises(FileUnavailable):
                await store.get(cid_of(b"update"))
        async with store_at(node.api, user="me", public=True) as store:
            assert await store.get(await store.put(b"update")) == b"update"


async def test_a_dead_ipfs_node_is_not_taken_for_a_missing_file():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with store_at(f"/ip4/127.0.0.1/tcp/{unused.getsockname()[1]}", user="me") as store:
            for call in (store.put(b""), store.get(cid_of(b"")), store.release(cid_of(b""))):
                with pytest.raises(StoreError, match="does not answer"):
                    await call
