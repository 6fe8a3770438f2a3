"""A data folder after a clean stop: every change is harmless, or stops the node with its cause."""

import json
import os
import re
import shutil
from contextlib import contextmanager

import pytest

import pbftnet
from pbftnet.admin.cards import create_member
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.records import Accepted
from pbftnet.storage.folder import create_data_folder, open_data_folder
from pbftnet.storage.store import Store
from tests.daemons.commands import until
from tests.storage.test_log import keep
from tests.stored.committees import copy_committee

KEY = bytes(32)


@pytest.fixture(autouse=True)
def quick_syncs(monkeypatch):
    for name in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, name, lambda _: None)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def changes(data, step=1):
    """None stands for the file's removal."""
    yield from (None, data + b"\0", data + b"junk", bytes(len(data)))
    for at in range(0, len(data.rstrip(b"\0")), step):
        yield data[:at]
        yield data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        yield data[:at] + bytes(len(data) - at)


def each_change(folder, step=1):
    """Makes one change at a time to the folder as it was, and names the file."""
    original = contents(folder)
    for name, data in original.items():
        for changed in changes(data, step if len(data) > 500 else 1 + step // 8):
            shutil.rmtree(folder)
            folder.mkdir()
            for each, content in (original | {name: changed}).items():
                if content is not None:
                    (folder / each).write_bytes(content)
            yield name


@contextmanager
def opened(folder, key=KEY):
    with open_data_folder(folder, key) as (disk, mark):
        store = Store(disk, bytes.fromhex(mark.secret), Limits(segment_bytes=200))
        yield store, (store.recover(), mark.votes)


def test_any_change_to_any_byte_or_file_leaves_every_promise_or_is_refused(tmp_path):
    promises = [Accepted(0, 0, sequence, b"d" * 32) for sequence in range(7)]
    create_data_folder(tmp_path, KEY)
    with opened(tmp_path) as (store, _):
        keep(store, promises)
        store.close()
    refused = set()
    for name in each_change(tmp_path):
        before = contents(tmp_path) | {"lock": b""}
        try:
            with opened(tmp_path) as (_, found):
                assert found == (promises, True), name
        except pbftnet.StorageError as error:
            assert ("log" if name.startswith("log") else name) in str(error) or "newer" in str(
                error
            )
            assert contents(tmp_path) == before
            refused.add(name)
    assert len(refused) == 5  # The mark, the extent and three segments.


@pytest.mark.parametrize("snapshots", [(), (1, 3), (4,)])
async def test_a_lone_node_never_starts_with_less_than_it_acknowledged(tmp_path, snapshots):
    config = pbftnet.found_committee(tmp_path, nodes=1)
    async with pbftnet.serve(config, id=0, app=pbftnet.KeyValue()) as node:
        for number in range(5):
            await node.client.submit(["put", f"k{number}", number])
            if number in snapshots:
                sequence = await node.client.ask_for_snapshot(90)
                await until(lambda s=sequence: node.report().gauges["snapshot_sequence"] == s)
    outcomes = set()
    for name in each_change(config.data_path(0), step=127):
        try:
            async with pbftnet.serve(config, id=0, app=pbftnet.KeyValue()) as node:
                assert (len(node.app.items), node.report().role) == (5, "primary"), name
            outcomes.add("harmless")
        except pbftnet.StorageError as error:
            assert re.match("[a-z]+", name)[0] in str(error)
            outcomes.add("refused")
    assert outcomes == {"harmless", "refused"}


@pytest.mark.parametrize("edit", [{"votes": True}, {"format": 1}, {"format": 0}])
def test_a_node_that_lost_its_folder_cannot_be_edited_into_a_voter(tmp_path, edit):
    with opened(tmp_path) as (_, found):
        assert found == ([], False)
    mark = tmp_path / "mark.json"
    mark.write_text(json.dumps(json.loads(mark.read_text()) | edit))
    with pytest.raises(pbftnet.StorageError, match=r"mark\.json is damaged"), opened(tmp_path):
        pass


def test_a_folder_of_a_newer_format_is_left_alone(tmp_path):
    (tmp_path / "mark.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(pbftnet.StorageError, match="3, which needs a newer"), opened(tmp_path):
        pass


def test_a_folder_of_format_1_becomes_format_2_only_if_it_is_whole(tmp_path):
    config = copy_committee("killed", tmp_path)
    folder, key = config.data_path(0), config.committee.by_id[0].public_key
    mark = folder / "mark.json"
    right = mark.read_text()
    mark.write_text(right.replace(json.loads(right)["secret"], "0" * 64))
    before = contents(folder) | {"lock": b""}
    with pytest.raises(pbftnet.StorageError, match=r"secret in mark\.json"), opened(folder, key):
        pass
    assert contents(folder) == before
    mark.write_text(right)
    with opened(folder, key) as (store, _):
        assert store.has_decision(1)
    assert json.loads(mark.read_text())["format"] == 2


async def test_a_fresh_volume_can_be_a_data_folder(tmp_path):
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    (tmp_path / "data/1/.snapshot").mkdir(parents=True)
    (tmp_path / "data/0").symlink_to(tmp_path / "volume")
    config = pbftnet.found_committee(tmp_path, nodes=1)
    async with pbftnet.serve(config, id=0, app=pbftnet.KeyValue()) as node:
        await node.client.submit(["put", "a", 1])
    assert create_member(tmp_path, 1, "/dns/b/tcp/7400").exists()
    assert (tmp_path / "volume/lost+found").is_dir()
