"""Strided arrays in global memory, and where a tile's elements lie in them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from lanewise.lang.buffers import Buffer
from lanewise.lang.codegen.builder import Block, current
from lanewise.lang.storage import VECTOR_BYTES, Storage
from lanewise.lang.thread.sync import barrier
from lanewise.lang.values.casts import cast, constant
from lanewise.lang.values.dtypes import DType, bool_, i64, u64
from lanewise.lang.values.facts import log2
from lanewise.lang.values.scalar import Scalar, known
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.layout import Layout

from .errors import TileTypeError
from .spread import LANE_BITS, Shape, Spread, axis_bits, gathered

_SECTOR_BYTES = 32  # what global memory moves at the least
_WORTH_COALESCING = 1024  # elements


@dataclass(eq=False)
class AliasGroup:
    """Arrays that may overlap. Threads hold different elements at different times, so barriers keep program order."""

    number: int
    accesses: list[Block] = field(default_factory=list)
    is_written: bool = False

    def read(self) -> None:
        self.accesses.append(current().block)

    def write(self, scattered: bool = False, order: str | None = None) -> Block:
        """A block for a write, with barriers round it if anything else in the kernel turns out to touch this memory.

        An atomic has an `order`. Barriers extend that from the threads that make it to the whole CTA.
        """
        builder = current()
        before, own, after = (builder.reserve() for _ in range(3))
        location = builder.location
        self.accesses.append(own)
        self.is_written = True
        for loop in own.loops:
            loop.writes.add(self.number)
            loop.synchronises |= order is not None

        def fence() -> None:
            if (
                sum(block.placed for block in self.accesses) > 1
                or (scattered and own.loops)
                or order not in (None, "relaxed")
            ):
                for block in (before, after):
                    with builder.at(block, location):
                        barrier()

        builder.finishers.append(fence)
        return own


@dataclass(frozen=True, eq=False, repr=False)
class Array:
    """An array as a tile kernel sees it. `shape` and `strides` (in elements) are run-time values."""

    name: str
    dtype: DType
    base: Scalar
    shape: tuple[Scalar, ...]
    strides: tuple[Scalar, ...]
    allocation: AliasGroup
    has_map: bool  # a tensor map can describe it

    def __repr__(self) -> str:
        return f"{self.name} (a {self.ndim}-D array of {self.dtype})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Any:
        raise TileTypeError(f"a tile kernel reads {self} with load or gather, and writes it with store or scatter")

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key]

    def ordered(self, order: Any) -> Array:
        """With its axes in another order: a permutation, "C" for as they are, or "F" for reversed."""
        axes = range(self.ndim)
        chosen = axes if order is None or order == "C" else axes[::-1] if order == "F" else order
        if not isinstance(chosen, tuple | list | range) or sorted(map(known, chosen)) != list(axes):
            raise TileTypeError(f"{order!r} is not an order of the axes of {self}")
        return replace(self, shape=tuple(self.shape[n] for n in chosen), strides=tuple(self.strides[n] for n in chosen))

    def offset(self, coordinates: Sequence[Any]) -> Scalar:
        """In bytes."""
        steps = (cast(at, i64) * stride for at, stride in zip(coordinates, self.strides, strict=True))
        return cast(sum(steps, constant(0, i64)) * self.dtype.size, u64)


def checked_array(array: Any) -> Array:
    if not isinstance(array, Array):
        raise TileTypeError(f"expected one of the kernel's arrays, and got {array!r}")
    return array


def all_of(conditions: Sequence[Any]) -> Scalar:
    return reduce(lambda a, b: a & b, conditions, constant(True, bool_))


@dataclass(frozen=True)
class Piece:
    """Neighbours in memory that one thread moves at once."""

    indices: list[int]  # their parts of the tile's index
    address: Scalar
    inside: Scalar  # whether the first is in the array
    remaining: Scalar | None  # how many are, from the first on, if that can be fewer than all


@dataclass(frozen=True)
class Window:
    """The place of one tile in an array."""

    array: Array
    index: tuple[Scalar, ...]  # counts tiles
    shape: Shape

    @property
    def adjacent_axis(self) -> int | None:
        """The axis along which elements are known to be neighbours."""
        axes = [n for n, stride in enumerate(self.array.strides) if known(stride == 1) is True and self.shape[n] > 1]
        return axes[-1] if axes else None

    @property
    def order(self) -> list[int]:
        """The bits of the tile's index, from the nearest neighbours in memory to the farthest."""
        axes = sorted(range(len(self.shape)), key=lambda n: (n != self.adjacent_axis, -n))
        return [bit for axis in axes for bit in axis_bits(self.shape)[axis]]

    @property
    def staging(self) -> tuple[list[int], int]:
        """`order`, and how many of its bits make a row."""
        assert self.adjacent_axis is not None
        return self.order, log2(self.shape[self.adjacent_axis])

    def view(self) -> Buffer:
        """As the thread level has a slice of an array."""
        array, storage = self.array, Storage(self.array.name, "global", is_named=True)
        layout = Layout.strided([1] * array.ndim, list(map(known, array.strides)))
        whole = Buffer.over(storage, array.dtype, array.base, array.shape, layout)
        origin = tuple(known(at * size) for at, size in zip(self.index, self.shape, strict=True))
        return replace(whole, origin=origin, shape=self.shape)

    def run(self, cut: bool = False) -> int:
        """log2 of the most elements that one aligned access can move. With `cut`, the array's edge may split one."""
        axis, size = self.adjacent_axis, self.array.dtype.size
        if axis is None:
            return 0
        others = [stride.facts.divisor * size for n, stride in enumerate(self.array.strides) if n != axis]
        edge = 0 if cut else self.array.shape[axis].facts.divisor * size
        combined = reduce(
            int.__or__, (VECTOR_BYTES, self.array.base.facts.divisor, self.shape[axis] * size, edge, *others)
        )
        return log2((combined & -combined) // size)

    def spread(self, cut: bool = False) -> Spread:
        return Spread.blocked(self.order, self.run(cut))

    def suits(self, spread: Spread) -> bool:
        """Whether a warp's accesses in this spread waste little of the memory's bandwidth."""
        near = (
            self.order[: min(log2(_SECTOR_BYTES // self.array.dtype.size), log2(self.shape[self.adjacent_axis or 0]))]
            if self.shape
            else []
        )
        run = self._run_in(spread, self.run())
        together = all(bit in spread.threads[:LANE_BITS] for bit in near[run:])
        return together or self.adjacent_axis is None or 1 << len(self.order) < _WORTH_COALESCING

    def _run_in(self, spread: Spread, most: int) -> int:
        return next((n for n, bit in enumerate(self.order[:most]) if bit not in spread.slots), most)

    def is_inside(self) -> Scalar:
        """Whether any of it is in the array."""
        sides = zip(self.index, self.array.shape, self.shape, strict=True)
        return all_of([(at >= 0) & (at <= (extent - 1) // size) for at, extent, size in sides])

    def check(self) -> None:
        """A tile wholly outside its array stops the kernel."""
        builder, outside = current(), ~self.is_inside()
        if outside.is_constant and outside.constant and any(at.facts.high < 0 for at in self.index):
            raise InputError(f"this tile lies wholly outside {self.array}: its index is negative")
        builder.names[outside.register.name] = f"tile_wholly_outside_{self.array.name}"
        builder.emit("trap", guard=outside.register)

    def pieces(self, spread: Spread, cut: bool = False) -> Iterator[Piece]:
        array, axes, adjacent = self.array, axis_bits(self.shape), self.adjacent_axis
        together = self.order[: self._run_in(spread, self.run(cut))]
        mine = [spread.coordinate(bits) for bits in axes]
        corner = [at * size for at, size in zip(self.index, self.shape, strict=True)]
        start = array.base + array.offset(mine) + array.offset(corner)
        ragged = [n for n, size in enumerate(self.shape) if array.shape[n].facts.divisor % size]
        for index in spread.without(together).indices:
            place = [gathered(index, bits) for bits in axes]
            room = {n: array.shape[n] - corner[n] - mine[n] for n in ragged}
            split = adjacent in room and array.shape[adjacent].facts.divisor % (1 << len(together))
            yield Piece(
                [index | part for part in Spread(tuple(together), ()).indices],
                start + array.offset(place),
                all_of([room[n] > place[n] for n in ragged]),
                room[adjacent] - place[adjacent] if split and adjacent is not None else None,
            )
