"""`pbftnet status`."""

import asyncio
import json
from typing import Annotated, Any

import typer
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text
lazy from rich.live import Live

import pbftnet
from pbftnet import CommitteeStatus, Config, Member
from pbftnet.config.key_files import status_key
from pbftnet.protocol.wire.messages import EquivocationProof
from pbftnet_cli.options import (
    DEFAULT_CONFIG,
    ClientKeyOption,
    ConfigOption,
    JsonOption,
    TimeoutOption,
)
from pbftnet_cli.text import one_line
lazy from pbftnet_chain import open_meta

NO_QUORUM = 1
NOT_WHOLE = 5

_REPORTED = ("role", "epoch", "view", "primary", "executed", "requests", "stable", "connected")
_COLUMNS = ("role", "view", "executed", "lag", "requests", "connected")
_CHAIN_TIMEOUT_S = 5.0

Summary = dict[str, Any]


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Ask again every second.")] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help=f"Exit with {NOT_WHOLE} unless every member is well.")
    ] = False,
    key: ClientKeyOption = None,
    timeout: TimeoutOption = 2.0,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Show who leads, who lags and who is unreachable. Exits with 1 if there is no quorum."""
    summary = asyncio.run(_show(pbftnet.load_config(config), key, timeout, watch, as_json))
    if not summary["quorum"]:
        raise typer.Exit(NO_QUORUM)
    if strict and not summary["whole"]:
        raise typer.Exit(NOT_WHOLE)


async def _show(
    config: Config, key: str | None, timeout: float, watch: bool, as_json: bool
) -> Summary:
    console = Console(highlight=False)
    in_place = Live(console=console, auto_refresh=False, vertical_overflow="visible")
    async with pbftnet.connect(config, key or status_key(config)) as client:
        try:
            while True:
                summary = _summarise(await pbftnet.survey(client, timeout))
                summary["chain"] = await _chain_view(config) if config.is_on_chain else None
                if as_json:
                    print(json.dumps(summary), flush=True)
                elif watch and console.is_terminal:
                    in_place.start()
                    in_place.update(_render(summary, config), refresh=True)
                else:
                    console.print(_render(summary, config), soft_wrap=True)
                if not watch:
                    return summary
                await asyncio.sleep(1)
        finally:
            in_place.stop()


def _summarise(found: CommitteeStatus) -> Summary:
    committee, view = found.committee, found.view
    return {
        "committee": committee.id.hex(),
        "epoch": committee.epoch,
        "view": view,
        "primary": None if view is None else committee.primary(view).id,
        "executed": found.executed,
        "quorum": found.obstacle is None,
        "needed": committee.quorum,
        "obstacle": found.obstacle,
        "whole": found.is_whole,
        "nodes": [_summarise_node(found, member) for member in committee.members],
        "evidence": [_summarise_evidence(each) for each in found.evidence.values()],
    }


def _summarise_node(found: CommitteeStatus, member: Member) -> Summary:
    report = found.reports.get(member.id)
    return {
        "id": member.id,
        "address": member.address,
        "reachable": report is not None,
        "cause": found.causes.get(member.id),
        **{name: report and getattr(report, name) for name in _REPORTED},
        "lag": report and found.lag(member.id),
        "problems": report.problems if report else (),
        "counters": report.counters if report else {},
    }


def _summarise_evidence(evidence: EquivocationProof) -> Summary:
    first = evidence.votes[0]
    return {
        "member": first.signer,
        "kind": first.kind.name.lower(),
        **{name: getattr(first, name) for name in ("epoch", "view", "sequence")},
        "votes": [
            {"digest": vote.digest.hex(), "signature": vote.signature.hex()}
            for vote in evidence.votes
        ],
    }


async def _chain_view(config: Config) -> Summary:
    try:
        async with asyncio.timeout(_CHAIN_TIMEOUT_S), open_meta(config) as meta:
            seen = await meta.view(confirmed=False)
    except ModuleNotFoundError:
        return {"error": "the `chain` extra is not installed"}
    except (pbftnet.PbftnetError, TimeoutError) as error:
        return {"error": str(error) or f"no answer within {_CHAIN_TIMEOUT_S:g} s"}
    epoch, members = seen.committee.epoch, list(seen.committee.by_id)
    return {"epoch": epoch, "view": seen.view, "primary": seen.primary.id, "members": members}


def _render(summary: Summary, config: Config) -> Group:
    """Cells and notes are `Text`, since a node's words must not be read as markup."""
    table = Table("node", *_COLUMNS, box=None, pad_edge=False)
    for node in summary["nodes"]:
        if node["reachable"]:
            cells = node | {"connected": ",".join(map(str, node["connected"])) or "none"}
            row = [Text(one_line(str(cells[column]))) for column in _COLUMNS]
        else:
            row = [Text("unreachable", "red")]
        table.add_row(str(node["id"]), *row)
    if summary["quorum"]:
        place = f"view {summary['view']} of epoch {summary['epoch']}"
        verdict = Text(f"There is a quorum. Node {summary['primary']} leads {place}.", "green")
    else:
        verdict = Text(f"There is no quorum: {summary['obstacle']}.", "red")
    return Group(table, "", verdict, *(Text(one_line(note)) for note in _notes(summary, config)))


def _notes(summary: Summary, config: Config) -> list[str]:
    notes = []
    for node in summary["nodes"]:
        notes += [f"Node {node['id']}: {t}" for t in (node["cause"], *node["problems"]) if t]
    notes += [
        "Node {member} signed two conflicting {kind} votes in view {view} at sequence {sequence}. "
        "--json has the signatures. Remove it with `pbftnet member`.".format_map(each)
        for each in summary["evidence"]
    ]
    if (chain := summary["chain"]) and "error" in chain:
        notes.append(f"The chain's view is unknown: {chain['error']}")
    elif chain:
        notes.append(
            "The chain has node {primary} leading view {view} of epoch {epoch}.".format_map(chain)
        )
    if summary["epoch"] > config.committee.epoch:
        notes.append(f"{config.path.name} is of an earlier epoch. Run `pbftnet member update`.")
    elif not any(node["reachable"] for node in summary["nodes"]):
        notes.append("Start the nodes or, if they have all been replaced, get a newer file.")
    return notes
