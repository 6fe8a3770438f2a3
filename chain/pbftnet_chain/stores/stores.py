"""What every store of updates, verdicts and models does."""

import asyncio
from abc import ABC, abstractmethod

from pbftnet_chain.errors import FileInvalid, FileUnavailable
from pbftnet_chain.stores.cid import cid_of, split_cid

MAX_FILE_BYTES = 2**30
FETCH_TIMEOUT_S = 60.0


class ModelStore(ABC):
    """Files by CID, from `open_store`.

    `FileUnavailable` and `FileInvalid` are about the file. Any other `StoreError` is this store's
    own trouble, for which nobody else is to blame.
    """

    async def get(
        self,
        cid: str,
        *,
        max_bytes: int = MAX_FILE_BYTES,
        timeout: float = FETCH_TIMEOUT_S,
        pin: bool = False,
    ) -> bytes:
        """Wait for the file to appear, and check it. With `pin`, keep it until `release`."""
        split_cid(cid)
        data = await self._fetch(cid, max_bytes + 1, timeout)
        if data is None:
            raise FileUnavailable(f"nobody supplied {cid} within {timeout:g} s.")
        if len(data) > max_bytes:
            raise FileInvalid(f"{cid} is larger than {max_bytes} bytes, the limit.")
        if await asyncio.to_thread(cid_of, data) != cid:
            raise FileInvalid(f"the content of {cid} does not match its CID.")
        # Pinning by CID would let the store download a file of any size.
        if pin:
            await self._pin(cid, data)
        return data

    async def put(self, data: bytes, *, cid: str | None = None) -> str:
        """Publish and pin `data`. `cid`, as `get` checked it or `cid_of` gave it, saves hashing."""
        if len(data) > MAX_FILE_BYTES:
            raise FileInvalid(f"the file is larger than {MAX_FILE_BYTES} bytes, the limit.")
        cid = cid or await asyncio.to_thread(cid_of, data)
        await self._pin(cid, data)
        return cid

    async def release(self, cid: str) -> None:
        """Drop this user's pin, if it has one."""
        split_cid(cid)
        await self._unpin(cid)

    @abstractmethod
    async def _fetch(self, cid: str, length: int, timeout: float) -> bytes | None: ...

    @abstractmethod
    async def _pin(self, cid: str, data: bytes) -> None: ...

    @abstractmethod
    async def _unpin(self, cid: str) -> None: ...
