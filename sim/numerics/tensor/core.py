"""Floating-point tensor-core products on atoms, compiled.

An atom is what one register of a warp holds, and also a core matrix of shared memory: 8 rows of 16 bytes, lane
4g + q having word q of row g. A's atoms have rows of M, B's have rows of N, and the words run along K. An 8 × 8
tile of C is one atom of f16 pairs, or two of f32: the even columns, then the odd.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from lanewise.sim.numerics.formats import decode
from lanewise.specs.arithmetic import Arithmetic
from lanewise.specs.types import ElementType

from .atoms import AT_ONCE, atoms_in, note_addresses, room_for, widen
from .kernel import ATOM_WORDS, Fields, multiply, scratch_bytes

# The atoms of one operand: uint32 arrays of the shape (any, any, 32), whose first two axes count independent groups.
Atoms = Sequence[np.ndarray] | np.ndarray


@cache
def _half_bits(element: ElementType) -> np.ndarray:
    """The f16 bits of every fp8 value."""
    return decode(np.arange(256, dtype=np.uint8), element).astype(np.float16).view(np.uint16).astype(np.uint32)


def _locate(atoms: Atoms, shape: tuple[int, ...], table: np.ndarray, first: int) -> bool:
    """Puts the atoms' addresses in `table`. False unless they are all contiguous and of this shape."""
    if isinstance(atoms, np.ndarray):
        table[first : first + len(atoms)] = atoms.ctypes.data + atoms.strides[0] * np.arange(len(atoms))
        return atoms[0].flags.c_contiguous and atoms.shape[1:] == shape and atoms.itemsize == 4
    try:
        for start in range(0, len(atoms), AT_ONCE):
            some = tuple(atoms[start : start + AT_ONCE])
            if not note_addresses(some + some[:1] * (AT_ONCE - len(some)), len(some), *shape, table, first + start):
                return False
    except TypeError:  # its one signature takes contiguous arrays only
        return False
    return True


def _stacked(atoms: Atoms, shape: tuple[int, ...]) -> np.ndarray:
    stack = np.empty((len(atoms), *shape), np.uint32)
    for row, atom in zip(stack, atoms, strict=True):
        row[...] = atom
    return stack


class TensorCore:
    """One arithmetic, ready to run. The orders of atoms are A[k][row], B[k][column] and C[column][row], as in mma."""

    def __init__(self, rule: Arithmetic) -> None:
        assert not rule.is_narrow, "its sums do not fit 32 bits"
        self.rule = rule
        self.step_atoms, remainder = divmod(rule.length * max(rule.a.bits, 16), 128)
        assert not remainder and self.step_atoms.bit_count() == 1, "a step is a power of two of atoms"
        self.tile_atoms = rule.accumulator.bits // 16
        fields = Fields(
            planes=1 if rule.a.bits == 32 else 2,
            half_operands=rule.a.exponent_bits < 8,
            half_result=rule.accumulator.bits == 16,
            expanded=bool(rule.expanded_k),
            step_atoms=self.step_atoms,
            least_field_a=rule.min_exponent(rule.a) + 15,
            least_field_b=rule.min_exponent(rule.b) + 15,
            least_field_c=128 - rule.accumulator.bias,
            fraction_bits=rule.fraction_bits,
            floor=max(rule.floor, -300),
            cut_bits=23 if rule.accumulator.bits == 16 else rule.result_bits,
        )
        self.fields = np.array(fields, np.int64)

    def on_registers(self, a: Sequence[np.ndarray], b: Sequence[np.ndarray], c: Sequence[np.ndarray]) -> np.ndarray:
        """mma's D from its registers, which may have any shapes that broadcast."""
        registers, shape = (*a, *b, *c), (*c[0].shape[:2], ATOM_WORDS)
        table = np.empty(len(registers), np.int64)
        if self.rule.a.bits != 8 and _locate(registers, shape, table, 0):
            return self._run(table, len(c), shape, 1, 2, 1, len(b))
        shape = np.broadcast_shapes(shape, *{register.shape for register in registers})
        return self(a, b, c, 2, shape, shape)

    def __call__(
        self, a: Atoms, b: Atoms, c: Atoms, rows: int, shape: tuple[int, ...], b_shape: tuple[int, ...]
    ) -> np.ndarray:
        """D's atoms. A has `rows` atoms down M. A and C broadcast to `shape`, and B to `b_shape`.

        Each group of B serves an equal run of the others' groups.
        """
        depth = len(a) // rows
        columns = len(b) // depth
        sharing, remainder = divmod(shape[0] * shape[1], b_shape[0] * b_shape[1])
        assert (len(a), len(b), remainder, shape[2], b_shape[2]) == (depth * rows, depth * columns, 0, 32, 32)
        if self.rule.a.bits == 8:
            run = max(self.rule.expanded_k // 16, 1)
            a, b = _widened(a, shape, self.rule.a, run * rows), _widened(b, b_shape, self.rule.b, run * columns)
            depth *= 2
        table, first, copies = np.empty(len(a) + len(b) + len(c), np.int64), 0, []
        for atoms, wanted in ((a, shape), (b, b_shape), (c, shape)):
            if not _locate(atoms, wanted, table, first):
                copies.append(_stacked(atoms, wanted))
                _locate(copies[-1], wanted, table, first)
            first += len(atoms)
        return self._run(table, len(c), shape, sharing, rows, columns, depth)

    def _run(
        self, table: np.ndarray, count: int, shape: tuple[int, ...], sharing: int, rows: int, columns: int, depth: int
    ) -> np.ndarray:
        # The kernel trusts all this, and the caller keeps the arrays at those addresses alive.
        assert len(table) - count == depth * (rows + columns) and count == rows * columns * self.tile_atoms
        assert depth % self.step_atoms == 0
        buffer = room_for(count, shape, scratch_bytes(rows, columns, depth))
        start = multiply(self.fields, table, buffer, shape[0] * shape[1], sharing, rows, columns, depth)
        return atoms_in(buffer, start, count, shape)


def _widened(atoms: Atoms, shape: tuple[int, ...], element: ElementType, run: int) -> np.ndarray:
    """fp8 atoms as f16 atoms: for each `run` of them, those k with k % 4 < 2 and then the rest."""
    narrow = _stacked(atoms, shape).reshape(len(atoms) // run, -1)
    wide = np.empty((len(narrow), 2, narrow.shape[1]), np.uint32)
    widen(narrow, _half_bits(element), wide)
    return wide.reshape(-1, *shape)


tensor_core = cache(TensorCore)
