"""`ProgramHistory`: is told of each operation before it takes effect, and gives the findings."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.check.report import Finding, Log, Place
from lanewise.sim.device.boxes import Box
from lanewise.sim.device.order import HostOrder, Moment
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.heap import Heap, HeapBlock
from lanewise.sim.engine.machine import Machine
from lanewise.sim.engine.runs import common, merged, runs_of_view, spread
from lanewise.sim.plan import Plan
from lanewise.specs.errors import RunError

from .footprints import Contact, thread_that
from .races import Operation, StreamRaces
from .shadows import Cause, Shadows
from .trials import Destination, Ending, Holes, dependence

_FIX = "write it first, as with cudaMemset or torch.zeros; new memory holds whatever was there before"


class ProgramHistory:
    def __init__(self, heap: Heap, order: HostOrder) -> None:
        self.heap, self.races, self.shadows = heap, StreamRaces(heap, order), Shadows()

    def holes(self, touches: list[Contact]) -> Holes:
        """The undefined memory that they read."""
        read: dict[HeapBlock, list[Array]] = defaultdict(list)
        for touch in touches:
            if touch.reads and (block := self.heap.at(touch.window)) and block in self.shadows:
                read[block].append(touch.runs)
        found = {block: self.shadows.undefined(block, merged(runs)) for block, runs in read.items()}
        return {block: (at, ~self.shadows[block].bits[at]) for block, at in found.items() if at.size}

    def define(self, touches: list[Contact]) -> None:
        for touch in touches:
            if touch.writes and (block := self.heap.at(touch.window)):
                self.shadows.define(block, touch.runs, touch.element_bytes)

    def launch(
        self, name: str, moment: Moment, touches: list[Contact], plan: Plan, machine: Machine, error: RunError | None
    ) -> list[Finding]:
        """`machine` has run the plan. After an error it will not be committed."""

        def changes(window: int, runs: Array) -> bool:
            region, at = machine.grid.globals[window], spread(runs)
            return bool((region.bytes[at] != region.original[at]).any())

        findings = self.races.add(Operation(name, moment, touches, changes, partial(thread_that, plan)))
        # Another run would get other pointers from malloc.
        if not (holes := self.holes(touches)) or machine.grid.kernel_heap.is_used:
            self.define([] if error else touches)
            return findings
        ending = Ending.of(machine, error)
        found, spoilt = dependence(plan, ending, holes), []
        for window, bits in found.bits.items():
            if (block := self.heap.at(window)) and (which := np.flatnonzero(bits)).size:
                runs, data = ending.writes[window]
                spoilt.append((block, spread(runs, which), bits[which], data[which]))
        cause = self._cause(name, plan, ending, touches, holes) if found.sink or spoilt else None
        widest = max([touch.element_bytes for touch in touches] + [self.shadows[b].element_bytes for b in holes])
        if not error:
            self.define(touches)
        if cause and found.sink:
            findings.append(_finding(cause, found.sink, Log(machine.kernel)))
        for block, offsets, bits, values in () if error else spoilt:
            assert cause is not None
            self.shadows.spoil(block, offsets, bits, values, cause, widest)
            if block.address == block.host_address:
                findings += self._seen_by_host(block, offsets, f"what {name} writes into memory that the host reads")
        return findings

    def _cause(self, name: str, plan: Plan, ending: Ending, touches: list[Contact], holes: Holes) -> Cause:
        """Of several allocations with undefined bytes, the first that matters by itself."""
        alone = (b for b in holes if len(holes) == 1 or dependence(plan, ending, {b: holes[b]}).matters)
        block = next(alone, next(iter(holes)))
        reads = (
            (touch, self.shadows.undefined(block, touch.runs)) for touch in touches if touch.window == block.window
        )
        touch, offset = next((touch, int(at[0])) for touch, at in reads if touch.reads and at.size)
        thread = thread_that(plan, touch, offset)
        return self.cause(block, offset, f"\n  read by {name}{touch.at(thread)}", touch.places(thread))

    def cause(self, block: HeapBlock, offset: int, reader: str = "", places: tuple[Place, ...] = ()) -> Cause:
        """Why a byte is undefined. `reader` has read it."""
        what = f"{block.place(offset)}, which nothing has written since {self.shadows[block].maker}"
        return self.shadows.cause(block, offset) or Cause(what, reader, places)

    @staticmethod
    def finding(cause: Cause, use: str) -> Finding:
        return _finding(cause, Destination(use))

    def to_host(self, block: HeapBlock, runs: Array, use: str) -> list[Finding]:
        return self._seen_by_host(block, self.shadows.undefined(block, runs), use)

    def _seen_by_host(self, block: HeapBlock, offsets: Array, use: str) -> list[Finding]:
        if not (offsets := self.shadows.beyond_padding(block, offsets)).size:
            return []
        use = f"{use} ({offsets.size:,} bytes, from {block.place(int(offsets[0]))})"
        return [self.finding(self.cause(block, int(offsets[0])), use)]

    def transfer(self, name: str, moment: Moment, target: Box, source: Box | np.unsignedinteger) -> list[Finding]:
        """A copy, or a fill with one value."""
        values = source.view() if isinstance(source, Box) else source
        ends = [(target, True), *([(source, False)] if isinstance(source, Box) else [])]
        touches = [Contact(box.block.window, _runs(box), not writes, writes) for box, writes in ends if box.block]

        def changes(window: int, runs: Array) -> bool:
            return bool((target.view().view(values.dtype) != values).any())

        findings, holes = self.races.add(Operation(name, moment, touches, changes)), self.holes(touches)
        if len(touches) == 2 and touches[0].window == touches[1].window and target.block:
            both = common(touches[0].runs, touches[1].runs)
            if len(both) and changes(0, both):
                message = f"the source and the target of {name} overlap at {target.block.place(int(both[0, 0]))}"
                findings.append(Finding(Kind.RACE, f"{message}\n  fix: copy through another allocation", ()))
        moved = None
        for block, (offsets, bits) in holes.items():
            assert isinstance(source, Box)
            if not target.block or target.block.version is None:
                findings += self._seen_by_host(block, offsets, f"what {name} gives the host")
            else:
                cause = self.cause(block, int(offsets[0]), f"\n  copied by {name}")
                moved = _moved(offsets, source, target), bits, block.bytes()[offsets], cause
                widest = self.shadows[block].element_bytes
        self.define(touches)
        if moved and target.block:
            self.shadows.spoil(target.block, *moved, widest)
        return findings

    def claim(self, name: str, moment: Moment, block: HeapBlock) -> list[Finding]:
        """An allocation or a free in a stream's order is as a write of all of it."""
        whole = Contact(block.window, np.array([[0, block.array().nbytes]]), False, True)
        return self.races.add(Operation(name, moment, [whole]))


def _runs(box: Box) -> Array:
    return runs_of_view(box.offset, box.shape[:2], box.pitches, box.shape[2])


def _moved(offsets: Array, source: Box, target: Box) -> Array:
    """Where a copy puts the bytes at these offsets."""
    rest, found = offsets - source.offset, target.offset
    for extent, old, new in zip(source.shape, source.pitches, target.pitches, strict=False):
        if extent > 1:
            found, rest = found + rest // old * new, rest % old
    return found + rest


def _finding(cause: Cause, sink: Destination, log: Log | None = None) -> Finding:
    message, places = f"{sink.use} depends on {cause.what}{cause.lines}", cause.places
    if log and sink.instruction:
        message += log.at("used at", sink.instruction, sink.thread)
        places += (log.place(sink.instruction, sink.thread),)
    return Finding(Kind.UNINITIALIZED, f"{message}\n  fix: {_FIX}", places)
