"""Global memory during a run. The caller's bytes change only when it succeeds, and only those that it wrote."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.numerics.compiled import compiled
from lanewise.sim.program.subwords import WORD
from lanewise.specs.signals import uninterrupted

from .memory import ABSENT, Region

PAGE = 4096
_MARKED, _COPIED = 1, 2
_NO_BYTES, _NO_MARKS = np.zeros(0, np.uint8), np.zeros(0, np.uint64)


class StagedRegion(Region):
    """An allocation that is read in place until its first write. From then on each page is copied as it is touched.

    So `bytes` holds only what has been touched, and a launch costs what it touches. Marks are a bit for each byte.
    """

    def __init__(self, name: str, data: Array, start: int, writable: bool, marks_reads: bool = False) -> None:
        super().__init__(name, "global", data, start)
        self.original, self.writable, self.is_staged = data, writable, False
        self.is_read = False  # other than by an atomic
        self._source = self.bytes
        self._pages = np.zeros(self.size // PAGE + 1, np.uint8) if marks_reads else _NO_BYTES
        self._read = self._blank_marks() if marks_reads else _NO_MARKS
        self._written = _NO_MARKS

    def _blank_marks(self) -> Array:
        return np.zeros(self._pages.size * PAGE // 64, np.uint64)

    def stage(self) -> None:
        if not self.is_staged:
            self.is_staged = True
            self._pages = self._pages if self._pages.size else np.zeros(self.size // PAGE + 1, np.uint8)
            self._written = self._blank_marks()
            copy = np.empty(self.size + -self.size % WORD, np.uint8)  # whole words, for an atomic on the last byte
            copy[self.size :] = 0
            self._hold(copy)

    def touch(self, offsets: Array, size: int, writes: bool) -> None:
        if writes:
            self.stage()
        else:
            self.is_read = True
        if self._pages.size:
            copy, marks = self._data if self.is_staged else _NO_BYTES, self._written if writes else self._read
            _touch(self._source, copy, self._pages, marks, offsets.reshape(-1), size)

    def current(self) -> Array:
        """All the bytes, as they are now."""
        if self.is_staged:
            _touch(self._source, self._data, self._pages, _NO_MARKS, np.zeros(1, np.int64), self.size)
        return self.bytes[: self.size]

    def runs_read(self) -> Array:
        """Sorted, disjoint [start, end) runs of bytes."""
        return _runs(self._read, self._pages)

    def changes(self) -> tuple[Array, Array]:
        """The runs written, and their bytes end to end."""
        runs = _runs(self._written, self._pages)
        data = np.empty(int(np.diff(runs).sum()), np.uint8)
        if data.size:
            _move_runs(self._data, runs, data, False)
        return runs, data

    def apply(self, runs: Array, data: Array) -> None:
        """Makes another region's `changes` here."""
        self.stage()
        _touch_runs(self._source, self._data, self._pages, self._written, runs)
        _move_runs(self._data, runs, data, True)

    @property
    def is_written(self) -> bool:
        return self.is_staged and self.writable

    def commit(self) -> None:
        _commit(self.original, self.bytes, self._pages, self._written)


def commit_all(regions: Iterable[StagedRegion]) -> None:
    written = [region for region in regions if region.is_written]
    if written:
        with uninterrupted():
            for region in written:
                region.commit()


@compiled(_nrt=False)
def write_runs(memory: Array, runs: Array, data: Array) -> bool:
    """Makes a region's `changes` in place. Says whether any byte changed."""
    place, differing = 0, 0
    for run in range(len(runs)):
        target = memory[runs[run, 0] : runs[run, 1]]
        source = data[place : place + target.size]
        for i in range(target.size):
            differing |= target[i] ^ source[i]
            target[i] = source[i]
        place += target.size
    return differing != 0


@compiled(forceinline=True, _nrt=False)
def _copy_bytes(source: Array, target: Array) -> None:
    for i in range(min(source.size, target.size)):
        target[i] = source[i]


@compiled(_nrt=False)
def _touch_run(original: Array, copy: Array, pages: Array, marks: Array, start: int, end: int) -> None:
    for page in range(start // PAGE, (end + PAGE - 1) // PAGE):
        if copy.size and not pages[page] & _COPIED:
            pages[page] |= _COPIED
            _copy_bytes(original[page * PAGE : (page + 1) * PAGE], copy[page * PAGE : (page + 1) * PAGE])
        if marks.size:
            pages[page] |= _MARKED
    while marks.size and start < end:
        count = min(end - start, 64 - start % 64)
        marks[start // 64] |= ~np.uint64(0) >> np.uint64(64 - count) << np.uint64(start % 64)
        start += count


@compiled(_nrt=False)
def _touch(original: Array, copy: Array, pages: Array, marks: Array, offsets: Array, size: int) -> None:
    """Neighbouring lanes mostly touch neighbouring bytes, so they are taken a run at a time."""
    start = end = np.int64(0)
    for offset in offsets:
        if offset == end:
            end += size
        elif offset != ABSENT:
            if start < end:
                _touch_run(original, copy, pages, marks, start, end)
            start, end = offset, offset + size
    if start < end:
        _touch_run(original, copy, pages, marks, start, end)


@compiled(_nrt=False)
def _touch_runs(original: Array, copy: Array, pages: Array, marks: Array, runs: Array) -> None:
    for run in range(len(runs)):
        _touch_run(original, copy, pages, marks, runs[run, 0], runs[run, 1])


@compiled(_nrt=False)
def _commit(original: Array, copy: Array, pages: Array, marks: Array) -> None:
    for page in range(pages.size):
        if not pages[page] & _MARKED:
            continue
        first, whole = page * PAGE // 64, ~np.uint64(0)
        for word in range(first, first + PAGE // 64):
            whole &= marks[word]
        if whole == ~np.uint64(0):
            _copy_bytes(copy[page * PAGE : (page + 1) * PAGE], original[page * PAGE : (page + 1) * PAGE])
            continue
        for word in range(first, first + PAGE // 64):
            for at in range(64 * word, min(64 * word + 64, original.size) if marks[word] else 0):
                if marks[word] >> np.uint64(at % 64) & np.uint64(1):
                    original[at] = copy[at]


def _runs(marks: Array, pages: Array) -> Array:
    """Where the marked bits start and stop."""
    if not marks.size:
        return np.zeros((0, 2), np.int64)
    touched = np.flatnonzero(pages & _MARKED)
    words = marks.reshape(pages.size, -1)[touched]
    # Each page stands alone, so a run that reaches its end stops there.
    below = np.pad(words >> 63, ((0, 0), (1, 0)))
    changes = np.pad(words ^ words << 1, ((0, 0), (0, 1))) ^ below
    page, word = np.nonzero(changes)
    which, bit = np.nonzero(
        np.unpackbits(changes[page, word].astype("<u8").view(np.uint8), bitorder="little").reshape(-1, 64)
    )
    return (touched[page[which]] * PAGE + word[which] * 64 + bit).reshape(-1, 2)


@compiled(_nrt=False)
def _move_runs(memory: Array, runs: Array, packed: Array, to_memory: bool) -> None:
    place = 0
    for run in range(len(runs)):
        whole = memory[runs[run, 0] : runs[run, 1]]
        part = packed[place : place + whole.size]
        source, target = (part, whole) if to_memory else (whole, part)
        _copy_bytes(source, target)
        place += whole.size
