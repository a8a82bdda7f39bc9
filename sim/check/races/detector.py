"""Races and asynchronous hazards: accesses to one place that nothing orders."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.check.report import Finding, Log
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Region, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import CLUSTER, CTA, GPU, Access
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from . import conflicts
from .clocks import Agent
from .explanations import ANOTHER_LANE_WAITS, Clash, Side
from .history import SITE, SITE_FACTS, History
from .knowledge import active_threads, over_batch
from .mbarriers import MbarrierPhases
from .memory_model import SAFE, Site, Strength, queue_of
from .ordering import Ordering
from .relevance import Excuses
from .subwords import Subwords

_NO_VALUES, _NO_COLUMNS = np.zeros((0, 0), np.uint8), np.zeros((0, 0), np.int32)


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
    is_increment: bool = False  # it stores what was loaded there, plus something; so equal stores lose one


class Races(Observer):
    """`written` names the global allocations known to be written. Reads of the others need no record.

    Nor do the loads in `excuses`. `has_racy_loads` says whether any finding might go if those were worked out.
    """

    def __init__(
        self, ordering: Ordering, phases: MbarrierPhases, log: Log, written: set[int], excuses: Excuses
    ) -> None:
        self.ordering, self.phases, self.log, self.written, self.excuses = ordering, phases, log, written, excuses
        self.has_racy_loads = False
        self.model, self.clocks = ordering.model, ordering.clocks
        self.histories: dict[Region, History] = {}
        self.sites: list[Site] = []
        self._numbers: dict[tuple[Step, Access, str], int] = {}
        self._table = np.zeros(0, SITE)
        self._unrecorded: set[int] = set()
        self._unsignalled: list[Touch] = []  # made by a copy that has yet to name its mbarrier
        self._terms = {load for loads in self.model.increments.values() for load in loads}
        self._loaded: dict[Batch, dict[Step, tuple[Region, Array]]] = {}  # where those last read, counted from 1
        self._subwords = Subwords(self.model)
        self._keys: dict[Hashable, Hashable] = {}  # the finding of each pair of sites

    def start(self, batch: Batch) -> None:
        self._loaded[batch] = {}

    def finish(self, batch: Batch) -> None:
        """Shared memory ends with its CTA, which must therefore outlive the copies that read it."""
        self.histories.pop(batch.shared, None)
        del self._loaded[batch]
        self._subwords.finish(batch)
        knowledge, log = self.ordering.batches[batch], self.log
        unfinished = np.flatnonzero(knowledge.issued.get("bulk", 0) > knowledge.own[Agent.BULK_READ])
        if unfinished.size:
            first, words = unfinished[0], log.language
            copy = (
                "copy at",
                batch.machine.program.steps[knowledge.issued_by["bulk"][first]].instruction,
                batch.thread_at(first),
            )
            fix = f"wait for the copy ({words.waits['bulk read']}) before the kernel ends"
            if "bulk" in words.commits and knowledge.committed("bulk", first) < knowledge.issued["bulk"][first]:
                fix = f"commit the copy ({words.commits['bulk']}), and {fix}"
            elif waiter := knowledge.waiter_beside("bulk", first):
                fix = ANOTHER_LANE_WAITS.format(log.line(waiter.instruction))
            headline = "a CTA may exit while a bulk copy still reads its shared memory"
            log.fault(Kind.ASYNC_HAZARD, headline, words.unless_automatic(fix), copy, count=unfinished.size)

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        for span in spans if access.mode in ("read", "update") else ():
            if lanes.step in self._terms:
                self._loaded[lanes.batch][lanes.step] = span.region, over_batch(lanes, span.offsets + 1)
            self._take(Touch(lanes, span, size, access, per_warp))

    def storing(self, lanes: Lanes, span: Span, words: Array, access: Access, per_warp: bool) -> None:
        size = len(words) * words.itemsize
        self._take(Touch(lanes, span, size, access, per_warp, words, self._is_increment(lanes, span)))

    def _is_increment(self, lanes: Lanes, span: Span) -> bool:
        # Triton passes all its sums through the same scratch memory, where a place is no one variable.
        is_scratch = span.region.space == "shared" and self.log.language.is_automatic
        for load, is_relayed in self.model.increments.get(lanes.step, {}).items():
            region, loaded = self._loaded[lanes.batch].get(load, (None, _NO_VALUES))
            if region is span.region and not is_scratch:
                places = span.offsets + 1
                is_same = np.isin(places, loaded) if is_relayed else lanes.take(loaded) == places
                if (is_same & (span.offsets != ABSENT)).any():
                    return True
        return False

    def before(self, lanes: Lanes) -> None:
        if queue := lanes.step.effects.issues:
            knowledge, threads = self.ordering.batches[lanes.batch], active_threads(lanes)
            knowledge.issued[queue][threads] += 1
            knowledge.issued_by[queue][threads] = lanes.step.pc
        elif lanes.step in self._subwords.roundings:
            self._subwords.rounding(lanes)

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
        if queue_of(lanes.step, touch.access) == "mbarrier":
            self._unsignalled.append(touch)
            return
        for part in self._parts_that_matter(touch):
            self._record(part)
        if self.ordering.signals and lanes.step.effects.is_strong:
            self.ordering.signals.access(
                lanes, self.ordering.batches[lanes.batch], touch.span, touch.access.mode, self.ordering.now
            )

    def _parts_that_matter(self, touch: Touch) -> list[Touch]:
        lanes, span = touch.lanes, touch.span
        excused = self.excuses.get(self.ordering.now) if touch.access.mode == "read" else None
        spared = [] if excused is None or touch.per_warp else [lanes.take(mask) for mask in excused]
        if lanes.step in self._subwords.steps:
            bytes_spared = self._subwords.spared(lanes, touch.size)
            spared = [
                mask | spared[i * len(spared) // touch.size] if spared else mask for i, mask in enumerate(bytes_spared)
            ]
        if not spared:
            return [touch]
        spared = spared[:1] if all(np.array_equal(mask, spared[0]) for mask in spared[1:]) else spared
        size, absent = touch.size // len(spared), ~lanes.present(span)
        offsets = (np.where(mask | absent, ABSENT, span.offsets + i * size) for i, mask in enumerate(spared))
        return [replace(touch, span=Span(span.region, part), size=size) for part in offsets]

    def _site(self, touch: Touch) -> int:
        key = (touch.lanes.step, touch.access, touch.span.region.space)
        if key not in self._numbers:
            number = self._numbers[key] = len(self.sites)
            self.sites.append(self.model.site(*key))
            if number == len(self._table):
                self._table = np.concatenate([self._table, np.zeros(number + 16, SITE)])
            self._table[number] = *(getattr(self.sites[number], fact) for fact in SITE_FACTS), False
        return self._numbers[key]

    def _meets_strong(self, site: Site, past: History, batch: Batch) -> bool:
        """Whether any strong access that the region has had could race with this site's."""
        wide = GPU if past.region.space == "global" else CLUSTER if batch.cluster_size > 1 else CTA
        if site.strength is not Strength.PLAIN:
            past.strong_kinds.add((site.strength, site.scope, site.writes))
        return any(
            (writes or site.writes) and not (SAFE[strength, site.strength] and min(scope, site.scope) >= wide)
            for strength, scope, writes in past.strong_kinds
        )

    def _record(self, touch: Touch, columns: Array | None = None) -> None:
        lanes, region, number = touch.lanes, touch.span.region, self._site(touch)
        site, knowledge = self.sites[number], self.ordering.batches[lanes.batch]
        threads, active = lanes.threads, lanes.active
        if touch.per_warp:
            threads, active = threads[..., :1] + active.argmax(2)[..., None], np.asarray(active.any(2, keepdims=True))
        offsets, values = touch.span.offsets, touch.values if columns is None and not touch.is_increment else _NO_VALUES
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
            stamps = knowledge.issued[site.queue or ""][threads]
        columns = _NO_COLUMNS if columns is None else columns.reshape(len(threads), -1)

        past = self.histories.get(region) or self.histories.setdefault(region, History(region))
        lists = past.prepared(self._table, offsets, touch.size)
        order = conflicts.Order(
            # Volatile accesses pass by the cache, so code in CUDA's manual puts no fence between a flag and them.
            knowledge.awareness(slice(None)) if site.step.effects.strength == "volatile" else knowledge.clock,
            knowledge.own,
            self.clocks.rows,
            self.clocks.trees.rows,
            self.clocks.trees.levels,
            self.clocks.starts,
            lanes.batch.clusters,
            knowledge.per_cta,
            knowledge.per_cluster,
        )
        offsets = offsets.reshape(len(threads), -1)
        items = conflicts.Items(
            number,
            touch.size,
            self._meets_strong(site, past, lanes.batch),
            offsets,
            threads,
            stamps,
            columns,
            values.view(np.uint8),
            region.bytes,
        )
        tally = np.zeros((len(self.sites), len(conflicts.REASONS)), conflicts.CONFLICT)
        conflicts.record(lists, order, items, tally, np.empty((64, 2), np.int64))
        for other, why in zip(*np.nonzero(tally["count"]), strict=True):
            found = tally[other, why]
            thread = np.broadcast_to(threads, offsets.shape).flat[found["item"]]
            self._report(touch, self.sites[other], site, thread, found, why)

    def _report(self, touch: Touch, earlier: Site, later: Site, index: int, found: Array, why: int) -> None:
        log, batch, region = self.log, touch.lanes.batch, touch.span.region
        one, two, knowledge = earlier.step.instruction, later.step.instruction, self.ordering.batches[batch]
        if why == conflicts.UNFENCED_WRITE or (why == conflicts.UNFENCED_READ and earlier.agent is Agent.COPY):
            self._note_proxies(earlier, later)
            return
        is_replica = earlier is later and later.agent is Agent.THREAD and region.space == "shared"
        if is_replica and log.language.is_automatic and not touch.is_increment:
            text = "threads that hold copies of one element store different bits, as sums taken in other orders can"
            log.note("replicas", f"{text}; which copy is kept is not defined", two)
            return
        is_near = found["cluster"] == batch.clusters[index // knowledge.per_cluster]
        other = int(found["thread"]) + (index - index % knowledge.per_cluster if is_near else 0)
        # CUTLASS waits for its loads to have read a tensor map as it would for stores.
        is_map_of_load = earlier.access.proxy == "tensormap" and earlier.agent is Agent.MBARRIER
        if is_map_of_load and is_near and knowledge.drained_at[other] > found["stamp"]:
            return
        self.has_racy_loads |= any(site.agent is Agent.THREAD and not site.writes for site in (earlier, later))
        pair, rank = (earlier, later, why, int(found["distance"])), int(found["distance"])
        if pair in self._keys:
            log.count(self._keys[pair], int(found["count"]))
            return
        thread = Batch(batch.machine, 0, found["cluster"][None]).thread_at(int(found["thread"]))
        a = Side(earlier, thread, other, int(found["cluster"]))
        b = Side(later, batch.thread_at(index), index, int(batch.clusters[index // knowledge.per_cluster]))
        clash, offset = (
            Clash(self.ordering, log, knowledge, a, b, int(found["stamp"]), region.space),
            int(found["offset"]),
        )
        told = clash.explain(why, touch.is_increment)
        name = batch.name_place(region, offset % batch.shared_stride if region.space == "shared" else offset)
        message = (
            f"{told.headline.format(name)}{log.at(f'{earlier.noun} at', one, a.thread)}"
            f"{log.at(f'{later.noun} at', two, b.thread)}\n  fix: {told.fix}"
        )
        finding = Finding(told.kind, message, (log.place(one, a.thread), log.place(two, b.thread)))
        self._keys[pair] = log.add_pair(finding, (one, two), told.remedy, int(found["count"]), rank)

    def _note_proxies(self, earlier: Site, later: Site) -> None:
        """The ISA asks for a proxy fence here, but the libraries that everyone uses leave it out."""
        log, user = self.log, "Triton relies" if earlier.agent is Agent.COPY else "Libraries rely"
        if ("proxy", user) not in log.notes and not (log.language.is_automatic and later.writes):
            message = f"the {later.noun} follows the {earlier.noun} with no {log.language.proxy_fence}. {user} on this,"
            message += f" and the ISA does not promise it{log.at(f'{earlier.noun} at', earlier.step.instruction)}"
            log.note("proxy-fence", message, later.step.instruction, f"{later.noun} at", ("proxy", user))
