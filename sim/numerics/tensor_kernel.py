"""The tensor-core step as vector code. tensor_core.py is its only caller, and says what an atom is.

There is one signature: formats, step lengths and shapes are all run-time values. The work is done on blocks of
4 rows by 8 columns. Products are exact in float32, so a block takes its largest exponents, scales by a power of two,
truncates to int32 and adds. A block with special values, or near the ends of float32's range, goes a slow way.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...specs.fragments import mma_form
from .compiled import compiled
from .vectors import (
    BYTES,
    any_set,
    as_floats,
    as_halves,
    as_words,
    filled,
    load,
    load_across,
    load_down,
    maximum,
    minimum,
    permutation,
    store,
    to_floats,
    truncate,
    where,
)

inlined = compiled(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)

# A decoded atom is three vectors: the float32 values of its low halves, those of its high halves, and both their
# exponents as int16. A tf32 atom has no high halves.
DECODED = 3 * BYTES
EXPONENTS = 2 * BYTES

# An operand's exponent is stored plus OFFSET. Zero is stored as 0, and infinity and NaN as SPECIAL, so that a sum of
# two tells which kind of product it is.
OFFSET = 512
SPECIAL = 2048
LEAST_NONZERO = OFFSET + 128
# With the largest exponent in this range, products that matter, scales and results are all normal float32 numbers.
LOWEST, HIGHEST = -100, 120

SIGN, MAGNITUDE, INFINITY, NAN = -(1 << 31), 0x7FFFFFFF, 0x7F800000, 0x7FFFFFFF
HALF_REBIAS = 127 - 15 << 23
HALF_LEAST_NORMAL = 127 - 14 << 23
HALF_OVERFLOW = 0x477FF000  # 65520

_FORM = mma_form("m16n8k4", "tf32")  # whose elements are whole words
_C_INDEX = _FORM.c(_FORM.accumulators[0]).table[:, :2].T.reshape(-1)  # of each word of two registers
_by_k = permutation(np.argsort(_FORM.b.table[:, 0]))
_upper_block, _lower_block = map(permutation, np.argsort(_C_INDEX).reshape(2, -1))
_first_register, _second_register = map(permutation, _C_INDEX.reshape(2, -1))


@inlined
def _from_half(bits: Any) -> Any:
    """The float32 bits of the f16 in each word's high half. Infinity and NaN come out as 2^16 or more."""
    as_normal = as_floats(((bits & 0x7FFF0000) >> 3) + HALF_REBIAS)
    # Taking the implicit one away again avoids arithmetic on subnormals, which some CPUs do very slowly.
    as_subnormal = as_normal + as_normal - 2.0**-14
    return as_words(minimum(as_normal, as_subnormal)) | bits & SIGN


@inlined
def _to_half(bits: Any) -> Any:
    """The f16 bits of float32 values that f16 can hold."""
    size = bits & MAGNITUDE
    subnormal = truncate(as_floats(minimum(size, HALF_LEAST_NORMAL)) * 2.0**24)
    finite = where(size < HALF_LEAST_NORMAL, subnormal, size - HALF_REBIAS >> 13)
    return where(size >= INFINITY, size >> 13 & 0x7FFF, finite) | bits >> 16 & 0x8000


@inlined
def _round_to_half(bits: Any) -> Any:
    size = bits & MAGNITUDE
    # Adding this leaves just the bits that f16 has.
    shifter = as_floats(maximum(size & INFINITY, HALF_LEAST_NORMAL) + (13 << 23))
    rounded = where(size >= HALF_OVERFLOW, maximum(size, INFINITY), as_words(as_floats(size) + shifter - shifter))
    return (rounded | bits & SIGN) & (rounded != 0)


@inlined
def _decode(words: Any, to: int, rule: Any, least_field: int) -> None:
    if rule.planes == 1:
        size = words & 0x7FFFE000
        store(to, words & -0x2000)
        exponent = maximum(size >> 23, 1) + (OFFSET - 127) & (size != 0)
        store(to + EXPONENTS, where(size >= INFINITY, SPECIAL, exponent))
        return
    size = as_words(as_halves(words) & 0x7FFF)
    sizes = as_halves(size)
    if rule.half_operands:
        store(to, _from_half(words << 16))
        store(to + BYTES, _from_half(words))
        exponents = where(sizes >= 0x7C00, SPECIAL, maximum(sizes >> 10, least_field) + (OFFSET - 15))
    else:
        store(to, words << 16)
        store(to + BYTES, words & -0x10000)
        exponents = where(sizes >= 0x7F80, SPECIAL, maximum(sizes >> 7, 1) + (OFFSET - 127))
    store(to + EXPONENTS, exponents & (sizes != 0))


@compiled(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
def _slow_step(scratch: Any, a: int, b: int, c: int, atoms: int, rule: Any) -> None:
    """`_fast_step` for any values, in float64. `a`, `b` and `c` count words of `scratch`."""
    floats, halves = scratch.view(np.float32), scratch.view(np.int16)
    for lane in range(32):
        row, column = a + 4 * (lane // 8), b + lane % 8
        field = max(scratch[c + lane] >> 23 & 0xFF, rule.least_field_c)
        largest = max(field - 127 if floats[c + lane] != 0 else rule.floor, rule.floor)
        total, scale = 0.0, 0.0
        for adding in range(2):
            for k in range(atoms * rule.planes * 4):
                plane, atom = k >> 2 & rule.planes - 1, k >> 1 + rule.planes
                i, j = row + atom * (DECODED // 4) + k % 4, column + atom * (DECODED // 4) + 8 * (k % 4)
                ea, eb = halves[2 * i + EXPONENTS // 2 + plane], halves[2 * j + EXPONENTS // 2 + plane]
                if adding:
                    x, y = np.float64(floats[i + 32 * plane]), np.float64(floats[j + 32 * plane])
                    if ea == SPECIAL and rule.half_operands:
                        x *= math.inf if abs(x) == 65536 else math.nan
                    if eb == SPECIAL and rule.half_operands:
                        y *= math.inf if abs(y) == 65536 else math.nan
                    total += np.trunc(x * y * scale)
                elif ea and eb:
                    largest = max(largest, min(ea + eb - 2 * OFFSET, 256))
            if not adding:
                scale = math.ldexp(1.0, rule.fraction_bits - largest)
        total = (total + np.trunc(floats[c + lane] * scale)) / scale
        cut = total
        if math.isfinite(total):
            unit = math.ldexp(1.0, max(math.frexp(total)[1] - 1, -126) - rule.cut_bits)
            cut = np.trunc(total / unit) * unit + 0.0
        floats[c + lane] = cut
        if total != total:
            scratch[c + lane] = NAN
        elif rule.half_result and cut != total:
            scratch[c + lane] |= 1


@inlined
def _fast_step(a: int, b: int, c: int, atoms: int, rule: Any) -> bool:
    """One step on the block at address `c`, cut to float32. Returns False, with nothing done, if it cannot."""
    sums = as_halves(filled(0))
    for at in range(EXPONENTS, atoms * DECODED, DECODED):
        for k in range(4):
            sums = maximum(sums, as_halves(load_down(a + at + 4 * k)) + as_halves(load_across(b + at + 32 * k)))
    largest = as_words(maximum(sums, as_halves(as_words(sums) << 16))) >> 16
    start = load(c)
    size = start & MAGNITUDE
    largest = maximum(largest, maximum(size >> 23, rule.least_field_c) + (2 * OFFSET - 127) & (size != 0))
    too_small = (largest >= LEAST_NONZERO) & (largest < 2 * OFFSET + LOWEST)
    if any_set(too_small | (largest > 2 * OFFSET + HIGHEST)):
        return False

    unit = maximum(largest, rule.fast_floor) - rule.unit_offset << 23
    scale = as_floats((254 << 23) - unit)
    total = truncate(as_floats(start) * scale)
    for atom in range(0, atoms * DECODED, DECODED):
        for at in range(atom, atom + rule.planes * BYTES, BYTES):
            for k in range(4):
                total += truncate(
                    as_floats(load_down(a + at + 4 * k)) * as_floats(load_across(b + at + 32 * k)) * scale
                )
    size = where(total < 0, 0 - total, total)
    # The products alone fit 32 bits, so a sum that wrapped is within C's size of the end of the range.
    if any_set(size + (1 << 26) | size):
        return False

    # With the first bit that does not fit cleared, conversion to nearest is conversion toward zero.
    cut = to_floats(size & (size >> 24 ^ -1))
    result = as_words(cut * as_floats(unit)) & rule.result_mask | total & SIGN
    if rule.half_result:
        result |= (truncate(cut) != size) & 1  # a sticky bit, so that the rounding to f16 is the only one
    store(c, result)
    return True


@inlined
def _load_accumulators(atoms: Any, first: int, offset: int, to: int, tiles: int, rule: Any) -> None:
    for tile in range(tiles):
        if rule.half_result:
            words = load(atoms[first + tile] + offset)
            even, odd = _from_half(words << 16), _from_half(words)
            even |= ((words & 0x7C00) == 0x7C00) & INFINITY
            odd |= ((words & 0x7C000000) == 0x7C000000) & INFINITY
        else:
            even, odd = load(atoms[first + 2 * tile] + offset), load(atoms[first + 2 * tile + 1] + offset)
        store(to + 2 * BYTES * tile, _upper_block(even, odd))
        store(to + 2 * BYTES * tile + BYTES, _lower_block(even, odd))


@inlined
def _store_accumulators(source: int, to: int, pitch: int, tiles: int, rule: Any) -> None:
    for tile in range(tiles):
        upper, lower = load(source + 2 * BYTES * tile), load(source + 2 * BYTES * tile + BYTES)
        even, odd = _first_register(upper, lower), _second_register(upper, lower)
        if rule.half_result:
            store(to + pitch * tile, _to_half(even) | _to_half(odd) << 16)
        else:
            store(to + pitch * 2 * tile, even)
            store(to + pitch * (2 * tile + 1), odd)


@inlined
def _accumulate(scratch: Any, a: int, b: int, c: int, spare: int, atoms: int, rule: Any) -> None:
    """One step, or one expanded instruction, on the block at address `c`."""
    into, origin = c, np.intp(scratch.ctypes.data)
    if rule.expanded:
        into = spare
        store(into, filled(0))
    for first in range(0, atoms, rule.step_atoms):
        left, right, count = a + first * DECODED, b + first * DECODED, min(rule.step_atoms, atoms - first)
        if not _fast_step(left, right, into, count, rule):
            _slow_step(scratch, left - origin >> 2, right - origin >> 2, into - origin >> 2, count, rule)
        if rule.half_result:
            store(into, _round_to_half(load(into)))
    if rule.expanded:
        total = as_words(as_floats(load(c)) + as_floats(load(into)))
        total = where((total & MAGNITUDE) > INFINITY, NAN, total)
        store(c, _round_to_half(total) if rule.half_result else total)


@compiled(_nrt=False)
def multiply(
    rules: Any, atoms: Any, d: Any, scratch: Any, groups: int, sharing: int, rows: int, columns: int, depth: int
) -> None:
    """`atoms` has the addresses of A's atoms, then B's, then C's. `rows`, `columns` and `depth` count atoms."""
    rule = rules[0]
    a = np.intp(scratch.ctypes.data) + BYTES - 1 & -BYTES
    b = a + rows * depth * DECODED
    c = b + columns * depth * DECODED
    spare = c + rows * columns * 2 * BYTES
    span = rule.step_atoms * (2 if rule.expanded else 1)
    for group in range(groups):
        for k in range(depth):
            for row in range(rows):
                words = load(atoms[k * rows + row] + group * BYTES)
                _decode(words, a + (row * depth + k) * DECODED, rule, rule.least_field_a)
        if sharing == 1 or group % sharing == 0:
            offset = (group if sharing == 1 else group // sharing) * BYTES
            for k in range(depth):
                for column in range(columns):
                    words = load(atoms[depth * rows + k * columns + column] + offset)
                    _decode(_by_k(words, words), b + (column * depth + k) * DECODED, rule, rule.least_field_b)
        _load_accumulators(atoms, depth * (rows + columns), group * BYTES, c, rows * columns, rule)
        for k in range(0, depth, span):
            block = c
            for column in range(columns):
                for half in range(2 * rows):
                    left = a + ((half >> 1) * depth + k) * DECODED + (half & 1) * (BYTES // 2)
                    right = b + (column * depth + k) * DECODED
                    _accumulate(scratch, left, right, block, spare, min(span, depth - k), rule)
                    block += BYTES
        _store_accumulators(c, np.intp(d.ctypes.data) + group * BYTES, groups * BYTES, rows * columns, rule)
