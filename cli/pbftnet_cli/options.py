"""Options that the committee's commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_CONFIG = Path("pbftnet.toml")

ConfigOption = Annotated[Path, typer.Option("--config", help="The committee file.")]
AppOption = Annotated[
    str | None, typer.Option("--app", metavar="MODULE:CLASS", help="The application to replicate.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
ClientKeyOption = Annotated[
    str | None, typer.Option("--key", help="A client's name, or a key file.")
]
TimeoutOption = Annotated[float, typer.Option(min=0, help="Seconds to wait for the committee.")]
