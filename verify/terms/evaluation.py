"""The value of a term: on numbers, on arrays of them, or with other terms in place of its unknowns."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from . import terms
from .terms import Term, Value

Point = dict[Term, int]


def _quotient(a: Any, b: Any) -> Any:
    return a // (b + (b == 0)) * (b != 0)


_BITWISE: dict[str, Callable[..., Any]] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_SYMBOLIC: dict[str, Callable[..., Any]] = {
    **_BITWISE,
    "product": lambda *factors: math.prod(factors),
    "div": terms.divide,
    "mod": terms.remainder,
    "choose": terms.choose,
    "negative": lambda a: terms.less(a, 0),
    "zero": lambda a: terms.equal(a, 0),
    "not": terms.negate,
    "all": terms.all_of,
}
_NUMERIC: dict[str, Callable[..., Any]] = {
    **_BITWISE,
    "product": lambda *factors: math.prod(factors),
    "div": _quotient,
    "mod": lambda a, b: a - _quotient(a, b) * b,
    "choose": lambda condition, a, b: condition * a + (1 - condition) * b,
    "negative": lambda a: a < 0,
    "zero": lambda a: a == 0,
    "not": lambda a: 1 - a,
    "all": lambda *conditions: reduce(operator.and_, conditions),
}
_INT64_REACH = 1 << 56  # leaves room for the partial sums of a term that is itself in range


def substitute(values: Sequence[Value], replacements: Mapping[Term, Value]) -> list[Value]:
    """The values with some terms replaced. A replacement must stay within the bounds of what it replaces."""
    done: dict[Any, Value] = {}
    for term in terms.walk(*values):
        if term in replacements:
            done[term] = replacements[term]
        elif all(done[child] is child for child in terms.children(term)):
            done[term] = term
        elif term.operator == "sum":
            done[term] = terms.total([(c, done[monomial]) for c, monomial in term.operands[1]], term.operands[0])
        else:
            done[term] = _SYMBOLIC[term.operator](*(done.get(operand, operand) for operand in term.operands))
    return [done.get(value, value) for value in values]


def evaluate_all(values: Sequence[Value], point: Mapping[Term, Any]) -> list[Any]:
    """Exact values at a point whose coordinates are ints or arrays. An unknown that it lacks is at its smallest."""
    done: dict[Any, Any] = {}
    for term in terms.walk(*values):
        if term.operator == "unknown":
            done[term] = point.get(term, smallest(term))
            continue
        operands = (
            [done[m] for _, m in term.operands[1]]
            if term.operator == "sum"
            else [done.get(o, o) for o in term.operands]
        )
        if _overflows(term, operands):
            operands = [a.astype(object) if isinstance(a, np.ndarray) else a for a in operands]
        if term.operator == "sum":
            constant, pairs = term.operands
            result = sum((c * operand for (c, _), operand in zip(pairs, operands, strict=True)), constant)
        else:
            result = _NUMERIC[term.operator](*operands)
        done[term] = _plain(result)
    return [done.get(value, value) for value in values]


def evaluate(value: Value, point: Mapping[Term, Any]) -> Any:
    return evaluate_all([value], point)[0]


def smallest(unknown: Term) -> int:
    """The value nearest to zero."""
    return min(max(0, unknown.low), unknown.high)


def _size(operand: Any) -> int:
    if isinstance(operand, np.ndarray):
        return max(-int(operand.min(initial=0)), int(operand.max(initial=0)), 1)
    return max(abs(operand), 1)


def _overflows(term: Term, operands: list[Any]) -> bool:
    if not any(isinstance(operand, np.ndarray) for operand in operands):
        return False
    if term.operator == "sum":
        sizes = [abs(c) * _size(operand) for (c, _), operand in zip(term.operands[1], operands, strict=True)]
        return sum(sizes) + abs(term.operands[0]) > _INT64_REACH
    combine = math.prod if term.operator == "product" else max
    return combine(map(_size, operands)) > _INT64_REACH


def _plain(result: Any) -> Any:
    if not isinstance(result, np.ndarray) or not result.ndim:
        return int(result)
    small = result.dtype == bool or (result.dtype == object and _size(result) <= _INT64_REACH)
    return result.astype(np.int64) if small else result
