"""Loads that cannot matter, whatever they read: their values reach nothing, or only a test that an atomic repeats.

A run is written down and then walked backwards. Each register of each thread gets the flags of what its value goes on
to do, so the answer is for one lane's one word at one execution.
"""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.lanes import LANE, Lanes
from lanewise.sim.engine.memory import ABSENT, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access, Control
from lanewise.sim.plan import Plan
from lanewise.sim.program.steps import Step
from lanewise.specs.errors import RunError, UnsupportedError

from .knowledge import over_batch
from .memory_model import MemoryModel

# A value decides a branch; is what a compare-and-swap expects, or offers; or is stored, or is an address.
STEERS, EXPECTED, OFFERED, DATA = (np.uint8(1 << bit) for bit in range(4))
MAX_BYTES = 1 << 30  # of one batch's record; past it, every load counts

# By the time of a load, as `Ordering.now` counts it: a mask of [word, CTA, warp, lane].
Excuses = dict[int, Array]

_NOTHING = np.zeros((1, 1, 1), np.uint8)
_EVERYONE = np.ones((1, 1, 1), bool)


@dataclass(slots=True)
class Event:
    """One execution of a step, or (without `time`) one test of its guard. Arrays broadcast over the batch."""

    step: Step
    path: tuple[int, ...]
    active: Array
    time: int = 0
    choice: Array | None = None  # a selection's condition, a shuffle's source lanes, or whether a swap succeeded
    address: Array | None = None  # in shared or global memory
    local: list[tuple[str, Array, Array, int]] = field(default_factory=list)  # the mode, threads, offsets and size
    is_opaque: bool = False


def excuses_for(plan: Plan, model: MemoryModel, written: set[int]) -> Excuses:
    """`written` is as for `Races`. A run that fails is judged as far as it got."""
    relevance = _Relevance(model, written)
    with suppress(RunError, UnsupportedError):
        plan.run(plan.machine(relevance))
    return relevance.excuses()


class _Relevance(Observer):
    def __init__(self, model: MemoryModel, written: set[int]) -> None:
        self.model, self.written = model, written
        self.now = 0
        self._events: dict[Batch, list[Event]] = {}
        self._sizes: dict[Batch, int] = {}
        self._open: Event | None = None
        self._expected: Array | None = None
        self._loads: list[tuple[int, Step, Array, Array]] = []  # harmless anyhow, and if the step is part of an idiom
        self._idioms: set[Step] = set()

    def excuses(self) -> Excuses:
        for batch in list(self._events):  # those that a fault cut short
            self.finish(batch)
        found = {time: in_idiom if step in self._idioms else dead for time, step, dead, in_idiom in self._loads}
        return {time: mask for time, mask in found.items() if mask.any()}

    def start(self, batch: Batch) -> None:
        self._events[batch], self._sizes[batch] = [], 0

    def survives(self, fault: object, count: int) -> bool:
        return True

    def _kept(self, lanes: Lanes, values: Array) -> Array:
        values = over_batch(lanes, values)
        self._sizes[lanes.batch] += values.nbytes
        return values

    def _event(self, lanes: Lanes) -> Event:
        active = self._kept(lanes, _EVERYONE if lanes.mask is None else lanes.mask)
        event = Event(lanes.step, lanes.group.frame.path, active)
        self._sizes[lanes.batch] += 256
        if self._sizes[lanes.batch] <= MAX_BYTES:
            self._events[lanes.batch].append(event)
        return event

    def guard(self, lanes: Lanes) -> None:
        self._event(lanes)

    def before(self, lanes: Lanes) -> None:
        self.now += 1
        event, effects = self._event(lanes), lanes.step.effects
        if self._open and self._open.step.form.sync and lanes.step.form.sync:
            event.is_opaque = self._open.is_opaque = True  # lanes meet at different copies of one instruction
        self._open, event.time = event, self.now
        if effects.selects:
            event.choice = self._kept(lanes, lanes.source(effects.selects))
        self._expected = lanes.source("b")[0] if effects.update == "compare" else None

    def exchange(self, lanes: Lanes, members: Array, source: Array | None) -> None:
        if self._open and source is not None:
            self._open.choice = self._kept(lanes, source)

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        event = self._open
        for span in spans if event and event.step is lanes.step and not per_warp else ():
            assert event
            region = span.region
            if region.space == "local":
                present = lanes.present(span)
                offsets = np.broadcast_to(span.offsets, lanes.shape)[present] % region.size
                event.local.append((access.mode, lanes.threads[present], offsets, size))
                self._sizes[lanes.batch] += 2 * offsets.nbytes
            elif access.mode in ("read", "update") and (region.space == "shared" or region.start in self.written):
                address = self._kept(lanes, (span.offsets + region.start + 1) * (span.offsets != ABSENT))
                event.address = address if event.address is None else event.address | address

    def after(self, lanes: Lanes) -> None:
        if self._open and self._expected is not None and lanes.step.writes:
            found = lanes.group.registers[lanes.step.writes[0]]
            self._open.choice = self._kept(lanes, found.view(self._expected.dtype) == self._expected)
        self._open = self._expected = None

    def finish(self, batch: Batch) -> None:
        events, walk = self._events.pop(batch), _Walk(batch, self.model)
        if self._sizes.pop(batch) > MAX_BYTES:
            return
        while events:
            event = events.pop()
            needs = walk.undo(event)
            step = event.step
            if event.address is not None and step.effects.modes == {"read"} and step.writes:
                self._judge(event, event.address, needs, walk)

    def _judge(self, event: Event, address: Array, needs: list[Array], walk: _Walk) -> None:
        """A stale value does no harm if a swap there fails for it, or if it only saves the thread an atomic there."""
        step, present = event.step, event.active & (address != 0)
        needs = [_across_warp(_union(needs))] if step.form.sync else needs
        if len(needs) != (step.form.results[0].count_in(step.op) or 1):
            needs = [_union(needs)]
        flags = np.stack(np.broadcast_arrays(present, *needs)[1:])
        is_repeated = walk.next_atomic == address
        is_checked = is_repeated & (flags & EXPECTED != 0)
        is_peek = step.effects.strength == "volatile" and not self.model.is_poll(step)
        if (is_checked | is_repeated & is_peek & (flags == STEERS)).any(where=present):
            self._idioms.add(step)
        in_idiom = (flags <= STEERS) | is_checked & ((flags & DATA == 0) | walk.next_succeeds)
        dead = present & (flags == 0)
        if dead.any() or is_peek or step in self.model.swap_loops or step in self._idioms:
            self._loads.append((event.time, step, dead, present & in_idiom))


class _Walk:
    """What each value of a batch is needed for by the events that have been undone."""

    def __init__(self, batch: Batch, model: MemoryModel) -> None:
        self.shape, self.detours = batch.live.shape, model.dependence.detours
        self.needs: dict[Hashable, Array] = {}  # by the calls that led there, and a slot or a detour
        self.local = np.zeros((batch.live.size, batch.local.size), np.uint8)
        self.next_atomic, self.next_succeeds = np.zeros((1, 1, 1), np.int64), ~_EVERYONE
        self._guarded: Array = _NOTHING  # the needs of what the step just undone wrote

    def _need(self, key: Hashable, flags: Array) -> None:
        if flags.any():
            self.needs[key] = self.needs.get(key, _NOTHING) | flags

    def _met(self, key: Hashable, active: Array) -> Array:
        """The needs that a write by these lanes meets."""
        flags = self.needs.pop(key, None)
        if flags is None or active is _EVERYONE:
            return _NOTHING if flags is None else flags
        self._need(key, flags * ~active)
        return flags * active

    def undo(self, event: Event) -> list[Array]:
        """Returns the needs of the step's results."""
        step, path, active = event.step, event.path, event.active
        if not event.time:
            self._need((path, step.guard), self._for_guard(event) * active)
            self._guarded = _NOTHING
            return []
        results = [self._met((path, slot), active) for slot in step.writes]
        flags = _union(results)
        for mode, threads, offsets, size in event.local:
            flags = flags | self._undo_local(mode, threads, offsets, size, flags if step.writes else DATA)
        if step.guard is not None:
            self._guarded = flags
        if detour := self.detours.get(step.pc):
            self._need((path, detour), flags)
        for role in step.form.sources:
            if slots := step.reads.get(role.name):
                need = DATA * active if role.mark == "[" else self._for_source(event, role.name, flags)
                for slot in slots:
                    self._need((path, slot), need)
        if "update" in step.effects.modes and event.address is not None:
            self.next_atomic = np.where(active, event.address, self.next_atomic)
            self.next_succeeds = np.where(active, False if event.choice is None else event.choice, self.next_succeeds)
        return results

    def _undo_local(self, mode: str, threads: Array, offsets: Array, size: int, loaded: Array | np.uint8) -> Array:
        """Returns the needs of what a store wrote."""
        places, stored = (threads[:, None], offsets[:, None] + np.arange(size)), np.zeros(self.shape, np.uint8)
        if mode == "read":
            self.local[places] |= np.broadcast_to(loaded, self.shape).reshape(-1, 1)[threads]
        else:
            stored.flat[threads], self.local[places] = np.bitwise_or.reduce(self.local[places], 1), 0
        return stored

    def _for_guard(self, event: Event) -> Array | np.uint8:
        """Lanes that skip a step keep their old values because of its guard."""
        step, path = event.step, event.path
        if step.control is Control.NONE and (step.only_computes or (step.effects.modes == {"read"} and step.writes)):
            return _union([self._guarded, *(self.needs.get((path, slot), _NOTHING) for slot in step.writes)])
        detour = self.detours.get(step.pc)
        if not detour:
            return STEERS
        inside = self._met((path, detour), event.active) if step is detour.head else _NOTHING
        flags = _union([inside, *(self.needs.get((path, key), _NOTHING) for key in (detour, *detour.writes))])
        if detour.writes_memory:
            flags = flags | np.bitwise_or.reduce(self.local, 1).reshape(self.shape)
        return flags

    def _for_source(self, event: Event, role: str, flags: Array) -> Array:
        step, active, choice = event.step, event.active, event.choice
        effects = step.effects
        if effects.selects and role != effects.selects:
            assert choice is not None
            return flags * (choice if role == "a" else ~choice)
        if not step.form.is_effect:
            return flags
        if effects.update == "compare":
            return (EXPECTED if role == "b" else OFFERED) * active
        if event.local and role == "b":
            is_output = np.broadcast_to(active, self.shape).copy()
            is_output.flat[event.local[0][1]] = False
            return flags | DATA * is_output
        if event.is_opaque or effects.accesses or not (step.form.sync and step.writes) or role == "membermask":
            return DATA * active
        if choice is None or role != "a":
            return _across_warp(flags) * active
        sent = np.zeros(self.shape, np.uint8)
        ctas, warps = np.arange(self.shape[0]).reshape(-1, 1, 1), np.arange(self.shape[1]).reshape(-1, 1)
        np.bitwise_or.at(sent, (ctas, warps, np.where(active, choice, LANE)), flags)
        return sent


def _union(flags: list[Array]) -> Array:
    total = _NOTHING
    for some in flags:
        total = some if total is _NOTHING else total if some is _NOTHING else total | some
    return total


def _across_warp(flags: Array) -> Array:
    return np.bitwise_or.reduce(flags, 2, keepdims=True)
