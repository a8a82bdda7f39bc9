"""Decides when a group runs compiled code."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

from lanewise.sim.engine.execute import PARTED
from lanewise.sim.engine.faults import StillRunning
from lanewise.sim.engine.group import Group
from lanewise.sim.engine.machine import Machine
from lanewise.sim.engine.tier import NO_STOP, Handed
from lanewise.specs.errors import InputError, RunError

from .allocations import OpenAllocations
from .heat import LANES_PER_HEAT, candidates_of
from .horizon import ahead_of, horizon
from .passage import Passage
from .region import Door, NativeRegion
from .traits import Level

VARIABLE = "LANEWISE_NATIVE"
SETTINGS = ("hot", "off", "always")
LONGEST_REST = 1 << 16
PASSAGE_STEPS = 60  # as long as a passage takes, in narrow steps of the numpy engine, besides its registers


class Undecided(RunError):
    """Only a run from the start, without compiled code, can tell whether the kernel is at fault."""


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
        self.has_strayed = False  # whether lanes have been handed back that were out of step
        self.has_spun = False  # whether a loop that does not poll has been blocked
        self.rest, self.penalty = 0, 1  # as a door's

    def may_differ(self, error: Exception) -> bool:
        """Whether the numpy engine alone might have ended with another error, or with none."""
        # Compiled code does not note where lanes part, and takes more laps to find that a loop is blocked.
        is_inexact = PARTED in str(error) or (self.has_spun and isinstance(error, StillRunning))
        return self.has_strayed or (self.allocations is not None and is_inexact) or isinstance(error, Undecided)

    def note(self, group: Group, first: int, count: int) -> None:
        self.candidates.warm(first, count, group.size)
        self.has_spun |= group.spins is not None and not group.spins.poll

    def _region(self, group: Group) -> NativeRegion | None:
        candidate = self.candidates.by_pc[group.pc]
        is_hot = self.is_forced or candidate.is_hot(group.size)
        return self.candidates.region(candidate) if is_hot and self.rest <= self.candidates.turns else None

    def next_door(self, group: Group, others: Sequence[Group]) -> int:
        if group.steps >= self.limit or ahead_of(group, others):
            return NO_STOP  # the limit would be looked at there, or another group get a turn
        if region := self._region(group):
            for pc in region.after_holes[bisect_right(region.after_holes, group.pc) :]:
                if (door := region.door(pc)) and door.rest <= self.candidates.turns:
                    return pc
        return self.candidates.by_pc[group.pc].steps[-1].pc + 1

    def run(self, group: Group, others: Sequence[Group], stop: int) -> Handed | None:
        region = self._region(group)
        door = region.door(group.pc) if region else None
        if not region or not door or door.rest > self.candidates.turns or group.steps >= self.limit:
            return None
        end = horizon(region.own, door.block.number, group, others, stop, calls=not self.in_step)
        if end <= door.block.number:
            return None
        self.allocations = self.allocations or OpenAllocations(self.machine.grid)
        least = Level.LANE if self.in_step else Level.CTA if group.batch.cluster_size > 1 else Level.BATCH
        passage, had_strayed = Passage(region, door, group, self.allocations), self.has_strayed
        self.has_strayed = not self.in_step  # as the passage may raise
        is_done = passage.run(end, self.limit - group.steps, least, self.tick)
        if not is_done and passage.has_split_warpgroup():
            raise Undecided("the warps of a warpgroup may have given a wgmma different descriptors")
        self.has_strayed &= had_strayed or not is_done
        handed = passage.handed()
        self._set_rests(region, door, passage, is_done)
        for waiting in handed.groups:  # they have passed a guard, which is all that compiled code does with that step
            if waiting.pc in region.tested and (again := region.door(waiting.pc)):
                again.rest = max(again.rest, self.candidates.turns + 1)
        return handed

    def _set_rests(self, region: NativeRegion, door: Door, passage: Passage, is_done: bool) -> None:
        """After a stop the numpy engine must get some turns in a row, and a door that did not pay is shut a while."""
        turns = self.candidates.turns
        self.rest = 0 if is_done else turns + self.penalty
        self.penalty = _next_penalty(self.penalty, is_done)
        if is_done and not self.is_forced:
            moved = len(door.takes) + len(door.writes & region.rows.offsets.keys())
            paid = passage.steps >= moved // 2 + PASSAGE_STEPS // (1 + passage.group.size // LANES_PER_HEAT)
            door.rest = 0 if paid else turns + door.penalty
            door.penalty = _next_penalty(door.penalty, paid)


def _next_penalty(penalty: int, went_well: bool) -> int:
    return max(penalty // 2, 1) if went_well else min(8 * penalty, LONGEST_REST)
