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
        self.open: dict[tuple[int, int], Gathering] = {}
        self.in_use = False

    def _per_thread(self, value: int, dtype: type) -> np.ndarray:
        return np.full(self.batch.live.shape, value, dtype)

    def is_whole(self, lanes: Lanes, barrier: np.ndarray, wanted: np.ndarray) -> bool:
        """Whether in each CTA these lanes are all that the barrier needs, so that they can simply go on."""
        if barrier.size > 1 and (barrier != barrier[:, :1, :1]).any():
            return False
        if self.open and not {number for _, number in self.open}.isdisjoint(np.unique(barrier).tolist()):
            return False
        if lanes.mask is None and wanted.size == 1 and len(lanes.warps) == (wanted.item() or self.batch.warp_count):
            return True
        active = lanes.active
        here = np.asarray(active.any(2))
        if (here & (active != lanes.take(self.batch.live)).any(2)).any() or wanted.shape[1:] != (1, 1):
            return False
        living = self.batch.live[lanes.ctas].any(2).sum(1)
        needed = np.where(wanted[:, 0, 0] == ALL_WARPS, living, np.minimum(wanted[:, 0, 0], living))
        return bool(((here.sum(1) == needed) | ~here.any(1)).all())

    def arrive(self, lanes: Lanes, barrier: np.ndarray, wanted: np.ndarray, stays: bool, vote: np.ndarray) -> None:
        if not self.in_use:
            self.in_use = True
            self.at, self.wanted = self._per_thread(NOWHERE, np.int8), self._per_thread(0, np.int32)
            self.stays, self.vote = self._per_thread(False, bool), self._per_thread(False, bool)
            self.ayes, self.voters = self._per_thread(0, np.uint32), self._per_thread(0, np.uint32)
            self.counted = np.zeros(self.at.shape[:2], bool)
        active = lanes.active
        threads = lanes.threads[active]
        for state, value in ((self.at, barrier), (self.wanted, wanted), (self.stays, stays), (self.vote, vote)):
            state.flat[threads] = np.broadcast_to(value, active.shape)[active]
        self.settle()

    def settle(self) -> None:
        """Counts the warps that are now whole, and completes the barriers that have enough."""
        if not self.in_use:
            return
        live, number = self.batch.live, self.at.max(2)
        whole = (number != NOWHERE) & ~self.counted & ((self.at == number[..., None]) | ~live).all(2)
        living = live.any(2).sum(1).tolist()
        for cta, warp in np.argwhere(whole).tolist():
            key, lane = (cta, int(number[cta, warp])), live[cta, warp].argmax()
            gathering = self.open.setdefault(key, Gathering(int(self.wanted[cta, warp, lane])))
            gathering.warps.append(warp)
            if self.stays[cta, warp, lane]:
                gathering.sleepers.append(warp)
                self.counted[cta, warp] = True
            else:
                self.at[cta, warp] = NOWHERE
            self._try_release(key, living[cta])
        for key in list(self.open):
            self._try_release(key, living[key[0]])
        self.batch.machine.events += 1

    def _needed(self, cta: int, gathering: Gathering, living: int) -> int:
        if gathering.wanted == ALL_WARPS:
            return living
        # A warp that arrived without waiting may have exited since, and still counts.
        gone = sum(not self.batch.live[cta, w].any() for w in gathering.warps if w not in gathering.sleepers)
        return min(gathering.wanted, living + gone)

    def _try_release(self, key: tuple[int, int], living: int) -> None:
        (cta, number), gathering = key, self.open[key]
        if len(gathering.warps) < self._needed(cta, gathering, living):
            return
        del self.open[key]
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
        gathering = self.open[cta, number]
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
        self.settle()

    def settle(self) -> None:
        if "arrivals" not in self.__dict__:
            return
        arrivals = self.arrivals.reshape(len(self.phases), -1)
        live = self.batch.live.reshape(arrivals.shape)
        reached = np.where(live, arrivals, arrivals.max(1, keepdims=True)).min(1)
        moved = np.flatnonzero(reached > self.phases)
        self.phases = np.maximum(reached, self.phases)
        self.batch.machine.events += 1
        if moved.size and (observer := self.batch.machine.observer):
            observer.cluster_release(self.batch, moved)

    def is_complete(self, lanes: Lanes) -> np.ndarray:
        return self.phases[lanes.ctas // self.batch.cluster_size, None, None] >= lanes.take(self.waits)
