"""The hazards of tensor memory: uses of one cell that nothing orders, and columns that are never freed.

Every use is asynchronous. A load or a store is over at its warp's wait, and an mma or a copy when a commit's phase is.
Cells are followed in bands of 16 lanes, each of which names the latest write to it and the reads since.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx import flow
from lanewise.sim.check.dependence import Dependence
from lanewise.sim.check.report import Log
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.observer import Observer
from lanewise.sim.engine.tensor_memory import CellSpan, Use, name_cell
from lanewise.sim.instructions.tcgen05.issue import ctas_of
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.tensor_memory import BAND, CELLS, LANES

from .clocks import Agent
from .knowledge import Knowledge, active_threads
from .ordering import Ordering

NEVER = np.iinfo(np.int32).max
# `over` is the time that a warp's operation was waited for. `number` counts a thread's queued ones, and is else 0.
OPERATION = np.dtype([(name, np.int32) for name in ("pc", "thread", "time", "over", "number")])


class CellHistory:
    """For one batch. Operation 0 is none."""

    def __init__(self, batch: Batch) -> None:
        bands = partial(np.zeros, batch.cta_count * CELLS // BAND, np.int32)
        self.operations, self.count = np.zeros(64, OPERATION), 1
        self.writes = bands()
        self.reads: dict[int, Array] = defaultdict(bands)  # by warpgroup, or by issuing thread and then negative
        self.unwaited = {"read": np.zeros(0, np.int32), "write": np.zeros(0, np.int32)}
        self.freeing: dict[int, CellSpan] = {}  # by CTA: what it has freed for its pair, while it waits for the other

    def add(self, count: int) -> Array:
        if self.count + count > len(self.operations):
            self.operations = np.concatenate([self.operations, np.zeros(self.count + count, OPERATION)])
        self.count += count
        return np.arange(self.count - count, self.count, dtype=np.int32)

    def overwrite(self, bands: Array, numbers: Array | int) -> None:
        self.writes[bands] = numbers
        for reads in self.reads.values():
            reads[bands] = 0


def _bands(cells: CellSpan) -> Array:
    return cells.starts[:, None] // BAND + cells.pattern.bands


def _consumers(dependence: Dependence) -> dict[Step, list[int]]:
    """The steps that need the results of some loads, which are then over as if they had been waited for."""

    def users(step: Step) -> Iterator[Step]:
        for slot in step.writes if step.effects.uses_tensor_memory or step.effects.moves else ():
            yield from (user for user, _ in dependence.users.get((step.routine, slot), ()))

    found: dict[Step, list[int]] = {}
    for load in (step for step in dependence.program.steps if step.effects.uses_tensor_memory):
        for step in flow.reachable(users(load), users):
            if not step.effects.moves:
                found.setdefault(step, []).append(load.pc)
    return found


class TensorHazards(Observer):
    """Libraries rely on a thread's mma and copies running in order, and leave out the fences, so neither is a fault."""

    def __init__(self, ordering: Ordering, log: Log) -> None:
        self.ordering, self.log = ordering, log
        self.histories: dict[Batch, CellHistory] = {}
        self._consumers = _consumers(ordering.model.dependence)

    @staticmethod
    def is_needed(steps: list[Step]) -> bool:
        return any(step.effects.uses_tensor_memory for step in steps)

    def start(self, batch: Batch) -> None:
        self.histories[batch] = CellHistory(batch)

    def before(self, lanes: Lanes) -> None:
        mode = lanes.step.effects.settles or ("read" if lanes.step in self._consumers else None)
        history = self.histories[lanes.batch]
        if mode and (unwaited := history.unwaited[mode]).size:
            firsts = lanes.threads[..., 0][lanes.active.any(2)]
            is_over = np.isin(history.operations["thread"][unwaited], firsts)
            if not lanes.step.effects.settles:
                is_over &= np.isin(history.operations["pc"][unwaited], self._consumers[lanes.step])
            history.operations["over"][unwaited[is_over]] = self.ordering.now
            history.unwaited[mode] = unwaited[~is_over]

    def after(self, lanes: Lanes) -> None:
        """The odd CTA of a pair gets its columns from the even one. CUTLASS hands over an mbarrier's init that way."""
        if lanes.step.effects.columns == "allocate" and ctas_of(lanes.step.op) == 2:
            knowledge, threads = self.ordering.batches[lanes.batch], active_threads(lanes)
            threads = threads[threads // knowledge.per_cta % 2 == 1]
            knowledge.learn(threads, knowledge.holding([("pair", cta - 1) for cta in threads // knowledge.per_cta]))

    def cells(self, lanes: Lanes, cells: CellSpan, use: Use) -> None:
        history, knowledge = self.histories[lanes.batch], self.ordering.batches[lanes.batch]
        bands, threads = _bands(cells), cells.threads
        if use == "allocate":
            warp, one = threads[0] + np.arange(WARP_SIZE), np.zeros(WARP_SIZE, np.int64)
            knowledge.deposit(
                [("pair", warp[0] // knowledge.per_cta)], knowledge.published(warp, one, 1, self.ordering.now)
            )
            history.overwrite(bands, 0)
            return
        self._check_all(lanes, threads, bands, use)
        if use == "free":
            if ctas_of(lanes.step.op) == 2:
                self._free_for_pair(lanes, cells, int(threads[0]) // knowledge.per_cta)
            return
        numbers, is_queued = history.add(len(threads)), lanes.step.effects.is_asynchronous
        new = history.operations[numbers[0] : numbers[-1] + 1]
        new["pc"], new["thread"], new["time"], new["over"] = lanes.step.pc, threads, self.ordering.now, NEVER
        if is_queued:
            new["number"] = knowledge.issued["tcgen05"][threads]
        else:
            history.unwaited[use] = np.concatenate([history.unwaited[use], numbers])
        if use == "write":
            history.overwrite(bands, numbers[:, None])
        elif (cells.role, is_queued) != ("d", True):  # which is about to be written
            readers = ~(threads % knowledge.per_cluster) if is_queued else threads % knowledge.per_cta // LANES
            for reader in set(readers.tolist()):
                history.reads[reader][bands[readers == reader]] = numbers[readers == reader, None]

    def _free_for_pair(self, lanes: Lanes, cells: CellSpan, cta: int) -> None:
        """The ISA wants each warp to come after the uses in both CTAs."""
        freeing = self.histories[lanes.batch].freeing
        if other := freeing.pop(cta ^ 1, None):
            self._check_all(lanes, other.threads, _bands(cells), "free")
            self._check_all(lanes, cells.threads, _bands(other), "free")
        else:
            freeing[cta] = cells

    def _check_all(self, lanes: Lanes, threads: Array, bands: Array, use: Use) -> None:
        history = self.histories[lanes.batch]
        for earlier in (history.writes, *(history.reads.values() if use != "read" else ())):
            self._check(lanes, history, threads, bands, earlier[bands], use)

    def _check(self, lanes: Lanes, history: CellHistory, threads: Array, bands: Array, found: Array, use: Use) -> None:
        is_new = found != 0
        is_new[:, 1:] &= found[:, 1:] != found[:, :-1]
        if not is_new.any():
            return
        rows, places = np.nonzero(is_new)
        _, firsts = np.unique(rows.astype(np.int64) << 32 | found[rows, places], return_index=True)
        rows, places = rows[firsts], places[firsts]
        earlier = history.operations[found[rows, places]]
        wrong = np.flatnonzero(~self._follows(lanes, threads[rows], earlier))
        for pc in np.unique(earlier["pc"][wrong]):
            alike = wrong[earlier["pc"][wrong] == pc]
            row, place = rows[alike[0]], places[alike[0]]
            self._report(lanes, earlier[alike[0]], int(threads[row]), bands[row, place] * BAND, use, alike.size)

    def _follows(self, lanes: Lanes, threads: Array, earlier: Array) -> Array:
        """A warp executes its loads and stores together, so it knows what any of its lanes does."""
        knowledge, clocks = self.ordering.batches[lanes.batch], self.ordering.clocks
        is_queued = lanes.step.effects.is_asynchronous
        if is_queued:
            known = knowledge.awareness(threads)
        else:
            firsts, which = np.unique(threads, return_inverse=True)
            members = (firsts[:, None] + np.arange(WARP_SIZE)).reshape(-1)
            groups = np.arange(members.size) // WARP_SIZE
            known = clocks.join_groups(groups, knowledge.awareness(members), firsts.size)[which]
        other = earlier["thread"]
        reached = clocks.progress(known)[np.arange(len(other)), other % knowledge.per_cluster // WARP_SIZE]
        is_near = other // WARP_SIZE == threads // WARP_SIZE
        is_apart = (earlier["number"] > 0) & (other != threads)  # a queue is one lane's
        reached = np.where(is_near & ~is_apart, self.ordering.now, reached)
        if not earlier["number"].any():
            return reached >= earlier["over"]
        is_complete = clocks.rows[known, knowledge.column(Agent.TCGEN05, other)] >= earlier["number"]
        is_ahead = is_queued & (reached >= earlier["time"]) & (earlier["time"] < self.ordering.now)
        return np.where(earlier["number"] > 0, is_complete | is_ahead, reached >= earlier["over"])

    def _report(self, lanes: Lanes, earlier: np.void, thread: int, cell: int, use: Use, count: int) -> None:
        batch, log = lanes.batch, self.log
        first, then = batch.machine.program.steps[earlier["pc"]], lanes.step
        if use == "free" and cell // CELLS != thread // batch.live[0].size:
            # In ptxas's code each CTA frees only its own, and Triton relies on that.
            text = "columns are freed while the other CTA of the pair may use its own, which the ISA leaves undefined"
            log.note("undefined", f"{text}: put {log.language.cluster_barrier} first", then.instruction)
            return
        names = _name(first), _name(then)
        verb = {"read": "reads", "write": "overwrites", "free": "frees"}[use]
        headline = f"{names[1]} {verb} {name_cell(cell)} while the {names[0]} before it may still be running"
        wait = f"tcgen05.wait::{'ld' if first.writes else 'st'}"
        is_far = batch.thread_at(earlier["thread"]).cta != batch.thread_at(thread).cta
        if earlier["time"] == self.ordering.now and earlier["thread"] == thread:
            headline = f"{names[1]} overwrites its own operand in {name_cell(cell)}"
            fix = "give D columns of its own"
        elif earlier["number"] and then.effects.is_asynchronous and earlier["thread"] != thread:
            fix = f"let one thread issue both, as elect.sync picks; or put {log.language.barrier} between them"
        elif earlier["number"]:
            fix = committing(self.ordering.batches[batch], int(earlier["thread"]), int(earlier["number"]), first)
        elif earlier["over"] == NEVER:
            fix = f"put {wait} after the {names[0]}"
            if earlier["thread"] // WARP_SIZE != thread // WARP_SIZE:
                fix += ", before the barrier or arrival that lets the other warp on"
        else:
            barrier = log.language.cluster_barrier if is_far else log.language.barrier
            fix = f"put {barrier}, or an arrival and a wait, after the {wait} of the other warp"
        parts = (
            (f"{names[0]} at", first.instruction, batch.thread_at(earlier["thread"])),
            (f"{names[1]} at", then.instruction, batch.thread_at(thread)),
        )
        key = fix, log.cause(first.instruction)
        log.fault(Kind.ASYNC_HAZARD, headline, log.language.unless_automatic(fix), *parts, count=count, key=key)

    def finish(self, batch: Batch) -> None:
        del self.histories[batch]
        fix = self.log.language.unless_automatic("free them with tcgen05.dealloc on every path to the end")
        for columns in (columns for held in batch.tensor.allocations for columns in held.values()):
            part = "allocated at", batch.machine.program.steps[columns.pc].instruction, batch.thread_at(columns.thread)
            headline = f"a CTA exits with {columns.count} columns of tensor memory that it has never freed"
            self.log.fault(Kind.INVALID_OPERAND, headline, fix, part)


def _name(step: Step) -> str:
    return f"tcgen05.{step.op.modifiers[0]}"


def committing(knowledge: Knowledge, thread: int, number: int, step: Step) -> str:
    """The cure for getting ahead of a thread's mma or copy."""
    name = _name(step)
    if knowledge.committed("tcgen05", thread) < number:
        return (
            f"let the thread that issued the {name} follow it with tcgen05.commit, and wait for that mbarrier's phase"
        )
    return f"first wait for the phase of the mbarrier that the {name} is committed to; check which, and its parity"
