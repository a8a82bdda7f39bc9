"""Atomics on one or two bytes are made from atomics on the word around them, which leave its other bytes alone."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.ir import Immediate
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.program.steps import Step
from lanewise.sim.program.subwords import WORD

from .memory_model import MemoryModel


class Subwords:
    """Which bytes of an atomic access count as untouched. It matters only beside accesses narrower than a word."""

    def __init__(self, model: MemoryModel) -> None:
        atomics = [step for step in model.strong if step.effects.strength == "atomic" and model.has_narrow_accesses]
        self.roundings = set(filter(_rounds_down, model.steps)) if atomics else set()
        self.steps = {step for step in atomics if self._may_be_partial(step)}
        # A swap of constants that changes nothing serves as a load.
        self._polls = {step for step in self.steps if "c" in step.operands and model.dependence.is_constant(step, "b")}
        self._unrounded: dict[Batch, Array] = {}  # each thread's latest address that was rounded down

    def _may_be_partial(self, step: Step) -> bool:
        if step.effects.modes == {"read"}:
            return bool(self.roundings)
        swaps = step.effects.update == "compare" and step.op.type.size <= 2 * WORD
        return step.effects.modes == {"update"} and (swaps or step.overhangs)

    def finish(self, batch: Batch) -> None:
        self._unrounded.pop(batch, None)

    def rounding(self, lanes: Lanes) -> None:
        if lanes.batch not in self._unrounded:
            self._unrounded[lanes.batch] = np.full(lanes.batch.live.shape, -1)
        addresses = np.broadcast_to(lanes.source("a").astype(np.int64), lanes.shape)
        self._unrounded[lanes.batch].flat[lanes.threads[lanes.active]] = addresses[lanes.active]

    def spared(self, lanes: Lanes, size: int) -> list[Array]:
        """A mask of lanes for each byte."""
        step = lanes.step
        if step.effects.modes == {"read"}:
            meant = lanes.take(self._unrounded.get(lanes.batch, np.full((1, 1, 1), -1))) - lanes.source("a").value
            return [(meant >= 0) & (meant < size) & (meant != byte) for byte in range(size)]
        changes = lanes.source("b")[0].view(f"u{size}")
        if step.effects.update == "compare":
            changes = changes ^ lanes.source("c").view(changes.dtype)
            changes = np.where(changes == 0, ~changes, changes) if step in self._polls else changes
        elif step.op.operation not in ("or", "xor", "add"):
            changes = ~changes if step.op.operation == "and" else ~np.zeros_like(changes)
        return [changes >> 8 * byte & 0xFF == 0 for byte in range(size)]


def _rounds_down(step: Step) -> bool:
    mask = step.operands.get("b")
    return step.op.opcode == "and" and isinstance(mask, Immediate) and -mask.value % 2**32 in (2, WORD)
