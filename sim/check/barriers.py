"""Counted barriers and the cluster's: each arrival must fall in one round, whatever the schedule."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.ir import Instruction
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Kind, Thread
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.observer import Observer
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .races.knowledge import active_threads
from .races.ordering import Ordering
from .report import Log


@dataclass(frozen=True, slots=True)
class Arrival:
    """Of one warp."""

    step: Step
    warp: int
    time: int
    wanted: int  # threads
    reached: list[int]  # how far it knows each warp of its CTA to have got


class CountedBarriers(Observer):
    """A barrier lets go whichever warps come first, so a round's arrivals must all follow those of the last."""

    def __init__(self, ordering: Ordering, log: Log) -> None:
        self.ordering, self.log = ordering, log
        # By CTA and barrier: the arrivals that wait to be counted, and those of the latest round.
        self._open: dict[Batch, dict[tuple[int, int], list[Arrival]]] = {}
        self._last: dict[Batch, dict[tuple[int, int], list[Arrival]]] = {}

    @staticmethod
    def is_needed(steps: list[Step]) -> bool:
        barriers = [step for step in steps if step.effects.barrier]
        reduces = {bool(step.writes) for step in barriers}
        return len(reduces) > 1 or any(step.operands.get("threads") is not None for step in barriers)

    def start(self, batch: Batch) -> None:
        self._open[batch], self._last[batch] = defaultdict(list), {}

    def finish(self, batch: Batch) -> None:
        for key, arrivals in self._open.pop(batch).items():
            self._check_round(batch, key, arrivals)
        del self._last[batch]

    def _arrivals(self, lanes: Lanes) -> dict[tuple[int, int], list[Arrival]]:
        batch, active, size = lanes.batch, lanes.active, lanes.batch.live[0].size
        rows, columns = np.nonzero(active.any(2))
        at = rows, columns, active.argmax(2)[rows, columns]
        given = lanes.source("threads")
        numbers = np.broadcast_to(lanes.source("a"), lanes.shape)[at]
        wanted = np.broadcast_to(size if given is None else np.where(given == 0, size, given), lanes.shape)[at]
        ctas, warps = lanes.ctas[rows], lanes.warps[columns]
        reached = self.ordering.clocks.progress(self.ordering.batches[batch].awareness(lanes.threads[at]))
        reached = reached.reshape(ctas.size, batch.cluster_size, -1)[np.arange(ctas.size), ctas % batch.cluster_size]
        if (index := lanes.first(False if given is None else given > size)) is not None:
            headline = f"a barrier waits for {lanes.at(given, index)} threads, and the CTA has {size}"
            part = "at", lanes.step.instruction, lanes.thread(index)
            self.log.fault(Kind.INVALID_OPERAND, headline, "give it the number of threads that execute it", part)
        found = defaultdict(list)
        for cta, number, warp, count, known in zip(
            *(a.tolist() for a in (ctas, numbers, warps, wanted, reached)), strict=True
        ):
            found[cta, number].append(Arrival(lanes.step, warp, self.ordering.now, count, known))
        return found

    def cta_sync(self, lanes: Lanes) -> None:
        for key, arrivals in self._arrivals(lanes).items():
            self._check_round(lanes.batch, key, arrivals)

    def arrive(self, lanes: Lanes, barrier: Array | None) -> None:
        for key, arrivals in self._arrivals(lanes).items() if barrier is not None else ():
            self._open[lanes.batch][key] += arrivals

    def release(self, batch: Batch, cta: int, barrier: int, warps: list[int], waiting: Array) -> None:
        arrived = self._open[batch].pop((cta, barrier), [])
        self._open[batch][cta, barrier] = [arrival for arrival in arrived if arrival.warp not in warps]
        arrivals = [arrival for arrival in arrived if arrival.warp in warps]
        if len(set(warps)) < len(warps):
            twice = [arrival for arrival in arrivals if warps.count(arrival.warp) > 1]
            fix = "let it wait for the round to end, on another barrier, before it arrives again"
            self._report(
                batch, (cta, barrier), Kind.RACE, "gets two arrivals from one warp in one round", fix, *twice[:2]
            )
        self._check_round(batch, (cta, barrier), arrivals)

    def _check_round(self, batch: Batch, key: tuple[int, int], arrivals: list[Arrival]) -> None:
        last = {arrival.warp: arrival for arrival in self._last[batch].get(key, ())}.values()
        self._last[batch][key] = arrivals
        checked: list[int] = []
        for arrival in arrivals:
            first = arrivals[0]
            if arrival.wanted != first.wanted:
                what = f"is given counts of {first.wanted} and {arrival.wanted} threads in one round"
                self._report(batch, key, Kind.INVALID_OPERAND, what, "give every warp the same count", first, arrival)
            elif bool(arrival.step.writes) != bool(first.step.writes):
                what, fix = "mixes .red with .sync or .arrive in one round", "let every warp execute the reduction"
                self._report(batch, key, Kind.DIVERGENCE, what, fix, first, arrival)
            if arrival.reached == checked:
                continue
            unknown = [other for other in last if arrival.reached[other.warp] < other.time]
            checked = checked if unknown else arrival.reached
            for other in [other for other in unknown if other.warp != arrival.warp][:1]:
                what = f"counts {other.wanted} threads, and more than those can arrive at once, so any may be let go"
                fix = "give it a count of all the threads that execute it, or give each team a barrier of its own"
                self._report(batch, key, Kind.RACE, what, fix, other, arrival)

    def _report(self, batch: Batch, key: tuple[int, int], kind: Kind, what: str, fix: str, *arrivals: Arrival) -> None:
        cta, number = key
        parts = (("arrival at", a.step.instruction, batch.thread(cta, a.warp, 0)) for a in arrivals)
        self.log.fault(
            kind, f"barrier {number} {what}", self.log.language.unless_automatic(fix), *parts, key=(number, "barrier")
        )


class ClusterBarrier(Observer):
    """Each thread arrives and waits by turns, and a warp as one if the instruction is aligned."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self._arrived: dict[Batch, Array] = {}  # the step of an arrival that awaits its wait, counted from 1

    def start(self, batch: Batch) -> None:
        self._arrived[batch] = np.zeros(batch.live.size, np.int32)

    def finish(self, batch: Batch) -> None:
        del self._arrived[batch]

    def arrive(self, lanes: Lanes, barrier: Array | None) -> None:
        if barrier is None:
            self._turn(lanes, True, "arrives at the cluster's barrier again without a wait", "put a wait between them")

    def cluster_release(self, batch: Batch, clusters: Array) -> None:
        arrived, steps = self._arrived[batch].reshape(-1, WARP_SIZE), batch.machine.program.steps
        complete = np.isin(np.arange(len(arrived)) // (batch.warp_count * batch.cluster_size), clusters)
        apart = complete[:, None] & (arrived != 0) & (arrived != arrived.max(1, keepdims=True))
        for warp, lane in np.argwhere(apart)[:1]:
            ends = [(steps[arrived[warp, at] - 1], warp * WARP_SIZE + at) for at in (lane, arrived[warp].argmax())]
            if any(step.op.aligned for step, _ in ends):
                parts = (("arrival at", step.instruction, batch.thread_at(thread)) for step, thread in ends)
                headline = "lanes of one warp arrive at the cluster's barrier by different instructions"
                self.log.fault(Kind.DIVERGENCE, headline, "drop .aligned, or move it out of the condition", *parts)

    def cluster_wait(self, lanes: Lanes) -> None:
        self._turn(lanes, False, "waits at the cluster's barrier without arriving", "put an arrival before it")

    def _turn(self, lanes: Lanes, arrives: bool, what: str, fix: str) -> None:
        arrived, threads, steps = self._arrived[lanes.batch], active_threads(lanes), lanes.machine.program.steps
        if (wrong := threads[(arrived[threads] != 0) == arrives]).size:
            thread = lanes.batch.thread_at(wrong[0])
            parts: list[tuple[str, Instruction, Thread]] = [("at", lanes.step.instruction, thread)]
            parts[:0] = [("first at", steps[arrived[wrong[0]] - 1].instruction, thread)] if arrives else []
            self.log.fault(Kind.DIVERGENCE, f"a thread {what}", fix, *parts, count=wrong.size)
        arrived[threads] = (lanes.step.pc + 1) * arrives
