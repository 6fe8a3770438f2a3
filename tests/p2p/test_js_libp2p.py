import asyncio
import json
import os
import random
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE

import pytest
from multiaddr import Multiaddr

from pbftnet import Key
from tests.p2p.peers import PROTOCOL, Inbox, echo, hosts
from tests.p2p.stock_host import seed_of

FOLDER = Path(__file__).parent / "js"

pytestmark = pytest.mark.skipif(
    not (FOLDER / "node_modules").is_dir() and os.environ.get("CI") != "true",
    reason="run `npm ci` in tests/p2p/js",
)


def peer_id(public_key):
    """As the specification derives it: the identity multihash of the key's protobuf."""
    return Multiaddr(bytes.fromhex("a50326002408011220") + public_key).value_for_protocol("p2p")


@asynccontextmanager
async def js_host(key, dial=None):
    """Gives its address, and a function that awaits its next report."""
    process = await asyncio.create_subprocess_exec(
        "node", FOLDER / "host.js", stdin=PIPE, stdout=PIPE
    )

    async def next_report():
        line = await asyncio.wait_for(process.stdout.readline(), 90)
        assert line, "the js-libp2p host ended; was `npm ci` run in tests/p2p/js?"
        return json.loads(line)

    try:
        order = {"seed": seed_of(key).hex(), "protocol": PROTOCOL, "dial": dial}
        process.stdin.write(json.dumps(order).encode() + b"\n")
        yield (await next_report())["address"], next_report
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


def assert_identified_and_pinged(report, key):
    assert report["peer"] == str(peer_id(key.public_key))
    assert report["agentVersion"].startswith("pbftnet/")
    assert report["milliseconds"] >= 0


async def test_js_libp2p_dials_identifies_pings_and_exchanges_messages():
    async with hosts(echo) as pair, js_host(pair.client_key, pair.address) as (_, next_report):
        assert_identified_and_pinged(await next_report(), pair.server_key)
        assert await next_report() == [True, True]
        assert pair.server.counters == {"accepted": 1}


async def test_we_dial_js_libp2p():
    key = Key.generate()
    messages = [b"hello", random.Random(0).randbytes(1_000_000)]
    async with hosts() as pair, js_host(key) as (address, next_report):
        stream = await pair.client.dial(address, key.public_key, PROTOCOL)
        inbox = Inbox(stream)
        assert_identified_and_pinged(await next_report(), pair.client_key)
        for message in messages:
            stream.send(message)
        assert await inbox.first(2) == messages


async def test_js_libp2p_with_a_strangers_key_cannot_connect():
    async with hosts(echo) as pair, js_host(Key.generate(), pair.address) as (_, next_report):
        assert "error" in await next_report()
        assert pair.server.counters == {"refused": 1}
