"""`pbftnet dashboard`."""

import asyncio
from typing import Annotated

import typer

from pbftnet import Config, load_config
from pbftnet.signals import until_signalled
from pbftnet_cli.dashboard.server import serve_dashboard
from pbftnet_cli.logs import Level, start_logging
from pbftnet_cli.options import DEFAULT_CONFIG, ClientKeyOption, ConfigOption


def dashboard(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 7490,
    key: ClientKeyOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Show the committee and its tasks in a browser, until SIGTERM or Ctrl-C.

    The page is read-only, and is served on loopback.
    """
    start_logging(Level.WARNING)
    asyncio.run(until_signalled(_serve(load_config(config), key, port)))


async def _serve(config: Config, key: str | None, port: int) -> None:
    async with serve_dashboard(config, port, key) as url:
        print(f"The dashboard is at {url}", flush=True)
        await asyncio.Event().wait()
