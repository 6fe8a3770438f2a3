"""Serving HTTP to this host alone."""

import errno
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import hdrs, web

from pbftnet.errors import ConfigError

HOST = "127.0.0.1"

# With any port, since a tunnel may forward another.
_LOOPBACK = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::\d+)?", re.IGNORECASE)


@asynccontextmanager
async def listen(runner: web.BaseRunner, port: int, service: str) -> AsyncIterator[int]:
    """Serve for the length of the block. Gives the port; 0 takes a free one."""
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, HOST, port, backlog=1024).start()
        except OSError as error:
            cause = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise ConfigError(
                f"the {service} cannot listen on port {port}: {cause}. Give another --port."
            ) from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def check_host(request: web.BaseRequest, service: str) -> None:
    """Another site can point its own name at 127.0.0.1, but the browser then says so in Host."""
    if not _LOOPBACK.fullmatch(request.headers.get(hdrs.HOST, "localhost")):
        raise web.HTTPForbidden(text=f"address the {service} as 127.0.0.1 or localhost")
