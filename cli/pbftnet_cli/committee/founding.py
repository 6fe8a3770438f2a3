"""`pbftnet init`, `keygen` and `assemble`."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import pbftnet
from pbftnet.admin.bootstrap import DEFAULT_PORT, LOOPBACK, consecutive_addresses
from pbftnet.admin.cards import assemble as assemble_cards
from pbftnet.admin.cards import create_client, create_member, folder_layout, read_card
from pbftnet.config.schema import check_member_address
from pbftnet.protocol.wire.committee import MAX_MEMBERS
from pbftnet_cli.options import DEFAULT_CONFIG, AppOption, ConfigOption
lazy from pbftnet.admin.backups import inherit, open_past
lazy from pbftnet.history.founding import Inheritance
lazy from pbftnet_chain import create_key, member_key_path
lazy from pbftnet_cli.chain.options import unlock
lazy from pbftnet_cli.committee.history import describe

FromOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--from",
        metavar="FILE",
        help="Start with the state in this backup or data folder. Repeat it for several nodes'.",
    ),
]
OfOption = Annotated[
    Path | None,
    typer.Option("--of", metavar="FILE", help="The old committee's file, to check --from against."),
]


def init(
    folder: Annotated[Path, typer.Argument(help="Where the files go.")] = Path(),
    nodes: Annotated[int, typer.Option(min=1, max=MAX_MEMBERS, help="3f + 1 outlive f.")] = 4,
    base_port: Annotated[int, typer.Option(help="Node I listens on this plus I.")] = DEFAULT_PORT,
    clients: Annotated[
        str | None,
        typer.Option(help="Client names, with commas.", show_default="client, or the backup's"),
    ] = None,
    host: Annotated[str, typer.Option(help="This host's IP address or DNS name.")] = LOOPBACK,
    app: AppOption = None,
    sources: FromOption = None,
    old_config: OfOption = None,
) -> None:
    """Make a committee file and all its keys in one folder. Nothing is ever overwritten.

    For separate operators, use `keygen` and `assemble` instead.
    """
    addresses = consecutive_addresses(host, base_port, nodes)
    with _inheriting(sources, old_config, app) as inheritance:
        names = inheritance.client_names if inheritance else ["client"]
        if clients is not None:
            names = [name.strip() for name in clients.split(",") if name.strip()]
        app = inheritance.app if inheritance else app
        config = pbftnet.found_committee(
            folder, nodes, addresses=addresses, clients=names, app=app, inheritance=inheritance
        )
    _describe(config)
    step_in = "" if config.folder == Path.cwd() else f"cd {shlex.quote(str(folder))} && "
    print(f"Start it with: {step_in}pbftnet up")


def _describe(config: pbftnet.Config) -> None:
    committee = config.committee
    print(
        f"Wrote {config.path}. Members: {len(committee.members)}, of which {committee.f} may "
        f"fail or lie. Clients: {', '.join(config.clients) or 'none'}."
    )


def keygen(
    id: Annotated[
        int | None, typer.Option(min=0, help="Make a member's key, for an id never used before.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="Where others dial it, like /dns/a.example.org/tcp/7400.")
    ] = None,
    chain: Annotated[
        bool, typer.Option("--chain", help="Make the member's chain key too.")
    ] = False,
    client: Annotated[str | None, typer.Option(help="Make a client's key, of this name.")] = None,
    folder: Annotated[Path, typer.Option(help="Where the files go.")] = Path(),
) -> None:
    """Make one key under keys/, and a card with its public part. Share only the card."""
    if client is not None and id is None and address is None and not chain:
        card = create_client(folder, client)
    elif client is None and id is not None and address is not None:
        address = check_member_address(address)
        account = _chain_account(folder, id) if chain or _has_chain(folder) else ""
        card = create_member(folder, id, address, account)
    else:
        raise pbftnet.ConfigError("give --id and --address for a member, or --client NAME alone.")
    print(card.read_text(encoding="utf-8"))
    print(f"Wrote {card}, for `pbftnet assemble` or `pbftnet member add`. Keep keys/ private.")


def assemble(
    cards: Annotated[list[Path], typer.Argument(help="Every member's and client's card.")],
    app: AppOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
    sources: FromOption = None,
    old_config: OfOption = None,
) -> None:
    """Build a new committee's file from cards. The same cards give the same file anywhere."""
    parts = list(map(read_card, cards))
    with _inheriting(sources, old_config, app) as inheritance:
        app = inheritance.app if inheritance else app
        assembled = assemble_cards(config, parts, app, inheritance)
    _describe(assembled)
    print("Each operator keeps it beside keys/, and runs `pbftnet node --id ID`.")
    if sources and not any(assembled.node_key_path(id).exists() for id in assembled.nodes):
        print("No member's key is here, so an operator must run this same command in its folder.")


@contextmanager
def _inheriting(
    sources: list[Path] | None, old_config: Path | None, app: str | None
) -> Iterator[Inheritance | None]:
    if not sources:
        if old_config:
            raise pbftnet.ConfigError("--of says what to check a backup against. Add --from.")
        yield None
        return
    with open_past(sources, must_be_stopped=True) as past:
        if old_config:
            past.check_is_of(pbftnet.load_config(old_config).committee)
        yield inherit(past, app)
        print(f"The state is from {past.name}. {describe(past)}")


def _has_chain(folder: Path) -> bool:
    return (folder / DEFAULT_CONFIG).exists() and pbftnet.load_config(folder).chain is not None


def _chain_account(folder: Path, id: int) -> str:
    """A chain key that the operator has put in place is used as it is."""
    path = member_key_path(folder_layout(folder), id)
    return unlock(path).address if path.exists() else create_key(path)
