"""web3's provider: requests that wait out passing trouble, and fail in plain words.

web3's own HTTP provider is not safe to cancel: a request that is cancelled while it waits for the
provider's lock leaves it held, and every later request of the process hangs.
"""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import eth_abi
from eth_abi.exceptions import DecodingError
from web3.providers import AsyncBaseProvider
from web3.types import RPCResponse

from pbftnet_chain.errors import ChainUnavailable, Reverted, RpcError

REQUEST_TIMEOUT_S = 30.0
OUTAGE_PATIENCE_S = 2.0
RATE_LIMIT_PATIENCE_S = 60.0
MAX_LAG_S = 60.0
"""How far one of a provider's servers may be behind the others."""
MAX_CONNECTIONS = 16
ERROR_SELECTOR = "0x08c379a0"
# Nodes agree on no codes for these, so only the words tell. EIP-1474's code for a rate limit,
# -32005, also stands for too many logs.
RATE_LIMITED = re.compile(r"\brate\b|too many requests|per second", re.IGNORECASE)
BLOCK_UNKNOWN = re.compile(
    r"(header|block)\b[^.]{0,30}not found|unknown block|BlockOutOfRange|beyond .*head|future block",
    re.IGNORECASE,
)
SHORTEST_KEY = 6
"""A shorter part of a URL's path or query is a word, such as `v3`."""
LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")


class _Passing(Exception):
    """A failure that is worth waiting out for `patience` seconds."""

    def __init__(self, cause: str, patience: float, retry_after: int = 0) -> None:
        super().__init__(cause)
        self.patience = patience
        self.retry_after = retry_after


class Rpc(AsyncBaseProvider):
    # It would let a contract make this process fetch any URL.
    global_ccip_read_enabled = False

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        super().__init__()
        self._session = session
        self._url = url
        self._proxy = _proxy_for(url)
        self._secrets = _secrets_in(url)
        self.host = _host(url)
        """The URL without any secret in it."""

    async def make_request(self, method: str, params: Any) -> RPCResponse:
        return {"jsonrpc": "2.0", "id": 1, "result": await self.request(method, *params)}

    async def quantity(self, method: str, *params: object) -> int:
        return int(await self.request(method, *params), 16)

    async def request(self, method: str, *params: object) -> Any:
        """Every method used here is safe to repeat; a signed transaction can run only once."""
        waited, pause = 0.0, 0.05
        while True:
            try:
                return await self._ask(method, params)
            except _Passing as trouble:
                delay = max(pause, trouble.retry_after)
                if waited + delay > trouble.patience:
                    raise self._unavailable(str(trouble)) from None
            await asyncio.sleep(delay)
            waited, pause = waited + delay, min(2 * pause, 2.0)

    async def _ask(self, method: str, params: Sequence[object]) -> Any:
        response, reply = await self._post(method, params)
        status, asked = response.status, response.headers.get("Retry-After", "")
        # Some providers send JSON-RPC errors under an HTTP error's status.
        failure = _explain(method, reply["error"], self._secrets) if reply.get("error") else None
        if isinstance(failure, Reverted):
            raise failure
        if status == HTTPStatus.TOO_MANY_REQUESTS or RATE_LIMITED.search(str(failure)):
            retry_after = int(asked) if asked.isdecimal() else 0
            raise _Passing("it limits the rate of requests", RATE_LIMIT_PATIENCE_S, retry_after)
        if BLOCK_UNKNOWN.search(str(failure)) and "finalized" not in params:
            raise _Passing("it lacks a block that it had a moment ago", MAX_LAG_S)
        if failure:
            raise failure
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise self._unavailable(f"it answers with HTTP {status}. Is the key in its URL right?")
        if not response.ok:
            patience = OUTAGE_PATIENCE_S if status >= HTTPStatus.INTERNAL_SERVER_ERROR else 0
            raise _Passing(f"it answers with HTTP {status}", patience)
        if "result" not in reply:
            raise _Passing("what answers there does not speak JSON-RPC", OUTAGE_PATIENCE_S)
        return reply["result"]

    async def _post(
        self, method: str, params: Sequence[object]
    ) -> tuple[aiohttp.ClientResponse, dict[str, Any]]:
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            async with self._session.post(self._url, json=call, proxy=self._proxy) as response:
                body = await response.read()
        except TimeoutError:
            raise self._unavailable(f"no answer in {REQUEST_TIMEOUT_S:g} s") from None
        except aiohttp.ClientError as error:
            raise _Passing(self._diagnose(error), OUTAGE_PATIENCE_S) from None
        try:
            reply = json.loads(body)
        except ValueError, RecursionError:
            reply = None
        return response, reply if isinstance(reply, dict) else {}

    def _diagnose(self, error: aiohttp.ClientError) -> str:
        """Never the error's own text, which can quote the URL."""
        match error:
            case aiohttp.ClientConnectorCertificateError():
                why = getattr(error.certificate_error, "verify_message", "it is not valid")
                return (
                    f"its TLS certificate is refused ({why}). For a private authority, "
                    "name its certificate in $SSL_CERT_FILE"
                )
            case aiohttp.ClientSSLError():
                return "the TLS handshake fails. Does it serve https, or only http?"
            case aiohttp.ClientHttpProxyError():
                return f"the proxy answers with HTTP {error.status}"
            case aiohttp.ClientConnectorError() if self._proxy:
                return "the proxy does not answer. To go without it, list the host in $NO_PROXY"
            case aiohttp.ClientConnectorDNSError():
                return "its name does not resolve"
            case aiohttp.ClientConnectorError() if _is_loopback(self._url):
                return "is it running? `pbftnet devnet` starts a local one"
            case aiohttp.ClientConnectorError():
                return "it takes no connection"
        return "it drops the connection"

    def _unavailable(self, cause: str) -> ChainUnavailable:
        via = f" through the proxy {_host(self._proxy)}" if self._proxy else ""
        stop = "" if cause.endswith("?") else "."
        return ChainUnavailable(f"cannot reach the chain at {self.host}{via}: {cause}{stop}")


@contextlib.asynccontextmanager
async def open_rpc(url: str) -> AsyncIterator[Rpc]:
    connector = aiohttp.TCPConnector(limit=MAX_CONNECTIONS)
    timeout = aiohttp.ClientTimeout(REQUEST_TIMEOUT_S)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        yield Rpc(session, url)


def revert_reason(data: str) -> str:
    """The text in hexadecimal return data, which some nodes wrap in words or an object."""
    if found := re.search(f"{ERROR_SELECTOR}((?:[0-9a-f]{{64}})+)", data):
        with contextlib.suppress(DecodingError, UnicodeDecodeError):
            return str(eth_abi.decode(["string"], bytes.fromhex(found[1]))[0])
    return ""


def _explain(method: str, error: Any, secrets: Sequence[str]) -> Reverted | RpcError:
    fields = error if isinstance(error, dict) else {"message": error}
    message, data = str(fields.get("message", "")), str(fields.get("data", ""))
    # A provider that refuses a key may quote it.
    for secret in secrets:
        message = message.replace(secret, "…")
    message = message[:300]
    if reason := revert_reason(data):
        return Reverted(reason)
    if fields.get("code") == 3 or "revert" in f"{message} {data}".lower():
        return Reverted(message.partition("reverted: ")[2])
    return RpcError(f"the chain's node refused {method}: {message.rstrip('.')}.")


def _proxy_for(url: str) -> str | None:
    """From $HTTP_PROXY, $HTTPS_PROXY and $NO_PROXY."""
    proxy = getproxies().get(urlsplit(url).scheme)
    if not proxy or proxy_bypass(_host(url)):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    # A proxy on another host would reach its own loopback, and not this one's devnet.
    return None if _is_loopback(url) and not _is_loopback(proxy) else proxy


def _secrets_in(url: str) -> list[str]:
    """Longest first, both as written and decoded."""
    parts = urlsplit(url)
    words = [parts.username or "", *re.split(r"[/&=]", f"{parts.path}/{parts.query}")]
    found = [word for word in words if len(word) >= SHORTEST_KEY] + [parts.password or ""]
    return sorted({*found, *map(unquote, found)} - {""}, key=len, reverse=True)


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def _is_loopback(url: str) -> bool:
    return bool(LOOPBACK.fullmatch(urlsplit(url).hostname or ""))
