"""`Lanes`: the machine as an instruction with effects sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.sim.isa.effects import Mode
from lanewise.sim.numerics.elementwise import spread
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.types import B128

from .faults import Fault, Kind, Thread
from .memory import ABSENT, Span, copy_across, gather, scatter
from .spaces import Index, Pointer, resolve

if TYPE_CHECKING:
    from lanewise.sim.program.steps import Step

    from .batch import Batch
    from .group import Group
    from .machine import Machine

LANE = np.arange(WARP_SIZE, dtype=np.uint32).reshape(1, 1, -1)
EVERY_LANE = np.full((1, 1, 1), 0xFFFFFFFF, np.uint32)
_WIDE = 16384  # lanes, from which finding a register's address is quicker than copying it


@dataclass(frozen=True)
class Wait:
    """Returned by an instruction whose lanes cannot all go on yet. Both functions read state kept per thread."""

    ready: Callable[[Lanes], np.ndarray]
    why: Callable[[Lanes], str]
    result: Callable[[Lanes], Any] = lambda lanes: None


class Lanes:
    """The lanes that execute one instruction: those of `mask` (None: all) in the given CTAs and warps of a batch."""

    __slots__ = ("batch", "ctas", "group", "machine", "mask", "observer", "step", "warps")
    step: Step
    batch: Batch
    machine: Machine
    ctas: np.ndarray
    warps: np.ndarray
    mask: np.ndarray | None

    def __init__(self, group: Group) -> None:
        self.group, self.batch = group, group.batch
        self.ctas, self.warps, self.mask = group.ctas, group.warps, group.mask
        self.machine = group.batch.machine
        self.observer = self.machine.observer

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.ctas), len(self.warps), WARP_SIZE

    @property
    def active(self) -> np.ndarray:
        """The mask, in the full shape."""
        return np.broadcast_to(True if self.mask is None else self.mask, self.shape)

    @property
    def threads(self) -> np.ndarray:
        """Each lane's index in flat arrays of the batch's threads."""
        return (self.ctas[:, None, None] * self.batch.warp_count + self.warps[:, None]) * WARP_SIZE + LANE

    def sources(self) -> list[Any]:
        """The values of the step's sources, as its meaning gets them."""
        return [read(self) for read in self.machine.bound[self.step.pc].readers]

    def source(self, name: str) -> Any:
        index = [role.name for role in self.step.form.sources].index(name)
        return self.machine.bound[self.step.pc].readers[index](self)

    def take(self, values: np.ndarray) -> np.ndarray:
        """These CTAs' and warps' part of an array over the whole batch."""
        if len(self.ctas) < values.shape[0]:
            values = values.take(self.ctas, 0)
        return values.take(self.warps, 1) if len(self.warps) < values.shape[1] else values

    def only(self, mask: np.ndarray) -> Lanes:
        """The active lanes that are also in `mask`."""
        part = Lanes(self.group)
        part.ctas, part.warps, part.step = self.ctas, self.warps, self.step
        part.mask = mask if self.mask is None else mask & self.mask
        return part

    def thread_across(self, ctas: np.ndarray, warp: int, lane: int) -> Lanes:
        """The thread at one position, in some of these CTAs."""
        part = Lanes(self.group)
        part.ctas, part.warps, part.step = self.ctas[ctas], self.warps[warp : warp + 1], self.step
        part.mask = np.equal(LANE, lane)
        return part

    def one_by_one(self) -> Iterator[tuple[Lanes, Callable[[np.ndarray], np.ndarray]]]:
        """Each active thread position across its CTAs, with a function that cuts an operand to (CTAs, 1, 1)."""
        active = self.active
        for warp, lane in np.argwhere(active.any(0)):
            ctas = np.flatnonzero(active[:, warp, lane])

            def pick(values: np.ndarray, at: tuple[Any, ...] = (ctas, warp, lane)) -> np.ndarray:
                return np.broadcast_to(values, self.shape)[at].reshape(-1, 1, 1)

            yield self.thread_across(ctas, warp, lane), pick

    # Faults

    def first(self, mask: np.ndarray | np.bool_ | bool = True) -> Index | None:
        """The first active lane in `mask`."""
        found = self.active & mask
        cta, warp, lane = np.unravel_index(found.argmax(), found.shape)
        return (int(cta), int(warp), int(lane)) if found[cta, warp, lane] else None

    def at(self, values: np.ndarray, index: Index) -> int:
        return np.broadcast_to(values, self.shape)[index].item()

    def thread(self, index: Index) -> Thread:
        return self.batch.thread(self.ctas[index[0]], self.warps[index[1]], index[2])

    @property
    def place(self) -> str:
        return self.machine.kernel.describe(self.step.instruction)

    def whereabouts(self, index: Index | None = None) -> str:
        """The lines that end a message about one lane, by default the first."""
        index = index or self.first()
        assert index is not None
        return f"\n  at {self.place}\n  in {self.thread(index)}"

    def error(self, kind: Kind | str, index: Index, cause: str) -> Fault:
        return Fault(Kind(kind), cause + self.whereabouts(index), self.step.instruction.line, self.thread(index))

    def fault(self, kind: Kind | str, where: np.ndarray | bool, cause: str | Callable[[Index], str]) -> None:
        """Stops the run if an active lane is in `where`. `cause` may be a function of the first such lane's index."""
        index = self.first(where) if np.any(where) else None
        if index is not None:
            raise self.error(kind, index, cause if isinstance(cause, str) else cause(index))

    # Memory

    def reach(
        self,
        address: Pointer | np.ndarray,
        size: int,
        mode: Mode = "read",
        *,
        role: str | None = None,
        where: np.ndarray | None = None,
        per_warp: bool = False,
        alignment: int | None = None,
    ) -> list[Span]:
        """Checks an access of `size` bytes by the active lanes in `where`, and says where it lands.

        Its state space, queue and proxy are those that the form declares for this mode, or for `role` if it has
        several. Shared memory gives one span, unless the kernel is at fault. Offsets keep a 1 on each axis along
        which they are uniform. With `per_warp`, the last axis is not lanes: it lists any number of addresses for each
        warp, as for wgmma and bulk copies.
        """
        access, active = self.step.effects.access(mode, role), self.mask
        if isinstance(access.size, int) and size >= access.size:
            if size > access.size:
                raise LookupError(f"the form declares a {mode} of {access.size} bytes, not of {size}")
            alignment = alignment or access.alignment
        if where is None and access.lanes < WARP_SIZE:
            where = access.lanes > LANE
        if not isinstance(address, Pointer):
            address = Pointer(address)
        if per_warp and active is not None:
            active = np.asarray(active.any(-1, keepdims=True))
        if where is not None:
            active = where if active is None else active & where
        elif mode == "read" and address.base.size == 1 and access.queue is None:
            active = None  # some lane is active, and so a uniform value stays uniform
        spans = resolve(self, address.space or access.space, address, active, size, alignment or size, mode, per_warp)
        for span in spans:
            span.region.touch(span.offsets, size, mode != "read")
        if self.observer:
            self.observer.access(self, spans, size, access, per_warp)
        return spans

    def load(self, address: Pointer | np.ndarray, dtype: np.dtype, count: int = 1, **how: Any) -> np.ndarray:
        """`count` consecutive words for each lane, along a new first axis. Other lanes get zeros."""
        word = np.dtype(dtype)
        if word == B128:
            halves = self.load(address, np.dtype(np.uint64), 2 * count, **how)
            return np.stack([halves[0::2], halves[1::2]], -1).view(B128)[..., 0]
        total = None
        for span in self.reach(address, word.itemsize * count, **how):
            words = np.empty((count, *span.offsets.shape), f"u{word.itemsize}")
            gather(span.region.bytes, span.offsets.reshape(-1), words.reshape(count, -1))
            total = words if total is None else total | words
        return np.zeros((count, 1, 1, 1), word) if total is None else total.view(word)

    def store(self, address: Pointer | np.ndarray, values: Sequence[np.ndarray] | np.ndarray, **how: Any) -> None:
        """Writes `values` to consecutive words for each lane."""
        if values[0].dtype == B128:
            values = [value[half] for value in values for half in ("low", "high")]
        size = values[0].itemsize
        for span in self.reach(address, size * len(values), "write", **how):
            shape = np.broadcast(span.offsets, *values).shape
            offsets = span.offsets
            if offsets.shape != shape:
                offsets = np.full(shape, offsets)
            flat: Any
            if offsets.size < _WIDE or self.observer:
                flat = _stacked(values, shape).view(f"u{size}").reshape(len(values), -1)
            else:
                flat = [np.ascontiguousarray(spread(value, shape), values[0].dtype) for value in values]
            if self.observer:
                access = self.step.effects.access("write", how.get("role"))
                self.observer.storing(self, Span(span.region, offsets), flat, access, how.get("per_warp", False))
            if scatter(span.region.for_writing(), offsets, flat):
                self.machine.changed()

    def copy(self, to: Pointer, source: Pointer, size: int, where: np.ndarray | None) -> None:
        """From global to shared memory, with zeros for the lanes outside `where`."""
        if not self.observer:
            origins, (places,) = self.reach(source, size, where=where), self.reach(to, size, "write")
            if len(origins) == 1 and origins[0].offsets.shape == places.offsets.shape == self.shape:
                ends = (
                    origins[0].region.bytes,
                    origins[0].offsets.ravel(),
                    places.region.for_writing(),
                    np.ascontiguousarray(places.offsets),
                )
                if copy_across(*ends, size):
                    self.machine.changed()
                return
        self.store(to, self.load(source, np.dtype(np.uint32), size // 4, where=where))

    def present(self, span: Span) -> np.ndarray:
        """The active lanes that have a place in `span`, in the full shape."""
        return self.active & (span.offsets != ABSENT)

    # Asynchronous groups

    def commit(self) -> None:
        queue = self.step.effects.commits
        assert queue is not None
        if self.batch.backlog:
            self.batch.backlog.commit(self, queue)
        if self.observer:
            self.observer.commit(self, queue)

    def wait(self, pending: int, reads_only: bool = False) -> Wait | None:
        """All but the latest `pending` committed groups are complete. Only a wait for wgmma can block."""
        queue, backlog = self.step.effects.waits, self.batch.backlog
        assert queue is not None

        def complete(lanes: Lanes) -> None:
            if backlog:
                backlog.wait(lanes, queue, pending, reads_only)
            if lanes.observer:
                lanes.observer.wait(lanes, queue, pending, reads_only)

        if backlog and queue == "wgmma":
            return backlog.await_warpgroup(self, pending, complete)
        complete(self)
        return None


def _stacked(values: Sequence[np.ndarray] | np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(values, np.ndarray) and values.shape[1:] == shape:
        return np.ascontiguousarray(values)
    words = np.empty((len(values), *shape), values[0].dtype)
    for row, value in zip(words, values, strict=True):
        row[...] = value
    return words
