"""Barriers and warp-level instructions that the wrong threads execute."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import LANE, Lanes
from lanewise.sim.engine.memory import Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access
from lanewise.sim.program.steps import Step

from .dependence import Dependence
from .races.ordering import Ordering
from .report import Finding, Log

NONE = -1


def is_aligned(step: Step) -> bool:
    return step.effects.barrier == "aligned"


def is_for_whole_cta(step: Step) -> bool:
    """Whether this is an aligned barrier with no thread count, which every thread must execute."""
    return is_aligned(step) and step.operands.get("threads") is None


class Convergence(Observer):
    def __init__(self, ordering: Ordering, dependence: Dependence, log: Log) -> None:
        self.ordering, self.dependence, self.log = ordering, dependence, log
        self.steps = dependence.program.steps
        # For each thread, the step and time of its latest write while apart from others, and of its latest arrival.
        self._writes: dict[Batch, Array] = {}
        self._arrivals: dict[Batch, Array] = {}
        self._onward: dict[tuple[int, int], bool] = {}

    def finish(self, batch: Batch) -> None:
        self._writes.pop(batch, None)
        self._arrivals.pop(batch, None)

    def _mark(self, marks: dict[Batch, Array], lanes: Lanes) -> None:
        if lanes.batch not in marks:
            marks[lanes.batch] = np.full((*lanes.batch.live.shape, 2), NONE, np.int32)
        marks[lanes.batch].reshape(-1, 2)[lanes.threads[lanes.active]] = lanes.step.pc, self.ordering.now

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        apart = lanes.group.mask is not None or len(lanes.group.warps) < lanes.batch.warp_count
        if apart and access.mode in ("write", "update") and any(span.region.space != "local" for span in spans):
            self._mark(self._writes, lanes)

    def exchange(self, lanes: Lanes, members: Array, source: Array | None) -> None:
        outsiders = members >> LANE & 1 == 0
        if outsiders.any() and (index := lanes.first(outsiders)):
            message = f"the lane is not in its own member mask, {lanes.at(members, index):#010x}"
            place = self.log.place(lanes.step.instruction, lanes.thread(index))
            finding = Finding(Kind.DIVERGENCE, message + lanes.whereabouts(index), (place,))
            count = int((lanes.active & outsiders).sum())
            self.log.add((Kind.DIVERGENCE, self.log.cause(lanes.step.instruction)), count, lambda: finding)

    def arrive(self, lanes: Lanes, barrier: Array | None) -> None:
        if barrier is not None:
            self._mark(self._arrivals, lanes)

    def cta_sync(self, lanes: Lanes) -> None:
        batch = lanes.batch
        if batch in self._writes and is_for_whole_cta(lanes.step):
            gone = (self._writes[batch][lanes.ctas, ..., 0] != NONE) & ~batch.live[lanes.ctas]
            for row in np.flatnonzero(gone.any((1, 2)) & lanes.active.any((1, 2))):
                warp, lane = np.argwhere(lanes.active[row])[0]
                self._check_absent(batch, (lanes.ctas[row], lanes.warps[warp], lane), lanes.step, self.ordering.now)

    def release(self, batch: Batch, cta: int, barrier: int, warps: list[int], waiting: Array) -> None:
        present = np.argwhere(waiting)
        if not len(present):
            return
        pcs, times = self._arrivals[batch][cta, waiting].T
        step, first = self.steps[pcs[0]], (cta, *present[0])
        if batch in self._writes and is_for_whole_cta(step):
            self._check_absent(batch, first, step, times.min())
        for a in np.unique(pcs, return_index=True)[1] if (pcs != pcs[0]).any() else ():
            if is_aligned(self.steps[pcs[a]]):
                bound = is_for_whole_cta(self.steps[pcs[a]]) | (present[:, 0] == present[a, 0])
                for b in np.flatnonzero(bound & (pcs != pcs[a]))[:1]:
                    headline = "threads meet at different barrier instructions, where .aligned demands the same one"
                    self._report(
                        batch, headline, (cta, *present[a]), pcs[a], "other barrier at", (cta, *present[b]), pcs[b]
                    )
                    return

    def _check_absent(self, batch: Batch, waiter: tuple[int, ...], barrier: Step, since: int) -> None:
        """A thread that never comes is excused only if it did nothing after its path left the barrier's."""
        cta = waiter[0]
        pcs, times = np.moveaxis(self._writes[batch][cta], -1, 0)
        gone = ~batch.live[cta] & (pcs != NONE)
        for pc in np.unique(pcs[gone]).tolist():
            if (pc, barrier.pc) not in self._onward:
                self._onward[pc, barrier.pc] = self.dependence.leads_to(self.steps[pc], barrier)
            skipped = gone & (pcs == pc) & ((times > since) | (not self._onward[pc, barrier.pc]))
            if skipped.any():
                headline = "some threads skip a barrier that the whole CTA must execute, and go on working"
                self._report(batch, headline, waiter, barrier.pc, "skipped, on to", (cta, *np.argwhere(skipped)[0]), pc)

    def _report(
        self, batch: Batch, headline: str, a: tuple[int, ...], a_pc: int, label: str, b: tuple[int, ...], b_pc: int
    ) -> None:
        log, one, two = self.log, self.steps[a_pc].instruction, self.steps[b_pc].instruction

        def describe() -> Finding:
            first, second = batch.thread(*a), batch.thread(*b)
            message = f"{headline}{log.at('barrier at', one, first)}{log.at(label, two, second)}"
            fix = "\n  fix: move the barrier out of the condition, so that every thread executes it"
            return Finding(Kind.DIVERGENCE, message + fix, (log.place(one, first), log.place(two, second)))

        log.add((Kind.DIVERGENCE, log.cause(one)), 1, describe)
