"""The operands of a tensor-core instruction, put together as matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import Region, Span
from lanewise.sim.instructions.tensor.descriptors import row_addresses
from lanewise.sim.instructions.tensor.matrices import Registers, kept_columns, read_atoms, unpack
from lanewise.sim.numerics.tensor.products import with_zeros
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError, UnsupportedError
from lanewise.specs.fragments import WARPGROUP_WARPS, Fragment, m8n8k4_fragment, wgmma_accumulator, wgmma_b
from lanewise.specs.layouts.swizzle import CHUNK_BYTES
from lanewise.specs.types import TYPES, ElementType

from .session import Arrival
from .state import ClusterState
from .values import dtype_of, masked

_ONE_WARP = (1, 1, WARP_SIZE)

Bits = tuple[np.ndarray, np.ndarray]  # a matrix of raw elements, and which of them are known


class Product:
    """The mma, wmma.mma or wgmma.mma_async that one warp stands at. For wgmma, that warp has 16 of the rows."""

    def __init__(self, state: ClusterState, arrival: Arrival, rank: int, warp: int) -> None:
        self.state, self.rank, self.warp = state, rank, warp
        self.lanes, self.step, self.op = arrival.lanes, arrival.step, arrival.step.op
        if not self.step.effects.multiplies:
            raise InputError(f"matrices are operands of mma, wmma.mma and wgmma.mma_async, not of {self.lanes.place}")
        self.is_here = bool(arrival.active[rank, warp].all())
        self.is_wgmma = self.step.effects.issues == "wgmma"
        self.file = state.files[state.file_number(self.lanes.group.frame)]
        self.given = self.lanes.sources()
        self.operands = {role.name: value for role, value in zip(self.step.form.sources, self.given, strict=True)}

    def element(self, operand: str) -> ElementType:
        op = self.op
        return {"a": op.atype, "b": op.btype, "c": op.ctype or op.dtype, "d": op.dtype}[operand] or TYPES["f16"]

    def fragment(self, operand: str) -> Fragment:
        op, is_sum = self.op, operand in "cd"
        if op.fragments:
            return op.fragments["abcd".index(operand)]
        if op.form is None:
            return m8n8k4_fragment(*(("c", self.element(operand).name) if is_sum else (operand, self._order(operand))))
        if is_sum:
            return wgmma_accumulator(op.n, op.dtype) if self.is_wgmma else op.form.c(op.ctype)
        return op.form.a if operand == "a" else wgmma_b(op.form, op.n) if self.is_wgmma else op.form.b

    def _order(self, operand: str) -> str:
        return self.op.aorder if operand == "a" else self.op.border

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

    def _in_shared(self, operand: str) -> Bits:
        descriptor, transposed = self._own(self.operands[operand]).item(0), bool(self.operands[f"trans_{operand}"])
        if operand == "a":
            own = 2 * (self.warp % WARPGROUP_WARPS)
            addresses = row_addresses(descriptor, 2, 2 * WARPGROUP_WARPS, transposed)[:, own : own + 2]
        else:
            addresses = row_addresses(descriptor, self.op.form.b.registers, self.op.n // 8, transposed)
        (span,) = self._alone().reach(addresses.reshape(1, 1, -1), CHUNK_BYTES, per_warp=True)
        marks = Region("", "shared", self.state.shared_written.view(np.uint8), 0)
        marked = Span(marks, span.offsets - self.state.first_row * self.state.batch.shared_stride)
        bits, known = (
            unpack(read_atoms([place], addresses.size // 8, transposed), self.fragment(operand), _ONE_WARP)[0]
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


def products(state: ClusterState, arrival: Arrival, rank: int, warp: int) -> list[Product]:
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
