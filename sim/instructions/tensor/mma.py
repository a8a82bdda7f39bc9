"""mma and mma.sp: a warp's matrix product, from registers to registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.isa.lowering import lowers_together
from lanewise.sim.isa.table import Illegal, Op, derives, effect, pure
from lanewise.sim.llvm.values import Value
from lanewise.sim.native import matrices as native
from lanewise.sim.native.lanes import NativeLanes
from lanewise.sim.numerics.formats import encode
from lanewise.specs.errors import UnsupportedError
from lanewise.specs.fragments import MMAS, fragment_evidence, m8n8k4_fragment, mma_form
from lanewise.specs.types import TYPES

from .matrices import (
    PRODUCT,
    Registers,
    common_shape,
    core_of,
    is_fused,
    kept_columns,
    native_core,
    pack,
    product_evidence,
    product_of,
    rule_of,
    sparse_product,
    unpack,
)


@derives("form", "accumulator", "word", "na", "nb", "nc")
def _legal(op: Op) -> None:
    try:
        op.form = mma_form(op.shape, op.atype, sparse=bool(op.sp))
    except UnsupportedError as error:
        raise Illegal(str(error)) from None
    if op.btype not in op.form.types:
        raise Illegal(f"{op.atype} cannot be multiplied by {op.btype}")
    if op.ctype not in op.form.accumulators or op.dtype is not op.ctype:
        raise Illegal(f"C and D must both be {' or '.join(map(str, op.form.accumulators))}")
    op.accumulator, op.word = op.ctype, TYPES["f64" if op.atype.bits == 64 else "b32"]
    op.na, op.nb, op.nc = op.form.a.registers, op.form.b.registers, op.form.c(op.ctype).registers


def _requires(op: Op) -> str:
    return "sm_80" if op.logic == "and" else op.form.requires


def _family(operands: str, accumulators: str, sparse: bool = False) -> dict[str, Any]:
    forms = [form for form in MMAS if form.sparse == sparse and form.types[0].name in operands.split()]
    shapes = " ".join(dict.fromkeys(form.shape for form in forms))
    choices = {"shape": shapes, "atype": operands, "btype": operands, "ctype": accumulators, "dtype": accumulators}
    return {"legal": _legal, "requires": _requires, "evidence": product_evidence, **PRODUCT, **choices}


FLOATS, INTEGERS = "f16 bf16 tf32 e4m3 e5m2", "s8 u8 s4 u4"
DENSE = "d:word*nc = a:word*na, b:word*nb, c:word*nc"
SPARSE, SP = f"{DENSE}, metadata:b32, #selector", "sp sp::ordered_metadata"
TAIL = "dtype.atype.btype.ctype"
_GRID_ROWS, _GRID_COLUMNS = 4, 8  # of products, as the workspace allows


@pure(f"mma.sync.aligned.shape.row.col.{TAIL}.logic.popc", DENSE, logic="and xor", **_family("b1", "s32"))
@pure(f"mma.sync.aligned.shape.row.col{{.satfinite}}.{TAIL}", DENSE, **_family(INTEGERS, "s32"))
@pure(f"mma.sync.aligned.shape.row.col{{.rnd}}.{TAIL}", DENSE, rnd="rn rz rm rp", **_family("f64", "f64"))
@pure(f"mma.sync.aligned.shape.row.col.{TAIL}", DENSE, **_family(FLOATS, "f16 f32"))
def mma(op: Op, a: Any, b: Any, c: Any) -> Registers:
    if is_fused(op) and not rule_of(op).is_narrow:
        return core_of(op).on_registers(a, b, c)
    form, tile, shape = op.form, op.form.c(op.ctype), common_shape(a, b, c)
    d = product_of(op)(unpack(a, form.a, shape), unpack(b, form.b, shape), unpack(c, tile, shape))
    return pack(d, tile, shape)


@lowers_together(mma)
def _mma(lanes: NativeLanes, op: Op, products: list[list[list[Value]]]) -> list[list[Value]]:
    core, depth = native_core(op), op.nb
    results: dict[int, list[Value]] = {}
    for grid in _grids(products):
        a, b = [products[row[0]][0] for row in grid], [products[number][1] for number in grid[0]]
        numbers = [number for column in zip(*grid, strict=True) for number in column]
        native.put_atoms(lanes.context + native.A, [x[2 * k + i] for k in range(depth) for x in a for i in (0, 1)])
        native.put_atoms(lanes.context + native.B, [y[k] for k in range(depth) for y in b])
        native.put_accumulators(lanes, [atom for number in numbers for atom in products[number][2]])
        d = native.multiply(lanes, core, 2 * len(a), len(b), depth)
        results |= {number: d[i * op.nc :][: op.nc] for i, number in enumerate(numbers)}
    return [results[number] for number in range(len(products))]


def _grids(products: list[list[list[Value]]]) -> Iterator[list[list[int]]]:
    """Their numbers, in rectangles whose rows share A and whose columns share B. Each is then decoded once."""
    by_a, by_bs = defaultdict(list), defaultdict(list)
    for number, (a, _, _) in enumerate(products):
        by_a[tuple(atom.name for atom in a)].append(number)
    for numbers in by_a.values():
        for row in (numbers[start : start + _GRID_COLUMNS] for start in range(0, len(numbers), _GRID_COLUMNS)):
            by_bs[tuple(atom.name for number in row for atom in products[number][1])].append(row)
    for rows in by_bs.values():
        yield from (rows[start : start + _GRID_ROWS] for start in range(0, len(rows), _GRID_ROWS))


@effect(f"mma.sp.sync.aligned.shape.row.col{{.satfinite}}.{TAIL}", SPARSE, sp=SP, **_family(INTEGERS, "s32", True))
@effect(f"mma.sp.sync.aligned.shape.row.col.{TAIL}", SPARSE, sp=SP, **_family(FLOATS, "f16 f32", True))
def mma_sparse(
    lanes: Lanes, op: Op, a: Registers, b: Registers, c: Registers, metadata: Any, selector: int
) -> Registers:
    form, tile, shape = op.form, op.form.c(op.ctype), lanes.shape
    kept = kept_columns(lanes, form, metadata, selector, ordered=op.sp != "sp")
    d = sparse_product(op, unpack(a, form.a, shape), kept, unpack(b, form.b, shape), unpack(c, tile, shape))
    return pack(d, tile, shape)


@derives("nc", "nd")
def _legal_m8n8k4(op: Op) -> None:
    if op.dtype.bits < op.ctype.bits:
        raise Illegal("D must be f32 when C is")
    op.nc, op.nd = (m8n8k4_fragment("c", t.name).registers for t in (op.ctype, op.dtype))


@pure(
    "mma.sync.aligned.m8n8k4.aorder.border.dtype.f16.f16.ctype",
    "d:b32*nd = a:b32*2, b:b32*2, c:b32*nc",
    legal=_legal_m8n8k4,
    evidence=lambda op: fragment_evidence(op.arch),
    aorder="row col",
    border="row col",
    dtype="f16 f32",
    ctype="f16 f32",
    **PRODUCT,
)
def mma_m8n8k4(op: Op, a: Registers, b: Registers, c: Registers) -> Registers:
    """From sm_80 on there is no such tensor-core instruction: these are the f32 operations that ptxas emits."""
    shape = common_shape(a, b, c)
    x = unpack(a, m8n8k4_fragment("a", op.aorder), shape).view(np.float16).astype(np.float32)
    y = unpack(b, m8n8k4_fragment("b", op.border), shape).view(np.float16).astype(np.float32)
    z = unpack(c, m8n8k4_fragment("c", op.ctype.name), shape).view(op.ctype.dtype).astype(np.float32)
    p = [x[..., k, None] * y[..., None, k, :] for k in range(4)]  # exact, so each sum below is an fma
    d = z + (p[0] + p[1]) + (p[2] + p[3]) if op.dtype.bits == 16 else z + (0 + p[0] + p[1] + p[2] + p[3])
    return pack(encode(d.astype(np.float64), op.dtype), m8n8k4_fragment("c", op.dtype.name), shape)
