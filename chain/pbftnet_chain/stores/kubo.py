"""A store on a kubo node's RPC API."""

import asyncio
import base64
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable
from http import HTTPStatus
from typing import Any

import aiohttp
import aioipfs
from aioipfs.multi import multiform_bytes
from yarl import URL

from pbftnet import ConfigError
from pbftnet_chain.errors import FileUnavailable, StoreError
from pbftnet_chain.stores.cid import CHUNK_BYTES, MAX_LINKS
from pbftnet_chain.stores.exposure import exposure
from pbftnet_chain.stores.stores import ModelStore

AUTH_VARIABLE = "PBFTNET_STORE_AUTH"
CALL_TIMEOUT_S = 300.0
PROBE_TIMEOUT_S = 10.0
FIRST_PAUSE_S = 0.1
# Everything that a CID depends on, so that the node's import profile does not matter.
ADD_OPTIONS = {
    "cid-version": 1,
    "raw-leaves": "true",
    "trickle": "false",
    "hash": "sha2-256",
    "chunker": f"size-{CHUNK_BYTES}",
    "max-file-links": MAX_LINKS,
    "pin": "true",
}


class _Client(aioipfs.AsyncIPFS):  # type: ignore[misc]
    def get_session(self, **_: float) -> aiohttp.ClientSession:
        # kubo looks for a missing file for ever, so each call has a time limit of its own.
        return aiohttp.ClientSession(
            headers=_credentials(), raise_for_status=_check_status, timeout=aiohttp.ClientTimeout()
        )


class KuboStore(ModelStore):
    """Pins belong to the node, so each user needs a node of its own."""

    def __init__(self, url: URL, public: bool) -> None:
        self._node = f"the IPFS node at {url}"
        self._may_be_public = public
        self._client = _Client(host=url.host, port=url.port, scheme=url.scheme)

    async def aclose(self) -> None:
        await self._client.close()

    async def _fetch(self, cid: str, length: int, timeout: float) -> bytes | None:
        async with self._calling(None):
            try:
                async with asyncio.timeout(timeout) as limit:
                    return await self._cat(cid, length, limit, timeout)
            except TimeoutError:
                pass
        # The silence is the file's only if the node itself answers.
        async with self._calling(PROBE_TIMEOUT_S):
            await _answered(self._client.core.version())
        return None

    async def _cat(self, cid: str, length: int, limit: asyncio.Timeout, timeout: float) -> bytes:
        """A node that is stopping ends the stream early, or fails, just as a bad file makes it.

        So this asks again. A node that has stopped then does not answer, and a bad file does the
        same as before.
        """
        pause, refusal = FIRST_PAUSE_S, None
        while True:
            try:
                data: bytes = await self._client.cat(cid, length=length)
                stat = await _answered(self._client.files.stat(f"/ipfs/{cid}"))
                if len(data) >= min(length, stat["Size"]):
                    return data
            except aioipfs.UnknownAPIError:
                raise
            except aioipfs.APIError as error:
                # Such as a folder's CID, or a missing block on a node that is offline.
                if error.message == refusal:
                    raise FileUnavailable(f"IPFS cannot supply {cid}: {refusal}.") from error
                refusal = error.message
            if pause == FIRST_PAUSE_S:
                limit.reschedule(asyncio.get_running_loop().time() + pause + timeout)
            await asyncio.sleep(pause)
            pause *= 2

    async def _pin(self, cid: str, data: bytes) -> None:
        async with self._calling(CALL_TIMEOUT_S):
            if not self._may_be_public:
                await self._refuse_public_network()
            added = await self._client.core.add_single(multiform_bytes(data), params=ADD_OPTIONS)
        if added.get("Hash") != cid:
            raise StoreError(f"{self._node} did not store {cid}. It must be kubo 0.35 or later.")

    async def _unpin(self, cid: str) -> None:
        async with self._calling(CALL_TIMEOUT_S):
            with contextlib.suppress(aioipfs.NotPinnedError):
                await _answered(self._client.pin.rm(cid))

    async def _refuse_public_network(self) -> None:
        """Every CID is on the chain, so on a stock node anyone could fetch every file."""
        config, swarm = await _answered(self._client.config.show()), self._client.swarm
        addresses: list[str] = []
        with contextlib.suppress(aioipfs.APIError):  # An offline node has no swarm.
            addresses += (await _answered(swarm.addrs_local()))["Strings"] or []
            addresses += [peer["Addr"] for peer in (await _answered(swarm.peers()))["Peers"] or []]
        if reason := exposure(config, addresses):
            raise StoreError(
                f"{self._node} is open to the public network, where anyone could fetch this file: "
                f"{reason}. Use a private swarm, or set `public_store = true` under [chain]."
            )

    @contextlib.asynccontextmanager
    async def _calling(self, timeout: float | None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout):
                yield
        except aioipfs.APIError as error:
            raise StoreError(f"{self._node} failed: {error.message or 'no reason'}.") from error
        except aiohttp.ClientSSLError as error:
            raise StoreError(f"the TLS handshake with {self._node} fails: {error}.") from error
        except aiohttp.ClientResponseError as error:
            advice = "Is that the address of its RPC API, and is `ipfs daemon` running?"
            if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                advice = (
                    f"It refuses access: put an AuthSecret from its API.Authorizations in "
                    f"${AUTH_VARIABLE}, with /api/v0 among the AllowedPaths."
                )
            raise StoreError(f"{self._node} answers with HTTP {error.status}. {advice}") from error
        except (aiohttp.ClientError, aioipfs.IPFSConnectionError, TimeoutError) as error:
            raise StoreError(f"{self._node} does not answer. Is `ipfs daemon` running?") from error
        except (ValueError, KeyError) as error:
            raise StoreError(f"{self._node} gave a broken answer.") from error


async def _answered(call: Awaitable[Any]) -> Any:
    """aioipfs gives None when the connection fails."""
    if (answer := await call) is None:
        raise aioipfs.IPFSConnectionError
    return answer


async def _check_status(response: aiohttp.ClientResponse) -> None:
    """kubo's own errors come under 500. aioipfs would take a proxy's error page for the file."""
    if response.status != HTTPStatus.INTERNAL_SERVER_ERROR:
        response.raise_for_status()


def _credentials() -> dict[str, str]:
    """The variable holds an AuthSecret as kubo's config does: "bearer:TOKEN", "basic:USER:PASS"."""
    if not (secret := os.environ.get(AUTH_VARIABLE, "").strip()):
        return {}
    if not secret.isprintable():
        raise ConfigError(f"${AUTH_VARIABLE} must be one line of text.")
    kind, _, value = secret.partition(":")
    if kind != "basic":
        return {"Authorization": f"Bearer {secret.removeprefix('bearer:')}"}
    encoded = base64.b64encode(value.encode()).decode() if ":" in value else value
    return {"Authorization": f"Basic {encoded}"}
