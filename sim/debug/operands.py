"""The operands of a tensor-core instruction, put together as matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.ptx import ir
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import Region, Span
from lanewise.sim.instructions.tensor.descriptors import row_addresses
from lanewise.sim.instructions.tensor.matrices import Registers, kept_columns, read_atoms, unpack
from lanewise.sim.isa.decoded import items_of
from lanewise.sim.numerics.tensor.products import with_zeros
from lanewise.sim.origins.follower import UNDEFINED, Follower
from lanewise.sim.origins.marks import CONSTANT, opaque, side_by_side, split
from lanewise.sim.origins.matrices import first_holders, from_rows, is_wgmma, operand_fragment, operand_type, to_matrix
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError, UnsupportedError
from lanewise.specs.fragments import WARPGROUP_WARPS, Fragment
from lanewise.specs.layouts.swizzle import CHUNK_BYTES
from lanewise.specs.types import ElementType

from .session import Visit
from .state import ClusterState
from .values import dtype_of, masked

_ONE_WARP = (1, 1, WARP_SIZE)

Bits = tuple[np.ndarray, np.ndarray]  # a matrix of raw elements, and which of them are known


class Product:
    """The mma, wmma.mma or wgmma.mma_async that one warp stands at. For wgmma, that warp has 16 of the rows."""

    def __init__(self, state: ClusterState, arrival: Visit, rank: int, warp: int) -> None:
        self.state, self.rank, self.warp = state, rank, warp
        self.lanes, self.step, self.op = arrival.lanes, arrival.step, arrival.step.op
        if not self.step.effects.multiplies:
            raise InputError(f"matrices are operands of mma, wmma.mma and wgmma.mma_async, not of {self.lanes.place}")
        self.is_here = bool(arrival.active[rank, warp].all())
        self.is_wgmma = is_wgmma(self.step)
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

    def _in_registers(self, role: str, registers: Registers, fragment: Fragment) -> Bits:
        words = [self._own(register).view(f"u{register.itemsize}") for register in registers]
        slots = self.step.reads[role]
        known = [np.ones(_ONE_WARP, bool)] * len(words)
        if len(slots) == len(words):  # otherwise some are constants
            never = (None, np.zeros(self.state.shape, bool))
            known = [self.file.slots.get(slot, never)[1][self.rank, self.warp] for slot in slots]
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
        """As the instruction is given it: a sparse A has only its kept elements."""
        role = "d" if self.is_wgmma and operand == "c" else operand
        if isinstance(self.operands[role], np.ndarray):
            return self._in_shared(operand)
        bits, known = self._in_registers(role, self.operands[role], self.fragment(operand))
        if role != operand and not self._own(self.operands["keep"]).all():
            return np.zeros_like(bits), np.ones_like(known)
        return bits, known

    def marks(self, follower: Follower, operand: str) -> np.ndarray:
        """By element and byte. Elements narrower than a byte have that byte's mark, and a sparse A has its zeros."""
        role, fragment = "d" if self.is_wgmma and operand == "c" else operand, self.fragment(operand)
        if isinstance(self.operands[role], np.ndarray):
            span, transposed = self._rows(operand)
            marks = from_rows(follower.read(self.state.batch, span, CHUNK_BYTES), fragment.registers, transposed)
        else:
            items, constant = (
                items_of(self.step.operands[role] or ir.Sink()),
                CONSTANT.repeat(fragment.register_bits // 8, 3),
            )
            slots = (self.step.routine.slot(item) if isinstance(item, ir.Register) else None for item in items)
            own = (slice(self.rank, self.rank + 1), slice(self.warp, self.warp + 1))
            marks = side_by_side([constant if slot is None else self.file.marks_of(slot)[own] for slot in slots])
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
            raise InputError(f"only a sparse instruction has metadata, and this is {self.step.instruction.spelling}")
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
        """What the instruction is about to give, by its own meaning."""
        form = self.step.form
        with np.errstate(all="ignore"):
            registers = form.meaning(*[self.lanes] * form.is_effect, self.op, *self.given)
        words = [self._own(register).view(f"u{register.itemsize}") for register in registers]
        a, b, c = self.dense_a()[1], self.stored("b")[1], self.stored("c")[1]
        known = c & a.all(-1, keepdims=True) & b.all(-2, keepdims=True)
        return unpack(words, self.fragment("d"), _ONE_WARP)[0], known


_READERS: dict[str, tuple[str, Callable[[Product], Bits]]] = {
    "a": ("a", Product.dense_a),
    "b": ("b", lambda product: product.stored("b")),
    "c": ("c", lambda product: product.stored("c")),
    "d": ("d", Product.result),
    "stored": ("a", lambda product: product.stored("a")),
    "metadata": ("", Product.metadata),
}


def products(state: ClusterState, arrival: Visit, rank: int, warp: int) -> list[Product]:
    """The warp's product, or those of its warpgroup in the order of their rows."""
    own = Product(state, arrival, rank, warp)
    if not own.is_here:
        raise InputError(f"not all 32 lanes of warp {warp} execute {arrival.lanes.place}")
    if not own.is_wgmma:
        return [own]
    first = warp - warp % WARPGROUP_WARPS
    if first + WARPGROUP_WARPS > state.shape[1]:
        raise UnsupportedError(f"warp {warp} is in no whole warpgroup")
    return [Product(state, arrival, rank, other) for other in range(first, first + WARPGROUP_WARPS)]


def matrix(parts: list[Product], operand: Any) -> np.ndarray:
    """The rows of a warp that is not yet at the instruction, or is past it, are not known."""
    if not isinstance(operand, str) or operand.lower() not in _READERS:
        raise InputError(f"an operand is one of {', '.join(_READERS)}, not {operand!r}")
    role, read = _READERS[operand.lower()]
    here = [part for part in parts if part.is_here]
    pieces = {part: read(part) for part in (here[:1] if role == "b" else here)}
    bits, known = pieces[here[0]]
    if role != "b":
        absent = np.zeros_like(bits), np.zeros_like(known)
        bits, known = map(np.concatenate, zip(*(pieces.get(part, absent) for part in parts), strict=True))
    return masked(bits.view(dtype_of(here[0].element(role))) if role else bits, known)


def _stacked(parts: list[Product], operand: Any, read: Callable[[Product, str], np.ndarray], absent: Any) -> np.ndarray:
    if not isinstance(operand, str) or operand.lower() not in ("a", "b", "c"):
        raise InputError(f"an operand is one of a, b, c, not {operand!r}")
    here = [part for part in parts if part.is_here]
    first = read(here[0], operand.lower())
    if operand.lower() == "b":
        return first
    return np.concatenate(
        [read(part, operand.lower()) if part.is_here else np.full_like(first, absent) for part in parts]
    )


def marks(parts: list[Product], follower: Follower, operand: Any) -> np.ndarray:
    return _stacked(parts, operand, lambda part, role: part.marks(follower, role), opaque(UNDEFINED))


def holders(parts: list[Product], operand: Any) -> np.ndarray:
    return _stacked(parts, operand, Product.holders, -1)
