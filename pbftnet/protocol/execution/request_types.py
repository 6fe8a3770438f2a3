"""Requests as an application's own records: dataclasses, msgspec structs and pydantic models.

A record travels as a dict of its fields. A refusal is replicated, so its text is made here from
the annotations and the request's keys, and never quotes a library.
"""

import annotationlib
import dataclasses
import inspect
import sys
import typing
from collections import abc
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypeAliasType, get_args, get_origin
from uuid import UUID

import msgspec
lazy import pydantic

from pbftnet.errors import Refused
from pbftnet.protocol.wire.extensions import encode_extension
from pbftnet.protocol.wire.values import new_encoder

type Convert = Callable[[Any], Any]

_SCALARS = (bytes, Decimal, datetime, date, UUID)
_SEQUENCES = (list, set, frozenset, abc.Sequence, abc.MutableSequence, abc.Collection)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_LONGEST_QUOTED_KEY = 40


class _Misfit(Exception):
    """`path` grows, from the inside out, as this passes up through the containers."""

    def __init__(self, reason: str, *path: Any, is_tag: bool = False) -> None:
        self.reason = reason
        self.path = list(path)
        self.is_tag = is_tag
        """A constant did not match, so this is probably another member of a union."""

    def detached(self) -> _Misfit:
        """A copy with no traceback. A frame that kept its own would keep the request in a cycle."""
        return _Misfit(self.reason, *self.path, is_tag=self.is_tag)


class _Field(NamedTuple):
    name: str
    annotation: Any
    is_required: bool


def converter(method: Callable[..., Any]) -> Convert | None:
    """What makes a request into the type that annotates `method`'s first parameter.

    It raises `Refused` for one that does not fit. None if that annotation holds no record type,
    for then requests are passed as they are.
    """
    annotation = _request_annotation(method)
    if not _holds_record(annotation):
        return None
    build = _builder(annotation)

    def convert(request: Any) -> Any:
        try:
            return build(request)
        except _Misfit as misfit:
            place = "".join(map(_step, reversed(misfit.path)))
            raise Refused(f"request{place} {misfit.reason}") from None

    return convert


def new_request_encoder() -> Callable[[Any], bytes]:
    """An encoder of values that takes records too."""
    return new_encoder(_encode_other)


def _encode_other(value: Any) -> Any:
    return _plain(value) if _is_record(type(value)) else encode_extension(value)


def _plain(value: Any) -> Any:
    """With the enums and sets that a record's fields may hold as values."""
    return msgspec.to_builtins(value, builtin_types=_SCALARS, enc_hook=_fields_of)


def _fields_of(value: Any) -> Any:
    return value.model_dump(by_alias=True) if _is_model(type(value)) else encode_extension(value)


# Reading annotations


def _request_annotation(method: Callable[..., Any]) -> Any:
    signature = inspect.signature(method, annotation_format=annotationlib.Format.FORWARDREF)
    annotation = next((each.annotation for each in signature.parameters.values()), Any)
    if isinstance(annotation, str):
        try:
            reference = annotationlib.ForwardRef(annotation, owner=inspect.unwrap(method))
            return typing.evaluate_forward_ref(reference)
        except Exception:
            # Prose, or a name that only a type checker imports.
            return Any
    return annotation


def _is_model(kind: Any) -> bool:
    """An application that has not imported pydantic does not pay for that here."""
    return "pydantic" in sys.modules and issubclass(kind, pydantic.BaseModel)


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (
        dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct) or _is_model(kind)
    )


def _holds_record(annotation: Any, aliases: frozenset[Any] = frozenset()) -> bool:
    if isinstance(annotation, TypeAliasType):
        value = annotationlib.call_evaluate_function(
            annotation.evaluate_value, annotationlib.Format.FORWARDREF
        )
        return annotation not in aliases and _holds_record(value, aliases | {annotation})
    parts = get_args(annotation)[: 1 if get_origin(annotation) is Annotated else None]
    return _is_record(get_origin(annotation) or annotation) or any(
        _holds_record(part, aliases) for part in parts
    )


def _describe(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return f"{_describe(parts[0])} within its constraints"
    if origin is Literal:
        return " or ".join(ascii(_plain(part)) for part in parts)
    if origin is typing.Union:
        return " or ".join(map(_describe, parts))
    if annotation is type(None):
        return "None"
    return str(getattr(origin or annotation, "__name__", "its annotated type"))


def _step(key: Any) -> str:
    if type(key) is str and key.isascii() and key.isidentifier():
        return f".{key[:_LONGEST_QUOTED_KEY]}"
    if type(key) is str:
        return f"[{key[:_LONGEST_QUOTED_KEY]!a}]"
    return f"[{key}]" if type(key) is int and key.bit_length() <= 64 else "[...]"


# Building


def _builder(annotation: Any) -> Convert:
    origin, parts = get_origin(annotation), get_args(annotation)
    if _is_record(origin or annotation):
        return _deferred(_record, annotation)
    if isinstance(annotation, TypeAliasType):
        return _deferred(_builder, annotation.__value__)
    if origin is Annotated and _holds_record(annotation):
        return _builder(parts[0])
    if origin is typing.Union:
        return _union(annotation)
    if origin in _MAPPINGS and parts:
        return _mapping(*map(_builder, parts))
    if (origin in _SEQUENCES and parts) or (origin is tuple and parts[1:] == (...,)):
        kind = origin if origin in (tuple, set, frozenset) else list
        return _sequence(kind, _builder(parts[0]))
    return _leaf(annotation)


def _deferred(make: Callable[[Any], Convert], annotation: Any) -> Convert:
    """Made on first use, since a type may contain itself."""
    made = cache(lambda: make(annotation))
    return lambda value: made()(value)


def _inside(key: Any, build: Convert, value: Any) -> Any:
    try:
        return build(value)
    except _Misfit as misfit:
        misfit.path.append(key)
        raise


def _leaf(annotation: Any) -> Convert:
    reason, is_tag = f"must be {_describe(annotation)}", get_origin(annotation) is Literal

    def build(value: Any) -> Any:
        if type(value) is not annotation:
            try:
                # Text may stand for a Decimal, a date or a UUID, as it must in JSON.
                value = msgspec.convert(value, annotation, builtin_types=(bytes,), dec_hook=_hook)
            except msgspec.ValidationError:
                raise _Misfit(reason, is_tag=is_tag) from None
        if type(value) is Decimal and not (value.is_finite() and abs(value.adjusted()) < 10**6):
            raise _Misfit("must be a finite Decimal")
        return value

    return build


def _hook(kind: Any, value: Any) -> Any:
    return kind.model_validate(value) if _is_model(kind) else value


def _sequence(kind: Callable[[list[Any]], Any], item: Convert) -> Convert:
    def build(value: Any) -> Any:
        if type(value) is not list:
            raise _Misfit("must be a list")
        return kind([_inside(index, item, each) for index, each in enumerate(value)])

    return build


def _mapping(key: Convert, item: Convert) -> Convert:
    def build(value: Any) -> Any:
        if type(value) is not dict:
            raise _Misfit("must be a dict")
        return {_inside(k, key, k): _inside(k, item, each) for k, each in value.items()}

    return build


def _union(annotation: Any) -> Convert:
    members = [(member, _builder(member)) for member in get_args(annotation)]
    exact = {member for member, _ in members if member in (type(None), bool, int, float, str)}

    def build(value: Any) -> Any:
        if type(value) in exact:
            return value
        fits, misfits = [], []
        for member, each in members:
            try:
                fits.append((member, each(value)))
            except _Misfit as misfit:
                misfits.append(misfit.detached())
        if len(records := [member for member, _ in fits if _is_record(member)]) > 1:
            names = " and ".join(map(_describe, records[:2]))
            raise _Misfit(f"fits both {names}; give each a Literal field, or a tag")
        if fits:
            return fits[0][1]
        near = [each for each in misfits if each.path and not (each.is_tag and len(each.path) == 1)]
        if len(near) == 1:
            raise near[0].detached()
        if not near and (tagged := [each.path for each in misfits if each.path]):
            raise _Misfit(f"must name one of {_describe(annotation)}", *tagged[0])
        raise _Misfit(f"must be {_describe(annotation)}")

    return build


def _record(annotation: Any) -> Convert:
    kind = get_origin(annotation) or annotation
    if _is_model(kind):
        return lambda value: _model(kind, value)
    config = getattr(kind, "__struct_config__", None)
    fields = _declared_fields(annotation)
    if config and config.tag is not None:
        fields = {config.tag_field: _Field("", Literal[config.tag], True)} | fields
    # Constants first, so that a union can tell which of its members was meant.
    order = sorted(fields, key=lambda key: get_origin(fields[key].annotation) is not Literal)
    steps = [(key, fields[key], _builder(fields[key].annotation)) for key in order]
    takes_unknown = config and not config.forbid_unknown_fields

    def build(value: Any) -> Any:
        if config and config.array_like and type(value) is list:
            value = dict(zip([*fields, *range(len(fields), len(value))], value, strict=False))
        elif type(value) is not dict:
            raise _Misfit(f"must be a dict with the fields of {kind.__name__}")
        arguments = {}
        for key, field, each in steps:
            if key in value:
                arguments[field.name] = _inside(key, each, value[key])
            elif field.is_required:
                raise _Misfit("is missing", key)
        if len(arguments) < len(value) and not takes_unknown:
            known = {*fields, *getattr(kind, "__dataclass_fields__", ())}
            for key in value:
                if key not in known:
                    raise _Misfit(f"is not a field of {kind.__name__}", key)
        arguments.pop("", None)
        try:
            return kind(**arguments)
        except ValueError, TypeError:
            raise _Misfit(f"fails the checks of {kind.__name__}") from None

    return build


def _declared_fields(annotation: Any) -> dict[str, _Field]:
    """By their names in a request."""
    kind = get_origin(annotation) or annotation
    if issubclass(kind, msgspec.Struct):
        fields = msgspec.structs.fields(annotation)
        return {each.encode_name: _Field(each.name, each.type, each.required) for each in fields}
    hints = typing.get_type_hints(kind, include_extras=True)
    parameters = inspect.signature(kind).parameters.values()
    return {
        each.name: _Field(each.name, hints.get(each.name, Any), each.default is each.empty)
        for each in parameters
    }


def _model(kind: Any, value: Any) -> Any:
    try:
        return kind.model_validate(value)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_context=False, include_input=False)[0]
    # Pydantic puts labels of its own among the keys, so keep those that lead into the request.
    path = []
    for key in first["loc"]:
        keys = range(len(value)) if type(value) is list else value if type(value) is dict else ()
        if key in keys:
            path.append(key)
            value = value[key]
    if first["type"] == "missing":
        raise _Misfit("is missing", first["loc"][-1], *reversed(path))
    is_tag = first["type"] == "literal_error"
    raise _Misfit(f"does not fit {kind.__name__}", *reversed(path), is_tag=is_tag)
