"""Printing tiles while a kernel runs."""

from __future__ import annotations

from typing import Any

from lanewise.lang.thread import ids
from lanewise.lang.thread.printing import print_where

from .errors import TileTypeError
from .spread import axis_bits, gathered
from .tiles import Tile


def printf(template: str, *values: Any) -> None:
    """C's printf, once for each block. With tiles among the values, once for each element, after its index."""
    tiles = [value for value in values if isinstance(value, Tile)]
    if not tiles or not isinstance(template, str):
        print_where(ids.thread_id() == 0, template, values)
        return
    if others := [tile for tile in tiles if tile.shape != tiles[0].shape]:
        raise TileTypeError(f"one printf takes tiles of one shape, not {tiles[0]} and {others[0]}")
    spread, axes = max(tiles, key=lambda tile: tile.affinity).spread, axis_bits(tiles[0].shape)
    held = [value.values(spread) if isinstance(value, Tile) else [value] * len(spread.indices) for value in values]
    origin = [spread.coordinate(bits) for bits in axes]
    prefix = f"[{', '.join(['%d'] * len(axes))}] " if axes else ""
    for index, *elements in zip(spread.indices, *held, strict=True):
        place = [start + gathered(index, bits) for start, bits in zip(origin, axes, strict=True)]
        print_where(spread.is_first_holder(), prefix + template, [*place, *elements])
