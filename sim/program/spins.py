"""Loops that poll, and what in them has no bearing on whether they end, such as a back-off's counter and timer."""

from __future__ import annotations

from collections import defaultdict

from lanewise.sim.isa.effects import Control
from lanewise.sim.isa.refused import HEAP_FUNCTIONS

from .steps import Step

LONGEST = 300  # steps; a loop that only waits is short


def mark_polls(steps: list[Step]) -> None:
    """Gives each poll to the innermost loop round it."""
    _mark_quiet_calls(steps)
    unclaimed: list[Step] = []
    for step in steps:
        while step.control is Control.LATCH and unclaimed and unclaimed[-1].pc >= step.next:
            step.poll = unclaimed.pop()
        if step.poll:
            idle = _idle_steps(steps[step.next : step.pc + 1])
            step.ignored = frozenset(slot for other in idle for slot in other.writes)
            for other in idle:
                other.idle = True
        if step.polls:
            unclaimed.append(step)


def _mark_quiet_calls(steps: list[Step]) -> None:
    callers: dict[str | None, list[Step]] = defaultdict(list)
    for step in steps:
        if step.control is Control.CALL:
            callers[step.callee_name].append(step)
            step.calls_quietly = step.callee_name not in (None, *HEAP_FUNCTIONS)
    polling = [step for step in steps if step.polls]
    for step in polling:
        for call in callers.pop(step.routine.function.name, []):
            call.calls_quietly = False
            polling.append(call)


def _idle_steps(body: list[Step]) -> list[Step]:
    """The steps of a loop, its latch last, on which no effect and no way out of it depends."""
    if len(body) > LONGEST:
        return []
    inside = {step.pc: step for step in body}
    matters = {step.pc for step in body if step is body[-1] or not step.only_computes}
    matters |= {step.pc for step in body if not inside.keys() >= set(step.successors)}

    def next_that_matter(step: Step) -> set[int]:
        reached = list(step.successors)
        for pc in reached:
            reached += [] if pc in matters else [after for after in inside[pc].successors if after not in reached]
        return set(reached) & matters

    while True:
        needed = {slot for pc in matters for slot in inside[pc].used}
        rest = [step for step in body if step.pc not in matters]
        found = {step.pc for step in rest if needed.intersection(step.writes) or len(next_that_matter(step)) > 1}
        if not found:
            return rest
        matters |= found
