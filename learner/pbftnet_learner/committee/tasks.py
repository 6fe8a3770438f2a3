"""Following every open task of the committee's chain, beside the node."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pbftnet
from pbftnet_chain import (
    FileInvalid,
    Phase,
    RoundStatus,
    load_member_key,
    open_meta,
    open_store,
)
from pbftnet_learner.committee.context import Seat
from pbftnet_learner.committee.desk import Desk
from pbftnet_learner.committee.pins import Shelf
from pbftnet_learner.committee.round import Settling
from pbftnet_learner.committee.round_files import fetch_start
from pbftnet_learner.watching import Watch, persevere, running, watch_task

# More than one, so that a large task does not hold up the rest; few, since each maps a whole round.
_WORKERS = 2
_TASK_LIST_POLLS = 5
_PREFETCH_S = 60.0


async def serve_tasks(node: pbftnet.Node, desk: Desk) -> None:
    """Raises only at the start, for a bad key or setting. Whatever fails later is tried again."""
    config = node.config
    async with contextlib.AsyncExitStack() as stack:
        meta = await stack.enter_async_context(open_meta(config))
        store = await stack.enter_async_context(open_store(config, user=f"node-{node.id}"))
        key = await asyncio.to_thread(load_member_key, config, node.id)
        workers = ThreadPoolExecutor(_WORKERS, "pbftnet-learner")
        stack.callback(workers.shutdown, wait=False, cancel_futures=True)
        shelf = Shelf(config.data_path(node.id) / "rounds", store)
        seat = Seat(node, desk, key, meta, store, shelf, workers)
        group = await stack.enter_async_context(asyncio.TaskGroup())
        followed: dict[str, asyncio.Task[None]] = {}
        while True:
            await persevere(partial(_follow_open_tasks, seat, group, followed), "listing tasks")
            await asyncio.sleep(_TASK_LIST_POLLS * meta.chain.poll_seconds)


async def _follow_open_tasks(
    seat: Seat, group: asyncio.TaskGroup, followed: dict[str, asyncio.Task[None]]
) -> None:
    addresses = set(await seat.meta.open_tasks())
    for address in addresses - followed.keys():
        follow = persevere(partial(_follow, seat, address), f"task {address}")
        followed[address] = group.create_task(follow)
    for address in followed.keys() - addresses:
        followed[address].cancel()
        await asyncio.wait([followed.pop(address)])
        seat.desk.findings.pop(address, None)
    await seat.shelf.release_all_but(addresses)


async def _follow(seat: Seat, address: str) -> None:
    async with watch_task(await seat.meta.task(address)) as watch:
        while True:
            status = watch.status
            async with running(persevere(partial(_attend, seat, watch, status), f"task {address}")):
                await watch.moved_on(status)


async def _attend(seat: Seat, watch: Watch, status: RoundStatus) -> None:
    """Do what this phase calls for. It is cancelled when the phase is over."""
    if status.phase is Phase.CLOSED:
        state = await watch.task.state()
        if (state.round, state.phase) != (status.round, Phase.CLOSED):
            await asyncio.sleep(seat.sending_turn_s)
            raise pbftnet.PbftnetError("the chain's answers disagree about the round.")
        # The round before stays, in case a reorg undoes its settlement.
        async with running(persevere(partial(_release_old, seat, status), "releasing files")):
            await Settling(seat, watch, state).run()
    elif status.phase is Phase.ENDED:
        async with running(persevere(partial(_pin_start, seat, status), "pinning the last model")):
            while True:
                await seat.wait_for_turn(seat.sending_turn_s)
                await seat.meta.finish_task(seat.key, status.task, confirm=False)
                await asyncio.sleep(seat.sending_turn_s)
    else:
        await _pin_start(seat, status)


async def _release_old(seat: Seat, status: RoundStatus) -> None:
    await seat.shelf.release_before(status.task, status.round - 1)


async def _pin_start(seat: Seat, status: RoundStatus) -> None:
    """Publishers and trainers reach only members, so members must carry the model between them."""
    with contextlib.suppress(FileInvalid):
        await fetch_start(seat, status, _PREFETCH_S)
