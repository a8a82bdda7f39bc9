"""Order through mbarriers: what arrivals and copies give to a phase, and waiters get from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.check.report import Incomplete, Log
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import CLUSTER, CTA, Access
from lanewise.sim.program.steps import Step

from .clocks import Agent
from .knowledge import Knowledge, active_threads
from .memory_model import may_arrive_out_of_scope
from .ordering import Ordering
from .phase_rules import WARPGROUP_SIZE, PhaseRules, Use
from .pools import runs

MAX_MBARRIERS = 256  # in one CTA


class MbarrierPhases(Observer):
    def __init__(self, ordering: Ordering, log: Log) -> None:
        self.ordering, self.clocks, self.log = ordering, ordering.clocks, log
        self._columns: dict[int, int] = {}  # by offset in a cluster's shared memory
        self._rules: dict[Batch, PhaseRules] = {}
        self._heeded_at: dict[Step, list[Step]] = defaultdict(list)
        for wait, steps in ordering.model.peeks.items():
            for step in steps:
                self._heeded_at[step].append(wait)

    def before(self, lanes: Lanes) -> None:
        """A wait orders nothing until something hangs on its result."""
        for wait in self._heeded_at.get(lanes.step, ()):
            knowledge, threads = self.ordering.batches[lanes.batch], active_threads(lanes)
            if (done := knowledge.peeked.get(wait)) is not None and (threads := threads[done[threads] != 0]).size:
                self._acquire(wait, knowledge, threads, done[threads])
                done[threads] = 0

    guard = before

    def finish(self, batch: Batch) -> None:
        if batch in self._rules:
            self._rules.pop(batch).check_exit()

    def storing(self, lanes: Lanes, span: Span, words: Array, access: Access, per_warp: bool) -> None:
        if lanes.batch in self._rules and span.region.space == "shared":
            self._rules[lanes.batch].check_store(lanes, span.offsets, len(words) * words.itemsize)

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
        if event == "passed":
            knowledge.gave_up[:, active_threads(lanes)] = [[now], [lanes.step.pc]]
        if not threads.size:
            return
        if lanes.batch not in self._rules:
            self._rules[lanes.batch] = PhaseRules(knowledge, self.log)
        rules, (firsts, run) = self._rules[lanes.batch], runs(places)
        unique, group = np.unique(places[firsts], return_inverse=True)
        groups = group[run]
        use = Use(lanes.step, now, threads, places, self.columns(lanes.batch, unique)[groups])
        if event == "init":
            rules.reset(use)
            knowledge.holding([(part, at) for at in unique.tolist() for part in ("open", "done")], take=True)
            return
        rules.check_initialised(use)
        rules.share(use)
        if event == "passed":
            if self.ordering.model.is_heeded(lanes.step):
                rules.passed(use)
                done = knowledge.holding(_keys("done", unique))[groups]
                if lanes.step in self.ordering.model.peeks:
                    peeked = knowledge.peeked[lanes.step]
                    peeked[threads] = self.clocks.join(peeked[threads], done)
                else:
                    self._acquire(lanes.step, knowledge, threads, done)
            return
        ends = detail[present]
        rules.counted(use, ends)
        given = self._given(lanes, knowledge, threads, groups, unique.size)
        if lanes.step.effects.arrives == "thread":
            knowledge.arrived[:, threads] = [[now], [lanes.step.pc]]
        if may_arrive_out_of_scope(lanes.step):
            given = self._within_scope(knowledge, use, groups, given)
        knowledge.deposit(_keys("open", unique), given)
        if ends.any():
            ending = use.only(np.flatnonzero(ends)[np.unique(places[ends], return_index=True)[1]])
            gathered = knowledge.holding(_keys("open", ending.places), take=True)
            rules.completed(ending, gathered)
            rows = self.clocks.copies(gathered)
            rows[np.arange(len(rows)), ending.columns] = now
            knowledge.deposit(_keys("done", ending.places), self.clocks.add(rows))

    def _acquire(self, wait: Step, knowledge: Knowledge, threads: Array, done: Array) -> None:
        knowledge.gave_up[0, threads] = 0
        if wait.effects.acquires:
            knowledge.learn(threads, done)
        else:
            knowledge.observed[CTA][threads] = self.clocks.join(knowledge.observed[CTA][threads], done)
            knowledge.glimpsed[:, threads] = [[self.ordering.now], [wait.pc]]

    def _within_scope(self, knowledge: Knowledge, use: Use, groups: Array, given: Array) -> Array:
        """Arrivals from other CTAs hand over only the writes that were fenced for the cluster.

        They still let a buffer be overwritten, which is what CUTLASS uses them for.
        """
        clocks, threads, count = self.clocks, use.threads, given.size
        far = use.places // knowledge.batch.shared_stride != threads // knowledge.per_cta
        if not far.any():
            return given
        published = knowledge.published_at_fence(CLUSTER, threads[far], groups[far], count)
        if not far.all():
            published = clocks.join(published, knowledge.published(threads[~far], groups[~far], count, use.time))
        rows, columns = clocks.copies(given), clocks.columns(Agent.PUBLISHED)
        rows[:, columns] = np.minimum(rows[:, columns], clocks.rows[published, columns])
        return clocks.add(rows)

    def _given(self, lanes: Lanes, knowledge: Knowledge, threads: Array, groups: Array, count: int) -> Array:
        """What each mbarrier's phase learns from these lanes."""
        effects, now = lanes.step.effects, self.ordering.now
        if effects.releases:
            given = knowledge.published(threads, groups, count, now)
            if knowledge.observed:
                given = self.clocks.join(given, knowledge.causes(threads, groups, count, now))
        else:
            given = knowledge.causes(threads, groups, count, now)
        if effects.arrives == "cp.async" and Agent.COPY in self.clocks.agents:
            rows = self.clocks.copies(given)
            rows[groups, knowledge.column(Agent.COPY, threads)] = knowledge.issued["cp.async"][threads]
            return self.clocks.add(rows)
        if effects.arrives == "tcgen05" and Agent.TCGEN05 in self.clocks.agents:
            return self._after_pipeline(knowledge, threads, groups, given)
        if effects.arrives != "thread":
            return given
        if not effects.releases:
            given = self.clocks.join(given, knowledge.published_at_fence(effects.scope, threads, groups, count))
        if Agent.WGMMA in self.clocks.agents:
            given = self._for_whole_warpgroups(knowledge, threads, groups, given)
        return given

    def _after_pipeline(self, knowledge: Knowledge, threads: Array, groups: Array, given: Array) -> Array:
        """A commit stands for the thread's operations, and so for all the writes that those could see."""
        knowledge.commit("tcgen05", threads, 1)
        seen = knowledge.published(threads, groups, given.size, knowledge.own[Agent.FENCED_THREAD, threads])
        rows = self.clocks.copies(self.clocks.join(given, seen))
        rows[groups, knowledge.column(Agent.TCGEN05, threads)] = knowledge.issued["tcgen05"][threads]
        return self.clocks.add(rows)

    def _for_whole_warpgroups(self, knowledge: Knowledge, threads: Array, groups: Array, given: Array) -> Array:
        """One thread's arrival vouches for the wgmma of its whole warpgroup: CUTLASS's pipelines release buffers so."""
        rows = self.clocks.copies(given)
        first = knowledge.column(Agent.WGMMA, threads - threads % knowledge.per_cta % WARPGROUP_SIZE)
        for warp in range(4):
            np.maximum.at(rows, (groups, first + warp), knowledge.own[Agent.WGMMA, threads])
        return self.clocks.add(rows)


def _keys(part: str, offsets: Array) -> list[Hashable]:
    return [(part, offset) for offset in offsets.tolist()]
