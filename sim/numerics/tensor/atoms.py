"""Compiled routines that find, gather and widen atoms. core.py says what an atom is."""

from __future__ import annotations

import numpy as np
from numba import types

from lanewise.sim.numerics.compiled import compiled
from lanewise.specs.fragments import matrix_fragment

from .vectors import BYTES, as_halves, load_rows, permutation, store

AT_ONCE = 10  # the most registers that an mma reads

_plain, _transposed = (permutation(matrix_fragment(1, trans).table.reshape(-1)) for trans in (False, True))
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


@compiled(_nrt=False)
def gather_atoms(data: np.ndarray, offsets: np.ndarray, trans: bool, atoms: np.ndarray) -> None:
    """atoms[i, cta, warp] = the matrix whose row r is at offsets[cta, warp, 8i + r], as ldmatrix gives it."""
    origin, first, to = np.intp(data.ctypes.data), np.intp(offsets.ctypes.data), np.intp(atoms.ctypes.data)
    groups = offsets.shape[0] * offsets.shape[1]
    for group in range(groups):
        for i in range(len(atoms)):
            rows = as_halves(load_rows(origin, first + 8 * (group * offsets.shape[2] + 8 * i)))
            store(to + (i * groups + group) * BYTES, _transposed(rows, rows) if trans else _plain(rows, rows))


@compiled
def widen(narrow: np.ndarray, halves: np.ndarray, wide: np.ndarray) -> None:
    """wide[run, 0] gets the two low bytes of each word of narrow[run], looked up in `halves`; wide[run, 1] the rest."""
    for run in range(narrow.shape[0]):
        for i in range(narrow.shape[1]):
            word = np.uint64(narrow[run, i])
            wide[run, 0, i] = halves[np.uint8(word)] | halves[np.uint8(word >> 8)] << 16
            wide[run, 1, i] = halves[np.uint8(word >> 16)] | halves[np.uint8(word >> 24)] << 16
