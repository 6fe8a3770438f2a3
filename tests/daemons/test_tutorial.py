import os
import re
import sys
from pathlib import Path

import pytest

from pbftnet.admin.bootstrap import free_addresses
from pbftnet.local.supervisor import Supervisor

PAGE = Path(__file__).parents[2] / "docs/tutorials/tutorial-committee.md"


def blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```$", PAGE.read_text(), re.M | re.S))


@pytest.mark.timeout(900)
async def test_the_tutorial_runs_from_empty_folders_to_a_paid_round(tmp_path):
    *ports, rpc_port = (address.rpartition("/")[2] for address in free_addresses(5))
    script = blocks("sh").replace("8545", rpc_port).replace("740$i", "${PORTS[$i]}")
    script = f"set -euo pipefail\nPORTS=({' '.join(ports)})\n{script}"
    env = {name: value for name, value in os.environ.items() if not name.startswith("PBFTNET_")}
    env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "OMP_NUM_THREADS": "1"}
    (folder := tmp_path / "empty").mkdir()

    async with Supervisor() as supervisor:
        shell = await supervisor.start(
            "bash", ["bash", "-c", script], folder, env, tmp_path / "out"
        )
        assert await shell.wait() == 0, shell.log.read_text()

    # A loaded machine may have changed view.
    printed = re.sub(r"([Nn]ode|view) \d+", r"\1 0", shell.log.read_text()).splitlines()
    for promised in blocks("text").splitlines():
        assert promised in printed
    assert printed[-1].startswith("Refunded ")
    for id in range(4):
        keys = {path.name for path in (folder / f"operator{id}" / "keys").iterdir()}
        assert keys == {f"node-{id}.key", f"node-{id}.chain.json"}
