"""How far a group may run in compiled code before the scheduler might have turned to another."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.sim.engine.group import Group

from .blocks import Block
from .traits import BlockKind, Level


def ahead_of(group: Group, others: Sequence[Group]) -> list[Group]:
    """Those that would run first, if they could."""
    return [other for other in others if other is not group and other.position < group.position]


def horizon(blocks: list[Block], first: int, group: Group, others: Sequence[Group], stop: int, calls: bool) -> int:
    """The first block, from `first`, that the group may not enter. It meets other lanes at the pc `stop`."""
    if len(others) == 1 and calls:
        return len(blocks)
    earlier = ahead_of(group, others)
    mates = [other for other in earlier if other.is_mate_of(group)]
    is_watched = any(not other.waiting for other in earlier)  # by lanes that would wake if memory changed

    def is_barred(block: Block) -> bool:
        if block.kind is BlockKind.CALL:  # lanes that are inside it already are to be joined there
            return not calls or block.pc + 1 == stop
        if block.kind is BlockKind.EXIT:  # which may let them go on
            return bool(mates)
        return is_watched and block.level >= Level.CTA and block.kind is not BlockKind.HOLE

    # No loop may take the group back to these.
    passed = [pc for other in mates if (pc := other.pc_in(group.frame)) is not None]
    floor = max([-1, *passed, *(block.pc for block in blocks[:first] if is_barred(block))])
    for block in blocks[first:]:
        goes_back = block.kind is BlockKind.LATCH and block.first.next <= floor
        if is_barred(block) or goes_back or (block.steps or [block.first])[-1].pc >= stop:
            return block.number
    return len(blocks)
