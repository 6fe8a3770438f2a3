"""Finding a user's class or function from its `module:name`."""

import importlib
import pkgutil
import sys
from pathlib import Path
from typing import Any

from pbftnet.errors import ConfigError


def load_object(reference: str) -> Any:
    """The module may be installed, or be a file in the current folder."""
    module, _, name = reference.partition(":")
    module = module.removesuffix(".py")
    if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise ConfigError(f"{reference!r} is not of the form module:name, such as counter:Counter.")
    # Last on the path, so that a stray file cannot stand in for a library imported later.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    importlib.invalidate_caches()
    try:
        found = importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        raise ConfigError(f"cannot import {module} for {reference}: {error}.") from error
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except AttributeError as error:
        raise ConfigError(
            f"{getattr(found, '__file__', module)} has no {name}. Check the spelling, and that "
            "your module is not named like an installed one."
        ) from error
