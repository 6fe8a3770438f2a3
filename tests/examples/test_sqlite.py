"""Set SQLITE_EXAMPLE_MB=1000 to run this at a size that memory could not hold."""

import asyncio
import hashlib
import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from random import Random

import psutil

import pbftnet
from pbftnet_bench.harness.load.loops import submit_all
from pbftnet_bench.operations import open_drill

EXAMPLE = Path(__file__).parents[2] / "examples" / "sqlite"
BODY_BYTES = 50_000
DOCUMENTS = int(os.environ.get("SQLITE_EXAMPLE_MB", "4")) * 10**6 // BODY_BYTES


def save(number):
    return {"op": "save", "name": f"{number:07}", "body": Random(number).randbytes(BODY_BYTES)}


def digest(rows):
    hashed = hashlib.sha256()
    for name, revision, body in rows:
        hashed.update(f"{name} {revision}".encode() + body)
    return hashed.digest()


def digest_of_database(node):
    files = psutil.Process(node.pid).open_files()
    [path] = {each.path for each in files if each.path.endswith(".sqlite")}
    with closing(sqlite3.connect(path)) as db:
        return digest(db.execute("SELECT * FROM documents ORDER BY name"))


async def test_every_database_is_right_after_a_kill_and_a_state_transfer(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(EXAMPLE, tmp_path / "example"))
    sizes = [0]

    async def measure():
        while True:
            for node in drill.nodes.values():
                with suppress(psutil.Error):
                    sizes.append(psutil.Process(node.pid).memory_info().rss)
            await asyncio.sleep(0.1)

    async with open_drill(pbftnet.found_committee(folder, app="documents:Documents")) as drill:
        client, measuring = drill.client, asyncio.create_task(measure())
        await submit_all(client, map(save, range(DOCUMENTS)), inflight=100)
        assert await client.submit({"op": "delete", "name": save(0)["name"]}) is True
        again = asyncio.gather(*(client.submit(save(1), timeout=None) for _ in range(40)))
        await client.query("")
        await drill.nodes[1].kill()
        await drill.start(1)
        assert await again == list(range(2, 42))
        await drill.settle()
        await drill.change_members(add=4)  # A newcomer starts from the others' snapshot.
        await drill.settle()
        saved = map(save, range(1, DOCUMENTS))
        right = digest((s["name"], 1 if at else 41, s["body"]) for at, s in enumerate(saved))
        assert [digest_of_database(node) for node in drill.nodes.values()] == [right] * 5
        measuring.cancel()
    print(f"the largest node took {max(sizes) / 1e6:.0f} MB")
    assert 0 < max(sizes) < 300e6
