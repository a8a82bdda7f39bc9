"""Writes terms as PTX integer instructions, each at most once."""

from __future__ import annotations

import math
from collections import defaultdict

from lanewise.ptx.ir import Immediate, Instruction, Not, Operand, Register, Special, Symbol
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.types import TYPES, is_power_of_two
from lanewise.verify.copies.claim import CopyClaim
from lanewise.verify.terms.terms import Term, Value, bounds, factors, parts, signed, total, unknowns, within

Pairs = list[tuple[int, Term]]


def fits(value: Value, bits: int = 32) -> bool:
    return within(value, -(1 << bits - 1), (1 << bits - 1) - 1)


class TermWriter:
    def __init__(self, claim: CopyClaim) -> None:
        self.claim = claim
        self.code: list[Instruction] = []
        self._registers = 0
        self._written: dict[tuple[str, tuple[Operand, ...]], Register] = {}
        self._values: dict[tuple[Term, int], Operand] = {}
        # An input operand holds its unknown times that unknown's scale.
        self._inputs = {term: operand for operand, value in claim.inputs for term in unknowns(value)}
        self._fixed = {claim.thread, *(term for term, operand in self._inputs.items() if isinstance(operand, Symbol))}

    def register(self, type: str) -> Register:
        self._registers += 1
        return Register(f"%t{self._registers}", TYPES[type])

    def append(self, spelling: str, *operands: Operand, guard: Register | Not | None = None) -> None:
        self.code.append(Instruction.of(spelling, *operands, guard=guard))

    def compute(self, spelling: str, type: str, *sources: Operand | int) -> Register:
        operands = tuple(Immediate(source) if isinstance(source, int) else source for source in sources)
        if (spelling, operands) not in self._written:
            result = self._written[spelling, operands] = self.register(type)
            self.append(spelling, result, *operands)
        return self._written[spelling, operands]

    def value(self, value: Value, bits: int) -> Operand:
        """An operand with the value's low 32 or 64 bits."""
        if not isinstance(value, Term):
            return Immediate(int(signed(value, bits)))  # type: ignore[arg-type]
        if (value, bits) not in self._values:
            self._values[value, bits] = self._term(value, bits)
        return self._values[value, bits]

    def _term(self, term: Term, bits: int) -> Operand:
        type, operator = f"b{bits}", term.operator
        constant, pairs = parts(term)
        if not constant and len(pairs) == 1 and pairs[0][1] in self._inputs and pairs[0][0] == pairs[0][1].operands[1]:
            return self._input(pairs[0][1], bits)
        if bits == 64 and fits(term):
            return self.compute("cvt.s64.s32", type, self.value(term, 32))
        if term is self.claim.thread:
            return self._thread()
        if operator == "unknown":
            return self._divide("div", term * term.operands[1], term.operands[1], bits)
        if operator == "sum":
            return self.add(None, term, bits)
        if operator == "product":
            return self._multiply(term.operands[0], math.prod(term.operands[1:]), None, bits)
        if operator in ("div", "mod"):
            return self._divide(operator, term.operands[0], term.operands[1], bits)
        if operator in ("and", "or", "xor"):
            return self.compute(f"{operator}.{type}", type, *(self.value(operand, bits) for operand in term.operands))
        condition, a, b = term.operands if operator == "choose" else (term, 1, 0)
        return self.compute(f"selp.{type}", type, self.value(a, bits), self.value(b, bits), self._predicate(condition))

    def _input(self, term: Term, bits: int) -> Operand:
        operand = self._inputs[term]
        if not isinstance(operand, Register):
            return self.compute(f"mov.u{bits}", f"b{bits}", operand)
        if operand.type.bits == bits:
            return operand
        kind = "s" if term.low < 0 else "u"
        return self.compute(f"cvt.{kind}{bits}.{kind}{operand.type.bits}", f"b{bits}", operand)

    def _thread(self) -> Operand:
        threads, block = self.claim.threads, self.claim.block
        if threads == WARP_SIZE:
            return self.compute("mov.u32", "b32", Special("%laneid"))
        linear = None
        for axis, extent in reversed(list(zip("xyz", block, strict=True))):
            if extent > 1 or (axis == "x" and linear is None):
                id = self.compute("mov.u32", "b32", Special(f"%tid.{axis}"))
                linear = id if linear is None else self.compute("mad.lo.s32", "b32", linear, extent, id)
        assert linear is not None
        return linear if math.prod(block) == threads else self.compute("and.b32", "b32", linear, threads - 1)

    def _divide(self, operator: str, a: Value, b: Value, bits: int) -> Operand:
        wide = 32 if fits(a) and fits(b) else 64
        type = f"b{wide}"
        if isinstance(b, int) and is_power_of_two(b):
            if operator == "mod" and b <= 1 << 32:
                wide, type = bits, f"b{bits}"
            kind = "s" if bounds(a)[0] < 0 else "u"
            spelling, amount = (
                (f"and.{type}", b - 1) if operator == "mod" else (f"shr.{kind}{wide}", b.bit_length() - 1)
            )
            result = self.compute(spelling, type, self.value(a, wide), amount)
        elif bounds(a)[0] >= 0:
            opcode = "div" if operator == "div" else "rem"
            result = self.compute(f"{opcode}.u{wide}", type, self.value(a, wide), self.value(b, wide))
        else:
            # PTX rounds towards zero, so a negative remainder is brought up by one divisor.
            x, y = self.value(a, wide), self.value(b, wide)
            result = self.compute(f"rem.s{wide}", type, x, y)
            lift = self.compute(f"and.{type}", type, self.compute(f"shr.s{wide}", type, result, wide - 1), y)
            result = self.compute(f"add.s{wide}", type, result, lift)
            if operator == "div":
                result = self.compute(f"div.s{wide}", type, self.compute(f"sub.s{wide}", type, x, result), y)
        return result if wide == bits else self.compute(f"cvt.s{bits}.s{wide}", f"b{bits}", result)

    def add(self, start: Operand | None, value: Value, bits: int) -> Operand:
        """start + value. What depends on the thread alone is summed first, so that it can leave the kernel's loops."""
        constant, pairs = parts(value)
        fixed = [pair for pair in pairs if self._fixed.issuperset(unknowns(pair[1]))]
        moving = [pair for pair in pairs if pair not in fixed]
        chunks = self._by_stride(moving)
        if fixed and (moving or bits == 64) and fits(whole := total(fixed), 32 if bits == 64 else 64):
            chunks.append((1, whole))
        else:
            chunks += [self._unscaled(*pair) for pair in fixed]
        # A chunk that needs no multiplication makes a free start.
        chunks.sort(key=lambda chunk: not (chunk[0] == 1 and (bits == 32 or not fits(chunk[1]))))
        for scale, term in chunks:
            start = self._multiply(term, scale, start, bits)
        if start is None:
            return self.value(constant, bits)
        return self.compute(f"add.s{bits}", f"b{bits}", start, self.value(constant, bits)) if constant else start

    def _unscaled(self, coefficient: int, term: Term) -> tuple[int, Value]:
        """The same product, in terms of what an input register holds."""
        scale = term.operands[1] if term in self._inputs else 1
        return (coefficient // scale, scale * term) if coefficient % scale == 0 else (coefficient, term)

    def _by_stride(self, pairs: Pairs) -> list[tuple[Value, Value]]:
        """A sum as products of two factors, with one product for all the multiples of a run-time stride."""
        strides = unknowns(*(triple.stride for region in self.claim.regions for triple in region.layout.shard))
        multiples: dict[Term, list[tuple[int, Value]]] = defaultdict(list)
        chunks: list[tuple[Value, Value]] = []
        for coefficient, monomial in pairs:
            others = list(factors(monomial))
            stride = next((term for term in others if term in strides), None)
            if stride is None or coefficient % stride.operands[1]:
                chunks.append(self._unscaled(coefficient, monomial))
            else:
                others.remove(stride)
                multiples[stride].append((coefficient // stride.operands[1], math.prod(others)))
        return chunks + [(total(items), stride * stride.operands[1]) for stride, items in multiples.items()]

    def _multiply(self, a: Value, b: Value, start: Operand | None, bits: int) -> Operand:
        """a × b + start."""
        type = f"b{bits}"
        if bits == 64 and fits(a) and fits(b):
            spelling, operands = "wide.s32", [self.value(a, 32), self.value(b, 32)]
        elif b == 1:
            return (
                self.value(a, bits) if start is None else self.compute(f"add.s{bits}", type, start, self.value(a, bits))
            )
        else:
            spelling, operands = f"lo.s{bits}", [self.value(a, bits), self.value(b, bits)]
        if start is None:
            return self.compute(f"mul.{spelling}", type, *operands)
        return self.compute(f"mad.{spelling}", type, *operands, start)

    def guard(self, condition: Value) -> Register | Not | None:
        if not isinstance(condition, Term):
            return None
        negated = condition.operator == "not"
        return Not(self._predicate(condition.operands[0])) if negated else self._predicate(condition)

    def _predicate(self, condition: Term) -> Register:
        if condition.operator == "not":
            return self.compute("not.pred", "pred", self._predicate(condition.operands[0]))
        if condition.operator == "all":
            result, *others = map(self._predicate, condition.operands)
            for other in others:
                result = self.compute("and.pred", "pred", result, other)
            return result
        constant = parts(condition.operands[0])[0]
        rest = condition.operands[0] - constant
        bits = 32 if fits(rest) and fits(constant) else 64
        relation = "lt" if condition.operator == "negative" else "eq"
        return self.compute(f"setp.{relation}.s{bits}", "pred", self.value(rest, bits), -constant)
