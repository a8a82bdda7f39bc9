"""The state of CTA and cluster barriers."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lanewise.specs.architectures import WARP_SIZE

if TYPE_CHECKING:
    from .batch import Batch
    from .lanes import Lanes

BARRIER_COUNT = 16
NOWHERE = -1
ALL_WARPS = 0


def _ctas_of(lanes: Lanes) -> np.ndarray:
    """Those with an active lane."""
    if lanes.mask is None or len(lanes.mask) == 1:
        return lanes.ctas
    return lanes.ctas[lanes.mask.any((1, 2))]


def _agreed(values: np.ndarray, lanes: Lanes) -> np.ndarray | None:
    """For each CTA, the value of its active lanes, if they have the same."""
    if values.size == 1:
        return values.reshape(1)
    active = lanes.active
    highest = np.where(active, values, 0).max((1, 2), keepdims=True)
    return None if (active & (values != highest)).any() else highest.reshape(-1)


@dataclass
class Gathering:
    """The warps that have arrived at one barrier of one CTA."""

    wanted: int  # warps, or ALL_WARPS
    warps: list[int] = field(default_factory=list)
    sleepers: list[int] = field(default_factory=list)  # those of them that wait


class CtaBarriers:
    """A warp arrives once all its living lanes have. Exited warps are not waited for."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.open: dict[int, dict[int, Gathering]] = {}  # by CTA, then by barrier
        self.in_use = False

    def _per_thread(self, value: int, dtype: type) -> np.ndarray:
        return np.full(self.batch.live.shape, value, dtype)

    def is_whole(self, lanes: Lanes, barrier: np.ndarray, wanted: np.ndarray) -> bool:
        """Whether in each CTA these lanes are all that the barrier needs, so that they can simply go on."""
        numbers, counts = _agreed(barrier, lanes), _agreed(wanted, lanes)
        if numbers is None or counts is None:
            return False
        if self.open:
            ctas = _ctas_of(lanes)
            own = numbers[np.searchsorted(lanes.ctas, ctas)] if numbers.size > 1 else numbers.repeat(len(ctas))
            if any(number in self.open.get(cta, ()) for cta, number in zip(ctas.tolist(), own.tolist(), strict=True)):
                return False
        if lanes.mask is None and counts.size == 1 and len(lanes.warps) == (counts.item() or self.batch.warp_count):
            return True
        active, live = lanes.active, self.batch.live[lanes.ctas]
        here = np.asarray(active.any(2))
        if (here & (active != live[:, lanes.warps]).any(2)).any():
            return False
        living, present = live.any(2).sum(1), here.sum(1)
        needed = np.where(counts == ALL_WARPS, living, np.minimum(counts, living))
        return bool(((present == needed) | (present == 0)).all())

    def arrive(self, lanes: Lanes, barrier: np.ndarray, wanted: np.ndarray, stays: bool, vote: np.ndarray) -> None:
        if not self.in_use:
            self.in_use = True
            self.at, self.wanted = self._per_thread(NOWHERE, np.int8), self._per_thread(0, np.int32)
            self.stays, self.vote = self._per_thread(False, bool), self._per_thread(False, bool)
            self.ayes, self.voters = self._per_thread(0, np.uint32), self._per_thread(0, np.uint32)
            self.counted = np.zeros(self.at.shape[:2], bool)
        active = lanes.active
        threads = lanes.threads[active]
        for state, value in ((self.at, barrier), (self.wanted, wanted), (self.vote, vote)):
            state.put(threads, value if value.size == 1 else np.broadcast_to(value, active.shape)[active])
        self.stays.put(threads, stays)
        self.settle(lanes)

    def settle(self, lanes: Lanes) -> None:
        """These lanes have arrived or exited. In their CTAs, counts the warps that are now whole, and completes the
        barriers that have enough."""
        if not self.in_use:
            return
        self.batch.machine.events += 1
        ctas = _ctas_of(lanes)
        live, at = self.batch.live[ctas], self.at[ctas]
        numbers = at.max(2)
        whole = (numbers != NOWHERE) & ~self.counted[ctas] & ((at == numbers[..., None]) | ~live).all(2)
        living = dict(zip(ctas.tolist(), live.any(2).sum(1).tolist(), strict=True))
        for row, warp in np.argwhere(whole).tolist():
            cta, number, lane = int(ctas[row]), int(numbers[row, warp]), live[row, warp].argmax()
            gathering = self.open.setdefault(cta, {}).setdefault(number, Gathering(int(self.wanted[cta, warp, lane])))
            gathering.warps.append(warp)
            if self.stays[cta, warp, lane]:
                gathering.sleepers.append(warp)
                self.counted[cta, warp] = True
            else:
                self.at[cta, warp] = NOWHERE
            self._try_release(cta, number, living[cta])
        for cta, count in living.items():
            for number in list(self.open.get(cta, ())):
                self._try_release(cta, number, count)

    def _needed(self, cta: int, gathering: Gathering, living: int) -> int:
        if gathering.wanted == ALL_WARPS:
            return living
        # A warp that arrived without waiting may have exited since, and still counts.
        gone = sum(not self.batch.live[cta, w].any() for w in gathering.warps if w not in gathering.sleepers)
        return min(gathering.wanted, living + gone)

    def _try_release(self, cta: int, number: int, living: int) -> None:
        gathering = self.open[cta][number]
        if len(gathering.warps) < self._needed(cta, gathering, living):
            return
        del self.open[cta][number]
        if not self.open[cta]:
            del self.open[cta]
        waiting = np.zeros(self.at.shape[1:], bool)
        waiting[gathering.sleepers] = True
        waiting &= self.batch.live[cta]
        self.ayes[cta, waiting], self.voters[cta, waiting] = self.vote[cta, waiting].sum(), waiting.sum()
        self.at[cta, waiting], self.counted[cta, gathering.sleepers] = NOWHERE, False
        if observer := self.batch.machine.observer:
            observer.release(self.batch, cta, number, gathering.warps, waiting)

    def explain(self, cta: int, warp: int, lane: int) -> str:
        number = int(self.at[cta, warp, lane])
        if not self.counted[cta, warp]:
            absent = np.flatnonzero(self.batch.live[cta, warp] & (self.at[cta, warp] != number))
            return f"waits at barrier {number} for lane {absent[0]} of its own warp"
        gathering = self.open[cta][number]
        needed = self._needed(cta, gathering, int(self.batch.live[cta].any(1).sum()))
        arrived = len(gathering.warps)
        return f"waits at barrier {number}, where {arrived * WARP_SIZE} of {needed * WARP_SIZE} threads have arrived"


class ClusterBarriers:
    """Each thread counts its arrivals; a phase is complete when every living thread of the cluster has got there."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.phases = np.zeros(len(batch.clusters), np.int64)

    @cached_property
    def arrivals(self) -> np.ndarray:
        return np.zeros(self.batch.live.shape, np.int64)

    @cached_property
    def waits(self) -> np.ndarray:
        return np.zeros(self.batch.live.shape, np.int64)

    def arrive(self, lanes: Lanes) -> None:
        self.arrivals.flat[lanes.threads[lanes.active]] += 1
        self.settle(lanes)

    def settle(self, lanes: Lanes) -> None:
        """These lanes have arrived or exited."""
        if "arrivals" not in self.__dict__:
            return
        clusters = np.unique(_ctas_of(lanes) // self.batch.cluster_size)
        arrivals, live = (each.reshape(len(self.phases), -1)[clusters] for each in (self.arrivals, self.batch.live))
        reached = np.where(live, arrivals, arrivals.max(1, keepdims=True)).min(1)
        moved = clusters[reached > self.phases[clusters]]
        self.phases[clusters] = np.maximum(reached, self.phases[clusters])
        self.batch.machine.events += 1
        if moved.size and (observer := self.batch.machine.observer):
            observer.cluster_release(self.batch, moved)

    def is_complete(self, lanes: Lanes) -> np.ndarray:
        return self.phases[lanes.ctas // self.batch.cluster_size, None, None] >= lanes.take(self.waits)
