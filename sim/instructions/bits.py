"""Logic, shifts, bit fields and byte permutations."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.isa.effects import keeps_pointer
from lanewise.sim.isa.lowering import lowered, lowers
from lanewise.sim.isa.table import Op, pure
from lanewise.sim.llvm.operations import intrinsic
from lanewise.sim.llvm.outline import outlined
from lanewise.sim.llvm.tables import look_up
from lanewise.sim.llvm.values import Value
from lanewise.sim.numerics.elementwise import select
from lanewise.sim.numerics.integers import bit_length, elements, low_bits, packed, raw, shift_left, shift_right

from .evidence import isa_defined, machine_specific
from .integer import INTEGERS

BITS = "b16 b32 b64"
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_NOT_FOUND = np.uint32(0xFFFFFFFF)


@pure("and.type", "d = a, b", type=f"pred {BITS}", evidence=isa_defined, effects=keeps_pointer("a", "b"))
@pure("or.type", "d = a, b", type=f"pred {BITS}", evidence=isa_defined, effects=keeps_pointer("a", "b"))
@pure("xor.type", "d = a, b", type=f"pred {BITS}", evidence=isa_defined, effects=keeps_pointer("a", "b"))
@lowered
def logic(op: Op, a: Array, b: Array) -> Array:
    return LOGIC[op.opcode](a, b)


@pure("not.type", "d = a", type=f"pred {BITS}", evidence=isa_defined)
@lowered
def invert(op: Op, a: Array) -> Array:
    return ~a


@pure("cnot.type", "d = a", type=BITS, evidence=isa_defined)
@lowered
def cnot(op: Op, a: Array) -> Array:
    return (a == 0).astype(a.dtype)


def _look_up(table: int, *inputs: Array) -> Array | np.uint32:
    """A truth table applied to every bit. The first input chooses its upper or its lower half."""
    if not inputs:
        return np.uint32(0xFFFFFFFF * (table & 1))
    half = 1 << len(inputs) - 1
    lower, upper = table % (1 << half), (table >> half) % (1 << half)
    if lower == upper:
        return _look_up(lower, *inputs[1:])
    chosen = inputs[0] & _look_up(lower ^ upper, *inputs[1:])
    return chosen ^ _look_up(lower, *inputs[1:]) if lower else chosen


@pure("lop3.b32", "d = a, b, c, #table", evidence=isa_defined)
@lowered
def lop3(op: Op, a: Array, b: Array, c: Array, table: int) -> Array:
    return _look_up(table, a, b, c) | np.zeros((1, 1, 1), np.uint32)


@pure("lop3.combine.b32", "d|p = a, b, c, #table, q:pred", combine="and or", evidence=isa_defined)
@lowered
def lop3_with_predicate(op: Op, a: Array, b: Array, c: Array, table: int, q: Array) -> tuple[Array, Array]:
    d = lop3(op, a, b, c, table)
    return d, LOGIC[op.combine](d != 0, q)


@pure("shl.type", "d = a, count:u32", type=BITS, evidence=isa_defined)
@lowered
def shl(op: Op, a: Array, count: Array) -> Array:
    return shift_left(a, count)


@pure("shr.type", "d = a, count:u32", type=f"{BITS} {INTEGERS}", evidence=isa_defined)
@lowered
def shr(op: Op, a: Array, count: Array) -> Array:
    return shift_right(a, count)


def _count(op: Op, count: Array) -> Array:
    return np.minimum(count, 32) if op.mode == "clamp" else count & 31


@pure("shf.direction.mode.b32", "d = low, high, count:u32", direction="l r", mode="clamp wrap", evidence=isa_defined)
@lowered
def shf(op: Op, low: Array, high: Array, count: Array) -> Array:
    right = _count(op, count) if op.direction == "r" else 32 - _count(op, count)
    return low >> right | high << 32 - right


@pure("popc.type", "d:u32 = a", type="b32 b64", evidence=isa_defined)
@lowered
def popc(op: Op, a: Array) -> Array:
    return np.bitwise_count(a).astype(np.uint32)


@pure("clz.type", "d:u32 = a", type="b32 b64", evidence=isa_defined)
@lowered
def clz(op: Op, a: Array) -> Array:
    return op.type.bits - bit_length(a)


@pure("bfind{.shiftamt}.type", "d:u32 = a", type="u32 u64 s32 s64", evidence=isa_defined)
@lowered
def bfind(op: Op, a: Array) -> Array:
    length = bit_length(raw(np.where(a < 0, ~a, a)))
    return np.where(length == 0, _NOT_FOUND, op.type.bits - length if op.shiftamt else length - 1)


@pure("fns.b32", "d = mask, base, offset:s32", evidence=machine_specific)
@lowered
def fns(op: Op, mask: Array, base: Array, offset: Array) -> Array:
    """The position of the `offset`-th set bit, counting up or down from `base`."""
    upward = mask & ~low_bits(base, mask.dtype)
    downward = mask & low_bits(base + 1, mask.dtype)
    candidates = np.where(offset > 0, upward, np.where(offset < 0, downward, upward & downward))
    total = np.bitwise_count(candidates).astype(np.int64)
    rank = np.where(offset > 0, offset - 1, total + np.minimum(offset, -1))  # among the candidates, from bit 0
    position = np.zeros((), np.uint32)
    for step in (16, 8, 4, 2, 1):
        further = position + step
        position = np.where(np.bitwise_count(candidates & low_bits(further, mask.dtype)) <= rank, further, position)
    position = np.where((rank >= 0) & (rank < total) & (base < 32), position, _NOT_FOUND)
    return position * (offset != -(2**31))  # ptxas's sequence cannot negate that offset, and gives 0


_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


@pure("brev.type", "d = a", type="b32 b64", evidence=isa_defined)
def brev(op: Op, a: Array) -> Array:
    return packed(_REVERSED_BYTES[elements(a, np.uint8)]).byteswap()


@lowers(brev)
def _brev(op: Op, a: Value) -> Value:
    return intrinsic("bitreverse", a)


def _field(op: Op, start: Array, length: Array) -> tuple[Array, Array]:
    """The ISA says that only their low bytes count. ptxas's 64-bit sequences use all of their bits."""
    return (start, length) if op.type.bits == 64 else (start & 0xFF, length & 0xFF)


@pure("bfe.type", "d = a, start:u32, length:u32", type="u32 u64 s32 s64", evidence=machine_specific)
@lowered
def bfe(op: Op, a: Array, start: Array, length: Array) -> Array:
    start, length = _field(op, start, length)
    field = shift_right(a, start)
    if op.type.kind == "unsigned":
        return field & low_bits(length, a.dtype)
    unused = op.type.bits - np.minimum(length, op.type.bits)
    return shift_right(shift_left(field, unused), unused)


@pure("bfi.type", "d = field, base, start:u32, length:u32", type="b32 b64", evidence=machine_specific)
@lowered
def bfi(op: Op, field: Array, base: Array, start: Array, length: Array) -> Array:
    start, length = _field(op, start, length)
    mask = shift_left(low_bits(length, base.dtype), start)
    return base & ~mask | shift_left(field, start) & mask


@pure("szext.mode.type", "d = a, length:u32", mode="clamp wrap", type="u32 s32", evidence=isa_defined)
@lowered
def szext(op: Op, a: Array, length: Array) -> Array:
    unused = 32 - _count(op, length)
    return shift_right(shift_left(a, unused), unused)


@pure("bmsk.mode.b32", "d = start, length", mode="clamp wrap", evidence=isa_defined)
@lowered
def bmsk(op: Op, start: Array, length: Array) -> Array:
    return low_bits(_count(op, length), start.dtype) << _count(op, start)


# What each mode of prmt means, as the plain form's selector, for each value of its own two selector bits.
_SELECTORS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
_SELECTOR_TABLES = {mode: np.array(row, np.uint32) for mode, row in _SELECTORS.items()}


@pure("prmt.b32{.mode}", "d = a, b, selector", mode=" ".join(_SELECTORS), evidence=isa_defined)
def prmt(op: Op, a: Array, b: Array, selector: Array) -> Array:
    return _permute(a, b, selector, op.mode)


@lowers(prmt)
def _prmt(op: Op, a: Array, b: Array, selector: Any) -> Array:
    """Little is left of it when the selector is a constant."""
    return outlined(_permute, a, b, selector, op.mode) if selector.known is None else prmt(op, a, b, selector)


def _permute(a: Array, b: Array, selector: Array, mode: str | None) -> Array:
    """Each nibble of the selector picks one of the eight bytes; its top bit asks for that byte's sign instead."""
    if mode:
        selector = look_up(_SELECTOR_TABLES[mode], selector & 3)
    d = np.zeros((), np.uint32)
    for place in range(4):
        nibble = selector >> 4 * place
        byte = select(nibble & 4 != 0, b, a) >> (nibble & 3) * 8 & 0xFF
        if (nibble & 8).any():
            byte = select(nibble & 8 != 0, (byte >> 7) * 0xFF, byte)
        d = d | byte << 8 * place
    return d
