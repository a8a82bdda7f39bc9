"""Atomics on one or two bytes, which compilers make from an atomic on the word around them.

That word may reach past the end of the array. A card allocates whole words, and the other bytes keep their value.
"""

from __future__ import annotations

from lanewise.ptx import flow, ir

from .steps import Routine, Step

WORD = 4


def mark_subword_atomics(routine: Routine) -> None:
    """A 32-bit atomic may overhang if its address was rounded down to a word, and so may a load from there."""
    words = [step for step in routine.steps if [access.size for access in step.effects.accesses] == [WORD]]
    if not any("update" in step.effects.modes for step in words):
        return
    writers: dict[int, list[Step]] = {}
    for step in routine.steps:
        for slot in step.writes:
            writers.setdefault(slot, []).append(step)

    def roundings(step: Step) -> set[Step]:
        """Back through copies and conversions, to the instructions that cleared the address's low bits."""
        found = flow.reachable(
            (writer for slot in step.reads[step.effects.accesses[0].role or ""] for writer in writers.get(slot, ())),
            lambda user: (w for slot in user.reads.get("a", ()) if _keeps_address(user) for w in writers.get(slot, ())),
        )
        return {writer for writer in found if _rounds_down(writer)}

    atomic = {rounding for step in words if "update" in step.effects.modes for rounding in roundings(step)}
    for step in words:
        step.overhangs = "write" not in step.effects.modes and not atomic.isdisjoint(roundings(step))


def _keeps_address(step: Step) -> bool:
    return step.effects.pointer_from == ("a",)


def _rounds_down(step: Step) -> bool:
    mask = step.operands.get("b")
    return step.op.opcode == "and" and isinstance(mask, ir.Immediate) and mask.value % 2**32 == 2**32 - WORD
