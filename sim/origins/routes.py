"""Instructions that only rearrange bits. Where each bit goes is found by running the instruction's own meaning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.instructions import bits, compare, convert, integer, move

from .execution import Execution
from .marks import MIXED, bytes_of, side_by_side, size_of, split

# Given its other operands, each bit of the result is zero or a copy of a bit of these.
_ROUTED: dict[Callable[..., Any], tuple[str, ...]] = {
    **dict.fromkeys((bits.shl, bits.shr, bits.bfe, bits.szext, bits.brev, convert.integer_from_integer), ("a",)),
    **dict.fromkeys((bits.prmt, compare.slct), ("a", "b")),
    bits.shf: ("low", "high"),
    bits.bfi: ("field", "base"),
}
# Each bit of the result is a function of the same bit of these.
_BITWISE: dict[Callable[..., Any], tuple[str, ...]] = {
    bits.logic: ("a", "b"),
    bits.invert: ("a",),
    bits.lop3: ("a", "b", "c"),
}


def routed_roles(now: Execution) -> tuple[str, ...]:
    return () if now.op.sat else _ROUTED.get(now.step.form.meaning, ())


def bitwise_roles(now: Execution) -> tuple[str, ...]:
    return () if now.op.type and now.op.type.kind == "pred" else _BITWISE.get(now.step.form.meaning, ())


def is_identity(now: Execution) -> bool:
    """Whether the bytes of the result are those of `a`, in order."""
    is_move = now.step.effects.moves and not now.is_negated("a")
    return is_move or (now.step.form.meaning is move.cvta and not now.op.start)


def probe(now: Execution, given: dict[str, Array]) -> Array:
    """The bytes of the result, with other bytes in place of some operands."""
    values = dict(now.values)
    for name, data in given.items():
        values[name] = np.ascontiguousarray(data).view(now.role(name).type_in(now.op).carrier)[..., 0]
    return bytes_of(now.step.form.meaning(now.op, *values.values()))


def bit_routes(now: Execution) -> Array:
    """For each bit of the result, which bit it is of the routed operands end to end; -1 for a zero."""
    sizes = {name: size_of(now.role(name).type_in(now.op)) for name in routed_roles(now)}
    numbers = np.arange(1, 8 * sum(sizes.values()) + 1)
    found = np.zeros((), np.int64)
    for digit in range(int(numbers[-1]).bit_length()):
        plane = np.packbits(numbers >> digit & 1, bitorder="little").reshape(1, 1, 1, -1)
        parts = np.split(plane, np.cumsum(list(sizes.values()))[:-1], -1)
        result = probe(now, dict(zip(sizes, parts, strict=True)))
        found = found + (np.unpackbits(result, -1, bitorder="little").astype(np.int64) << digit)
    return found - 1


def picked(values: Array, places: Array) -> Array:
    """Along the last axis, with zeros where a place is -1."""
    padded = side_by_side([values, np.zeros((1,) * values.ndim, values.dtype)])
    return padded.take(places[0, 0, 0], -1) if places[..., 0].size == 1 else np.take_along_axis(padded, places, -1)


def routed(now: Execution, routes: Array) -> Array:
    """The result's marks, with `MIXED` for a byte that has data in it and is not one whole byte of an operand."""
    sources = side_by_side([now.marks(name).clip(0) for name in routed_roles(now)])
    by_byte = split(routes, 8)
    first = by_byte[..., 0]
    is_whole = (first % 8 == 0) & (by_byte == first[..., None] + np.arange(8)).all(-1)
    marks = picked(sources, np.where(is_whole, first >> 3, -1))
    if is_whole.all():
        return marks
    has_data = split(picked(sources > 0, routes >> 3), 8).any(-1)
    return np.where(has_data & ~is_whole, MIXED, marks)


def packed(now: Execution) -> tuple[Array, Array] | None:
    """For an integer sum or product that may only set bytes side by side: its marks, and the lanes where it does."""
    op = now.op
    if now.step.form.meaning not in (integer.add, integer.mul, integer.mad) or op.half == "hi":
        return None
    marks, data, size = now.marks("a").clip(0), now.bits("a"), op.type.size
    if op.half:
        factor = now.values["b"]
        if "b" in now.marked or factor.size > 1 or factor.item() not in [256**count for count in range(size)]:
            return None
        places = np.arange(size).reshape(1, 1, 1, -1) - factor.item().bit_length() // 8
        marks, data = (picked(x, places.clip(-1)) for x in (marks, data))
    if op.opcode == "mul":
        return marks, np.ones((1, 1, 1, 1), bool)
    others, more = now.marks("c" if op.half else "b").clip(0), now.bits("c" if op.half else "b")
    is_apart = ((marks == 0) & (data == 0)) | ((others == 0) & (more == 0))
    return marks | others, np.asarray(is_apart.all(-1, keepdims=True))


def extremes(now: Execution) -> tuple[Array, Array]:
    """A bitwise result if all the bytes of data were zeros, and if they were ones."""
    data = {name: now.marks(name) > 0 for name in bitwise_roles(now)}
    low, high = (
        probe(now, {name: np.where(where, np.uint8(byte), now.bits(name)) for name, where in data.items()})
        for byte in (0, 255)
    )
    return low, high


def masked(now: Execution) -> Array:
    """As `routed`, for a bitwise instruction."""
    sources = [now.marks(name).clip(0) for name in bitwise_roles(now)]
    count, only = sum(marks > 0 for marks in sources), sum(sources)
    low, high = extremes(now)
    is_kept, is_cleared = (count == 1) & (low == 0) & (high == 255), (count <= 1) & (low == high)
    return np.where(is_kept, only, np.where(is_cleared, 0, MIXED))
