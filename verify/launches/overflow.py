"""Indices that overflow 32 bits on their way to an address.

A register's term is not cut to its width until an instruction reads it as a number. So the term is the value that the
program meant, and the index has wrapped wherever that number differs from it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from lanewise.ptx.ir import Instruction, Register
from lanewise.ptx.kernel import Kernel
from lanewise.specs.types import TYPES, ElementType
from lanewise.verify.semantics import Read, as_type
from lanewise.verify.terms.evaluation import Point, evaluate, evaluate_all
from lanewise.verify.terms.terms import Term, Value, factors, parts, total, walk

BITS = 32
_MULTIPLY = ("mul", "mad", "shl")


@dataclass(frozen=True)
class _Result:
    instruction: Instruction
    value: Value
    sources: tuple[Value, ...]  # those in registers
    reached: Value


@dataclass(frozen=True)
class Cut:
    """An instruction has read `meant` as a number of this type, and got `number`."""

    meant: Value
    number: Value
    type: ElementType
    widens: bool

    def scale_in(self, address: Value) -> Value:
        """How far the address moves for each step of the number; 0 unless it is a plain multiple of it."""
        pairs, own = parts(self.number)[1], _monomials(self.meant)
        if not self.widens or not pairs:
            return 0
        coefficient, mark = max(pairs, key=lambda pair: (pair[1] not in own, pair[0] * pair[1].high))
        return total(
            (c // coefficient, math.prod(factor for factor in factors(monomial) if factor not in factors(mark)))
            for c, monomial in parts(address)[1]
            if set(factors(mark)) <= set(factors(monomial)) and c % coefficient == 0
        )


def _monomials(value: Value) -> set[Term]:
    return {monomial for _, monomial in parts(value)[1]}


def _factors(value: Value) -> set[Term]:
    return {factor for monomial in _monomials(value) for factor in factors(monomial)}


@dataclass
class NarrowArithmetic:
    """What a walk has computed in 32 bits, in order, and where it has read that as a number."""

    results: list[_Result] = field(default_factory=list)
    cuts: dict[Cut, None] = field(default_factory=dict)

    def note(self, instruction: Instruction, read: Read, written: Mapping[Register, Value], reached: Value) -> None:
        types = [TYPES[name] for name in instruction.modifiers if name in TYPES]
        if not written or not types or types[-1].bits != BITS:
            return
        opcode, widens = instruction.opcode, "wide" in instruction.modifiers or types[0].bits > BITS
        operands = instruction.operands[1 : 3 if widens else None]
        if widens or opcode in ("shr", "div", "rem", "min", "max"):
            for meant in (read(operand) for operand in operands if isinstance(operand, Register)):
                if (number := as_type(meant, types[-1])) != meant:
                    self.cuts[Cut(meant, number, types[-1], widens)] = None
        elif opcode in ("add", "sub", "or", *_MULTIPLY):
            sources = tuple(read(operand) for operand in operands if isinstance(operand, Register))
            self.results += [_Result(instruction, value, sources, reached) for value in written.values()]

    def feeding(self, address: Value) -> Iterator[Cut]:
        inside = set(walk(address))
        return (cut for cut in self.cuts if _factors(cut.number) and _factors(cut.number) <= inside)

    def explain(self, kernel: Kernel, cut: Cut, point: Point, iterations: set[Term]) -> str | None:
        """Which instruction overflowed at this point, and the cure. None if the number is what was meant."""
        meant, number = evaluate_all([cut.meant, cut.number], point)
        if meant == number or not (cut.widens or number < 0):  # a hash may wrap on purpose
            return None
        inside = set(walk(cut.meant))
        steps = [r for r in self.results if _factors(r.value) <= inside and evaluate(r.reached, point)]

        def fits(value: Value) -> bool:
            return bool(as_type(at := evaluate(value, point), cut.type) == at)

        beyond = [r for r in steps if not fits(r.value) and 0 < evaluate(r.value, point) * meant <= 2 * meant**2]
        # A counter that overflowed in an earlier iteration is too large already when it is next added to.
        first = [r for r in beyond if all(map(fits, r.sources))] or [
            r for r in beyond if _factors(r.value) & iterations
        ]
        if not first:
            return None
        culprit = first[0]
        kind = "signed" if cut.type.kind == "signed" else "unsigned"
        story = f"{kind} overflow: the index {meant} does not fit in {BITS} bits, and wraps to {number}"
        if meant < 0 and kind == "unsigned":
            return f"{story}\nit goes below zero at {kernel.describe(culprit.instruction)}"
        if culprit.instruction.opcode in _MULTIPLY:
            return f"{story}\nwiden this multiplication to 64 bits: {kernel.describe(culprit.instruction)}"
        story += f"\nwiden this sum to 64 bits: {kernel.describe(culprit.instruction)}"
        products = [r for r in steps if r.instruction.opcode in _MULTIPLY and isinstance(r.value, Term)]
        # One that is a small part of the sum is not to blame.
        if products := [r for r in products if 4 * abs(evaluate(r.value, point)) >= abs(meant)]:
            largest = max(products, key=lambda result: abs(evaluate(result.value, point)))
            story += f"\nand the multiplication that feeds it: {kernel.describe(largest.instruction)}"
        return story
