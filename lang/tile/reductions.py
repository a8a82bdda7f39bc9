"""Reductions and scans, one bit of the index at a time: in registers, by shuffles, and across warps last."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from lanewise.lang.thread.sync import shuffle_xor
from lanewise.lang.values import arithmetic
from lanewise.lang.values.casts import cast, select
from lanewise.lang.values.dtypes import DType, bool_, f32, i32
from lanewise.lang.values.scalar import Scalar

from .errors import TileTypeError
from .spread import LANE_BITS, Spread, axis_bits, gathered
from .staging import exchanged
from .tiles import Affinity, Tile, as_tile, checked_axis

Item = tuple[Scalar, ...]  # a value, and for argmax its index
Combine = Callable[[Item, Item], Item]


def _working_type(dtype: DType) -> DType:
    return f32 if dtype.is_float and dtype.bits < 32 else dtype


def _plain(function: Callable[[Any, Any], Scalar]) -> Combine:
    return lambda a, b: (function(a[0], b[0]),)


def _first_best(better: Callable[[Scalar, Scalar], Scalar]) -> Combine:
    def combine(a: Item, b: Item) -> Item:
        wins = better(a[0], b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return select(wins, a[0], b[0]), select(wins, a[1], b[1])

    return combine


_COMBINE = {
    "sum": _plain(arithmetic.add),
    "prod": _plain(arithmetic.multiply),
    "max": _plain(arithmetic.maximum),
    "min": _plain(arithmetic.minimum),
    "argmax": _first_best(lambda a, b: a > b),
    "argmin": _first_best(lambda a, b: a < b),
}


def _into_slots(items: list[Item], spread: Spread, bits: Sequence[int]) -> tuple[list[Item], Spread]:
    """Give each thread the elements that differ from its own in those of `bits` that number warps."""
    across = [bit for bit in spread.threads[LANE_BITS:] if bit is not None and bit in bits]
    if not across:
        return items, spread
    wider = Spread((*across, *spread.slots), spread.without(across).threads)
    fields = [exchanged(field, spread, wider) for field in zip(*items, strict=True)]
    return list(zip(*fields, strict=True)), wider


def _pairs(items: list[Item], spread: Spread, bit: int) -> list[tuple[Item, Item]]:
    """For each slot that remains without `bit`, the two elements that differ in it: lower first, or own first."""
    if bit in spread.slots:
        return [(items[spread.slot(i)], items[spread.slot(i | 1 << bit)]) for i in spread.without([bit]).indices]
    return [(item, tuple(shuffle_xor(value, 1 << spread.threads.index(bit)) for value in item)) for item in items]


def _operand(tile: Any, name: str) -> Tile:
    tile = as_tile(tile)
    if tile.dtype.is_restricted:
        raise TileTypeError(f"{tile.dtype} has no {name}; convert it first with .astype")
    return tile.astype(i32) if tile.dtype is bool_ and name not in ("max", "min") else tile


class _Reduced(Tile):
    def __init__(self, name: str, source: Tile, axes: Sequence[int], keepdims: bool) -> None:
        self.operation, self.source, self.home = name, source, source.spread
        self.gone = sorted(bit for axis in axes for bit in axis_bits(source.shape)[axis])
        kept = [bit for bit in source.bits if bit not in self.gone]
        shape = tuple(1 if n in axes else extent for n, extent in enumerate(source.shape) if keepdims or n not in axes)
        rounds = source.dtype.is_float and name in ("sum", "prod")
        plain = (rounds and self.home.twin) or self.home
        self.order = [bit for bit in (*plain.slots, *plain.threads) if bit is not None and bit in self.gone]
        # If that order needs a bit before any warp can have it alone, the rest is done in the plain spread.
        self.moves = bool(set(self.gone) & set(self.home.threads[LANE_BITS:]) - set(plain.threads[LANE_BITS:]))
        spread = (plain if self.moves else self.home).without(self.gone).renamed(kept.index)
        super().__init__(
            shape, i32 if "arg" in name else source.dtype, [source], spread, max(source.affinity, Affinity.FIRM)
        )

    def compute(self, spread: Spread) -> list[Scalar]:
        spread, combine = self.home, _COMBINE[self.operation]
        values = [cast(value, _working_type(value.dtype)) for value in self.source.values(spread)]
        items: list[Item] = [(value,) for value in values]
        if "arg" in self.operation:
            if self.source.dtype.is_float:  # as in max and min, a NaN loses
                worst = -math.inf if self.operation == "argmax" else math.inf
                values = [arithmetic.where(value == value, value, worst) for value in values]
            mine = spread.coordinate(self.gone)
            items = [(value, mine + gathered(i, self.gone)) for value, i in zip(values, spread.indices, strict=True)]
        for bit in self.order:
            if bit in spread.threads[LANE_BITS:] and self.moves and spread.twin:
                items = [(value,) for value in exchanged([item[0] for item in items], spread, spread.twin)]
                spread = spread.twin
            if bit in spread.threads[LANE_BITS:]:
                items, spread = _into_slots(items, spread, self.gone)
            items, spread = [combine(*pair) for pair in _pairs(items, spread, bit)], spread.without([bit])
        return [cast(item[-1], self.dtype) for item in items]


def _reduction(name: str, doc: str) -> Callable[..., Tile]:
    def reduce(tile: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tile:
        tile = _operand(tile, name)
        given = range(tile.ndim) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
        axes = [checked_axis(each, tile.ndim) for each in given]
        if len(set(axes)) < len(axes):
            raise TileTypeError(f"an axis is repeated in {axis}")
        return _Reduced(name, tile, axes, bool(keepdims))

    reduce.__name__, reduce.__qualname__, reduce.__doc__ = name, name, doc
    return reduce


sum_ = _reduction("sum", "The sum along some axes, or all. 16-bit floats are added in f32 and rounded once.")
prod = _reduction("prod", "The product along some axes, or all.")
max_ = _reduction("max", "The largest element along some axes, or all. A NaN loses to a number.")
min_ = _reduction("min", "The smallest element along some axes, or all. A NaN loses to a number.")
argmax = _reduction("argmax", "The index of the first largest element along an axis, or in the flattened tile.")
argmin = _reduction("argmin", "The index of the first smallest element along an axis, or in the flattened tile.")


class _Scanned(Tile):
    """Sklansky's scan: blocks double in size, and the later half of each takes in the total of the earlier."""

    def __init__(self, name: str, source: Tile, axis: int, reverse: bool) -> None:
        self.operation, self.source, self.reverse = name, source, reverse
        self.along = axis_bits(source.shape)[axis]
        super().__init__(source.shape, source.dtype, [source], source.spread, max(source.affinity, Affinity.FIRM))

    def compute(self, spread: Spread) -> list[Scalar]:
        combine, blocks = _COMBINE[self.operation.removeprefix("cum")], spread
        prefixes: list[Item] = [(cast(value, _working_type(self.dtype)),) for value in self.source.values(spread)]
        totals = prefixes
        for bit in self.along:
            totals, blocks = _into_slots(totals, blocks, [bit])
            pairs, in_slots = _pairs(totals, blocks, bit), bit in blocks.slots
            totals, blocks = [combine(*pair) for pair in pairs], blocks.without([bit])
            mine = spread.coordinate([bit])
            updated: list[Item] = []
            for prefix, index in zip(prefixes, spread.indices, strict=True):
                earlier = pairs[blocks.slot(index)][self.reverse if in_slots else 1]
                is_later = mine + (index >> bit & 1) != self.reverse
                updated.append((select(is_later, combine(earlier, prefix)[0], prefix[0]),))
            prefixes = updated
        return [cast(value, self.dtype) for (value,) in prefixes]


def cumsum(tile: Tile, axis: int = 0, reverse: bool = False) -> Tile:
    tile = _operand(tile, "cumsum")
    return _Scanned("cumsum", tile, checked_axis(axis, tile.ndim), bool(reverse))


def cumprod(tile: Tile, axis: int = 0, reverse: bool = False) -> Tile:
    tile = _operand(tile, "cumprod")
    return _Scanned("cumprod", tile, checked_axis(axis, tile.ndim), bool(reverse))
