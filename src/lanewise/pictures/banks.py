"""Shared memory's banks: of one access, and of a tile that is read down its columns."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.banks import BANKS, ROW_BYTES, WORD_BYTES, phase_degrees, phase_lanes
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.layout import Layout, Swizzle
from lanewise.specs.types import ElementType

from .grids import MAX_SIDE, WINDOW, by, span
from .layouts import check_drawable
from .model import Cell, Panel, Picture

SIZES = (16, 8, 4, 2, 1)
MAX_TILE = 1 << 20
WAITS = "waits for an earlier pass"


def verdict(degree: int) -> str:
    return f"{degree}-way conflicts" if degree > 1 else "no conflicts"


def bank_group(addresses: np.ndarray, size: int) -> np.ndarray:
    """Which of the groups of banks that an access of `size` bytes fills each address is in."""
    return addresses // max(size, WORD_BYTES) % phase_lanes(size)


def _bank_labels(size: int) -> list[str]:
    width = BANKS // phase_lanes(size)
    return [span(bank, width) for bank in range(0, BANKS, width)]


def passes_panel(title: str, addresses: np.ndarray, size: int, active: np.ndarray, names: list[str]) -> Panel:
    """The worst phase of one warp's access, with the lanes stacked in their banks. Each row is one pass."""
    lanes, unit = phase_lanes(size), max(size, WORD_BYTES)
    first = int(phase_degrees(addresses, size, active).argmax()) * lanes
    stacks: list[dict[int, list[int]]] = [{} for _ in range(lanes)]
    for lane in range(first, first + lanes):
        if active[lane]:
            stacks[bank_group(addresses[lane], size)].setdefault(addresses[lane] // unit, []).append(lane)
    depth = max(1, *map(len, stacks))
    cells = [[Cell()] * lanes for _ in range(depth)]
    for column, stack in enumerate(stacks):
        for row, (lane, *others) in enumerate(stack.values()):
            cells[row][column] = Cell(names[lane], f"+{len(others)}" if others else "", column, row > 0)
    rows = [f"pass {number + 1}" for number in range(depth)]
    return Panel(title, rows, _bank_labels(size), cells, "banks", WAITS)


def swizzled_tile(
    swizzle: Swizzle, element: ElementType, shape: tuple[int, ...] | None
) -> tuple[Layout, tuple[int, ...]]:
    """A row-major tile under the swizzle: by default the one that it fills once, in the rows of one phase."""
    if shape is None:
        rows = max(phase_lanes(min(element.size << swizzle.base, ROW_BYTES)), 1 << swizzle.bits)
        shape = rows, max(swizzle.period // rows, 1 << swizzle.base)
    return replace(Layout.strided(shape), swizzle=swizzle), shape


class ColumnReads:
    """Lane i reads `size` bytes of row i, as ldmatrix does with 16. That is done for every column and every 32 rows."""

    def __init__(self, offsets: np.ndarray, itemsize: int, size: int) -> None:
        self.size, self.count = size, size // itemsize
        self.addresses = offsets[:, :: self.count] * itemsize
        padding = (0, 0), (0, -len(offsets) % WARP_SIZE)
        self.warps = np.pad(self.addresses.T, padding).reshape(-1, WARP_SIZE)
        self.active = np.pad(np.ones(self.addresses.T.shape, bool), padding).reshape(-1, WARP_SIZE)
        self.degrees = phase_degrees(self.warps, size, self.active)
        self.degree = int(self.degrees.max())

    def worst(self, title: str) -> Panel:
        warp = int(self.degrees.max(axis=1).argmax())
        column, block = divmod(warp, len(self.warps) // self.addresses.shape[1])
        names = [f"row {block * WARP_SIZE + lane}" for lane in range(WARP_SIZE)]
        title += f"column {span(column * self.count, self.count)}: {verdict(self.degree)}"
        return passes_panel(title, self.warps[warp], self.size, self.active[warp], names)

    def tile(self, title: str) -> Panel:
        lanes, labels = phase_lanes(self.size), _bank_labels(self.size)
        shown = self.addresses[:MAX_SIDE, :WINDOW]
        groups, units = bank_group(shown, self.size), shown // max(self.size, WORD_BYTES)
        cells = []
        for row, row_groups in enumerate(groups):
            earlier = slice(row - row % lanes, row)
            waits = ((groups[earlier] == row_groups) & (units[earlier] != units[row])).any(axis=0)
            pairs = zip(row_groups.tolist(), waits, strict=True)
            cells.append([Cell(labels[group], "", group, wait, row // lanes) for group, wait in pairs])
        columns = [span(j * self.count, self.count) for j in range(shown.shape[1])]
        mark = "a row above it, in the same phase, has these banks too"
        return Panel(title, [f"row {row}" for row in range(len(shown))], columns, cells, "column", mark)


def _is_whole(offsets: np.ndarray, count: int) -> bool:
    """Whether every `count` elements of a row are adjacent and aligned."""
    if count < 1 or offsets.shape[1] % count:
        return False
    vectors = offsets.reshape(-1, count)
    return bool((vectors == vectors[:, :1] // count * count + np.arange(count)).all())


def tile_picture(
    layout: Layout, shape: tuple[int, ...], element: ElementType, vector: int | None, remarks: tuple[str, ...] = ()
) -> Picture:
    check_drawable(layout)
    if layout.has_threads or layout.copies > 1:
        raise InputError(f"{layout} has threads or replicas, and only a layout of memory has banks")
    if layout.size > MAX_TILE:
        raise InputError(f"banks are counted for at most {MAX_TILE:,} elements, and {layout} has {layout.size:,}")
    if vector not in (None, *SIZES):
        raise InputError(f"vector is the bytes that a lane reads: 1, 2, 4, 8 or 16, not {vector!r}")
    offsets = layout.holders()[1].reshape(-1, shape[-1] if len(shape) > 1 else 1)
    if offsets.min() < 0:
        raise InputError(f"{layout} has offsets below 0")
    whole = [size for size in SIZES if _is_whole(offsets, size // element.size)]
    if vector is not None and vector not in whole:
        raise InputError(
            f"rows of {layout} have no aligned vectors of {vector} bytes of {element}; {whole[0]} would do"
        )
    reads = ColumnReads(offsets, element.size, int(vector or whole[0]))
    panels = [reads.tile(f"the banks of each {reads.size} bytes of the {by(shape)} {element} tile"), reads.worst("")]
    like = ", as ldmatrix and stmatrix do" * (reads.size == ROW_BYTES)
    notes = [
        f"Lane i reads {reads.size} bytes of row i, down one column{like}. A phase is {phase_lanes(reads.size)} lanes, "
        "and takes one pass for each different word in its busiest bank.",
        "Every column is counted, though only a part of the tile is drawn."
        * (reads.addresses.size > len(panels[0].rows) * len(panels[0].columns)),
    ]
    plain = replace(layout, swizzle=None).holders()[1].reshape(offsets.shape)
    if layout.swizzle and _is_whole(plain, reads.count):
        panels.append(ColumnReads(plain, element.size, reads.size).worst("unswizzled, "))
    return Picture(f"{layout}: {verdict(reads.degree)}", panels, [*notes, *remarks])
