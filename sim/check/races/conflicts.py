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

from .clocks import Agent
from .history import LAST_ITEM, READS, STRONG, WRITES, Lists, new_entry, prune, remove
from .memory_model import SAFE, Strength

# What is kept of the conflicts with one earlier site, for one reason: how many lanes had one, and an example.
CONFLICT = np.dtype(
    [(name, np.int64) for name in ("count", "last_item", "item", "offset", "cluster", "thread", "distance")]
)
UNORDERED, UNFENCED = range(2)

_NOBODY = -1
_THREAD, _COPY, _FENCED, _WGMMA = int(Agent.THREAD), int(Agent.COPY), int(Agent.FENCED_THREAD), int(Agent.WGMMA)
_PLAIN, _SAFE = int(Strength.PLAIN), int(SAFE)
_MANY_TWINS = 32
_PRUNED_FROM = 16

Entry = Any  # a record of history.ENTRY
_inlined = compiled(forceinline=True, _nrt=False)


class Order(NamedTuple):
    """What the threads of a batch know: the arrays of `Knowledge` and `Clocks`."""

    clock: Array
    own: Array
    rows: Array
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
    columns: Array
    values: Array  # the bytes that a store is about to write, a row for each word
    memory: Array


class _Item(NamedTuple):
    """One item, at one granule."""

    number: int
    offset: int
    granule: int
    thread: int  # in the batch
    local: int  # the same thread, counted in its cluster
    cluster: int  # that cluster's number in the grid


@compiled(_nrt=False)
def record(lists: Lists, order: Order, new: Items, conflicts: Array, scratch: Array) -> None:
    """Adds accesses to a history, item after item, and counts their races in `conflicts`, by site and reason."""
    writes, width = lists.sites[new.site].writes, new.offsets.shape[1]
    for warp in range(len(new.offsets)):
        row = new.threads[warp, 0] // order.per_cluster
        for i in range(width):
            offset = new.offsets[warp, i]
            if offset == ABSENT:
                continue
            thread, stamp, column = _at(new.threads, warp, i), _at(new.stamps, warp, i), _at(new.columns, warp, i)
            start = offset + lists.skew
            for granule in range(start >> lists.shift, (start + new.size) >> lists.shift):
                item = _Item(
                    warp * width + i, offset, granule, thread, thread - row * order.per_cluster, order.clusters[row]
                )
                if not writes:
                    _check_read(lists, order, new, item, conflicts)
                twinned = False
                for which in range(WRITES if writes else STRONG, STRONG + new.meets_strong):
                    twinned = _check_list(lists, order, new, item, conflicts, which, twinned)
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
        far = order.starts[-1] + entry.cluster
        row, local = order.rows[row, far] if far < order.rows.shape[1] else 0, _NOBODY
    if agent > _WGMMA:  # the whole entry has its mbarrier's column
        return (
            entry.thread + trailing_zeros(lanes) if (order.rows[row, entry.column] >= entry.stamp) == known else _NOBODY
        )
    column = entry.column
    if _FENCED <= agent <= _FENCED + _COPY:
        column += order.starts[agent] - order.starts[agent - _FENCED]
    own_is_done = agent == _THREAD or order.own[agent, item.thread] >= entry.stamp
    spacing = WARP_SIZE if agent == _WGMMA else 1
    while lanes:
        lane = trailing_zeros(lanes)
        is_own = own_is_done and 0 <= local - entry.thread - lane * spacing < spacing
        if (is_own or order.rows[row, column + lane] >= entry.stamp) == known:
            return entry.thread + lane * spacing
        lanes &= lanes - np.uint32(1)
    return _NOBODY


@_inlined
def _note(lists: Lists, item: _Item, found: Any, entry: Entry, other: int) -> None:
    """The example kept is of the threads furthest apart, since what orders those orders the rest."""
    distance = 3 if entry.cluster != item.cluster else 1 + (other // WARP_SIZE != item.local // WARP_SIZE)
    if distance > found.distance:
        found.distance, found.item, found.offset = distance, item.number, (item.granule << lists.shift) - lists.skew
        found.cluster, found.thread = entry.cluster, other
    if not found.count or found.last_item != item.number:
        found.count, found.last_item = found.count + 1, item.number


@_inlined
def _check_read(lists: Lists, order: Order, new: Items, item: _Item, conflicts: Array) -> None:
    """A read need follow only one of the writes that gave the same value."""
    index = culprit = lists.heads[item.granule, WRITES]
    why, other = UNORDERED, _NOBODY
    while index:
        entry = lists.entries[index]
        agent = lists.sites[entry.site].agent
        writer = _find(order, entry, agent, item, True)
        if writer != _NOBODY:
            crosses_proxies = (
                lists.sites[new.site].needs_proxy_fence and agent <= _COPY and entry.cluster == item.cluster
            )
            if not crosses_proxies or _find(order, entry, agent + _FENCED, item, True) != _NOBODY:
                return
            culprit, why, other = index, UNFENCED, writer
        index = entry.next
    if culprit:
        entry = lists.entries[culprit]
        if why == UNORDERED:
            other = _find(order, entry, lists.sites[entry.site].agent, item, False)
        _note(lists, item, conflicts[entry.site, why], entry, other)


@_inlined
def _check_list(
    lists: Lists, order: Order, new: Items, item: _Item, conflicts: Array, which: int, twinned: bool
) -> bool:
    """A plain write replaces every entry, except those that are unordered with it and a twin. Returns `twinned`."""
    site = lists.sites[new.site]
    index, previous, observed = lists.heads[item.granule, which], 0, False
    while index:
        entry = lists.entries[index]
        earlier, following = lists.sites[entry.site], entry.next
        other = _rival(order, entry, earlier, site, item)
        if observed and earlier.writes:
            other = _NOBODY  # a later entry read what this one wrote, and this thread comes after that
        elif which == STRONG and site.strength == _PLAIN and earlier.observes:
            observed |= _find(order, entry, earlier.agent, item, False) == _NOBODY
        if other != _NOBODY and earlier.writes:
            twinned = earlier.strength == site.strength and _has_same_bytes(lists, new, item, entry)
            if twinned and entry.depth > _MANY_TWINS:
                break
        if other != _NOBODY and not twinned:
            _note(lists, item, conflicts[entry.site, UNORDERED], entry, other)
        if _list_of(site) == WRITES and not (twinned and other != _NOBODY):
            remove(lists, item.granule, which, previous, index)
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
    if site.strength + earlier.strength >= _SAFE:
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
    start = (item.granule << lists.shift) - lists.skew - item.offset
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
