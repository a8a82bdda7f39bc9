"""Executes one step for one set of lanes, and gathers the lanes that a warp-wide step needs."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .faults import Kind
from .group import Group, blend, lane_bits, share_rectangle
from .lanes import EVERY_LANE, LANE, Lanes, Wait

PARTED = "the lanes parted at"


def guard_of(step: Step, group: Group) -> np.ndarray:
    assert step.guard is not None
    return ~group.registers[step.guard] if step.negated else group.registers[step.guard]


def execute(lanes: Lanes) -> Wait | None:
    step = lanes.step
    if lanes.observer:
        lanes.observer.before(lanes)
    operands = [read(lanes) for read in lanes.machine.bound[step.pc].readers]
    form = step.form
    if not form.is_effect:
        result = form.meaning(step.op, *operands)
    elif lanes.batch.backlog and step.effects.is_asynchronous:
        result = lanes.batch.backlog.issue(lanes, operands)
    else:
        result = form.meaning(lanes, step.op, *operands)
    if isinstance(result, Wait):
        return result
    write(lanes, result)
    return None


def write(lanes: Lanes, result: Any) -> None:
    """Lanes of the group that did not execute keep what they had."""
    step, group = lanes.step, lanes.group
    registers, writers = group.registers, lanes.machine.bound[step.pc].writers
    kept = [] if lanes.mask is group.mask else [(s, registers[s]) for s in step.writes]
    if len(writers) == 1:
        writers[0](lanes, result)
    elif writers:
        for writer, value in zip(writers, result, strict=True):
            writer(lanes, value)
    for slot, old in kept:
        assert lanes.mask is not None
        registers[slot] = blend(lanes.mask, registers[slot], old)
    if lanes.observer:
        lanes.observer.after(lanes)


def members_of(lanes: Lanes) -> np.ndarray:
    step = lanes.step
    if step.form.sync == "warp":
        return EVERY_LANE
    return lanes.source("membermask").view(np.uint32)


def absent(lanes: Lanes, members: np.ndarray) -> np.ndarray:
    """For each lane, the bits of the living lanes that it must execute this step with, and that are not here."""
    assert lanes.mask is not None
    here, living = lane_bits(lanes.mask), lane_bits(lanes.take(lanes.batch.live))
    if lanes.step.form.sync == "warp" and (index := lanes.first(living != EVERY_LANE)) is not None:
        lane = lowest_bit(lanes.at(~living, index))
        exists = lanes.warps[index[1]] * WARP_SIZE + lane < lanes.machine.grid.thread_count
        cause = f"{lanes.step.instruction.opcode} needs all 32 lanes of the warp, but lane {lane} "
        raise lanes.error(
            Kind.DIVERGENCE, index, cause + (f"has left{divergence_point(lanes)}" if exists else "is past the block")
        )
    return members & living & ~here


def divergence_point(lanes: Lanes) -> str:
    """A line of a message: where these lanes left the others."""
    step = lanes.group.diverged_at
    return f"\n  {PARTED} {lanes.machine.kernel.describe(step.instruction)}" if step else ""


def lowest_bit(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def meet(groups: list[Group], steps: list[Step]) -> np.ndarray | None:
    """Executes one warp-level instruction for lanes that stand at different copies of it, as `.sync` allows.

    Returns the lanes that went through, whose results are written, or None if none could.
    """
    share_rectangle(groups)
    parts = [Lanes(group) for group in groups]
    for part, step in zip(parts, steps, strict=True):
        part.step = step
    everyone = Lanes(groups[0])
    everyone.step, everyone.mask = steps[0], np.logical_or.reduce([part.active for part in parts])

    def combined(values: list[Any]) -> Any:
        total = values[0]
        for part, value in zip(parts[1:], values[1:], strict=True):
            total = None if value is None else np.where(part.active, value, total)
        return total

    members = combined([members_of(part) for part in parts])
    ready = everyone.mask & (absent(everyone, members) == 0) & (members >> LANE & 1 == 1)
    if not ready.any():
        return None
    operands = [combined(list(values)) for values in zip(*(part.sources() for part in parts), strict=True)]
    parts_ready = [part.only(ready) for part in parts]
    if observer := everyone.observer:
        for part in parts_ready:
            observer.before(part)
    result = steps[0].form.meaning(everyone.only(ready), steps[0].op, *operands)
    for part in parts_ready:
        write(part, result)
    return ready
