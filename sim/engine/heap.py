"""A device's allocations. No address is used twice, so a pointer to freed memory lands in nothing."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lanewise.ptx.launches.addresses import END_WINDOW, FIRST_WINDOW, window_address, window_of
from lanewise.ptx.names import demangled
from lanewise.specs.errors import RunError

KERNEL_HEAP_BYTES = 8 << 20  # what malloc in kernels can hand out, unless the program sets another limit


@dataclass(eq=False)
class HeapBlock:
    address: int
    host_address: int
    array: Callable[[], np.ndarray]  # all of it, contiguous; asking each time lets its owner be collected
    name: str  # for messages: its variable, or the latest parameter that pointed to it
    is_variable: bool = False
    version: int | None = None  # how often it has been written; None if the host can write it unseen

    @property
    def window(self) -> int:
        return window_of(self.address)

    def bytes(self) -> np.ndarray:
        return self.array().reshape(-1).view(np.uint8)

    def place(self, offset: int) -> str:
        """For messages. A parameter of nvcc's has only a number, so its kernel is named too."""
        if numbered := re.fullmatch(r"(.*)_(param_\d+)(_0)?", self.name):
            return f"{numbered[2]}+{offset} of {demangled(numbered[1])}"
        return f"{demangled(self.name)}+{offset}"

    def changed(self) -> None:
        if self.version is not None:
            self.version += 1


class Heap:
    def __init__(self) -> None:
        self.owned: dict[int, HeapBlock] = {}  # by the host's address
        self.by_kernels: dict[int, int] = {}  # the size of each allocation that malloc has made, by window
        self.kernel_limit = KERNEL_HEAP_BYTES
        self._blocks: dict[int, HeapBlock] = {}  # by window
        self._windows = itertools.count(FIRST_WINDOW)
        self._end = FIRST_WINDOW
        self._freed_of_host: set[int] = set()

    def reserve(self) -> int:
        """A window that has never been used."""
        window = next(self._windows)
        if window >= END_WINDOW:
            raise RunError(f"a device has addresses for {END_WINDOW - FIRST_WINDOW:,} allocations, and all are used")
        self._end = max(self._end, window + 1)
        return window

    def add(self, host_address: int, array: Callable[[], np.ndarray], window: int | None = None) -> HeapBlock:
        """Gives an address to the host's memory, until it is removed."""
        window = window or self.reserve()
        name = f"allocation_{window - FIRST_WINDOW}" if window < END_WINDOW else f"host_memory_{host_address:x}"
        block = HeapBlock(window_address(window), host_address, array, name)
        self.restore(block)
        return block

    def restore(self, block: HeapBlock) -> None:
        self._blocks[block.window] = self.owned[block.host_address] = block

    def remove(self, block: HeapBlock) -> None:
        self._blocks.pop(block.window, None)
        self.by_kernels.pop(block.window, None)
        if block.window >= END_WINDOW:
            self._freed_of_host.add(block.window)
        if self.owned.get(block.host_address) is block:
            del self.owned[block.host_address]

    def at(self, window: int) -> HeapBlock | None:
        return self._blocks.get(window)

    def was_freed(self, window: int) -> bool:
        return (FIRST_WINDOW <= window < self._end or window in self._freed_of_host) and window not in self._blocks
