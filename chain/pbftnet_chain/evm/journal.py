"""What a command has sent, on disk, so that a second run follows it instead of paying again."""

from pathlib import Path

import msgspec

from pbftnet import ConfigError, write_atomically


class Sent(msgspec.Struct):
    """The signed versions of one transaction."""

    hashes: list[str] = []
    nonce: int = 0
    """That of the newest version."""
    searched: int = 0
    """No version is in this block or an earlier one."""


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._entries = msgspec.json.decode(path.read_bytes(), type=dict[str, Sent])
        except FileNotFoundError:
            self._entries = {}
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}.") from error
        except msgspec.DecodeError:
            raise ConfigError(
                f"{path} is damaged. It lists what an interrupted run had sent; "
                "delete it to start afresh, and pay for that again."
            ) from None

    def entry(self, name: str) -> Sent:
        """Change it in place, and `save`."""
        return self._entries.setdefault(name, Sent())

    def save(self) -> None:
        try:
            content = msgspec.json.encode(self._entries)
            write_atomically(self.path, content, mode=0o644, replace=True)
        except OSError as error:
            raise ConfigError(f"cannot write {self.path}: {error.strerror}.") from error

    def discard(self) -> None:
        """Once the command's result is recorded."""
        self.path.unlink(missing_ok=True)
