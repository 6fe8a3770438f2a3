"""From a committee file to the chain and the store, and from the chain back to a committee."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from pbftnet import Config, ConfigError, validate_table
from pbftnet_chain.client import open_chain
from pbftnet_chain.meta import Meta
from pbftnet_chain.settings import ChainSettings
from pbftnet_chain.stores import ModelStore, store_at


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
    return store_at(_settings(source).store, user=user)


async def discover(rpc: str, meta: str, *, path: Path = Path("pbftnet.toml")) -> Config:
    """The present committee, for `pbftnet.connect`. Nothing is written; keys are beside `path`."""
    settings = validate_table({"rpc": rpc, "meta": meta}, ChainSettings, source="the chain")
    async with open_meta(settings) as contract:
        table = {
            "rpc": rpc,
            "meta": contract.address,
            "chain_id": contract.chain.id,
        }
        return Config(path.absolute(), (await contract.view()).committee, chain=table)


def _settings(source: Config | ChainSettings) -> ChainSettings:
    return ChainSettings.of(source) if isinstance(source, Config) else source
