"""`pbftnet submit` and `pbftnet query`."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import pbftnet
from pbftnet.client.client import DEFAULT_TIMEOUT_S, check_idempotency_key
from pbftnet.client.json_values import MAX_JSON_BYTES, from_json, to_json
from pbftnet.protocol.limits import MIB
from pbftnet.protocol.wire.values import new_encoder
from pbftnet_cli.options import DEFAULT_CONFIG, ClientKeyOption, ConfigOption, TimeoutOption

Request = Annotated[
    str, typer.Argument(metavar="JSON", help="The request, or - to read it from standard input.")
]


def submit(
    request: Request,
    idempotency_key: Annotated[
        str | None, typer.Option(help="A repeat with this key gets the first outcome.")
    ] = None,
    endorse: Annotated[
        bool, typer.Option("--endorse", help="First have a quorum validate the request.")
    ] = False,
    key: ClientKeyOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Execute a request once, and print the reply as JSON. Exits 1 if it is rejected."""
    value = _read(request)
    try:
        check_idempotency_key(idempotency_key or "")
    except ValueError as error:
        raise pbftnet.ConfigError(f"--idempotency-key: {error}.") from None

    def call(client: pbftnet.Client) -> Awaitable[Any]:
        return client.submit(value, timeout, idempotency_key=idempotency_key, endorse=endorse)

    asyncio.run(_print_reply(call, config, key))


def query(
    request: Request = "null",
    key: ClientKeyOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Read the state, and print the answer as JSON. Exits 1 if the request is rejected."""
    value = _read(request)
    asyncio.run(_print_reply(lambda client: client.query(value, timeout), config, key))


def _read(argument: str) -> Any:
    data = sys.stdin.buffer.read(MAX_JSON_BYTES + 1) if argument == "-" else os.fsencode(argument)
    if len(data) > MAX_JSON_BYTES:
        raise pbftnet.TooLarge(f"the request is past {MAX_JSON_BYTES // MIB} MiB of JSON")
    try:
        value = from_json(data)
        new_encoder()(value)
    except (TypeError, ValueError) as error:
        raise pbftnet.ConfigError(
            f"the request is not a value in JSON: {error}. In a shell, write text as '\"text\"'."
        ) from None
    return value


async def _print_reply(
    call: Callable[[pbftnet.Client], Awaitable[Any]], config: Path, key: str | None
) -> None:
    async with pbftnet.connect(config, key) as client:
        try:
            print(_shown(await call(client)))
        except pbftnet.ApplicationError as error:
            if error.type != pbftnet.Reject.__name__:
                raise
            raise pbftnet.PbftnetError(f"rejected: {_shown(error.data)}") from None


def _shown(reply: Any) -> str:
    try:
        return to_json(reply)
    except ValueError as error:
        raise pbftnet.PbftnetError(f"the call ran, but of its reply, {error}") from None
