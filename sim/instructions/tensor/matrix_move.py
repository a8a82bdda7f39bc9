"""ldmatrix, stmatrix and movmatrix: 8 × 8 matrices of 16-bit elements, one to a register, and matrices of bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.sim.address_map import WINDOW_BITS, WINDOWS, generic_start
from lanewise.sim.engine.lanes import LANE, Lanes
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.isa.effects import Access, Effects, Mode
from lanewise.sim.isa.lowering import lowers
from lanewise.sim.isa.table import Illegal, Op, derives, effect, pure
from lanewise.sim.llvm.values import Untranslatable, Value, joined
from lanewise.sim.native import matrices as native
from lanewise.sim.native.accesses import Reach
from lanewise.sim.native.lanes import NativeLanes, NativePointer
from lanewise.specs.architectures import BLACKWELL, WARP_SIZE
from lanewise.specs.banks import ROW_BYTES
from lanewise.specs.evidence import Evidence
from lanewise.specs.fragments import (
    MATRIX_COUNTS,
    MATRIX_REQUIRES,
    byte_matrix_fragment,
    fragment_evidence,
    matrix_fragment,
    matrix_suppliers,
)

from .matrices import Registers, common_shape, pack, read_atoms, unpack, unpacked

_PACKED_BITS = {"b4x16_p64": 4, "b6x16_p32": 6}  # of each of a row's 16 elements, which padding follows


@derives("count")
def _legal(op: Op) -> None:
    op.count = int(op.number[1:])


@derives("count", "byte_fragment", "packed_bits")
def _legal_bytes(op: Op) -> None:
    shape = next(word for word in op.modifiers if word in ("m8n16", "m16n16", "m16n8"))
    if (shape, op.number) == ("m16n16", "x4"):
        raise Illegal(".m16n16 moves one or two matrices")
    op.byte_fragment = byte_matrix_fragment(shape, int(op.number[1:]))
    op.count, op.packed_bits = op.byte_fragment.registers, _PACKED_BITS.get(op.source_format)


def _rows(op: Op, mode: Mode) -> Effects:
    size = ROW_BYTES * (op.packed_bits or 8) // 8
    return Effects((Access("row", mode, op.space, size, ROW_BYTES, lanes=8 * op.count, is_row=True, confined="cta"),))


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


_BYTES: dict[str, Any] = MEMORY | {"legal": _legal_bytes, "sync": "warp", "requires": BLACKWELL}
_LOADS: dict[str, Any] = _BYTES | {"operands": "d:b32*count = [row]", "effects": lambda op: _rows(op, "read")}
# No source but the order of everything else says that packed elements start at the lowest bits.
_UNPACKS: dict[str, Any] = _LOADS | {"source_format": " ".join(_PACKED_BITS), "evidence": Evidence.INFERRED}


@effect("ldmatrix.sync.aligned.m16n16.number.trans{.space}.b8", **_LOADS)
@effect("ldmatrix.sync.aligned.m16n16.number.trans{.space}.b8x16.source_format", **_UNPACKS)
@effect("ldmatrix.sync.aligned.m8n16.number{.space}.b8x16.source_format", **_UNPACKS)
def ldmatrix_of_bytes(lanes: Lanes, op: Op, row: Pointer) -> Registers:
    _require_shared(lanes, op, row)
    words = lanes.load(row, np.dtype(np.uint32), (op.packed_bits or 8) // 2)
    shape = (*words.shape[1:3], WARP_SIZE)
    given = np.broadcast_to(words, (len(words), *shape))[..., : 8 * op.count]
    rows = np.ascontiguousarray(np.moveaxis(given, 0, -1)).view(np.uint8)
    return pack(unpacked(rows, op.packed_bits) if op.packed_bits else rows, op.byte_fragment, shape)


@effect(
    "stmatrix.sync.aligned.m16n8.number.trans{.space}.b8",
    "[row], a:b32*count",
    effects=lambda op: _rows(op, "write"),
    **_BYTES,
)
@effect(
    "stmatrix.sync.aligned.m8n8.number{.trans}{.space}.b16",
    "[row], a:b32*count",
    effects=lambda op: _rows(op, "write"),
    **MEMORY,
    **_common("stmatrix"),
)
def stmatrix(lanes: Lanes, op: Op, row: Pointer, a: Registers) -> None:
    _require_shared(lanes, op, row)
    shape, fragment = common_shape(a), op.byte_fragment or matrix_fragment(op.count, op.trans)
    rows = unpack(a, fragment, shape).view(np.uint64).reshape(*shape[:2], -1, 2)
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
    if op.byte_fragment:
        raise Untranslatable("a matrix of bytes")
    rows = joined([_as_stored(atom, op.trans) for atom in a] * (native.AT_ONCE // op.count))
    lanes.store_run(_in_shared(lanes, op, row), rows, lanes.code.value(8 * op.count > LANE))


@lowers(movmatrix)
def _movmatrix(op: Op, a: Value) -> Value:
    return _as_stored(a, True)
