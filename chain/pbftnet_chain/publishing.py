"""From a task file to a task on the chain."""

from pathlib import Path

import safetensors

from pbftnet import ConfigError, read_toml
from pbftnet_chain.contracts.meta import Meta, Role
from pbftnet_chain.contracts.task import Task
from pbftnet_chain.keys import ChainKey
from pbftnet_chain.stores.cid import cid_of
from pbftnet_chain.stores.stores import MAX_FILE_BYTES, ModelStore
from pbftnet_chain.task_settings import TaskSettings, TaskTerms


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
            "Write it with safetensors.torch.save_file(model.state_dict(), path)."
        )
    return TaskSettings(**terms, initial_model=cid_of(weights)), weights


def read_model_file(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB, the limit.")
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from error


async def publish_task(
    meta: Meta, store: ModelStore, key: ChainKey, settings: TaskSettings, weights: bytes
) -> Task:
    # Asked first, so that weights are not shared for a task that cannot be published.
    if not await meta.is_admitted(key.address, Role.PUBLISHER, confirmed=False):
        raise ConfigError(
            f"{key.address} is not an admitted publisher. "
            f"Ask the operators to run `pbftnet admit publisher {key.address}`."
        )
    await store.put(weights)
    return await meta.publish(key, settings)
