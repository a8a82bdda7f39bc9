"""Orders a function's steps so that control only moves forwards, except at the latch that closes each loop.

Always running the lanes at the lowest step then brings divergent lanes together again where their paths join.
"""

from __future__ import annotations

from collections.abc import Callable

from lanewise.ptx import flow, ir
from lanewise.sim.isa.effects import Control

from .steps import Routine, Step

_JUMP = ir.Instruction("bra", operands=(ir.Symbol(""),))

Latches = dict[int, Step | None]  # by the head of each enclosing loop


def lay_out(routine: Routine, first: int, decode: Callable[[ir.Instruction, int], Step]) -> None:
    """Gives a routine its steps, which start at the pc `first`."""
    blocks, steps = flow.blocks(routine.function), routine.steps
    blocks[-1].instructions.append(ir.Instruction("ret"))
    starts: dict[int, int] = {}
    endings: list[tuple[Step, flow.BasicBlock, Latches]] = []

    def add_filler(control: Control, near: ir.Instruction) -> Step:
        steps.append(decode(_JUMP, first + len(steps)))
        steps[-1].instruction, steps[-1].control = near, control
        return steps[-1]

    def add_loop(loop: flow.Loop, latches: Latches) -> None:
        inner = len(endings)
        add_all(loop.body, {**latches, loop.head: None})
        latch = add_filler(Control.LATCH, steps[starts[loop.head] - first].instruction)
        latch.next = starts[loop.head]
        for _, _, enclosing in endings[inner:]:
            enclosing[loop.head] = latch

    def add_all(items: list[int | flow.Loop], latches: Latches) -> None:
        for item in items:
            if isinstance(item, flow.Loop):
                add_loop(item, latches)
                continue
            starts[item] = first + len(steps)
            for instruction in blocks[item].instructions:
                steps.append(decode(instruction, first + len(steps)))
            if not blocks[item].instructions:
                add_filler(Control.JUMP, next(block for block in blocks[item:] if block.instructions).instructions[0])
            endings.append((steps[-1], blocks[item], dict(latches)))

    add_all(flow.nest([block.successors for block in blocks]), {})
    for step, block, latches in endings:
        pcs = {b: latch.pc if (latch := latches.get(b)) else starts[b] for b in block.successors}
        step.next = step.pc if block.following is None else pcs[block.following]
        step.targets = [pcs[b] for b in block.targets] if block.instructions else [step.next]
    for step, _, _ in reversed(endings):
        # Lanes that branch straight to the end leave at once, and so do not hold up a barrier.
        end = steps[step.targets[0] - first] if step.control is Control.JUMP else None
        if end and end.control is Control.EXIT and end.guard is None:
            step.control = Control.EXIT
