"""Elementary functions of scalars.

Up to f32 they rest on the GPU's approximate instructions. f64 has none, so it takes Taylor series.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from .arithmetic import absolute, fma, maximum, minimum, promoted, rounded, where
from .casts import bitcast, cast
from .dtypes import f32, f64, i32, i64
from .scalar import Scalar, compute

_LN2 = math.log(2)
_LOG2_E = 1 / _LN2
# Each constant as a sum of floats, for a reduction that loses nothing under fma.
_LN2_PARTS = (_LN2, 2.3190468138462996e-17)
_HALF_PI_PARTS = {
    f32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    f64: (math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33),
}


def _real(function: Callable[[Scalar], Scalar]) -> Callable[[Any], Scalar]:
    """Integers become f32, and 16-bit floats are computed in it."""

    @wraps(function)
    def widened(x: Any) -> Scalar:
        (x,) = promoted(x, at_least=f32)
        return cast(function(x if x.dtype is f64 else cast(x, f32)), x.dtype)

    return widened


def _approximate(opcode: str, x: Scalar) -> Scalar:
    return compute(f"{opcode}.approx.f32", f32, x.register)


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Lowest power first."""
    result = cast(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _reduced(x: Scalar, count: Scalar, parts: Sequence[float]) -> Scalar:
    for part in parts:
        x = fma(count, -part, x)
    return x


def _clamped(x: Scalar, limit: float) -> Scalar:
    return where(x != x, x, minimum(maximum(x, -limit), limit))


def _exp_small(x: Scalar, power: Scalar) -> Scalar:
    """e**x × 2**power in f64, for |x| <= ln(2) / 2. Two factors, since one might not be a normal number."""
    result, whole = _polynomial(x, [1 / math.factorial(n) for n in range(14)]), cast(cast(power, i32), i64)
    for part in (whole // 2, whole - whole // 2):
        result = result * bitcast(part + 1023 << 52, f64)
    return result


@_real
def exp2(x: Scalar) -> Scalar:
    if x.dtype is f32:
        return _approximate("ex2", x)
    x = _clamped(x, 1100)
    power = rounded(x, "rni")
    return _exp_small((x - power) * _LN2, power)


@_real
def exp(x: Scalar) -> Scalar:
    if x.dtype is f32:
        return _approximate("ex2", x * _LOG2_E)
    x = _clamped(x, 760)
    power = rounded(x * _LOG2_E, "rni")
    return _exp_small(_reduced(x, power, _LN2_PARTS), power)


def _logarithm(x: Scalar, combine: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    """Splits an f64 into 2**power × m with m near 1, and gives combine(power, ln m)."""
    tiny = x < 2.0**-1022
    bits = bitcast(where(tiny, x * 2.0**54, x), i64)
    power = bits - bitcast(cast(math.sqrt(0.5), f64), i64) >> 52
    m = bitcast(bits - (power << 52), f64)
    s = (m - 1) / (m + 1)
    ordinary = combine(cast(power, f64) - where(tiny, 54, 0), s * _polynomial(s * s, [2 / n for n in range(1, 23, 2)]))
    return where((x > 0) & (x < math.inf), ordinary, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


@_real
def log2(x: Scalar) -> Scalar:
    return _approximate("lg2", x) if x.dtype is f32 else _logarithm(x, lambda power, rest: fma(rest, _LOG2_E, power))


@_real
def log(x: Scalar) -> Scalar:
    return (
        _approximate("lg2", x) * _LN2 if x.dtype is f32 else _logarithm(x, lambda power, rest: fma(power, _LN2, rest))
    )


@_real
def sqrt(x: Scalar) -> Scalar:
    return compute(f"sqrt.rn.{x.dtype.element}", x.dtype, x.register)


@_real
def rsqrt(x: Scalar) -> Scalar:
    return _approximate("rsqrt", x) if x.dtype is f32 else 1 / sqrt(x)


@_real
def tanh(x: Scalar) -> Scalar:
    # tanh.approx has only 11 good bits. Near zero, where 1 - 2 / (e**2x + 1) cancels, this takes sinh / cosh.
    terms, square = (4 if x.dtype is f32 else 8), x * x
    sinh, cosh = (_polynomial(square, [1 / math.factorial(2 * n + odd) for n in range(terms)]) for odd in (1, 0))
    near, far = absolute(x) < 0.4, exp(absolute(x) * 2) + 1
    quotient = where(near, x * sinh, 2) / where(near, cosh, far)
    return where(near, quotient, where(x < 0, quotient - 1, 1 - quotient))


def _sine(x: Scalar, quarter_turns: int) -> Scalar:
    turns = rounded(x * (2 / math.pi), "rni")
    angle = _reduced(x, turns, _HALF_PI_PARTS[x.dtype])
    terms, square = (6 if x.dtype is f32 else 9), angle * angle
    sine, cosine = (
        _polynomial(square, [(-1) ** n / math.factorial(2 * n + odd) for n in range(terms)]) for odd in (1, 0)
    )
    quadrant = cast(cast(turns, i64), i32) + quarter_turns
    value = where(quadrant & 1, cosine, angle * sine)
    return where(quadrant & 2, -value, value)


@_real
def sin(x: Scalar) -> Scalar:
    return where(x == 0, x, _sine(x, 0))


@_real
def cos(x: Scalar) -> Scalar:
    return _sine(x, 1)


def real_power(base: Scalar, exponent: Scalar) -> Scalar:
    x, y = (value if value.dtype is f64 else cast(value, f32) for value in (base, exponent))
    size = where((absolute(x) == 1) | (y == 0), 1, exp2(y * log2(absolute(x))))
    whole = floor(y) == y
    odd = whole & (floor(y * 0.5) * 2 != y)
    signed = where(odd & (bitcast(x, i64 if x.dtype is f64 else i32) < 0), -size, size)
    return cast(where((x < 0) & (x > -math.inf) & ~whole, math.nan, signed), base.dtype)


def floor(x: Any) -> Scalar:
    return rounded(x, "rmi")


def ceil(x: Any) -> Scalar:
    return rounded(x, "rpi")


def isnan(x: Any) -> Scalar:
    wide = cast(x, f32) if isinstance(x, Scalar) and x.dtype.is_restricted else promoted(x)[0]
    return wide != wide
