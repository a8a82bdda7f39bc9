"""A mark says what one byte holds: which byte of which value, in which format.

Values are numbers. Those of the input elements come from inputs.py, and a prover may number what is computed from
them. Arrays of marks have the bytes along their last axis, lowest first. Only a positive mark is data: the bytes under
the others are the same whatever the inputs are.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.numerics.compiled import compiled
from lanewise.specs.types import TYPES, ElementType

_FORMAT_SHIFT, _VALUE_SHIFT, TAG_SHIFT = 4, 9, 45  # a tag rides along, and has no bearing on what is held
_UNTAGGED, _BYTE = (1 << TAG_SHIFT) - 1, (1 << _FORMAT_SHIFT) - 1

# A byte of an integer is that of its two's complement. Under sN and uN the value is known to lie in that type.
FORMATS: tuple[ElementType, ...] = tuple(t for t in TYPES.values() if t.count == 1 and 8 <= t.bits <= 64)
FORMATS += tuple(TYPES[name] for name in ("pred", "e2m3", "e3m2", "e2m1x2"))  # a byte each, padded with zeros
_CODES = {element: code for code, element in enumerate(FORMATS, 1)}
OPAQUE = 31  # not a format: the value is the number of a reason why nothing more is known

CONSTANT = np.zeros((1, 1, 1, 1), np.int64)
MIXED = -1


def size_of(element: ElementType) -> int:
    return max(element.size, 1)


def code_of(element: ElementType) -> int:
    return _CODES[element]


def format_of(code: int) -> ElementType | None:
    return FORMATS[code - 1] if 0 < code <= len(FORMATS) else None


def first_byte(values: Array | int, code: Array | int) -> Array:
    return np.asarray(values, np.int64) << _VALUE_SHIFT | code << _FORMAT_SHIFT


def marks_of(values: Array, element: ElementType) -> Array:
    return first_byte(values, code_of(element))[..., None] + np.arange(size_of(element))


def opaque(reason: Array | int) -> Array:
    """All the bytes of such a value have this one mark."""
    return first_byte(reason, OPAQUE)


def untagged(marks: Array) -> Array:
    return marks & _UNTAGGED


def values_in(marks: Array) -> Array:
    return untagged(marks) >> _VALUE_SHIFT


def codes_in(marks: Array) -> Array:
    return marks >> _FORMAT_SHIFT & OPAQUE


def bytes_in(marks: Array) -> Array:
    return marks & _BYTE


def is_opaque(marks: Array) -> Array:
    return (marks > 0) & (codes_in(marks) == OPAQUE)


def split(marks: Array, size: int) -> Array:
    """With one more axis, for elements of `size` bytes."""
    return marks.reshape(*marks.shape[:-1], -1, size)


def joined(marks: Array) -> Array:
    """The reverse of `split`."""
    return marks.reshape(*marks.shape[:-2], -1)


def heads(marks: Array) -> Array:
    """The first mark of each element that has one value's low bytes in order; 0 if it has no data; else `MIXED`."""
    found = np.empty(marks.shape[:-1], np.int64)
    _find_heads(np.require(marks, np.int64, ["C", "W"]).reshape(-1, marks.shape[-1]), found.reshape(-1))
    return found


@compiled(_nrt=False)
def _find_heads(marks: Array, found: Array) -> None:
    for i in range(len(marks)):
        first = marks[i, 0] & _UNTAGGED
        is_whole, has_data = first & _BYTE == 0 and first >> _FORMAT_SHIFT & OPAQUE != OPAQUE, False
        for byte in range(marks.shape[1]):
            is_whole &= marks[i, byte] > 0 and marks[i, byte] & _UNTAGGED == first + byte
            has_data |= marks[i, byte] > 0
        found[i] = first if is_whole else MIXED if has_data else 0


def side_by_side(parts: list[Array]) -> Array:
    """Arrays of bytes that broadcast but for their last axis, end to end."""
    if len(parts) == 1:
        return parts[0]
    shape = np.broadcast_shapes(*{part.shape[:-1] for part in parts})
    whole, start = np.empty((*shape, sum(part.shape[-1] for part in parts)), parts[0].dtype), 0
    for part in parts:
        whole[..., start : start + part.shape[-1]] = part
        start += part.shape[-1]
    return whole


def bytes_of(words: Array) -> Array:
    return np.ascontiguousarray(words)[..., None].view(np.uint8)
