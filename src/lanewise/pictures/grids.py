"""Lays the elements of any shape out in rows and columns, and picks the part that is drawn."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lanewise.specs.layouts.layout import unflatten

from .model import Cell, Panel

MAX_SIDE, MAX_CELLS = 256, 128 * 128  # a larger grid is cut down to a window
WINDOW = 64
FOLDED_COLUMNS = 16  # in a wider grid, neighbours that one thread holds may share a cell
LINE = 16  # elements to a row, when there is only one dimension


def span(start: int, count: int) -> str:
    """A label for `count` numbers in a row."""
    return str(start) if count == 1 else f"{start}-{start + count - 1}"


def by(shape: Iterable[int]) -> str:
    return " × ".join(map(str, shape))


def coordinates(index: int, shape: Sequence[int]) -> str:
    return ",".join(map(str, unflatten(int(index), shape)))


def split(shape: Sequence[int]) -> int:
    """How many leading dimensions count rows, for the grid nearest to a square."""
    size = math.prod(shape)
    return min(range(1, len(shape)), key=lambda n: max(math.prod(shape[:n]), size // math.prod(shape[:n])))


@dataclass(frozen=True)
class Viewport:
    """Some rows and columns of the grid of `shape`."""

    shape: tuple[int, ...]
    pitch: int  # columns in the whole grid
    rows: range
    columns: range

    @classmethod
    def of(cls, shape: Sequence[int], focus: int = 0) -> Viewport:
        """All of it, or if that is too much, the part around the element `focus`."""
        size = math.prod(shape)
        pitch = math.prod(shape[split(shape) :]) if len(shape) > 1 else min(size, LINE)
        extents = -(-size // pitch), pitch
        if max(extents) <= MAX_SIDE and size <= MAX_CELLS:
            return cls(tuple(shape), pitch, *map(range, extents))
        starts = (position - position % WINDOW for position in divmod(focus, pitch))
        ranges = (range(start, min(start + WINDOW, end)) for start, end in zip(starts, extents, strict=True))
        return cls(tuple(shape), pitch, *ranges)

    @property
    def indices(self) -> np.ndarray:
        """The row-major index of each element in it."""
        grid = np.add.outer(np.array(self.rows) * self.pitch, self.columns)
        return grid[grid < math.prod(self.shape)]

    @property
    def note(self) -> str:
        shown, size = len(self.indices), math.prod(self.shape)
        return f"Only {shown:,} of the {size:,} elements are drawn." if shown < size else ""

    def panel(self, title: str, cells: Sequence[Cell], mark: str = "", corner: str = "", run: int = 1) -> Panel:
        """`cells` has one for every `run` of `indices`."""
        width = len(self.columns) // run
        padded = [*cells, *[Cell()] * (-len(cells) % width)]
        table = [padded[start : start + width] for start in range(0, len(padded), width)]
        if len(self.shape) > 1:
            leading = split(self.shape)
            rows = [coordinates(row, self.shape[:leading]) for row in self.rows]
            columns = [coordinates(column, self.shape[leading:]) for column in self.columns]
        else:
            rows = [f"{row * self.pitch}+" if len(self.rows) > 1 or row else "" for row in self.rows]
            columns = list(map(str, self.columns))
        if run > 1:
            dash = " to " if "," in columns[0] else "-"
            columns = [first + dash + last for first, last in zip(columns[::run], columns[run - 1 :: run], strict=True)]
        return Panel(title, rows, columns, table, corner, mark)
