"""`pbftnet account`: chain keys."""

from pathlib import Path
from typing import Annotated

import typer

from pbftnet_chain import Meta, Role, create_key, format_amount, parse_address
from pbftnet_cli.chain.options import report, unlock, with_meta
from pbftnet_cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption

app = typer.Typer(help="Make chain keys, and look at accounts.")
AccountArgument = Annotated[str, typer.Argument(help="An address, or a chain key file.")]


@app.command()
def new(
    file: Path,
    encrypt: Annotated[
        bool, typer.Option("--encrypt", help="Ask for a password, and write a standard keystore.")
    ] = False,
) -> None:
    """Make a chain key and print its address. $PBFTNET_KEYSTORE_PASSWORD also encrypts it."""
    password = None
    if encrypt:
        password = typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    print(create_key(file, password))


@app.command()
def show(
    account: AccountArgument, config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False
) -> None:
    """Show an account's address, balance and roles."""
    address = address_of(account)

    async def read(meta: Meta) -> tuple[int, list[str]]:
        roles = [role.name.lower() for role in Role if await meta.is_admitted(address, role)]
        return await meta.chain.balance(address), roles

    balance, roles = with_meta(config, read)
    report(
        as_json,
        {"address": address, "balance": balance, "roles": roles},
        f"{address} holds {format_amount(balance)}. Roles: {', '.join(roles) or 'none'}.",
    )


@app.command()
def fund(account: AccountArgument, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Give an account money, on the devnet or anvil."""
    address = address_of(account)
    with_meta(config, lambda meta: meta.chain.fund(address))
    print(f"{address} has money.")


def address_of(account: str) -> str:
    is_address = account.startswith("0x") and "." not in account
    return parse_address(account) if is_address else unlock(Path(account)).address
