"""Moves between tensor memory and registers, and from shared memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.engine.tensor_memory import CellSpan, by_lane, by_warp, refuse, whole_warps
from lanewise.sim.instructions.tensor.matrices import unpacked
from lanewise.sim.isa.effects import TENSOR, Access, Effects
from lanewise.sim.isa.table import Illegal, Op, derives, effect
from lanewise.specs import tensor_memory as spec
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.evidence import Evidence
from lanewise.specs.tensor_memory import BAND, LANE_SHIFT, MOST_REGISTERS, QUARTERS

from .descriptors import SharedMatrix
from .issue import GROUPED, address_of, described, issues, queued_cells, uniform


@derives("count", "repeats", "is_split")
def _move(op: Op) -> None:
    op.repeats, op.is_split = int(op.number[1:]), op.shape == spec.SPLIT_SHAPE
    op.count = spec.move_fragment(op.shape).registers * op.repeats
    if op.count > MOST_REGISTERS:
        raise Illegal(f"it would move {op.count} registers, and the most is {MOST_REGISTERS}")


_MOVE: dict[str, Any] = {
    "shape": " ".join(spec.MOVE_SHAPES),
    "number": " ".join(spec.REPEATS),
    "legal": _move,
    "sync": "warp",
    "requires": spec.REQUIRES,
}


def moved_cells(op: Op, split: int | None) -> spec.Pattern:
    return spec.move_pattern(op.shape, op.repeats, bool(op.halves), split or 0)


def _cells(lanes: Lanes, op: Op, a: Pointer, split: int | None) -> CellSpan:
    addresses = uniform(lanes, address_of(a), "the address in tensor memory")
    pattern = moved_cells(op, split)
    threads = lanes.threads[..., 0][whole_warps(lanes)]
    ctas, warps = np.divmod(threads // WARP_SIZE, lanes.batch.warp_count)
    first, own = addresses >> LANE_SHIFT, warps % QUARTERS * WARP_SIZE
    for i in np.flatnonzero((first < own) | (first + pattern.last_lane >= own + WARP_SIZE))[:1]:
        cause = (
            f"uses lanes {first[i]} to {first[i] + pattern.last_lane} of tensor memory, and warp {warps[i]} may use "
            f"only its quarter, {own[i]} to {own[i] + WARP_SIZE - 1}"
        )
        refuse(lanes, Kind.OUT_OF_BOUNDS, threads[i], cause)
    for i in np.flatnonzero(first % BAND)[:1]:
        refuse(lanes, Kind.MISALIGNED, threads[i], f"starts at lane {first[i]}, which is not a multiple of {BAND}")
    return lanes.batch.tensor.reach(lanes, "a", threads, ctas, addresses, pattern)


@effect(
    "tcgen05.ld.sync.aligned.shape.number{.halves}.b32",
    "r:b32*count = [a], #split?is_split",
    halves="pack::16b",
    effects=Effects((Access("a", "read", TENSOR),)),
    **_MOVE,
)
def load(lanes: Lanes, op: Op, a: Pointer, split: int | None) -> Array:
    words = lanes.batch.tensor.read(lanes, _cells(lanes, op, a, split))
    return by_lane(lanes, words[:, :, 0] & 0xFFFF | words[:, :, 1] << 16 if op.halves else words[:, :, 0])


@effect(
    "tcgen05.st.sync.aligned.shape.number{.halves}.b32",
    "[a], #split?is_split, r:b32*count",
    halves="unpack::16b",
    evidence=lambda op: Evidence.INFERRED if op.halves else Evidence.PUBLISHED,  # that it clears the upper halves
    effects=Effects((Access("a", "write", TENSOR),)),
    **_MOVE,
)
def store(lanes: Lanes, op: Op, a: Pointer, split: int | None, r: list[Array]) -> None:
    words = by_warp(lanes, np.stack(np.broadcast_arrays(*r)))
    words = np.stack([words & 0xFFFF, words >> 16], 2) if op.halves else words[:, :, None]
    lanes.batch.tensor.write(lanes, _cells(lanes, op, a, split), words)


@derives("layout", "cells", "first_lanes", "matrix")
def _copy(op: Op) -> None:
    op.layout = ".".join(filter(None, (op.shape, op.warps)))
    if op.layout not in spec.COPY_SHAPES:
        raise Illegal(f"the shapes are {', '.join(spec.COPY_SHAPES)}")
    if bool(op.wide) != bool(op.packed):
        raise Illegal("the formats of the destination and the source go together")
    op.cells = spec.copy_pattern(op.layout)
    rows, words, _ = op.cells.lanes.shape
    op.first_lanes, op.matrix = range(WARP_SIZE) if rows == QUARTERS else (0,), SharedMatrix(rows, words // 4)


@effect(
    "tcgen05.cp.cta_group.shape{.warps}{.wide}{.packed}",
    "[to], source:b64",
    shape=" ".join(dict.fromkeys(shape.partition(".")[0] for shape in spec.COPY_SHAPES)),
    warps="warpx2::02_13 warpx2::01_23 warpx4",
    wide="b8x16",
    packed="b6x16_p32",
    legal=_copy,
    evidence=lambda op: Evidence.INFERRED if op.packed or op.shape == "4x256b" else Evidence.PUBLISHED,
    effects=lambda op: Effects((queued_cells("to", "write"), described("source", op))),
    **GROUPED,
)
def copy(lanes: Lanes, op: Op, to: Pointer, source: Array) -> None:
    for issue, (address, descriptor) in issues(lanes, op, to, source):
        cells = issue.cells("to", address, op.cells, op.first_lanes)
        chunks = op.matrix.read(issue, "source", descriptor)
        data = unpacked(chunks, 6) if op.packed else chunks
        issue.write(cells, data.view(np.uint32).reshape(-1, *op.cells.lanes.shape[:2], 1))
