"""Who may use a gateway: a program on this host that has the token, and no other site's page."""

import logging
import re
import secrets
from contextlib import suppress
from pathlib import Path

from aiohttp import hdrs, web

from pbftnet.errors import ConfigError
from pbftnet.files import write_atomically
from pbftnet.http_gateway.loopback import check_host

log = logging.getLogger("pbftnet.gateway")

_LONGEST_TOKEN = 1024
_TOKEN = re.compile(rb"(?:\xef\xbb\xbf)?\s*([!-~]{1,%d})\s*" % _LONGEST_TOKEN)


def load_token(path: Path) -> str:
    """A file that does not exist is made, with a new token that only its owner can read."""
    try:
        if not path.exists():
            with suppress(FileExistsError):
                new = f"{secrets.token_hex(32)}\n".encode()
                write_atomically(path, new, mode=0o600, replace=False)
                log.info("wrote a new token to %s", path)
        with path.open("rb") as file:
            match = _TOKEN.fullmatch(file.read(4 * _LONGEST_TOKEN))
        if path.stat().st_mode & 0o004:
            log.warning("every user of this host can read %s. Run `chmod 600` on it.", path)
    except OSError as error:
        raise ConfigError(f"cannot use the token file {path}: {error.strerror}.") from None
    if match is None:
        raise ConfigError(
            f"{path} does not hold a token: one word of up to {_LONGEST_TOKEN:,} ASCII characters, "
            "saved as UTF-8. Name a file that does not exist, and one is made."
        )
    return match[1].decode()


def check_site(request: web.BaseRequest) -> None:
    """A browser names the calling page in Origin."""
    check_host(request, "gateway")
    if hdrs.ORIGIN in request.headers:
        raise web.HTTPForbidden(text="web pages may not call the gateway; call it from a server")


def check_token(request: web.BaseRequest, token: str) -> None:
    scheme, _, given = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    if not (
        scheme.lower() == "bearer"
        and given.isascii()
        and secrets.compare_digest(given.strip(), token)
    ):
        raise web.HTTPUnauthorized(
            text="send the token file's text as `Authorization: Bearer TOKEN`",
            headers={hdrs.WWW_AUTHENTICATE: "Bearer"},
        )
