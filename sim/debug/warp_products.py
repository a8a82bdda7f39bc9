"""The matrices of a product that a warp executes, put together from its registers and shared memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.ptx import ir
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import Region, Span
from lanewise.sim.instructions.tensor.descriptors import row_addresses
from lanewise.sim.instructions.tensor.matrices import Registers, kept_columns, product_of, read_atoms, unpack
from lanewise.sim.instructions.tensor.narrow_mma import elements_in, scale_places
from lanewise.sim.isa.decoded import items_of
from lanewise.sim.numerics.conversions import to_f32
from lanewise.sim.numerics.tensor.products import with_zeros
from lanewise.sim.origins.follower import Follower
from lanewise.sim.origins.marks import CONSTANT, bytes_of, side_by_side, split
from lanewise.sim.origins.matrices import first_holders, from_rows, is_wgmma, operand_fragment, operand_type, to_matrix
from lanewise.specs.architectures import WARP_SIZE, Architecture
from lanewise.specs.arithmetic import Arithmetic, arithmetic
from lanewise.specs.errors import UnsupportedError
from lanewise.specs.fragments import WARPGROUP_WARPS, Fragment
from lanewise.specs.layouts.swizzle import CHUNK_BYTES
from lanewise.specs.types import ElementType

from .products import SCALES, Bits, Dot, Product, ProductOfKind, never_written
from .session import Visit
from .state import ClusterState

_ONE_WARP = (1, 1, WARP_SIZE)


class WarpProduct(Product):
    """The mma, wmma.mma or wgmma.mma_async that one warp stands at. For wgmma, that warp has 16 of the rows."""

    def __init__(self, state: ClusterState, arrival: Visit, rank: int, warp: int) -> None:
        self.state, self.rank, self.warp = state, rank, warp
        self.lanes, self.step, self.op = arrival.lanes, arrival.step, arrival.step.op
        self.is_here = bool(arrival.active[rank, warp].all())
        self.is_wgmma = is_wgmma(self.step)
        self.instruction, self.shape = "wgmma" if self.is_wgmma else "mma", self.fragment("d").shape
        self.file = state.files[state.file_number(self.lanes.group.frame)]
        self.given = self.lanes.sources()
        self.operands = {role.name: value for role, value in zip(self.step.form.sources, self.given, strict=True)}

    def element(self, operand: str) -> ElementType:
        return operand_type(self.op, operand)

    def fragment(self, operand: str) -> Fragment:
        return operand_fragment(self.step, operand)

    def _own(self, values: np.ndarray) -> np.ndarray:
        """This warp's part of a value of all the lanes."""
        row = np.searchsorted(self.lanes.ctas, self.state.first_row + self.rank)
        column = np.searchsorted(self.lanes.warps, self.warp)
        return np.broadcast_to(values, self.lanes.shape)[row, column].reshape(_ONE_WARP)

    def _alone(self) -> Lanes:
        alone = self.lanes.only(np.ones(_ONE_WARP, bool))
        alone.ctas, alone.warps = np.array([self.state.first_row + self.rank]), np.array([self.warp])
        alone.mask = None
        return alone

    def _written(self, role: str, count: int) -> list[np.ndarray]:
        """For each of an operand's registers, the lanes that have written it."""
        slots, never = self.step.reads[role], (None, np.zeros(self.state.shape, bool))
        if len(slots) != count:  # some are constants
            return [np.ones(WARP_SIZE, bool)] * count
        return [self.file.slots.get(slot, never)[1][self.rank, self.warp] for slot in slots]

    def _register_marks(self, role: str, size: int) -> np.ndarray:
        """Of an operand's registers of that many bytes, end to end."""
        items, constant = items_of(self.step.operands[role] or ir.Sink()), CONSTANT.repeat(size, 3)
        slots = (self.step.routine.slot(item) if isinstance(item, ir.Register) else None for item in items)
        own = (slice(self.rank, self.rank + 1), slice(self.warp, self.warp + 1))
        return side_by_side([constant if slot is None else self.file.marks_of(slot)[own] for slot in slots])

    def _in_registers(self, role: str, registers: Registers, fragment: Fragment) -> Bits:
        words = [self._own(register).view(f"u{register.itemsize}") for register in registers]
        known = self._written(role, len(words))
        marks = [np.where(mask, ~words[0].dtype.type(0), 0).astype(words[0].dtype) for mask in known]
        return unpack(words, fragment, _ONE_WARP)[0], unpack(marks, fragment, _ONE_WARP)[0] != 0

    def _rows(self, operand: str) -> tuple[Span, bool]:
        """Where an operand in shared memory has its rows of 16 bytes, and whether they are transposed."""
        descriptor, transposed = self._own(self.operands[operand]).item(0), bool(self.operands[f"trans_{operand}"])
        if operand == "a":
            own = 2 * (self.warp % WARPGROUP_WARPS)
            addresses = row_addresses(descriptor, 2, 2 * WARPGROUP_WARPS, transposed)[:, own : own + 2]
        else:
            addresses = row_addresses(descriptor, self.op.form.b.registers, self.op.n // 8, transposed)
        (span,) = self._alone().reach(addresses.reshape(1, 1, -1), CHUNK_BYTES, per_warp=True)
        return span, transposed

    def _in_shared(self, operand: str) -> Bits:
        span, transposed = self._rows(operand)
        marks = Region("", "shared", self.state.shared_written.view(np.uint8), 0)
        marked = Span(marks, span.offsets - self.state.first_row * self.state.batch.shared_stride)
        bits, known = (
            unpack(read_atoms([place], span.offsets.size // 8, transposed), self.fragment(operand), _ONE_WARP)[0]
            for place in (span, marked)
        )
        if self.element(operand).bits == 1:  # a byte's mark is in its lowest bit
            axis = int(operand == "a")
            known = known.take(np.arange(known.shape[axis]) // 8 * 8, axis)
        return bits, known != 0

    def stored(self, operand: str) -> Bits:
        role = "d" if self.is_wgmma and operand == "c" else operand
        if isinstance(self.operands[role], np.ndarray):
            return self._in_shared(operand)
        bits, known = self._in_registers(role, self.operands[role], self.fragment(operand))
        if role != operand and not self._own(self.operands["keep"]).all():
            return np.zeros_like(bits), np.ones_like(known)
        return bits, known

    def marks(self, follower: Follower, operand: str) -> np.ndarray:
        role, fragment = "d" if self.is_wgmma and operand == "c" else operand, self.fragment(operand)
        if isinstance(self.operands[role], np.ndarray):
            span, transposed = self._rows(operand)
            marks = from_rows(follower.read(self.state.batch, span, CHUNK_BYTES), fragment.registers, transposed)
        else:
            marks = self._register_marks(role, fragment.register_bits // 8)
            marks = marks * (role == operand or self._own(self.operands["keep"]).all())
        elements = split(marks.repeat(max(8 // fragment.bits, 1), 3), max(fragment.bits // 8, 1))
        return (
            self._dense(to_matrix(elements, fragment)[0, 0], 0)
            if operand == "a"
            else to_matrix(elements, fragment)[0, 0]
        )

    def holders(self, operand: str) -> np.ndarray:
        fragment = self.fragment(operand)
        lanes = first_holders(fragment).reshape(fragment.shape) // fragment.slots
        lanes = np.full_like(lanes, -1) if isinstance(self.operands.get(operand), np.ndarray) else lanes
        return self._dense(lanes, -1) if operand == "a" else lanes

    def _dense(self, stored: np.ndarray, fill: int) -> np.ndarray:
        if not self.op.sp:
            return stored
        full = np.full((len(stored), 2 * stored.shape[1], *stored.shape[2:]), fill)
        full[np.arange(len(stored))[:, None], self.kept()] = stored
        return full

    def metadata(self) -> Bits:
        if not self.op.sp:
            return super().metadata()
        fragment = self.op.form.metadata(self.operands["selector"])
        return self._in_registers("metadata", [self.operands["metadata"]], fragment)

    def kept(self) -> np.ndarray:
        """The k of each stored element of A."""
        rows, columns = self.fragment("a").shape[-2:]
        if not self.op.sp:
            return np.broadcast_to(np.arange(columns), (rows, columns))
        metadata, selector = self._own(self.operands["metadata"]), self.operands["selector"]
        return kept_columns(self._alone(), self.op.form, metadata, selector, ordered=False)[0].astype(np.intp)

    def dense_a(self) -> Bits:
        bits, known = self.stored("a")
        if not self.op.sp:
            return bits, known
        kept = self.kept()[None]
        return with_zeros(bits[None], kept)[0], ~with_zeros(~known[None], kept)[0]

    def result(self) -> Bits:
        form = self.step.form
        with np.errstate(all="ignore"):
            registers = form.meaning(*[self.lanes] * form.is_effect, self.op, *self.given)
        words = [self._own(register).view(f"u{register.itemsize}") for register in registers]
        a, b, c = self.dense_a()[1], self.stored("b")[1], self.stored("c")[1]
        known = c & a.all(-1, keepdims=True) & b.all(-2, keepdims=True)
        return unpack(words, self.fragment("d"), _ONE_WARP)[0], known

    def dot(self, row: int, column: int) -> Dot:
        op, ks, picked, notes = self.op, self.kept()[row], [], []
        places: dict[str, Any] = {"a": row, "b": (ks, column), "c": (row, column)}
        places |= {"scale_a": row, "scale_b": np.s_[:, column]} if self.scale else {}
        for operand, at in places.items():
            bits, known = self.stored(operand)
            picked.append(np.array(bits[at]))
            if not known[at].all():
                notes.append(never_written(operand))
        (a, b, c, *scales), accumulator = picked, op.accumulator or op.ctype
        if self.operands.get("scale_a") != self.operands.get("scale_b"):  # wgmma's, which are signs
            a = a ^ a.dtype.type(1 << op.atype.bits - 1)
            notes.append("the instruction negates its products, which is shown as the sign of a")
        if self.element("c") is not accumulator:
            with np.errstate(all="ignore"):
                c = to_f32(c.reshape(1), op.ctype).view(np.uint32).reshape(())
        return Dot(a, b, c, (op.atype, op.btype, accumulator), ks.tolist(), tuple(notes), tuple(scales))

    def multiply(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        return product_of(self.op)(a, b, c)

    def rule_on(self, card: Architecture, instruction: str) -> Arithmetic:
        op = self.op
        card.require(op.form.requires, op.spelling)
        if instruction != "mma" and op.form.a.shape[1] * op.atype.bits < 256:
            raise UnsupportedError(f"{instruction} has only the widest K")
        return arithmetic(card, instruction, op.atype, op.btype, op.accumulator, op.form.sparse).for_k(
            op.form.a.shape[1]
        )


class NarrowProduct(ProductOfKind, WarpProduct):
    """An mma with a .kind."""

    def __init__(self, state: ClusterState, arrival: Visit, rank: int, warp: int) -> None:
        super().__init__(state, arrival, rank, warp)
        self.scale, self.is_packed = self.op.stype, self.op.is_packed

    def element(self, operand: str) -> ElementType:
        return self.op.stype if operand in SCALES else super().element(operand)

    def _scale_places(self, operand: str) -> tuple[np.ndarray, np.ndarray]:
        """The lane and the byte of each scale: M × blocks for A, and blocks × N for B."""
        selectors = map(self._own, self.operands[f"select_{operand[-1]}"])
        lanes, byte = np.broadcast_arrays(*scale_places(self._alone(), self.op, operand[-1], _ONE_WARP, *selectors))
        return (lanes[0], byte[0]) if operand == "scale_a" else (lanes[0].T, byte[0].T)

    def stored(self, operand: str) -> Bits:
        if operand not in SCALES:
            bits, known = super().stored(operand)
            return elements_in(self.op, bits, self.element(operand)), known
        role, (lanes, byte) = f"scales_{operand[-1]}", self._scale_places(operand)
        return bytes_of(self._own(self.operands[role]))[0, 0, lanes, byte], self._written(role, 1)[0][lanes]

    def marks(self, follower: Follower, operand: str) -> np.ndarray:
        if operand not in SCALES:
            return super().marks(follower, operand)
        marks = np.broadcast_to(self._register_marks(f"scales_{operand[-1]}", 4), (*_ONE_WARP, 4))
        return marks[0, 0, *self._scale_places(operand), None]

    def holders(self, operand: str) -> np.ndarray:
        return self._scale_places(operand)[0].copy() if operand in SCALES else super().holders(operand)

    def result(self) -> Bits:
        bits, known = super().result()
        if self.scale:
            known = known & self.stored("scale_a")[1].all(1, keepdims=True) & self.stored("scale_b")[1].all(0)
        return bits, known
