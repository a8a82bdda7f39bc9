"""tcgen05.mma. The simulator's own routines say which of the bytes that it read is which element."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.tensor_memory import CellSpan
from lanewise.sim.instructions.tcgen05.issue import Issue
from lanewise.sim.instructions.tcgen05.multiplication import IssuedMma
from lanewise.sim.origins.execution import Execution
from lanewise.sim.origins.follower import issued_for
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.types import ElementType

from .graph import Graph
from .nodes import ZERO
from .products import limited, scaled
from .reading import read, read_narrow, written

Collectors = dict[int, Array]  # by CTA, or the even one of a pair: the A that a product has left there


@dataclass(frozen=True)
class _Positions(Issue):
    """In place of each byte, it gives that of its first bit in all that is read for the operand."""

    def bytes_in(self, cells: CellSpan) -> Array:
        return 8 * np.arange(4 * cells.indices.size).reshape(*cells.indices.shape, 4)

    def chunks(self, role: str, addresses: Array) -> Array:
        return 8 * np.arange(len(self.lanes.ctas) * self.members * addresses.size * 16).reshape(
            -1, *addresses.shape, 16
        )


def _unpacked(positions: Array, bits: int, count: int) -> Array:
    return positions[..., :1] + bits * np.arange(count)


def accumulation(graph: Graph, now: Execution, cells: CellSpan, collectors: Collectors) -> Array:
    """The marks of D's cells."""
    one = issued_for(now, cells)
    one, what = replace(one, issue=_Positions(one.issue.lanes, one.issue.members)), one.what
    fetched = {part.role: part for part in now.fetched}

    def elements(role: str, positions: Array, element: ElementType, wraps: bool = False) -> Array:
        marks, bits = fetched[role].marks, fetched[role].bits
        assert bits is not None
        marks, bits = (x.reshape(-1) for x in np.broadcast_arrays(marks, bits))
        if element.bits >= 8:
            return read(graph, marks[positions >> 3], bits[positions >> 3], element, wraps)[..., 0]
        is_padded = role == "a" and one.is_a_in_cells and not what.a.is_packed
        return read_narrow(graph, marks, bits, element, positions[..., 0], is_padded)

    left, right = one.factors(_unpacked)
    a, b = _collected(graph, one, elements("a", left, what.a.type), collectors), elements("b", right, what.b.type)
    a = graph.neg(a) if what.a.is_negated != what.b.is_negated else a
    saturates = what.saturates and what.d.kind != "float"
    c = elements("d", one.old(), what.d, not saturates) if one.keeps else np.full(one.old().shape[:-1], ZERO)
    c = graph.mul(c, graph.constant(2.0**-one.halvings)) if one.halvings else c
    if what.scale:
        of_a, of_b = (elements(role, one.scales(role), what.scale) for role in ("scale_a", "scale_b"))
        a, c = (x.reshape(len(of_a), WARP_SIZE, -1) for x in (a, c))
        a, b = scaled(graph, a, b.repeat(len(a) // len(b), 0), of_a, of_b)
    d, element = limited(graph, graph.matmul(a, b, c), what.d, saturates)
    return np.pad(written(d.reshape(*cells.indices.shape, 1), element), [(0, 0)] * 4 + [(0, 4 - what.d.size)])


def _collected(graph: Graph, one: IssuedMma, a: Array, collectors: Collectors) -> Array:
    """The simulator holds a collector's use to the bits of its fill, but here they must be the same for all inputs."""
    if not one.op.collector:
        return a
    owners = (one.issue.lanes.ctas & -one.issue.members).tolist()
    parts = a.reshape(len(owners), -1).copy()
    for owner, own in zip(owners, parts, strict=True):
        if one.op.collector.endswith("fill"):
            collectors[owner] = own
        elif one.op.collector.endswith("use") and not np.array_equal(own, collectors.get(owner, [])):
            own[:] = graph.unfollowed("its A is not the one that filled the collector, and the card may use either")
    return parts.reshape(a.shape)
