"""f64 arithmetic. The host rounds to nearest; the sign of its error then gives the other modes."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.llvm.operations import loosely
from lanewise.sim.llvm.outline import outlined, rarely

from .elementwise import are_many, run
from .formats import replace, two_sum
from .integers import raw

QUIET = 1 << 51
_INVALID = 0xFFF8_0000_0000_0000


def propagate(d: Array, *operands: Array) -> Array:
    """`d` with the GPU's NaNs: the first operand that is one, made quiet, or else that of an invalid operation."""
    return loosely(rarely(d, np.isnan(d), _with_nans, d, *operands), d)


def _with_nans(d: Array, *operands: Array) -> Array:
    nan = np.array(_INVALID, np.uint64)
    for a in reversed(operands):
        nan = np.where(np.isnan(a), raw(a) | QUIET, nan)
    return replace(d, np.isnan(d), nan)


def exact_fma(a: float, b: float, c: float) -> float:
    """The rule that the compiled fma follows."""
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma(a: Array, b: Array, c: Array) -> Array:
    if not are_many(a, b, c):
        return np.asarray(np.frompyfunc(exact_fma, 3, 1)(a, b, c), np.float64)
    return run("fma_f64", np.float64, a, b, c)


def _direct(nearest: Array, rounding: str, error: Array, is_finite: Array | np.bool_) -> Array:
    """`nearest`, moved one step where it lies on the wrong side of the true result.

    Where the true result `is_finite` and `nearest` is too, `error` has the sign of (true - nearest).
    """
    error = np.where(is_finite, np.where(np.isinf(nearest), -nearest, error), 0)
    is_negative = np.signbit(nearest)
    is_inward = np.where(is_negative, error > 0, error < 0)
    moves = {"rm": error < 0, "rp": error > 0, "rz": is_inward}[rounding]
    return np.where(moves, raw(nearest) + 1 - is_inward * np.uint64(2), raw(nearest)).view(np.float64)


def fma(a: Array, b: Array, c: Array, rounding: str) -> Array:
    """The NaNs of this and the following functions are the host's: see `propagate`."""
    d = -_fma(-a, b, -c) if rounding == "rm" else _fma(a, b, c)  # rounding down, x - x is -0
    if rounding == "rn":
        return d
    d, a, b, c = np.broadcast_arrays(d, a, b, c)
    # The error of an fma, from Boldo and Muller, "Exact and approximated error of the FMA" (2011).
    product = a * b
    small, smallest = two_sum(c, _fma(a, b, -product))
    large, rest = two_sum(product, small)
    error = np.asarray((large - d) + rest + smallest)
    # Where that may have overflowed or underflowed, fractions decide.
    sizes = np.abs([a, b, c])
    is_finite = np.isfinite(sizes).all(axis=0)
    is_extreme = ((sizes > 2.0**400) | (sizes < 2.0**-400) & (sizes > 0)).any(axis=0)
    for index in map(tuple, np.argwhere(is_finite & is_extreme & np.isfinite(d))):
        exact = Fraction(a[index]) * Fraction(b[index]) + Fraction(c[index]) - Fraction(d[index])
        error[index] = (exact > 0) - (exact < 0)
    return _direct(d, rounding, error, is_finite)


def add(a: Array, b: Array, rounding: str) -> Array:
    return a + b if rounding == "rn" else outlined(_directed_sum, a, b, rounding)


def mul(a: Array, b: Array, rounding: str) -> Array:
    return a * b if rounding == "rn" else outlined(_directed_product, a, b, rounding)


def div(a: Array, b: Array, rounding: str) -> Array:
    return a / b if rounding == "rn" else outlined(_directed_quotient, a, b, rounding)


def sqrt(a: Array, rounding: str) -> Array:
    return np.sqrt(a) if rounding == "rn" else outlined(_directed_root, a, rounding)


def _directed_sum(a: Array, b: Array, rounding: str) -> Array:
    d = -(-a - b) if rounding == "rm" else a + b
    error = np.where(abs(a) > abs(b), b - (d - a), a - (d - b))  # Dekker's, which cannot overflow as Knuth's can
    return _direct(d, rounding, error, np.isfinite(a) & np.isfinite(b))


# These find the error among significands, where nothing overflows or underflows.


def _directed_product(a: Array, b: Array, rounding: str) -> Array:
    d, (x, x_exponent), (y, y_exponent) = a * b, np.frexp(a), np.frexp(b)
    error = _fma(x, y, -np.ldexp(d, -x_exponent - y_exponent))
    return _direct(d, rounding, error, np.isfinite(a) & np.isfinite(b))


def _directed_quotient(a: Array, b: Array, rounding: str) -> Array:
    d, (x, x_exponent), (y, y_exponent) = a / b, np.frexp(a), np.frexp(b)
    error = _fma(-np.ldexp(d, y_exponent - x_exponent), y, x) * y
    return _direct(d, rounding, error, np.isfinite(a) & np.isfinite(b) & (b != 0))


def _directed_root(a: Array, rounding: str) -> Array:
    d = np.sqrt(a)
    root, exponent = np.frexp(d)
    return _direct(d, rounding, _fma(-root, root, np.ldexp(a, -2 * exponent)), np.isfinite(a))
