"""What can be told about a program's registers before it runs, ignoring the order of its steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from lanewise.ptx import flow, ir
from lanewise.sim.program.decode import Control, Program, Routine, Step

Slot = tuple[Routine, int]
# Where a pointer comes from: a variable, or an offset in the kernel's parameters.
Origin = str | int

_KEEPS_POINTERS = {"mov", "cvta", "cvt", "add", "sub", "mad", "selp", "and", "or", "xor", "mapa"}
_ANYWHERE = "?"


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

    def origins(self, step: Step, address: ir.Address) -> frozenset[Origin]:
        """Everything that an address may be derived from. Empty if that is not known."""
        found = frozenset(self._of(step.routine, address.base, self._origins))
        return frozenset() if _ANYWHERE in found else found

    def _of(self, routine: Routine, operand: ir.Operand | None, known: dict[Slot, set[Origin]]) -> Iterable[Origin]:
        if isinstance(operand, ir.Symbol):
            return (operand.name,)
        return known.get((routine, routine.slot(operand)), ()) if isinstance(operand, ir.Register) else ()

    @cached_property
    def _origins(self) -> dict[Slot, set[Origin]]:
        known: dict[Slot, set[Origin]] = defaultdict(set)
        opaque: set[Slot] = set()  # written by something that might yield any pointer
        work = [step for step in self.program.steps if step.writes]
        for step in work:
            found = self._derived(step, known)
            for slot in ((step.routine, written) for written in step.writes):
                if found is None:
                    opaque.add(slot)
                new = (found or set()) | ({_ANYWHERE} if slot in opaque and (found or known[slot]) else set())
                if not new <= known[slot]:
                    known[slot] |= new
                    work += [user for user, _ in self.users.get(slot, ()) if user.writes]
        return known

    def _derived(self, step: Step, known: dict[Slot, set[Origin]]) -> set[Origin] | None:
        instruction, routine = step.instruction, step.routine
        sources = instruction.operands[1:]
        if instruction.opcode == "ld" and routine.function.is_entry and len(step.writes) == 1:
            address = sources[0]
            if (
                isinstance(address, ir.Address)
                and isinstance(address.base, ir.Symbol)
                and address.base.name in routine.formals
            ):
                start = self.program.kernel.parameter_offsets[routine.formals.index(address.base.name)]
                return {start + address.offset + address.base.offset} if step.op.type.bits == 64 else None
        if instruction.opcode not in _KEEPS_POINTERS:
            return None
        each = [{o for leaf in flow.leaves(source) for o in self._of(routine, leaf, known)} for source in sources]
        if instruction.opcode == "sub" and each[1]:
            return {_ANYWHERE}  # the distance between two pointers can carry one to the other's variable
        return set().union(*(each[2:] if instruction.opcode == "mad" else each))
