"""The accesses to one region that a later one could race with.

Memory is cut into granules as large as the accesses allow, and only the pages that are touched have any. Each has
three lists of entries: its latest plain writes (several, if they wrote the same value), the plain reads since, and the
strong accesses since. An entry stands for some lanes of one warp at one moment; for wgmma, whose agents are warps, for
some of 32 warps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.check.report import Incomplete
from lanewise.sim.engine.memory import ABSENT, Region
from lanewise.sim.numerics.compiled import compiled
from lanewise.specs.architectures import WARP_SIZE

MAX_BYTES = 6 << 30
LAST_ITEM = 0x7FFFFFFF
WRITES, READS, STRONG = range(3)
PAGE_SHIFT = 8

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
SITE_FACTS = ("writes", "strength", "scope", "agent", "sight", "observes", "is_coherent")
SITE = np.dtype([(name, np.int32) for name in (*SITE_FACTS, "has_raced")])


class Lists(NamedTuple):
    """A history, for compiled code. A byte's granule is `granule_at(lists, offset + skew)`."""

    pages: Array  # where each page's granules are, counted in pages; 0 if it is untouched
    heads: Array  # by granule and list
    entries: Array
    sites: Array
    skew: int
    shift: int
    items: int


class History:
    def __init__(self, region: Region) -> None:
        self.region, self.skew, self.shift = region, region.start % 16, 4
        self.pages = np.zeros((region.bytes.size >> PAGE_SHIFT) + 2, np.int32)
        self._page_count = 1
        if region.space == "shared":  # which is small, and mostly used
            self.pages[:] = np.arange(1, self.pages.size + 1)
            self._page_count += self.pages.size
        self.heads = np.zeros((self._granules, 3), np.int32)
        self.entries = np.zeros(1, ENTRY)
        self.items = 0
        self.strong_kinds: set[tuple[int, int, bool]] = set()  # the strength, scope and `writes` of those made

    def prepared(self, sites: Array, offsets: Array, size: int) -> Lists:
        """With room for accesses of `size` bytes at these offsets."""
        shift = min(self.shift, (size & -size).bit_length() - 1)
        if shift < self.shift:
            factor, heads = 1 << self.shift - shift, self.heads[: self._granules]
            self._reserve(self._used * (factor - 1), heads.nbytes * factor)
            self.heads, self.shift = _refined(heads, self.entries, factor), shift
        count = offsets.size
        if self.region.space != "shared":
            self._page_count, count = _allot(self.pages, self._page_count, offsets.reshape(-1), self.skew, size)
        self._reserve(count * (size >> self.shift), self._granules * self.heads[0].nbytes)
        if self._granules > len(self.heads):
            most = self.pages.size + 1 << PAGE_SHIFT - self.shift
            grown = np.zeros((min(8 * self._granules, most), 3), np.int32)
            grown[: len(self.heads)] = self.heads
            self.heads = grown
        before, self.items = self.items, self.items + offsets.size & LAST_ITEM
        return Lists(self.pages, self.heads, self.entries, sites, self.skew, self.shift, before)

    def latest_writes(self, offsets: Array, size: int) -> Array:
        """The entry of the latest plain write to the bytes at each offset. Its stamp is 0 if there was none."""
        places = offsets[:, None] + self.skew + np.arange(0, size, 1 << self.shift)
        within = (places & (1 << PAGE_SHIFT) - 1) >> self.shift
        found = self.entries[self.heads[self.pages[places >> PAGE_SHIFT] << PAGE_SHIFT - self.shift | within, WRITES]]
        return found[np.arange(len(found)), found["stamp"].argmax(1)]

    @property
    def _granules(self) -> int:
        return self._page_count << PAGE_SHIFT - self.shift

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


@compiled(_nrt=False)
def _allot(pages: Array, used: int, offsets: Array, skew: int, size: int) -> tuple[int, int]:
    """Numbers the pages that are touched for the first time. Returns how many are used, and how many accesses."""
    count = 0
    for offset in offsets:
        if offset != ABSENT:
            count += 1
            for page in range((offset + skew) >> PAGE_SHIFT, ((offset + skew + size - 1) >> PAGE_SHIFT) + 1):
                if not pages[page]:
                    pages[page], used = used, used + 1
    return used, count


@compiled(forceinline=True, _nrt=False)
def granule_at(lists: Lists, place: int) -> int:
    return (lists.pages[place >> PAGE_SHIFT] << PAGE_SHIFT | place & (1 << PAGE_SHIFT) - 1) >> lists.shift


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
        kind = site.writes + 2 * site.strength + 16 * site.scope + 64 * site.observes
        key = (np.int64(entry.cluster) << 20 | entry.column) << 7 | kind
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
