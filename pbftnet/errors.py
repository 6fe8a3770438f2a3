"""Every error that the library raises on purpose."""

from typing import Any


class PbftnetError(Exception):
    """The base class. Its text names the cause and, where there is one, the way out."""


class ConfigError(PbftnetError):
    """A committee file, key, setting or argument is wrong."""


class StorageError(PbftnetError):
    """The data folder is damaged, full, in use or another node's."""


class DiskFull(StorageError):
    """The node has stopped with nothing lost, and can start again once there is room."""


class Diverged(PbftnetError):
    """This replica's state differs from the committee's, so it has stopped."""


class LocalFailure(PbftnetError):
    """Something went wrong on this host alone, so the node stops instead of replying.

    Raise it in an application for a failure that the other nodes may not share, such as a busy
    database. The request runs when the node starts again.
    """


class Compacted(PbftnetError):
    """The history that was asked for has been replaced by a snapshot."""


class InvalidReceipt(PbftnetError):
    """The receipt proves nothing under this committee file."""


class TooLarge(PbftnetError, ValueError):
    """A request is past the size limit. It was not sent."""


class OutcomeUnknown(PbftnetError, TimeoutError):
    """No agreed reply came in time. The request may have run, or may yet run, once."""


class Refused(PbftnetError):
    """The committee declined the call, for the reason given."""


class NotEndorsed(Refused):
    """The request lacks a current quorum of endorsements. It did not run."""


class Reject(Exception):
    """Raise this in `execute` or `query` to hand `data` to the caller as an `ApplicationError`."""

    def __init__(self, data: Any = None) -> None:
        super().__init__(data)
        self.data = data


class ApplicationError(PbftnetError):
    """The application raised. `type` names the exception, and `data` is what `Reject` held."""

    def __init__(self, type: str, data: Any = None) -> None:
        super().__init__(type, data)
        self.type = type
        self.data = data

    def __str__(self) -> str:
        if self.type == Reject.__name__:
            return str(self.data)
        return f"the application raised {self.type}; the nodes' logs have the traceback"


class ProtocolError(PbftnetError):
    """A peer sent what no correct peer sends."""
