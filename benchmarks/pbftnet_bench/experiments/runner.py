"""The paper's users in a rehearsal that can resume, and whose attackers see all updates."""

from collections.abc import Iterator, Sequence
from copy import replace
from pathlib import Path
from typing import Literal

import msgspec
import torch

import pbftnet
from pbftnet_bench.experiments.attacks import Attack, Knowledge, load_attack
from pbftnet_bench.experiments.baselines import Blind, load_rule
from pbftnet_bench.experiments.cohort import flatten, train_in_turn, train_mlps_together, unflatten
from pbftnet_bench.experiments.results import Round, Settings
from pbftnet_bench.experiments.roster import User, hold_out, roster, seed_for, split
from pbftnet_learner.formats.container import Tensors
from pbftnet_learner.formats.model import Model, read_model
from pbftnet_learner.formats.update import encode_changes
from pbftnet_learner.models import build_model, set_weights
from pbftnet_learner.models.datasets import Dataset, Examples, load_dataset
from pbftnet_learner.models.sgd import Recipe, accuracy
from pbftnet_learner.rehearsal import LocalTask
from pbftnet_learner.selection import Offer
from pbftnet_learner.verdict import ONE, Terms
from pbftnet_learner.weights import encode_weights


class Progress(msgspec.Struct):
    """All that a run needs in order to go on."""

    settings: Settings
    model: bytes
    previous_model: bytes
    rule_state: bytes = b""
    rounds: list[Round] = msgspec.field(default_factory=list)
    format: Literal[1, 2] = 2

    def save(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            pbftnet.write_atomically(path, msgspec.msgpack.encode(self), mode=0o644, replace=True)
        except OSError as error:
            raise pbftnet.ConfigError(f"cannot save progress to {path}: {error}") from error

    @staticmethod
    def load(path: Path) -> Progress:
        try:
            saved = msgspec.msgpack.decode(path.read_bytes(), type=Progress)
        except (OSError, msgspec.DecodeError) as error:
            raise pbftnet.ConfigError(f"cannot resume from {path}: {error}") from error
        if saved.format == 1 and saved.settings.rule == "robust":
            raise pbftnet.ConfigError(
                f"{path} holds a run of an earlier version of `robust`; choose another folder"
            )
        return saved


def prepare_dataset(settings: Settings) -> Dataset:
    dataset = load_dataset(settings.dataset)
    if settings.downsample == 1:
        return dataset
    if len(dataset.shape) != 3 or min(dataset.shape[1:]) < settings.downsample:
        raise pbftnet.ConfigError(f"cannot downsample inputs of the shape {dataset.shape}")
    train, test = (
        Examples(torch.nn.functional.avg_pool2d(part.features(), settings.downsample), part.labels)
        for part in (dataset.train, dataset.test)
    )
    return Dataset(train, test, dataset.classes)


class Experiment:
    def __init__(self, settings: Settings, dataset: Dataset | None = None) -> None:
        self._settings = settings
        self._attack = load_attack(settings.attack)
        self._users = roster(settings.users, settings.attackers)
        self._attackers = [u for u in self._users if u.attacker_type and self._attack != Attack()]
        names = [user.name for user in self._attackers]
        self._rule = load_rule(settings.rule, settings.seed, names, settings.attackers)
        dataset = dataset or prepare_dataset(settings)
        self._test = dataset.test
        self._validation, train = hold_out(dataset.train, settings.reference, settings.seed)
        shares = split(train, settings.users, settings.seed, settings.dirichlet)
        self._shares = dict(zip(self._users, shares, strict=True))
        sizes = {user.name: len(share) for user, share in self._shares.items()}
        self._terms = Terms(settings.budget, trainers=sizes if settings.listed else {})
        if spoil := self._attack.spoil:
            for user in self._attackers:
                self._shares[user] = spoil(self._shares[user], user, dataset.classes, settings.seed)
        self._module = build_model(settings.model, dataset.shape, dataset.classes, settings.seed)
        model = encode_weights(self._module)
        self.progress = Progress(settings, model, model)

    def run(self, rounds: int, checkpoint: Path | None = None) -> Iterator[Round]:
        """Yield rounds 1 to `rounds`, starting with those that `checkpoint` already holds."""
        if checkpoint and checkpoint.exists():
            saved = Progress.load(checkpoint)
            if saved.settings != self._settings:
                raise pbftnet.ConfigError(
                    f"{checkpoint} holds a run with other settings; choose another folder"
                )
            self.progress = saved
        yield from self.progress.rounds[:rounds]
        while len(self.progress.rounds) < rounds:
            self._play(len(self.progress.rounds) + 1)
            if checkpoint:
                self.progress.save(checkpoint)
            yield self.progress.rounds[-1]

    def _play(self, round: int) -> None:
        progress = self.progress
        task = LocalTask(
            self._rule, self._terms, progress.model, progress.rule_state, encode_changes
        )
        base = task.model
        changes = self._train(base, self._uploaders(round), round)
        attacked = self._forge(base, changes, round)
        verdict = task.settle(
            round,
            {user.name: unflatten(base, change) for user, change in changes.items()},
            {user.name: user.bid for user in changes},
            self._reference(base, round),
        )
        progress.previous_model = progress.model
        progress.model, progress.rule_state = task.model_file, task.state
        set_weights(self._module, task.model.tensors)
        progress.rounds.append(Round(verdict, attacked, accuracy(self._module, self._test)))

    def _uploaders(self, round: int) -> Sequence[User]:
        """Everyone, unless neither the rule nor the attack would look at the losers' updates."""
        if not isinstance(self._rule, Blind) or self._attack.forge:
            return self._users
        offers = [Offer(user.name, user.bid, ONE) for user in self._users]
        winners = self._rule.select(offers, self._settings.budget, round)
        return [user for user in self._users if user.name in winners] or self._users

    def _train(self, base: Model, users: Sequence[User], round: int) -> dict[User, torch.Tensor]:
        shares = [self._shares[user] for user in users]
        seeds = [seed_for("train", self._settings.seed, round, user.number) for user in users]
        rows = self._fit(base, shares, self._settings.recipe, seeds)
        return dict(zip(users, rows, strict=True))

    def _reference(self, base: Model, round: int) -> Tensors | None:
        if not len(self._validation):
            return None
        recipe = replace(self._settings.recipe, steps=10, batch_size=len(self._validation))
        seed = seed_for("reference", self._settings.seed, round)
        return unflatten(base, self._fit(base, [self._validation], recipe, [seed])[0])

    def _fit(
        self, base: Model, shares: Sequence[Examples], recipe: Recipe, seeds: Sequence[int]
    ) -> torch.Tensor:
        if self._settings.model == "mlp":
            return train_mlps_together(base, shares, recipe, seeds)
        return train_in_turn(self._module, base, shares, recipe, seeds)

    def _forge(self, base: Model, changes: dict[User, torch.Tensor], round: int) -> list[str]:
        """Put the attackers' forgeries into `changes`, and name those who attacked."""
        if (forge := self._attack.forge) is None:
            return [user.name for user in self._attackers if user in changes]
        size = sum(base.tensors[name].size for name in base.parameters)
        honest = torch.stack([changes[u][:size] for u in self._users if u not in self._attackers])
        previous = read_model(self.progress.previous_model)
        last_aggregate = (flatten(base, base.tensors) - flatten(base, previous.tensors))[:size]
        attacked = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_for("forge", self._settings.seed, round))
            for rank, user in enumerate(self._attackers):
                own = changes[user][:size]
                forged = forge(Knowledge(rank, round, own, honest, last_aggregate))
                if not torch.equal(forged, own):
                    attacked.append(user.name)
                    own.copy_(forged)
        return attacked
