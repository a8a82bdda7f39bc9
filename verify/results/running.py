"""Runs a launch to make its graph, once the check has found nothing."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.arrays import raw_bytes
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.check.checker import Checker, check
from lanewise.sim.check.races.detector import Races, StartAgain
from lanewise.sim.check.races.mbarriers import MbarrierPhases
from lanewise.sim.check.races.ordering import Ordering
from lanewise.sim.check.report import Incomplete
from lanewise.sim.check.schedules import order_may_show
from lanewise.sim.engine.broadcast import Broadcast
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import Span
from lanewise.sim.isa.effects import Access
from lanewise.sim.origins.follower import bytes_at
from lanewise.sim.origins.inputs import Inputs, element_of
from lanewise.sim.origins.marks import bytes_of, joined
from lanewise.sim.plan import BATCH_BYTES, Plan
from lanewise.sim.progress import Progress
from lanewise.specs.errors import RunError
from lanewise.verify.errors import Unfollowable

from .builder import GraphBuilder
from .graph import Graph
from .reading import read


class NotClean(Exception):
    """The check found a fault, or was not complete."""


@dataclass(frozen=True)
class Followed:
    builder: GraphBuilder
    after: Launch  # a copy, with the arrays as the run left them

    def nodes(self, name: str) -> Array:
        """What a buffer holds at the end. An integer is right modulo its width."""
        number, places = self.builder.inputs.places(name)
        marks = self.builder.allocations[number].read(places)
        return buffer_nodes(self.builder.graph, marks, self.after.buffers[name], wraps=True)

    def changes(self, name: str) -> bool:
        inputs = self.builder.inputs
        number, places = inputs.places(name)
        pages = self.builder.allocations[number]
        if not pages.is_written:
            return False
        before, after = (raw_bytes(launch.buffers[name]) for launch in (inputs.launch, self.after))
        return bool((pages.read(places) != pages.initial(places)).any() or (before != after).any())


def buffer_nodes(graph: Graph, marks: Array, array: Array, wraps: bool = False) -> Array:
    if not array.size:
        return np.zeros(array.shape, np.int32)
    flat, element = marks.reshape(-1, array.itemsize), element_of(array.dtype)
    found = read(graph, flat, raw_bytes(array), element)
    if wraps and element.kind != "float":  # a constant is best read with the buffer's own sign
        found = np.where((flat > 0).any(-1, keepdims=True), read(graph, flat, raw_bytes(array), element, True), found)
    return found.reshape(array.shape)


def checked(launch: Launch, arch: str) -> Launch:
    """The launch to follow. If no volatile access races when it is taken as a plain one, that is what it is."""
    if not (report := check(launch, arch)):
        causes = [*map(str, report.findings), *(f"the check is incomplete: {why}" for why in report.unchecked)]
        raise NotClean(causes[0])
    if report.varies and order_may_show(plan := Plan.of(launch, arch)) != order_may_show(plan.under(report.varies)):
        raise Unfollowable(f"the result depends on which columns tcgen05.alloc gives: try schedule={report.varies}")
    text = re.sub(r"\b((?:ld|st)(?:\.[\w:]+)*?)\.volatile\b", r"\1", launch.kernel.ptx)
    if text == launch.kernel.ptx:
        return launch
    plain = launch.copy()
    plain.kernel = Kernel.from_text(text, launch.kernel.name, launch.kernel.source)
    return plain if check(plain, arch) else launch


def plan_of(launch: Launch, arch: str) -> Plan:
    return Plan.of(launch.copy(), arch, batch_bytes=BATCH_BYTES // 4)  # marks are larger than the bytes that they mark


class _StrictRaces(Checker):
    """The checker takes two stores of the same bits for no race, but here they must be the same for all inputs.

    Nor does it let an acquire order anything, since under another schedule that may not have seen the release.
    """

    def __init__(self, plan: Plan, written: set[int], builder: GraphBuilder) -> None:
        super().__init__(plan, written, follows_signals=False)
        self.builder = builder
        kept = (o for o in self.observers if isinstance(o, Ordering | Races | MbarrierPhases))
        Broadcast.__init__(self, [*kept, builder])

    def storing(self, lanes: Lanes, span: Span, words: Array, access: Access, per_warp: bool) -> None:
        shape, size = span.offsets.shape, len(words) * words.itemsize
        marks = self.builder.stored(lanes, span, size)[: shape[0], : shape[1], : shape[2]]
        new, old = joined(bytes_of(words.T)).reshape(*shape, size), bytes_at(span, size)
        is_chance = (new == old) & (marks != self.builder.read(lanes.batch, span, size))
        words = np.ascontiguousarray((new ^ is_chance).reshape(-1, size).view(words.dtype).T)
        super().storing(lanes, span, words, access, per_warp)


def follow(graph: Graph, inputs: Inputs, launch: Launch, arch: str) -> Followed:
    written: set[int] = set()
    while True:
        plan, builder = plan_of(launch, arch), GraphBuilder(graph, inputs)
        races = _StrictRaces(plan, written, builder)
        machine = plan.machine(races)
        try:
            with Progress(plan.cta_count, "CTAs followed") as progress:
                plan.run(machine, progress)
        except StartAgain:
            continue
        except (Incomplete, RunError) as error:
            raise Unfollowable(str(error)) from None
        finally:
            graph.work_for(None)
        for finding in races.log.findings.values():
            raise Unfollowable(f"with other inputs or another schedule there may be a {finding}")
        machine.grid.commit()
        return Followed(builder, plan.launch)
