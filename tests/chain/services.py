"""Real anvil and kubo processes on loopback."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def program(name):
    """Skips the test if the program is missing, except in CI."""
    found = shutil.which(name, path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")
    if found is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"{name} is not installed; .ci/services installs it")
    return found


@contextlib.contextmanager
def running(command, log, ready, env=None):
    """Gives the process, and the match of `ready` in its output."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
    try:
        deadline = time.monotonic() + 120
        while not (found := re.search(ready, log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.01)
        yield process, found
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def run_anvil(folder, *options):
    """Gives the URL. Without options, it mines each transaction at once and nothing else."""
    command = [program("anvil"), "--host", "127.0.0.1", "--port", "0", "--accounts", "0", *options]
    log = folder / f"anvil-{secrets.token_hex(4)}.log"
    with running(command, log, r"on (\S+:\d+)\n") as (_, found):
        yield f"http://{found[1]}"


class Kubo:
    """A node that knows nobody. `api` is its store location; `address` is what peers dial."""

    def __init__(self, folder, swarm_key=None, listens=True):
        self.folder = folder
        self.env = os.environ | {"IPFS_PATH": str(folder), "IPFS_TELEMETRY": "off"}
        self.ipfs("init", "--profile", "test", "--empty-repo")
        config = json.loads((folder / "config").read_text())
        config["Addresses"] |= {
            "Swarm": ["/ip4/127.0.0.1/tcp/0"] if listens else [],
            "Gateway": [],
        }
        config |= {
            "Bootstrap": [],
            "Routing": {"Type": "none"},
            "AutoConf": {"Enabled": False},
            "AutoTLS": {"Enabled": False},
            "DNS": {"Resolvers": {}},
            "Ipns": {"DelegatedPublishers": []},
            "Discovery": {"MDNS": {"Enabled": False}},
            "Internal": {"Bitswap": {"BroadcastControl": {"Enable": False}}},
        }
        config["Swarm"]["Transports"] = {"Network": {"Websocket": False}}
        (folder / "config").write_text(json.dumps(config))
        if swarm_key:
            (folder / "swarm.key").write_text(f"/key/swarm/psk/1.0.0/\n/base16/\n{swarm_key}\n")
            self.env["LIBP2P_FORCE_PNET"] = "1"

    def ipfs(self, *arguments, check=True):
        command = [program("ipfs"), *arguments]
        return subprocess.run(
            command, env=self.env, capture_output=True, text=True, check=check, timeout=120
        )

    @contextlib.contextmanager
    def running(self, *options):
        self._command = [program("ipfs"), "daemon", *options]
        with contextlib.ExitStack() as self._daemon:
            self.start()
            yield self

    def start(self):
        daemon = running(self._command, self.folder / "log", "Daemon is ready", self.env)
        self.process, _ = self._daemon.enter_context(daemon)
        self.api = (self.folder / "api").read_text().strip()

    def stop(self, how=signal.SIGTERM):
        """It starts again with the same API port."""
        config = json.loads((self.folder / "config").read_text())
        config["Addresses"]["API"] = self.api
        (self.folder / "config").write_text(json.dumps(config))
        self.process.send_signal(how)
        self.process.wait()

    @property
    def address(self):
        return json.loads(self.ipfs("id").stdout)["Addresses"][0]


@contextlib.contextmanager
def run_swarm(folder, members, trainers):
    """A private swarm, as lists of `Kubo`: members listen, and trainers only dial out."""
    key = secrets.token_hex(32)
    with contextlib.ExitStack() as stack:
        nodes, listening = [], []
        for index in range(members + trainers):
            node = Kubo(folder / f"kubo-{index}", key, listens=index < members)
            nodes.append(stack.enter_context(node.running()))
            if listening:
                node.ipfs("swarm", "connect", *listening)
            if index < members:
                listening.append(node.address)
        yield nodes[:members], nodes[members:]


async def until(condition, timeout=120):
    """Polls a plain or async function, and gives its first true result."""
    async with asyncio.timeout(timeout):
        while True:
            result = condition()
            if result := (await result if asyncio.iscoroutine(result) else result):
                return result
            await asyncio.sleep(0.02)
