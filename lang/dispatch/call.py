"""A copy as its variants see it, and the steps in which they answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from lanewise.specs.architectures import WARP_SIZE, Architecture
from lanewise.specs.banks import ROW_BYTES, WORD_BYTES
from lanewise.specs.fragments import MATRIX_COUNTS
from lanewise.verify.copies.claim import CopyClaim, CopyEnd
from lanewise.verify.terms.evaluation import evaluate
from lanewise.verify.terms.terms import Value

VECTOR_BYTES = (16, 8, 4, 2, 1)
MATRIX_BITS = {"ldmatrix": (8, 16, 32), "stmatrix": (16,)}

Kind = Literal["load", "store", "ldmatrix", "stmatrix", "transfer", "cp.async", "move"]


class Declined(Exception):
    """A variant has looked at the call and will not take it."""


@dataclass(frozen=True, eq=False)
class CopyStep:
    """One instruction, or a load and a store, of every thread whose entry in `elements` is not -1."""

    kind: Kind
    elements: np.ndarray  # for each thread, the element at the address that it supplies
    count: int  # elements behind that address
    slots: tuple[int, ...] = ()
    trans: bool = False
    sources: tuple[int, ...] = ()  # the slots that a move reads
    offset: Value | None = None  # each thread's offset in the buffer, where it is given outright and not by `elements`


@dataclass(frozen=True)
class Bulk:
    """That a copy is the copy engine's."""

    multicast: bool = False
    no_map: str = ""  # why the host cannot make a tensor map of the end in global memory


@dataclass(frozen=True)
class CopyCall:
    """Elements are numbered row-major over the regions' extents, and threads from 0 within the scope."""

    claim: CopyClaim
    scope: str
    arch: Architecture
    narrowed: tuple[tuple[str, int, int], ...] = ()  # the id ranges of the branches around the call
    trans: bool | None = None
    asynchronous: bool = False
    bulk: Bulk | None = None

    def __str__(self) -> str:
        ends = " from ".join(
            f"{r.name} ({r.space} {r.element}{list(r.extents)}, {r.layout})" for r in self.claim.regions
        )
        return f"{self.operation} to {ends} at {self.scope} scope for {self.arch}"

    @property
    def operation(self) -> str:
        return "copy_bulk" if self.bulk else "copy_async" if self.asynchronous else "copy"

    @property
    def destination(self) -> CopyEnd:
        return self.claim.destination

    @property
    def source(self) -> CopyEnd:
        return self.claim.source

    @property
    def threads(self) -> int:
        return self.claim.threads

    @property
    def itemsize(self) -> int:
        return self.source.element.size

    @property
    def memory(self) -> CopyEnd:
        """The end that is in memory, when the other is in registers."""
        return self.source if self.source.in_memory else self.destination

    @property
    def fragment(self) -> CopyEnd:
        """The end that is in registers, when the other is in memory."""
        return self.destination if self.source.in_memory else self.source

    @cached_property
    def table(self) -> np.ndarray:
        """table[thread, slot] is the element to move there or from there, or -1. Of replicas, only the first stores."""
        if self.fragment is self.destination:
            return self.fragment.table(self.threads)
        thread, slot = self.fragment.holders
        table = np.full((self.threads, self.fragment.slots), -1)
        table[thread[:, 0], slot[:, 0]] = np.arange(self.fragment.size)
        return table

    def offsets(self, region: CopyEnd) -> np.ndarray:
        """(samples, elements): offsets at a few run-time values. They suggest a plan; the proof covers all values."""
        sample = self.claim.sample
        nudged = [sample | {t: value + 1 if value < t.high else max(value - 1, t.low)} for t, value in sample.items()]
        return np.array([region.offsets(p) for p in (sample, *nudged) if evaluate(self.claim.assumed, p)])

    def decline(self, reason: str) -> NoReturn:
        raise Declined(reason)

    def load(self, elements: ArrayLike, slots: Sequence[int]) -> CopyStep:
        """Each thread reads len(slots) elements that follow each other in memory, from elements[thread] on."""
        return self._step("load", elements, len(slots), slots)

    def store(self, elements: ArrayLike, slots: Sequence[int]) -> CopyStep:
        return self._step("store", elements, len(slots), slots)

    def ldmatrix(self, rows: ArrayLike, slots: Sequence[int], trans: bool = False) -> CopyStep:
        """rows[thread] is the first element of the row that the thread points to. A matrix fills 32 bits of slots."""
        return self._step("ldmatrix", rows, ROW_BYTES // self.itemsize, slots, trans)

    def stmatrix(self, rows: ArrayLike, slots: Sequence[int], trans: bool = False) -> CopyStep:
        return self._step("stmatrix", rows, ROW_BYTES // self.itemsize, slots, trans)

    def transfer(self, elements: ArrayLike, count: int, asynchronous: bool = False) -> CopyStep:
        """Each thread moves `count` elements from memory to memory, from elements[thread] on."""
        return self._step("cp.async" if asynchronous else "transfer", elements, count)

    def _step(
        self, kind: Kind, elements: ArrayLike, count: int, slots: Sequence[int] = (), trans: bool = False
    ) -> CopyStep:
        table = np.asarray(elements)
        ends = (self.source.in_memory, self.destination.in_memory)
        if ends != (kind not in ("store", "stmatrix"), kind not in ("load", "ldmatrix")):
            self.decline(f"a {kind} step does not go from {self.source.space} to {self.destination.space}")
        if (
            table.shape != (self.threads,)
            or table.dtype.kind not in "iu"
            or table.min() < -1
            or table.max() >= self.source.size
        ):
            self.decline(f"a step needs, for each of {self.threads} threads, an element below {self.source.size} or -1")
        if any(not 0 <= slot < self.fragment.slots for slot in slots):
            self.decline(f"{self.fragment.name} has {self.fragment.slots} slots, and a step names {list(slots)}")
        if count * self.itemsize not in VECTOR_BYTES:
            self.decline(f"no instruction moves {count * self.itemsize} bytes for each thread")
        if kind in ("ldmatrix", "stmatrix"):
            if 8 * self.itemsize not in ((16,) if trans else MATRIX_BITS[kind]):
                self.decline(f"{kind}{'.trans' * bool(trans)} moves b16 slots, and these are {self.source.element}")
            if len(slots) * self.itemsize / WORD_BYTES not in MATRIX_COUNTS or self.threads % WARP_SIZE:
                self.decline(f"{kind} moves 1, 2 or 4 registers of whole warps")
            if self.memory.space != "shared":
                self.decline(f"{kind} needs shared memory")
        if kind == "cp.async" and not (
            self.asynchronous and (self.destination.space, self.source.space) == ("shared", "global")
        ):
            self.decline("cp.async needs an asynchronous copy from global to shared memory")
        return CopyStep(kind, table.astype(np.int64), count, tuple(map(int, slots)), bool(trans))
