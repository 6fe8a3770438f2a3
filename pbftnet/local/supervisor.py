"""Starting local processes, and making sure that none outlives the program that started it."""

import asyncio
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from pbftnet.client.client import connect
from pbftnet.config.file import Config
from pbftnet.errors import PbftnetError

COMMAND = (sys.executable, "-P", "-m", "pbftnet_cli")
"""`pbftnet`, on this interpreter."""

_POLL_S = 0.01
_GRACE_S = 10.0
_LOG_TAIL_BYTES = 4096
# The children join this shell's process group. Its input ends when we do, however that happens.
_REAPER = ("/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0")


class Child:
    """Made by `Supervisor.start`."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], log: Path | None) -> None:
        self.name = name
        self.log = log
        self.pid = process.pid
        self.was_stopped = False
        """Whether it was ended through `stop` or `kill`."""
        self._process = process

    @property
    def returncode(self) -> int | None:
        return self._process.poll()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    async def wait(self) -> int:
        while (code := self.returncode) is None:
            await asyncio.sleep(_POLL_S)
        return code

    async def kill(self) -> int:
        self.was_stopped = True
        self.send_signal(signal.SIGKILL)
        return await self.wait()

    async def stop(self) -> int:
        """Send SIGTERM and wait. A child that takes ten seconds over it is killed."""
        self.was_stopped = True
        self.send_signal(signal.SIGTERM)
        self.send_signal(signal.SIGCONT)
        try:
            return await asyncio.wait_for(self.wait(), _GRACE_S)
        except TimeoutError:
            return await self.kill()

    def failure(self) -> PbftnetError:
        """The error that tells of its exit, with the last line of its log."""
        text = f"{self.name} exited with code {self.returncode}"
        if self.log is None:
            return PbftnetError(text)
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _LOG_TAIL_BYTES))
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return PbftnetError(f"{text}: {last.removeprefix('pbftnet: ')}")


class Supervisor:
    """Ends its children when the block ends, and even if this process is killed.

    A terminal's Ctrl-C does not reach them, so the program decides the order in which they stop.
    """

    def __init__(self) -> None:
        self.children: list[Child] = []
        self._nodes: dict[Path, Child] = {}

    async def __aenter__(self) -> Self:
        self._reaper = subprocess.Popen(_REAPER, stdin=subprocess.PIPE, process_group=0)
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await asyncio.gather(*(child.stop() for child in self.children))
        finally:
            self._reaper.communicate()
            for child in self.children:
                child._process.kill()
                child._process.wait()

    async def start(
        self,
        name: str,
        argv: Sequence[str | Path],
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
    ) -> Child:
        """`env` replaces the environment. Output is added to `log`, or else joins ours."""
        with ExitStack() as files:
            output = None if log is None else files.enter_context(log.open("ab"))
            process = subprocess.Popen(
                argv,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=self._reaper.pid,
            )
        self.children.append(child := Child(name, process, log))
        return child

    async def start_node(
        self,
        config: Config,
        id: int,
        *extra_args: str,
        log: Path | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        command: Sequence[str] = (*COMMAND, "node"),
    ) -> Child:
        """Start `pbftnet node`, or another `command` that takes its --id and --config."""
        argv = [*command, "--id", str(id), "--config", str(config.path), *extra_args]
        child = await self.start(f"node {id}", argv, cwd, env, log)
        self._nodes[config.data_path(id)] = child
        return child

    async def wait_until_serving(self, config: Config, timeout: float = 120.0) -> None:
        """Until each node of `config` that was started here, and not stopped, answers."""
        started = {id: self._nodes.get(config.data_path(id)) for id in config.committee.by_id}
        nodes = {id: child for id, child in started.items() if child and not child.was_stopped}
        deadline = asyncio.get_running_loop().time() + timeout
        for id in nodes:
            async with connect(config, config.node_key_path(id)) as client:
                while (await client.status(timeout=0.1)).get(id) is None:
                    for child in nodes.values():
                        if child.returncode is not None:
                            raise child.failure()
                    if asyncio.get_running_loop().time() > deadline:
                        raise PbftnetError(f"node {id} did not answer within {timeout:g} s")
                    await asyncio.sleep(_POLL_S)
