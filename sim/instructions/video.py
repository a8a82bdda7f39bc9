"""Video instructions: integer arithmetic on chosen bytes and halves of words, one at a time or in SIMD.

ptxas expands the scalar ones into code that departs from the ISA in saturation, in merging into .h1, and in the
width of intermediate results. The rules here are those of that code, as recorded.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.ir import Operand, Part
from lanewise.sim.isa.lowering import lowered, lowers
from lanewise.sim.isa.table import Op, pure
from lanewise.sim.llvm.values import Untranslatable
from lanewise.specs.errors import InputError
from lanewise.specs.types import ElementType

from .evidence import isa_defined

_WORDS: dict[str, Any] = {"dtype": "u32 s32", "atype": "u32 s32", "btype": "u32 s32", "evidence": isa_defined}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_SECOND = {"add": np.add, "min": np.minimum, "max": np.maximum}
_OPERANDS = "d:b32 = a:b32, b:b32, c:b32?, @d, @a, @b, @c?"


def _selector(operand: Operand | None) -> str:
    return operand.selector if isinstance(operand, Part) else ""


def _field(selector: str) -> tuple[int, int]:
    """The first bit and the width of "b2", "h1" or, for "", the whole word."""
    bits = {"b": 8, "h": 16, "": 32}[selector[:1]]
    return int(selector[1:2] or 0) * bits % 32, bits


def _extract(word: Array, start: int, bits: int, type: ElementType) -> Array:
    value = word.astype(np.int64) >> start & (1 << bits) - 1
    return value - (value >> bits - 1 << bits) if type.kind == "signed" else value


def _saturate(value: Array, bits: int, signed: bool) -> Array:
    return value.clip(-(1 << bits - 1), (1 << bits - 1) - 1) if signed else value.clip(0, (1 << bits) - 1)


def _merge(word: Array, value: Array, start: int, bits: int) -> Array:
    mask = (1 << bits) - 1 << start
    return word.astype(np.int64) & ~mask | value << start & mask


def _operate(op: Op, a: Array, b: Array) -> Array:
    match op.opcode.rstrip("24"):
        case "vadd":
            return a + b
        case "vsub":
            return a - b
        case "vavrg":
            return a + b + (a + b >= 0) >> 1
        case "vabsdiff":
            return abs(a - b)
        case "vmin":
            return np.minimum(a, b)
        case "vmax":
            return np.maximum(a, b)
        case "vset":
            return _COMPARISONS[op.comparison](a, b).astype(np.int64)
    count = np.minimum(b, 32) if op.mode == "clamp" else b & 31
    return a >> count if op.opcode == "vshr" else a << count


def _as_signed(value: Array, bits: int = 32) -> Array:
    return value << 64 - bits >> 64 - bits


@lowered
def scalar(op: Op, a: Array, b: Array, c: Array | None, *written: Operand) -> Array:
    (start, bits), a_field, b_field = (_field(_selector(operand)) for operand in written[:3])
    d = _operate(op, _extract(a, *a_field, op.atype), _extract(b, *b_field, op.btype))
    type, shifts = op.dtype or op.atype, bool(op.mode)
    signed = type.kind == "signed"
    if op.sat and shifts:
        d = _as_signed(_saturate(_as_signed(d, 34), 32, signed))
    elif op.sat and bits < 32:
        d = _saturate(np.where(d < 0, 1 << 32, d), bits, signed)
    elif op.sat:
        d = _saturate(d, 32, True) if signed else np.maximum(d, 0)
    if c is None:
        return d.astype(np.uint32)
    if not op.second:
        return _merge(c, d >> 16 if (start, bits) == (16, 16) else d, start, bits).astype(np.uint32)
    wide = np.int64 if signed else np.uint64
    d = _as_signed(d) if op.opcode in ("vadd", "vsub") else d
    return _SECOND[op.second](d.view(wide), _extract(c, 0, 32, type).view(wide)).astype(np.uint32)


def simd(op: Op, a: Array, b: Array, c: Array, *written: Operand) -> Array:
    count = int(op.opcode[-1])
    bits, digits = 32 // count, "76543210"[-2 * count :]
    defaults = (digits[count:], digits[count:], digits[:count])
    kept, from_a, from_b = (_selector(operand)[1:] or usual for operand, usual in zip(written, defaults, strict=False))

    if {len(from_a), len(from_b)} != {count} or max(from_a + from_b) > digits[0] or max(kept) > digits[count]:
        raise InputError(f"{op.opcode} has {count} elements in an operand, and a selector here does not fit that")

    def pick(digit: str, type: ElementType) -> Array:
        return _extract(a if int(digit) < count else b, int(digit) % count * bits, bits, type)

    d = c.astype(np.int64)
    for place in map(int, kept):
        value = _operate(op, pick(from_a[-1 - place], op.atype), pick(from_b[-1 - place], op.btype))
        if op.finish == "sat":
            value = _saturate(value, bits, op.dtype.kind == "signed")
        d = d + value if op.finish == "add" else _merge(d, value, place * bits, bits)
    return d.astype(np.uint32)


@lowers(simd)
def _simd(op: Op, *operands: Any) -> Array:
    try:
        return simd(op, *operands)
    except InputError as error:  # which is for the lane that gets there
        raise Untranslatable(str(error)) from None


_SCALAR = _WORDS | {"second": " ".join(_SECOND)}
for _name in ("vadd", "vsub", "vabsdiff", "vmin", "vmax"):
    pure(f"{_name}.dtype.atype.btype{{.sat}}{{.second}}", _OPERANDS, **_SCALAR)(scalar)
for _name in ("vshl", "vshr"):
    pure(
        f"{_name}.dtype.atype.btype{{.sat}}.mode{{.second}}", _OPERANDS, mode="clamp wrap", **_SCALAR | {"btype": "u32"}
    )(scalar)
pure("vset.atype.btype.comparison{.second}", _OPERANDS, comparison=" ".join(_COMPARISONS), **_SCALAR)(scalar)
for _count in (2, 4):
    _all = _OPERANDS.replace("?", "")
    for _name in ("vadd", "vsub", "vavrg", "vabsdiff", "vmin", "vmax"):
        pure(f"{_name}{_count}.dtype.atype.btype{{.finish}}", _all, finish="sat add", **_WORDS)(simd)
    pure(
        f"vset{_count}.atype.btype.comparison{{.finish}}",
        _all,
        finish="add",
        comparison=" ".join(_COMPARISONS),
        **_WORDS,
    )(simd)


@pure("vmad.dtype.atype.btype{.po}{.sat}{.scale}", _OPERANDS.replace("?", ""), scale="shr7 shr15", **_WORDS)
@lowered
def vmad(op: Op, a: Array, b: Array, c: Array, *written: Operand) -> Array:
    minus_a, minus_b, minus_c = (isinstance(operand, Part) and operand.negated for operand in written[1:])
    x = _as_signed(_extract(a, *_field(_selector(written[1])), op.atype))
    y = _as_signed(_extract(b, *_field(_selector(written[2])), op.btype))
    z = _as_signed(c.astype(np.int64))
    d = (-x * y if minus_a != minus_b else x * y) + (-z if minus_c else z) + op.po
    signed = "signed" in (op.atype.kind, op.btype.kind) or minus_a != minus_b or minus_c
    d = d.view(np.int64 if signed else np.uint64) >> int((op.scale or "shr0")[3:])
    return (_saturate(d.view(np.int64), 32, signed) if op.sat else d).astype(np.uint32)
