"""Ways of calling that both contracts need."""

from typing import Any

from pbftnet_chain.contracts.refusals import Refusal
from pbftnet_chain.errors import Reverted
from pbftnet_chain.evm.contract import Contract
from pbftnet_chain.evm.transactions import Receipt
from pbftnet_chain.keys import ChainKey

PAGE = 128


async def send_unless(
    needless: Refusal,
    contract: Contract,
    key: ChainKey,
    function: str,
    *arguments: object,
    **options: Any,
) -> Receipt | None:
    """None if the contract answers that there is nothing to do. `options` go to `send`."""
    try:
        return await contract.send(key, function, *arguments, **options)
    except Reverted as refusal:
        if refusal.reason != needless:
            raise
        return None


async def read_pages(contract: Contract, function: str, *, confirmed: bool = True) -> list[Any]:
    """All of a list that only grows at its end."""
    items: list[Any] = []
    while True:
        page = await contract.read(function, len(items), confirmed=confirmed)
        items += page
        if len(page) < PAGE:
            return items


async def finish_task(meta: Contract, key: ChainKey, task: str, *, confirm: bool) -> None:
    """It takes a transaction for each page of trainers."""
    while await send_unless(
        Refusal.ALREADY_FINISHED, meta, key, "finishTask", task, confirm=confirm
    ):
        pass
