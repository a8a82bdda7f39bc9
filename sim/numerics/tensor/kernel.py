"""The tensor-core step as vector code. core.py fills in its `Fields`, and says what an atom is.

Formats, step lengths and shapes are run-time values, so each entry is compiled once.

Products are exact in float32, so a step takes the largest exponents, scales by a power of two, truncates to int32 and
adds. With special values, or near the ends of float32's range, it does the same in float64.

A and C stay as registers hold them, with a row in each four lanes. Lane q of the four has word q of A's row. In turn t
it works for the result in lane q ^ t, so only scales and sums move between lanes, and B is stored in that order.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numba import types

from lanewise.sim.numerics.compiled import compiled
from lanewise.sim.numerics.vectors import (
    DOUBLE,
    FLOAT,
    HALF,
    LONG,
    SHORT,
    WORD,
    Mutable,
    Simd,
    cpu_converts_halves,
    either,
    joined,
    load,
    loop,
    maximum,
    minimum,
    prefetch,
    store,
    vector_bytes,
    when,
    where,
    written,
)
from lanewise.specs.banks import ROW_BYTES
from lanewise.specs.fragments import mma_form

ATOM_WORDS = 32
ATOM_BYTES = 4 * ATOM_WORDS
TURNS = range(4)

# A decoded atom has the float32 values of its low halves, those of its high halves, and both their exponents as int16.
# A tf32 atom has no high halves.
DECODED = 3 * ATOM_BYTES

BIAS = 127
# B's exponents are stored plus BIAS, so a sum with A's is a field like C's. These stand for zero, and for infinity and
# NaN, so that the sum also tells which kind of product it is.
ZERO, SPECIAL = -1024, 4096
LEAST_NONZERO = -512
# With the largest field in this range, products that matter, scales and results are all normal float32 numbers.
LOWEST, HIGHEST = BIAS - 100, BIAS + 120

SIGN, MAGNITUDE, INFINITY, NAN = -(1 << 31), 0x7FFFFFFF, 0x7F800000, 0x7FFFFFFF
HALF_REBIAS = 127 - 15 << 23
HALF_LEAST_NORMAL = 127 - 14 << 23
HALF_OVERFLOW = 0x477FF000  # 65520

_FORM = mma_form("m16n8k4", "tf32")  # whose elements are whole words
_COLUMNS = _FORM.c(_FORM.accumulators[0]).table[:4, :2]  # by lane of a row, and register
_B_LANES = np.argsort(_FORM.b.table[:, 0]).reshape(4, 8)  # by word and column
_B_ORDER = [_B_LANES[q, _COLUMNS[q ^ turn, register]] for register in range(2) for turn in TURNS for q in range(4)]


class Fields(NamedTuple):
    """An arithmetic, which the code is given as int64 in this order."""

    planes: Any  # the elements in a word
    half_operands: Any
    half_result: Any
    expanded: Any
    step_atoms: Any
    least_field_a: Any
    least_field_b: Any
    least_field_c: Any
    fraction_bits: Any
    floor: Any
    cut_bits: Any


def scratch_bytes(rows: Any, columns: Any, depth: Any) -> Any:
    """The working memory of a product of this many atoms. It may have any alignment and contents."""
    return (rows + columns) * depth * DECODED + (8 * rows + 1) * ATOM_BYTES


def _from_halves(words: Simd) -> tuple[Simd, Simd]:
    """The float32 bits of the f16 in each word's low half, and of that in its high half."""
    if not cpu_converts_halves():
        return _from_low_half(words), _from_low_half(words >> 16)
    halves = words.view(SHORT)
    low, high = (halves.pick(range(i, halves.count, 2)).view(HALF).to(FLOAT).view(WORD) for i in range(2))
    return low, high


def _from_low_half(words: Simd) -> Simd:
    as_normal = (((words & 0x7FFF) << 13) + HALF_REBIAS).view(FLOAT)
    # Taking the implicit one away again avoids arithmetic on subnormals, which some CPUs do very slowly.
    size = minimum(as_normal, as_normal + as_normal - 2.0**-14).view(WORD)
    return where((words & 0x7C00).equals(0x7C00), size | INFINITY, size) | words << 16 & SIGN


def _to_half(bits: Simd) -> Simd:
    """The f16 bits of float32 values that f16 can hold."""
    size = bits & MAGNITUDE
    subnormal = (minimum(size, HALF_LEAST_NORMAL).view(FLOAT) * 2.0**24).to(WORD)
    finite = where(size < HALF_LEAST_NORMAL, subnormal, size - HALF_REBIAS >> 13)
    return where(size >= INFINITY, size >> 13 & 0x7FFF, finite) | bits >> 16 & 0x8000


def _round_to_half(bits: Simd) -> Simd:
    size = bits & MAGNITUDE
    # Adding this leaves just the bits that f16 has.
    shifter = (maximum(size & INFINITY, HALF_LEAST_NORMAL) + (13 << 23)).view(FLOAT)
    rounded = where(size >= HALF_OVERFLOW, maximum(size, INFINITY), (size.view(FLOAT) + shifter - shifter).view(WORD))
    return where(rounded > 0, rounded | bits & SIGN, 0)


def _double_power(exponent: Simd) -> Simd:
    return (exponent.to(LONG) + 1023 << 52).view(DOUBLE)


def _turned(vector: Simd, turn: int) -> Simd:
    return vector.pick(lane ^ turn for lane in range(vector.count))


def _fold(count: Simd, terms: Callable[[Any], list[Simd]], combine: Callable[[Simd, Simd], Simd]) -> Simd:
    """Combines terms(i) for each i below `count`, with each turn's taken to the lanes that they are for."""
    totals = [Mutable(term) for term in terms(0)]
    for i in loop(count, 1):
        for total, term in zip(totals, terms(i), strict=True):
            total.value = combine(total.value, term)
    return reduce(combine, (_turned(total.value, turn) for turn, total in enumerate(totals)))


class _Range:
    """Whether exponent fields are all from `LOWEST` to `HIGHEST`."""

    def __init__(self, like: Simd) -> None:
        self._least, self._most = Mutable(like.like(LOWEST)), Mutable(like.like(HIGHEST))

    def note(self, fields: Simd) -> Simd:
        self._least.value, self._most.value = minimum(self._least.value, fields), maximum(self._most.value, fields)
        return fields

    def fits(self) -> Simd:
        return ~((self._least.value < LOWEST) | (self._most.value > HIGHEST)).any()


class _Decoded(NamedTuple):
    """Where a run of atoms along K has its planes of values, and its exponents."""

    values: Simd
    exponents: Simd

    def past(self, size: Simd) -> _Decoded:
        return _Decoded(self.values + size, self.exponents + size)


Locator = Callable[[Simd], Simd]  # the address of an operand's atom, by its number


class _Product:
    """Writes the code for one warp's product. The counts are of atoms, and the orders are those of `TensorCore`."""

    def __init__(self, fields: Simd, scratch: Simd, rows: Simd, columns: Simd, depth: Simd) -> None:
        self.rule = Fields(*(load(fields + 8 * i, LONG) for i in range(len(Fields._fields))))
        self.rows, self.columns, self.depth = rows, columns, depth
        self.width = vector_bytes()
        self.strip = depth * DECODED  # a row of A's atoms, or a column of B's
        self.a = scratch + (ATOM_BYTES - 1) & -ATOM_BYTES
        self.b = self.a + rows * self.strip
        # Each of these holds a word for every result in one column of tiles. `sums` first holds products' exponents.
        self.size = rows * (2 * ATOM_BYTES)
        self.c = self.b + columns * self.strip
        self.largest, self.sums, self.apart = (self.c + i * self.size for i in (1, 2, 3))

    def decode_a(self, a: Locator) -> None:
        self._decode(a, self.a, self.rows, range(ATOM_WORDS), self.rule.least_field_a, 0)

    def decode_b(self, b: Locator) -> None:
        self._decode(b, self.b, self.columns, _B_ORDER, self.rule.least_field_b, BIAS)

    def multiply(self, c: Locator, d: Locator) -> None:
        """A column of D is written after that column of C is read."""
        rule = self.rule
        for column in loop(self.columns):
            self._load_accumulators(c, column)
            for k in loop(self.depth, step=rule.step_atoms):
                # An expanded instruction sums two steps without C, and then adds.
                expanded, is_second = rule.expanded > 0, (k & rule.step_atoms) > 0
                with when(expanded & ~is_second):
                    self._update(self.apart, lambda at: self._words(at).like(0))
                a, b = self._from(self.a, k), self._from(self.b + column * self.strip, k)
                self._step(a, b, where(expanded, self.apart, self.c))
                with when(expanded & is_second):
                    self._update(self.c, self._plus_apart)
                    self._round(self.c)
            self._store_accumulators(d, column)

    def _from(self, strip: Simd, k: Simd) -> _Decoded:
        return _Decoded(strip + k * self.rule.planes * ATOM_BYTES, strip + (2 * self.depth + k) * ATOM_BYTES)

    def _decode(self, atom: Locator, strips: Simd, count: Simd, order: Any, least_field: Simd, plus: int) -> None:
        def each() -> Iterator[tuple[Simd, _Decoded]]:
            for k in loop(self.depth):
                for i in loop(count):
                    yield (
                        load(atom(k * count + i), WORD, ATOM_WORDS).pick(order),
                        self._from(strips + i * self.strip, k),
                    )

        for is_half in either(self.rule.half_operands > 0):
            if is_half:
                for words, to in each():
                    store(to.values, joined(_from_halves(words)))
                    store(to.exponents, _exponents(words.view(SHORT) & 0x7FFF, 10, 15, least_field, plus))
                continue
            for is_tf32 in either(self.rule.planes.equals(1)):
                for words, to in each():
                    if is_tf32:
                        store(to.values, words & -0x2000)
                        store(to.exponents, _exponents(words & 0x7FFFE000, 23, 127, 1, plus) & 0xFFFF | ZERO << 16)
                    else:
                        store(to.values, words << 16)
                        store(to.values + ATOM_BYTES, words & -0x10000)
                        store(to.exponents, _exponents(words.view(SHORT) & 0x7FFF, 7, 127, 1, plus))

    def _load_accumulators(self, c: Locator, column: Simd) -> None:
        for is_half in either(self.rule.half_result > 0):
            for row in loop(self.rows):
                tile, to = column * self.rows + row, self.c + row * (2 * ATOM_BYTES)
                if is_half:
                    even, odd = _from_halves(load(c(tile), WORD, ATOM_WORDS))
                else:
                    even, odd = (load(c(2 * tile + i), WORD, ATOM_WORDS) for i in range(2))
                store(to, even)
                store(to + ATOM_BYTES, odd)

    def _store_accumulators(self, d: Locator, column: Simd) -> None:
        for is_half in either(self.rule.half_result > 0):
            for row in loop(self.rows):
                tile = column * self.rows + row
                even, odd = (load(self.c + (2 * row + i) * ATOM_BYTES, WORD, ATOM_WORDS) for i in range(2))
                if is_half:
                    store(d(tile), _to_half(even) | _to_half(odd) << 16)
                else:
                    store(d(2 * tile), even)
                    store(d(2 * tile + 1), odd)

    def _words(self, address: Simd) -> Simd:
        return load(address, WORD, self.width // 4)

    def _update(self, results: Simd, new: Callable[[Simd], Simd]) -> None:
        for at in loop(self.size, step=self.width):
            store(results + at, new(results + at))

    def _plus_apart(self, c: Simd) -> Simd:
        total = (self._words(c).view(FLOAT) + self._words(c - self.c + self.apart).view(FLOAT)).view(WORD)
        return where((total & MAGNITUDE) > INFINITY, NAN, total)

    def _round(self, results: Simd) -> None:
        with when(self.rule.half_result > 0):
            self._update(results, lambda at: _round_to_half(self._words(at)))

    def _slices(self, a: _Decoded, b: _Decoded) -> Iterator[tuple[Simd, _Decoded, _Decoded]]:
        """For each vector of results: its offset, its rows of A and its columns of B."""
        for at in loop(self.size, step=self.width):
            row, register, lane = at >> 8, at >> 7 & 1, at & ATOM_BYTES - 1
            yield at, a.past(row * self.strip + lane), b.past(register * (len(TURNS) * ROW_BYTES))

    def _each_turn(self, a: Simd, b: Simd, i: Any, element: Any) -> list[tuple[Simd, Simd]]:
        """The operands that meet in each turn, from vector i along K."""
        a, b, lanes = a + i * ATOM_BYTES, b + i * ATOM_BYTES, range(self.width // 4)
        rows = (load(b + turn * ROW_BYTES, WORD, 4).pick(lane % 4 for lane in lanes) for turn in TURNS)
        left = self._words(a).view(element)
        return [(left, row.view(element)) for row in rows]

    def _step(self, a: _Decoded, b: _Decoded, c: Simd) -> None:
        """It has three passes, as the CPU would have to wait between the parts of one."""
        fits = Mutable(self._find_largest(a, b, c))
        with when(~fits.value | (self.rule.half_result > 0)):
            fits.value = self._correct_largest(c)
        with when(fits.value):
            fits.value = self._add_as_integers(a, b, c)
        for is_fast in either(fits.value, likely=True):
            if is_fast:
                self._cut_sums(c)
            else:
                self._step_as_doubles(a, b, c)
        self._round(c)

    def _find_largest(self, a: _Decoded, b: _Decoded, c: Simd) -> Simd:
        """Fills `largest` with the greatest exponent field of each result's terms. Says whether all are in range."""
        seen = _Range(self._words(c))
        for at, left, right in self._slices(a, b):

            def sums(atom: Any, left: _Decoded = left, right: _Decoded = right) -> list[Simd]:
                pairs = self._each_turn(left.exponents, right.exponents, atom, SHORT)
                return [(x + y).view(WORD) for x, y in pairs]

            halves = _fold(self.rule.step_atoms, sums, _larger_halves)
            products = _larger_halves(halves, halves << 16) >> 16
            store(self.sums + at, products)
            store(self.largest + at, seen.note(maximum(products, (self._words(c + at) & MAGNITUDE) >> 23)))
        return seen.fits()

    def _correct_largest(self, c: Simd) -> Simd:
        """The rules for zeros, a subnormal C and the floor, which matter only out of range or with f16 results."""
        rule, seen = self.rule, _Range(self._words(c))
        for at in loop(self.size, step=self.width):
            products, size = self._words(self.sums + at), self._words(c + at) & MAGNITUDE
            largest = where(size > 0, maximum(products, maximum(size >> 23, rule.least_field_c)), products)
            # Any exponent will do where every term is zero.
            largest = where(largest < LEAST_NONZERO, BIAS, maximum(largest, rule.floor + BIAS))
            store(self.largest + at, seen.note(largest))
        return seen.fits()

    def _aligned_sum(self, a: _Decoded, b: _Decoded, c: Simd, scale: Simd, cut: Callable[[Simd], Simd]) -> Simd:
        """The sum of cut(term * scale) for C and each product, in the type of `scale`."""
        scales = [_turned(scale, turn) for turn in TURNS]

        def products(plane: Any) -> list[Simd]:
            pairs = self._each_turn(a.values, b.values, plane, FLOAT)
            return [cut(by.like(x) * by.like(y) * by) for (x, y), by in zip(pairs, scales, strict=True)]

        start = cut(scale * self._words(c).view(FLOAT))
        return _fold(self.rule.step_atoms * self.rule.planes, products, operator.add) + start

    def _add_as_integers(self, a: _Decoded, b: _Decoded, c: Simd) -> Simd:
        """Fills `sums`, and says whether all fit."""
        wrapped = Mutable(self._words(c).like(0))
        for at, left, right in self._slices(a, b):
            scale = (self.rule.fraction_bits + 2 * BIAS - self._words(self.largest + at) << 23).view(FLOAT)
            total = self._aligned_sum(left, right, c + at, scale, lambda term: term.to(WORD))
            store(self.sums + at, total)
            # The products alone fit 32 bits, so a sum that wrapped is within C's size of the end of the range.
            wrapped.value |= maximum(total, 0 - total) + (1 << 26)
        return ~(wrapped.value < 0).any()

    def _cut_sums(self, c: Simd) -> None:
        rule = self.rule
        for is_half in either(rule.half_result > 0):
            for at in loop(self.size, step=self.width):
                total = self._words(self.sums + at)
                size = maximum(total, 0 - total)
                # With the first bit that does not fit cleared, conversion to nearest is conversion toward zero.
                cut = (size & ~(size >> 24)).to(FLOAT)
                unit = (self._words(self.largest + at) - rule.fraction_bits << 23).view(FLOAT)
                result = (cut * unit).view(WORD) | total & SIGN
                if is_half:  # a sticky bit, so that the rounding to f16 is the only one
                    store(c + at, where(cut.to(WORD) < size, result | 1, result))
                else:
                    store(c + at, result & at.like(-1) << 23 - rule.cut_bits)

    def _step_as_doubles(self, a: _Decoded, b: _Decoded, c: Simd) -> None:
        rule = self.rule
        for at, left, right in self._slices(a, b):
            largest = minimum(self._words(self.largest + at) - BIAS, 256)  # a special term keeps the scale finite
            shift = rule.fraction_bits - largest
            total = self._aligned_sum(left, right, c + at, _double_power(shift), Simd.truncated)
            total *= _double_power(0 - shift)
            exponent = ((total.view(LONG) >> 52).to(WORD) & 0x7FF) - 1023
            unit = minimum(maximum(exponent, -126), 512) - rule.cut_bits
            cut = (total * _double_power(0 - unit)).truncated() * _double_power(unit) + 0.0
            result = cut.to(FLOAT).view(WORD)
            result = where(cut.equals(total), result, result | rule.half_result)
            store(c + at, where(total.equals(total), result, NAN))


def _exponents(sizes: Simd, fraction_bits: int, bias: int, least_field: Simd | int, plus: int) -> Simd:
    field = sizes >> fraction_bits
    return where(field > 2 * bias, SPECIAL, where(sizes > 0, maximum(field, least_field) + (plus - bias), ZERO))


def _larger_halves(left: Simd, right: Simd) -> Simd:
    return maximum(left.view(SHORT), right.view(SHORT)).view(WORD)


@written
def _one_warp(fields: Simd, a: Simd, b: Simd, c: Simd, d: Simd, scratch: Simd, *counts: Simd) -> None:
    product = _Product(fields, scratch, *counts)
    product.decode_a(lambda i: a + i * ATOM_BYTES)
    product.decode_b(lambda i: b + i * ATOM_BYTES)
    product.multiply(lambda i: c + i * ATOM_BYTES, lambda i: d + i * ATOM_BYTES)


@compiled(signature_or_function=types.void(*[types.int64] * 9), _nrt=False)
def multiply_warp(
    fields: int, a: int, b: int, c: int, d: int, scratch: int, rows: int, columns: int, depth: int
) -> None:
    """One warp's product, for native callers: six addresses, then counts of atoms. Nothing is checked.

    Each operand's atoms lie end to end, and `d` may be `c`. fp8 operands must have been widened.
    """
    _one_warp((fields, a, b, c, d, scratch, rows, columns, depth))


def multiply_warp_address() -> int:
    """Of `multiply_warp` as a C function in this process."""
    (code,) = multiply_warp.dispatcher.overloads.values()
    return code.library.get_pointer_to_function(code.fndesc.llvm_cfunc_wrapper_name)


@written
def _groups(fields: Simd, atoms: Simd, d: Simd, groups: Simd, sharing: Simd, *counts: Simd) -> Simd:
    rows, columns, depth = counts
    first, pitch = d + scratch_bytes(*counts) & -ATOM_BYTES, (groups + 1) * ATOM_BYTES
    product = _Product(fields, d, *counts)

    def fetched(address: Simd) -> Simd:
        prefetch(address + ATOM_BYTES, ATOM_BYTES)  # there are more streams than a CPU follows by itself
        return address

    def listed(start: Simd | int, group: Simd) -> Locator:
        return lambda i: fetched(load(atoms + 8 * (start + i), LONG) + group * ATOM_BYTES)

    def results(group: Simd) -> Locator:
        return lambda i: fetched(first + i * pitch + group * ATOM_BYTES)

    for shared in loop(groups // sharing):
        product.decode_b(listed(depth * rows, shared))
        for i in loop(sharing):
            group = shared * sharing + i
            product.decode_a(listed(0, group))
            product.multiply(listed(depth * (rows + columns), group), results(group))
    return first - d


@compiled(_nrt=False)
def multiply(fields: Any, atoms: Any, d: Any, groups: int, sharing: int, rows: int, columns: int, depth: int) -> int:
    """The products of many warps. `atoms` has the addresses of A's atoms, then B's, then C's.

    The buffer `d` starts with the scratch. D's atoms follow, each with room for one group more, from the byte offset
    that is returned.
    """
    return _groups((fields, atoms, d, groups, sharing, rows, columns, depth))
