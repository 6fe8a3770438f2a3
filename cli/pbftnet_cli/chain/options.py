"""What the commands that use the chain have in common."""

import asyncio
import json
import logging
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import typer

from pbftnet import load_config
from pbftnet_chain import ChainKey, Meta, PasswordNeeded, open_meta
from pbftnet_cli.logs import Level, start_logging
from pbftnet_cli.text import one_line

KeyOption = Annotated[
    Path,
    typer.Option(
        "--key",
        envvar="PBFTNET_CHAIN_KEY",
        help="A chain key file, from `pbftnet account new`, or a standard keystore.",
    ),
]
TaskArgument = Annotated[str, typer.Argument(help="The task's address.")]
RecipientOption = Annotated[
    str | None, typer.Option("--to", help="Pay this address instead of the key's own.")
]


def unlock(path: Path) -> ChainKey:
    try:
        return ChainKey.load(path)
    except PasswordNeeded:
        if not sys.stdin.isatty():
            raise
    return ChainKey.load(path, typer.prompt(f"Password for {path}", hide_input=True, err=True))


def with_meta[Result](config: Path, action: Callable[[Meta], Awaitable[Result]]) -> Result:
    async def run() -> Result:
        async with open_meta(load_config(config)) as meta:
            await meta.check()
            return await action(meta)

    show_progress()
    return asyncio.run(run())


def show_progress() -> None:
    """On a real network, a command can wait many minutes for its transaction."""
    start_logging(Level.WARNING)
    logging.getLogger("pbftnet_chain").setLevel(logging.INFO)


def report(as_json: bool, value: object, *lines: str) -> None:
    """Lines may quote what a publisher put on the chain, so control characters are escaped."""
    print(json.dumps(value) if as_json else "\n".join(map(one_line, lines)))
