"""`pbftnet simulate`."""

import json
import os
import shlex
import sys
import time
from collections import Counter
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from pbftnet.simulation.sweep import run_named, sweep

MAX_SEEDS = 1_000_000


def simulate(
    seeds: Annotated[int, typer.Option(min=1, max=MAX_SEEDS, help="How many seeds to run.")] = 100,
    first_seed: Annotated[int, typer.Option(min=0)] = 0,
    app: Annotated[str | None, typer.Option(help="Your application, as module:Class.")] = None,
    workload: Annotated[
        str | None,
        typer.Option(help="module:function that takes a random.Random and returns a request."),
    ] = None,
    clients: Annotated[
        list[str] | None,
        typer.Option("--clients", "--client", metavar="NAME,…", help="Who calls your application."),
    ] = None,
    trace: Annotated[
        bool, typer.Option(help="Run the first seed alone, and print it all.")
    ] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Processes to run.")] = os.cpu_count() or 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Run the real protocol code under seeded faults, and exit 1 if any promise is broken."""
    started, totals, failed = time.monotonic(), Counter[str](), None
    names = list(dict.fromkeys(name.strip() for each in clients or () for name in each.split(",")))
    out = sys.stderr if as_json else sys.stdout
    if trace:
        runs = iter(
            [run_named(app, workload, names, first_seed, lambda line: print(line, file=out))]
        )
    else:
        runs = sweep(range(first_seed, first_seed + seeds), app, workload, names, jobs)
    console = Console(stderr=True)
    is_quiet = trace or not console.is_terminal
    for run in track(runs, "Simulating", seeds, console=console, transient=True, disable=is_quiet):
        totals.update(seeds=1, requests=run.requests, raised=run.raised)
        totals.update(checkpointed=int(run.stable > 0), changed_view=int(run.views > 0))
        totals.update(changed_members=int(run.epochs > 0), transferred_state=int(run.transfers > 0))
        if run.violation is not None:
            failed = run
            break
    seconds = time.monotonic() - started

    if as_json:
        outcome = {"violation": failed and failed.violation, "seed": failed and failed.seed}
        print(json.dumps({**totals, "seconds": round(seconds, 1), **outcome}))
    elif failed is None:
        print(
            f"No violation in {totals['seeds']:,} seeds ({seconds:.0f} s, {totals['requests']:,} "
            f"requests). {totals['checkpointed']:,} crossed a checkpoint, "
            f"{totals['changed_view']:,} changed view, {totals['changed_members']:,} changed "
            f"members and {totals['transferred_state']:,} transferred state."
        )
    if failed is not None:
        options = [
            *(["--app", app] if app else []),
            *(["--workload", workload] if workload else []),
            *(["--clients", ",".join(names)] if names else []),
        ]
        replay = ["pbftnet", "simulate", "--first-seed", str(failed.seed), "--trace", *options]
        print(f"Violation at seed {failed.seed}: {failed.violation}", file=out)
        print(f"Replay it with: {shlex.join(replay)}", file=out)
        raise typer.Exit(1)
    if totals["raised"] == totals["requests"]:
        print(
            "pbftnet: the application raised on every request, so little was tested. "
            "Give it requests that it understands with --workload module:function, and "
            "callers that it knows with --clients.",
            file=sys.stderr,
        )
