import os
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

import pbftnet
from pbftnet_bench.harness.workloads import TALLY


@pytest.fixture
def config(tmp_path, monkeypatch):
    """A committee of the default application, in the current folder."""
    config = pbftnet.found_committee(tmp_path / "mon dépôt")
    monkeypatch.chdir(config.folder)
    return config


@pytest.fixture
def tally_config(tmp_path):
    return pbftnet.found_committee(tmp_path, app=TALLY)


@pytest.fixture
def members():
    """Runs members in this process, for tests that need only one daemon or none."""

    @asynccontextmanager
    async def run(config, *ids, app=pbftnet.KeyValue):
        async with AsyncExitStack() as stack:
            serving = (pbftnet.serve(config, id=id, app=app()) for id in ids)
            yield [await stack.enter_async_context(each) for each in serving]

    return run


@pytest.fixture
def privileged():
    """Runs a command that needs root. Where it cannot, the test is skipped, but for root in CI."""

    def run(*argv):
        if os.geteuid() != 0:
            pytest.skip("needs root")
        try:
            subprocess.run(argv, check=True, capture_output=True)
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            give_up(f"cannot run {argv[0]}: {getattr(error, 'stderr', error)}")

    return run
