"""Control flow: what each instruction reads and writes, blocks and loops."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from lanewise.specs.errors import InputError

from .ir import (
    Address,
    Arguments,
    Function,
    Instruction,
    Label,
    Not,
    Operand,
    Pair,
    Part,
    Register,
    Symbol,
    Targets,
    Vector,
)

Node = TypeVar("Node", bound=Hashable)

MAX_LOOP_DEPTH = 100

_NO_RESULT = {"bar", "barrier", "bra", "brx", "nanosleep", "pmevent", "setmaxnreg", "stackrestore"}
_ENDS_BLOCK = {"bra", "brx", "ret", "exit", "trap"}


def leaves(operand: Operand | None) -> Iterator[Operand]:
    """The registers, symbols and constants inside an operand."""
    match operand:
        case Vector(items) | Arguments(items):
            for item in items:
                yield from leaves(item)
        case Pair(first, second):
            yield from (*leaves(first), second)
        case Address(base, _, extra):
            for part in (base, *extra):
                yield from leaves(part)
        case Not(register) | Part(register):
            yield register
        case _ if operand is not None:
            yield operand


def reachable(roots: Iterable[Node], edges: Callable[[Node], Iterable[Node]]) -> dict[Node, None]:
    """The roots and all that they lead to, as an ordered set. From uses to definitions, this is a backward slice."""
    found = dict.fromkeys(roots)
    waiting = list(found)
    for node in waiting:
        for other in edges(node):
            if other not in found:
                found[other] = None
                waiting.append(other)
    return found


def has_result(instruction: Instruction) -> bool:
    """Whether the first operand is written."""
    operands = instruction.operands
    if not operands or isinstance(operands[0], Address):
        return False
    if instruction.opcode == "call":
        return isinstance(operands[0], Arguments)
    if instruction.opcode == "tcgen05":
        return "ld" in instruction.modifiers
    return instruction.opcode not in _NO_RESULT or "red" in instruction.modifiers


def ends_block(instruction: Instruction) -> bool:
    return instruction.opcode in _ENDS_BLOCK


def writes(instruction: Instruction) -> list[Register]:
    written = leaves(instruction.operands[0]) if has_result(instruction) else ()
    return [leaf for leaf in written if isinstance(leaf, Register)]


def reads(instruction: Instruction) -> list[Register]:
    """The registers read, the guard among them."""
    skip = has_result(instruction) and instruction.opcode != "wgmma"  # its accumulators are updated in place
    operands = (instruction.guard, *instruction.operands[skip:])
    return [leaf for operand in operands for leaf in leaves(operand) if isinstance(leaf, Register)]


@dataclass
class BasicBlock:
    """Instructions that run one after another. Other blocks are named by their place in the function's list."""

    instructions: list[Instruction]
    targets: tuple[int, ...] = ()  # where a final bra or brx leads
    following: int | None = None  # where control falls to

    @property
    def successors(self) -> tuple[int, ...]:
        return self.targets if self.following is None else (self.following, *self.targets)


def blocks(function: Function) -> list[BasicBlock]:
    """The basic blocks in written order. The first is the entry; the last is empty and stands for the end."""
    found, places, tables = [BasicBlock([])], {}, {}
    for statement in function.body or ():
        if isinstance(statement, Label):
            if found[-1].instructions or len(found) == 1:
                found.append(BasicBlock([]))
            places[statement.name] = len(found) - 1
        elif isinstance(statement, Targets):
            tables[statement.name] = statement.names
        elif isinstance(statement, Instruction):
            found[-1].instructions.append(statement)
            if ends_block(statement):
                found.append(BasicBlock([]))
    if found[-1].instructions:
        found.append(BasicBlock([]))
    for place, block in enumerate(found[:-1]):
        last = block.instructions[-1] if block.instructions else None
        if last is None or last.guard or not ends_block(last):
            block.following = place + 1
        if last and last.opcode in ("bra", "brx"):
            name = last.operands[-1].name if last.operands and isinstance(last.operands[-1], Symbol) else ""
            names = tables.get(name, ()) if last.opcode == "brx" else (name,)
            if not names or not all(label in places for label in names):
                raise InputError(f"PTX line {last.line}: {last.spelling} does not name a label of {function.name}")
            block.targets = tuple(places[label] for label in names)
    return found


@dataclass
class Loop:
    """A cycle of blocks. `body` starts with the head, and every edge that goes backwards in it leads there."""

    body: list[int | Loop]

    @property
    def head(self) -> int:
        assert isinstance(self.body[0], int)
        return self.body[0]

    def blocks(self) -> Iterator[int]:
        for item in self.body:
            yield from item.blocks() if isinstance(item, Loop) else (item,)


def nest(successors: Sequence[Sequence[int]]) -> list[int | Loop]:
    """The blocks that block 0 reaches, each after those that lead to it, with cycles gathered into loops.

    This is Bourdoncle's weak topological order (1993), so it holds for irreducible graphs too.
    """

    def arrange(roots: Sequence[int], allowed: set[int], depth: int) -> list[int | Loop]:
        if depth > MAX_LOOP_DEPTH:
            raise InputError(f"loops are nested more than {MAX_LOOP_DEPTH} deep")
        order: list[int | Loop] = []
        for head, *rest in components(successors, roots, allowed):
            is_loop = rest or head in successors[head]
            order.append(Loop([head, *arrange(successors[head], set(rest), depth + 1)]) if is_loop else head)
        return order

    return arrange([0], set(range(len(successors))), 0)


def components(
    successors: Sequence[Sequence[int]] | Mapping[int, Sequence[int]], roots: Sequence[int], allowed: Container[int]
) -> list[list[int]]:
    """Tarjan's strongly connected components in topological order, each led by the block that enters it."""
    number: dict[int, int] = {}
    low: dict[int, int] = {}
    open_blocks: list[int] = []
    found: list[list[int]] = []
    # Later blocks are visited first, so that blocks which may go in either order keep their written one.
    path = [(-1, iter(sorted(roots, reverse=True)))]
    while path:
        block, onward = path[-1]
        after = next((b for b in onward if b in allowed), None)
        if after is None:
            path.pop()
            if block >= 0 and low[block] == number[block]:
                found.append(open_blocks[number[block] :])
                del open_blocks[number[block] :]
                for member in found[-1]:
                    del low[member]
            elif block >= 0:
                low[path[-1][0]] = min(low[path[-1][0]], low[block])
        elif after not in number:
            number[after] = low[after] = len(open_blocks)
            open_blocks.append(after)
            path.append((after, iter(sorted(successors[after], reverse=True))))
        elif after in low:
            low[block] = min(low[block], number[after])
    return found[::-1]
