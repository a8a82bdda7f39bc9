"""Addresses that last. Each allocation of a device has a window of its own, and each function an address by its name.

Pointers in memory are found by their value, as a conservative garbage collector finds them. So the addresses are
chosen to look like no ordinary data: neither half is small or round, as an integer or as a float.
"""

from __future__ import annotations

import hashlib

import numpy as np

WINDOW_BITS = 40
FIRST_WINDOW, END_WINDOW = 0xA5D3, 1 << 23
FUNCTION_WINDOW = 5
_IN_WINDOW = 0x80_C3A5_0000  # about half way, so that a negative index stays in the window too
MAX_ALLOCATION_BYTES = 1 << 38
POINTER_BYTES = 8


def window_address(window: int) -> int:
    return (window << WINDOW_BITS) + _IN_WINDOW


def function_address(name: str) -> int:
    """The same in every kernel and module, so that a pointer which one kernel stores serves another."""
    digest = hashlib.blake2b(name.encode(), digest_size=5).digest()
    return FUNCTION_WINDOW << WINDOW_BITS | int.from_bytes(digest, "little") & ~15


def words_of(data: np.ndarray, address: int = 0) -> np.ndarray:
    """A view of the aligned 64-bit words among some bytes that lie at `address`."""
    start = min(-address % POINTER_BYTES, data.size)
    return data[start : start + (data.size - start) // POINTER_BYTES * POINTER_BYTES].view(np.int64)


def likely_pointers(words: np.ndarray) -> np.ndarray:
    """The indices of the words that may point into a device's allocation, or to a function."""
    windows = words >> WINDOW_BITS
    near = np.flatnonzero((windows >= FIRST_WINDOW) | (windows == FUNCTION_WINDOW))
    offsets = (words[near] & (1 << WINDOW_BITS) - 1) - _IN_WINDOW
    return near[(windows[near] == FUNCTION_WINDOW) | ((offsets >= 0) & (offsets <= MAX_ALLOCATION_BYTES))]
