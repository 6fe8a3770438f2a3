"""Reading a TOML file that a person wrote into a typed model, with one-line errors.

A model is a msgspec Struct or a pydantic model. The library's own are Structs, so that a
program that runs a node or a client need not spend the time and memory to import pydantic.
"""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args
lazy import difflib

import msgspec
lazy import pydantic

from pbftnet.errors import ConfigError
from pbftnet.files import shortage

MAX_TOML_BYTES = 4 * 1024 * 1024

_UNKNOWN, _MISSING = "extra_forbidden", "missing"
_STRUCT_ERROR = re.compile(r"(.*?)(?: - at `\$([^`]*)`)?", re.DOTALL)
_STRUCT_KEY_ERROR = re.compile(
    r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL
)


class _Problem(NamedTuple):
    table: str
    """Such as `.members[0]`."""
    key: str
    kind: str = ""
    reason: str = ""


def read_toml[Model](path: str | os.PathLike[str], model: type[Model]) -> Model:
    """If the model forbids unknown keys, a misspelt one is refused with the nearest valid one."""
    return validate_table(parse_toml(path), model, source=str(path))


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise shortage(error) or ConfigError(f"cannot read {path}: {error.strerror}.") from error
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


def validate_table[Model](table: Mapping[str, Any], model: type[Model], *, source: str) -> Model:
    """Check a table as `read_toml` does. `source` names where it came from, for the error."""
    if issubclass(model, msgspec.Struct):
        try:
            return msgspec.convert(table, model)
        except msgspec.ValidationError as error:
            problem = _struct_problem(str(error))
    else:
        try:
            return pydantic.TypeAdapter(model).validate_python(table)
        except pydantic.ValidationError as error:
            problem = _pydantic_problem(error)
    raise ConfigError(f"{source}: {_describe(problem, model)}")


def _struct_problem(text: str) -> _Problem:
    match = _STRUCT_ERROR.fullmatch(text)
    assert match is not None
    reason, table = match.groups("")
    if key := _STRUCT_KEY_ERROR.fullmatch(reason):
        return _Problem(table, key[2], _MISSING if key[1].startswith("missing") else _UNKNOWN)
    # A Struct's own check names its field as `name: reason`.
    named = re.fullmatch(r"(\w+): (.*)", reason, re.DOTALL)
    return _Problem(table, named[1], reason=named[2]) if named else _Problem(table, "", "", reason)


def _pydantic_problem(error: pydantic.ValidationError) -> _Problem:
    # A misspelt key also shows as a missing one; the misspelling is the cause.
    found = min(error.errors(), key=lambda each: each["type"] != _UNKNOWN)
    tables = list(found["loc"])
    key = str(tables.pop()) if found["type"] == _UNKNOWN else ""
    table = "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in tables)
    return _Problem(table, key, found["type"], found["msg"].removeprefix("Value error, "))


def _describe(problem: _Problem, model: type) -> str:
    place = f"{problem.table}.{problem.key}".strip(".")
    if problem.kind == _MISSING:
        return f"{place} is missing. Add it."
    if problem.kind == _UNKNOWN:
        valid = sorted(set(_keys_at(model, re.findall(r"\.(\w+)", problem.table))))
        nearest = difflib.get_close_matches(problem.key.lower(), valid, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Valid here: {', '.join(valid)}."
        return f"{place} is not a setting. {hint}"
    reason = problem.reason.rstrip(".")
    return f"{place}: {reason}." if place else f"{reason}."


def _keys_at(annotation: Any, tables: list[str]) -> Iterator[str]:
    """The keys that are valid inside the nested `tables` of a value of this type."""
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        fields = {each.encode_name: each.type for each in msgspec.structs.fields(annotation)}
    else:
        declared = getattr(annotation, "model_fields", {}).items()
        fields = {field.alias or name: field.annotation for name, field in declared}
    if not fields:
        for argument in get_args(annotation):
            yield from _keys_at(argument, tables)
    elif tables and tables[0] in fields:
        yield from _keys_at(fields[tables[0]], tables[1:])
    else:
        yield from fields
