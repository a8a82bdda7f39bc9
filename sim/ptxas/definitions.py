"""Where the values of a function come from, as ptxas sees it.

An instruction is named by its pc, an index into `ReachingDefinitions.code`, since equal ones may stand at several.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from lanewise.ptx import flow
from lanewise.ptx.ir import Function, Immediate, Instruction, Operand, Register, Statement, Vector
from lanewise.specs.types import TYPES

ONES = {Immediate(0x3F800000, 32): False, Immediate(0xBF800000, 32): True}  # whether each is negative
ONES |= {Immediate(0x3FF << 52, 64): False, Immediate(0xBFF << 52, 64): True}


class Origin(NamedTuple):
    """The instruction that computed a value, which may since have been copied and negated."""

    pc: int
    register: Register
    negated: bool = False


class ReachingDefinitions:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.blocks = flow.blocks(function)
        self.code = [instruction for block in self.blocks for instruction in block.instructions]
        self.block_of = [number for number, block in enumerate(self.blocks) for _ in block.instructions]
        self.spans: list[range] = []
        for block in self.blocks:
            start = self.spans[-1].stop if self.spans else 0
            self.spans.append(range(start, start + len(block.instructions)))
        # The blocks that can run, each after those that lead to it other than round a loop.
        self.order = list(flow.Loop(flow.nest([block.successors for block in self.blocks])).blocks())
        self.predecessors: list[list[int]] = [[] for _ in self.blocks]
        for number in self.order:
            for successor in set(self.blocks[number].successors):
                self.predecessors[successor].append(number)
        self.writers: dict[str, list[int]] = {}
        for pc, instruction in enumerate(self.code):
            for register in flow.writes(instruction):
                self.writers.setdefault(register.name, []).append(pc)
        self._on_entry: dict[tuple[int, str], list[int]] = {}
        self._parameters = {parameter.name for parameter in function.parameters}
        self._fresh = 0

    @cached_property
    def pcs(self) -> list[int]:
        return [pc for number in self.order for pc in self.spans[number]]

    def definitions(self, pc: int, register: Register) -> list[int]:
        """The instructions whose result `register` may hold just before `pc`."""
        writers = self.writers.get(register.name, [])
        if len(writers) < 2 and register.name not in self._parameters:
            return writers
        number = self.block_of[pc]
        found, settled = self._last_writes(writers, self.spans[number].start, pc)
        return found if settled else found + self._definitions_on_entry(number, register)

    def _last_writes(self, writers: list[int], start: int, stop: int) -> tuple[list[int], bool]:
        """The writes in a range of code that reach its end, and whether one of them always happens."""
        found = []
        for index in reversed(range(bisect_left(writers, start), bisect_left(writers, stop))):
            found.append(writers[index])
            if self.code[writers[index]].guard is None:
                return found, True
        return found, False

    def _definitions_on_entry(self, number: int, register: Register) -> list[int]:
        key = number, register.name
        if key not in self._on_entry:
            found: list[int] = []
            waiting, seen = list(self.predecessors[number]), set()
            reaches_start = number == 0
            while waiting:
                if (block := waiting.pop()) not in seen:
                    seen.add(block)
                    span = self.spans[block]
                    writes, settled = self._last_writes(self.writers.get(register.name, []), span.start, span.stop)
                    found += writes
                    if not settled:
                        waiting += self.predecessors[block]
                        reaches_start |= block == 0
            # A parameter's own value counts as a definition that is no instruction: the last, empty block's pc.
            self._on_entry[key] = found + [len(self.code)] * (reaches_start and register.name in self._parameters)
        return self._on_entry[key]

    def definition(self, pc: int, operand: Operand) -> int | None:
        """The one unguarded instruction that `operand` comes from, if there is just one."""
        found = self.definitions(pc, operand) if isinstance(operand, Register) else []
        if len(found) == 1 and found[0] < len(self.code) and self.code[found[0]].guard is None:
            return found[0]
        return None

    def origin(self, pc: int, operand: Operand, negations: bool = False) -> Origin | None:
        """Follows an operand back through copies, and with `negations` through changes of sign too."""
        found, negated, seen = None, False, set()
        while (source := self.definition(pc, operand)) is not None and source not in seen:
            assert isinstance(operand, Register)
            seen.add(source)
            found = Origin(source, operand, negated)
            step = self._copied(source, operand) or (self._signed(source) if negations else None)
            if step is None:
                break
            pc, operand, flips = step
            negated ^= flips
        return found

    def _copied(self, pc: int, result: Register) -> tuple[int, Operand, bool] | None:
        instruction = self.code[pc]
        match instruction.opcode, instruction.operands:
            case "mov", (Register(), Register() as source):
                return pc, source, False
            case "cvt", (_, source) if instruction.modifiers in (("f32", "f32"), ("f64", "f64")):
                return pc, source, False
            case "selp", (_, source, other, _) if source == other:
                return pc, source, False
            case "mov", (Vector(parts), whole) if (packing := self.definition(pc, whole)) is not None:
                match self.code[packing]:
                    case Instruction("mov", _, (_, Vector(packed))) if len(packed) == len(parts):
                        return packing, packed[parts.index(result)], False
            case "mov", (_, Vector(parts)) if parts and (split := self.definition(pc, parts[0])) is not None:
                match self.code[split]:
                    case Instruction("mov", _, (Vector(pieces), whole)) if pieces == parts:
                        if all(self.definition(pc, part) == split for part in parts):
                            return split, whole, False
        return None

    def _signed(self, pc: int) -> tuple[int, Operand, bool] | None:
        instruction = self.code[pc]
        kind = TYPES.get(instruction.modifiers[-1]) if instruction.modifiers else None
        if kind is None or kind.kind != "float" or "sat" in instruction.modifiers:
            return None
        step = None
        match instruction.opcode, instruction.operands:
            case "neg", (_, source) if kind.name != "bf16x2":  # ptxas negates bf16x2 with an fma
                step = pc, source, True
            case "mul", (_, source, Immediate() as one) | (_, Immediate() as one, source) if one in ONES:
                step = pc, source, ONES[one]
        if step and "ftz" in instruction.modifiers:  # it flushes too, unless its operand was flushed already
            before = self.definition(pc, step[1])
            return step if before is not None and "ftz" in self.code[before].modifiers else None
        return step

    def is_overwritten(self, register: Register, start: int, stop: int) -> bool:
        """Whether `register` may change from just before `start` until just before `stop`."""
        if self.block_of[start] != self.block_of[stop] or start > stop:
            return True
        return any(start <= pc < stop for pc in self.writers.get(register.name, ()))

    def fresh(self, bits: int) -> Register:
        """A register that the function does not write."""
        while True:
            self._fresh += 1
            if (name := f"%ptxas${self._fresh}") not in self.writers:
                return Register(name, TYPES["pred" if bits == 1 else f"b{bits}"])

    def rewritten(self, changes: Mapping[int, Sequence[Instruction]]) -> Function:
        """The function with other instructions at some pcs."""
        body: list[Statement] = []
        pc = 0
        for statement in self.function.body or ():
            if isinstance(statement, Instruction):
                body += changes.get(pc, (statement,))
                pc += 1
            else:
                body.append(statement)
        return replace(self.function, body=tuple(body)) if changes else self.function


def is_plain(instruction: Instruction, sources: int, bits: int) -> bool:
    """Whether this is well-formed arithmetic of that width. Anything else is left for the engine to refuse."""
    operands, modifiers = instruction.operands, instruction.modifiers
    if len(operands) != 1 + sources or not isinstance(operands[0], Register) or len(set(modifiers)) < len(modifiers):
        return False
    return all(isinstance(o, Immediate) or (isinstance(o, Register) and o.type.bits == bits) for o in operands)
