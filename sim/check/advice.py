"""Notes on legal code that is probably not what its author meant."""

from __future__ import annotations

import numpy as np

from lanewise.sim.address_map import RANK_SHIFT
from lanewise.sim.engine.lanes import LANE, Lanes
from lanewise.sim.engine.memory import ABSENT, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access, Depends
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .dependence import Dependence
from .report import Log

_BELOW_TF32 = 0x1FFF
_TF32 = "tf32 keeps 10 bits of a float32's 23, and the product drops bits that these operands have"


class Advice(Observer):
    def __init__(self, dependence: Dependence, log: Log) -> None:
        self.dependence, self.log = dependence, log
        self._watched: set[Step] = set()  # whose operands may yet earn a note
        for step in dependence.program.steps:
            if step.effects.multiplies:
                self._check_operands(step)
            if step.effects.arrives and step.effects.may_complete:
                self._check_state(step)
            if _is_tf32(step) or _leaves_rows(step) or self._only_names_members(step):
                self._watched.add(step)

    def advise(self, lanes: Lanes, kind: str, text: str) -> None:
        self.log.note(kind, text, lanes.step.instruction)

    def _note(self, step: Step, kind: str, text: str) -> None:
        self.log.note(kind, text, step.instruction)
        cause = self.log.cause(step.instruction)
        self._watched = {other for other in self._watched if self.log.cause(other.instruction) != cause}

    def before(self, lanes: Lanes) -> None:
        step = lanes.step
        if step not in self._watched:
            return
        if step.effects.multiplies:
            described = {access.role for access in step.effects.accesses}
            words = (lanes.group.registers[slot] for role in {"a", "b"} - described for slot in step.reads[role])
            if any(lanes.first(word.view(np.uint32) & _BELOW_TF32 != 0) for word in words):
                self._note(step, "tf32", _TF32)
        elif step.effects.accesses:
            self._check_unused_rows(lanes)
        elif (lanes.active != lanes.take(lanes.machine.grid.exists)).any(where=lanes.active.any(2, keepdims=True)):
            text = (
                "activemask gives the lanes that happen to be together, which may be fewer than took this path. "
                "Take the mask from a ballot before the lanes part"
            )
            self._note(step, "activemask", text)

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        for span in spans if lanes.step in self._watched and lanes.step.effects.multiplies else ():
            starts = span.offsets[:1][span.offsets[:1] != ABSENT]  # the first CTA will do
            words = span.region.bytes.view(np.uint32)[starts[:, None] // 4 + np.arange(size // 4)]
            if (words & _BELOW_TF32).any():
                self._note(lanes.step, "tf32", _TF32)

    def _check_unused_rows(self, lanes: Lanes) -> None:
        shared, rows = lanes.batch.shared, lanes.step.effects.accesses[0]
        offsets = lanes.source("row").value % (1 << RANK_SHIFT) - shared.start
        if lanes.first((rows.lanes <= LANE) & ((offsets < 0) | (offsets >= shared.size))):
            text = f"lanes {rows.lanes} to 31 point outside shared memory: unused, but on sm_75 they must be valid"
            self._note(lanes.step, "portability", text)

    def _only_names_members(self, step: Step) -> bool:
        """Code that looks at an activemask, or elects a lane for an atomic, works with whichever lanes it gets."""
        if step.effects.depends is not Depends.SCHEDULE or step.effects.accesses or step.reads or not step.writes:
            return False
        users = [user for slot in step.writes for user in self.dependence.users.get((step.routine, slot), ())]
        if not users or any(role != "membermask" for _, role in users):
            return False
        return not any("update" in user.effects.modes for user, _ in self.dependence.uses(step))

    def _check_state(self, arrival: Step) -> None:
        users = (user for slot in arrival.writes for user, _ in self.dependence.users.get((arrival.routine, slot), ()))
        for user in users:
            if "pending_count" in user.op.modifiers:
                text = "the ISA defines the pending count only of the state from an arrival with .noComplete"
                self.log.note("undefined", text, user.instruction)

    def _check_operands(self, step: Step) -> None:
        """A fragment that has one register twice, while a register loaded with it is never read."""
        routine, users = step.routine, self.dependence.users
        for role in ("a", "b"):
            slots = step.reads.get(role, [])
            for twice in {slot for slot in slots if slots.count(slot) > 1}:
                loads = (s for s in routine.steps if twice in s.writes)
                for unread in (slot for load in loads for slot in load.writes if (routine, slot) not in users):
                    given, lost = routine.registers[twice].name, routine.registers[unread].name
                    self.log.note(
                        "unread-operand",
                        f"operand {role.upper()} has {given} twice, and {lost} is never read",
                        step.instruction,
                    )


def _is_tf32(step: Step) -> bool:
    return step.effects.multiplies and "tf32" in step.op.modifiers


def _leaves_rows(step: Step) -> bool:
    return any(access.is_row and access.mode == "read" and access.lanes < WARP_SIZE for access in step.effects.accesses)
