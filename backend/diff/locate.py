"""Finds the instruction at which two runs of a launch first differ, by running an instrumented kernel on both sides."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from lanewise.backend.compare import Difference, compare
from lanewise.backend.sides import Sides
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.memory_image import allocations
from lanewise.sim.engine.faults import Thread
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access
from lanewise.sim.simulate import observe
from lanewise.specs.architectures import WARP_SIZE

from .first_difference import FirstDifference, first_difference_at
from .instrument import WORD_BYTES, Instrumented, instrument
from .traces import Event, Trace, first_event

MAX_TRACE_BYTES = 256 << 20  # for one side of one round
MAX_ROUNDS = 8
_USUAL_TRACE_BYTES = 32 << 20


class Survey(Observer):
    """Learns from one simulated run who writes the first differing element, and how long a trace may be."""

    def __init__(self, launch: Launch, difference: Difference) -> None:
        buffer = difference.buffers[0]
        array = launch.buffers[buffer.name]
        allocation = next(a for a in allocations(launch) if any(view.name == buffer.name for view in a.views))
        self._allocation, self._size = allocation.name, array.itemsize
        self._offset = allocation.place(array) + sum(i * s for i, s in zip(buffer.first, array.strides, strict=True))
        self._words: dict[int, int] = {}  # by batch
        self.writer: tuple[str, Thread] | None = None

    @classmethod
    def of(cls, launch: Launch, arch: str, difference: Difference) -> Survey:
        survey = cls(launch, difference)
        observe(launch, arch, survey)
        return survey

    @property
    def trace_words(self) -> int:
        """At least what any one thread of this run would record."""
        return max(self._words.values(), default=0)

    def before(self, lanes: Lanes) -> None:
        step, batch = lanes.step, lanes.batch.number
        if step.writes:
            self._words[batch] = self._words.get(batch, 0) + 1 + len(step.writes) + sum(map(len, step.reads.values()))

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        for span in spans:
            if access.mode != "read" and span.region.space == "global" and span.region.name == self._allocation:
                offsets = span.offsets
                hit = (offsets != ABSENT) & (offsets < self._offset + self._size) & (offsets + size > self._offset)
                if index := lanes.first(hit.any(-1, keepdims=True) if per_warp else hit):
                    self.writer = lanes.place, lanes.thread(index)


def find_first_difference(
    launch: Launch, sides: Sides, outputs: tuple[Launch, Launch], survey: Survey
) -> tuple[FirstDifference | None, list[str]]:
    """The first difference, if found, and what the reader must know about the search. `outputs` are the plain runs."""
    program = instrument(launch, sides.arch)
    threads, ctas = math.prod(launch.block), math.prod(launch.grid)
    wanted = 2 * survey.trace_words + 2 * program.longest_record + 2  # the other side may loop for longer
    words = min(wanted, MAX_TRACE_BYTES // WORD_BYTES // threads)
    count = min(max(_USUAL_TRACE_BYTES // (WORD_BYTES * words * threads), 1), ctas)
    suspect = int(np.ravel_multi_index(survey.writer[1].cta, launch.grid, order="F")) if survey.writer else 0

    best: tuple[Event, int] | None = None
    notes: dict[str, None] = {}
    traced = 0
    for first in _windows(suspect, count, ctas):
        size = min(count, ctas - first)
        runs, traces = zip(
            *(_traced(launch, program, side, first, size, words) for side in (sides.simulator, sides.reference)),
            strict=True,
        )
        traced += size
        if not compare(runs[0].buffers, runs[1].buffers):
            return None, [_vanished(launch)]
        for label, run, output, trace in zip(sides.labels, runs, outputs, traces, strict=True):
            if compare(run.buffers, output.buffers):
                notes[f"tracing changed the outputs of {label}, so there may be another cause as well"] = None
            if trace.longest + program.longest_record >= words:
                notes[f"only the start of each thread's work fitted in a trace of {MAX_TRACE_BYTES >> 20} MiB"] = None
        event = first_event(traces[0], traces[1], program.sites, threads)
        if event and (best is None or event.is_origin):
            best = event, first
        if event and event.is_origin:
            break
    if traced < ctas and not (best and best[0].is_origin):
        notes[f"only {traced} of the {ctas} CTAs were traced"] = None
    if best is None:
        notes["no traced result differs, so the cause is in a store, an atomic, a copy or an address"] = None
        return None, list(notes)
    event, first = best
    cta, thread = divmod(event.thread, threads)
    x, y, z = map(int, np.unravel_index(first + cta, launch.grid, order="F"))
    place, where = launch.kernel.describe(event.site.instruction), Thread((x, y, z), *divmod(thread, WARP_SIZE))
    return first_difference_at(event, place, where, sides.labels), list(notes)


def _windows(suspect: int, count: int, ctas: int) -> Iterator[int]:
    """The first CTA of each run of `count` to trace: the suspect's, then the others in order."""
    home = suspect - suspect % count
    yield home
    yield from [first for first in range(0, ctas, count)[:MAX_ROUNDS] if first != home][: MAX_ROUNDS - 1]


def _traced(
    launch: Launch, program: Instrumented, side: Callable[[Launch], object], first: int, count: int, words: int
) -> tuple[Launch, Trace]:
    twin = launch.copy()
    trace = np.zeros((count * math.prod(launch.block), words), np.uint64)
    args = [*twin.args, trace, first, count, words * WORD_BYTES]
    traced = twin.altered(kernel=program.kernel, args=args, fmad=False)
    side(traced)
    return twin, Trace(trace, program.sites)


def _vanished(launch: Launch) -> str:
    fusing = "ptxas fusing multiplies and adds otherwise than predicted (try fmad=False), " if launch.fmad else ""
    return (
        f"the difference goes away when the kernel is traced, which points to {fusing}"
        "a race, the order of atomics or a register that is never written; try `lanewise check`"
    )
