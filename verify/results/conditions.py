"""What must hold for a graph to have a value: no divisor is 0, and each root and logarithm is defined.

That need hold only where the value is used, so `np.where(y != 0, x / y, 0)` asks nothing of y.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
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
_MOST_VISITS = 1 << 19  # to nodes that selections may discard

Guards = frozenset[tuple[int, bool]]  # the truths of some selections, and what each is where a node is used
ALWAYS: Guards = frozenset()


@dataclass(frozen=True)
class Conditions:
    """The reciprocals, roots and logarithms in some results that their operands' bounds do not vouch for."""

    nodes: Array
    kinds: Array
    operands: Array  # without the factors that cannot matter
    opposites: Array  # a divisor's negation, which is 0 just when it is; otherwise the operand again
    guarded: dict[int, list[Guards]]  # the nodes that only selections use, with ways in which they do
    is_complete: bool  # whether those are all the ways

    @staticmethod
    def of(graph: Graph, *roots: Array) -> Conditions:
        nodes = graph.cone(*roots)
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
                break
            x = inner
        opposites = np.where(kinds == n.RECIPROCAL, graph.neg(x), x)
        return Conditions(nodes, kinds, x, opposites, *(_guards(graph, roots, nodes) if len(nodes) else ({}, True)))

    @property
    def compared(self) -> Array:
        """The nodes whose fingerprints `first_not_implied` reads."""
        truths = {truth for ways in self.guarded.values() for guards in ways for truth, _ in guards}
        return np.concatenate([self.operands, self.opposites, np.array(list(truths), np.int32)])

    @property
    def unguarded(self) -> Array:
        return np.setdiff1d(self.nodes, np.array(list(self.guarded), np.int32))

    def first_not_implied(self, given: Conditions, fingerprints: Array) -> int | None:
        """A node of these that may be undefined where it is used, although `given` all hold."""

        def named(guards: Guards) -> set[tuple[bytes, bool]]:
            return {(fingerprints[truth].tobytes(), holds) for truth, holds in guards}

        known: dict[tuple[int, bytes], list[set[tuple[bytes, bool]]]] = defaultdict(list)
        for operands in (given.operands, given.opposites):
            for node, kind, row in zip(given.nodes.tolist(), given.kinds.tolist(), fingerprints[operands], strict=True):
                known[kind, row.tobytes()] += map(named, given.guarded.get(node, [ALWAYS]))
        for node, kind, row in zip(self.nodes.tolist(), self.kinds.tolist(), fingerprints[self.operands], strict=True):
            granted = [guards for other in _RISKS[kind][1] for guards in known[other, row.tobytes()]]
            uses = self.guarded.get(node, [ALWAYS]) if self.is_complete else [ALWAYS]
            if not all(any(guards <= use for guards in granted) for use in map(named, uses)):
                return node
        return None


def _guards(graph: Graph, roots: Sequence[Array], risks: Array) -> tuple[dict[int, list[Guards]], bool]:
    strict = graph.cone(*roots, is_strict=True)
    found: dict[int, list[Guards]] = {node: [] for node in np.setdiff1d(risks, strict).tolist()}
    if not found:
        return found, True
    has_risk = np.zeros(len(graph), bool)
    has_risk[list(found)] = True
    n.spread_to_users(graph.arrays, has_risk)
    waiting = [(node, ALWAYS) for node in strict[has_risk[strict] & (graph.kind(strict) == n.SELECT)].tolist()]
    has_risk[strict] = False
    seen: set[tuple[int, Guards]] = set()
    while waiting and len(seen) < _MOST_VISITS:
        node, guards = waiting.pop()
        if node in found:
            found[node].append(guards)
        parts = graph.parts(node)
        ways = [guards] * len(parts)
        if graph.arrays.kinds[node] == n.SELECT:
            ways[:2] = (guards | {(parts[2], holds)} for holds in (False, True))
        fresh = {(part, way) for part, way in zip(parts, ways, strict=True) if has_risk[part]} - seen
        seen |= fresh
        waiting += fresh
    return found, not waiting


def without_cancelling(graph: Graph, needed: Conditions, granted: Sequence[Conditions]) -> Graph:
    """The graph to compare. y * (1 / y) is 1 only if y cannot be 0, which a guarded division does not say."""
    every = (needed, *granted)
    guarded = np.array([node for each in every for node in each.guarded], np.int32)
    guarded = np.setdiff1d(guarded, np.concatenate([each.unguarded for each in every]))
    return graph.with_kind(guarded[graph.kind(guarded) == n.RECIPROCAL], n.GUARDED_RECIPROCAL)


def risk_of(graph: Graph, node: int) -> str:
    return _RISKS[int(graph.kind(node))][0]
