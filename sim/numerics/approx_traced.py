"""Twins, for traced values, of the functions in `approx` that softmax lives on. They stay within 32 bits."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from lanewise.sim.llvm.operations import numeric
from lanewise.sim.llvm.outline import outlined
from lanewise.sim.llvm.tables import look_up
from lanewise.specs.interpolator import OFFSET_BITS, SCALE, interpolators

from . import floats
from .approx import FRACTION, divisor_scale, square_of
from .formats import F32, canonical, patterns

_BITS = patterns(F32)
_LOST_BITS = SCALE - 24


@cache
def _columns(name: str) -> list[np.ndarray]:
    """The lost bits of a base share a word with the curve."""
    base, slope, curve = interpolators()[name].columns
    lost = base & (1 << _LOST_BITS) - 1
    return [column.astype(np.int32) for column in (base >> _LOST_BITS, slope, curve << _LOST_BITS | lost)]


def _sum(name: str, position: Any) -> Any:
    """In units of 2^-24. The product with the slope is too wide, and is taken in two parts."""
    base, slope, rest = (look_up(column, position >> OFFSET_BITS) for column in _columns(name))
    offset = position & (1 << OFFSET_BITS) - 1
    low = (rest & (1 << _LOST_BITS) - 1) + (rest >> _LOST_BITS) * square_of(offset) + slope * (offset & 0xFF)
    return base + ((low >> 8) + slope * (offset >> 8) >> _LOST_BITS - 8)


def _flushed(bits: Any) -> Any:
    return np.where(bits < _BITS.least_normal, 0, bits)


def _ex2(x: Any, ftz: bool) -> Any:
    low = (x < -126) & (not ftz)
    limited = np.where(low, x * np.float32(0.5), x).clip(-127, 128)
    fixed = (limited * np.float32(2**23)).astype(np.int32)
    fixed = fixed - ((fixed < 0) & (fixed & FRACTION != 0))
    y = _flushed((fixed & ~FRACTION) + (_sum("ex2", fixed & FRACTION) >> 1) + (126 << 23)).view(np.float32)
    return np.where(np.isnan(x), x, y * np.where(low, y, np.float32(1)))


def ex2(x: Any, ftz: bool) -> Any:
    return canonical(outlined(_ex2, numeric(x), ftz), F32)


def _scaled_reciprocal(x: Any, ftz: bool, full: bool) -> Any:
    x = x * divisor_scale(x, ftz, full)
    size = x.view(np.int32) & _BITS.nan
    bits = _flushed(_sum("rcp", (size & FRACTION) << 1) + (252 - (size >> 23) << 23))
    bits = np.where(size < _BITS.least_normal, _BITS.infinity, bits)
    return np.where(np.isnan(x), x, np.copysign(bits.view(np.float32), x))


def rcp(x: Any, ftz: bool) -> Any:
    x = numeric(x)
    return canonical(outlined(_scaled_reciprocal, x, ftz, not ftz) * divisor_scale(x, ftz, not ftz), F32)


def divide(a: Any, b: Any, ftz: bool, full: bool) -> Any:
    """Instructions that share a divisor, such as the sum of a row, share its reciprocal."""
    b = numeric(b)
    scaled = floats.mul(a, divisor_scale(b, ftz, full), ftz=ftz)
    return floats.mul(scaled, outlined(_scaled_reciprocal, b, ftz, full), ftz=ftz)
