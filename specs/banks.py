"""Shared memory's banks, and the phases in which a warp's access goes through them.

There are 32 banks of 4 bytes. A phase serves at most 128 bytes: all 32 lanes of an access of up to 32 bits, 16 of
a 64-bit one, 8 of a 128-bit one, or the 8 rows of one matrix. Lanes that touch the same word share it. A phase
takes as many passes as its busiest bank has different words, and that number is its degree.
"""

from __future__ import annotations

import numpy as np

from .architectures import WARP_SIZE

BANKS = 32
WORD_BYTES = 4
BANK_ROW_BYTES = BANKS * WORD_BYTES
ROW_BYTES = 16  # of an ldmatrix or stmatrix row


def phase_lanes(size: int) -> int:
    """How many consecutive lanes share a phase when each moves `size` bytes."""
    return BANK_ROW_BYTES // max(size, WORD_BYTES)


def phase_degrees(addresses: np.ndarray, size: int, active: np.ndarray | bool = True) -> np.ndarray:
    """The degree of each phase, (..., phases), from aligned byte addresses (..., 32). An idle phase has degree 0.

    For a matrix access, `size` is ROW_BYTES and only the lanes that supply rows are active.
    """
    addresses, active = np.broadcast_arrays(addresses, active)
    lanes = phase_lanes(size)
    # Aligned accesses of one size either coincide in their banks or miss each other, so whole units are counted.
    units = np.where(active, addresses.astype(np.int64) // max(size, WORD_BYTES), -1)
    units = np.sort(units.reshape(-1, lanes), axis=-1)
    counted = units >= 0
    counted[:, 1:] &= units[:, 1:] != units[:, :-1]
    bins = units % lanes + lanes * np.arange(len(units))[:, None]
    passes = np.bincount(bins[counted], minlength=units.size).reshape(-1, lanes).max(axis=-1)
    return passes.reshape(*addresses.shape[:-1], WARP_SIZE // lanes)


def conflict_degree(addresses: np.ndarray, size: int, active: np.ndarray | bool = True) -> int:
    """The worst phase's degree: 1 means no conflict."""
    return int(phase_degrees(addresses, size, active).max(initial=1))
