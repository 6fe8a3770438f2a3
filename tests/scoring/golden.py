"""Golden rounds: the made-up tasks whose digests, in golden.json, pin the rules' bits.

`python -m tests.scoring.golden` prints the digests. After a deliberate change, raise the rule's
`version`, and add `--write`. That also looks for seeds that give every reason and notice every
threshold.
"""

import hashlib
import json
import sys
from functools import cache
from pathlib import Path
from unittest.mock import patch

from pbftnet_learner.rules import RULES
from pbftnet_learner.rules.robust import thresholds
from tests.scoring.world import play

FILE = Path(__file__).with_suffix(".json")
THRESHOLDS = [name for name in vars(thresholds) if name.isupper()]
REASONS = [
    "it changes no parameter",
    "it duplicates",
    "it repeats its author's",
    "it repeats the last update of",
    "it works against",
    "it asks for more",
    "it reverses",
    "it disagrees",
    "its layers contradict",
    "it looks like noise",
    "its buffers move",
    "times as long",
    "it does not help",
    "it is too short",
    "that adds little",
    "take turns",
    "on probation",
    "reference: no mix",
    "reference: it works against",
]
_SEEDS = range(400)


def digest(seed, rule="robust"):
    return hashlib.sha256(b"".join(data for _, data in play(seed, rule))).hexdigest()[:16]


def digests(seeds):
    """By each rule's name and version."""
    found = {}
    for name, rule in RULES.items():
        chosen = seeds if name == "robust" else _SEEDS[:3]
        found[f"{name} {rule.version}"] = {str(seed): digest(seed, name) for seed in chosen}
    return found


@cache
def _as_it_is(seed):
    said = [
        reason
        for verdict, _ in play(seed)
        for reason in (
            *verdict.flags.values(),
            *verdict.passed_over.values(),
            f"reference: {verdict.reference}",
        )
    ]
    return digest(seed), "\n".join(said)


def noticed(names, seed):
    """Those of these thresholds that change the task's bits when a fifth lower, or higher."""
    return {*_noticed(names, seed, -1), *_noticed(names, seed, 1)}


def _noticed(names, seed, sign):
    """Most tasks notice few, so they are nudged together and then by halves."""
    if not names:
        return []
    before, _ = _as_it_is(seed)
    values = {name: getattr(thresholds, name) for name in names}
    nudged = {name: type(v)(v + sign * _fifth(v)) for name, v in values.items()}
    with patch.multiple(thresholds, **nudged):
        if digest(seed) == before:
            return []
    if (half := len(names) // 2) == 0:
        return names
    return _noticed(names[:half], seed, sign) + _noticed(names[half:], seed, sign)


def _fifth(value):
    return max(1, value // 5) if isinstance(value, int) else value / 5


def given(reasons, seed):
    """Those of these reasons that the task's verdicts give."""
    return {reason for reason in reasons if reason in _as_it_is(seed)[1]}


def read():
    return json.loads(FILE.read_text())


def seeds_of(golden):
    return sorted({*golden["reasons"].values(), *golden["thresholds"].values()})


def write():
    before, golden = read(), {}
    for kind, names, shown in (("reasons", REASONS, given), ("thresholds", THRESHOLDS, noticed)):
        found = {n: seed for n, seed in before[kind].items() if n in names and shown([n], seed)}
        for seed in _SEEDS:
            if missing := [name for name in names if name not in found]:
                found |= dict.fromkeys(shown(missing, seed), seed)
        golden[kind] = {name: found[name] for name in names if name in found}
        if missing := [name for name in names if name not in found]:
            print(f"no seed shows {missing}; add a cheat to world.py that does", file=sys.stderr)
    FILE.write_text(json.dumps(golden | {"digests": digests(seeds_of(golden))}, indent=1) + "\n")


if __name__ == "__main__":
    if "--write" in sys.argv:
        write()
    print(json.dumps([digests(seeds_of(read())), "torch" in sys.modules]))
