"""Constant folding, where it changes bits. ptxas does this whether or not it may contract.

It evaluates an approximate instruction on a constant with correct rounding, so it also divides by a constant
with the correctly rounded reciprocal. And it takes the reciprocal of a reciprocal to be the number itself.
It also keeps only 16 bits of the constant count of a 16-bit shift, where the ISA clamps the count.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from lanewise.ptx.ir import Function, Immediate, Instruction, Not, Operand, Register, Statement
from lanewise.sim.isa.literals import OperandMismatch, constant
from lanewise.sim.isa.matching import matches
from lanewise.sim.numerics import approx, floats
from lanewise.specs.architectures import Architecture
from lanewise.specs.errors import UnsupportedError
from lanewise.specs.types import TYPES, ElementType

from . import approx_exact
from .definitions import ReachingDefinitions, is_plain

F32 = TYPES["f32"]

_ON_INTEGERS = {"add", "sub", "mul", "mad", "mul24", "neg", "abs", "min", "max", "setp", "set"}
_ON_BITS = {"and", "or", "xor", "not", "cnot", "shl", "shr", "shf", "bfe", "bfi", "popc", "clz", "brev", "selp", "slct"}
_NEVER_EVALUATED = {"rz", "rm", "rp", "rs", "relu", "satfinite", "NaN", "xorsign", "cc", "pack"}


@cache
def _is_evaluated(opcode: str, modifiers: tuple[str, ...]) -> bool:
    """Whether ptxas works this out on constants. It leaves the rest to run, fma and f64 arithmetic among them."""
    types = [TYPES[word] for word in modifiers if word in TYPES]
    if not types or not _NEVER_EVALUATED.isdisjoint(modifiers):
        return False
    if opcode in _ON_BITS:
        return True
    if opcode == "cvt":
        return _is_conversion_evaluated(types[0], types[-1], set(modifiers))
    source = types[-1]
    if "bf16" in modifiers:
        return False
    if source.kind != "float":
        is_expanded = "hi" in modifiers and source.bits >= {"mul": 64, "mad": 32}.get(opcode, 128)
        return opcode in _ON_INTEGERS and source.count == 1 and not is_expanded
    if opcode in ("add", "sub", "mul"):
        return source is F32 and "sat" not in modifiers
    if opcode in ("neg", "abs") and source.element.name == "f16":
        return "ftz" not in modifiers
    return opcode in ("neg", "abs", "min", "max", "setp", "set") and source.name in ("f32", "f64")


def _is_conversion_evaluated(target: ElementType, source: ElementType, words: set[str]) -> bool:
    if source.kind != "float":
        return target.kind != "float" or (target is F32 and source.bits <= 32)
    if target.kind != "float":
        return words.isdisjoint({"rmi", "rpi"}) and target.name not in ("u8", "s8", "s16")
    return not words.isdisjoint({"f32", "f64"}) and target.name != "bf16x2" and not {"rn", "tf32"} <= words


def is_division(instruction: Instruction) -> bool:
    return instruction.opcode == "div" and _is_approximate(instruction, sources=2)


def is_reciprocal(instruction: Instruction) -> bool:
    return instruction.opcode == "rcp" and _is_approximate(instruction, sources=1)


def _is_foldable(instruction: Instruction) -> bool:
    return instruction.opcode in approx_exact.FOLDED and _is_approximate(instruction, sources=1)


def _is_approximate(instruction: Instruction, sources: int) -> bool:
    words = set(instruction.modifiers) - {"ftz"}
    is_full = instruction.opcode == "div" and words == {"full", "f32"}
    return (is_full or words == {"approx", "f32"}) and is_plain(instruction, sources, 32)


def flushing(instruction: Instruction) -> str:
    return ".ftz" if "ftz" in instruction.modifiers else ""


def literal(value: np.ndarray | np.floating | float) -> Immediate:
    return Immediate(np.asarray(value, np.float32).view(np.uint32).item(), 32)


@dataclass(frozen=True, slots=True)
class Reciprocal(Immediate):
    """The factor that stands for a division by a constant."""

    divisor: float = 1.0


class Constants:
    """The instructions whose results ptxas knows."""

    def __init__(self, values: ReachingDefinitions, arch: Architecture) -> None:
        self.values, self.arch = values, arch
        self.results: dict[int, int] = {}  # bits, by pc
        self._names: set[str] = set()
        self._turn = 0  # how many instructions have been looked at
        turns = {pc: turn for turn, pc in enumerate(values.pcs)}
        self._last_turn = values.fold(lambda pc: turns.get(pc, -1), lambda found: sorted(found)[-1:])
        self._held = values.fold(self.results.get)
        with np.errstate(all="ignore"):
            for pc in values.pcs:
                instruction = values.code[pc]
                match instruction.operands:
                    case (Register(name), _, *_) if (bits := self._evaluate(pc, instruction)) is not None:
                        self.results[pc] = bits
                        self._names.add(name)
                self._turn += 1

    def bits(self, pc: int, operand: Operand | None) -> int | None:
        """What a register is known to hold just before `pc`."""
        if isinstance(operand, Not):
            plain = self.bits(pc, operand.predicate)
            return None if plain is None else int(not plain)
        if not isinstance(operand, Register) or operand.name not in self._names:
            return None
        value = self.values.value(pc, operand)
        if any(turn >= self._turn for turn in self._last_turn(value)):
            return None  # it comes round a loop, from an instruction that is yet to be evaluated
        found = self._held(value)
        return next(iter(found)) if len(found) == 1 else None

    def value(self, pc: int, operand: Operand, type: ElementType) -> np.ndarray | None:
        if type.bits > 64:
            return None
        if isinstance(operand, Immediate):
            try:
                return constant(operand, type)
            except OperandMismatch:
                return None
        bits = self.bits(pc, operand)
        if bits is None or not isinstance(operand, Register) or operand.type.bits < type.bits:
            return None
        return np.full((1, 1, 1), bits % (1 << type.bits), type.raw).view(type.carrier)

    def _evaluate(self, pc: int, instruction: Instruction) -> int | None:
        opcode, sources = instruction.opcode, instruction.operands[1:]
        if opcode == "shfl":  # every lane has the same constant to give
            return self.bits(pc, sources[0])
        if not all(isinstance(s, Immediate) or self.bits(pc, s) is not None for s in sources):
            return None
        result = None
        if opcode == "mov" and instruction.modifiers and instruction.modifiers[-1] in TYPES:
            result = self.value(pc, sources[0], TYPES[instruction.modifiers[-1]])
        elif _is_foldable(instruction) and (x := self.value(pc, sources[0], F32)) is not None:
            result = approx_exact.fold(opcode, x, bool(flushing(instruction)))
        elif is_division(instruction):
            a, b = (self.value(pc, source, F32) for source in sources)
            result = None if a is None or b is None else _quotient(instruction, a, b)
        elif _is_evaluated(opcode, instruction.modifiers):
            result = self._by_table(pc, instruction)
        return None if result is None else int.from_bytes(np.asarray(result).tobytes(), "little")

    def _by_table(self, pc: int, instruction: Instruction) -> np.ndarray | None:
        try:
            form, op, _ = matches(instruction.opcode, instruction.modifiers, self.arch)[0]
        except UnsupportedError:
            return None
        roles = [role for role in form.sources if role.when is None or getattr(op, role.when)]
        target, *sources = instruction.operands
        if form.is_effect or len(roles) != len(sources) or any(role.mark or role.count for role in roles):
            return None
        arguments = [self.value(pc, s, r.type_in(op)) for r, s in zip(roles, sources, strict=True)]
        if any(argument is None for argument in arguments):
            return None
        result = form.meaning(op, *arguments, *[None] * (len(form.sources) - len(roles)))
        result = np.asarray(result[0] if isinstance(result, tuple) else result)
        if not isinstance(target, Register) or result.itemsize == target.type.raw.itemsize:
            return result
        kind = form.results[0].type_in(op)
        is_extended = form.results[0].loose and kind.kind != "float" and kind.bits < target.type.bits <= 64
        return result.view(kind.carrier).astype(target.type.raw) if is_extended else None


def _factors(division: Instruction, divisor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a dividend is multiplied by, in turn."""
    scale = approx.divisor_scale(divisor, bool(flushing(division)), "full" in division.modifiers)
    return scale, approx_exact.fold("rcp", divisor * scale, True)


def _quotient(division: Instruction, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    for factor in _factors(division, b):
        a = floats.mul(a, factor, ftz=bool(flushing(division)))
    return a


def _with_count_cut(statement: Statement) -> Statement:
    match statement:
        case Instruction("shl" | "shr", ("b16" | "u16" | "s16",), (result, Register() as value, Immediate(count))):
            return replace(statement, operands=(result, value, Immediate(count & 0xFFFF)))
    return statement


def fold(function: Function, arch: Architecture) -> Function:
    """The function with each instruction whose bits ptxas changes replaced."""
    function = replace(function, body=tuple(map(_with_count_cut, function.body or ())))
    if not any(isinstance(s, Instruction) and (_is_foldable(s) or is_division(s)) for s in function.body or ()):
        return function
    values = ReachingDefinitions(function)
    constants = Constants(values, arch)
    changes: dict[int, list[Instruction]] = {}
    for pc in values.pcs:
        instruction = values.code[pc]
        if not (_is_foldable(instruction) or is_division(instruction)):
            continue
        result, *sources = instruction.operands
        multiply = f"mul{flushing(instruction)}.f32"
        if pc in constants.results:
            changes[pc] = [instruction.derived("mov.b32", result, Immediate(constants.results[pc], 32))]
        elif is_division(instruction) and (divisor := constants.value(pc, sources[1], F32)) is not None:
            with np.errstate(all="ignore"):
                scale, reciprocal = _factors(instruction, divisor)
            dividend = sources[0] if scale == 1 else values.fresh(32)
            changes[pc] = [] if scale == 1 else [instruction.derived(multiply, dividend, sources[0], literal(scale))]
            factor = Reciprocal(literal(reciprocal).value, 32, divisor.item() * scale.item())
            changes[pc].append(instruction.derived(multiply, result, dividend, factor))
        elif _takes_bare_reciprocal(instruction) and (inner := values.origin(pc, sources[-1])):
            first = values.code[inner.pc]
            if is_reciprocal(first) and flushing(first):
                number = values.fresh(32)
                changes.setdefault(inner.pc, [first]).insert(0, first.derived("mov.b32", number, first.operands[1]))
                spelling = multiply if is_division(instruction) else "mov.b32"
                changes[pc] = [instruction.derived(spelling, result, *sources[:-1], number)]
    return values.rewritten(changes)


def _takes_bare_reciprocal(instruction: Instruction) -> bool:
    return instruction.opcode in ("rcp", "div") and {"approx", "ftz"}.issubset(instruction.modifiers)
