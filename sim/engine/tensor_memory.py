"""The tensor memory of a batch's CTAs: its cells, and which columns are allocated."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy import ndarray as Array

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.tensor_memory import CELLS, COLUMNS, LANE_SHIFT, LANES, Pattern, block_pattern

from .faults import Kind

if TYPE_CHECKING:
    from .lanes import Lanes

Use = Literal["read", "write", "allocate", "free"]


@dataclass(frozen=True, eq=False)
class CellSpan:
    """Checked cells: one pattern, from a start for each of some threads. A warp is known by its first thread."""

    role: str
    threads: Array
    starts: Array  # indices into `TensorMemory.cells`
    pattern: Pattern

    @cached_property
    def indices(self) -> Array:
        offsets = self.pattern.offsets
        return self.starts.reshape(-1, *(1,) * offsets.ndim) + offsets


@dataclass(frozen=True)
class Columns:
    """An allocation, and the step and the thread that made it."""

    first: int
    count: int
    pc: int
    thread: int


def name_cell(index: int) -> str:
    column, lane = divmod(int(index) % CELLS, LANES)
    return f"tensor memory at lane {lane}, column {column}"


class TensorMemory:
    """No CTA waits for another's columns. A crowded one gets the highest that it has not had."""

    def __init__(self, ctas: int, is_crowded: bool) -> None:
        self.is_crowded = is_crowded
        self.cells = np.zeros(ctas * CELLS, np.uint32)  # columns that are never used cost nothing
        self.is_allocated, self.was_allocated = np.zeros((2, ctas, COLUMNS), bool)
        self.allocations: list[dict[int, Columns]] = [{} for _ in range(ctas)]  # by first column
        self.most = np.full(ctas, COLUMNS)  # that the next allocation may have; 0 once the permit is given up
        # By kind of instruction for a pair, and by CTA: the operands of each that it has reached.
        self.collectives: dict[str, list[list[list[int]]]] = defaultdict(lambda: [[] for _ in range(ctas)])
        self.collectors: dict[int, tuple[int, bytes]] = {}  # by CTA, or the even one of a pair: where A was, and A

    def of_cta(self, cta: int) -> Array:
        """By lane and column."""
        return self.cells[cta * CELLS : (cta + 1) * CELLS].reshape(COLUMNS, LANES).T

    def room(self, cta: int, count: int) -> int | None:
        """Where so many columns are free."""
        taken = self.is_allocated[cta]
        starts = list(range(0, COLUMNS, count))
        if self.is_crowded:
            starts.sort(key=lambda first: (self.was_allocated[cta, first], -first))
        return next((first for first in starts if not taken[first : first + count].any()), None)

    def allocate(self, lanes: Lanes, cta: int, columns: Columns) -> None:
        self.allocations[cta][columns.first] = columns
        self._mark(lanes, "allocate", cta, columns.thread, columns)

    def free(self, lanes: Lanes, cta: int, thread: int, first: int) -> None:
        self._mark(lanes, "free", cta, thread, self.allocations[cta].pop(first))

    def _mark(self, lanes: Lanes, use: Use, cta: int, thread: int, columns: Columns) -> None:
        self.is_allocated[cta, columns.first : columns.first + columns.count] = use == "allocate"
        self.was_allocated[cta] |= self.is_allocated[cta]
        lanes.machine.changed()
        if lanes.observer:
            start, pattern = np.array([cta * CELLS + columns.first * LANES]), block_pattern(LANES, columns.count)
            lanes.observer.cells(lanes, CellSpan("", np.array([thread]), start, pattern), use)

    def reach(
        self, lanes: Lanes, role: str, threads: Array, ctas: Array, addresses: Array, pattern: Pattern
    ) -> CellSpan:
        """Checks that each thread's pattern lies in allocated columns of the CTA that goes with it."""
        lane, column = np.divmod(addresses, 1 << LANE_SHIFT)
        columns = column[:, None] + pattern.used_columns
        is_free = (columns >= COLUMNS) | (columns < 0) | ~self.is_allocated[ctas[:, None], columns % COLUMNS]
        if (beyond := lane + pattern.last_lane >= LANES).any():
            which = beyond.argmax()
            cause = f"uses lane {lane[which] + pattern.last_lane} of tensor memory, which has {LANES}"
            refuse(lanes, Kind.OUT_OF_BOUNDS, threads[which], cause)
        if is_free.any():
            which, first = np.argwhere(is_free)[0]
            cause = f"uses column {columns[which, first]} of tensor memory, {self._holdings(lanes, ctas[which])}"
            refuse(lanes, Kind.OUT_OF_BOUNDS, threads[which], cause)
        return CellSpan(role, threads, ctas * CELLS + column * LANES + lane, pattern)

    def _holdings(self, lanes: Lanes, cta: int) -> str:
        held = sorted(self.allocations[cta].values(), key=lambda columns: columns.first)
        ranges = " and ".join(f"{columns.first} to {columns.first + columns.count - 1}" for columns in held)
        owner = lanes.batch.thread(cta, 0, 0).cta
        why = " (another CTA on its SM may hold any, so count from the address that each tcgen05.alloc gives)"
        holdings = f"columns {ranges}{why * self.is_crowded}" if held else "no columns"
        return f"which is not allocated: CTA {owner} has {holdings}"

    def read(self, lanes: Lanes, cells: CellSpan) -> Array:
        lanes.step.effects.access("read", cells.role)
        if lanes.observer:
            lanes.observer.cells(lanes, cells, "read")
        return self.cells.take(cells.indices)

    def write(self, lanes: Lanes, cells: CellSpan, words: Array) -> None:
        lanes.step.effects.access("write", cells.role)
        self.cells[cells.indices] = words
        lanes.machine.changed()
        if lanes.observer:
            lanes.observer.cells(lanes, cells, "write")


def refuse(lanes: Lanes, kind: Kind, thread: int, cause: str) -> None:
    lanes.fault(kind, lanes.threads == thread, cause)


def whole_warps(lanes: Lanes) -> Array:
    """Which (CTA, warp) of the lanes execute a step that takes whole warps."""
    return lanes.active[..., 0]


def by_warp(lanes: Lanes, registers: Array) -> Array:
    """From (..., CTA, warp, lane) to (active warp, ..., lane)."""
    full = np.broadcast_to(registers, (*registers.shape[:-3], *lanes.shape))
    return np.moveaxis(full, (-3, -2), (0, 1))[whole_warps(lanes)]


def by_lane(lanes: Lanes, values: Array) -> Array:
    """The reverse of `by_warp`. Other warps get zeros."""
    full = np.zeros((*values.shape[1:-1], *lanes.shape[:2], WARP_SIZE), values.dtype)
    np.moveaxis(full, (-3, -2), (0, 1))[whole_warps(lanes)] = values
    return full
