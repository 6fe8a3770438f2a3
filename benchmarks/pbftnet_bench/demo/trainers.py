"""The paper's 20 users and a publisher's validation data. Only this side knows who attacks."""

from copy import deepcopy
from pathlib import Path
from statistics import fmean

import torch

from pbftnet_bench.demo.deployment import LocalTrainer
from pbftnet_bench.experiments.attacks import paper_data
from pbftnet_bench.experiments.plots import plot_runs
from pbftnet_bench.experiments.results import Round, summarize
from pbftnet_bench.experiments.roster import BUDGET, ROSTER, split
from pbftnet_chain import reputation_of
from pbftnet_learner.models import build_model, set_weights
from pbftnet_learner.models.datasets import load_dataset
from pbftnet_learner.models.sgd import Recipe, accuracy
from pbftnet_learner.trainer.classifier import Classifier
from pbftnet_learner.verdict import ONE, Verdict
from pbftnet_learner.weights import encode_weights, read_base

_VALIDATION_EXAMPLES = 300


class DemoTrainers:
    budget = BUDGET

    def __init__(self, dataset: str, model: str, seed: int) -> None:
        data = load_dataset(dataset)
        self._test = data.test
        self._module = module = build_model(model, data.shape, data.classes, seed)
        self.weights = encode_weights(module)
        recipe = Recipe()
        # Users train side by side. That scales better than threads within a step, which spin
        # on a busy machine, and the result does not depend on the number of cores.
        torch.set_num_threads(1)
        # The first optimizer imports much of torch, which several threads must not do at once.
        torch.optim.SGD(module.parameters())
        order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(seed))
        held = min(_VALIDATION_EXAMPLES, len(order) // 5)
        validation, shared = data.train[order[:held]], data.train[order[held:]]
        full_batch = Recipe(batch_size=max(held, 1))
        self.reference = Classifier(deepcopy(module), validation, full_batch, seed)
        self.trainers = [
            LocalTrainer(
                user.name,
                Classifier(
                    deepcopy(module),
                    paper_data(share, user, data.classes, seed),
                    recipe,
                    (seed, user.number),
                ),
                user.bid,
            )
            for user, share in zip(ROSTER, split(shared, len(ROSTER), seed, None), strict=True)
        ]
        self._types = {
            trainer.key.address: user.attacker_type
            for trainer, user in zip(self.trainers, ROSTER, strict=True)
        }
        self.attackers = [address for address, type in self._types.items() if type]
        self.honest = [address for address, type in self._types.items() if not type]
        self.rounds: list[Round] = []

    def review(self, verdict: Verdict, model: bytes) -> Round:
        """Take in a settled round, and test the model that it made."""
        set_weights(self._module, read_base(model).tensors)
        attacked = [address for address in self.attackers if address in verdict.scores]
        self.rounds.append(Round(verdict, attacked, accuracy(self._module, self._test)))
        return self.rounds[-1]

    def reputation(self, addresses: list[str]) -> float:
        """The mean of what the rounds so far give these trainers."""
        verdicts = [round.verdict for round in self.rounds]
        return fmean(
            reputation_of(verdict.scores.get(address, 0) / ONE for verdict in verdicts)
            for address in addresses
        )

    def rates(self) -> dict[str, float]:
        return summarize(self.rounds)

    def plot(self, rule: str, path: Path) -> None:
        plot_runs({rule: self.rounds}, path, types=self._types)
