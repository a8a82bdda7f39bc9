"""Blackwell's products of fp8, fp6 and fp4 matrices, with or without block scales. reference.py states the rule."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.numerics.compiled import compiled
from lanewise.sim.numerics.formats import decode
from lanewise.specs.arithmetic import Arithmetic
from lanewise.specs.types import ElementType

from .reference import least_exponent, result_bits

_NO_SAY = -4096  # the exponent of a zero, which stays below any floor when others are added to it
_LEAST_NORMAL, _LEAST = 2.0**-126, 2.0**-149
_ELEMENTS_AT_ONCE = 1 << 16  # so that decoded operands stay in the cache


def narrow_product(
    a: Array, b: Array, c: Array, rule: Arithmetic, scale_a: Array | None = None, scale_b: Array | None = None
) -> Array:
    """D = (A × scale_a) @ (B × scale_b) + C, as a chain of instructions with k rising, all as raw bits.

    `rule` is from `specs.arithmetic.narrow_arithmetic`. `a` is (count, M, K) and `b` is (count, K, N): uint8 with one
    element in the low bits of each byte, whose other bits are ignored. `c` is (count, M, N), uint32 or uint16, and D
    is like it. If the rule has a scale type, `scale_a` is (count, M, blocks) and `scale_b` (count, blocks, N), uint8,
    and each block covers K / blocks products. The arrays may have any strides.
    """
    assert (rule.scale is None) == (scale_a is None) == (scale_b is None)
    (count, m, n), k = c.shape, a.shape[2]
    d, at_once = np.empty(c.shape, rule.accumulator.raw), max(_ELEMENTS_AT_ONCE // ((m + n) * rule.length), 1)
    with np.errstate(all="ignore"):
        for some in (slice(start, start + at_once) for start in range(0, count, at_once)):
            left = _Lines(a[some], rule.a, None if scale_a is None else scale_a[some], rule)
            across = None if scale_b is None else scale_b[some].swapaxes(1, 2)
            right = _Lines(b[some].swapaxes(1, 2), rule.b, across, rule)
            total = np.array(decode(c[some], rule.accumulator), order="C")
            for first in range(0, k, rule.length):
                least, is_single = least_exponent(rule.accumulator), rule.accumulator.bits == 32
                operands = *left.decoded(first), *right.decoded(first)
                _step(*operands, total, rule.group, rule.fraction_bits, rule.floor, least, is_single)
                total = total.astype(rule.accumulator.dtype).astype(np.float64) + 0.0
            d[some] = result_bits(total, rule)
    return d


@cache
def _table(element: ElementType, has_exponent: bool = True) -> tuple[Array, Array]:
    """The value of each byte, and the exponent that it is aligned by."""
    values = decode(np.arange(256, dtype=np.uint8), element)
    exponents = np.maximum(np.frexp(values)[1] - 1, least_exponent(element)) * has_exponent
    return values, np.where(values == 0, _NO_SAY, exponents).astype(np.int32)


class _Lines:
    """Rows of A or columns of B, along K."""

    def __init__(self, bits: Array, element: ElementType, scales: Array | None, rule: Arithmetic) -> None:
        self.bits, self.element, self.rule = bits, element, rule
        self.scales = None if scales is None else scales.repeat(bits.shape[2] // scales.shape[2], 2)

    def decoded(self, first: int) -> tuple[Array, Array]:
        """The scaled values and the exponents of one step's elements."""
        rule, part = self.rule, np.s_[..., first : first + self.rule.length]
        values, exponents = (table.take(self.bits[part]) for table in _table(self.element, rule.group == 1))
        if rule.scale is not None and self.scales is not None:
            factors, more = (table.take(self.scales[part]) for table in _table(rule.scale))
            values, exponents = values * factors, exponents + more
        return values, exponents


@compiled(fastmath={"reassoc"})  # every product and sum is exact, so their order is free
def _step(
    a: Array,
    a_exponents: Array,
    b: Array,
    b_exponents: Array,
    c: Array,
    group: int,
    fraction_bits: int,
    floor: int,
    least: int,
    is_single: bool,
) -> None:
    """Replaces C with the aligned sums, which if `is_single` are cut to what f32 holds."""
    length = a.shape[2]
    for i in range(c.shape[0]):
        for row in range(c.shape[1]):
            for column in range(c.shape[2]):
                start, most = c[i, row, column], np.int32(floor)
                for k in range(length):
                    most = max(most, np.int32(a_exponents[i, row, k] + b_exponents[i, column, k]))
                largest = int(most)
                if start != 0:
                    field = int(np.float64(start).view(np.int64)) >> 52 & 0x7FF
                    largest = max(largest, least, min(field - 1023, 128))
                up = np.int64(1023 + fraction_bits - largest << 52).view(np.float64)
                total = np.trunc(start * up)
                if group == 1:
                    for k in range(length):
                        total += np.trunc(a[i, row, k] * b[i, column, k] * up)
                else:
                    for first in range(0, length, group):
                        exact = 0.0
                        for k in range(np.uint64(first), np.uint64(first + group)):
                            exact += a[i, row, k] * b[i, column, k]
                        total += np.trunc(exact * up)
                total *= np.int64(1023 - fraction_bits + largest << 52).view(np.float64)
                if is_single and abs(total) < _LEAST_NORMAL:
                    total = np.trunc(total / _LEAST) * _LEAST
                elif is_single:
                    total = np.int64(np.float64(total).view(np.int64) & -(1 << 29)).view(np.float64)
                c[i, row, column] = total
