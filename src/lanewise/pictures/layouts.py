"""A layout: for each element, its holders or its offset."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.layout import AXES, Layout

from .grids import FOLDED_COLUMNS, Viewport, by, span, split
from .model import SHADES, Cell, Picture

MAX_HOLDERS = 1 << 20  # in one window
MAX_NUMBER = 1 << 48
SHARED = "shares its place with another element"
_NAMES = {"warpid": "W", "wid_in_wg": "W", "tid": "T", "tid_in_wg": "T", "laneid": "L"}
_MEANINGS = {"W": "W is the warp", "T": "T is the thread", "L": "L is the lane"}


def check_drawable(layout: Layout) -> None:
    if not layout.is_static:
        raise InputError(f"{layout} has no numbers for {', '.join(layout.unknowns) or 'its strides'}; see Layout.bind")
    reach = sum(triple.extent * abs(triple.stride) for triple in layout.shard + layout.replica)
    if max(layout.size, reach, *map(abs, layout.amounts)) > MAX_NUMBER:
        raise InputError(f"{layout} is too large to draw: its size and its offsets may reach 2**48")


def as_matrix(modes: Sequence[int]) -> tuple[int, ...]:
    """The shape for a layout that was given none."""
    if len(modes) < 3:
        return tuple(modes) or (1,)
    return math.prod(modes[: split(modes)]), math.prod(modes[split(modes) :])


class Holders:
    """Where a layout puts some elements. Each array is (elements, copies)."""

    def __init__(self, layout: Layout, indices: np.ndarray) -> None:
        check_drawable(layout)
        if len(indices) * layout.copies > MAX_HOLDERS:
            raise InputError(f"{layout} has too many replicas to draw: a picture lists at most {MAX_HOLDERS:,} holders")
        self.layout, self.indices = layout, indices
        shape = len(indices), layout.copies
        place = layout(indices[:, None], np.arange(layout.copies))
        self.place = {axis: np.broadcast_to(value, shape) for axis, value in place.items()}
        self.thread, self.m = np.broadcast_to(layout.thread_of(place), shape), self.place["m"]

    def shared(self, *others: Holders) -> np.ndarray:
        """Which elements have a holder in common with another one, here or among `others`."""
        rows = [np.stack(np.broadcast_arrays(h.thread, h.m, h.indices[:, None]), -1) for h in (self, *others)]
        held = np.unique(np.concatenate([row.reshape(-1, 3) for row in rows]), axis=0)
        repeats = np.flatnonzero((held[1:, :2] == held[:-1, :2]).all(axis=1))
        return np.isin(self.indices, held[[repeats, repeats + 1], 2])

    def outside(self, size: int | None) -> np.ndarray:
        limits = {axis: AXES[axis].extent or (math.inf if size is None else size) for axis in self.place}
        return np.any([(self.place[axis] < 0) | (self.place[axis] >= limits[axis]) for axis in limits], axis=(0, 2))

    def cells(self, marked: np.ndarray, run: int = 1) -> list[Cell]:
        """With `run`, a cell also stands for the elements in the next slots."""
        slots = [_numbers([m + step for m in row for step in range(run)]) for row in self.m.tolist()]
        if not self.layout.has_threads:
            swizzle = self.layout.swizzle
            step = max(1 << swizzle.base, run) if swizzle else max(-(-self.layout.span("m") // len(SHADES)), 1)
            shades = (self.m[:, 0] // step).tolist()
            return [Cell(text, "", shade, mark) for text, shade, mark in zip(slots, shades, marked, strict=True)]
        if _counts_threads(self.layout):
            names = [f"T{thread}" for thread in self.thread[:, 0].tolist()]
        else:
            axes = [axis for axis in _NAMES if axis in self.layout.axes]
            parts = ([_NAMES[axis] + _numbers(row) for row in self.place[axis].tolist()] for axis in axes)
            names = [" ".join(name) for name in zip(*parts, strict=True)]
        return [
            Cell(name, f"m{slot}", thread, mark, thread // WARP_SIZE)
            for name, slot, thread, mark in zip(names, slots, self.thread[:, 0].tolist(), marked, strict=True)
        ]

    def run(self, width: int) -> int:
        """How many neighbours in rows of `width` one cell can stand for: they have one thread's next slots."""
        if width <= FOLDED_COLUMNS or len(self.indices) % width or self.layout.copies > 1:
            return 1
        for run in range(width // (FOLDED_COLUMNS // 2), 1, -1):
            if width % run == 0:
                threads, slots = self.thread.reshape(-1, run), self.m.reshape(-1, run)
                if not np.diff(threads).any() and (np.diff(slots) == 1).all():
                    return run
        return 1


def _counts_threads(layout: Layout) -> bool:
    """Whether a cell says T37 for W1L5. That is shorter, but hides replicas, and a lane that is out of range."""
    axes = [axis for axis in layout.axes if axis != "m"]
    in_range = all(layout.span(axis) <= (AXES[axis].extent or 0) for axis in axes)
    return len(axes) > 1 and layout.copies == 1 and in_range and min(layout.amounts) >= 0


def _numbers(values: list[int]) -> str:
    """A set in few characters: 0-3, or 0,4, or 0,4..28."""
    values = sorted(set(values))
    if values[-1] - values[0] == len(values) - 1 and (len(values) == 1 or values[0] >= 0):
        return span(values[0], len(values))
    return ",".join(map(str, values)) if len(values) <= 4 else f"{values[0]},{values[1]}..{values[-1]}"


def key(layout: Layout) -> str:
    """How to read the cells."""
    if _counts_threads(layout):
        text = "T is the thread (32 × warp + lane) and m the slot that holds the element."
    elif layout.has_threads:
        letters = dict.fromkeys(_NAMES[axis] for axis in _NAMES if axis in layout.axes)
        text = f"{', '.join(_MEANINGS[letter] for letter in letters)} and m the slot that holds the element."
    else:
        text = "A cell is the element's offset."
    if layout.copies > 1 and layout.xor:
        text += f" Each element has {layout.copies} holders, among the combinations of the numbers in its cell."
    elif layout.copies > 1:
        text += f" Each element has {layout.copies} holders: every combination of the numbers in its cell."
    return text


def layout_picture(layout: Layout, shape: tuple[int, ...], notes: Sequence[str] = ()) -> Picture:
    check_drawable(layout)
    window = Viewport.of(shape)
    holders = Holders(layout, window.indices)
    shared = holders.shared()
    run = 1 if shared.any() else holders.run(len(window.columns))
    cells = Holders(layout, window.indices[::run]).cells(shared[::run], run)
    panel = window.panel(f"{by(shape)} elements", cells, SHARED, run=run)
    return Picture(str(layout), [panel], [key(layout), window.note, *notes])
