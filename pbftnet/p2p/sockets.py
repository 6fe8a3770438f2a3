"""Listening sockets, which leave some of the process's file descriptors for other uses."""

import asyncio
import errno
import resource
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

from pbftnet.forks import keep_from_forks
from pbftnet.p2p.addresses import Address
from pbftnet.p2p.connection import NO_ROOM

_BACKLOG = 4096
_ACCEPTS_PER_TURN = 32
_PAUSE_S = 0.01
_NOT_THIS_HOST = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


class Ceilings(NamedTuple):
    """The descriptor numbers below which each kind of inbound connection must stay.

    A new descriptor takes the lowest free number. So its number tells how full the process is,
    whoever holds the others, and the numbers above a ceiling are kept for more needful uses.
    """

    key_with_many: int
    key_with_few: int
    handshake: int
    """The rest are for the log, for dialling and for the application."""

    @classmethod
    def of_this_process(cls) -> Self:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limit = 2**31 if limit == resource.RLIM_INFINITY else limit
        step = min(64, limit // 16)
        return cls(limit - 5 * step, limit - 4 * step, limit - 2 * step)


async def bind(address: Address) -> list[socket.socket]:
    """Listen on each of the address's IP addresses that is this host's own; on at least one."""
    bound: list[socket.socket] = []
    candidates = await address.resolve()
    with ExitStack() as on_failure:
        for each in candidates:
            place = (each.host, bound[0].getsockname()[1] if bound else each.port)
            try:
                server = socket.create_server(place, family=each.family, backlog=_BACKLOG)
            except OSError as error:
                if error.errno not in _NOT_THIS_HOST or (not bound and each is candidates[-1]):
                    raise
            else:
                bound.append(on_failure.enter_context(server))
        on_failure.pop_all()
    return bound


class Acceptor:
    """Unlike the loop's own server, it never takes the last descriptors."""

    def __init__(
        self,
        server: socket.socket,
        new_connection: Callable[[], asyncio.Protocol],
        make_room: Callable[[], None],
    ) -> None:
        self.address = Address.of_ip(*server.getsockname()[:2])
        self._server = server
        self._new_connection = new_connection
        self._make_room = make_room
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None
        server.setblocking(False)
        keep_from_forks(server.fileno())
        self._resume()

    async def close(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
        self._loop.remove_reader(self._server.fileno())
        self._server.close()
        await asyncio.gather(*self._starting)

    def _resume(self) -> None:
        self._loop.add_reader(self._server.fileno(), self._accept)

    def _accept(self) -> None:
        ceiling = Ceilings.of_this_process().handshake
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                caller = self._server.accept()[0]
            except BlockingIOError, ConnectionError:
                return
            except OSError:  # Something else has used up the descriptors, or the memory.
                self._loop.remove_reader(self._server.fileno())
                self._pause = self._loop.call_later(_PAUSE_S, self._resume)
                return
            if caller.fileno() < ceiling:
                self._starting.add(task := self._loop.create_task(self._start(caller)))
                task.add_done_callback(self._starting.discard)
                continue
            # Left in the kernel's queue, a crowd would time out unanswered and call again at once.
            with caller, suppress(OSError):
                caller.send(NO_ROOM, socket.MSG_DONTWAIT)
            self._make_room()

    async def _start(self, caller: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._new_connection, caller)
        except OSError:
            caller.close()
