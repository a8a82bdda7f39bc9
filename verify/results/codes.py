"""Floats of up to a byte that arrive as integers: packed fp4 and fp6, the scales of blocks, and fp8 kept in bytes.

Such a float is a function of its code. The proof knows nothing of that function, except that a scale is a power of two.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.numerics.formats import decode
from lanewise.specs.types import TYPES, ElementType

from . import nodes as n
from .graph import Graph

SCALE = TYPES["ue8m0"]
# By their names in ml_dtypes.
CODED = {
    "float4_e2m1fn": TYPES["e2m1"],
    "float6_e2m3fn": TYPES["e2m3"],
    "float6_e3m2fn": TYPES["e3m2"],
    "float8_e4m3fn": TYPES["e4m3"],
    "float8_e5m2": TYPES["e5m2"],
    "float8_e8m0fnu": SCALE,
}
FORMATS = tuple(CODED.values())  # a DECODED node names one by its place
VALUES = np.stack([decode(np.arange(256, dtype=np.uint8), element) for element in FORMATS])


def decoded(graph: Graph, codes: Array, element: ElementType) -> Array:
    """Each code is an integer that the format's bits hold. Only a code that is an input is taken not to be a NaN."""
    distinct, places = np.unique(codes, return_inverse=True)
    number, constants = FORMATS.index(element), graph.value(distinct)
    found = graph.constant(np.where(np.isnan(constants), 0, VALUES[number, np.nan_to_num(constants).astype(np.intp)]))
    data = distinct[np.isnan(constants)]
    made = graph.exp2(graph.sub(data, graph.constant(SCALE.bias))) if element is SCALE else graph.decoded(data, number)
    inputs, lowest = _fields(graph, data, element.bits)
    if (is_input := inputs > 0).any():
        fields = zip(inputs[is_input].tolist(), lowest[is_input].tolist(), strict=True)
        graph.fields.setdefault(element, {}).update(zip(made[is_input].tolist(), fields, strict=True))
    if len(special := np.flatnonzero(~np.isfinite(VALUES[number]))):
        if is_input.any():
            graph.leave_out(
                f"that inputs which are read as {element}, as at PTX line {{}}, are codes of finite numbers"
            )
        if (is_open := ~is_input & (data >= 0) & ~graph.within(data, 0, special[0] - 1)).any():
            made = np.where(
                is_open, graph.unfollowed(f"it reads as {element} an integer that may stand for a NaN"), made
            )
    found[np.isnan(constants)] = made
    return found[places].reshape(np.shape(codes))


def _fields(graph: Graph, codes: Array, width: int) -> tuple[Array, Array]:
    """The input of which each code is adjacent bits, or 0, and the lowest of those."""
    is_whole = (codes > 0) & (graph.kind(codes) == n.INPUT)
    bits = graph.bits(np.where(graph.has(codes, n.ASSEMBLED), codes, n.ZERO)[:, None], np.arange(width))
    whole, positions, _ = graph.operands(bits)
    is_adjacent = (whole == whole[:, :1]) & (positions == positions[:, :1] + np.arange(width))
    is_part = (is_adjacent & (graph.kind(bits) == n.BIT) & (graph.kind(whole) == n.INPUT)).all(1)
    return np.where(is_whole, codes, whole[:, 0] * is_part), positions[:, 0] * is_part


class CodedInputs:
    """The bits of inputs that are codes. Taken at random, those would give NaNs, and scales that overflow."""

    def __init__(self, graph: Graph) -> None:
        self._fields = {x: np.array(list(graph.fields[x].values())).T for x in FORMATS if x in graph.fields}

    def with_unit_scales(self, values: Array) -> Array:
        return self._set(values, SCALE, np.array(SCALE.bias)) if SCALE in self._fields else values

    def drawn(self, values: Array, random: np.random.Generator, is_signed: bool) -> Array:
        """With codes of numbers near 1."""
        for element, (inputs, _) in self._fields.items():
            numbers = VALUES[FORMATS.index(element), : 1 << element.bits]
            sizes = np.abs(numbers) if is_signed else numbers
            values = self._set(
                values, element, random.choice(np.flatnonzero((sizes > 0.25) & (sizes < 4)), len(inputs))
            )
        return values

    def _set(self, values: Array, element: ElementType, codes: Array) -> Array:
        """A signed input is left for its type to wrap."""
        (inputs, lowest), words, found = self._fields[element], np.zeros(len(values), np.int64), values.copy()
        words[inputs] = values[inputs]
        np.bitwise_and.at(words, inputs, ~((1 << element.bits) - 1 << lowest))
        np.bitwise_or.at(words, inputs, codes << lowest)
        found[inputs] = words[inputs]
        return found
