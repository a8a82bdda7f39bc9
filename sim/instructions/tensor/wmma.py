"""wmma: a warp loads, multiplies and stores whole fragments."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.isa.effects import Access, Effects, Mode
from lanewise.sim.isa.table import Illegal, Meaning, Op, derives, effect, pure
from lanewise.sim.numerics.conversions import from_f32, to_f32
from lanewise.specs.fragments import WMMAS, Fragment, fragment_evidence, wmma_fragment
from lanewise.specs.types import TYPES, ElementType, unsigned

from .matrices import PRODUCT, Registers, common_shape, pack, product_evidence, product_of, unpack

SHAPES = " ".join(dict.fromkeys(shape for shape, _ in WMMAS))
ORDERS = "row col"


def _word(element: ElementType) -> ElementType:
    return TYPES["f64" if element.bits == 64 else "b32"]


def _check_operand(operand: str, shape: str, element: ElementType, order: str) -> None:
    if operand == "c":
        if not any(known == shape and element in form.accumulators for (known, _), form in WMMAS.items()):
            raise Illegal(f"{shape} has no accumulator of {element}")
    elif (shape, element) not in WMMAS:
        raise Illegal(f"{element} has no shape {shape}")
    elif element.bits < 8 and order != {"a": "row", "b": "col"}[operand]:
        raise Illegal(f"with {element}, A must be .row and B .col")


@derives("fragment", "word", "count")
def _legal_move(op: Op) -> None:
    operand = op.operand or "c"
    _check_operand(operand, op.shape, op.type, op.order)
    op.fragment, op.word = wmma_fragment(operand, op.shape, op.type), _word(op.type)
    op.count = op.fragment.registers


@cache
def _runs(fragment: Fragment, order: str) -> tuple[Array, Array, int]:
    """A lane's slots in runs that are adjacent in memory: each run's line and place in it, and the runs' bits."""
    rows, columns = np.divmod(fragment.table.T, fragment.shape[1])
    lines, places = (rows, columns) if order == "row" else (columns, rows)
    run = 1
    while 2 * run <= fragment.slots and (places[run] == places[0] + run).all() and (lines[run] == lines[0]).all():
        run *= 2
    return lines[::run], places[::run], run * fragment.bits


def _alignment(op: Op, space: str, run_bits: int) -> int:
    """What a line's address must be a multiple of, for the accesses that ptxas chooses."""
    bits = max(run_bits, 32) if op.type.bits == 16 else run_bits
    is_ldmatrix = space.startswith("shared") and op.operand in ("a", "b") and op.type.bits < bits
    return 16 if is_ldmatrix else bits // 8


def _addresses(lanes: Lanes, op: Op, start: Pointer, stride: Array | None) -> tuple[list[Pointer], np.dtype]:
    """Where each of a lane's runs is, and a dtype of their size."""
    fragment = op.fragment
    pitch = np.full((1, 1, 1), fragment.shape[op.order == "row"]) if stride is None else stride.astype(np.int64)
    for name, value in (("address", start.base), ("stride", pitch)):
        lanes.fault("invalid-operand", value != value[..., :1], f"wmma needs the same {name} in every lane of a warp")
    lines, places, bits = _runs(fragment, op.order)
    size = _alignment(op, start.space or op.space or "", bits)
    for name, misfit in (("address", start.value % size), ("stride", pitch * fragment.bits % (8 * size))):
        lanes.fault("misaligned", misfit != 0, f"the {name} of this wmma must be a multiple of {size} bytes")
    offsets = [(line * pitch + place) * fragment.bits // 8 for line, place in zip(lines, places, strict=True)]
    bases = [start.base + offset.astype(start.base.dtype) for offset in offsets]
    return [Pointer(base, start.offset, start.space) for base in bases], unsigned(bits)


def _move(syntax: str, operands: str, mode: Mode, **choices: str) -> Callable[[Meaning], Meaning]:
    """The ISA writes the state space both before and after the order."""
    common: dict[str, Any] = {"sync": "warp", "legal": _legal_move, "evidence": lambda op: fragment_evidence(op.arch)}
    common |= {"shape": SHAPES, "order": ORDERS, "space": "global shared shared::cta", **choices}
    common["effects"] = lambda op: Effects((Access("start", mode, op.space),))
    after = effect(f"{syntax}.sync.aligned.shape.order{{.space}}.type", operands, **common)
    before = effect(f"{syntax}.sync.aligned.shape.space.order.type", operands, **common)
    return lambda meaning: before(after(meaning))


@_move(
    "wmma.load.operand",
    "d:word*count = [start], stride:s32?",
    "read",
    operand="a b c",
    type="f16 bf16 tf32 f32 f64 s8 u8 s4 u4 b1 s32",
)
def load(lanes: Lanes, op: Op, start: Pointer, stride: Array | None) -> Registers:
    addresses, run = _addresses(lanes, op, start, stride)
    once = addresses[: len(addresses) // op.fragment.layout.copies]
    runs = np.broadcast_arrays(*(lanes.load(address, run)[0] for address in once))
    words = np.stack(runs, -1).view(op.word.raw)
    return [*np.ascontiguousarray(np.moveaxis(words, -1, 0))] * op.fragment.layout.copies


@_move("wmma.store.d", "[start], d:word*count, stride:s32?", "write", type="f16 f32 f64 s32")
def store(lanes: Lanes, op: Op, start: Pointer, d: Registers, stride: Array | None) -> None:
    addresses, run = _addresses(lanes, op, start, stride)
    runs = np.stack(np.broadcast_arrays(*d), -1).view(run)
    for i, address in enumerate(addresses):
        lanes.store(address, [runs[..., i]])


@derives("form", "word", "accumulator", "fragments", "na", "nb", "nc", "nd")
def _legal_mma(op: Op) -> None:
    op.atype, op.btype = op.atype or TYPES["f16"], op.btype or TYPES["f16"]
    if op.atype is not op.btype:
        raise Illegal("A and B must be of one type")
    _check_operand("a", op.shape, op.atype, op.aorder)
    _check_operand("b", op.shape, op.btype, op.border)
    op.form, op.word = WMMAS[op.shape, op.atype], _word(op.atype)
    op.accumulator = max(op.ctype, op.dtype, key=lambda element: element.bits)
    roles = zip("abcc", (op.atype, op.btype, op.ctype, op.dtype), strict=True)
    op.fragments = [wmma_fragment(operand, op.shape, element) for operand, element in roles]
    op.na, op.nb, op.nc, op.nd = (fragment.registers for fragment in op.fragments)


def _mma(tail: str, operands: str | None, accumulators: str, **choices: str) -> Callable[[Meaning], Meaning]:
    types = {"dtype": accumulators, "ctype": accumulators} | (
        {"atype": operands, "btype": operands} if operands else {}
    )
    common: dict[str, Any] = {"shape": SHAPES, "aorder": ORDERS, "border": ORDERS, **types, **choices}
    syntax, registers = (
        f"wmma.mma.sync.aligned.aorder.border.shape{tail}",
        "d:word*nd = a:word*na, b:word*nb, c:word*nc",
    )
    return pure(syntax, registers, legal=_legal_mma, evidence=product_evidence, **PRODUCT, **common)


@_mma(".dtype.atype.btype.ctype.logic.popc", "b1", "s32", logic="and xor")
@_mma(".dtype.atype.btype.ctype{.satfinite}", "s8 u8 s4 u4", "s32")
@_mma("{.rnd}.dtype.atype.btype.ctype", "f64", "f64", rnd="rn rz rm rp")
@_mma(".dtype.atype.btype.ctype", "bf16 tf32", "f32")
@_mma(".dtype.ctype", None, "f16 f32")
def wmma(op: Op, a: Registers, b: Registers, c: Registers) -> Registers:
    """The orders say only how the fragments were loaded. If C and D differ in type, the sum is made in f32."""
    shape = common_shape(a, b, c)
    x, y, z = (unpack(registers, fragment, shape) for registers, fragment in zip((a, b, c), op.fragments, strict=False))
    if op.ctype is not op.accumulator:
        z = to_f32(z, op.ctype).view(np.uint32)
    d = product_of(op)(x, y, z)
    if op.dtype is not op.accumulator:
        d = from_f32(np.ascontiguousarray(d).view(np.float32), op.dtype)
    return pack(d, op.fragments[3], shape)
