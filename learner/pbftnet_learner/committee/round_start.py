"""What a round starts from: the model, and the rule's memory."""

import asyncio
from functools import partial
from typing import NamedTuple

import pbftnet
from pbftnet_chain import FileInvalid, FileUnavailable, Phase, RoundStatus
from pbftnet_chain.sealing import BadSeal, FileKey, SealedFile
from pbftnet_learner.committee.context import TaskContext
from pbftnet_learner.committee.state import MAX_REASON_LENGTH
from pbftnet_learner.formats.container import BadFile
from pbftnet_learner.formats.model import Model
from pbftnet_learner.formats.sealed import open_model, sealed_model
from pbftnet_learner.rules import Rule, builtin_rule
from pbftnet_learner.verdict_file import VerdictFile
from pbftnet_learner.weights import read_base

# However short the task's window, other members get this long to answer.
_LEAST_KEY_PATIENCE_S = 10.0


class Void(pbftnet.PbftnetError):
    """No update of this round can be judged. The text is the same at every member."""

    def __init__(self, reason: object) -> None:
        super().__init__(str(reason)[:MAX_REASON_LENGTH])


class RoundStart(NamedTuple):
    rule: Rule
    base: Model
    memory: bytes
    model_key: FileKey
    memory_key: FileKey | None


async def open_start(context: TaskContext, status: RoundStatus) -> RoundStart:
    """Raises `Void` if the round cannot be judged from it."""
    settings, compute = context.watch.task.settings, context.member.compute
    try:
        rule = builtin_rule(settings.rule, settings.rule_version)
    except pbftnet.ConfigError as error:
        raise Void(error) from None
    try:
        model, memory = await pin_start(context, status, settings.publish_seconds)
        async with asyncio.timeout(max(settings.publish_seconds, _LEAST_KEY_PATIENCE_S)):
            model_key = await obtain_key(context, model)
            memory_key = await obtain_key(context, memory) if memory else None
        plain = await compute(partial(open_model, model, model_key, status.plain_model))
        base = await compute(partial(read_base, plain))
        remembered = memory.open(memory_key) if memory and memory_key else b""
    except FileUnavailable:
        raise Void("the model or the last verdict is not in the store") from None
    except TimeoutError:
        raise Void("no member has the key to the model or to the rule's memory") from None
    except (FileInvalid, BadFile, BadSeal) as error:
        raise Void(error) from None
    return RoundStart(rule, base, remembered, model_key, memory_key)


async def pin_start(
    context: TaskContext, status: RoundStatus, timeout: float
) -> tuple[SealedFile, SealedFile | None]:
    """Pin the model, the last verdict and the memory. Gives the first and the last."""
    store, model = context.member.store, await pin_model(context, status.model, timeout)
    if status.verdict is not None:
        last = await VerdictFile.fetch(store, status.verdict, timeout=timeout, pin=True)
        if last.memory is not None and status.phase is not Phase.ENDED:
            data = await store.get(last.memory, timeout=timeout)
            await context.pins.keep_for_round(status.round, data, last.memory)
            return model, SealedFile(data)
    return model, None


async def pin_model(context: TaskContext, cid: str, timeout: float) -> SealedFile:
    data = await context.member.store.get(cid, timeout=timeout)
    file = sealed_model(data, context.watch.task)
    await context.pins.keep_for_task(data, cid)
    return file


async def obtain_key(context: TaskContext, file: SealedFile) -> FileKey:
    """From this member's keyring, or else from another member."""
    return await context.keyring.at_hand(file) or await context.keyring.ask(file.lock)
