"""What malloc and free have done in one run. Each result of malloc is an allocation of its own, with its own bounds."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lanewise.ptx.launches.addresses import END_WINDOW, window_address, window_of
from lanewise.ptx.launches.arrays import address

from .faults import Thread
from .heap import KERNEL_HEAP_BYTES, Heap
from .staging import StagedRegion


class KernelHeap:
    def __init__(self, heap: Heap | None, add: Callable[[str, np.ndarray, int], StagedRegion]) -> None:
        self._heap, self._add = heap, add
        self.calls: list[tuple[Thread, StagedRegion | None]] = []  # of malloc: who called, and what it got
        self.freed: set[int] = set()  # windows
        self._made: dict[int, StagedRegion] = {}
        self._growth = 0

    @property
    def is_used(self) -> bool:
        return bool(self.calls or self.freed)

    def allocate(self, size: int, thread: Thread) -> int:
        heap, region = self._heap, None
        if not self.calls:
            self._growth += sum(heap.by_kernels.values()) if heap else 0
        if self._growth + size <= (heap.kernel_limit if heap else KERNEL_HEAP_BYTES):
            # With no device, the windows are those that one would come to last.
            window = heap.reserve() if heap else END_WINDOW - 1 - len(self._made)
            data = np.zeros(max(size, 1), np.uint8)[:size]
            region = self._made[window] = self._add(f"malloc_{len(self._made)}", data, window_address(window))
            self._growth += size
        self.calls.append((thread, region))
        return region.start if region else 0

    def free(self, region: StagedRegion) -> bool:
        """Whether malloc made it. A launch that was taken off its device no longer knows, and takes any."""
        window = window_of(region.start)
        if self._heap and window not in self._made and window not in self._heap.by_kernels:
            return False
        self.freed.add(window)
        self._growth -= region.size
        return True

    def commit(self) -> None:
        if heap := self._heap:
            for window, region in self._made.items():
                heap.add(address(region.original), region.original.view, window).version = 0
                heap.by_kernels[window] = region.size
            for block in filter(None, map(heap.at, self.freed)):
                heap.remove(block)
