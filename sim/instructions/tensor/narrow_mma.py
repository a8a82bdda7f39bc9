"""sm_120's mma with a .kind: on fp8, fp6 and fp4 in any mix, with or without block scales."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.isa.table import Illegal, Op, derives, effect, pure
from lanewise.sim.numerics.tensor.narrow import narrow_product
from lanewise.sim.numerics.tensor.products import float_product
from lanewise.specs.architectures import BLACKWELL, WARP_SIZE
from lanewise.specs.arithmetic import Arithmetic, arithmetic, narrow_arithmetic
from lanewise.specs.fragments import mma_form, scale_suppliers
from lanewise.specs.types import ElementType

from .matrices import PRODUCT, Registers, Shape, common_shape, pack, unpack

_TYPES = "e4m3 e5m2 e3m2 e2m3 e2m1"
# For each kind, the scale types that go with each count of blocks. The first count is the default.
_SCALES = {
    "kind::mxf8f6f4": {1: "ue8m0"},
    "kind::mxf4": {2: "ue8m0"},
    "kind::mxf4nvf4": {2: "ue8m0", 4: "ue8m0 ue4m3"},
}


@derives("form", "nc", "is_packed", "blocks")
def _legal(op: Op) -> None:
    """Its fragments are those of integers as wide as its elements' containers."""
    op.is_packed = "m16n8k64" in op.modifiers
    op.form = mma_form("m16n8k64", "u4") if op.is_packed else mma_form("m16n8k32", "u8")
    if op.dtype is not op.ctype:
        raise Illegal("C and D must have one type")
    op.nc = op.form.c(op.ctype).registers
    if op.stype:
        counts = _SCALES[op.kind]
        if len(counts) > 1 and not op.scale_vec:
            raise Illegal(f".{op.kind} needs a .scale_vec")
        op.blocks = int(op.scale_vec[-2]) if op.scale_vec else min(counts)
        if op.stype.name not in counts.get(op.blocks, "").split():
            raise Illegal(f".{op.kind} has no {op.blocks} scales of .{op.stype} in a row")


def _is_plain(op: Op) -> bool:
    return op.atype.bits == op.btype.bits == 8 and not op.stype


@cache
def narrow_rule(op: Op) -> Arithmetic:
    if _is_plain(op):  # which on sm_100 ptxas expands, as it does without the .kind
        return arithmetic(op.arch, "mma", op.atype, op.btype, op.ctype)
    return narrow_arithmetic(op.arch, op.atype, op.btype, op.ctype, op.stype, op.is_packed)


def elements_in(op: Op, containers: Array, type: ElementType) -> Array:
    """Unless they are packed, four bits lie in the middle of their byte's low six."""
    return containers >> 2 if type.bits == 4 and not op.is_packed else containers


def _product(op: Op, shape: Shape, a: Registers, b: Registers, c: Registers, *scales: Array) -> Registers:
    x, y = (
        elements_in(op, unpack(a, op.form.a, shape), op.atype),
        elements_in(op, unpack(b, op.form.b, shape), op.btype),
    )
    tile = op.form.c(op.ctype)
    multiply: Callable[..., Array] = narrow_product if scales else float_product
    return pack(multiply(x, y, unpack(c, tile, shape), narrow_rule(op), *scales), tile, shape)


_COMMON: dict[str, Any] = {
    "legal": _legal,
    "requires": lambda op: BLACKWELL if _is_plain(op) else "sm_120f",
    **PRODUCT,
}
_OPERANDS = "d:b32*nc = a:b32*4, b:b32*2, c:b32*nc"
_TAIL = "dtype.atype.btype.ctype"


@pure(
    f"mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.{_TAIL}",
    _OPERANDS,
    atype=_TYPES,
    btype=_TYPES,
    ctype="f16 f32",
    dtype="f16 f32",
    **_COMMON,
)
def narrow_mma(op: Op, a: Registers, b: Registers, c: Registers) -> Registers:
    return _product(op, common_shape(a, b, c), a, b, c)


_SCALED: dict[str, Any] = _COMMON | {
    "operands": f"{_OPERANDS}, scales_a:b32, select_a:u16*2, scales_b:b32, select_b:u16*2",
    "ctype": "f32",
    "dtype": "f32",
}


@effect(
    f"mma.sync.aligned.m16n8k32.row.col.kind.block_scale{{.scale_vec}}.{_TAIL}.stype",
    kind="kind::mxf8f6f4",
    scale_vec="scale_vec::1X",
    atype=_TYPES,
    btype=_TYPES,
    stype="ue8m0",
    **_SCALED,
)
@effect(
    f"mma.sync.aligned.m16n8k64.row.col.kind.block_scale{{.scale_vec}}.{_TAIL}.stype",
    kind="kind::mxf4 kind::mxf4nvf4",
    scale_vec="scale_vec::2X scale_vec::4X",
    atype="e2m1",
    btype="e2m1",
    stype="ue8m0 ue4m3",
    **_SCALED,
)
def scaled_mma(
    lanes: Lanes,
    op: Op,
    a: Registers,
    b: Registers,
    c: Registers,
    scales_a: Array,
    select_a: Registers,
    scales_b: Array,
    select_b: Registers,
) -> Registers:
    shape = common_shape(a, b, c, [scales_a, scales_b], select_a, select_b)
    of_rows = _selected(lanes, op, "a", shape, scales_a, *select_a)
    of_columns = _selected(lanes, op, "b", shape, scales_b, *select_b)
    return _product(op, shape, a, b, c, of_rows, of_columns.swapaxes(1, 2))


def _selected(lanes: Lanes, op: Op, operand: str, shape: Shape, words: Array, byte: Array, thread: Array) -> Array:
    data = np.ascontiguousarray(np.broadcast_to(words, shape)).view(np.uint8).reshape(-1, WARP_SIZE, 4)
    return data[np.arange(len(data))[:, None, None], *scale_places(lanes, op, operand, shape, byte, thread)]


def scale_places(lanes: Lanes, op: Op, operand: str, shape: Shape, byte: Array, thread: Array) -> tuple[Array, Array]:
    """The lane and the byte of each warp's scales, by row of A or column of B, and by block."""
    suppliers = scale_suppliers(operand)
    for name, given, valid in (("byte", byte, range(0, 4, op.blocks)), ("thread", thread, range(len(suppliers)))):
        if given.size > 1 or given.item() not in valid:
            wrong = ~np.isin(given, valid) | (given != given[..., :1])
            cause = f"must be {' or '.join(map(str, valid))} here, and the same in all lanes"
            lanes.fault(Kind.INVALID_OPERAND, wrong, f"the {name} selector of {operand.upper()}'s scales {cause}")
    byte, thread = (np.broadcast_to(selector[..., 0], shape[:2]).ravel() for selector in (byte, thread))
    return suppliers[thread % len(suppliers), :, None], (byte[:, None, None] + np.arange(op.blocks)) % 4
