"""Layouts as text.

    [Swizzle<B,M,S> o] (extents):(strides) [+ R(extents):(strides)] [+ offset]... [o Xor<images>]

A stride or an offset is an integer expression with an axis: `4L`, `1W`, `1T`, `2@warpid`, or unmarked for m.
CuTe's notation reads as it prints. Each of its top-level modes is a dimension, so coordinates mean what they do
in CuTe, and inside a mode the first extent is the fastest.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from lanewise.specs.errors import InputError

from .expressions import MAX_TEXT, bracketed, parse_expression
from .layout import AXES, Layout, Triple
from .linear import Xor
from .reading import Reading
from .swizzle import Swizzle

MAX_NESTING = 16
_LETTERS = {axis.letter: name for name, axis in AXES.items() if axis.letter}
_SWIZZLE = re.compile(r"(?:Swizzle|Sw|S)\s*<([^<>]*)>\s*(?:o\b|∘)\s*(?:([^:]+?)\s+[o∘]\s+)?")
_XOR = re.compile(r"\s[o∘] ?Xor<([^<>]*)>$")
_EXAMPLE = "write it like (8,4,2):(4L,1L,1) or Swizzle<3,3,3> o (8,64):(64,1)"


def print_layout(layout: Layout) -> str:
    parts = [_print_triples(layout.shard)]
    if layout.replica:
        parts.append("R" + _print_triples(layout.replica))
    parts += [_print_amount(value, axis) for axis, value in layout.offset]
    return (
        (f"{layout.swizzle} o " if layout.swizzle else "")
        + " + ".join(parts)
        + (f" o {layout.xor}" if layout.xor else "")
    )


def _print_triples(triples: Sequence[Triple]) -> str:
    extents = ",".join(str(triple.extent) for triple in triples)
    return f"({extents}):({','.join(_print_amount(triple.stride, triple.axis) for triple in triples)})"


def _print_amount(value: Any, axis: str) -> str:
    if axis == "m":
        return bracketed(value)
    letter = AXES[axis].letter
    return f"{value}{letter}" if letter and isinstance(value, int) else f"{bracketed(value)}@{axis}"


def parse_layout(text: str) -> tuple[Layout, tuple[int, ...]]:
    """The layout, in any notation, and its shape or the sizes of its top-level modes."""
    from .text import read

    reading = read(text)
    return reading.layout, reading.shape


def parse_own(text: str) -> Reading:
    if len(text) > MAX_TEXT:
        raise InputError(f"it is more than {MAX_TEXT} characters long")
    # CuTe prints its compile-time integers as _8.
    text = re.sub(r"\b_(-?\d+)\b", r"\1", " ".join(text.split()))
    swizzle, xor, offsets = None, None, []
    notes: tuple[str, ...] = ()
    if match := _XOR.search(text):
        xor, text = Xor(tuple(map(parse_expression, match[1].split(",")))), text[: match.start()]  # type: ignore[arg-type]
    if match := _SWIZZLE.match(text):
        fields = [parse_expression(field) for field in match[1].split(",")]
        if len(fields) != 3:
            raise InputError("a swizzle has three numbers, Swizzle<B,M,S>")
        swizzle, text = Swizzle(*fields), text[match.end() :]  # type: ignore[arg-type]
        if match[2] and match[2].startswith("smem_ptr"):
            raise InputError("a swizzle of smem_ptr acts on bytes, and needs the element's bits, as in smem_ptr[16b]")
        if match[0].startswith("S<") and swizzle.bits and (swizzle.base, swizzle.shift) == (4, 3):
            notes = (
                f"S<{swizzle.bits},4,3> is read in elements. CuTe DSL prints the hardware's swizzles so, in bytes: "
                f"for that, write S<{swizzle.bits},4,3> o smem_ptr[16b] o ..., with the element's bits",
            )
        offsets += [match[2]] if match[2] else []
    first, *rest = split_outside_brackets(text, "+")
    modes = _modes(first)
    replica: list[Triple] = []
    for part in rest:
        if part.startswith("R") and ":" in part:
            replica += [triple for mode in _modes(part[1:]) for triple in mode]
        else:
            offsets.append(part)
    offset: dict[str, Any] = {}
    for value, axis in map(_amount, offsets):
        offset[axis] = offset[axis] + value if axis in offset else value
    layout = Layout([triple for mode in modes for triple in mode], replica, offset, swizzle, xor)
    return Reading(layout, tuple(math.prod(triple.extent for triple in mode) for mode in modes), notes=notes)


def split_outside_brackets(text: str, separator: str) -> list[str]:
    parts, depth, start = [], 0, 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth < 0:
            break
        if depth > MAX_NESTING:
            raise InputError(f"brackets nest at most {MAX_NESTING} deep")
        if character == separator and depth == 0:
            parts.append(text[start:position].strip())
            start = position + 1
    if depth:
        raise InputError("its brackets do not match")
    return [*parts, text[start:].strip()]


def items(text: str) -> list[str] | None:
    """The items of a bracketed list, or None if the text is not one."""
    if not (text.startswith("(") and text.endswith(")")):
        return None
    try:
        found = split_outside_brackets(text[1:-1], ",")
    except InputError:  # such as (a) * (b)
        return None
    return found if found[-1] else found[:-1]


def _modes(text: str) -> list[list[Triple]]:
    sides = split_outside_brackets(text, ":")
    if len(sides) != 2:
        raise InputError(_EXAMPLE)
    if items(sides[0]) is None:
        return [_mode(*sides)]
    return [_mode(extent, stride) for extent, stride in _paired(*sides)]


def _paired(extents: str, strides: str) -> list[tuple[str, str]]:
    left, right = items(extents), items(strides)
    if left is None or right is None or len(left) != len(right):
        raise InputError(f"the extents {extents} and the strides {strides} do not pair up")
    return list(zip(left, right, strict=True))


def _mode(extent: str, stride: str) -> list[Triple]:
    """One dimension's triples, slowest first."""
    if items(extent) is not None:
        return [triple for pair in reversed(_paired(extent, stride)) for triple in _mode(*pair)]
    size = parse_expression(extent)
    if not isinstance(size, int):
        raise InputError(f"an extent is a number, not {extent}")
    return [Triple(size, *_amount(stride))]


def _amount(text: str) -> tuple[Any, str]:
    if text in _LETTERS:
        raise InputError(f"the axis {text} needs a stride; write 1{text}")
    if "@" in text:
        value, _, axis = text.rpartition("@")
        return parse_expression(value), axis.strip()
    if match := re.fullmatch(r"(.*\)|-?\s*\d+)\s*([A-Z])", text):
        if match[2] not in _LETTERS:
            raise InputError(f"{match[2]} is not an axis; the letters are {', '.join(_LETTERS)}")
        return parse_expression(match[1]), _LETTERS[match[2]]
    return parse_expression(text), "m"
