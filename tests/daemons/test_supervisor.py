import os
import re
import signal
import sys

import psutil
import pytest

import pbftnet
from pbftnet.local.supervisor import COMMAND, Supervisor
from tests.daemons.commands import succeed, until


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
async def test_up_leaves_no_node_behind(tmp_path, ending):
    config, log = pbftnet.found_committee(tmp_path, nodes=1), tmp_path / "log"
    async with Supervisor() as supervisor:
        up = await supervisor.start("up", [*COMMAND, "up"], cwd=tmp_path, log=log)
        pid = int((await until(lambda: re.search(r"as process (\d+)\n", log.read_text())))[1])
        await succeed("kv", "put", "a", "b", "--config", config.path)
        os.kill(pid, signal.SIGSTOP)
        up.send_signal(ending)
        assert await up.wait() == (0 if ending == signal.SIGINT else -ending)
        await until(lambda: is_gone(pid))
    assert ("node 0 has stopped" in log.read_text()) == (ending == signal.SIGINT)


async def test_a_node_that_exits_at_once_is_reported_with_its_last_words(config):
    command = (sys.executable, "-c", "raise SystemExit('pbftnet: no luck')")
    async with Supervisor() as supervisor:
        await supervisor.start_node(config, 2, command=command, log=config.folder / "log")
        with pytest.raises(pbftnet.PbftnetError, match="node 2 exited with code 1: no luck"):
            await supervisor.wait_until_serving(config)
