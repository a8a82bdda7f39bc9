"""The interface through which a run is watched. Observers change nothing that the kernel can see."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.sim.isa.effects import Access

if TYPE_CHECKING:
    from .batch import Batch
    from .faults import Fault
    from .group import Group
    from .lanes import Lanes
    from .memory import Span
    from .tensor_memory import CellSpan, Use


class Observer:
    """Does nothing; a subclass overrides what it needs. Threads are flat indices into a batch, as `Lanes.threads`."""

    shadows = False  # wants a shadow slot for each register

    def start(self, batch: Batch) -> None:
        pass

    def finish(self, batch: Batch) -> None:
        pass

    def enter(self, group: Group) -> None:
        """A group has begun a function, with fresh registers."""

    def guard(self, lanes: Lanes) -> None:
        """These lanes are about to test their step's guard."""

    def before(self, lanes: Lanes) -> None:
        """These lanes passed the guard, and are about to execute `lanes.step`."""

    def after(self, lanes: Lanes) -> None:
        """They have written its results."""

    def survives(self, fault: Fault, count: int) -> bool:
        """Whether to go on after a bad access by `count` lanes, which is then dropped."""
        return False

    def advise(self, lanes: Lanes, kind: str, text: str) -> None:
        """The step is legal, and probably not what its author meant."""

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        """Memory is about to be touched; see `Lanes.reach`."""

    def storing(self, lanes: Lanes, span: Span, words: np.ndarray, access: Access, per_warp: bool) -> None:
        """After `access`, a store is about to write words[i, j] as word i of the span's j-th place."""

    def cells(self, lanes: Lanes, cells: CellSpan, use: Use) -> None:
        """Cells of tensor memory are about to be read, or have just been written, allocated or freed."""

    def exchange(self, lanes: Lanes, members: np.ndarray, source: np.ndarray | None) -> None:
        """Lanes combine values with their `members`, or, in a shuffle, each reads the lane `source`."""

    def commit(self, lanes: Lanes, queue: str) -> None:
        pass

    def wait(self, lanes: Lanes, queue: str, pending: int, reads_only: bool) -> None:
        pass

    def fence(self, lanes: Lanes) -> None:
        pass

    def warp_sync(self, lanes: Lanes, members: np.ndarray) -> None:
        pass

    def cta_sync(self, lanes: Lanes) -> None:
        """In each CTA, these lanes are all that a barrier needs, and they pass it together."""

    def arrive(self, lanes: Lanes, barrier: np.ndarray | None) -> None:
        """These lanes arrive at the CTA barrier with that number, or (None) at the cluster's."""

    def release(self, batch: Batch, cta: int, barrier: int, warps: list[int], waiting: np.ndarray) -> None:
        """A CTA barrier completes with the arrival of `warps`, and lets that CTA's `waiting` lanes go."""

    def cluster_release(self, batch: Batch, clusters: np.ndarray) -> None:
        pass

    def cluster_wait(self, lanes: Lanes) -> None:
        """These lanes pass the cluster barrier."""

    def mbarrier(self, lanes: Lanes, offsets: np.ndarray, event: str, detail: Any = None) -> None:
        """An mbarrier event at these offsets in shared memory; see engine/mbarriers.py."""
