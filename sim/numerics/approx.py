"""The approximate instructions, stated in plain numpy. `approx_compiled` and `approx_traced` have faster twins.

The GPU's special function unit reduces its argument to a position, looks up a sum in `specs.interpolator`, and
truncates it to f32. It flushes subnormal arguments and results, so without `.ftz` ptxas scales them round it.
Every step here is exact or is one IEEE operation: nothing depends on the host's libm.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from lanewise.sim.llvm.operations import two_to
from lanewise.sim.llvm.tables import look_up
from lanewise.sim.llvm.values import is_vector
from lanewise.specs.interpolator import (
    OFFSET_BITS,
    SCALE,
    TANH_FIRST_EXPONENT,
    TANH_FIRST_ROWS,
    TANH_INDEX_BITS,
    interpolators,
    square,
    squares,
)
from lanewise.specs.types import ElementType

from . import floats
from .formats import F64, decode, encode, flush

Single = Callable[[np.ndarray, bool], np.ndarray]  # an f32 function of (x, ftz)

NAN = 0x7FFFFFFF
FRACTION = 0x7FFFFF
TINY = np.float32(2.0**-126)
HUGE = np.float32(2.0**126)
REVOLUTIONS_PER_RADIAN = np.uint32(0x3E22F983).view(np.float32)
INDEX_BITS, FIRST_ROWS = np.array(TANH_INDEX_BITS), np.array(TANH_FIRST_ROWS)
LG2_LOST_BITS = SCALE - 36  # lg2 keeps 36 fraction bits of its sum


def square_of(offset: np.ndarray) -> np.ndarray:
    """A traced vector works it out faster than it could gather it."""
    return square(offset) if is_vector(offset) else look_up(squares(), offset)


def _sum(name: str, position: np.ndarray) -> np.ndarray:
    return interpolators()[name](position, look_up, square_of)


def _fields(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The unbiased exponent and the fraction bits."""
    bits = x.view(np.uint32).astype(np.int64)
    return (bits >> 23 & 0xFF) - 127, bits & FRACTION


def _flush(x: np.ndarray) -> np.ndarray:
    return np.where(abs(x) < TINY, np.copysign(np.float32(0), x), x)


def _keep_24_bits(x: np.ndarray) -> np.ndarray:
    return (x.view(np.uint64) >> 29 << 29).view(np.float64)


def _truncate(total: np.ndarray, exponent: np.ndarray | int = 0) -> np.ndarray:
    """A sum times 2^exponent, cut to f32."""
    return _flush(_keep_24_bits(total.astype(np.float64) * two_to(np.subtract(exponent, SCALE)))).astype(np.float32)


def _canonical(x: np.ndarray, invalid: np.ndarray | bool = False) -> np.ndarray:
    return np.where(np.isnan(x) | invalid, np.uint32(NAN), x.astype(np.float32).view(np.uint32)).view(np.float32)


def _tiny(x: np.ndarray, ftz: bool) -> np.ndarray:
    return (abs(x) < TINY) & (not ftz)


def _scaled(x: np.ndarray, where: np.ndarray, factor: float) -> np.ndarray:
    return np.where(where, x * np.float32(factor), x)


def ex2(x: np.ndarray, ftz: bool) -> np.ndarray:
    low = (x < -126) & (not ftz)
    fixed = (np.fmin(abs(np.nan_to_num(_scaled(x, low, 0.5))), 256) * 2**23).astype(np.int64)
    fixed = np.where(x < 0, np.where(fixed & FRACTION, ~fixed, -fixed), fixed)
    y = _truncate(_sum("ex2", fixed & FRACTION), fixed >> 23)
    return _canonical(np.where(low, y * y, y), np.isnan(x))


def lg2(x: np.ndarray, ftz: bool) -> np.ndarray:
    tiny = _tiny(x, ftz)
    x = _flush(_scaled(x, tiny, 2**24))
    exponent, fraction = _fields(x)
    total = (exponent << SCALE) + _sum("lg2", fraction) >> LG2_LOST_BITS
    y = _truncate(np.where(total < 0, -~total, total), LG2_LOST_BITS)
    y = np.select([x == 0, x == 1, x == np.inf], [-np.inf, 0, np.inf], y)
    return _canonical(np.where(tiny, y - 24, y), ~(x >= 0))


def _reciprocal(x: np.ndarray) -> np.ndarray:
    exponent, fraction = _fields(x)
    y = _truncate(_sum("rcp", fraction << 1), -exponent)
    return np.where((exponent == -127) | (exponent == 128), 1 / _flush(x), np.copysign(y, x))


def divisor_scale(x: np.ndarray, ftz: bool, full: bool) -> np.ndarray:
    """What keeps a tiny divisor from being flushed, and with `full` the reciprocal of a huge one."""
    return np.select([_tiny(x, ftz), (abs(x) > HUGE) & full], [np.float32(2**24), np.float32(0.25)], np.float32(1))


def rcp(x: np.ndarray, ftz: bool) -> np.ndarray:
    scale = divisor_scale(x, ftz, full=not ftz)
    return _canonical(_reciprocal(x * scale) * scale)


def rsqrt(x: np.ndarray, ftz: bool) -> np.ndarray:
    tiny = _tiny(x, ftz)
    x = _flush(_scaled(x, tiny, 2**24))
    exponent, fraction = _fields(x)
    position = (exponent & 1) << 23 | fraction
    y = _truncate(np.where(position == 0, 1 << SCALE, _sum("rsqrt", position)), -(exponent >> 1))
    y = np.where((x == 0) | (x == np.inf), 1 / x, y)
    return _canonical(_scaled(y, tiny, 2**12), ~(x >= 0))


def sqrt(x: np.ndarray, ftz: bool) -> np.ndarray:
    tiny = _tiny(x, ftz)
    x = _flush(_scaled(x, tiny, 2**24))
    exponent, fraction = _fields(x)
    y = _truncate(_sum("sqrt", (exponent & 1) << 23 | fraction), exponent >> 1)
    y = np.where((x == 0) | (x == np.inf), x, y)
    return _canonical(_scaled(y, tiny, 2**-12), ~(x >= 0))


def _wave(x: np.ndarray, quadrants_ahead: int) -> np.ndarray:
    """The sine of |x| plus some right angles."""
    revolutions = _keep_24_bits(abs(np.nan_to_num(x)).astype(np.float64) * REVOLUTIONS_PER_RADIAN)
    fixed = ((revolutions - np.floor(revolutions)) * 2**25).astype(np.int64)
    quadrant = (fixed >> 23) + quadrants_ahead
    y = _truncate(_sum("sin", np.where(quadrant & 1, ~fixed, fixed) & FRACTION))
    return np.where(quadrant & 2, -y, y)


def sin(x: np.ndarray, ftz: bool) -> np.ndarray:
    y = _wave(x, 0)
    return _canonical(np.where(np.signbit(x), -y, y), ~np.isfinite(x))


def cos(x: np.ndarray, ftz: bool) -> np.ndarray:
    return _canonical(_wave(x, 1), ~np.isfinite(x))


def tanh(x: np.ndarray, ftz: bool = False) -> np.ndarray:
    exponent, fraction = _fields(x)
    binade = exponent - TANH_FIRST_EXPONENT
    first_row, index_bits = (look_up(column, binade.clip(0, len(column) - 1)) for column in (FIRST_ROWS, INDEX_BITS))
    y = _truncate(_sum("tanh", (first_row << OFFSET_BITS) + (fraction >> 23 - OFFSET_BITS - index_bits)))
    y = np.select([binade < 0, binade >= len(TANH_INDEX_BITS)], [x, np.float32(1)], y)
    return _canonical(np.copysign(y, x), np.isnan(x))


def divide(a: np.ndarray, b: np.ndarray, ftz: bool, full: bool) -> np.ndarray:
    scale = divisor_scale(b, ftz, full)
    return floats.mul(floats.mul(a, scale, ftz=ftz), _reciprocal(b * scale), ftz=ftz)


@cache
def narrow_results(name: str, type: ElementType) -> np.ndarray:
    """Every result of ex2 or tanh in f16 or bf16: the f32 result, truncated, except that overflow gives infinity."""
    with np.errstate(all="ignore"):
        x = decode(np.arange(1 << 16, dtype=np.uint16), type).astype(np.float32)
        y = {"ex2": ex2, "tanh": tanh}[name](x, True).astype(np.float64)
        return encode(np.where(y >= 2.0 ** (type.bias + 1), np.inf, y), type, "rz")


def upper_word(single: Single, x: np.ndarray, is_root: bool) -> np.ndarray:
    """rcp or rsqrt of an f64 by its f32 function. Only the upper 32 bits are read, and only those are written."""
    significand, exponent = np.frexp(flush((x.view(np.uint64) >> 32 << 32).view(np.float64), F64))
    if is_root:
        significand, exponent = significand * (1 + (exponent & 1)), exponent >> 1
    y = np.ldexp(single(significand.astype(np.float32), True).astype(np.float64), -exponent)
    return (np.where(np.isnan(y), np.uint64(NAN), flush(y, F64).view(np.uint64) >> 32) << 32).view(np.float64)


def rsqrt_refined(single: Single, x: np.ndarray) -> np.ndarray:
    """rsqrt.approx.f64, which ptxas expands to one third-order step from the estimate in the upper word."""
    tiny = abs(x) < 2.0**-1022
    scaled = np.where(tiny, x * 2.0**54, x)
    estimate = upper_word(single, scaled, is_root=True)
    error = floats.fma(scaled, -(estimate * estimate), np.ones(1), F64)
    series = floats.fma(error, np.full(1, 0.375), np.full(1, 0.5), F64)
    y = floats.fma(series, estimate * error, estimate, F64)
    y = np.where((x == 0) | (x == np.inf), estimate, np.where(tiny, y * 2.0**27, y))
    y = np.where(x < 0, np.uint64(0xFFF8 << 48).view(np.float64), y)
    return np.where(np.isnan(x), floats.add(x, x, F64), y)
