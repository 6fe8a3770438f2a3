"""The default application."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from pbftnet.errors import Reject
from pbftnet.protocol.execution.application import Application, Context, Frozen

_KEYS_PER_CHUNK = 4096


class KeyValue(Application):
    """The default application, a key-value store.

    It executes `["put", key, value]` and `["delete", key]`, and answers `["get", key]`. `delete`
    says whether the key was there, and `get` gives None for a missing one. Each put, and each
    delete of a key that was there, is emitted to every watcher as that request.
    """

    def __init__(self) -> None:
        self.items: dict[Any, Any] = {}

    def execute(self, request: Any, context: Context) -> Any:
        match request:
            case ["put", key, value] if not isinstance(key, list | dict):
                context.emit(request)
                self.items[key] = value
                return None
            case ["delete", key] if not isinstance(key, list | dict):
                if key not in self.items:
                    return False
                context.emit(request)
                del self.items[key]
                return True
        return self.query(request, context)

    def query(self, request: Any, context: Context) -> Any:
        match request:
            case ["get", key] if not isinstance(key, list | dict):
                return self.items.get(key)
        raise Reject('use ["put", key, value], ["delete", key] or ["get", key], with a scalar key')

    def snapshot(self) -> Iterator[dict[Any, Any]]:
        # A put replaces a value, so a shallow copy stays as it is. A subclass may change one.
        if type(self).execute is KeyValue.execute and type(self).tick is KeyValue.tick:
            return Frozen(_chunks(self.items.copy()))
        return _chunks(self.items)

    def restore(self, state: Iterator[dict[Any, Any]]) -> None:
        self.items = {}
        for chunk in state:
            self.items.update(chunk)


def _chunks(items: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    remaining = iter(items.items())
    while chunk := dict(islice(remaining, _KEYS_PER_CHUNK)):
        yield chunk
