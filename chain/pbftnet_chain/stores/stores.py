"""Where updates, verdicts and models are kept, by CID: a folder, or an IPFS node."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import aiohttp
import aioipfs
from filelock import FileLock

from pbftnet import ConfigError, write_atomically
from pbftnet_chain.errors import FileInvalid, FileUnavailable, StoreError
from pbftnet_chain.stores.cid import CHUNK_BYTES, cid_of, split_cid

MAX_FILE_BYTES = 2**30
FETCH_TIMEOUT_S = 60.0
IPFS_CALL_TIMEOUT_S = 300.0
FOLDER_POLL_S = 0.05


class ModelStore(ABC):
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
            # kubo reports a failure in mid-stream only in a trailer, so it looks like this too.
            raise FileInvalid(f"the content of {cid} does not match its CID.")
        # Pinning by CID would let the store download a file of any size.
        if pin:
            await self._pin(cid, data)
        return data

    async def put(self, data: bytes) -> str:
        """Publish and pin `data`. To learn its CID without publishing, use `cid_of`."""
        if len(data) > MAX_FILE_BYTES:
            raise FileInvalid(f"the file is larger than {MAX_FILE_BYTES} bytes, the limit.")
        cid = await asyncio.to_thread(cid_of, data)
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


class FolderStore(ModelStore):
    """For processes on one host. A file goes when the last of its users has released it."""

    def __init__(self, folder: Path, user: str) -> None:
        self.folder = folder
        self._marker = user.encode().hex()

    async def _fetch(self, cid: str, length: int, timeout: float) -> bytes | None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        while True:
            if (self.folder / cid).is_file():
                if (data := await asyncio.to_thread(self._read, cid, length)) is not None:
                    return data
            elif loop.time() >= deadline:
                return None
            await asyncio.sleep(FOLDER_POLL_S)

    async def _pin(self, cid: str, data: bytes) -> None:
        await asyncio.to_thread(self._write, cid, data)

    async def _unpin(self, cid: str) -> None:
        await asyncio.to_thread(self._remove, cid)

    def _read(self, cid: str, length: int) -> bytes | None:
        path = self.folder / cid
        with self._errors(), contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            return file.read(min(length, path.stat().st_size))
        return None

    def _write(self, cid: str, data: bytes) -> None:
        with self._pins(cid) as pins:
            pins.mkdir(exist_ok=True)
            (pins / self._marker).touch()
            if self._read(cid, len(data) + 1) != data:
                write_atomically(self.folder / cid, data, mode=0o644, replace=True)

    def _remove(self, cid: str) -> None:
        with self._pins(cid) as pins:
            if not (pins / self._marker).exists():
                return
            (pins / self._marker).unlink()
            if not any(pins.iterdir()):
                (self.folder / cid).unlink(missing_ok=True)
                pins.rmdir()

    @contextlib.contextmanager
    def _pins(self, cid: str) -> Iterator[Path]:
        with self._errors():
            (self.folder / "pins").mkdir(parents=True, exist_ok=True)
            # One lock for each letter: few files, and writers seldom wait for each other.
            with FileLock(self.folder / "pins" / f"{cid[-2]}.lock"):
                yield self.folder / "pins" / cid

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot use the store {self.folder}: {error.strerror}.") from error


class IpfsStore(ModelStore):
    """A kubo node's RPC API. Pins belong to the node, so each user needs a node of its own."""

    def __init__(self, api: str, public: bool) -> None:
        self.api = api
        self._may_publish = public
        try:
            self._client = aioipfs.AsyncIPFS(maddr=api)
        except aioipfs.InvalidNodeAddressError as error:
            raise ConfigError(f"{api} is not an address like /ip4/127.0.0.1/tcp/5001.") from error

    async def close(self) -> None:
        await self._client.close()

    async def _fetch(self, cid: str, length: int, timeout: float) -> bytes | None:
        # kubo looks for a missing file for ever, and aioipfs ignores its own time limits.
        with self._errors():
            try:
                async with asyncio.timeout(timeout):
                    data: bytes = await self._client.cat(cid, length=length)
            except TimeoutError:
                return None
            except aioipfs.APIError as error:
                # Such as a folder's CID, or a missing block on a node that is offline.
                raise FileUnavailable(f"IPFS cannot supply {cid}: {error.message}.") from error
        return data

    async def _pin(self, cid: str, data: bytes) -> None:
        with self._errors():
            async with asyncio.timeout(IPFS_CALL_TIMEOUT_S):
                if not self._may_publish:
                    await self._refuse_public_network()
                added = await self._client.add_bytes(
                    data,
                    cid_version=1,
                    raw_leaves=True,
                    trickle=False,
                    hash="sha2-256",
                    chunker=f"size-{CHUNK_BYTES}",
                    pin=True,
                )
        if added["Hash"] != cid:
            raise StoreError(
                f"the IPFS node at {self.api} builds other CIDs than kubo's default. "
                "Set its Import.UnixFSFileMaxLinks to 174."
            )

    async def _unpin(self, cid: str) -> None:
        with self._errors(), contextlib.suppress(aioipfs.NotPinnedError):
            async with asyncio.timeout(IPFS_CALL_TIMEOUT_S):
                if await self._client.pin.rm(cid) is None:  # How this call reports a dead node.
                    raise aioipfs.IPFSConnectionError

    async def _refuse_public_network(self) -> None:
        """Every CID is on the chain, so on a stock node anyone could fetch every update."""
        if (listed := await self._client.bootstrap.list()) is None:
            raise aioipfs.IPFSConnectionError
        if any(peer == "auto" or "bootstrap.libp2p.io" in peer for peer in listed["Peers"] or []):
            raise StoreError(
                f"the IPFS node at {self.api} joins the public network, where anyone could read "
                "this file. Use a private swarm, or set `public_store = true` under [chain]."
            )

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except aioipfs.APIError as error:
            raise StoreError(f"the IPFS node at {self.api} failed: {error.message}.") from error
        except (aiohttp.ClientError, aioipfs.IPFSConnectionError, TimeoutError) as error:
            raise StoreError(
                f"the IPFS node at {self.api} does not answer. Is `ipfs daemon` running?"
            ) from error


def is_ipfs(location: str) -> bool:
    return location.startswith(("/ip4/", "/ip6/", "/dns4/", "/dns6/"))


@contextlib.asynccontextmanager
async def store_at(
    location: str | Path, *, user: str, public: bool = False
) -> AsyncIterator[ModelStore]:
    """`location` is a folder, or the multiaddr of a kubo node's API. `user` owns the pins."""
    if not is_ipfs(str(location)):
        yield FolderStore(Path(location), user)
        return
    store = IpfsStore(str(location), public)
    try:
        yield store
    finally:
        await store.close()
