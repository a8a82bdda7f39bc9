"""What an operation touched of a device's memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.ir import Instruction
from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.addresses import window_of
from lanewise.sim.address_map import WINDOWS
from lanewise.sim.check.report import Log, Place
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Thread
from lanewise.sim.engine.heap import Heap
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.machine import Machine
from lanewise.sim.engine.memory import Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.engine.runs import common, merged, runs_at
from lanewise.sim.isa.effects import Access
from lanewise.sim.plan import Plan
from lanewise.sim.program.steps import Step
from lanewise.sim.progress import Progress
from lanewise.specs.errors import RunError

_MOST_PIECES = 256  # that wait to be merged


@dataclass(frozen=True, eq=False)
class Contact:
    window: int
    runs: Array
    reads: bool
    writes: bool
    kernel: Kernel | None = None
    instruction: Instruction | None = None
    is_strong: bool = False
    polls: bool = False  # the kernel gets to see what a strong access read
    is_early: bool = False  # no thread of its CTA had yet waited for the launch before
    is_late: bool = False  # a thread of its CTA had let the next launch start
    element_bytes: int = 1

    def at(self, thread: Thread | None = None) -> str:
        """The lines of a message that say where it is in its kernel."""
        return Log(self.kernel).at("  at", self.instruction, thread) if self.kernel and self.instruction else ""

    def places(self, thread: Thread | None = None) -> tuple[Place, ...]:
        return (Log(self.kernel).place(self.instruction, thread),) if self.kernel and self.instruction else ()


class _Key(NamedTuple):
    window: int
    step: Step
    mode: str
    is_early: bool
    is_late: bool


class Footprints(Observer):
    def __init__(self) -> None:
        self.steps = 0
        self._pieces: dict[_Key, list[Array]] = defaultdict(list)
        self._element_bytes: dict[Step, int] = {}
        self._passed: dict[tuple[Batch, str], Array] = {}  # the CTAs that have executed each kind of griddepcontrol

    def finish(self, batch: Batch) -> None:
        self._passed = {key: ctas for key, ctas in self._passed.items() if key[0] is not batch}

    def before(self, lanes: Lanes) -> None:
        self.steps += 1
        if action := lanes.step.effects.grids:
            passed = self._passed.setdefault((lanes.batch, action), np.zeros(len(lanes.batch.numbers), bool))
            passed[lanes.ctas[lanes.active.any((1, 2))]] = True

    def _have(self, lanes: Lanes, action: str) -> Array:
        passed = self._passed.get((lanes.batch, action))
        return np.zeros(1, bool) if passed is None else passed[lanes.ctas[lanes.active.any((1, 2))]]

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        for span in spans:
            if (space := span.region.space) in ("global", "const"):
                window = WINDOWS.get(space) or window_of(span.region.start)
                phase = not self._have(lanes, "wait").any(), bool(self._have(lanes, "launch_dependents").all())
                pieces = self._pieces[_Key(window, lanes.step, access.mode, *phase)]
                pieces.append(runs_at(np.ascontiguousarray(span.offsets).reshape(-1), size))
                if len(pieces) > _MOST_PIECES and sum(map(len, pieces[1:])) > len(pieces[0]):
                    pieces[:] = [merged(pieces)]

    def storing(self, lanes: Lanes, span: Span, words: Array, access: Access, per_warp: bool) -> None:
        self._element_bytes[lanes.step] = words.itemsize

    def touches(self, machine: Machine, heap: Heap) -> list[Contact]:
        has_fences = any(step.effects.fence == "generic" for step in machine.program.steps)
        return [
            Contact(
                window,
                runs,
                key.mode != "write",
                key.mode != "read",
                machine.kernel,
                key.step.instruction,
                key.step.effects.is_strong or key.mode == "update",
                _polls(key.step, has_fences),
                key.is_early,
                key.is_late,
                self._element_bytes.get(key.step, 1),
            )
            for key, pieces in self._pieces.items()
            for window, runs in _in_allocations(machine, key.window, merged(pieces))
            if heap.at(window) and len(runs)
        ]


def _polls(step: Step, has_fences: bool) -> bool:
    """A counter only hands out numbers, unless the kernel acquires through it."""
    effects = step.effects
    is_flag = "read" in effects.modes or effects.update in ("exchange", "compare")
    return effects.is_strong and step.result_is_used and (is_flag or effects.acquires or has_fences)


def _in_allocations(machine: Machine, window: int, runs: Array) -> Iterator[tuple[int, Array]]:
    """On the device each constant is an allocation, and a run reads a copy of them all."""
    if window != WINDOWS["const"]:
        yield window, runs
        return
    launch = machine.launch
    for name, start in machine.program.addresses.bank.items():
        whole = np.array([[start, start + launch.buffers[name].nbytes]])
        yield window_of(launch.addresses[name]), common(runs, whole) - start


def run_with_footprints(plan: Plan) -> tuple[Machine, RunError | None, list[Contact], int]:
    """As `run_staged`, with what the launch touched and the number of its steps."""
    assert plan.heap is not None
    footprints, error = Footprints(), None
    machine = plan.machine(footprints)
    try:
        with Progress(plan.cta_count, "CTAs") as progress:
            plan.run(machine, progress)
    except RunError as stopped:
        error = stopped
    return machine, error, footprints.touches(machine, plan.heap), footprints.steps


class _Found(Exception):
    pass


class _Seeker(Observer):
    def __init__(self, touch: Contact, offset: int) -> None:
        self.touch, self.offset = touch, offset

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        for span in spans if lanes.step.instruction is self.touch.instruction else ():
            hits = (span.offsets > max(self.offset - size, -1)) & (span.offsets <= self.offset)
            is_there = span.region.space == "global" and window_of(span.region.start) == self.touch.window
            if is_there and (index := lanes.first(hits.any(2, keepdims=True) if per_warp else hits)):
                raise _Found(lanes.thread(index))


Seek = Callable[[Contact, int], Thread | None]


def thread_that(plan: Plan, touch: Contact, offset: int) -> Thread | None:
    """Runs a launch that is not yet committed again, as far as that touch of that byte."""
    try:
        with suppress(RunError):
            plan.run(plan.machine(_Seeker(touch, offset)))
    except _Found as found:
        return found.args[0]
    return None
