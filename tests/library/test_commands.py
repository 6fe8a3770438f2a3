"""`pbftnet submit` and `query`."""

import io

import pytest

import pbftnet
from tests.daemons.commands import cli
from tests.library.apps import Counter, Toolbox


async def test_json_goes_in_and_comes_out(monkeypatch):
    async with pbftnet.LocalCluster(Counter, nodes=1) as cluster:
        monkeypatch.chdir(cluster.config.folder)
        for _ in range(2):
            assert await cli("submit", "-5", "--idempotency-key", "k") == (0, "-5\n", "")
        monkeypatch.setattr(
            "sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbf%d\r\n" % 10**30))
        )
        assert (await cli("submit", "-")).json == 10**30 - 5
        assert (await cli("query")).json == 10**30 - 5


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (['["reject", {"held_by": "é"}]'], 1, 'rejected: {"held_by": "é"}'),
        (['["unknown", 1]'], 1, "raised KeyError"),
        (["text"], 2, "not a value in JSON"),
        ([r'"\ud800"'], 2, "not a value in JSON"),
        (["1", "--idempotency-key", "k" * 300], 2, "at most 256 bytes"),
    ],
)
async def test_a_failure_is_one_line(arguments, code, words):
    async with pbftnet.LocalCluster(Toolbox, nodes=1) as cluster:
        result = await cli("submit", *arguments, "--config", cluster.config.path)
    assert result.is_one_line_error(code, words)
    assert result.out == ""
