"""Loads, stores, gathers, scatters and atomics of tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from lanewise.lang import storage
from lanewise.lang.buffers import widens
from lanewise.lang.codegen.builder import current
from lanewise.lang.thread.sync import update
from lanewise.lang.values.arithmetic import cdiv
from lanewise.lang.values.casts import adopt, cast, constant
from lanewise.lang.values.dtypes import DType, bool_, common_type, e4m3, i64, is_literal, is_number
from lanewise.lang.values.scalar import Scalar, is_value

from .arrays import Array, Window, all_of, checked_array
from .errors import TileTypeError
from .pipeline import can_fetch, fetch, report
from .shapes import as_index
from .spread import Shape, Spread
from .staging import Staged
from .tiles import Affinity, Elementwise, Tile, as_tile, checked_axis, checked_shape, columns


def _listed(index: Any, array: Array) -> list[Any]:
    items = list(index) if isinstance(index, tuple | list) else [index]
    if len(items) != array.ndim:
        raise TileTypeError(f"{array} needs {array.ndim} indices, and has been given {len(items)}")
    return items


def _window(array: Any, index: Any, shape: Shape, order: Any) -> Window:
    array = checked_array(array).ordered(order)
    if shape and len(shape) != array.ndim:
        raise TileTypeError(f"a tile of shape {shape} does not have the rank of {array}; reshape it")
    window = Window(array, tuple(map(as_index, _listed(index, array))), shape or (1,) * array.ndim)
    window.check()
    return window


def _padding(value: Any, dtype: DType) -> Scalar:
    if not is_value(value):
        raise TileTypeError(f"padding is a number, such as 0, -0.0, math.nan or -math.inf, not {value!r}")
    if common_type(Scalar(dtype), value) is not dtype or (dtype is e4m3 and is_number(value) and math.isinf(value)):
        raise TileTypeError(f"{value} cannot pad a tile of {dtype}")
    return adopt(value, dtype)


class _Loaded(Tile):
    operation = "load"

    def __init__(self, window: Window, shape: Shape, padding: Scalar) -> None:
        super().__init__(shape, window.array.dtype, (), window.spread(), Affinity.LOOSE)
        self.window, self.padding = window, padding
        window.array.allocation.read()

    def can_compute(self, spread: Spread) -> bool:
        return self.window.suits(spread)

    def compute(self, spread: Spread) -> list[Scalar]:
        found: dict[int, Scalar] = {}
        first = len(current().block.statements)
        for piece in self.window.pieces(spread):
            values = storage.load("global", piece.address, self.dtype, len(piece.indices), piece.inside, self.padding)
            found.update(zip(piece.indices, values, strict=True))
        report(f"{self.window.array.name} to registers", first)
        return [found[index] for index in spread.indices]

    @cached_property
    def _is_fetched(self) -> bool:
        zero = self.padding.is_constant and not self.padding.constant
        return zero and current().arch.has("sm_80") and can_fetch(self.window)

    def staging(self) -> tuple[Sequence[int], int]:
        return self.window.staging if self._is_fetched else super().staging()

    def stage(self) -> Staged:
        return (
            fetch(self.window, self.name or f"{self.window.array.name}_tile") if self._is_fetched else super().stage()
        )


def load(array: Array, index: Any, shape: Any, padding: Any = None, order: Any = None) -> Tile:
    """Tile number `index` of an array cut into tiles of `shape`. Elements beyond its edge are `padding`.

    Without a padding, their values are not defined. `order` permutes the array's axes first.
    """
    shape = checked_shape(shape)
    window = _window(array, index, shape, order)
    return _Loaded(window, shape, constant(0, array.dtype) if padding is None else _padding(padding, array.dtype))


def _storable(value: Any, array: Array) -> Tile:
    if is_literal(value) and common_type(Scalar(array.dtype), value) is array.dtype:
        return as_tile(adopt(value, array.dtype))
    tile = as_tile(value)
    if not widens(tile.dtype, array.dtype):
        raise TileTypeError(f"cannot store {tile.dtype} in {array}; convert it with .astype({array.name}.dtype)")
    return tile.astype(array.dtype)


def store(array: Array, index: Any, tile: Any, order: Any = None) -> None:
    """Write a tile as tile number `index` of an array. Elements beyond the array's edge are dropped."""
    tile = _storable(tile, checked_array(array))
    window, builder = _window(array, index, tile.shape, order), current()
    spread = tile.spread if tile.affinity and window.suits(tile.spread) else window.spread()
    values = tile.values(spread)
    with builder.at(array.allocation.write()):
        for piece in window.pieces(spread):
            mine = [values[spread.slot(index)] for index in piece.indices]
            storage.store("global", piece.address, mine, piece.inside & spread.is_first_holder())
        report(f"registers to {array.name}", 0)


def num_tiles(array: Array, axis: int, shape: Any, order: Any = None) -> Scalar:
    """How many tiles of `shape` cover an axis of the array."""
    array, shape = checked_array(array).ordered(order), checked_shape(shape)
    if len(shape) != array.ndim:
        raise TileTypeError(f"a tile of shape {shape} does not have the rank of {array}")
    axis = checked_axis(axis, array.ndim)
    return cdiv(array.shape[axis], shape[axis])


def _addressing(array: Array, indices: Any, mask: Any) -> list[Tile]:
    """The mask and then the indices, as tiles."""
    tiles = [as_tile(item) for item in (True if mask is None else mask, *_listed(indices, checked_array(array)))]
    if tiles[0].dtype is not bool_ or not all(tile.dtype.is_integer for tile in tiles[1:]):
        raise TileTypeError(f"indices are integers and a mask is bool, not {tiles[1:]} and {tiles[0]}")
    return tiles


def _element(array: Array, mask: Scalar, coordinates: Sequence[Scalar]) -> tuple[Scalar, Scalar]:
    """Its address, and whether to touch it."""
    wide = [cast(at, i64) if at.dtype.bits > 32 or not at.dtype.is_signed else at for at in coordinates]
    inside = all_of([mask, *((at >= 0) & (at < extent) for at, extent in zip(wide, array.shape, strict=True))])
    return array.base + array.offset(wide), inside


def gather(array: Array, indices: Any, mask: Any = None, padding: Any = 0) -> Tile:
    """array[indices], with one tile of indices for each axis. Masked and out-of-range elements read `padding`."""

    def read(other: Scalar, wanted: Scalar, *coordinates: Scalar) -> Scalar:
        address, inside = _element(array, wanted, coordinates)
        return storage.load("global", address, array.dtype, 1, inside, other)[0]

    operands = _addressing(array, indices, mask)
    other = _storable(padding, array) if isinstance(padding, Tile) else _padding(padding, array.dtype)
    array.allocation.read()
    return Elementwise(read, [other, *operands], array.dtype, Affinity.LOOSE)


class _Answers(Tile):
    """What atomics returned. Only the first holder of each element has it, so replicas come through shared memory."""

    operation = "atomic"

    def __init__(self, shape: Shape, spread: Spread, answers: list[Scalar]) -> None:
        super().__init__(shape, answers[0].dtype, (), spread, Affinity.FIRM)
        self.answers = answers

    def compute(self, spread: Spread) -> list[Scalar]:
        return self.staged().read(spread) if None in spread.threads else self.answers

    def staging(self) -> tuple[Sequence[int], int]:
        return self.bits, 0

    def stage(self) -> Staged:
        staged = Staged.allocate("answers", self.dtype, *self.staging())
        staged.write(self.spread, self.answers)
        return staged


def _write_each(
    array: Array,
    indices: Any,
    mask: Any,
    values: Sequence[Any],
    write: Callable[[Scalar, list[Scalar], Scalar], Any],
    order: str | None = None,
) -> tuple[Shape, Spread, list[Any]]:
    operands = [*_addressing(array, indices, mask), *(_storable(value, array) for value in values)]
    joint = Elementwise(lambda *each: each[0], operands, array.dtype)  # for the shape and the spread that they share
    rows, results = columns(joint.operands, joint.spread), []
    with current().at(array.allocation.write(scattered=True, order=order)):
        for wanted, *rest in rows:
            address, inside = _element(array, wanted & joint.spread.is_first_holder(), rest[: array.ndim])
            results.append(write(address, rest[array.ndim :], inside))
        report(f"registers to {array.name}", 0)
    return joint.shape, joint.spread, results


def scatter(array: Array, indices: Any, values: Any, mask: Any = None) -> None:
    """array[indices] = values, but for masked and out-of-range elements."""
    _write_each(array, indices, mask, [values], lambda *access: storage.store("global", *access))


def atomic(
    op: str, array: Array, indices: Any, values: Any, expected: Any = None, mask: Any = None, order: str = "acq_rel"
) -> Tile:
    """Update array[indices] indivisibly, and give what was there: 0 for masked and out-of-range elements.

    `op` is "add", "min", "max", "and", "or", "xor", "exchange", or "cas" with `expected`.
    """
    if (op == "cas") != (expected is not None):
        raise TileTypeError('the atomic "cas" needs expected=, and no other takes it')
    operands = [item for item in (expected, values) if item is not None]

    def write(address: Scalar, mine: list[Scalar], inside: Scalar) -> Scalar:
        return update(op, "global", address, mine, order, inside)

    return _Answers(*_write_each(array, indices, mask, operands, write, order))
