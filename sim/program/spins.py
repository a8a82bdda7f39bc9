"""Finds what in a polling loop has no bearing on whether it ends, such as a back-off's counter and timer."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .decode import Step

LONGEST = 300  # steps; a loop that only waits is short


def idle_steps(body: list[Step]) -> list[Step]:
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
