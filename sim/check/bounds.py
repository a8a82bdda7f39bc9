"""Accesses that stay in their allocation, but leave the variable or the view that their pointer came from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx import ir
from lanewise.ptx.launches.values import arrays_in
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.grid import Grid
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Region, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access
from lanewise.sim.program.steps import Step

from .provenance import Origin, Provenance
from .report import Finding, Log


@dataclass(frozen=True)
class Extent:
    """The bytes of a variable or a view, as offsets in its region."""

    name: str
    start: int
    end: int
    axes: tuple[tuple[int, int], ...] = ()  # of a view with gaps: each stride and length, down to an element's bytes

    def holds(self, offsets: Array, size: int) -> Array:
        inside = (offsets >= self.start) & (offsets <= self.end - size)
        for byte in {0, size - 1} if self.axes else ():
            rest = offsets + (byte - self.start)
            for stride, length in self.axes:
                index, rest = np.divmod(rest, stride)
                inside = inside & (index < length)
        return inside


def _axes(array: Array) -> tuple[tuple[int, int], ...]:
    """Empty if the axes interleave, as then no division finds an element."""
    axes = [(abs(stride), length) for stride, length in zip(array.strides, array.shape, strict=True)]
    axes = sorted([(stride, length) for stride, length in axes if stride and length > 1] + [(1, array.itemsize)])
    reach = 0
    for stride, length in axes:
        if stride <= reach:
            return ()
        reach += stride * (length - 1)
    return tuple(reversed(axes))


class Bounds(Observer):
    def __init__(self, provenance: Provenance, log: Log) -> None:
        self.provenance, self.log = provenance, log
        self._extents: dict[tuple[Step, Access, str, int], list[Extent]] = {}

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        self.grid = lanes.machine.grid
        for span in spans:
            region, offsets = span.region, span.offsets
            key = (lanes.step, access, region.space, region.start)
            if key not in self._extents:
                self._extents[key] = self._find_extents(lanes, region, access)
            extents = self._extents[key]
            if not extents:
                continue
            within = offsets % lanes.batch.shared_stride if region.space == "shared" else offsets
            outside = offsets != ABSENT
            for extent in extents:
                inside = extent.holds(within, size)
                for byte in range(size) if lanes.step.overhangs else ():
                    inside |= extent.holds(within + byte, 1)
                outside &= ~inside
            if outside.any():
                self._report(lanes, region, extents[0], within, outside, size, per_warp)

    def _find_extents(self, lanes: Lanes, region: Region, access: Access) -> list[Extent]:
        """Where this access may go. Empty where nothing more is known than the engine checks."""
        address = lanes.step.operands[access.role] if access.role and access.proxy != "tensormap" else None
        if region.space not in ("shared", "global") or not isinstance(address, ir.Address):
            return []
        origins = self.provenance.of(lanes.step, address)
        extents = [self._extent(lanes, region, origin) for origin in sorted(origins, key=str)]
        known = [extent for extent in extents if extent]
        whole = any(e.start == 0 and e.end == region.size and not e.axes for e in known)
        return [] if whole or (region.space == "shared" and len(known) < len(extents)) else known

    def _extent(self, lanes: Lanes, region: Region, origin: Origin) -> Extent | None:
        if isinstance(origin, int):
            return self._views.get((region.start, origin))
        placed = lanes.machine.program.addresses.find(lanes.step.routine.function.name, origin)
        if not placed or placed.variable.space != "shared" or region.space != "shared":
            return None
        start = placed.address - region.start
        end = region.size if placed.is_dynamic else start + placed.variable.size
        return Extent(lanes.batch.name_place(region, start).removesuffix("+0"), start, end)

    @cached_property
    def _views(self) -> dict[tuple[int, int], Extent]:
        """Each array argument, by its region's start and its offset in the parameters."""
        grid: Grid = self.grid
        launch, found = grid.launch, {}
        homes = {v.name: (v, a, r) for a, r in zip(grid.allocations, grid.staged, strict=True) for v in a.views}
        passed = {launch.name_of(array) for argument in launch.args for _, array in arrays_in(argument)}
        for parameter, argument in zip(grid.program.addresses.parameters, launch.args, strict=True):
            if isinstance(argument, np.ndarray) and launch.name_of(argument) in homes:
                view, allocation, region = homes[launch.name_of(argument)]
                if any(other.nbytes == region.size and other.name not in passed for other in allocation.views):
                    continue  # the launch has the whole allocation as a buffer, and its arguments only point into it
                axes = _axes(argument) if argument.nbytes != view.nbytes else ()
                found[region.start, parameter] = Extent(view.name, view.offset, view.offset + view.nbytes, axes)
        return found

    def _report(
        self, lanes: Lanes, region: Region, extent: Extent, offsets: Array, outside: Array, size: int, per_warp: bool
    ) -> None:
        log, instruction = self.log, lanes.step.instruction
        index = lanes.first(outside.any(2, keepdims=True) if per_warp else outside)
        if index is None:
            return
        thread, offset = lanes.thread(index), int(np.broadcast_to(offsets, outside.shape)[outside][0]) - extent.start
        between = 0 <= offset <= extent.end - extent.start - size
        where = "between the elements" if between else f"outside the {extent.end - extent.start} bytes"
        message = f"touches {size} bytes at {extent.name}{offset:+d}, {where} of {extent.name}"
        finding = Finding(Kind.OUT_OF_BOUNDS, message + lanes.whereabouts(index), (log.place(instruction, thread),))
        log.add((Kind.OUT_OF_BOUNDS, log.cause(instruction)), int(outside.sum()), lambda: finding)
