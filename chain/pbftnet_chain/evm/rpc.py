"""JSON-RPC requests that wait out rate limits and short outages, and fail in plain words."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import eth_abi
from eth_abi.exceptions import DecodingError

from pbftnet_chain.errors import ChainUnavailable, Reverted, RpcError

REQUEST_TIMEOUT_S = 30.0
OUTAGE_PATIENCE_S = 2.0
RATE_LIMIT_PATIENCE_S = 60.0
MAX_CONNECTIONS = 16
ERROR_SELECTOR = "0x08c379a0"
# EIP-1474's code for it, -32005, also stands for too many logs, so only the words tell.
RATE_LIMITED = re.compile(r"\brate\b|too many requests|per second", re.IGNORECASE)


class Rpc:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url
        self.host = urlsplit(url).netloc.rpartition("@")[2]
        """The URL without any secret in it."""

    async def request(self, method: str, *params: object) -> Any:
        """Every method used here is safe to repeat; a signed transaction can run only once."""
        waited, pause = 0.0, 0.05
        while True:
            limited, delay = False, pause
            try:
                reply = await self._post(method, params)
            except aiohttp.ClientResponseError as error:
                limited, cause = error.status == 429, f"it answers with HTTP {error.status}"
                asked = error.headers.get("Retry-After", "") if error.headers else ""
                delay = max(pause, int(asked)) if asked.isdecimal() else pause
            except TimeoutError:
                waited, cause = waited + REQUEST_TIMEOUT_S, "it does not answer"
            except aiohttp.ClientError:
                cause = "is it running? `pbftnet devnet` starts a local one"
            except ValueError, RecursionError:
                cause = "what answers there does not speak JSON-RPC"
            else:
                if not isinstance(reply, dict) or not {"result", "error"} & reply.keys():
                    raise ChainUnavailable(f"what answers at {self.host} does not speak JSON-RPC.")
                if not reply.get("error"):
                    return reply.get("result")
                failure = _explain(method, reply["error"])
                if isinstance(failure, Reverted) or not RATE_LIMITED.search(str(failure)):
                    raise failure
                limited, cause = True, "it limits the rate of requests"
            if waited + delay > (RATE_LIMIT_PATIENCE_S if limited else OUTAGE_PATIENCE_S):
                raise ChainUnavailable(f"cannot reach the chain at {self.host}: {cause}.")
            await asyncio.sleep(delay)
            waited, pause = waited + delay, min(2 * pause, 5.0)

    async def quantity(self, method: str, *params: object) -> int:
        return int(await self.request(method, *params), 16)

    async def _post(self, method: str, params: tuple[object, ...]) -> Any:
        # Not through web3's provider: a request that is cancelled while it waits for the
        # provider's lock leaves it held, and every later request of the process hangs.
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        async with self._session.post(self._url, json=call, raise_for_status=True) as response:
            return await response.json(content_type=None)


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


def _explain(method: str, error: Any) -> Reverted | RpcError:
    fields = error if isinstance(error, dict) else {"message": error}
    message, data = str(fields.get("message", ""))[:300], str(fields.get("data", ""))
    if reason := revert_reason(data):
        return Reverted(reason)
    if fields.get("code") == 3 or "revert" in f"{message} {data}".lower():
        return Reverted(message.partition("reverted: ")[2])
    return RpcError(f"the chain's node refused {method}: {message}.")
