"""How a run ends, and how that differs from another run of the same launch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.faults import Thread
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.engine.runs import spread
from lanewise.sim.engine.staging import StagedRegion
from lanewise.sim.isa.effects import Access
from lanewise.sim.plan import Plan
from lanewise.sim.program.steps import Step
from lanewise.specs.errors import RunError, UnsupportedError


@dataclass(frozen=True)
class Difference:
    count: int  # of bytes, in the first allocation that differs
    first: str  # the place of the first of them
    start: int  # the allocation's address
    offset: int

    def __str__(self) -> str:
        return f"gives other bits than by default, in {self.count:,} byte{'s' * (self.count != 1)} from {self.first}"


class RunEnd:
    """A run whose writes are not committed."""

    def __init__(self, plan: Plan, observer: Observer | None = None) -> None:
        self.machine = plan.machine(observer)
        self.error: RunError | UnsupportedError | None = None
        try:
            plan.run(self.machine)
        except (RunError, UnsupportedError) as error:
            self.error = error

    def difference(self, other: RunEnd) -> Difference | None:
        """Costs what the two runs wrote. Scratch memory is no result."""
        grid = self.machine.grid
        scratch = [region for region, given in zip(grid.staged, grid.allocations, strict=True) if given.is_scratch]
        for window, region in grid.globals.items():
            if region not in scratch and region.start != grid.workspace:
                places = _differing(region, other.machine.grid.globals[window])
                if places.size:
                    offset = int(places[0])
                    return Difference(places.size, grid.name_place(region, offset), region.start, offset)
        return None


def _differing(one: StagedRegion, two: StagedRegion) -> Array:
    changes = one.changes(), two.changes()
    if all(map(np.array_equal, *changes)):
        return np.zeros(0, np.int64)
    written = [spread(runs) for runs, _ in changes]
    places = np.union1d(*written)
    values = [one.original[places], two.original[places]]
    for final, own, (_, data) in zip(values, written, changes, strict=True):
        final[np.searchsorted(places, own)] = data
    return places[values[0] != values[1]]


class _Watch(Observer):
    def __init__(self, difference: Difference) -> None:
        self.difference = difference
        self.latest: tuple[Step, Thread] | None = None

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        start, offset = self.difference.start, self.difference.offset
        for span in spans:
            if access.mode != "read" and span.region.space == "global" and span.region.start == start:
                hit = (span.offsets != ABSENT) & (span.offsets <= offset) & (offset < span.offsets + size)
                if index := lanes.first(hit.any(2, keepdims=True) if per_warp else hit):
                    self.latest = lanes.step, lanes.thread(index)


def writer_of(difference: Difference, plan: Plan) -> tuple[Step, Thread] | None:
    """Who last writes the first byte that differs."""
    watch = _Watch(difference)
    RunEnd(plan, watch)
    return watch.latest
