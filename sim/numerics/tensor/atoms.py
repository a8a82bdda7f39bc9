"""Compiled routines that find, gather and widen atoms. core.py says what an atom is."""

from __future__ import annotations

import numpy as np
from numba import types

from lanewise.sim.numerics.compiled import compiled
from lanewise.sim.numerics.vectors import (
    SHORT,
    Buffer,
    Simd,
    either,
    joined,
    load,
    loop,
    maximum,
    minimum,
    prefetch,
    store,
    written,
)
from lanewise.specs.fragments import matrix_fragment

from .kernel import ATOM_BYTES, ATOM_WORDS

AT_ONCE = 10  # the most registers that an mma reads
_AHEAD = 256  # rows, which are fetched early

_REGISTERS = types.UniTuple(types.Array(types.uint32, 3, "C", readonly=True), AT_ONCE)


@compiled(signature_or_function=(_REGISTERS, *[types.intp] * 4, types.int64[::1], types.intp), nogil=False)
def note_addresses(
    registers: tuple[np.ndarray, ...], count: int, ctas: int, warps: int, lanes: int, table: np.ndarray, first: int
) -> bool:
    """Far quicker than asking numpy. False if a register has another shape."""
    for i in range(count):
        if registers[i].shape != (ctas, warps, lanes):
            return False
        table[first + i] = registers[i].ctypes.data
    return True


def room_for(count: int, shape: tuple[int, ...], before: int = ATOM_BYTES) -> np.ndarray:
    """A buffer for atoms that compiled code makes, which starts them at a multiple of their size, up to `before` in.

    A gap after each atom keeps the atoms out of one another's sets in the cache.
    """
    return np.empty(before + count * (shape[0] * shape[1] + 1) * ATOM_BYTES, np.uint8)


def atoms_in(buffer: np.ndarray, start: int, count: int, shape: tuple[int, ...]) -> np.ndarray:
    strides = ((shape[0] * shape[1] + 1) * ATOM_BYTES, shape[1] * ATOM_BYTES, ATOM_BYTES, 4)
    return np.ndarray((count, *shape), np.uint32, buffer, start, strides)


@written
def _gather_rows(data: Buffer, offsets: Buffer, trans: Simd, count: Simd, buffer: Buffer) -> Simd:
    groups, listed = offsets.shape[0] * offsets.shape[1], offsets.shape[2]
    first = buffer + ATOM_BYTES & -ATOM_BYTES
    for transposes in either(trans > 0):
        order = matrix_fragment(1, transposes).table.reshape(-1)
        for at in loop(groups):
            for i in loop(count):
                row = at * listed + 8 * i
                ahead = minimum(row + _AHEAD, offsets.size - 8)
                for j in range(8):
                    prefetch(data + offsets[ahead + j], 1)
                rows = joined([load(data + maximum(offsets[row + j], 0), SHORT, 8) for j in range(8)])
                store(first + (i * (groups + 1) + at) * ATOM_BYTES, rows.pick(order))
    return first - buffer


@compiled(_nrt=False)
def _gather(data: np.ndarray, offsets: np.ndarray, trans: bool, count: int, buffer: np.ndarray) -> int:
    return _gather_rows((data, offsets, trans, count, buffer))


def gather_atoms(data: np.ndarray, offsets: np.ndarray, trans: bool, count: int) -> np.ndarray:
    """[i, cta, warp] is the matrix whose row r is at offsets[cta, warp, 8i + r], as ldmatrix gives it."""
    shape = (*offsets.shape[:2], ATOM_WORDS)
    buffer = room_for(count, shape)
    return atoms_in(buffer, _gather(data, offsets, trans, count, buffer), count, shape)


@compiled
def widen(narrow: np.ndarray, halves: np.ndarray, wide: np.ndarray) -> None:
    """wide[run, 0] gets the two low bytes of each word of narrow[run], looked up in `halves`; wide[run, 1] the rest."""
    for run in range(narrow.shape[0]):
        for i in range(narrow.shape[1]):
            word = np.uint64(narrow[run, i])
            wide[run, 0, i] = halves[np.uint8(word)] | halves[np.uint8(word >> 8)] << 16
            wide[run, 1, i] = halves[np.uint8(word >> 16)] | halves[np.uint8(word >> 24)] << 16
