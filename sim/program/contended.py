"""The polling loops in which CTAs may contend with one another."""

from __future__ import annotations

from lanewise.sim.isa.effects import Control

from .spins import LONGEST
from .steps import Program, Step


def _is_global(step: Step) -> bool:
    return any(access.may_be_global for access in step.effects.accesses)


def may_be_contended(program: Program, latch: Step) -> bool:
    """Whether a step closes a loop that polls global memory, and branches on what it finds."""
    poll = latch.poll
    if poll is None or not (poll.control is Control.CALL or _is_global(poll)):
        return False
    if latch.pc - latch.next > LONGEST:
        return True  # too long to be worth following
    body = program.steps[latch.next : latch.pc]
    # The answer may pass through shared memory, a local variable or a call's result.
    sources = (step for step in body if step.polls or (step.effects.accesses and not _is_global(step)))
    found = {slot for step in sources for slot in step.writes}
    while more := {slot for step in body if found.intersection(step.used) for slot in step.writes} - found:
        found |= more
    return any(step.control is not Control.NONE and found.intersection(step.used) for step in body)


def only_waits(program: Program, latch: Step) -> bool:
    """Whether a loop carries no value from lap to lap, and writes nothing for other CTAs but by its poll."""
    body = program.steps[latch.next : latch.pc]
    carried = {slot for step in body for slot in step.writes}.intersection(program.live(latch.next)) - latch.ignored
    writes = any(_is_global(step) and step.effects.modes != {"read"} for step in body if step is not latch.poll)
    return not (carried or writes or any(step.control is Control.CALL for step in body))
