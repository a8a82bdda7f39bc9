"""What the operands of a matrix product should hold, judged by what they do hold.

Any order of rows, columns and k gives a right product, as long as each row of A is one row of its buffer, each column
of B one column, and the two agree on k. Where they are not so, the nearest tiles that are show what went wrong.
"""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray as Array

_ATOM = 8  # a stray transposition leaves each element in its 8 × 8 block, which tells which way round the tile is


@dataclass(frozen=True)
class Tile:
    """A, or the transpose of B."""

    buffer: str
    shape: tuple[int, ...]  # the buffer's
    indices: Array  # by (row, k, axis of the buffer)
    is_known: Array  # by (row, k); false for padding


def _commonest(values: Array, is_known: Array) -> Array | None:
    """For each row, the value that most of its items have. None if some row has no such value."""
    found = np.zeros((len(values), values.shape[2]), np.int64)
    for row in np.flatnonzero(is_known.any(1)):
        value, count = Counter(map(tuple, values[row, is_known[row]].tolist())).most_common(1)[0]
        if 2 * count <= is_known[row].sum():
            return None
        found[row] = value
    return found


def _ks(tile: Tile, axis: int) -> Array:
    """-1 where the tile has no say."""
    along = tile.indices[..., axis : axis + 1].swapaxes(0, 1)
    found = _commonest(along, tile.is_known.T)
    ks = along[tile.is_known.T].min() + np.arange(len(along)) if found is None else found[:, 0]
    return np.where(tile.is_known.any(0), ks, -1)


def _with_ks(tile: Tile, axis: int, ks: Array) -> Tile:
    others, has_data = np.delete(tile.indices, axis, 2), tile.is_known.any(1)
    known, rows = others[tile.is_known], _commonest(others, tile.is_known)
    plain = known.min(0) + np.outer(np.arange(len(others)), np.arange(known.shape[1]) == np.ptp(known, 0).argmax())
    fits = (plain[-1] < np.delete(tile.shape, axis)).all()  # if not, a kernel may repeat rows to fill its tile
    if rows is None or (fits and len(np.unique(rows[has_data], axis=0)) < has_data.sum()):
        rows = plain
    spread = np.broadcast_to(rows[:, None], others.shape)
    return replace(tile, indices=np.insert(spread, axis, np.where(ks < 0, _ks(tile, axis), ks), 2))


def aligned(a: Tile | None, b: Tile | None) -> list[Tile | None]:
    given = [tile for tile in (a, b) if tile]

    def likeness(tiles: list[Tile]) -> tuple[bool, int, int, int]:
        pairs = [(x.indices[x.is_known], y.indices[x.is_known]) for x, y in zip(given, tiles, strict=True)]
        near, same = (sum((x // size == y // size).all(1).sum() for x, y in pairs) for size in (_ATOM, 1))
        rising = sum((np.diff(tile.indices, axis=1) == 1).sum() for tile in tiles)
        return same == sum(len(x) for x, _ in pairs), near, same, rising

    candidates = [
        [_with_ks(tile, axis, _ks(*leader)) for tile, axis in zip(given, axes, strict=True)]
        for axes in itertools.product(*(range(tile.indices.shape[2]) for tile in given))
        for leader in zip(given, axes, strict=True)
    ]
    best = iter(max(candidates, key=likeness, default=[]))
    return [tile and next(best) for tile in (a, b)]
