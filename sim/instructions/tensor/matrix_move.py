"""ldmatrix, stmatrix and movmatrix: 8 × 8 matrices of 16-bit elements, one to a register."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.sim.address_map import WINDOW_BITS, WINDOWS, generic_start
from lanewise.sim.engine.lanes import LANE, Lanes
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.isa.effects import Access, Effects, Mode
from lanewise.sim.isa.lowering import lowers
from lanewise.sim.isa.table import Op, derives, effect, pure
from lanewise.sim.llvm.values import Untranslatable, Value, joined
from lanewise.sim.native import matrices as native
from lanewise.sim.native.accesses import Reach
from lanewise.sim.native.lanes import NativeLanes, NativePointer
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.banks import ROW_BYTES
from lanewise.specs.fragments import (
    MATRIX_COUNTS,
    MATRIX_REQUIRES,
    fragment_evidence,
    matrix_fragment,
    matrix_suppliers,
)

from .matrices import Registers, common_shape, pack, read_atoms, unpack


@derives("count")
def _legal(op: Op) -> None:
    op.count = int(op.number[1:])


def _rows(op: Op, mode: Mode) -> Effects:
    return Effects((Access("row", mode, op.space, ROW_BYTES, lanes=8 * op.count, is_row=True, confined="cta"),))


def _common(opcode: str) -> dict[str, Any]:
    return {"sync": "warp", "requires": MATRIX_REQUIRES[opcode], "evidence": lambda op: fragment_evidence(op.arch)}


def _require_shared(lanes: Lanes, op: Op, address: Pointer) -> None:
    if not (op.space or address.space):
        outside = (address.value >> WINDOW_BITS != WINDOWS["shared"]) & (8 * op.count > LANE)
        lanes.fault("invalid-operand", outside, f"{op.opcode} needs an address in shared memory")


MEMORY: dict[str, Any] = {
    "legal": _legal,
    "number": " ".join(f"x{count}" for count in MATRIX_COUNTS),
    "space": "shared shared::cta",
}


@effect(
    "ldmatrix.sync.aligned.m8n8.number{.trans}{.space}.b16",
    "d:b32*count = [row]",
    effects=lambda op: _rows(op, "read"),
    **MEMORY,
    **_common("ldmatrix"),
)
def ldmatrix(lanes: Lanes, op: Op, row: Pointer) -> Registers:
    _require_shared(lanes, op, row)
    return read_atoms(lanes.reach(row, ROW_BYTES), op.count, op.trans)


@effect(
    "stmatrix.sync.aligned.m8n8.number{.trans}{.space}.b16",
    "[row], a:b32*count",
    effects=lambda op: _rows(op, "write"),
    **MEMORY,
    **_common("stmatrix"),
)
def stmatrix(lanes: Lanes, op: Op, row: Pointer, a: Registers) -> None:
    _require_shared(lanes, op, row)
    shape = common_shape(a)
    rows = unpack(a, matrix_fragment(op.count, op.trans), shape).view(np.uint64).reshape(*shape[:2], -1, 2)
    words = np.zeros((2, *shape[:2], WARP_SIZE), np.uint64)
    words[..., matrix_suppliers(op.count).holders()[0][:, 0]] = rows.transpose(3, 0, 1, 2)
    lanes.store(row, words)


@pure("movmatrix.sync.aligned.m8n8.trans.b16", "d:b32 = a:b32", **_common("movmatrix"))
def movmatrix(op: Op, a: np.ndarray) -> np.ndarray:
    shape = common_shape([a])
    return pack(unpack([a], matrix_fragment(), shape), matrix_fragment(trans=True), shape)[0]


def _in_shared(lanes: NativeLanes, op: Op, row: NativePointer) -> NativePointer:
    if space := row.space or op.space:
        if not space.startswith("shared"):
            raise Untranslatable(f"rows in {space} memory")
        return NativePointer(row.value, space)
    place = row.value - generic_start("shared", op.arch)
    lanes.hand_back((place >> 32 != 0) & (8 * op.count > LANE))
    return NativePointer(place, "shared::cluster")


@lowers(ldmatrix)
def _ldmatrix(lanes: NativeLanes, op: Op, row: NativePointer) -> list[Value]:
    row, to = _in_shared(lanes, op, row), lanes.context + native.B
    reach = Reach(op.arch, str(row.space), False, ROW_BYTES)
    lanes.hand_back(~native.read_rows(lanes.context, reach, row.value, to, op.count, op.trans))
    return native.atoms_at(to, op.count)


def _as_stored(atom: Value, trans: bool) -> Value:
    """A register's elements in the order of the matrix's rows."""
    order = np.argsort(matrix_fragment(1, trans).table.ravel())
    return atom.spread(WARP_SIZE).recast(np.uint16).pick(order).recast(np.uint32)


@lowers(stmatrix)
def _stmatrix(lanes: NativeLanes, op: Op, row: NativePointer, a: list[Value]) -> None:
    rows = joined([_as_stored(atom, op.trans) for atom in a] * (native.AT_ONCE // op.count))
    lanes.store_run(_in_shared(lanes, op, row), rows, lanes.code.value(8 * op.count > LANE))


@lowers(movmatrix)
def _movmatrix(op: Op, a: Value) -> Value:
    return _as_stored(a, True)
