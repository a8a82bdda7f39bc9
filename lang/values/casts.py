"""Conversions between types. Each rounds once, on every architecture."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lanewise.lang.codegen.builder import current
from lanewise.ptx import ir
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError
from lanewise.specs.types import TYPES

from . import integers
from .dtypes import UNSIGNED, DType, bf16, bool_, dtype_of, e4m3, e5m2, f16, f32, f64, i32, is_literal, tf32, u32
from .facts import Facts
from .scalar import Operators, Scalar, compute, is_value

FP8_TARGET = "sm_89"
_TF32_DROPPED = 13  # of f32's fraction bits


def require_value(*values: Any) -> None:
    for value in values:
        if not is_value(value):
            hint = "; index it to get one element" if hasattr(value, "shape") else ""
            hint = (
                "; for tiles, use the function of that name in lanewise.tile, as in lt.exp(t)"
                if isinstance(value, Operators)
                else hint
            )
            raise InputTypeError(f"expected a number, and got {value!r}{hint}")


def constant(value: Any, dtype: DType) -> Scalar:
    if dtype is bool_:
        return Scalar(dtype, constant=int(bool(value)))
    if dtype.is_integer:
        if not math.isfinite(value):
            raise InputError(f"{value} has no value as {dtype}")
        return integers.number(int(value), dtype)
    with np.errstate(all="ignore"):
        bits = int(np.array(float(value)).astype(dtype.dtype).view(f"u{dtype.size}"))
    return Scalar(dtype, constant=_round_bits_to_tf32(bits) if dtype is tf32 else bits)


def _round_bits_to_tf32(bits: Any) -> Any:
    half = 1 << _TF32_DROPPED - 1
    return (bits + (half - 1) + (bits >> _TF32_DROPPED & 1)) & (1 << 32) - 2 * half


def adopt(value: Any, dtype: DType) -> Scalar:
    """An implicit conversion: an integer literal has to fit."""
    if is_literal(value) and dtype.is_integer and not dtype.limits[0] <= value <= dtype.limits[1]:
        raise InputTypeError(f"{value} does not fit in {dtype}; convert the other value to a wider type with .astype")
    return cast(value, dtype)


def as_scalar(value: Any) -> Scalar:
    require_value(value)
    return value if isinstance(value, Scalar) else cast(value, dtype_of(value))


def cast(value: Any, dtype: DType) -> Scalar:
    require_value(value)
    if not isinstance(value, Scalar):
        return constant(value, dtype)
    source = value.dtype
    if source is dtype:
        return value
    if value.is_constant and _folds(value, dtype):
        return constant(value.value, dtype)
    if source is bool_:
        return select(value, constant(1, dtype), constant(0, dtype))
    if dtype is bool_:
        return (cast(value, f32) if source.is_restricted else value) != 0
    if source.is_integer:
        return integers.convert(value, dtype) if dtype.is_integer else _to_float(value, dtype)
    wide = value if source is f64 else _to_f32(value)
    if dtype.is_float:
        return _to_float(wide, dtype)
    whole = dtype if dtype.bits >= 32 else i32
    return integers.convert(compute(f"cvt.rzi.{whole.element}.{wide.dtype.element}", whole, wide), dtype)


def _folds(value: Scalar, dtype: DType) -> bool:
    """Whether the host is sure to convert this constant as the GPU would."""
    if not value.dtype.is_float:
        return not dtype.is_float or abs(value.constant) <= 256
    return value.value == 0 or (value.dtype is not f64 and dtype in (f32, f64) and not math.isnan(value.value))


def _require_fp8(dtype: DType) -> None:
    if not current().arch.has(FP8_TARGET):
        raise UnsupportedError(f"{dtype} is not supported on {current().arch}: it needs {FP8_TARGET}")


def _to_f32(value: Scalar) -> Scalar:
    """Exactly, from any float but f64."""
    if value.dtype in (f32, tf32):
        return Scalar(f32, value.terms, value.constant)
    if value.dtype is bf16:
        return bitcast(cast(bitcast(value, UNSIGNED[16]), u32) << 16, f32)
    if value.dtype in (e4m3, e5m2):
        _require_fp8(value.dtype)
        pair = current().pure(f"cvt.rn.f16x2.{value.dtype.element}x2", TYPES["b32"], value.register)
        value = compute("cvt.u16.u32", f16, pair)
    return compute("cvt.f32.f16", f32, value)


def _to_float(value: Scalar, dtype: DType) -> Scalar:
    """From an integer, an f32 or an f64."""
    source = value.dtype
    kind = (source if source.bits >= 32 else i32).element
    if source is dtype:
        return value
    if dtype in (f16, f32, f64) or (dtype is bf16 and source is f32):
        exact = source is f32 and dtype is f64
        return compute(f"cvt{'' if exact else '.rn'}.{dtype.element}.{kind}", dtype, value.register)
    if source is not f32:
        return _to_float(_round_to_odd(value, str(kind)), dtype)
    if dtype is tf32:
        return _to_tf32(value)
    _require_fp8(dtype)
    return compute(f"cvt.rn.satfinite.{dtype.element}x2.f32", dtype, constant(0, f32).register, value.register)


def _round_to_odd(value: Scalar, kind: str) -> Scalar:
    """To f32, with the last bit set if any was lost, so that rounding again gives what rounding once would."""
    cut = compute(f"cvt.rz.f32.{kind}", f32, value.register)
    back = cast(cut, value.dtype)
    return bitcast(bitcast(cut, u32) | cast(back != value, u32), f32)


def _to_tf32(value: Scalar) -> Scalar:
    if current().arch.has("sm_90"):
        return compute("cvt.rn.tf32.f32", tf32, value.register)
    # cvt.rna, the only one on sm_80, breaks ties away from zero.
    rounded = _round_bits_to_tf32(bitcast(value, u32))
    return bitcast(select(value != value, constant(0x7FFFE000, u32), rounded), tf32)


def bitcast(value: Any, dtype: DType) -> Scalar:
    value = as_scalar(value)
    source = value.dtype
    if source is dtype:
        return value
    if source.bits != dtype.bits or bool_ in (source, dtype):
        raise InputTypeError(f"cannot bitcast {source} to {dtype}: it needs two numeric types of the same width")
    if source.is_integer and dtype.is_integer:
        return integers.convert(value, dtype)
    if value.is_constant:
        bits = value.constant % (1 << dtype.bits)
        return Scalar(dtype, constant=bits) if dtype.is_float else integers.number(bits, dtype)
    if source.holder is dtype.holder:
        return Scalar.of(value.register, dtype)
    if dtype.is_float:
        return compute("cvt.u16.u32", dtype, integers.convert(value, UNSIGNED[dtype.bits]))
    return integers.convert(compute("cvt.u32.u16", UNSIGNED[dtype.bits], value), dtype)


def select(condition: Scalar, chosen: Scalar, other: Scalar) -> Scalar:
    """`chosen` where the bool is true; the two have one type."""
    dtype = chosen.dtype
    if condition.is_constant or chosen.same_as(other):
        return chosen if condition.constant else other
    if dtype is bool_:
        return (condition & chosen) | (~condition & other)
    facts: Facts | None = chosen.facts.either(other.facts) if dtype.is_integer else None
    lanes: list[Any] = [condition.lanes, chosen.lanes, other.lanes]
    listed = None if any(value is None for value in lanes) else np.where(*lanes)
    kind = f"f{dtype.bits}" if dtype in (f32, tf32, f64) else dtype.holder
    return compute(f"selp.{kind}", dtype, chosen, other, condition, facts=facts, lanes=listed)


def pack(values: list[Scalar]) -> ir.Register:
    """One register that holds these values of one type, the first in its low bits. They fill 32 or 64 bits."""
    builder, dtype = current(), values[0].dtype
    if len(values) == 1:
        return values[0].register
    if values[0].packed and [value.packed for value in values] == [
        (values[0].packed[0], n) for n in range(len(values))
    ]:
        return values[0].packed[0]
    if dtype.is_float and dtype.bits == 16 and not all(value.is_constant for value in values):
        return builder.pure("mov.b32", TYPES["b32"], ir.Vector(tuple(value.register for value in values)))
    fields = [cast(value if dtype is bool_ else bitcast(value, UNSIGNED[dtype.bits]), u32) for value in values]
    return sum((field << dtype.bits * place for place, field in enumerate(fields)), constant(0, u32)).register


def unpack(word: ir.Register, dtype: DType) -> list[Scalar]:
    """The values in a register that will not change, lowest first."""
    if dtype.bits >= 32:
        return [Scalar.of(word, dtype)]
    if dtype.is_float and dtype.bits == 16:
        halves = [current().register(dtype.holder) for _ in range(2)]
        current().emit("mov.b32", ir.Vector(tuple(halves)), word)
        values = [Scalar.of(half, dtype) for half in halves]
    else:
        fields = [cast(Scalar.of(word, u32) >> place, UNSIGNED[dtype.bits]) for place in range(0, 32, dtype.bits)]
        values = [field != 0 if dtype is bool_ else bitcast(field, dtype) for field in fields]
    for place, value in enumerate(values):
        value.packed = word, place
    return values
