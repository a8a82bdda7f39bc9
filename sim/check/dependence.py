"""What can be told about a program's registers before it runs, ignoring the order of its steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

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

    def branches_on(self, load: Step) -> list[Step]:
        return [step for step, role in self.uses(load) if role == "guard" and step.control is not Control.NONE]

    def is_spin(self, load: Step) -> bool:
        """Whether a loop that holds this load ends, or goes straight round again, by what it reads."""
        loops = [range(s.next, s.pc + 1) for s in self.program.steps if s.control is Control.LATCH]
        return any(
            load.pc in loop and branch.pc in loop and any(pc not in loop[:-1] for pc in branch.successors)
            for branch in self.branches_on(load)
            for loop in loops
        )

    def leads_to(self, start: Step, goal: Step) -> bool:
        steps = self.program.steps
        return start.routine is not goal.routine or goal.pc in flow.reachable(
            [start.pc], lambda pc: steps[pc].successors
        )
