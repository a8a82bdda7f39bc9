"""What one worker holds while it runs batches."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx.launches.launch import Launch
from lanewise.sim.program.steps import Program

from .grid import Grid

if TYPE_CHECKING:
    from .observer import Observer


@cache
def _keep_freed_memory() -> None:
    """glibc hands freed memory back to the system, to be faulted in again for the next register, until it has once
    seen a block this large freed. The block is never touched."""
    np.empty(30 << 20, np.uint8)


class Machine:
    grid: Grid
    launch: Launch
    program: Program

    def __init__(self, grid: Grid, observer: Observer | None = None) -> None:
        self.observer = observer
        self._start(grid)

    def restart(self) -> None:
        """Forgets the run so far, of which nothing has been committed."""
        self._start(self.grid.afresh())

    def _start(self, grid: Grid) -> None:
        self.grid = grid
        self.launch, self.program, self.kernel = grid.launch, grid.program, grid.launch.kernel
        self.executable, self.bound = grid.executable, grid.executable.bound
        self._shadows = bool(self.observer and self.observer.shadows)
        self.blank = self.executable.blank_with_shadows if self._shadows else self.executable.blank
        self.writes = 0  # how often memory has changed
        self.events = 0  # how often anything has happened that a blocked lane might be waiting for
        self.steps = 0  # of the batches that have finished
        self.clock = 0
        self.printed: list[str] = []
        self.inferred = dict(self.executable.inferred)  # and the rules that only an operand's value calls for
        _keep_freed_memory()

    def live(self, pc: int) -> list[int]:
        return self.executable.live(pc, self._shadows)

    def changed(self) -> None:
        self.writes += 1
        self.events += 1
