"""The kinds of memory that a program can allocate, all as blocks of the device's heap."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx.launches.addresses import END_WINDOW, FIRST_WINDOW, window_of
from lanewise.ptx.launches.arrays import address, memory_at
from lanewise.sim.device.host_memory import allocate_on_host
from lanewise.sim.engine.heap import HeapBlock
from lanewise.specs.architectures import architecture

from .table import ApiError, Misuse, require

if TYPE_CHECKING:
    from lanewise.backend.programs.session import Session


class MemoryKind(Enum):
    DEVICE = auto()
    MANAGED = auto()
    PINNED = auto()
    REGISTERED = auto()  # the program's own, which kernels reach at another address


_MAKERS = {MemoryKind.DEVICE: "cudaMalloc", MemoryKind.MANAGED: "cudaMallocManaged"}


@dataclass(frozen=True)
class Grant:
    kind: MemoryKind
    size: int
    flags: int = 0


class Allocations:
    def __init__(self, session: Session) -> None:
        self.session, self.heap = session, session.device.heap
        self.total = architecture(session.device.arch).product["memory_bytes"]
        self.used = 0
        self.grants: dict[HeapBlock, Grant] = {}
        self.reserved: dict[int, HeapBlock] = {}  # by window: those that graphs allocate at each launch
        self._registered: list[HeapBlock] = []

    def allocate(self, size: int, kind: MemoryKind, flags: int = 0) -> HeapBlock:
        require(size <= self.total - self.used * (kind is MemoryKind.DEVICE), "MemoryAllocation")
        if kind is MemoryKind.DEVICE:
            data = np.zeros(size, np.uint8)  # whose pages cost nothing until they are used
            block = self.heap.add(address(data), data.view)
            block.version = 0
        else:
            block = allocate_on_host(self.heap, size)
        self.grant(block, Grant(kind, size, flags))
        return block

    def register(self, start: int, size: int, flags: int) -> None:
        require(start and size and not self.heap.at(window_of(start)))
        for other in self._registered:
            is_apart = start + size <= other.host_address or other.host_address + self.grants[other].size <= start
            require(is_apart, "HostMemoryAlreadyRegistered")
        self._registered.append(block := self.heap.add(start, memory_at(start, size, True, None).view))
        self.grants[block] = Grant(MemoryKind.REGISTERED, size, flags)

    def grant(self, block: HeapBlock, grant: Grant) -> None:
        self.heap.restore(block)
        self.grants[block] = grant
        self.used += grant.size * (grant.kind is MemoryKind.DEVICE)
        if grant.kind in _MAKERS and (history := self.session.history):
            history.shadows.start(block, _MAKERS[grant.kind])

    def release(self, block: HeapBlock) -> Grant:
        self.heap.remove(block)
        grant = self.grants.pop(block)
        self.used -= grant.size * (grant.kind is MemoryKind.DEVICE)
        if grant.kind is MemoryKind.REGISTERED:
            self._registered.remove(block)
        return grant

    def owned(self, pointer: int, *kinds: MemoryKind) -> HeapBlock:
        """The allocation that starts there, which the program may free."""
        if not self.find(pointer):
            self.refuse_stray(pointer)
        block, offset = self.require(pointer)
        require(not offset and block in self.grants and self.grants[block].kind in kinds)
        return block

    def find(self, pointer: int) -> tuple[HeapBlock, int] | None:
        """The allocation that a pointer is in, and how far."""
        block = self.heap.at(window_of(pointer)) or self.reserved.get(window_of(pointer))
        if block and 0 <= pointer - block.address < block.array().nbytes:
            return block, pointer - block.address
        for block in self._registered:
            if 0 <= pointer - block.host_address < self.grants[block].size:
                return block, pointer - block.host_address
        return None

    def require(self, pointer: int) -> tuple[HeapBlock, int]:
        if not (found := self.find(pointer)):
            raise ApiError("InvalidValue")
        return found

    def refuse_stray(self, pointer: int) -> None:
        """For one that is in no allocation."""
        if self.heap.was_freed(window_of(pointer)):
            raise Misuse(f"is given {pointer:#x}, which has been freed")
        if block := self.heap.at(window_of(pointer)):
            raise Misuse(f"is given {block.place(pointer - block.address)}, outside its {block.array().nbytes} bytes")

    def is_pageable(self, pointer: int) -> bool:
        """Whether a pointer that is in no allocation can be the host's."""
        return 0 < pointer < 1 << 57 and not FIRST_WINDOW <= window_of(pointer) < END_WINDOW

    def kind_of(self, block: HeapBlock) -> MemoryKind:
        """Variables, tensors and what kernels allocate have no grant."""
        if grant := self.grants.get(block):
            return grant.kind
        return MemoryKind.MANAGED if block.address == block.host_address else MemoryKind.DEVICE

    def as_kernels_see(self, parameter: bytes) -> bytes:
        """A card's kernels reach registered memory by the host's pointers too."""
        if not self._registered or len(parameter) % 8:
            return parameter
        words = np.frombuffer(parameter, np.uint64).copy()
        for block in self._registered:
            inside = words - np.uint64(block.host_address) <= self.grants[block].size
            words[inside] += np.uint64(block.address - block.host_address)
        return words.tobytes()
