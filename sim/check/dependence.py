"""What can be told about a program's values before it runs, ignoring the order of its steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from lanewise.ptx import flow, ir
from lanewise.ptx.launches.addresses import function_address
from lanewise.sim.isa.effects import Control
from lanewise.sim.program.steps import Program, Routine, Step

Slot = tuple[Routine, int]  # a register; or, counted from -1 downwards, one of the routine's formals

_TERMS = {"add": "ab", "sub": "a", "fma": "c", "mad": "c"}
_CARRIERS = ("cvt", "min", "max", "and", "selp")  # a sum that is converted, clamped or wrapped is still one
_LONGEST_SUM = 8


@dataclass(frozen=True, eq=False)
class Detour:
    """A branch whose paths join again having only computed values, so that it is no more than a selection."""

    head: Step
    end: int
    writes: frozenset[int]  # the slots whose values it decides
    writes_memory: bool  # the thread's own


def is_private(step: Step) -> bool:
    """Whether its accesses are spelled as the thread's own, or as constants."""
    return all((access.space or "").startswith(("local", "param", "const")) for access in step.effects.accesses)


class Dependence:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.users: dict[Slot, list[tuple[Step, str]]] = defaultdict(list)
        self._calls: dict[Routine, list[Step]] = defaultdict(list)
        self._formals: dict[Step, Slot] = {}  # of each load and store of an argument or a result
        if len(program.routines) > 1:
            self._link_calls()
        for step in program.steps:
            for role, slots in (*step.reads.items(), ("guard", [] if step.guard is None else [step.guard])):
                for slot in slots:
                    self.users[step.routine, slot].append((step, role))
            if step.writes and step in self._formals:
                self.users[self._formals[step]].append((step, "formal"))

    def _link_calls(self) -> None:
        passed: dict[tuple[Routine, int], Slot] = {}
        for step in self.program.steps:
            callees = self._callees(step) if step.control is Control.CALL else []
            for callee in callees:
                self._calls[callee].append(step)
            if len(callees) == 1:
                passed |= {(step.routine, home.offset): (callees[0], ~i) for i, home in enumerate(step.passed)}
        for step in self.program.steps:
            address = step.operands.get("a") if step.effects.accesses else None
            if isinstance(address, ir.Address) and isinstance(address.base, ir.Symbol):
                home = step.routine.symbols[address.base]
                if home.base == "formal":
                    self._formals[step] = step.routine, ~home.index
                elif home.base == "frame" and (step.routine, home.offset) in passed:
                    self._formals[step] = passed[step.routine, home.offset]

    def _callees(self, call: Step) -> list[Routine]:
        """Those with a body that it may reach."""
        target, known = call.operands.get("function"), self.program.callees
        found = [known.get(function_address(target.name))] if isinstance(target, ir.Symbol) else list(known.values())
        return [callee for callee in found if callee and callee.steps]

    def passes_on(self, step: Step) -> bool:
        """Whether it only moves an argument or a result of a call."""
        return step in self._formals

    def _results(self, step: Step) -> list[Slot]:
        if step in self._formals and not step.writes:
            return [self._formals[step]]
        return [(step.routine, slot) for slot in step.writes]

    def _sources(self, step: Step) -> list[Slot]:
        if step in self._formals and step.writes:
            return [self._formals[step]]
        return [(step.routine, slot) for slot in step.used]

    def uses(self, *starts: Step) -> Iterator[tuple[Step, str]]:
        """Each step, with the role there, that a result of these can reach through registers and calls."""
        slots = flow.reachable(
            (slot for start in starts for slot in self._results(start)),
            lambda slot: (result for step, _ in self.users.get(slot, ()) for result in self._results(step)),
        )
        return (user for slot in slots for user in self.users.get(slot, ()))

    def feeding(self, is_wanted: Callable[[Step, str], bool]) -> set[Step]:
        """Each step among whose `uses` is a wanted one. Found backwards, for all steps at once."""
        wanted = (slot for slot, users in self.users.items() if any(is_wanted(*user) for user in users))

        def sources(slot: Slot) -> Iterator[Slot]:
            return (source for step in self._writers.get(slot, ()) for source in self._sources(step))

        return {step for slot in flow.reachable(wanted, sources) for step in self._writers.get(slot, ())}

    @cached_property
    def steering(self) -> set[Step]:
        """The steps on whose results a branch depends."""
        return self.feeding(_is_branch)

    @cached_property
    def deciding(self) -> set[Step]:
        return self.feeding(self.decides)

    def decides(self, step: Step, role: str) -> bool:
        """Whether that operand bears on what the thread does next, or is shown to the rest of its CTA."""
        if _is_branch(step, role):
            detour = self.detours.get(step.pc)
            return not detour or bool(detour.writes) or detour.writes_memory
        is_output = role == "b" and all(access.space == "global" for access in step.effects.accesses)
        return step.form.is_effect and not (is_output or self.passes_on(step))

    def is_spin(self, load: Step) -> bool:
        """Whether a loop that holds this load ends, or goes straight round again, by what it reads."""
        places = flow.reachable([load], lambda step: self._calls.get(step.routine, ()))
        loops = [loop for step in places for loop in self._loops.get(step.pc, ())]
        if not loops or load not in self.steering:
            return False
        return any(
            branch.pc in loop and any(pc not in loop[:-1] for pc in branch.successors)
            for branch, role in self.uses(load)
            if _is_branch(branch, role)
            for loop in loops
        )

    def is_constant(self, step: Step, role: str) -> bool:
        writers = (
            writer for slot in step.reads.get(role, ()) for writer in self._writers.get((step.routine, slot), ())
        )
        return all(writer.effects.moves and not writer.used for writer in writers)

    def terms(self, step: Step, role: str, is_sum: bool = False) -> dict[Step, bool]:
        """The plain loads whose values are terms of an operand, if that is a sum, and whether only through a shuffle.

        `is_sum` says that the operand goes on to be a term of one.
        """
        found: dict[Step, bool] = {}
        frontier = {(slot, is_sum, False) for slot in step.reads[role]}
        for _ in range(_LONGEST_SUM):
            writers = [
                (w, added, shuffled)
                for slot, added, shuffled in frontier
                for w in self._writers.get((step.routine, slot), ())
            ]
            for writer, added, shuffled in writers:
                if added and writer.effects.modes == {"read"} and not is_private(writer) and not writer.form.sync:
                    found[writer] = shuffled and found.get(writer, True)
            frontier = {
                (slot, added or writer.op.opcode in _TERMS, shuffled or writer.op.opcode == "shfl")
                for writer, added, shuffled in writers
                for name in _summed(writer)
                for slot in writer.reads.get(name, ())
            }
        return found

    @cached_property
    def detours(self) -> dict[int, Detour]:
        """The outermost one that holds each step."""
        found: dict[int, Detour] = {}
        for step in self.program.steps:
            is_new = step.control is Control.JUMP and step.guard is not None and step.pc not in found
            if is_new and (detour := self._detour(step)):
                found.update(dict.fromkeys(range(step.pc, detour.end), detour))
        return found

    def _detour(self, head: Step) -> Detour | None:
        ahead, inside = set(head.successors), []
        while len(ahead) > 1:
            step = self.program.steps[min(ahead)]
            is_load = step.effects.modes == {"read"} and bool(step.writes) and step.form.sync is None
            is_quiet = (is_load and not step.effects.polls) or (step.effects.accesses and is_private(step))
            if not (step.only_computes or is_quiet or (step.control is Control.LATCH and step.next > head.pc)):
                return None
            inside.append(step)
            ahead = {pc for pc in (*ahead, *step.successors) if pc > step.pc}
        end = min(ahead)
        if len(inside) < end - head.pc - 1:
            return None  # other paths run through it
        writes = {slot for step in inside for slot in step.writes}.intersection(self.program.live(end))
        return Detour(head, end, frozenset(writes), any("write" in step.effects.modes for step in inside))

    @cached_property
    def _writers(self) -> dict[Slot, list[Step]]:
        found = defaultdict(list)
        for step in self.program.steps:
            for slot in self._results(step):
                found[slot].append(step)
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
        return bool(self.onward(start, [goal]))

    def onward(self, start: Step, goals: Iterable[Step]) -> list[Step]:
        """Those of the goals that may be executed after `start`."""
        reached = flow.reachable([start], self._following)
        return [goal for goal in goals if goal in reached]

    def ahead_of(self, start: Step, stops: set[Step]) -> set[Step]:
        """The steps that may be executed after `start` and before any of `stops`."""
        reached = flow.reachable(self._following(start), lambda step: [] if step in stops else self._following(step))
        return set(reached) - stops

    def _following(self, step: Step) -> list[Step]:
        pcs = list(step.successors)
        if step.control is Control.CALL:
            pcs += [callee.entry for callee in self._callees(step)]
        elif step.control is Control.RETURN:
            pcs += [call.next for call in self._calls[step.routine]]
        return [self.program.steps[pc] for pc in pcs]


def _summed(step: Step) -> str:
    """The roles of the operands that are terms of its result, or pass into it."""
    opcode = step.op.opcode
    return "a" if opcode == "shfl" else _TERMS.get(opcode, "ab" * (step.effects.moves or opcode in _CARRIERS))


def _is_branch(step: Step, role: str) -> bool:
    return role == "guard" and step.control is not Control.NONE
