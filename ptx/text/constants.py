"""Literals and constant expressions, over 64-bit integers and doubles, as ptxas evaluates them."""

from __future__ import annotations

import math
import operator
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lanewise.ptx.ir import Immediate
from lanewise.specs.architectures import WARP_SIZE

from .scanner import Scanner, shown

_INTEGER = re.compile(r"(?:0[xX]([0-9a-fA-F]{1,64})|0[bB]([01]{1,64})|(0[0-7]{0,64})|([1-9][0-9]{0,64}))(U?)")
_SINGLE = re.compile(r"0[fF][0-9a-fA-F]{8}")
_DOUBLE = re.compile(r"0[dD][0-9a-fA-F]{16}")
_DECIMAL = re.compile(r"(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]+)?")
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS, 1) for sign in signs.split()}
_Operation = Callable[[Any, Any], Any]
_TESTS: dict[str, _Operation] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
_ARITHMETIC: dict[str, _Operation] = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_BITWISE: dict[str, _Operation] = {"&": operator.and_, "|": operator.or_, "^": operator.xor}


class _Value(NamedTuple):
    """An integer, or the bits of a float."""

    number: int
    kind: str = "s64"  # or "u64", "f32", "f64"

    @property
    def is_float(self) -> bool:
        return self.kind[0] == "f"

    @property
    def real(self) -> float:
        """ptxas does not convert a 0f literal: its bits are the low half of a double."""
        return struct.unpack("<d", self.number.to_bytes(8, "little"))[0]


def constant(scanner: Scanner) -> Immediate:
    start = scanner.start
    if scanner.accept("-") and _SINGLE.fullmatch(scanner.token):
        return Immediate(int(scanner.take()[2:], 16) ^ 1 << 31, 32)
    scanner.seek(start)
    value = _conditional(scanner)
    return Immediate(value.number, 32 if value.kind == "f32" else 64) if value.is_float else Immediate(_plain(value))


def integer(scanner: Scanner) -> int:
    return _plain(_whole(scanner, _conditional(scanner)))


def count(scanner: Scanner) -> int:
    """One integer literal, where a directive takes no expression."""
    if not _INTEGER.fullmatch(scanner.token):
        raise scanner.expected("an integer")
    return _literal(scanner).number


def as_single(double: Immediate) -> Immediate:
    with np.errstate(all="ignore"):
        return Immediate(int(np.uint64(double.value).view(np.float64).astype(np.float32).view(np.uint32)), 32)


def _plain(value: _Value) -> int:
    """The least integer has no literal, so it would not print and parse back as itself."""
    return -value.number if value.number == -(1 << 63) else value.number


def _wrapped(number: int, kind: str) -> _Value:
    bias = 1 << 63 if kind == "s64" else 0
    return _Value((number + bias) % (1 << 64) - bias, kind)


def _double(number: float) -> _Value:
    return _Value(int.from_bytes(struct.pack("<d", number), "little"), "f64")


def _whole(scanner: Scanner, value: _Value) -> _Value:
    if value.is_float:
        raise scanner.error("expected an integer, found a floating-point constant")
    return value


def _literal(scanner: Scanner) -> _Value:
    token = scanner.token
    if match := _INTEGER.fullmatch(token):
        number = next(int(digits, base) for digits, base in zip(match.groups(), (16, 2, 8, 10), strict=False) if digits)
        if number >> 64:
            raise scanner.error(f"{shown(token)} does not fit in 64 bits")
        value = _Value(number, "u64" if match[5] or number >> 63 else "s64")
    elif _DOUBLE.fullmatch(token):
        value = _Value(int(token[2:], 16), "f64")
    elif _SINGLE.fullmatch(token):
        raise scanner.error(f"{token} is a 0f literal, which cannot be part of an expression")
    elif _DECIMAL.fullmatch(token):
        if math.isinf(float(token)):
            raise scanner.error(f"{shown(token)} does not fit in a double")
        value = _double(float(token))
    elif token == "WARP_SZ":
        value = _Value(WARP_SIZE)
    else:
        raise scanner.expected("a constant")
    scanner.take()
    return value


def _conditional(scanner: Scanner) -> _Value:
    if _SINGLE.fullmatch(scanner.token):
        return _Value(int(scanner.take()[2:], 16), "f32")
    condition = _binary(scanner, 1)
    if not scanner.accept("?"):
        return condition
    with scanner.nested():
        chosen = _conditional(scanner)
        scanner.expect(":")
        other = _conditional(scanner)
    return chosen if _whole(scanner, condition).number else other  # with its own type, whatever the ISA says


def _binary(scanner: Scanner, lowest: int) -> _Value:
    left = _unary(scanner)
    while (level := _PRECEDENCE.get(scanner.token, 0)) >= lowest:
        sign = scanner.take()
        with scanner.nested():
            right = _binary(scanner, level + 1)
        try:
            if left.is_float and right.is_float and (sign in _TESTS or sign in _ARITHMETIC):
                left = _apply_to_floats(sign, left.real, right.real)
            else:
                left = _apply_to_integers(sign, _whole(scanner, left), _whole(scanner, right))
        except ZeroDivisionError:
            raise scanner.error("a constant expression divides by zero") from None
    return left


def _apply_to_floats(sign: str, a: float, b: float) -> _Value:
    return _Value(int(_TESTS[sign](a, b))) if sign in _TESTS else _double(_ARITHMETIC[sign](a, b))


def _apply_to_integers(sign: str, left: _Value, right: _Value) -> _Value:
    if sign in ("<<", ">>"):
        amount = right.number % 64
        return _wrapped(left.number << amount if sign == "<<" else left.number >> amount, left.kind)
    kind = "u64" if sign == "%" or "u64" in (left.kind, right.kind) else "s64"
    a, b = _wrapped(left.number, kind).number, _wrapped(right.number, kind).number
    if sign in _TESTS:
        return _Value(int(_TESTS[sign](a, b)))
    if sign in ("&&", "||"):
        return _Value(int(bool(a and b if sign == "&&" else a or b)))
    if sign == "/":
        quotient = abs(a) // abs(b)
        return _wrapped(quotient if (a < 0) == (b < 0) else -quotient, kind)
    return _wrapped(a % b if sign == "%" else (_BITWISE.get(sign) or _ARITHMETIC[sign])(a, b), kind)


def _unary(scanner: Scanner) -> _Value:
    if scanner.token not in ("+", "-", "!", "~", "("):
        return _literal(scanner)
    sign = scanner.take()
    with scanner.nested():
        if sign == "(":
            return _parenthesised(scanner)
        value = _unary(scanner)
    if sign == "+":
        return value
    if sign == "-" and value.is_float:
        return _Value(value.number ^ 1 << 63, "f64")
    if sign == "-":
        return _wrapped(-value.number, value.kind)
    number = _whole(scanner, value).number
    return _Value(int(not number)) if sign == "!" else _wrapped(~number, "u64")


def _parenthesised(scanner: Scanner) -> _Value:
    if scanner.token in (".s64", ".u64"):
        kind = scanner.take()[1:]
        scanner.expect(")")
        return _wrapped(_whole(scanner, _unary(scanner)).number, kind)
    value = _conditional(scanner)
    scanner.expect(")")
    return value
