"""A mark says what one byte holds: which byte of which value, in which format.

Values are numbers. Those of the input elements come from inputs.py, and a prover may number what is computed from
them. Arrays of marks have the bytes along their last axis, lowest first. Only a positive mark is data: the bytes under
the others are the same whatever the inputs are.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.specs.types import TYPES, ElementType

_FORMAT_SHIFT, _VALUE_SHIFT, TAG_SHIFT = 4, 9, 45  # a tag rides along, and has no bearing on what is held
_UNTAGGED = (1 << TAG_SHIFT) - 1

# A byte of an integer is that of its two's complement. Under sN and uN the value is known to lie in that type.
FORMATS: tuple[ElementType, ...] = tuple(t for t in TYPES.values() if t.count == 1 and 8 <= t.bits <= 64)
FORMATS += (TYPES["pred"],)
OPAQUE = 31  # not a format: the value is the number of a reason why nothing more is known

CONSTANT = np.zeros((1, 1, 1, 1), np.int64)
MIXED = -1


def size_of(element: ElementType) -> int:
    return max(element.size, 1)


def code_of(element: ElementType) -> int:
    return FORMATS.index(element) + 1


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
    return marks & (1 << _FORMAT_SHIFT) - 1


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
    first = marks[..., 0] & _UNTAGGED
    has_data = marks[..., 0] > 0
    is_whole = has_data & (bytes_in(first) == 0) & (codes_in(first) != OPAQUE)
    for byte in range(1, marks.shape[-1]):
        mark = marks[..., byte]
        is_whole = is_whole & (mark > 0) & (mark & _UNTAGGED == first + byte)
        has_data = has_data | (mark > 0)
    return np.where(is_whole, first, np.where(has_data, MIXED, 0))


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
