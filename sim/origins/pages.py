"""The marks of a region of memory. They take eight times its bytes, so only pages that are written have any."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy import ndarray as Array

_SHIFT = 10
_PAGE = 1 << _SHIFT


class MarkedPages:
    """`initial` gives the marks of bytes that nothing has written."""

    def __init__(self, initial: Callable[[Array], Array]) -> None:
        self.initial = initial
        self._table = np.zeros(1, np.int32)  # each page's row in `_rows`, or 0. The last entry stays 0.
        self._rows = np.zeros((1, _PAGE), np.int64)
        self._used = 1

    @property
    def is_written(self) -> bool:
        return self._used > 1

    def read(self, offsets: Array) -> Array:
        if not self.is_written:
            return self.initial(offsets)
        rows = self._table.take(offsets >> _SHIFT, mode="clip")
        marks = self._rows.take(rows.astype(np.int64) << _SHIFT | offsets & _PAGE - 1)
        return marks if rows.all() else np.where(rows, marks, self.initial(offsets))

    def write(self, offsets: Array, marks: Array) -> None:
        if not offsets.size:
            return
        pages = offsets >> _SHIFT
        if (needed := int(pages.max()) + 2) > len(self._table):
            self._table = np.pad(self._table, (0, needed))
        rows = self._table[pages]
        if not rows.all():
            self._add(np.unique(pages[rows == 0]))
            rows = self._table[pages]
        self._rows[rows, offsets & _PAGE - 1] = marks

    def _add(self, pages: Array) -> None:
        start, self._used = self._used, self._used + len(pages)
        if self._used > len(self._rows):
            self._rows = np.pad(self._rows, ((0, self._used), (0, 0)))
        self._table[pages] = np.arange(start, self._used)
        self._rows[start : self._used] = self.initial((pages << _SHIFT)[:, None] + np.arange(_PAGE))
