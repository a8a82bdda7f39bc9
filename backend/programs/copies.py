"""torch.compile launches a copy of the program's Triton kernel, from a file of its own. Findings name the original."""

from __future__ import annotations

import inspect
import linecache
from typing import Any


class Copies:
    def __init__(self) -> None:
        self._originals: dict[str, tuple[str, int]] = {}  # the file and line of each `def`, by the text from there on

    def add(self, kernel: Any) -> None:
        lines, first = inspect.getsourcelines(kernel.fn)
        start = next(index for index, line in enumerate(lines) if line.lstrip().startswith("def "))
        self._originals[kernel.src.strip()] = kernel.fn.__code__.co_filename, first + start

    def original(self, file: str | None, line: int) -> tuple[str | None, int]:
        """Any other place is its own original."""
        text = "".join(linecache.getlines(file)) if file and self._originals else ""
        if "@triton_heuristics." in text:
            for source, (home, start) in self._originals.items():
                before, found, _ = text.partition(source)
                if found and 0 <= (offset := line - 1 - before.count("\n")) <= source.count("\n"):
                    return home, start + offset
        return file, line
