"""`pbftnet node` and `pbftnet up`."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import pbftnet
from pbftnet.admin.bootstrap import local_nodes
from pbftnet.local.supervisor import Child, Supervisor
from pbftnet.node.daemon import Daemon, load_application
from pbftnet.node.metrics import DEFAULT_METRICS
from pbftnet.p2p.addresses import parse_address
from pbftnet.signals import until_signalled
from pbftnet.storage.folder import lock_data_folder
from pbftnet_cli.logs import Level, start_logging
from pbftnet_cli.options import DEFAULT_CONFIG, AppOption, ConfigOption
lazy from pbftnet_chain import anchor, vet_approval

LevelOption = Annotated[Level, typer.Option(help="The least that is logged.")]
LogJsonOption = Annotated[bool, typer.Option("--log-json", help="Log one JSON object a line.")]


def node(
    id: Annotated[int, typer.Option(help="Which member or observer this is.")],
    app: AppOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
    listen: Annotated[
        str | None,
        typer.Option(help="If not on its advertised address, like /ip4/0.0.0.0/tcp/7400."),
    ] = None,
    metrics: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="Where /metrics and /health are served, or 'off'. Port 0 takes a free one.",
        ),
    ] = DEFAULT_METRICS,
    log_level: LevelOption = Level.INFO,
    log_json: LogJsonOption = False,
) -> None:
    """Run one node until SIGTERM or Ctrl-C.

    The application is --app, or else the committee file's, or else a key-value store.
    """
    start_logging(log_level, log_json)
    loaded = pbftnet.load_config(config)
    if listen is not None:
        loaded = replace(loaded, listen=loaded.listen | {id: str(parse_address(listen))})
    application = load_application(app or loaded.app)
    daemon = Daemon(loaded, id, application, metrics=None if metrics == "off" else metrics)
    if loaded.is_on_chain:
        daemon = replace(daemon, beside=[anchor], vet_approval=vet_approval(loaded))
    daemon.run()


def up(
    app: AppOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
    log_level: LevelOption = Level.INFO,
    log_json: LogJsonOption = False,
) -> None:
    """Run every node whose key is in this folder, each as its own process, until Ctrl-C."""
    loaded = pbftnet.load_config(config)
    ids = local_nodes(loaded)
    # A wrong name is better reported once than by every node.
    load_application(app or loaded.app)
    for folder in filter(Path.is_dir, map(loaded.data_path, ids)):
        # A node that is running already would answer for the one started here.
        with suppress(OSError), lock_data_folder(folder):
            pass
    arguments = ["--log-level", log_level.value]
    arguments += ["--app", app] if app else []
    arguments += ["--log-json"] if log_json else []
    asyncio.run(until_signalled(_run_all(loaded, ids, arguments)))


async def _run_all(config: pbftnet.Config, ids: list[int], arguments: list[str]) -> None:
    async with Supervisor() as supervisor:
        nodes = [await supervisor.start_node(config, id, *arguments) for id in ids]
        await supervisor.wait_until_serving(config)
        for child in nodes:
            print(f"{child.name} is up, as process {child.pid}")
        print("Try `pbftnet status` in another terminal. Ctrl-C stops them all.", flush=True)
        await asyncio.gather(*map(_report_exit, nodes))
    raise pbftnet.PbftnetError("every node has exited")


async def _report_exit(child: Child) -> None:
    """The others go on, since outliving a member is what a committee is for."""
    await child.wait()
    print(child.failure(), flush=True)
