"""What a launch makes of undefined memory. It runs again with other garbage there: whatever changes depends on it."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.ir import Instruction
from lanewise.sim.check.endings import RunEnd
from lanewise.sim.engine.faults import Thread
from lanewise.sim.engine.heap import HeapBlock
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.machine import Machine
from lanewise.sim.engine.memory import Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access, Control
from lanewise.sim.plan import Plan

Holes = dict[HeapBlock, tuple[Array, Array]]  # the offsets of undefined bytes, and which bits of each are undefined

PATTERNS = (0xFF, 0x7B, 0x00, None)  # as floats, NaN, huge and zero; None is random, and differs between allocations


def _garbage(values: Array, bits: Array, pattern: int | None, seed: int) -> Array:
    random = np.random.default_rng(seed)
    noise = random.integers(0, 256, values.size, np.uint8) if pattern is None else np.uint8(pattern)
    return values & ~bits | noise & bits


@contextmanager
def planted(holes: Holes, pattern: int | None) -> Iterator[bool]:
    """Says whether that changed anything."""
    kept = {block: block.bytes()[offsets] for block, (offsets, _) in holes.items()}
    try:
        others = {block: _garbage(kept[block], bits, pattern, block.window) for block, (_, bits) in holes.items()}
        for block, values in others.items():
            block.bytes()[holes[block][0]] = values
        yield any(not np.array_equal(values, kept[block]) for block, values in others.items())
    finally:
        for block, values in kept.items():
            block.bytes()[holes[block][0]] = values


@dataclass(frozen=True)
class Ending:
    writes: dict[int, tuple[Array, Array]]  # by window: the runs, and their bytes
    printed: str
    error: str

    @staticmethod
    def of(machine: Machine, error: Exception | None) -> Ending:
        writes = {window: region.changes() for window, region in machine.grid.globals.items() if region.is_written}
        return Ending(writes, "".join(machine.printed), str(error or ""))

    def is_shaped_like(self, other: Ending) -> bool:
        if (self.error, self.writes.keys()) != (other.error, other.writes.keys()):
            return False
        return all(np.array_equal(runs, other.writes[window][0]) for window, (runs, _) in self.writes.items())


@dataclass(frozen=True)
class Destination:
    use: str
    instruction: Instruction | None = None
    thread: Thread | None = None


@dataclass
class Consequence:
    sink: Destination | None = None
    bits: dict[int, Array] = field(default_factory=dict)  # by window: those of the bytes written that depend on it

    @property
    def matters(self) -> bool:
        return bool(self.sink or self.bits)


class _Trail(Observer):
    """The addresses and branches of a run, each as a checksum; and one of them in full."""

    def __init__(self, wanted: int = -1) -> None:
        self.marks: list[tuple[int, int]] = []
        self.wanted = wanted
        self.found: tuple[str, Instruction, dict[Thread, int]] | None = None

    def guard(self, lanes: Lanes) -> None:
        if lanes.step.form.is_effect and lanes.step.guard is not None:
            self._mark(lanes, "a branch", lanes.group.registers[lanes.step.guard])

    def before(self, lanes: Lanes) -> None:
        if lanes.step.control in (Control.TABLE, Control.CALL):
            self._mark(lanes, "a branch", lanes.sources()[0])

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        places = sum((span.offsets + span.region.start for span in spans), np.zeros((1, 1, 1), np.int64))
        self._mark(lanes, "an address", places.sum(2, keepdims=True) if per_warp else places)

    def _mark(self, lanes: Lanes, use: str, values: Array) -> None:
        taken = np.broadcast_to(values, lanes.shape)[lanes.active]
        if len(self.marks) == self.wanted:
            threads = map(lanes.thread, map(tuple, np.argwhere(lanes.active)))
            self.found = use, lanes.step.instruction, dict(zip(threads, taken.tolist(), strict=True))
        self.marks.append((lanes.step.pc, zlib.crc32(taken)))


def _run(plan: Plan, observer: Observer | None = None) -> Ending:
    end = RunEnd(plan, observer)
    return Ending.of(end.machine, end.error)


def dependence(plan: Plan, ending: Ending, holes: Holes) -> Consequence:
    """A branch or an address counts only if something comes of it, as libraries compute on padding that they drop."""
    found = Consequence()
    for pattern in PATTERNS:
        with planted(holes, pattern) as is_other:
            other = _run(plan) if is_other else ending
        is_alike = ending.is_shaped_like(other)
        bits = {w: data ^ other.writes[w][1] for w, (_, data) in ending.writes.items()} if is_alike else {}
        if is_alike and other.printed == ending.printed and not any(each.any() for each in bits.values()):
            continue
        if sink := _parting(plan, holes, pattern):
            return Consequence(sink)
        if not is_alike or other.printed != ending.printed:
            return Consequence(Destination("what the kernel prints" if is_alike else "how the kernel ends"))
        found.bits = {window: each | found.bits.get(window, 0) for window, each in bits.items()}
    return found


def _parting(plan: Plan, holes: Holes, pattern: int | None) -> Destination | None:
    def trails(wanted: int) -> tuple[_Trail, _Trail]:
        _run(plan, one := _Trail(wanted))
        with planted(holes, pattern):
            _run(plan, other := _Trail(wanted))
        return one, other

    one, other = trails(-1)
    if one.marks == other.marks:
        return None
    pairs = enumerate(zip(one.marks, other.marks, strict=False))
    one, other = trails(next((i for i, (a, b) in pairs if a != b), min(len(one.marks), len(other.marks))))
    first = one.found or other.found
    assert first is not None
    use, instruction, values = first
    others = other.found[2] if one.found and other.found else {}
    return Destination(use, instruction, next((t for t, value in values.items() if others.get(t) != value), None))
