"""Run this to rewrite api.md, the library's reference, from its docstrings."""

import ast
import importlib
import inspect
import re
import sys
from annotationlib import Format
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import pbftnet

PAGE = Path(__file__).with_name("api.md")
HEAD = """# Library reference

Every name that `pbftnet` exports. [The guide](../how-to/library.md) shows how they work together.
This page is made from the docstrings, by `make_api.py`.
"""
SECTIONS = {
    "Writing an application": (
        "protocol.execution.application",
        "key_value",
        "local.cluster",
    ),
    "Calling a committee": ("client.client", "client.watch", "client.blocking"),
    "Running a node": (
        "node.node",
        "protocol.events",
        "protocol.wire.messages",
        "receipts",
        "protocol.wire.certificates",
    ),
    "Members and keys": (
        "admin.bootstrap",
        "protocol.wire.committee",
        "protocol.execution.changes",
        "keys",
    ),
    "Files": ("config.file", "config.toml_files", "files"),
    "Errors": ("errors",),
}
"""The modules whose exports each section holds, in this order."""

Function = ast.FunctionDef | ast.AsyncFunctionDef


def definitions(body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt, str]]:
    """Each public name, with its statement and docstring. An attribute's stands under it."""
    for node, following in pairwise([*body, ast.Pass()]):
        match node:
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                text = ast.get_docstring(node)
            case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                text = ast.get_docstring(ast.Module([following]))
            case _:
                continue
        if not name.startswith("_"):
            yield name, node, text or ""


def parameters(function: Callable[..., object]) -> str:
    """Without their types, of which many are the library's own."""
    found = inspect.signature(function, annotation_format=Format.STRING).parameters
    kept = [each.replace(annotation=each.empty) for name, each in found.items() if name != "self"]
    return re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", str(inspect.Signature(kept)))


def usage(name: str, node: ast.stmt, value: Any) -> str:
    if is_attribute(node):
        return name
    assert isinstance(node, Function)
    call, result = name + parameters(value), node.returns
    if "asynccontextmanager" in map(ast.unparse, node.decorator_list):
        assert isinstance(result, ast.Subscript)
        return f"async with {call} as {ast.unparse(result.slice)}"
    prefix = "await " if isinstance(node, ast.AsyncFunctionDef) else ""
    return f"{prefix}{call} -> {ast.unparse(result)}" if result else prefix + call


def is_attribute(node: ast.stmt) -> bool:
    return not isinstance(node, Function) or any(
        ast.unparse(each).endswith("property") for each in node.decorator_list
    )


def members(kind: type, node: ast.ClassDef) -> Iterator[str]:
    """A method with no docstring is left out, as the library's own business."""
    found = list(definitions(node.body))
    plain = [name for name, each, text in found if is_attribute(each) and not text]
    if fields := [*getattr(kind, "_fields", ()), *plain]:
        yield "- " + ", ".join(f"`{name}`" for name in dict.fromkeys(fields))
    for name, each, text in found:
        if text:
            yield f"- `{usage(name, each, getattr(kind, name, None))}`: {' '.join(text.split())}"


def entry(name: str, node: ast.stmt, text: str) -> Iterator[str]:
    if not text:
        raise ValueError(f"pbftnet.{name} has no docstring")
    value = getattr(pbftnet, name)
    yield f"### {name}\n"
    if not isinstance(node, ast.ClassDef):
        shown = ast.unparse(node) if is_attribute(node) else usage(name, node, value)
        yield f"`{shown}`\n\n{text}\n"
        return
    # Nobody calls the constructor of a class that a function of the library makes.
    has_constructor = any(getattr(each, "name", "") == "__init__" for each in node.body)
    if has_constructor and "Made by" not in " ".join(text.split()):
        yield f"`{name}{parameters(value)}`\n"
    bases = [f"`{base.__name__}`" for base in value.__bases__ if issubclass(base, Exception)]
    yield f"{text}\n\nIt derives from {' and '.join(bases)}.\n" if bases else f"{text}\n"
    if listed := list(members(value, node)):
        yield "\n".join(listed) + "\n"


def reference() -> str:
    parts, missing = [HEAD], set(pbftnet.__all__)
    for title, modules in SECTIONS.items():
        found = [
            (name, node, text)
            for module in (importlib.import_module(f"pbftnet.{each}") for each in modules)
            for name, node, text in definitions(ast.parse(inspect.getsource(module)).body)
            if name in missing and getattr(module, name) is getattr(pbftnet, name)
        ]
        missing -= {name for name, _, _ in found}
        links = ", ".join(f"[{name}](#{name.lower()})" for name, _, _ in found)
        parts += [f"## {title}\n\n{links}\n", *(part for each in found for part in entry(*each))]
    if missing:
        raise ValueError(f"add the modules of {', '.join(sorted(missing))} to SECTIONS")
    return "\n".join(parts)


if __name__ == "__main__":
    try:
        PAGE.write_text(reference(), encoding="utf-8")
    except ValueError as error:
        sys.exit(str(error))
