"""A whole task in one process, with the committee's own files, verdicts and models."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import pbftnet
import pbftnet_chain
from pbftnet_learner.formats.container import BadFile, Tensors
from pbftnet_learner.formats.model import Model, read_model
from pbftnet_learner.formats.update import Update, encode_update, read_update
from pbftnet_learner.rules import Rule, builtin_rule
from pbftnet_learner.trainer.adapting import as_learner
from pbftnet_learner.trainer.learners import Assignment, Learner, Metrics
from pbftnet_learner.verdict import ONE, Outcome, Terms, Verdict, next_model, reach_verdict
from pbftnet_learner.weights import Weights, encode_weights

log = logging.getLogger(__name__)

_TASK, _PUBLISHER = "rehearsal", "publisher"
_SCORE_FLOOR: float = pbftnet_chain.TaskSettings.model_fields["score_floor"].default


@dataclass(frozen=True)
class Rehearsal:
    """What `rehearse` found."""

    weights: Tensors
    """The last model, as named arrays."""
    outcomes: dict[str, list[Outcome]]
    """Each trainer's outcome in each round."""
    reputation: dict[str, float]
    """What this task alone would give each trainer with its publisher, from −1 to 1."""
    verdicts: list[Verdict]
    metrics: list[Metrics]
    """What the reference's `evaluate` says of the first model, and of each round's."""


class LocalTask:
    """Settles rounds as the committee would, with no chain, store or seals.

    `encode` makes an update's file from what a trainer hands in: by default, its new weights.
    """

    def __init__(
        self,
        rule: Rule,
        terms: Terms,
        model: bytes,
        state: bytes = b"",
        encode: Callable[..., bytes] = encode_update,
    ) -> None:
        self._encode = encode
        self._rule = rule
        self._terms = terms
        self.model_file = model
        self.model: Model = read_model(model)
        self.state = state

    def settle(
        self,
        round: int,
        trained: Mapping[str, Tensors],
        bids: Mapping[str, int],
        reference: Tensors | None = None,
    ) -> Verdict:
        """Judge what each trainer hands in, in the order of upload, and move on."""
        updates, refused, guidance = {}, {}, None
        for trainer, weights in trained.items():
            try:
                updates[trainer] = self._upload(round, trainer, weights)
            except BadFile as reason:
                refused[trainer] = str(reason)
        try:
            guidance = None if reference is None else self._upload(round, _PUBLISHER, reference)
        except BadFile as reason:
            log.warning("round %d goes on with no reference: %s", round, reason)
        verdict, self.state = reach_verdict(
            rule=self._rule,
            terms=self._terms,
            round=round,
            base=self.model,
            updates=updates,
            refused=refused,
            bids={trainer: bids[trainer] for trainer in trained},
            reputations={},
            state=self.state,
            reference=guidance,
        )
        self.model_file = next_model(
            rule=self._rule, base=self.model, updates=updates, verdict=verdict
        )
        self.model = read_model(self.model_file)
        return verdict

    def _upload(self, round: int, author: str, weights: Tensors) -> Update:
        file = self._encode(self.model, weights, author=author, task=_TASK, round=round)
        return read_update(file, self.model, author=author, task=_TASK, round=round)


def rehearse(
    weights: Weights,
    learners: Mapping[str, object],
    *,
    rounds: int,
    rule: str | Rule = "robust",
    trainers: Mapping[str, int] | None = None,
    reference: object = None,
    bids: Mapping[str, int] | None = None,
    budget: int | None = None,
    score_floor: float = _SCORE_FLOOR,
    extra: Mapping[str, Any] | None = None,
) -> Rehearsal:
    """Run a task in this process, to see what it would learn and pay before any money is spent.

    `weights` is what `save_weights` takes. `learners` has what `train` takes for each trainer's
    name, and `reference` is what `guide` takes. The rest is as in a task file. By default everyone
    bids 1, and the budget covers all bids.
    """
    if not isinstance(learners, Mapping) or not learners:
        raise pbftnet.ConfigError('give the learners by name, as in {"a": learner_a}.')
    rounds = _positive(rounds, "rounds")
    bids = dict.fromkeys(learners, 1) if bids is None else _for_each(learners, bids, "bids")
    terms = Terms(
        budget=sum(bids.values()) if budget is None else _positive(budget, "budget"),
        min_score=int(score_floor * ONE),
        trainers=_for_each(learners, trainers, "trainers") if trainers else {},
    )
    chosen = rule if isinstance(rule, Rule) else builtin_rule(str(rule))
    task = LocalTask(chosen, terms, encode_weights(weights))
    sites = {name: as_learner(learner) for name, learner in learners.items()}
    guide = None if reference is None else as_learner(reference)

    def assignment(round: int) -> Assignment:
        return Assignment.of(task.model, round, rounds, extra or {})

    for learner in [*sites.values(), *([guide] if guide else [])]:
        learner.check(assignment(1))
    verdicts, metrics = [], []
    for round in range(1, rounds + 1):
        work = assignment(round)
        metrics += [guide.evaluate(work)] if guide else []
        trained = {name: _copied(learner.fit(work)) for name, learner in sites.items()}
        guidance = _fit_reference(guide, work) if guide else None
        verdicts.append(task.settle(round, trained, bids, guidance))
    metrics += [guide.evaluate(assignment(rounds))] if guide else []
    return Rehearsal(
        weights=_copied(task.model.tensors),
        outcomes={name: [verdict.outcome(name) for verdict in verdicts] for name in sites},
        reputation={
            name: pbftnet_chain.reputation_of(verdict.scores[name] / ONE for verdict in verdicts)
            for name in sites
        },
        verdicts=verdicts,
        metrics=metrics,
    )


def _fit_reference(guide: Learner, assignment: Assignment) -> Tensors | None:
    """A publisher's `guide` may fail too, and no round waits for it."""
    try:
        return _copied(guide.fit(assignment))
    except Exception:
        log.exception("round %d goes on with no reference", assignment.round)
        return None


def _copied(weights: Tensors) -> Tensors:
    """Learners may share one module, and return views of it."""
    return {name: np.array(values) for name, values in weights.items()}


def _for_each(learners: Mapping[str, object], given: Mapping[str, int], of: str) -> dict[str, int]:
    if missing := [name for name in learners if name not in given]:
        raise pbftnet.ConfigError(f"`{of}` lacks {missing[0]!r}; give a number for each learner.")
    return {name: _positive(given[name], f"{of}[{name!r}]") for name in learners}


def _positive(value: Any, name: str) -> int:
    if not (
        isinstance(value, int | float | np.integer | np.floating) and value >= 1 and value % 1 == 0
    ):
        raise pbftnet.ConfigError(f"{name} must be a whole number from 1, not {value!r}.")
    return int(value)
