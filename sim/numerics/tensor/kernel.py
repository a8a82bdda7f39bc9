"""The tensor-core step as vector code. core.py is its only caller, and says what an atom is.

There is one signature: formats, step lengths and shapes are run-time values, in the record `rule` that
`TensorCore` fills. The work is done on blocks of 4 rows by 8 columns.

Products are exact in float32, so a block takes its largest exponents, scales by a power of two, truncates to int32
and adds. A block with special operands, or near the ends of float32's range, goes a slow way.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lanewise.sim.numerics.compiled import compiled
from lanewise.specs.fragments import mma_form

from .vectors import (
    BYTES,
    any_set,
    as_floats,
    as_halves,
    as_words,
    cpu_converts_halves,
    filled,
    half_to_floats,
    load,
    load_across,
    load_down,
    maximum,
    minimum,
    permutation,
    prefetch,
    store,
    to_floats,
    truncate,
    where,
)

_INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
called, inlined = compiled(**_INNER), compiled(forceinline=True, **_INNER)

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
ONE = 127 << 23
HALF_REBIAS = 127 - 15 << 23
HALF_LEAST_NORMAL = 127 - 14 << 23
HALF_OVERFLOW = 0x477FF000  # 65520

_FORM = mma_form("m16n8k4", "tf32")  # whose elements are whole words
_C_INDEX = _FORM.c(_FORM.accumulators[0]).table[:, :2].T.reshape(-1)  # of each word of two registers
_by_k = permutation(np.argsort(_FORM.b.table[:, 0]))
_upper_block, _lower_block = map(permutation, np.argsort(_C_INDEX).reshape(2, -1))
_first_register, _second_register = map(permutation, _C_INDEX.reshape(2, -1))


@inlined
def _from_half(words: Any) -> Any:
    """The float32 bits of the f16 in each word's low half."""
    if cpu_converts_halves():
        return as_words(half_to_floats(words))
    as_normal = as_floats(((words & 0x7FFF) << 13) + HALF_REBIAS)
    # Taking the implicit one away again avoids arithmetic on subnormals, which some CPUs do very slowly.
    as_subnormal = as_normal + as_normal - 2.0**-14
    special = ((words & 0x7C00) == 0x7C00) & INFINITY
    return as_words(minimum(as_normal, as_subnormal)) | special | words << 16 & SIGN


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
    sizes = as_halves(words) & 0x7FFF
    if rule.half_operands:
        store(to, _from_half(words))
        store(to + BYTES, _from_half(words >> 16))
        exponents = where(sizes >= 0x7C00, SPECIAL, maximum(sizes >> 10, least_field) + (OFFSET - 15))
    else:
        store(to, words << 16)
        store(to + BYTES, words & -0x10000)
        exponents = where(sizes >= 0x7F80, SPECIAL, maximum(sizes >> 7, 1) + (OFFSET - 127))
    store(to + EXPONENTS, exponents & (sizes != 0))


@called
def _slow_step(scratch: Any, a: int, b: int, c: int, atoms: int, rule: Any) -> None:
    """`_fast_step` for any values, in float64."""
    origin: Any = np.intp(scratch.ctypes.data)
    a, b, c = (a - origin) // 4, (b - origin) // 4, (c - origin) // 4  # from here on, these count words
    floats, exponents = scratch.view(np.float32), scratch.view(np.int16)[EXPONENTS // 2 :]
    for lane in range(32):
        row, column = a + 4 * (lane // 8), b + lane % 8
        largest = rule.floor
        if floats[c + lane] != 0:
            largest = max(largest, max(scratch[c + lane] >> 23 & 0xFF, rule.least_field_c) - 127)
        for atom in range(atoms):
            i, j = row + atom * DECODED // 4, column + atom * DECODED // 4
            for k in range(4):
                for plane in range(rule.planes):
                    ea, eb = exponents[2 * (i + k) + plane], exponents[2 * (j + 8 * k) + plane]
                    if ea and eb:
                        largest = max(largest, min(ea + eb - 2 * OFFSET, 256))  # a special term keeps the scale finite
        scale = math.ldexp(1.0, rule.fraction_bits - largest)
        total = np.trunc(floats[c + lane] * scale)
        for atom in range(atoms):
            for plane in range(rule.planes):
                at = atom * DECODED // 4 + 32 * plane
                for k in range(4):
                    total += np.trunc(np.float64(floats[row + at + k]) * floats[column + at + 8 * k] * scale)
        total /= scale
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
def _largest_product_exponent(a: int, b: int, atoms: int) -> Any:
    sums = as_halves(filled(0))
    for atom in range(atoms):
        at = atom * DECODED + EXPONENTS
        for k in range(4):
            sums = maximum(sums, as_halves(load_down(a + at + 4 * k)) + as_halves(load_across(b + at + 32 * k)))
    return as_words(maximum(sums, as_halves(as_words(sums) << 16))) >> 16


@inlined
def _add_products(total: Any, a: int, b: int, atoms: int, planes: int, shift: Any, upward: bool) -> Any:
    """Adds each product times a power of two, truncated. `shift` is that power, in the place of a float's exponent."""
    scale = as_floats(shift + ONE)
    for plane in range(atoms * planes):
        at = (plane + (plane >> 1) if planes == 2 else 3 * plane) * BYTES
        for k in range(4):
            product = as_floats(load_down(a + at + 4 * k)) * as_floats(load_across(b + at + 32 * k))
            # Adding to the exponent is quicker than multiplying, but would turn a zero into nonsense going down.
            total += truncate(as_floats(as_words(product) + shift) if upward else product * scale)
    return total


@inlined
def _out_of_range(exponent: Any, highest: int) -> bool:
    return any_set(exponent - (2 * OFFSET + LOWEST) | 2 * OFFSET + highest - exponent)


@inlined
def _fast_step(a: int, b: int, c: int, exponents: int, atoms: int, rule: Any) -> bool:
    """One step on the block at address `c`, cut to float32. Returns False, with nothing done, if it cannot."""
    start = load(c)
    size = start & MAGNITUDE
    largest = maximum(load(exponents), (size >> 23) + (2 * OFFSET - 127))
    if rule.half_result:
        largest = maximum(largest, where(size == 0, rule.floor + 2 * OFFSET, filled(2 * OFFSET - 14)))
    upward = not _out_of_range(largest, rule.fraction_bits)
    if not upward:
        # Any exponent will do where every term is zero, or where C is special and so stays as it is.
        all_zero, special = (load(exponents) < LEAST_NONZERO) & (size == 0), size >= INFINITY
        largest = where(all_zero | special, maximum(load(exponents), 2 * OFFSET), largest)
        start = where(special, 0, start)
        if _out_of_range(largest, HIGHEST):
            return False

    shift = 2 * OFFSET + rule.fraction_bits - largest << 23
    total = truncate(as_floats(start) * as_floats(ONE + shift))
    if upward:
        total = _add_products(total, a, b, atoms, rule.planes, shift, True)
    else:
        total = _add_products(total, a, b, atoms, rule.planes, shift, False)
    size = where(total < 0, 0 - total, total)
    # The products alone fit 32 bits, so a sum that wrapped is within C's size of the end of the range.
    if any_set(size + (1 << 26)):
        return False

    # With the first bit that does not fit cleared, conversion to nearest is conversion toward zero.
    cut = to_floats(size & (size >> 24 ^ -1))
    result = as_words(cut * as_floats(ONE - shift)) | total & SIGN
    if rule.half_result:
        result |= (truncate(cut) != size) & 1  # a sticky bit, so that the rounding to f16 is the only one
    elif rule.cut_bits < 23:
        result &= -1 << 23 - rule.cut_bits
    if not upward:
        size = load(c) & MAGNITUDE
        result = where(size > INFINITY, NAN, where(size == INFINITY, load(c), result))
    store(c, result)
    return True


@inlined
def _load_accumulators(atoms: Any, first: int, offset: int, to: int, tiles: int, rule: Any) -> None:
    for tile in range(tiles):
        if rule.half_result:
            words = load(atoms[first + tile] + offset)
            even, odd = _from_half(words), _from_half(words >> 16)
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
def _step(scratch: Any, a: int, a_pitch: int, b: int, c: int, exponents: int, blocks: int, rule: Any) -> None:
    """One step on a column of blocks. `a_pitch` is the bytes from one row of A's decoded atoms to the next."""
    # Exponents get a pass of their own, so that the CPU never has to wait for one.
    for block in range(blocks):
        left = a + (block >> 1) * a_pitch + (block & 1) * (BYTES // 2)
        store(exponents + block * BYTES, _largest_product_exponent(left, b, rule.step_atoms))
    for block in range(blocks):
        left, total = a + (block >> 1) * a_pitch + (block & 1) * (BYTES // 2), c + block * BYTES
        if not _fast_step(left, b, total, exponents + block * BYTES, rule.step_atoms, rule):
            _slow_step(scratch, left, b, total, rule.step_atoms, rule)
        if rule.half_result:
            store(total, _round_to_half(load(total)))


@inlined
def _add_and_clear(c: int, part: int, blocks: int, rule: Any) -> None:
    for block in range(blocks):
        total = as_words(as_floats(load(c + block * BYTES)) + as_floats(load(part + block * BYTES)))
        total = where((total & MAGNITUDE) > INFINITY, NAN, total)
        store(c + block * BYTES, _round_to_half(total) if rule.half_result else total)
        store(part + block * BYTES, filled(0))


@inlined
def _aligned(array: Any) -> Any:
    return np.intp(array.ctypes.data) + BYTES - 1 & -BYTES


@compiled
def multiply(rules: Any, atoms: Any, d: Any, groups: int, sharing: int, rows: int, columns: int, depth: int) -> int:
    """`atoms` has the addresses of A's atoms, then B's, then C's. `rows`, `columns` and `depth` count atoms.

    D's atoms go to the buffer `d`, each with room for one group more, from the byte offset that is returned.
    """
    rule, blocks, pitch = rules[0], 2 * rows, (groups + 1) * BYTES
    scratch = np.empty(((rows + columns) * depth * DECODED + (3 * blocks + 1) * BYTES) // 4, np.int32)
    a = _aligned(scratch)
    b = a + rows * depth * DECODED
    c = b + columns * depth * DECODED
    exponents, part = c + blocks * BYTES, c + 2 * blocks * BYTES  # part: an expanded instruction's sum without C
    for block in range(blocks):
        store(part + block * BYTES, filled(0))
    steps, column_atoms = depth // rule.step_atoms, rows if rule.half_result else blocks

    for group in range(groups):
        offset = group * BYTES
        for k in range(depth):
            for row in range(rows):
                words = load(atoms[k * rows + row] + offset)
                _decode(words, a + (row * depth + k) * DECODED, rule, rule.least_field_a)
        if sharing == 1 or group % sharing == 0:
            b_offset = offset if sharing == 1 else offset // sharing
            for k in range(depth):
                for column in range(columns):
                    words = load(atoms[depth * rows + k * columns + column] + b_offset)
                    _decode(_by_k(words, words), b + (column * depth + k) * DECODED, rule, rule.least_field_b)
        for column in range(columns):
            first = depth * (rows + columns) + column * column_atoms
            result = _aligned(d) + column * column_atoms * pitch + offset
            _load_accumulators(atoms, first, offset, c, rows, rule)
            for atom in range(column_atoms):  # wgmma has more streams than a CPU follows by itself
                prefetch(atoms[first + atom] + offset + BYTES)
                prefetch(result + atom * pitch + BYTES)
            for step in range(steps):
                at, into = step * rule.step_atoms * DECODED, part if rule.expanded else c
                _step(
                    scratch, a + at, depth * DECODED, b + column * depth * DECODED + at, into, exponents, blocks, rule
                )
                if rule.expanded and step & 1:
                    _add_and_clear(c, part, blocks, rule)
            _store_accumulators(c, result, pitch, rows, rule)
    return _aligned(d) - np.intp(d.ctypes.data)
