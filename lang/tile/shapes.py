"""Making tiles, and changing their shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lanewise.lang.storage import load
from lanewise.lang.values.arithmetic import maximum, minimum
from lanewise.lang.values.casts import adopt, as_scalar, cast, select
from lanewise.lang.values.dtypes import as_dtype, dtype_of, f32, i32, is_integer, is_literal
from lanewise.lang.values.facts import log2
from lanewise.lang.values.scalar import Scalar, is_value, known

from .errors import TileTypeError
from .spread import Shape, Spread, axis_bits, gathered
from .tiles import Affinity, Generated, Rearranged, Tile, as_tile, checked_axis, checked_shape


def as_index(value: Any) -> Scalar:
    """An index of tiles: an integer, or a tile of one."""
    value = value.item() if isinstance(value, Tile) else value
    if not is_value(value) or not dtype_of(value).is_integer:
        raise TileTypeError(f"an index is an integer, not {value!r}")
    if not is_literal(value) and dtype_of(value).bits > 32:  # what does not fit stays outside every array
        value = minimum(maximum(as_scalar(value), -1) if dtype_of(value).is_signed else as_scalar(value), i32.limits[1])
    return adopt(value, i32)


def full(shape: Any, value: Any, dtype: Any = None) -> Tile:
    value = value.item() if isinstance(value, Tile) else value
    kind = as_tile(value).dtype if dtype is None else as_dtype(dtype)
    scalar = adopt(value, kind) if is_literal(value) else cast(value, kind)
    return Generated(checked_shape(shape), kind, lambda index: scalar)


def zeros(shape: Any, dtype: Any = f32) -> Tile:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = f32) -> Tile:
    return full(shape, 1, dtype)


def arange(size: int, dtype: Any = i32) -> Tile:
    """0, 1, ... size - 1."""
    if is_value(dtype):
        raise TileTypeError("arange takes a size and starts at 0; for another start, write start + lt.arange(size)")
    kind = as_dtype(dtype)
    return Generated(checked_shape((size,)), kind, lambda index: cast(index, kind))


def reshape(tile: Any, shape: Any) -> Tile:
    return as_tile(tile).reshape(shape)


def permute(tile: Tile, order: Sequence[int]) -> Tile:
    return as_tile(tile).permute(order)


def transpose(tile: Tile, first: int = -2, second: int = -1) -> Tile:
    """Swap two axes: by default, the last two."""
    order = list(range(as_tile(tile).ndim))
    i, j = checked_axis(first, len(order)), checked_axis(second, len(order))
    order[i], order[j] = j, i
    return tile.permute(order)


def expand_dims(tile: Any, axis: int) -> Tile:
    tile = as_tile(tile)
    axis = checked_axis(axis, tile.ndim + 1)
    return tile.reshape((*tile.shape[:axis], 1, *tile.shape[axis:]))


def bitcast(tile: Any, dtype: Any) -> Tile:
    return as_tile(tile).bitcast(dtype)


class _Joined(Tile):
    """Two tiles side by side: one more bit of the index says which."""

    operation = "cat"

    def __init__(self, first: Tile, second: Tile, axis: int) -> None:
        shape = tuple(2 * extent if n == axis else extent for n, extent in enumerate(first.shape))
        self.halves, self.bit = (first, second), axis_bits(shape)[axis][-1]
        lead = max(self.halves, key=lambda tile: tile.affinity)
        spread = lead.spread.renamed(lambda bit: bit + (bit >= self.bit))
        super().__init__(shape, first.dtype, self.halves, spread.with_slot(self.bit), lead.affinity)

    def compute(self, spread: Spread) -> list[Scalar]:
        inner = spread.without([self.bit])
        first, second = (half.values(inner.renamed(lambda bit: bit - (bit > self.bit))) for half in self.halves)
        mine = spread.coordinate([self.bit])
        return [
            select(mine + (index >> self.bit & 1) != 0, second[inner.slot(index)], first[inner.slot(index)])
            for index in spread.indices
        ]


def cat(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Join 2, 4, 8... tiles of one shape and type along an axis."""
    parts = [as_tile(tile) for tile in tiles]
    if not parts or len({(part.shape, part.dtype) for part in parts}) > 1:
        raise TileTypeError(f"cat joins tiles of one shape and type, not {parts}")
    axis = checked_axis(axis, parts[0].ndim)
    checked_shape((len(parts) * parts[0].shape[axis],))
    while len(parts) > 1:
        parts = [_Joined(first, second, axis) for first, second in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


class _Extracted(Tile):
    """The part of a tile in which the high bits of each axis are fixed."""

    operation = "extract"

    def __init__(self, source: Tile, index: Sequence[Scalar], shape: Shape) -> None:
        self.source = source
        axes = list(zip(axis_bits(source.shape), index, shape, strict=True))
        self.kept = sorted(bit for bits, _, extent in axes for bit in bits[: log2(extent)])
        self.fixed = {bit: at >> n & 1 for bits, at, extent in axes for n, bit in enumerate(bits[log2(extent) :])}
        plain = source.spread.twin or source.spread
        self.is_local = all(bit in plain.slots and value.is_constant for bit, value in self.fixed.items())
        self.home = source.spread if self.fixed.keys() <= set(source.spread.slots) else plain
        spread = self.home.without(list(self.fixed)).renamed(self.kept.index)
        affinity = max(source.affinity, Affinity.FIRM) if self.is_local else Affinity.LOOSE
        super().__init__(shape, source.dtype, [source], spread if self.is_local else None, affinity)

    def compute(self, spread: Spread) -> list[Scalar]:
        outer = spread.renamed(self.kept.__getitem__)
        if self.is_local:
            values, chosen = self.source.values(self.home), sum(v.constant << bit for bit, v in self.fixed.items())
            return [values[self.home.slot(index | chosen)] for index in outer.indices]
        staged = self.source.staged()
        staged.readers.add("threads")
        mine = outer.coordinate(staged.order)
        mine += sum(value * gathered(1 << bit, staged.order) for bit, value in self.fixed.items())
        return [load("shared", staged.address(mine, index), self.dtype)[0] for index in outer.indices]


def extract(tile: Tile, index: Any, shape: Any) -> Tile:
    """Cut a tile into parts of `shape`, and give part number `index`, as `load` does with an array."""
    tile, extents = as_tile(tile), checked_shape(shape)
    indices = [as_index(item) for item in (index if isinstance(index, tuple | list) else (index,))]
    whole = extents or (1,) * tile.ndim
    if not len(indices) == len(whole) == tile.ndim or any(a > b for a, b in zip(whole, tile.shape, strict=True)):
        raise TileTypeError(f"cannot extract a part of shape {extents}, with {len(indices)} indices, from {tile}")
    for at, part, extent in zip(map(known, indices), whole, tile.shape, strict=True):
        if is_integer(at) and not 0 <= at < extent // part:
            raise TileTypeError(f"index {at} is out of range: that axis of {tile} has {extent // part} parts")
    return Rearranged(_Extracted(tile, indices, whole), extents, range(sum(map(log2, whole))))
