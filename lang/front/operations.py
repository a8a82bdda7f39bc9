"""Python's operators and built-in functions, extended to run-time values."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NoReturn

from lanewise.lang.buffers import Buffer
from lanewise.lang.values import arithmetic
from lanewise.lang.values.casts import cast
from lanewise.lang.values.dtypes import bool_, f32, i32
from lanewise.lang.values.scalar import Operators, Scalar, known, refusal
from lanewise.specs.errors import InputError

from .exactness import Inexact, exact
from .paths import Range

_BINARY = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Pow: "pow"}
_BINARY |= {ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.LShift: "lshift", ast.RShift: "rshift"}
_BINARY |= {ast.BitOr: "or", ast.BitXor: "xor", ast.BitAnd: "and"}
UNARY: dict[type, Callable[[Any], Any]] = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert}
COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@dataclass(frozen=True, eq=False)
class RunTimeSet:
    """A set with run-time members, of which some may be equal."""

    members: tuple[Any, ...]

    def refuse(self, *args: Any) -> NoReturn:
        raise refusal("a set of run-time values can only follow `in`; use a list or a tuple")

    __iter__ = __len__ = __eq__ = refuse


def is_run_time(value: Any) -> bool:
    return isinstance(known(value), Operators)


def truth(value: Any) -> Scalar | bool:
    if not is_run_time(value):
        return bool(value)
    return exact(cast(value if isinstance(value, Scalar) else value.item(), bool_), value)


def negated(value: Any) -> Scalar | bool:
    condition = truth(value)
    return ~condition if isinstance(condition, Scalar) else not condition


def _extreme(native: Callable[..., Any], function: Callable[[Any, Any], Any], *args: Any, **keywords: Any) -> Any:
    values = list(args[0] if len(args) == 1 else args)
    if keywords or not any(isinstance(value, Operators) for value in values):
        return native(values, **keywords)

    def pair(a: Any, b: Any) -> Any:
        holders = [value for value in (a, b) if isinstance(value, Operators)]
        holders.sort(key=lambda value: isinstance(value, Scalar))
        return holders[0]._apply(function, a, b) if holders else native(a, b)

    return reduce(pair, values)


def _range(*args: Any) -> Any:
    bounds = [known(arg.item() if is_run_time(arg) and not isinstance(arg, Scalar) else arg) for arg in args]
    if not any(map(is_run_time, bounds)):
        return range(*bounds)
    if not 1 <= len(bounds) <= 3 or (len(bounds) == 3 and known(bounds[2] == 0) is True):
        raise InputError("range takes a stop, or a start and a stop and perhaps a step that is not zero")
    return Range(0, bounds[0], 1) if len(bounds) == 1 else Range(*[*bounds, 1][:3])


def _converter(native: type, dtype: Any) -> Callable[..., Any]:
    def convert(*args: Any) -> Any:
        if len(args) != 1 or not is_run_time(args[0]):
            return native(*map(known, args))
        return args[0] if native is int and args[0].dtype.is_integer else args[0].astype(dtype)

    return convert


def _is_instance(value: Any, kinds: Any) -> bool:
    stands_in = isinstance(value, Scalar) and value.is_python  # for the int that it would be in an unrolled loop
    if stands_in and isinstance(False if value.dtype is bool_ else 0, kinds):
        raise Inexact
    return isinstance(value, kinds)


BUILTINS: dict[Any, Callable[..., Any]] = {
    min: partial(_extreme, min, arithmetic.minimum),
    max: partial(_extreme, max, arithmetic.maximum),
    range: _range,
    int: _converter(int, i32),
    float: _converter(float, f32),
    bool: _converter(bool, bool_),
    len: lambda value: value.length if isinstance(value, Buffer) else len(value),
    isinstance: _is_instance,
}


def binary(op: ast.operator, in_place: bool = False) -> Callable[[Any, Any], Any]:
    return getattr(operator, f"__{'i' * in_place}{_BINARY[type(op)]}__")
