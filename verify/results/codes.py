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
    """Each code is an integer that the format's bits hold."""
    distinct, places = np.unique(codes, return_inverse=True)
    number, constants = FORMATS.index(element), graph.value(distinct)
    is_data = np.isnan(constants)
    found = graph.constant(np.where(is_data, 0, VALUES[number, np.nan_to_num(constants).astype(np.intp)]))
    if element is SCALE:
        found[is_data] = graph.exp2(graph.sub(distinct[is_data], graph.constant(SCALE.bias)))
    else:
        found[is_data] = graph.decoded(distinct[is_data], number)
    if (is_data := is_data & (distinct >= 0)).any():
        graph.codes.setdefault(element, {}).update(zip(found[is_data].tolist(), distinct[is_data].tolist(), strict=True))
        if not np.isfinite(VALUES[number]).all():
            graph.leave_out(f"that integers which are read as {element}, as at PTX line {{}}, stand for finite numbers")
    return found[places].reshape(np.shape(codes))


def field_of(graph: Graph, value: int) -> tuple[ElementType, int, int] | None:
    """For a float whose code is adjacent bits of one input: its format, that input, and the lowest of those bits."""
    for element, codes in graph.codes.items():
        if (code := codes.get(value)) is None:
            continue
        if graph.kind(code) == n.INPUT:
            return element, code, 0
        if graph.has(code, n.ASSEMBLED):
            bits = graph.row(graph.operands(code)[0])[: element.bits]
            whole, positions, _ = graph.operands(bits)
            is_adjacent = (whole == whole[0]) & (positions == positions[0] + np.arange(len(bits)))
            if (is_adjacent & (graph.kind(bits) == n.BIT) & (graph.kind(whole) == n.INPUT)).all():
                return element, int(whole[0]), int(positions[0])
    return None


class CodedInputs:
    """The bits of inputs that are codes. Taken at random, those would give NaNs, and scales that overflow."""

    def __init__(self, graph: Graph) -> None:
        self._bits: dict[ElementType, tuple[Array, Array]] = {}  # by code and bit: an input or 0, and a place in it
        for element in sorted(graph.codes, key=FORMATS.index):
            codes = np.fromiter(graph.codes[element].values(), np.int32)
            bits = graph.bits(codes[:, None], np.arange(element.bits))
            whole, positions, _ = graph.operands(bits)
            is_input = (graph.kind(bits) == n.BIT) & (graph.kind(whole) == n.INPUT)
            self._bits[element] = whole * is_input, positions * is_input

    def with_unit_scales(self, values: Array) -> Array:
        return self._set(values, SCALE, np.array([SCALE.bias])) if SCALE in self._bits else values

    def drawn(self, values: Array, random: np.random.Generator, is_signed: bool) -> Array:
        """With codes of numbers near 1."""
        for element, (inputs, _) in self._bits.items():
            numbers = VALUES[FORMATS.index(element), : 1 << element.bits]
            sizes = np.abs(numbers) if is_signed else numbers
            values = self._set(values, element, random.choice(np.flatnonzero((sizes > 0.25) & (sizes < 4)), len(inputs)))
        return values

    def _set(self, values: Array, element: ElementType, codes: Array) -> Array:
        """A signed input is left for its type to wrap."""
        (inputs, positions), found = self._bits[element], values.copy()
        given = (codes[:, None] >> np.arange(element.bits) & 1) << positions
        changed = np.unique(inputs[inputs > 0])
        words = np.zeros(len(values), np.int64)
        words[changed] = values[changed]
        np.bitwise_and.at(words, inputs, ~(np.int64(1) << positions))
        np.bitwise_or.at(words, inputs, given)
        found[changed] = words[changed]
        return found
