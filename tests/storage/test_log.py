"""The log on a real folder: crashes, failed syncs and long lives."""

import errno
from contextlib import closing, contextmanager

import psutil
import pytest

import pbftnet
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.records import Accepted
from pbftnet.storage.disk import FolderDisk
from pbftnet.storage.log import segment_name
from pbftnet.storage.store import Store


def promises(*sequences):
    return [Accepted(0, 0, sequence, b"d" * 32) for sequence in sequences]


@contextmanager
def opened(folder, segment_bytes=1 << 20, disk=FolderDisk):
    """Gives the store and what it held, and ends as a killed process does."""
    if not any(folder.iterdir()):
        (folder / segment_name(0)).touch()
    with closing(disk(folder)) as files:
        store = Store(files, bytes(32), Limits(segment_bytes=segment_bytes))
        yield store, store.recover()


def keep(store, records):
    for record in records:
        store.append(record)
        sync = store.flush()
        sync.run()
        store.on_synced(sync)


def test_room_made_ahead_of_small_entries_is_never_taken_for_entries(tmp_path, caplog):
    with opened(tmp_path, segment_bytes=1500) as (store, _):
        keep(store, promises(*range(30)))
    assert [path.read_bytes()[-999:] for path in tmp_path.glob("log-*")] == [bytes(999)] * 2
    with opened(tmp_path) as (store, found):
        assert found == promises(*range(30))
        keep(store, promises(30))
    with opened(tmp_path) as (_, found):
        assert found == promises(*range(31))
    assert not caplog.records


def test_the_store_says_when_it_cannot_write_ahead_of_a_sync(tmp_path):
    with opened(tmp_path, segment_bytes=1) as (store, _):
        store.append(*promises(1))
        assert store.write_through()
        closing_the_segment = store.flush()
        store.append(*promises(2))
        assert not store.write_through()
        closing_the_segment.run()
        store.on_synced(closing_the_segment)
        assert store.write_through()


def test_a_crash_drops_only_the_unsynced_write_and_the_log_says_how_much(tmp_path, caplog):
    path = tmp_path / segment_name(0)
    with opened(tmp_path) as (store, _):
        keep(store, promises(1, 2))
        synced = path.stat().st_size
        store.append(*promises(3))
        store.flush()
    written, extent = path.read_bytes(), (tmp_path / "extent").read_bytes()
    for size in range(len(written)):
        path.write_bytes(written[:size])
        (tmp_path / "extent").write_bytes(extent)
        if size < synced:
            with pytest.raises(pbftnet.StorageError, match=path.name), opened(tmp_path):
                pass
            assert path.read_bytes() == written[:size]
        else:
            with opened(tmp_path) as (_, found):
                assert found == promises(1, 2)
    assert f"dropped the last {size - synced} bytes" in caplog.messages[-1]


class PowerCutDisk(FolderDisk):
    """Remembers the extent as a power cut would leave it."""

    def sync(self, name):
        if name == "extent":
            PowerCutDisk.extent = self.read(name, 0, 512)


@pytest.mark.parametrize("lost", range(4))
def test_a_lost_segment_is_noticed_even_after_a_power_cut(tmp_path, lost):
    with opened(tmp_path, segment_bytes=200, disk=PowerCutDisk) as (store, _):
        keep(store, promises(*range(11)))
    (tmp_path / "extent").write_bytes(PowerCutDisk.extent)
    segments = sorted(tmp_path.glob("log-*"))
    assert len(segments) == 4
    segments[lost].unlink()
    with pytest.raises(pbftnet.StorageError, match="missing"), opened(tmp_path):
        pass


def test_what_a_failed_sync_left_in_the_page_cache_is_written_again(tmp_path):
    name, dirty, platter = segment_name(0), set(), {}

    class LinuxDisk(FolderDisk):
        """A failed sync leaves the bytes readable and clean, so that no later one writes them."""

        fails = False

        def append(self, file, data):
            self.overwrite(file, self.size(file), data)

        def overwrite(self, file, offset, data):
            super().overwrite(file, offset, data)
            dirty.update(range(offset, offset + len(data)) if file == name else ())

        def sync(self, file):
            if file == name:
                pending = {at: self.read(name, at, 1)[0] for at in dirty}
                dirty.clear()
                if LinuxDisk.fails:
                    raise OSError(errno.EIO, "Input/output error")
                platter.update(pending)

    with opened(tmp_path, disk=LinuxDisk) as (store, _):
        keep(store, promises(1))
        LinuxDisk.fails = True
        with pytest.raises(OSError):
            keep(store, promises(2))
    LinuxDisk.fails = False
    with opened(tmp_path, disk=LinuxDisk) as (store, _):
        keep(store, promises(3))
    (tmp_path / name).write_bytes(bytes(platter.get(at, 0) for at in range(max(platter) + 1)))
    with opened(tmp_path) as (_, found):
        assert found == promises(1, 2, 3)


def test_a_long_log_holds_few_descriptors(tmp_path):
    before = psutil.Process().num_fds()
    with opened(tmp_path, segment_bytes=1) as (store, _):
        keep(store, promises(*range(40)))
    with opened(tmp_path) as (_, found):
        assert len(found) == len(list(tmp_path.glob("log-*"))) == 40
        assert psutil.Process().num_fds() <= before + 8
