"""Distributed shared memory exists only while its CTA runs."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access

from .races.clocks import Agent
from .races.ordering import Ordering
from .report import Finding, Log


class Remote(Observer):
    def __init__(self, ordering: Ordering, log: Log) -> None:
        self.ordering, self.log = ordering, log
        self._latest: dict[Batch, Array] = {}  # [time or step, CTA, thread of its cluster] of accesses from outside

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        batch = lanes.batch
        for span in spans:
            if (
                span.region is not batch.shared
                or access.queue
                or access.mode == "sync"
                or access.space in ("shared", "shared::cta")
            ):
                continue
            knowledge, owners = self.ordering.batches[batch], span.offsets // batch.shared_stride
            visits = lanes.present(span) & (owners != lanes.ctas[:, None, None])
            if batch not in self._latest:
                self._latest[batch] = np.zeros((2, batch.cta_count, knowledge.per_cluster), np.int32)
            at = np.broadcast_to(owners, visits.shape)[visits], lanes.threads[visits] % knowledge.per_cluster
            self._latest[batch][0][at], self._latest[batch][1][at] = self.ordering.now, lanes.step.pc

    def finish(self, batch: Batch) -> None:
        if batch not in self._latest:
            return
        (times, pcs), knowledge, clocks = self._latest.pop(batch), self.ordering.batches[batch], self.ordering.clocks
        at_exit = clocks.join_groups(np.arange(knowledge.count) // knowledge.per_cta, knowledge.clock, batch.cta_count)
        late = np.argwhere(times > clocks.rows[at_exit, clocks.columns(Agent.THREAD)])
        if len(late):
            cta, visitor = late[0]
            instruction = batch.machine.program.steps[pcs[cta, visitor]].instruction
            thread = batch.thread_at(cta // batch.cluster_size * knowledge.per_cluster + visitor)
            message = (
                f"CTA {batch.thread(cta, 0, 0).cta} may exit before another CTA has used its shared memory"
                f"{self.log.at('access at', instruction, thread)}\n  fix: put a cluster barrier before the kernel ends"
            )
            finding = Finding(Kind.RACE, message, (self.log.place(instruction, thread),))
            self.log.add(("remote", self.log.cause(instruction)), len(late), lambda: finding)
