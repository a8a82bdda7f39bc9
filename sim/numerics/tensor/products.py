"""Tensor-core products of whole matrices.

A product takes stacks of raw bits, a (count, M, K), b (count, K, N) and c (count, M, N), and gives D like C.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.numerics import floats
from lanewise.sim.numerics.formats import magnitude, patterns
from lanewise.specs.arithmetic import Arithmetic
from lanewise.specs.types import B128, TYPES, ElementType

from .core import tensor_core
from .kernel import ATOM_WORDS
from .narrow import narrow_product

Product = Callable[[Array, Array, Array], Array]

# What one call of the compiled code takes on, in atoms, so that its decoded operands stay in the cache.
_PANEL_COLUMNS, _PANEL_DEPTH = 32, 16
_SPARSE_ELEMENTS = 1 << 19


def padded(matrices: Array, rows: int, columns: int) -> Array:
    """A contiguous stack, with zeros added up to multiples of `rows` and `columns`."""
    count, height, width = matrices.shape
    if not (height % rows or width % columns):
        return np.ascontiguousarray(matrices)
    whole = np.zeros((count, height + -height % rows, width + -width % columns), matrices.dtype)
    whole[:, :height, :width] = matrices
    return whole


def _half_empty(lines: Array, length: int) -> Array:
    """Each run of `length` along K followed by as many zeros, which change nothing."""
    runs = padded(lines, 1, length).reshape(-1, 1, length)
    return padded(runs, 1, 2 * length).reshape(*lines.shape[:2], -1)


def float_product(a: Array, b: Array, c: Array, rule: Arithmetic) -> Array:
    """A chain of instructions, k rising."""
    if rule.is_narrow:
        return narrow_product(a, b, c, rule)
    count, m, n = c.shape
    b = b.swapaxes(1, 2)
    if rule.length * max(rule.a.bits, 16) < 128:  # Volta's step is half an atom
        a, b = _half_empty(a, rule.length), _half_empty(b, rule.length)
        rule = replace(rule, length=2 * rule.length)
    rows, span = 1 if m <= 8 else 2, rule.expanded_k or rule.length
    a, b, c = padded(a, 8 * rows, span), padded(b, 8, span), padded(c, 8 * rows, 8)
    groups, columns = count * a.shape[1] // (8 * rows), b.shape[1] // 8
    shape, b_shape = (1, groups, ATOM_WORDS), (1, count, ATOM_WORDS)

    a_rows = np.ascontiguousarray(a.view(B128).reshape(groups, rows, 8, -1).transpose(3, 1, 0, 2))
    a_atoms = a_rows.view(np.uint32).reshape(-1, *shape)
    b_atoms = b.view(B128).reshape(count, columns, 8, -1).transpose(3, 1, 0, 2)
    d = np.empty_like(c)
    c_atoms, d_atoms = (
        x.view(np.uint32).reshape(groups, rows, 8, columns, 4, -1).transpose(3, 1, 5, 0, 2, 4) for x in (c, d)
    )
    core = tensor_core(rule)
    for column in range(0, columns, _PANEL_COLUMNS):
        panel = slice(column, column + _PANEL_COLUMNS)
        total = np.ascontiguousarray(c_atoms[panel]).reshape(-1, *shape)
        for k in range(0, len(b_atoms), _PANEL_DEPTH):
            right = np.ascontiguousarray(b_atoms[k : k + _PANEL_DEPTH, panel]).view(np.uint32)
            left = a_atoms[k * rows : (k + _PANEL_DEPTH) * rows]
            total = core(left, right.reshape(-1, *b_shape), total, rows, shape, b_shape)
        d_atoms[panel] = total.reshape(d_atoms[panel].shape)
    return d[:, :m, :n]


def double_product(a: Array, b: Array, c: Array, rounding: str = "rn") -> Array:
    x, y, total = (bits.view(np.float64) for bits in (a, b, c))
    with np.errstate(all="ignore"):
        for k in range(x.shape[2]):
            total = floats.fma(x[:, :, k, None], y[:, None, k], total, TYPES["f64"], rounding)
    return total.view(np.uint64)


def _integers(bits: Array, element: ElementType, dtype: type) -> Array:
    """Elements narrower than a byte come one to a byte."""
    if element.kind != "signed":
        return bits.astype(dtype)
    spare = 8 - element.bits
    return (bits.view(np.int8) << spare >> spare if spare else bits.view(np.int8)).astype(dtype)


def integer_product(
    a: Array, b: Array, c: Array, types: tuple[ElementType, ElementType], saturate: bool = False, xor: bool = False
) -> Array:
    """The exact sum, wrapped or clamped once. On single bits, the product is `and` unless it is `xor`."""
    exact = np.float32 if a.shape[2] <= 256 else np.float64  # floats, because numpy multiplies them fastest
    x, y = _integers(a, types[0], exact), _integers(b, types[1], exact)
    sums = x @ (1 - y) + (1 - x) @ y if xor else x @ y
    total = sums.astype(np.int64) + c.view(np.int32)
    return (total.clip(-(1 << 31), (1 << 31) - 1) if saturate else total).astype(np.uint32)


def with_zeros(a: Array, kept: Array) -> Array:
    """A sparse A in full, from its stored elements and the k of each."""
    count, m, stored = a.shape
    full = np.zeros(2 * a.size, a.dtype)
    full[kept + np.arange(0, full.size, 2 * stored).reshape(count, m, 1)] = a
    return full.reshape(count, m, -1)


def sparse_float_product(a: Array, kept: Array, b: Array, c: Array, rule: Arithmetic) -> Array:
    """The rule applied to the kept products alone. Zeros have no say, so that is a dense step of twice the length."""
    left, right = with_zeros(a, kept), b
    if rule.expanded_k:  # its two steps take alternate chunks of four, and the dense rule takes alternate pairs
        order = np.arange(b.shape[1]).reshape(-1, 2, 2, 2).swapaxes(1, 2).reshape(-1)
        left, right = left[:, :, order], b[:, order]
    d = float_product(left, right, c, replace(rule, length=2 * rule.length, expanded_k=2 * rule.expanded_k))
    # But a skipped infinity or NaN in B has no say either. There, each row gets its own rows of B.
    special = np.flatnonzero((magnitude(b, rule.b) >= patterns(rule.b).infinity).any(axis=(1, 2)))
    (_, m, n), stored = c.shape, a.shape[2]
    at_once = max(_SPARSE_ELEMENTS // (m * n * stored), 1)
    for start in range(0, len(special), at_once):
        some = special[start : start + at_once]
        chosen = b[some[:, None, None], kept[some]].reshape(-1, stored, n)
        rows = float_product(a[some].reshape(-1, 1, stored), chosen, c[some].reshape(-1, 1, n), rule)
        d[some] = rows.reshape(-1, m, n)
    return d
