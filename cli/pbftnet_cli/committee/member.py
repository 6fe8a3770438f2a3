"""`pbftnet member`."""

import asyncio
import json
import stat
from dataclasses import replace as with_fields
from pathlib import Path
from typing import Annotated

import typer

import pbftnet
from pbftnet import Change, Config, ConfigError, Member
from pbftnet.admin.cards import read_card
from pbftnet.admin.reconfigure import approve_change, current_config
from pbftnet.admin.status import CommitteeStatus, survey
from pbftnet.client.client import DEFAULT_TIMEOUT_S
from pbftnet.config.file import advance_config, member_table, write_config
from pbftnet.config.key_files import status_key
from pbftnet_cli.options import (
    DEFAULT_CONFIG,
    ClientKeyOption,
    ConfigOption,
    JsonOption,
    TimeoutOption,
)
from pbftnet_cli.text import one_line
lazy from pbftnet_chain import ChainError, open_meta

app = typer.Typer(
    help="Change the members or clients of a running committee. A change takes effect once a "
    "quorum of operators have run the same command; each key in this folder counts."
)

CardArgument = Annotated[Path, typer.Argument(help="From `pbftnet keygen`.")]
Leaver = Annotated[str, typer.Argument(metavar="ID|NAME", help="A member's id or a client's name.")]


@app.command()
def add(
    card: CardArgument,
    observer: Annotated[
        bool, typer.Option("--observer", help="It follows and verifies, and has no vote.")
    ] = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Approve adding a member, an observer or a client."""
    new = read_card(card)
    if isinstance(new, Member):
        change = Change(add_observer=new) if observer else Change(add=new)
    elif observer:
        raise ConfigError(f"{card} is a client's card. An observer needs a node's.")
    else:
        change = Change(add_client=new)
    _approve(change, config, timeout, as_json)


@app.command()
def promote(
    id: Annotated[int, typer.Argument(help="An observer that has caught up.")],
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Approve giving an observer a vote."""
    current, _ = _ask(config, None)
    if id not in current.nodes:
        raise ConfigError(f"there is no observer {id}. See `pbftnet member list`.")
    _approve(Change(add=current.nodes[id]), config, timeout, as_json, is_running=True)


def upgrade(
    version: Annotated[int, typer.Argument(min=1, max=2**31 - 1, help="Of the application.")],
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Approve switching to a new version of the application's rules.

    It takes effect once a quorum of operators have run this; each key in this folder counts.
    """
    if _approve(Change(version=version), config, timeout, as_json) and not as_json:
        print(_after_upgrade(_ask(config, None)[1], version))


def _after_upgrade(found: CommitteeStatus, version: int) -> str:
    waiting = [id for id, report in found.reports.items() if report.code_versions[1] < version]
    text = f"Requests now run under version {version}."
    if waiting:
        text += f" Restart these nodes with code that has it: {', '.join(map(str, waiting))}."
        if len(found.reports) - len(waiting) < found.committee.quorum:
            text += f" No request runs until {found.committee.quorum} members have that code."
    return text


@app.command()
def remove(
    old: Leaver,
    client: Annotated[bool, typer.Option("--client", help="The name is all digits.")] = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Approve removing a member, an observer or a client."""
    id = None if client else _member_id(old)
    if id is None:
        change = Change(remove_client=old)
    else:
        change = Change(remove_observer=id) if _is_observer(id, config) else Change(remove=id)
    _approve(change, config, timeout, as_json)


@app.command()
def replace(
    old: Leaver,
    card: CardArgument,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Approve a swap in one step: for a new key, a new address or a lost disk."""
    new = read_card(card)
    if not isinstance(new, Member):
        change = Change(add_client=new, remove_client=old)
    elif (id := _member_id(old)) is not None:
        is_observer = _is_observer(id, config, successor=new)
        change = Change(add_observer=new, remove_observer=id) if is_observer else Change(new, id)
    else:
        raise ConfigError(f"{card} is a member's card, so name the member it replaces by its id.")
    _approve(change, config, timeout, as_json)


@app.command("list")
def list_all(
    key: ClientKeyOption = None, config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False
) -> None:
    """Show the members and clients that the running committee admits."""
    current, found = _ask(config, key)
    committee = current.committee
    clients = {name: public.hex() for name, public in sorted((found.clients or {}).items())}
    if as_json:
        members = [member_table(member) for member in committee.members]
        observers = [member_table(observer) for observer in current.observers]
        listed = {"members": members, "observers": observers, "clients": clients}
        print(json.dumps({"epoch": committee.epoch, **listed}))
        return
    print(f"Epoch {committee.epoch}. A change needs {committee.quorum} of these members:")
    for m in committee.members:
        print(one_line(f"  {m.id}  {m.public_key.hex()}  {m.address}  {m.account}".rstrip()))
    for m, executed in found.observers.items():
        state = "not connected" if executed is None else f"at sequence {executed}"
        print(one_line(f"Observer {m.id}  {m.public_key.hex()}  {m.address}  {state}"))
    print("Clients:", *(f"  {name}  {public}" for name, public in clients.items()), sep="\n")


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="A file that does not exist yet.")],
    key: ClientKeyOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Write the present committee's file, for a new member or a client that has lost touch."""
    current, _ = _ask(config, key)
    chain = current.chain
    if chain and not current.path.stat().st_mode & stat.S_IROTH:
        # Whoever hid the file did so for the provider's URL.
        chain = {name: value for name, value in chain.items() if name != "rpc"}
    write_config(with_fields(current, path=file, chain=chain))
    print(f"Wrote {file}, with the members of epoch {current.committee.epoch}.")


@app.command()
def update(key: ClientKeyOption = None, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Bring this folder's committee file up to date."""
    current, _ = _ask(config, key)
    print(_update(current) or f"{current.path.name} is up to date.")


def _ask(path: Path, key: str | None) -> tuple[Config, CommitteeStatus]:
    config = pbftnet.load_config(path)

    async def ask() -> CommitteeStatus:
        async with pbftnet.connect(config, key or status_key(config)) as client:
            return await survey(client)

    found = asyncio.run(ask())
    return current_config(config, found), found


def _is_observer(id: int, path: Path, successor: Member | None = None) -> bool:
    """Or was one, until `successor` took its place."""
    if id in pbftnet.load_config(path).committee.by_id:
        return False
    current, _ = _ask(path, None)
    is_listed = any(each.id == id or each == successor for each in current.observers)
    return is_listed and id not in current.committee.by_id


def _member_id(text: str) -> int | None:
    digits = text.removeprefix("node-")
    return int(digits) if digits.isdecimal() and len(digits) < 19 else None


def _approve(
    change: Change, path: Path, timeout: float, as_json: bool, is_running: bool = False
) -> bool:
    """Returns whether the change is in force."""
    config = pbftnet.load_config(path)
    approval, current = asyncio.run(approve_change(config, change, timeout))
    if approval.done:
        updated = None if current is None else _update(current)
        lines = ["The change is in force.", updated, *([] if is_running else _next_steps(change))]
        if change.add is not None and config.is_on_chain:
            lines.append(asyncio.run(_fund(config, change.add)))
    else:
        lines = [
            f"Approved by {', '.join(f'node {id}' for id in approval.approvals)}: "
            f"{len(approval.approvals)} of the {approval.needed} needed.",
            "More operators must run the same command."
            + ("" if change.version else " After that, run `pbftnet member update`."),
        ]
    print(json.dumps(approval._asdict()) if as_json else "\n".join(filter(None, lines)))
    return approval.done


def _update(current: Config) -> str | None:
    return f"{current.path.name} has been brought up to date." if advance_config(current) else None


def _next_steps(change: Change) -> list[str]:
    steps = []
    for leaver in {change.remove, change.remove_observer} - {None}:
        steps.append(f"Stop node {leaver}. Its key counts for nothing now.")
    if (newcomer := change.add or change.add_observer) is not None:
        steps.append(
            f"Start `pbftnet node --id {newcomer.id}` now, beside its keys/ and an up-to-date "
            "committee file, which `pbftnet member export FILE` writes. It fetches the state."
        )
    if change.add_client is not None:
        steps.append(f"The client can connect now, with --key {change.add_client[0]}.")
    return steps


async def _fund(config: Config, member: Member) -> str | None:
    try:
        async with open_meta(config) as meta:
            await meta.check()
            if meta.chain.is_devnet:
                await meta.chain.fund(member.account)
            if await meta.chain.balance(member.account):
                return None
    except ChainError as error:
        return f"Check that its account {member.account} has money for fees: {error}"
    return f"Send its account {member.account} some money, for fees."
