"""`pbftnet demo`, as a user runs it."""

import json
import os
import re
import signal
import subprocess

import psutil
import pytest

from pbftnet.local.supervisor import COMMAND


@pytest.fixture
def start(tmp_path):
    (tmp_path / "tmp").mkdir()
    # The demo must keep to its own chain and store.
    env = os.environ | {"TMPDIR": str(tmp_path / "tmp"), "PBFTNET_STORE": str(tmp_path / "mine")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = []

    def start(*arguments, launcher=()):
        command = [*launcher, *COMMAND, "demo", *arguments]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=env, process_group=0, **pipes))
        return started[-1]

    yield start
    for demo in started:
        demo.kill()
        demo.communicate()
    assert not list((tmp_path / "tmp").glob("pbftnet-*")) and not (tmp_path / "mine").exists()


def children_once_up(demo, progress):
    while "The committee is" not in (line := progress.readline()):
        assert line, demo.stderr.read()
    children = psutil.Process(demo.pid).children(recursive=True)
    assert set(map(int, re.findall(r"\d+", line)[1:])) <= {child.pid for child in children}
    return children


@pytest.mark.timeout(900)
def test_the_demo_learns_catches_attackers_and_outlives_its_primary(start, tmp_path):
    demo = start("--json")
    children = children_once_up(demo, demo.stderr)
    output, progress = demo.communicate()
    assert demo.returncode == 0, progress
    result = json.loads(output)
    assert result["accuracy"] >= 0.9
    assert result["true_positive_rate"] >= 0.5 and result["paid_to_attackers"] <= 0.05
    assert result["false_positive_rate"] <= 0.05
    assert result["attackers_reputation"] < -0.25 and result["honest_reputation"] > 0.25
    assert result["chain_view"] >= 1 and result["primary"] != result["killed_node"]
    assert result["paid"] == sum(result["claimed"].values()) > 0 == result["unclaimed"]
    assert (tmp_path / result["plot"]).read_bytes().startswith(b"\x89PNG")
    assert progress.count("accuracy") == result["rounds"]
    assert not any(child.is_running() for child in children)


@pytest.mark.parametrize(
    ("launcher", "ending"),
    [((), signal.SIGINT), (("sh", "-c", 'trap "" INT; exec "$@"', "sh"), signal.SIGTERM)],
    ids=["ctrl-c", "terminating a background job"],
)
def test_an_interruption_leaves_no_process(start, launcher, ending):
    demo = start(launcher=launcher)
    children = children_once_up(demo, demo.stdout)
    (os.killpg if ending == signal.SIGINT else os.kill)(demo.pid, ending)
    _, errors = demo.communicate()
    assert (demo.returncode, "Traceback" in errors) == (130, False), errors
    assert not any(child.is_running() for child in children)
