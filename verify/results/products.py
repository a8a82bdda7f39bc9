"""mma, wmma.mma and wgmma, dense and sparse, and tcgen05.mma, over the reals or the integers."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.tensor_memory import CellSpan
from lanewise.sim.instructions.tcgen05.descriptors import mma_descriptor
from lanewise.sim.instructions.tensor.matrices import kept_columns
from lanewise.sim.numerics.tensor.products import with_zeros
from lanewise.sim.origins.execution import Execution
from lanewise.sim.origins.matrices import operand_bytes, operand_fragment, operand_type, to_matrix, to_slots
from lanewise.specs.types import TYPES, ElementType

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
    d, element = _limited(graph, graph.matmul(a, b, c), operand_type(op, "d"), op.satfinite)
    return [written(to_slots(d, operand_fragment(step, "d")), element)]


def _limited(graph: Graph, d: Array, element: ElementType, saturates: bool) -> tuple[Array, ElementType]:
    """With the type that it is written as."""
    if saturates:
        is_within = graph.within(d, *limits(element)) | (d < 0)
        return np.where(is_within, d, graph.unfollowed("its sum may saturate")), element
    return d, element if element.kind == "float" else TYPES["b32"]


def accumulation(graph: Graph, now: Execution, cells: CellSpan) -> Array | None:
    """The marks of a tcgen05.mma's D. None with scales, masked lanes, or elements narrower than a byte."""
    thread = now.lanes.first(now.lanes.threads == cells.threads[0])
    assert thread is not None
    what = mma_descriptor(now.lanes.at(now.values["shape"], thread), now.op)
    is_masked = any(now.lanes.at(word, thread) for word in now.values["masks"] or ())
    if what.scale or is_masked or now.values["halvings"] or min(what.a.type.bits, what.b.type.bits) < 8:
        return None
    (first, second, *kept), ctas = now.fetched, len(cells.starts)
    assert first.bits is not None and second.bits is not None
    marks, bits = what.matrices(first.marks, second.marks, ctas), what.matrices(first.bits, second.bits, ctas)
    a, b = (read(graph, marks[i], bits[i], factor.type)[..., 0] for i, factor in enumerate((what.a, what.b)))
    saturates, size = what.saturates and what.d.kind != "float", what.d.size
    c = np.full((len(a), what.path.rows, what.path.width), ZERO)
    for old in kept:
        assert old.bits is not None
        c = read(graph, old.marks[..., :size], old.bits[..., :size], what.d, not saturates).reshape(c.shape)
    a = graph.neg(a) if what.a.is_negated != what.b.is_negated else a
    d, element = _limited(graph, graph.matmul(a[None], b[None], c[None]), what.d, saturates)
    return np.pad(written(d.reshape(*cells.indices.shape, 1), element), [(0, 0)] * 4 + [(0, 4 - size)])


def _matrix(graph: Graph, now: Execution, operand: str) -> Array:
    wraps = operand == "c" and not now.op.satfinite
    slots = read(graph, *operand_bytes(now, operand), operand_type(now.op, operand), wraps)
    if operand == "c" and (keep := now.step.effects.accumulates):
        slots = np.where(now.values[keep][..., None], slots, ZERO)
    return to_matrix(slots, operand_fragment(now.step, operand))
