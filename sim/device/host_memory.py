"""Allocations that the host reaches by the same pointer as a kernel does: pinned and managed memory. Linux only."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import weakref
from functools import cache

from lanewise.ptx.launches.addresses import HOST_ZONES, ZONE_BITS, host_window, window_address
from lanewise.ptx.launches.arrays import memory_at
from lanewise.sim.engine.heap import Heap, HeapBlock

_TRIES = 1024  # windows that may be found in use, once a zone has come round again
_COUNTS = {zone: itertools.count() for zone in HOST_ZONES}  # the process's, as its addresses are


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class _Mapping:
    """Python's mmap cannot be told an address."""

    def __init__(self, wanted: int, size: int) -> None:
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self.start = _libc().mmap(wanted, size, access, flags, -1, 0)
        if self.start == ctypes.c_void_p(-1).value:
            raise MemoryError(f"the host cannot map {size} bytes")
        weakref.finalize(self, _libc().munmap, self.start, size).atexit = False


def allocate_on_host(heap: Heap, size: int) -> HeapBlock:
    for zone in (zone for zone, bits in HOST_ZONES.items() if size <= 1 << bits - 1):
        for _ in range(min(_TRIES, 1 << ZONE_BITS - HOST_ZONES[zone])):
            window = host_window(zone, next(_COUNTS[zone]))
            mapping = _Mapping(window_address(window), size)
            if mapping.start == window_address(window):
                return heap.add(mapping.start, memory_at(mapping.start, size, True, mapping).view, window)
    raise MemoryError(f"no address is free for {size} bytes that both the host and the card can reach")
