"""From a committee file to the chain and the store, and from the chain back to a committee."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from pbftnet import Config, ConfigError
from pbftnet_chain.contracts.meta import Meta
from pbftnet_chain.evm.client import open_chain
from pbftnet_chain.settings import ChainSettings
from pbftnet_chain.stores.locations import store_at
from pbftnet_chain.stores.stores import ModelStore


@contextlib.asynccontextmanager
async def open_meta(source: Config | ChainSettings) -> AsyncIterator[Meta]:
    """The committee's meta contract; its `chain` is the connection. Works during an outage."""
    settings = _settings(source)
    if settings.meta is None:
        raise ConfigError("this committee is not on a chain yet. Run `pbftnet deploy`.")
    async with open_chain(settings) as chain:
        yield Meta(chain, settings.meta)


def open_store(
    source: Config | ChainSettings, *, user: str
) -> contextlib.AbstractAsyncContextManager[ModelStore]:
    """`user` owns the pins: a member's name or an account's address."""
    settings = _settings(source)
    return store_at(settings.store, user=user, public=settings.public_store)


async def discover(rpc: str | None, meta: str, *, path: Path = Path("pbftnet.toml")) -> Config:
    """The present committee, for `pbftnet.connect`. Nothing is written; keys are beside `path`.

    With no `rpc`, it asks $PBFTNET_RPC or else the local devnet.
    """
    given = {"rpc": rpc} if rpc else {}
    async with open_meta(ChainSettings.parse({}, source="the chain", meta=meta, **given)) as found:
        await found.check()
        table = given | await found.coordinates()
        return Config(path.absolute(), (await found.view()).committee, chain=table)


def _settings(source: Config | ChainSettings) -> ChainSettings:
    return ChainSettings.of(source) if isinstance(source, Config) else source
