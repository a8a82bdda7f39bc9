"""The register rules of wgmma: fence before it, and leave its accumulators alone until the wait."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.observer import Observer
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .races.clocks import Agent
from .races.ordering import Ordering
from .report import Finding, Log


@dataclass(frozen=True, eq=False)
class Mark:
    """A number for each (CTA, warp), shared by the registers that one step wrote."""

    values: Array
    step: Step


@dataclass
class Accumulators:
    fenced_at: Array  # each warp's time at its latest wgmma.fence
    flying: dict[int, Mark] = field(default_factory=dict)  # by slot: the number of the wgmma that wrote it
    touched: dict[int, Mark] = field(default_factory=dict)  # by slot: when another instruction last wrote it


class WgmmaRules(Observer):
    """Compilers move accumulators about in flight and ptxas removes those moves, so a `mov` only passes marks on."""

    def __init__(self, ordering: Ordering, steps: list[Step], log: Log) -> None:
        self.ordering, self.log = ordering, log
        self.states: dict[Batch, Accumulators] = {}
        self.multiplies = {step for step in steps if step.effects.issues == "wgmma"}
        self.routines = {step.routine for step in self.multiplies}
        self.accumulators = {slot for step in self.multiplies for slot in step.writes}

    def start(self, batch: Batch) -> None:
        self.states[batch] = Accumulators(np.zeros(batch.live.shape[:2], np.int32))

    def _per_warp(self, batch: Batch, values: Array) -> Array:
        return values.reshape(batch.live.shape)[..., 0]

    def after(self, lanes: Lanes) -> None:
        step, state = lanes.step, self.states[lanes.batch]
        if step.routine not in self.routines:
            return
        knowledge = self.ordering.batches[lanes.batch]
        if step in self.multiplies:
            self._check_fenced(lanes, state)
            self._mark(lanes, state.flying, self._per_warp(lanes.batch, knowledge.issued["wgmma"]))
        elif step.effects.fence == "registers":
            state.fenced_at[self._warps(lanes)] = self.ordering.now
        elif step.effects.waits == "wgmma":
            done = self._per_warp(lanes.batch, knowledge.own[Agent.WGMMA])
            landed = {mark for mark in set(state.flying.values()) if (mark.values <= done).all()}
            state.flying = {slot: mark for slot, mark in state.flying.items() if mark not in landed}
        elif step.effects.moves:
            marks = [state.flying[slot] for slot in step.reads["a"] if slot in state.flying]
            if marks or not state.flying.keys().isdisjoint(step.writes):
                self._mark(lanes, state.flying, marks[0].values if marks else 0, marks[0].step if marks else None)
        else:
            if state.flying:
                self._check_landed(lanes, state, self._per_warp(lanes.batch, knowledge.own[Agent.WGMMA]))
            if not self.accumulators.isdisjoint(step.writes):
                self._mark(lanes, state.touched, self.ordering.now)

    def _warps(self, lanes: Lanes) -> Array:
        """The (CTA, warp) mask of the batch's warps that have lanes here."""
        here = np.zeros(lanes.batch.live.shape[:2], bool)
        here[lanes.ctas[:, None], lanes.warps] = True if lanes.mask is None else lanes.mask.any(2)
        return here

    def _mark(self, lanes: Lanes, marks: dict[int, Mark], values: Array | int, by: Step | None = None) -> None:
        here = self._warps(lanes)
        new: dict[Mark | None, Mark] = {}
        for slot in lanes.step.writes:
            old = marks.get(slot)
            if old not in new:
                step = by or (old.step if old and lanes.step.effects.moves else lanes.step)
                new[old] = Mark(np.where(here, values, old.values if old else 0), step)
            marks[slot] = new[old]

    def _check_landed(self, lanes: Lanes, state: Accumulators, done: Array) -> None:
        used = (slot for slots in lanes.step.reads.values() for slot in slots)
        for mark in dict.fromkeys(state.flying[slot] for slot in used if slot in state.flying):
            if self.log.language.is_automatic:
                self._note_serialised(lanes, mark.values > done)
                continue
            headline = "an accumulator is read while the wgmma that writes it may still be running"
            fix = self._wait_before_the_read(lanes, mark)
            self._report(lanes, mark.values > done, headline, ("wgmma at", mark.step), "read at", fix)
        if not state.flying.keys().isdisjoint(lanes.step.writes):
            self._mark(lanes, state.flying, 0)

    def _note_serialised(self, lanes: Lanes, early: Array) -> None:
        if (early & self._warps(lanes)).any():
            text = "Triton reads an accumulator with no wait for its wgmma. ptxas adds one, which may cost speed"
            self.log.note("serialised", text, lanes.step.instruction, key="serialised")

    def _wait_before_the_read(self, lanes: Lanes, mark: Mark) -> str:
        knowledge, words = self.ordering.batches[lanes.batch], self.log.language
        thread, wait = int(lanes.threads.flat[0]), words.waits["wgmma"]
        if "wgmma" in words.commits and knowledge.committed("wgmma", thread) < mark.values.flat[thread // WARP_SIZE]:
            return f"put {words.commits['wgmma']} before the read, and {wait} between the two"
        return f"put a {wait} that leaves fewer groups pending before the read"

    def _check_fenced(self, lanes: Lanes, state: Accumulators) -> None:
        fix = "put wgmma.fence before the wgmma"
        self._report(lanes, state.fenced_at == 0, "no wgmma.fence comes before the first wgmma", None, "wgmma at", fix)
        for mark in dict.fromkeys(state.touched[slot] for slot in lanes.step.writes if slot in state.touched):
            headline = "an accumulator is written, and a wgmma follows with no wgmma.fence between"
            self._report(lanes, mark.values > state.fenced_at, headline, ("write at", mark.step), "wgmma at", fix)

    def _report(
        self, lanes: Lanes, wrong: Array, headline: str, other: tuple[str, Step] | None, label: str, fix: str
    ) -> None:
        if not wrong.any() or not (index := lanes.first(lanes.take(wrong[..., None]))):
            return
        log, thread, instruction = self.log, lanes.thread(index), lanes.step.instruction
        earlier = [other[1].instruction] if other else []

        def describe() -> Finding:
            lines = (log.at(other[0], earlier[0]) if other else "") + log.at(label, instruction, thread)
            places = tuple(log.place(i, thread) for i in (*earlier, instruction))
            return Finding(Kind.ASYNC_HAZARD, f"{headline}{lines}\n  fix: {log.language.unless_automatic(fix)}", places)

        log.add((headline, log.cause([*earlier, instruction][0])), int((wrong & self._warps(lanes)).sum()), describe)

    def finish(self, batch: Batch) -> None:
        del self.states[batch]
        knowledge = self.ordering.batches[batch]
        counts = self._per_warp(batch, knowledge.issued["wgmma"])
        groups = counts[:, : batch.warp_count // 4 * 4].reshape(batch.cta_count, -1, 4)
        behind = np.argwhere(groups < groups.max(2, keepdims=True))
        if len(behind):
            cta, group, warp = behind[0]
            ahead = 4 * group + groups[cta, group].argmax()
            last = batch.machine.program.steps[self._per_warp(batch, knowledge.issued_by["wgmma"])[cta, ahead]]
            thread = batch.thread(cta, 4 * group + warp, 0)
            message = "the warps of a warpgroup do not all execute the same wgmma" + self.log.at("at", last.instruction)
            places = (self.log.place(last.instruction, thread),)
            finding = Finding(Kind.DIVERGENCE, f"{message}\n  skipped by {thread}", places)
            self.log.add((Kind.DIVERGENCE, "wgmma"), len(behind), lambda: finding)
