"""The accesses to one region that a later one could race with, and the compiled search among them.

Memory is cut into granules as large as the accesses allow. Each has three lists of entries: its latest plain
writes (several, if they wrote the same value), the plain reads since, and the strong accesses since. An entry
stands for some lanes of one warp at one moment.
"""

from __future__ import annotations

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray as Array

from ...specs.architectures import WARP_SIZE
from ..engine.memory import ABSENT, Region
from ..numerics.compiled import compiled
from .clocks import Agent
from .knowledge import CLUSTER, CTA
from .report import Incomplete
from .sites import SAFE, Strength

MAX_BYTES = 6 << 30
WRITES, READS, STRONG = range(3)
# The fields of an entry. Entry 0 ends a list, and holds the free list and the number of entries ever used.
NEXT, SITE, CLUSTER_NUMBER, THREAD, LANES, STAMP, COLUMN, ITEM, DEPTH = range(9)
# The fields of a site.
IS_WRITE, STRENGTH, SCOPE, AGENT, IS_ASYNC_PROXY = range(5)
# The fields of a conflict with an earlier site: how many lanes had one, and an example.
COUNT, LAST_ITEM, FIRST_ITEM, OTHER_CLUSTER, OTHER_THREAD, OFFSET, DISTANCE = range(7)
UNORDERED, UNFENCED = range(2)

_THREAD, _COPY, _FENCED, _WGMMA = int(Agent.THREAD), int(Agent.COPY), int(Agent.FENCED_THREAD), int(Agent.WGMMA)
_PLAIN, _SAFE = int(Strength.PLAIN), int(SAFE)
_MANY_TWINS = 32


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


@compiled(forceinline=True)
def _new_entry(entries: Array) -> int:
    entry = entries[0, NEXT]
    if entry:
        entries[0, NEXT] = entries[entry, NEXT]
        return entry
    entries[0, SITE] += 1
    return entries[0, SITE]


@compiled(forceinline=True)
def _remove(heads: Array, entries: Array, granule: int, which: int, previous: int, entry: int) -> None:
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
                    twin = _new_entry(entries)
                    for i in range(9):
                        entries[twin, i] = entries[entry, i]
                    if last:
                        entries[last, NEXT] = twin
                    else:
                        finer[part, which] = twin
                    entry, last = entries[entry, NEXT], twin
    return finer


@compiled
def _prune(heads: Array, entries: Array, sites: Array, granule: int, which: int, seen: Array) -> None:
    """Drops the entries whose lanes have all made a later access of the same kind."""
    seen[:, 0] = -1
    entry, previous, depth = heads[granule, which], 0, 0
    while entry:
        following, site = entries[entry, NEXT], entries[entry, SITE]
        kind = sites[site, IS_WRITE] + 2 * sites[site, STRENGTH] + 8 * sites[site, SCOPE]
        key = (np.int64(entries[entry, CLUSTER_NUMBER]) << 20 | entries[entry, COLUMN]) << 5 | kind
        slot = (entries[entry, THREAD] // WARP_SIZE + 7 * entries[entry, CLUSTER_NUMBER] + 13 * kind) % len(seen)
        if seen[slot, 0] != key:
            seen[slot, 0], seen[slot, 1] = key, 0
        if entries[entry, LANES] & ~seen[slot, 1] == 0:
            _remove(heads, entries, granule, which, previous, entry)
        else:
            seen[slot, 1] |= entries[entry, LANES]
            previous, depth = entry, depth + 1
        entry = following
    entries[heads[granule, which], DEPTH] = depth


@compiled(forceinline=True)
def _first_unknown(
    entries: Array, entry: int, agent: int, step: int, rows: Array, row: int, me: int, mine: int, wanted: bool
) -> int:
    """The first thread of an entry that the clock `row` is not known to follow (or, with `wanted`, is), else -1.

    `step` moves to another agent's columns. `me` is the asking thread, and `mine` its own progress as that agent.
    """
    lanes, thread, column = np.uint32(entries[entry, LANES]), entries[entry, THREAD], entries[entry, COLUMN] + step
    stamp = entries[entry, STAMP]
    if agent >= _WGMMA:  # the whole entry has one column
        own = agent == _WGMMA and me >= 0 and thread == me - me % WARP_SIZE and mine >= stamp
        return thread + trailing_zeros(lanes) if (own or rows[row, column] >= stamp) == wanted else -1
    while lanes:
        lane = trailing_zeros(lanes)
        if (rows[row, column + lane] >= stamp or (thread + lane == me and mine >= stamp)) == wanted:
            return thread + lane
        lanes &= lanes - np.uint32(1)
    return -1


@compiled(forceinline=True)
def _note(found: Array, item: int, me: int, entries: Array, entry: int, thread: int, offset: int, far: bool) -> None:
    """The example kept is of the threads furthest apart, since what orders those orders the rest."""
    distance = 3 if far else 1 + (thread // WARP_SIZE != me // WARP_SIZE)
    if distance > found[DISTANCE]:
        found[DISTANCE], found[FIRST_ITEM], found[OFFSET] = distance, item, offset
        found[OTHER_CLUSTER], found[OTHER_THREAD] = entries[entry, CLUSTER_NUMBER], thread
    if not found[COUNT] or found[LAST_ITEM] != item:
        found[COUNT], found[LAST_ITEM] = found[COUNT] + 1, item


@compiled(forceinline=True)
def _byte(values: Array, word: int, item: int, index: int) -> int:
    return values[index // word, item * word + index % word]


@compiled
def record(
    heads: Array,
    entries: Array,
    geometry: tuple[int, int, int, int, int, int],
    sites: Array,
    site: int,
    scans_strong: bool,
    offsets: Array,
    threads: Array,
    stamps: Array,
    columns: Array,
    data: Array,
    values: Array,
    clusters: Array,
    clock: Array,
    own: Array,
    rows: Array,
    starts: Array,
    conflicts: Array,
) -> bool:
    """Adds one instruction's accesses, lane after lane, and counts in `conflicts` those that they race with.

    `offsets` is (warps, items), and `threads`, `stamps` and `columns` are (warps, items or 1). `values` has the
    bytes that a store is about to write over `data`, a row for each word. Returns whether there was a conflict.
    """
    skew, shift, size, first_item, per_cta, per_cluster = geometry
    writes, strength, scope, agent = (
        sites[site, IS_WRITE],
        sites[site, STRENGTH],
        sites[site, SCOPE],
        sites[site, AGENT],
    )
    own_list = STRONG if strength != _PLAIN else WRITES if writes else READS
    needs_fence = sites[site, IS_ASYNC_PROXY] and not writes
    foreign, word = starts[-1], size // max(len(values), 1)
    seen = np.empty((64, 2), np.int64)
    any_conflict = False
    for warp in range(offsets.shape[0]):
        cluster, base = clusters[threads[warp, 0] // per_cluster], threads[warp, 0] // per_cluster * per_cluster
        for i in range(offsets.shape[1]):
            if offsets[warp, i] == ABSENT:
                continue
            item, thread = warp * offsets.shape[1] + i, threads[warp, min(i, threads.shape[1] - 1)]
            stamp, column = stamps[warp, min(i, stamps.shape[1] - 1)], columns[warp, min(i, columns.shape[1] - 1)]
            me, first = thread - base, (offsets[warp, i] + skew) >> shift
            for granule in range(first, first + (size >> shift)):
                offset, is_twin = (granule << shift) - skew, False
                for which in range(3):
                    if (which == READS and not writes) or (which == STRONG and not scans_strong):
                        continue
                    # A read needs to follow only one of the writes that gave the same value.
                    needs_one = which == WRITES and not writes
                    entry, previous, problem, culprit, why = heads[granule, which], 0, 0, 0, UNORDERED
                    while entry:
                        following, other = entries[entry, NEXT], entries[entry, SITE]
                        kind, far = sites[other, AGENT], entries[entry, CLUSTER_NUMBER] != cluster
                        row, asker, mine = clock[thread], -1 if far else me, 0x7FFFFFFF
                        if far:
                            place = foreign + entries[entry, CLUSTER_NUMBER]
                            row = rows[row, place] if place < rows.shape[1] else 0
                        if _THREAD < kind <= _WGMMA:
                            mine = own[kind, thread]
                        if needs_one:
                            known = _first_unknown(entries, entry, kind, 0, rows, row, asker, mine, True)
                            fenced = far or not needs_fence or kind > _COPY
                            if known >= 0 and not fenced:
                                step, mine = starts[kind + _FENCED] - starts[kind], own[kind + _FENCED, thread]
                                fenced = _first_unknown(entries, entry, kind, step, rows, row, asker, mine, True) >= 0
                            if known >= 0 and fenced:
                                problem = 0
                                break
                            if known >= 0:
                                problem, culprit, why = entry, known, UNFENCED
                            elif not problem:
                                problem, culprit = (
                                    entry,
                                    entries[entry, THREAD] + trailing_zeros(np.uint32(entries[entry, LANES])),
                                )
                            entry = following
                            continue

                        unknown = -1
                        if writes or sites[other, IS_WRITE]:
                            unknown = _first_unknown(entries, entry, kind, 0, rows, row, asker, mine, False)
                        if which == READS and kind == _THREAD and not far and unknown // WARP_SIZE == me // WARP_SIZE:
                            unknown = -1 if entries[entry, STAMP] <= own[_THREAD, thread] else unknown
                        if unknown >= 0 and strength + sites[other, STRENGTH] >= _SAFE:
                            narrowest = min(scope, sites[other, SCOPE])
                            apart = far or (narrowest == CTA and unknown // per_cta != me // per_cta)
                            unknown = unknown if narrowest <= CLUSTER and apart else -1
                        if (
                            unknown >= 0
                            and len(values)
                            and which != READS
                            and sites[other, IS_WRITE]
                            and sites[other, STRENGTH] == strength
                        ):
                            earlier = (entries[entry, ITEM] - first_item) & 0x7FFFFFFF
                            inside, is_twin = offset - offsets[warp, i], True
                            for index in range(inside, inside + (1 << shift)):
                                old = (
                                    _byte(values, word, earlier, index)
                                    if earlier < item
                                    else data[offsets[warp, i] + index]
                                )
                                is_twin &= old == _byte(values, word, item, index)
                            if is_twin and entries[entry, DEPTH] > _MANY_TWINS:
                                break
                        if unknown >= 0 and not is_twin:
                            _note(conflicts[other, UNORDERED], item, me, entries, entry, unknown, offset, far)
                            any_conflict = True
                        if own_list == WRITES and not (is_twin and unknown >= 0):
                            _remove(heads, entries, granule, which, previous, entry)
                        else:
                            previous = entry
                        entry = following
                    if problem:
                        far = entries[problem, CLUSTER_NUMBER] != cluster
                        _note(conflicts[entries[problem, SITE], why], item, me, entries, problem, culprit, offset, far)
                        any_conflict = True

                head, lane = heads[granule, own_list], me % WARP_SIZE
                start = column if agent >= _WGMMA else column - lane
                same = head and entries[head, SITE] == site and entries[head, STAMP] == stamp
                if same and entries[head, COLUMN] == start and entries[head, CLUSTER_NUMBER] == cluster:
                    if entries[head, THREAD] == me - lane:
                        entries[head, LANES] |= 1 << lane
                    continue
                entry = heads[granule, own_list] = _new_entry(entries)
                depth = entries[head, DEPTH] + 1 if head else 1
                entries[entry, NEXT], entries[entry, SITE], entries[entry, CLUSTER_NUMBER] = head, site, cluster
                entries[entry, THREAD], entries[entry, LANES], entries[entry, STAMP] = me - lane, 1 << lane, stamp
                entries[entry, COLUMN], entries[entry, DEPTH] = start, depth
                entries[entry, ITEM] = (first_item + item) & 0x7FFFFFFF
                if depth >= 16 and depth & (depth - 1) == 0:
                    _prune(heads, entries, sites, granule, own_list, seen)
    return any_conflict
