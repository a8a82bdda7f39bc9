"""Floating-point formats: their bit patterns, and rounding into them.

Values are arrays of a type's carrier: floats for f32 and f64, raw bits for the rest. Every function here takes
one element at a time (f16, not f16x2). Every narrower value is exact in float64, which is the common currency.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.llvm.operations import loosely, numeric
from lanewise.sim.llvm.outline import outlined
from lanewise.sim.llvm.tables import look_up
from lanewise.sim.llvm.values import is_traced
from lanewise.specs.types import TYPES, ElementType

from .elementwise import run
from .integers import raw

F16, BF16, F32, F64 = (TYPES[name] for name in ("f16", "bf16", "f32", "f64"))

# Rounding to an integer, under the name of each of PTX's modes.
TO_INTEGRAL = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}


@dataclass(frozen=True)
class Patterns:
    """The bits of a format's special values."""

    sign: int
    nan: int  # the GPU's canonical NaN, which is also the mask of the magnitude
    infinity: int  # e4m3 has none: this is then its NaN, which is what overflow gives
    largest: int
    least_normal: int
    one: int


@cache
def patterns(type: ElementType) -> Patterns:
    sign = 1 << type.bits - 1
    least_normal = sign >> type.exponent_bits
    infinity = sign - 1 if type.name == "e4m3" else sign - least_normal
    ulp = least_normal >> type.fraction_bits  # tf32 leaves its low bits unused
    return Patterns(sign, sign - 1, infinity, infinity - ulp, least_normal, type.bias * least_normal)


def magnitude(a: Array, type: ElementType) -> Array:
    return raw(a) & patterns(type).nan


def is_nan(a: Array, type: ElementType) -> Array:
    if a.dtype.kind == "f":
        return np.isnan(a)
    bits = patterns(type)
    return magnitude(a, type) > min(bits.infinity, bits.nan - 1)


def replace(a: Array, where: Array, bits: Array | int) -> Array:
    """`a` with other bits in some places, which are usually few."""
    if not where.any():
        return a
    return np.where(where, raw(a).dtype.type(bits) if isinstance(bits, int) else bits, raw(a)).view(a.dtype)


def canonical(a: Array, type: ElementType) -> Array:
    """`a` with the GPU's NaN in place of every other."""
    if is_traced(a):
        return loosely(replace(numeric(a), is_nan(a, type), patterns(type).nan), a)
    return replace(a, is_nan(a, type), patterns(type).nan)


def flush(a: Array, type: ElementType) -> Array:
    """`a` with each subnormal number replaced by a zero of its sign."""
    bits = patterns(type)
    is_subnormal = magnitude(a, type) - 1 < bits.least_normal - 1
    return replace(a, is_subnormal, raw(a) & bits.sign) if is_subnormal.any() else a


def saturate(a: Array, type: ElementType) -> Array:
    """`a` limited to [+0, 1]. NaN becomes +0."""
    bits = patterns(type)
    return (np.minimum(raw(a), bits.one) * (raw(a) <= bits.infinity)).view(a.dtype)


def relu(a: Array, type: ElementType) -> Array:
    """+0 in place of everything with a minus sign. NaNs must be canonical."""
    return (raw(a) * (raw(a) < patterns(type).sign)).view(a.dtype)


def limit_to_finite(a: Array, type: ElementType) -> Array:
    """The largest finite number of that sign in place of each infinity."""
    bits = patterns(type)
    return replace(a, magnitude(a, type) == bits.infinity, raw(a) & bits.sign | bits.largest)


@cache
def _values(type: ElementType) -> Array:
    if type.dtype is None:
        return _small_values(type)
    with np.errstate(invalid="ignore"):
        return np.arange(1 << type.bits, dtype=type.raw).view(type.dtype).astype(np.float64)


def _small_values(type: ElementType) -> Array:
    """fp4, fp6 and the scales, one to a byte. Bits above the format's own are ignored."""
    codes, width = np.arange(256), type.exponent_bits + type.fraction_bits
    field, fraction = np.divmod(codes % (1 << width), 1 << type.fraction_bits)
    least = 1 if type.fraction_bits else 0  # ue8m0 has no zero
    size = np.ldexp((field >= least) + fraction / (1 << type.fraction_bits), np.maximum(field, least) - type.bias)
    if type.name.startswith("u"):
        return np.where(~codes % (1 << width), size, np.nan)
    return np.where(codes >> width & 1, -size, size)


def values_of(a: Array, type: ElementType) -> Array:
    """`decode`, by a table, for at most 16 bits."""
    return look_up(_values(type), a)


def decode(a: Array, type: ElementType) -> Array:
    """The values, as float64."""
    if type.bits > 16:
        return a.view(f"f{type.size}").astype(np.float64, copy=False)
    if type.bits == 16 and is_traced(a):  # a table is slow for a vector
        return decode(a.astype(np.uint32) << 16 if type is BF16 else run("f32_from_f16", np.uint32, a), F32)
    return values_of(a, type)


def encode(x: Array, type: ElementType, rounding: str = "rn", ftz: bool = False) -> Array:
    """float64 values rounded once into a narrower format, with the GPU's NaN."""
    if not is_traced(x):
        return _rounded(x, type, rounding, ftz)
    if type is F32 and rounding == "rn" and not ftz:
        return canonical(x.astype(np.float32), F32)
    return outlined(_rounded, x, type, rounding, bool(ftz))


def _rounded(x: Array, type: ElementType, rounding: str, ftz: bool) -> Array:
    bits, least_exponent = patterns(type), 1 - type.bias
    exponent = np.frexp(x)[1] - 1
    if not ftz:
        exponent = np.maximum(exponent, least_exponent)
    steps = np.abs(TO_INTEGRAL[rounding](np.ldexp(x, type.fraction_bits - exponent)))
    # The leading 1 of a normal number lands in the exponent field, as does a carry out of the fraction.
    ulp = bits.least_normal >> type.fraction_bits
    code = (exponent - least_exponent) * float(bits.least_normal) + steps * ulp
    code = np.where((steps == 0) | (code < bits.least_normal * ftz), 0, code)
    is_negative = np.signbit(x)
    overflows = np.isinf(x) | {"rn": True, "rz": False, "rm": is_negative, "rp": ~is_negative}[rounding]
    code = np.minimum(code, np.where(overflows, bits.infinity, bits.largest))
    code = np.where(np.isnan(x), bits.nan, code + is_negative * float(bits.sign))
    return code.astype(type.raw).view(type.carrier)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what rounding took from it (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def round_to_odd(nearest: Array, error: Array) -> Array:
    """`nearest + error`, with its last bit set if it is inexact: rounding that again is harmless."""
    is_inexact = np.abs(error) > 0
    is_too_large = is_inexact & (np.signbit(error) != np.signbit(nearest))
    return (raw(nearest) - is_too_large | is_inexact).view(nearest.dtype)
