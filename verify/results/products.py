"""mma, wmma.mma and wgmma, dense, sparse and with block scales, over the reals or the integers."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.instructions.tensor.matrices import kept_columns
from lanewise.sim.instructions.tensor.narrow_mma import elements_in, scale_places
from lanewise.sim.numerics.tensor.products import with_zeros
from lanewise.sim.origins.execution import Execution
from lanewise.sim.origins.matrices import operand_bytes, operand_fragment, operand_type, to_matrix, to_slots
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.types import TYPES, ElementType

from .graph import Graph
from .nodes import ZERO
from .reading import limits, read, read_narrow, written

FACTORS = ("a", "b", "c", "d", "scales_a", "scales_b")  # the roles that may be data, unless they are descriptors


def product(graph: Graph, now: Execution) -> list[Array]:
    op, step = now.op, now.step
    a, b, c = (_matrix(graph, now, operand) for operand in "abc")
    if op.sp:
        kept = kept_columns(now.lanes, op.form, now.values["metadata"], now.values["selector"], ordered=False)
        stored = np.broadcast_to(a, (*now.lanes.shape[:2], *a.shape[2:])).reshape(kept.shape)
        a = with_zeros(stored, kept.clip(0, 2 * kept.shape[-1] - 1)).reshape(*now.lanes.shape[:2], kept.shape[1], -1)
    if now.values.get("scale_a") != now.values.get("scale_b"):
        a = graph.neg(a)
    if op.stype:
        a, b = scaled(graph, a, b, *(_scales(graph, now, operand) for operand in "ab"))
    if op.logic == "xor":
        a, c = graph.inverted(a), graph.matmul(a, graph.inverted(b), c)
    d, element = limited(graph, graph.matmul(a, b, c), operand_type(op, "d"), op.satfinite)
    return [written(to_slots(d, operand_fragment(step, "d")), element)]


def scaled(graph: Graph, a: Array, b: Array, of_a: Array, of_b: Array) -> tuple[Array, Array]:
    """The scales are by row of A or column of B, and by block."""
    of_a, of_b = (scales.repeat(a.shape[-1] // scales.shape[-1], -1) for scales in (of_a, of_b))
    return graph.mul(a, of_a), graph.mul(b, of_b.swapaxes(-1, -2))


def limited(graph: Graph, d: Array, element: ElementType, saturates: bool) -> tuple[Array, ElementType]:
    """With the type that it is written as."""
    if saturates:
        is_within = graph.within(d, *limits(element)) | (d < 0)
        return np.where(is_within, d, graph.unfollowed("its sum may saturate")), element
    return d, element if element.kind == "float" else TYPES["b32"]


def _matrix(graph: Graph, now: Execution, operand: str) -> Array:
    (marks, bits), element = operand_bytes(now, operand), operand_type(now.op, operand)
    if element.kind == "float" and element.bits < 8 and not now.op.is_packed:
        lowest = (elements_in(now.op, 1 << np.arange(8), element) & 1).argmax()
        slots = read_narrow(graph, marks, bits, element, 8 * np.arange(marks.shape[-1]) + lowest, is_padded=True)
    else:
        slots = read(graph, marks, bits, element, wraps=operand == "c" and not now.op.satfinite)
    if operand == "c" and (keep := now.step.effects.accumulates):
        slots = np.where(now.values[keep][..., None], slots, ZERO)
    return to_matrix(slots, operand_fragment(now.step, operand))


def _scales(graph: Graph, now: Execution, operand: str) -> Array:
    shape, role = now.lanes.shape, f"scales_{operand}"
    places = scale_places(now.lanes, now.op, operand, shape, *now.values[f"select_{operand}"])
    words = (np.broadcast_to(x, (*shape, 4)).reshape(-1, WARP_SIZE, 4) for x in (now.marks(role), now.bits(role)))
    marks, bits = (x[np.arange(len(x))[:, None, None], *places] for x in words)
    return read(graph, marks, bits, now.op.stype).reshape(*shape[:2], *marks.shape[1:])
