"""Backups, new committees from them, and looking at a history offline."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from msgspec import structs

import pbftnet
from pbftnet.admin.backups import open_past
from pbftnet.admin.bootstrap import free_addresses
from pbftnet.admin.cards import create_member
from pbftnet.history.backup_file import write_backup
from pbftnet.history.replay import reproduce
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire import messages as m
from tests.daemons import banks
from tests.daemons.banks import Bank, reference
from tests.daemons.commands import cli, succeed, until
from tests.stored.committees import copy_committee

SHORT_LOG = Limits(segment_bytes=1, snapshot_after_bytes=1)


@pytest.fixture
def bank(tmp_path, monkeypatch):
    config = pbftnet.found_committee(tmp_path / "old", clients=["acme"], app=reference(Bank))
    monkeypatch.chdir(config.folder)
    return config


@pytest.fixture
async def crashed(tmp_path, members):
    """A lone node's folder as a kill leaves it, after three payments and a rejected one."""
    config = pbftnet.found_committee(tmp_path / "lone", nodes=1, app=reference(Bank))
    async with members(config, 0, app=Bank) as (node,):
        for number in (1, 2, 3):
            await node.client.submit(number)
        with pytest.raises(pbftnet.ApplicationError):
            await node.client.submit(-1)
        await until(lambda: node.store.synced == node.store.appended)
        shutil.copytree(config.folder, tmp_path / "crashed")
    return tmp_path / "crashed/data/0"


async def found_again(folder, *arguments):
    await succeed("init", folder, *arguments)
    path, free = folder / "pbftnet.toml", iter(free_addresses(4))
    path.write_text(re.sub(r"/ip4/127\.0\.0\.1/tcp/\d+", lambda _: next(free), path.read_text()))
    return pbftnet.load_config(path)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def test_a_running_committee_s_backup_founds_one_with_its_state_and_keys(
    bank, members, tmp_path
):
    async with members(bank, 0, 1, 2, app=Bank), pbftnet.connect(bank) as client:
        first = await client.submit(5, idempotency_key="invoice 7")
        await succeed("backup", "a.backup")
        assert (await cli("backup", "a.backup")).is_one_line_error(2, "never overwritten")
    assert (bank.folder / "a.backup").stat().st_mode & 0o777 == 0o600

    new = await found_again(tmp_path / "new", "--from", "a.backup", "--of", bank.path)
    assert new.committee.id != bank.committee.id
    assert (new.app, list(new.clients)) == (bank.app, ["acme"])
    for payments in (2, 3):  # The second time after a restart.
        async with members(new, 0, 1, 2, 3, app=Bank), pbftnet.connect(new) as client:
            assert await client.submit(5, idempotency_key="invoice 7") == first
            assert await client.submit(1) == [payments, 1]
            assert (await client.query(None))["payments"] == payments
    await succeed("replay", new.data_path(0))


async def test_a_client_left_out_of_the_new_committee_finds_its_keys_when_it_returns(
    tmp_path, members
):
    old = pbftnet.found_committee(tmp_path / "old", nodes=1, clients=["acme"], app=reference(Bank))
    async with members(old, 0, app=Bank), pbftnet.connect(old) as client:
        first = await client.submit(5, idempotency_key="invoice 7")
    source = ("--from", old.data_path(0), "--nodes", 1, "--clients", "bolt")
    new = await found_again(tmp_path / "new", *source)
    async with members(new, 0, app=Bank) as (node,):
        # Its former key comes back under another name, which must not get them.
        keys = {
            "other": pbftnet.Key.load(old.client_key_path("acme")),
            "acme": pbftnet.Key.generate(),
        }
        for name, key in keys.items():
            await node.client.approve(pbftnet.Change(add_client=(name, key.public_key)))
            async with pbftnet.connect(new, key) as client:
                reply = await client.submit(5, idempotency_key="invoice 7")
                assert (reply == first) == (name == "acme")


async def test_with_two_disks_lost_the_others_give_every_acknowledged_write(
    bank, members, tmp_path
):
    async with members(bank, 0, 1, 2, 3, app=Bank) as nodes, pbftnet.connect(bank) as client:
        await client.submit(1)
        await until(lambda: all(node.app.payments == 1 for node in nodes))
        # The survivors vote for the next batch, but never learn that it was decided.
        for node in nodes:
            hide_decisions(node, {2, 3})
        await client.submit(2)
        assert [node.app.payments for node in nodes[2:]] == [1, 1]
        for id in (2, 3):
            shutil.copytree(bank.data_path(id), tmp_path / f"saved/data/{id}")
    shutil.rmtree(bank.folder / "data")
    shutil.move(tmp_path / "saved/data", bank.folder)

    async with members(bank, 0, 1, app=Bank):
        assert (await cli("backup", "a.backup")).is_one_line_error(1, "no quorum", "--data")
        running = await cli("backup", "a.backup", "--data", "data/0")
        assert running.is_one_line_error(3, "Stop its node first")
    made = await succeed("backup", "a.backup", "--data", "data/2", "--data", "data/3")
    assert "undecided batches" in made.out
    new = await found_again(tmp_path / "new", "--from", "a.backup")
    async with members(new, 0, 1, 2, 3, app=Bank), pbftnet.connect(new) as client:
        await client.submit(4)
        assert await client.query(None) == {"payments": 3, "numbers": 7, "fees": 0}


def hide_decisions(node, survivors):
    send, kinds = node._streams.transmit, m.Commit | m.Decisions | m.Prepare

    def transmit(messages):
        for to, message in messages:
            for each in set(range(4)) - {node.id} if to is None else [to]:
                if not (each in survivors and isinstance(message, kinds)):
                    send([(each, message)])

    node._streams.transmit = transmit


async def test_operators_assemble_the_same_file_and_one_copy_of_the_state_is_enough(
    crashed, members, tmp_path
):
    await succeed("backup", backup := tmp_path / "a.backup", "--data", crashed)
    folders = [tmp_path / f"operator{id}" for id in range(3)]
    cards = list(map(create_member, folders, range(3), free_addresses(3), strict=True))
    for folder in folders[:2]:
        await succeed("assemble", *cards, "--from", backup, "--config", folder / "pbftnet.toml")
    assert len({(folder / "pbftnet.toml").read_text() for folder in folders[:2]}) == 1
    shutil.copy(folders[0] / "pbftnet.toml", folders[2])
    first, second, third = map(pbftnet.load_config, folders)
    async with (
        members(first, 0, app=Bank),
        members(second, 1, app=Bank),
        members(third, 2, app=Bank) as (node,),
    ):
        assert await node.client.submit(4) == [5, 1]
        await until(lambda: node.app.numbers == 10)

    first.path.unlink()
    again = await cli("assemble", *cards, "--from", backup, "--config", first.path)
    assert again.is_one_line_error(2, "node 0 has been used")


async def test_a_damaged_or_foreign_backup_is_refused_and_nothing_is_written(
    crashed, bank, tmp_path
):
    good, bad, target = tmp_path / "good", tmp_path / "bad", tmp_path / "new"
    await succeed("backup", good, "--data", crashed)
    data = good.read_bytes()
    for at in range(20, len(data), 211):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            bad.write_bytes(damaged)
            with pytest.raises(pbftnet.StorageError, match="damaged"), open_past([bad]):
                pass
    assert (await cli("init", target, "--from", bad)).is_one_line_error(3, "damaged")

    with open_past([good]) as past:
        [origin] = past.outline.origins
        others = structs.replace(origin.committee, members=bank.committee.members[:1])
        origins = (structs.replace(origin, committee=others),)
        bad.unlink()
        write_backup(bad, replace(past, outline=structs.replace(past.outline, origins=origins)))
    for arguments, error in {
        (bad,): (3, "not signed by its committee"),
        (bank.path,): (2, "not a backup"),
        (tmp_path / "nowhere",): (2, "No such file"),
        (bank.folder,): (3, "not a node's data folder"),
        (good, "--of", bank.path): (2, "another committee"),
        (good, "--app", "pbftnet:KeyValue"): (2, "state of Bank", "--app"),
        (good, "--app", reference(banks.WithOnlyTheNew)): (4, "needs version 1"),
    }.items():
        assert (await cli("init", target, "--from", *arguments)).is_one_line_error(*error)
    assert not target.exists()
    before = contents(bank.folder)
    assert (await cli("init", "--from", good)).is_one_line_error(2, "never overwritten")
    assert contents(bank.folder) == before


async def test_inspect_shows_requests_outcomes_and_state_and_changes_nothing(crashed):
    before = contents(crashed)
    text = (await succeed("inspect", crashed)).out
    assert "node-0  2 -> [2, 1]" in text and "-1 failed: no such payment" in text
    assert "--app replays the later batches" in text
    shown = await succeed("inspect", crashed, "--json", "--app", reference(Bank))
    _, *requests, state = map(json.loads, shown.out.splitlines())
    assert [each["request"] for each in requests] == [1, 2, 3, -1]
    assert state["state"] == {"payments": 3, "numbers": 6, "fees": 0}
    assert contents(crashed) == before


async def test_replay_tells_whether_new_code_gives_the_same_history(crashed, tmp_path):
    for folder in (crashed, tmp_path / "lone/data/0"):  # The second was stopped cleanly.
        for application in (Bank, banks.WithBothVersions):
            done = await succeed("replay", folder, "--app", reference(application))
            assert "Requests run: 4." in done.out
        for application, words in {
            reference(banks.WithAnUndeclaredFee): "other states",
            reference(banks.WithOnlyTheNew): "needs version 1",
        }.items():
            assert (await cli("replay", folder, "--app", application)).is_one_line_error(4, words)


async def test_replay_covers_all_that_the_log_holds_after_backups(tmp_path, members, monkeypatch):
    config = pbftnet.found_committee(tmp_path, nodes=1, app=reference(Bank))
    monkeypatch.chdir(tmp_path)

    async def pay_and_back_up(node, number):
        await node.client.submit(number)
        await succeed("backup", f"{number}.backup")
        await until(lambda: node.store.synced == node.store.appended)

    async with members(config, 0, app=Bank) as (node,):
        for number in (1, 2, 3):
            await pay_and_back_up(node, number)
        assert "Requests run: 3." in (await succeed("replay", "data/0")).out
        monkeypatch.setattr(node.store, "_limits", SHORT_LOG)
        for number in (4, 5, 6):
            await pay_and_back_up(node, number)
        assert not node.store.has_decision(1)
        changed = await cli("replay", "data/0", "--app", reference(banks.WithAnUndeclaredFee))
        assert changed.is_one_line_error(4, "other states")


async def test_a_running_node_s_folder_is_read_as_it_was_while_its_files_come_and_go(
    tmp_path, members, monkeypatch
):
    config = pbftnet.found_committee(tmp_path, nodes=1, app=reference(Bank))
    folder = config.data_path(0)
    async with members(config, 0, app=Bank) as (node,):
        monkeypatch.setattr(node.store, "_limits", SHORT_LOG)
        for number in range(12):
            await node.client.submit(number)
        await until(lambda: node.store.synced == node.store.appended)
        with open_past([folder]) as past:
            while node.store.has_decision(12):
                await node.client.ask_for_snapshot(90)
            await until(lambda: not (folder / f"log-{0:020d}").exists())
            assert reproduce(past, Bank()).requests == 12


async def test_a_folder_of_the_first_release_founds_a_committee(tmp_path, members):
    old = copy_committee("killed", tmp_path / "old")
    before = contents(old.data_path(0))
    await succeed("replay", old.data_path(0))
    new = await found_again(tmp_path / "new", "--from", old.data_path(0))
    assert contents(old.data_path(0)) == before
    async with members(old, 0, 1, 2, 3) as former, members(new, 0, 1, 2, 3) as nodes:
        # That node had voted for the last write, but had not executed it.
        await until(lambda: nodes[0].app.items == former[0].app.items != {})
        assert await nodes[0].client.query(["get", "k0"]) == "again"
