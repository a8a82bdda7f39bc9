"""A run of steps that is compiled as one, with the functions that it calls: its blocks, rows and machine code."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx import flow
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .blocks import Block, blocks_of, ends_of, levels_of
from .context import WORD_BYTES
from .driver import BLOCK
from .frames import header_bytes
from .traits import BlockKind, Level, Survey
from .translate import Given

if TYPE_CHECKING:
    from lanewise.sim.llvm.machine_code import MachineCode


@dataclass(frozen=True)
class Rows:
    """Where the registers are that outlive a block, as offsets. Those whose lives do not meet share a row."""

    offsets: dict[int, int]  # by slot
    end: int


@dataclass(eq=False)
class Door:
    """A block at which a group can come in."""

    block: Block
    takes: list[int]  # the slots that it brings
    writes: frozenset[int]  # and those that it may leave with new values
    rest: int = 0  # it is shut until the numpy engine has had this many turns
    penalty: int = 1  # the next rest


class NativeRegion:
    """Its own blocks come first. Their rows hold a warp's lanes side by side; those of a call are in its frame."""

    def __init__(self, steps: Sequence[Step], survey: Survey) -> None:
        self.survey, self.routine = survey, steps[0].routine
        self.live = cache(lambda pc: frozenset(survey.program.live(pc)))
        self.own = blocks_of(steps, survey, False)
        calls = (survey.callee(block.first) for block in self.own if block.kind is BlockKind.CALL)
        callees = dict.fromkeys(routine for callee in calls for routine in survey.callees(callee))
        self.called = {routine: blocks_of(routine.steps, survey, True) for routine in callees}
        self.blocks = [*self.own, *(block for blocks in self.called.values() for block in blocks)]
        for number, block in enumerate(self.blocks):
            block.number = number

        self.given: dict[Given, int] = {}
        end = 0
        for key in (
            key for block in self.blocks for step in _code_of(block) for key in survey.traits(step, True).given
        ):
            if key not in self.given:
                self.given[key], end = end, end + _row_bytes(key[1].itemsize)
        self.rows = self._allot(self.own, end, True)
        start = max(map(header_bytes, (self.routine, *callees)))
        self.frames = {routine: self._allot(blocks, start, False) for routine, blocks in self.called.items()}
        self.frame_bytes = max([start, *(rows.end for rows in self.frames.values())])

        self.starts = {block.pc: block for block in reversed(self.own) if block.steps}
        self.latches = {block.pc for block in self.own if block.kind is BlockKind.LATCH}
        self.tested = {block.pc for block in self.own if block.is_tested}
        self.after_holes = [b.pc for a, b in pairwise(self.own) if a.kind > BlockKind.LATCH and b.steps]
        self.door, self.table = cache(self._door), cache(self._table)
        self.code: dict[int, MachineCode] = {}  # by width

    def live_after(self, block: Block) -> frozenset[int]:
        return frozenset().union(*(self.live(other.pc) for other in block.successors))

    def _allot(self, blocks: list[Block], end: int, by_warp: bool) -> Rows:
        touched = {slot for block in blocks for step in _code_of(block) for slot in (*step.used, *step.writes)}
        lives: dict[int, list[int]] = {}
        for block in blocks:
            written = {slot for step in _code_of(block) for slot in step.writes}
            for slot in sorted(touched & self.live(block.pc) | written & self.live_after(block)):
                lives.setdefault(slot, [block.number, 0])[1] = block.number
        registers, offsets = blocks[0].first.routine.registers, {}
        taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by size, as heaps of (last block, offset)
        for slot, (first, last) in lives.items():
            size = registers[slot].type.raw.itemsize
            if taken[size] and taken[size][0][0] < first:
                offsets[slot] = heapq.heappop(taken[size])[1]
            else:
                offsets[slot], end = end, end + (_row_bytes(size) if by_warp else WORD_BYTES)
            heapq.heappush(taken[size], (last, offsets[slot]))
        return Rows(offsets, end)

    def _door(self, pc: int) -> Door | None:
        block = self.starts.get(pc)
        if block is None or block.kind > BlockKind.LATCH:
            return None
        reached = flow.reachable([block.number], lambda number: [b.number for b in self.own[number].successors])
        steps = [step for number in reached for step in _code_of(self.own[number])]
        writes = frozenset(slot for step in steps for slot in step.writes)
        return Door(block, sorted(self.live(pc) & writes.union(*(step.used for step in steps))), writes)

    def _table(self, least: Level) -> np.ndarray:
        """The blocks as the driver sees them. Those of the level `least` and above are passed by the whole batch."""
        table = np.zeros(len(self.blocks), BLOCK)
        table["kind"], table["cost"] = [block.kind for block in self.blocks], [block.cost for block in self.blocks]
        table["next"] = [block.next.number if block.next else 0 for block in self.blocks]
        own = table[: len(self.own)]
        own["level"] = levels = [Level.BATCH if level >= least else level for level in levels_of(self.own)]
        own["ends"] = np.transpose([ends_of(levels, level) for level in (Level.WARP, Level.CTA, Level.BATCH)])
        for end in set(own["ends"][:, 0].tolist()):
            numbers = np.flatnonzero(own["ends"][:, 0] == end)
            own["few"][numbers] = self._few([step for number in numbers for step in _code_of(self.own[number])])
        return table

    def _few(self, steps: list[Step]) -> int:
        """The most lanes that run these steps faster one by one. Vectors gain least on memory, and lose on local."""
        traits = [self.survey.traits(step, False) for step in steps]
        if any(t.reads == {"local"} or t.writes == {"local"} for t in traits):
            return WARP_SIZE
        return 3 + min(48 * sum(bool(t.reads) for t in traits) // max(len(steps), 1), 12)


def _code_of(block: Block) -> list[Step]:
    return block.steps if block.kind <= BlockKind.LATCH else []


def _row_bytes(size: int) -> int:
    return max(size * WARP_SIZE, 64)  # which keeps every row at the start of a cache line
