"""wgmma: a warpgroup's asynchronous matrix product, with operands in shared memory.

Each warp works out its own 16 rows.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.lanes import Lanes, Wait
from lanewise.sim.engine.memory import Span
from lanewise.sim.isa.effects import Access, Effects
from lanewise.sim.isa.lowering import lowered, lowers
from lanewise.sim.isa.table import Illegal, Meaning, Op, derives, effect
from lanewise.sim.llvm.values import Untranslatable, Value
from lanewise.sim.native import matrices as native
from lanewise.sim.native.lanes import NativeLanes
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.arithmetic import INSTRUCTION_REQUIRES
from lanewise.specs.evidence import Evidence
from lanewise.specs.fragments import WARPGROUP_WARPS, mma_form, parse_shape, wgmma_accumulator, wgmma_b, wgmma_shapes
from lanewise.specs.layouts.swizzle import CHUNK_BYTES

from . import described
from .descriptors import row_addresses
from .matrices import (
    Registers,
    core_of,
    is_fused,
    kept_columns,
    native_core,
    pack,
    product_evidence,
    product_of,
    read_atoms,
    sparse_product,
    unpack,
)

WARPGROUP: dict[str, Any] = {"sync": "warp", "requires": INSTRUCTION_REQUIRES["wgmma"]}
_SCALES, _TRANSPOSES = {None, 1, -1}, {None, 0, 1}
_SIGNS = {8: 0x80808080, 16: 0x80008000, 32: 0x80000000}


@derives("n", "form", "accumulator", "nd", "scalable", "transposable", "never")
def _legal(op: Op) -> None:
    if op.shape not in wgmma_shapes(op.atype, bool(op.sp)):
        raise Illegal(f"{op.atype} has no shape {op.shape}")
    _, op.n, k = parse_shape(op.shape)
    op.form = mma_form(f"m16n8k{k}", op.atype, bool(op.sp))
    if op.btype not in op.form.types:
        raise Illegal(f"{op.atype} cannot be multiplied by {op.btype}")
    accumulators = mma_form(f"m16n8k{op.form.a.shape[1]}", op.atype).accumulators
    if op.dtype not in accumulators:
        raise Illegal(f"D must be {' or '.join(map(str, accumulators))}")
    op.accumulator, op.nd = op.dtype, op.n * op.dtype.bits // 64
    op.scalable, op.transposable = op.atype.kind == "float", op.atype.bits == 16


def _effects(*described: str) -> Effects:
    accesses = tuple(Access(role, "read", "shared", queue="wgmma", proxy="async") for role in described)
    return Effects(accesses, multiplies=True, accumulates="keep")


def _forms(meaning: Meaning) -> Meaning:
    """Registers every family of types, dense and sparse, with A in shared memory and in registers."""
    families = (
        ("f16 bf16 tf32 e4m3 e5m2", "f16 f32", "", (False, True)),
        ("s8 u8", "s32", "{.satfinite}", (False, True)),
        ("b1", "s32", ".and.popc", (False,)),
    )
    for types, accumulators, extra, sparsities in families:
        for sparse in sparsities:
            shapes = dict.fromkeys(shape for name in types.split() for shape in wgmma_shapes(name, sparse))
            choices: dict[str, Any] = {"shape": " ".join(shapes), "dtype": accumulators, "atype": types, "btype": types}
            choices |= {"sp": "sp"} if sparse else {}
            syntax = f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.shape.dtype.atype.btype{extra}"
            for a, trans_a, effects in (
                ("a:b64", "#trans_a?transposable", _effects("a", "b")),
                ("a:b32*4", "#trans_a?never", _effects("b")),
            ):
                operands = (
                    f"d:b32*nd = d:b32*nd, {a}, b:b64, metadata:b32?sp, #selector?sp, keep:pred, "
                    f"#scale_a?scalable, #scale_b?scalable, {trans_a}, #trans_b?transposable"
                )
                declare = effect(
                    syntax, operands, legal=_legal, evidence=product_evidence, effects=effects, **WARPGROUP, **choices
                )
                declare(meaning)
    return meaning


@_forms
def wgmma(
    lanes: Lanes,
    op: Op,
    d: Registers,
    a: Any,
    b: Array,
    metadata: Array,
    selector: int,
    keep: Array,
    scale_a: int | None,
    scale_b: int | None,
    trans_a: int | None,
    trans_b: int | None,
) -> Registers:
    _check(lanes, (scale_a, scale_b), (trans_a, trans_b))
    shape = lanes.shape
    a = _read_a(lanes, a, bool(trans_a)) if isinstance(a, np.ndarray) else a
    b = _read_b(lanes, op, b, bool(trans_b))
    if scale_a != scale_b:
        a = [atom ^ np.uint32(_SIGNS[op.atype.bits]) for atom in a]
    if not keep.all():
        d = [register * keep for register in d]
    if is_fused(op) and not op.sp:
        return core_of(op)(a, b, d, 2, shape, b.shape[1:])

    tile = wgmma_accumulator(op.n, op.dtype)
    left, c = unpack(a, op.form.a, shape), unpack(d, tile, shape)
    right = unpack(b, wgmma_b(op.form, op.n), b.shape[1:])
    right = right.repeat(len(left) // len(right), axis=0)
    if op.sp:
        kept = kept_columns(lanes, op.form, metadata, selector, ordered=False)
        return pack(sparse_product(op, left, kept, right, c), tile, shape)
    return pack(product_of(op)(left, right, c), tile, shape)


@lowers(wgmma)
def _wgmma(lanes: NativeLanes, op: Op, d: list[Value], a: Any, b: Value, *rest: Any) -> list[Value]:
    core, (_, _, keep, scale_a, scale_b, trans_a, trans_b) = native_core(op), rest
    if lanes.guard is not None or {scale_a, scale_b} - _SCALES or {trans_a, trans_b} - _TRANSPOSES:
        raise Untranslatable("a guard or a bad immediate")
    context, rank = lanes.context, described.rank_of(lanes)
    if isinstance(a, Value):
        described.read_operand(lanes, rank, a, native.A, 2 * rank, 2, bool(trans_a))
        a = native.atoms_at(context + native.A, 4) if scale_a != scale_b else []
    native.put_atoms(context + native.A, [x ^ _SIGNS[op.atype.bits] for x in a] if scale_a != scale_b else a)
    described.read_operand(lanes, rank, b, native.B, 0, op.n // 8, bool(trans_b))
    native.put_accumulators(lanes, d)
    if not keep.all():
        native.clear_accumulators(lanes, len(d), ~keep)
    return native.multiply(lanes, core, 2, op.n // 8, described.DEPTH)


def _check(lanes: Lanes, scales: tuple[int | None, ...], transposes: tuple[int | None, ...]) -> None:
    if not _SCALES.issuperset(scales):
        lanes.fault("invalid-operand", True, "imm-scale-a and imm-scale-b must be 1 or -1")
    if not _TRANSPOSES.issuperset(transposes):
        lanes.fault("invalid-operand", True, "imm-trans-a and imm-trans-b must be 0 or 1")
    count = lanes.batch.warp_count
    if left_over := count % WARPGROUP_WARPS:
        cause = f"wgmma needs a warpgroup of {WARPGROUP_WARPS} warps, but this one has {left_over}"
        lanes.fault("divergence", lanes.warps[:, None] >= count - left_over, cause)


def _per_warp(lanes: Lanes, descriptors: Array) -> Array:
    """Each warp's descriptor, with 1 on each axis along which it is uniform."""
    if descriptors.size == 1 or (descriptors == descriptors.item(0)).all():
        return descriptors[:1, :1, 0]
    warpgroups = lanes.warps // WARPGROUP_WARPS
    leaders = np.searchsorted(warpgroups, warpgroups)
    if descriptors.shape[1] == 1:
        differs = descriptors != descriptors[..., :1]
    else:
        differs = (descriptors != descriptors[:, leaders, :1]) & lanes.active[:, leaders, :1]
    lanes.fault("invalid-operand", differs, "a matrix descriptor must be the same in every thread of a warpgroup")
    return descriptors[:1, :, 0] if (descriptors == descriptors[:1]).all() else descriptors[:, :, 0]


@lru_cache(maxsize=256)
def _rows_of_a(descriptors: tuple[int, ...], ctas: int, warps: tuple[int, ...], transposed: bool) -> Array:
    values, ranks = np.broadcast_arrays(
        np.array(descriptors, np.uint64).reshape(ctas, -1), np.array(warps) % WARPGROUP_WARPS
    )
    addresses = [
        row_addresses(descriptor, 2, 2 * WARPGROUP_WARPS, transposed)[:, 2 * rank : 2 * rank + 2]
        for descriptor, rank in zip(values.ravel().tolist(), ranks.ravel().tolist(), strict=True)
    ]
    return np.stack(addresses).reshape(*values.shape, -1)


def _read_a(lanes: Lanes, descriptors: Array, transposed: bool) -> Array:
    """What the warp's registers would hold: two atoms along K, and the two down M that are the warp's."""
    each = _per_warp(lanes, descriptors)
    rows = _rows_of_a(tuple(each.ravel().tolist()), len(each), tuple(lanes.warps.tolist()), transposed)
    return read_atoms(lanes.reach(rows, CHUNK_BYTES, per_warp=True), 4, transposed)


def _read_b(lanes: Lanes, op: Op, descriptors: Array, transposed: bool) -> Array:
    """B's atoms for each CTA, warpgroup or warp: the fewest that will do."""
    descriptors, depth = _per_warp(lanes, descriptors), op.form.b.registers
    addresses = [row_addresses(value, depth, op.n // 8, transposed) for value in descriptors.ravel().tolist()]
    spans = lanes.reach(np.concatenate(addresses).reshape(*descriptors.shape, -1), CHUNK_BYTES, per_warp=True)
    warpgroups = {warp // WARPGROUP_WARPS for warp in lanes.warps.tolist()}
    if lanes.mask is None and len(lanes.warps) == WARPGROUP_WARPS * len(warpgroups):
        spans = [Span(span.region, span.offsets[:, ::WARPGROUP_WARPS]) for span in spans]
    atoms = read_atoms(spans, depth * op.n // 8, transposed)
    whole = (len(atoms), len(lanes.ctas), atoms.shape[2], WARP_SIZE)
    return atoms if atoms.shape == whole else np.full(whole, atoms)


@effect("wgmma.fence.sync.aligned", evidence=Evidence.MEASURED, effects=Effects(fence="registers"), **WARPGROUP)
@lowered
def fence(lanes: Lanes, op: Op) -> None:
    """Orders register accesses before the next wgmma, which here are never out of order."""


@effect("wgmma.commit_group.sync.aligned", evidence=Evidence.MEASURED, effects=Effects(commits="wgmma"), **WARPGROUP)
@lowered
def commit_group(lanes: Lanes, op: Op) -> None:
    lanes.commit()


@effect(
    "wgmma.wait_group.sync.aligned", "#pending", evidence=Evidence.MEASURED, effects=Effects(waits="wgmma"), **WARPGROUP
)
@lowered
def wait_group(lanes: Lanes, op: Op, pending: int) -> Wait | None:
    return lanes.wait(pending)
