"""The global allocations that compiled code may use in one run. Each is opened when an access first stops at it."""

from __future__ import annotations

import numpy as np

from lanewise.ptx.launches.addresses import window_of
from lanewise.sim.engine.grid import Grid
from lanewise.sim.engine.staging import COPIED, MARKED, StagedRegion

from .context import MOST_ALLOCATIONS, WIDEST_ACCESS, Opened


class OpenAllocations:
    """The first row allows nothing, and is where each access looks first."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.table = np.zeros((MOST_ALLOCATIONS + 1, len(Opened)), np.int64)
        self.start = self.table.ctypes.data
        self._rows: dict[int, int] = {}  # by window
        self._states: dict[int, tuple[StagedRegion, bool, bool] | None] = {}

    @property
    def end(self) -> int:
        return self.start + self.table.strides[0] * (len(self._rows) + 1)

    def open(self, address: int, writes: bool) -> bool:
        """Says whether that allows anything new."""
        window = window_of(address)
        region = self.grid.allocation(window)
        if region is None or not 0 <= address - region.start < region.size or (writes and not region.writable):
            return False
        if window not in self._rows and len(self._rows) == MOST_ALLOCATIONS:
            return False
        self._rows.setdefault(window, len(self._rows) + 1)
        if writes:
            region.stage()
        else:
            region.is_read = True
        return self._describe(window)

    def refresh(self) -> None:
        """The numpy engine may have staged or freed some."""
        for window in self._rows:
            self._describe(window)

    def _describe(self, window: int) -> bool:
        region = self.grid.allocation(window)
        state = (region, region.is_staged, region.is_read) if region else None
        if state == self._states.get(window):
            return False
        self._states[window], row = state, self.table[self._rows[window]]
        row[:] = 0
        if region:
            source, pages, read, written = (array.ctypes.data * bool(array.size) for array in region.records)
            row[Opened.START], row[Opened.SIZE], row[Opened.DATA] = region.start, region.size, region.bytes.ctypes.data
            row[Opened.READ_SIZE], row[Opened.WRITE_SIZE] = (
                region.size * region.is_read,
                region.size * region.is_written,
            )
            skew = -region.start % WIDEST_ACCESS
            row[Opened.PLAIN_START], row[Opened.DISTANCE] = region.start + skew, row[Opened.DATA] - region.start
            row[Opened.PLAIN_SIZE] = 0 if pages else max(row[Opened.READ_SIZE] - skew, 0)
            row[Opened.READ_FLAGS] = COPIED * region.is_staged | MARKED * bool(read)
            row[Opened.WRITE_FLAGS] = COPIED | MARKED
            row[Opened.SOURCE], row[Opened.PAGES] = source, pages
            row[Opened.READ_MARKS], row[Opened.WRITE_MARKS] = read, written
        return True
