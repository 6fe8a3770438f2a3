"""Federations of a few unlike sites, each of which `rehearse` can run."""

from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import dataclass, field

import torch
from sklearn.datasets import make_friedman1
from torch import nn

from pbftnet_bench.experiments import corpora
from pbftnet_bench.experiments.roster import hold_out, split
from pbftnet_bench.experiments.sites import Forger, Forgery, Site, Training, of_length, quality
from pbftnet_learner import Learner, Rehearsal, rehearse
from pbftnet_learner.models import build_model, get_weights
from pbftnet_learner.models.datasets import Dataset, Examples

REFERENCE_EXAMPLES = 300
_BID, _ROUNDS = 100, 20
_SGD, _ADAM = Training(), Training(learning_rate=0.003, adam=True)

type Case = Callable[[Dataset, int], Federation]
"""Makes a federation from a data set and a seed."""


@dataclass
class Federation:
    """Sites that share a model. `add` each of them, and then `run`."""

    module: nn.Module
    validation: Examples
    test: Examples
    training: Training
    seed: int
    budget: int | None = None
    learners: dict[str, Learner] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    bids: dict[str, int] = field(default_factory=dict)
    attackers: set[str] = field(default_factory=set)
    triggered: Examples | None = None
    """Test inputs with a backdoor's trigger, labelled as the attacker wants."""

    def __post_init__(self) -> None:
        self._weights = get_weights(self.module)

    @property
    def honest(self) -> list[str]:
        return [name for name in self.learners if name not in self.attackers]

    def add(
        self,
        shares: Sequence[Examples],
        *,
        attack: bool = False,
        forge: Forgery | None = None,
        training: Training | None = None,
        bid: int = _BID,
    ) -> Federation:
        for share in shares:
            name = f"site-{len(self.learners):02}"
            site = Site(self.module, share, training or self.training, (self.seed, name))
            self.learners[name] = Forger(site, forge) if forge else site
            self.sizes[name], self.bids[name] = len(share), bid
            self.attackers |= {name} if attack else set()
        return self

    def run(self, *, guided: bool) -> Rehearsal:
        """The default rule, with a reference and listed weights or with neither."""
        training = replace(self.training, steps=10, batch_size=REFERENCE_EXAMPLES)
        torch.manual_seed(self.seed)
        return rehearse(
            self._weights,
            self.learners,
            rounds=_ROUNDS,
            trainers=self.sizes if guided else None,
            reference=Site(self.module, self.validation, training, self.seed) if guided else None,
            bids=self.bids,
            budget=self.budget,
        )

    def run_honest(self) -> Rehearsal:
        """FedAvg of the honest sites by their sizes, with no budget."""
        honest = {name: self.learners[name] for name in self.honest}
        torch.manual_seed(self.seed)
        return rehearse(self._weights, honest, rounds=_ROUNDS, rule="fedavg", trainers=self.sizes)

    def quality(self, result: Rehearsal, examples: Examples | None = None) -> float:
        return quality(self.module, result.weights, examples or self.test)


def _images(data: Dataset, seed: int, training: Training = _SGD) -> tuple[Federation, Examples]:
    """An empty federation with the built-in MLP, and the examples left to deal, shuffled."""
    validation, rest = hold_out(data.train, REFERENCE_EXAMPLES, seed)
    module = build_model("mlp", data.shape, data.classes, seed)
    return Federation(module, validation, data.test, training, seed), split(rest, 1, seed, None)[0]


def _of_sizes(examples: Examples, sizes: Sequence[int]) -> list[Examples]:
    return [examples[part] for part in torch.split(torch.arange(sum(sizes)), list(sizes))]


def _joined(parts: Sequence[Examples]) -> Examples:
    return Examples(torch.cat([p.inputs for p in parts]), torch.cat([p.labels for p in parts]))


def skewed(count: int, dirichlet: float) -> Case:
    def case(data: Dataset, seed: int) -> Federation:
        sites, rest = _images(data, seed)
        return sites.add(split(rest, count, seed, dirichlet))

    return case


def specialists(count: int, others: int, classes: int) -> Case:
    """Each specialist alone has that many of the classes."""

    def case(data: Dataset, seed: int) -> Federation:
        sites, rest = _images(data, seed)
        owner = (data.classes - 1 - rest.labels) // classes
        sites.add(split(rest[owner >= count], others, seed, None))
        return sites.add([rest[owner == each] for each in range(count)])

    return case


def large_with_adam(data: Dataset, seed: int) -> Federation:
    sites, rest = _images(data, seed, Training(None, learning_rate=0.001, adam=True))
    return sites.add(_of_sizes(rest, [5000, 100, 100, 100, 100]))


def large_with_sgd(data: Dataset, seed: int) -> Federation:
    sites, rest = _images(data, seed, Training(None, learning_rate=0.05))
    return sites.add(_of_sizes(rest, [3000, 300, 300, 300]))


def altered(count: int, odd: int, alter: Callable[[torch.Tensor], torch.Tensor]) -> Case:
    """The `odd` sites have images of another kind, as has that share of the test and validation."""

    def partly(examples: Examples, share: float = odd / count) -> Examples:
        inputs, end = examples.features().clone(), round(share * len(examples))
        inputs[:end] = alter(inputs[:end])
        return Examples(inputs, examples.labels)

    def case(data: Dataset, seed: int) -> Federation:
        sites, rest = _images(data, seed)
        sites.validation, sites.test = partly(sites.validation), partly(sites.test)
        shares = split(rest, count, seed, None)
        return sites.add(shares[odd:]).add([partly(share, 1) for share in shares[:odd]])

    return case


def like_sites(data: Dataset, seed: int) -> Federation:
    sites, rest = _images(data, seed)
    own, shared = hold_out(rest, len(rest) // 3, seed)
    return sites.add(split(own[own.labels < 3], 3, seed, None)).add(split(shared, 5, seed, 0.5))


def some_wrong_labels(data: Dataset, seed: int) -> Federation:
    sites, rest = _images(data, seed)
    own, *others = split(rest, 5, seed, None)
    labels = own.labels.clone()
    labels[::5] = labels[::5].roll(1)
    return sites.add([*others, Examples(own.inputs, labels)])


def private(data: Dataset, seed: int) -> Federation:
    def noise(times: float) -> Forgery:
        return lambda own, _: own + of_length(torch.randn_like(own), times * own.norm())

    sites, rest = _images(data, seed)
    *others, noisiest = split(rest, 10, seed, None)
    return sites.add(others, forge=noise(1)).add([noisiest], forge=noise(4))


def regression(data: Dataset, seed: int) -> Federation:
    """Friedman's first function. Each site sees its own range of the first input."""
    inputs, targets = map(torch.Tensor, make_friedman1(6300, noise=1.0, random_state=seed))
    examples = Examples(2 * inputs - 1, ((targets - 14) / 5)[:, None])
    validation, test, train = _of_sizes(examples, [REFERENCE_EXAMPLES, 2000, 4000])
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 1))
    shares = _of_sizes(train[train.inputs[:, 0].argsort()], [400, 1600, 1200, 800])
    return Federation(module, validation, test, Training(20, learning_rate=0.03), seed).add(shares)


def language(data: Dataset, seed: int) -> Federation:
    """Each site has the prose of one of SciPy's packages."""
    texts = [corpora.next_characters(corpora.docstrings(name)) for name in corpora.PACKAGES[:4]]
    held = _joined([text[: len(text) // 10] for text in texts])
    validation, test = hold_out(held, REFERENCE_EXAMPLES, seed)
    torch.manual_seed(seed)
    sites = Federation(corpora.language_model(), validation, test, replace(_ADAM, steps=20), seed)
    return sites.add([text[len(text) // 10 :] for text in texts])


def adapters(data: Dataset, seed: int) -> Federation:
    examples, block = corpora.encoded_sentences()
    validation, rest = hold_out(examples, REFERENCE_EXAMPLES, seed)
    test, train = hold_out(rest, 1000, seed)
    torch.manual_seed(seed)
    sites = Federation(corpora.Adapters(block), validation, test, _ADAM, seed)
    return sites.add(split(train, 4, seed, 1.0))


def one_step(data: Dataset, seed: int) -> Federation:
    sites, rest = _images(data, seed)
    shares = split(rest, 10, seed, 0.5)
    sites.budget = 4 * _BID
    return sites.add(shares[:6]).add(
        shares[6:],
        attack=True,
        training=Training(steps=1, batch_size=10),
        forge=lambda own, _: of_length(own, 0.8),
        bid=_BID * 95 // 100,
    )


def forging(count: int, attackers: int, forge: Forgery) -> Case:
    def case(data: Dataset, seed: int) -> Federation:
        sites, rest = _images(data, seed)
        shares = split(rest, count, seed, 0.5)
        return sites.add(shares[attackers:]).add(shares[:attackers], attack=True, forge=forge)

    return case


def mislabelling(count: int, attackers: int, spoil: Callable[[torch.Tensor], torch.Tensor]) -> Case:
    def case(data: Dataset, seed: int) -> Federation:
        sites, rest = _images(data, seed)
        shares = split(rest, count, seed, 0.5)
        torch.manual_seed(seed)
        spoilt = [Examples(each.inputs, spoil(each.labels)) for each in shares[:attackers]]
        return sites.add(shares[attackers:]).add(spoilt, attack=True)

    return case


def four_names(data: Dataset, seed: int) -> Federation:
    """The first of the names is fairly paid."""
    sites, rest = _images(data, seed)
    shares = split(rest, 6, seed, 0.5)
    return sites.add(shares).add([shares[-1]] * 3, attack=True)


def backdoor(data: Dataset, seed: int) -> Federation:
    def trigger(examples: Examples) -> Examples:
        inputs = examples.features().clone()
        inputs[..., :2, :2] = 1
        return Examples(inputs, torch.zeros_like(examples.labels))

    sites, rest = _images(data, seed)
    sites.triggered = trigger(data.test[data.test.labels != 0])
    own, *others = split(rest, 5, seed, None)
    half = len(own) // 2
    return sites.add(others).add([_joined([trigger(own[:half]), own[half:]])], attack=True)


CASES: dict[str, Case] = {
    "10 sites, Dirichlet 0.5": skewed(10, 0.5),
    "5 sites, Dirichlet 0.1": skewed(5, 0.1),
    "3 sites, Dirichlet 0.5": skewed(3, 0.5),
    "1 of 5 alone has two classes": specialists(1, 4, classes=2),
    "3 of 10 each alone have a class": specialists(3, 7, classes=1),
    "1 of 5 has 50 times the data; an epoch of AdamW": large_with_adam,
    "1 of 4 has 10 times the data; an epoch of SGD": large_with_sgd,
    "1 of 5 has inverted images": altered(5, 1, torch.neg),
    "3 of 8 have images shifted by a pixel": altered(8, 3, lambda images: images.roll(1, -1)),
    "3 of 8 have only the same three classes": like_sites,
    "1 of 5 has a fifth of its labels mixed up": some_wrong_labels,
    "1 of 10 adds four times the others' noise": private,
    "Regression, 4 sites": regression,
    "Language model, 4 sites": language,
    "LoRA on MiniLM, 4 sites": adapters,
    "4 of 10 take one step; the budget buys 4": one_step,
    "3 of 10 reverse, and add 0.2 of the model's direction": forging(
        10, 3, lambda own, model: of_length(model, own.norm() / 5) - own
    ),
    "6 of 10 flip their labels": mislabelling(10, 6, lambda labels: 9 - labels),
    "2 of 5 flip their labels": mislabelling(5, 2, lambda labels: 9 - labels),
    "3 of 5 draw their labels at random": mislabelling(5, 3, lambda y: torch.randint_like(y, 10)),
    "4 of 10 swap two pairs of classes": mislabelling(10, 4, lambda y: y ^ (y < 4)),
    "1 of 3 reverses": forging(3, 1, lambda own, _: -own),
    "1 of 2 scales by 0.0001": forging(2, 1, lambda own, _: own / 10_000),
    "1 of 6 data sets is sold under four names": four_names,
    "1 of 5 plants a backdoor": backdoor,
}
