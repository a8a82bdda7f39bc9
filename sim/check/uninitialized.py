"""Follows undefined values from where they arise to an output, an address or a branch.

Each register, each byte of shared and local memory and each cell of tensor memory has a shadow: 0, or the number of
the source that its value may depend on. The rules are generous, so what reaches a sink is only a suspicion;
`confirm.py` then tests it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.ir import Instruction
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.binding import CLEAN
from lanewise.sim.engine.faults import Kind, Thread
from lanewise.sim.engine.group import Group, lane_bits
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Region, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.engine.tensor_memory import CellSpan, Use, by_lane, by_warp, name_cell
from lanewise.sim.instructions.warp import from_lanes
from lanewise.sim.isa.effects import TENSOR, Access, Control
from lanewise.sim.numerics.compiled import compiled
from lanewise.sim.program.steps import Step

from .report import Log

NEVER_WRITTEN = 255


@dataclass(frozen=True)
class Taint:
    kind: Kind
    what: str
    instruction: Instruction | None
    thread: Thread | None
    fix: str


@dataclass(frozen=True)
class Suspicion:
    step: Step
    role: str  # the operand that may be undefined, or "guard"
    use: str  # what that operand is for
    source: Taint
    thread: Thread


def absent_sources(lanes: Lanes, members: Array, source: Array) -> Array | None:
    """The lanes of a shuffle that read one which is not taking part."""
    present = members if lanes.mask is None else members & lane_bits(lanes.mask)
    absent = present >> source.view(np.uint32) & 1 == 0
    return absent if absent.any() else None


class Uninitialized(Observer):
    shadows = True

    def __init__(self, log: Log) -> None:
        self.log = log
        self.sources: list[Taint] = []
        self.suspicions: dict[tuple[int, str], Suspicion] = {}
        self._numbers: dict[Hashable, int] = {}
        self._memory: dict[tuple[Batch, str], Array] = {}
        self._inputs: dict[str, list[Array]] = {}  # the current step's shadows, for the roles that have any
        self._results: list[Array] | None = None
        self._separate = False  # whether each result has a shadow of its own

    def _number(self, key: Hashable, source: Callable[[], Taint]) -> int:
        if key not in self._numbers:
            if len(self.sources) < NEVER_WRITTEN - 1:
                self.sources.append(source())
            self._numbers[key] = len(self.sources)
        return self._numbers[key]

    def finish(self, batch: Batch) -> None:
        for space in ("shared", "local", TENSOR):
            self._memory.pop((batch, space), None)

    def enter(self, group: Group) -> None:
        routine = group.frame.routine
        count = len(routine.registers)
        for slot in group.batch.machine.program.live(routine.entry):
            name = routine.registers[slot].name
            if not name.startswith("<"):
                what, fix = f"the register {name}, which has not been written", "give it a value on every path"
                number = self._number((routine, slot), lambda: Taint(Kind.UNINITIALIZED, what, None, None, fix))  # noqa: B023
                group.registers[count + slot] = np.full((1, 1, 1), number, np.uint8)

    def _shadow(self, lanes: Lanes, slot: int) -> Array:
        return lanes.group.registers[len(lanes.step.routine.registers) + slot]

    def guard(self, lanes: Lanes) -> None:
        step = lanes.step
        assert step.guard is not None
        shadow = self._shadow(lanes, step.guard)
        if shadow is CLEAN:
            return
        if step.form.is_effect:
            self._suspect(lanes, "guard", "a branch" if step.control is not Control.NONE else "a guard", [shadow])
        for slot in step.writes:  # lanes that skip the step do so because of that value too
            lanes.group.registers[len(step.routine.registers) + slot] = np.maximum(self._shadow(lanes, slot), shadow)

    def before(self, lanes: Lanes) -> None:
        step, registers, count = lanes.step, lanes.group.registers, len(lanes.step.routine.registers)
        self._results, self._separate = None, False
        self._inputs = {}
        for name, slots in step.reads.items():
            for slot in slots:
                if registers[count + slot] is not CLEAN:
                    self._inputs[name] = [registers[count + slot] for slot in slots]
                    break
        if not self._inputs or not step.form.is_effect:
            return
        if (keep := step.effects.accumulates) and (sums := step.form.results[0].name) in self._inputs:
            self._inputs[sums] = [_worst(self._inputs[sums]) * lanes.source(keep)]
        for role in step.form.sources:
            if role.name in self._inputs and (role.mark == "[" or step.control is not Control.NONE):
                self._suspect(lanes, role.name, "an address" if role.mark else "a branch", self._inputs.pop(role.name))

    def _suspect(self, lanes: Lanes, role: str, use: str, shadows: list[Array]) -> None:
        if (lanes.step.pc, role) in self.suspicions:
            return
        for shadow in shadows:
            if (index := lanes.first(shadow != 0)) is not None:
                source = self.sources[lanes.at(shadow, index) - 1]
                self.suspicions[lanes.step.pc, role] = Suspicion(lanes.step, role, use, source, lanes.thread(index))
                return

    def _memory_of(self, batch: Batch, region: Region) -> Array:
        shadow = self._memory.get((batch, region.space))
        if shadow is None or shadow.size != region.bytes.size:
            grown = np.full(region.bytes.size, NEVER_WRITTEN, np.uint8)
            if shadow is not None:  # local memory has grown
                grown.reshape(batch.live.size, -1)[:, : shadow.size // batch.live.size] = shadow.reshape(
                    batch.live.size, -1
                )
            shadow = self._memory[batch, region.space] = grown
        return shadow

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        for span in spans:
            tracked = span.region.space in ("shared", "local")
            if access.mode in ("read", "update") and tracked:
                self._load(lanes, span, size, per_warp)
            if access.mode == "sync":
                self._store(lanes, span, size, [CLEAN])
            elif access.mode == "update" and span.region.space == "global":
                self._store(lanes, span, size, self._stored(lanes, per_warp))
            elif access.mode == "update" and tracked and (self._inputs or lanes.step.effects.update == "exchange"):
                kept = [] if lanes.step.effects.update == "exchange" else self._results or []
                self._store(lanes, span, size, [_worst([*self._stored(lanes, per_warp), *kept])])

    def storing(self, lanes: Lanes, span: Span, words: Array, access: Access, per_warp: bool) -> None:
        self._store(lanes, span, len(words) * words.itemsize, self._stored(lanes, per_warp, len(words)))

    def _stored(self, lanes: Lanes, per_warp: bool, words: int = 1) -> list[Array]:
        """The shadows of what a step writes to memory: one for each word, or one for all."""
        shadows = [shadow for shadows in self._inputs.values() for shadow in shadows]
        if lanes.step.effects.copies and self._results:
            return [_worst(self._results if per_warp else self._results + shadows)]
        if not shadows or per_warp:
            return [CLEAN]
        if not lanes.step.form.sync and len(shadows) == words:
            return shadows
        return [_across_warp(lanes, _worst(shadows)) if lanes.step.form.sync else _worst(shadows)]

    def _store(self, lanes: Lanes, span: Span, size: int, shadows: list[Array]) -> None:
        if span.region.space == "global":
            if any(shadow is not CLEAN for shadow in shadows):
                present = span.offsets != ABSENT
                reached = [
                    (shadow * present).max(2, keepdims=True) if present.shape[2] != 32 else shadow * present
                    for shadow in shadows
                ]
                self._suspect(lanes, "output", "an output", reached)
            return
        shape = np.broadcast(span.offsets, *shadows).shape
        offsets = span.offsets if span.offsets.shape == shape else np.full(shape, span.offsets)
        values = np.zeros((len(shadows), *shape), np.uint8)
        for row, shadow in zip(values, shadows, strict=True):
            if shadow is not CLEAN:
                row[...] = shadow
        _paint(self._memory_of(lanes.batch, span.region), offsets.reshape(-1), size, values.reshape(len(shadows), -1))

    def _load(self, lanes: Lanes, span: Span, size: int, per_warp: bool) -> None:
        step, memory = lanes.step, self._memory_of(lanes.batch, span.region)
        self._separate = bool(step.form.results) and step.effects.modes == {"read"} and not step.form.sync
        count = (step.form.results[0].count_in(step.op) or 1) if self._separate else 1
        found = np.empty((count, *span.offsets.shape), np.uint8)
        if not _survey(memory, span.offsets.reshape(-1), size, found.reshape(count, -1)):
            return
        fresh = found == NEVER_WRITTEN
        if fresh.any():

            def source() -> Taint:
                word, *place = np.argwhere(fresh)[0]
                index = lanes.first(fresh[word].any(2, keepdims=True) if per_warp else fresh[word]) or lanes.first()
                stride = lanes.batch.shared_stride if span.region.space == "shared" else span.region.size
                start = span.offsets[tuple(place)] + word * size // count
                offset = (start + (memory[start : start + size] == NEVER_WRITTEN).argmax()) % stride
                what = f"{lanes.batch.name_place(span.region, offset, lanes.group.frame)}, which nothing has written"
                fix = "write it first, or keep the threads that have no data from reading it"
                return Taint(Kind.UNINITIALIZED, what, step.instruction, index and lanes.thread(index), fix)

            found[fresh] = self._number(self.log.cause(step.instruction), source)
        if step.effects.uses_tensor_memory:
            found = found.max().reshape(1, 1, 1, 1)
        elif per_warp and step.writes:
            found = found.max(3, keepdims=True)
        earlier = self._results or [CLEAN] * count
        self._results = [np.maximum(*pair) for pair in zip(found, earlier, strict=True)]

    def cells(self, lanes: Lanes, cells: CellSpan, use: Use) -> None:
        key = lanes.batch, TENSOR
        if key not in self._memory:
            self._memory[key] = np.zeros(lanes.batch.tensor.cells.size, np.uint8)
        memory = self._memory[key]
        if use == "allocate":
            memory[cells.indices] = NEVER_WRITTEN
        elif use == "read":
            self._load_cells(lanes, cells, memory.take(cells.indices))
        elif use == "write" and lanes.step.effects.copies:  # a product or a copy mixes all that it has read
            read = [*(self._results or ()), *(shadow for shadows in self._inputs.values() for shadow in shadows)]
            memory[cells.indices] = max((shadow.max() for shadow in read), default=0)
        elif use == "write":
            shadows = np.stack(np.broadcast_arrays(*self._inputs.get("r", [CLEAN])))
            memory[cells.indices] = by_warp(lanes, shadows)[:, :, None]

    def _load_cells(self, lanes: Lanes, cells: CellSpan, found: Array) -> None:
        if not found.any():
            return
        if (fresh := found == NEVER_WRITTEN).any():
            instruction, thread = lanes.step.instruction, lanes.batch.thread_at(cells.threads[fresh.nonzero()[0][0]])
            what = f"{name_cell(cells.indices[fresh][0])}, which nothing has written"
            fix = (
                "give the first mma a false enable-input-d, and no disabled lanes"
                if cells.role == "d"
                else "write it first"
            )
            origin = Taint(Kind.UNINITIALIZED, what, instruction, thread, fix)
            found[fresh] = self._number(self.log.cause(instruction), lambda: origin)
        if lanes.step.writes:
            self._results, self._separate = list(by_lane(lanes, found.max(2))), True
        else:
            self._results = [_worst([*(self._results or ()), found.max().reshape(1, 1, 1)])]

    def exchange(self, lanes: Lanes, members: Array, source: Array | None) -> None:
        if source is None:
            return
        shadow = from_lanes(self._inputs.pop("a")[0], source) if "a" in self._inputs else CLEAN
        absent = absent_sources(lanes, members, source)
        if absent is not None and (index := lanes.first(absent)) is not None:
            what = f"a shuffle from lane {lanes.at(source, index)}, which has exited or is not in the mask"
            fix = "keep every lane until after the shuffle, and give those without data a neutral value"
            origin = Taint(Kind.DIVERGENCE, what, lanes.step.instruction, lanes.thread(index), fix)
            shadow = np.where(absent, np.uint8(self._number(lanes.step, lambda: origin)), shadow)
        self._results, self._separate = [shadow, CLEAN], True

    def after(self, lanes: Lanes) -> None:
        step, registers, count = lanes.step, lanes.group.registers, len(lanes.step.routine.registers)
        if not (self._results or self._inputs) and step.guard is None and lanes.mask is lanes.group.mask:
            for slot in step.writes:  # as nearly always
                registers[count + slot] = CLEAN
            return
        results = self._results or [CLEAN]
        if self._inputs and not (step.effects.barrier or "update" in step.effects.modes):
            mixed = self._mix(lanes)
            results = [np.maximum(result, mixed) for result in results]
        if step.guard is not None and (guard := registers[count + step.guard]) is not CLEAN:
            results = [np.maximum(result, guard) for result in results]
        if not self._separate and results[0] is not CLEAN:
            results = [_across_warp(lanes, _worst(results)) if step.form.sync else _worst(results)]
        for i, slot in enumerate(step.writes):
            new, old = results[min(i, len(results) - 1)], registers[count + slot]
            if lanes.mask is not lanes.group.mask and new is not old:
                new = np.where(lanes.mask, new, old)  # type: ignore[arg-type]
            registers[count + slot] = new if new is CLEAN or new.any() else CLEAN
        self._inputs, self._results = {}, None

    def _mix(self, lanes: Lanes) -> Array:
        step, inputs = lanes.step, self._inputs
        if condition := step.effects.selects:
            a, b, c = (inputs.get(role, [CLEAN])[0] for role in ("a", "b", condition))
            return np.maximum(np.where(lanes.source(condition), a, b), c)
        return _worst([shadow for shadows in inputs.values() for shadow in shadows])


def _worst(shadows: list[Array]) -> Array:
    worst = CLEAN
    for shadow in shadows:
        if shadow is not CLEAN:
            worst = shadow if worst is CLEAN else np.maximum(worst, shadow)
    return worst


def _across_warp(lanes: Lanes, shadow: Array) -> Array:
    return (shadow if lanes.mask is None else shadow * lanes.mask).max(2, keepdims=True)


@compiled
def _survey(memory: Array, offsets: Array, size: int, found: Array) -> bool:
    """found[i, lane] = the largest shadow in the lane's i-th word. Says whether any is not 0."""
    word, overall = size // len(found), np.uint8(0)
    for i in range(len(found)):
        for lane in range(offsets.size):
            worst = np.uint8(0)
            if offsets[lane] != ABSENT:
                start = np.uint64(offsets[lane] + i * word)
                for byte in range(word):
                    worst = max(worst, memory[start + np.uint64(byte)])
            found[i, lane] = worst
            overall |= worst
    return overall != 0


@compiled
def _paint(memory: Array, offsets: Array, size: int, shadows: Array) -> None:
    word = size // len(shadows)
    for i in range(len(shadows)):
        for lane in range(offsets.size):
            if offsets[lane] != ABSENT:
                start = np.uint64(offsets[lane] + i * word)
                for byte in range(word):
                    memory[start + np.uint64(byte)] = shadows[i, lane]
