"""The folder and IPFS stores behave alike, and a private swarm keeps its files."""

import asyncio
import random

import pytest

from pbftnet import ConfigError, found_committee, load_config, update_config
from pbftnet_chain import Award, ChainSettings, FileInvalid, FileUnavailable, cid_of, store_at
from pbftnet_chain.stores.cid import CHUNK_BYTES, MAX_LINKS
from pbftnet_chain.stores.locations import kubo_url
from tests.chain.services import Kubo, run_swarm
from tests.chain.world import open_world

FULL_NODE = CHUNK_BYTES * MAX_LINKS
SIZES = [0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES, 5_000_000]
SIZES += [FULL_NODE, FULL_NODE + 1, FULL_NODE + CHUNK_BYTES + 1]


@pytest.fixture(scope="module")
def kubo(tmp_path_factory):
    with Kubo(tmp_path_factory.mktemp("kubo")).running() as node:
        yield node


@pytest.fixture(params=["folder", "kubo"])
async def store(request, tmp_path):
    on_kubo = request.param == "kubo"
    location = request.getfixturevalue("kubo").api if on_kubo else tmp_path / "dépôt de modèles"
    async with store_at(location, user="me") as store:
        yield store


def test_cids_agree_with_kubo_from_nothing_to_past_174_chunks(kubo, tmp_path):
    content = random.Random(0).randbytes(max(SIZES))
    files = [tmp_path / f"{size:09}" for size in SIZES]
    for file, size in zip(files, SIZES, strict=True):
        file.write_bytes(content[:size])
    printed = kubo.ipfs("add", "--quiet", "--only-hash", "--cid-version=1", *files).stdout
    assert [cid_of(content[:size]) for size in SIZES] == printed.split()


@pytest.mark.parametrize("size", [0, 10, 700_000])
async def test_a_file_comes_back_only_within_the_size_limit(store, size):
    data = random.randbytes(size)
    cid = await store.put(data)
    assert await store.get(cid, max_bytes=size, pin=True) == data
    if size:
        with pytest.raises(FileInvalid, match="larger"):
            await store.get(cid, max_bytes=size - 1)
    await store.release(cid)
    await store.release(cid)


async def test_a_fetch_waits_for_a_late_file_but_not_for_ever(store):
    data = random.randbytes(100)
    with pytest.raises(FileUnavailable):
        await store.get(cid_of(data), timeout=0.1)
    fetching = asyncio.create_task(store.get(cid_of(data)))
    await asyncio.sleep(0.1)
    await store.put(data)
    assert await fetching == data


@pytest.mark.parametrize("name", ["../keys/node-0.key", "", cid_of(b"") + "/x", "Qm" + "a" * 44])
async def test_only_a_cid_names_a_file(store, name):
    with pytest.raises(ConfigError, match="not a CID"):
        await store.get(name)


@pytest.mark.parametrize(
    ("location", "url"),
    [
        ("http://127.0.0.1:5001", "http://127.0.0.1:5001"),
        (" HTTP://localhost:5001/api/v0/ ", "http://localhost:5001"),
        ("https://ipfs.example", "https://ipfs.example"),
        ("kubo:5001", "http://kubo:5001"),
        ("[::1]:5001", "http://[::1]:5001"),
        ("/ip6/::1/tcp/5001", "http://[::1]:5001"),
        ("/dns/kubo.example/tcp/5001/http", "http://kubo.example:5001"),
        ("/dns4/kubo.example/tcp/8443/tls/http", "https://kubo.example:8443"),
        *((folder, "None") for folder in ("store", "ipfs/models", "/srv/ip4/a:1", "./kubo:5001")),
    ],
)
def test_a_store_is_named_in_any_of_the_usual_ways(location, url):
    assert str(kubo_url(location)) == url


@pytest.mark.parametrize(
    "location",
    [
        "ipfs://127.0.0.1:5001",
        "s3://bucket/models",
        "http:/127.0.0.1:5001",
        "http://127.0.0.1:5001/webui",
        "127.0.0.1",
        "localhost",
        "localhost:99999",
        ":5001",
        "ip4/127.0.0.1/tcp/5001",
        "/ipv4/127.0.0.1/tcp/5001",
        "/ip/127.0.0.1/tcp/5001",
        "/ip4/127.0.0.1/udp/5001",
        "/dnsaddr/kubo.example",
        "/unix/run/ipfs.sock",
        "http://me:hunter2@127.0.0.1:5001",
    ],
)
def test_a_mistaken_address_never_becomes_a_folder(location):
    with pytest.raises(ConfigError, match="address") as raised:
        ChainSettings.parse({"store": location}, source="the file")
    assert "hunter2" not in str(raised.value)


async def test_files_in_a_folder_named_like_an_address_are_not_left_behind_in_silence(tmp_path):
    found_committee(tmp_path)
    update_config(tmp_path / "pbftnet.toml", chain={"store": "localhost:5001"})
    assert ChainSettings.of(load_config(tmp_path)).store == "localhost:5001"
    async with store_at(tmp_path / "localhost:5001", user="me") as store:
        await store.put(b"weights")
    with pytest.raises(ConfigError, match="its files are in the folder"):
        ChainSettings.of(load_config(tmp_path))


async def test_a_damaged_file_in_the_folder_is_refused_and_can_be_mended(tmp_path):
    async with store_at(tmp_path, user="me") as store:
        cid = await store.put(b"weights")
        (tmp_path / cid).write_bytes(b"wrights")
        with pytest.raises(FileInvalid, match="does not match"):
            await store.get(cid)
        assert await store.get(await store.put(b"weights")) == b"weights"


async def test_a_shared_folder_keeps_a_file_until_its_last_user_releases_it(tmp_path):
    async with store_at(tmp_path, user="a") as a, store_at(tmp_path, user="b") as b:
        cid = await a.put(b"weights")
        await b.release(cid)
        await b.get(cid, pin=True, timeout=0)
        await a.release(cid)
        assert await a.get(cid, timeout=0) == b"weights"
        await b.release(cid)
    assert not (tmp_path / cid).exists()


async def test_kubo_collects_what_is_released_and_refuses_what_is_no_plain_file(kubo, tmp_path):
    (tmp_path / "file").write_bytes(bytes(5000))
    add = ("add", "--quieter", "--cid-version=1")
    async with store_at(kubo.api, user="me") as store:
        kept, dropped = await store.put(b"kept"), await store.put(b"dropped")
        await store.release(dropped)
        kubo.ipfs("repo", "gc")
        assert await store.get(kept) == b"kept"
        with pytest.raises(FileUnavailable):
            await store.get(dropped, timeout=0.1)
        with pytest.raises(FileUnavailable, match="directory"):
            await store.get(kubo.ipfs(*add, "-r", str(tmp_path)).stdout.strip())
        with pytest.raises(FileInvalid):
            odd = kubo.ipfs(*add, "--chunker=size-1000", str(tmp_path / "file")).stdout.strip()
            await store.get(odd)


async def test_a_task_runs_over_a_private_swarm_and_an_outsider_gets_nothing(anvil, kubo, tmp_path):
    update, model = random.randbytes(600_000), random.randbytes(600_000)
    with run_swarm(tmp_path, members=1, trainers=1) as ((member_node,), (trainer_node,)):
        async with (
            open_world(anvil) as world,
            store_at(member_node.api, user="member") as member,
            store_at(trainer_node.api, user="trainer") as trainer,
            store_at(kubo.api, user="outsider") as outsider,
        ):
            task, _, (key,) = await world.task(1, rounds=1)
            await task.upload(key, 1, cid_of(update), 100)
            await trainer.put(update)
            state = await task.state()
            assert await member.get(state.uploads[0].cid, pin=True) == update
            awards = [Award(key.address, 0, 100)]
            settlement = state.settlement(epoch=0, model=await member.put(model), awards=awards)
            await task.settle(key, settlement, world.sign(settlement))
            assert await trainer.get(await task.model()) == model

            dial = ("--timeout=1s", "swarm", "connect", member_node.address)
            assert kubo.ipfs(*dial, check=False).returncode != 0
            with pytest.raises(FileUnavailable):
                await outsider.get(cid_of(update), timeout=0.5)
