from contextlib import closing

import pytest

import pbftnet
from pbftnet.storage.disk import FolderDisk
from pbftnet.storage.log import Log, segment_name


def reopen_and_write(folder, entries, new_segment_after=None):
    """Returns the entries that were there before."""
    (folder / segment_name(0)).touch()
    with closing(FolderDisk(folder)) as disk:
        log = Log(disk, bytes(32))
        found = [bytes(entry) for _, entry in log.recover()]
        for entry in entries:
            place = log.append(entry)
            disk.sync(log.write())
            if entry == new_segment_after:
                log.begin_segment()
            log.seal()
            assert log.read(place) == entry
    return found


def test_room_made_ahead_of_small_entries_is_never_taken_for_entries(tmp_path):
    entries = [b"%d" % number for number in range(60)]
    entries[25] = b"large" * 100_000
    reopen_and_write(tmp_path, entries[:40], new_segment_after=b"19")
    assert [path.read_bytes()[-1000:] for path in tmp_path.iterdir()] == [bytes(1000)] * 2
    assert reopen_and_write(tmp_path, entries[40:]) == entries[:40]
    assert reopen_and_write(tmp_path, []) == entries


def test_a_synced_entry_that_turns_to_zeros_is_damage_and_not_room(tmp_path):
    reopen_and_write(tmp_path, [b"entry %d" % number for number in range(20)])
    path = tmp_path / segment_name(0)
    path.write_bytes(path.read_bytes().replace(b"entry 19", bytes(8)))
    with pytest.raises(pbftnet.StorageError, match="damaged"):
        reopen_and_write(tmp_path, [])
