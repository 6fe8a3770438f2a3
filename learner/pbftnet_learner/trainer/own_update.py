"""A trainer's check of its own update, so that a task's model cannot get it flagged."""

from pbftnet_learner.formats.container import BadFile, Tensors
from pbftnet_learner.formats.model import Model
from pbftnet_learner.formats.update import encode_update, read_update


def checked_update(base: Model, trained: Tensors, *, author: str, task: str, round: int) -> bytes:
    """The update's file. `BadFile` means that a bid on it could only lose."""
    data = encode_update(base, trained, author=author, task=task, round=round)
    try:
        update = read_update(data, base, author=author, task=task, round=round)
    except BadFile as error:
        raise BadFile(
            f"the committee would refuse this update, because {error}. Either training has "
            "diverged, or the task's model gives a tensor the wrong role"
        ) from None
    if not any(update.scales[name] for name in base.parameters):
        raise BadFile(
            "training changed none of the task's parameters. Either the learner takes no step, or "
            "the task's model lists the trained tensors as buffers or as frozen"
        )
    return data
