"""Values a graph at real inputs, in doubles, with a first-order estimate of how far rounding can move each value.

No proof rests on this. It finds the inputs that a refutation then gives to the simulator.
"""

from __future__ import annotations

import math

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.numerics.compiled import compiled

from . import nodes as n
from .codes import VALUES
from .graph import Graph
from .nodes import NodeArrays, value_of

DOUBLE = 2.0**-52


class Valuation:
    """Of some nodes and their cone. The caller sets the inputs' `values`."""

    def __init__(self, graph: Graph, *roots: Array) -> None:
        self.graph, self.order = graph, graph.cone(*roots)
        self.inputs = self.order[graph.arrays.kinds[self.order] == n.INPUT]
        self.values, self.errors = np.zeros(len(graph)), np.zeros(len(graph))

    def run(self, rounding: float = DOUBLE) -> None:
        """`rounding` is the relative error of one operation."""
        _evaluate(self.graph.arrays, self.order, rounding, VALUES, self.values, self.errors)

    def at(self, x: Array) -> tuple[Array, Array]:
        """The values and errors, and NaN for what is not followed."""
        return np.where(x < 0, np.nan, self.values[x.clip(0)]), self.errors[x.clip(0)]


@compiled(_nrt=False)
def _evaluate(nodes: NodeArrays, order: Array, rounding: float, floats: Array, values: Array, errors: Array) -> None:
    for node in order:
        kind, a, b, c = nodes.kinds[node], nodes.operands[node, 0], nodes.operands[node, 1], nodes.operands[node, 2]
        if kind == n.INPUT:
            continue
        if kind == n.CONSTANT:
            values[node] = value_of(nodes.operands, node)
            continue
        if kind <= n.FMA:
            value, error, size = values[c], errors[c], abs(values[c])
            for k in range(1, nodes.pool[a] + 1 if kind == n.DOT else 2):
                i, j = (nodes.pool[a + k], nodes.pool[b + k]) if kind == n.DOT else (a, b)
                value, size = value + values[i] * values[j], size + abs(values[i] * values[j])
                error += abs(values[i]) * errors[j] + abs(values[j]) * errors[i]
            is_sum = kind == n.FMA and a in (n.ONE, n.MINUS_ONE)
            is_exact = rounding == DOUBLE and is_sum and (value == 0 or c == n.ZERO)  # so that a tie is seen as one
            values[node], errors[node] = value, error + (0.0 if is_exact else rounding * size)
            continue
        x, error = values[a], errors[a]
        if kind == n.SELECT:
            value, error = (values[b], errors[b]) if values[c] > 0.5 else (x, error)
            error += abs(values[b] - x) if errors[c] > 0.5 else 0.0
        elif kind == n.EITHER:
            value, error = x, error + abs(values[b] - x)
        elif kind == n.MAX:
            value, error = max(x, values[b]) + 0 * (x + values[b]), max(error, errors[b])
        elif kind == n.RECIPROCAL:
            value, error = 1 / x, error / x**2 if 2 * error < abs(x) else np.inf
        elif kind == n.EXP2:
            value = 2.0**x
            error = value * math.expm1(error)
        elif kind == n.LOG2:
            value, error = np.log2(x), 3 * error / x + rounding
        elif kind == n.SQRT:
            value = np.sqrt(x)
            error = np.sqrt(x + error) - value
        elif kind == n.FLOOR:  # only ever a part of an exponent, which cancels
            value, error = np.floor(x), 0.0
        elif kind == n.POSITIVE:
            value, error = 1.0 * (x > 0) + 0 * x, 1.0 * (abs(x) < 4 * error)
        elif kind == n.BIT:
            value, error = np.floor(x / 2.0**b) % 2, 1.0 * (abs(x) >= 2.0**53)
        elif kind == n.DECODED:
            value, error = floats[b, int(x)] if 0 <= x < floats.shape[1] else np.nan, 0.0 if error < 0.5 else np.inf
        else:
            value = np.tanh(x) if kind == n.TANH else np.sin(x) if kind == n.SIN else np.cos(x)
            error += rounding
        values[node], errors[node] = value, error + (rounding * abs(value) if kind >= n.RECIPROCAL else 0.0)
