"""Races and asynchronous hazards: accesses to one place that nothing orders."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.check.report import Finding, Log, Note
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Kind, Thread
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Region, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from . import conflicts
from .clocks import Agent
from .history import SITE, History
from .knowledge import active_threads
from .mbarriers import MbarrierPhases
from .memory_model import Site, Strength
from .ordering import Ordering

_NO_VALUES = np.zeros((0, 0), np.uint8)
_SIGNAL_FIX = (
    "if a lock or a flag is meant to order them, fence (or release) to set it and fence (or acquire) to see it"
)
_WAITS = {
    Agent.COPY: "commit the copy and wait for it (cp.async.commit_group, then cp.async.wait_group or wait_all)",
    Agent.WGMMA: "commit the wgmma and wait for it (wgmma.commit_group, then wgmma.wait_group)",
    Agent.BULK_READ: "commit the copy and wait for it (cp.async.bulk.commit_group, then cp.async.bulk.wait_group.read)",
    Agent.BULK: "commit the copy and wait for it (cp.async.bulk.commit_group, then cp.async.bulk.wait_group)",
    Agent.MBARRIER: "wait for the phase of the copy's mbarrier that counts its bytes",
}


class StartAgain(Exception):
    """An allocation is written after its reads went unrecorded."""


@dataclass(frozen=True)
class Touch:
    """One execution of an access."""

    lanes: Lanes
    span: Span
    size: int
    access: Access
    per_warp: bool
    values: Array = field(default_factory=lambda: _NO_VALUES)


class Races(Observer):
    """`written` names the global allocations known to be written. Reads of the others need no record."""

    def __init__(self, ordering: Ordering, phases: MbarrierPhases, log: Log, written: set[int]) -> None:
        self.ordering, self.phases, self.log, self.written = ordering, phases, log, written
        self.model, self.clocks = ordering.model, ordering.clocks
        self.histories: dict[Region, History] = {}
        self.sites: list[Site] = []
        self._numbers: dict[tuple[Step, Access, str], int] = {}
        self._table = np.zeros(0, SITE)
        self._unrecorded: set[int] = set()
        self._unsignalled: list[Touch] = []  # made by a copy that has yet to name its mbarrier

    def finish(self, batch: Batch) -> None:
        """Shared memory ends with its CTA, which must therefore outlive the copies that read it."""
        self.histories.pop(batch.shared, None)
        knowledge, log = self.ordering.batches[batch], self.log
        unfinished = np.flatnonzero(knowledge.issued.get("bulk", 0) > knowledge.own[Agent.BULK_READ])
        if unfinished.size:
            instruction = batch.machine.program.steps[knowledge.issued_by["bulk"][unfinished[0]]].instruction
            thread = batch.thread_at(unfinished[0])
            message = "a CTA may exit while a bulk copy still reads its shared memory"
            message += log.at("copy at", instruction, thread)
            finding = Finding(
                Kind.ASYNC_HAZARD, f"{message}\n  fix: {_WAITS[Agent.BULK_READ]}", (log.place(instruction, thread),)
            )
            log.add(("exit", log.cause(instruction)), unfinished.size, lambda: finding)

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        for span in spans:
            if access.mode in ("read", "update"):
                self._take(Touch(lanes, span, size, access, per_warp))

    def storing(self, lanes: Lanes, span: Span, words: Array, access: Access, per_warp: bool) -> None:
        self._take(Touch(lanes, span, len(words) * words.itemsize, access, per_warp, words))

    def before(self, lanes: Lanes) -> None:
        if queue := lanes.step.effects.issues:
            knowledge, threads = self.ordering.batches[lanes.batch], active_threads(lanes)
            knowledge.issued[queue][threads] += 1
            knowledge.issued_by[queue][threads] = lanes.step.pc

    def mbarrier(self, lanes: Lanes, offsets: Array, event: str, detail: Any = None) -> None:
        touches, self._unsignalled = self._unsignalled, []
        for touch in touches:
            if np.array_equal(touch.lanes.ctas, lanes.ctas):
                named = offsets.max(2, keepdims=True) if touch.per_warp else offsets
                self._record(touch, self.phases.columns(lanes.batch, np.where(named == ABSENT, named.max(), named)))

    def _take(self, touch: Touch) -> None:
        lanes, region = touch.lanes, touch.span.region
        if region.space not in ("global", "shared"):
            return
        if region.space == "global" and region.start not in self.written:
            if touch.access.mode == "read":
                self._unrecorded.add(region.start)
                return
            self.written.add(region.start)
            if region.start in self._unrecorded:
                raise StartAgain
        if touch.access.queue == "mbarrier":
            self._unsignalled.append(touch)
            return
        self._record(touch)
        if self.ordering.signals and lanes.step.effects.is_strong:
            self.ordering.signals.access(
                lanes, self.ordering.batches[lanes.batch], touch.span, touch.access.mode, self.ordering.now
            )

    def _site(self, touch: Touch) -> int:
        key = (touch.lanes.step, touch.access, touch.span.region.space)
        if key not in self._numbers:
            self._numbers[key] = len(self.sites)
            site = self.model.site(*key)
            self.sites.append(site)
            row = (
                site.writes,
                site.strength,
                site.step.effects.scope,
                site.agent,
                site.needs_proxy_fence,
                site.observes,
            )
            self._table = np.append(self._table, np.array(row, SITE))
        return self._numbers[key]

    def _record(self, touch: Touch, columns: Array | None = None) -> None:
        lanes, region, number = touch.lanes, touch.span.region, self._site(touch)
        site, knowledge = self.sites[number], self.ordering.batches[lanes.batch]
        threads, active = lanes.threads, lanes.active
        if touch.per_warp:
            threads, active = threads[..., :1] + active.argmax(2)[..., None], np.asarray(active.any(2, keepdims=True))
        offsets, values = touch.span.offsets, touch.values if columns is None else _NO_VALUES
        shape = (*lanes.shape[:2], offsets.shape[2] if touch.per_warp else WARP_SIZE)
        if offsets.shape != shape:
            if values.size:
                spread = np.broadcast_to(values.reshape(-1, *offsets.shape), (len(values), *shape))
                values = spread.reshape(len(values), -1).copy()
            offsets = np.where(active, offsets, np.full(shape, ABSENT))
        threads = threads.reshape(shape[0] * shape[1], -1)
        if site.agent in (Agent.THREAD, Agent.MBARRIER):
            stamps = np.full((len(threads), 1), self.ordering.now, np.int32)
        else:
            stamps = knowledge.issued[touch.access.queue or ""][threads]
        columns = knowledge.column(site.agent, threads) if columns is None else columns.reshape(len(threads), -1)

        past = self.histories.get(region) or self.histories.setdefault(region, History(region))
        lists = past.prepared(self._table, touch.size, offsets.size)
        order = conflicts.Order(
            knowledge.clock,
            knowledge.own,
            self.clocks.rows,
            self.clocks.starts,
            lanes.batch.clusters,
            knowledge.per_cta,
            knowledge.per_cluster,
        )
        meets_strong = site.strength is not Strength.ATOMIC or self.model.has_narrow_scopes
        offsets = offsets.reshape(len(threads), -1)
        items = conflicts.Items(
            number,
            touch.size,
            meets_strong,
            offsets,
            threads,
            stamps,
            columns.astype(np.int32),
            values.view(np.uint8),
            region.bytes,
        )
        tally = np.zeros((len(self.sites), 2), conflicts.CONFLICT)
        conflicts.record(lists, order, items, tally, np.empty((64, 2), np.int64))
        for other, why in zip(*np.nonzero(tally["count"]), strict=True):
            found = tally[other, why]
            thread = np.broadcast_to(threads, offsets.shape).flat[found["item"]]
            self._report(lanes, region, self.sites[other], site, thread, found, why == conflicts.UNFENCED)

    def _report(
        self, lanes: Lanes, region: Region, earlier: Site, later: Site, index: int, found: Array, unfenced: bool
    ) -> None:
        log, batch = self.log, lanes.batch
        one, two = earlier.step.instruction, later.step.instruction
        if unfenced and earlier.agent is Agent.COPY:
            if "proxy" not in log.notes:
                message = f"a {later.noun} follows a cp.async with no fence.proxy.async. Triton relies on this, and the"
                message += f" ISA does not promise it{log.at('cp.async at', one)}{log.at('read at', two)}"
                log.notes["proxy"] = Note("proxy-fence", message, log.place(two))
            return

        def describe() -> Finding:
            other = Batch(lanes.machine, 0, found["cluster"][None]).thread_at(int(found["thread"]))
            thread, offset = batch.thread_at(index), int(found["offset"])
            name = batch.name_place(region, offset % batch.shared_stride if region.space == "shared" else offset)
            is_async = unfenced or earlier.agent is not Agent.THREAD or later.agent is not Agent.THREAD
            kind = Kind.ASYNC_HAZARD if is_async else Kind.RACE
            headline, fix = _explain(earlier, later, other, thread, region.space, unfenced)
            if (
                kind is Kind.RACE
                and log.cause(one) == log.cause(two)
                and earlier.writes != later.writes
                and not (earlier.strength or later.strength)
            ):
                fix += ". If several threads update this one element, use an atomic instead"
            if kind is Kind.RACE and self.model.waits_on_memory:
                fix = f"{_SIGNAL_FIX}. Otherwise, {fix}"
            message = (
                f"{headline.format(name)}{log.at(f'{earlier.noun} at', one, other)}"
                f"{log.at(f'{later.noun} at', two, thread)}\n  fix: {fix}"
            )
            return Finding(kind, message, (log.place(one, other), log.place(two, thread)))

        key = ("race", frozenset((log.cause(one), log.cause(two))), region.name)
        log.add(key, int(found["count"]), describe, int(found["distance"]))


def _explain(earlier: Site, later: Site, a: Thread, b: Thread, space: str, unfenced: bool) -> tuple[str, str]:
    """The first line of a finding, with a gap for the address, and what would order the two accesses."""
    if unfenced:
        return (
            f"the {later.noun} of {{}} is in the async proxy, and no proxy fence lets it see an earlier write",
            "put fence.proxy.async after the write, before the barrier that leads to the read",
        )
    if earlier.agent is not Agent.THREAD:
        then = (
            ""
            if a == b or earlier.agent is Agent.MBARRIER
            else ", before the barrier or arrival that lets the other thread on"
        )
        return f"the {later.noun} of {{}} does not wait for the {earlier.noun} before it", _WAITS[earlier.agent] + then
    if a.cta != b.cta:
        who = "CTAs"
        fix = "put a cluster barrier between them" if space == "shared" else (
            "give each CTA its own elements, use atomics, or signal with a release and an acquire (or fences)"
        )  # fmt: skip
        if min(earlier.strength, later.strength) is Strength.ATOMIC:
            fix = "widen the scope of both to one that holds both CTAs"
    elif a.warp != b.warp:
        who, fix = "warps", "put a barrier (__syncthreads, bar.sync) between them"
    else:
        who, fix = (
            "lanes",
            "put a warp barrier (__syncwarp, bar.warp.sync) between them, or a CTA barrier if other warps join in",
        )
    if earlier.step is later.step and a.cta == b.cta:
        fix = "give each thread its own element, or use an atomic; in a loop, put a barrier between the rounds"
    both = f"two {later.noun}s" if earlier.noun == later.noun else f"the {earlier.noun} and the {later.noun}"
    return f"{both} of {{}} by different {who} are not ordered", fix
