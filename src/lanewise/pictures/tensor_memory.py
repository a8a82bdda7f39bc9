"""A tcgen05 instruction: where its operands lie in tensor memory."""

from __future__ import annotations

import re

import numpy as np

from lanewise.specs import tensor_memory as spec
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.layout import Layout

from .fragments import fragment_panel
from .grids import by, span
from .model import Cell, Panel, Picture

_PLACES = "T37 c2 is lane 37 and column 2 of tensor memory, counted from the operand's address."
_OFFER = (
    f"There are tcgen05.ld and tcgen05.st with .{', .'.join(spec.MOVE_SHAPES)} and .x1 to .x128; tcgen05.cp with "
    f".{', .'.join(spec.COPY_SHAPES)}; and tcgen05.mma with a shape, as in tcgen05.mma.m128n64 (M is 64 or 128, or "
    "with .cta_group::2, 128 or 256), also with .block_scale"
)


def tensor_memory_picture(text: str) -> Picture:
    """An mma's shape is in a descriptor and not in its spelling, so here it is written as for wgmma."""
    spelling = re.split(r"[\s;{\[]", text.strip())[0][:200]
    words = spelling.lower().split(".")[1:]
    draw = {"ld": _move, "st": _move, "cp": _copy, "mma": _mma}.get(words[0] if words else "")
    if not (draw and (found := draw(words))):
        raise InputError(f"{spelling} matches no instruction that has a layout. {_OFFER}")
    return Picture(spelling, *found)


def _move(words: list[str]) -> tuple[list[Panel], list[str]] | None:
    shapes, counts = set(words) & set(spec.MOVE_SHAPES), [word for word in words if word.startswith("x")] or ["x1"]
    if len(shapes) != 1 or len(counts) != 1 or counts[0] not in spec.REPEATS:
        return None
    shape = shapes.pop()
    fragment = spec.move_fragment(shape, int(counts[0][1:]))
    if fragment.registers > spec.MOST_REGISTERS:
        return None
    notes = ["Rows are lanes of tensor memory, from the address's. L5 r1 is register 1 of the warp's lane 5."]
    if shape == spec.SPLIT_SHAPE:
        notes.append("The second half of the columns starts at the offset that the instruction gives.")
    if {"pack::16b", "unpack::16b"} & set(words):
        notes.append("Each column stands for the low halves of two, of which the first is the register's low half.")
    return [fragment_panel("cells", fragment, "b32", corner="lane\\column")], notes


def _copy(words: list[str]) -> tuple[list[Panel], list[str]] | None:
    shapes = [shape for shape in spec.COPY_SHAPES if set(shape.split(".")) <= set(words)]
    shapes = shapes or [shape for shape in spec.COPY_SHAPES if shape.partition(".")[0] in words]
    if len(shapes) != 1:
        return None
    return [_panel("source", *spec.copy_layout(shapes[0]), "words", "row\\word")], [_PLACES]


def _mma(words: list[str]) -> tuple[list[Panel], list[str]] | None:
    shapes = [found for word in words if (found := re.fullmatch(r"m(\d{2,3})n(\d{1,3})(k\d+)?", word))]
    if len(shapes) != 1 or {"sp", "ws"} & set(words):
        return None
    m, n, is_scaled = int(shapes[0][1]), int(shapes[0][2]), "block_scale" in words
    ctas = 2 if "cta_group::2" in words or (m > spec.LANES and "cta_group::1" not in words) else 1
    if (ctas, m) not in spec.PATHS or n % (8 * ctas) or not 0 < n <= 256 or (is_scaled and m < spec.LANES):
        return None
    path = spec.data_path(ctas, m, n)
    panels = [
        _panel("D", path.d_layout, (path.rows, n), "elements", "m\\n"),
        _panel("A", path.a_layout, (path.rows, spec.ROW_WORDS), "words", "m\\word"),
    ]
    notes = [_PLACES, "B is read from shared memory through a descriptor, as A may be too."]
    for name, count in (("A", path.rows), ("B", path.width)) if is_scaled else ():
        layout = spec.scale_layout(count)
        panels.append(_panel(f"scales of {name}", layout, (layout.size // WARP_SIZE, WARP_SIZE), "words", "/32\\%32"))
    if is_scaled:
        notes.append(
            "A row of A, or a column of B, has a word of scales. The descriptor says which of its bytes count."
        )
    if ctas == 2:
        notes.append(f"Each CTA of the pair has {path.rows} of the rows, the even one the first.")
    if is_scaled and path.parts > 1:
        notes.append("Lanes 64 and up have the scales of the second half of B's columns instead.")
    return panels, notes


def _panel(name: str, layout: Layout, shape: tuple[int, int], unit: str, corner: str) -> Panel:
    """A cell stands for a run of rows and columns that lie side by side."""
    lanes, columns = (array.reshape(*shape, -1) for array in layout.holders())
    down, across = _run(lanes[:, 0, 0], spec.BAND), _run(columns[0, :, 0], shape[1])
    along_lanes = _run(lanes[0, :, 0], shape[1])
    step = max(across, along_lanes)
    cells = [
        [
            Cell(
                "T" + ",".join(span(lane, down * along_lanes) for lane in lanes[i, j].tolist()),
                f"c{span(int(columns[i, j, 0]), across)}",
                int(lanes[i, j, 0]) // spec.BAND,
            )
            for j in range(0, shape[1], step)
        ]
        for i in range(0, shape[0], down)
    ]
    rows, heads = ([span(i, run) for i in range(0, size, run)] for size, run in zip(shape, (down, step), strict=True))
    return Panel(f"{name}: {by(shape)} {unit}", rows, heads, cells, corner)


def _run(places: np.ndarray, most: int) -> int:
    """How many of the first places follow one another."""
    return min(int(np.append(np.diff(places) != 1, True).argmax()) + 1, most)
