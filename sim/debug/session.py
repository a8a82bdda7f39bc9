"""Runs the engine in a thread of its own, which sleeps inside the observer while the user looks around."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.execute import guard_of
from lanewise.sim.engine.group import Group
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.engine.tensor_memory import CellSpan, Use
from lanewise.sim.isa.effects import Access, Control
from lanewise.sim.origins.follower import Follower
from lanewise.sim.origins.inputs import Inputs
from lanewise.sim.plan import Plan
from lanewise.sim.program.steps import Step

from .state import ClusterState


@dataclass(frozen=True)
class Visit:
    """Lanes stand before an instruction. The masks are over the cluster, by (rank, warp, lane)."""

    lanes: Lanes
    step: Step
    present: np.ndarray
    active: np.ndarray  # those that pass its guard


# Whether to stop before a step, given the step that the watched warp last stood at.
Until = Callable[[int, int | None], bool]


class _Closed(BaseException):
    pass


class Session(Observer):
    """Only one of the engine's thread and the caller's runs at any time."""

    shadows = True

    def __init__(self, plan: Plan, cluster: int, rank: int, warp: int) -> None:
        self.plan, self.cluster, self.rank, self.warp = plan, cluster, rank, warp
        self.follower = Follower(Inputs(plan.launch))
        self.machine = plan.machine(self)
        self.state: ClusterState | None = None
        self.arrival: Visit | None = None  # the latest, until its instruction is done
        self.previous: int | None = None
        self.ended = self.closed = False
        self.error: BaseException | None = None
        self._until: Until = lambda pc, previous: True
        self._interrupted, self._running = False, False
        self._turn = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="lanewise debugger", daemon=True)
        self._thread.start()

    # The caller's side

    def go(self, until: Until) -> None:
        """Returns when the engine has stopped or ended. Ctrl-C stops it at the next instruction of any warp."""
        with self._turn:
            try:
                self._until, self._interrupted, self._running = until, False, True
                self._turn.notify_all()
                self._wait_for_pause()
            except KeyboardInterrupt:
                self._interrupted = True
                self._turn.notify_all()
                self._wait_for_pause()
                raise

    def _wait_for_pause(self) -> None:
        while self._running:
            self._turn.wait(0.1)  # on some systems, Ctrl-C is noticed only between waits

    def close(self) -> None:
        with self._turn:
            self.closed = self._interrupted = True
            self._turn.notify_all()
        if self._thread is not threading.current_thread():  # the garbage collector may call this from any thread
            self._thread.join()

    # The engine's side

    def _run(self) -> None:
        try:
            self._wait()
            self.plan.run(self.machine, self._tick)
            self.arrival = None
        except _Closed:
            pass
        except BaseException as error:
            self.error = error
            if self.arrival and self.arrival.lanes.step is not self.arrival.step:  # the lanes had moved on
                self.arrival = None
        with self._turn:
            self.ended, self._running = True, False
            self._turn.notify_all()

    def _wait(self) -> None:
        with self._turn:
            self._turn.wait_for(lambda: self._running or self.closed)
        if self.closed:
            raise _Closed

    def _pause(self) -> None:
        with self._turn:
            self._running = False
            self._turn.notify_all()
        self._wait()

    def _tick(self, finished: int) -> None:
        if self._interrupted and self.state is None:
            self._pause()

    def start(self, batch: Batch) -> None:
        for index in np.flatnonzero(batch.clusters == self.cluster):
            self.state = ClusterState(batch, int(index) * batch.cluster_size)

    def finish(self, batch: Batch) -> None:
        if not self.state or batch is not self.state.batch:
            self.follower.finish(batch)

    def enter(self, group: Group) -> None:
        self.follower.enter(group)
        if self.state:
            self.state.enter(Lanes(group))

    def guard(self, lanes: Lanes) -> None:
        """A warp stops at an instruction that all its lanes skip too. The engine says no more about those."""
        if self.state and (share := self.state.share(lanes)):
            present = self.state.spread(share, lanes.mask)
            active = present & self.state.spread(share, guard_of(lanes.step, lanes.group))
            if present[self.rank, self.warp].any() and not active[self.rank, self.warp].any():
                self._arrive(Visit(lanes, lanes.step, present, active))
                self.arrival = None

    def before(self, lanes: Lanes) -> None:
        self.arrival = None
        if self.state and (share := self.state.share(lanes)):
            active = self.state.spread(share, lanes.mask)
            self._arrive(Visit(lanes, lanes.step, active, active))
        elif self._interrupted:
            self._pause()
        self.follower.before(lanes)

    def _arrive(self, arrival: Visit) -> None:
        assert self.state is not None
        self.arrival, step = arrival, arrival.step
        self.state.arrive(arrival.lanes, arrival.present)
        if not step.written:
            return
        stops = self._interrupted
        if arrival.present[self.rank, self.warp].any():
            stops |= self._until(step.pc, self.previous)
            self.previous = step.pc
        if stops:
            self._pause()

    def after(self, lanes: Lanes) -> None:
        self.follower.after(lanes)
        if self.state:
            self.state.note_registers(lanes, self.follower.written)
        if lanes.step.control is Control.NONE:  # a call or a branch takes effect later, and may yet fail
            self.arrival = None

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        self.follower.access(lanes, spans, size, access, per_warp)
        if self.state and access.mode != "read":
            for span in spans:
                self.state.note_shared(span, size)

    def storing(self, lanes: Lanes, span: Span, words: np.ndarray, access: Access, per_warp: bool) -> None:
        self.follower.storing(lanes, span, words, access, per_warp)

    def cells(self, lanes: Lanes, cells: CellSpan, use: Use) -> None:
        self.follower.cells(lanes, cells, use)

    def exchange(self, lanes: Lanes, members: np.ndarray, source: np.ndarray | None) -> None:
        self.follower.exchange(lanes, members, source)
