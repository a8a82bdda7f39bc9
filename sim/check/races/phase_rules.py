"""The rules of an mbarrier's life: each use must fall in one phase, whatever the schedule."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.ir import Instruction
from lanewise.sim.check.report import Log
from lanewise.sim.engine.faults import Kind, Thread
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.mbarriers import MBARRIER_BYTES
from lanewise.sim.engine.memory import ABSENT
from lanewise.sim.numerics.compiled import compiled
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .clocks import Agent
from .knowledge import Knowledge

WARPGROUP_SIZE = 128
DEED = np.dtype([("time", np.int32), ("pc", np.int32), ("thread", np.int32)])  # the time is 0 if there was none


@dataclass(frozen=True)
class Use:
    """One instruction's use of mbarriers. Each array has an item for each lane."""

    step: Step
    time: int
    threads: Array
    places: Array  # offsets in the batch's shared memory
    columns: Array  # of the clocks

    @property
    def slots(self) -> Array:
        return self.places // MBARRIER_BYTES

    @property
    def deeds(self) -> Array:
        deeds = np.empty(self.threads.size, DEED)
        deeds["time"], deeds["pc"], deeds["thread"] = self.time, self.step.pc, self.threads
        return deeds

    def only(self, which: Array) -> Use:
        return replace(self, threads=self.threads[which], places=self.places[which], columns=self.columns[which])


class PhaseRules:
    """For one batch."""

    def __init__(self, knowledge: Knowledge, log: Log) -> None:
        self.knowledge, self.batch, self.clocks, self.log = knowledge, knowledge.batch, knowledge.clocks, log
        count = self.batch.shared.bytes.size // MBARRIER_BYTES
        # By slot: the latest init or inval, and what ended the latest phase and the one before.
        self.made, self.ended, self.ended_before = (np.zeros(count, DEED) for _ in range(3))
        self.is_valid = np.zeros(count, bool)
        # Until another thread than its maker uses it, or a copy does, program order fixes an mbarrier's phases.
        self.is_shared = np.zeros(count, bool)
        self.unwaited = np.zeros((count, 2), DEED)  # until then: a phase's end, and a use with no wait between
        self.waits: dict[int, Array] = {}  # by column: each thread's latest wait that succeeded
        self.copies: dict[tuple[int, int], np.void] = {}  # the latest, by a CTA that must outlive it, and its column

    def reset(self, use: Use) -> None:
        """An mbarrier may be invalidated or initialised again only once nobody can be using it."""
        known, makes = self.knowledge.awareness(use.threads), "count" in use.step.operands
        fix = f"put {self.log.language.barrier} between them"
        self._check_waiters(use, known, 0, "is reset while a thread may still wait on it", fix)
        if makes and self.is_valid[use.slots].any():
            text = "a live mbarrier is initialised again, which the ISA leaves undefined: use mbarrier.inval first"
            self.log.note("undefined", text, use.step.instruction)
        for cta, column, clock in zip(use.threads // self.knowledge.per_cta, use.columns, known, strict=True):
            self._check_copy(int(cta), int(column), clock, "an mbarrier may be reset while a copy has yet to signal it")
        self.made[use.slots], self.is_valid[use.slots] = use.deeds, makes
        self.ended[use.slots] = self.ended_before[use.slots] = self.unwaited[use.slots] = 0
        self.is_shared[use.slots] = False

    def check_initialised(self, use: Use) -> None:
        made = self.made[use.slots]
        early = np.flatnonzero(~self.knowledge.knows(use.threads, made["thread"], made["time"]))
        if early.size:
            per_cta, words = self.knowledge.per_cta, self.log.language
            is_own = made["thread"][early[0]] // per_cta == use.threads[early[0]] // per_cta
            fix = f"put {words.barrier if is_own else 'fence.mbarrier_init and a cluster barrier'} between them"
            self._report(Kind.RACE, "may be used before it is initialised", fix, "initialised at", made, use, early)

    def check_store(self, lanes: Lanes, offsets: Array, size: int) -> None:
        if _clear(self.is_valid, offsets.reshape(-1), size):
            text = "a live mbarrier is overwritten, which the ISA leaves undefined: use mbarrier.inval first"
            self.log.note("undefined", text, lanes.step.instruction)

    def passed(self, use: Use) -> None:
        """A parity tells only two phases apart, so a waiter must know that the phase before its own is over."""
        before = self.ended_before[use.slots]
        if (stale := np.flatnonzero(self._unaware(use, before) & self.is_shared[use.slots])).size:
            what = "may pass a wait on an older phase of the same parity"
            fix = "make the waiter wait for every phase in turn, or keep it from running two phases ahead"
            self._report(Kind.RACE, what, fix, "skipped phase ends at", before, use, stale)
        deeds = use.deeds
        for column in set(use.columns.tolist()):
            here = use.columns == column
            if column not in self.waits:
                self.waits[column] = np.zeros(self.knowledge.count, DEED)
            self.waits[column][use.threads[here]] = deeds[here]

    def counted(self, use: Use, ends: Array) -> None:
        """Arrivals and bytes count towards the phase that they happen to find, unless they know the last to be over."""
        effects, ended = use.step.effects, self.ended[use.slots]
        loose = self._unaware(use, ended)
        if ends.any() and ends.size > 1:  # so are the lanes that come after the one that ends a phase
            order = np.argsort(use.places, kind="stable")
            before = np.cumsum(ends[order]) - ends[order]
            after = order[before > before[np.searchsorted(use.places[order], use.places[order])]]
            loose[after], ended[after] = True, use.deeds[np.flatnonzero(ends)[0]]
        if (alone := loose & ~self.is_shared[use.slots]).any():
            text = "a phase is entered with no successful wait for the last, which the ISA leaves undefined"
            self.log.note("undefined", text, use.step.instruction)
            first = alone & (self.unwaited["time"][use.slots, 0] == 0)
            self.unwaited[use.slots[first]] = np.stack([ended[first], use.deeds[first]], 1)
        if (loose := np.flatnonzero(loose & ~alone)).size:
            self._report_loose(ended, use, loose)
        if not effects.may_complete and ends.any():
            part = self._part("at", use.deeds[ends.argmax()])
            fix = "drop .noComplete, or raise the mbarrier's count"
            self.log.fault(Kind.INVALID_OPERAND, "an arrival with .noComplete completes its phase", fix, part)
        if effects.is_asynchronous:
            ctas = [use.places // self.batch.shared_stride]
            if any(access.mode == "read" and access.space == "shared::cta" for access in effects.accesses):
                ctas.append(use.threads // self.knowledge.per_cta)
            for owners in ctas:
                self.copies.update(zip(zip(owners.tolist(), use.columns.tolist(), strict=True), use.deeds, strict=True))

    def _report_loose(self, ended: Array, use: Use, which: Array) -> None:
        effects = use.step.effects
        what = f"may count {'this arrival' if effects.arrives else 'these bytes'} in either of two phases"
        cure = "give it a count of all who arrive" if effects.arrives else "expect the bytes of all the phase's copies"
        if not effects.arrives and "expect_tx" in use.step.op.modifiers:
            cure = "put the expect_tx before the arrival that ends the phase, or join them as arrive.expect_tx"
        fix = f"{cure}; or, if this is meant for the next phase, let it follow a wait for the last"
        kind = Kind.ASYNC_HAZARD if effects.is_asynchronous else Kind.RACE
        self._report(kind, what, fix, "phase ends at", ended, use, which)

    def share(self, use: Use) -> None:
        """A phase that went without a wait becomes a fault once another thread or a copy depends on the mbarrier."""
        is_own = use.step.effects.arrives in (None, "thread") and not use.step.effects.is_asynchronous
        use = use.only((self.made["thread"][use.slots] != use.threads) | (not is_own))
        self.is_shared[use.slots] = True
        for first in np.flatnonzero(self.unwaited["time"][use.slots, 0])[:1]:
            deeds, here = self.unwaited[use.slots[first]], use.only(np.array([first]))
            step = self.batch.machine.program.steps[deeds["pc"][1]]
            late = replace(here, step=step, time=deeds["time"][1], threads=deeds["thread"][1:])
            self._report_loose(deeds[:1], late, np.array([0]))
            self.unwaited[use.slots] = 0

    def completed(self, use: Use, gathered: Array) -> None:
        """The parity that the last phase's waiters look for is now gone, so they must be known to have seen it."""
        what = "may end its next phase before a waiter has seen the last, which then waits in vain"
        fix = "make the next phase wait for the waiters, through an arrival of theirs or a second mbarrier"
        self._check_waiters(use, gathered, self.ended["time"][use.slots], what, fix)
        self.ended_before[use.slots], self.ended[use.slots] = self.ended[use.slots], use.deeds

    def check_exit(self) -> None:
        known = self.knowledge.at_exit() if self.copies else ()
        for cta, column in list(self.copies):
            self._check_copy(cta, column, known[cta], "a CTA may exit while a copy still uses its shared memory")

    def _check_copy(self, cta: int, column: int, clock: int, headline: str) -> None:
        copy = self.copies.pop((cta, column), None)
        if copy is not None and self.clocks.rows[clock, column] < copy["time"]:
            part = self._part("copy at", copy)
            if not self.log.mentions(part[1]):
                fix = (
                    "wait for the phase of the copy's mbarrier first; a CTA that only sends needs a cluster barrier too"
                )
                self.log.fault(Kind.ASYNC_HAZARD, headline, self.log.language.unless_automatic(fix), part)

    def _unaware(self, use: Use, ends: Array) -> Array:
        return self.clocks.rows[self.knowledge.awareness(use.threads), use.columns] < ends["time"]

    def _check_waiters(self, use: Use, clocks: Array, since: Array | int, what: str, fix: str) -> None:
        """One lane speaks for its warp, as in libcu++, and with wgmma for its warpgroup, as in CUTLASS."""
        knowledge, per_cta = self.knowledge, self.knowledge.per_cta
        team = WARPGROUP_SIZE if Agent.WGMMA in self.clocks.agents and not per_cta % WARPGROUP_SIZE else WARP_SIZE
        for column in set(use.columns.tolist()) & self.waits.keys():
            here = np.flatnonzero(use.columns == column)
            ctas = use.places[here] // self.batch.shared_stride
            waits = self.waits[column].reshape(-1, per_cta)[ctas]
            reached = self.clocks.progress(clocks[here])
            reached[np.arange(here.size), use.threads[here] % knowledge.per_cluster // WARP_SIZE] = use.time
            reached = reached.reshape(here.size, self.batch.cluster_size, -1)[
                np.arange(here.size), ctas % self.batch.cluster_size
            ]
            waited = waits["time"] > np.broadcast_to(since, use.threads.shape)[here, None]
            is_known = (waited & (waits["time"] <= reached.repeat(WARP_SIZE, 1))).reshape(here.size, -1, team).any(2)
            late = waited & ~is_known.repeat(team, 1)
            if (rows := np.flatnonzero(late.any(1))).size:
                firsts = waits[np.arange(here.size), late.argmax(1)]
                self._report(Kind.RACE, what, fix, "wait at", firsts, use.only(here), rows)

    def _part(self, label: str, deed: np.void) -> tuple[str, Instruction, Thread]:
        return label, self.batch.machine.program.steps[deed["pc"]].instruction, self.batch.thread_at(deed["thread"])

    def _report(self, kind: Kind, what: str, fix: str, label: str, others: Array, use: Use, which: Array) -> None:
        """One finding for each mbarrier's init, since a wrong count breaks several of the rules."""
        batch, first = self.batch, which[0]
        name = batch.name_place(batch.shared, use.places[first] % batch.shared_stride)
        parts = self._part(label, others[first]), self._part("then at", use.deeds[first])
        key = ("mbarrier", self.log.cause(self._part("", self.made[use.slots[first]])[1]), name.rpartition("+")[0])
        fix = self.log.language.unless_automatic(fix)
        self.log.fault(kind, f"the mbarrier at {name} {what}", fix, *parts, count=which.size, key=key)


@compiled(_nrt=False)
def _clear(is_valid: Array, offsets: Array, size: int) -> bool:
    """Marks the mbarriers under these bytes as gone, and says whether there were any."""
    found = False
    for offset in offsets:
        if offset != ABSENT:
            for slot in range(offset // MBARRIER_BYTES, (offset + size - 1) // MBARRIER_BYTES + 1):
                found |= is_valid[slot]
                is_valid[slot] = False
    return found
