"""The default application."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from pbftnet.errors import Reject
from pbftnet.protocol.execution.application import Application, Context

_KEYS_PER_CHUNK = 4096


class KeyValue(Application):
    """Executes `["put", key, value]` and `["delete", key]`, and answers `["get", key]`.

    `delete` says whether the key was there, and `get` gives None for a missing one.
    """

    def __init__(self) -> None:
        self.items: dict[Any, Any] = {}

    def execute(self, request: Any, context: Context) -> Any:
        match request:
            case ["put", key, value] if not isinstance(key, list | dict):
                self.items[key] = value
                return None
            case ["delete", key] if not isinstance(key, list | dict):
                was_there = key in self.items
                self.items.pop(key, None)
                return was_there
        return self.query(request, context)

    def query(self, request: Any, context: Context) -> Any:
        match request:
            case ["get", key] if not isinstance(key, list | dict):
                return self.items.get(key)
        raise Reject('use ["put", key, value], ["delete", key] or ["get", key], with a scalar key')

    def snapshot(self) -> Iterator[dict[Any, Any]]:
        items = iter(self.items.items())
        while chunk := dict(islice(items, _KEYS_PER_CHUNK)):
            yield chunk

    def restore(self, state: Iterator[dict[Any, Any]]) -> None:
        self.items = {}
        for chunk in state:
            self.items.update(chunk)
