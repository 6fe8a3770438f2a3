"""Publishing a task whose model trainers and members are sure to be able to use."""

import asyncio

from pbftnet_chain import ChainKey, Meta, ModelStore, Task, TaskSettings, cid_of, publish_task
from pbftnet_learner.weights import publishable


async def publish(
    meta: Meta,
    store: ModelStore,
    key: ChainKey,
    settings: TaskSettings,
    weights: bytes,
    *,
    label: str = "",
) -> Task:
    """Check and seal `weights`, a safetensors file, and pay the escrow.

    If this key already runs a task with these settings, weights and `label`, that one is returned.
    """
    model = await asyncio.to_thread(publishable, weights)
    cid = await asyncio.to_thread(cid_of, model)
    settings = settings.model_copy(update={"initial_model": cid, "plain_model": cid})
    return await publish_task(meta, store, key, settings, model, label=label)
