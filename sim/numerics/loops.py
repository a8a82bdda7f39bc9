"""Compiled one-pass twins of the commonest elementwise rules. `elementwise.run` calls them.

Each takes flat operands that have either the result's length or one element. The compiler makes a vector loop
for each combination. One fixed signature each keeps the first compilation short.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numpy import float32, float64, int32, ndarray as Array, uint16, uint32

from .compiled import Compiled, compiled, intrinsic

_NAN = 0x7FFFFFFF
_SIGN = 0x80000000


def _loop(result: str, *operands: str, flags: int = 0) -> Callable[[Callable[..., None]], Compiled[None]]:
    inputs = (types.Array(getattr(types, name), 1, "C", readonly=True) for name in operands)
    signature = types.void(getattr(types, result)[::1], *inputs, *[types.int64] * flags)
    return compiled(signature_or_function=signature, no_cfunc_wrapper=True, _nrt=False)


@intrinsic
def _fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return a(a, a, a), generate


@intrinsic
def _at(typing_context: Any, array: Any, index: Any) -> Any:
    """array[index], or its only element. Unlike indexing in a helper function, this counts no references."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        first = context.unpack_value(builder, array.dtype, view.data)
        before = builder.block
        with builder.if_then(builder.icmp_signed("!=", view.nitems, view.nitems.type(1))):
            own = context.unpack_value(builder, array.dtype, builder.gep(view.data, [arguments[1]]))
            inside = builder.block
        value = builder.phi(first.type)
        value.add_incoming(first, before)
        value.add_incoming(own, inside)
        return value

    return array.dtype(array, types.intp), generate


@compiled(forceinline=True)
def _bits(x: float) -> Any:
    return uint32(_NAN) if x != x else float32(x).view(uint32)


@_loop("uint32", "float32", "float32")
def add(d: Array, a: Array, b: Array) -> None:
    for i in range(d.size):
        d[i] = _bits(_at(a, i) + _at(b, i))


@_loop("uint32", "float32", "float32")
def sub(d: Array, a: Array, b: Array) -> None:
    for i in range(d.size):
        d[i] = _bits(_at(a, i) - _at(b, i))


@_loop("uint32", "float32", "float32")
def mul(d: Array, a: Array, b: Array) -> None:
    for i in range(d.size):
        d[i] = _bits(_at(a, i) * _at(b, i))


@_loop("uint32", "float32", "float32", "float32")
def fma(d: Array, a: Array, b: Array, c: Array) -> None:
    for i in range(d.size):
        d[i] = _bits(_fma(_at(a, i), _at(b, i), _at(c, i)))


@_loop("float64", "float64", "float64", "float64")
def fma_f64(d: Array, a: Array, b: Array, c: Array) -> None:
    for i in range(d.size):
        d[i] = _fma(_at(a, i), _at(b, i), _at(c, i))


@_loop("uint32", "float32", "float32", "float32", flags=3)
def fma_directed(d: Array, a: Array, b: Array, c: Array, up: int, down: int, odd: int) -> None:
    """Rounds toward zero. An inexact result then moves outward if it is positive and `up` is 1, or negative and
    `down` is 1, and has its last bit set if `odd` is 1."""
    for i in range(d.size):
        product, addend = float64(_at(a, i)) * float64(_at(b, i)), float64(_at(c, i))
        total = -(-product - addend) if down else product + addend  # rounding down, x - x is -0
        from_addend = total - product
        error = (product - (total - from_addend)) + (addend - from_addend)
        nearest = float32(total)
        excess = (float64(nearest) - total) - error
        bits = float32(nearest).view(uint32)
        is_negative = bits >= _SIGN
        is_inexact = uint32(abs(excess) > 0)
        bits = uint32(bits - uint32((excess < 0) if is_negative else (excess > 0)))
        bits = uint32(bits + (is_inexact & uint32(down if is_negative else up))) | (is_inexact & uint32(odd))
        d[i] = uint32(_NAN) if total != total else bits


@_loop("uint32", "float32", "float32", flags=1)
def extreme(d: Array, a: Array, b: Array, greater: int) -> None:
    flip = uint32(0 if greater else _SIGN)
    for i in range(d.size):
        x, y = _at(a, i), _at(b, i)
        x_bits, y_bits = uint32(float32(x).view(uint32) ^ flip), uint32(float32(y).view(uint32) ^ flip)
        p, q = uint32(x_bits).view(float32), uint32(y_bits).view(float32)
        larger = x_bits if (p > q) | (q != q) else y_bits
        larger = uint32(x_bits & y_bits) if p == q else larger  # +0 is above -0
        d[i] = uint32(_NAN) if (p != p) & (q != q) else uint32(larger ^ flip)


@_loop("uint32", "boolean", "uint32", "uint32")
def select(d: Array, condition: Array, a: Array, b: Array) -> None:
    for i in range(d.size):
        mask = uint32(-int32(_at(condition, i)))
        d[i] = _at(a, i) & mask | _at(b, i) & ~mask


@_loop("uint16", "uint32")
def f16_from_f32(d: Array, a: Array) -> None:
    for i in range(d.size):
        size = uint32(a[i] & _NAN)
        normal = uint32(uint32(size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13)
        # Floats in [1/2, 1) are spaced as subnormal halves are, so adding 1/2 does the rounding.
        subnormal = uint32(float32(uint32(size).view(float32) + float32(0.5)).view(uint32) - 0x3F000000)
        bits = subnormal if size < 0x38800000 else min(normal, uint32(0x7C00))
        d[i] = uint16(0x7FFF) if size > 0x7F800000 else uint16(bits | a[i] >> 16 & 0x8000)


@_loop("uint16", "uint32")
def bf16_from_f32(d: Array, a: Array) -> None:
    for i in range(d.size):
        rounded = uint16(uint32(a[i] + 0x7FFF + (a[i] >> 16 & 1)) >> 16)
        d[i] = uint16(0x7FFF) if uint32(a[i] & _NAN) > 0x7F800000 else rounded


@_loop("uint32", "uint16")
def f32_from_f16(d: Array, a: Array) -> None:
    for i in range(d.size):
        size = uint32(a[i] & 0x7FFF)
        subnormal = float32(np.float32(int32(size)) * float32(2.0**-24)).view(uint32)
        normal = uint32(0x7F800000) if size == 0x7C00 else uint32((size << 13) + 0x38000000)
        bits = subnormal if size < 0x400 else normal
        d[i] = uint32(_NAN) if size > 0x7C00 else uint32(bits | (a[i] & 0x8000) << 16)
