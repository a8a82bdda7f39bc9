"""IEEE arithmetic as the GPU does it: one rounding in any mode, flushing to zero, and its NaNs.

Operands are arrays of the type's carrier, and broadcast. `type` is f16, bf16, their pairs, f32 or f64, and
`rounding` is "rn", "rz", "rm" or "rp". Callers turn numpy's floating-point warnings off.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.llvm.operations import numeric
from lanewise.sim.llvm.outline import outlined, rarely
from lanewise.sim.llvm.values import is_traced
from lanewise.specs.types import ElementType

from . import doubles
from .conversions import from_f32, to_f32
from .elementwise import are_many, run, spread, traced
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
    if is_traced(*operands):
        wholes = traced(*operands)
    else:  # numpy is slow to broadcast across an innermost axis of two
        shape = np.broadcast(*operands).shape
        wholes = [spread(a, shape) for a in operands]
    element = type.element
    return packed(function(*[elements(a, element.raw) for a in wholes], element))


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


def _flushed(
    d: Array, type: ElementType, operands: tuple[Array, ...], rule: Callable[..., Array], *given: Any
) -> Array:
    """`rule(*given)`, which is `d` but for .ftz.

    That matters only if an operand is subnormal, or `d` is, or it may have been rounded up from there.
    """
    least_normal = patterns(type).least_normal
    if is_traced(d):
        least = reduce(np.minimum, (magnitude(numeric(a), type) - 1 for a in traced(d, *operands)))
        return rarely(d, least < least_normal, rule, *map(numeric, given))
    return rule(*given) if any((magnitude(a, type) - 1).min() < least_normal for a in (d, *operands)) else d


def _fma_halves(a: Array, b: Array, c: Array, type: ElementType) -> Array:
    wide = run("fma_directed", np.uint32, *(to_f32(x, type) for x in (a, b, c)), flags=_DIRECTIONS["odd"])
    return from_f32(wide.view(np.float32), type)


def fma(a: Array, b: Array, c: Array, type: ElementType = F32, rounding: str = "rn", ftz: bool = False) -> Array:
    if type.count == 2:
        return each_element(lambda a, b, c, element: fma(a, b, c, element, rounding, ftz), type, a, b, c)
    if type is F64:
        return doubles.propagate(doubles.fma(a, b, c, rounding), b, c, a)
    if not are_many(a, b, c) or (type is not F32 and rounding != "rn"):
        return outlined(fma_reference, a, b, c, type, rounding, ftz)
    if type is not F32:
        d = outlined(_fma_halves, a, b, c, type)
    elif rounding == "rn":
        d = run("fma", np.uint32, a, b, c).view(np.float32)
    else:
        d = run("fma_directed", np.uint32, a, b, c, flags=_DIRECTIONS[rounding]).view(np.float32)
    return _flushed(d, type, (a, b, c), fma_reference, a, b, c, type, rounding, ftz) if ftz else d


_NEAREST = {"add": np.add, "sub": np.subtract, "mul": np.multiply}


def _as_fma(name: str, a: Array, b: Array, type: ElementType, rounding: str) -> tuple[Array, Array, Array]:
    """The operands of the fma that gives a sum, a difference or a product."""
    bits = patterns(type.element)
    if name == "mul":
        return a, b, _constant(0 if rounding == "rm" else bits.sign, type)
    return (a, _one(type), b) if name == "add" else (b, _constant(bits.sign | bits.one, type), a)


def _flushing_reference(name: str, a: Array, b: Array, type: ElementType) -> Array:
    return fma_reference(*_as_fma(name, a, b, type, "rn"), type, "rn", True)


def _binary(name: str, a: Array, b: Array, type: ElementType, rounding: str, ftz: bool) -> Array:
    if rounding != "rn":
        return fma(*_as_fma(name, a, b, type, rounding), type, rounding, ftz)
    if type.count == 2:
        return each_element(lambda a, b, element: _binary(name, a, b, element, rounding, ftz), type, a, b)
    if type is not F32:  # f32 has over twice the precision, so rounding to it first does no harm
        d = from_f32(_binary(name, to_f32(a, type), to_f32(b, type), F32, rounding, False), type)
    else:
        d = run(name, np.uint32, a, b).view(np.float32) if are_many(a, b) else canonical(_NEAREST[name](a, b), F32)
    return _flushed(d, type, (a, b), _flushing_reference, name, a, b, type) if ftz else d


def add(a: Array, b: Array, type: ElementType = F32, rounding: str = "rn", ftz: bool = False) -> Array:
    if type is F64:
        return doubles.propagate(doubles.add(a, b, rounding), b, a)
    return _binary("add", a, b, type, rounding, ftz)


def sub(a: Array, b: Array, type: ElementType = F32, rounding: str = "rn", ftz: bool = False) -> Array:
    if type is F64:
        return doubles.propagate(doubles.add(a, -b, rounding), b, a)
    return _binary("sub", a, b, type, rounding, ftz)


def mul(a: Array, b: Array, type: ElementType = F32, rounding: str = "rn", ftz: bool = False) -> Array:
    if type is F64:
        return doubles.propagate(doubles.mul(a, b, rounding), b, a)
    return _binary("mul", a, b, type, rounding, ftz)


# An inexact quotient or root of f32 values is never so near an f32 value, or the midpoint of two, that rounding
# to float64 lands on it. So rounding twice does no harm.


def div(a: Array, b: Array, type: ElementType = F32, rounding: str = "rn", ftz: bool = False) -> Array:
    if type is F64:
        return doubles.propagate(doubles.div(a, b, rounding), a, b)
    if rounding != "rn":
        return _div_reference(a, b, type, rounding, ftz)
    d = canonical(a / b, type)
    return _flushed(d, type, (a, b), _div_reference, a, b, type, rounding, ftz) if ftz else d


def _div_reference(a: Array, b: Array, type: ElementType, rounding: str, ftz: bool) -> Array:
    if ftz:
        a, b = flush(a, type), flush(b, type)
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
