"""From marked bytes to the nodes that they hold, and back."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.numerics.formats import decode
from lanewise.sim.origins.execution import Execution
from lanewise.sim.origins.marks import (
    FORMATS,
    MIXED,
    OPAQUE,
    bytes_in,
    code_of,
    codes_in,
    format_of,
    heads,
    is_opaque,
    joined,
    marks_of,
    opaque,
    size_of,
    split,
    values_in,
)
from lanewise.specs.types import TYPES, ElementType

from .codes import decoded
from .graph import Graph
from .nodes import CONSTANT, ZERO

WAITED = "it depends on how long an mbarrier took"
_MOST_CUTS = 64

# An f32 that bit operations have rounded for a tensor core has the format tf32, and can be read as nothing else.
_F32, _TF32 = TYPES["f32"], TYPES["tf32"]
_FP4, _FP4_PAIR, _UNSIGNED_FP8 = TYPES["e2m1"], TYPES["e2m1x2"], TYPES["ue4m3"]
_UPPER_HALVES = {_F32: TYPES["bf16"], _TF32: TYPES["bf16"], TYPES["f16"]: TYPES["e5m2"]}
_IS_INTEGER = np.zeros(OPAQUE + 1, bool)
_IS_INTEGER[[code_of(element) for element in FORMATS if element.kind in ("bits", "signed", "unsigned")]] = True


def is_integer(marks: Array) -> Array:
    return (marks > 0) & _IS_INTEGER[codes_in(marks)]


def limits(element: ElementType) -> tuple[int, int]:
    half = 1 << element.bits - 1
    return (-half, half - 1) if element.kind == "signed" else (0, 2 * half - 1)


def pairs_written(graph: Graph, nodes: Array) -> Array:
    """As `written`, for fp4."""
    return written(graph.pair(nodes[..., ::2], nodes[..., 1::2]), _FP4_PAIR)


def written(nodes: Array, element: ElementType) -> Array:
    """The bytes of the elements along the last axis."""
    marks = marks_of(nodes, element)
    return joined(np.where(nodes[..., None] < 0, opaque(-nodes)[..., None], marks) if nodes.min() < 0 else marks)


def source(graph: Graph, now: Execution, role: str, element: ElementType | None = None, wraps: bool = False) -> Array:
    """An operand's elements, along a last axis."""
    element, bits = element or now.role(role).type_in(now.op).element, now.bits(role)
    if role in now.marked or bits[..., 0].size > 1:
        return read(graph, now.marks(role), bits, element, wraps)
    key = bits.tobytes(), element, wraps
    if key not in graph.literals:
        found = read(graph, now.marks(role), bits, element, wraps)
        if found.min() < 0:  # the reason names this instruction
            return found
        graph.literals[key] = found
    return graph.literals[key]


def read(graph: Graph, marks: Array, bits: Array, element: ElementType, wraps: bool = False) -> Array:
    """The elements in the bytes along the last axis. With `wraps`, an integer need only be right modulo its width."""
    if element is _UNSIGNED_FP8:
        graph.leave_out("that the top bit of a ue4m3 scale, as at PTX line {}, is 0 or is ignored")
        return graph.absolute(read(graph, marks, bits, TYPES["e4m3"]))
    if element.bits < 8 and element.kind == "float":
        pitch = 4 if element is _FP4 else 8
        return read_narrow(graph, marks, bits, element, np.arange(0, 8 * marks.shape[-1], pitch), pitch == 8)
    if element.bits < 8 and element.kind != "pred":
        return graph.assembled(split(bit_nodes(graph, marks, bits), element.bits), element.kind == "signed")
    if element.kind == "bits" and not wraps:
        element = TYPES[f"u{element.bits}"]
    marks, bits = split(marks, size_of(element)), split(bits, size_of(element))
    first = heads(marks)
    found, codes = values_in(first).astype(np.int32), codes_in(first)
    is_read = codes == code_of(element)
    if is_read.all():
        return found
    if element is _TF32:
        is_read |= codes == code_of(_F32)
    elif element.kind not in ("float", "pred"):
        is_read |= is_integer(first) & (wraps or graph.within(found, *limits(element)))
    is_constant = first == 0
    if is_constant.any():
        found = np.where(is_constant, _constants(graph, marks, bits, is_constant, element, wraps), found)
    if (rest := ~is_read & ~is_constant).any():
        shape = np.broadcast_shapes(first.shape, bits.shape[:-1])
        found, rest = np.full(shape, found), np.broadcast_to(rest, shape)
        marks, bits = (np.broadcast_to(x, (*shape, x.shape[-1]))[rest] for x in (marks, bits))
        found[rest] = _in_pieces(graph, marks, bits, element)
    return found


def read_narrow(
    graph: Graph, marks: Array, bits: Array, element: ElementType, starts: Array, is_padded: bool = False
) -> Array:
    """fp4 or fp6, from these bits of the last axis on. If each has a byte, the ISA wants zeros in the rest of it."""
    marks, bits = np.broadcast_arrays(marks, bits)
    every, first = bit_nodes(graph, marks, bits), marks[..., starts >> 3]
    codes = graph.assembled(every[..., starts[..., None] + np.arange(element.bits)], False)
    if is_padded:
        rest = (starts[..., None] & -8) + (starts[..., None] + np.arange(element.bits, 8)) % 8
        if (is_stray := (every[..., rest] != ZERO).any(-1) & (codes >= 0)).any():
            codes = np.where(is_stray, graph.unfollowed(f"the bits that pad its {element} may not be zeros"), codes)
    found = decoded(graph, codes, element)
    held, pitch = (_FP4_PAIR, 4) if element is _FP4 else (element, 8)  # as a conversion gives it
    if not (is_converted := (first > 0) & (codes_in(first) == code_of(held)) & (starts % pitch == 0)).any():
        return found
    values = values_in(first * is_converted)
    if element is _FP4:
        values = np.where(starts % 8 == 0, *graph.halves(values))
    return np.where(is_converted, values, found).astype(np.int32)


def unpacked(graph: Graph, marks: Array, bits: Array, width: int) -> Array:
    """The marks of a byte for each element of `width` bits along the last axis."""
    codes = graph.assembled(split(bit_nodes(graph, marks, bits), width), False)
    return np.where(graph.kind(codes) == CONSTANT, 0, written(codes, TYPES["u8"]))


def _constants(graph: Graph, marks: Array, bits: Array, where: Array, element: ElementType, wraps: bool) -> Array:
    words = np.ascontiguousarray(bits).view(f"u{size_of(element)}")[..., 0] * where
    if not words.any():  # such as the padding of a tile
        return words.astype(np.int32)
    if element.kind != "float":
        is_signed = element.kind == "signed" or (wraps and element.kind != "pred")
        return graph.integer(words.view(f"i{words.itemsize}") if is_signed else words)
    found = graph.constant(decode(words, _F32 if element is _TF32 else element))
    if marks.min() >= 0:
        return found
    worked_out = heads(-marks)
    return np.where(codes_in(worked_out) == code_of(element), values_in(worked_out), found).astype(np.int32)


def _in_pieces(graph: Graph, marks: Array, bits: Array, element: ElementType) -> Array:
    """Elements that are not simply one value of this type."""
    if element.kind not in ("float", "pred"):
        return graph.assembled(bit_nodes(graph, marks, bits), element.kind == "signed")
    if element.bits == 8 and (is_code := is_integer(marks[:, 0])).any():
        found = np.empty(len(marks), np.int32)
        found[is_code] = decoded(graph, read(graph, marks[is_code], bits[is_code], TYPES["u8"])[:, 0], element)
        found[~is_code] = _failures(graph, marks[~is_code], f"reads them as {element}").min(-1)
        return found
    found = _failures(graph, marks, f"reads them as {element}").min(-1)
    if narrow := _UPPER_HALVES.get(element):
        low, upper = slice(narrow.size), heads(marks[:, narrow.size :])
        is_widened = (
            (upper > 0) & (codes_in(upper) == code_of(narrow)) & ((marks[:, low] <= 0) & (bits[:, low] == 0)).all(-1)
        )
        found = np.where(is_widened, values_in(upper), found)
    return found


def note_cuts(graph: Graph, marks: Array) -> None:
    """Remembers the floats of which a result has only some bytes, in case they are never put together again."""
    for element in filter(None, map(format_of, np.unique(codes_in(marks.clip(0))).tolist())):
        if element.kind == "float" and 1 < element.size <= marks.shape[-1]:
            parts = split(marks, element.size)
            is_cut = (heads(parts) == MIXED)[..., None] & (codes_in(parts) == code_of(element)) & (parts > 0)
            if is_cut.any() and len(graph.cuts) < _MOST_CUTS:
                why = f"it cuts up the bits of a value of type {element}"
                graph.cuts.append((np.unique(values_in(parts[is_cut])), graph.unfollowed(why)))


def _failures(graph: Graph, marks: Array, use: str) -> Array:
    """For each byte of data, why it cannot be used so; 0 for the others."""
    found = np.where(is_opaque(marks), -values_in(marks), 0)
    found[found == -graph.reasons.number(WAITED)] = graph.unfollowed(WAITED)
    codes = np.where(marks > 0, codes_in(marks), OPAQUE)
    is_first = ~is_opaque(marks).any(-1, keepdims=True)  # name the cause, and not what it led to
    for code in np.unique(codes[codes != OPAQUE]).tolist():
        failure = graph.unfollowed(f"it takes bytes of a value of type {format_of(code)}, and {use}")
        found[(codes == code) & is_first] = failure
    for values, failure in graph.cuts:
        found[(codes != OPAQUE) & is_first & np.isin(values_in(marks), values)] = failure
    return found


def bit_nodes(graph: Graph, marks: Array, bits: Array) -> Array:
    """Each bit of the bytes along the last axis."""
    marks, bits = np.broadcast_arrays(marks, bits)
    found = np.unpackbits(bits[..., None], -1, bitorder="little").astype(np.int32)
    integers = is_integer(marks)
    if integers.any():
        positions = 8 * bytes_in(marks[integers])[:, None] + np.arange(8)
        found[integers] = graph.bits(values_in(marks[integers])[:, None], positions)
    if (others := (marks > 0) & ~integers).any():
        found[others] = _failures(graph, marks[others][:, None], "works on their bits")
    return joined(found)
