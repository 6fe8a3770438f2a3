"""`pbftnet devnet`, `deploy`, `discover`, `admit`, `claim` and `reputation`."""

import asyncio
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import pbftnet_chain
from pbftnet import load_config
from pbftnet.config.file import write_config
from pbftnet.signals import until_signalled
from pbftnet_chain import (
    ChainSettings,
    Meta,
    Role,
    format_amount,
    local_member_keys,
    parse_address,
)
from pbftnet_cli.chain.options import (
    KeyOption,
    RecipientOption,
    report,
    show_progress,
    unlock,
    with_meta,
)
from pbftnet_cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
lazy from pbftnet_chain.devnet import run_devnet


class RoleName(StrEnum):
    publisher = "publisher"
    trainer = "trainer"


ReputationRule = Annotated[
    int | None, typer.Option(min=1, help="For a task to raise reputations. Default: 3.")
]


def devnet(
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8545,
    host: Annotated[str, typer.Option(help="Whoever reaches it can mint money.")] = "127.0.0.1",
) -> None:
    """Run a local Ethereum chain until Ctrl-C. It keeps nothing."""

    async def run() -> None:
        async with run_devnet(port, host) as url:
            print(f"The devnet listens at {url}")
            print("It forgets everything when it stops. For a chain that lasts, use", end=" ")
            print("`anvil --state FILE --block-time 1` or a real network.", flush=True)
            await asyncio.Future()

    asyncio.run(until_signalled(run()))


def deploy(
    rpc: Annotated[
        str | None,
        typer.Option(help="Recorded in the committee file; put a secret one in $PBFTNET_RPC."),
    ] = None,
    store: Annotated[
        str | None, typer.Option(help="A folder, or a kubo API such as http://127.0.0.1:5001.")
    ] = None,
    key: Annotated[Path | None, typer.Option(help="Who pays, if not a member.")] = None,
    predecessor: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="OLD_META",
            help="Take over this meta contract's admissions, reputations and rules.",
        ),
    ] = None,
    grace_days: Annotated[
        int | None,
        typer.Option(min=1, max=365, help="Until a stalled task may be ended. Default: 14."),
    ] = None,
    min_rounds: ReputationRule = None,
    min_trainers: ReputationRule = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Put the committee's contracts on the chain, and record them in the committee file.

    After an interruption, run it again: it goes on from there, and pays for nothing twice.
    """
    show_progress()
    rules = {"grace_days": grace_days, "min_rounds": min_rounds, "min_trainers": min_trainers}
    deployed = asyncio.run(
        pbftnet_chain.deploy(
            load_config(config),
            rpc=rpc,
            store=store,
            payer=unlock(key) if key else None,
            predecessor=predecessor,
            **{name: value for name, value in rules.items() if value is not None},
        )
    )
    settings = ChainSettings.of(deployed)
    report(
        as_json,
        {"meta": settings.meta, "chain_id": settings.chain_id},
        f"The meta contract is {settings.meta}, on chain {settings.chain_id}.",
        f"It is recorded in {deployed.path}. Give that file to every operator, and restart nodes.",
    )


def discover(
    meta: Annotated[str, typer.Argument(help="The meta contract's address.")],
    rpc: Annotated[
        str | None,
        typer.Option(help="Recorded in the committee file; put a secret one in $PBFTNET_RPC."),
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Write a committee file from the chain, for a client, publisher or trainer."""
    found = asyncio.run(pbftnet_chain.discover(rpc, meta, path=config))
    write_config(found)
    size, epoch = len(found.committee.members), found.committee.epoch
    print(f"Wrote {config}, with the {size} members of epoch {epoch}.")


def admit(
    role: RoleName,
    accounts: Annotated[list[str], typer.Argument(help="Their addresses.")],
    remove: Annotated[bool, typer.Option("--remove", help="Vote to remove them.")] = False,
    key: Annotated[
        list[Path] | None, typer.Option(help="A member's chain key. Default: all under keys/.")
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Vote to admit publishers or trainers. It takes a quorum, at once or operator by operator."""
    keys = [unlock(path) for path in key] if key else local_member_keys(load_config(config), unlock)

    async def vote(meta: Meta) -> dict[str, bool]:
        await meta.check_current()
        admitted = await meta.admit(keys, Role[role.name.upper()], accounts, remove=remove)
        if meta.chain.is_devnet and not remove:
            for account in admitted:
                await meta.chain.fund(account)
        return admitted

    admitted = with_meta(config, vote)
    done = f"is not a {role}." if remove else f"is an admitted {role}."
    pending = "has your vote, and needs more operators to run the same command."
    lines = (
        f"{account} {pending if state == remove else done}" for account, state in admitted.items()
    )
    report(as_json, {"admitted": admitted}, *lines)


def claim(
    key: KeyOption,
    task: Annotated[str | None, typer.Argument(help="Default: every task.")] = None,
    to: RecipientOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Withdraw what a trainer has earned."""
    trainer, recipient = unlock(key), to and parse_address(to)

    async def claim_all(meta: Meta) -> dict[str, int]:
        tasks = [await meta.task(a) for a in ([task] if task else await meta.all_tasks())]
        owing = [t for t in tasks if (await t.account(trainer.address, confirmed=False)).claimable]
        return {t.address: paid for t in owing if (paid := await t.claim(trainer, recipient))}

    paid = with_meta(config, claim_all)
    lines = [f"Claimed {format_amount(wei)} from {address}." for address, wei in paid.items()]
    summary = {"claimed": sum(paid.values()), "tasks": paid}
    report(as_json, summary, *lines or [f"{trainer.address} has nothing to claim."])


def reputation(
    trainer: Annotated[str, typer.Argument(help="The trainer's address.")],
    publisher: Annotated[str | None, typer.Option(help="As this publisher sees it.")] = None,
    alpha: Annotated[float, typer.Option(min=0, max=1, help="The direct part's weight.")] = 0.5,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Show a trainer's reputation, from −1 to 1. It changes as tasks finish, and fades."""
    trainer = parse_address(trainer)
    if publisher is None:
        overall = with_meta(config, lambda meta: meta.reputation(trainer)).indirect
        report(as_json, {"overall": overall}, f"Reputation with all publishers: {overall:.4f}")
        return
    viewer = parse_address(publisher)
    parts = with_meta(config, lambda meta: meta.reputation(trainer, viewer, alpha))._asdict()
    report(as_json, parts, *(f"{name:9}{value:7.4f}" for name, value in parts.items()))
