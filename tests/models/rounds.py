"""One round between a publisher's weights and a learner, without a chain."""

from pbftnet_learner import Assignment
from pbftnet_learner.formats.update import read_update
from pbftnet_learner.trainer.own_update import checked_update
from pbftnet_learner.weights import encode_weights, publishable, read_base

NAMES = {"author": "a", "task": "t", "round": 1}


def published(model, **options):
    return read_base(publishable(encode_weights(model, **options)))


def assigned(base, round=1, **extra):
    return Assignment.of(base, round, 5, extra)


def update_file(learner, base, **extra):
    learner.check(assigned(base, **extra))
    return checked_update(base, learner.fit(assigned(base, **extra)), **NAMES)


def update_of(learner, base, **extra):
    return read_update(update_file(learner, base, **extra), base, **NAMES)


def changed(learner, base, **extra):
    update = update_of(learner, base, **extra)
    return {name for name in base.updated if update.change(name).any()}
