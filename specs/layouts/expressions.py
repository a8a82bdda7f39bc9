"""Integer expressions over named unknowns, for strides, offsets, sizes and assumptions that are typed as text."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from lanewise.specs.errors import InputError

MAX_TEXT = 2000
MAX_DEPTH = 60
MAX_SHIFT = 64

_BINARY: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.BitXor: "^",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.LShift: "<<",
    ast.RShift: ">>",
}
_COMPARISONS: dict[type, str] = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_MEANINGS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "^": operator.xor,
    "&": operator.and_,
    "|": operator.or_,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
}
_CONDITIONS = {*_COMPARISONS.values(), "and", "or"}


def _operator(symbol: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    def forward(self: Expression, other: Any) -> Any:
        return Expression(symbol, (self, other)) if isinstance(other, int | Expression) else NotImplemented

    def reflected(self: Expression, other: Any) -> Any:
        return Expression(symbol, (other, self)) if isinstance(other, int) else NotImplemented

    return forward, reflected


@dataclass(frozen=True, repr=False)
class Expression:
    """`operator` applied to two operands, or with no operands the unknown of that name."""

    operator: str
    operands: tuple[int | Expression, ...] = ()

    __add__, __radd__ = _operator("+")
    __sub__, __rsub__ = _operator("-")
    __mul__, __rmul__ = _operator("*")
    __floordiv__, __rfloordiv__ = _operator("//")
    __mod__, __rmod__ = _operator("%")
    __xor__, __rxor__ = _operator("^")
    __and__, __rand__ = _operator("&")
    __lshift__, __rlshift__ = _operator("<<")
    __rshift__, __rrshift__ = _operator(">>")

    def __repr__(self) -> str:
        if not self.operands:
            return self.operator
        return f" {self.operator} ".join(map(bracketed, self.operands))


def bracketed(value: Any) -> str:
    """The text of a value, safe to put beside an operator."""
    return f"({value})" if isinstance(value, Expression) and value.operands else str(value)


def names_in(value: Any) -> tuple[str, ...]:
    """The unknowns of a value, in order of first use."""
    if not isinstance(value, Expression):
        return ()
    if not value.operands:
        return (value.operator,)
    return tuple(dict.fromkeys(name for operand in value.operands for name in names_in(operand)))


def divisors_in(value: Any) -> Iterator[Expression]:
    """Those that have unknowns."""
    if isinstance(value, Expression):
        for operand in value.operands:
            yield from divisors_in(operand)
        if value.operator in ("//", "%") and isinstance(value.operands[1], Expression):
            yield value.operands[1]


def evaluate(value: Any, values: Mapping[str, Any], meanings: Mapping[str, Callable[..., Any]] | None = None) -> Any:
    """Put `values` (ints, arrays, terms) in place of the unknowns that they name. `meanings` overrides operators."""
    if not isinstance(value, Expression):
        return value
    if not value.operands:
        return values.get(value.operator, value)
    operands = [evaluate(operand, values, meanings) for operand in value.operands]
    if meanings and value.operator in meanings:
        return meanings[value.operator](*operands)
    return _apply(value.operator, *operands)


def parse_expression(text: str) -> int | Expression:
    """An integer expression in Python's syntax, with ceil(a / b) and cdiv(a, b) for a quotient rounded up."""
    value = _parse(text)
    if _is_condition(value):
        raise InputError(f"{text!r} is a condition, and an integer is needed")
    return value


def parse_condition(text: str) -> int | Expression:
    """Comparisons of integer expressions, joined by `and` and `or`."""
    value = _parse(text)
    if not _is_condition(value):
        raise InputError(f"{text!r} is not a condition; write one like 'pitch % 8 == 0' or '0 <= k < 4'")
    return value


def _is_condition(value: Any) -> bool:
    return isinstance(value, bool) or (isinstance(value, Expression) and value.operator in _CONDITIONS)


def _apply(symbol: str, left: Any, right: Any) -> Any:
    if symbol in ("//", "%") and isinstance(right, int) and right == 0:
        raise InputError("an expression divides by zero")
    if symbol in ("<<", ">>") and isinstance(right, int) and not 0 <= right <= MAX_SHIFT:
        raise InputError(f"a shift is by 0 to {MAX_SHIFT} bits, not {right}")
    if isinstance(left, Expression) or isinstance(right, Expression):
        return Expression(symbol, (left, right))
    return _MEANINGS[symbol](left, right)


def _parse(text: str) -> int | Expression:
    if not isinstance(text, str) or len(text) > MAX_TEXT:
        raise InputError(f"an expression is text of at most {MAX_TEXT} characters")
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(f"cannot read the expression {text!r}") from None
    return _convert(tree.body, 0)


def _convert(node: ast.expr, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise InputError(f"an expression nests at most {MAX_DEPTH} deep")

    def number(child: ast.expr) -> Any:
        value = _convert(child, depth + 1)
        if _is_condition(value):
            raise InputError(f"`{ast.unparse(child)}` is a condition, and an integer is needed")
        return value

    match node:
        case ast.Constant(value=int() as value) if not isinstance(value, bool):
            return value
        case ast.Name(id=name):
            return Expression(name)
        case ast.Attribute(value=ast.Name(id=name), attr=axis):
            return Expression(f"{name}.{axis}")
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _apply("-", 0, number(operand))
        case ast.BinOp(op=ast.Pow(), left=ast.Constant(value=2), right=right):
            return _apply("<<", 1, number(right))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _BINARY:
            return _apply(_BINARY[type(op)], number(left), number(right))
        case (
            ast.Call(func=ast.Name(id="cdiv"), args=[left, right], keywords=[])
            | ast.Call(func=ast.Name(id="ceil"), args=[ast.BinOp(left=left, op=ast.Div(), right=right)], keywords=[])
        ):
            divisor = number(right)
            return _apply("//", _apply("+", number(left), _apply("-", divisor, 1)), divisor)
        case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _COMPARISONS for op in ops):
            sides = [number(side) for side in (left, *rest)]
            links = [_apply(_COMPARISONS[type(op)], sides[i], sides[i + 1]) for i, op in enumerate(ops)]
            return reduce(lambda a, b: _apply("and", a, b), links)
        case ast.BoolOp(op=op, values=children):
            parts = [_convert(child, depth + 1) for child in children]
            if all(map(_is_condition, parts)):
                return reduce(lambda a, b: _apply("and" if isinstance(op, ast.And) else "or", a, b), parts)
    raise InputError(
        f"cannot use `{ast.unparse(node)}`: an expression has integers, names, + - * // % ^ & | << >>, "
        "2**n and ceil(a / b)"
    )
