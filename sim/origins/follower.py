"""The observer that moves marks wherever a kernel moves bytes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx import ir
from lanewise.ptx.kernel import Kernel
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.binding import CLEAN
from lanewise.sim.engine.group import Group, lane_bits
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Region, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.engine.tensor_maps import DESCRIPTOR, element_name
from lanewise.sim.engine.tensor_memory import CellSpan, Use, by_lane, by_warp
from lanewise.sim.instructions import convert
from lanewise.sim.instructions.tcgen05.multiplication import IssuedMma, multiplications
from lanewise.sim.instructions.tensor.matrix_move import movmatrix
from lanewise.sim.isa.decoded import items_of, pair_of
from lanewise.sim.isa.effects import TENSOR, Access, Control, Depends
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.types import TYPES, ElementType

from . import matrices, routes
from .execution import Exchanged, Execution, Fetched
from .inputs import Inputs
from .marks import (
    CONSTANT,
    MIXED,
    bytes_of,
    code_of,
    codes_in,
    heads,
    joined,
    marks_of,
    opaque,
    side_by_side,
    size_of,
    split,
    untagged,
    values_in,
)
from .pages import MarkedPages

UNDEFINED = 1  # the number of a reason


class Reasons:
    """Why nothing more is known of some bytes: a sentence, and the instruction that it is about."""

    def __init__(self) -> None:
        self.listed: list[tuple[str, Kernel | None, Step | None]] = [("", None, None)]
        self._numbers: dict[tuple[str, Step | None], int] = {}
        self.number("nothing has written it")

    def number(self, why: str, lanes: Lanes | None = None) -> int:
        key = why, lanes.step if lanes else None
        if key not in self._numbers:
            self._numbers[key] = len(self.listed)
            self.listed.append((why, lanes.machine.kernel if lanes else None, key[1]))
        return self._numbers[key]

    def explain(self, number: int) -> str:
        why, kernel, step = self.listed[number]
        return f"{why}\n  at {kernel.describe(step.instruction)}" if kernel and step else why


@cache
def _blank(size: int) -> Array:
    return _packed(np.zeros((1, 1, 1, size), np.int64))


def _packed(marks: Array) -> Array:
    """A register's marks as one item for each lane, which is how the engine splits and merges shadows."""
    return np.ascontiguousarray(marks).view(f"V{marks.itemsize * marks.shape[-1]}")[..., 0]


class Follower(Observer):
    """Data that is moved, or converted to another type, keeps its identity. Whatever else is made of it is opaque.

    Addresses, selections and branches are those of this run, even if data decides them.
    """

    shadows = True

    def __init__(self, inputs: Inputs, reasons: Reasons | None = None) -> None:
        self.inputs, self.reasons = inputs, reasons or Reasons()
        self.allocations = [MarkedPages(partial(inputs.marks, number)) for number in range(len(inputs.allocations))]
        self.written: dict[int, Array] = {}  # by slot, the marks that the latest instruction gave
        self._pages: dict[object, MarkedPages] = {}
        self._now: Execution | None = None
        self._meeting: list[Execution] = []
        self._routes: dict[Step, Array] = {}

    # What a subclass may change

    def follows(self, step: Step) -> bool:
        """Whether to look at a step even if no source has a mark."""
        is_exchange = step.form.sync == "members" or step.effects.depends is Depends.WARP
        return is_exchange or bool(step.effects.accesses)

    def begin(self, now: Execution) -> None:
        pass

    def compute(self, now: Execution) -> list[Array]:
        """The marks of each result, and of the predicate beside it. One byte's stands for all, and none is constant."""
        step, op = now.step, now.op
        if now.exchanged and now.exchanged.source is not None:
            return [self._shuffled(now, now.exchanged, now.exchanged.source)]
        if step.effects.multiplies:
            return self.opaque_results(now, "computed")
        if now.fetched:
            return [self._loaded(now)]
        if not now.marked and not now.exchanged:
            return []
        if routes.is_identity(now):
            return [now.marks("a")]
        if condition := step.effects.selects:
            return [np.where(now.values[condition][..., None], now.marks("a"), now.marks("b"))]
        if step.form.meaning is movmatrix:
            return [matrices.transposed(now.marks("a"))]
        if step.form.meaning in _CONVERSIONS and not (op.sat or op.relu or (op.rnd or "").endswith("i")):
            source, target = (role.type_in(op).element for role in (step.form.sources[0], step.form.results[0]))
            parts = [now.marks(role.name) for role in reversed(step.form.sources)]
            return [self.converted(now, side_by_side(parts), source, target)]
        if routes.routed_roles(now) or routes.bitwise_roles(now):
            return [self.rearranged(now)]
        if packing := routes.packed(now):
            return [np.where(packing[1], packing[0], self.opaque_results(now, "computed")[0])]
        return self.opaque_results(now, "computed")

    def rearranged(self, now: Execution) -> Array:
        marks = routes.masked(now) if routes.bitwise_roles(now) else routes.routed(now, self.bit_routes(now))
        is_mixed = marks == MIXED
        return np.where(is_mixed, self.mixed_bytes(now), marks) if is_mixed.any() else marks

    def mixed_bytes(self, now: Execution) -> Array:
        """The marks of a result, for the bytes that are put together from single bits of data."""
        return self.opaque_mark(now, "computed")

    def converted(self, now: Execution, marks: Array, source: ElementType, target: ElementType) -> Array:
        found = heads(split(marks, source.size))
        kept = marks_of(values_in(found), TYPES["f32"] if target.name == "tf32" else target)
        others = np.where(found == 0, 0, self.opaque_mark(now, "computed"))
        return joined(
            np.where(((found > 0) & (codes_in(found) == code_of(source)))[..., None], kept, others[..., None])
        )

    def sign_extended(self, now: Execution, marks: Array, bits: Array, source: ElementType) -> Array:
        """`bits` are those of the whole register. Bytes that are not one integer stay as they are."""
        wide, first = self.converted(now, marks, source, TYPES[f"s{8 * bits.shape[-1]}"]), heads(marks)[..., None]
        return np.where(codes_in(first) == code_of(source), wide, side_by_side([marks, wide[..., source.size :]]))

    def update(self, now: Execution, lanes: Lanes, span: Span, operands: Fetched) -> None:
        """An atomic or a bulk reduction is about to combine `operands` with memory."""
        size = operands.marks.shape[-1]
        has_data = ((operands.marks > 0) | (self.read(lanes.batch, span, size) > 0)).any(-1, keepdims=True)
        self.write(lanes, span, has_data * self.opaque_mark(now, "computed") * np.ones(size, np.int64))

    def accumulated(self, now: Execution, cells: CellSpan) -> Array:
        """The marks of what a tcgen05.mma writes, by cell and byte."""
        return self.opaque_mark(now, "computed").reshape(1) * any((part.marks > 0).any() for part in now.fetched)

    def unpacked(self, now: Execution, width: int) -> Array:
        """The marks of the first 16 elements of `width` bits in each row that was read, with a byte for each."""
        has_data = (now.fetched[0].marks[..., : 2 * width] > 0).any(-1, keepdims=True)
        return (has_data * self.opaque_mark(now, "computed")).repeat(16, -1)

    def to_store(self, now: Execution, marks: Array) -> Array:
        return marks

    def tagged(self, lanes: Lanes, marks: Array, place: ir.Register | Span) -> Array:
        return marks

    # Registers

    def register(self, group: Group, slot: int) -> Array:
        registers = group.frame.routine.registers
        shadow = group.registers[len(registers) + slot]
        return (_blank(size_of(registers[slot].type)) if shadow is CLEAN else shadow)[..., None].view(np.int64)

    def set_register(self, group: Group, slot: int, marks: Array, where: Array | None = None) -> None:
        routine = group.frame.routine
        size, at = size_of(routine.registers[slot].type), len(routine.registers) + slot
        if where is not None and (marks is not CONSTANT or self.is_marked(group, slot)):
            marks = np.where(where[..., None], marks, self.register(group, slot))
        if marks is CONSTANT or not marks.any():
            group.registers[at] = _blank(size)
        else:
            group.registers[at] = _packed(marks if marks.shape[-1] == size else marks.repeat(size, -1))

    def is_marked(self, group: Group, slot: int) -> bool:
        shadow = group.registers[len(group.frame.routine.registers) + slot]
        return shadow is not CLEAN and shadow is not _blank(shadow.itemsize // 8)

    def enter(self, group: Group) -> None:
        routine = group.frame.routine
        group.registers[len(routine.registers) :] = [_blank(size_of(register.type)) for register in routine.registers]
        for slot in group.batch.machine.program.live(routine.entry):
            if not routine.registers[slot].name.startswith("<"):
                self.set_register(group, slot, CONSTANT + opaque(UNDEFINED))

    def before(self, lanes: Lanes) -> None:
        step, group = lanes.step, lanes.group
        marked = {
            role.name: self._source(lanes, role.name, size_of(role.type_in(step.op)) if role.mark != "[" else None)
            for role in step.form.sources
            if any(self.is_marked(group, slot) for slot in step.reads[role.name])
        }
        self._now = None
        if marked or self.follows(step):
            values = dict(zip((role.name for role in step.form.sources), lanes.sources(), strict=True))
            self._now = Execution(lanes, step, marked, values)
            self.begin(self._now)
            self._meeting += [self._now] if step.form.sync == "members" else []

    def _source(self, lanes: Lanes, role: str, size: int | None) -> Array:
        step = lanes.step
        slots, operand = iter(step.reads[role]), step.operands[role]
        if size is None or operand is None:
            return side_by_side([self.register(lanes.group, slot) for slot in slots])
        is_register = (isinstance(item, ir.Register | ir.Not | ir.Part) for item in items_of(operand))
        constant = np.zeros((1, 1, 1, size), np.int64)
        return side_by_side(
            [self.register(lanes.group, next(slots))[..., :size] if r else constant for r in is_register]
        )

    def after(self, lanes: Lanes) -> None:
        step, group = lanes.step, lanes.group
        now = self._meeting.pop(0) if self._meeting else self._now
        self._now, self.written = None, {}
        if now and now.step is step and step.writes:  # after a barrier, other steps have begun since
            self._distribute(now, self.compute(now))
        where = None if lanes.mask is group.mask else lanes.mask
        for slot in step.writes:
            self.set_register(group, slot, self.written.get(slot, CONSTANT), where)
        for slot in step.dead if where is None else ():  # or lanes that come late would find them gone
            self.set_register(group, slot, CONSTANT)

    def _distribute(self, now: Execution, results: list[Array]) -> None:
        step, left = now.step, iter(results)
        for role in step.form.results:
            pair, element = pair_of(role, step.operand(role)), role.type_in(step.op)
            marks, size = next(left, CONSTANT), size_of(element)
            for place, item in enumerate(items_of(pair.first)):
                self._give(now, item, marks[..., place * size :][..., :size] if marks.shape[-1] > 1 else marks, element)
            if role.paired:
                self._give(now, pair.second, next(left, CONSTANT), TYPES["pred"])

    def _give(self, now: Execution, register: ir.Operand, marks: Array, element: ElementType) -> None:
        if not isinstance(register, ir.Register) or marks is CONSTANT:
            return
        slot, size = now.step.routine.slot(register), size_of(element)
        if spare := size_of(register.type) - size:
            marks = np.broadcast_to(marks, (*marks.shape[:3], size))
            if element.kind == "signed":
                marks = self.sign_extended(now, marks, bytes_of(now.lanes.group.registers[slot]), element)
            else:
                marks = side_by_side([marks, np.zeros((1, 1, 1, spare), np.int64)])
        self.written[slot] = self.tagged(now.lanes, marks, register)

    def opaque_mark(self, now: Execution, why: str) -> Array:
        return CONSTANT + opaque(self.reasons.number(why, now.lanes))

    def opaque_results(self, now: Execution, why: str) -> list[Array]:
        """In the lanes whose results depend on data."""
        has_data = now.has_data()
        if now.step.form.sync or now.step.form.is_effect:
            for marks in [part.marks for part in now.fetched] + ([now.exchanged.marks] if now.exchanged else []):
                has_data = has_data | (marks.max((2, 3)) > 0)[..., None]
            has_data = np.asarray(has_data.any(2, keepdims=True))
        return [has_data[..., None] * self.opaque_mark(now, why)] * 2

    def bit_routes(self, now: Execution) -> Array:
        step, roles = now.step, routes.routed_roles(now)
        if step in self._routes:
            return self._routes[step]
        found = routes.bit_routes(now)
        if all(isinstance(step.operands[name], ir.Immediate) for name in now.values if name not in roles):
            self._routes[step] = found
        return found

    # Other lanes

    def exchange(self, lanes: Lanes, members: Array, source: Array | None) -> None:
        parts = self._meeting or list(filter(None, [self._now]))
        if not parts or "a" not in parts[0].values:
            return
        marks, bits = parts[0].marks("a"), parts[0].bits("a")
        for part in parts[1:]:
            here = part.lanes.active[..., None]
            marks, bits = np.where(here, part.marks("a"), marks), np.where(here, part.bits("a"), bits)
        for part in parts:
            part.exchanged = Exchanged(marks, bits, members & lane_bits(lanes.active), source)

    def _shuffled(self, now: Execution, given: Exchanged, source: Array) -> Array:
        marks = given.marks if given.marks.shape[2] == 1 else np.take_along_axis(given.marks, source[..., None], 2)
        is_absent = given.members >> source.view(np.uint32) & 1 == 0
        return np.where(is_absent[..., None], opaque(UNDEFINED), marks) if is_absent.any() else marks

    # Memory

    def finish(self, batch: Batch) -> None:
        for space in ("shared", "local", TENSOR):
            self._pages.pop((batch, space), None)

    def located(self, batch: Batch, region: Region, offsets: Array, size: int) -> tuple[MarkedPages, Array]:
        places, grid = offsets[..., None] + np.arange(size), batch.machine.grid
        if region.space == "local":  # each thread's part can grow, so threads take turns, 16 bytes at a time
            thread, place = np.divmod(places, region.size)
            places = (place // 16 * batch.live.size + thread) * 16 + place % 16
        key = (batch, region.space) if region.space in ("shared", "local") else region
        if key not in self._pages:
            if region in grid.staged:
                self._pages[key] = self.allocations[grid.staged.index(region)]
            elif region.space == "const":
                self._pages[key] = MarkedPages(partial(self._constant_marks, grid.program.addresses.bank))
            else:
                fill = 0 if key is region else opaque(UNDEFINED)
                self._pages[key] = MarkedPages(lambda offsets: np.full(offsets.shape, fill, np.int64))
        return self._pages[key], places

    def _constant_marks(self, bank: Mapping[str, int], offsets: Array) -> Array:
        """Constant memory has a copy of each buffer that is one of the module's constants."""
        marks = np.zeros(offsets.shape, np.int64)
        for name in bank.keys() & set(self.inputs.launch.variables):
            allocation, places = self.inputs.places(name)
            own, places = offsets - bank[name], places.reshape(-1)
            is_inside = (own >= 0) & (own < places.size)
            marks[is_inside] = self.inputs.marks(allocation, places[own[is_inside]])
        return marks

    def read(self, batch: Batch, span: Span, size: int) -> Array:
        """The marks of `size` bytes from each offset."""
        pages, places = self.located(batch, span.region, span.offsets.clip(0), size)
        is_absent = span.offsets == ABSENT
        return np.where(is_absent[..., None], 0, pages.read(places)) if is_absent.any() else pages.read(places)

    def write(self, lanes: Lanes, span: Span, marks: Array) -> None:
        shape, size = np.broadcast_shapes(span.offsets.shape, marks.shape[:-1]), marks.shape[-1]
        offsets = np.broadcast_to(span.offsets, shape)
        here = offsets != ABSENT
        pages, places = self.located(lanes.batch, span.region, offsets[here], size)
        given = np.broadcast_to(marks, (*shape, size))[here]
        pages.write(
            places, self.tagged(lanes, np.broadcast_to(marks, (*shape, size)), Span(span.region, offsets))[here]
        )
        kept = pages.read(places)
        if (is_lost := untagged(kept) != untagged(given)).any():
            why = "its lanes store different values to one place"
            pages.write(places[is_lost], opaque(self.reasons.number(why, lanes)))

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        now = self._now
        if now is None or now.step.control is Control.CALL:
            return
        if access.mode == "write":
            now.storing = self._operands(now, size).marks
            return
        if access.mode == "sync":
            for span in spans:
                self.write(lanes, span, self.opaque_mark(now, "an mbarrier").repeat(size, -1))
            return
        if access.proxy == "tensormap":
            self.read_map(now, lanes, self._fetch(lanes, spans, size, True, access.role))
            return
        operands = self._operands(now, size) if access.mode == "update" else None
        if not (now.step.effects.copies and operands):
            now.fetched, now.stores = [] if now.stores else now.fetched, 0
            effects = now.step.effects
            wanted = effects.multiplies or effects.uses_tensor_memory or "update" in effects.modes
            now.fetched.append(self._fetch(lanes, spans, size, wanted or bool(now.op.packed_bits), access.role))
        for span in spans:
            if operands:
                self.update(now, lanes, span, operands)

    def _fetch(self, lanes: Lanes, spans: list[Span], size: int, with_bits: bool, role: str | None) -> Fetched:
        marks, bits = np.zeros((1, 1, 1, size), np.int64), np.zeros((1, 1, 1, size), np.uint8)
        for span in spans:  # a lane is in one at most
            marks = marks | self.read(lanes.batch, span, size)
            bits = bits | bytes_at(span, size) if with_bits else bits
        return Fetched(marks, bits if with_bits else None, role)

    def read_map(self, now: Execution, lanes: Lanes, descriptors: Fetched) -> None:
        assert descriptors.bits is not None
        maps = np.full((len(lanes.ctas), DESCRIPTOR.itemsize), descriptors.bits.max((1, 2))).view(DESCRIPTOR)
        for cta, fields in zip(lanes.ctas.tolist(), maps[:, 0], strict=True):
            now.map_elements[cta] = "tf32" if fields["is_tf32"] else element_name(fields)

    def _loaded(self, now: Execution) -> Array:
        if now.op.byte_fragment:
            rows = self.unpacked(now, now.op.packed_bits) if now.op.packed_bits else now.fetched[0].marks
            return matrices.from_byte_rows(rows, now.op.byte_fragment)
        if now.step.effects.uses_tensor_memory:  # by warp, register, cell, lane and byte
            marks = now.fetched[0].marks
            marks = np.moveaxis(marks[..., : 4 // marks.shape[2]], 3, 4)
            return np.moveaxis(by_lane(now.lanes, marks.reshape(len(marks), -1, WARP_SIZE)), 0, -1)
        if now.step.effects.accesses[0].is_row:
            return matrices.from_rows(now.fetched[0].marks, now.op.count, now.op.trans)
        marks = side_by_side([part.marks for part in now.fetched])
        return np.tile(marks, now.op.fragment.layout.copies) if now.op.fragment else marks

    def _operands(self, now: Execution, size: int) -> Fetched:
        """What the next store or update takes to memory."""
        now.stores += 1
        if now.step.effects.copies:
            marks = np.zeros((1, 1, 1, size), np.int64)
            for part in now.fetched:  # a cp.async reads each of its source sizes apart, and fills up with zeros
                marks = marks | np.pad(part.marks, [(0, 0)] * 3 + [(0, size - part.marks.shape[-1])])
            return Fetched(marks, now.fetched[-1].bits)
        if now.payload is None:
            return Fetched(np.zeros((1, 1, 1, size), np.int64))
        if now.op.byte_fragment:
            return Fetched(matrices.to_byte_rows(now.marks(now.payload), now.op.byte_fragment))
        if now.step.effects.accesses[0].is_row:
            return Fetched(matrices.to_rows(now.marks(now.payload), now.op.count, now.op.trans))
        own = slice((now.stores - 1) * size, now.stores * size)
        bits = now.bits(now.payload)[..., own] if "update" in now.step.effects.modes else None
        return Fetched(now.marks(now.payload)[..., own], bits)

    def storing(self, lanes: Lanes, span: Span, words: Array, access: Access, per_warp: bool) -> None:
        self.write(lanes, span, self.stored(lanes, span, len(words) * words.itemsize))

    def stored(self, lanes: Lanes, span: Span, size: int) -> Array:
        """The marks of what a store is about to write."""
        now = self._now
        if now is None or now.step.control is Control.CALL:  # one of the driver's functions gives its result
            return np.zeros((1, 1, 1, size), np.int64)
        marks = now.storing
        if now.map_elements.get(int(lanes.ctas[0])) == "tf32" and span.region.space == "shared":
            marks = self.converted(now, marks, TYPES["f32"], TYPES["tf32"])
        return self.to_store(now, marks)

    # Tensor memory

    def cell_marks(self, batch: Batch, cells: Array) -> Array:
        """By cell and byte."""
        return self._cell_pages(batch).read(_bytes_of_cells(cells))

    def _cell_pages(self, batch: Batch) -> MarkedPages:
        if (batch, TENSOR) not in self._pages:
            self._pages[batch, TENSOR] = MarkedPages(lambda offsets: np.full(offsets.shape, opaque(UNDEFINED)))
        return self._pages[batch, TENSOR]

    def cells(self, lanes: Lanes, cells: CellSpan, use: Use) -> None:
        now, pages, places = self._now, self._cell_pages(lanes.batch), _bytes_of_cells(cells.indices)
        if use == "free":
            pages.write(places, CONSTANT.reshape(1) + opaque(UNDEFINED))
        elif now and use == "read":
            bits = bytes_of(lanes.batch.tensor.cells[cells.indices])
            now.fetched.append(Fetched(pages.read(places), bits, cells.role))
        elif now and use == "write":
            pages.write(places, self._for_cells(now, cells))
            now.fetched = []

    def _for_cells(self, now: Execution, cells: CellSpan) -> Array:
        shape = cells.indices.shape
        if now.payload:
            marks = by_warp(now.lanes, np.moveaxis(now.marks(now.payload), -1, 0))
            marks = np.moveaxis(marks.reshape(*shape[:3], -1, WARP_SIZE), 3, 4)
            return np.pad(marks, [(0, 0)] * 4 + [(0, 4 - marks.shape[-1])])
        if cells.role == "d":
            marks = self.accumulated(now, cells)
            if now.values["masks"] and any((one := issued_for(now, cells)).masks):
                return np.where(one.disabled()[..., None], now.fetched[-1].marks, marks)
            return marks
        return (self.unpacked(now, 6) if now.op.packed else now.fetched[0].marks).reshape(*shape[:3], 1, 4)


def _bytes_of_cells(cells: Array) -> Array:
    return 4 * cells[..., None] + np.arange(4)


def issued_for(now: Execution, cells: CellSpan) -> IssuedMma:
    """The tcgen05.mma whose D these are."""
    issued = multiplications(now.lanes, now.op, *now.values.values())
    return next(one for one in issued if one.d.threads[0] == cells.threads[0])


def bytes_at(span: Span, size: int) -> Array:
    """`size` bytes from each offset, and zeros for an absent lane."""
    here = span.offsets != ABSENT
    found = np.zeros((*here.shape, size), np.uint8)
    found[here] = span.region.bytes[span.offsets[here][:, None] + np.arange(size)]
    return found


_CONVERSIONS = (
    convert.float_from_float,
    convert.half_pair_from_f32,
    convert.f16_pair_from_fp8,
    convert.tf32_from_f32,
    convert.tf32_from_f32_ties_away,
)
