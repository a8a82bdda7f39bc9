"""Tiles in swizzled shared memory, on their way from one spread to another. Dispatch proves each copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lanewise.lang.buffers import Buffer
from lanewise.lang.codegen.builder import current
from lanewise.lang.storage import VECTOR_BYTES, Storage, new_registers, new_shared, values_of, words_of
from lanewise.lang.thread.copying import copy
from lanewise.lang.thread.sync import barrier
from lanewise.lang.values.dtypes import DType
from lanewise.lang.values.facts import log2
from lanewise.lang.values.scalar import Scalar
from lanewise.specs.arithmetic import INSTRUCTION_REQUIRES
from lanewise.specs.banks import BANK_ROW_BYTES
from lanewise.specs.layouts.layout import Layout, Swizzle

from .spread import Shape, Spread, gathered

_CHUNK_BITS = log2(BANK_ROW_BYTES // VECTOR_BYTES)


def has_hopper() -> bool:
    """Whether to use wgmma and TMA, and the layouts that they need."""
    return current().arch.has(INSTRUCTION_REQUIRES["wgmma"])


def in_registers(dtype: DType, shape: Shape, spread: Spread, name: str, values: Sequence[Scalar] = ()) -> Buffer:
    """New registers for a tile, with these values if there are any."""
    storage = new_registers(dtype, len(spread.indices))
    storage.call(name)
    for word, source in zip(storage.words, words_of(values) if values else (), strict=False):
        current().emit(f"mov.{word.type}", word, source)
    return Buffer.over(storage, dtype, None, shape, spread.layout)


@dataclass(frozen=True)
class Staged:
    storage: Storage
    base: Scalar
    dtype: DType
    order: tuple[int, ...]  # the index's bit for each bit of the offset, lowest first
    swizzle: Swizzle
    is_prefetched: bool = False
    readers: set[str] = field(default_factory=set)  # "threads" and "wgmma", which go by different proxies

    @classmethod
    def allocate(cls, name: str, dtype: DType, order: Sequence[int], row_bits: int, copies: int = 1) -> Staged:
        """The swizzle sends the same 16 bytes of eight neighbouring rows to different banks."""
        chunk = log2(VECTOR_BYTES // dtype.size)
        across = max(row_bits - chunk, 0)
        if across > _CHUNK_BITS and len(order) - row_bits >= _CHUNK_BITS and has_hopper():
            across, width = _CHUNK_BITS, chunk + _CHUNK_BITS  # the hardware cuts longer rows into panels
            order = [*order[:width], *order[row_bits:], *order[width:row_bits]]
        shift = max(across, _CHUNK_BITS)
        bits = max(min(across, _CHUNK_BITS, len(order) - chunk - shift), 0)
        storage, base = new_shared(max(copies * dtype.size << len(order), VECTOR_BYTES), BANK_ROW_BYTES)
        storage.name, storage.uses = name, []
        return cls(storage, base, dtype, tuple(order), Swizzle(bits, chunk, shift))

    def copy_number(self, number: Scalar | int) -> Staged:
        offset = number * (self.dtype.size << len(self.order))
        return replace(
            self, base=self.base + (offset.astype(self.base.dtype) if isinstance(offset, Scalar) else offset)
        )

    def address(self, thread_part: Scalar, index: int) -> Scalar:
        """Of the element whose offset has the thread's part and that of `index`."""
        self._use()
        return (
            self.base
            + self.swizzle(thread_part + gathered(index, self.order)).astype(self.base.dtype) * self.dtype.size
        )

    def _use(self) -> None:
        assert self.storage.uses is not None
        self.storage.uses.append(current().block)

    def view(self, shape: Shape, origins: Sequence[int]) -> Buffer:
        """As a buffer whose row-major index has the tile's bits `origins`, lowest first."""
        self._use()
        layout = Layout(
            [(2, 1 << self.order.index(bit)) for bit in reversed(origins)] or [(1, 1)], swizzle=self.swizzle
        )
        return Buffer.over(self.storage, self.dtype, self.base, shape, layout.merged())

    def _ends(self, spread: Spread, values: Sequence[Scalar] = ()) -> tuple[Buffer, Buffer]:
        half = len(self.order) // 2
        shape = 1 << len(self.order) - half, 1 << half
        return self.view(shape, sorted(self.order)), in_registers(self.dtype, shape, spread, self.storage.name, values)

    def write(self, spread: Spread, values: Sequence[Scalar]) -> None:
        memory, fragment = self._ends(spread, values)
        barrier()  # these bytes may still be being read, by the last iteration or as another temporary
        copy(memory, fragment, "cta")
        barrier()

    def read(self, spread: Spread) -> list[Scalar]:
        memory, fragment = self._ends(spread)
        self.readers.add("threads")
        copy(fragment, memory, "cta")
        return values_of(fragment.storage.words, self.dtype)[: len(spread.indices)]


def exchanged(values: Sequence[Scalar], have: Spread, want: Spread) -> list[Scalar]:
    """The same elements in another spread."""
    staged = Staged.allocate("exchange", values[0].dtype, have.bits, 0)
    staged.write(have, values)
    return staged.read(want)
