"""What a picture says, apart from how it is drawn: tables of labelled cells, and the words around them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lanewise.specs.errors import InputError, InputTypeError

# Four hues, light and then deep. A shade only repeats what a cell's text says, and no pair is red against green.
SHADES = ("#dcebfa", "#fde6c8", "#fcf7c4", "#e9e2f4", "#a9cff0", "#f8c485", "#ecdf7c", "#c8b9e4")
PAPER, INK, FAINT, MARK = "#ffffff", "#15191e", "#4d5560", "#26304a"
MAX_TEXT = 600  # characters of one title or note
PLAIN_WIDTH = 120


class Cell(NamedTuple):
    text: str = ""
    detail: str = ""
    shade: int | None = None
    marked: bool = False  # light on dark, or starred in text
    group: int = 0  # a heavy line parts neighbours of different groups

    @property
    def fill(self) -> str:
        return MARK if self.marked else PAPER if self.shade is None else SHADES[self.shade % len(SHADES)]


@dataclass(frozen=True)
class Panel:
    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    cells: Sequence[Sequence[Cell]]
    corner: str = ""  # what the rows and columns count
    mark: str = ""  # what a marked cell means

    @property
    def legend(self) -> str:
        return self.mark if any(cell.marked for row in self.cells for cell in row) else ""


def printable(text: str) -> str:
    """One line, without the control characters that a terminal would obey and XML forbids."""
    text = text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "…"
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class Picture:
    """What `show` returns. A notebook draws it, `str` is a plain table and `rich.print` a coloured one."""

    def __init__(self, title: str, panels: Sequence[Panel], notes: Sequence[str] = ()) -> None:
        self._title, self._panels, self._notes = title, tuple(panels), tuple(filter(None, notes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .svg or a .png file, whole or not at all."""
        from lanewise.ptx.launches.writer import replacing

        if not isinstance(path, str | os.PathLike):
            raise InputTypeError(f"a picture is saved to a path, not a {type(path).__name__}")
        suffix = Path(path).suffix.lower()
        if suffix not in (".svg", ".png"):
            raise InputError(f"a picture is saved as .svg or .png, and {os.fspath(path)!r} is neither")
        data = self._repr_png_() if suffix == ".png" else self._repr_svg_().encode()
        with replacing(path) as file:
            file.write(data)

    def __repr__(self) -> str:
        from .terminal import lines

        rows = lines(self._title, self._panels, self._notes, PLAIN_WIDTH)
        return "\n".join("".join(text for text, _ in row).rstrip() for row in rows)

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from rich.text import Text

        from .terminal import lines

        for row in lines(self._title, self._panels, self._notes, options.max_width):
            yield Text.assemble(*row)

    def _repr_svg_(self) -> str:
        from .drawing import Drawing
        from .images import svg

        return svg(Drawing(self._title, self._panels, self._notes))

    def _repr_png_(self) -> bytes:
        from .drawing import Drawing
        from .images import png

        return png(Drawing(self._title, self._panels, self._notes))
