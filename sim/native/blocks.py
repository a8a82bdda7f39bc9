"""A region's steps as blocks, and how far lanes can run from each before others must catch up.

A block reads its registers from rows and writes them back at its end, so one that stops can be run again. It holds at
most one write that other lanes can see, after which nothing may stop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from lanewise.sim.isa.effects import Control
from lanewise.sim.program.steps import Step

from .traits import BlockKind, Level, Survey, Traits

LONGEST = 100  # steps; LLVM's time grows faster than a block's length


@dataclass(eq=False)
class Block:
    first: Step
    kind: BlockKind
    level: Level = Level.LANE
    steps: list[Step] = field(default_factory=list)
    is_test: bool = False  # it only tests the guard of the next block, which stands at the same step
    is_tested: bool = False  # and so has counted that step
    number: int = 0
    next: Block | None = None
    target: Block | None = None  # where the lanes go that pass the guard of its last step
    table: list[Block] = field(default_factory=list)

    @property
    def pc(self) -> int:
        return self.first.pc

    @property
    def cost(self) -> int:
        return 0 if self.is_tested else len(self.steps)

    @property
    def successors(self) -> list[Block]:
        return [block for block in (self.next, self.target, *self.table) if block]


def blocks_of(steps: Sequence[Step], survey: Survey, is_called: bool) -> list[Block]:
    """In order of their steps, with a hole for each step beyond them that they lead to."""
    first = steps[0].pc
    blocks: list[Block] = []
    held: list[Traits] = []  # of the last block's steps, while it can take more
    for step in steps:
        traits = survey.traits(step, is_called)
        if traits.kind is BlockKind.LATCH and step.next < first:
            traits = Traits(BlockKind.HOLE, Level.BATCH)
        stands_alone = (
            traits.kind > BlockKind.WARP or traits.is_fatal or step.control in (Control.RETURN, Control.TABLE)
        )
        # Lanes leave a table a target at a time, and its step is to count once.
        is_tested = stands_alone and (step.guard is not None or step.control is Control.TABLE)
        if is_tested:
            blocks.append(Block(step, BlockKind.CODE, steps=[step], is_test=True))
        if stands_alone or step.pc in survey.led_to or not _can_follow(held, traits):
            blocks.append(Block(step, traits.kind, is_tested=is_tested))
            held = []
        block = blocks[-1]
        block.steps.append(step)
        block.kind, block.level = max(block.kind, traits.kind), max(block.level, traits.level)
        held = [] if stands_alone or step.successors != [step.pc + 1] or step.targets else [*held, traits]
    return _linked(blocks, survey)


def _can_follow(held: list[Traits], traits: Traits) -> bool:
    if not 0 < len(held) < LONGEST:
        return False
    read: frozenset[str] = frozenset()
    for earlier in held:
        # A lane's own store can be made again, unless what came before it would then read something else.
        if earlier.writes and (earlier.writes != {"local"} or "local" in read) and (traits.may_stop or traits.writes):
            return False
        read |= earlier.reads
        if earlier.writes - {"local"} and traits.reads:
            return False
    return not read & traits.writes - {"local"}


def _linked(blocks: list[Block], survey: Survey) -> list[Block]:
    by_pc = {block.pc: block for block in reversed(blocks)}
    beyond: dict[int, Block] = {}

    def at(pc: int) -> Block:
        return by_pc.get(pc) or beyond.setdefault(pc, Block(survey.program.steps[pc], BlockKind.HOLE, Level.BATCH))

    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        last = block.steps[-1]
        goes_on = last.next != last.pc
        if block.is_test:
            block.next, block.target = None if last.guard is None else at(last.next), following
        elif last.control is Control.TABLE and block.kind is BlockKind.CODE:
            block.table = [at(pc) for pc in last.targets]
        elif last.control is Control.JUMP:
            block.next, block.target = (
                at(last.next) if goes_on and last.guard is not None else None,
                at(last.targets[0]),
            )
        elif goes_on and block.kind not in (BlockKind.HOLE, BlockKind.EXIT) and last.control is not Control.RETURN:
            block.next = at(last.next)
    return [*blocks, *(beyond[pc] for pc in sorted(beyond))]


def levels_of(blocks: list[Block]) -> list[Level]:
    """A latch has the highest level in its loop: lanes that went round alone would pass such a step out of turn."""
    levels = [block.level for block in blocks]
    for block in blocks:
        if block.kind is BlockKind.LATCH and block.next:
            levels[block.number] = max(levels[block.next.number : block.number + 1])
    return levels


def ends_of(levels: Sequence[int], level: Level) -> list[int]:
    """For each block, the first after it that lanes of this level pass together; the very next if it is one itself."""
    ends, end = [], len(levels)
    for number in reversed(range(len(levels))):
        ends.append(number + 1 if levels[number] >= level else end)
        end = number if levels[number] >= level else end
    return ends[::-1]
