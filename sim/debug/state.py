"""What the threads of one cluster have written, kept apart from the engine's own registers.

The engine drops a register after its last use, and a lane's registers travel with its group. Here every lane keeps
its latest values, wherever it stands and after it has exited, and it is known which it has never written.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.group import Frame
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import Span
from lanewise.sim.origins.follower import UNDEFINED
from lanewise.sim.origins.marks import CONSTANT, opaque, size_of
from lanewise.sim.program.steps import Routine, Step


@dataclass
class RegisterFile:
    """One call's registers: for each slot that has been written, values and a mask by (rank, warp, lane)."""

    routine: Routine
    slots: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    writers: dict[int, Step] = field(default_factory=dict)  # the latest
    marks: dict[int, np.ndarray] = field(default_factory=dict)  # of the slots that have held data
    shape: tuple[int, ...] = ()

    def marks_of(self, slot: int) -> np.ndarray:
        """By (rank, warp, lane, byte)."""
        written = self.slots[slot][1] if slot in self.slots else np.zeros(self.shape, bool)
        constant = np.zeros(size_of(self.routine.registers[slot].type), np.int64)
        return np.where(written[..., None], self.marks.get(slot, constant), opaque(UNDEFINED))


@dataclass(frozen=True)
class Share:
    """Where the rectangle of some lanes meets the cluster."""

    rows: slice  # of the lanes' arrays
    index: Any  # the same CTAs and warps in the cluster's arrays

    def of(self, values: np.ndarray) -> np.ndarray:
        return values if len(values) == 1 else values[self.rows]


class ClusterState:
    def __init__(self, batch: Batch, first_row: int) -> None:
        self.batch, self.first_row = batch, first_row
        self.shape = (batch.cluster_size, *batch.live.shape[1:])
        self.files: list[RegisterFile] = []
        self.file_of = np.zeros(self.shape, np.int32)  # each thread's innermost call
        self.line_of = np.zeros(self.shape, np.int32)  # the PTX line at which each thread was last seen
        self.shared_written = np.zeros(batch.cluster_size * batch.shared_stride, bool)
        self._numbers: dict[tuple[Routine, tuple[int, ...]], int] = {}

    def thread_number(self, rank: int, warp: int, lane: int) -> int:
        """As `Lanes.threads` counts."""
        return int(np.ravel_multi_index((self.first_row + rank, warp, lane), self.batch.live.shape))

    def share(self, lanes: Lanes) -> Share | None:
        if lanes.batch is not self.batch:
            return None
        size, warps = self.shape[:2]
        if len(lanes.ctas) == self.batch.cta_count and len(lanes.warps) == warps:
            return Share(slice(self.first_row, self.first_row + size), ...)
        low, high = np.searchsorted(lanes.ctas, (self.first_row, self.first_row + size))
        index = np.ix_(lanes.ctas[low:high] - self.first_row, lanes.warps)
        return Share(slice(low, high), index) if high > low else None

    def spread(self, share: Share, mask: np.ndarray | None) -> np.ndarray:
        """A mask of those lanes, over the whole cluster."""
        whole = np.zeros(self.shape, bool)
        whole[share.index] = True if mask is None else share.of(mask)
        return whole

    def file_number(self, frame: Frame) -> int:
        number = self._numbers.setdefault((frame.routine, frame.path), len(self.files))
        if number == len(self.files):
            self.files.append(RegisterFile(frame.routine, shape=self.shape))
        return number

    def enter(self, lanes: Lanes) -> None:
        """A call starts with no register written."""
        if share := self.share(lanes):
            others = ~self.spread(share, lanes.mask)
            for _, written in self.files[self.file_number(lanes.group.frame)].slots.values():
                written &= others

    def arrive(self, lanes: Lanes, here: np.ndarray) -> None:
        self.file_of[here] = self.file_number(lanes.group.frame)
        self.line_of[here] = lanes.step.instruction.line

    def companions(self, rank: int, warp: int, lane: int) -> np.ndarray:
        """The living lanes that were last seen where this one was."""
        lines = self.line_of[rank, warp]
        return (lines == lines[lane]) & self.batch.live[self.first_row + rank, warp]

    def note_registers(self, lanes: Lanes, marks: dict[int, np.ndarray]) -> None:
        share = self.share(lanes) if lanes.step.writes else None
        if share is None:
            return
        file = self.files[self.file_number(lanes.group.frame)]
        mask = None if lanes.mask is None else share.of(lanes.mask)
        for slot in lanes.step.writes:
            new = share.of(lanes.group.registers[slot])
            if slot not in file.slots:
                file.slots[slot] = np.zeros(self.shape, new.dtype), np.zeros(self.shape, bool)
            file.writers[slot] = lanes.step
            values, written = file.slots[slot]
            if mask is None:
                values[share.index], written[share.index] = new, True
            else:
                values[share.index] = np.where(mask, new, values[share.index])
                written[share.index] |= mask
            if slot in marks and slot not in file.marks:
                file.marks[slot] = np.zeros((*self.shape, new.itemsize), np.int64)
            if (held := file.marks.get(slot)) is not None:
                given = share.of(marks.get(slot, CONSTANT))
                held[share.index] = given if mask is None else np.where(mask[..., None], given, held[share.index])

    def note_shared(self, span: Span, size: int) -> None:
        if span.region is self.batch.shared:
            offsets = span.offsets - self.first_row * self.batch.shared_stride
            inside = offsets[(offsets >= 0) & (offsets < self.shared_written.size)]
            self.shared_written[inside[:, None] + np.arange(size)] = True

    def shared(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """One CTA's shared bytes from the region's start, and which of them have been written."""
        region, stride = self.batch.shared, self.batch.shared_stride
        data = region.bytes[(self.first_row + rank) * stride :]
        return data[: region.size], self.shared_written[rank * stride :][: region.size]
