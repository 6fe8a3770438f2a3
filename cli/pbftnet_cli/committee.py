"""`pbftnet init`, `keygen` and `assemble`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import pbftnet
from pbftnet.founding import DEFAULT_PORT, LOOPBACK, consecutive_addresses
from pbftnet.protocol.committee import MAX_MEMBERS
from pbftnet_cli.options import AppOption


def init(
    folder: Annotated[Path, typer.Argument(help="Where the files go.")] = Path(),
    nodes: Annotated[int, typer.Option(min=1, max=MAX_MEMBERS, help="3f + 1 outlive f.")] = 4,
    base_port: Annotated[int, typer.Option(help="Node I listens on this plus I.")] = DEFAULT_PORT,
    clients: Annotated[str, typer.Option(help="Client names, with commas.")] = "client",
    host: Annotated[str, typer.Option(help="This host's IP address or DNS name.")] = LOOPBACK,
    app: AppOption = None,
) -> None:
    """Make a committee file and all its keys in one folder. Nothing is ever overwritten.

    For separate operators, use `keygen` and `assemble` instead.
    """
    names = [name.strip() for name in clients.split(",") if name.strip()]
    addresses = consecutive_addresses(host, base_port, nodes)
    config = pbftnet.found_committee(folder, nodes, addresses=addresses, clients=names, app=app)
    _describe(config)
    step_in = "" if config.folder == Path.cwd() else f"cd {shlex.quote(str(folder))} && "
    print(f"Start it with: {step_in}pbftnet up")


def _describe(config: pbftnet.Config) -> None:
    committee = config.committee
    print(
        f"Wrote {config.path}. Members: {len(committee.members)}, of which {committee.f} may "
        f"fail or lie. Clients: {', '.join(config.clients) or 'none'}."
    )
