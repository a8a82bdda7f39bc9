"""Several observers as one."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.sim.isa.effects import Access

from .batch import Batch
from .group import Group
from .lanes import Lanes
from .memory import Span
from .observer import Observer
from .tensor_memory import CellSpan, Use


class Broadcast(Observer):
    """Passes each event to the observers in order. A batch finishes in reverse, so each may rely on those before it."""

    def __init__(self, observers: list[Observer]) -> None:
        self.observers = observers
        # Most observers ignore the events that come with every step.
        self._before, self._after, self._guard = (
            [getattr(o, event) for o in observers if getattr(type(o), event) is not getattr(Observer, event)]
            for event in ("before", "after", "guard")
        )

    def start(self, batch: Batch) -> None:
        for observer in self.observers:
            observer.start(batch)

    def finish(self, batch: Batch) -> None:
        for observer in reversed(self.observers):
            observer.finish(batch)

    def enter(self, group: Group) -> None:
        for observer in self.observers:
            observer.enter(group)

    def guard(self, lanes: Lanes) -> None:
        for hook in self._guard:
            hook(lanes)

    def before(self, lanes: Lanes) -> None:
        for hook in self._before:
            hook(lanes)

    def after(self, lanes: Lanes) -> None:
        for hook in self._after:
            hook(lanes)

    def advise(self, lanes: Lanes, kind: str, text: str) -> None:
        for observer in self.observers:
            observer.advise(lanes, kind, text)

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        for observer in self.observers:
            observer.access(lanes, spans, size, access, per_warp)

    def storing(self, lanes: Lanes, span: Span, words: np.ndarray, access: Access, per_warp: bool) -> None:
        for observer in self.observers:
            observer.storing(lanes, span, words, access, per_warp)

    def cells(self, lanes: Lanes, cells: CellSpan, use: Use) -> None:
        for observer in self.observers:
            observer.cells(lanes, cells, use)

    def exchange(self, lanes: Lanes, members: np.ndarray, source: np.ndarray | None) -> None:
        for observer in self.observers:
            observer.exchange(lanes, members, source)

    def commit(self, lanes: Lanes, queue: str) -> None:
        for observer in self.observers:
            observer.commit(lanes, queue)

    def wait(self, lanes: Lanes, queue: str, pending: int, reads_only: bool) -> None:
        for observer in self.observers:
            observer.wait(lanes, queue, pending, reads_only)

    def fence(self, lanes: Lanes) -> None:
        for observer in self.observers:
            observer.fence(lanes)

    def warp_sync(self, lanes: Lanes, members: np.ndarray) -> None:
        for observer in self.observers:
            observer.warp_sync(lanes, members)

    def cta_sync(self, lanes: Lanes) -> None:
        for observer in self.observers:
            observer.cta_sync(lanes)

    def arrive(self, lanes: Lanes, barrier: np.ndarray | None) -> None:
        for observer in self.observers:
            observer.arrive(lanes, barrier)

    def release(self, batch: Batch, cta: int, barrier: int, warps: list[int], waiting: np.ndarray) -> None:
        for observer in self.observers:
            observer.release(batch, cta, barrier, warps, waiting)

    def cluster_release(self, batch: Batch, clusters: np.ndarray) -> None:
        for observer in self.observers:
            observer.cluster_release(batch, clusters)

    def cluster_wait(self, lanes: Lanes) -> None:
        for observer in self.observers:
            observer.cluster_wait(lanes)

    def mbarrier(self, lanes: Lanes, offsets: np.ndarray, event: str, detail: Any = None) -> None:
        for observer in self.observers:
            observer.mbarrier(lanes, offsets, event, detail)
