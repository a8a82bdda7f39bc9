"""The accesses to one region that a later one could race with.

Memory is cut into granules as large as the accesses allow. Each has three lists of entries: its latest plain
writes (several, if they wrote the same value), the plain reads since, and the strong accesses since. An entry
stands for some lanes of one warp at one moment; for wgmma, whose agents are warps, for some of 32 warps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.check.report import Incomplete
from lanewise.sim.engine.memory import Region
from lanewise.sim.numerics.compiled import compiled
from lanewise.specs.architectures import WARP_SIZE

MAX_BYTES = 6 << 30
LAST_ITEM = 0x7FFFFFFF
WRITES, READS, STRONG = range(3)

# Entry 0 ends a list. Its `next` starts the free list, and its `depth` counts the entries ever used.
ENTRY = np.dtype(
    [
        ("next", np.int32),
        ("site", np.int32),
        ("cluster", np.int32),  # its number in the grid
        ("thread", np.int32),  # the first of the 32, counted in its cluster
        ("lanes", np.uint32),
        ("stamp", np.int32),  # what a clock must have reached for the access to be over
        ("column", np.int32),  # of the clocks, for the first lane
        ("item", np.int32),  # how many accesses to the region came before, modulo 2**31
        ("depth", np.int32),  # about how long the list is from here on
    ]
)
# A `Site`, for compiled code.
SITE = np.dtype(
    [(name, np.int32) for name in ("writes", "strength", "scope", "agent", "needs_proxy_fence", "observes")]
)


class Lists(NamedTuple):
    """A history, for compiled code. A byte's granule is (offset + skew) >> shift."""

    heads: Array  # by granule and list
    entries: Array
    sites: Array
    skew: int
    shift: int
    items: int


class History:
    def __init__(self, region: Region) -> None:
        self.region, self.skew, self.shift = region, region.start % 16, 4
        self.heads = np.zeros(((region.bytes.size + 31) // 16, 3), np.int32)
        self.entries = np.zeros(1, ENTRY)
        self.items = 0

    def prepared(self, sites: Array, size: int, count: int) -> Lists:
        """With room for `count` more accesses of `size` bytes."""
        shift = min(self.shift, (size & -size).bit_length() - 1)
        if shift < self.shift:
            factor = 1 << self.shift - shift
            self._reserve(self._used * (factor - 1), self.heads.nbytes * factor)
            self.heads, self.shift = _refined(self.heads, self.entries, factor), shift
        self._reserve(count * (size >> self.shift), self.heads.nbytes)
        before, self.items = self.items, self.items + count & LAST_ITEM
        return Lists(self.heads, self.entries, sites, self.skew, self.shift, before)

    @property
    def _used(self) -> int:
        return int(self.entries["depth"][0])

    def _reserve(self, count: int, other_bytes: int) -> None:
        used = self._used + 1
        if (used + count) * ENTRY.itemsize + other_bytes > MAX_BYTES:
            raise Incomplete(f"the accesses to {self.region.name} take over {MAX_BYTES >> 30} GiB to track")
        if used + count > len(self.entries):
            grown = np.empty(4 * (used + count), ENTRY)  # pages that are never used cost nothing
            grown.view(np.uint8)[: used * ENTRY.itemsize] = self.entries[:used].view(np.uint8)
            self.entries = grown


@compiled(forceinline=True, _nrt=False)
def new_entry(entries: Array) -> int:
    pool = entries[0]
    index = pool.next
    if index:
        pool.next = entries[index].next
        return index
    pool.depth += 1
    return pool.depth


@compiled(forceinline=True, _nrt=False)
def remove(lists: Lists, granule: int, which: int, previous: int, index: int) -> None:
    entries = lists.entries
    if previous:
        entries[previous].next = entries[index].next
    else:
        lists.heads[granule, which] = entries[index].next
    entries[index].next, entries[0].next = entries[0].next, index


@compiled
def _refined(heads: Array, entries: Array, factor: int) -> Array:
    """Cuts each granule into `factor`, which all start with its lists."""
    finer = np.zeros((len(heads) * factor, 3), np.int32)
    for granule in range(len(heads)):
        for which in range(3):
            finer[granule * factor, which] = heads[granule, which]
            for part in range(granule * factor + 1, (granule + 1) * factor):
                index, last = heads[granule, which], 0
                while index:
                    twin = new_entry(entries)
                    entries[twin] = entries[index]
                    if last:
                        entries[last].next = twin
                    else:
                        finer[part, which] = twin
                    index, last = entries[index].next, twin
    return finer


@compiled(_nrt=False)
def prune(lists: Lists, granule: int, which: int, seen: Array) -> None:
    """Drops the entries whose lanes have all made a later access of the same kind. `seen` is a small hash table."""
    for slot in range(len(seen)):
        seen[slot, 0] = -1
    index, previous, depth = lists.heads[granule, which], 0, 0
    while index:
        entry = lists.entries[index]
        following, site = entry.next, lists.sites[entry.site]
        kind = site.writes + 2 * site.strength + 8 * site.scope + 32 * site.observes
        key = (np.int64(entry.cluster) << 20 | entry.column) << 6 | kind
        slot = (entry.thread // WARP_SIZE + 7 * entry.cluster + 13 * kind) % len(seen)
        if seen[slot, 0] != key:
            seen[slot, 0], seen[slot, 1] = key, 0
        if entry.lanes & ~seen[slot, 1] == 0:
            remove(lists, granule, which, previous, index)
        else:
            seen[slot, 1] |= entry.lanes
            previous, depth = index, depth + 1
        index = following
    lists.entries[lists.heads[granule, which]].depth = depth
