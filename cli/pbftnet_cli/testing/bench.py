"""`pbftnet bench`."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

import pbftnet
from pbftnet_bench.harness.faults import FAULTS
from pbftnet_bench.harness.results import summary
from pbftnet_bench.harness.settings import DEFAULT_FOLDER, Settings, Via
from pbftnet_bench.harness.sweep import points, sweep
from pbftnet_bench.reports.files import make_folder, write_report
from pbftnet_bench.reports.tables import figure, results_table
from pbftnet_cli.options import AppOption, ClientKeyOption, JsonOption, TimeoutOption

_DURATION_WITH_FAULTS_S = 10.0


def bench(
    nodes: Annotated[str, typer.Option(metavar="N,…", help="Members of the committee.")] = "4",
    size: Annotated[str, typer.Option(metavar="BYTES,…", help="Bytes in a request.")] = "128",
    clients: Annotated[
        str, typer.Option(metavar="C,…", help="Clients, each with its own key and connections.")
    ] = str(Settings.clients),
    inflight: Annotated[
        str | None,
        typer.Option(
            metavar="K,…",
            help="Calls that each client keeps waiting. The warm-up chooses if unset.",
        ),
    ] = None,
    rate: Annotated[
        str | None, typer.Option(metavar="R,…", help="Calls a second in all, in an open loop.")
    ] = None,
    via: Annotated[
        Via, typer.Option(help="What makes the calls. All but tasks need --inflight.")
    ] = "tasks",
    reads: Annotated[float, typer.Option(help="The share of calls that are queries.")] = 0.0,
    watchers: Annotated[
        int, typer.Option(help="Clients that follow the changes. Needs --clients 1 and --rate.")
    ] = 0,
    duration: Annotated[
        float | None, typer.Option(help="Seconds measured: 5, or 10 with faults.")
    ] = None,
    warm_up: Annotated[float, typer.Option(help="Seconds of load before that.")] = Settings.warm_up,
    fault: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[@START[-END]]",
            help=f"Repeatable: {', '.join(FAULTS)}, or module:function.",
        ),
    ] = None,
    app: AppOption = None,
    workload: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Given a random.Random, returns a request."),
    ] = None,
    keys: Annotated[
        int | None, typer.Option(help="Overwrite the keys of a key-value store that has this many.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="Load this running committee instead.")
    ] = None,
    key: ClientKeyOption = None,
    folder: Annotated[
        str,
        typer.Option(metavar="DIR", help="Where the nodes keep their data; /dev/shm is memory."),
    ] = DEFAULT_FOLDER,
    timeout: TimeoutOption = Settings.timeout,
    repeat: Annotated[int, typer.Option(min=1, help="Runs of each point.")] = 1,
    peer: Annotated[Literal["pysyncobj"] | None, typer.Option(help="Measure it too.")] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for JSON, table and plots.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure throughput and latency on real nodes, with signatures, encryption and fsync on.

    Lists such as --inflight 1,10,100 are swept. Exits 1 if a request was lost or ran twice, or if
    the replicas disagree.
    """
    usual_duration = _DURATION_WITH_FAULTS_S if fault else Settings.duration
    base = partial(
        Settings,
        via=via,
        reads=reads,
        watchers=watchers,
        duration=usual_duration if duration is None else duration,
        warm_up=warm_up,
        faults=tuple(fault or ()),
        app=app,
        workload=workload,
        keys=keys,
        folder=folder,
        config=config,
        key=key,
        timeout=timeout,
    )
    planned = points(
        base,
        nodes=_numbers("nodes", nodes, int),
        size=_numbers("size", size, int),
        clients=_numbers("clients", clients, int),
        inflight=_numbers("inflight", inflight, int),
        rate=_numbers("rate", rate, float),
    )
    if out:
        make_folder(out)
    results = []
    try:
        for result in sweep(planned, repeat, peer is not None):
            results.append(result)
            if len(planned) > 1:
                print(f"{result.system}: {figure(result.ops_per_second)} ops/s", file=sys.stderr)
    finally:
        # A sweep that is cut short still shows the points that it finished.
        if results:
            document, table = summary(results), results_table(results)
            print(json.dumps(document) if as_json else table)
            if out:
                write_report(out, document, table, results, results)
    if problems := [problem for result in results for problem in result.problems]:
        others = ". Was another client writing?" if config and document["duplicated"] else ""
        raise pbftnet.PbftnetError("; ".join(problems) + others)


def _numbers[Number: (int, float)](
    option: str, text: str | None, kind: Callable[[str], Number]
) -> list[Number]:
    try:
        return [] if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        raise pbftnet.ConfigError(
            f"--{option} takes a number, or several like 4,7,10, not {text!r}."
        ) from None
