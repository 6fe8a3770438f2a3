"""The `pbftnet` command: loads the one subcommand that runs, and turns errors into exit codes."""

import sys
from importlib import import_module
from typing import Annotated
lazy from importlib.metadata import version

import typer

from pbftnet.signals import interrupt_on_termination
from pbftnet_cli import apps, chain, committee, learning, testing
from pbftnet_cli.text import one_line
lazy from pbftnet import errors

GROUPS = (committee, apps, testing, chain, learning)
COMMANDS = {name: command for group in GROUPS for name, command in group.COMMANDS.items()}

OPTIONAL_MODULES = {
    *("aiohttp", "aioipfs", "eth", "eth_abi", "eth_account", "eth_keys"),
    *("eth_typing", "eth_utils", "filelock", "hexbytes", "rlp", "transformers", "web3", "yarl"),
    *("matplotlib", "numpy", "PIL", "pysyncobj", "safetensors", "sklearn", "torch", "torchvision"),
}
OWN_EXTRAS = {"matplotlib": "plots", "transformers": "all"}

INTERRUPTED = 130


def main() -> None:
    interrupt_on_termination()
    chosen = next((argument for argument in sys.argv[1:] if not argument.startswith("-")), "")
    try:
        build_app(chosen)(prog_name="pbftnet")
    except BaseException as raised:
        error = first_cause(raised)
        if isinstance(error, KeyboardInterrupt):
            sys.exit(INTERRUPTED)
        if isinstance(error, SystemExit | typer.Exit):
            sys.exit(error.code if isinstance(error, SystemExit) else error.exit_code)
        if (explained := explain(error, chosen)) is None:
            raise
        message, exit_code = explained
        print(f"pbftnet: {one_line(message)}", file=sys.stderr)
        sys.exit(exit_code)


def build_app(chosen: str) -> typer.Typer:
    """Every command is listed, but only the chosen one is imported."""
    # Typer's own tracebacks can show local variables, and so keys.
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(top_level)
    for group in GROUPS:
        for name, command in group.COMMANDS.items():
            if name != chosen:
                app.command(name, help=command.summary, rich_help_panel=group.TITLE)(lambda: None)
                continue
            module, attribute = command.target.split(":")
            loaded = getattr(import_module(f"{group.__name__}.{module}"), attribute)
            if isinstance(loaded, typer.Typer):
                app.add_typer(loaded, name=name, short_help=command.summary, no_args_is_help=True)
            else:
                settings = {"ignore_unknown_options": command.takes_negatives}
                app.command(name, short_help=command.summary, context_settings=settings)(loaded)
    return app


def print_version(wanted: bool) -> None:
    if wanted:
        print(f"pbftnet {version('pbftnet')}")
        raise typer.Exit


def top_level(
    _: Annotated[
        bool, typer.Option("--version", callback=print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Byzantine-fault-tolerant replication, and federated learning on top of it."""


def first_cause(error: BaseException) -> BaseException:
    """A task group lists the failure that ended it first; the rest follow from that one."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def explain(error: BaseException, command: str) -> tuple[str, int] | None:
    """The message and exit code for a user's mistake, or None for a bug."""
    missing = error if isinstance(error, ModuleNotFoundError) else error.__cause__
    if isinstance(missing, ModuleNotFoundError) and missing.name in OPTIONAL_MODULES:
        extra = OWN_EXTRAS.get(missing.name, COMMANDS[command].extra)
        install = f'pip install ".[{extra}]"'
        return f"`{command}` needs {missing.name}. In pbftnet's source folder, run: {install}", 2
    for kind, exit_code in (
        (errors.ConfigError, 2),
        (errors.StorageError, 3),
        (errors.Diverged, 4),
        (errors.PbftnetError, 1),
    ):
        if isinstance(error, kind):
            return str(error), exit_code
    return None
