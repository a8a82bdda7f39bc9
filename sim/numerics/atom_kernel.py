"""Gathers atoms from rows of memory, as vector code. Importing this loads numba."""

from __future__ import annotations

import numpy as np

from ...specs.fragments import matrix_fragment
from .compiled import compiled
from .vectors import BYTES, as_halves, load_rows, permutation, store

_plain, _transposed = (permutation(matrix_fragment(1, trans).table.reshape(-1)) for trans in (False, True))


@compiled(_nrt=False)
def gather_atoms(data: np.ndarray, offsets: np.ndarray, trans: bool, atoms: np.ndarray) -> None:
    """atoms[i, group] = the matrix whose row r is at offsets[group, 8i + r], as ldmatrix gives it."""
    origin, first, to = np.intp(data.ctypes.data), np.intp(offsets.ctypes.data), np.intp(atoms.ctypes.data)
    count, groups = atoms.shape[:2]
    for group in range(groups):
        for i in range(count):
            rows = as_halves(load_rows(origin, first + 8 * (group * offsets.shape[1] + 8 * i)))
            store(to + (i * groups + group) * BYTES, _transposed(rows, rows) if trans else _plain(rows, rows))
