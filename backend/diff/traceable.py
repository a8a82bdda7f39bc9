"""Which instructions a trace records."""

from __future__ import annotations

from collections.abc import Iterator

from lanewise.ptx import flow
from lanewise.ptx.calls import in_reach
from lanewise.ptx.ir import Function, Immediate, Instruction, Module, Special, Symbol
from lanewise.sim.engine.specials import UNREPEATABLE
from lanewise.sim.isa.decoded import Code, Decoded
from lanewise.sim.isa.effects import Control, Depends


def is_comparable(decoded: Decoded) -> bool:
    """Whether it has a result, and one that does not differ between machines by design."""
    written = (register for role in decoded.form.results if role.mark != "%" for register in decoded.registers(role))
    if not any(written) or decoded.depends is Depends.MACHINE:
        return False
    leaves = (leaf for operand in decoded.instruction.operands for leaf in flow.leaves(operand))
    return decoded.depends in (Depends.MEMORY, Depends.SCHEDULE) or not any(
        isinstance(leaf, Symbol) or (isinstance(leaf, Special) and leaf.name in UNREPEATABLE) for leaf in leaves
    )


def waiting_instructions(module: Module, code: Code) -> set[int]:
    """The `id` of each instruction in a loop that waits for another thread, or in a function that such a loop calls.

    These turn any number of times, and the simulator knows that they are waiting only if they change nothing.
    """
    waiting: list[Instruction] = []
    for function in module.functions:
        blocks = flow.blocks(function)
        for loop in _loops(flow.nest([block.successors for block in blocks])):
            own = [code.get(id(i)) for item in loop.body if isinstance(item, int) for i in blocks[item].instructions]
            if _waits(module, function, code, loop, blocks, [decoded for decoded in own if decoded]):
                inside = [instruction for number in loop.blocks() for instruction in blocks[number].instructions]
                waiting += (*inside, *_called(module, function, code, inside))
    return set(map(id, waiting))


def _polls(decoded: Decoded) -> bool:
    """Taking a ticket from a counter is progress; adding zero is a way to read."""
    amount = decoded.operands["b"] if decoded.effects.update == "count" else Immediate(0)
    return decoded.effects.polls and isinstance(amount, Immediate) and amount.value == 0


def _called(module: Module, function: Function, code: Code, instructions: list[Instruction]) -> list[Instruction]:
    calls = (i for i in instructions if id(i) in code and code[id(i)].effects.control is Control.CALL)
    return [instruction for callee in in_reach(module, function, calls)[0] for instruction in callee.instructions]


def _loops(items: list[int | flow.Loop]) -> Iterator[flow.Loop]:
    for item in items:
        if isinstance(item, flow.Loop):
            yield item
            yield from _loops(item.body)


def _waits(
    module: Module, function: Function, code: Code, loop: flow.Loop, blocks: list[flow.BasicBlock], own: list[Decoded]
) -> bool:
    """Whether a way out of the loop depends on a poll among its `own` instructions, rather than in a loop inside it."""
    called = _called(module, function, code, [decoded.instruction for decoded in own])
    if any(_polls(code[id(instruction)]) for instruction in called if id(instruction) in code):
        return True
    polled = flow.reachable(
        (register for decoded in own if _polls(decoded) for register in flow.writes(decoded.instruction)),
        lambda register: (r for d in own if register in flow.reads(d.instruction) for r in flow.writes(d.instruction)),
    )
    inside = set(loop.blocks())
    exits = (blocks[number].instructions[-1:] for number in inside if not inside.issuperset(blocks[number].successors))
    return any(register in polled for ending in exits for last in ending for register in flow.reads(last))
