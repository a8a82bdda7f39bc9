"""Compiled twins of the f32 functions in `approx`. They work on bits, and make no temporary arrays.

Each loop is handed its rows, so that the compiled code in the cache holds no copy of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.specs.interpolator import (
    OFFSET_BITS,
    SCALE,
    TANH_FIRST_EXPONENT,
    TANH_INDEX_BITS,
    interpolators,
    squares,
)

from .approx import FIRST_ROWS, FRACTION, HUGE, INDEX_BITS, LG2_LOST_BITS, NAN, REVOLUTIONS_PER_RADIAN, TINY
from .compiled import compiled
from .elementwise import spread

SIGN, MAGNITUDE = 0x80000000, 0x7FFFFFFF
SMALLEST_NORMAL, ONE, INFINITY = 0x00800000, 0x3F800000, 0x7F800000
UP, QUARTER = np.float32(2**24), np.float32(0.25)
ROUNDS_TO_TINY = 2.0**-126 - 2.0**-151  # a product is flushed after it is rounded to 24 bits

# Nothing here allocates. With numba's runtime on, each call of a helper would count references to its arrays.
loop = compiled(_nrt=False)
inline = compiled(_nrt=False, forceinline=True)


@inline
def _float(bits: Any) -> Any:
    return np.uint32(bits).view(np.float32)


@inline
def _bits(x: Any) -> Any:
    return np.int64(np.float32(x).view(np.uint32))


@inline
def _sum(rows: Any, square: Any, position: Any) -> Any:
    row, offset = rows[np.uint32(position >> OFFSET_BITS)], np.uint32(position & (1 << OFFSET_BITS) - 1)
    return row.base + row.slope * np.int64(offset) + row.curve * np.int64(square[offset])


@inline
def _truncate(total: Any, exponent: Any) -> Any:
    """The bits of a positive sum times 2^exponent: below SMALLEST_NORMAL if it underflows, or if the sum is zero."""
    return (np.float64(total).view(np.int64) >> 29) + (exponent - SCALE - 1023 + 127 << 23)


@loop
def _lg2_loop(rows: Any, square: Any, xs: Any, ftz: bool, out: Any) -> None:
    for i in range(len(out)):
        tiny = abs(xs[i]) < TINY and not ftz
        bits = _bits(xs[i] * UP if tiny else xs[i])
        if bits & MAGNITUDE < SMALLEST_NORMAL:
            out[i] = SIGN | INFINITY
        elif bits >= INFINITY:
            out[i] = INFINITY if bits == INFINITY else NAN
        elif bits == ONE:
            out[i] = 0
        else:
            total = ((bits >> 23) - 127 << SCALE) + _sum(rows, square, bits & FRACTION) >> LG2_LOST_BITS
            y = max(_truncate(total ^ total >> 63, LG2_LOST_BITS), 0) | total >> 63 & SIGN
            out[i] = _bits(_float(y) - np.float32(24)) if tiny else y


@inline
def _reciprocal(rows: Any, square: Any, x: Any) -> Any:
    magnitude = _bits(x) & MAGNITUDE
    if magnitude < SMALLEST_NORMAL:
        bits = INFINITY
    elif magnitude > INFINITY:
        bits = NAN
    else:
        bits = (_sum(rows, square, (magnitude & FRACTION) << 1) >> SCALE - 24) + (252 - (magnitude >> 23) << 23)
        bits = 0 if bits < SMALLEST_NORMAL else bits
    return _float(bits | _bits(x) & SIGN)


@loop
def _rcp_loop(rows: Any, square: Any, xs: Any, ftz: bool, out: Any) -> None:
    for i in range(len(out)):
        x = xs[i]
        if ftz or TINY <= abs(x) <= HUGE:
            y = _reciprocal(rows, square, x)
        else:
            scale = UP if abs(x) < TINY else QUARTER
            y = _reciprocal(rows, square, x * scale) * scale
        out[i] = _bits(y) if y == y else NAN


@inline
def _flush(x: Any) -> Any:
    return _float(_bits(x) & SIGN) if abs(x) < TINY else x


@inline
def _flushed_product(a: Any, b: Any) -> Any:
    exact = np.float64(_flush(a)) * np.float64(b)
    return _float(_bits(exact) & SIGN) if abs(exact) < ROUNDS_TO_TINY else np.float32(exact)


@loop
def _divide_loop(rows: Any, square: Any, dividends: Any, divisors: Any, ftz: bool, full: bool, out: Any) -> None:
    """Each divisor serves an equal run of the dividends. Neighbours often share one, such as the sum of a row."""
    each, first = len(out) // len(divisors), 0
    while first < len(divisors):
        b, end = divisors[first], first + 1
        while end < len(divisors) and _bits(divisors[end]) == _bits(b):
            end += 1
        scale = UP if abs(b) < TINY and not ftz else QUARTER if abs(b) > HUGE and full else np.float32(1)
        reciprocal = _reciprocal(rows, square, b * scale)
        for i in range(np.uint64(first * each), np.uint64(end * each)):
            a = dividends[i]
            y = _flushed_product(_flushed_product(a, scale), reciprocal) if ftz else a * scale * reciprocal
            out[i] = _bits(y) if y == y else NAN
        first = end


@loop
def _root_loop(rows: Any, square: Any, xs: Any, ftz: bool, inverse: bool, out: Any) -> None:
    for i in range(len(out)):
        tiny = abs(xs[i]) < TINY and not ftz
        bits = _bits(xs[i] * UP if tiny else xs[i])
        if bits & MAGNITUDE < SMALLEST_NORMAL:
            out[i] = bits & SIGN | (INFINITY if inverse else 0)
        elif bits >= INFINITY:
            out[i] = NAN if bits > INFINITY else 0 if inverse else INFINITY
        else:
            position = bits - ONE & (1 << 24) - 1
            total = 1 << SCALE if inverse and position == 0 else _sum(rows, square, position)
            exponent = (bits - ONE >> 24) - (12 if tiny else 0)
            out[i] = _truncate(total, -exponent if inverse else exponent)


@loop
def _wave_loop(rows: Any, square: Any, xs: Any, cosine: bool, out: Any) -> None:
    for i in range(len(out)):
        bits = _bits(xs[i])
        if bits & MAGNITUDE >= INFINITY:
            out[i] = NAN
            continue
        exact = np.float64(abs(xs[i])) * np.float64(REVOLUTIONS_PER_RADIAN)
        revolutions = np.int64(np.float64(exact).view(np.int64) >> 29 << 29).view(np.float64)
        fixed = np.int64(min(revolutions, 2.0**24) * 2**25)
        quadrant = (fixed >> 23) + cosine
        y = max(_truncate(_sum(rows, square, (fixed ^ -(quadrant & 1)) & FRACTION), 0), 0)
        out[i] = y | (quadrant << 30 ^ (0 if cosine else bits)) & SIGN


@loop
def _tanh_loop(rows: Any, square: Any, xs: Any, out: Any) -> None:
    for i in range(len(out)):
        bits = _bits(xs[i])
        binade = (bits >> 23 & 0xFF) - 127 - TANH_FIRST_EXPONENT
        if binade < 0:
            out[i] = bits
        elif binade >= len(TANH_INDEX_BITS):
            out[i] = NAN if bits & MAGNITUDE > INFINITY else bits & SIGN | ONE
        else:
            position = (bits & FRACTION) >> 23 - OFFSET_BITS - INDEX_BITS[binade]
            total = _sum(rows, square, (FIRST_ROWS[binade] << OFFSET_BITS) + position)
            out[i] = bits & SIGN | _truncate(total, 0)


def _run(function: Callable[..., None], name: str, arguments: tuple[np.ndarray, ...], *flags: bool) -> np.ndarray:
    shape = arguments[0].shape
    out = np.empty(shape, np.uint32)
    # One kind of array, so that each loop is compiled once.
    flat = [np.require(argument, np.float32, ("C", "W")).reshape(-1) for argument in arguments]
    function(interpolators()[name].rows, squares(), *flat, *flags, out.reshape(-1))
    return out.view(np.float32)


def ex2(x: np.ndarray, ftz: bool) -> np.ndarray:
    from .warp_loops import ex2  # which loads numba

    return ex2(x, ftz)


def lg2(x: np.ndarray, ftz: bool) -> np.ndarray:
    return _run(_lg2_loop, "lg2", (x,), ftz)


def rcp(x: np.ndarray, ftz: bool) -> np.ndarray:
    return _run(_rcp_loop, "rcp", (x,), ftz)


def rsqrt(x: np.ndarray, ftz: bool) -> np.ndarray:
    return _run(_root_loop, "rsqrt", (x,), ftz, True)


def sqrt(x: np.ndarray, ftz: bool) -> np.ndarray:
    return _run(_root_loop, "sqrt", (x,), ftz, False)


def sin(x: np.ndarray, ftz: bool) -> np.ndarray:
    return _run(_wave_loop, "sin", (x,), False)


def cos(x: np.ndarray, ftz: bool) -> np.ndarray:
    return _run(_wave_loop, "sin", (x,), True)


def tanh(x: np.ndarray, ftz: bool = False) -> np.ndarray:
    return _run(_tanh_loop, "tanh", (x,))


def divide(a: np.ndarray, b: np.ndarray, ftz: bool, full: bool) -> np.ndarray:
    if a.shape != b.shape:
        shape = np.broadcast_shapes(a.shape, b.shape)
        b = b.reshape((1,) * (len(shape) - b.ndim) + b.shape)
        axes = max((axis + 1 for axis, length in enumerate(b.shape) if length > 1), default=0)
        a, b = spread(a, shape), spread(b, shape[:axes] + b.shape[axes:])
    return _run(_divide_loop, "rcp", (a, b), ftz, full)
