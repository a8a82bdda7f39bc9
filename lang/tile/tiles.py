"""Tiles: immutable values of the whole CTA.

A tile keeps a place in the code and fills it only when something asks for its elements, in the spread that the asker
needs. So layouts flow backwards from the tensor cores and the stores to the loads, and few have to be converted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn

from lanewise.lang.codegen.builder import Block, current
from lanewise.lang.front.heap import Seen
from lanewise.lang.front.state import Carrier, one_type, source_operand
from lanewise.lang.storage import VECTOR_BYTES
from lanewise.lang.thread.sync import barrier, proxy_fence, require_everyone
from lanewise.lang.values.casts import adopt, as_scalar
from lanewise.lang.values.dtypes import DType, is_integer
from lanewise.lang.values.facts import log2
from lanewise.lang.values.scalar import Operators, Scalar, is_value, known
from lanewise.ptx import ir
from lanewise.specs.layouts.layout import Layout
from lanewise.specs.types import is_power_of_two

from .errors import TileTypeError
from .spread import Shape, Spread, axis_bits
from .staging import Staged

MAX_SLOTS = 1024  # elements of one tile in each thread
_MAX_DEPTH = 48  # tiles waiting on each other; more would strain Python's stack


class Affinity(IntEnum):
    """How firmly a tile holds to its spread."""

    NONE = 0  # it can be made in any
    LOOSE = 1  # it can, and its own is the quickest: it comes from memory
    FIRM = 2  # any other has to come through shared memory
    TENSOR = 3  # and the tensor cores chose it


@dataclass(frozen=True)
class Placement:
    """For `explain`: a tile, and a layout in which it was made."""

    tile: Tile
    layout: Layout

    def __str__(self) -> str:
        return f"{self.tile.name or self.tile.operation}: {self.tile.describe()} in {self.layout}"


def checked_shape(shape: Any) -> Shape:
    extents = tuple(map(known, shape if isinstance(shape, tuple | list) else (shape,)))
    for extent in extents:
        if not is_integer(extent):
            raise TileTypeError(f"a tile's shape is compile-time integers, not {extents}; use const parameters")
        if not is_power_of_two(extent):
            raise TileTypeError(f"dimension {extent} of shape {extents} is not a power of two")
    if math.prod(extents) > MAX_SLOTS * current().threads:
        raise TileTypeError(
            f"a tile of shape {extents} would take over {MAX_SLOTS} elements in each thread; "
            "use a smaller tile and a loop, or more warps"
        )
    return extents


class Tile(Operators):
    """The base of every kind of tile. A kind says how to `compute` its elements."""

    operation = "tile"

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        sources: Sequence[Tile] = (),
        spread: Spread | None = None,
        affinity: Affinity = Affinity.NONE,
    ) -> None:
        builder = current()
        require_everyone("an operation on tiles", "cta")
        self.shape, self.dtype, self.affinity = checked_shape(shape), dtype, affinity
        self.spread = spread or Spread.blocked(self.bits, log2(VECTOR_BYTES // dtype.size))
        self.location = builder.location
        self.block: Block | None = builder.reserve()
        self._made: list[tuple[Block, Spread, list[Scalar]]] = []
        self._staged: tuple[Block, Staged] | None = None
        builder.spend(len(self.spread.indices) + 8)
        if any(source.block and not source.block.dominates(builder.block) for source in sources):
            raise TileTypeError("this tile was made in a branch or a loop that has ended; keep it in a variable")
        for source in sources:
            if source.depth >= _MAX_DEPTH:
                source.settle()
        self.depth: int = 1 + max((source.depth for source in sources), default=0)

    def compute(self, spread: Spread) -> list[Scalar]:
        raise NotImplementedError

    def can_compute(self, spread: Spread) -> bool:
        return self.affinity < Affinity.FIRM

    def settle(self) -> None:
        self.values(self.spread)
        self.affinity, self.depth = max(self.affinity, Affinity.FIRM), 0

    def values(self, spread: Spread, as_operand: bool = False) -> list[Scalar]:
        """This thread's elements, slot by slot. An operand of mma comes through shared memory if it is from global."""
        builder = current()
        for block, have, values in self._made:
            if have.threads == spread.threads and block.placed and block.dominates(builder.block):
                return values if have == spread else [values[have.slot(index)] for index in spread.indices]
        from_memory = as_operand and self.affinity is Affinity.LOOSE
        if from_memory or not (self.can_compute(spread) or spread.threads == self.spread.threads):
            self._keep(spread, self.staged().read(spread))
        else:
            made = spread if self.can_compute(spread) else self.spread
            with builder.at(self.block or builder.block, self.location):
                self._keep(made, self.compute(made))
        return self.values(spread)

    def _keep(self, spread: Spread, values: list[Scalar]) -> None:
        self._made.append((current().block, spread, values))
        if self.name or self.operation != "tile":  # the steps of an expression would only repeat their operands
            current().record(Placement(self, spread.layout))

    def staged(self) -> Staged:
        builder = current()
        if not (self._staged and self._staged[0].placed and self._staged[0].dominates(builder.block)):
            with builder.at(self.block or builder.block, self.location if self.block else None):
                self._staged = builder.block, self.stage()
        return self._staged[1]

    def staged_for_wgmma(self) -> Staged:
        staged = self.staged()
        if "wgmma" not in staged.readers and not staged.is_prefetched:
            assert self._staged
            with current().at(self._staged[0]):
                proxy_fence()
                barrier()
        staged.readers.add("wgmma")
        return staged

    def staging(self) -> tuple[Sequence[int], int]:
        """The index's bits as they would lie in shared memory, nearest first, and how many of them make a row."""
        return self.bits, log2(self.shape[-1]) if self.shape else 0

    def stage(self) -> Staged:
        values = self.values(self.spread)
        staged = Staged.allocate(self.name or "tile", self.dtype, *self.staging())
        staged.write(self.spread, values)
        return staged

    @property
    def bits(self) -> range:
        return range(log2(self.size))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def describe(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __repr__(self) -> str:
        return f"<tile {self.describe()}>"

    def item(self) -> Scalar:
        """The one element of a tile, as a scalar for an index or a condition."""
        if self.size != 1:
            raise TileTypeError(f"this needs one value, and {self} has {self.size}; reduce it, or use where")
        return self.values(Spread.blocked(()))[0]

    def __bool__(self) -> bool:
        return bool(self.item())

    def _accepts(self, other: Any) -> bool:
        return isinstance(other, Tile) or is_value(other)

    def _apply(self, function: Callable[..., Scalar], *operands: Any) -> Tile:
        return elementwise(function, *operands)

    def __matmul__(self, other: Tile) -> Tile:
        from .products import matmul

        return matmul(self, other)

    def __getitem__(self, key: Any) -> Tile:
        """Only to add axes, as in t[:, None]."""
        keys = list(key) if isinstance(key, tuple) else [key]
        whole = [
            item
            for item in keys
            if isinstance(item, slice) and all(n is None for n in (item.start, item.stop, item.step))
        ]
        if len(whole) > self.ndim or len(whole) + sum(item is None for item in keys) < len(keys):
            raise TileTypeError("a tile's index takes only : and None, to add axes; for a part of it, use extract")
        extents = iter(self.shape)
        return self.reshape((*(1 if item is None else next(extents) for item in keys), *extents))

    def __getattr__(self, name: str) -> NoReturn:
        hint = (
            "convert it with .astype(dtype)"
            if name in ("to", "cast")
            else f"functions are called as in lt.{name}(tile)"
        )
        raise AttributeError(f"a tile has no .{name}; {hint}")

    def __iter__(self) -> Any:
        raise TileTypeError("a tile cannot be iterated over; use extract, or a reduction")

    def reshape(self, shape: Any) -> Tile:
        extents = [known(extent) for extent in (shape if isinstance(shape, tuple | list) else (shape,))]
        if all(map(is_integer, extents)) and extents.count(-1) == 1 and 0 not in extents:
            extents[extents.index(-1)] = self.size // -math.prod(extents)
        if math.prod(checked_shape(extents)) != self.size:
            raise TileTypeError(f"cannot reshape {self} to {tuple(extents)}")
        return Rearranged(self, tuple(extents), list(self.bits))

    def permute(self, order: Sequence[int]) -> Tile:
        axes = [checked_axis(axis, self.ndim) for axis in order]
        if sorted(axes) != list(range(self.ndim)):
            raise TileTypeError(f"{tuple(order)} is not an order of the axes of {self}")
        bits = [bit for axis in reversed(axes) for bit in axis_bits(self.shape)[axis]]
        return Rearranged(self, tuple(self.shape[axis] for axis in axes), bits)

    @property
    def T(self) -> Tile:
        return self.permute(range(self.ndim)[::-1])

    def carrier_for(self, values: Sequence[Any], previous: Carrier | None) -> Carrier:
        """How a variable that is this tile on one run-time path crosses a meeting of paths."""
        tiles = [value for value in values if isinstance(value, Tile)]
        for value in values:
            if value.shape != self.shape if isinstance(value, Tile) else not is_value(value):
                raise TileTypeError(f"is {self} on one run-time path and {value!r} on another")
        best, dtype = max(reversed(tiles), key=lambda tile: tile.affinity), one_type(values)
        affinity = max(best.affinity, Affinity.FIRM)
        if (
            isinstance(previous, TileCarrier)
            and (previous.shape, previous.dtype) == (self.shape, dtype)
            and previous.affinity >= affinity
        ):
            return previous
        return TileCarrier(self.shape, dtype, best.spread, affinity)


def checked_axis(axis: Any, rank: int) -> int:
    axis = known(axis)
    if not is_integer(axis) or not -rank <= axis < rank:
        raise TileTypeError(f"axis {axis!r} is not one of {rank} axes")
    return axis % rank


class Held(Tile):
    """A tile that is in registers already."""

    operation = "carried"

    def __init__(self, shape: Shape, spread: Spread, values: list[Scalar], affinity: Affinity = Affinity.FIRM) -> None:
        self.shape, self.dtype, self.spread, self.affinity = shape, values[0].dtype, spread, affinity
        self.location, self.block, self.depth = current().location, None, 0
        self._made, self._staged = [], None
        self._keep(spread, values)

    def compute(self, spread: Spread) -> list[Scalar]:
        raise TileTypeError("this tile was made in a branch or a loop that has ended; keep it in a variable")


@dataclass(frozen=True)
class TileCarrier(Carrier):
    shape: Shape
    dtype: DType
    spread: Spread
    affinity: Affinity

    def create(self) -> tuple[Any, list[ir.Register]]:
        registers = [current().register(self.dtype.holder) for _ in self.spread.indices]
        return Held(self.shape, self.spread, [Scalar.of(r, self.dtype) for r in registers], self.affinity), registers

    def sources(self, seen: Seen) -> list[ir.Operand]:
        if isinstance(seen[0], Tile):
            return list(map(source_operand, seen[0].values(self.spread)))
        return [source_operand(adopt(seen[0], self.dtype))] * len(self.spread.indices)


class Generated(Tile):
    """Each element is a function of its row-major index."""

    operation = "constant"

    def __init__(self, shape: Shape, dtype: DType, element: Callable[[Scalar], Scalar]) -> None:
        super().__init__(shape, dtype)
        self.element = element

    def compute(self, spread: Spread) -> list[Scalar]:
        mine = spread.coordinate(self.bits)
        return [self.element(mine + index) for index in spread.indices]


class Rearranged(Tile):
    """Bit i of its index is bit origins[i] of its source's, or is broadcast. It has no instructions of its own."""

    def __init__(self, source: Tile, shape: Shape, origins: Sequence[int | None]) -> None:
        self.source, self.origins = source, list(origins)
        if None in origins:
            super().__init__(shape, source.dtype, [source])
        else:
            super().__init__(shape, source.dtype, [source], source.spread.renamed(self.origins.index), source.affinity)

    def settle(self) -> None:
        self.source.settle()
        self.depth = 0

    def values(self, spread: Spread, as_operand: bool = False) -> list[Scalar]:
        values = self.source.values(spread.renamed(self.origins.__getitem__), as_operand)
        kept = Spread(tuple(bit for bit in spread.slots if self.origins[bit] is not None), ())
        return [values[kept.slot(index)] for index in spread.indices]


def as_tile(value: Any) -> Tile:
    if isinstance(value, Tile):
        return value
    if not is_value(value):
        raise TileTypeError(f"expected a tile or a number, and got {value!r}")
    scalar = as_scalar(value)
    return Generated((), scalar.dtype, lambda index: scalar)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    columns = list(zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
    if any(len(set(column) - {1}) > 1 for column in columns):
        raise TileTypeError(f"Incompatible shapes {' and '.join(map(str, shapes))}: they do not broadcast")
    return tuple(map(max, columns))


def broadcast_to(tile: Any, shape: Any) -> Tile:
    tile, shape = as_tile(tile), checked_shape(shape)
    if broadcast_shapes(tile.shape, shape) != shape:
        raise TileTypeError(f"Incompatible shapes: cannot broadcast {tile} to {shape}")
    if tile.shape == shape:
        return tile
    own = axis_bits((1,) * (len(shape) - tile.ndim) + tile.shape)
    origins: list[int | None] = []
    for bits, extent in zip(reversed(own), reversed(shape), strict=True):
        origins += bits or [None] * log2(extent)
    return Rearranged(tile, shape, origins)


class Elementwise(Tile):
    def __init__(
        self, function: Callable[..., Scalar], operands: Sequence[Any], dtype: DType, affinity: Affinity = Affinity.NONE
    ) -> None:
        shape = broadcast_shapes(*(operand.shape for operand in operands if isinstance(operand, Tile)))
        self.function = function
        self.operands = [broadcast_to(operand, shape) if isinstance(operand, Tile) else operand for operand in operands]
        tiles = [operand for operand in self.operands if isinstance(operand, Tile)]
        lead = max(tiles, key=lambda tile: tile.affinity, default=None)
        spread = lead.spread if lead is not None and lead.affinity else None
        super().__init__(shape, dtype, tiles, spread, max([affinity, *(tile.affinity for tile in tiles)]))

    def compute(self, spread: Spread) -> list[Scalar]:
        return [self.function(*each) for each in columns(self.operands, spread)]


def columns(operands: Sequence[Any], spread: Spread) -> list[tuple[Any, ...]]:
    """For each slot, the element of each operand. A number stands for itself."""
    count = len(spread.indices)
    rows = [operand.values(spread) if isinstance(operand, Tile) else [operand] * count for operand in operands]
    return list(zip(*rows, strict=True))


def elementwise(function: Callable[..., Scalar], *operands: Any) -> Any:
    """Apply a function of scalars to each element. Trying it on stand-ins finds its type, and its errors, at once."""
    if not any(isinstance(operand, Tile) for operand in operands):
        return function(*operands)
    stand_ins = [
        Scalar.of(current().register(operand.dtype.holder), operand.dtype) if isinstance(operand, Tile) else operand
        for operand in operands
    ]
    return Elementwise(function, operands, function(*stand_ins).dtype)
