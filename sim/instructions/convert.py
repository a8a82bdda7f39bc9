"""cvt, in all its forms."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.isa.effects import keeps_pointer
from lanewise.sim.isa.lowering import lowered
from lanewise.sim.isa.table import Illegal, Op, pure
from lanewise.sim.numerics.conversions import convert, from_f32, from_integer, to_f32, to_integer, to_integral
from lanewise.sim.numerics.formats import (
    BF16,
    F16,
    F32,
    canonical,
    decode,
    encode,
    flush,
    limit_to_finite,
    magnitude,
    patterns,
    relu,
    replace,
    saturate,
)
from lanewise.sim.numerics.integers import clamp, elements, limits, packed, raw
from lanewise.specs.evidence import Evidence
from lanewise.specs.types import TYPES, ElementType

from .evidence import isa_defined, machine_specific
from .floating import ROUNDINGS

_INTEGERS = "u8 u16 u32 u64 s8 s16 s32 s64"
_FLOATS = "f16 bf16 f32 f64"
_FP8_PAIRS = "e4m3x2 e5m2x2"
_TO_WHOLE = "rni rzi rmi rpi"
_ONE = "d:~dtype = a:~atype"
_TF32 = TYPES["tf32"]


def _can_overflow(op: Op) -> None:
    (low, high), (source_low, source_high) = limits(op.dtype), limits(op.atype)
    if op.sat and low <= source_low and source_high <= high:
        raise Illegal(f".sat has no use, as .{op.dtype} holds every .{op.atype}")


def _with_a_float(op: Op) -> None:
    types = {op.dtype, op.atype}
    if op.ftz and F32 not in types:
        raise Illegal(".ftz needs an .f32 source or result")
    if BF16 in types and op.sat:
        raise Illegal(".sat does not go with .bf16")
    if BF16 in types and any(type.bits == 8 for type in types):
        raise Illegal(".bf16 does not convert to or from 8-bit integers")


def _between_floats(op: Op) -> None:
    _with_a_float(op)
    if op.dtype is op.atype:
        if op.rnd and op.rnd not in _TO_WHOLE.split():
            raise Illegal("within one type, only .rni, .rzi, .rmi and .rpi apply")
    elif op.rnd in _TO_WHOLE.split():
        raise Illegal(f".{op.rnd} needs the same type on both sides")
    elif op.dtype.bits < op.atype.bits and not op.rnd:
        raise Illegal("a narrowing conversion needs a rounding mode")
    elif op.dtype.bits > op.atype.bits and op.rnd and op.atype is not BF16:
        raise Illegal("an exact conversion takes no rounding mode")
    if (op.relu or op.satfinite) and not (op.atype is F32 and op.dtype.bits == 16 and op.rnd in ("rn", "rz")):
        raise Illegal(".relu and .satfinite go with .rn or .rz from .f32 to a 16-bit type")
    if (op.relu or op.satfinite) and (op.ftz or op.sat):
        raise Illegal(".relu and .satfinite exclude .ftz and .sat")


def _bf16_gate(op: Op) -> str | None:
    """Before sm_90, bf16 converts only to and from f32."""
    if BF16 not in (op.dtype, op.atype):
        return None
    return "sm_80" if op.atype is F32 or (op.dtype is F32 and not op.ftz) else "sm_90"


def _limit(op: Op, d: Array, type: ElementType) -> Array:
    if op.sat:
        return saturate(d, type)
    if op.satfinite:
        d = limit_to_finite(d, type)
    return relu(d, type) if op.relu else d


@pure(
    "cvt{.sat}.dtype.atype",
    _ONE,
    dtype=_INTEGERS,
    atype=_INTEGERS,
    legal=_can_overflow,
    evidence=isa_defined,
    effects=keeps_pointer("a"),
)
@lowered
def integer_from_integer(op: Op, a: Array) -> Array:
    return (clamp(a, op.dtype) if op.sat else a).astype(op.dtype.carrier, copy=False)


@pure(
    "cvt.rnd{.ftz}{.sat}.dtype.atype",
    _ONE,
    rnd=ROUNDINGS,
    dtype=_FLOATS,
    atype=_INTEGERS,
    legal=_with_a_float,
    requires=_bf16_gate,
    evidence=isa_defined,
)
@lowered
def float_from_integer(op: Op, a: Array) -> Array:
    return _limit(op, from_integer(a, op.dtype, op.rnd), op.dtype)


@pure(
    "cvt.rnd{.ftz}{.sat}.dtype.atype",
    _ONE,
    rnd=_TO_WHOLE,
    dtype=_INTEGERS,
    atype=_FLOATS,
    legal=_with_a_float,
    requires=_bf16_gate,
    evidence=isa_defined,
)
@lowered
def integer_from_float(op: Op, a: Array) -> Array:
    return to_integer(flush(a, F32) if op.ftz else a, op.atype, op.dtype, op.rnd[:2])


@pure(
    "cvt{.rnd}{.ftz}{.sat}{.relu}{.satfinite}.dtype.atype",
    _ONE,
    rnd=f"{ROUNDINGS} {_TO_WHOLE}",
    dtype=_FLOATS,
    atype=_FLOATS,
    legal=_between_floats,
    requires=_bf16_gate,
    evidence=machine_specific,
)
@lowered
def float_from_float(op: Op, a: Array) -> Array:
    source, target = op.atype, op.dtype
    if op.ftz and source is F32 and target is not F16:  # ptxas drops .ftz there, which shows with .rm and .rp
        a = canonical(flush(a, F32), F32)
    if source is not target:
        d = convert(a, source, target, op.rnd or "rn", op.ftz and target is F32)
    elif op.rnd:
        d = to_integral(a, source, op.rnd[:2])
    else:  # a move, but for the 16-bit types, to which the GPU adds -0
        d = canonical(a, source) if source.bits == 16 else a
    return _limit(op, d, target)


def _pair(high: Array, low: Array) -> Array:
    return np.left_shift(high, 8 * high.itemsize, dtype=f"u{2 * high.itemsize}") | low


@pure(
    "cvt.rnd{.relu}{.satfinite}.dtype.f32",
    "d:~dtype = a:~f32, b:~f32",
    rnd="rn rz",
    dtype="f16x2 bf16x2",
    evidence=machine_specific,
)
@lowered
def half_pair_from_f32(op: Op, a: Array, b: Array) -> Array:
    type = op.dtype.element
    return _pair(*(_limit(op, from_f32(x, type, op.rnd), type) for x in (a, b)))


@pure(
    "cvt.rs{.relu}{.satfinite}.dtype.f32",
    "d:dtype = a:f32, b:f32, random:b32",
    dtype="f16x2 bf16x2",
    requires="sm_100a",
    evidence=Evidence.INFERRED,  # the ISA does not say how the random bits meet those that a subnormal result drops
)
def half_pair_at_random(op: Op, a: Array, b: Array, random: Array) -> Array:
    """The random bits are added to the first ones that are dropped, and the sum is cut."""
    type = op.dtype.element
    dropped = F32.fraction_bits - type.fraction_bits

    def rounded(x: Array, bits: Array) -> Array:
        exponent = np.maximum(np.frexp(x)[1] - 1, 1 - type.bias) - type.fraction_bits
        steps = np.floor(np.ldexp(np.abs(decode(x, F32)), -exponent) + bits % (1 << dropped) / (1 << dropped))
        return _limit(op, encode(np.copysign(np.ldexp(steps, exponent), x), type), type)

    return _pair(rounded(a, random >> 16), rounded(b, random))


def _to_fp8(op: Op, a: Array) -> Array:
    type = op.dtype.element
    largest = np.float32(decode(np.array(patterns(type).largest), type))
    return _limit(op, from_f32(np.clip(a, -largest, largest), type), type)


@pure(
    "cvt.rn.satfinite{.relu}.dtype.f32",
    "d:~dtype = a:~f32, b:~f32",
    dtype=_FP8_PAIRS,
    requires="sm_89",
    evidence=machine_specific,
)
@lowered
def fp8_pair_from_f32(op: Op, a: Array, b: Array) -> Array:
    return _pair(_to_fp8(op, a), _to_fp8(op, b))


@pure(
    "cvt.rn.satfinite{.relu}.dtype.f16x2",
    "d:~dtype = a:~f16x2",
    dtype=_FP8_PAIRS,
    requires="sm_89",
    evidence=machine_specific,
)
@lowered
def fp8_pair_from_f16(op: Op, a: Array) -> Array:
    return packed(_to_fp8(op, to_f32(elements(a, np.uint16), F16)))


@pure("cvt.rn{.relu}.f16x2.atype", "d:~f16x2 = a:~atype", atype=_FP8_PAIRS, requires="sm_89", evidence=machine_specific)
@lowered
def f16_pair_from_fp8(op: Op, a: Array) -> Array:
    return packed(_limit(op, convert(elements(a, np.uint8), op.atype.element, F16), F16))


@pure(
    "cvt.rnd.satfinite{.relu}.tf32.f32",
    "d:tf32 = a:~f32",
    rnd="rn rz",
    satfinite="satfinite",
    requires="sm_100",
    evidence=machine_specific,
)
@pure("cvt.rnd{.relu}.tf32.f32", "d:tf32 = a:~f32", rnd="rn rz", requires="sm_90", evidence=machine_specific)
@lowered
def tf32_from_f32(op: Op, a: Array) -> Array:
    return _limit(op, from_f32(a, _TF32, op.rnd), _TF32) & 0xFFFFE000


@pure("cvt.rna{.satfinite}.tf32.f32", "d:tf32 = a:~f32", evidence=machine_specific)
@lowered
def tf32_from_f32_ties_away(op: Op, a: Array) -> Array:
    """ptxas does this with integer instructions, which treat a NaN's bits as they treat an infinity's."""
    d = np.where(np.isfinite(a), raw(a) + 0x1000, raw(a)) & 0xFFFFE000
    return replace(d, magnitude(d, F32) >= patterns(F32).infinity, d - 0x2000) if op.satfinite else d


@pure("cvt.pack.sat.dtype.s32", "d:u32 = a, b", dtype="u16 s16", evidence=isa_defined)
@pure("cvt.pack.sat.dtype.s32.b32", "d:u32 = a:s32, b:s32, c", dtype="u8 s8 u4 s4 u2 s2", evidence=isa_defined)
@lowered
def pack(op: Op, a: Array, b: Array, c: Array | None = None) -> Array:
    width = op.dtype.bits
    high, low = (raw(clamp(x, op.dtype)) & (1 << width) - 1 for x in (a, b))
    return high << width | low if c is None else (c << width | high) << width | low
