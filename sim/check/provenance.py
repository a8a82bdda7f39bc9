"""Which variable or argument each pointer was derived from, whatever the order of the steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from lanewise.ptx import flow, ir
from lanewise.sim.program.steps import Routine, Step

from .dependence import Dependence, Slot

# A variable, or an offset in the kernel's parameters.
Origin = str | int

_ANYWHERE = "?"


class Provenance:
    def __init__(self, dependence: Dependence) -> None:
        self.dependence = dependence

    def of(self, step: Step, address: ir.Address) -> frozenset[Origin]:
        """Everything that an address may be derived from. Empty if that is not known."""
        found = frozenset(_held(step.routine, address.base, self._origins))
        return frozenset() if _ANYWHERE in found else found

    @cached_property
    def _origins(self) -> dict[Slot, set[Origin]]:
        known: dict[Slot, set[Origin]] = defaultdict(set)
        opaque: set[Slot] = set()  # written by something that might yield any pointer
        work = [step for step in self.dependence.program.steps if step.writes]
        for step in work:
            found = _derived(step, known)
            for slot in ((step.routine, written) for written in step.writes):
                if found is None:
                    opaque.add(slot)
                new = (found or set()) | ({_ANYWHERE} if slot in opaque and (found or known[slot]) else set())
                if not new <= known[slot]:
                    known[slot] |= new
                    work += [user for user, _ in self.dependence.users.get(slot, ()) if user.writes]
        return known


def _held(routine: Routine, operand: ir.Operand | None, known: dict[Slot, set[Origin]]) -> Iterable[Origin]:
    if isinstance(operand, ir.Symbol):
        return (operand.name,)
    return known.get((routine, routine.slot(operand)), ()) if isinstance(operand, ir.Register) else ()


def _derived(step: Step, known: dict[Slot, set[Origin]]) -> set[Origin] | None:
    """The origins of a step's result; None if it may be any pointer."""
    effects = step.effects
    if effects.accesses and not effects.pointer_from:
        return _loaded_argument(step)
    if not effects.pointer_from:
        return set() if step.op.type and step.op.type.kind == "float" else None

    def through(role: str) -> set[Origin]:
        return {origin for leaf in flow.leaves(step.operands[role]) for origin in _held(step.routine, leaf, known)}

    if effects.pointer_cancels and through(effects.pointer_cancels):
        return {_ANYWHERE}  # the distance between two pointers can carry one to the other's variable
    return set().union(*map(through, effects.pointer_from))


def _loaded_argument(step: Step) -> set[Origin] | None:
    access = step.effects.accesses[0]
    address = step.operands.get(access.role or "")
    if not (isinstance(address, ir.Address) and isinstance(address.base, ir.Symbol)):
        return None
    home = step.routine.symbols[address.base]
    is_pointer = home.space == "param" and access.size == 8 and len(step.writes) == 1
    return {home.offset + address.offset} if is_pointer else None
