"""Whether the threads that come to a block together have one value in a register, read from the finished code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import and_

import numpy as np

from lanewise.ptx import ir
from lanewise.ptx.flow import ends_block, leaves, reachable, reads, writes
from lanewise.specs.architectures import WARP_SIZE

from .builder import Block, Builder

# The result of each follows from its operands alone.
_FUNCTIONS = {
    *("mov", "cvt", "cvta", "mapa", "setp", "selp", "testp", "add", "sub", "mul", "mad", "fma", "div", "rem", "abs"),
    *("neg", "min", "max", "copysign", "and", "or", "xor", "not", "lop3", "shl", "shr", "shf", "bfe", "bfi", "prmt"),
    *("popc", "clz", "brev", "sqrt", "rsqrt", "rcp", "ex2", "lg2", "sin", "cos", "tanh"),
}
_PLAIN_SPACES = frozenset(("param", "global", "shared", "shared::cta", "shared::cluster"))
_RACING = frozenset(("volatile", "relaxed", "acquire", "mmio"))
_OF_THE_CTA = "%ctaid", "%nctaid", "%ntid", "%cluster", "%nclusterid"
_MAX_DEPTH = 50  # of moves that are followed to a value by thread

_Need = ir.Register | int | None  # a value, the taking of a run, or what may differ


@dataclass(eq=False)
class _Run:
    """Straight-line code: a block, or a part of one that has labels and branches of its own."""

    block: Block
    last: ir.Instruction | None = None
    following: list[int] = field(default_factory=list)
    preceding: list[int] = field(default_factory=list)


class Flow:
    """The kernel as a graph, and the instructions that write each register."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.runs: list[_Run] = []
        self.places: dict[str, int] = {}  # the run at each label
        self.writers: dict[ir.Register, list[tuple[int, ir.Instruction]]] = defaultdict(list)
        self._tables: dict[ir.Register, np.ndarray | None] = {}
        for block in builder.blocks:
            for statement in (ir.Label(block.label.name), *block.statements, *block.exit):
                if isinstance(statement, ir.Label):
                    self.places[statement.name] = len(self.runs)
                    self.runs.append(_Run(block))
                elif isinstance(statement, ir.Instruction):
                    for register in writes(statement):
                        self.writers[register].append((len(self.runs) - 1, statement))
                    if ends_block(statement):
                        self.runs[-1].last = statement
                        self.runs.append(_Run(block))
        for number, run in enumerate(self.runs):
            if (run.last is None or run.last.guard) and number + 1 < len(self.runs):
                run.following.append(number + 1)
            if run.last and run.last.opcode == "bra":
                run.following.append(self.places[run.last.operands[0].name])  # type: ignore[union-attr]
        for number in reachable([0], lambda number: self.runs[number].following):
            for other in self.runs[number].following:
                self.runs[other].preceding.append(number)

    def split(self, register: ir.Register, depth: int = 0) -> tuple[np.ndarray, list[ir.Register]]:
        """A register as a sum: the part that follows from the thread's id, in each thread, and the other terms."""
        total = self.builder.sums.get(register)
        known, others = self._everywhere(total.constant if total is not None else 0), []
        for term, coefficient in [(register, 1)] if total is None else [(a.register, c) for a, c in total.terms]:
            if (table := self._table(term, depth)) is None:
                others.append(term)
            else:
                known = known + table * self._everywhere(coefficient)
        return known & np.uint64((1 << register.type.bits) - 1), others

    def _everywhere(self, value: int) -> np.ndarray:
        return np.full(self.builder.threads, value % (1 << 64), np.uint64)

    def _table(self, register: ir.Register, depth: int) -> np.ndarray | None:
        if register in self.builder.lanes:
            return self.builder.lanes[register].astype(np.uint64)
        if register not in self._tables:
            self._tables[register] = None  # for a register that depends on itself
            self._tables[register] = self._moved(register, depth + 1) if depth < _MAX_DEPTH else None
        return self._tables[register]

    def _moved(self, register: ir.Register, depth: int) -> np.ndarray | None:
        """Its value in each thread, if each can reach only one of its writers, and that moves a known value."""
        table, taken = self._everywhere(0), np.zeros(self.builder.threads, bool)
        for number, step in self.writers[register]:
            active, source = self.runs[number].block.active, step.operands[-1]
            if step.opcode != "mov" or step.guard or step.operands[0] != register or (taken & active).any():
                return None
            if isinstance(source, ir.Immediate):
                moved = self._everywhere(source.value)
            elif isinstance(source, ir.Register) and not (parts := self.split(source, depth))[1]:
                moved = parts[0]
            else:
                return None
            table, taken = np.where(active, moved, table), taken | active
        return table if taken.any() else None


class Meeting:
    """The threads of each scope of this size, when they come to a block."""

    def __init__(self, flow: Flow, block: Block, threads: int) -> None:
        self.flow, self.place = flow, flow.places[block.label.name]
        present = np.flatnonzero(block.active)
        self.groups = [present[present // threads == scope] for scope in np.unique(present // threads)]
        warps = [len(np.unique(group // WARP_SIZE)) for group in self.groups]
        self.in_one_warp = max(warps) == 1
        self.are_whole_warps = len(present) == sum(warps) * WARP_SIZE

    def differs(self, register: ir.Register) -> bool:
        """True only if it certainly does."""
        known, others = self.flow.split(register)
        return self._varies(known) and all(map(self.agrees, others))

    def agrees(self, register: ir.Register) -> bool:
        """True only if it certainly does, given that threads which load from one address read one value."""
        roots: list[_Need] = [register]
        return None not in reachable(roots, self._needs)

    def _varies(self, table: np.ndarray) -> bool:
        return any((table[group] != table[group[0]]).any() for group in self.groups)

    def _needs(self, node: _Need) -> Iterator[_Need]:
        """What has to be the same in all threads for a register to be, or for them all to take a run."""
        if isinstance(node, int):
            for branch in self._deciding[node] if node else ():
                yield branch
                yield from reads(self.flow.runs[branch].last)  # type: ignore[arg-type]
        elif node is not None:
            known, others = self.flow.split(node)
            if self._varies(known) or not self.flow.writers[node]:
                yield None
            elif others != [node]:
                yield from others
            else:
                for number, step in self.flow.writers[node]:
                    yield from (number, *self._inputs(step))

    def _inputs(self, step: ir.Instruction) -> Iterator[ir.Register | None]:
        operands, modifiers = step.operands[1:], set(step.modifiers)
        if step.opcode == "vote" and self.in_one_warp:
            operands = operands[1:]
        elif step.opcode == "shfl" and self.are_whole_warps and isinstance(step.operands[0], ir.Register):
            is_broadcast = "idx" in modifiers and operands[2] == ir.Immediate(WARP_SIZE - 1) and self.in_one_warp
            operands = operands[1:] if is_broadcast else (operands[0], *operands[3:])
        elif step.opcode not in _FUNCTIONS and (
            step.opcode != "ld" or modifiers & _RACING or not modifiers & _PLAIN_SPACES
        ):
            yield None
        for leaf in (leaf for operand in (step.guard, *operands) for leaf in leaves(operand)):
            if isinstance(leaf, ir.Register):
                yield leaf
            elif isinstance(leaf, ir.Special) and not leaf.name.startswith(_OF_THE_CTA):
                yield None

    @cached_property
    def _deciding(self) -> dict[int, list[int]]:
        """For each run, the branches that decide whether a thread takes it on its way here: its control dependences.

        Paths that never come here are left out, so a thread that returns or traps parts no others.
        """
        runs = self.flow.runs
        leading = reachable([self.place], lambda number: runs[number].preceding)
        onward = {n: [other for other in runs[n].following if other in leading] for n in leading if n != self.place}
        certain = dict.fromkeys(onward, -1) | {self.place: 1 << self.place}  # the runs on every path from each, as bits
        before = None
        while certain != before:
            before = dict(certain)
            for number, others in onward.items():
                certain[number] = reduce(and_, (certain[other] for other in others)) | 1 << number
        deciding: dict[int, list[int]] = defaultdict(list)
        for number, others in onward.items():
            decided = certain[others[0]] ^ certain[others[-1]]
            while decided:
                deciding[run := decided.bit_length() - 1].append(number)
                decided ^= 1 << run
        return deciding
