"""Tiles in swizzled shared memory, on their way from one spread to another. Dispatch proves each copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lanewise.lang.buffers import Buffer
from lanewise.lang.codegen.builder import current
from lanewise.lang.storage import VECTOR_BYTES, Storage, new_registers, new_shared, values_of, words_of
from lanewise.lang.thread.copying import copy
from lanewise.lang.thread.sync import barrier
from lanewise.lang.values.dtypes import DType
from lanewise.lang.values.facts import log2
from lanewise.lang.values.scalar import Scalar
from lanewise.specs.banks import BANK_ROW_BYTES
from lanewise.specs.layouts.layout import Layout, Swizzle

from .spread import Spread, gathered

_CHUNK_BITS = log2(BANK_ROW_BYTES // VECTOR_BYTES)


@dataclass(frozen=True)
class Staged:
    storage: Storage
    base: Scalar
    dtype: DType
    order: tuple[int, ...]  # the index's bit for each bit of the offset, lowest first
    swizzle: Swizzle

    @classmethod
    def allocate(cls, name: str, dtype: DType, order: Sequence[int], row_bits: int, copies: int = 1) -> Staged:
        """The swizzle sends the same 16 bytes of eight neighbouring rows to different banks."""
        chunk = log2(VECTOR_BYTES // dtype.size)
        across = max(row_bits - chunk, 0)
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

    def _ends(self, spread: Spread) -> tuple[Buffer, Buffer]:
        self._use()
        half = len(self.order) // 2
        shape = 1 << len(self.order) - half, 1 << half
        strides = [(2, 1 << self.order.index(bit)) for bit in sorted(self.order, reverse=True)]
        layout = Layout(strides or [(1, 1)], swizzle=self.swizzle).merged()
        fragment = new_registers(self.dtype, len(spread.indices))
        fragment.call(self.storage.name)
        return (
            Buffer.over(self.storage, self.dtype, self.base, shape, layout),
            Buffer.over(fragment, self.dtype, None, shape, spread.layout),
        )

    def write(self, spread: Spread, values: Sequence[Scalar]) -> None:
        memory, fragment = self._ends(spread)
        for word, source in zip(fragment.storage.words, words_of(values), strict=True):
            current().emit(f"mov.{word.type}", word, source)
        barrier()  # these bytes may still be being read, by the last iteration or as another temporary
        copy(memory, fragment, "cta")
        barrier()

    def read(self, spread: Spread) -> list[Scalar]:
        memory, fragment = self._ends(spread)
        copy(fragment, memory, "cta")
        return values_of(fragment.storage.words, self.dtype)[: len(spread.indices)]


def exchanged(values: Sequence[Scalar], have: Spread, want: Spread) -> list[Scalar]:
    """The same elements in another spread."""
    staged = Staged.allocate("exchange", values[0].dtype, have.bits, 0)
    staged.write(have, values)
    return staged.read(want)
