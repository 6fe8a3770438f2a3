"""A row of `pbftnet --help`, which is listed without importing its code."""

from typing import NamedTuple


class Command(NamedTuple):
    target: str
    """`module:attribute` in its group's package: a command function or a `typer.Typer` group."""
    summary: str
    extra: str = "chain"
    """What to install if the command meets an optional module missing."""
    takes_negatives: bool = False
    """Whether an argument may be a number like -5, which looks like an option."""
