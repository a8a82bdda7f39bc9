"""Order through mbarriers: what arrivals and copies give to a phase, and waiters get from it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.check.report import Finding, Incomplete, Log
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import CTA
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .clocks import Agent, runs
from .knowledge import Knowledge
from .ordering import Ordering

MAX_MBARRIERS = 256  # in one CTA
WARPGROUP_SIZE = 128


class MbarrierPhases(Observer):
    def __init__(self, ordering: Ordering, log: Log) -> None:
        self.ordering, self.clocks, self.log = ordering, ordering.clocks, log
        self._columns: dict[int, int] = {}  # by offset in a cluster's shared memory
        self._inits: dict[Batch, dict[int, tuple[int, int, Step]]] = {}  # by offset: the thread, time and step
        self._waits: dict[Batch, dict[int, Array]] = {}  # by column: each thread's time and step at its latest wait

    def start(self, batch: Batch) -> None:
        self._inits[batch], self._waits[batch] = {}, {}

    def finish(self, batch: Batch) -> None:
        del self._inits[batch], self._waits[batch]

    def columns(self, batch: Batch, offsets: Array) -> Array:
        """The clocks' column for the mbarrier at each offset."""
        unique, which = np.unique(offsets % (batch.shared_stride * batch.cluster_size), return_inverse=True)
        found = [self._columns.setdefault(offset, len(self._columns)) for offset in unique.tolist()]
        span = self.clocks.columns(Agent.MBARRIER)
        if len(self._columns) > span.stop - span.start:
            raise Incomplete(f"a CTA uses more than {MAX_MBARRIERS} mbarriers")
        return (span.start + np.array(found, np.int32))[which].reshape(offsets.shape)

    def mbarrier(self, lanes: Lanes, offsets: Array, event: str, detail: Any = None) -> None:
        knowledge, now = self.ordering.batches[lanes.batch], self.ordering.now
        present = lanes.active & (offsets != ABSENT)
        threads, places = lanes.threads[present], offsets[present]
        if not threads.size:
            return
        if event == "init":
            self._check_idle(lanes, knowledge, threads, places)
            inits = ((thread, now, lanes.step) for thread in threads.tolist())
            self._inits[lanes.batch].update(zip(places.tolist(), inits, strict=True))
            knowledge.holding([(part, at) for at in places.tolist() for part in ("open", "done")], take=True)
            return
        firsts, run = runs(places)
        unique, group = np.unique(places[firsts], return_inverse=True)
        groups = group[run]
        self._check_initialised(lanes, knowledge, threads, unique, groups)
        if event == "passed":
            columns, waits = self.columns(lanes.batch, unique), self._waits[lanes.batch]
            for column in set(columns.tolist()):
                latest = waits.setdefault(column, np.zeros((knowledge.count, 2), np.int32))
                latest[threads[columns[groups] == column]] = now, lanes.step.pc
            done = knowledge.holding(_keys("done", unique))[groups]
            if not lanes.step.effects.acquires:
                knowledge.observed[CTA][threads] = self.clocks.join(knowledge.observed[CTA][threads], done)
            else:
                knowledge.learn(threads, done)
            return
        self._arrive(lanes, knowledge, threads, unique, groups)
        completed = np.unique(offsets[detail])
        if completed.size:
            rows = self.clocks.copies(knowledge.holding(_keys("open", completed), take=True))
            rows[np.arange(len(rows)), self.columns(lanes.batch, completed)] = now
            knowledge.deposit(_keys("done", completed), self.clocks.add(rows))

    def _arrive(self, lanes: Lanes, knowledge: Knowledge, threads: Array, barriers: Array, groups: Array) -> None:
        effects, count = lanes.step.effects, barriers.size
        if effects.arrives == "cp.async":
            if Agent.COPY not in self.clocks.agents:
                return
            rows = self.clocks.copies(np.zeros(count, np.int32))
            rows[groups, knowledge.column(Agent.COPY, threads)] = knowledge.issued["cp.async"][threads]
            given = self.clocks.add(rows)
        elif not effects.arrives:
            return
        elif not effects.releases:
            given = knowledge.published_at_fence(effects.scope, threads, groups, count)
        else:
            given = knowledge.published(threads, groups, count, self.ordering.now)
        if Agent.WGMMA in self.clocks.agents and effects.arrives == "thread":
            given = self._for_whole_warpgroups(knowledge, threads, groups, given)
        knowledge.deposit(_keys("open", barriers), given)

    def _for_whole_warpgroups(self, knowledge: Knowledge, threads: Array, groups: Array, given: Array) -> Array:
        """One thread's arrival vouches for the wgmma of its whole warpgroup: CUTLASS's pipelines release buffers so."""
        rows = self.clocks.copies(given)
        first = knowledge.column(Agent.WGMMA, threads - threads % knowledge.per_cta % WARPGROUP_SIZE)
        for warp in range(4):
            np.maximum.at(rows, (groups, first + warp), knowledge.own[Agent.WGMMA, threads])
        return self.clocks.add(rows)

    def _check_initialised(
        self, lanes: Lanes, knowledge: Knowledge, threads: Array, barriers: Array, groups: Array
    ) -> None:
        inits = [self._inits[lanes.batch].get(offset) for offset in barriers.tolist()]
        makers, times = (np.array([init[i] if init else 0 for init in inits])[groups] for i in (0, 1))
        early = np.flatnonzero(~knowledge.knows(threads, makers, times))
        if not early.size or not (init := inits[groups[early[0]]]):
            return
        users = (init[2], init[0]), (lanes.step, threads[early[0]])
        self._report(
            lanes.batch, barriers[groups[early[0]]], "may be used before it is initialised", *users, early.size
        )

    def _check_idle(self, lanes: Lanes, knowledge: Knowledge, threads: Array, places: Array) -> None:
        """An mbarrier may be invalidated or initialised again only once nobody can be waiting on it."""
        columns = self.columns(lanes.batch, places)
        for column in set(columns.tolist()) & self._waits[lanes.batch].keys():
            makers = threads[columns == column, None]
            others = makers - makers % knowledge.per_cta + np.arange(knowledge.per_cta)
            times, pcs = np.moveaxis(self._waits[lanes.batch][column][others], -1, 0)
            # One lane speaks for its warp, as in libcu++'s pipelines: a wait only reads.
            by_warp = times.reshape(len(makers), -1, WARP_SIZE).max(2).repeat(WARP_SIZE, 1)
            known = knowledge.knows(makers, others, by_warp).reshape(len(makers), -1, WARP_SIZE).any(2)
            late = np.argwhere(~known.repeat(WARP_SIZE, 1) & (times > 0))
            if len(late):
                at = tuple(late[0])
                users = (lanes.machine.program.steps[pcs[at]], others[at]), (lanes.step, makers[at[0], 0])
                place = places[columns == column][at[0]]
                self._report(lanes.batch, place, "is reset while a thread may still wait on it", *users, len(late))

    def _report(
        self, batch: Batch, offset: int, what: str, a: tuple[Step, int], b: tuple[Step, int], count: int
    ) -> None:
        log = self.log

        def describe() -> Finding:
            first, then = ((step.instruction, batch.thread_at(thread)) for step, thread in (a, b))
            name = batch.name_place(batch.shared, offset % batch.shared_stride)
            fix = "a barrier" if first[1].cta == then[1].cta else "fence.mbarrier_init and a cluster barrier"
            message = f"the mbarrier at {name} {what}{log.at('first at', *first)}{log.at('then at', *then)}"
            return Finding(
                Kind.RACE, f"{message}\n  fix: put {fix} between them", (log.place(*first), log.place(*then))
            )

        log.add((what, log.cause(a[0].instruction)), count, describe)


def _keys(part: str, offsets: Array) -> list[Hashable]:
    return [(part, offset) for offset in offsets.tolist()]
