"""Where the bytes of matrices go. Arrays are by (CTA, warp, lane, ...), and hold marks, bits or numbers alike."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.isa.table import Op
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.fragments import Fragment, m8n8k4_fragment, matrix_fragment, wgmma_accumulator, wgmma_b
from lanewise.specs.types import TYPES, ElementType

from .execution import Execution
from .marks import joined, split


def is_wgmma(step: Step) -> bool:
    return step.effects.issues == "wgmma"


def operand_type(op: Op, operand: str) -> ElementType:
    """Of a tensor-core product's "a", "b", "c" or "d"."""
    return {"a": op.atype, "b": op.btype, "c": op.ctype or op.dtype, "d": op.dtype}[operand] or TYPES["f16"]


def operand_fragment(step: Step, operand: str) -> Fragment:
    """For wgmma, one warp's share, as if it were all in registers."""
    op, is_sum = step.op, operand in "cd"
    if op.fragments:
        return op.fragments["abcd".index(operand)]
    if op.form is None:
        if is_sum:
            return m8n8k4_fragment("c", operand_type(op, operand).name)
        return m8n8k4_fragment(operand, op.aorder if operand == "a" else op.border)
    if is_sum:
        return wgmma_accumulator(op.n, op.dtype) if is_wgmma(step) else op.form.c(op.ctype)
    return op.form.a if operand == "a" else wgmma_b(op.form, op.n) if is_wgmma(step) else op.form.b


def operand_bytes(now: Execution, operand: str) -> tuple[Array, Array]:
    """The marks and the bits of "a", "b" or "c", as `operand_fragment` lays them out."""
    role = "d" if operand == "c" and is_wgmma(now.step) else operand
    if now.role(role).count:
        return now.marks(role), now.bits(role)
    rows, fragment = now.fetched[0 if operand == "a" else -1], operand_fragment(now.step, operand)
    assert rows.bits is not None
    marks, bits = (
        from_rows(x, fragment.registers, bool(now.values[f"trans_{operand}"])) for x in (rows.marks, rows.bits)
    )
    return marks, bits


@cache
def first_holders(fragment: Fragment) -> Array:
    """For each element, lane × slots + slot of the copy that an instruction reads: the one in the lowest register."""
    table, packed = fragment.table, fragment.register_bits // fragment.bits
    lanes, slots = np.nonzero(table >= 0)
    order = np.lexsort((slots, lanes, slots // packed))[::-1]
    places = np.empty(fragment.layout.size, np.intp)
    places[table[lanes, slots][order]] = (lanes * fragment.slots + slots)[order]
    return places


def to_matrix(slots: Array, fragment: Fragment) -> Array:
    """From (CTA, warp, lane, slot, ...) to (CTA, warp, *fragment.shape, ...)."""
    ctas, warps, _, _, *rest = slots.shape
    flat = np.broadcast_to(slots, (ctas, warps, WARP_SIZE, fragment.slots, *rest)).reshape(ctas, warps, -1, *rest)
    return flat.take(first_holders(fragment), 2).reshape(ctas, warps, *fragment.shape, *rest)


def to_slots(matrix: Array, fragment: Fragment) -> Array:
    """The reverse of `to_matrix`."""
    flat = matrix.reshape(*matrix.shape[:2], -1, *matrix.shape[2 + len(fragment.shape) :])
    return flat.take(fragment.table, 2)


def from_rows(rows: Array, count: int, trans: bool) -> Array:
    """The bytes of `count` registers, as ldmatrix makes them of eight rows of 16 bytes each."""
    ctas, warps, given, size = rows.shape
    rows = rows[:, :, : 8 * count] if given > 1 else np.broadcast_to(rows, (ctas, warps, 8 * count, size))
    atoms = rows.reshape(ctas, warps, count, 64, 2).take(matrix_fragment(1, trans).table, 3)
    return atoms.transpose(0, 1, 3, 2, 4, 5).reshape(ctas, warps, WARP_SIZE, -1)


def to_rows(registers: Array, count: int, trans: bool) -> Array:
    """The row that each lane stores in stmatrix."""
    rows = to_matrix(split(registers, 2), matrix_fragment(count, trans)).reshape(*registers.shape[:2], 8 * count, -1)
    return np.tile(rows, (1, 1, WARP_SIZE // (8 * count), 1))


def from_byte_rows(rows: Array, fragment: Fragment) -> Array:
    """As `from_rows`, for a matrix of bytes."""
    rows = np.broadcast_to(rows, (*rows.shape[:2], WARP_SIZE, rows.shape[3]))
    return to_slots(rows[:, :, : fragment.shape[0]], fragment)


def to_byte_rows(registers: Array, fragment: Fragment) -> Array:
    return np.tile(to_matrix(registers, fragment), (1, 1, WARP_SIZE // fragment.shape[0], 1))


def transposed(register: Array) -> Array:
    """As by movmatrix."""
    return joined(to_slots(to_matrix(split(register, 2), matrix_fragment()), matrix_fragment(trans=True)))
