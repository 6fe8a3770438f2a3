"""The committee file's [chain] table."""

import os
from collections.abc import Mapping
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from pbftnet import Config, ConfigError, validate_table
from pbftnet_chain.stores.locations import kubo_url
from pbftnet_chain.units import parse_address

DEFAULT_RPC = "http://127.0.0.1:8545"
# What differs between operators who share one committee file.
OVERRIDES = {"rpc": "PBFTNET_RPC", "store": "PBFTNET_STORE"}


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"an RPC address looks like {DEFAULT_RPC}")
    return url


def _check_address(text: str) -> str:
    try:
        return parse_address(text)
    except ConfigError as error:
        raise ValueError(str(error)) from None


def _check_store(location: str) -> str:
    try:
        kubo_url(location)
    except ConfigError as error:
        raise ValueError(str(error).rstrip(".")) from None
    return location


def _check_depth(depth: object) -> object:
    if depth not in (None, "finalized") and not (type(depth) is int and depth >= 0):
        raise ValueError('give a number of blocks, or "finalized"')
    return depth


Confirmations = int | Literal["finalized"]


class ChainSettings(BaseModel):
    """Where the chain and the store are, and how to use them."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    # A provider's URL often holds a secret.
    rpc: Annotated[str, AfterValidator(_check_url), Field(repr=False)] = DEFAULT_RPC
    meta: Annotated[str, AfterValidator(_check_address)] | None = None
    chain_id: Annotated[int, Field(gt=0)] | None = None
    first_block: Annotated[int, Field(ge=0)] = 0
    """Where the search for logs starts."""
    confirmations: Annotated[Confirmations | None, BeforeValidator(_check_depth)] = None
    """Blocks that must follow one before it is trusted.

    Unset, it is 0 on a devnet, and elsewhere "finalized" if the provider can serve that.
    """
    store: Annotated[str, Field(min_length=1), AfterValidator(_check_store)] = "store"
    """A folder beside the committee file, or the address of a kubo node's API."""
    public_store: bool = False
    """Whether files may go to an IPFS node on the public network."""
    max_fee_gwei: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 500
    bump_seconds: Annotated[float, Field(gt=0)] = 36
    """How long a transaction may wait for a block before its fee is raised."""

    @classmethod
    def of(cls, config: Config, **changes: object) -> Self:
        settings = cls.parse(config.chain or {}, source=f"{config.path} [chain]", **changes)
        folder = config.folder / settings.store
        if kubo_url(settings.store) is None:
            return settings.model_copy(update={"store": str(folder)})
        if (folder / "pins").is_dir():
            raise ConfigError(
                f"the store {settings.store} is a kubo node, but its files are in the folder "
                f"{folder}. Move that folder and name it as `store`, or add its files to the node."
            )
        return settings

    @classmethod
    def parse(cls, table: Mapping[str, object], *, source: str, **changes: object) -> Self:
        """`table`, then $PBFTNET_RPC and $PBFTNET_STORE, then `changes` but for None."""
        chosen = {key: os.environ.get(name) or None for key, name in OVERRIDES.items()}
        layers = (*table.items(), *chosen.items(), *changes.items())
        return validate_table({k: v for k, v in layers if v is not None}, cls, source=source)
