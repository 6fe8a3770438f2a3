"""`pbftnet watch`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

import pbftnet
from pbftnet.client.json_values import notice_to_json
from pbftnet.client.watch import LAST_CURSOR
from pbftnet_cli.options import DEFAULT_CONFIG, ClientKeyOption, ConfigOption


def watch(
    since: Annotated[
        int | None,
        typer.Option(min=0, max=LAST_CURSOR, help="Start after this cursor; 0 is the beginning."),
    ] = None,
    count: Annotated[int | None, typer.Option(min=1, help="Exit after this many.")] = None,
    key: ClientKeyOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Print the application's notices from now on, a line each: {"cursor": …, "value": …}."""
    asyncio.run(_follow(config, key, since, count))


async def _follow(config: Path, key: str | None, since: int | None, left: int | None) -> None:
    async with pbftnet.connect(config, key) as client, client.watch(since) as notices:
        while left != 0:
            taken = (await notices.take())[:left]
            print("\n".join(map(notice_to_json, taken)), flush=True)
            left = left and left - len(taken)
