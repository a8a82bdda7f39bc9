"""Predicts which multiplications ptxas fuses into additions when it may contract. docs/contraction.md has the rule."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lanewise.ptx import flow
from lanewise.ptx.ir import Address, Function, Immediate, Instruction, Operand, Register, Symbol
from lanewise.sim.isa.matching import matches
from lanewise.sim.isa.table import forms
from lanewise.sim.numerics.approx import HUGE, TINY
from lanewise.specs.architectures import Architecture
from lanewise.specs.errors import UnsupportedError
from lanewise.specs.types import TYPES, ElementType

from .definitions import ReachingDefinitions, is_plain
from .folding import Constants, flushing, is_division, is_reciprocal, literal

Fused = list[tuple[Instruction, Instruction]]

_TYPES = {"f16", "f16x2", "bf16", "bf16x2", "f32", "f32x2", "f64"}
_ALWAYS_FUSED = "f32x2"  # even with .rn, and under --fmad=false
# Instructions that ptxas keeps for reasons of its own, even if nothing reads their result.
_KEPT = {"wgmma", "alloca"}


class Scaling(Immediate):
    """A factor of both the dividend and the divisor, which keeps the divisor's reciprocal in range."""


class Consumer(NamedTuple):
    """An addition that reads a product."""

    pc: int
    side: int  # 0 for the first operand, 1 for the second
    negated: bool


@dataclass
class Multiplication:
    """A multiplication that may be fused."""

    pc: int
    uses: list[Consumer] = field(default_factory=list)
    is_needed: bool = False  # something reads it that cannot take it in


def contract(function: Function, arch: Architecture, fmad: bool = True) -> tuple[Function, Fused]:
    """The function with an fma in place of each addition that ptxas fuses, and the (mul, add) pairs."""

    def may_fuse(instruction: Instruction) -> bool:
        return (fmad or _ALWAYS_FUSED in instruction.modifiers) and _is_product(instruction)

    if not any(isinstance(s, Instruction) and may_fuse(s) for s in function.body or ()):
        return function, []
    values = ReachingDefinitions(function)
    chosen = _choose([product for product in _products(values, arch) if may_fuse(values.code[product.pc])])
    changes: dict[int, list[Instruction]] = {}
    pairs = []
    for product in chosen:
        multiply = values.code[product.pc]
        before, factors = _factors(values, product)
        changes[product.pc] = [*before, multiply]
        for use in product.uses:
            changes[use.pc] = _fma(values, use, factors)
            pairs.append((use.pc, multiply))
    return values.rewritten(changes), [
        (multiply, values.code[pc]) for pc, multiply in sorted(pairs, key=lambda pair: pair[0])
    ]


def _arithmetic_type(instruction: Instruction, *allowed: str) -> ElementType | None:
    """The type of floating-point arithmetic that has two sources, and no modifiers but these."""
    allowed += ("rn",) * (_ALWAYS_FUSED in instruction.modifiers)
    words = [word for word in instruction.modifiers if word not in allowed]
    kind = TYPES[words[0]] if len(words) == 1 and words[0] in _TYPES else None
    return kind if kind and is_plain(instruction, 2, kind.bits) else None


def _is_product(instruction: Instruction) -> bool:
    """div.approx, div.full and, without .ftz, rcp.approx end in a multiplication of their own."""
    if instruction.opcode == "mul":
        return _arithmetic_type(instruction, "ftz") is not None
    return is_division(instruction) or (is_reciprocal(instruction) and not flushing(instruction))


def _can_take_in(addition: Instruction, multiply: Instruction) -> bool:
    kind = _arithmetic_type(addition, "ftz", "sat") if addition.opcode in ("add", "sub") else None
    return kind is not None and kind.name in multiply.modifiers and flushing(addition) == flushing(multiply)


def _has_effect(instruction: Instruction, arch: Architecture) -> bool:
    if instruction.opcode in _KEPT or "cc" in instruction.modifiers or not flow.has_result(instruction):
        return True
    try:
        *_, effects = matches(instruction.opcode, instruction.modifiers, arch)[0]
    except UnsupportedError:
        return True  # it is refused later, with its line
    return effects.is_strong or bool(effects.barrier or effects.modes - {"read"})


def _products(values: ReachingDefinitions, arch: Architecture) -> list[Multiplication]:
    """The products that the function's effects depend on, in order, each with what reads it."""
    code, constants = values.code, Constants(values, arch)
    products = {
        pc: Multiplication(pc)
        for pc in values.pcs
        if _is_product(code[pc]) and code[pc].guard is None and pc not in constants.results
    }
    kept = [pc for pc in values.pcs if _has_effect(code[pc], arch)]
    kept += [
        p
        for result in values.function.results
        if isinstance(result, Register)
        for p in values.writers.get(result.name, ())
    ]
    for pc in set(kept) & products.keys():
        products[pc].is_needed = True

    def note_uses(value: int) -> Iterator[int]:
        """Tells each product that an instruction or a merge reads, and gives all the values that it reads."""
        for part in values.parts(value):
            if part in products:
                products[part].is_needed = True
            yield part
        for index, register in _sources(code[value]) if value < len(code) else ():
            origin = values.origin(value, register, negations=True)
            source = origin.pc if origin else values.value(value, register)
            if product := products.get(source):
                if origin and index in (1, 2) and _can_take_in(code[value], code[source]):
                    product.uses.append(Consumer(value, index - 1, origin.negated))
                else:
                    product.is_needed = True
            yield source

    live = set(flow.reachable(kept, note_uses))
    superblock = _superblocks(values, constants, live)
    for product in products.values():
        product.uses.sort()
        if any(superblock[use.pc] != superblock[product.pc] for use in product.uses):
            product.is_needed |= not _can_move(values, constants, product.pc)
    return [product for product in products.values() if product.uses]


def _sources(instruction: Instruction) -> list[tuple[int, Register]]:
    """The registers read, each with its index among the operands if it is an addition's, or else with 0."""
    if instruction.opcode not in ("add", "sub"):
        return [(0, register) for register in flow.reads(instruction)]
    operands = enumerate((instruction.guard, *instruction.operands[1:]))
    return [(index, leaf) for index, operand in operands for leaf in flow.leaves(operand) if isinstance(leaf, Register)]


def _superblocks(values: ReachingDefinitions, constants: Constants, live: set[int]) -> dict[int, int]:
    """For each instruction, the pc that starts its superblock: the code without a branch that ptxas has it in."""
    superblock: dict[int, int] = {}
    at_end: dict[int, int] = {}
    for number in values.order:
        before = values.predecessors[number]
        current = -1 - number
        if len(before) == 1 and len(set(values.blocks[before[0]].successors)) == 1:
            current = at_end[before[0]]
        for pc in values.spans[number]:
            superblock[pc] = current
            if pc in live and _hides_branch(values.code[pc], constants.bits(pc, values.code[pc].guard), constants.arch):
                current = pc
        at_end[number] = current
    return superblock


def _hides_branch(instruction: Instruction, known_guard: int | None, arch: Architecture) -> bool:
    """Whether ptxas has a branch round this instruction, or inside it, at the time when it contracts."""
    opcode, words = instruction.opcode, set(instruction.modifiers)
    if instruction.guard and known_guard is None and (_has_effect(instruction, arch) or not _is_arithmetic(opcode)):
        return True
    if opcode in ("div", "rem", "rcp", "sqrt"):
        return words.isdisjoint({"approx", "full", "u32"})
    return opcode in ("call", "membar") or (opcode == "rsqrt" and words == {"approx", "f64"})


def _is_arithmetic(opcode: str) -> bool:
    return opcode in ("mov", "cvta") or any(not (form.is_effect or form.sync) for form in forms().get(opcode, ()))


def _can_move(values: ReachingDefinitions, constants: Constants, pc: int) -> bool:
    """Whether a factor needs no register, so that moving the product to another block costs none."""
    multiply = values.code[pc]

    def is_in_constant_bank(operand: Operand) -> bool:
        origin = values.origin(pc, operand)
        match origin and values.code[origin.pc]:
            case Instruction("ld", words, (_, Address(Symbol(name)))):
                is_parameter = values.function.is_entry and any(p.name == name for p in values.function.parameters)
                return is_parameter or "const" in words
        return False

    return multiply.opcode == "mul" and any(
        isinstance(factor, Immediate) or constants.bits(pc, factor) is not None or is_in_constant_bank(factor)
        for factor in multiply.operands[1:]
    )


def _choose(products: list[Multiplication]) -> list[Multiplication]:
    """The products that are fused, each with the additions that take it in.

    The additions choose in order, first among the products with one use and then among the rest. One that has the
    choice takes the product with fewer uses, or else its first operand. The other one is then read by an fma, so
    no later addition takes it in.
    """
    offers: dict[int, list[tuple[int, Consumer, int]]] = {}
    for product in products:
        for use in product.uses:
            offers.setdefault(use.pc, []).append((len(product.uses), use, product.pc))
    needed = {p.pc for p in products if p.is_needed or len({use.pc for use in p.uses}) < len(p.uses)}
    chosen = {product.pc: Multiplication(product.pc) for product in products}
    for most_uses in (1, math.inf):
        for addition in sorted(offers):
            if able := [offer for offer in offers[addition] if offer[0] <= most_uses and offer[2] not in needed]:
                _, use, pc = min(able)
                chosen[pc].uses.append(use)
                needed |= {other for *_, other in offers.pop(addition) if other != pc}
    return [product for product in chosen.values() if product.uses]


def _factors(values: ReachingDefinitions, product: Multiplication) -> tuple[list[Instruction], list[Operand]]:
    """The two factors, and the instructions that keep them until the additions."""
    multiply = values.code[product.pc]
    if multiply.opcode != "mul":
        return _quotient_factors(values, multiply)
    copies: list[Instruction] = []
    factors: list[Operand] = []
    for factor in multiply.operands[1:]:
        if isinstance(factor, Register) and any(values.is_overwritten(factor, product.pc, u.pc) for u in product.uses):
            factors.append(values.fresh(factor.type.bits))
            copies.append(multiply.derived(f"mov.b{factor.type.bits}", factors[-1], factor))
        else:
            factors.append(factor)
    return copies, factors


def _quotient_factors(values: ReachingDefinitions, division: Instruction) -> tuple[list[Instruction], list[Operand]]:
    """The scaled dividend, and the reciprocal of the scaled divisor."""
    code: list[Instruction] = []

    def emit(spelling: str, *sources: Operand) -> Operand:
        result = values.fresh(1 if spelling.startswith("setp") else 32)
        code.append(division.derived(spelling, result, *sources))
        return result

    divisor, ftz = division.operands[-1], flushing(division)
    dividend = division.operands[1] if division.opcode == "div" else literal(1)
    size = emit("abs.f32", divisor)
    scale: Operand = literal(1)
    if not ftz:
        scale = emit("selp.f32", Scaling(literal(2**24).value, 32), scale, emit("setp.lt.f32", size, literal(TINY)))
    if division.opcode == "rcp" or "full" in division.modifiers:
        scale = emit("selp.f32", Scaling(literal(0.25).value, 32), scale, emit("setp.gt.f32", size, literal(HUGE)))
    reciprocal = emit("rcp.approx.ftz.f32", emit(f"mul.rn{ftz}.f32", divisor, scale))
    return code, [emit(f"mul.rn{ftz}.f32", dividend, scale), reciprocal]


def _fma(values: ReachingDefinitions, use: Consumer, factors: list[Operand]) -> list[Instruction]:
    addition = values.code[use.pc]
    kind = _arithmetic_type(addition, "ftz", "sat")
    assert kind is not None
    operands = [*factors, addition.operands[2 - use.side]]
    subtracts = addition.opcode == "sub"
    code = []
    for index, negate in ((0, use.negated ^ (subtracts and use.side == 1)), (2, subtracts and use.side == 0)):
        if negate:
            negative = values.fresh(kind.bits)
            negation = addition.derived(f"neg.{kind}", negative, operands[index])
            if kind.name == "f32x2":  # which has no neg
                negation = addition.derived("xor.b64", negative, operands[index], Immediate(1 << 63 | 1 << 31))
            code.append(replace(negation, guard=None))
            operands[index] = negative
    words = dict.fromkeys(("fma", "rn", *addition.modifiers))
    return [*code, addition.derived(".".join(words), addition.operands[0], *operands)]
