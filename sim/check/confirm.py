"""Tests a suspicion of an undefined value: the launch runs again with other garbage wherever nothing was written.

A value that changes with the garbage certainly depends on it. So masks, selections and padding rows that keep an
undefined value from mattering raise no alarm.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.faults import Fault
from lanewise.sim.engine.group import Group
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Region, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.engine.tensor_memory import CellSpan, Use
from lanewise.sim.isa.effects import Access
from lanewise.sim.plan import Plan
from lanewise.specs.errors import RunError, UnsupportedError

from .report import Finding, Log, Note
from .uninitialized import Suspicion, Taint, absent_sources

# As floats these bytes are NaN, huge, and hugely negative; None is random.
PATTERNS = (0xFF, 0x7B, 0xFB, None)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Garbage(Observer):
    """Plants a pattern, and keeps for each suspected operand a digest of the values that each thread had there."""

    def __init__(self, pattern: int | None, watched: Collection[tuple[int, str]]) -> None:
        self.pattern, self.random = pattern, np.random.default_rng(0)
        self.roles: dict[int, list[str]] = {}
        for pc, role in watched:
            self.roles.setdefault(pc, []).append(role)
        self.digests: dict[tuple[int, str], dict[bytes, Array]] = {key: {} for key in watched}  # by clusters
        self.outcome = hashlib.sha256()  # of the faults, the text printed, and global memory at the end
        self._local_sizes: dict[Batch, int] = {}
        self._absent: Array | None = None
        self.steps = 0

    def _bytes(self, count: int) -> Array:
        if self.pattern is None:
            return self.random.integers(0, 256, count, np.uint8)
        return np.full(count, self.pattern, np.uint8)

    def _value(self, like: Array) -> Array:
        data = self._bytes(like.itemsize)
        return (data & 1 if like.dtype == bool else data).view(like.dtype).reshape(1, 1, 1)

    def _fill(self, region: Region, rows: int, start: int) -> None:
        part = region.for_writing().reshape(rows, -1)[:, start:]
        part[...] = self._bytes(part.size).reshape(part.shape)

    def start(self, batch: Batch) -> None:
        self._fill(batch.shared, 1, 0)

    def finish(self, batch: Batch) -> None:
        del self._local_sizes[batch]

    def enter(self, group: Group) -> None:
        batch, routine = group.batch, group.frame.routine
        self._fill(batch.local, batch.live.size, self._local_sizes.get(batch, 0))
        self._local_sizes[batch] = batch.local.size
        for slot in batch.machine.program.live(routine.entry):
            if not routine.registers[slot].name.startswith("<"):
                group.registers[slot] = self._value(group.registers[slot])

    def cells(self, lanes: Lanes, cells: CellSpan, use: Use) -> None:
        if use == "allocate":
            lanes.batch.tensor.cells[cells.indices.reshape(-1)] = self._bytes(4 * cells.indices.size).view(np.uint32)

    def exchange(self, lanes: Lanes, members: Array, source: Array | None) -> None:
        self._absent = None if source is None else absent_sources(lanes, members, source)

    def after(self, lanes: Lanes) -> None:
        if self._absent is not None and lanes.step.writes:
            registers, slot = lanes.group.registers, lanes.step.writes[0]
            registers[slot] = np.where(self._absent & lanes.active, self._value(registers[slot]), registers[slot])
        self._absent = None

    def guard(self, lanes: Lanes) -> None:
        if "guard" in self.roles.get(lanes.step.pc, ()):
            assert lanes.step.guard is not None
            self._digest(lanes, "guard", lanes.group.registers[lanes.step.guard])

    def survives(self, fault: Fault, count: int) -> bool:
        self.outcome.update(b"%d %d" % (fault.line, count))
        return True

    def before(self, lanes: Lanes) -> None:
        self.steps += 1
        for role in self.roles.get(lanes.step.pc, ()):
            for slot in lanes.step.reads.get(role, ()):
                self._digest(lanes, role, lanes.group.registers[slot])

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        if access.mode == "update" and "output" in self.roles.get(lanes.step.pc, ()):
            values = (role.name for role in lanes.step.form.sources if not role.mark)
            for slot in (slot for name in values for slot in lanes.step.reads[name] if not per_warp):
                self._digest(lanes, "output", lanes.group.registers[slot])
        elif (
            access.mode == "read" and "update" in lanes.step.effects.modes and per_warp
        ):  # a bulk reduction's source is its operand
            for span in spans:
                data = span.region.bytes[span.offsets + np.arange(size).reshape(-1, 1, 1, 1)]
                self.storing(lanes, span, data, access, per_warp, any_space=True)

    def storing(
        self, lanes: Lanes, span: Span, words: Array, access: Access, per_warp: bool, any_space: bool = False
    ) -> None:
        if (any_space or span.region.space == "global") and "output" in self.roles.get(lanes.step.pc, ()):
            for word in words.reshape(len(words), *span.offsets.shape) * (span.offsets != ABSENT):
                self._digest(lanes, "output", word.sum(2, np.uint64, keepdims=True) if per_warp else word)

    def _digest(self, lanes: Lanes, role: str, values: Array) -> None:
        batch, digests = lanes.batch, self.digests[lanes.step.pc, role]
        if (clusters := batch.clusters.tobytes()) not in digests:
            digests[clusters] = np.zeros(batch.live.size, np.uint64)
        if values.dtype.names:
            values = values["low"] ^ values["high"] * _MIXER
        threads = lanes.threads[lanes.active]
        mixed = (digests[clusters][threads] + np.broadcast_to(values, lanes.shape)[lanes.active] + 1) * _MIXER
        digests[clusters][threads] = mixed ^ mixed >> 29

    def differences(self, other: Garbage, key: tuple[int, str]) -> list[tuple[Array, Array]]:
        """For each batch that both runs got to, its clusters and the threads whose values differed."""
        mine, theirs = self.digests[key], other.digests[key]
        found = [(batch, np.flatnonzero(mine[batch] != theirs[batch])) for batch in mine if batch in theirs]
        return [(np.frombuffer(batch, np.int64), threads) for batch, threads in found if threads.size]


def confirmed(plan: Plan, log: Log, suspicions: dict[tuple[int, str], Suspicion]) -> list[Finding]:
    """A finding for each source whose garbage changes an output, an address or a branch."""
    if not suspicions:
        return []

    def run(pattern: int | None, limit: int) -> Garbage:
        garbage = Garbage(pattern, suspicions)
        machine = plan.machine(garbage)
        try:
            replace(plan, max_instructions=limit).run(machine)
        except (RunError, UnsupportedError) as error:
            garbage.outcome.update(str(error).encode())
        for region in machine.grid.staged:
            for part in region.changes() if region.is_written else ():
                garbage.outcome.update(part.tobytes())
        garbage.outcome.update("".join(machine.printed).encode())
        return garbage

    zeros = run(0, plan.max_instructions)
    findings: dict[Taint, Finding] = {}
    for pattern in PATTERNS:
        if all(suspicion.source in findings for suspicion in suspicions.values()):
            break
        other = run(pattern, 4 * zeros.steps + 1000)
        # CUTLASS computes on its tiles' padding, branches and all. That is no fault while nothing comes of it.
        matters = other.outcome.digest() != zeros.outcome.digest()
        for key, suspicion in suspicions.items():
            if (
                suspicion.source not in findings
                and (matters or suspicion.role == "output")
                and (differences := zeros.differences(other, key))
            ):
                clusters, threads = differences[0]
                batch = Batch(plan.machine(), 0, clusters)
                finding = _finding(log, replace(suspicion, thread=batch.thread_at(threads[0])))
                findings[suspicion.source] = replace(finding, count=sum(threads.size for _, threads in differences))
    for suspicion in suspicions.values():
        if suspicion.source not in findings and suspicion.role != "output":
            instruction = suspicion.step.instruction
            message = f"{suspicion.use} may depend on {suspicion.source.what}; other garbage there changed no result"
            note = Note("unconfirmed", message + log.at("at", instruction), log.place(instruction))
            log.notes.setdefault(suspicion.source, note)
    return list(findings.values())


def _finding(log: Log, suspicion: Suspicion) -> Finding:
    source, sink = suspicion.source, suspicion.step.instruction
    message, places = f"{suspicion.use} depends on {source.what}", [log.place(sink, suspicion.thread)]
    if source.instruction:
        message += log.at("read at", source.instruction, source.thread)
        places.insert(0, log.place(source.instruction, source.thread))
    return Finding(
        source.kind, f"{message}{log.at('used at', sink, suspicion.thread)}\n  fix: {source.fix}", tuple(places)
    )
