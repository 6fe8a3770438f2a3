"""`pbftnet kv`."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import pbftnet
from pbftnet.client.client import DEFAULT_TIMEOUT_S
from pbftnet_cli.options import DEFAULT_CONFIG, ClientKeyOption, ConfigOption, TimeoutOption
from pbftnet_cli.text import one_line

app = typer.Typer(help="Use the default key-value application. Keys and values are text.")

Name = Annotated[str, typer.Argument(metavar="KEY")]


@app.command()
def put(
    name: Name,
    value: str,
    key: ClientKeyOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Store a value. Put -- before one that starts with a dash."""
    asyncio.run(_call(["put", name, value], config, key, timeout))


@app.command()
def get(
    name: Name,
    key: ClientKeyOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Print a value, or exit with 1 if there is none."""
    value = asyncio.run(_call(["get", name], config, key, timeout))
    if value is None:
        raise _missing(name)
    text = str(value)
    # Another client wrote it, so it must not steer this terminal. A pipe gets it as it is.
    print("\n".join(map(one_line, text.split("\n"))) if sys.stdout.isatty() else text)


@app.command()
def delete(
    name: Name,
    key: ClientKeyOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Delete a value, or exit with 1 if there is none."""
    if not asyncio.run(_call(["delete", name], config, key, timeout)):
        raise _missing(name)


async def _call(request: list[str], config: Path, key: str | None, timeout: float) -> Any:
    try:
        "".join(request).encode()
    except UnicodeEncodeError:
        raise pbftnet.ConfigError("keys and values must be UTF-8 text.") from None
    async with pbftnet.connect(config, key) as client:
        call = client.query if request[0] == "get" else client.submit
        return await call(request, timeout)


def _missing(name: str) -> pbftnet.PbftnetError:
    return pbftnet.PbftnetError(f"nothing is stored under {name!r}")
