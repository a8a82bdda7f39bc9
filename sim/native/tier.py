"""Decides when a group runs compiled code, and how far it may go before the scheduler would have turned to another."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from lanewise.sim.engine.faults import Fault, Kind
from lanewise.sim.engine.group import Group
from lanewise.sim.engine.machine import Machine
from lanewise.sim.engine.tier import NO_STOP, Handed
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError

from .heat import LANES_PER_HEAT, candidates_of

if TYPE_CHECKING:
    from .allocations import OpenAllocations
    from .region import Door, NativeRegion

VARIABLE = "LANEWISE_NATIVE"
SETTINGS = ("hot", "off", "always")
LONGEST_REST = 1 << 16
VISIT_STEPS = 12  # as long as a visit takes, in steps of the numpy engine, besides its registers


def setting() -> str:
    chosen = os.environ.get(VARIABLE) or SETTINGS[0]
    if chosen not in SETTINGS:
        raise InputError(f"{VARIABLE} is {chosen!r}; it may be {', '.join(SETTINGS)}")
    return chosen


def tiers(machine: Machine, limit: int, tick: Callable[[int], None]) -> Iterator[NativeTier | None]:
    """For one try after another. Observers see every step, so they get none."""
    if setting() != "off" and machine.observer is None:
        yield NativeTier(machine, limit, tick)
        yield NativeTier(machine, limit, tick, in_step=True)
    yield None


class NativeTier:
    """For one run. With `in_step`, all lanes pass every block together, so faults come in the scheduler's order."""

    def __init__(self, machine: Machine, limit: int, tick: Callable[[int], None], in_step: bool = False) -> None:
        self.machine, self.tick, self.in_step = machine, tick, in_step
        self.limit = limit - 5 * len(machine.program.steps)  # the last laps are the scheduler's, to find a deadlock in
        self.candidates, self.is_forced = candidates_of(machine.program), setting() == "always"
        self.allocations: OpenAllocations | None = None
        self.has_run = self.has_strayed = False

    def may_differ(self, error: Exception) -> bool:
        """Whether the numpy engine alone might have ended with another error, or with none."""
        return self.has_strayed or (self.has_run and tells_of_parting(error))

    def note(self, group: Group, first: int, count: int) -> None:
        self.candidates.turns += 1
        lanes = len(group.ctas) * len(group.warps) * WARP_SIZE
        self.candidates.by_pc[first].cold -= count + count * lanes // LANES_PER_HEAT

    def _region(self, pc: int) -> NativeRegion | None:
        candidate = self.candidates.by_pc[pc]
        return self.candidates.region(candidate) if candidate.cold <= 0 or self.is_forced else None

    def next_door(self, group: Group, others: Sequence[Group]) -> int:
        if group.steps >= self.limit or _ahead_of(group, others):
            return NO_STOP  # the limit would be looked at there, or another group get a turn
        if region := self._region(group.pc):
            for pc in region.after_holes[bisect_right(region.after_holes, group.pc) :]:
                if (door := region.door(pc)) and door.rest <= self.candidates.turns:
                    return pc
        return self.candidates.by_pc[group.pc].steps[-1].pc + 1

    def run(self, group: Group, others: Sequence[Group], stop: int) -> Handed | None:
        region = self._region(group.pc)
        door = region.door(group.pc) if region else None
        if not region or not door or door.rest > self.candidates.turns or group.steps >= self.limit:
            return None
        end = self._end(region, door, group, others, stop)
        if end <= door.block.number:
            return None
        from .allocations import OpenAllocations
        from .traits import Level
        from .visit import Visit

        self.allocations = self.allocations or OpenAllocations(self.machine.grid)
        least = Level.LANE if self.in_step else Level.CTA if group.batch.cluster_size > 1 else Level.BATCH
        visit, strayed = Visit(region, door, group, self.allocations), self.has_strayed
        self.has_run, self.has_strayed = True, not self.in_step
        is_done = visit.run(end, self.limit - group.steps, least, self.tick)
        self.has_strayed &= strayed or not is_done
        groups, gone = visit.groups()
        paid = (
            self.is_forced
            or visit.steps >= VISIT_STEPS + (len(door.takes) + len(door.writes & region.rows.offsets.keys())) // 2
        )
        self._judge(region, door, is_done and paid, [] if is_done else groups)
        for waiting in groups:  # at a step whose guard they have passed, which is all that compiled code does with it
            if waiting.pc in region.tested and (again := region.door(waiting.pc)):
                again.rest = max(again.rest, self.candidates.turns + 1)
        return Handed(groups, gone, visit.has_lapped)

    def _judge(self, region: NativeRegion, door: Door, paid: bool, stopped: list[Group]) -> None:
        """A door that did not pay rests, for longer each time. Lanes that stopped must get a turn with numpy."""
        if paid:
            door.penalty = max(door.penalty // 2, 1)
            return
        here = [region.door(group.pc) for group in stopped if group.frame.routine is region.routine]
        for resting in filter(None, dict.fromkeys([door, *here])):
            resting.rest = self.candidates.turns + resting.penalty
            resting.penalty = 1 if self.is_forced else min(8 * resting.penalty, LONGEST_REST)

    def _end(self, region: NativeRegion, door: Door, group: Group, others: Sequence[Group], stop: int) -> int:
        """The first block that the group may not enter, as the scheduler might choose another there."""
        from .traits import BlockKind, Level

        if len(others) == 1 and not self.in_step:
            return len(region.own)
        earlier = _ahead_of(group, others)
        behind = [other for other in earlier if other.is_mate_of(group)]
        floor = max((pc for other in behind if (pc := other.pc_in(group.frame)) is not None), default=-1)
        is_watched = any(not other.waiting for other in earlier)  # by lanes that would wake if memory changed
        for block in region.own:
            forbidden = (
                (is_watched and block.level >= Level.CTA and block.kind is not BlockKind.HOLE)
                or (bool(behind) and block.kind is BlockKind.EXIT)
                or (self.in_step and block.kind is BlockKind.CALL)
            )
            if block.number < door.block.number:
                floor = max(floor, block.pc) if forbidden else floor
            elif (
                forbidden
                or (block.steps or [block.first])[-1].pc >= stop
                or (block.kind is BlockKind.LATCH and block.first.next <= floor)
            ):
                return block.number
        return len(region.own)


def _ahead_of(group: Group, others: Sequence[Group]) -> list[Group]:
    """Those that would run first, if they could."""
    return [other for other in others if other is not group and other.position < group.position]


def tells_of_parting(error: Exception) -> bool:
    """Such a message says where lanes last parted, which compiled code does not note."""
    return isinstance(error, Fault) and error.kind in (Kind.DIVERGENCE, Kind.DEADLOCK)
