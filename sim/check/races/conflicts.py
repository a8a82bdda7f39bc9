"""The compiled search of a history for the accesses that a new one races with.

Nothing is allocated here, and counting references to the arrays would double the time: hence `_nrt=False`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray as Array

from lanewise.sim.engine.memory import ABSENT
from lanewise.sim.isa.effects import CLUSTER, CTA
from lanewise.sim.numerics.compiled import compiled
from lanewise.specs.architectures import WARP_SIZE

from .clocks import WARP_SHIFT, Agent
from .history import LAST_ITEM, READS, STRONG, WRITES, Lists, granule_at, new_entry, prune, remove
from .memory_model import SAFE, Strength
from .pools import BRANCH_BITS, BRANCHES

# What is kept of the conflicts with one earlier site, for one reason: how many lanes had one, and an example.
CONFLICT = np.dtype(
    [(name, np.int64) for name in ("count", "last_item", "item", "offset", "cluster", "thread", "stamp", "distance")]
)
# Nothing orders them. Or something does, but the later is a read whose `sight` lacks the write, a write in the async
# proxy with no proxy fence, or a read that passes by the launch's writes.
REASONS = UNORDERED, UNFENCED_READ, UNFENCED_WRITE, INCOHERENT = range(4)

_NOBODY = -1
_THREAD, _COPY, _FENCED, _WGMMA = int(Agent.THREAD), int(Agent.COPY), int(Agent.FENCED_THREAD), int(Agent.WGMMA)
_PUBLISHED = int(Agent.PUBLISHED)
_PLAIN, _VOLATILE_WRITE = int(Strength.PLAIN), int(Strength.VOLATILE_WRITE)
_LONG = 32  # entries; a longer list is not searched to its end by every access
_PRUNED_FROM = 16

Entry = Any  # a record of history.ENTRY
_inlined = compiled(forceinline=True, _nrt=False)


class Order(NamedTuple):
    """What the threads of a batch know: the arrays of `Knowledge` and `Clocks`."""

    clock: Array
    own: Array
    rows: Array
    trees: Array
    levels: int
    starts: Array
    clusters: Array
    per_cta: int
    per_cluster: int


class Items(NamedTuple):
    """The accesses of one instruction. Its lanes, or the pieces of a bulk copy, are its items."""

    site: int
    size: int
    meets_strong: bool  # whether a strong access can race with them
    offsets: Array  # by warp and item
    threads: Array  # these three by warp, and by item unless all are alike
    stamps: Array
    columns: Array  # of their mbarriers, if they signal any
    values: Array  # the bytes that a store is about to write, a row for each word
    memory: Array


class _Item(NamedTuple):
    """One item, at one granule."""

    number: int
    offset: int
    place: int  # the offset of the granule
    granule: int
    thread: int  # in the batch
    local: int  # the same thread, counted in its cluster
    cluster: int  # that cluster's number in the grid


@compiled(_nrt=False)
def record(lists: Lists, order: Order, new: Items, conflicts: Array, scratch: Array) -> None:
    """Adds accesses to a history, item after item, and counts their races in `conflicts`, by site and reason."""
    writes, width = lists.sites[new.site].writes, new.offsets.shape[1]
    agent = lists.sites[new.site].agent
    first_column, spacing = order.starts[agent], WARP_SHIFT * (agent == _WGMMA)
    # Neighbours mostly read one place and know the same, so what a long search found is tried again first.
    seen_granule, seen_write, passed = _NOBODY, 0, (_NOBODY, _NOBODY, _NOBODY)
    for warp in range(len(new.offsets)):
        row = new.threads[warp, 0] // order.per_cluster
        for i in range(width):
            offset = new.offsets[warp, i]
            if offset == ABSENT:
                continue
            thread, stamp = _at(new.threads, warp, i), _at(new.stamps, warp, i)
            local, cluster = thread - row * order.per_cluster, order.clusters[row]
            column = _at(new.columns, warp, i) if agent > _WGMMA else first_column + (local >> spacing)
            for part in range(new.size >> lists.shift):
                place = offset + (part << lists.shift)
                granule = granule_at(lists, place + lists.skew)
                item = _Item(warp * width + i, offset, place, granule, thread, local, cluster)
                if writes:
                    twinned = False
                    for which in range(WRITES, STRONG + new.meets_strong):
                        twinned = _check_list(lists, order, new, item, conflicts, which, twinned)
                else:
                    likely = seen_write if granule == seen_granule else 0
                    seen_granule, seen_write = granule, _check_read(lists, order, new, item, conflicts, likely)
                    if new.meets_strong:
                        passed = _check_strong_writes(lists, order, new, item, conflicts, passed)
                _add(lists, new, item, stamp, column, scratch)


@_inlined
def _at(values: Array, warp: int, item: int) -> int:
    return values[warp, min(item, values.shape[1] - 1)]


@_inlined
def _list_of(site: Any) -> int:
    return STRONG if site.strength != _PLAIN else WRITES if site.writes else READS


@_inlined
def _find(order: Order, entry: Entry, agent: int, item: _Item, known: bool) -> int:
    """The first of an entry's threads whose access, as `agent`, the item does (`known`) or does not come after."""
    row, local, lanes = order.clock[item.thread], item.local, entry.lanes
    if entry.cluster != item.cluster:
        row, local = order.rows[row, -1] if order.levels else 0, _NOBODY
        for level in range(order.levels - 1, -1, -1):
            row = order.trees[row, entry.cluster >> level * BRANCH_BITS & BRANCHES - 1]
    if agent > _WGMMA:  # the whole entry has its mbarrier's column
        return (
            entry.thread + trailing_zeros(lanes) if (order.rows[row, entry.column] >= entry.stamp) == known else _NOBODY
        )
    column = entry.column
    if _FENCED <= agent <= _PUBLISHED:
        column = order.starts[agent] + entry.thread
        if order.starts[agent] == order.starts[agent + 1]:  # the kernel has no such fence
            return _NOBODY if known else entry.thread + trailing_zeros(lanes)
    own_is_done = agent in (_THREAD, _PUBLISHED) or order.own[agent, item.thread] >= entry.stamp
    spacing = WARP_SIZE if agent == _WGMMA else 1
    while lanes:
        lane = trailing_zeros(lanes)
        is_own = own_is_done and 0 <= local - entry.thread - lane * spacing < spacing
        if (is_own or order.rows[row, column + lane] >= entry.stamp) == known:
            return entry.thread + lane * spacing
        lanes &= lanes - np.uint32(1)
    return _NOBODY


@_inlined
def _note(item: _Item, found: Any, entry: Entry, other: int) -> None:
    """The example kept is of the threads furthest apart, since what orders those orders the rest."""
    if other == _NOBODY:
        return
    distance = 3 if entry.cluster != item.cluster else 1 + (other // WARP_SIZE != item.local // WARP_SIZE)
    if distance > found.distance:
        found.distance, found.item, found.offset = distance, item.number, item.place
        found.cluster, found.thread, found.stamp = entry.cluster, other, entry.stamp
    if not found.count or found.last_item != item.number:
        found.count, found.last_item = found.count + 1, item.number


@_inlined
def _check_read(lists: Lists, order: Order, new: Items, item: _Item, conflicts: Array, likely: int) -> int:
    """A read need follow only one of the writes that gave the same value. Returns that one, if there is one."""
    site, head = lists.sites[new.site], lists.heads[item.granule, WRITES]
    index, culprit, why, other = likely or head, head, UNORDERED, _NOBODY
    while index:
        entry = lists.entries[index]
        agent = lists.sites[entry.site].agent
        writer = _find(order, entry, agent, item, True)
        if writer != _NOBODY and not site.is_coherent:
            culprit, why, other = index, INCOHERENT, writer
            break
        if writer != _NOBODY:
            has_sight = (site.sight != _THREAD and agent == _THREAD) or (site.sight == _FENCED and agent == _COPY)
            is_exempt = not has_sight or entry.cluster != item.cluster
            if is_exempt or _find(order, entry, site.sight + agent, item, True) != _NOBODY:
                return index
            culprit, why, other = index, UNFENCED_READ, writer
        if site.has_raced and entry.depth > _LONG:
            break
        index, likely = head if likely else entry.next, 0
    if culprit:
        entry = lists.entries[culprit]
        if why == UNORDERED:
            other = _find(order, entry, lists.sites[entry.site].agent, item, False)
            site.has_raced = True
        _note(item, conflicts[entry.site, why], entry, other)
    return 0


@compiled(_nrt=False)
def _check_strong_writes(
    lists: Lists, order: Order, new: Items, item: _Item, conflicts: Array, passed: tuple[int, int, int]
) -> tuple[int, int, int]:
    """For a read. `passed`, and the result, are a granule, a clock and a cluster that are known to be in the clear."""
    reader = (item.granule, order.clock[item.thread] + 0, item.cluster)
    site = lists.sites[new.site]
    is_long = site.is_coherent != 0 and lists.entries[lists.heads[item.granule, STRONG]].depth > _LONG
    if is_long and (reader == passed or _follows_strong_writes(lists, order, item, site.sight)):
        return reader
    _check_list(lists, order, new, item, conflicts, STRONG, False)
    return passed


@_inlined
def _follows_strong_writes(lists: Lists, order: Order, item: _Item, sight: int) -> bool:
    """Whether any thread with the item's clock comes after them all."""
    anyone = _Item(item.number, item.offset, item.place, item.granule, item.thread, _NOBODY, item.cluster)
    index = lists.heads[item.granule, STRONG]
    while index:
        entry = lists.entries[index]
        earlier = lists.sites[entry.site]
        agent = sight if earlier.agent == _THREAD and entry.cluster == item.cluster else earlier.agent
        if earlier.writes and _find(order, entry, agent, anyone, False) != _NOBODY:
            return False
        index = entry.next
    return True


@_inlined
def _check_list(
    lists: Lists, order: Order, new: Items, item: _Item, conflicts: Array, which: int, twinned: bool
) -> bool:
    """A plain write replaces every entry, except those that are unordered with it and a twin. Returns `twinned`."""
    site = lists.sites[new.site]
    replaces = _list_of(site) == WRITES
    index, previous, observed = lists.heads[item.granule, which], 0, False
    while index:
        entry = lists.entries[index]
        earlier, following = lists.sites[entry.site], entry.next
        other = _rival(order, entry, earlier, site, item)
        if observed and earlier.writes:
            other = _NOBODY  # a later entry read what this one wrote, and this thread comes after that
        elif which == STRONG and earlier.observes and site.strength in (_PLAIN, _VOLATILE_WRITE):
            observed |= _find(order, entry, earlier.agent, item, False) == _NOBODY
        if other != _NOBODY and earlier.writes:
            twinned = earlier.strength == site.strength and _has_same_bytes(lists, new, item, entry)
        if other != _NOBODY and twinned and entry.depth > _LONG:
            break
        if other != _NOBODY and not twinned:
            _note(item, conflicts[entry.site, UNORDERED], entry, other)
            site.has_raced = True
        elif earlier.writes and not site.is_coherent:
            _note(item, conflicts[entry.site, INCOHERENT], entry, _find(order, entry, earlier.agent, item, True))
            site.has_raced = True
        elif site.sight != _THREAD and earlier.agent == _THREAD and entry.cluster == item.cluster:
            why = UNFENCED_WRITE if site.writes else UNFENCED_READ
            if which != STRONG or earlier.writes > site.writes:
                _note(item, conflicts[entry.site, why], entry, _find(order, entry, site.sight, item, False))
        if replaces and not (twinned and other != _NOBODY):
            remove(lists, item.granule, which, previous, index)
        elif not replaces and (observed or (site.has_raced and entry.depth > _LONG)):
            break
        else:
            previous = index
        index = following
    return twinned


@_inlined
def _rival(order: Order, entry: Entry, earlier: Any, site: Any, item: _Item) -> int:
    """A thread of the entry that races with the item."""
    other = _find(order, entry, earlier.agent, item, False) if site.writes or earlier.writes else _NOBODY
    if other == _NOBODY:
        return _NOBODY
    near = entry.cluster == item.cluster
    read_in_own_warp = not earlier.writes and earlier.agent == _THREAD and other // WARP_SIZE == item.local // WARP_SIZE
    if near and read_in_own_warp and entry.stamp <= order.own[_THREAD, item.thread]:
        return _NOBODY  # the warp has been together since
    if SAFE[site.strength, earlier.strength]:
        scope = min(site.scope, earlier.scope)
        if scope > CLUSTER or (near and (scope > CTA or other // order.per_cta == item.local // order.per_cta)):
            return _NOBODY
    return other


@_inlined
def _has_same_bytes(lists: Lists, new: Items, item: _Item, entry: Entry) -> bool:
    """Whether the item stores what the entry did. The bytes of this instruction's items are not in memory yet."""
    if len(new.values) == 0:
        return False
    word, twin = new.size // len(new.values), (entry.item - lists.items) & LAST_ITEM
    start = item.place - item.offset
    for byte in range(start, start + (1 << lists.shift)):
        row, part = divmod(byte, word)
        old = new.values[row, twin * word + part] if twin < item.number else new.memory[item.offset + byte]
        if old != new.values[row, item.number * word + part]:
            return False
    return True


@_inlined
def _add(lists: Lists, new: Items, item: _Item, stamp: int, column: int, scratch: Array) -> None:
    """Lanes of one warp share the newest entry; of another warp at the same moment, that entry speaks for them."""
    site = lists.sites[new.site]
    which, lane, first = _list_of(site), item.local % WARP_SIZE, item.local - item.local % WARP_SIZE
    if site.agent == _WGMMA:
        lane, first = item.local // WARP_SIZE % WARP_SIZE, item.local - item.local % WARP_SIZE**2
    if site.agent <= _WGMMA:
        column -= lane
    head = lists.heads[item.granule, which]
    newest = lists.entries[head]
    same_moment = head and newest.site == new.site and newest.stamp == stamp
    if same_moment and newest.column == column and newest.cluster == item.cluster:
        newest.lanes |= (newest.thread == first) << lane
        return
    index = lists.heads[item.granule, which] = new_entry(lists.entries)
    entry = lists.entries[index]
    entry.next, entry.depth = head, newest.depth + 1 if head else 1
    entry.site, entry.cluster, entry.thread, entry.lanes = new.site, item.cluster, first, 1 << lane
    entry.stamp, entry.column, entry.item = stamp, column, (lists.items + item.number) & LAST_ITEM
    if entry.depth >= _PRUNED_FROM and entry.depth & (entry.depth - 1) == 0:
        prune(lists, item.granule, which, scratch)
