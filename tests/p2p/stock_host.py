"""Drives `py_libp2p_peer.py`, whose `Calls` are this host's methods.

async with stock_host(key) as host:
    await host.connect(address, public_key)
    await host.open("/some/protocol/1.0.0")
    await host.send(b"message")
    answer = await host.receive()
"""

import asyncio
import os
import tempfile
from ast import literal_eval
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key

PYTHON = Path(__file__).parents[2] / ".venv-libp2p/bin/python"
PEER = Path(__file__).with_name("py_libp2p_peer.py")


class StockError(Exception):
    """Its text starts with the name of py-libp2p's own error."""


def seed_of(key):
    with tempfile.TemporaryDirectory() as folder:
        key.save(path := Path(folder, "key"))
        return load_pem_private_key(path.read_bytes(), None).private_bytes_raw()


class StockHost:
    def __init__(self, process):
        self._process = process

    def __getattr__(self, name):
        return partial(self._call, name)

    async def _call(self, *call):
        self._process.stdin.write(f"{call!a}\n".encode())
        line = await self._process.stdout.readline()
        assert line, "the py-libp2p host ended"
        error, result = literal_eval(line.decode())
        if error:
            raise StockError(error)
        return result


@asynccontextmanager
async def stock_host(key, echo_protocol=None):
    """Listens on loopback, and echoes the messages of `echo_protocol` if one is given."""
    if not PYTHON.exists():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("py-libp2p is not installed; .ci/services installs it")
    process = await asyncio.create_subprocess_exec(
        PYTHON, "-I", PEER, stdin=PIPE, stdout=PIPE, limit=1 << 24
    )
    try:
        process.stdin.write(f"{(seed_of(key), echo_protocol)!a}\n".encode())
        yield StockHost(process)
    finally:
        process.kill()
        await process.communicate()
