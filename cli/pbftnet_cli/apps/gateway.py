"""`pbftnet gateway`."""

import asyncio
import gc
from pathlib import Path
from typing import Annotated

import typer
import uvloop

import pbftnet
from pbftnet.http_gateway.access import load_token
from pbftnet.http_gateway.loopback import HOST
from pbftnet.http_gateway.server import serve_gateway
from pbftnet.signals import until_signalled
from pbftnet_cli.logs import Level, start_logging
from pbftnet_cli.options import DEFAULT_CONFIG, ClientKeyOption, ConfigOption


def gateway(
    token_file: Annotated[
        Path, typer.Option(help="Holds the token that callers send. It is made if missing.")
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 7480,
    key: ClientKeyOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Serve HTTP and JSON on loopback, under one client's key, until SIGTERM or Ctrl-C.

    POST /submit and /query take {"request": …} and give {"reply": …}. GET /watch gives server-sent
    events. Each needs "Authorization: Bearer TOKEN". GET /openapi.json describes them.
    """
    start_logging(Level.INFO, False)
    gc.freeze()
    uvloop.run(until_signalled(_serve(config, key, token_file, port)))


async def _serve(config: Path, key: str | None, token_file: Path, port: int) -> None:
    async with (
        pbftnet.connect(config, key) as client,
        serve_gateway(client, load_token(token_file), port) as port,
    ):
        print(f"The gateway listens on http://{HOST}:{port}", flush=True)
        await asyncio.Event().wait()
