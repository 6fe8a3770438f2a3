"""`pbftnet simulate --app` finds the mistakes that users make in their own applications."""

import json
import subprocess
import sys

import pytest

APPLICATIONS = """
import random
import pbftnet
from pbftnet.simulation import Read

class Counter(pbftnet.Application):
    total = 0
    def execute(self, request, context):
        self.total += request
        return self.total
    def query(self, request, context):
        return self.total
    def snapshot(self):
        return self.total
    def restore(self, state):
        self.total = state

class Dice(Counter):
    def execute(self, request, context):
        self.total += random.random()

class SetOrder(Counter):
    def execute(self, request, context):
        return list({f"name {number}" for number in range(20)})

class Forgetful(Counter):
    calls = 0
    def execute(self, request, context):
        self.calls += 1
        return self.calls

class HalfDone(Counter):
    def execute(self, request, context):
        self.total += 1
        if request > 4:
            raise pbftnet.Reject("too much")

class Meddling(Counter):
    def query(self, request, context):
        self.total += 1

class Unsavable(Counter):
    def snapshot(self):
        return {self.total}

def halves(random):
    return Read(None) if random.random() < 0.3 else random.randrange(9) / 2
"""


def simulate(folder, *options):
    (folder / "mine.py").write_text(APPLICATIONS)
    command = [sys.executable, "-m", "pbftnet_cli", "simulate", "--seeds", "3", "--jobs", "1"]
    return subprocess.run([*command, *options], cwd=folder, capture_output=True, text=True)


def test_a_correct_application_passes_under_its_own_workload(tmp_path):
    done = simulate(tmp_path, "--app", "mine:Counter", "--workload", "mine:halves", "--json")
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["seeds"], summary["violation"]) == (0, 3, None)
    assert summary["requests"] > 10


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("Dice", "Dice is not deterministic"),
        ("SetOrder", "two processes ended differently"),
        ("Forgetful", "Forgetful.restore does not bring back all the state"),
        ("HalfDone", "changed the state and then raised Reject"),
        ("Meddling", "Meddling.query changed the state"),
        ("Unsavable", "set is not a value"),
    ],
)
def test_a_mistake_is_named_with_the_seed_that_replays_it(tmp_path, name, finding):
    done = simulate(tmp_path, "--app", f"mine:{name}")
    assert done.returncode == 1
    assert finding in done.stdout
    assert f"--first-seed 0 --trace --app mine:{name}" in done.stdout
