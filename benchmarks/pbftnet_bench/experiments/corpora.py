"""Text that is already installed, and two small models of it."""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn
lazy from transformers import AutoModel, AutoTokenizer

from pbftnet_learner.models.datasets import Examples

PACKAGES = ("stats", "linalg", "signal", "optimize", "sparse", "interpolate")
_CONTEXT, _ALPHABET = 8, 96
_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_SENTENCES_PER_PACKAGE, _TOKENS, _RANK = 500, 20, 4


@cache
def docstrings(package: str) -> str:
    """All the prose of one of SciPy's packages, in ASCII."""
    spec = find_spec("scipy")
    assert spec is not None and spec.origin is not None
    files = sorted((Path(spec.origin).parent / package).glob("_*.py"))
    functions = (
        node
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    )
    lines = (line for node in functions for line in (ast.get_docstring(node) or "").splitlines())
    prose = (line.strip() for line in lines if re.fullmatch(r"[A-Za-z ,.()'`-]{40,}", line.strip()))
    return " ".join(dict.fromkeys(prose))


def next_characters(text: str) -> Examples:
    """Each character, with the few before it."""
    windows = (torch.tensor(list(text.encode())) - ord(" ")).unfold(0, _CONTEXT + 1, 1)
    return Examples(windows[:, :-1], windows[:, -1])


def language_model() -> nn.Module:
    """Bengio et al.'s neural language model, over characters."""
    width = 16
    return nn.Sequential(
        nn.Embedding(_ALPHABET, width),
        nn.Flatten(),
        nn.Linear(_CONTEXT * width, 96),
        nn.LayerNorm(96),
        nn.GELU(),
        nn.Linear(96, _ALPHABET),
    )


@cache
def encoded_sentences() -> tuple[Examples, nn.Module]:
    """Sentences labelled with their package, as MiniLM's last feed-forward block gets them.

    All before that block is frozen, so it runs once. The block itself is returned too.
    """
    encoder, tokenizer = (
        AutoModel.from_pretrained(_ENCODER),
        AutoTokenizer.from_pretrained(_ENCODER),
    )
    block = encoder.encoder.layer[-1]
    states, labels = [], []
    hook = block.intermediate.register_forward_pre_hook(lambda _, x: states.append(x[0][:, 0]))
    for label, package in enumerate(PACKAGES):
        sentences = [each for each in docstrings(package).split(". ") if len(each) > 40]
        chosen = sentences[:: max(1, len(sentences) // _SENTENCES_PER_PACKAGE)]
        chosen = chosen[:_SENTENCES_PER_PACKAGE]
        tokens = tokenizer(
            chosen, padding=True, truncation=True, max_length=_TOKENS, return_tensors="pt"
        )
        with torch.no_grad():
            encoder(**tokens)
        labels += [label] * len(chosen)
    hook.remove()
    return Examples(torch.cat(states), torch.tensor(labels)), block.requires_grad_(False)


class Adapters(nn.Module):
    """LoRA on both matrices of a frozen feed-forward block, and a new head."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        # In a tuple, so that the frozen weights are no part of this module's state.
        self._frozen = tuple(
            block.get_submodule(name)
            for name in ("intermediate.dense", "output.dense", "output.LayerNorm")
        )
        wide, narrow = block.get_parameter("intermediate.dense.weight").shape
        self.up, self.down = _low_rank(narrow, wide), _low_rank(wide, narrow)
        self.head = nn.Linear(narrow, len(PACKAGES))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        up, down, norm = self._frozen
        hidden = nn.functional.gelu(up(states) + self.up(states))
        logits: torch.Tensor = self.head(norm(states + down(hidden) + self.down(hidden)))
        return logits


def _low_rank(inputs: int, outputs: int) -> nn.Module:
    second = nn.Linear(_RANK, outputs, bias=False)
    nn.init.zeros_(second.weight)
    return nn.Sequential(nn.Linear(inputs, _RANK, bias=False), second)
