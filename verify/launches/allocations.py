"""A CTA's allocations of tensor memory, and the loads from shared memory that are sure to get their addresses."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from lanewise.sim.address_map import RANK_SHIFT
from lanewise.specs.tensor_memory import COLUMNS, LEAST_COLUMNS
from lanewise.verify.terms.terms import (
    Value,
    all_of,
    bounds,
    equal,
    is_,
    less,
    negate,
    signed,
    unknown,
    unknowns,
    unsigned,
)

from .footprints import Footprint
from .ordering import Event, Ordering
from .search import Search
from .visits import WORD_BYTES, Load, Visit


@dataclass(frozen=True, eq=False)
class Allocation:
    event: Event
    warp: int
    base: Value  # any column at which there could be room
    count: Value

    def __str__(self) -> str:
        return f"the allocation at PTX line {self.event.line}"


@dataclass(frozen=True)
class _Word:
    """A write of an address in tensor memory to the CTA's own shared memory."""

    event: Event
    offset: int
    value: Value


@dataclass(frozen=True)
class _Bytes:
    """What a footprint touches in shared memory, if `when` holds."""

    offset: Value
    size: Value
    when: Value
    is_own: bool  # or else they may be in any CTA of the cluster


class Allocations:
    def __init__(self, search: Search) -> None:
        self.search, self.executor, self.world = search, search.executor, search.world
        self.ordering = Ordering(self.executor)
        self.doubts: dict[str, None] = {}  # why loads that may be meant to get an address are not known to

    def visits(self, columns: str) -> list[Visit]:
        return [visit for visit in self.ordering.visits if visit.decoded.effects.columns == columns]

    @cached_property
    def trouble(self) -> str | None:
        """Why they cannot be listed."""
        for visit in (*self.visits("allocate"), *self.visits("free")):
            instruction = visit.decoded.instruction
            is_repeated = visit.decoded.effects.columns == "allocate" and len(self.executor.visits[id(instruction)]) > 1
            if visit.iterations or is_repeated:
                return f"the columns that are allocated change at PTX line {instruction.line}, which may be repeated"
        return self.executor.unfollowed_call

    @cached_property
    def made(self) -> list[Allocation]:
        """One for each warp that may execute each tcgen05.alloc. A base has the same name in every walk."""
        found, places = [], list(self.executor.instructions)
        for visit in self.visits("allocate"):
            for warp, event in self.ordering.by_warp(visit):
                count, place = event.given("count"), places.index(id(visit.decoded.instruction))
                last = max(COLUMNS - max(bounds(count)[0], LEAST_COLUMNS), 0) // LEAST_COLUMNS
                found.append(Allocation(event, warp, unknown(f"base {place}.{warp}", 0, last) * LEAST_COLUMNS, count))
        return found

    def behind(self, address: Value) -> list[Allocation]:
        """Those from whose addresses this one was made."""
        used = set(unknowns(address))
        return [allocation for allocation in self.made if used.intersection(unknowns(allocation.base))]

    def new_loads(self) -> Iterator[tuple[Load, Value]]:
        """What further loads are sure to get. Knowing them may tell of more, where a thread passes an address on."""
        for load in self.executor.word_loads if self.made and not self.trouble else ():
            visits = [visit for visit in self.executor.visits[load.instruction] if not is_(visit.reached, 0)]
            if load not in self.executor.known_loads and len(found := {self._got(v, load.item) for v in visits}) == 1:
                yield from ((load, value) for value in found if value is not None)

    def _got(self, visit: Visit, item: int) -> Value | None:
        offset, load = self._word_at(Event(visit), item), Event(visit)
        doubt = ""
        for word in (word for word in self._words if word.offset == offset):
            if not (why := self._overwritten(word, load) or self._unwritten(word, load)):
                return word.value
            doubt = doubt or f"the load at PTX line {load.line} may not get what line {word.event.line} writes: {why}"
        if doubt:
            self.doubts[doubt] = None
        return None

    @cached_property
    def _words(self) -> list[_Word]:
        """Each that tcgen05.alloc writes, and each that a warp's first lane stores with a base in it."""
        written = [(allocation.event, 0, allocation.base) for allocation in self.made]
        for visit in (visit for visit in self.ordering.visits if not visit.iterations):
            for item, value in visit.stored.items():
                if any(isinstance(value - allocation.base, int) for allocation in self.made):
                    written += [(event, item, value) for _, event in self.ordering.by_warp(visit)]
        placed = ((event, self._word_at(event, item), value) for event, item, value in written)
        return [_Word(event, offset, value) for event, offset, value in placed if offset is not None]

    def _word_at(self, event: Event, item: int) -> int | None:
        """The offset of one of an access's words in the CTA's own shared memory, if that is fixed."""
        touched = self._bytes(event.visit, event.visit.footprints[0][0]) if event.visit.footprints else None
        if not (touched and touched.is_own and is_(touched.when, 1)):
            return None
        offset = event.thread.sees(touched.offset)
        return offset + item * WORD_BYTES if isinstance(offset, int) else None

    def _bytes(self, visit: Visit, footprint: Footprint) -> _Bytes | None:
        world, op, space = self.world, visit.decoded.op, footprint.space
        if space and not space.startswith("shared"):
            return None
        address = unsigned(footprint.address, 32) if space else signed(footprint.address - world.generic("shared"), 64)
        is_named = space in ("shared", "shared::cta") or is_(equal(address >> RANK_SHIFT, world.rank), 1)
        spreads = op.multicast or (op.cta_group == "cta_group::2" and footprint.access.mode == "sync")
        when = all_of(footprint.when, less(-1, address), less(address, 1 << 32))
        is_own = world.cluster_size == 1 or (is_named and not spreads)
        return _Bytes(unsigned(address, RANK_SHIFT), footprint.size, when, is_own)

    def _writes(self, visit: Visit) -> Iterator[_Bytes]:
        for footprint in (*visit.outer_bounds, *(footprint for footprint, _ in visit.footprints)):
            if footprint.access.mode != "read" and (touched := self._bytes(visit, footprint)):
                yield touched

    def _overwritten(self, word: _Word, load: Event) -> str:
        """Every other write to the word must be over before it is written, or start after the load."""
        ordering, world = self.ordering, self.world
        for visit in ordering.visits:
            if any(v == word.value and self._word_at(Event(visit), i) == word.offset for i, v in visit.stored.items()):
                continue
            for touched in self._writes(visit):
                end = touched.offset + touched.size
                hits = all_of(touched.when, less(touched.offset, word.offset + WORD_BYTES), less(word.offset, end))
                if is_(hits, 0):
                    continue
                rival = Event(visit, ordering.anyone(in_cluster=not touched.is_own))
                harmless = [ordering.before(load, rival)]
                if visit is word.event.visit and visit.decoded.effects.columns:
                    ids = (world.warp, world.rank)
                    harmless.append(all_of(*(equal(rival.thread.sees(i), word.event.thread.sees(i)) for i in ids)))
                elif not (visit.decoded.effects.is_asynchronous or visit.decoded.effects.arrives):
                    harmless.append(ordering.before(rival, word.event))
                harms = all_of(rival.thread.sees(hits), *map(negate, harmless))
                if not ordering.is_impossible(all_of(load.reached, rival.reached, harms)):
                    return f"line {rival.line} may write there too"
        return ""

    def _unwritten(self, word: _Word, load: Event) -> str:
        ordering, write = self.ordering, word.event
        if not ordering.is_impossible(all_of(load.reached, negate(ordering.is_sure(write)))):
            return "that may not be executed"
        if not ordering.is_impossible(all_of(load.reached, ordering.before(load, write))):
            return "it may come first"
        unordered = all_of(load.reached, negate(ordering.before(write, load)))
        statement = f"the load at PTX line {load.line} comes after the write at line {write.line}"
        if ordering.is_impossible(unordered) or self.search.assumes(statement, unordered):
            return ""
        return "no barrier is known to come between them"
