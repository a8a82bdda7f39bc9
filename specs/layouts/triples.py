"""The (extent, stride, axis) triples that layouts are made of, and arithmetic on their digits.

Sums and products skip zeros and ones, since on a kernel's run-time values each operation is an instruction.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError, InputTypeError

from .expressions import Expression


class Axis(NamedTuple):
    threads: int  # how many threads one step along it spans; 0 for storage
    extent: int | None
    letter: str = ""


AXES = {
    "m": Axis(0, None),
    "laneid": Axis(1, WARP_SIZE, "L"),
    "wid_in_wg": Axis(WARP_SIZE, 4, "W"),
    "tid_in_wg": Axis(1, 4 * WARP_SIZE, "T"),
    "warpid": Axis(WARP_SIZE, 32),
    "tid": Axis(1, 32 * WARP_SIZE),
}


class Triple(NamedTuple):
    extent: int
    stride: Any
    axis: str = "m"


def flatten(coordinates: Sequence[Any], shape: Sequence[int]) -> Any:
    """The row-major index of an element."""
    index: Any = 0
    for coordinate, extent in zip(coordinates, shape, strict=True):
        index = add(times(index, extent), coordinate)
    return index


def unflatten(index: Any, shape: Sequence[int]) -> tuple[Any, ...]:
    """The digits of an index that lies inside `shape`, last fastest."""
    digits = []
    inner = size = math.prod(shape)
    for extent in shape:
        outermost = inner == size
        inner //= extent
        quotient = index if inner == 1 else index // inner
        digits.append(0 if extent == 1 else quotient if outermost else quotient % extent)
    return tuple(digits)


def is_number(value: Any, number: int) -> bool:
    return isinstance(value, int) and value == number


def add(left: Any, right: Any) -> Any:
    return right if is_number(left, 0) else left if is_number(right, 0) else left + right


def times(left: Any, right: Any) -> Any:
    if is_number(left, 0) or is_number(right, 0):
        return 0
    return right if is_number(left, 1) else left if is_number(right, 1) else left * right


def identity(value: Any) -> Any:
    """What stands for a stride or an offset in comparisons: run-time values overload ==."""
    return value if isinstance(value, int | Expression) else ("object", id(value))


def as_amount(value: Any) -> Any:
    if isinstance(value, bool | float | str | np.floating) or value is None:
        raise InputError(f"a stride or an offset is an integer, not {value!r}")
    return int(value) if isinstance(value, np.integer) else value


def as_axis(name: str) -> str:
    if name not in AXES:
        raise InputError(f"{name!r} is not an axis; the axes are {', '.join(AXES)}")
    return name


def as_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not all(isinstance(n, int | np.integer) and n > 0 for n in shape):
        raise InputTypeError(f"a shape is a sequence of positive integers, not {shape!r}")
    return tuple(map(int, shape))


def as_triples(items: Iterable[Sequence[Any]]) -> tuple[Triple, ...]:
    triples = [Triple(*item) for item in items]
    for triple in triples:
        if not isinstance(triple.extent, int | np.integer) or triple.extent < 1:
            raise InputError(f"an extent is a positive integer, not {triple.extent!r}")
    return tuple(Triple(int(extent), as_amount(stride), as_axis(axis)) for extent, stride, axis in triples)


def merge(triples: Iterable[Triple]) -> tuple[Triple, ...]:
    merged: list[Triple] = []
    for inner in triples:
        if inner.extent == 1:
            continue
        if merged and merged[-1].axis == inner.axis and isinstance(inner.stride, int):
            outer = merged[-1]
            if is_number(outer.stride, inner.extent * inner.stride):
                merged[-1] = inner._replace(extent=outer.extent * inner.extent)
                continue
        merged.append(inner)
    return tuple(merged)


def spread(place: dict[str, Any], triples: Sequence[Triple], index: Any) -> None:
    """Add each digit of `index`, times its stride, to its axis."""
    spread_digits(place, triples, unflatten(index, [triple.extent for triple in triples]))


def spread_digits(place: dict[str, Any], triples: Sequence[Triple], digits: Sequence[Any]) -> None:
    for digit, triple in zip(digits, triples, strict=True):
        place[triple.axis] = add(place.get(triple.axis, 0), times(digit, triple.stride))


def group_by_dimension(shard: Sequence[Triple], shape: Sequence[int]) -> tuple[tuple[Triple, ...], ...] | None:
    """The triples, split and merged so that each dimension has its own; None if they do not divide that way."""
    waiting = list(merge(shard))
    groups = []
    for needed in reversed(shape):
        group: list[Triple] = []
        while needed > 1:
            triple = waiting.pop()
            if needed % triple.extent:
                if triple.extent % needed:
                    return None
                waiting.append(Triple(triple.extent // needed, times(triple.stride, needed), triple.axis))
                triple = triple._replace(extent=needed)
            group.insert(0, triple)
            needed //= triple.extent
        groups.append(tuple(group))
    return tuple(reversed(groups))


def slice_dimension(group: tuple[Triple, ...], start: Any, extent: int, aligned: bool) -> tuple[Triple, ...] | None:
    """The triples of [start, start + extent) in one dimension, or None if there are none."""
    if extent == 1:
        return ()
    *outer, last = group
    if not outer:
        return (last._replace(extent=extent),)
    static = isinstance(start, int)
    if extent % last.extent == 0 and (start % last.extent == 0 if static else aligned):
        rest = slice_dimension(tuple(outer), start // last.extent, extent // last.extent, aligned)
        return None if rest is None else (*rest, last)
    if start % last.extent + extent <= last.extent if static else aligned and last.extent % extent == 0:
        return (last._replace(extent=extent),)
    if static and 2 * (last.extent - start % last.extent) == extent:
        # Two equal halves on either side of a carry: the jump between them is one more triple.
        before: dict[str, Any] = {}
        after: dict[str, Any] = {}
        spread(before, group, start)
        spread(after, group, start + extent // 2)
        jumps = [Triple(2, after[axis] - before[axis], axis) for axis in after]
        jumps = [jump for jump in jumps if not is_number(jump.stride, 0)] or jumps[:1]
        if len(jumps) == 1:
            return (jumps[0], last._replace(extent=extent // 2))
    return None


Digits = list[tuple[int, int]]  # (extent, stride), fastest first


def progression(values: np.ndarray) -> Digits | None:
    """The digits by which values[i] - values[0] is a sum of digit × stride, if there are any."""
    digits = []
    while len(values) > 1:
        stride = int(values[1] - values[0])
        breaks = np.flatnonzero(np.diff(values) != stride)
        extent = int(breaks[0]) + 1 if len(breaks) else len(values)
        within = np.arange(len(values)) % extent
        if (values != values[np.arange(len(values)) - within] + within * stride).any():
            return None
        digits.append((extent, stride))
        values = values[::extent]
    return digits
