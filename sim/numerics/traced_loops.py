"""What `elementwise.run` does with traced operands: each loop of `loops.py`, as a few of LLVM's instructions."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.sim.llvm import halves
from lanewise.sim.llvm.features import converts_halves
from lanewise.sim.llvm.operations import intrinsic, numeric
from lanewise.sim.llvm.outline import outlined, rarely

from .formats import BF16, F16, F32, canonical, decode, encode, patterns, replace, round_to_odd, two_sum, values_of
from .integers import raw


def add(a: Any, b: Any) -> Any:
    return canonical(a + b, F32)


def sub(a: Any, b: Any) -> Any:
    return canonical(a - b, F32)


def mul(a: Any, b: Any) -> Any:
    return canonical(a * b, F32)


def fma(a: Any, b: Any, c: Any) -> Any:
    return canonical(fma_f64(a, b, c), F32)


def fma_f64(a: Any, b: Any, c: Any) -> Any:
    return intrinsic("fma", numeric(a), numeric(b), numeric(c))


def fma_directed(a: Any, b: Any, c: Any, up: int, down: int, odd: int) -> Any:
    given = numeric(a), numeric(b), numeric(c), bool(up), bool(down), bool(odd)
    if not odd:
        return canonical(outlined(_directed, *given), F32)
    # Only 16-bit operands are rounded to odd. Their product is exact in f32, unless it leaves the normal range.
    product = a * b
    total, error = two_sum(product, c)
    is_extreme = ~np.isfinite(error) | (abs(product) < np.finfo(np.float32).tiny) & (a != 0) & (b != 0)
    return rarely(round_to_odd(total, error), is_extreme, _directed, *given)


def _directed(a: Any, b: Any, c: Any, up: bool, down: bool, odd: bool) -> Any:
    product, addend = decode(a, F32) * decode(b, F32), decode(c, F32)
    total, error = two_sum(product, addend)
    nearest = (-(-product - addend) if down else total).astype(np.float32)  # rounding down, x - x is -0
    excess, is_negative = nearest - total - error, np.signbit(nearest)
    is_inexact = abs(excess) > 0
    toward_zero = raw(nearest) - np.where(is_negative, excess < 0, excess > 0)
    return (toward_zero + (is_inexact & np.where(is_negative, down, up)) | is_inexact & odd).view(np.float32)


def extreme(a: Any, b: Any, greater: int) -> Any:
    a, b = numeric(a), numeric(b)
    chosen = np.where(np.isnan(b), a, np.where(a > b if greater else a < b, a, b))
    of_equals = raw(a) & raw(b) if greater else raw(a) | raw(b)  # +0 is above -0
    return canonical(np.where(a == b, of_equals.view(np.float32), chosen), F32)


def f16_from_f32(bits: Any) -> Any:
    a = numeric(bits.view(np.float32))
    if not converts_halves():
        return encode(decode(a, F32), F16)
    return np.where(np.isnan(a), np.uint16(patterns(F16).nan), halves.narrowed(a))


def bf16_from_f32(bits: Any) -> Any:
    a: Any = numeric(bits.view(np.float32))
    return replace(raw(a) + 0x7FFF + (raw(a) >> 16 & 1) >> 16, np.isnan(a), patterns(BF16).nan).astype(np.uint16)


def f32_from_f16(bits: Any) -> Any:
    wide: Any = halves.widened(bits) if converts_halves() else values_of(bits, F16).astype(np.float32)
    return canonical(wide, F32)
