"""Following every task of the committee's chain beside the node, until nothing of it is left."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pbftnet
from pbftnet_chain import (
    FileInvalid,
    FileUnavailable,
    KeyFile,
    Phase,
    RoundStatus,
    Task,
    load_member_key,
    open_meta,
    open_store,
    retry_forever,
)
from pbftnet_chain.sealing import BadSeal, SealingKey
from pbftnet_learner.committee.context import MemberContext, TaskContext
from pbftnet_learner.committee.key_files import KeyFilePoster
from pbftnet_learner.committee.keyring import Keyring
from pbftnet_learner.committee.pins import PinnedFiles, pinned_tasks
from pbftnet_learner.committee.round import Settling
from pbftnet_learner.committee.round_start import obtain_key, pin_start
from pbftnet_learner.committee.shared_state import SharedState
from pbftnet_learner.formats.sealed import max_key_file_bytes
from pbftnet_learner.rules import builtin_rule
from pbftnet_learner.watching import log, running, watch_task

# More than one, so that a large task does not hold up the rest; few, since each maps a whole round.
_WORKERS = 2
_TASK_LIST_POLLS = 5
_RELEASE_POLLS = 50
_PREFETCH_S = 60.0
_KEY_FILE_S = 10.0


async def serve_tasks(node: pbftnet.Node, shared: SharedState) -> None:
    """Raises only at the start, for a bad key or setting. Whatever fails later is tried again."""
    config = node.config
    async with contextlib.AsyncExitStack() as stack:
        meta = await stack.enter_async_context(open_meta(config))
        store = await stack.enter_async_context(open_store(config, user=f"node-{node.id}"))
        key = await asyncio.to_thread(load_member_key, config, node.id)
        sealing_key = SealingKey.of_member(pbftnet.Key.load(config.node_key_path(node.id)))
        workers = ThreadPoolExecutor(_WORKERS, "pbftnet-learner")
        stack.callback(workers.shutdown, wait=False, cancel_futures=True)
        member = MemberContext(node, shared, key, sealing_key, meta, store, workers)
        group = await stack.enter_async_context(asyncio.TaskGroup())
        followed: dict[str, asyncio.Task[None]] = {}
        while True:
            addresses = await retry_forever(partial(_list_tasks, member), "listing tasks", log=log)
            followed = {address: run for address, run in followed.items() if not run.done()}
            for address in addresses - followed.keys():
                follow = retry_forever(
                    partial(_follow, member, address), f"task {address}", log=log
                )
                followed[address] = group.create_task(follow)
            await asyncio.sleep(_TASK_LIST_POLLS * meta.chain.poll_seconds)


async def _list_tasks(member: MemberContext) -> set[str]:
    await member.meta.check_current()
    pinned = pinned_tasks(member.node.config.data_path(member.node.id))
    return {*await member.meta.open_tasks(), *pinned}


async def _follow(member: MemberContext, address: str) -> None:
    pins = PinnedFiles(member.node.config.data_path(member.node.id), address, member.store)
    task = await _find(member, address)
    if task is None:
        await pins.release_rounds()
        await pins.keep_models_for_good()
        return
    if (release_time := await task.release_time()) is None:
        release_time = await _serve(member, task, pins)
    member.shared.findings.pop(address, None)
    await pins.release_rounds()
    while (status := await task.status()).time < release_time:
        await asyncio.sleep(_RELEASE_POLLS * member.meta.chain.poll_seconds)
    await pins.release_models(but={status.model, *(file.cid for file in await task.key_files())})


async def _find(member: MemberContext, address: str) -> Task | None:
    """None for a task of other contracts than the committee's present ones."""
    try:
        task = await member.meta.task(address)
    except pbftnet.ConfigError:
        if address in await member.meta.open_tasks():
            raise
        return None
    is_current = address in await member.meta.open_tasks() or (
        task.version == Task.version and await task.release_time() is not None
    )
    return task if is_current else None


async def _serve(member: MemberContext, task: Task, pins: PinnedFiles) -> int:
    """Until the task is finished. Gives the time from which its old models are released."""
    try:
        builtin_rule(task.settings.rule, task.settings.rule_version)
    except pbftnet.ConfigError as error:
        log.warning("this member cannot score task %s: %s", task.address, error)
    keyring = Keyring(
        member.node, member.shared, member.sealing_key, task.address, pins.folder / "keys"
    )
    async with watch_task(task) as watch:
        context = TaskContext(member, watch, keyring, pins)
        async with (
            _beside(keyring.exchange, f"exchanging the keys of task {task.address}"),
            _beside(KeyFilePoster(context).run, f"posting the key of task {task.address}"),
        ):
            while True:
                status = watch.status
                async with _beside(partial(_attend, context, status), f"task {task.address}"):
                    if status.phase is not Phase.ENDED:
                        await watch.moved_on(status)
                    elif (release_time := await _until_finished(context)) is not None:
                        return release_time


async def _until_finished(context: TaskContext) -> int | None:
    """None if a reorg has taken the task's end back."""
    watch = context.watch
    while watch.status.phase is Phase.ENDED:
        if (release_time := await watch.task.release_time()) is not None:
            await _pin_results(context)
            return release_time
        await asyncio.sleep(_TASK_LIST_POLLS * watch.poll_seconds)
    return None


async def _pin_results(context: TaskContext) -> None:
    """The final model and its key files must not rest on those members alone who made them."""

    async def pin(file: KeyFile) -> None:
        with contextlib.suppress(FileUnavailable, FileInvalid):
            limit = max_key_file_bytes(file.count)
            await context.member.store.get(file.cid, max_bytes=limit, timeout=_KEY_FILE_S, pin=True)

    with contextlib.suppress(FileUnavailable, FileInvalid, BadSeal):
        await pin_start(context, context.watch.status, _PREFETCH_S)
    await asyncio.gather(*map(pin, await context.watch.task.key_files()))


async def _attend(context: TaskContext, status: RoundStatus) -> None:
    """Do what this phase calls for. It is cancelled when the phase is over."""
    member = context.member
    if status.phase is Phase.CLOSED:
        state = await context.watch.task.state()
        if (state.round, state.phase) != (status.round, Phase.CLOSED):
            await asyncio.sleep(member.sending_turn_s)
            raise pbftnet.PbftnetError("the chain's answers disagree about the round.")
        async with _beside(partial(_release_old, context, status), "releasing files"):
            await Settling(context, state).run()
    elif status.phase is Phase.ENDED:
        while True:
            await member.wait_for_turn(member.sending_turn_s)
            await member.meta.finish_task(member.key, status.task, confirm=False)
            await asyncio.sleep(member.sending_turn_s)
    else:
        # Publishers and trainers reach only members, so members must carry the model between them.
        with contextlib.suppress(FileInvalid, BadSeal):
            for file in filter(None, await pin_start(context, status, _PREFETCH_S)):
                await obtain_key(context, file)


async def _release_old(context: TaskContext, status: RoundStatus) -> None:
    # The round before stays, in case a reorg undoes its settlement.
    context.keyring.forget_before(status.round - 1)
    await context.pins.release_before(status.round - 1)


@contextlib.asynccontextmanager
async def _beside(work: Callable[[], Awaitable[object]], doing: str) -> AsyncIterator[None]:
    async with running(retry_forever(work, doing, log=log)):
        yield
