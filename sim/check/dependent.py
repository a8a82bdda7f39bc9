"""A launch that may start before the one ahead of it ends must wait for that one before it touches global memory.

What the other launch touches is not known here, so these are notes.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.launches.launch import Launch
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .races.ordering import Ordering
from .report import Log


class DependentLaunch(Observer):
    def __init__(self, ordering: Ordering, log: Log) -> None:
        self.ordering, self.log = ordering, log
        self._waited: dict[Batch, Array] = {}  # by CTA and warp: the time of its first wait

    @staticmethod
    def is_needed(launch: Launch, steps: list[Step]) -> bool:
        return bool(launch.notes.get("dependent")) or any(step.effects.grids == "wait" for step in steps)

    def start(self, batch: Batch) -> None:
        self._waited[batch] = np.zeros(batch.live.shape[:2], np.int32)

    def finish(self, batch: Batch) -> None:
        del self._waited[batch]

    def before(self, lanes: Lanes) -> None:
        if lanes.step.effects.grids == "wait":
            waited, at = self._waited[lanes.batch], np.ix_(lanes.ctas, lanes.warps)
            waited[at] = np.where(lanes.active.any(2) & (waited[at] == 0), self.ordering.now, waited[at])

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        if access.proxy == "tensormap" or not any(span.region.space == "global" for span in spans):
            return
        wait, instruction = self.log.language.grid_wait, lanes.step.instruction
        if self._is_early(lanes):
            text = f"global memory is used before any {wait}, so the launch ahead may still be using it"
            self.log.note("dependent-launch", text, instruction)
        elif not access.is_coherent:
            text = f"a non-coherent load may be moved above {wait}. If the launch ahead writes its data, "
            self.log.note("dependent-launch", text + self.log.language.coherent_load, instruction)

    def _is_early(self, lanes: Lanes) -> bool:
        batch, knowledge = lanes.batch, self.ordering.batches[lanes.batch]
        waited = self._waited[batch]
        threads = lanes.threads[lanes.active & (lanes.take(waited[..., None]) == 0)]
        if not threads.size:
            return False
        threads = threads[np.unique(threads // WARP_SIZE, return_index=True)[1]]
        others = waited.reshape(len(batch.clusters), -1)[threads // knowledge.per_cluster]
        reached = self.ordering.clocks.progress(knowledge.awareness(threads))
        return not ((others > 0) & (others <= reached)).any(1).all()
