"""Asynchronous operations that a batch has issued, and that take effect only when something waits for them."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray as Array

from lanewise.specs.fragments import WARPGROUP_WARPS

from .lanes import Lanes, Wait
from .products import LateProducts, TicketHolders

if TYPE_CHECKING:
    from .batch import Batch

MOST_HELD = 1024  # in one queue, after which the oldest lands
_WRITES = "bulk writes"  # of the bulk copies that have read their source


@dataclass(eq=False)
class Held:
    lanes: Lanes | None  # those for which it has yet to happen
    action: Callable[[Lanes], Any]
    groups: Array  # for each thread of the batch, how many groups it had committed before

    def take(self, due: Array | None = None) -> Lanes | None:
        """The lanes that are in a mask over the batch (None: all), which are then no longer to come."""
        lanes = self.lanes
        if lanes is None or due is None:
            self.lanes = None
            return lanes
        here = lanes.take(due)
        if not (here & lanes.active).any():
            return None
        rest = lanes.only(~here)
        self.lanes = rest if rest.active.any() else None
        return lanes.only(here) if self.lanes else lanes

    def land(self, due: Array | None = None) -> None:
        if lanes := self.take(due):
            self.action(lanes)


class Backlog:
    """Unless `is_late`, operations take effect at issue, and all that is left is to keep warpgroups together."""

    def __init__(self, batch: Batch, holders: TicketHolders, is_late: bool, only: frozenset[int] | None) -> None:
        self.batch, self.is_late, self.only = batch, is_late, only
        self.products = LateProducts(holders)
        self.signalling: list[Held] = []  # those that end at an mbarrier
        self.queues: dict[tuple[str, int], list[Held]] = defaultdict(list)  # by kind and team
        self.committed: dict[str, Array] = defaultdict(lambda: np.zeros(batch.live.shape, np.int32))
        self._reading: Held | None = None

    def issue(self, lanes: Lanes, operands: list[Any]) -> Any:
        """Stands in for the meaning of an asynchronous step."""
        step, queue = lanes.step, lanes.step.effects.issues or "mbarrier"
        if queue == "wgmma" and self.is_late and self.only is None:
            return self.products.issue(lanes, operands, self.committed[queue])

        def action(lanes: Lanes) -> Any:
            return step.form.meaning(lanes, step.op, *operands)

        if not self.is_late or (self.only is not None and step.pc not in self.only):
            if queue == "tcgen05":
                self.drain_pipeline(lanes)
            return action(lanes)
        self._hold(queue, lanes, action, self.committed[queue])
        return None

    def _hold(self, queue: str, lanes: Lanes, action: Callable[[Lanes], Any], groups: Array) -> None:
        held = self.signalling if queue == "mbarrier" else self.queues[queue, lanes.group.team]
        held.append(Held(copy.copy(lanes), action, groups))
        if len(held) > MOST_HELD:
            held.pop(0).land()

    def after_copies(self, lanes: Lanes, action: Callable[[Lanes], Any]) -> None:
        """Holds an action that follows every cp.async which its lanes have issued."""
        earlier = list(self.queues["cp.async", lanes.group.team])

        def both(lanes: Lanes) -> None:
            threads = self._threads(lanes)
            for operation in earlier:
                operation.land(threads)
            action(lanes)

        self._hold("mbarrier", lanes, both, self.committed["mbarrier"])

    def after_pipeline(self, lanes: Lanes, now: Callable[[Lanes], Any], later: Callable[[Lanes], Any]) -> None:
        """The same for tcgen05. A thread's commits land together, and one with nothing before it at once."""
        is_busy = np.zeros(self.batch.live.shape, bool)
        for operation in self.queues["tcgen05", lanes.group.team]:
            is_busy |= self._threads(operation.lanes) if operation.lanes else False
        busy, idle = lanes.only(lanes.take(is_busy)), lanes.only(~lanes.take(is_busy))
        if idle.first() is not None:
            now(idle)
        if busy.first() is not None:
            self._hold("tcgen05", busy, later, self.committed["tcgen05"])
            self._hold("mbarrier", busy, self.drain_pipeline, self.committed["mbarrier"])

    def drain_pipeline(self, lanes: Lanes) -> None:
        held, threads = self.queues["tcgen05", lanes.group.team], self._threads(lanes)
        for operation in held:
            operation.land(threads)
        held[:] = [operation for operation in held if operation.lanes]

    def _threads(self, lanes: Lanes) -> Array:
        threads = np.zeros(self.batch.live.shape, bool)
        threads.flat[lanes.threads[lanes.active]] = True
        return threads

    def write(self, lanes: Lanes, action: Callable[[Lanes], Any]) -> None:
        """The second half of a copy, which a wait for its reads alone leaves undone."""
        if self._reading is None:
            action(lanes)
        else:
            self._hold(_WRITES, lanes, action, self._reading.groups)

    def commit(self, lanes: Lanes, queue: str) -> None:
        counts = self.committed[queue] = self.committed[queue].copy()  # operations hold the old one
        counts.flat[lanes.threads[lanes.active]] += 1
        self.batch.machine.events += queue == "wgmma"

    def wait(self, lanes: Lanes, queue: str, pending: int, reads_only: bool) -> None:
        complete = np.zeros(self.batch.live.shape, np.int32)  # groups, for each thread
        threads = lanes.threads[lanes.active]
        complete.flat[threads] = self.committed[queue].flat[threads] - min(pending, 1 << 30)
        if queue == "wgmma":
            self.products.wait(lanes, complete, _over_warpgroups(complete, np.maximum))
            return
        for name in (_WRITES, queue) if queue == "bulk" and not reads_only else (queue,):
            held = self.queues[name, lanes.group.team]
            for operation in held:
                self._reading = operation if reads_only else None
                operation.land(operation.groups < complete)
            held[:] = [operation for operation in held if operation.lanes]
        self._reading = None

    def await_warpgroup(self, lanes: Lanes, pending: int, then: Callable[[Lanes], None]) -> Wait | None:
        """A wgmma is one operation of four warps, so it is not complete until they have all issued it.

        CUTLASS relies on that: one thread's wait releases a buffer for its whole warpgroup.
        """

        def ready(lanes: Lanes) -> Array:
            own = self.committed["wgmma"]
            slowest = _over_warpgroups(np.where(self.batch.live, own, np.iinfo(own.dtype).max), np.minimum)
            return lanes.take(slowest) >= lanes.take(own) - min(pending, 1 << 30)

        if (ready(lanes) | ~lanes.active).all():
            then(lanes)
            return None
        return Wait(ready, lambda lanes: "waits for a wgmma that another warp of its warpgroup has not committed", then)

    def land_one(self, which: Callable[[int], int]) -> bool:
        """For when no lane can go on. `which` chooses among some number of operations, of which 0 is the oldest."""
        if self.signalling:
            self.signalling.pop(which(len(self.signalling))).land()
            return True
        for _, held in sorted(self.queues.items(), reverse=True):  # a bulk copy's writes before later copies
            if held:
                held.pop(0).land()
                return True
        return False


def _over_warpgroups(values: Array, combine: np.ufunc) -> Array:
    """For each warp, the combination of its warpgroup's values."""
    firsts = np.arange(0, values.shape[1], WARPGROUP_WARPS)
    totals = combine.reduceat(combine.reduce(values, 2, keepdims=True), firsts, 1)
    return totals.repeat(WARPGROUP_WARPS, 1)[:, : values.shape[1]]
