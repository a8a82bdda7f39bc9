"""IEEE floating-point arithmetic in f16, bf16, their pairs, f32 and f64."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.isa.lowering import lowered
from lanewise.sim.isa.table import Illegal, Op, pure
from lanewise.sim.numerics import doubles, floats
from lanewise.sim.numerics.conversions import from_f32, to_f32
from lanewise.sim.numerics.floats import each_element
from lanewise.sim.numerics.formats import (
    F16,
    F32,
    F64,
    canonical,
    flush,
    is_nan,
    magnitude,
    patterns,
    relu,
    replace,
    saturate,
)
from lanewise.sim.numerics.integers import raw
from lanewise.specs.types import ElementType

from .evidence import isa_defined, machine_specific

ROUNDINGS = "rn rz rm rp"
_HALVES, _BRAINS = "f16 f16x2", "bf16 bf16x2"
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "add": floats.add,
    "sub": floats.sub,
    "mul": floats.mul,
    "fma": floats.fma,
    "mad": floats.fma,
    "div": floats.div,
    "rcp": floats.rcp,
    "sqrt": floats.sqrt,
}

# The NaN with which a tensor copy fills what lies out of bounds, in f16 and bf16 alike.
_OUT_OF_BOUNDS = 0x7FF7


@lowered
def arithmetic(op: Op, *operands: Array) -> Array:
    d = _ARITHMETIC[op.opcode](*operands, op.type, op.rnd or "rn", bool(op.ftz))
    if op.oob:
        d = each_element(_zero_out_of_bounds, op.type, d, *operands[:2])
    if op.sat:
        return each_element(saturate, op.type, d)
    return each_element(relu, op.type, d) if op.relu else d


def _zero_out_of_bounds(d: Array, a: Array, b: Array, type: ElementType) -> Array:
    return replace(d, (magnitude(a, type) == _OUT_OF_BOUNDS) | (magnitude(b, type) == _OUT_OF_BOUNDS), 0)


def _one_clamp(op: Op) -> None:
    if op.sat and op.relu:
        raise Illegal(".sat and .relu exclude each other")
    if op.ftz and op.oob:
        raise Illegal(".ftz and .oob exclude each other")


def _form(syntax: str, operands: str, rnd: str = ROUNDINGS, **more: Any) -> None:
    pure(syntax, operands, rnd=rnd, evidence=machine_specific, **more)(arithmetic)


for opcode in ("add", "sub", "mul"):
    _form(opcode + "{.rnd}{.ftz}{.sat}.f32", "d = a, b")
    _form(opcode + "{.rnd}.f64", "d = a, b")
    _form(opcode + "{.rnd}{.ftz}{.sat}.type", "d = a, b", rnd="rn", type=_HALVES)
    _form(opcode + "{.rnd}.type", "d = a, b", rnd="rn", type=_BRAINS, requires="sm_90")
for opcode in ("fma", "mad"):
    _form(opcode + ".rnd{.ftz}{.sat}.f32", "d = a, b, c")
    _form(opcode + ".rnd.f64", "d = a, b, c")
_form(
    "fma.rnd{.ftz}{.sat}{.oob}{.relu}.type",
    "d = a, b, c",
    rnd="rn",
    type=_HALVES,
    legal=_one_clamp,
    requires={"oob": "sm_90"},
)
_form("fma.rnd{.oob}{.relu}.type", "d = a, b, c", rnd="rn", type=_BRAINS, requires={"oob": "sm_90"})
_form("div.rnd{.ftz}.f32", "d = a, b")
_form("div.rnd.f64", "d = a, b")
_form("rcp.rnd{.ftz}.type", "d = a", type="f32 f64")
_form("sqrt.rnd{.ftz}.f32", "d = a")
_form("sqrt.rnd.f64", "d = a")


@lowered
def arithmetic_on_pairs(op: Op, *operands: Array) -> Array:
    def half(shift: int) -> Array:
        singles = ((x >> shift).astype(np.uint32).view(np.float32) for x in operands)
        return raw(_ARITHMETIC[op.opcode](*singles, F32, op.rnd or "rn", bool(op.ftz))).astype(np.uint64)

    return half(32) << 32 | half(0)


@lowered
def mixed_arithmetic(op: Op, *operands: Array) -> Array:
    """All but the last operand have 16 bits."""
    d = _ARITHMETIC[op.opcode](*(to_f32(x, op.atype) for x in operands[:-1]), operands[-1], F32, op.rnd or "rn")
    return saturate(d, F32) if op.sat else d


_FROM_SM_100: dict[str, Any] = {"rnd": ROUNDINGS, "requires": "sm_100", "evidence": machine_specific}
for opcode in ("add", "sub", "mul"):
    pure(opcode + "{.rnd}{.ftz}.f32x2", "d = a, b", **_FROM_SM_100)(arithmetic_on_pairs)
pure("fma.rnd{.ftz}.f32x2", "d = a, b, c", **_FROM_SM_100)(arithmetic_on_pairs)
for opcode in ("add", "sub"):
    pure(opcode + "{.rnd}{.sat}.f32.atype", "d:f32 = a, c:f32", atype="f16 bf16", **_FROM_SM_100)(mixed_arithmetic)
pure("fma.rnd{.sat}.f32.atype", "d:f32 = a, b, c:f32", atype="f16 bf16", **_FROM_SM_100)(mixed_arithmetic)


@pure(
    "fma.direction{.oob}{.relu}.type",
    "d = a, b, c",
    direction="rz rm rp",
    type=_BRAINS,
    requires={"oob": "sm_90"},
    evidence=machine_specific,
)
@lowered
def fma_outside_the_isa(op: Op, a: Array, b: Array, c: Array) -> Array:
    """ptxas 13.0 takes these. For a pair it rounds to nearest. It reads a single value as an f16, rounds the sum
    to f32 in the given direction and then to the nearest f16, and ignores .oob and .relu."""
    if op.type.count == 2:
        return arithmetic(op, a, b, c)
    return from_f32(floats.fma(to_f32(a, F16), to_f32(b, F16), to_f32(c, F16), F32, op.direction), F16)


@pure("abs{.ftz}.type", "d = a", type=f"f32 {_HALVES}", evidence=machine_specific)
@pure("neg{.ftz}.type", "d = a", type=f"f32 {_HALVES}", evidence=machine_specific)
@pure("abs.type", "d = a", type=f"f64 {_BRAINS}", evidence=machine_specific)
@pure("neg.type", "d = a", type=f"f64 {_BRAINS}", evidence=machine_specific)
@lowered
def change_sign(op: Op, a: Array) -> Array:
    """The GPU adds the operand to -0, so a NaN comes out as it does from an addition."""

    def change(a: Array, type: ElementType) -> Array:
        if a.dtype.kind == "f":
            d = np.abs(a) if op.opcode == "abs" else -a
        else:
            d = magnitude(a, type) if op.opcode == "abs" else a ^ patterns(type).sign
        if type is F64:
            return doubles.propagate(d, a)
        return canonical(flush(d, type) if op.ftz else d, type)

    return each_element(change, op.type, a)


@pure("copysign.type", "d = sign, a", type="f32 f64", evidence=isa_defined)
@lowered
def copysign(op: Op, sign: Array, a: Array) -> Array:
    return np.copysign(a, sign)


@lowered
def extreme(op: Op, a: Array, b: Array) -> Array:
    choose = floats.minimum if op.opcode == "min" else floats.maximum
    if not op.xorsign:
        return choose(a, b, op.type, bool(op.ftz), bool(op.NaN))

    def by_magnitude(a: Array, b: Array, type: ElementType) -> Array:
        sizes = magnitude(a, type).view(a.dtype), magnitude(b, type).view(b.dtype)
        d = choose(*sizes, type, bool(op.ftz), bool(op.NaN))
        return np.where(is_nan(d, type), raw(d), raw(d) | (raw(a) ^ raw(b)) & patterns(type).sign)

    return each_element(by_magnitude, op.type, a, b)


def _xorsign_with_abs(op: Op) -> None:
    if op.xorsign != op.abs:
        raise Illegal(".xorsign and .abs go together")


for opcode in ("min", "max"):
    pure(opcode + ".f64", "d = a, b", evidence=machine_specific)(extreme)
    for syntax, types in (("{.ftz}{.NaN}", f"f32 {_HALVES}"), ("{.NaN}", _BRAINS)):
        pure(
            opcode + syntax + "{.xorsign}{.abs}.type",
            "d = a, b",
            type=types,
            legal=_xorsign_with_abs,
            requires={"xorsign": "sm_86"},
            evidence=machine_specific,
        )(extreme)


@pure("min{.ftz}{.NaN}{.abs}.f32", "d = a, b, c", requires="sm_100", evidence=isa_defined)
@pure("max{.ftz}{.NaN}{.abs}.f32", "d = a, b, c", requires="sm_100", evidence=isa_defined)
@lowered
def extreme_of_three(op: Op, *operands: Array) -> Array:
    choose = floats.minimum if op.opcode == "min" else floats.maximum
    a, b, c = (np.abs(x) if op.abs else x for x in operands)
    return choose(choose(a, b, F32, bool(op.ftz), bool(op.NaN)), c, F32, bool(op.ftz), bool(op.NaN))
