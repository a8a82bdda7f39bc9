"""The accesses to one region that a later one could race with.

Memory is cut into granules as large as the accesses allow. Each has three lists of entries: its latest plain
writes (several, if they wrote the same value), the plain reads since, and the strong accesses since. An entry
stands for some lanes of one warp at one moment; for wgmma, whose agents are warps, for some of 32 warps.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.check.report import Incomplete
from lanewise.sim.engine.memory import Region
from lanewise.sim.numerics.compiled import compiled
from lanewise.specs.architectures import WARP_SIZE

MAX_BYTES = 6 << 30
WRITES, READS, STRONG = range(3)
# The fields of an entry. Entry 0 ends a list, and holds the free list and the number of entries ever used.
NEXT, SITE, CLUSTER_NUMBER, THREAD, LANES, STAMP, COLUMN, ITEM, DEPTH = range(9)
# The fields of a site.
IS_WRITE, STRENGTH, SCOPE, AGENT, IS_ASYNC_PROXY, OBSERVES = range(6)


class History:
    def __init__(self, region: Region) -> None:
        self.region, self.skew, self.shift = region, region.start % 16, 4
        self.heads = np.zeros(((region.bytes.size + 31) // 16, 3), np.int32)
        self.entries = np.zeros((1, 9), np.int32)
        self.items = 0  # accesses so far, modulo 2**31

    def prepare(self, size: int, count: int) -> None:
        """Makes room for `count` accesses of `size` bytes."""
        shift = min(self.shift, (size & -size).bit_length() - 1)
        if shift < self.shift:
            factor = 1 << self.shift - shift
            self._reserve(int(self.entries[0, SITE]) * (factor - 1), self.heads.nbytes * factor)
            self.heads, self.shift = _refined(self.heads, self.entries, factor), shift
        self._reserve(count * (size >> self.shift), self.heads.nbytes)

    def _reserve(self, count: int, other_bytes: int) -> None:
        used = int(self.entries[0, SITE]) + 1
        if (used + count) * self.entries[0].nbytes + other_bytes > MAX_BYTES:
            raise Incomplete(f"the accesses to {self.region.name} take over {MAX_BYTES >> 30} GiB to track")
        if used + count > len(self.entries):
            grown = np.empty((4 * (used + count), 9), np.int32)  # pages that are never used cost nothing
            grown[:used] = self.entries[:used]
            self.entries = grown


@compiled(forceinline=True, _nrt=False)
def new_entry(entries: Array) -> int:
    entry = entries[0, NEXT]
    if entry:
        entries[0, NEXT] = entries[entry, NEXT]
        return entry
    entries[0, SITE] += 1
    return entries[0, SITE]


@compiled(forceinline=True, _nrt=False)
def remove(heads: Array, entries: Array, granule: int, which: int, previous: int, entry: int) -> None:
    if previous:
        entries[previous, NEXT] = entries[entry, NEXT]
    else:
        heads[granule, which] = entries[entry, NEXT]
    entries[entry, NEXT], entries[0, NEXT] = entries[0, NEXT], entry


@compiled
def _refined(heads: Array, entries: Array, factor: int) -> Array:
    finer = np.zeros((len(heads) * factor, 3), np.int32)
    for granule in range(len(heads)):
        for which in range(3):
            finer[granule * factor, which] = heads[granule, which]
            for part in range(granule * factor + 1, (granule + 1) * factor):
                entry, last = heads[granule, which], 0
                while entry:
                    twin = new_entry(entries)
                    for i in range(9):
                        entries[twin, i] = entries[entry, i]
                    if last:
                        entries[last, NEXT] = twin
                    else:
                        finer[part, which] = twin
                    entry, last = entries[entry, NEXT], twin
    return finer


@compiled(_nrt=False)
def prune(heads: Array, entries: Array, sites: Array, granule: int, which: int, seen: Array) -> None:
    """Drops the entries whose lanes have all made a later access of the same kind."""
    for slot in range(len(seen)):
        seen[slot, 0] = -1
    entry, previous, depth = heads[granule, which], 0, 0
    while entry:
        following, site = entries[entry, NEXT], entries[entry, SITE]
        kind = sites[site, IS_WRITE] + 2 * sites[site, STRENGTH] + 8 * sites[site, SCOPE] + 32 * sites[site, OBSERVES]
        key = (np.int64(entries[entry, CLUSTER_NUMBER]) << 20 | entries[entry, COLUMN]) << 6 | kind
        slot = (entries[entry, THREAD] // WARP_SIZE + 7 * entries[entry, CLUSTER_NUMBER] + 13 * kind) % len(seen)
        if seen[slot, 0] != key:
            seen[slot, 0], seen[slot, 1] = key, 0
        if entries[entry, LANES] & ~seen[slot, 1] == 0:
            remove(heads, entries, granule, which, previous, entry)
        else:
            seen[slot, 1] |= entries[entry, LANES]
            previous, depth = entry, depth + 1
        entry = following
    entries[heads[granule, which], DEPTH] = depth
