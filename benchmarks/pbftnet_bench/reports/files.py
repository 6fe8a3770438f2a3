"""The files that a benchmark leaves behind."""

import json
import os
import platform
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

import pbftnet
from pbftnet_bench.harness.results import Result
lazy from pbftnet_bench.reports import plots


def make_folder(folder: Path) -> None:
    """Call before measuring, so that no figures are lost to a mistyped path or a missing extra."""
    import_module("matplotlib")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise pbftnet.ConfigError(f"cannot make {folder}: {error.strerror}.") from None
    if not os.access(folder, os.W_OK):
        raise pbftnet.ConfigError(f"cannot write in {folder}. Name another with --out.")


def machine() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "python": platform.python_version(),
    }


def write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document | {"machine": machine()}) + "\n", encoding="utf-8")


def write_report(
    folder: Path,
    document: dict[str, Any],
    table: str,
    curves: Sequence[Result],
    timelines: Sequence[Result],
) -> None:

    write_json(folder / "results.json", document)
    (folder / "results.md").write_text(table + "\n", encoding="utf-8")
    if curves:
        plots.plot_latency(curves, folder / "latency.png")
    if timelines:
        plots.plot_timelines(timelines, folder / "timeline.png")
