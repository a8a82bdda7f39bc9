"""Addresses that are valid, but not in the memory that their instruction must have."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx import ir
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.address_map import RANK_SHIFT
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import LANE, Lanes
from lanewise.sim.engine.memory import ABSENT, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.instructions.move import RANK_BITS
from lanewise.sim.isa.effects import Access
from lanewise.sim.program.steps import Step

from .report import Log


class Spaces(Observer):
    def __init__(self, log: Log) -> None:
        self.log = log

    @staticmethod
    def is_needed(launch: Launch, steps: list[Step]) -> bool:
        accesses = {access for step in steps for access in step.effects.accesses}
        return launch.is_clustered or any(
            a.confined == "global" or (a.confined and not a.space) or a.proxy == "tensormap" or a.mode == "sync"
            for a in accesses
        )

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        step, batch = lanes.step, lanes.batch
        is_confined = access.confined == "cta" or (access.mode == "sync" and bool(step.writes))
        for span in spans:
            space = span.region.space
            if access.confined == "global" and space == "shared":
                what, fix = "a vector atomic is for global memory, and this is shared", "update one element at a time"
                self._refuse(lanes, span.offsets != ABSENT, what, fix)
            elif access.confined == "cta" and space != "shared":
                what = f"{step.instruction.spelling} works only in shared memory, and this is {space}"
                self._refuse(lanes, span.offsets != ABSENT, what, "give it the address of a shared variable")
            elif access.proxy == "tensormap" and space in ("local", "shared"):
                fix = "pass it as a const __grid_constant__ parameter, or keep it in global or constant memory"
                self._refuse(lanes, True, f"a tensor map cannot be in {space} memory", fix)
            elif space == "shared" and batch.cluster_size > 1 and is_confined:
                is_remote = span.offsets // batch.shared_stride != lanes.ctas[:, None, None]
                what = f"{step.instruction.spelling} works only in the CTA's own shared memory, and this is another's"
                fix = "let that CTA execute it" if access.confined else "discard its result, with _"
                self._refuse(lanes, is_remote & (span.offsets != ABSENT), what, fix)

    def before(self, lanes: Lanes) -> None:
        step = lanes.step
        if step.operands.get("signal") is not None:
            self._check_signal(lanes)
        for access in step.effects.accesses if lanes.batch.cluster_size > 1 else ():
            if access.space in ("shared", "shared::cta") and isinstance(
                step.operands.get(access.role or ""), ir.Address
            ):
                # A card ignores the rank here. An offset that never had one is fine, and looks like rank 0.
                ranks = _rank(lanes, access.role or "")
                is_foreign = (ranks != 0) & (ranks != lanes.take(lanes.batch.ranks)) & (access.lanes > LANE)
                what = "another CTA's address is used as .shared::cta, and so reaches this CTA's own memory"
                self._refuse(lanes, is_foreign, what, "use .shared::cluster, or a generic address")

    def _check_signal(self, lanes: Lanes) -> None:
        """Of a copy or a store that signals an mbarrier."""
        step = lanes.step
        data = step.effects.accesses[0]
        is_store = data.proxy == "generic"
        if is_store and lanes.batch.cluster_size == 1:
            self._refuse(
                lanes, True, f"{step.op.opcode}.async needs a cluster of several CTAs", "store and arrive plainly"
            )
        if lanes.batch.cluster_size == 1 or step.op.multicast:
            return
        target = _rank(lanes, data.role or "")
        what = "the data and the mbarrier that counts it are in different CTAs"
        is_far = target ^ _rank(lanes, "signal") > (step.op.cta_group == "cta_group::2")
        self._refuse(lanes, is_far, what, "map both addresses to the CTA that gets the data")
        is_between = data.mode == "update" if is_store else step.effects.accesses[1].space == "shared::cta"
        if is_between and lanes.first(target == lanes.take(lanes.batch.ranks)):
            text = "this is aimed at the CTA's own shared memory, and the ISA defines it only for another's"
            self.log.note("undefined", text, step.instruction)

    def _refuse(self, lanes: Lanes, wrong: Array | bool, headline: str, fix: str) -> None:
        if np.any(wrong) and (index := lanes.first(wrong)):
            part = "at", lanes.step.instruction, lanes.thread(index)
            self.log.fault(Kind.INVALID_OPERAND, headline, fix, part, count=int((lanes.active & wrong).sum()))


def _rank(lanes: Lanes, role: str) -> Array:
    return (lanes.source(role).value & RANK_BITS) >> RANK_SHIFT
