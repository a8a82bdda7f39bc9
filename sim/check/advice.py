"""Notes on legal code that is probably not what its author meant."""

from __future__ import annotations

from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.observer import Observer
from lanewise.sim.program.steps import Step

from .dependence import Dependence
from .report import Log, Note


class Advice(Observer):
    def __init__(self, dependence: Dependence, log: Log) -> None:
        self.dependence, self.log = dependence, log
        for step in dependence.program.steps:
            if step.effects.multiplies:
                self._check_operands(step)

    def advise(self, lanes: Lanes, kind: str, text: str) -> None:
        self._note(lanes.step, kind, text)

    def _note(self, step: Step, kind: str, text: str) -> None:
        log, instruction = self.log, step.instruction
        if (kind, log.cause(instruction)) not in log.notes:
            log.notes[kind, log.cause(instruction)] = Note(
                kind, text + log.at("at", instruction), log.place(instruction)
            )

    def _check_operands(self, step: Step) -> None:
        """A fragment that has one register twice, while a register loaded with it is never read."""
        routine, users = step.routine, self.dependence.users
        for role in ("a", "b"):
            slots = step.reads.get(role, [])
            for twice in {slot for slot in slots if slots.count(slot) > 1}:
                loads = (s for s in routine.steps if twice in s.writes)
                for unread in (slot for load in loads for slot in load.writes if (routine, slot) not in users):
                    given, lost = routine.registers[twice].name, routine.registers[unread].name
                    self._note(
                        step, "unread-operand", f"operand {role.upper()} has {given} twice, and {lost} is never read"
                    )
