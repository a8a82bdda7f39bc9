"""What must hold for a graph to have a value: no divisor is 0, and each root and logarithm is defined."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from . import nodes as n
from .graph import Graph

# By kind: what may go wrong, and the kinds whose being defined rules that out for the same operand.
_RISKS = {
    n.RECIPROCAL: ("it divides by a value that may be 0", (n.RECIPROCAL, n.LOG2)),
    n.SQRT: ("it takes the root of a value that may be negative", (n.SQRT, n.LOG2)),
    n.LOG2: ("it takes the logarithm of a value that may not be positive", (n.LOG2,)),
}


@dataclass(frozen=True)
class Conditions:
    """The reciprocals, roots and logarithms among some nodes that their operands' bounds do not vouch for."""

    nodes: Array
    kinds: Array
    operands: Array  # without the factors that cannot matter
    opposites: Array  # a divisor's negation, which is 0 just when it is; otherwise the operand again

    @staticmethod
    def among(graph: Graph, nodes: Array) -> Conditions:
        nodes = nodes[np.isin(graph.arrays.kinds[nodes], list(_RISKS))]
        kinds, x = graph.kind(nodes), graph.operands(nodes)[0]

        def is_harmless(x: Array) -> Array:
            return np.where(kinds == n.RECIPROCAL, graph.has(x, n.NONZERO), graph.is_positive(x))

        is_open = ~(is_harmless(x) | ((kinds == n.SQRT) & (graph.bounds(x)[0] >= 0)))
        nodes, kinds, x = nodes[is_open], kinds[is_open], x[is_open]
        while True:
            a, b, c = graph.operands(x)
            is_product = (graph.kind(x) == n.FMA) & (c == n.ZERO)
            inner = np.where(is_product & is_harmless(a), b, np.where(is_product & is_harmless(b), a, x))
            if (inner == x).all():
                return Conditions(nodes, kinds, x, np.where(kinds == n.RECIPROCAL, graph.neg(x), x))
            x = inner

    def first_not_implied(self, given: Conditions, fingerprints: Array) -> int | None:
        """A node of these that may be undefined although all of `given` are defined."""
        known = {
            (kind, row.tobytes())
            for operands in (given.operands, given.opposites)
            for kind, row in zip(given.kinds.tolist(), fingerprints[operands], strict=True)
        }
        for node, kind, row in zip(self.nodes.tolist(), self.kinds.tolist(), fingerprints[self.operands], strict=True):
            if not any((other, row.tobytes()) in known for other in _RISKS[kind][1]):
                return node
        return None


def risk_of(graph: Graph, node: int) -> str:
    return _RISKS[int(graph.kind(node))][0]
