"""One line for each instruction that a warp executes, with what it wrote."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.text.locations import base_name
from lanewise.ptx.text.printer import print_instruction
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.broadcast import Broadcast
from lanewise.sim.engine.execute import guard_of
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Region, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.engine.tensor_memory import CellSpan, Use
from lanewise.sim.isa.effects import Access
from lanewise.sim.origins.follower import Follower
from lanewise.sim.origins.inputs import Inputs
from lanewise.sim.origins.labels import labels
from lanewise.sim.plan import MAX_INSTRUCTIONS
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.host import in_default_mode
from lanewise.specs.tensor_memory import CELLS, LANES
from lanewise.specs.types import TYPES, ElementType

from .places import find_breakpoint
from .threads import Cta, checked_lane, checked_warp, locate_cta, plan_for, ranges
from .values import dtype_of, split, stored_type, written_types

MAX_LISTED_BYTES = 512  # of one warp's bulk copy; this is the most that a plain store writes


@dataclass(frozen=True)
class _Write:
    """Places in memory that the current instruction writes."""

    lanes: Lanes
    span: Span
    size: int
    per_warp: bool
    old: np.ndarray | None  # of mbarriers, which an instruction may only look at


@in_default_mode
def trace(
    launch: Launch,
    emit: Callable[[str], None],
    arch: str = "sm_90",
    *,
    ctas: Sequence[Cta] | None = None,
    warps: Sequence[int] | None = None,
    lanes: Sequence[int] | None = None,
    lines: Sequence[int | str] = (),
    ptx_lines: Sequence[int] = (),
    opcodes: Sequence[str] = (),
    origins: bool = False,
    max_instructions: int = MAX_INSTRUCTIONS,
) -> None:
    """Runs a launch, leaves its arrays alone, and gives `emit` each line that passes every filter as it happens.

    With `origins`, data is shown as the input elements that it is, and not as their values.
    """
    plan = plan_for(launch, arch, ctas, max_instructions)
    program = plan.program()
    steps = {step.pc for step in program.steps if step.written}
    if lines or ptx_lines:
        places = [find_breakpoint(program, line) for line in lines] + [
            find_breakpoint(program, ptx_line=n) for n in ptx_lines
        ]
        steps &= {pc for place in places for pc in place.steps}
    if opcodes:
        steps &= {pc for opcode in opcodes for pc in find_breakpoint(program, opcode=opcode).steps}
    size = int(np.prod(launch.cluster))
    numbers = [cluster * size + rank for cluster, rank in (locate_cta(launch, cta) for cta in ctas or ())]
    chosen_warps = [checked_warp(launch, warp) for warp in warps or ()]
    follower = Follower(Inputs(launch)) if origins else None
    tracer = _Tracer(emit, steps, numbers, chosen_warps, [checked_lane(lane) for lane in lanes or ()], follower)
    machine = plan.machine(_WithOrigins([follower, tracer]) if follower else tracer)
    try:
        plan.run(machine)
    finally:
        tracer.pass_on(machine.printed)


class _WithOrigins(Broadcast):
    shadows = True


class _Tracer(Observer):
    """An empty list of CTAs, warps or lanes means all."""

    def __init__(
        self,
        emit: Callable[[str], None],
        steps: set[int],
        ctas: list[int],
        warps: list[int],
        lanes: list[int],
        follower: Follower | None,
    ) -> None:
        self.emit, self.steps, self.ctas, self.warps, self.lanes = emit, steps, ctas, warps, lanes
        self.follower = follower
        self.chosen: dict[Batch, np.ndarray] = {}
        self.writes: list[_Write] = []
        self.cell_uses: list[tuple[CellSpan, Use]] = []
        self.heading = cache(_heading)

    def start(self, batch: Batch) -> None:
        chosen = batch.live.copy()
        positions = (batch.numbers, np.arange(batch.warp_count)[:, None], np.arange(WARP_SIZE))
        for wanted, position in zip((self.ctas, self.warps, self.lanes), positions, strict=True):
            chosen &= np.isin(position, wanted) if wanted else True
        if chosen.any():
            self.chosen[batch] = chosen

    def finish(self, batch: Batch) -> None:
        self.chosen.pop(batch, None)

    def pass_on(self, printed: list[str]) -> None:
        for line in "".join(printed).splitlines():
            self.emit(f"printf {line}")
        printed.clear()

    def _follows(self, lanes: Lanes) -> bool:
        return lanes.step.pc in self.steps and lanes.batch in self.chosen

    def _shown(self, lanes: Lanes) -> np.ndarray:
        return lanes.take(self.chosen[lanes.batch]) & lanes.active

    def guard(self, lanes: Lanes) -> None:
        if self._follows(lanes) and not self.lanes:
            shown = self._shown(lanes)
            for row, column in np.argwhere(shown.any(2) & ~(shown & guard_of(lanes.step, lanes.group)).any(2)):
                self.emit(self._start(lanes, row, column, "none"))

    def before(self, lanes: Lanes) -> None:
        self.writes.clear()
        self.cell_uses.clear()
        if lanes.machine.printed:
            self.pass_on(lanes.machine.printed)

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        if access.mode != "read" and self._follows(lanes):
            for span in spans:
                old = _bytes(span.region, span.offsets, size) if access.mode == "sync" else None
                self.writes.append(_Write(lanes, span, size, per_warp, old))

    def cells(self, lanes: Lanes, cells: CellSpan, use: Use) -> None:
        if use != "read" and self._follows(lanes):
            self.cell_uses.append((cells, use))

    def after(self, lanes: Lanes) -> None:
        if self._follows(lanes):
            shown = self._shown(lanes)
            for row, column in np.argwhere(shown.any(2)).tolist():
                mask = shown[row, column]
                parts = [*_registers(lanes, row, column, mask, self.follower)]
                for write in self.writes:
                    parts += _memory(write, lanes.ctas[row], lanes.warps[column], mask, self.follower)
                for cells, use in self.cell_uses:
                    parts += _cells(lanes.batch, cells, use, lanes.threads[row, column], self.follower)
                start = self._start(lanes, row, column, ranges(np.flatnonzero(mask).tolist()))
                self.emit(f"{start} -> {' '.join(dict.fromkeys(parts))}" if parts else start)
        self.writes.clear()

    def _start(self, lanes: Lanes, row: int, column: int, active: str) -> str:
        thread, heading = lanes.thread((row, column, 0)), self.heading(lanes.machine.kernel, lanes.step)
        return f"cta={','.join(map(str, thread.cta))} warp={thread.warp} lanes={active} {heading}"


def _heading(kernel: Kernel, step: Step) -> str:
    source = kernel.user_location(step.instruction)
    name = "".join(c if c.isprintable() else "?" for c in base_name(source.file)) if source else ""
    place = f" {name}:{source.line}" if source else ""
    return f"ptx={step.instruction.line}{place} {print_instruction(step.instruction)}"


def _registers(lanes: Lanes, row: int, column: int, mask: np.ndarray, follower: Follower | None) -> Iterator[str]:
    for slot, element in written_types(lanes.step).items():
        words = np.broadcast_to(lanes.group.registers[slot], lanes.shape)[row, column, mask]
        origins = None
        if follower and slot in follower.written:
            marks = np.broadcast_to(follower.written[slot], (*lanes.shape, words.itemsize))
            origins = _origins(follower, marks[row, column, mask])
        yield f"{lanes.step.routine.registers[slot].name}={origins or _listing(words, element)}"


def _origins(follower: Follower, marks: np.ndarray) -> str | None:
    """One item if all are alike, and otherwise each. None if they are all constants."""
    texts = labels(follower.inputs, marks).tolist()
    return ",".join(texts if len(set(texts)) > 1 else texts[:1]) if (marks > 0).any() else None


def _bytes(region: Region, offsets: np.ndarray, size: int) -> np.ndarray:
    return region.bytes.take(offsets[..., None] + np.arange(size), mode="clip")


def _memory(write: _Write, cta: int, warp: int, mask: np.ndarray, follower: Follower | None) -> Iterator[str]:
    """One entry for each run of adjacent bytes."""
    lanes, region, size = write.lanes, write.span.region, write.size
    if cta not in lanes.ctas or warp not in lanes.warps:
        return
    at = np.searchsorted(lanes.ctas, cta), np.searchsorted(lanes.warps, warp)
    mask = mask & lanes.active[at]
    shape = (*lanes.shape[:2], write.span.offsets.shape[2] if write.per_warp else WARP_SIZE)
    offsets = np.broadcast_to(write.span.offsets, shape)[at]
    taken = (offsets != ABSENT) & (mask.any() if write.per_warp else mask)
    if write.old is not None:
        taken &= (np.broadcast_to(write.old, (*shape, size))[at] != _bytes(region, offsets, size)).any(-1)
    offsets = offsets[taken]
    offsets = offsets[np.sort(np.unique(offsets, return_index=True)[1])]
    left = MAX_LISTED_BYTES if write.per_warp else offsets.size * size
    for run in np.split(offsets, np.flatnonzero(np.diff(offsets) != size) + 1) if offsets.size else ():
        place, start = _name(lanes, region, int(run[0]), cta), int(run[0])
        if write.old is not None:
            yield f"[{place}]=mbarrier"
        elif left > 0:
            data = region.bytes[start : start + min(run.size * size, left)]
            element = stored_type(lanes.step)
            if element is None or element.bits < 8 or data.size % element.size:
                element = TYPES["b8" if data.size % 4 else "b32"]
            origins = None
            if follower:
                marks = follower.read(lanes.batch, Span(region, start + np.arange(data.size)), 1)
                origins = _origins(follower, marks.reshape(1, -1))
            listing = origins.replace("|", ",") if origins else _listing(data.view(element.raw), element)
            yield f"[{place}:{data.size}]={listing}"
            left -= data.size
    if write.old is None and write.per_warp and offsets.size * size > MAX_LISTED_BYTES:
        yield f"({offsets.size * size} bytes in all)"


def _cells(batch: Batch, cells: CellSpan, use: Use, threads: np.ndarray, follower: Follower | None) -> Iterator[str]:
    """The lanes and columns of tensor memory, and the first of the words written there, lane after lane."""
    own = threads[0] // batch.live[0].size
    for which in np.flatnonzero(np.isin(cells.threads, threads)):
        cta, places = cells.starts[which] // CELLS, np.unique(cells.indices[which])
        columns, rows = np.divmod(places % CELLS, LANES)
        owner = "" if cta == own else f"rank{cta % batch.cluster_size}."
        name = f"{owner}tensor[{ranges(np.unique(rows).tolist())};{ranges(np.unique(columns).tolist())}]"
        if use != "write":
            yield f"{name}={'allocated' if use == 'allocate' else 'freed'}"
            continue
        first = places[np.lexsort((columns, rows))[: MAX_LISTED_BYTES // 4]]
        origins = follower and _origins(follower, follower.cell_marks(batch, first))
        rest = f" ({4 * places.size} bytes in all)" * (places.size > first.size)
        yield f"{name}={origins or _listing(batch.tensor.cells[first], TYPES['b32'])}{rest}"


def _name(lanes: Lanes, region: Region, offset: int, cta: int) -> str:
    batch, owner = lanes.batch, ""
    if region.space == "shared":
        row, offset = divmod(offset, batch.shared_stride)
        owner = "" if row == cta else f"rank{row % batch.cluster_size}."
    elif region.space == "local":
        offset %= region.size
    return owner + batch.name_place(region, offset, lanes.group.frame)


def _listing(words: np.ndarray, element: ElementType) -> str:
    """One value if all are alike, `first,second..last` if they rise evenly, and otherwise each."""
    if len(words) > 1 and words.tobytes() == words[:1].tobytes() * len(words):
        words = words[:1]
    values = split(words, dtype_of(element))
    is_address = element.bits == 64 and element.kind != "float" and (values >= 1 << 32).any()
    if element.kind == "float":
        texts = [str(value) for value in (values if values.dtype.kind == "f" else values.astype(np.float32)).flat]
    else:
        numbers = values.reshape(-1).tolist()
        texts = [f"{number:#x}" if element.kind == "bits" or is_address else f"{number:d}" for number in numbers]
        if values.ndim == 1 and len(numbers) > 3 and len({b - a for a, b in pairwise(numbers)}) == 1:
            return f"{texts[0]},{texts[1]}..{texts[-1]}"
    if values.ndim > 1:
        texts = ["|".join(parts) for parts in zip(*[iter(texts)] * values.shape[1], strict=True)]
    return ",".join(texts)
