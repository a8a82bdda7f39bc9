"""Loads that go straight to shared memory, by cp.async or TMA, and in a loop are started some iterations ahead."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from lanewise.lang.codegen.builder import LoopCounter, RunTimeLoop, current
from lanewise.lang.storage import new_registers
from lanewise.lang.thread import ids
from lanewise.lang.thread.copying import tma_where
from lanewise.lang.thread.mbarriers import arrive_where, mbarrier
from lanewise.lang.thread.sync import barrier, cp_async_commit, cp_async_wait, proxy_fence, start_copy
from lanewise.lang.values import integers
from lanewise.lang.values.arithmetic import minimum, where
from lanewise.lang.values.dtypes import i32
from lanewise.lang.values.scalar import Scalar
from lanewise.ptx.ir import Location

from .arrays import Window
from .staging import Staged, has_hopper

_SMALLEST_COPY = 4  # bytes
_SMALLEST_BOX, _SHORTEST_ROW, _FEWEST_ROWS = 2048, 32, 8  # for TMA, the first two in bytes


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
    return Staged.allocate(name, window.array.dtype, *window.staging, copies)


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


def _nbytes(window: Window) -> int:
    return window.array.dtype.size << len(window.order)


def _suits_tma(window: Window) -> bool:
    """What the kernel itself stores would need a proxy fence on its way, so such an array is left to cp.async."""
    array, (order, row_bits) = window.array, window.staging
    is_large = _nbytes(window) >= _SMALLEST_BOX and array.dtype.size << row_bits >= _SHORTEST_ROW
    is_large &= 1 << len(order) - row_bits >= _FEWEST_ROWS
    return has_hopper() and array.has_map and not array.allocation.is_written and is_large


class _Arrivals:
    """An mbarrier for each stage. A loop may be left early and entered again, so each one's phase is kept as a bit."""

    def __init__(self, stages: int) -> None:
        with current().at(current().prologue):
            self.barriers, self.phases = mbarrier(1, stages), new_registers(i32, 1)
            self.phases.call("phases")
            self.phases.write(0, integers.number(-1, i32))

    def expect(self, stage: Scalar | int, nbytes: int, wanted: Scalar) -> Scalar:
        """Begin a phase. Gives the thread that is to start its copies."""
        self.phases.write(0, self.phases.read(0, i32) ^ wanted.astype(i32) << stage)
        starts = wanted & (ids.thread_id() == 0)
        arrive_where(starts, self.barriers[stage], nbytes)
        return starts

    def wait(self, stage: Scalar | int) -> None:
        """For the phase that was begun last, if there is one."""
        self.barriers[stage].wait(self.phases.read(0, i32) >> stage)


@dataclass(frozen=True, eq=False)
class _Load:
    window: Window
    ring: Staged
    location: Location | None


@dataclass
class Pipeline:
    """The prefetched loads of one loop. Each has a ring of buffers, and each iteration's copies arrive together."""

    loop: RunTimeLoop
    counter: LoopCounter
    stages: int
    loads: list[_Load] = field(default_factory=list)
    # Settled once the whole kernel has been seen:
    by_tma: list[_Load] = field(default_factory=list)
    by_threads: list[_Load] = field(default_factory=list)
    arrivals: _Arrivals | None = None

    def __post_init__(self) -> None:
        current().finishers.append(self._write)

    def add(self, window: Window, name: str) -> Staged:
        with current().at(self.loop.preheader):
            ring = replace(_allocate(window, name, self.stages), is_prefetched=True)
        ring.storage.uses = list(self.loop.exits)
        self.loads.append(_Load(window, ring, current().location))
        return ring.copy_number(self.counter.iteration % self.stages)

    def _at(self, window: Window, value: Scalar) -> Window:
        """Where it is when the loop's variable has this value."""
        varying, index = self.counter.index.terms[0][0].register, []
        for at in window.index:
            others = integers.total(i32, [term for term in at.terms if term[0].register != varying], at.constant)
            index.append(others + value * sum(factor for atom, factor in at.terms if atom.register == varying))
        return replace(window, index=tuple(index))

    def _prefetch(self, value: Scalar, stage: Scalar | int, explained: bool = False) -> None:
        """Start the copies of the iteration in which the loop's variable has this value, if there is one."""
        builder, exists = current(), value < self.counter.stop
        if self.arrivals:
            starts = self.arrivals.expect(stage, sum(_nbytes(load.window) for load in self.by_tma), exists)
        for load in self.loads:
            ahead, buffer, first = (
                self._at(load.window, value),
                load.ring.copy_number(stage),
                len(builder.block.statements),
            )
            with builder.at(builder.block, load.location):
                if self.arrivals and load in self.by_tma:
                    whole = buffer.view(ahead.shape, sorted(buffer.order))
                    tma_where(starts, whole, ahead.view(), self.arrivals.barriers[stage])
                else:
                    _start(ahead, buffer, exists & ahead.is_inside())
                if explained:
                    report(f"{ahead.array.name} to shared memory, {self.stages - 1} iterations ahead", first)
        if self.by_threads:
            cp_async_commit()

    def _write(self) -> None:
        builder, loop, counter = current(), self.loop, self.counter
        ahead, location = self.stages - 1, self.loads[0].location
        assert loop.top is not None
        if not loop.top.placed:
            return
        self.by_tma = [load for load in self.loads if _suits_tma(load.window)]
        self.by_threads = [load for load in self.loads if load not in self.by_tma]
        with builder.at(loop.preheader, location):
            self.arrivals = _Arrivals(self.stages) if self.by_tma else None
            if self.arrivals:
                proxy_fence()  # these bytes may have been another temporary
            barrier()
            for stage in range(ahead):
                self._prefetch(counter.start + stage * counter.step, stage)
        # If only TMA fills the buffers, this iteration can start without the barrier, which then costs nothing.
        idle = [block for block in loop.idle if loop.bottom and block.dominates(loop.bottom) and not self.by_threads]
        with builder.at(min(idle, key=lambda block: block.number, default=loop.top), location):
            if self.by_threads:
                cp_async_wait(ahead - 1)
            if any(("threads" if load in self.by_tma else "wgmma") in load.ring.readers for load in self.loads):
                proxy_fence()
            barrier()  # everyone's cp.async has arrived, and everyone is done with the buffers that are refilled next
            self._prefetch(
                counter.index + ahead * counter.step, (counter.iteration + ahead) % self.stages, explained=True
            )
        if self.arrivals:
            with builder.at(loop.top, location):
                self.arrivals.wait(counter.iteration % self.stages)
        for block in loop.exits:
            with builder.at(block, location):
                if self.by_threads:
                    cp_async_wait()
                if self.arrivals:
                    for stage in range(self.stages):
                        self.arrivals.wait(stage)
