"""Writing a small file so that a crash leaves either all of it or none."""

import os
import secrets
from pathlib import Path


def write_atomically(path: Path, content: bytes, *, mode: int, replace: bool) -> None:
    """Raises FileExistsError if `path` exists and `replace` is false."""
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            draft.replace(path)
        else:
            path.hardlink_to(draft)  # Unlike a rename, this fails if the name is taken.
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
