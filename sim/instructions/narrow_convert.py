"""cvt to and from fp6, fp4 and the scales of blocks. What the ISA leaves open is as in CUDA's cuda_fp8.hpp."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.isa.table import Op, pure
from lanewise.sim.numerics.conversions import to_f32
from lanewise.sim.numerics.formats import BF16, F32, decode, encode, magnitude, patterns, relu
from lanewise.specs.architectures import BLACKWELL
from lanewise.specs.types import ElementType

_PAIRS = "e2m1x2 e2m3x2 e3m2x2"
_SCALES: dict[str, Any] = {"rnd": "rz rp", "requires": BLACKWELL}
_SCALE_NAN = 0xFF


def _pair(high: Array, low: Array, type: ElementType) -> Array:
    return high.astype(type.raw) << type.bits // 2 | low.astype(type.raw)


@cache
def _boundaries(type: ElementType) -> Array:
    """The least f32 that rounds to each code after 0. A tie goes to the even one."""
    sizes = decode(np.arange(1 << type.bits - 1), type)
    halfway = ((sizes[:-1] + sizes[1:]) / 2).astype(np.float32).view(np.uint32)
    return halfway + (np.arange(1, len(sizes), dtype=np.uint32) & 1)


@pure("cvt.rn.satfinite{.relu}.narrow.f32", "d:narrow = a:f32, b:f32", narrow=_PAIRS, requires=BLACKWELL)
def narrow_pair_from_f32(op: Op, a: Array, b: Array) -> Array:
    """A NaN becomes the largest positive value."""
    type = op.narrow.element

    def rounded(x: Array) -> Array:
        size, is_negative = np.searchsorted(_boundaries(type), magnitude(x, F32), "right"), np.signbit(x) & ~np.isnan(x)
        return np.where(is_negative, 0 if op.relu else size | 1 << type.bits - 1, size)

    return _pair(rounded(a), rounded(b), op.narrow)


@pure("cvt.rn{.relu}.dtype.atype", "d:dtype = a:atype", dtype="f16x2", atype=_PAIRS, requires=BLACKWELL)
@pure("cvt.rn.dtype.atype", "d:dtype = a:atype", dtype="bf16x2", atype="ue8m0x2", requires=BLACKWELL)
def half_pair_from_narrow(op: Op, a: Array) -> Array:
    type, width = op.dtype.element, op.atype.bits // 2
    halves = encode(decode(np.arange(1 << width), op.atype.element), type)
    halves = relu(halves, type) if op.relu else halves
    return _pair(halves[a >> width], halves[a % (1 << width)], op.dtype)


def _scale(op: Op, x: Array) -> Array:
    """The sign is dropped. Zero gives the least scale, 2^-127, and without .satfinite what is too large gives NaN."""
    size, bits = magnitude(x, F32), patterns(F32)
    code = size >> F32.fraction_bits
    if op.rnd == "rp":
        code = code + ((size % bits.least_normal != 0) & (size > bits.least_normal // 2) & (size < bits.infinity))
    return np.where(np.isnan(x), _SCALE_NAN, np.minimum(code, _SCALE_NAN - op.satfinite))


@pure("cvt.rnd{.satfinite}.dtype.f32", "d:dtype = a:f32, b:f32", dtype="ue8m0x2", **_SCALES)
def scales_from_f32(op: Op, a: Array, b: Array) -> Array:
    return _pair(_scale(op, a), _scale(op, b), op.dtype)


@pure("cvt.rnd{.satfinite}.dtype.bf16x2", "d:dtype = a:bf16x2", dtype="ue8m0x2", **_SCALES)
def scales_from_bf16(op: Op, a: Array) -> Array:
    return scales_from_f32(op, to_f32((a >> 16).astype(np.uint16), BF16), to_f32(a.astype(np.uint16), BF16))
