"""Conversions between number formats, on arrays of each type's carrier."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.llvm.operations import loosely
from lanewise.sim.llvm.outline import rarely
from lanewise.sim.llvm.tables import look_up
from lanewise.sim.llvm.values import is_traced
from lanewise.specs.types import ElementType

from . import doubles
from .elementwise import are_many, run
from .formats import (
    BF16,
    F16,
    F32,
    F64,
    TO_INTEGRAL,
    canonical,
    decode,
    encode,
    is_nan,
    patterns,
    replace,
    round_to_odd,
    two_sum,
)
from .integers import limits, raw


def to_f32(a: Array, source: ElementType) -> Array:
    """f16, bf16 or fp8 bits as float32. bf16 is only shifted, so its NaNs keep their payloads."""
    if source is BF16:
        return np.left_shift(a, 16, dtype=np.uint32).view(np.float32)
    if source is F16 and are_many(a):
        return run("f32_from_f16", np.uint32, a).view(np.float32)
    return canonical(decode(a, source).astype(np.float32), F32)


def from_f32(a: Array, target: ElementType, rounding: str = "rn") -> Array:
    """float32 values rounded to f16, bf16, tf32 or fp8 bits."""
    if rounding == "rn" and target in (F16, BF16) and are_many(a):
        return run(f"{target.name}_from_f32", np.uint16, raw(a))
    if target.bits == 8:  # so narrow that the low half of an f32 matters only in being zero or not
        return look_up(_table(BF16, target, rounding), raw(a) >> 16 | (raw(a) << 16 != 0))
    return encode(decode(a, F32), target, rounding)


@cache
def _table(source: ElementType, target: ElementType, rounding: str) -> Array:
    with np.errstate(all="ignore"):
        return encode(decode(np.arange(1 << source.bits), source), target, rounding)


def convert(a: Array, source: ElementType, target: ElementType, rounding: str = "rn", ftz: bool = False) -> Array:
    """From one floating-point format to another. `ftz` flushes the result."""
    if source is F32 and target is not F64 and not ftz:
        return from_f32(a, target, rounding)
    if target is F32 and source is not F64 and not ftz:
        return to_f32(a, source)
    if source.bits == 8 and target.bits == 16:
        return look_up(_table(source, target, rounding), a)
    x = decode(a, source)
    d = x if target is F64 else encode(x, target, rounding, ftz)
    if F64 in (source, target):
        return loosely(rarely(d, np.isnan(x), _carry_payload, d, a, source, target), d)
    return d


def _carry_payload(d: Array, a: Array, source: ElementType, target: ElementType) -> Array:
    """Conversions to and from f64 keep a NaN's sign and the top of its payload, and make it quiet."""
    fraction = raw(a).astype(np.uint64) << 64 - source.fraction_bits >> 64 - target.fraction_bits
    sign = (raw(a) >> source.bits - 1).astype(np.uint64) << target.bits - 1
    bits = patterns(target)
    return replace(d, is_nan(a, source), (sign | bits.infinity | bits.least_normal >> 1 | fraction).astype(target.raw))


def from_integer(a: Array, target: ElementType, rounding: str = "rn") -> Array:
    if rounding == "rn" and is_traced(a):
        if target is F16:  # whatever f32 would round is too large for f16
            return from_f32(a.astype(np.float32), F16)
        if target is not BF16:  # LLVM rounds even 64 bits once, which numpy does not promise
            return a.astype(target.carrier)
    if a.itemsize < 8:
        if target is F64 or (target is F32 and rounding == "rn"):
            return a.astype(target.carrier)
        return encode(a.astype(np.float64), target, rounding)
    high, low = (a >> 32) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64)
    if target is F64:
        return doubles.add(high, low, rounding)
    return encode(round_to_odd(*two_sum(high, low)), target, rounding)


def to_integer(a: Array, source: ElementType, target: ElementType, rounding: str) -> Array:
    """Saturates. NaN gives 0, or the top bit alone if either type has 64 bits."""
    x = TO_INTEGRAL[rounding](decode(a, source))
    low, high = limits(target)
    d = np.clip(x, float(low), np.nextafter(high + 1.0, 0)).astype(target.carrier)
    if target.bits == 64:  # float64 cannot hold the greatest value
        d = replace(d, x >= high + 1.0, high)
    return replace(d, np.isnan(x), 1 << target.bits - 1 if 64 in (source.bits, target.bits) else 0)


def to_integral(a: Array, type: ElementType, rounding: str) -> Array:
    """Rounds to a whole number in the same format."""
    if type is F64:
        return doubles.propagate(TO_INTEGRAL[rounding](a), a)
    if type is F32:
        return canonical(TO_INTEGRAL[rounding](a), type)
    return from_f32(TO_INTEGRAL[rounding](to_f32(a, type)), type)
