"""Regions of memory, and the compiled routines that find, read and write their bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types

from lanewise.sim.numerics.compiled import compiled, intrinsic
from lanewise.specs.architectures import WARP_SIZE

ABSENT = -1  # the offset of a lane that takes no part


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


@compiled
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
    wrong = False
    for c in range(offsets.shape[0]):
        for w in range(offsets.shape[1]):
            given = address[min(c, address.shape[0] - 1), min(w, address.shape[1] - 1)]
            takes_part = active[min(c, active.shape[0] - 1), min(w, active.shape[1] - 1)]
            row = rows[min(c, rows.shape[0] - 1), min(w, rows.shape[1] - 1), 0]
            found = offsets[c, w]
            for lane in range(found.size):
                place = (np.int64(given[lane]) + displacement) & keep
                offset = place - start
                wrong |= takes_part[lane] & ((offset < 0) | (offset > last) | (place & (alignment - 1) != 0))
                found[lane] = row + lane * lane_stride + offset if takes_part[lane] else ABSENT
    return not wrong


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


@compiled(forceinline=True)
def _gather(data: np.ndarray, offsets: np.ndarray, words: np.ndarray, count: int) -> None:
    for lane in range(offsets.size):
        offset = offsets[lane]
        for i in range(count):
            if offset == ABSENT:
                words[i, lane] = 0
            else:
                words[i, lane] = peek(data, offset + i * words.itemsize, words)


@compiled
def gather(data: np.ndarray, offsets: np.ndarray, words: np.ndarray) -> None:
    """words[i, lane] = the i-th word from offsets[lane], or 0 for an absent lane."""
    if len(words) == 1:  # a constant count unrolls
        _gather(data, offsets, words, 1)
    elif len(words) == 4:
        _gather(data, offsets, words, 4)
    else:
        _gather(data, offsets, words, len(words))


@compiled(forceinline=True)
def _scatter(data: np.ndarray, offsets: np.ndarray, words: np.ndarray, count: int, size: int) -> bool:
    phase, changed = max(min(128 // (count * size), WARP_SIZE), 1), False
    for first in range(0, offsets.size, phase):
        last = min(first + phase, offsets.size) - 1
        for back in range(last + 1 - first):
            lane = np.uint64(last - back)
            offset = offsets[lane]
            if offset != ABSENT:
                for i in range(count):
                    changed = changed or peek(data, offset + i * size, words) != words[i, lane]
                    poke(data, offset + i * size, words[i, lane])
    return changed


@compiled
def scatter(data: np.ndarray, offsets: np.ndarray, words: np.ndarray) -> bool:
    """The reverse of `gather`. Says whether any byte changed.

    Where lanes write one place, an H100 keeps the lowest lane's value from the last phase of 128 bytes.
    """
    if len(words) == 1:
        return _scatter(data, offsets, words, 1, words.itemsize)
    if len(words) == 4:
        return _scatter(data, offsets, words, 4, words.itemsize)
    return _scatter(data, offsets, words, len(words), words.itemsize)


@compiled(forceinline=True)
def _copy(
    source: np.ndarray, origins: np.ndarray, data: np.ndarray, offsets: np.ndarray, like: Any, count: int
) -> bool:
    phase, changed = 128 // (count * like.itemsize), False
    for first in range(0, offsets.size, phase):
        for back in range(phase):
            lane = np.uint64(first + phase - 1 - back)
            origin, offset = origins[lane], offsets[lane]
            for i in range(0, count * like.itemsize if offset != ABSENT else 0, like.itemsize):
                word = like[0] if origin == ABSENT else peek(source, origin + i, like)
                changed = changed or peek(data, offset + i, like) != word
                poke(data, offset + i, word)
    return changed


_ZERO_WORD, _ZERO_LONG = np.zeros(1, np.uint32), np.zeros(1, np.uint64)


@compiled
def copy_across(source: np.ndarray, origins: np.ndarray, data: np.ndarray, offsets: np.ndarray, size: int) -> bool:
    """`gather` and then `scatter` of 4, 8 or 16 bytes for each lane of whole warps, in one pass."""
    if size == 4:
        return _copy(source, origins, data, offsets, _ZERO_WORD, 1)
    if size == 8:
        return _copy(source, origins, data, offsets, _ZERO_LONG, 1)
    return _copy(source, origins, data, offsets, _ZERO_LONG, 2)
