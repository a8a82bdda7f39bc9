"""A picture as lines of text, each a list of (text, rich style)."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from .model import INK, PAPER, Cell, Panel, printable

Line = list[tuple[str, str]]
STAR = "*"
GAP = 3


def lines(title: str, panels: Sequence[Panel], notes: Sequence[str], width: int) -> Iterator[Line]:
    yield from _prose(title, width, "bold")
    shelf: list[Line] = []
    for block in (block for panel in panels for block in _blocks(panel, width)):
        if shelf and _width(shelf) + GAP + _width(block) > width:
            yield from ([], *shelf)
            shelf = []
        shelf = _beside(shelf, block) if shelf else block
    if shelf:
        yield from ([], *shelf)
    if notes:
        yield []
    for note in notes:
        yield from _prose(note, width)


def _prose(text: str, width: int, style: str = "") -> list[Line]:
    return [[(line, style)] for line in textwrap.wrap(printable(text), max(width, 20), break_on_hyphens=False)]


def _width(block: Sequence[Line]) -> int:
    return max(sum(len(text) for text, _ in line) for line in block)


def _beside(left: list[Line], right: list[Line]) -> list[Line]:
    start = _width(left) + GAP
    left = left + [[]] * (len(right) - len(left))
    joined = [[*a, (" " * (start - _width([a])), ""), *b] for a, b in zip(left, right, strict=False)]
    return joined + left[len(right) :]


def _blocks(panel: Panel, width: int) -> Iterator[list[Line]]:
    """The table, cut into bands of as many columns as fit."""
    cells = [cell for row in panel.cells for cell in row]
    widths = max(len(cell.text) for cell in cells), max(len(cell.detail) for cell in cells)
    size = max(1 + widths[0] + widths[1] + bool(widths[1]), *(len(label) + 1 for label in panel.columns))
    margin = max(map(len, (panel.corner, *panel.rows)))
    fitting = max((width - margin - 1) // size, 1)
    count = len(panel.columns) if len(panel.columns) <= fitting else 1 << fitting.bit_length() - 1
    for start in range(0, len(panel.columns), count):
        band = slice(start, start + count)
        block = _prose(panel.title + (" (continued)" if start else ""), width, "bold")
        heads = "".join(f" {label}".ljust(size) for label in panel.columns[band])
        block.append([(f"{panel.corner:>{margin}} {heads}", "dim")])
        for label, row in zip(panel.rows, panel.cells, strict=True):
            block.append([(f"{label:>{margin}} ", "dim"), *(_cell(cell, widths[0], size) for cell in row[band])])
        if panel.mark and any(cell.marked for row in panel.cells for cell in row[band]):
            block += _prose(f"{STAR} {panel.mark}", width)
        yield block


def _cell(cell: Cell, text_width: int, size: int) -> tuple[str, str]:
    text = f"{STAR if cell.marked else ' '}{cell.text:<{text_width}} {cell.detail}".rstrip().ljust(size)
    if cell.marked:
        return text, f"bold {PAPER} on {cell.fill}"
    return text, "" if cell.shade is None else f"{INK} on {cell.fill}"
