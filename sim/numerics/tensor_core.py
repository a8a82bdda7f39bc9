"""Floating-point tensor-core products on atoms, compiled.

An atom is what one register of a warp holds, and also a core matrix of shared memory: 8 rows of 16 bytes, lane
4g + q having word q of row g. A's atoms have rows of M, B's have rows of N, and the words run along K. An 8 × 8
tile of C is one atom of f16 pairs, or two of f32: the even columns, then the odd.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ...specs.arithmetic import Arithmetic
from ...specs.types import ElementType
from .compiled import compiled

ATOM_WORDS = 32

# Atoms of one operand, each an array of 32-bit words whose last axis is the lanes, and whose others count groups.
Atoms = Sequence[np.ndarray] | np.ndarray


@compiled
def _address(array: np.ndarray) -> int:
    """Several times quicker than asking numpy."""
    return np.intp(array.ctypes.data)


@compiled
def _widen(pairs: np.ndarray, halves: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    for i in range(len(pairs)):
        word = pairs[i]
        first[i] = halves[word & 0xFF] | halves[word >> 8 & 0xFF] << 16
        second[i] = halves[word >> 16 & 0xFF] | halves[word >> 24] << 16


@cache
def half_bits(element: ElementType) -> np.ndarray:
    """The f16 bits of every fp8 value."""
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(element.dtype).astype(np.float16).view(np.uint16).astype(np.uint32)


def _widened(atoms: Atoms, element: ElementType, run: int) -> np.ndarray:
    """fp8 atoms as f16 atoms: for each `run` of them, those k with k % 4 < 2 and then the rest."""
    wide = np.empty((len(atoms) // run, 2, run, *atoms[0].shape), np.uint32)
    for i, atom in enumerate(atoms):
        first, second = wide[i // run, :, i % run].reshape(2, -1)
        _widen(atom.reshape(-1), half_bits(element), first, second)
    return wide.reshape(-1, *atoms[0].shape)


class TensorCore:
    """One arithmetic, ready to run."""

    def __init__(self, rule: Arithmetic) -> None:
        from . import tensor_kernel as kernel

        self.rule, self._kernel = rule, kernel
        self._step_atoms, remainder = divmod(rule.length * max(rule.a.bits, 16), 128)
        assert not remainder, "a step is a whole number of atoms"
        half_result = rule.accumulator.bits == 16
        cut_bits = 23 if half_result else rule.result_bits
        fields = {
            "planes": 1 if rule.a.bits == 32 else 2,
            "half_operands": rule.a.exponent_bits < 8,
            "half_result": half_result,
            "expanded": bool(rule.expanded_k),
            "step_atoms": self._step_atoms,
            "least_field_a": rule.min_exponent(rule.a) + 15,
            "least_field_b": rule.min_exponent(rule.b) + 15,
            "least_field_c": 128 - rule.accumulator.bias,
            "fraction_bits": rule.fraction_bits,
            "floor": max(rule.floor, -300),
            "cut_bits": cut_bits,
        }
        self._fields = np.array([tuple(fields.values())], np.dtype([(name, np.int32) for name in fields], align=True))

    def __call__(self, a: Atoms, b: Atoms, c: Atoms, rows: int) -> np.ndarray:
        """D's atoms, in C's order and shape. A has `rows` atoms down M.

        The orders are A[k][row], B[k][column] and C[column][row], as in mma's registers. A and C have the same
        groups; each group of B serves an equal run of them.
        """
        depth = len(a) // rows
        columns = len(b) // depth
        if self.rule.a.bits == 8:
            run = max(self.rule.expanded_k // 16, 1)
            a, b = _widened(a, self.rule.a, run * rows), _widened(b, self.rule.b, run * columns)
            depth *= 2
        groups, b_groups = c[0].size // ATOM_WORDS, b[0].size // ATOM_WORDS
        # The kernel trusts these addresses.
        assert (len(a), len(b), groups % b_groups, depth % self._step_atoms) == (depth * rows, depth * columns, 0, 0)
        assert len(c) == rows * columns * self.rule.accumulator.bits // 16
        addresses = [*_addresses(a, groups), *_addresses(b, b_groups), *_addresses(c, groups)]
        d = np.empty((len(c), *c[0].shape), np.uint32)
        scratch = np.empty((3 * depth * (rows + columns) + 8 * rows * columns + 1) * ATOM_WORDS, np.int32)
        self._kernel.multiply(
            self._fields, np.array(addresses), d.reshape(-1), scratch, groups, groups // b_groups, rows, columns, depth
        )
        return d


def _addresses(atoms: Atoms, groups: int) -> Any:
    size = 4 * ATOM_WORDS * groups
    if isinstance(atoms, np.ndarray):
        assert atoms.flags.c_contiguous and atoms.nbytes == size * len(atoms)
        start = atoms.ctypes.data
        return range(start, start + atoms.nbytes, size)
    address = _address.dispatcher
    assert all(atom.nbytes == size and atom.flags.c_contiguous for atom in atoms)
    return [address(atom) for atom in atoms]


@cache
def tensor_core(rule: Arithmetic) -> TensorCore:
    return TensorCore(rule)
