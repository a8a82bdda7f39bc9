"""Tensor memory: its size, and the cells that each tcgen05 instruction touches."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from .architectures import WARP_SIZE
from .data import read_table
from .fragments import Fragment
from .layouts.layout import Layout

_TABLE = read_table("tensor_memory")

REQUIRES = "sm_100f"
LANES: int = _TABLE["lanes"]
COLUMNS: int = _TABLE["columns"]
LEAST_COLUMNS: int = _TABLE["least_columns"]
COLUMN_COUNTS = tuple(LEAST_COLUMNS << power for power in range((COLUMNS // LEAST_COLUMNS).bit_length()))
CELLS = LANES * COLUMNS
QUARTERS = LANES // WARP_SIZE
LANE_SHIFT = 16  # an address has the lane above these bits, and the column in them
BAND = 16  # lanes, which nearly every instruction takes together
ROW_WORDS = 8  # of an operand of one mma, along K

MOVE_SHAPES = tuple(_TABLE["moves"])
MOST_REGISTERS = 128  # of one load or store
REPEATS = tuple(f"x{1 << power}" for power in range(MOST_REGISTERS.bit_length()))
SPLIT_SHAPE = "16x32bx2"
COPY_SHAPES = tuple(_TABLE["copies"])


@dataclass(frozen=True, eq=False)
class Pattern:
    """Cells, counted from an address. They are numbered down each column, and then along the columns."""

    lanes: np.ndarray
    columns: np.ndarray  # of the same shape

    @cached_property
    def offsets(self) -> np.ndarray:
        return self.columns * LANES + self.lanes

    @cached_property
    def bands(self) -> np.ndarray:
        return np.unique(self.offsets // BAND)

    @cached_property
    def used_columns(self) -> np.ndarray:
        return np.unique(self.columns)

    @cached_property
    def last_lane(self) -> int:
        return int(self.lanes.max())


@cache
def move_fragment(shape: str, repeats: int = 1) -> Fragment:
    """Who holds each cell of a tcgen05.ld or tcgen05.st."""
    row = _TABLE["moves"][shape]
    (lanes, columns), once = row["cells"], Layout.parse(row["layout"])
    if shape == SPLIT_SHAPE:
        return Fragment((lanes, columns * repeats), 32, Layout([*once.shard, (repeats, 1)]))
    return Fragment((lanes, columns * repeats), 32, once.tiled((lanes, columns), (1, repeats)))


@cache
def move_pattern(shape: str, repeats: int, halves: bool, split: int = 0) -> Pattern:
    """By register, the cells that it is made of, and the warp's lane. With `halves` it has 16 bits of two."""
    fragment, width = move_fragment(shape, repeats), 1 + halves
    lanes, columns = np.divmod(fragment.table.T[:, None], fragment.shape[1])
    columns = columns % repeats * width + columns // repeats * split if shape == SPLIT_SHAPE else columns * width
    return Pattern(*np.broadcast_arrays(lanes, columns + np.arange(width)[:, None]))


def copy_layout(shape: str) -> tuple[Layout, tuple[int, int]]:
    """With the rows of the source, and the words in each."""
    rows, bits = shape.partition("b")[0].split("x")
    return Layout.parse(_TABLE["copies"][shape]), (int(rows), int(bits) // 32)


@cache
def copy_pattern(shape: str) -> Pattern:
    """By row, word and copy."""
    layout, extents = copy_layout(shape)
    return Pattern(*(axis.reshape(*extents, -1) for axis in layout.holders()))


@cache
def block_pattern(lanes: int, columns: int) -> Pattern:
    return Pattern(*np.indices((lanes, columns)))


@dataclass(frozen=True, eq=False)
class DataPath:
    """How one CTA's share of an mma lies. Its patterns are by part of N, and then by row."""

    ctas: int
    m: int
    n: int

    @cached_property
    def _row(self) -> dict[str, str]:
        return _TABLE["paths"][f"{self.ctas}x{self.m}"]

    @property
    def parts(self) -> int:
        return int(self._row["parts"])

    @property
    def rows(self) -> int:
        return self.m // self.ctas

    @property
    def width(self) -> int:
        return self.n // self.parts

    @property
    def d_layout(self) -> Layout:
        return Layout.parse(self._row["d"].format(n=self.width))

    @property
    def a_layout(self) -> Layout:
        return Layout.parse(self._row["a"])

    @cached_property
    def d(self) -> Pattern:
        return Pattern(*(x.reshape(self.rows, self.parts, -1).swapaxes(0, 1) for x in self.d_layout.holders()))

    @cached_property
    def a(self) -> Pattern:
        return Pattern(*(x.T.reshape(self.parts, self.rows, ROW_WORDS) for x in self.a_layout.holders()))

    @cached_property
    def a_scales(self) -> Pattern:
        """By quarter, which reads its own copy, and its rows."""
        quarter = np.arange(QUARTERS)[:, None]
        rows = (quarter * WARP_SIZE + np.arange(WARP_SIZE)) % self.rows
        return Pattern(*(x[rows, quarter] for x in scale_layout(self.rows).holders()))

    @cached_property
    def b_scales(self) -> Pattern:
        """By quarter, and column of its part."""
        return Pattern(*(x[: self.width].T for x in scale_layout(self.width).holders()))


data_path = cache(DataPath)
PATHS = tuple(tuple(map(int, key.split("x"))) for key in _TABLE["paths"])  # the CTAs and M of each


def scale_layout(count: int) -> Layout:
    return Layout.parse(_TABLE["scales"]["layout"].format(words=-(-count // WARP_SIZE)))
