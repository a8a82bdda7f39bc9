"""Numbers the elements of a launch's buffers, so that buffers which share memory share numbers."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.memory_image import Allocation, allocations
from lanewise.specs.types import TYPES, ElementType, find_type

from .marks import code_of, first_byte


@dataclass(frozen=True)
class Cells:
    """Adjacent elements of one type in an allocation, with any gaps that strides leave between them."""

    allocation: int
    start: int  # in bytes
    count: int
    dtype: np.dtype
    first: int  # the number of the first

    @property
    def element(self) -> ElementType:
        return element_of(self.dtype)

    @property
    def held(self) -> np.dtype:
        """The dtype of the values that they are followed as."""
        return self.dtype if find_type(self.dtype) else np.dtype(np.uint8)

    @property
    def end(self) -> int:
        return self.start + self.count * self.dtype.itemsize


def element_of(dtype: np.dtype) -> ElementType:
    """What PTX has no type for is followed as bytes."""
    element = find_type(dtype)
    return element if element and element.size else TYPES["u8"]


class Inputs:
    """Scratch memory and the buffers named in `fixed` are constants, and have no numbers."""

    def __init__(self, launch: Launch, first: int = 1, fixed: Collection[str] = ()) -> None:
        self.launch, self.allocations, self.first = launch, allocations(launch), first
        self.cells: list[Cells] = []
        self.end = first
        self._names: dict[int, str] = {}
        for number, allocation in enumerate(self.allocations):
            if not allocation.is_scratch and not any(view.name in fixed for view in allocation.views):
                for start, end, dtype in self._stretches(allocation):
                    self.cells.append(Cells(number, start, (end - start) // dtype.itemsize, dtype, self.end))
                    self.end += self.cells[-1].count

    def _stretches(self, allocation: Allocation) -> Iterator[tuple[int, int, np.dtype]]:
        """Every byte is in one. Where buffers of different types overlap, the lower one decides."""
        start, end, dtype = 0, 0, np.dtype(np.uint8)
        for view in sorted(allocation.views, key=lambda view: view.offset):
            own = self.launch.buffers[view.name].dtype
            own = own if element_of(own).size == own.itemsize else np.dtype(np.uint8)
            last = view.offset + view.nbytes
            if last <= end:
                continue
            if own != dtype or (view.offset - start) % own.itemsize:
                begin = max(view.offset, end + (view.offset - end) % own.itemsize)
                yield from (part for part in ((start, end, dtype), (end, begin, np.dtype("u1"))) if part[1] > part[0])
                start, dtype = begin, own
            end = last - (last - start) % dtype.itemsize
        rest = (start, end, dtype), (end, allocation.data.size, np.dtype(np.uint8))
        yield from (part for part in rest if part[1] > part[0])

    def marks(self, allocation: int, offsets: Array) -> Array:
        """Of some bytes of an allocation, before the launch."""
        marks = np.zeros(offsets.shape, np.int64)
        for cells in self.cells:
            if cells.allocation == allocation:
                index, byte = np.divmod(offsets - cells.start, cells.dtype.itemsize)
                found = first_byte(self.number(cells, index.clip(0, cells.count - 1)), code_of(cells.element)) + byte
                marks = np.where((index >= 0) & (index < cells.count), found, marks)
        return marks

    def number(self, cells: Cells, index: Array) -> Array:
        return cells.first + index

    def places(self, name: str) -> tuple[int, Array]:
        """A buffer's allocation, and the offset there of each byte of each element."""
        array = self.launch.buffers[name]
        number = next(i for i, known in enumerate(self.allocations) if any(v.name == name for v in known.views))
        offsets = np.asarray(self.allocations[number].place(array))
        for extent, stride in zip(array.shape, array.strides, strict=True):
            offsets = np.add.outer(offsets, np.arange(extent) * stride)
        return number, np.asarray(offsets)[..., None] + np.arange(array.itemsize)

    def locate(self, value: int) -> tuple[str, tuple[int, ...]] | None:
        """The buffer and index of an input. None for a gap between elements."""
        cells = next(cells for cells in reversed(self.cells) if cells.first <= value)
        allocation, offset = self.allocations[cells.allocation], cells.start
        offset += (value - cells.first) * cells.dtype.itemsize
        for view in allocation.views:
            array = self.launch.buffers[view.name]
            if array.dtype == cells.dtype and (index := _index_at(array, offset - view.offset)) is not None:
                return view.name, index
        return None

    def name(self, value: int) -> str:
        """Such as A[34, 49]."""
        if value not in self._names:
            if found := self.locate(value):
                self._names[value] = element_name(*found)
            else:
                cells = next(cells for cells in reversed(self.cells) if cells.first <= value)
                offset = cells.start + (value - cells.first) * cells.dtype.itemsize
                self._names[value] = f"{self.allocations[cells.allocation].name}+{offset}"
        return self._names[value]


def element_name(buffer: str, index: tuple[int, ...]) -> str:
    return f"{buffer}[{', '.join(map(str, index)) or '()'}]"


def _index_at(array: Array, offset: int) -> tuple[int, ...] | None:
    """Of the element that starts `offset` bytes after the array's lowest byte."""
    index = [0] * array.ndim
    for axis in sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])):
        stride, last = array.strides[axis], array.shape[axis] - 1
        if stride and offset >= 0:
            steps = min(offset // abs(stride), last)
            index[axis], offset = steps if stride > 0 else last - steps, offset - steps * abs(stride)
    return tuple(index) if offset == 0 and array.size else None
