"""IEEE arithmetic as the GPU does it: one rounding in any mode, flushing to zero, and its NaNs.

Operands are arrays of the type's carrier, and broadcast. `type` is f16, bf16, their pairs, f32 or f64, and
`rounding` is "rn", "rz", "rm" or "rp". Callers turn numpy's floating-point warnings off.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy import ndarray as Array

from lanewise.specs.types import ElementType

from . import doubles
from .conversions import from_f32, to_f32
from .elementwise import are_many, run, spread
from .formats import (
    F32,
    F64,
    canonical,
    decode,
    encode,
    flush,
    is_nan,
    magnitude,
    patterns,
    replace,
    round_to_odd,
    two_sum,
)
from .integers import elements, packed

# The flags of the loop `fma_directed`.
_DIRECTIONS = {"rz": (0, 0, 0), "rp": (1, 0, 0), "rm": (0, 1, 0), "odd": (0, 0, 1)}


def each_element(function: Callable[..., Array], type: ElementType, *operands: Array) -> Array:
    """`function(*operands, element type)`, on both halves if the type is a pair."""
    if type.count == 1:
        return function(*operands, type)
    # numpy is slow to broadcast across an innermost axis of two.
    element, shape = type.element, np.broadcast(*operands).shape
    halves = [elements(spread(a, shape), element.raw) for a in operands]
    return packed(function(*halves, element))


@cache
def _constant(bits: int, type: ElementType) -> Array:
    return np.full(type.count, bits, type.element.raw).view(type.carrier).reshape(())


def _one(type: ElementType) -> Array:
    return _constant(patterns(type.element).one, type)


def fma_reference(a: Array, b: Array, c: Array, type: ElementType, rounding: str, ftz: bool) -> Array:
    """The rule for f32 and narrower, whose products are exact in float64."""
    if ftz:
        a, b, c = flush(a, type), flush(b, type), flush(c, type)
    product, addend = decode(a, type) * decode(b, type), decode(c, type)
    total = round_to_odd(*two_sum(product, addend))
    if rounding == "rm":  # rounding down, x - x is -0
        total = np.where(total == 0, -(-product - addend), total)
    return encode(total, type, rounding, ftz)


def _needs_flushing(type: ElementType, d: Array, *operands: Array) -> bool:
    """Whether .ftz could change `d`: an operand is subnormal, or `d` is, or it may have been rounded up from there."""
    least_normal = patterns(type).least_normal
    return any((magnitude(a, type) - 1).min() < least_normal for a in (d, *operands))


def fma(a: Array, b: Array, c: Array, type: ElementType = F32, rounding: str = "rn", ftz: bool = False) -> Array:
    if type.count == 2:
        return each_element(lambda a, b, c, element: fma(a, b, c, element, rounding, ftz), type, a, b, c)
    if type is F64:
        return doubles.propagate(doubles.fma(a, b, c, rounding), b, c, a)
    if not are_many(a, b, c) or (type is not F32 and rounding != "rn"):
        return fma_reference(a, b, c, type, rounding, ftz)
    if type is not F32:
        wide = run("fma_directed", np.uint32, *(to_f32(x, type) for x in (a, b, c)), flags=_DIRECTIONS["odd"])
        d = from_f32(wide.view(np.float32), type)
    elif rounding == "rn":
        d = run("fma", np.uint32, a, b, c).view(np.float32)
    else:
        d = run("fma_directed", np.uint32, a, b, c, flags=_DIRECTIONS[rounding]).view(np.float32)
    return fma_reference(a, b, c, type, rounding, ftz) if ftz and _needs_flushing(type, d, a, b, c) else d


def _nearest_f32(name: str, function: np.ufunc, a: Array, b: Array, ftz: bool) -> Array | None:
    """The common case, or None where flushing has a say."""
    d = run(name, np.uint32, a, b).view(np.float32) if are_many(a, b) else canonical(function(a, b), F32)
    return None if ftz and _needs_flushing(F32, d, a, b) else d


def _add_halves(a: Array, b: Array, type: ElementType) -> Array:
    """f32 has over twice the precision, so rounding a sum to it first does no harm."""
    return from_f32(add(to_f32(a, type), to_f32(b, type)), type)


def add(a: Array, b: Array, type: ElementType = F32, rounding: str = "rn", ftz: bool = False) -> Array:
    if type is F32 and rounding == "rn" and (d := _nearest_f32("add", np.add, a, b, ftz)) is not None:
        return d
    if type is F64:
        return doubles.propagate(doubles.add(a, b, rounding), b, a)
    if type.element.bits == 16 and rounding == "rn" and not ftz:
        return each_element(_add_halves, type, a, b)
    return fma(a, _one(type), b, type, rounding, ftz)


def sub(a: Array, b: Array, type: ElementType = F32, rounding: str = "rn", ftz: bool = False) -> Array:
    if type is F32 and rounding == "rn" and (d := _nearest_f32("sub", np.subtract, a, b, ftz)) is not None:
        return d
    if type is F64:
        return doubles.propagate(doubles.add(a, -b, rounding), b, a)
    bits = patterns(type.element)
    return fma(b, _constant(bits.sign | bits.one, type), a, type, rounding, ftz)


def mul(a: Array, b: Array, type: ElementType = F32, rounding: str = "rn", ftz: bool = False) -> Array:
    if type is F32 and rounding == "rn" and (d := _nearest_f32("mul", np.multiply, a, b, ftz)) is not None:
        return d
    if type is F64:
        return doubles.propagate(doubles.mul(a, b, rounding), b, a)
    neutral_zero = 0 if rounding == "rm" else patterns(type.element).sign
    return fma(a, b, _constant(neutral_zero, type), type, rounding, ftz)


# An inexact quotient or root of f32 values is never so near an f32 value, or the midpoint of two, that rounding
# to float64 lands on it. So rounding twice does no harm.


def div(a: Array, b: Array, type: ElementType = F32, rounding: str = "rn", ftz: bool = False) -> Array:
    if type is F64:
        return doubles.propagate(doubles.div(a, b, rounding), a, b)
    if ftz:
        a, b = flush(a, type), flush(b, type)
    elif rounding == "rn":
        return canonical(a / b, type)
    return encode(decode(a, type) / decode(b, type), type, rounding, ftz)


def rcp(a: Array, type: ElementType = F32, rounding: str = "rn", ftz: bool = False) -> Array:
    return div(_one(type), a, type, rounding, ftz)


def sqrt(a: Array, type: ElementType = F32, rounding: str = "rn", ftz: bool = False) -> Array:
    if type is F64:
        return doubles.propagate(doubles.sqrt(a, rounding), a)
    if ftz:
        a = flush(a, type)
    return canonical(np.sqrt(a), type) if rounding == "rn" else encode(np.sqrt(decode(a, type)), type, rounding)


def extreme_reference(a: Array, b: Array, type: ElementType, greater: bool) -> Array:
    """The greater or the lesser operand. +0 is above -0, and a NaN loses to any number."""

    def rank(x: Array) -> Array:
        signed = x.view(f"i{x.itemsize}")
        return signed ^ (signed >> type.bits - 1 & patterns(type).nan)

    a_wins = (rank(a) > rank(b) if greater else rank(a) < rank(b)) & ~is_nan(a, type) | is_nan(b, type)
    d = np.where(a_wins, a, b)
    return doubles.propagate(d, b, a) if type is F64 else canonical(d, type)


def _extreme(a: Array, b: Array, type: ElementType, ftz: bool, keep_nan: bool, greater: bool) -> Array:
    if type.count == 2:
        return each_element(lambda a, b, element: _extreme(a, b, element, ftz, keep_nan, greater), type, a, b)
    if type is F32 and are_many(a, b):
        d = run("extreme", np.uint32, a, b, flags=(int(greater),)).view(np.float32)
    elif type.bits == 16 and are_many(a, b):
        d = from_f32(_extreme(to_f32(a, type), to_f32(b, type), F32, False, False, greater), type)
    else:
        d = extreme_reference(a, b, type, greater)
    if keep_nan:
        d = replace(d, is_nan(a, type) | is_nan(b, type), patterns(type).nan)
    return flush(d, type) if ftz else d


def minimum(a: Array, b: Array, type: ElementType = F32, ftz: bool = False, keep_nan: bool = False) -> Array:
    return _extreme(a, b, type, ftz, keep_nan, greater=False)


def maximum(a: Array, b: Array, type: ElementType = F32, ftz: bool = False, keep_nan: bool = False) -> Array:
    return _extreme(a, b, type, ftz, keep_nan, greater=True)
