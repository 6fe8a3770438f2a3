"""Stands for private text: first lines of the docstrings in Python's own library, by topic."""

import importlib
import inspect
import random

MODULES = {
    "files": ["gzip", "pathlib", "posixpath", "shutil", "tarfile", "tempfile", "zipfile"],
    "network": ["ftplib", "http.client", "imaplib", "poplib", "smtplib", "socket", "ssl"],
    "numbers": ["cmath", "decimal", "fractions", "math", "random", "statistics"],
}
CLASSES = list(MODULES)
SHARES = {
    "alice": slice(0, 40),
    "bob": slice(40, 55),
    "carol": slice(55, 60),
    "publisher": slice(60, 90),
}


def first_lines(name: str) -> set[str]:
    public = [
        each for key, each in vars(importlib.import_module(name)).items() if not key.startswith("_")
    ]
    own = [each for each in public if name in str(getattr(each, "__module__", ""))]
    methods = [method for each in own if inspect.isclass(each) for method in vars(each).values()]
    texts = [each.__doc__ for each in own + methods if inspect.isroutine(each) and each.__doc__]
    return {text.strip().splitlines()[0] for text in texts}


def examples(owner: str) -> list[tuple[str, int]]:
    """One owner's share of 90 sentences from each topic, with their classes."""
    chosen = []
    for label, names in enumerate(MODULES.values()):
        lines = sorted(set().union(*map(first_lines, names)))
        chosen += [(line, label) for line in random.Random(0).sample(lines, 90)[SHARES[owner]]]
    return chosen
