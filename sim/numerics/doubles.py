"""f64 arithmetic. The host rounds to nearest; the sign of its error then gives the other modes."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.llvm.operations import loosely
from lanewise.sim.llvm.outline import rarely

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


def _direct(nearest: Array, rounding: str, error: Array, exact_error: Callable[..., Any], *operands: Array) -> Array:
    """`nearest`, moved one step where it lies on the wrong side of the true result.

    `error` has the sign of (true - nearest) unless its calculation overflowed or underflowed. Where it may have,
    `exact_error(nearest, *operands)` decides, on fractions.
    """
    nearest, *arrays = np.broadcast_arrays(nearest, *operands)
    sizes = np.abs(arrays)
    is_finite = np.isfinite(sizes).all(axis=0)
    is_extreme = ((sizes > 2.0**400) | (sizes < 2.0**-400) & (sizes > 0)).any(axis=0)
    error = np.where(is_finite, np.where(np.isinf(nearest), -nearest, error), 0)
    for index in map(tuple, np.argwhere(is_finite & is_extreme & np.isfinite(nearest))):
        exact = exact_error(Fraction(nearest[index]), *(Fraction(a[index]) for a in arrays))
        error[index] = (exact > 0) - (exact < 0)
    direction = {"rm": -np.inf, "rp": np.inf, "rz": np.copysign(np.inf, -nearest)}[rounding]
    return np.where(error * direction > 0, np.nextafter(nearest, direction), nearest)


def fma(a: Array, b: Array, c: Array, rounding: str) -> Array:
    """The NaNs of this and the following functions are the host's: see `propagate`."""
    d = -_fma(-a, b, -c) if rounding == "rm" else _fma(a, b, c)  # rounding down, x - x is -0
    if rounding == "rn":
        return d
    # The error of an fma, from Boldo and Muller, "Exact and approximated error of the FMA" (2011).
    product = a * b
    small, smallest = two_sum(c, _fma(a, b, -product))
    large, rest = two_sum(product, small)
    error = (large - d) + rest + smallest
    return _direct(d, rounding, error, lambda d, a, b, c: a * b + c - d, a, b, c)


def add(a: Array, b: Array, rounding: str) -> Array:
    return a + b if rounding == "rn" else fma(a, np.ones(1), b, rounding)


def mul(a: Array, b: Array, rounding: str) -> Array:
    d = a * b
    return d if rounding == "rn" else _direct(d, rounding, _fma(a, b, -d), lambda d, a, b: a * b - d, a, b)


def div(a: Array, b: Array, rounding: str) -> Array:
    d = a / b
    if rounding == "rn":
        return d
    divisor = np.where(b == 0, np.nan, b)  # an infinity from division by zero is exact
    return _direct(d, rounding, _fma(-d, b, a) * np.sign(b), lambda d, a, b: a / b - d, a, divisor)


def sqrt(a: Array, rounding: str) -> Array:
    d = np.sqrt(a)
    return d if rounding == "rn" else _direct(d, rounding, _fma(-d, d, a), lambda d, a: a - d * d, a)
