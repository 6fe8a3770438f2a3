"""Atomic files, on the volumes and systems that hosts have."""

import errno
import fcntl
import os
import sys
from pathlib import Path

import pytest

import pbftnet
from pbftnet.files import atomic_file


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyError), atomic_file(path, mode=0o600, replace=True) as file:
        file.write(b"new")
        raise KeyError
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_nothing_is_overwritten_on_a_volume_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    pbftnet.write_atomically(tmp_path / "key", b"first", mode=0o600, replace=False)
    with pytest.raises(FileExistsError):
        pbftnet.write_atomically(tmp_path / "key", b"second", mode=0o600, replace=False)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"first"]
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600


def test_on_macos_every_sync_goes_past_the_drive_s_cache(tmp_path, monkeypatch):
    found_committee, commands = pbftnet.found_committee, []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: commands.append(command))
    for weaker in ("fsync", "fdatasync"):
        monkeypatch.delattr(os, weaker, raising=False)
    found_committee(tmp_path, nodes=1)
    assert set(commands) == {51}
