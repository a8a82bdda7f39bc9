"""Global memory during a run. The caller's bytes change only when it succeeds, and only those that it wrote."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.numerics.compiled import compiled
from lanewise.sim.numerics.vectors import (
    LONG,
    Buffer,
    Mutable,
    Simd,
    copy_bytes,
    either,
    load,
    loop,
    maximum,
    minimum,
    when,
    where,
    written,
)
from lanewise.sim.program.subwords import WORD
from lanewise.specs.signals import uninterrupted

from .memory import ABSENT, Region

PAGE = 4096
MARKED, COPIED = 1, 2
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

    @property
    def records(self) -> tuple[Array, Array, Array, Array]:
        """What `touch` works on, for compiled code: the source, the pages' flags, and the marks read and written."""
        return self._source, self._pages, self._read, self._written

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


def _touch_run(original: Buffer, copy: Buffer, pages: Buffer, marks: Buffer, start: Simd, end: Simd) -> None:
    with when(start < end):
        for first in loop(end, start & -PAGE, PAGE):
            page = first // PAGE
            with when((copy.size > 0) & (pages[page] & COPIED).equals(0)):
                pages[page] |= COPIED
                copy_bytes(copy + first, original + first, maximum(minimum(original.size - first, PAGE), 0))
            with when(marks.size > 0):
                pages[page] |= MARKED
        with when(marks.size > 0):
            ones = start.like(-1)
            for first in loop(end, start & -64, 64):
                marks[first >> 6] |= ones << maximum(start - first, 0) & ~(ones - 1 << minimum(end - 1 - first, 63))


@written
def _touch_lanes(original: Buffer, copy: Buffer, pages: Buffer, marks: Buffer, offsets: Buffer, size: Simd) -> None:
    """Neighbouring lanes mostly touch neighbouring bytes, so they are taken a run at a time."""
    start, end = Mutable(size.like(0)), Mutable(size.like(0))
    for lane in loop(offsets.size):
        offset = offsets[lane]
        with when(offset > ABSENT):
            with when(~offset.equals(end.value)):
                _touch_run(original, copy, pages, marks, start.value, end.value)
                start.value = offset
            end.value = offset + size
    _touch_run(original, copy, pages, marks, start.value, end.value)


@compiled(_nrt=False)
def _touch(original: Array, copy: Array, pages: Array, marks: Array, offsets: Array, size: int) -> None:
    _touch_lanes((original, copy, pages, marks, offsets, size))


@written
def _touch_each(original: Buffer, copy: Buffer, pages: Buffer, marks: Buffer, runs: Buffer) -> None:
    for i in loop(runs.size, step=2):
        _touch_run(original, copy, pages, marks, runs[i], runs[i + 1])


@compiled(_nrt=False)
def _touch_runs(original: Array, copy: Array, pages: Array, marks: Array, runs: Array) -> None:
    _touch_each((original, copy, pages, marks, runs))


@written
def _copy_marked(original: Buffer, copy: Buffer, pages: Buffer, marks: Buffer) -> None:
    for page in loop(pages.size):
        with when((pages[page] & MARKED) > 0):
            first, end = page * PAGE, minimum(page * PAGE + PAGE, original.size)
            for has_gaps in either((~load(marks + first // 8, LONG, PAGE // 64).equals(-1)).any()):
                if not has_gaps:
                    copy_bytes(original + first, copy + first, end - first)
                    continue
                for word in loop(end, first, 64):
                    bits = marks[word >> 6]
                    with when(~bits.equals(0)):
                        for at in loop(minimum(word + 64, end), word):
                            with when((bits >> at - word & 1) > 0):
                                original[at] = copy[at]


@compiled(_nrt=False)
def _commit(original: Array, copy: Array, pages: Array, marks: Array) -> None:
    _copy_marked((original, copy, pages, marks))


def _runs(marks: Array, pages: Array) -> Array:
    """Where the marked bits start and stop."""
    if not marks.size:
        return np.zeros((0, 2), np.int64)
    touched = np.flatnonzero(pages & MARKED)
    words = marks.reshape(pages.size, -1)[touched]
    # Each page stands alone, so a run that reaches its end stops there.
    below = np.pad(words >> 63, ((0, 0), (1, 0)))
    changes = np.pad(words ^ words << 1, ((0, 0), (0, 1))) ^ below
    page, word = np.nonzero(changes)
    which, bit = np.nonzero(
        np.unpackbits(changes[page, word].astype("<u8").view(np.uint8), bitorder="little").reshape(-1, 64)
    )
    return (touched[page[which]] * PAGE + word[which] * 64 + bit).reshape(-1, 2)


@written
def _move_each(memory: Buffer, runs: Buffer, packed: Buffer, to_memory: Simd) -> None:
    place = Mutable(packed)
    for i in loop(runs.size, step=2):
        whole, part, size = memory + runs[i], place.value, runs[i + 1] - runs[i]
        copy_bytes(where(to_memory > 0, whole, part), where(to_memory > 0, part, whole), size)
        place.value += size


@compiled(_nrt=False)
def _move_runs(memory: Array, runs: Array, packed: Array, to_memory: bool) -> None:
    _move_each((memory, runs, packed, to_memory))
