"""What the ISA leaves undefined once a request to cancel a cluster has failed."""

from __future__ import annotations

from numpy import ndarray as Array

from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.observer import Observer
from lanewise.sim.instructions.launch_control import succeeded
from lanewise.sim.program.steps import Step

from .report import Log


class LaunchControl(Observer):
    def __init__(self, log: Log) -> None:
        self.log = log
        self._has_failed: dict[Batch, Array] = {}  # for each thread, whether it has seen a failure
        self._has_succeeded = False

    @staticmethod
    def is_needed(steps: list[Step]) -> bool:
        return any(step.effects.cancels for step in steps)

    def start(self, batch: Batch) -> None:
        self._has_failed[batch] = batch.live & False

    def finish(self, batch: Batch) -> None:
        del self._has_failed[batch]

    def before(self, lanes: Lanes) -> None:
        step, has_failed = lanes.step, self._has_failed[lanes.batch]
        if step.effects.cancels and (index := lanes.first(lanes.take(has_failed).any(2, keepdims=True))):
            headline = "a warp asks to cancel a cluster after it has seen a request fail"
            part = "at", step.instruction, lanes.thread(index)
            self.log.fault(Kind.INVALID_OPERAND, headline, "leave the loop at the first failure", part)
        if "response" not in step.operands:
            return
        failed = ~succeeded(lanes.source("response")) & lanes.active
        self._has_succeeded |= bool((lanes.active & ~failed).any())
        if "is_canceled" not in step.op.modifiers:
            if failed.any():
                text = "the CTA of a request that failed is asked for, which the ISA leaves undefined"
                self.log.note("undefined", text, step.instruction)
            return
        has_failed.flat[lanes.threads[failed]] = True
        if not self._has_succeeded:
            most = lanes.machine.grid.resident_ctas
            text = f"no cluster is cancelled, so what follows a success is not checked: launch over {most:,} CTAs"
            self.log.note("uncancelled", text, step.instruction)
