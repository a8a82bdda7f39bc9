"""mma, wmma.mma and wgmma, dense and sparse, over the reals or the integers."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.instructions.tensor.matrices import kept_columns
from lanewise.sim.numerics.tensor.products import with_zeros
from lanewise.sim.origins.execution import Execution
from lanewise.sim.origins.matrices import operand_bytes, operand_fragment, operand_type, to_matrix, to_slots
from lanewise.specs.types import TYPES

from .graph import Graph
from .nodes import ZERO
from .reading import limits, read, written


def product(graph: Graph, now: Execution) -> list[Array]:
    op, step = now.op, now.step
    a, b, c = (_matrix(graph, now, operand) for operand in "abc")
    if op.sp:
        kept = kept_columns(now.lanes, op.form, now.values["metadata"], now.values["selector"], ordered=False)
        stored = np.broadcast_to(a, (*now.lanes.shape[:2], *a.shape[2:])).reshape(kept.shape)
        a = with_zeros(stored, kept.clip(0, 2 * kept.shape[-1] - 1)).reshape(*now.lanes.shape[:2], kept.shape[1], -1)
    if now.values.get("scale_a") != now.values.get("scale_b"):
        a = graph.neg(a)
    if op.logic == "xor":
        a, c = graph.inverted(a), graph.matmul(a, graph.inverted(b), c)
    d, element = graph.matmul(a, b, c), operand_type(op, "d")
    if op.satfinite:
        d = np.where(graph.within(d, *limits(element)) | (d < 0), d, graph.unfollowed("its sum may saturate"))
    elif element.kind != "float":
        element = TYPES["b32"]
    return [written(to_slots(d, operand_fragment(step, "d")), element)]


def _matrix(graph: Graph, now: Execution, operand: str) -> Array:
    wraps = operand == "c" and not now.op.satfinite
    slots = read(graph, *operand_bytes(now, operand), operand_type(now.op, operand), wraps)
    if operand == "c" and (keep := now.step.effects.accumulates):
        slots = np.where(now.values[keep][..., None], slots, ZERO)
    return to_matrix(slots, operand_fragment(now.step, operand))
