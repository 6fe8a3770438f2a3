"""Getting files onto the disk, so that a crash leaves either all of one or none."""

import errno
import fcntl
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pbftnet.errors import PbftnetError

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM)
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.ENOLCK, errno.EAGAIN)


def shortage(error: OSError) -> PbftnetError | None:
    """The error to raise if the host ran short, for which no file or setting is to blame."""
    if error.errno not in _SHORTAGES:
        return None
    cure = "Raise `ulimit -n`" if error.errno == errno.EMFILE else "Free some on this host"
    return PbftnetError(
        f"this process ran short of resources: {os.strerror(error.errno)}. Nothing is damaged. "
        f"{cure}, and start it again."
    )


def sync_file(descriptor: int) -> None:
    if sys.platform == "darwin":
        # There, fsync stops at the drive's cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


def sync_folder(path: Path) -> None:
    """Make the names in a folder last."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        (sync_file if sys.platform == "darwin" else os.fsync)(descriptor)
    except OSError as error:
        # Network volumes have nothing to sync: their server has the names already.
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


@contextmanager
def atomic_file(
    path: Path, *, mode: int, replace: bool, durable: bool = True
) -> Iterator[BinaryIO]:
    """A file to write, which appears at `path` only if the block succeeds."""
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                sync_file(file.fileno())
        if replace:
            draft.replace(path)
        else:
            _name_if_free(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def write_atomically(
    path: Path, content: bytes, *, mode: int, replace: bool, durable: bool = True
) -> None:
    """Write a file that is never seen in part. Unless `durable` is false, it outlasts a power cut.

    Raises FileExistsError if `path` exists and `replace` is false.
    """
    with atomic_file(path, mode=mode, replace=replace, durable=durable) as file:
        file.write(content)


def _name_if_free(draft: Path, path: Path) -> None:
    try:
        path.hardlink_to(draft)  # Unlike a rename, this fails if the name is taken.
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        # SMB shares and some containers' volumes have no hard links.
        path.touch(exist_ok=False)
        draft.replace(path)
