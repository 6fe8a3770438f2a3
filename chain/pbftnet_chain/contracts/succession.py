"""Carrying admissions and reputations from a meta contract to the one that succeeds it."""

import asyncio
import logging
import math
from itertools import batched

from pbftnet_chain.contracts.calls import PAGE, send_unless
from pbftnet_chain.contracts.meta import NOBODY, Meta, Role
from pbftnet_chain.contracts.refusals import Refusal
from pbftnet_chain.contracts.rounds import Phase
from pbftnet_chain.evm.journal import Journal
from pbftnet_chain.keys import ChainKey

FADING_BETWEEN_READS = 1e-4

logger = logging.getLogger(__name__)


async def carry_over(meta: Meta, earlier: Meta, key: ChainKey, journal: Journal) -> None:
    """`key` is the one that deployed `meta`. After an interruption, call this again."""
    # A task counts towards reputations only once it is finished.
    for address in await earlier.open_tasks(confirmed=False):
        if (await (await earlier.task(address)).status(confirmed=False)).phase is Phase.ENDED:
            await earlier.finish_task(key, address, confirm=False)
        else:
            logger.warning(
                "task %s is still open, and no node will settle it. Its publisher should run "
                "`pbftnet task stop` and `task refund`, and publish it again.",
                address,
            )
    pages = list(batched(await _entries(earlier), PAGE, strict=False)) or [()]
    for number, page in enumerate(pages, 1):
        is_last = number == len(pages)
        await send_unless(
            Refusal.NOT_CARRYING_OVER,
            meta.contract,
            key,
            "carryOver",
            page,
            is_last,
            confirm=is_last,
            journal=journal,
        )


async def _entries(earlier: Meta) -> list[tuple[str, str]]:
    """Every account, and each trainer again with every publisher who sees it in its own way."""
    accounts = await earlier.ever_admitted()
    entries = [(account, NOBODY) for account in sorted(set().union(*accounts.values()))]
    publishers = sorted(accounts[Role.PUBLISHER])
    for trainer in sorted(accounts[Role.TRAINER]):
        overall, *views = await asyncio.gather(
            *(earlier.reputation(trainer, p, confirmed=False) for p in (NOBODY, *publishers))
        )
        entries += [
            (trainer, publisher)
            for publisher, view in zip(publishers, views, strict=True)
            if math.dist(view, overall) > FADING_BETWEEN_READS
        ]
    return entries
