"""What a stream or a graph's node can be given to do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from lanewise.ptx.launches.arrays import memory_at
from lanewise.sim.device.boxes import Box
from lanewise.sim.device.order import Clock, Moment
from lanewise.sim.engine.heap import HeapBlock

from .allocations import Allocations, Grant
from .table import Misuse, require

if TYPE_CHECKING:
    from .process import Process


class Work:
    """This one does nothing."""

    kind: ClassVar[str] = "Empty"  # the end of a cudaGraphNodeType's name

    @property
    def is_dependent(self) -> bool:
        """Whether it may start before the kernel ahead of it ends."""
        return False

    def follows(self) -> Clock:
        """What it waits for, besides its stream."""
        return {}

    def submit(self, process: Process, moment: Moment) -> Clock:
        """Returns the clock at its end."""
        process.backlog.put(self, moment)
        return moment.clock

    def run(self, process: Process, moment: Moment) -> None:
        pass

    def for_later(self) -> Work:
        """The same, when it cannot run before its call returns."""
        return self

    def at_last(self) -> Work:
        """The same, when it may not stall any more."""
        return self


def box_at(memory: Allocations, pointer: int, shape: tuple[int, int, int], pitches: tuple[int, int]) -> Box:
    """Slices of rows of bytes, all in one allocation or all in the host's own memory."""
    span = (shape[0] - 1) * pitches[0] + (shape[1] - 1) * pitches[1] + shape[2]
    if found := memory.find(pointer):
        block, offset = found
        if offset + span > (size := block.array().nbytes):
            raise Misuse(f"touches {span} bytes from {block.place(offset)}, past the end of its {size} bytes")
        return Box(block, block.bytes(), offset, shape, pitches)
    memory.refuse_stray(pointer)
    require(memory.is_pageable(pointer) and span < 1 << 47)
    return Box(None, memory_at(pointer, span, True, None), 0, shape, pitches)


@dataclass(frozen=True)
class Transfer(Work):
    name: str  # of the call
    target: Box
    source: Box
    kind = "Memcpy"

    def run(self, process: Process, moment: Moment) -> None:
        _require_live(process, self.target, self.source)
        process.session.follow(lambda history: history.transfer(self.name, moment, self.target, self.source))
        self.target.write(self.source.view())

    def for_later(self) -> Work:
        """The program may reuse pageable memory as soon as the call returns."""
        source = self.source
        return self if source.block else replace(self, source=replace(source, memory=source.memory.copy()))


@dataclass(frozen=True)
class Fill(Work):
    name: str
    target: Box
    value: np.unsignedinteger
    kind = "Memset"

    def run(self, process: Process, moment: Moment) -> None:
        _require_live(process, self.target)
        process.session.follow(lambda history: history.transfer(self.name, moment, self.target, self.value))
        self.target.write(self.value)


def _require_live(process: Process, *boxes: Box) -> None:
    """A graph may outlast its memory."""
    for block in (box.block for box in boxes):
        if block and process.device.heap.at(block.window) is not block:
            raise Misuse(f"copies or fills {block.place(0)}, which has been freed")


@dataclass(frozen=True)
class HostCall(Work):
    function: Callable[[], object]
    kind = "Host"

    def run(self, process: Process, moment: Moment) -> None:
        process.learn(moment.clock)  # the program may go on as soon as the function has told it to
        self.function()


@dataclass(frozen=True)
class Allocate(Work):
    """A graph's allocation has the same address at each launch."""

    block: HeapBlock
    grant: Grant
    kind = "MemAlloc"

    def run(self, process: Process, moment: Moment) -> None:
        if self.block not in process.memory.grants:
            process.memory.grant(self.block, self.grant)
        process.session.follow(lambda history: history.claim("its allocation", moment, self.block))


@dataclass(frozen=True)
class Deallocate(Work):
    block: HeapBlock
    kind = "MemFree"

    def run(self, process: Process, moment: Moment) -> None:
        require(self.block in process.memory.grants)
        process.session.follow(lambda history: history.claim("cudaFreeAsync", moment, self.block))
        process.memory.release(self.block)
