"""Loads that go straight to shared memory by cp.async, and in a loop are started some iterations ahead."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from lanewise.lang.codegen.builder import LoopCounter, RunTimeLoop, current
from lanewise.lang.thread.sync import barrier, cp_async_commit, cp_async_wait, start_copy
from lanewise.lang.values import integers
from lanewise.lang.values.arithmetic import minimum, where
from lanewise.lang.values.dtypes import i32
from lanewise.lang.values.facts import log2
from lanewise.lang.values.scalar import Scalar
from lanewise.ptx.ir import Location

from .arrays import Window
from .staging import Staged

_SMALLEST_COPY = 4  # bytes


@dataclass(frozen=True)
class Transfer:
    """For `explain`: what a load or a store became."""

    what: str
    counts: dict[str, int]

    def __str__(self) -> str:
        return f"{self.what}: {', '.join(f'{count} × {spelling}' for spelling, count in self.counts.items())}"


def report(what: str, first: int) -> None:
    """Record the memory instructions of the current block, from its statement number `first` on."""
    counts: dict[str, int] = {}
    for statement in current().block.statements[first:]:
        if "global" in getattr(statement, "modifiers", ()):
            counts[statement.spelling] = counts.get(statement.spelling, 0) + 1  # type: ignore[union-attr]
    current().record(Transfer(what, counts))


def can_fetch(window: Window) -> bool:
    spread = window.spread(cut=True)
    run = sum(bit in spread.slots for bit in window.order[: window.run(cut=True)])
    return window.adjacent_axis is not None and window.array.dtype.size << run >= _SMALLEST_COPY


def _allocate(window: Window, name: str, copies: int = 1) -> Staged:
    assert window.adjacent_axis is not None
    return Staged.allocate(name, window.array.dtype, window.order, log2(window.shape[window.adjacent_axis]), copies)


def _start(window: Window, staged: Staged, wanted: Scalar | bool) -> None:
    """Elements outside the array become zeros."""
    spread, size = window.spread(cut=True), staged.dtype.size
    mine, guard = spread.coordinate(staged.order), spread.is_first_holder() & wanted
    for piece in window.pieces(spread, cut=True):
        count = len(piece.indices)
        valid = where(piece.inside, count if piece.remaining is None else minimum(piece.remaining, count), 0)
        start_copy(staged.address(mine, piece.indices[0]), piece.address, count * size, valid * size, guard)


def fetch(window: Window, name: str) -> Staged:
    """Bring a window into shared memory, for use from this point on."""
    builder = current()
    loop = builder.block.loops[-1] if builder.block.loops else None
    if loop and loop.counter and builder.stages > 1 and _is_predictable(window, loop, loop.counter):
        loop.pipeline = loop.pipeline or Pipeline(loop, loop.counter, builder.stages)
        return loop.pipeline.add(window, name)
    staged, first = _allocate(window, name), len(builder.block.statements)
    barrier()
    _start(window, staged, True)
    report(f"{window.array.name} to shared memory", first)
    cp_async_commit()
    cp_async_wait()
    barrier()
    return staged


def _is_predictable(window: Window, loop: RunTimeLoop, counter: LoopCounter) -> bool:
    """Whether a later iteration's window is known now, and nothing in the loop can change what is in it."""
    if not loop.complete or loop.synchronises or window.array.allocation.number in loop.writes:
        return False
    index, step = counter.index, counter.step
    if index.dtype is not i32 or index.is_constant or not (step.is_constant and step.constant > 0):
        return False
    varying = index.terms[0][0].register
    registers = [atom.register for at in window.index for atom, _ in at.terms]
    return all(register == varying or current().is_outside(register, loop) for register in registers)


@dataclass
class Pipeline:
    """The prefetched loads of one loop. Each has a ring of buffers, and each iteration's copies are one group."""

    loop: RunTimeLoop
    counter: LoopCounter
    stages: int
    loads: list[tuple[Window, Staged, Location | None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        current().finishers.append(self._write)

    def add(self, window: Window, name: str) -> Staged:
        with current().at(self.loop.preheader):
            ring = _allocate(window, name, self.stages)
        ring.storage.uses = list(self.loop.exits)
        self.loads.append((window, ring, current().location))
        return ring.copy_number(self.counter.iteration % self.stages)

    def _prefetch(self, value: Scalar, stage: Scalar | int, explained: bool = False) -> None:
        """Start the copies of the iteration in which the loop's variable has this value, if there is one."""
        builder, varying = current(), self.counter.index.terms[0][0].register
        for window, ring, location in self.loads:
            index = []
            for at in window.index:
                others = integers.total(i32, [term for term in at.terms if term[0].register != varying], at.constant)
                index.append(others + value * sum(factor for atom, factor in at.terms if atom.register == varying))
            ahead, first = replace(window, index=tuple(index)), len(builder.block.statements)
            with builder.at(builder.block, location):
                _start(ahead, ring.copy_number(stage), (value < self.counter.stop) & ahead.is_inside())
                if explained:
                    report(f"{window.array.name} to shared memory, {self.stages - 1} iterations ahead", first)
        cp_async_commit()

    def _write(self) -> None:
        builder, loop, counter = current(), self.loop, self.counter
        ahead, location = self.stages - 1, self.loads[0][2]
        assert loop.top is not None
        if not loop.top.placed:
            return
        with builder.at(loop.preheader, location):
            barrier()
            for stage in range(ahead):
                self._prefetch(counter.start + stage * counter.step, stage)
        with builder.at(loop.top, location):
            cp_async_wait(ahead - 1)
            barrier()  # everyone's copies have arrived, and everyone is done with the buffers that are refilled next
            self._prefetch(
                counter.index + ahead * counter.step, (counter.iteration + ahead) % self.stages, explained=True
            )
        for block in loop.exits:
            with builder.at(block, location):
                cp_async_wait()
