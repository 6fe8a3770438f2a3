"""docs/tutorials/tutorial-learning.md, and with it examples/learning."""

import json
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from pbftnet.admin.bootstrap import free_addresses
from pbftnet.local.supervisor import Supervisor

REPOSITORY = Path(__file__).parents[2]
EXAMPLES = REPOSITORY / "examples" / "learning"
PAGE = (REPOSITORY / "docs/tutorials/tutorial-learning.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.M | re.S)


def free_ports_in_a_row(count):
    while True:
        first = int(free_addresses(1)[0].rpartition("/")[2])
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first


def test_the_page_quotes_the_examples():
    files = [path.read_text() for path in EXAMPLES.glob("*.*")]
    quoted = blocks("python") + blocks("toml")
    assert len(quoted) == 4 and all(any(block in text for text in files) for block in quoted)


@pytest.mark.flower
@pytest.mark.timeout(900)
async def test_a_torch_loop_and_a_flower_client_train_the_publishers_model(tmp_path):
    port, folder = free_ports_in_a_row(5), shutil.copytree(EXAMPLES, tmp_path / "mon modèle")
    ports = {"7400": str(port), "8545": str(port + 4)}
    script = re.sub("7400|8545", lambda found: ports[found[0]], "".join(blocks("sh")))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}
    async with Supervisor() as supervisor:
        command = ["bash", "-euo", "pipefail", "-c", script]
        shell = await supervisor.start("bash", command, folder, env, tmp_path / "output")
        assert await shell.wait() == 0, shell.log.read_text()

    printed = shell.log.read_text()
    for promised in "".join(blocks("text")).splitlines():
        assert promised in printed
    assert int(re.search(r"Accuracy: (\d+)%", printed)[1]) >= 80
    mallory = json.loads((folder / "mallory.json").read_text())["address"]
    history = [float(each) for each in re.findall(rf"{mallory} .* reputation (\S+)", printed)]
    assert len(history) == 3 and history[0] >= history[1] >= history[2] < 0
    assert float(re.search(r"^direct +(\S+)", printed, re.M)[1]) == pytest.approx(
        history[2], abs=0.01
    )
    assert "The task has ended. Claimed 0 wei." in printed
