"""setmaxnreg: a warpgroup executes it as one, and an increase waits until the CTA's pool has the registers."""

from __future__ import annotations

import math
from collections import deque
from itertools import groupby

import numpy as np

from lanewise.ptx.ir import Immediate
from lanewise.ptx.kernel import Kernel
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.observer import Observer
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import REGISTERS_PER_MULTIPROCESSOR, WARP_SIZE

from .report import Log

_GRAIN = 8
_WARPGROUP = 4


def _at_launch(kernel: Kernel, changes: list[Step]) -> int | None:
    """Each thread's registers, as ptxas 13.0 chooses them. None if it cannot tell, and so ignores setmaxnreg."""
    limits = list(kernel.directive("maxnreg") or ())
    bound, ctas = kernel.directive("maxntid") or kernel.directive("reqntid"), kernel.directive("minnctapersm")
    if bound and (ctas or limits):
        threads = -(-math.prod(bound) // (_WARPGROUP * WARP_SIZE)) * _WARPGROUP * WARP_SIZE
        limits.append(REGISTERS_PER_MULTIPROCESSOR // (threads * math.prod(ctas or ())) // _GRAIN * _GRAIN)
    if not limits:
        return None
    return min(-(-min(limits) // _GRAIN) * _GRAIN, max(map(_count, changes)))


def _count(step: Step) -> int:
    count = step.operands["count"]
    assert isinstance(count, Immediate)
    return count.value


class RegisterPool(Observer):
    """No bit depends on it, so the run never waits. Each CTA's changes are played again when it has ended."""

    def __init__(self, steps: list[Step], log: Log) -> None:
        changes = [step for step in steps if step.effects.registers]
        self.log, self.at_launch = log, _at_launch(log.kernel, changes)
        self._changes: dict[Batch, list[list[list[Step]]]] = {}  # by CTA and warp
        if self.at_launch is None:
            text = "ptxas ignores setmaxnreg without .maxnreg, or .minnctapersm (__launch_bounds__ with both numbers)"
            log.note("ignored", text, changes[0].instruction)

    def start(self, batch: Batch) -> None:
        self._changes[batch] = [[[] for _ in range(batch.warp_count)] for _ in range(batch.cta_count)]

    def before(self, lanes: Lanes) -> None:
        if lanes.step.effects.registers:
            for row, column in np.argwhere(lanes.active.any(2)):
                self._changes[lanes.batch][lanes.ctas[row]][lanes.warps[column]].append(lanes.step)

    def finish(self, batch: Batch) -> None:
        changes = self._changes.pop(batch)
        for cta, warps in enumerate(changes):
            if (not cta or warps != changes[cta - 1]) and self._are_aligned(batch, cta, warps) and self.at_launch:
                self._play(batch, cta, [deque(own) for own in warps], [self.at_launch] * len(warps))

    def _are_aligned(self, batch: Batch, cta: int, warps: list[list[Step]]) -> bool:
        """Triton gives the warps of a warpgroup their own copies, and some of them more that change nothing."""
        warps = [[next(repeats) for _, repeats in groupby(own, _count)] for own in warps]
        for warp, own in enumerate(warps):
            first = warps[warp - warp % _WARPGROUP]
            if list(map(_count, own)) != list(map(_count, first)):
                unlike = (a for a, b in zip(own, first, strict=False) if _count(a) != _count(b))
                step = next(unlike, max(own, first, key=len)[-1])
                headline = "the warps of a warpgroup do not all execute the same setmaxnreg"
                part = "at", step.instruction, batch.thread(cta, warp, 0)
                self.log.fault(Kind.DIVERGENCE, headline, "branch to it by warpgroup, not by warp or thread", part)
                return False
        return True

    def _play(self, batch: Batch, cta: int, waiting: list[deque[Step]], held: list[int]) -> None:
        """Each pass makes every decrease that is due, and then grants the smallest increase."""
        pool = sum(held)
        while due := [(_count(own[0]) - held[warp], warp) for warp, own in enumerate(waiting) if own]:
            more, warp = min(due)
            step = waiting[warp].popleft()
            count = _count(step)
            part = "at", step.instruction, batch.thread(cta, warp, 0)
            if more and (more > 0) != (step.effects.registers == "inc"):
                headline = (
                    f"setmaxnreg.{step.effects.registers} asks for {count} registers, and the warp has {held[warp]}"
                )
                fix = self.log.language.unless_automatic("use .inc for more registers, and .dec for fewer")
                self.log.fault(Kind.INVALID_OPERAND, headline, fix, part)
                return
            if sum(held) + more > pool:
                wanted = sum(held) + sum(more for more, _ in due)
                headline = (
                    f"setmaxnreg waits for ever: the CTA's warps ask for {wanted * WARP_SIZE:,} registers in all, "
                    f"and it has {pool * WARP_SIZE:,}"
                )
                self.log.fault(Kind.DEADLOCK, headline, "ask for fewer, or let other warps give up more", part)
                return
            held[warp] = count
