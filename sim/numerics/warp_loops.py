"""Vector loops that look words up in small tables: ex2, and a shuffle of every warp. Importing this loads numba."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy import ndarray as Array

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.interpolator import OFFSET_BITS, ROW_COUNTS, SCALE, interpolators, partial_products

from . import approx
from .approx import FRACTION, NAN
from .compiled import compiled
from .vectors import FLOAT, LONG, SHORT, WORD, Buffer, Simd, looked_up, loop, minimum, where, written

_ROWS, _LOW_BITS = ROW_COUNTS["ex2"], SCALE - 23


@cache
def _ex2_columns() -> Array:
    """The base in two words, the slope and the curve."""
    base, slope, curve = interpolators()["ex2"].columns
    return np.array([base >> _LOW_BITS, base & (1 << _LOW_BITS) - 1, slope, curve], np.int32)


@written
def _ex2(columns: Buffer, xs: Buffer, out: Buffer, ftz: Simd) -> None:
    for start in loop(out.size, step=WARP_SIZE):
        i = minimum(start, out.size - WARP_SIZE)
        given = xs.read(i, WARP_SIZE)
        is_low = given < where(ftz > 0, given.like(-np.inf), -126.0)
        x = where(is_low, given * 0.5, given)
        fixed = (where(x > -127.0, minimum(x, 128.0), -127.0) * 2.0**23).to(WORD)
        fixed = where((fixed < 0) & ((fixed & FRACTION) > 0), fixed - 1, fixed)
        row, offset = fixed >> OFFSET_BITS, fixed & (1 << OFFSET_BITS) - 1
        high, low, slope, curve = (looked_up(columns + 4 * _ROWS * column, _ROWS, row) for column in range(4))
        square = (partial_products((offset >> 2).to(SHORT), where).to(WORD) & 0xFFFF) >> 1
        rest = slope.to(LONG) * offset.to(LONG) + (low + curve * square).to(LONG)
        bits = (fixed & ~FRACTION) + high + (rest >> _LOW_BITS).to(WORD) + (126 << 23)
        y = where(bits > FRACTION, bits, 0).view(FLOAT)
        out[i] = where(given.equals(given), (y * where(is_low, y, 1.0)).view(WORD), NAN)


@compiled(_nrt=False)
def _ex2_loop(columns: Array, xs: Array, out: Array, ftz: bool) -> None:
    _ex2((columns, xs, out, ftz))


def ex2(x: Array, ftz: bool) -> Array:
    if x.size < WARP_SIZE:
        return approx.ex2(x, ftz)
    out = np.empty(x.shape, np.uint32)
    _ex2_loop(_ex2_columns(), np.require(x, np.float32, ("C", "W")).reshape(-1), out.reshape(-1), ftz)
    return out.view(np.float32)


@written
def _permute(words: Buffer, source: Buffer, out: Buffer) -> None:
    places = source.read(0, WARP_SIZE)
    for warp in loop(out.size, step=WARP_SIZE):
        out[warp] = looked_up(words + 4 * warp, WARP_SIZE, places)


@compiled(_nrt=False)
def _permute_loop(words: Array, source: Array, out: Array) -> None:
    _permute((words, source, out))


def permuted(values: Array, source: Array) -> Array:
    """`values.take(source, -1)`, for words by lane and one warp's sources."""
    assert values.shape[-1] == source.size == WARP_SIZE
    words, out = np.require(values.view(np.uint32), None, ("C", "W")), np.empty(values.shape, np.uint32)
    _permute_loop(words.reshape(-1), source.astype(np.int32).reshape(-1), out.reshape(-1))
    return out.view(values.dtype)
