"""How a tile is spread over a CTA.

Every extent is a power of two, so a layout only has to say where each bit of an element's row-major index goes: into
the number of the slot, or into the number of the thread. Reshaping then changes nothing, and transposing renames bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from lanewise.lang.codegen.builder import current
from lanewise.lang.thread import ids
from lanewise.lang.values.casts import constant
from lanewise.lang.values.dtypes import i32
from lanewise.lang.values.facts import log2
from lanewise.lang.values.scalar import Scalar
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.layouts.layout import Layout

LANE_BITS = log2(WARP_SIZE)

Shape = tuple[int, ...]


def axis_bits(shape: Shape) -> list[range]:
    """The bits of the row-major index that each axis has."""
    ranges, low = [], 0
    for extent in reversed(shape):
        ranges.append(range(low, low + log2(extent)))
        low += log2(extent)
    return ranges[::-1]


def thread_bits() -> int:
    return log2(current().threads)


def gathered(number: int, bits: Sequence[int]) -> int:
    """The number whose bit i is bit bits[i] of `number`."""
    return sum((number >> bit & 1) << place for place, bit in enumerate(bits))


@dataclass(frozen=True)
class Spread:
    slots: tuple[int, ...]  # the index's bit for each bit of the slot, lowest first
    threads: tuple[int | None, ...]  # and of the thread; None where threads hold the same elements
    # Where wgmma chose this spread, the one that mma would have. Sums keep its order, and so their bits.
    twin: Spread | None = field(default=None, compare=False)

    @classmethod
    def blocked(cls, order: Sequence[int], run: int = 0) -> Spread:
        """Each thread takes 2**run neighbours in `order`, and the next thread the next ones."""
        count = thread_bits()
        run = max(min(run, len(order) - count), 0)
        threads = tuple(order[run : run + count])
        return cls((*order[:run], *order[run + count :]), threads + (None,) * (count - len(threads)))

    @cached_property
    def indices(self) -> list[int]:
        """For each slot, its part of the index."""
        indices = [0]
        for bit in self.slots:
            indices += [index | 1 << bit for index in indices]
        return indices

    def slot(self, index: int) -> int:
        return gathered(index, self.slots)

    @property
    def bits(self) -> list[int]:
        return sorted([*self.slots, *(bit for bit in self.threads if bit is not None)])

    def renamed(self, rename: Callable[[int], int | None]) -> Spread:
        """Bits that become None are dropped from the slots, and replicated over the threads."""
        slots = tuple(bit for bit in map(rename, self.slots) if bit is not None)
        threads = tuple(None if bit is None else rename(bit) for bit in self.threads)
        return Spread(slots, threads, self.twin and self.twin.renamed(rename))

    def with_slot(self, bit: int) -> Spread:
        return Spread((*self.slots, bit), self.threads, self.twin and self.twin.with_slot(bit))

    def without(self, bits: Sequence[int]) -> Spread:
        return self.renamed(lambda bit: None if bit in bits else bit)

    def coordinate(self, bits: Sequence[int]) -> Scalar:
        """The thread's part of the coordinate that is made of these bits."""
        builder, total, place = current(), constant(0, i32), 0
        weights = [bits.index(bit) if bit is not None and bit in bits else None for bit in self.threads]
        with builder.at(builder.prologue):
            while place < len(weights):
                weight, run = weights[place], 1
                if weight is not None:
                    while weights[place + run : place + run + 1] == [weight + run]:
                        run += 1
                    total += ids.thread_id() // (1 << place) % (1 << run) * (1 << weight)
                place += run
        return total

    def is_first_holder(self) -> Scalar:
        """True in one of the threads that hold the same elements."""
        return ids.thread_id() & sum(1 << place for place, bit in enumerate(self.threads) if bit is None) == 0

    @cached_property
    def layout(self) -> Layout:
        steps = [
            (1 << n, "laneid") if n < LANE_BITS else (1 << n - LANE_BITS, "warpid") for n in range(len(self.threads))
        ]
        places = dict(zip(self.threads, steps, strict=True)) | {bit: (1 << n, "m") for n, bit in enumerate(self.slots)}
        replica = [(2, *step) for bit, step in zip(self.threads, steps, strict=True) if bit is None]
        return Layout([(2, *places[bit]) for bit in reversed(self.bits)] or [(1, 1)], replica[::-1]).merged()
