"""Closed forms for tables of integers, so that a table can be indexed by a term."""

from __future__ import annotations

import numpy as np

from lanewise.specs.layouts.triples import Digits, progression

from .terms import Value, all_of, any_of, bounds, choose, equal, less, negate


def _distance(index: Value, first: int) -> Value:
    """index - first where that is not negative. It is never negative, which keeps its divisions cheap."""
    return (index - first) % (1 << bounds(index)[1].bit_length())


def _split(rest: Value, digits: Digits) -> tuple[list[Value], Value]:
    """The digits of a position, fastest first, and what is left over."""
    found: list[Value] = []
    for _, stride in reversed(digits):
        found.insert(0, rest // stride)
        rest %= stride
    return found, rest


def lookup(table: np.ndarray, index: Value, defined: np.ndarray | None = None) -> Value:
    """table[index], wherever defined[index]."""
    positions = np.arange(len(table)) if defined is None else np.flatnonzero(defined)
    return _lookup(positions, table[positions], index)


def _lookup(positions: np.ndarray, values: np.ndarray, index: Value) -> Value:
    if (values == values[0]).all():
        return int(values[0])
    spacing, steps = progression(positions), progression(values)
    if spacing is None or steps is None:
        half = len(positions) // 2
        below, above = _lookup(positions[:half], values[:half], index), _lookup(positions[half:], values[half:], index)
        return choose(less(index, int(positions[half])), below, above)
    digits, _ = _split(_distance(index, int(positions[0])), spacing)
    rank: Value = 0
    for digit, (extent, _) in reversed(list(zip(digits, spacing, strict=True))):
        rank = rank * extent + digit
    value: Value = int(values[0])
    for extent, stride in steps[:-1]:
        value += rank % extent * stride
        rank //= extent
    return value + rank * steps[-1][1]


def member(chosen: np.ndarray, index: Value) -> Value:
    """The condition chosen[index]."""
    return _member(np.flatnonzero(chosen), index)


def _member(positions: np.ndarray, index: Value) -> Value:
    if not len(positions):
        return 0
    spacing = progression(positions)
    if spacing is None:
        half = len(positions) // 2
        return any_of(_member(positions[:half], index), _member(positions[half:], index))
    first, last = int(positions[0]), int(positions[-1])
    digits, rest = _split(_distance(index, first), spacing)
    inner = [less(digit, extent) for digit, (extent, _) in zip(digits[:-1], spacing, strict=False)]
    return all_of(negate(less(index, first)), less(index, last + 1), equal(rest, 0) if spacing else 1, *inner)
