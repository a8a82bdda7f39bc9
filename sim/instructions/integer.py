"""Integer arithmetic, with and without the carry flag."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.isa.effects import Effects, keeps_pointer
from lanewise.sim.isa.lowering import lowered
from lanewise.sim.isa.table import Illegal, Op, derives, pure
from lanewise.sim.numerics.integers import clamp, divide, elements, multiply_high, multiply_wide, packed, raw
from lanewise.specs.types import TYPES

from .evidence import isa_defined, machine_specific

INTEGERS = "u16 u32 u64 s16 s32 s64"
_SIGNED = "s16 s32 s64"
_WORDS = "u32 s32"
_CARRYING = "u32 s32 u64 s64"
_EITHER, _ADDEND = keeps_pointer("a", "b"), keeps_pointer("c")
_DIFFERENCE = Effects(pointer_from=("a", "b"), pointer_cancels="b")


def _saturate(wide: Array) -> Array:
    return clamp(wide, TYPES["s32"]).astype(np.int32)


def _half_product(op: Op, a: Array, b: Array) -> Array:
    return a * b if op.half == "lo" else multiply_high(a, b)


@derives("double")
def _doubles(op: Op) -> None:
    op.double = TYPES[f"{op.type.name[0]}{2 * op.type.bits}"]


@pure("add.type", "d = a, b", type=INTEGERS, evidence=isa_defined, effects=_EITHER)
@lowered
def add(op: Op, a: Array, b: Array) -> Array:
    return a + b


@pure("add.type", "d = a, b", type="u16x2 s16x2", requires="sm_90", evidence=isa_defined)
@lowered
def add_pairs(op: Op, a: Array, b: Array) -> Array:
    return packed(elements(a, np.uint16) + elements(b, np.uint16))


@pure("add.sat.s32", "d = a, b", evidence=isa_defined)
@lowered
def add_saturating(op: Op, a: Array, b: Array) -> Array:
    return _saturate(a.astype(np.int64) + b)


@pure("sub.type", "d = a, b", type=INTEGERS, evidence=isa_defined, effects=_DIFFERENCE)
@lowered
def sub(op: Op, a: Array, b: Array) -> Array:
    return a - b


@pure("sub.sat.s32", "d = a, b", evidence=isa_defined)
@lowered
def sub_saturating(op: Op, a: Array, b: Array) -> Array:
    return _saturate(a.astype(np.int64) - b)


@pure("mul.half.type", "d = a, b", half="lo hi", type=INTEGERS, evidence=isa_defined)
@lowered
def mul(op: Op, a: Array, b: Array) -> Array:
    return _half_product(op, a, b)


@pure("mul.wide.type", "d:double = a, b", type="u16 u32 s16 s32", legal=_doubles, evidence=isa_defined)
@lowered
def mul_wide(op: Op, a: Array, b: Array) -> Array:
    return multiply_wide(a, b)


@pure("mad.half.type", "d = a, b, c", half="lo hi", type=INTEGERS, evidence=isa_defined, effects=_ADDEND)
@lowered
def mad(op: Op, a: Array, b: Array, c: Array) -> Array:
    return _half_product(op, a, b) + c


@pure(
    "mad.wide.type",
    "d:double = a, b, c:double",
    type="u16 u32 s16 s32",
    legal=_doubles,
    evidence=isa_defined,
    effects=_ADDEND,
)
@lowered
def mad_wide(op: Op, a: Array, b: Array, c: Array) -> Array:
    return multiply_wide(a, b) + c


@pure("mad.hi.sat.s32", "d = a, b, c", evidence=isa_defined)
@lowered
def mad_saturating(op: Op, a: Array, b: Array, c: Array) -> Array:
    return _saturate(multiply_high(a, b).astype(np.int64) + c)


@pure("mul24.half.type", "d = a, b", half="lo hi", type=_WORDS, evidence=isa_defined)
@lowered
def mul24(op: Op, a: Array, b: Array) -> Array:
    product = multiply_wide(a << 8 >> 8, b << 8 >> 8)
    return (product if op.half == "lo" else product >> 16).astype(a.dtype)


@pure("mad24.half.type", "d = a, b, c", half="lo hi", type=_WORDS, evidence=isa_defined)
@lowered
def mad24(op: Op, a: Array, b: Array, c: Array) -> Array:
    return mul24(op, a, b) + c


@pure("mad24.half.sat.s32", "d = a, b, c", half="hi", evidence=isa_defined)
@lowered
def mad24_saturating(op: Op, a: Array, b: Array, c: Array) -> Array:
    return _saturate(mul24(op, a, b).astype(np.int64) + c)


@pure("sad.type", "d = a, b, c", type=INTEGERS, evidence=isa_defined)
@lowered
def sad(op: Op, a: Array, b: Array, c: Array) -> Array:
    return np.maximum(a, b) - np.minimum(a, b) + c


def _ones_where_zero(result: Array, divisor: Array) -> Array:
    """The ISA leaves division by zero open. The quotient and the remainder both have every bit set."""
    return result if divisor.all() else np.where(divisor == 0, ~result.dtype.type(0), result)


@pure("div.type", "d = a, b", type=INTEGERS, evidence=machine_specific)
@lowered
def div(op: Op, a: Array, b: Array) -> Array:
    return _ones_where_zero(divide(a, b), b)


@pure("rem.type", "d = a, b", type=INTEGERS, evidence=machine_specific)
@lowered
def rem(op: Op, a: Array, b: Array) -> Array:
    return _ones_where_zero(a - divide(a, b) * b, b)


@pure("abs.type", "d = a", type=_SIGNED, evidence=isa_defined)
@lowered
def absolute(op: Op, a: Array) -> Array:
    return np.abs(a)


@pure("neg.type", "d = a", type=_SIGNED, evidence=isa_defined)
@lowered
def neg(op: Op, a: Array) -> Array:
    return -a


def _relu_is_signed(op: Op) -> None:
    if op.relu and op.type.name not in ("s32", "s16x2"):
        raise Illegal(".relu goes with .s32 and .s16x2 only")


_EXTREME_TYPES = f"{INTEGERS} u16x2 s16x2"
_EXTREME_GATES = dict.fromkeys(("relu", "u16x2", "s16x2"), "sm_90")


@pure(
    "min{.relu}.type",
    "d = a, b",
    type=_EXTREME_TYPES,
    legal=_relu_is_signed,
    requires=_EXTREME_GATES,
    evidence=isa_defined,
    effects=_EITHER,
)
@pure(
    "max{.relu}.type",
    "d = a, b",
    type=_EXTREME_TYPES,
    legal=_relu_is_signed,
    requires=_EXTREME_GATES,
    evidence=isa_defined,
    effects=_EITHER,
)
@lowered
def extreme(op: Op, a: Array, b: Array) -> Array:
    is_pair = op.type.count == 2
    if is_pair:
        a, b = elements(a, op.type.element.carrier), elements(b, op.type.element.carrier)
    d = np.minimum(a, b) if op.opcode == "min" else np.maximum(a, b)
    if op.relu:
        d = np.maximum(d, 0)
    return packed(d) if is_pair else d


def _parts(a: Array, size: int) -> Array:
    """The `size`-byte parts of each word, each extended as the word's type says, as 32-bit integers."""
    return elements(a, np.dtype(f"{a.dtype.kind}{size}")).astype(np.int32)


@pure("dp4a.atype.btype", "d:b32 = a:atype, b:btype, c:b32", atype=_WORDS, btype=_WORDS, evidence=isa_defined)
@lowered
def dp4a(op: Op, a: Array, b: Array, c: Array) -> Array:
    products = raw(_parts(a, 1) * _parts(b, 1))
    return products[..., 0] + products[..., 1] + products[..., 2] + products[..., 3] + c


@pure(
    "dp2a.half.atype.btype",
    "d:b32 = a:atype, b:btype, c:b32",
    half="lo hi",
    atype=_WORDS,
    btype=_WORDS,
    evidence=isa_defined,
)
@lowered
def dp2a(op: Op, a: Array, b: Array, c: Array) -> Array:
    products = raw(_parts(a, 2) * (_parts(b, 1)[..., :2] if op.half == "lo" else _parts(b, 1)[..., 2:]))
    return products[..., 0] + products[..., 1] + c


# The flag is an adder's carry. Subtraction adds the complement, so it sets the flag when it does not borrow,
# which shows when a chain mixes additions and subtractions.


@pure("add.cc.type", "d, %carry = a, b", type=_CARRYING, evidence=machine_specific, effects=_EITHER)
@pure("sub.cc.type", "d, %carry = a, b", type=_CARRYING, evidence=machine_specific, effects=_DIFFERENCE)
@pure("addc.cc.type", "d, %carry = a, b, %carry", type=_CARRYING, evidence=machine_specific)
@pure("subc.cc.type", "d, %carry = a, b, %carry", type=_CARRYING, evidence=machine_specific)
@lowered
def add_carrying(op: Op, a: Array, b: Array, carry: Array | None = None) -> tuple[Array, Array]:
    subtracts = op.opcode.startswith("sub")
    partial = raw(a) + (~raw(b) if subtracts else raw(b))
    total = partial + (np.bool_(subtracts) if carry is None else carry)
    return total, (partial < raw(a)) | (total < partial)


@pure("addc.type", "d = a, b, %carry", type=INTEGERS, evidence=machine_specific)
@pure("subc.type", "d = a, b, %carry", type=INTEGERS, evidence=machine_specific)
@lowered
def add_carry(op: Op, a: Array, b: Array, carry: Array) -> Array:
    return add_carrying(op, a, b, carry)[0]


@pure("addc.sat.s32", "d = a, b, %carry", evidence=machine_specific)
@pure("subc.sat.s32", "d = a, b, %carry", evidence=machine_specific)
@lowered
def add_carry_saturating(op: Op, a: Array, b: Array, carry: Array) -> Array:
    return _saturate(a.astype(np.int64) + (~b if op.opcode == "subc" else b) + carry)


def _half_first(op: Op) -> None:
    if op.modifiers[0] != op.half:
        raise Illegal(f".{op.half} must come straight after madc")


@pure(
    "mad.half.cc.type", "d, %carry = a, b, c", half="lo hi", type=_CARRYING, evidence=machine_specific, effects=_ADDEND
)
@pure(
    "madc.half.cc.type",
    "d, %carry = a, b, c, %carry",
    half="lo hi",
    type=_CARRYING,
    legal=_half_first,
    evidence=machine_specific,
)
@lowered
def mad_carrying(op: Op, a: Array, b: Array, c: Array, carry: Array | None = None) -> tuple[Array, Array]:
    return add_carrying(op, _half_product(op, a, b), c, carry)


@pure("madc.half.sat.s32", "d = a, b, c, %carry", half="hi", legal=_half_first, evidence=machine_specific)
@pure(
    "madc.half.type", "d = a, b, c, %carry", half="lo hi", type=INTEGERS, legal=_half_first, evidence=machine_specific
)
@lowered
def mad_carry(op: Op, a: Array, b: Array, c: Array, carry: Array) -> Array:
    """The ISA has no 16-bit or saturating form. ptxas takes them, works in 32 bits and ignores .sat."""
    if op.type.bits == 16:
        word = f"{a.dtype.kind}4"
        return mad_carrying(op, a.astype(word), b.astype(word), c.astype(word), carry)[0].astype(a.dtype)
    return mad_carrying(op, a, b, c, carry)[0]
