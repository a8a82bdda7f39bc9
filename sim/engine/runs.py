"""Sets of bytes as sorted, disjoint [start, end) runs."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.numerics.compiled import compiled

from .memory import ABSENT


@compiled
def runs_at(offsets: Array, size: int) -> Array:
    """Of `size` bytes at each offset, with neighbours joined. They are not yet sorted."""
    runs, count = np.empty((offsets.size, 2), np.int64), 0
    for offset in offsets:
        if count and runs[count - 1, 0] <= offset <= runs[count - 1, 1]:
            runs[count - 1, 1] = max(runs[count - 1, 1], offset + size)
        elif offset != ABSENT:
            runs[count, 0], runs[count, 1] = offset, offset + size
            count += 1
    return runs[:count].copy()


def merged(pieces: list[Array]) -> Array:
    runs = np.concatenate(pieces)
    if len(runs) < 2:
        return runs
    runs = runs[np.argsort(runs[:, 0], kind="stable")]
    ends = np.maximum.accumulate(runs[:, 1])
    firsts = np.flatnonzero(np.append(True, runs[1:, 0] > ends[:-1]))
    return np.stack([runs[firsts, 0], ends[np.append(firsts[1:], len(runs)) - 1]], 1)


def runs_of_view(offset: int, shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> Array:
    """Those of a strided view, whose elements have `size` bytes."""
    starts = np.full(int(all(shape)), offset, np.int64)
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if stride == size and starts.size == 1:
            size *= extent
        elif stride:
            starts = (np.arange(extent)[:, None] * stride + starts).reshape(-1)
    return merged([np.stack([starts, starts + size], 1)])


def common(one: Array, other: Array) -> Array:
    firsts = np.searchsorted(other[:, 1], one[:, 0], side="right")
    counts = np.searchsorted(other[:, 0], one[:, 1]) - firsts
    mine, theirs = one.repeat(counts, 0), other[spread(np.stack([firsts, firsts + counts], 1))]
    return np.stack([np.maximum(mine[:, 0], theirs[:, 0]), np.minimum(mine[:, 1], theirs[:, 1])], 1)


def spread(runs: Array, which: Array | None = None) -> Array:
    """The offset of each byte, or of those with these positions when the runs are laid end to end."""
    lengths = runs[:, 1] - runs[:, 0]
    ends = np.cumsum(lengths)
    if which is None:
        return np.arange(lengths.sum()) + (runs[:, 1] - ends).repeat(lengths)
    return which + (runs[:, 1] - ends)[np.searchsorted(ends, which, side="right")]


@compiled
def other_than(values: Array, runs: Array, value: int) -> Array:
    """The offsets in the runs that hold something else."""
    count = 0
    for run in range(len(runs)):
        for each in values[runs[run, 0] : runs[run, 1]]:
            count += each != value
    found, count = np.empty(count, np.int64), 0
    for run in range(len(runs) if found.size else 0):
        for offset in range(runs[run, 0], runs[run, 1]):
            if values[offset] != value:
                found[count] = offset
                count += 1
    return found


@compiled(_nrt=False)
def paint(values: Array, runs: Array, value: int) -> None:
    for run in range(len(runs)):
        part = values[runs[run, 0] : runs[run, 1]]
        for i in range(part.size):
            part[i] = value
