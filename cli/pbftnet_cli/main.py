"""The `pbftnet` command: loads the one subcommand that runs, and turns errors into exit codes."""

import signal
import sys
from importlib import import_module
from typing import Annotated, NamedTuple
lazy from importlib.metadata import version

import typer

lazy from pbftnet import errors


class Command(NamedTuple):
    target: str
    """`module:attribute` in this package: a command function or a `typer.Typer` group."""
    summary: str
    extra: str = "chain"
    """What to install if the command meets one of OPTIONAL_MODULES missing."""


COMMANDS = {
    "init": Command("committee:init", "Make a committee file and its keys in one folder."),
    "keygen": Command("committee:keygen", "Make one key, and print the part to share."),
    "assemble": Command("committee:assemble", "Build a committee file from public parts."),
    "node": Command("node:node", "Run one node."),
    "up": Command("node:up", "Run every node of this folder, until Ctrl-C."),
    "status": Command("status:status", "Show who leads, who lags and who is unreachable."),
    "kv": Command("kv:app", "Use the default key-value application."),
    "member": Command("member:app", "Change the members or clients of a running committee."),
    "verify": Command("verify:verify", "Check a receipt against the committee file, offline."),
    "bench": Command("bench:bench", "Measure throughput and latency on real nodes.", "all"),
    "simulate": Command("simulate:simulate", "Run the protocol under seeded faults."),
    "demo": Command("demo:demo", "Run the whole learning platform on this machine.", "learner"),
    "experiment": Command("experiment:experiment", "Try a defence against an attack.", "learner"),
    "devnet": Command("chain:devnet", "Run a local Ethereum chain."),
    "deploy": Command("chain:deploy", "Put the committee's contracts on the chain."),
    "admit": Command("chain:admit", "Vote to admit or remove publishers and trainers."),
    "account": Command("account:app", "Make chain keys, and look at accounts."),
    "discover": Command("chain:discover", "Write a committee file from the chain."),
    "task": Command("task:app", "Publish and follow learning tasks."),
    "train": Command("train:train", "Take part in a task as a trainer.", "learner"),
    "claim": Command("chain:claim", "Withdraw what an account has earned."),
    "reputation": Command("chain:reputation", "Show trainers' reputations."),
    "model": Command("model:app", "Work with a task's models."),
}

OPTIONAL_MODULES = {
    *("aiohttp", "aioipfs", "eth", "eth_abi", "eth_account", "eth_keys"),
    *("eth_typing", "eth_utils", "hexbytes", "rlp"),
    *("matplotlib", "numpy", "PIL", "pysyncobj", "safetensors", "sklearn", "torch", "torchvision"),
}

INTERRUPTED = 130


def main() -> None:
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
    for name, command in COMMANDS.items():
        if name != chosen:
            app.command(name, help=command.summary)(lambda: None)
            continue
        module, attribute = command.target.split(":")
        loaded = getattr(import_module(f"pbftnet_cli.{module}"), attribute)
        if isinstance(loaded, typer.Typer):
            app.add_typer(loaded, name=name, short_help=command.summary, no_args_is_help=True)
        else:
            app.command(name, short_help=command.summary)(loaded)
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


def interrupt_on_termination() -> None:
    """SIGTERM then cleans up as Ctrl-C does, also in a background job, which ignores Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


def first_cause(error: BaseException) -> BaseException:
    """A task group lists the failure that ended it first; the rest follow from that one."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def explain(error: BaseException, command: str) -> tuple[str, int] | None:
    """The message and exit code for a user's mistake, or None for a bug."""

    missing = error if isinstance(error, ModuleNotFoundError) else error.__cause__
    if isinstance(missing, ModuleNotFoundError) and missing.name in OPTIONAL_MODULES:
        extra = "plots" if missing.name == "matplotlib" else COMMANDS[command].extra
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


def one_line(text: str) -> str:
    """Messages quote files and peers, whose control characters must not reach the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
