"""What one worker holds while it runs batches."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx.launches.launch import Launch

from .grid import Grid

if TYPE_CHECKING:
    from .observer import Observer

# glibc hands freed memory back to the system, to be faulted in again for the next register, until it has once seen
# a block this large freed. The block is never touched.
np.empty(30 << 20, np.uint8)


class Machine:
    grid: Grid
    launch: Launch

    def __init__(self, grid: Grid, observer: Observer | None = None) -> None:
        self.grid, self.observer = grid, observer
        self.launch, self.program, self.kernel = grid.launch, grid.program, grid.launch.kernel
        self.writes = 0  # how often memory has changed
        self.events = 0  # how often anything has happened that a blocked lane might be waiting for
        self.printed: list[str] = []

    def changed(self) -> None:
        self.writes += 1
        self.events += 1
