"""Keeps long and rare rules out of line: LLVM then compiles each once, however many instructions use it.

A rule is a pure function, named at the top of its module, that returns one array. With arrays it is simply called.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .code import ATTRIBUTES, Code, Variable
from .operations import any_of, numeric
from .values import Value, is_traced, llvm_type

_RESULTS: dict[str, tuple[np.dtype, int]] = {}  # the dtype and the width, by the function's name


def outlined(rule: Callable[..., Any], *arguments: Any) -> Any:
    """`rule(*arguments)`. There is a function for each choice of the arguments that are not arrays."""
    if not is_traced(*arguments):
        return rule(*arguments)
    return _call(next(a.code for a in arguments if isinstance(a, Value)), rule, arguments)


def rarely(usual: Any, where: Any, rule: Callable[..., Any], *arguments: Any) -> Any:
    """`rule(*arguments)`, given that it equals `usual` outside `where`."""
    if not where.any():
        return usual
    if not is_traced(where):
        return rule(*arguments)
    variables = [Variable(usual), *([] if numeric(usual) is usual else [Variable(numeric(usual))])]
    with usual.code.when(any_of(where), likely=False):
        exact = _call(usual.code, rule, arguments)
        for variable in variables:
            variable.set(exact)
    result = variables[0].get()
    result.loose = variables[1].get() if variables[1:] else result
    return result


def _call(code: Code, rule: Callable[..., Any], arguments: tuple[Any, ...]) -> Value:
    given = [code.value(a) if isinstance(a, np.ndarray) else a for a in arguments]
    name = f'@"{_spelling(rule)}({", ".join(map(_spelling, given))})"'
    if name not in code.unit.parts:
        body = Code(code.unit)
        own = [Value(body, f"%a{i}", a.dtype, a.width) if isinstance(a, Value) else a for i, a in enumerate(given)]
        with np.errstate(all="ignore"):  # for what it does with constants
            result = body.value(rule(*own))
        head = f"define internal {result.type} {name}({_listed(own)}) {ATTRIBUTES} willreturn memory(read) {{"
        code.unit.parts[name] = "\n".join([head, *body.prologue, *body.lines, f"ret {result}", "}"])
        _RESULTS[name] = result.dtype, result.width
    return code.shared(f"call {llvm_type(*_RESULTS[name])} {name}({_listed(given)})", *_RESULTS[name])


def _spelling(argument: Any) -> str:
    if isinstance(argument, Value):
        return f"{argument.width} {argument.dtype.str[1:]}"
    return f"{argument.__module__}.{argument.__name__}" if callable(argument) else repr(argument)


def _listed(arguments: list[Any]) -> str:
    return ", ".join(str(a) for a in arguments if isinstance(a, Value))
