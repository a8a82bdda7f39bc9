"""Comparison and selection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.isa.effects import Effects
from lanewise.sim.isa.lowering import lowered
from lanewise.sim.isa.table import Illegal, Op, pure
from lanewise.sim.numerics.conversions import to_f32
from lanewise.sim.numerics.elementwise import select
from lanewise.sim.numerics.formats import F32, flush, magnitude, patterns
from lanewise.sim.numerics.integers import elements, packed

from .bits import BITS, LOGIC
from .evidence import isa_defined
from .integer import INTEGERS

_Relations = dict[str, Callable[[Array, Array], Array]]

_EQUALITIES: _Relations = {"eq": np.equal, "ne": np.not_equal}
_ORDERS: _Relations = {**_EQUALITIES, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_RELATIONS: dict[str, _Relations] = {
    "bits": _EQUALITIES,
    "signed": _ORDERS,
    "unsigned": {**_ORDERS, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal},
    "float": {
        **_ORDERS,
        "ne": lambda a, b: (a < b) | (a > b),
        "equ": lambda a, b: ~((a < b) | (a > b)),
        "neu": np.not_equal,
        "ltu": lambda a, b: ~(a >= b),
        "leu": lambda a, b: ~(a > b),
        "gtu": lambda a, b: ~(a <= b),
        "geu": lambda a, b: ~(a < b),
        "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
        "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    },
}
_SELECTABLE = f"{BITS} {INTEGERS} f32 f64"
_COMPARABLE = f"{_SELECTABLE} f16 bf16"


def _comparable(op: Op) -> None:
    if op.relation not in _RELATIONS[op.type.kind]:
        raise Illegal(f".{op.type} values have no .{op.relation} comparison")
    if op.ftz and (op.type.element.name not in ("f16", "f32") or "bf16" in op.modifiers):
        raise Illegal(".ftz goes with .f16 and .f32 only")


def _settable(op: Op) -> None:
    _comparable(op)
    if op.type.name in ("f16", "bf16"):
        targets = ["u16", "s16", "u32", "s32", "bf16", op.type.name]
    else:
        targets = ["u32", "s32", op.type.name] if op.type.count == 2 else ["u32", "s32", "f16", "bf16", "f32"]
    if op.dtype.name not in targets:
        raise Illegal(f"a comparison of .{op.type} values cannot give .{op.dtype}")


_COMPARISON: dict[str, Any] = {
    "relation": " ".join({**_RELATIONS["unsigned"], **_RELATIONS["float"]}),
    "combine": " ".join(LOGIC),
    "requires": {"bf16": "sm_90", "bf16x2": "sm_90"},
    "evidence": isa_defined,
}


def _compare(op: Op, a: Array, b: Array) -> Array:
    """Whether the relation holds. The two answers of a packed type lie along a new last axis."""
    type = op.type.element
    if op.type.count == 2:
        a, b = elements(a, type.raw), elements(b, type.raw)
    if op.ftz:
        a, b = flush(a, type), flush(b, type)
    if type.kind == "float" and type.bits == 16:
        a, b = to_f32(a, type), to_f32(b, type)
    return _RELATIONS[type.kind][op.relation](a, b)


def _combine(op: Op, holds: Array, c: Array | None) -> Array:
    return holds if c is None else LOGIC[op.combine](holds, c)


_SETP = "setp.relation{.combine}{.ftz}.type", "p|q:pred = a, b, c:pred?combine"


@pure(*_SETP, type=_COMPARABLE, legal=_comparable, **_COMPARISON)
@lowered
def setp(op: Op, a: Array, b: Array, c: Array | None) -> tuple[Array, Array]:
    holds = _compare(op, a, b)
    return _combine(op, holds, c), _combine(op, ~holds, c)


@pure(*_SETP, type="f16x2 bf16x2", legal=_comparable, **_COMPARISON)
@lowered
def setp_pairs(op: Op, a: Array, b: Array, c: Array | None) -> tuple[Array, Array]:
    holds = _compare(op, a, b)
    return _combine(op, holds[..., 0], c), _combine(op, holds[..., 1], c)


@pure(
    "set.relation{.combine}{.ftz}.dtype.type",
    "d:dtype = a, b, c:pred?combine",
    dtype="u16 s16 u32 s32 f16 bf16 f32 f16x2 bf16x2",
    type=f"{_COMPARABLE} f16x2 bf16x2",
    legal=_settable,
    **_COMPARISON,
)
@lowered
def set_value(op: Op, a: Array, b: Array, c: Array | None) -> Array:
    """True is 1.0 in a floating-point type, and all ones in an integer type."""
    is_pair = op.type.count == 2
    dtype = np.dtype(np.uint16) if is_pair else op.dtype.raw
    true = patterns(op.dtype.element).one if op.dtype.kind == "float" else np.iinfo(dtype).max
    if is_pair and c is not None:
        c = elements(c * np.uint16(0x101), np.uint8) != 0  # once for each half
    d = _combine(op, _compare(op, a, b), c) * dtype.type(true)
    return packed(d) if is_pair else d


@pure(
    "selp.type",
    "d = a, b, c:pred",
    type=_SELECTABLE,
    evidence=isa_defined,
    effects=Effects(pointer_from=("a", "b"), selects="c"),
)
@lowered
def selp(op: Op, a: Array, b: Array, c: Array) -> Array:
    return select(c, a, b)


@pure("slct.dtype.s32", "d:dtype = a:dtype, b:dtype, c", dtype=_SELECTABLE, evidence=isa_defined)
@pure("slct{.ftz}.dtype.f32", "d:dtype = a:dtype, b:dtype, c", dtype=_SELECTABLE, evidence=isa_defined)
@lowered
def slct(op: Op, a: Array, b: Array, c: Array) -> Array:
    return select((flush(c, F32) if op.ftz else c) >= 0, a, b)


@pure(
    "testp.kind.type",
    "p:pred = a",
    kind="finite infinite number notanumber normal subnormal",
    type="f32 f64",
    evidence=isa_defined,
)
@lowered
def testp(op: Op, a: Array) -> Array:
    bits, size = patterns(op.type), magnitude(a, op.type)
    is_subnormal = (size > 0) & (size < bits.least_normal)
    return {
        "finite": size < bits.infinity,
        "infinite": size == bits.infinity,
        "number": size <= bits.infinity,
        "notanumber": size > bits.infinity,
        "normal": (size < bits.infinity) & ~is_subnormal,  # zero counts as normal
        "subnormal": is_subnormal,
    }[op.kind]
