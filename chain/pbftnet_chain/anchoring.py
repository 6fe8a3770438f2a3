"""Carrying a committee's views and handovers to the meta contract. Ordering never waits for it."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence

from pbftnet import Committee, Config, ConfigError, Executed, Handover, Member, Node, PbftnetError
from pbftnet_chain.access import open_meta
from pbftnet_chain.contracts.eip712 import handover_digest
from pbftnet_chain.contracts.meta import Meta
from pbftnet_chain.errors import ChainError, Reverted
from pbftnet_chain.keys import ChainKey, load_member_key, recover
from pbftnet_chain.settings import ChainSettings

# In units of the chain's polling interval.
RECHECK_POLLS = 30
RETRY_POLLS = 10
RELAY_TURN_POLLS = 15

logger = logging.getLogger(__name__)


async def anchor(node: Node) -> None:
    """Run beside a node until cancelled. Raises only at the start, for a bad key or setting.

    It compares the node with the contract and sends what is missing. So it keeps no state, and an
    outage, a restart or a reorg needs no handling of its own.
    """
    key = await asyncio.to_thread(load_member_key, node.config, node.id)
    changed = asyncio.Event()
    async with open_meta(node.config) as meta, asyncio.TaskGroup() as tasks:
        tasks.create_task(_watch(node, changed))
        tasks.create_task(_sign_locked_changes(node, key))
        complaint = None
        while True:
            changed.clear()
            try:
                await _catch_up(node, meta, key)
            except Exception as error:
                # Whatever the chain's node answers, it must not take the replica down.
                if str(error) != complaint:
                    unexpected = not isinstance(error, PbftnetError)
                    logger.warning("the chain is not following: %s", error, exc_info=unexpected)
                complaint, polls = str(error), RETRY_POLLS
            else:
                if complaint is not None:
                    logger.info("the chain is following again")
                complaint, polls = None, RECHECK_POLLS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(polls * meta.chain.poll_seconds):
                    await changed.wait()


async def _watch(node: Node, changed: asyncio.Event) -> None:
    while True:
        # Falling behind a busy node loses events, which the periodic check makes up for.
        with contextlib.suppress(PbftnetError):
            async for event in node.events():
                if not isinstance(event, Executed):
                    changed.set()
        await asyncio.sleep(1)


async def _sign_locked_changes(node: Node, key: ChainKey) -> None:
    """The committee is bound to a locked change, so no signature can lead the chain elsewhere."""
    deployed, complaint = _deployed(node.config), None
    while True:
        change, committee = await node.locked_change()
        try:
            if node.id in committee.by_id:
                signature = key.sign(_digest(deployed, change.successor(committee)))
                await node.client.approve(change, signature, epoch=committee.epoch)
        except PbftnetError as error:
            # A member that has yet to execute the lock declines, so one failure is no news.
            if str(error) == complaint:
                logger.warning("this node's signature of a change of members is refused: %s", error)
            complaint = str(error)
        await asyncio.sleep(node.config.timeout)


async def _catch_up(node: Node, meta: Meta, key: ChainKey) -> None:
    seen = await meta.view(confirmed=False)
    if seen.committee.id != node.committee.id:
        raise ChainError(f"the meta contract {meta.address} belongs to another committee.")
    if seen.committee.epoch < node.committee.epoch:
        await _relay_handovers(node, meta, key)
        seen = await meta.view(confirmed=False)
    committee, view = node.committee, node.view
    if seen.committee.epoch != committee.epoch or node.id not in committee.by_id:
        return
    if seen.committee.by_key.keys() != committee.by_key.keys():
        raise ChainError(f"the meta contract has other members for epoch {committee.epoch}.")
    if seen.view < view and not await meta.contract.read(
        "hasVotedForView", key.address, view, confirmed=False
    ):
        await meta.change_view(key, committee.epoch, view, confirm=False)


async def _relay_handovers(node: Node, meta: Meta, key: ChainKey) -> None:
    # One relay is enough, so members take turns instead of all paying for it.
    turn = sum(member.id < node.id for member in node.committee.members)
    await asyncio.sleep(turn * RELAY_TURN_POLLS * meta.chain.poll_seconds)
    for handover in node.handovers:
        seated = (await meta.view(confirmed=False)).committee
        if handover.epoch != seated.epoch + 1:
            continue
        members, signatures = _as_signed(handover, seated, meta), handover.approvals.values()
        try:
            await meta.hand_over(key, handover.epoch, members, signatures, confirm=False)
        except Reverted as refusal:
            if refusal.reason != "wrong epoch":
                raise


def _as_signed(handover: Handover, seated: Committee, meta: Meta) -> Sequence[Member]:
    """Founders' addresses come from the committee file, which may have changed since then."""
    accounts = {member.account for member in seated.members}
    for members in ([seated.by_id.get(m.id, m) for m in handover.members], handover.members):
        digest = handover_digest(meta.chain.id, meta.address, handover.epoch, members)
        if all(recover(digest, signature) in accounts for signature in handover.approvals.values()):
            return members
    raise ChainError(
        f"the approvals of epoch {handover.epoch} were not signed for this meta contract, "
        "or for other addresses than the committee file now gives."
    )


def vet_approval(config: Config) -> Callable[[Committee, Member, bytes], Awaitable[bool]]:
    """For `pbftnet.serve`: lets through only approvals that the meta contract will accept."""
    deployed = _deployed(config)

    async def vet(successor: Committee, member: Member, attachment: bytes) -> bool:
        try:
            digest = _digest(deployed, successor)
            if not attachment:
                return True
            signer = recover(digest, attachment)
        except ConfigError:
            return False
        return signer is not None and signer.lower() == member.account.lower()

    return vet


def _deployed(config: Config) -> tuple[int, str]:
    settings = ChainSettings.of(config)
    if settings.chain_id is None or settings.meta is None:
        raise ConfigError(f"{config.path} lacks chain_id or meta. Run `pbftnet deploy`.")
    return settings.chain_id, settings.meta


def _digest(deployed: tuple[int, str], successor: Committee) -> bytes:
    return handover_digest(*deployed, successor.epoch, successor.members)
