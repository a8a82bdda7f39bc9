"""Places a picture on a page as boxes, rules and monospaced text, for SVG and PNG to draw alike."""

from __future__ import annotations

import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .model import FAINT, INK, MARK, PAPER, Cell, Panel, printable

ADVANCE = 0.602  # of a monospaced character, in font sizes
MARGIN, GAP = 16, 24
SHELF_WIDTH = 1240  # panels stand side by side up to this width
PROSE_WIDTH = 620  # the least to which words are wrapped
STACKED_FROM = 17  # with this many columns, a cell's detail goes under its text


class Font(NamedTuple):
    size: int
    colour: str = INK
    bold: bool = False
    anchor: str = "start"

    def width(self, characters: int) -> float:
        return characters * self.size * ADVANCE


TITLE, HEADING, NOTE = Font(15, bold=True), Font(12, bold=True), Font(12, FAINT)
TEXT, DETAIL, LABEL = Font(11, anchor="middle"), Font(10, FAINT, anchor="middle"), Font(10, FAINT, anchor="middle")
THIN, HEAVY = (0.6, "#aab1ba"), (1.4, INK)  # a rule's width and colour

Rectangle = tuple[float, float, float, float]  # x, y, width, height; a rule has no width or no height


class Table:
    """A panel's measurements."""

    def __init__(self, panel: Panel) -> None:
        self.panel = panel
        cells = [cell for row in panel.cells for cell in row]
        self.text = TEXT.width(max(len(cell.text) for cell in cells))
        self.detail = DETAIL.width(max(len(cell.detail) for cell in cells))
        self.stacked = bool(self.detail) and len(panel.columns) >= STACKED_FROM
        inside = max(self.text, self.detail) if self.stacked else self.text + self.detail + 4 * bool(self.detail)
        self.cell_width = math.ceil(max(inside + 7, LABEL.width(max(map(len, panel.columns))) + 7, 17))
        self.cell_height = 27 if self.stacked else 17
        self.margin = math.ceil(LABEL.width(max(map(len, (panel.corner, *panel.rows))))) + 6
        self.grid_width = self.cell_width * len(panel.columns)
        self.width = max(self.margin + self.grid_width, math.ceil(HEADING.width(min(len(panel.title), 72))), 120)


class Drawing:
    """Shapes are kept by style, since both formats draw many of one style at once."""

    def __init__(self, title: str, panels: Sequence[Panel], notes: Sequence[str]) -> None:
        self.title = printable(title)
        self.boxes: dict[str, list[Rectangle]] = defaultdict(list)
        self.rules: dict[tuple[float, str], list[Rectangle]] = {THIN: [], HEAVY: []}
        self.texts: dict[Font, list[tuple[float, float, str]]] = defaultdict(list)  # x, baseline, text
        shelves = _shelves([Table(panel) for panel in panels])
        inner = max([PROSE_WIDTH, *(_shelf_width(shelf) for shelf in shelves)])
        y = self._prose(title, TITLE, MARGIN, MARGIN, inner) + 2
        for note in notes:
            y = self._prose(note, NOTE, MARGIN, y, min(inner, SHELF_WIDTH))
        for shelf in shelves:
            x, top = MARGIN, y + 10
            for table in shelf:
                y = max(y, self._table(table, x, top))
                x += table.width + GAP
        self.width, self.height = inner + 2 * MARGIN, y + MARGIN

    def _prose(self, text: str, font: Font, x: int, y: int, width: int) -> int:
        """Returns the y below it."""
        for line in textwrap.wrap(printable(text), int(width / font.width(1)), break_on_hyphens=False):
            self.texts[font].append((x, y + font.size, line))
            y += font.size + 5
        return y

    def _table(self, table: Table, x: int, y: int) -> int:
        panel, width, height = table.panel, table.cell_width, table.cell_height
        left, top = x + table.margin, self._prose(panel.title, HEADING, x, y, table.width) + 16
        right_aligned = self.texts[LABEL._replace(anchor="end")]
        right_aligned.append((left - 5, top - 4, panel.corner))
        right_aligned += [(left - 5, top + (i + 0.5) * height + 3.5, label) for i, label in enumerate(panel.rows)]
        self.texts[LABEL] += [(left + (j + 0.5) * width, top - 4, label) for j, label in enumerate(panel.columns)]
        for i, row in enumerate(panel.cells):
            for j, cell in enumerate(row):
                corner = left + j * width, top + i * height
                self._cell(table, cell, *corner)
                if j and row[j - 1].group != cell.group:
                    self.rules[HEAVY].append((*corner, 0, height))
                if i and panel.cells[i - 1][j].group != cell.group:
                    self.rules[HEAVY].append((*corner, width, 0))
        down = height * len(panel.rows)
        for i in range(len(panel.rows) + 1):
            self.rules[THIN if i % len(panel.rows) else HEAVY].append((left, top + i * height, table.grid_width, 0))
        for j in range(len(panel.columns) + 1):
            self.rules[THIN if j % len(panel.columns) else HEAVY].append((left + j * width, top, 0, down))
        if legend := panel.legend:
            self.boxes[MARK].append((x, top + down + 9, 12, 12))
            return self._prose(legend, NOTE, x + 18, top + down + 7, table.width - 18)
        return top + down + 2

    def _cell(self, table: Table, cell: Cell, x: int, y: int) -> None:
        if cell.fill != PAPER:
            self.boxes[cell.fill].append((x, y, table.cell_width, table.cell_height))
        middle = x + table.cell_width / 2
        baseline = y + 12.5
        if table.stacked or not cell.detail:
            parts = (TEXT, middle, baseline, cell.text), (DETAIL, middle, baseline + 11, cell.detail)
        else:
            seam = middle + (table.text - table.detail) / 2
            left, right = TEXT._replace(anchor="end"), DETAIL._replace(anchor="start")
            parts = (left, seam - 2, baseline, cell.text), (right, seam + 2, baseline, cell.detail)
        for font, across, down, text in parts:
            if text:
                self.texts[font._replace(colour=PAPER, bold=True) if cell.marked else font].append((across, down, text))


def _shelf_width(shelf: Sequence[Table]) -> int:
    return sum(table.width + GAP for table in shelf) - GAP


def _shelves(tables: Sequence[Table]) -> list[list[Table]]:
    shelves: list[list[Table]] = []
    for table in tables:
        if shelves and _shelf_width([*shelves[-1], table]) <= SHELF_WIDTH:
            shelves[-1].append(table)
        else:
            shelves.append([table])
    return shelves
