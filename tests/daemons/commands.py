"""Running `pbftnet` commands, and waiting for what they bring about."""

import asyncio
import inspect
import io
import json
import sys
import urllib.error
import urllib.request
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from pbftnet.local.supervisor import COMMAND
from pbftnet_cli.main import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def is_one_line_error(self, code, *words):
        assert (self.code, self.err.count("\n")) == (code, 1), self
        assert self.err.startswith("pbftnet: "), self
        assert all(word in self.err for word in words), self
        return True


async def run_process(*argv, cwd=None):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*argv, cwd=cwd, stdout=pipe, stderr=pipe)
    try:
        out, err = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    return Result(process.returncode, out.decode(), err.decode())


async def run_daemon(folder, *arguments):
    """`pbftnet node`, for a start that is expected to fail."""
    return await run_process(*COMMAND, "node", *map(str, arguments), cwd=folder)


async def cli(*arguments):
    """Any other command, in a thread of this process, which spares a second of imports."""

    def run():
        out, err = io.StringIO(), io.StringIO()
        with (
            patch.multiple(sys, argv=["pbftnet", *map(str, arguments)], excepthook=sys.excepthook),
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            try:
                main()
            except SystemExit as exit:
                return Result(exit.code, out.getvalue(), err.getvalue())

    return await asyncio.to_thread(run)


async def succeed(*arguments):
    result = await cli(*arguments)
    assert result.code == 0, result
    return result


async def until(condition):
    async with asyncio.timeout(90):
        while True:
            found = condition()
            if found := await found if inspect.isawaitable(found) else found:
                return found
            await asyncio.sleep(0.05)


async def fetch(config, id, path):
    """A page of a local daemon's monitor, found as Prometheus finds it."""
    (group,) = json.loads((config.data_path(id) / "metrics.json").read_text())
    return await fetch_from(group["targets"][0], path)


async def fetch_from(target, path):
    def get():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://{target}{path}") as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    return await asyncio.to_thread(get)
