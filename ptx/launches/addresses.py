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

# Memory that the host addresses too must lie below 2^47, where few whole windows fit. So three zones that Linux leaves
# empty are cut into smaller ones, of 2^20, 2^28 and 2^36 bytes. Such a window's number is its first address.
ZONE_BITS = 44
HOST_ZONES = {2: 20, 3: 28, 4: 36}
ZONED_WINDOWS = range(min(HOST_ZONES) << ZONE_BITS - WINDOW_BITS, max(HOST_ZONES) + 1 << ZONE_BITS - WINDOW_BITS)


def window_of(address: int) -> int:
    bits = HOST_ZONES.get(address >> ZONE_BITS)
    return address >> bits << bits if bits else address >> WINDOW_BITS


def windows_of(addresses: np.ndarray) -> np.ndarray:
    windows = addresses >> WINDOW_BITS
    if ((windows >= ZONED_WINDOWS.start) & (windows < ZONED_WINDOWS.stop)).any():
        for zone, bits in HOST_ZONES.items():
            windows = np.where(addresses >> ZONE_BITS == zone, addresses >> bits << bits, windows)
    return windows


def window_address(window: int) -> int:
    """Where its allocation starts. One of the host's windows has room for half its size."""
    if bits := HOST_ZONES.get(window >> ZONE_BITS):
        return window + (1 << bits - 2) + _IN_WINDOW % (1 << bits - 2)
    return (window << WINDOW_BITS) + _IN_WINDOW


def host_window(zone: int, index: int) -> int:
    """They come round again once the zone is used up."""
    bits = HOST_ZONES[zone]
    return zone << ZONE_BITS | ((_IN_WINDOW >> bits) + index << bits) % (1 << ZONE_BITS)


def is_lasting(window: int) -> bool:
    """Whether a device may give it to an allocation."""
    return FIRST_WINDOW <= window < END_WINDOW or window >> ZONE_BITS in HOST_ZONES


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
    anywhere = (windows == FUNCTION_WINDOW) | ((windows >= ZONED_WINDOWS.start) & (windows < ZONED_WINDOWS.stop))
    near = np.flatnonzero((windows >= FIRST_WINDOW) | anywhere)
    offsets = (words[near] & (1 << WINDOW_BITS) - 1) - _IN_WINDOW
    return near[anywhere[near] | ((offsets >= 0) & (offsets <= MAX_ALLOCATION_BYTES))]
