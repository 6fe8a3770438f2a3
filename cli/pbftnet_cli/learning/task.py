"""`pbftnet task`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from pbftnet import ConfigError
from pbftnet_chain import (
    Meta,
    Phase,
    Refusal,
    Reverted,
    RoundStatus,
    Task,
    format_amount,
    open_store,
    parse_address,
    read_task_file,
)
from pbftnet_cli.chain.options import (
    KeyOption,
    RecipientOption,
    TaskArgument,
    report,
    unlock,
    with_meta,
)
from pbftnet_cli.learning.guide import guide
from pbftnet_cli.learning.rounds import rounds
from pbftnet_cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
lazy import pbftnet_learner

_AMOUNTS = ("budget", "fee", "bid_cap")

app = typer.Typer(help="Publish and follow learning tasks.")


@app.command()
def publish(
    file: Annotated[Path, typer.Argument(help="The task file, in TOML.")],
    key: KeyOption,
    label: Annotated[
        str, typer.Option(help="Any text. It lets the same file run as a second task at once.")
    ] = "",
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Publish a task, and pay its budget and fees into escrow.

    While that task runs, the same command names it again and pays nothing.
    """
    settings, weights = read_task_file(file)
    publisher = unlock(key)

    async def run(meta: Meta) -> Task:
        async with open_store(meta.chain.settings, user=publisher.address) as store:
            return await pbftnet_learner.publish(
                meta, store, publisher, settings, weights, label=label
            )

    task = with_meta(config, run)
    terms = task.settings
    fees = terms.escrow - terms.rounds * terms.budget
    report(
        as_json,
        {"task": task.address, "escrow": terms.escrow, "fees": fees}
        | {"initial_model": terms.initial_model, "plain_model": terms.plain_model},
        f"Published {task.address}, with {format_amount(terms.escrow)} in escrow.",
        f"Up to {format_amount(fees)} of that repays members' gas. What is not spent comes back.",
    )


@app.command("list")
def list_tasks(
    finished: Annotated[
        bool, typer.Option("--all", help="Finished tasks too, and those of earlier contracts.")
    ] = False,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """List the open tasks."""

    async def run(meta: Meta) -> None:
        rows, lines = [], []
        for address in await (meta.all_tasks() if finished else meta.open_tasks()):
            task = await meta.task(address)
            status, budget = await task.status(), task.settings.budget
            rows.append(summarise(task, status) | {"budget": budget})
            lines.append(f"{address}  {format_amount(budget)} a round  {describe(task, status)}")
        report(as_json, {"tasks": rows}, *lines or ["There are no tasks to list."])

    with_meta(config, run)


@app.command()
def show(
    task: TaskArgument, config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False
) -> None:
    """Show a task's settings, round, money and settled rounds."""

    async def run(meta: Meta) -> None:
        found = await meta.task(task)
        state, funds, history = await found.state(), await found.funds(), await found.history()
        settings = dict(found.settings)
        readable = settings | {name: format_amount(settings[name] or 0) for name in _AMOUNTS}
        report(
            as_json,
            summarise(found, state)
            | {
                "settings": settings,
                "funds": funds._asdict(),
                "roster": state.roster,
                "uploads": [upload._asdict() for upload in state.uploads],
                "settled": [settled._asdict() for settled in history],
            },
            f"{found.address}, published by {found.publisher}: {describe(found, state)}",
            f"Roster: {len(state.roster)} trainers. Model: {state.model}",
            "Money: " + ", ".join(f"{k} {format_amount(v)}" for k, v in funds._asdict().items()),
            *(f"  {k} = {json.dumps(v, ensure_ascii=False)}" for k, v in readable.items()),
            *(
                f"Round {s.round}: block {s.block}, {format_amount(s.spent)}, verdict {s.verdict}"
                for s in history
            ),
        )

    with_meta(config, run)


app.command()(guide)
app.command()(rounds)


@app.command()
def stop(task: TaskArgument, key: KeyOption, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """End a task once its open round is settled. Anyone may end one whose round is overdue."""
    stopper = unlock(key)

    async def run(meta: Meta) -> tuple[Task, RoundStatus]:
        found = await meta.task(task)
        await found.stop(stopper)
        return found, await found.status(confirmed=False)

    found, status = with_meta(config, run)
    when = "has ended" if status.phase is Phase.ENDED else f"ends after round {status.last_round}"
    if status.phase is not Phase.ENDED and found.version < Task.version:
        when += ", or once that is overdue by the grace period"
    print(f"The task {when}. `pbftnet task refund` then returns what was not spent.")


@app.command()
def refund(
    task: TaskArgument,
    key: KeyOption,
    to: RecipientOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Take back what an ended task did not spend, or end one that the committee has abandoned."""
    publisher, recipient = unlock(key), to and parse_address(to)

    async def run(meta: Meta) -> int:
        found = await meta.task(task)
        try:
            return await found.refund(publisher, recipient)
        except Reverted as refusal:
            if refusal.reason != Refusal.TASK_NOT_ENDED:
                raise
        raise ConfigError(
            f"the task has not ended: {describe(found, await found.status(confirmed=False))}. "
            f"`pbftnet task stop {found.address}` ends it once that round is settled, or overdue."
        )

    wei = with_meta(config, run)
    report(as_json, {"refunded": wei}, f"Refunded {format_amount(wei)}.")


@app.command()
def leave(task: TaskArgument, key: KeyOption, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Get off a task's roster, so that its rounds do not wait for this trainer."""
    trainer = unlock(key)

    async def run(meta: Meta) -> None:
        await (await meta.task(task)).leave(trainer)

    with_meta(config, run)
    print(f"{trainer.address} is off the roster.")


def summarise(task: Task, status: RoundStatus) -> dict[str, Any]:
    names = ("task", "round", "last_round", "closes_at", "model", "plain_model", "verdict")
    return {name: getattr(status, name) for name in names} | {
        "phase": status.phase.name.lower(),
        "publisher": task.publisher,
        "version": task.version,
    }


def describe(task: Task, status: RoundStatus) -> str:
    round = f"round {status.round} of {status.last_round}"
    return {
        Phase.WAITING: f"{round} waits for trainers",
        Phase.UPLOADING: f"{round} takes uploads for {status.closes_at - status.time} s more",
        Phase.CLOSED: f"{round} is being settled, with {status.upload_count} uploads",
        Phase.ENDED: f"ended after {status.last_round} rounds",
    }[status.phase] + ("" if task.version == Task.version else ", on the contracts of pbftnet 0.1")
