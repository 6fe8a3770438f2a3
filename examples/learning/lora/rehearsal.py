"""The task in one process, before any money is spent."""

from adapters import alice, bob, carol, validation
from safetensors.torch import load_file

from pbftnet_learner import rehearse

result = rehearse(
    load_file("adapters.safetensors"),
    {"alice": alice, "bob": bob, "carol": carol},
    rounds=3,
    trainers={"alice": 120, "bob": 45, "carol": 15},
    reference=validation,
)
print(*result.metrics, sep="\n")
for name, outcomes in result.outcomes.items():
    print(name, *outcomes, sep="\n  ")
