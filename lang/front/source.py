"""Finds the syntax tree of a function: in its source if that can be had, and otherwise from its bytecode."""

from __future__ import annotations

import ast
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from weakref import WeakKeyDictionary

from .bytecode import fingerprint, translate

Definition = ast.FunctionDef | ast.Lambda


@dataclass(frozen=True)
class Source:
    tree: Definition
    file: str
    text: str | None  # of the whole file or notebook cell


_SOURCES: WeakKeyDictionary[FunctionType, tuple[CodeType, Source]] = WeakKeyDictionary()


def source_of(function: FunctionType) -> Source:
    code = function.__code__
    if function not in _SOURCES or _SOURCES[function][0] is not code:
        linecache.checkcache(code.co_filename)
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        tree = _find(text, code)
        source = Source(tree, code.co_filename, text) if tree else Source(translate(code), code.co_filename, None)
        _SOURCES[function] = code, source
    return _SOURCES[function][1]


@lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[list[Definition], list[CodeType]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return [], []
    return [node for node in ast.walk(tree) if isinstance(node, Definition)], list(_nested(module))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _find(text: str, code: CodeType) -> Definition | None:
    """None if the text is missing, or has been edited since the function was defined."""
    definitions, compiled = _parsed(text)
    twins = [
        other for other in compiled if (other.co_name, other.co_firstlineno) == (code.co_name, code.co_firstlineno)
    ]
    rewritten = any("@py" in name for inner in _nested(code) for name in inner.co_names)  # by pytest, for its asserts
    if not twins or not (rewritten or fingerprint(code) in map(fingerprint, twins)):
        return None
    found = []
    for node in definitions:
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        if first == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name:
            found.append(node)
    if len(found) > 1:  # lambdas on one line: the innermost whose body holds all the code
        spans = [(line, start) for line, _, start, end in code.co_positions() if line and start and end]
        found = [node for node in found if spans and all(_holds(node, place) for place in spans)][-1:]
    if not found or (any(map(_is_private, ast.walk(found[0]))) and "." in code.co_qualname):
        return None
    return found[0]


def _is_private(node: ast.AST) -> bool:
    """In a class, Python puts the class's name before such an attribute. The bytecode has that done."""
    return isinstance(node, ast.Attribute) and node.attr.startswith("__") and not node.attr.endswith("__")


def _holds(node: Definition, place: tuple[int, int]) -> bool:
    return (node.lineno, node.col_offset) <= place < (node.end_lineno or 0, node.end_col_offset or 0)
