"""The paper's 20 users learning together, with the committee's own files, verdicts and models."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec
import torch

import pbftnet
from pbftnet_bench.experiments.attacks import Attack, Knowledge, load_attack
from pbftnet_bench.experiments.baselines import Blind, load_rule
from pbftnet_bench.experiments.cohort import flatten, train_in_turn, train_mlps_together, unflatten
from pbftnet_bench.experiments.results import Round, Settings
from pbftnet_bench.experiments.roster import ROSTER, User, seed_for, split
from pbftnet_learner.formats.container import BadFile
from pbftnet_learner.formats.model import Model, read_model
from pbftnet_learner.formats.update import encode_changes, read_update
from pbftnet_learner.models import build_model, set_weights
from pbftnet_learner.models.datasets import Dataset, Examples, load_dataset
from pbftnet_learner.models.sgd import accuracy
from pbftnet_learner.selection import Offer
from pbftnet_learner.verdict import ONE, Terms, next_model, reach_verdict
from pbftnet_learner.weights import encode_weights

_TASK = "experiment"


class Progress(msgspec.Struct):
    """All that a run needs in order to go on."""

    settings: Settings
    model: bytes
    previous_model: bytes
    rule_state: bytes = b""
    rounds: list[Round] = msgspec.field(default_factory=list)
    format: Literal[1] = 1

    def save(self, path: Path) -> None:
        draft = path.with_name(path.name + ".part")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(msgspec.msgpack.encode(self))
            draft.replace(path)
        except OSError as error:
            raise pbftnet.ConfigError(f"cannot save progress to {path}: {error}") from error

    @staticmethod
    def load(path: Path) -> Progress:
        try:
            return msgspec.msgpack.decode(path.read_bytes(), type=Progress)
        except (OSError, msgspec.DecodeError) as error:
            raise pbftnet.ConfigError(f"cannot resume from {path}: {error}") from error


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
        self._attackers = [u for u in ROSTER if u.attacker_type and self._attack != Attack()]
        self._rule = load_rule(settings.rule, settings.seed, [u.name for u in self._attackers])
        dataset = dataset or prepare_dataset(settings)
        self._test = dataset.test
        shares = split(dataset.train, len(ROSTER), settings.seed, settings.dirichlet)
        self._shares = dict(zip(ROSTER, shares, strict=True))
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
        base = read_model(progress.model)
        users = self._uploaders(round)
        changes = self._train(base, users, round)
        attacked = self._forge(base, changes, round)
        updates, refused = {}, {}
        for user, change in changes.items():
            name = user.name
            try:
                file = encode_changes(
                    base, unflatten(base, change), author=name, task=_TASK, round=round
                )
                updates[name] = read_update(file, base, author=name, task=_TASK, round=round)
            except BadFile as reason:
                refused[name] = str(reason)
        verdict, progress.rule_state = reach_verdict(
            rule=self._rule,
            terms=Terms(self._settings.budget),
            round=round,
            base=base,
            updates=updates,
            refused=refused,
            bids={user.name: user.bid for user in users},
            reputations={},
            state=progress.rule_state,
        )
        progress.previous_model = progress.model
        progress.model = next_model(rule=self._rule, base=base, updates=updates, verdict=verdict)
        set_weights(self._module, read_model(progress.model).tensors)
        progress.rounds.append(Round(verdict, attacked, accuracy(self._module, self._test)))

    def _uploaders(self, round: int) -> Sequence[User]:
        """Everyone, unless neither the rule nor the attack would look at the losers' updates."""
        if not isinstance(self._rule, Blind) or self._attack.forge:
            return ROSTER
        offers = [Offer(user.name, user.bid, ONE) for user in ROSTER]
        winners = self._rule.select(offers, self._settings.budget, round)
        return [user for user in ROSTER if user.name in winners] or ROSTER

    def _train(self, base: Model, users: Sequence[User], round: int) -> dict[User, torch.Tensor]:
        shares, recipe = [self._shares[user] for user in users], self._settings.recipe
        seeds = [seed_for("train", self._settings.seed, round, user.number) for user in users]
        if self._settings.model == "mlp":
            rows = train_mlps_together(base, shares, recipe, seeds)
        else:
            rows = train_in_turn(self._module, base, shares, recipe, seeds)
        return dict(zip(users, rows, strict=True))

    def _forge(self, base: Model, changes: dict[User, torch.Tensor], round: int) -> list[str]:
        """Put the attackers' forgeries into `changes`, and name those who attacked."""
        if (forge := self._attack.forge) is None:
            return [user.name for user in self._attackers if user in changes]
        size = sum(base.tensors[name].size for name in base.parameters)
        honest = torch.stack([changes[u][:size] for u in ROSTER if u not in self._attackers])
        previous = read_model(self.progress.previous_model)
        last_aggregate = (flatten(base, base.tensors) - flatten(base, previous.tensors))[:size]
        attacked = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_for("forge", self._settings.seed, round))
            for user in self._attackers:
                own = changes[user][:size]
                forged = forge(Knowledge(user, round, own, honest, last_aggregate))
                if not torch.equal(forged, own):
                    attacked.append(user.name)
                    own.copy_(forged)
        return attacked
