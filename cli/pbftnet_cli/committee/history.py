"""`pbftnet backup`, `inspect` and `replay`."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import pbftnet
from pbftnet.admin.backups import back_up_committee, back_up_folders, open_past
from pbftnet.client.json_values import to_json
from pbftnet.history.past import Past
from pbftnet.history.replay import is_state_saved, last_state, reproduce
from pbftnet.node.daemon import load_application
from pbftnet.protocol.execution.state import Header
from pbftnet.protocol.wire.values import decode_value
from pbftnet_cli.options import DEFAULT_CONFIG, AppOption, ConfigOption, TimeoutOption
from pbftnet_cli.text import one_line

Source = Annotated[Path, typer.Argument(metavar="FOLDER|FILE", help="A data folder or a backup.")]
Line = dict[str, Any]


def backup(
    file: Annotated[Path, typer.Argument(help="The backup to write. It must not exist.")],
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="FOLDER", help="A stopped node's data folder. Repeat it for more."),
    ] = None,
    timeout: TimeoutOption = 120.0,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Save the committee's state in one file, from which `init --from` founds a new committee.

    Without --data it asks the running committee, with a member's key from this folder.
    """
    if data:
        back_up_folders(file, data)
    else:
        asyncio.run(back_up_committee(file, pbftnet.load_config(config), timeout))
    with open_past([file]) as past:
        print(one_line(f"Wrote {file}, of {file.stat().st_size:,} bytes. {describe(past)}"))


def inspect(
    source: Source,
    since: Annotated[int, typer.Option(min=0, help="Only batches after this sequence number.")] = 0,
    requests: Annotated[bool, typer.Option(help="Show the requests and their outcomes.")] = True,
    state: Annotated[bool, typer.Option(help="Show the application's state.")] = True,
    app: AppOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Show the requests, outcomes and state in a data folder or a backup. Nothing is changed.

    The state is the last one saved. With --app, the batches after that are replayed.
    """
    with open_past([source]) as past:
        summary = {"committee": past.committee_id.hex(), "executed": past.executed}
        print(to_json(summary) if as_json else describe(past))
        if requests:
            for line in _requests(past, since):
                print(to_json(line) if as_json else _request_text(line))
        if state:
            _show_state(past, app, as_json)


def replay(source: Source, app: AppOption = None) -> None:
    """Check that an application's code reproduces a history. Exits with 4 if it does not.

    Nothing in the folder is changed, and its node may be running.
    """
    with open_past([source]) as past:
        application = load_application(app or past.outline.app)
        done = reproduce(past, application())
    if not done.sequences:
        print(f"This code takes the state in {source}, which holds no later batch to replay.")
        return
    print(
        f"This code reproduces {source}, from sequence number {done.sequences[0]} to "
        f"{done.sequences[-1]}. Requests run: {done.requests:,}. States compared: {done.states:,}."
    )


def describe(past: Past) -> str:
    text = f"It holds committee {past.committee_id.hex()[:8]} up to sequence number {past.executed}"
    if pending := past.pending:
        text += f", and undecided batches up to {pending[-1].sequence}"
    if (doubted := past.outline.doubted_after) is not None:
        text += f". Its node's state differed from others' after sequence number {doubted}"
    return f"{text}."


def _requests(past: Past, since: int) -> Iterator[Line]:
    for step in past.steps(after=since):
        batch = pbftnet.Executed(step.decided, step.batch)
        for each in batch.requests:
            place = {"sequence": batch.sequence, "index": each.index, "timestamp": batch.timestamp}
            outcome = {"error": str(each.error)} if each.error else {"reply": each.reply}
            yield place | {"client": each.client, "request": each.request} | outcome


def _request_text(line: Line) -> str:
    outcome = f"failed: {line['error']}" if "error" in line else f"-> {to_json(line['reply'])}"
    return one_line(
        f"{line['sequence']:>8}  {line['client']}  {to_json(line['request'])} {outcome}"
    )


def _best_state(past: Past, app: str | None) -> tuple[Header, Iterator[bytes]] | None:
    """A user's code runs only if it is named, since it may write to a database."""
    if app is not None:
        return last_state(past, load_application(app)())
    if not is_state_saved(past) and past.outline.app in (None, "pbftnet:KeyValue"):
        with suppress(pbftnet.PbftnetError):
            return last_state(past, pbftnet.KeyValue())
    return last_state(past, None) if past.outline.latest_state else None


def _show_state(past: Past, app: str | None, as_json: bool) -> None:
    if (found := _best_state(past, app)) is None:
        if not as_json:
            print("No state has been saved. With --app, the batches are replayed to give it.")
        return
    header, pieces = found
    sequence, version = header.system.sequence, header.system.version
    if not as_json:
        hint = " (--app replays the later batches)" if sequence < past.executed else ""
        print(f"The state after sequence number {sequence}, at version {version}{hint}:")
    for value in map(decode_value, pieces):
        line = {"sequence": sequence, "version": version, "state": value}
        print(to_json(line if as_json else value))
