"""A tensor map that the launch wrote must be released by its writer, and acquired by each CTA that uses it."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .races.detector import Races
from .report import Log

_FENCE = "fence.proxy.tensormap::generic"


class TensorMaps(Observer):
    def __init__(self, races: Races, log: Log) -> None:
        self.races, self.ordering, self.log = races, races.ordering, log
        self._released_at = 0
        # By cluster and address: when each warp there last acquired it.
        self._acquired: dict[Batch, dict[tuple[int, int], dict[int, int]]] = {}

    @staticmethod
    def is_needed(steps: list[Step]) -> bool:
        return any(access.proxy == "tensormap" for step in steps for access in step.effects.accesses)

    def start(self, batch: Batch) -> None:
        self._acquired[batch] = defaultdict(dict)

    def finish(self, batch: Batch) -> None:
        del self._acquired[batch]

    def after(self, lanes: Lanes) -> None:
        step = lanes.step
        if step.effects.fence != "tensormap":
            return
        if "a" not in step.operands:
            self._released_at = self.ordering.now
            return
        per_cluster = self.ordering.batches[lanes.batch].per_cluster
        addresses = np.broadcast_to(lanes.source("a").value, lanes.shape)[lanes.active]
        for warp, address in set(
            zip((lanes.threads[lanes.active] // WARP_SIZE).tolist(), addresses.tolist(), strict=True)
        ):
            cluster, warp = divmod(warp, per_cluster // WARP_SIZE)
            self._acquired[lanes.batch][cluster, address][warp] = self.ordering.now

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        for span in spans if access.proxy == "tensormap" else ():
            if span.region.space == "global" and span.region in self.races.histories:
                self._check(lanes, span, size)

    def _check(self, lanes: Lanes, span: Span, size: int) -> None:
        knowledge, present = self.ordering.batches[lanes.batch], lanes.present(span)
        threads, offsets = lanes.threads[present], np.broadcast_to(span.offsets, lanes.shape)[present]
        writes = self.races.histories[span.region].latest_writes(offsets, size)
        reached = self.ordering.clocks.progress(knowledge.clock[threads])
        for thread, offset, write, known in zip(threads.tolist(), offsets.tolist(), writes, reached, strict=True):
            cluster, local = divmod(thread, knowledge.per_cluster)
            known[local // WARP_SIZE] = self.ordering.now
            acquired = self._acquired[lanes.batch][cluster, span.region.start + offset]
            is_acquired = any(write["stamp"] < time <= known[warp] for warp, time in acquired.items())
            lacks = [f"put {_FENCE}.release after the write"] * int(self._released_at < write["stamp"])
            lacks += [f"put {_FENCE}.acquire between the write and the copy"] * (not is_acquired)
            if write["stamp"] and lacks:
                name = lanes.batch.name_place(span.region, offset)
                headline = f"the tensor map at {name} was written by this launch, and a copy may see an older one"
                writer = "write at", self.races.sites[write["site"]].step.instruction, None
                user = "copy at", lanes.step.instruction, lanes.batch.thread_at(thread)
                fix = self.log.language.unless_automatic(", and ".join(lacks))
                self.log.fault(Kind.ASYNC_HAZARD, headline, fix, writer, user)
