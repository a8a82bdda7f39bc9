"""Distributed shared memory exists only while its CTA runs."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access
from lanewise.specs.architectures import WARP_SIZE

from .races.clocks import Agent
from .races.ordering import Ordering
from .report import Log


class Remote(Observer):
    def __init__(self, ordering: Ordering, log: Log) -> None:
        self.ordering, self.log = ordering, log
        # [data or mbarrier, time or step, CTA, thread of its cluster] of the latest accesses from outside.
        self._latest: dict[Batch, Array] = {}
        self._early: dict[
            Batch, dict[int, tuple[int, int]]
        ] = {}  # by step: a CTA that may not run yet, and its visitor

    def start(self, batch: Batch) -> None:
        self._early[batch] = {}

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        batch, knowledge = lanes.batch, self.ordering.batches[lanes.batch]
        for span in spans:
            if span.region is not batch.shared or access.space in ("shared", "shared::cta"):
                continue
            offsets = span.offsets.max(2, keepdims=True) if per_warp else span.offsets
            owners = offsets // batch.shared_stride
            visits = lanes.active & (offsets != ABSENT) & (owners != lanes.ctas[:, None, None])
            if not visits.any():
                continue
            owners, threads = np.broadcast_to(owners, visits.shape)[visits], lanes.threads[visits]
            self._check_started(lanes, owners, threads)
            if any(other.queue for other in lanes.step.effects.accesses):
                continue  # `PhaseRules` sees to it that a copy is waited for
            if batch not in self._latest:
                self._latest[batch] = np.zeros((2, 2, batch.cta_count, knowledge.per_cluster), np.int32)
            latest, at = self._latest[batch][int(access.mode == "sync")], (owners, threads % knowledge.per_cluster)
            latest[0][at], latest[1][at] = self.ordering.now, lanes.step.pc

    def _check_started(self, lanes: Lanes, owners: Array, threads: Array) -> None:
        batch, knowledge = lanes.batch, self.ordering.batches[lanes.batch]
        clocks, which = np.unique(knowledge.awareness(threads), return_inverse=True)
        reached = self.ordering.clocks.progress(clocks).reshape(clocks.size, batch.cluster_size, -1).max(2)
        for early in np.flatnonzero(reached[which, owners % batch.cluster_size] == 0)[:1]:
            self._early[batch].setdefault(lanes.step.pc, (owners[early], threads[early]))

    def finish(self, batch: Batch) -> None:
        barrier = self.log.language.cluster_barrier
        for pc, (cta, visitor) in self._early.pop(batch).items():
            what = "may not have started when another CTA uses its shared memory"
            if not self.log.mentions(batch.machine.program.steps[pc].instruction):
                self._report(batch, cta, what, f"put {barrier} before the first access", pc, visitor, 1)
        if batch not in self._latest:
            return
        knowledge, clocks = self.ordering.batches[batch], self.ordering.clocks
        at_exit = knowledge.at_exit()
        known = clocks.rows[at_exit, clocks.columns(Agent.THREAD)], clocks.progress(at_exit).repeat(WARP_SIZE, 1)
        for (times, pcs), reached in zip(self._latest.pop(batch), known, strict=True):
            if len(late := np.argwhere(times > reached)):
                cta, visitor = late[0]
                what, fix = (
                    "may exit before another CTA has used its shared memory",
                    f"put {barrier} before the kernel ends",
                )
                thread = cta // batch.cluster_size * knowledge.per_cluster + visitor
                self._report(batch, cta, what, fix, pcs[cta, visitor], thread, len(late))

    def _report(self, batch: Batch, cta: int, what: str, fix: str, pc: int, visitor: int, count: int) -> None:
        part = "access at", batch.machine.program.steps[pc].instruction, batch.thread_at(visitor)
        fix = self.log.language.unless_automatic(fix)
        self.log.fault(Kind.RACE, f"CTA {batch.thread(cta, 0, 0).cta} {what}", fix, part, count=count)
