"""Regions of memory, and the compiled routines that find, read and write their bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numba import types

from lanewise.sim.numerics.compiled import compiled, intrinsic
from lanewise.sim.numerics.vectors import (
    WORD,
    Buffer,
    Mutable,
    Simd,
    either,
    joined,
    load,
    loop,
    maximum,
    minimum,
    prefetch,
    store,
    when,
    where,
    written,
)
from lanewise.specs.architectures import WARP_SIZE

ABSENT = -1  # the offset of a lane that takes no part
PHASE_BYTES = 128  # what a warp's store writes at one time
_AHEAD = 256  # lanes, whose bytes are fetched early


class Region:
    """The bytes of one allocation, or of one state space for a whole batch of CTAs."""

    def __init__(self, name: str, space: str, data: np.ndarray, start: int, size: int | None = None) -> None:
        self.name, self.space = name, space
        self.start = start  # the address of the first byte, in the region's own space
        self.size = data.size if size is None else size  # what one CTA or thread may address
        self.writable = space not in ("const", "param")
        self._hold(data)

    def _hold(self, data: np.ndarray) -> None:
        self._data = data
        readable = data.view()
        readable.flags.writeable = False  # one array type, so each routine is compiled once
        self.bytes = readable

    def for_writing(self) -> np.ndarray:
        return self._data

    def touch(self, offsets: np.ndarray, size: int, writes: bool) -> None:
        """Called before `size` bytes are used at each offset."""


@dataclass(slots=True)
class Span:
    """Checked places in one region: for each lane an index into `region.bytes`, or `ABSENT`."""

    region: Region
    offsets: np.ndarray


@written
def _locate(address: Buffer, active: Buffer, rows: Buffer, offsets: Buffer, *numbers: Simd) -> Simd:
    lane_stride, displacement, keep, start, last, alignment = numbers
    ctas, warps, width = offsets.shape
    wrong = Mutable(width < 0)
    for is_wide in either((width & 15).equals(0)):
        count = 16 if is_wide else 1
        for c in loop(ctas):
            for w in loop(warps):
                given, taking, row, found = (
                    minimum(c, array.shape[0] - 1) * array.shape[1] + minimum(w, array.shape[1] - 1)
                    for array in (address, active, rows, offsets)
                )
                for lane in loop(width, step=count):
                    base = address.read(given * width + lane, count)
                    takes_part = ~active.read(taking * width + lane, count).equals(0)
                    place = base.unsigned() + displacement & keep
                    offset = place - start
                    is_bad = (offset < 0) | (offset > last) | ~(place & alignment - 1).equals(0)
                    wrong.value |= (takes_part & is_bad).any()
                    offset += width.like(0).numbered(count) * lane_stride + (
                        rows[row * rows.shape[2]] + lane * lane_stride
                    )
                    offsets[found * width + lane] = where(takes_part, offset, ABSENT)
    return wrong.value


@compiled(_nrt=False)
def locate(
    address: np.ndarray,
    active: np.ndarray,
    rows: np.ndarray,
    lane_stride: int,
    displacement: int,
    keep: int,
    start: int,
    last: int,
    alignment: int,
    offsets: np.ndarray,
) -> bool:
    """Fills `offsets`, and says whether every active lane is aligned and within [start, start + last].

    `rows` is where each warp's share of the region begins. Inputs broadcast along the first two axes only.
    """
    return _locate((address, active, rows, offsets, lane_stride, displacement, keep, start, last, alignment)) == 0


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any, word: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), context.get_value_type(word).as_pointer())


@intrinsic
def peek(typing: Any, data: Any, offset: Any, like: Any) -> Any:
    """The word at a byte offset, of the element type of the array `like`. The host address need not be aligned."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, arguments, like.dtype), align=1)

    return like.dtype(data, types.int64, like), emit


@intrinsic
def poke(typing: Any, data: Any, offset: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _pointer(context, builder, signature, arguments, word), align=1)
        return context.get_dummy_value()

    return types.void(data, types.int64, word), emit


def _ahead(offsets: Buffer, lane: Simd) -> Simd:
    return offsets[minimum(lane + _AHEAD, offsets.size - 1)]


def _common(value: Simd, choices: tuple[int, ...]) -> Iterator[int | None]:
    """Writes a body for each of these values, and one for the rest."""
    for matches in either(value.equals(choices[0])):
        yield from [choices[0]] if matches else _common(value, choices[1:]) if choices[1:] else [None]


def _by_phases(
    data: Buffer,
    offsets: Buffer,
    size: Simd,
    known: int | None,
    one: Callable[[Simd], None],
    run: Callable[[Simd, int], None] | None = None,
    idle: Callable[[Simd, int], None] = lambda first, lanes: None,
) -> None:
    """Writes one(lane) for each lane, in the order that leaves the winner of a place last. A warp is the last axis.

    Where the `size` of a lane's bytes is `known`, a phase of lanes that lie end to end is run(first, lanes) instead,
    and one in which no lane takes part is idle(first, lanes).
    """
    width, phase = offsets.shape[-1], maximum(minimum(size.like(PHASE_BYTES) // size, WARP_SIZE), 1)
    for warp in loop(offsets.size, step=width):
        for first in loop(warp + width, warp, phase):
            count = minimum(phase, warp + width - first)
            is_done = Mutable(count < 0)
            if run and known:
                lanes = min(PHASE_BYTES // known, WARP_SIZE)
                with when(count.equals(lanes) & (offsets[first] >= 0)):
                    apart = ~offsets.read(first, lanes).equals(offsets[first].numbered(lanes, known))
                    is_done.value = ~apart.any()
                    with when(is_done.value):
                        prefetch(data + _ahead(offsets, first), lanes * known)
                        run(first, lanes)
                with when(count.equals(lanes) & ~is_done.value):
                    is_done.value = ~(offsets.read(first, lanes) >= 0).any()
                    with when(is_done.value):
                        idle(first, lanes)
            with when(~is_done.value):
                for back in loop(count):
                    one(first + count - 1 - back)


@written
def _gather(data: Buffer, offsets: Buffer, words: Buffer) -> None:
    size, pitch = words.itemsize, words.shape[1]

    def for_count(count: int | None) -> None:
        def one(lane: Simd) -> None:
            offset = offsets[lane]
            for is_present in either(offset >= 0):
                for i in range(count) if count else loop(words.shape[0]):
                    words[i * pitch + lane] = load(data + offset + i * size, words.item) if is_present else lane.like(0)

        def run(first: Simd, lanes: int) -> None:
            assert count
            found = load(data + offsets[first], words.item, lanes * count)
            for i in range(count):
                words[i * pitch + first] = found.pick(range(i, found.count, count))

        def idle(first: Simd, lanes: int) -> None:
            for i in range(count or 0):
                words[i * pitch + first] = first.like(0).numbered(lanes, 0)

        _by_phases(data, offsets, pitch.like(count or words.shape[0]) * size, count and count * size, one, run, idle)

    for count in _common(words.shape[0], (1, 2, 4)):
        for_count(count)


@compiled(_nrt=False)
def gather(data: np.ndarray, offsets: np.ndarray, words: np.ndarray) -> None:
    """words[i, lane] = the i-th word from offsets[lane], or 0 for an absent lane."""
    _gather((data, offsets, words))


def _replace(address: Simd, new: Simd, changed: Mutable) -> None:
    changed.value |= (~load(address, new.element, new.count).equals(new)).any()
    store(address, new)


@written
def _scatter(data: Buffer, offsets: Buffer, words: Buffer, rows: Buffer) -> Simd:
    """Each row of words starts that many bytes from `words`."""
    size, changed = words.itemsize, Mutable(data.size < 0)

    def for_count(count: int | None) -> None:
        starts = [words + rows[i] for i in range(count or 0)]

        def one(lane: Simd) -> None:
            offset = offsets[lane]
            with when(offset >= 0):
                for i, start in enumerate(starts) if count else ((i, words + rows[i]) for i in loop(rows.size)):
                    _replace(data + offset + i * size, load(start + lane * size, words.item), changed)

        def run(first: Simd, lanes: int) -> None:
            found = joined([load(start + first * size, words.item, lanes) for start in starts])
            order = np.arange(found.count).reshape(len(starts), -1).T.ravel()
            _replace(data + offsets[first], found.pick(order), changed)

        _by_phases(data, offsets, rows.size.like(count or rows.size) * size, count and count * size, one, run)

    for count in _common(rows.size, (1, 2, 4)):
        for_count(count)
    return changed.value


@compiled(_nrt=False)
def _scatter_warps(data: np.ndarray, offsets: np.ndarray, words: np.ndarray, rows: np.ndarray) -> bool:
    return _scatter((data, offsets, words, rows)) != 0


@lru_cache(maxsize=256)
def _evenly(count: int, pitch: int) -> np.ndarray:
    return np.arange(count) * pitch


def scatter(data: np.ndarray, offsets: np.ndarray, words: np.ndarray | list[np.ndarray]) -> bool:
    """The reverse of `gather`, with each warp's offsets along the last axis. Says whether any byte changed.

    Where lanes write one place, an H100 keeps the lowest lane's value from the last phase. A later warp's comes later.
    Rows in a list are read where they lie, and must be contiguous.
    """
    if isinstance(words, list):
        assert all(row.flags.c_contiguous and row.nbytes == offsets.size * words[0].itemsize for row in words)
        first = np.require(words[0], None, "W").view(f"u{words[0].itemsize}").reshape(1, -1)
        rows = np.array([row.ctypes.data for row in words]) - first.ctypes.data
    else:
        first, rows = words, _evenly(len(words), words.shape[1] * words.itemsize)
    return _scatter_warps(data, np.ascontiguousarray(offsets).reshape(-1, offsets.shape[-1] or 1), first, rows)


@written
def _copy(source: Buffer, origins: Buffer, data: Buffer, offsets: Buffer, size: Simd) -> Simd:
    changed = Mutable(size < 0)

    def for_size(known: int) -> None:
        def one(lane: Simd) -> None:
            origin, offset = origins[lane], offsets[lane]
            prefetch(source + _ahead(origins, lane), 1)
            prefetch(data + _ahead(offsets, lane), 1)
            with when(offset >= 0):
                for is_present in either(origin >= 0):
                    new = (
                        load(source + origin, WORD, known // 4)
                        if is_present
                        else size.to(WORD).numbered(known // 4) & 0
                    )
                    _replace(data + offset, new, changed)

        _by_phases(data, offsets, size.like(known), known, one)

    for known in _common(size, (4, 8)):
        for_size(known or 16)
    return changed.value


@compiled(_nrt=False)
def copy_across(source: np.ndarray, origins: np.ndarray, data: np.ndarray, offsets: np.ndarray, size: int) -> bool:
    """`gather` and then `scatter` of 4, 8 or 16 bytes for each lane, in one pass."""
    return _copy((source, origins, data, offsets, size)) != 0
