"""One tcgen05.mma as a thread issues it: its matrices, and what it makes of them. The debugger reads them here too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.engine.tensor_memory import CellSpan
from lanewise.sim.instructions.tensor.matrices import unpacked
from lanewise.sim.isa.table import Illegal, Op
from lanewise.sim.numerics.tensor.narrow import narrow_product
from lanewise.sim.numerics.tensor.products import float_product, integer_product
from lanewise.specs.architectures import WARP_SIZE, Architecture
from lanewise.specs.arithmetic import Arithmetic, arithmetic, narrow_arithmetic
from lanewise.specs.layouts.swizzle import CHUNK_BYTES
from lanewise.specs.tensor_memory import LANE_SHIFT, LANES
from lanewise.specs.types import ElementType

from .descriptors import ROW_BYTES, Factor, MmaDescriptor, mma_descriptor
from .issue import Issue, issues, not_modelled

MOST_HALVINGS = 15
SCALE_ADDRESS_BITS = 30  # CUTLASS takes the scale factor ID from an address's top bits, and leaves them there

Unpack = Callable[[Array, int, int], Array]  # as `unpacked`


def rule_for(
    arch: Architecture, a: ElementType, b: ElementType, d: ElementType, scale: ElementType | None, is_packed: bool
) -> Arithmetic:
    if a.bits <= 8:
        return narrow_arithmetic(arch, a, b, d, scale, is_packed)
    return arithmetic(arch, "mma", a, b, d)


def whole(data: Array) -> Array:
    """Raw elements, from their bytes along the last axis."""
    return data.view(f"u{data.shape[-1]}")[..., 0]


def halved(c: Array, times: int) -> Array:
    """Raw floats, as scale-input-d leaves them."""
    return np.ldexp(c.view(f"f{c.itemsize}"), -times).view(c.dtype) if times else c


@dataclass(frozen=True)
class IssuedMma:
    """Its matrices are stacks, with one for each part of each CTA's D, and an element's bytes along the last axis.

    They are whatever `issue` gives for those bytes, which for the debugger may be their marks.
    """

    issue: Issue
    op: Op
    what: MmaDescriptor
    d: CellSpan
    places: dict[str, int]  # by role, an address in tensor memory or a descriptor
    is_a_in_cells: bool
    masks: list[int]
    keeps: bool
    halvings: int

    def factors(self, unpack: Unpack = unpacked) -> tuple[Array, Array]:
        """A and B, before they are negated."""
        what = self.what
        a = self._a_from_cells(unpack) if self.is_a_in_cells else self._from_shared("a", what.a, unpack)
        return what.matrices(a, self._from_shared("b", what.b, unpack), len(self.d.starts))

    def _from_shared(self, role: str, factor: Factor, unpack: Unpack) -> Array:
        data = self.what.in_shared(role).read(self.issue, role, self.places[role])
        if factor.type.bits < 8:  # unless they are packed, 16 elements are padded to 16 bytes
            return unpack(data, factor.type.bits, CHUNK_BYTES * (1 + factor.is_packed))
        return data

    def _a_from_cells(self, unpack: Unpack) -> Array:
        issue, factor = self.issue, self.what.a
        issue.fault(bool(factor.flaw_in_cells), factor.flaw_in_cells)
        if factor.unmodelled_in_cells:
            not_modelled(issue.lanes, factor.unmodelled_in_cells)
        cells = issue.cells("a", self.places["a"], self.what.path.a, (self.places["d"] >> LANE_SHIFT,))
        data = issue.bytes_in(cells).reshape(-1, ROW_BYTES)
        return unpack(data, 4, 2 * ROW_BYTES) if factor.is_packed else data

    def old(self) -> Array:
        """What D's cells hold, whether or not it is kept."""
        path = self.what.path
        return self.issue.bytes_in(self.d).reshape(-1, path.rows, path.width, 4)[..., : self.what.d.size]

    def scales(self, role: str) -> Array:
        """By row of A or column of B, and block. Each quarter of tensor memory uses its own, so the stack has those."""
        what, issue = self.what, self.issue
        pattern, factor = (what.path.a_scales, what.a) if role == "scale_a" else (what.path.b_scales, what.b)
        data = issue.bytes_in(issue.cells(role, self.places[role] % (1 << SCALE_ADDRESS_BITS), pattern))
        return data.reshape(-1, *data.shape[2:], 1)[:, :, factor.scale_byte : factor.scale_byte + self.op.scales]

    def disabled(self) -> Array:
        """Which cells of D its masks leave as they are."""
        bits = np.unpackbits(np.array(self.masks, np.uint32).view(np.uint8), bitorder="little").reshape(-1, LANES)
        lanes = self.d.pattern.lanes + (self.places["d"] >> LANE_SHIFT)
        return bits[np.arange(len(self.d.starts)) % len(bits)][:, lanes].astype(bool)

    def rule(self) -> Arithmetic:
        what = self.what
        return rule_for(self.op.arch, what.a.type, what.b.type, what.d, what.scale, what.a.is_packed)

    def product(self, a: Array, b: Array, c: Array) -> Array:
        """Of raw elements, with no scales."""
        if self.what.d.kind == "float":
            return float_product(a, b, c, self.rule())
        return integer_product(a, b, c, (self.what.a.type, self.what.b.type), self.what.saturates)

    def result(self) -> Array:
        """What each of D's cells is to hold."""
        what, (a, b) = self.what, map(whole, self.factors())
        a, b = what.a.signed(a), what.b.signed(b)
        c = (
            halved(whole(self.old()), self.halvings)
            if self.keeps
            else np.zeros((*a.shape[:2], what.path.width), what.d.raw)
        )
        if what.scale:
            of_a, of_b = (whole(self.scales(role)) for role in ("scale_a", "scale_b"))
            a, c = (x.reshape(len(of_a), WARP_SIZE, -1) for x in (a, c))
            new = narrow_product(a, b.repeat(len(a) // len(b), 0), c, self.rule(), of_a, of_b.swapaxes(1, 2))
        else:
            new = self.product(a, b, c)
        new = new.reshape(self.d.indices.shape)
        return np.where(self.disabled(), self.issue.read(self.d), new) if any(self.masks) else new


def multiplications(
    lanes: Lanes,
    op: Op,
    d: Pointer,
    a: Array | Pointer,
    b: Array,
    shape: Array,
    masks: list[Array] | None,
    scale_a: Pointer | None,
    scale_b: Pointer | None,
    keep: Array,
    halvings: int | None,
) -> Iterator[IssuedMma]:
    """Those that these lanes issue, given the instruction's operands."""
    named = {"d": d, "a": a, "b": b} | ({"scale_a": scale_a, "scale_b": scale_b} if scale_a and scale_b else {})
    for issue, (descriptor, keeps, *rest) in issues(lanes, op, shape, keep, *named.values(), *masks or ()):
        issue.fault(not 0 <= (halvings or 0) <= MOST_HALVINGS, f"scale-input-d must be from 0 to {MOST_HALVINGS}")
        try:
            what = mma_descriptor(descriptor, op)
        except Illegal as illegal:
            issue.fault(True, f"the instruction descriptor {descriptor:#x} {illegal}")
        places, words = dict(zip(named, rest, strict=False)), rest[len(named) :]
        cells = issue.cells("d", places["d"], what.path.d, what.d_lanes)
        yield IssuedMma(issue, op, what, cells, places, isinstance(a, Pointer), words, bool(keeps), halvings or 0)
