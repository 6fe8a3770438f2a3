"""From a task file to a task on the chain."""

import asyncio
import contextlib
import logging
from pathlib import Path

import safetensors

from pbftnet import ConfigError, read_toml
from pbftnet_chain.contracts.meta import Meta, Role
from pbftnet_chain.contracts.task import Task
from pbftnet_chain.errors import NotConfirmedYet, OutOfFunds, Reverted
from pbftnet_chain.keys import ChainKey
from pbftnet_chain.sealing import seal_initial_model
from pbftnet_chain.stores.cid import cid_of
from pbftnet_chain.stores.stores import MAX_FILE_BYTES, ModelStore
from pbftnet_chain.task_settings import TaskSettings, TaskTerms

logger = logging.getLogger(__name__)


class TaskFile(TaskTerms):
    weights: str
    """A safetensors file of the initial model, relative to the task file."""


def read_task_file(path: Path) -> tuple[TaskSettings, bytes]:
    """The settings and the initial weights."""
    terms = dict(read_toml(path, TaskFile))
    weights_path = path.parent / terms.pop("weights")
    weights = read_model_file(weights_path)
    try:
        tensors = safetensors.deserialize(weights)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError:
        tensors = []
    if not tensors:
        raise ConfigError(
            f"{weights_path} holds no tensors in the safetensors format. "
            "Write it with pbftnet_learner.save_weights(model, path)."
        )
    return TaskSettings(**terms, initial_model=cid_of(weights)), weights


def read_model_file(path: Path) -> bytes:
    """Refuses one that no store would take, without reading it."""
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB, the limit.")
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from error


async def publish_task(
    meta: Meta,
    store: ModelStore,
    key: ChainKey,
    settings: TaskSettings,
    weights: bytes,
    *,
    label: str = "",
) -> Task:
    """Seal and store the model, and pay the escrow. `pbftnet_learner.publish` checks it first.

    If this key has a running task with these terms, weights and label, that is given instead.
    """
    plain_model = await asyncio.to_thread(cid_of, weights)
    settings = settings.model_copy(update={"plain_model": plain_model})
    if task := await meta.published(key.address, settings, label=label):
        logger.info("this task is published already, so nothing is paid again")
    else:
        task = await _publish(meta, store, key, settings, weights, label)
    # An earlier run may have sent it a moment ago.
    while True:
        with contextlib.suppress(NotConfirmedYet):
            await task.status()
            return task
        await asyncio.sleep(meta.chain.poll_seconds)


async def _publish(
    meta: Meta, store: ModelStore, key: ChainKey, settings: TaskSettings, weights: bytes, label: str
) -> Task:
    # Asked first, so that weights are not shared for a task that cannot be published.
    if not await meta.is_admitted(key.address, Role.PUBLISHER, confirmed=False):
        raise ConfigError(
            f"{key.address} is not an admitted publisher. "
            f"Ask the operators to run `pbftnet admit publisher {key.address}`."
        )
    sealed = await asyncio.to_thread(
        seal_initial_model,
        weights,
        publisher=key,
        chain_id=meta.chain.id,
        meta=meta.address,
        committee=(await meta.view(confirmed=False)).committee,
    )
    cid = await store.put(sealed)
    settings = settings.model_copy(update={"initial_model": cid})
    try:
        task = await meta.publish(key, settings, label=label)
    except ConfigError, OutOfFunds, Reverted:
        # Each run seals anew, so a refused one would leave its file behind for ever.
        if not await meta.published(key.address, settings, label=label):
            await store.release(cid)
        raise
    if task.settings.initial_model != cid:
        await store.release(cid)
    return task
