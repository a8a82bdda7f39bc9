"""One end of a copy or a fill."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lanewise.sim.engine.heap import HeapBlock


@dataclass(frozen=True, eq=False)
class Box:
    block: HeapBlock | None  # none for the host's own memory
    memory: np.ndarray
    offset: int
    shape: tuple[int, int, int]  # slices, rows and bytes
    pitches: tuple[int, int]

    def view(self, memory: np.ndarray | None = None) -> np.ndarray:
        """Its bytes, or the same places of another array that is as long as its allocation."""
        return np.ndarray(
            self.shape, np.uint8, self.memory if memory is None else memory, self.offset, (*self.pitches, 1)
        )

    def write(self, values: np.ndarray | np.unsignedinteger) -> None:
        self.view().view(values.dtype)[...] = values
        if self.block:
            self.block.changed()
