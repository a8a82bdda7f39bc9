"""A device's allocations. No address is used twice, so a pointer to freed memory lands in nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lanewise.ptx.launches.addresses import END_WINDOW, FIRST_WINDOW, WINDOW_BITS, window_address
from lanewise.specs.errors import RunError


@dataclass(eq=False)
class HeapBlock:
    address: int
    array: Callable[[], np.ndarray]  # all of it, contiguous; asking each time lets its owner be collected
    name: str  # for messages: its variable, or the latest parameter that pointed to it
    is_variable: bool = False

    def bytes(self) -> np.ndarray:
        return self.array().reshape(-1).view(np.uint8)


class Heap:
    def __init__(self) -> None:
        self._blocks: dict[int, HeapBlock] = {}  # by window
        self._windows = itertools.count(FIRST_WINDOW)
        self._end = FIRST_WINDOW

    def add(self, array: Callable[[], np.ndarray]) -> HeapBlock:
        window = next(self._windows)
        if window >= END_WINDOW:
            raise RunError(f"a device has addresses for {END_WINDOW - FIRST_WINDOW:,} allocations, and all are used")
        self._end = max(self._end, window + 1)
        block = HeapBlock(window_address(window), array, f"allocation_{window - FIRST_WINDOW}")
        self._blocks[window] = block
        return block

    def remove(self, block: HeapBlock) -> None:
        self._blocks.pop(block.address >> WINDOW_BITS, None)

    def at(self, window: int) -> HeapBlock | None:
        return self._blocks.get(window)

    def was_freed(self, window: int) -> bool:
        return FIRST_WINDOW <= window < self._end and window not in self._blocks
