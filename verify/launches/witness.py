"""Turns a counterexample into a launch, and asks the simulator whether the fault is real."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from lanewise.ptx.ir import Instruction
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.values import with_arrays
from lanewise.sim.check.bounds import Bounds
from lanewise.sim.check.checker import check
from lanewise.sim.check.dependence import Dependence
from lanewise.sim.check.provenance import Provenance
from lanewise.sim.check.report import Finding, Log
from lanewise.sim.engine.faults import Fault, Kind
from lanewise.sim.engine.schedule import Schedule
from lanewise.sim.plan import Plan
from lanewise.specs.errors import LanewiseError
from lanewise.verify.terms.evaluation import Point, evaluate, evaluate_all

from .symbolic_launch import SymbolicLaunch

MAX_BYTES = 1 << 28  # of a counterexample's buffers together
MAX_INSTRUCTIONS = 2_000_000
# Under this schedule, allocations of tensor memory do not start at column 0.
CROWDED = next(seed for seed in itertools.count(1) if Schedule.of(seed).crowds)


@dataclass(frozen=True)
class Replay:
    launch: Launch | None
    faulty_lines: frozenset[int] = frozenset()
    trouble: str = ""  # why the simulator could not say
    stopped: bool = False  # by a fault, so whatever comes after that may never run


def launch_at(world: SymbolicLaunch, point: Point) -> Launch:
    """The launch with the unknowns at `point`. A resized buffer keeps as much of its data as fits."""
    original = world.launch.copy()
    buffers = dict(original.buffers)
    for name, size in world.sizes.items():
        old, nbytes = buffers[name], evaluate(size, point)
        data = np.zeros(nbytes, np.uint8)
        data[: old.nbytes] = np.frombuffer(old.tobytes(), np.uint8)[:nbytes]
        buffers[name] = data.view(old.dtype) if nbytes % old.itemsize == 0 else data
    for name, array in buffers.items():
        array.flags.writeable = world.launch.buffers[name].flags.writeable
    args: list[object] = [with_arrays(a, lambda array: buffers[original.name_of(array)]) for a in original.args]
    for index, name in world.symbolic.items():
        args[index] = evaluate(world.assumptions.values[name], point)
    *grid, shared_bytes = evaluate_all([*world.grid, world.shared_bytes], point)
    return original.altered(grid=grid, args=args, shared_bytes=shared_bytes, buffers=buffers)


class _EachLine(Log):
    def cause(self, instruction: Instruction) -> int:
        return instruction.line


class _BadAccesses(Bounds):
    """The checker's bounds for each variable and view, and the engine's own faults, instruction by instruction."""

    def __init__(self, run: Plan, only: str) -> None:
        super().__init__(Provenance(Dependence(run.program())), _EachLine(run.launch.kernel))
        self.only = only
        self.faulted: set[int] = set()

    def note(self, fault: Fault) -> None:
        elsewhere = self.only and fault.space != self.only
        if fault.kind in (Kind.MISALIGNED, Kind.INVALID_OPERAND) or (
            fault.kind is Kind.OUT_OF_BOUNDS and not elsewhere
        ):
            self.faulted.add(fault.line)

    def survives(self, fault: Fault, count: int) -> bool:
        self.note(fault)
        return True

    @property
    def lines(self) -> frozenset[int]:
        return frozenset(self.faulted.union(finding.places[0].ptx_line for finding in self.log.findings.values()))


class Witnesses:
    """Many instructions often fail in one launch, so each is built and run once."""

    def __init__(self, world: SymbolicLaunch, arch: str, only: str) -> None:
        self.world, self.arch, self.only = world, arch, only
        self._made: dict[tuple[tuple[int, ...], int | None], Replay] = {}
        self._checked: dict[tuple[int, ...], list[Finding]] = {}

    def _key(self, point: Point) -> tuple[int, ...]:
        return tuple(evaluate_all([*self.world.cta, *self.world.assumptions.unknowns], point))

    def at(self, point: Point, schedule: int | None = None) -> Replay:
        if ((key := self._key(point)), schedule) not in self._made:
            self._made[key, schedule] = self._run(point, key[:3], schedule)
        return self._made[key, schedule]

    def findings(self, point: Point) -> list[Finding]:
        """The checker's, for the cluster of that CTA."""
        if (key := self._key(point)) not in self._checked:
            launch = self.at(point).launch
            self._checked[key] = check(launch, self.arch, ctas=[key[:3]], schedules=0).findings if launch else []
        return self._checked[key]

    def reports(self, point: Point, instruction: Instruction, kind: Kind) -> Launch | None:
        """The launch, if the checker has such a finding about a thread at that instruction alone."""
        places = (found.places for found in self.findings(point) if found.kind == kind)
        lines = ({place.ptx_line for place in some if place.thread} for some in places)
        return self.at(point).launch if {instruction.line} in lines else None

    def _run(self, point: Point, cta: tuple[int, ...], schedule: int | None) -> Replay:
        if sum(evaluate_all(list(self.world.sizes.values()), point)) > MAX_BYTES:
            return Replay(None, trouble=f"its buffers are over {MAX_BYTES >> 20} MiB, too large to simulate here")
        launch, watcher, trouble, stopped = None, None, "", False
        try:
            launch = launch_at(self.world, point)
            run = Plan.of(launch, self.arch, [cta], MAX_INSTRUCTIONS).under(schedule)
            watcher = _BadAccesses(run, self.only)
            run.run(run.machine(watcher))
        except LanewiseError as error:
            trouble = f"the simulator could not finish the launch: {error}"
            if watcher and isinstance(error, Fault):
                watcher.note(error)
                stopped = True
        return Replay(launch, watcher.lines if watcher else frozenset(), trouble, stopped)
