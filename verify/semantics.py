"""What PTX's integer and predicate instructions compute, as terms.

A register's term is any integer with the right low bits, so sums and products stay polynomials. It is cut to the
register's width, signed or unsigned, only by an instruction that can tell the difference.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lanewise.ptx.ir import Immediate, Instruction, Not, Operand, Pair, Register, Vector
from lanewise.specs.types import TYPES, ElementType

from .terms.terms import (
    Value,
    all_of,
    any_of,
    choose,
    equal,
    is_,
    larger,
    less,
    negate,
    power_of_two,
    signed,
    smaller,
    unsigned,
    within,
)

Read = Callable[[Operand], Value]  # the term of a register, a special register or a symbol
Arbitrary = Callable[[int, int], Value]  # a new unknown in a range, for a result that is not modelled exactly
Holds = Callable[[Value], bool]  # whether a condition is known to hold wherever the instruction is executed

_HUGE = 1 << 130  # chains of products are cut back to their width before their bounds pass this


@dataclass(frozen=True)
class _Operation:
    instruction: Instruction
    types: tuple[ElementType, ...]
    read: Read
    arbitrary: Arbitrary
    holds: Holds

    @property
    def type(self) -> ElementType:
        return self.types[-1]

    @property
    def bits(self) -> int:
        return self.type.bits

    def has(self, modifier: str) -> bool:
        return modifier in self.instruction.modifiers

    def raw(self, position: int, bits: int | None = None) -> Value:
        """An operand, right in its low bits."""
        return self.operand(self.instruction.operands[position], bits or self.bits)

    def operand(self, operand: Operand, bits: int) -> Value:
        if isinstance(operand, Immediate):
            return int(operand.value != 0) if bits == 1 else signed(operand.value, bits)
        return negate(self.read(operand.predicate)) if isinstance(operand, Not) else self.read(operand)

    def number(self, position: int) -> Value:
        """An operand as the number that the instruction's type makes of it."""
        return as_type(self.raw(position), self.type)

    def count(self, position: int) -> Value:
        return unsigned(self.raw(position, 32), 32)


def as_type(value: Value, type: ElementType) -> Value:
    return signed(value, type.bits) if type.kind == "signed" else unsigned(value, type.bits)


_RULES: dict[str, tuple[Callable[[_Operation], Value | list[Value] | None], frozenset[str]]] = {}


def _rule(opcodes: str, modifiers: str = "") -> Callable[[Callable[..., object]], None]:
    """Register a meaning, which holds with these modifiers beside the types, and with no others."""

    def register(meaning: Callable[..., object]) -> None:
        for opcode in opcodes.split():
            _RULES[opcode] = (meaning, frozenset(modifiers.split()))  # type: ignore[assignment]

    return register


def results(
    instruction: Instruction, read: Read, arbitrary: Arbitrary, holds: Holds = lambda fact: is_(fact, 1)
) -> dict[Register, Value] | None:
    """What the instruction writes if its guard holds; None unless it is integer or predicate arithmetic."""
    if instruction.opcode not in _RULES:
        return None
    meaning, allowed = _RULES[instruction.opcode]
    types = tuple(TYPES[name] for name in instruction.modifiers if name in TYPES)
    if not types or any(t.kind == "float" or t.count > 1 for t in types):
        return None
    if not allowed.issuperset(name for name in instruction.modifiers if name not in TYPES):
        return None
    if any(
        isinstance(operand, Immediate) and operand.float_bits == 64 != types[-1].bits
        for operand in instruction.operands
    ):
        return None
    values = meaning(_Operation(instruction, types, read, arbitrary, holds))
    if values is None:
        return None
    result = instruction.operands[0]
    targets = (
        (result.first, result.second)
        if isinstance(result, Pair)
        else result.items
        if isinstance(result, Vector)
        else (result,)
    )
    written = zip(targets, values if isinstance(values, list) else [values], strict=False)
    return {
        target: value if within(value, -_HUGE, _HUGE) else unsigned(value, target.type.bits)
        for target, value in written
        if isinstance(target, Register)
    }


def _saturated(value: Value, type: ElementType) -> Value:
    low = -(1 << type.bits - 1) if type.kind == "signed" else 0
    return larger(smaller(value, low + (1 << type.bits) - 1), low)


def _magnitude(value: Value) -> Value:
    return choose(less(value, 0), -value, value)


@_rule("mov")
def _mov(op: _Operation) -> Value | list[Value]:
    result, source = op.instruction.operands
    if isinstance(source, Vector):
        bits = op.bits // len(source.items)
        return sum(unsigned(op.operand(item, bits), bits) << bits * i for i, item in enumerate(source.items))
    if isinstance(result, Vector):
        bits = op.bits // len(result.items)
        return [op.raw(1) >> bits * i for i in range(len(result.items))]
    return op.raw(1)


@_rule("add sub", "sat cc")
def _add(op: _Operation) -> Value:
    sign = 1 if op.instruction.opcode == "add" else -1
    return _saturated(op.number(1) + sign * op.number(2), op.type) if op.has("sat") else op.raw(1) + sign * op.raw(2)


@_rule("mul mad", "lo hi wide cc")
def _multiply(op: _Operation) -> Value:
    product = op.raw(1) * op.raw(2) if op.has("lo") else op.number(1) * op.number(2)
    if op.has("hi"):
        product >>= op.bits
    return product + op.raw(3, op.bits * (1 + op.has("wide"))) if op.instruction.opcode == "mad" else product


@_rule("div rem")
def _divide(op: _Operation) -> Value:
    a, b = op.number(1), op.number(2)
    if within(b, 0, 0):
        return op.arbitrary(0, (1 << op.bits) - 1)
    if op.holds(all_of(less(-1, a), less(0, b))):  # as in most index arithmetic, which is then spared the cases
        a, b = larger(a, 0), larger(b, 1)
    if op.instruction.opcode == "div":
        size, is_negative = _magnitude(a) // _magnitude(b), _differ(less(a, 0), less(b, 0))
    else:
        size, is_negative = _magnitude(a) % _magnitude(b), less(a, 0)
    result = choose(is_negative, -size, size)
    by_zero = equal(b, 0)
    return result if within(by_zero, 0, 0) else choose(by_zero, op.arbitrary(0, (1 << op.bits) - 1), result)


@_rule("neg abs")
def _sign(op: _Operation) -> Value:
    return -op.raw(1) if op.instruction.opcode == "neg" else _magnitude(op.number(1))


@_rule("min max", "relu")
def _extreme(op: _Operation) -> Value:
    value = (smaller if op.instruction.opcode == "min" else larger)(op.number(1), op.number(2))
    return larger(value, 0) if op.has("relu") else value


def _differ(p: Value, q: Value) -> Value:
    return any_of(all_of(p, negate(q)), all_of(negate(p), q))


_LOGIC: dict[str, Callable[[Value, Value], Value]] = {"and": all_of, "or": any_of, "xor": _differ}


@_rule("and or xor")
def _bitwise(op: _Operation) -> Value:
    a, b, opcode = op.raw(1), op.raw(2), op.instruction.opcode
    if op.type.kind == "pred":
        return _LOGIC[opcode](a, b)
    return a & b if opcode == "and" else a | b if opcode == "or" else a ^ b


@_rule("not cnot")
def _not(op: _Operation) -> Value:
    if op.instruction.opcode == "cnot":
        return equal(op.number(1), 0)
    return negate(op.raw(1)) if op.type.kind == "pred" else -1 - op.raw(1)


@_rule("lop3")
def _lop3(op: _Operation) -> Value | None:
    table = op.raw(4)
    if not isinstance(table, int):
        return None
    result: Value = 0
    for row in range(8):
        if table >> row & 1:
            a, b, c = (op.raw(i) if row >> 3 - i & 1 else -1 - op.raw(i) for i in (1, 2, 3))
            result |= a & b & c
    return result


@_rule("shl")
def _shl(op: _Operation) -> Value:
    return op.raw(1) * power_of_two(op.count(2))


@_rule("shr")
def _shr(op: _Operation) -> Value:
    return op.number(1) // power_of_two(op.count(2))


@_rule("shf", "l r clamp wrap")
def _funnel(op: _Operation) -> Value:
    both = op.number(1) + (op.number(2) << 32)
    scale = power_of_two(smaller(op.count(3), 32) if op.has("clamp") else op.count(3) % 32)
    return both * scale >> 32 if op.has("l") else both // scale


def _field(op: _Operation, position: int) -> tuple[int, int] | None:
    """The start and length of a bit field, if they are constants and it lies inside the register."""
    start, length = op.count(position), op.count(position + 1)
    inside = isinstance(start, int) and isinstance(length, int) and length > 0 and start + length <= op.bits
    return (start, length) if inside else None  # type: ignore[return-value]


@_rule("bfe")
def _bfe(op: _Operation) -> Value | None:
    if not (field := _field(op, 2)):
        counts = (op.count(position) for position in (2, 3))  # of 64 bits, all of a count's bits matter
        start, length = (power_of_two(count if op.bits == 64 else count % 256) for count in counts)
        return None if op.type.kind == "signed" else op.number(1) // start % length
    return (signed if op.type.kind == "signed" else unsigned)(op.raw(1) >> field[0], field[1])


@_rule("bfi")
def _bfi(op: _Operation) -> Value | None:
    if not (field := _field(op, 3)):
        return None
    start, length = field
    return op.raw(2) + (unsigned(op.raw(1), length) - unsigned(op.raw(2) >> start, length) << start)


@_rule("bmsk", "clamp wrap")
def _bmsk(op: _Operation) -> Value:
    start, length = (smaller(op.count(i), 32) if op.has("clamp") else op.count(i) % 32 for i in (1, 2))
    return (power_of_two(length) - 1) * power_of_two(start)


@_rule("dp4a")
def _dp4a(op: _Operation) -> Value:
    def byte(position: int, i: int) -> Value:
        return (signed if op.types[position - 1].kind == "signed" else unsigned)(op.raw(position) >> 8 * i, 8)

    return op.raw(3) + sum(byte(1, i) * byte(2, i) for i in range(4))


@_rule("prmt")
def _prmt(op: _Operation) -> Value | None:
    selector = op.raw(3)
    if not isinstance(selector, int):
        return None
    result: Value = 0
    for i in range(4):
        nibble = selector >> 4 * i & 15
        byte = unsigned(op.raw(1 + (nibble >> 2 & 1)) >> 8 * (nibble & 3), 8)
        result += (255 * (byte >> 7) if nibble & 8 else byte) << 8 * i
    return result


@_rule("popc clz")
def _count_bits(op: _Operation) -> Value:
    value = op.number(1)
    if not isinstance(value, int):
        return op.arbitrary(0, op.bits)
    return value.bit_count() if op.instruction.opcode == "popc" else op.bits - value.bit_length()


_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "eq": equal,
    "ne": lambda a, b: negate(equal(a, b)),
    **dict.fromkeys(("lt", "lo"), less),
    **dict.fromkeys(("gt", "hi"), lambda a, b: less(b, a)),
    **dict.fromkeys(("ge", "hs"), lambda a, b: negate(less(a, b))),
    **dict.fromkeys(("le", "ls"), lambda a, b: negate(less(b, a))),
}


@_rule("setp set", " ".join((*_COMPARISONS, *_LOGIC)))
def _compare(op: _Operation) -> list[Value] | None:
    name = next((name for name in _COMPARISONS if op.has(name)), None)
    if name is None:
        return None
    if name in ("lo", "hi", "hs", "ls"):
        holds = _COMPARISONS[name](unsigned(op.raw(1), op.bits), unsigned(op.raw(2), op.bits))
    else:
        holds = _COMPARISONS[name](op.number(1), op.number(2))
    both = [holds, negate(holds)]
    for logic, combine in _LOGIC.items():
        if op.has(logic):
            both = [combine(condition, op.raw(3, 1)) for condition in both]
    return both if op.instruction.opcode == "setp" else [-both[0]]


@_rule("selp")
def _select(op: _Operation) -> Value:
    return choose(op.raw(3, 1), op.raw(1), op.raw(2))


@_rule("cvt", "sat")
def _convert(op: _Operation) -> Value:
    target, result = op.types[0], op.instruction.operands[0]
    if op.has("sat"):
        return _saturated(op.number(1), target)
    value = op.raw(1) if target.bits <= op.bits else op.number(1)
    # A register that is wider than the type takes the result extended.
    return as_type(value, target) if isinstance(result, Register) and result.type.bits > target.bits else value
