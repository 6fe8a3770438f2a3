"""Reading a TOML file that a person wrote into a pydantic model, with one-line errors."""

import difflib
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from pbftnet.errors import ConfigError

MAX_TOML_BYTES = 4 * 1024 * 1024


def read_toml[Model: BaseModel](path: str | os.PathLike[str], model: type[Model]) -> Model:
    """Give the model `extra="forbid"`, and a misspelt key is refused with the nearest valid one."""
    return validate_table(parse_toml(path), model, source=str(path))


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_TOML_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_TOML_BYTES >> 20} MiB, the limit.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def parse_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from error


def validate_table[Model: BaseModel](
    table: Mapping[str, Any], model: type[Model], *, source: str
) -> Model:
    """`source` names where the table came from, for the error."""
    try:
        return model.model_validate(table)
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the misspelling is the cause.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise ConfigError(f"{source}: {_describe(problem, model)}") from None


def _describe(problem: Mapping[str, Any], model: type[BaseModel]) -> str:
    location = problem["loc"]
    place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in location).lstrip(".")
    if problem["type"] == "missing":
        return f"{place} is missing. Add it."
    if problem["type"] == "extra_forbidden":
        valid = sorted(set(_keys_at(model, [p for p in location[:-1] if isinstance(p, str)])))
        nearest = difflib.get_close_matches(str(location[-1]).lower(), valid, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Valid here: {', '.join(valid)}."
        return f"{place} is not a setting. {hint}"
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{place}: {reason}." if place else f"{reason}."


def _keys_at(annotation: Any, tables: list[str]) -> Iterator[str]:
    """The keys that are valid inside the nested `tables` of a value of this type."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        for argument in get_args(annotation):
            yield from _keys_at(argument, tables)
        return
    fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
    if tables and tables[0] in fields:
        yield from _keys_at(fields[tables[0]].annotation, tables[1:])
    else:
        yield from fields
