"""`pbftnet status`."""

import asyncio
import json
import sys
from itertools import zip_longest
from typing import Annotated, Any

import typer

import pbftnet
from pbftnet import Config, Member
from pbftnet.admin.status import CommitteeStatus, survey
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
_VERSIONS = ("library", "application", "version", "code_versions")
_COLUMNS = ("role", "view", "executed", "lag", "requests", "connected", "application", "library")
_CLEAR_SCREEN = "\x1b[H\x1b[J"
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
    async with pbftnet.connect(config, key or status_key(config)) as client:
        while True:
            summary = _summarise(await survey(client, timeout))
            summary["chain"] = await _chain_view(config) if config.is_on_chain else None
            if as_json:
                print(json.dumps(summary), flush=True)
            else:
                start = _CLEAR_SCREEN if watch and sys.stdout.isatty() else ""
                typer.echo(start + _render(summary, config))
            if not watch:
                return summary
            await asyncio.sleep(1)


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
        "beyond_repair": found.is_beyond_repair,
        "whole": found.is_whole,
        "problems": found.problems,
        "version": found.version or None,
        "nodes": [_summarise_node(found, member) for member in committee.members],
        "observers": [_summarise_observer(found, each) for each in found.observers],
        "evidence": [_summarise_evidence(each) for each in found.evidence.values()],
    }


def _summarise_node(found: CommitteeStatus, member: Member) -> Summary:
    report = found.reports.get(member.id)
    return {
        "id": member.id,
        "address": member.address,
        "reachable": report is not None,
        "cause": found.causes.get(member.id),
        **{name: report and getattr(report, name) for name in (*_REPORTED, *_VERSIONS)},
        "lag": report and found.lag(member.id),
        "problems": report.problems if report else (),
        "counters": report.counters if report else {},
        "gauges": report.gauges if report else {},
    }


def _summarise_observer(found: CommitteeStatus, observer: Member) -> Summary:
    executed = found.observers[observer]
    return {
        "id": observer.id,
        "address": observer.address,
        "reachable": executed is not None,
        "executed": executed,
        "lag": None if executed is None else max(0, found.executed - executed),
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


def _render(summary: Summary, config: Config) -> str:
    rows = [["node", *_COLUMNS], *map(_member_row, summary["nodes"])]
    for each in summary["observers"]:
        heights = [each["executed"], each["lag"]] if each["reachable"] else ["unreachable"]
        rows.append([each["id"], "observer", "", *heights])
    if summary["quorum"]:
        place = f"view {summary['view']} of epoch {summary['epoch']}"
        verdict = f"There is a quorum. Node {summary['primary']} leads {place}."
    else:
        verdict = f"There is no quorum: {summary['obstacle']}."
    verdict = typer.style(verdict, fg="green" if summary["quorum"] else "red")
    # A node's words must not steer this terminal.
    return "\n".join([*_aligned(rows), "", verdict, *map(one_line, _notes(summary, config))])


def _member_row(node: Summary) -> list[Any]:
    if not node["reachable"]:
        return [node["id"], "unreachable"]
    oldest, newest = node["code_versions"]
    cells = node | {
        "connected": ",".join(map(str, node["connected"])) or "none",
        "application": f"{node['application']} {oldest}"
        + (f"-{newest}" if newest > oldest else ""),
    }
    return [node["id"], *(cells[column] for column in _COLUMNS)]


def _aligned(rows: list[list[Any]]) -> list[str]:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    return ["  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in cells]


def _notes(summary: Summary, config: Config) -> list[str]:
    notes = list(summary["problems"])
    version, nodes = summary["version"], [each for each in summary["nodes"] if each["reachable"]]
    if version and any(each["code_versions"] != (version, version) for each in nodes):
        notes.insert(0, f"The committee runs version {version} of its application.")
    if summary["beyond_repair"]:
        notes.append(
            "Too many data folders are lost to replace a member. Stop every node, save the others' "
            "with `pbftnet backup FILE --data FOLDER --data FOLDER`, and found a new committee "
            "with `pbftnet init NEW --from FILE`."
        )
    if (chain := summary["chain"]) and "error" in chain:
        notes.append(f"The chain's view is unknown: {chain['error']}")
    elif chain:
        notes.append(
            "The chain has node {primary} leading view {view} of epoch {epoch}.".format_map(chain)
        )
    if summary["epoch"] > config.committee.epoch:
        notes.append(f"{config.path.name} is of an earlier epoch. Run `pbftnet member update`.")
    elif not nodes:
        notes.append("Start the nodes or, if they have all been replaced, get a newer file.")
    return notes
