"""Where the values of a function come from, as ptxas sees it.

An instruction is named by its pc, an index into `ReachingDefinitions.code`, since equal ones may stand at several.
What a register holds is a value, as in SSA form: a pc, or a merge of other values. Lists of all the instructions that
reach each place would grow with the square of a function's length.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, TypeVar

from lanewise.ptx import flow
from lanewise.ptx.ir import Function, Immediate, Instruction, Operand, Register, Statement, Vector
from lanewise.specs.types import TYPES

from .dominance import Dominance, NearestDominator

Fact = TypeVar("Fact")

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
        # Values above the pcs: a parameter's own, that of a register never written, and then the merges.
        self.passed, self._unwritten = len(self.code), len(self.code) + 1
        self._merges: dict[tuple[str, str, int], int] = {}  # by register, and "guard" with a pc or "join" with a block
        self._merged: list[tuple[str, str, int]] = []
        self._joins: dict[str, tuple[set[int], NearestDominator]] = {}
        self._origins: dict[tuple[int, Register, bool], Origin] = {}
        self._sources = self.fold(lambda pc: pc)
        self._parameters = {parameter.name for parameter in function.parameters}
        self._fresh = 0

    @cached_property
    def pcs(self) -> list[int]:
        return [pc for number in self.order for pc in self.spans[number]]

    @cached_property
    def _dominance(self) -> Dominance:
        return Dominance(self.order, self.predecessors)

    def value(self, pc: int, register: Register) -> int:
        """What `register` holds just before `pc`."""
        writers = self.writers.get(register.name, [])
        if len(writers) < 2 and register.name not in self._parameters:
            return writers[0] if writers else self._unwritten
        return self._value(register.name, self.block_of[pc], pc)

    def parts(self, value: int) -> list[int]:
        """The values that a merge may be. Any other value has none."""
        if value <= self._unwritten:
            return []
        name, kind, place = self._merged[value - self._unwritten - 1]
        if kind == "guard":
            return [place, self._value(name, self.block_of[place], place)]
        return [self._value(name, block, self.spans[block].stop) for block in self.predecessors[place]]

    def _value(self, name: str, block: int, stop: int) -> int:
        """What a register holds once a block has run up to `stop`."""
        writers = self.writers.get(name, [])
        while True:
            index = bisect_left(writers, stop) - 1
            if index >= 0 and (pc := writers[index]) >= self.spans[block].start:
                return self._merge(name, "guard", pc) if self.code[pc].guard else pc
            if block not in self._dominance.parent:  # it cannot run
                return self._unwritten
            joins, nearest = self._joins_of(name)
            if block in joins:
                return self._merge(name, "join", block)
            earlier = nearest(self._dominance.parent[block]) if block else None
            if earlier is None:
                return self.passed if name in self._parameters else self._unwritten
            block, stop = earlier, self.spans[earlier].stop

    def _joins_of(self, name: str) -> tuple[set[int], NearestDominator]:
        if name not in self._joins:
            dominance = self._dominance
            writing = {block for pc in self.writers.get(name, ()) if (block := self.block_of[pc]) in dominance.parent}
            joins = dominance.joins(writing)
            self._joins[name] = joins, NearestDominator(dominance, writing | joins)
        return self._joins[name]

    def _merge(self, name: str, kind: str, place: int) -> int:
        if (key := (name, kind, place)) not in self._merges:
            self._merged.append(key)
            self._merges[key] = self._unwritten + len(self._merged)
        return self._merges[key]

    def fold(
        self, fact: Callable[[int], Fact], keep: Callable[[set[Fact]], Iterable[Fact]] = lambda facts: islice(facts, 2)
    ) -> Callable[[int], frozenset[Fact]]:
        """A function from a value to the facts of the definitions that it may be, of which `keep` chooses a few.

        By default those are any two, which tells whether they all agree. Each merge is worked out once.
        """
        known: dict[int, frozenset[Fact]] = {self._unwritten: frozenset()}

        def facts_of(value: int) -> frozenset[Fact]:
            if value <= self.passed:
                return frozenset([fact(value)])
            if value not in known:
                parts: dict[int, list[int]] = {}

                def new_merges(merge: int) -> list[int]:
                    parts[merge] = self.parts(merge)
                    return [part for part in parts[merge] if part > self.passed and part not in known]

                flow.reachable([value], new_merges)
                for cycle in reversed(flow.components(parts, [value], parts)):
                    outside = {part for merge in cycle for part in parts[merge]}.difference(cycle)
                    facts = frozenset(keep({found for part in outside for found in facts_of(part)}))
                    known.update(dict.fromkeys(cycle, facts))
            return known[value]

        return facts_of

    def definition(self, pc: int, operand: Operand) -> int | None:
        """The one unguarded instruction that `operand` comes from, if there is just one."""
        found = [*self._sources(self.value(pc, operand))] if isinstance(operand, Register) else []
        if len(found) == 1 and found[0] < len(self.code) and self.code[found[0]].guard is None:
            return found[0]
        return None

    def origin(self, pc: int, operand: Operand, negations: bool = False) -> Origin | None:
        """Follows an operand back through copies, and with `negations` through changes of sign too."""
        found: Origin | None = None
        copies: dict[tuple[int, Register, bool], bool] = {}  # whether each changes the sign
        while (source := self.definition(pc, operand)) is not None:
            assert isinstance(operand, Register)
            key = source, operand, negations
            if (found := self._origins.get(key)) or key in copies:
                break
            step = self._copied(source, operand) or (self._signed(source) if negations else None)
            copies[key] = bool(step and step[2])
            if step is None:
                break
            pc, operand, _ = step
        for key, flips in reversed(copies.items()):
            found = self._origins[key] = found._replace(negated=found.negated ^ flips) if found else Origin(*key[:2])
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
            case "mul", (_, source, Immediate() as one) | (_, Immediate() as one, source) if (
                one in ONES and one.float_bits >= kind.bits
            ):
                step = pc, source, ONES[one]
        if step and "ftz" in instruction.modifiers:  # it flushes too, unless its operand was flushed already
            before = self.definition(pc, step[1])
            return step if before is not None and "ftz" in self.code[before].modifiers else None
        return step

    def is_overwritten(self, register: Register, start: int, stop: int) -> bool:
        """Whether `register` may change from just before `start` until just before `stop`."""
        if self.block_of[start] != self.block_of[stop] or start > stop:
            return True
        writers = self.writers.get(register.name, [])
        return bisect_left(writers, start) < bisect_left(writers, stop)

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
