"""Integer arithmetic that numpy lacks, on arrays of any width."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.sim.llvm.operations import high_product, intrinsic
from lanewise.sim.llvm.outline import outlined
from lanewise.sim.llvm.values import Value, is_vector
from lanewise.specs.types import ElementType, unsigned


def raw(a: np.ndarray) -> np.ndarray:
    """The bits of `a`, as unsigned integers."""
    return a.view(unsigned(8 * a.itemsize))


def elements(a: Any, element: np.dtype | type) -> Any:
    """The elements packed in each value, lowest first, along a new last axis."""
    if isinstance(a, Value):
        return a.recast(element)
    return np.asarray(a)[..., None].view(element)


def packed(parts: Any) -> Any:
    """The inverse of `elements`."""
    if isinstance(parts, Value):
        return parts.recast(unsigned(8 * parts.itemsize * parts.parts))
    return np.ascontiguousarray(parts).view(unsigned(8 * parts.itemsize * parts.shape[-1]))[..., 0]


def limits(type: ElementType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    if type.kind == "signed":
        return -(1 << type.bits - 1), (1 << type.bits - 1) - 1
    return 0, (1 << type.bits) - 1


def clamp(a: np.ndarray, type: ElementType) -> np.ndarray:
    """`a`, in its own dtype, limited to the range of `type`."""
    (low, high), own = limits(type), np.iinfo(a.dtype)
    return np.minimum(np.maximum(a, max(low, own.min)), min(high, own.max))


def low_bits(count: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A mask of the lowest `count` bits; all of them when `count` is the width or more."""
    return ~shift_left(~np.zeros((), dtype), count)


def shift_left(a: np.ndarray, count: np.ndarray) -> np.ndarray:
    return a << np.minimum(count, 8 * a.itemsize).astype(a.dtype)


def shift_right(a: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Fills with the sign if `a` is signed."""
    return a >> np.minimum(count, 8 * a.itemsize).astype(a.dtype)


def bit_length(a: Any) -> np.ndarray:
    """How many bits each unsigned value needs."""
    if isinstance(a, Value):
        return 8 * a.itemsize - intrinsic("ctlz", a, flag=False).astype(np.uint32)
    step = 1
    while step < 8 * a.itemsize:
        a = a | a >> step
        step *= 2
    return np.bitwise_count(a).astype(np.uint32)


def multiply_wide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.multiply(a, b, dtype=f"{a.dtype.kind}{2 * a.itemsize}")


def multiply_high(a: Any, b: Any) -> Any:
    """The upper half of the full product."""
    if a.itemsize < 8:
        return (multiply_wide(a, b) >> 8 * a.itemsize).astype(a.dtype)
    # In line, a long chain of 128-bit products takes LLVM minutes.
    return outlined(high_product if isinstance(a, Value) and not is_vector(a, b) else _high_by_halves, a, b)


def _high_by_halves(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a_low, a_high, b_low, b_high = raw(a) & 0xFFFFFFFF, raw(a) >> 32, raw(b) & 0xFFFFFFFF, raw(b) >> 32
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & 0xFFFFFFFF)
    high = (a_high * b_high + (first >> 32) + (second >> 32)).view(a.dtype)
    if a.dtype.kind == "i":  # read as unsigned, a negative factor is 2**64 too large
        high = high - (a >> 63 & b) - (b >> 63 & a)
    return high


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The quotient, rounded toward zero; 0 where `b` is."""
    # LLVM writes a 64-bit division for each lane, and is slow about it.
    return outlined(_quotient, a, b) if a.itemsize == 8 and is_vector(a, b) else _quotient(a, b)


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "u":
        return a // b
    flip = (a ^ b) >> 8 * a.itemsize - 1
    return ((raw(np.abs(a)) // raw(np.abs(b))).view(a.dtype) ^ flip) - flip
