"""Runs a launch once more to see how a few values travel: by which instructions, lanes, registers and addresses."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx import ir
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.engine.faults import Thread
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.engine.tensor_memory import CellSpan
from lanewise.sim.isa.decoded import items_of
from lanewise.sim.isa.effects import Access
from lanewise.sim.origins.execution import Execution
from lanewise.sim.origins.inputs import Inputs
from lanewise.sim.origins.marks import TAG_SHIFT, bytes_in, is_opaque, split, untagged, values_in
from lanewise.sim.origins.matrices import first_holders, operand_bytes, operand_fragment, operand_type, to_matrix
from lanewise.sim.simulate import observe

from . import rules
from .builder import GraphBuilder
from .graph import Graph
from .nodes import ZERO
from .terms import Multiplication

_MOST_HOPS = (1 << 63 - TAG_SHIFT) - 1

Way = tuple[Multiplication, int]  # and a value that goes into it


@dataclass(frozen=True)
class Hop:
    """An instruction put a value somewhere."""

    instruction: ir.Instruction
    thread: Thread
    place: str
    earlier: Hop | None

    def trail(self) -> list[Hop]:
        hops = [self]
        while hops[-1].earlier:
            hops.append(hops[-1].earlier)
        return hops[::-1]


@dataclass(frozen=True)
class Use:
    """An instruction read a factor of a multiplication."""

    instruction: ir.Instruction
    thread: Thread
    operand: str
    hop: Hop | None  # that brought it there


def _holds(marks: Array, values: Collection[int]) -> Array:
    return (marks > 0) & ~is_opaque(marks) & np.logical_or.reduce([values_in(marks) == value for value in values])


def _operand_name(role: str) -> str:
    return f"a scale of {role[-1].upper()}" if role.startswith("scale") else f"operand {role.upper()}"


def _thread(lanes: Lanes, cta: int, warp: int, place: int) -> Thread:
    """The lane at that place, or else one that acts for it, as in a bulk copy or where a value is uniform."""
    own = lanes.active[cta, warp]
    index = (cta, warp, place if place < len(own) and own[place] else int(own.argmax())) if own.any() else lanes.first()
    assert index is not None
    return lanes.thread(index)


class TrailFinder(GraphBuilder):
    """The graph is that of an earlier run, so this one comes upon the same nodes. A watched value's tag is its hop."""

    def __init__(self, graph: Graph, inputs: Inputs, ways: Collection[Way], others: Collection[int]) -> None:
        """It finds the uses of `ways`, and watches their values and some others."""
        super().__init__(graph, inputs)
        self.watched = [value for value in {*(value for _, value in ways), *others} if np.isnan(graph.value(value))]
        self.ways, self._unseen = ways, {site for site, _ in ways}
        self.hops: list[Hop | None] = [None]
        self.uses: dict[Way, Use] = {}

    def hop_of(self, marks: Array) -> Hop | None:
        return self.hops[max(int(marks.max()), 0) >> TAG_SHIFT]

    def tagged(self, lanes: Lanes, marks: Array, place: ir.Register | Span) -> Array:
        if not self.watched:
            return marks
        is_watched = _holds(marks, self.watched)
        is_watched &= (place.offsets != ABSENT)[..., None] if isinstance(place, Span) else True
        if not (lanes.step.effects.accesses or lanes.step.form.sync):  # from register to register is no news
            is_watched &= marks >> TAG_SHIFT == 0
        if not is_watched.any():
            return marks
        marks = marks.copy()
        for cta, warp, item, byte in np.argwhere(is_watched & (bytes_in(marks) == 0)).tolist():
            if len(self.hops) > _MOST_HOPS:
                break
            own = marks[cta, warp, item]
            name = place.name if isinstance(place, ir.Register) else _name(lanes, place, (cta, warp, item), byte)
            earlier = self.hop_of(own[byte])
            self.hops.append(Hop(lanes.step.instruction, _thread(lanes, cta, warp, item), name, earlier))
            same = is_watched[cta, warp, item] & (untagged(own) - np.arange(len(own)) == untagged(own[byte]) - byte)
            own[same] = untagged(own[same]) | len(self.hops) - 1 << TAG_SHIFT
        return marks

    def compute(self, now: Execution) -> list[Array]:
        results = super().compute(now)
        is_conversion = rules.RULES.get(now.step.form.meaning) is rules.conversion  # which makes new marks
        for given, value in itertools.product(now.marked.values(), self.watched) if results and is_conversion else ():
            tags = np.where(_holds(given, [value]), given >> TAG_SHIFT, 0).max(-1, keepdims=True)
            is_bare = _holds(results[0], [value]) & (results[0] >> TAG_SHIFT == 0)
            results[0] = results[0] | is_bare * tags << TAG_SHIFT
        for site in list(self._unseen) if results else ():
            if (index := now.lanes.first(_holds(results[0], [site.node]).any(-1))) is not None:
                self._unseen.remove(site)
                self.uses |= {(site, value): use for value, use in self._uses(now, site, results[0], index)}
        return results

    def accumulated(self, now: Execution, cells: CellSpan) -> Array:
        made = super().accumulated(now, cells)
        for site, value in self.ways:
            members = np.flatnonzero(_holds(made, [site.node]).reshape(len(made), -1).any(1))
            if len(members) and site.k >= 0 and (site, value) not in self.uses:
                index = now.lanes.first(now.lanes.threads == cells.threads[members[0]])
                assert index is not None
                use = Use(now.step.instruction, now.lanes.thread(index), "an operand", None)
                for part in now.fetched if value != ZERO else ():
                    own = part.marks.reshape(len(made), -1)
                    for marks in (own[members[0]], own):  # its own CTA's, or else the other's of a pair
                        if use.hop is None and (found := marks[_holds(marks, [value])]).size:
                            use = replace(use, operand=_operand_name(str(part.role)), hop=self.hop_of(found[:1]))
                self.uses[site, value] = use
        return made

    def _uses(
        self, now: Execution, site: Multiplication, made: Array, index: tuple[int, int, int]
    ) -> Iterator[tuple[int, Use]]:
        def own(marks: Array) -> Array:
            return np.broadcast_to(marks, (*now.lanes.shape, marks.shape[-1]))[index[0], index[1]]

        def use(role: str, lane: int, byte: int, marks: Array) -> Use:
            operand, items = _operand_name(role), items_of(now.step.operands[role] or ir.Sink())
            register = items[byte * len(items) // now.marks(role).shape[-1]] if byte >= 0 else None
            operand = register.name if isinstance(register, ir.Register) else operand
            return Use(now.step.instruction, now.lanes.thread((*index[:2], lane)), operand, self.hop_of(marks))

        if not now.step.effects.multiplies or site.k < 0:
            for role, marks in now.marked.items():
                for factor in site.factors:
                    for byte in np.flatnonzero(_holds(own(marks)[index[2]], [factor]))[:1].tolist():
                        yield factor, use(role, index[2], byte, own(marks)[index[2], byte])
            return
        for value in {value for other, value in self.ways if other == site} - {*site.factors}:
            yield value, Use(now.step.instruction, now.lanes.thread(index), "an operand", None)
            for role, marks in now.marked.items():  # it is decoded or scaled here
                for lane, byte in np.argwhere(_holds(own(marks), [value]))[:1].tolist():
                    yield value, use(role, lane, byte, own(marks)[lane, byte])
        sums = split(own(made), operand_type(now.op, "d").size)[None, None, ..., 0]
        sums = to_matrix(sums, operand_fragment(now.step, "d"))[0, 0]
        *stack, row, column = np.argwhere(_holds(sums, [site.node]))[0]
        for role, factor, at in zip("ab", site.factors, ((row, site.k), (site.k, column)), strict=True):
            fragment, size = operand_fragment(now.step, role), operand_type(now.op, role).size
            if size and not (role == "a" and now.op.sp) and not now.op.stype:
                holder = first_holders(fragment).reshape(fragment.shape)[(*stack, *at)]
                lane, slot = divmod(int(holder), fragment.slots)
                mark = own(operand_bytes(now, role)[0])[lane, slot * size] * (factor != ZERO)
                in_registers = now.role(role).count is not None
                yield factor, use(role, lane, slot * size, mark) if in_registers else use(role, index[2], -1, mark)


class _LastStore(Observer):
    def __init__(self, allocation: int, offset: int) -> None:
        self.allocation, self.offset = allocation, offset
        self.found: ir.Instruction | None = None

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        for span in spans if access.mode != "read" else ():
            is_here = (span.offsets != ABSENT) & (span.offsets <= self.offset) & (self.offset < span.offsets + size)
            if span.region is lanes.machine.grid.staged[self.allocation] and is_here.any():
                self.found = lanes.step.instruction


def last_store(inputs: Inputs, launch: Launch, name: str, index: tuple[int, ...], arch: str) -> ir.Instruction | None:
    """The instruction that last writes an element of a buffer."""
    allocation, places = inputs.places(name)
    observe(launch, arch, watcher := _LastStore(allocation, int(places[index][0])))
    return watcher.found


def _name(lanes: Lanes, span: Span, index: tuple[int, int, int], byte: int) -> str:
    region, offset = span.region, int(span.offsets[index]) + byte
    stride = {"shared": lanes.batch.shared_stride, "local": region.size}.get(region.space)
    return lanes.batch.name_place(region, offset % stride if stride else offset, lanes.group.frame)
