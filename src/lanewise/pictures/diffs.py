"""The map of a diff: where two versions of a buffer differ, and by how much."""

from __future__ import annotations

import math

import numpy as np

from lanewise.backend.compare import BufferDifference, Difference, is_float, ulps

from .grids import LINE, WINDOW, Viewport, by, coordinates, split
from .model import Cell, Panel, Picture

MAX_BUFFERS = 8
SAME = Cell("·")


def diff_picture(difference: Difference) -> Picture:
    shown = difference.buffers[:MAX_BUFFERS]
    notes = [line.strip() for buffer in shown for line in buffer.lines(difference.reference)[:2]]
    notes += [f"{len(difference.buffers) - len(shown)} more buffers differ."] * (len(difference.buffers) > len(shown))
    notes += str(getattr(difference, "first", None) or "").splitlines()
    notes += getattr(difference, "notes", ())
    headline = str(difference).splitlines()[0].partition(";")[0]
    return Picture(headline, [_map(buffer) for buffer in shown], notes)


def _brief(number: int) -> str:
    """In three characters or four: 999, 2e3, 1e12."""
    return str(number) if number < 1000 else f"{number:.0e}".replace("e+0", "e").replace("e+", "e")


def _map(buffer: BufferDifference) -> Panel:
    shape = buffer.mask.shape or (1,)
    title = f"{buffer.name}: {by(shape)} {buffer.actual.dtype}"
    window = Viewport.of(shape)
    if window.note or max(len(window.rows), len(window.columns)) > 2 * WINDOW:
        return _blocks(title, buffer.mask)
    cells = [SAME] * buffer.mask.size
    for index, text in zip(np.flatnonzero(buffer.mask), _distances(buffer), strict=True):
        cells[index] = Cell(text, marked=True)
    return window.panel(title, cells, "differs, by this many ulps" if is_float(buffer.actual.dtype) else "differs")


def _distances(buffer: BufferDifference) -> list[str]:
    actual, expected = buffer.actual[buffer.mask], buffer.expected[buffer.mask]
    if not is_float(actual.dtype):
        return ["≠"] * len(actual)
    with np.errstate(invalid="ignore"):
        nans = np.isnan(actual) | np.isnan(expected)
    pairs = zip(nans, ulps(actual, expected).tolist(), strict=True)
    return ["NaN" if nan else _brief(distance) if distance else "±0" for nan, distance in pairs]


def _block(extent: int, most: int = WINDOW) -> int:
    """The least power of two that cuts `extent` into at most `most` blocks, so that tile edges show."""
    return 1 << (-(-extent // most) - 1).bit_length()


def _blocks(title: str, mask: np.ndarray) -> Panel:
    """Each cell counts the differences in a block."""
    if mask.ndim == 1:
        step = _block(mask.size, WINDOW * LINE)
        counts = np.add.reduceat(mask, np.arange(0, mask.size, step), dtype=np.int64).tolist()
        cells = [*map(_count, counts), *[Cell()] * (-len(counts) % LINE)]
        table = [cells[start : start + LINE] for start in range(0, len(cells), LINE)]
        rows, columns = [f"{LINE * step * i}+" for i in range(len(table))], [str(step * j) for j in range(LINE)]
        return Panel(title, rows, columns, table, mark=f"how many of these {step} elements differ")
    outer, inner = mask.shape[: split(mask.shape)], mask.shape[split(mask.shape) :]
    grid = mask.reshape(math.prod(outer), -1)
    steps = _block(len(grid)), _block(grid.shape[1], WINDOW // 2)
    tops, lefts = (range(0, extent, step) for extent, step in zip(grid.shape, steps, strict=True))
    bands = [np.add.reduceat(grid[top : top + steps[0]].sum(axis=0), lefts).tolist() for top in tops]
    rows, columns = [coordinates(top, outer) for top in tops], [coordinates(left, inner) for left in lefts]
    mark = f"how many elements differ in the block of {by(steps)} that starts here"
    return Panel(title, rows, columns, [[*map(_count, band)] for band in bands], mark=mark)


def _count(count: int) -> Cell:
    return Cell(_brief(count), marked=True) if count else SAME
