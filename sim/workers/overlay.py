"""What a part of a launch reads and writes in global memory, so that parts can run apart and be put together."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Region, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access
from lanewise.sim.numerics.compiled import compiled

PAGE = 4096
_TOUCHED, _STAGED = 1, 2


@dataclass(frozen=True)
class Use:
    """Of one allocation: sorted, disjoint [start, end) runs of bytes, and the bytes written, end to end."""

    read: Array
    written: Array
    data: Array


class Overlay(Region):
    """A private view of an allocation that copies pages as they are touched, and marks every byte used."""

    def __init__(self, original: Region) -> None:
        super().__init__(original.name, original.space, original.bytes, original.start)
        self.original, self.writable, self.written = self.bytes, original.writable, False
        self.pages = np.zeros(self.size // PAGE + 2, np.uint8)
        self.marks = np.zeros((2, self.pages.size * PAGE // 64), np.uint64)  # a bit for each byte read, and written

    def note(self, offsets: Array, size: int, writes: bool) -> None:
        if writes and not self.written:
            self.written = True
            self._hold(np.empty(self.size, np.uint8))
        _mark(self.marks[int(writes)], self.pages, offsets, size)
        if self.written:
            _stage(self.original, self.for_writing(), self.pages, offsets, size)

    def use(self) -> Use:
        read, written = (_runs(marks, self.pages) for marks in self.marks)
        data = np.empty(int(np.diff(written).sum()), np.uint8)
        if data.size:
            move_runs(self.for_writing(), written, data, False)
        return Use(read, written, data)


class OverlayRecorder(Observer):
    """Watches a grid whose global regions are overlays."""

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        for span in spans:
            if isinstance(span.region, Overlay):
                span.region.note(span.offsets.reshape(-1), size, access.mode != "read")


def overlap(runs: Array, others: Array) -> bool:
    """Whether two sorted lists of disjoint runs share a byte."""
    following = np.searchsorted(others[:, 1], runs[:, 0], side="right")
    inside = following < len(others)
    return bool((others[following[inside], 0] < runs[inside, 1]).any())


@compiled
def _mark(marks: Array, pages: Array, offsets: Array, size: int) -> None:
    for offset in offsets:
        if offset == ABSENT:
            continue
        pages[offset // PAGE] |= _TOUCHED
        pages[(offset + size - 1) // PAGE] |= _TOUCHED
        place, end = offset, offset + size
        while place < end:
            count = min(end - place, 64 - place % 64)
            marks[place // 64] |= ~np.uint64(0) >> np.uint64(64 - count) << np.uint64(place % 64)
            place += count


@compiled
def _stage(original: Array, copy: Array, pages: Array, offsets: Array, size: int) -> None:
    for offset in offsets:
        if offset == ABSENT:
            continue
        for page in range(offset // PAGE, (offset + size - 1) // PAGE + 1):
            if not pages[page] & _STAGED:
                pages[page] |= _STAGED
                source, target = original[page * PAGE : (page + 1) * PAGE], copy[page * PAGE : (page + 1) * PAGE]
                for i in range(source.size):
                    target[i] = source[i]


def _runs(marks: Array, pages: Array) -> Array:
    """Where the marked bits start and stop."""
    touched = np.flatnonzero(pages)
    words = marks.reshape(pages.size, -1)[touched]
    # Each page stands alone, so a run that reaches its end stops there.
    below = np.pad(words >> 63, ((0, 0), (1, 0)))
    changes = np.pad(words ^ words << 1, ((0, 0), (0, 1))) ^ below
    page, word = np.nonzero(changes)
    which, bit = np.nonzero(
        np.unpackbits(changes[page, word].astype("<u8").view(np.uint8), bitorder="little").reshape(-1, 64)
    )
    return (touched[page[which]] * PAGE + word[which] * 64 + bit).reshape(-1, 2)


@compiled
def move_runs(memory: Array, runs: Array, packed: Array, to_memory: bool) -> None:
    place = 0
    for run in range(len(runs)):
        whole = memory[runs[run, 0] : runs[run, 1]]
        part = packed[place : place + whole.size]
        source, target = (part, whole) if to_memory else (whole, part)
        for i in range(whole.size):
            target[i] = source[i]
        place += whole.size
