"""Which instructions a trace records, and what a difference in each one's result can mean."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto

from lanewise.ptx import flow
from lanewise.ptx.ir import Function, Instruction, Module, Special, Symbol
from lanewise.sim.engine.specials import UNREPEATABLE


class Depends(Enum):
    """What an instruction's result is a function of."""

    LANE = auto()  # its own operands
    WARP = auto()  # the operands of every lane in its warp
    MEMORY = auto()  # what was stored earlier
    SCHEDULE = auto()  # the order in which threads ran


_ACROSS_WARP = {"shfl", "vote", "match", "redux", "mma", "wmma", "wgmma", "movmatrix"}
_FROM_MEMORY = {"ld", "ldu", "ldmatrix", "bar", "barrier"}
_BY_SCHEDULE = {"atom", "activemask", "elect"}
# Addresses, and handles whose bits the ISA does not define.
_OPAQUE = {"cvta", "mapa", "getctarank", "isspacep", "alloca", "stacksave", "createpolicy", "mbarrier", "call"}
_STRONG = {"volatile", "relaxed", "acquire", "mmio"}


def dependence(instruction: Instruction) -> Depends | None:
    """None if it has no result, or one that differs between machines by design."""
    opcode, modifiers = instruction.opcode, instruction.modifiers
    if not flow.writes(instruction) or opcode in _OPAQUE or any(word.startswith("param") for word in modifiers):
        return None
    if opcode in _BY_SCHEDULE or _is_strong_load(instruction):
        return Depends.SCHEDULE
    if opcode in _FROM_MEMORY or (opcode == "wmma" and "load" in modifiers):
        return Depends.MEMORY
    for operand in instruction.operands:
        for leaf in flow.leaves(operand):
            if isinstance(leaf, Symbol) or (isinstance(leaf, Special) and leaf.name in UNREPEATABLE):
                return None
    return Depends.WARP if opcode in _ACROSS_WARP else Depends.LANE


def instructions(function: Function) -> Iterator[Instruction]:
    return (statement for statement in function.body or () if isinstance(statement, Instruction))


def waiting_instructions(module: Module) -> set[int]:
    """The `id` of each instruction in a loop that waits for another thread, or in a function that such a loop calls.

    These turn any number of times, and the simulator knows that they are waiting only if they change nothing.
    """
    functions = {function.name: function for function in module.functions if function.body}
    callees = {name: _reachable(functions, [*instructions(function)]) for name, function in functions.items()}
    direct = {name for name, function in functions.items() if any(map(_polls, instructions(function)))}
    polling = {name for name in functions if name in direct or direct & callees[name]}
    waiting: list[Instruction] = []
    for function in functions.values():
        blocks = flow.blocks(function)
        for loop in _loops(flow.nest([block.successors for block in blocks])):
            if _waits(loop, blocks, polling):
                waiting += (instruction for place in loop.blocks() for instruction in blocks[place].instructions)
    waiting += [i for name in _reachable(functions, waiting) for i in instructions(functions[name])]
    return set(map(id, waiting))


def _is_strong_load(instruction: Instruction) -> bool:
    return instruction.opcode == "ld" and not _STRONG.isdisjoint(instruction.modifiers)


def _polls(instruction: Instruction) -> bool:
    if instruction.opcode == "atom":
        # Taking a ticket from a counter is progress; adding zero is a way to read.
        counts = not {"add", "inc", "dec"}.isdisjoint(instruction.modifiers)
        return not counts or getattr(instruction.operands[-1], "value", None) == 0
    return _is_strong_load(instruction) or not {"try_wait", "test_wait"}.isdisjoint(instruction.modifiers)


def _called(instruction: Instruction) -> list[str]:
    return [o.name for o in instruction.operands if isinstance(o, Symbol)] if instruction.opcode == "call" else []


def _reachable(functions: dict[str, Function], start: list[Instruction]) -> set[str]:
    found: set[str] = set()
    pending = list(start)
    while pending:
        for name in _called(pending.pop()):
            if name in functions and name not in found:
                found.add(name)
                pending += instructions(functions[name])
    return found


def _loops(items: list[int | flow.Loop]) -> Iterator[flow.Loop]:
    for item in items:
        if isinstance(item, flow.Loop):
            yield item
            yield from _loops(item.body)


def _waits(loop: flow.Loop, blocks: list[flow.BasicBlock], polling: set[str]) -> bool:
    """Whether a way out of the loop depends on a poll in the loop itself, rather than in one inside it."""
    own = [i for item in loop.body if isinstance(item, int) for i in blocks[item].instructions]
    if any(polling.intersection(_called(instruction)) for instruction in own):
        return True
    polled = {register for instruction in own if _polls(instruction) for register in flow.writes(instruction)}
    size = 0
    while len(polled) > size:
        size = len(polled)
        for instruction in own:
            if not polled.isdisjoint(flow.reads(instruction)):
                polled.update(flow.writes(instruction))
    inside = set(loop.blocks())
    exits = (blocks[place].instructions[-1:] for place in inside if not inside.issuperset(blocks[place].successors))
    return any(not polled.isdisjoint(flow.reads(last)) for ending in exits for last in ending)
