"""The compiled search of a history for the accesses that a new one races with."""

from __future__ import annotations

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray as Array

from lanewise.sim.engine.memory import ABSENT
from lanewise.sim.numerics.compiled import compiled
from lanewise.specs.architectures import WARP_SIZE

from .clocks import Agent
from .history import (
    AGENT,
    CLUSTER_NUMBER,
    COLUMN,
    DEPTH,
    IS_ASYNC_PROXY,
    IS_WRITE,
    ITEM,
    LANES,
    NEXT,
    OBSERVES,
    READS,
    SCOPE,
    SITE,
    STAMP,
    STRENGTH,
    STRONG,
    THREAD,
    WRITES,
    new_entry,
    prune,
    remove,
)
from .knowledge import CLUSTER, CTA
from .memory_model import SAFE, Strength

# What is kept of the conflicts with one earlier site: how many lanes had one, and an example.
FIELDS = 7
COUNT, LAST_ITEM, EXAMPLE, OTHER_CLUSTER, OTHER_THREAD, OFFSET, DISTANCE = range(FIELDS)
UNORDERED, UNFENCED = range(2)

NOBODY = -1
_THREAD, _COPY, _FENCED, _WGMMA = int(Agent.THREAD), int(Agent.COPY), int(Agent.FENCED_THREAD), int(Agent.WGMMA)
_PLAIN, _SAFE = int(Strength.PLAIN), int(SAFE)
_MANY_TWINS = 32
_LARGEST = 0x7FFFFFFF


@compiled(_nrt=False)  # nothing is allocated here, and counting references to the arrays doubles the time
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
    scratch: Array,
) -> None:
    """Adds one instruction's accesses to a history, item after item, and counts in `conflicts` the races.

    `offsets` is (warps, items), and `threads`, `stamps` and `columns` are (warps, items or 1). `values` has the
    bytes that a store is about to write over `data`, a row for each word. Below, `thread` is an index in the batch,
    `me` the same thread's index in its cluster, and `cluster` that cluster's number in the grid.
    """
    skew, shift, size, first_item, per_cta, per_cluster = geometry
    writes, strength, word = sites[site, IS_WRITE], sites[site, STRENGTH], size // max(len(values), 1)
    own_list = STRONG if strength != _PLAIN else WRITES if writes else READS

    def find(entry: int, thread: int, me: int, cluster: int, fenced: bool, known: bool) -> int:
        """The first of an entry's threads whose access this thread does (`known`) or does not come after."""
        agent, row, stamp = sites[entries[entry, SITE], AGENT], clock[thread], entries[entry, STAMP]
        lanes, first, column = np.uint32(entries[entry, LANES]), entries[entry, THREAD], entries[entry, COLUMN]
        if fenced:
            column, agent = column + starts[agent + _FENCED] - starts[agent], agent + _FENCED
        if entries[entry, CLUSTER_NUMBER] != cluster:
            far = starts[-1] + entries[entry, CLUSTER_NUMBER]
            row, me = rows[row, far] if far < rows.shape[1] else 0, NOBODY
        own_is_done = agent == _THREAD or (agent <= _WGMMA and own[agent, thread] >= stamp)
        if agent > _WGMMA:  # the whole entry has its mbarrier's column
            return first + trailing_zeros(lanes) if (rows[row, column] >= stamp) == known else NOBODY
        spacing = WARP_SIZE if agent == _WGMMA else 1
        while lanes:
            lane = trailing_zeros(lanes)
            is_own = own_is_done and 0 <= me - first - lane * spacing < spacing
            if (is_own or rows[row, column + lane] >= stamp) == known:
                return first + lane * spacing
            lanes &= lanes - np.uint32(1)
        return NOBODY

    def note(entry: int, why: int, other: int, item: int, me: int, cluster: int, granule: int) -> None:
        """The example kept is of the threads furthest apart, since what orders those orders the rest."""
        found = conflicts[entries[entry, SITE], why]
        distance = 3 if entries[entry, CLUSTER_NUMBER] != cluster else 1 + (other // WARP_SIZE != me // WARP_SIZE)
        if distance > found[DISTANCE]:
            found[DISTANCE], found[EXAMPLE], found[OFFSET] = distance, item, (granule << shift) - skew
            found[OTHER_CLUSTER], found[OTHER_THREAD] = entries[entry, CLUSTER_NUMBER], other
        if not found[COUNT] or found[LAST_ITEM] != item:
            found[COUNT], found[LAST_ITEM] = found[COUNT] + 1, item

    def check_read(granule: int, item: int, thread: int, me: int, cluster: int) -> None:
        """A read need follow only one of the writes that gave the same value."""
        entry = culprit = heads[granule, WRITES]
        why, other = UNORDERED, NOBODY
        while entry:
            writer = find(entry, thread, me, cluster, False, True)
            if writer != NOBODY:
                is_generic = sites[entries[entry, SITE], AGENT] <= _COPY and entries[entry, CLUSTER_NUMBER] == cluster
                if (
                    not (sites[site, IS_ASYNC_PROXY] and is_generic)
                    or find(entry, thread, me, cluster, True, True) != NOBODY
                ):
                    return
                culprit, why, other = entry, UNFENCED, writer
            entry = entries[entry, NEXT]
        if culprit:
            other = find(culprit, thread, me, cluster, False, False) if why == UNORDERED else other
            note(culprit, why, other, item, me, cluster, granule)

    def rival(entry: int, thread: int, me: int, cluster: int) -> int:
        """A thread of the entry that races with this access."""
        earlier = entries[entry, SITE]
        other = find(entry, thread, me, cluster, False, False) if writes or sites[earlier, IS_WRITE] else NOBODY
        if other == NOBODY:
            return NOBODY
        near = entries[entry, CLUSTER_NUMBER] == cluster
        is_plain_read = not sites[earlier, IS_WRITE] and sites[earlier, AGENT] == _THREAD
        if (
            is_plain_read
            and near
            and other // WARP_SIZE == me // WARP_SIZE
            and entries[entry, STAMP] <= own[_THREAD, thread]
        ):
            return NOBODY  # the warp has been together since
        if strength + sites[earlier, STRENGTH] >= _SAFE:
            scope = min(sites[site, SCOPE], sites[earlier, SCOPE])
            if scope > CLUSTER or (near and (scope > CTA or other // per_cta == me // per_cta)):
                return NOBODY
        return other

    def is_twin(entry: int, item: int, offset: int, granule: int) -> bool:
        """Whether the entry is a store of the same bytes. Those of this instruction are not in memory yet."""
        earlier, twin = entries[entry, SITE], (entries[entry, ITEM] - first_item) & _LARGEST
        same = len(values) > 0 and sites[earlier, IS_WRITE] != 0 and sites[earlier, STRENGTH] == strength
        start = (granule << shift) - skew - offset
        for byte in range(start, start + (1 << shift) if same else start):
            old = values[byte // word, twin * word + byte % word] if twin < item else data[offset + byte]
            same &= old == values[byte // word, item * word + byte % word]
        return same

    def check_list(
        which: int, granule: int, item: int, offset: int, thread: int, me: int, cluster: int, twinned: bool
    ) -> bool:
        """A plain write replaces every entry, except those that are unordered with it and a twin. Returns `twinned`."""
        entry, previous, observed = heads[granule, which], 0, False
        while entry:
            following, other = entries[entry, NEXT], rival(entry, thread, me, cluster)
            if observed and sites[entries[entry, SITE], IS_WRITE]:
                other = NOBODY  # a later entry read what this one wrote, and this thread comes after that
            elif which == STRONG and strength == _PLAIN and sites[entries[entry, SITE], OBSERVES]:
                observed |= find(entry, thread, me, cluster, False, False) == NOBODY
            if other != NOBODY and which != READS and sites[entries[entry, SITE], IS_WRITE]:
                twinned = is_twin(entry, item, offset, granule)
                if twinned and entries[entry, DEPTH] > _MANY_TWINS:
                    break
            if other != NOBODY and not twinned:
                note(entry, UNORDERED, other, item, me, cluster, granule)
            if own_list == WRITES and not (twinned and other != NOBODY):
                remove(heads, entries, granule, which, previous, entry)
            else:
                previous = entry
            entry = following
        return twinned

    def add(granule: int, item: int, me: int, cluster: int, stamp: int, column: int) -> None:
        head, lane, first = heads[granule, own_list], me % WARP_SIZE, me - me % WARP_SIZE
        if sites[site, AGENT] == _WGMMA:
            lane, first = me // WARP_SIZE % WARP_SIZE, me - me % WARP_SIZE**2
        column = column if sites[site, AGENT] > _WGMMA else column - lane
        same = head and entries[head, SITE] == site and entries[head, STAMP] == stamp
        if same and entries[head, COLUMN] == column and entries[head, CLUSTER_NUMBER] == cluster:
            entries[head, LANES] |= (entries[head, THREAD] == first) << lane
            return
        entry = heads[granule, own_list] = new_entry(entries)
        depth = entries[head, DEPTH] + 1 if head else 1
        entries[entry, NEXT], entries[entry, SITE], entries[entry, CLUSTER_NUMBER] = head, site, cluster
        entries[entry, THREAD], entries[entry, LANES], entries[entry, STAMP] = first, 1 << lane, stamp
        entries[entry, COLUMN], entries[entry, DEPTH] = column, depth
        entries[entry, ITEM] = (first_item + item) & _LARGEST
        if depth >= 16 and depth & (depth - 1) == 0:
            prune(heads, entries, sites, granule, own_list, scratch)

    for warp in range(offsets.shape[0]):
        cluster, base = clusters[threads[warp, 0] // per_cluster], threads[warp, 0] // per_cluster * per_cluster
        for i in range(offsets.shape[1]):
            item, offset = warp * offsets.shape[1] + i, offsets[warp, i]
            if offset == ABSENT:
                continue
            thread = threads[warp, min(i, threads.shape[1] - 1)]
            stamp, column = stamps[warp, min(i, stamps.shape[1] - 1)], columns[warp, min(i, columns.shape[1] - 1)]
            for granule in range((offset + skew) >> shift, (offset + skew + size) >> shift):
                if not writes:
                    check_read(granule, item, thread, thread - base, cluster)
                twinned = False
                for which in range(WRITES if writes else STRONG, STRONG + scans_strong):
                    twinned = check_list(which, granule, item, offset, thread, thread - base, cluster, twinned)
                add(granule, item, thread - base, cluster, stamp, column)
