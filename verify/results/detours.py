"""Branches that data decides. The run takes one side, so a proof can go on only if the other could do little harm."""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from functools import lru_cache

from lanewise.sim.isa.effects import Control
from lanewise.sim.program.steps import Program, Step

BRANCHES = (Control.JUMP, Control.EXIT)


@dataclass(frozen=True)
class Detour:
    """The steps between a branch and the one where all its paths have come together."""

    join: int  # past the last step, if they all exit
    changed: tuple[int, ...]  # the slots that they may write, and that matter afterwards
    waits: bool  # whether they loop, or test an mbarrier


def is_private(step: Step) -> bool:
    """Whether it only computes in its own lane's registers."""
    return not (step.form.is_effect or step.form.sync or step.effects.accesses)


def tests_mbarrier(step: Step) -> bool:
    return step.effects.polls and step.effects.modes == {"sync"}


@lru_cache(maxsize=1024)
def detour_of(program: Program, branch: Step) -> Detour | None:
    """None if a path does anything but compute in one lane's registers and wait for an mbarrier."""
    steps, end = program.steps, len(program.steps)

    def successors(step: Step) -> set[int]:
        return {*step.successors, *[end] * (step.control is Control.EXIT)}

    waiting, inside = sorted(successors(branch)), {branch.pc: branch}
    while len(waiting) > 1 or (waiting and waiting[0] != end and steps[waiting[0]].control is Control.LATCH):
        step = steps[heapq.heappop(waiting)]
        if not (is_private(step) or tests_mbarrier(step) or step.control in (*BRANCHES, Control.LATCH)):
            return None
        inside[step.pc] = step
        for pc in successors(step) - inside.keys() - set(waiting):
            heapq.heappush(waiting, pc)
    if not waiting:
        return None
    written = {slot for step in inside.values() for slot in step.writes}
    waits = any(step.control is Control.LATCH or tests_mbarrier(step) for step in inside.values())
    return Detour(waiting[0], tuple(written.intersection(program.live(waiting[0]) if waiting[0] != end else ())), waits)
