"""From the text that names a store to the store. What looks like an address is never a folder."""

import contextlib
import re
from collections.abc import AsyncIterator
from pathlib import Path

from yarl import URL

from pbftnet import ConfigError
from pbftnet_chain.stores.folder import FolderStore
from pbftnet_chain.stores.stores import ModelStore
lazy from pbftnet_chain.stores.kubo import KuboStore

HOST = r"(?P<host>[\w.-]+|\[[0-9a-f:.]+\])"
PORT = r"(?P<port>\d{1,5})"
ADDRESSES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"/(ip[46]|dns[46]?)/(?P<host>[\w.:-]+)/tcp/{PORT}(/(?P<scheme>(tls/)?https?))?/?",
        rf"(?P<scheme>https?)://{HOST}(:{PORT})?(/api/v0)?/?",
        rf"{HOST}:{PORT}/?",
    )
]
MEANT_AS_ADDRESS = re.compile(
    r"""
    /?(ipv?[46]|dns[46]?|dnsaddr|unix)/     # a multiaddr
    | /?[^./][^/]*/[^/]+/(tcp|udp)/\d       # one with a mistake in its first part
    | [^/]*:                                # a scheme or a port
    | (localhost|\d+(\.\d+){3}) (/|$)
    """,
    re.IGNORECASE | re.VERBOSE,
)


def kubo_url(location: str) -> URL | None:
    """Where that kubo node's API is, or None for a folder."""
    text = location.strip()
    for form in ADDRESSES:
        if (found := form.fullmatch(text)) and 0 < int(found["port"] or 1) < 2**16:
            is_secure = (found.groupdict().get("scheme") or "http").lower() != "http"
            with contextlib.suppress(ValueError):
                return URL.build(
                    scheme="https" if is_secure else "http",
                    host=found["host"].strip("[]"),
                    port=int(found["port"]) if found["port"] else None,
                )
    if not MEANT_AS_ADDRESS.match(text):
        return None
    if "@" in text:
        raise ConfigError("a store's address takes no password. Put it in $PBFTNET_STORE_AUTH.")
    raise ConfigError(
        f"{text!r} is not an address of a kubo node's API, such as http://127.0.0.1:5001 or "
        "/ip4/127.0.0.1/tcp/5001. If it is a folder, start it with ./ instead."
    )


@contextlib.asynccontextmanager
async def store_at(
    location: str | Path, *, user: str, public: bool = False
) -> AsyncIterator[ModelStore]:
    """`location` is a folder, or the address of a kubo node's API. `user` owns the pins."""
    if isinstance(location, Path) or (url := kubo_url(location)) is None:
        yield FolderStore(Path(location), user)
        return
    async with contextlib.aclosing(KuboStore(url, public)) as store:
        yield store
