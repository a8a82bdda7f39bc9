"""What can be told about a program's registers before it runs, ignoring the order of its steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property

from lanewise.ptx import flow
from lanewise.sim.isa.effects import Control
from lanewise.sim.program.steps import Program, Routine, Step

Slot = tuple[Routine, int]


class Dependence:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.users: dict[Slot, list[tuple[Step, str]]] = defaultdict(list)
        for step in program.steps:
            for role, slots in (*step.reads.items(), ("guard", [] if step.guard is None else [step.guard])):
                for slot in slots:
                    self.users[step.routine, slot].append((step, role))

    def uses(self, start: Step) -> Iterator[tuple[Step, str]]:
        """Each step, with the role there, that a result of `start` can reach through registers."""
        slots, seen = list(start.writes), set(start.writes)
        for slot in slots:
            for step, role in self.users.get((start.routine, slot), ()):
                yield step, role
                slots += [written for written in step.writes if written not in seen]
                seen.update(step.writes)

    def feeding(self, is_wanted: Callable[[Step, str], bool]) -> set[Step]:
        """Each step among whose `uses` is a wanted one. Found backwards, for all steps at once."""
        wanted = (slot for slot, users in self.users.items() if any(is_wanted(*user) for user in users))

        def sources(slot: Slot) -> Iterator[Slot]:
            return ((step.routine, used) for step in self._writers.get(slot, ()) for used in step.used)

        return {step for slot in flow.reachable(wanted, sources) for step in self._writers.get(slot, ())}

    @cached_property
    def steering(self) -> set[Step]:
        """The steps on whose results a branch depends."""
        return self.feeding(_is_branch)

    def is_spin(self, load: Step) -> bool:
        """Whether a loop that holds this load ends, or goes straight round again, by what it reads."""
        loops = self._loops.get(load.pc)
        if not loops or load not in self.steering:
            return False
        return any(
            branch.pc in loop and any(pc not in loop[:-1] for pc in branch.successors)
            for branch, role in self.uses(load)
            if _is_branch(branch, role)
            for loop in loops
        )

    @cached_property
    def _writers(self) -> dict[Slot, list[Step]]:
        found = defaultdict(list)
        for step in self.program.steps:
            for slot in step.writes:
                found[step.routine, slot].append(step)
        return found

    @cached_property
    def _loops(self) -> dict[int, list[range]]:
        """Those that hold each step."""
        found = defaultdict(list)
        for loop in (range(s.next, s.pc + 1) for s in self.program.steps if s.control is Control.LATCH):
            for pc in loop:
                found[pc].append(loop)
        return found

    def leads_to(self, start: Step, goal: Step) -> bool:
        steps = self.program.steps
        return start.routine is not goal.routine or goal.pc in flow.reachable(
            [start.pc], lambda pc: steps[pc].successors
        )


def _is_branch(step: Step, role: str) -> bool:
    return role == "guard" and step.control is not Control.NONE
