"""Compiled routines that find, gather and widen atoms. core.py says what an atom is."""

from __future__ import annotations

import numpy as np
from numba import types

from lanewise.sim.numerics.compiled import compiled
from lanewise.sim.numerics.vectors import LONG, SHORT, Value, either, joined, load, loop, maximum, store, written
from lanewise.specs.fragments import matrix_fragment

from .kernel import ATOM_BYTES

AT_ONCE = 10  # the most registers that an mma reads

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


@written
def _gather(
    data: Value, offsets: Value, listed: Value, trans: Value, atoms: Value, count: Value, groups: Value
) -> None:
    for transposes in either(trans > 0):
        order = matrix_fragment(1, transposes).table.reshape(-1)
        for group in loop(groups):
            for i in loop(count):
                places = (load(offsets + 8 * (group * listed + 8 * i + row), LONG) for row in range(8))
                rows = joined([load(data + maximum(place, 0), SHORT, 8) for place in places])
                store(atoms + (i * groups + group) * ATOM_BYTES, rows.pick(order))


@compiled(_nrt=False)
def gather_atoms(data: np.ndarray, offsets: np.ndarray, trans: bool, atoms: np.ndarray) -> None:
    """atoms[i, cta, warp] = the matrix whose row r is at offsets[cta, warp, 8i + r], as ldmatrix gives it."""
    _gather((data, offsets, offsets.shape[2], trans, atoms, len(atoms), offsets.shape[0] * offsets.shape[1]))


@compiled
def widen(narrow: np.ndarray, halves: np.ndarray, wide: np.ndarray) -> None:
    """wide[run, 0] gets the two low bytes of each word of narrow[run], looked up in `halves`; wide[run, 1] the rest."""
    for run in range(narrow.shape[0]):
        for i in range(narrow.shape[1]):
            word = np.uint64(narrow[run, i])
            wide[run, 0, i] = halves[np.uint8(word)] | halves[np.uint8(word >> 8)] << 16
            wide[run, 1, i] = halves[np.uint8(word >> 16)] | halves[np.uint8(word >> 24)] << 16
