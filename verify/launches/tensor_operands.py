"""The operands of one thread's tcgen05 instruction: its cells, its matrices in shared memory, and their rules.

Whether the cells' columns are allocated takes all the threads to say, and is for columns.py.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lanewise.ptx.ir import Address, Immediate
from lanewise.sim.isa.decoded import Decoded
from lanewise.sim.isa.effects import TENSOR, Access
from lanewise.sim.isa.table import Illegal
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.tensor_memory import BAND, COLUMN_COUNTS, LANE_SHIFT, LANES, QUARTERS, Pattern
from lanewise.verify.terms.terms import Value, all_of, any_of, equal, less, negate, unsigned

from .footprints import Footprint, NotModelled, Read, address_of, described, fixed_fields
from .rules import Rule, Uniform
from .symbolic_launch import SymbolicLaunch

# What is in sim/instructions is imported where it is used, since proofs of layouts and copies can do without it.
if TYPE_CHECKING:
    from lanewise.sim.instructions.tcgen05.descriptors import SharedMatrix


@dataclass(frozen=True)
class UsedColumns:
    """The first and the last that an operand reaches."""

    first: Value
    last: Value


Demand = UsedColumns | Footprint | Rule | Uniform


def deciding_role(decoded: Decoded) -> str | None:
    """The operand whose value must be a number for the rest to have a meaning: an mma's instruction descriptor."""
    return "shape" if decoded.effects.uses_tensor_memory and "shape" in decoded.operands else None


def tensor_demands(decoded: Decoded, world: SymbolicLaunch, read: Read) -> Iterator[Demand]:
    operands = _Operands(decoded, read)
    if decoded.effects.columns:
        yield from operands.of_allocation()
    elif deciding_role(decoded):
        yield from operands.of_product()
    elif decoded.effects.copies and decoded.effects.uses_tensor_memory:
        yield from operands.cells("to", decoded.op.cells, decoded.op.first_lanes)
        yield from operands.matrix(decoded.effects.access("read"), decoded.op.matrix)
    elif decoded.effects.uses_tensor_memory:
        yield from operands.of_move(world.warp)


@dataclass(frozen=True)
class _Operands:
    decoded: Decoded
    read: Read

    def value(self, role: str, bits: int = 32) -> Value:
        operand = self.decoded.operands[role]
        assert operand is not None
        return unsigned(address_of(operand, self.read) if isinstance(operand, Address) else self.read(operand), bits)

    def constant(self, role: str) -> int:
        operand = self.decoded.operands[role]
        return operand.value if isinstance(operand, Immediate) else 0

    def of_allocation(self) -> Iterator[Demand]:
        count = self.value("count")
        story = f"gives {{}} columns, which is not a power of two from {COLUMN_COUNTS[0]} to {COLUMN_COUNTS[-1]}"
        yield Rule(any_of(*(equal(count, legal) for legal in COLUMN_COUNTS)), story, count)
        yield Uniform("number of columns", count)
        yield Uniform("address", self.value("address" if self.decoded.effects.columns == "free" else "a"))

    def of_move(self, warp: Value) -> Iterator[Demand]:
        from lanewise.sim.instructions.tcgen05.moves import moved_cells

        address, pattern = self.value("a"), moved_cells(self.decoded.op, self.constant("split"))
        lane, own = address >> LANE_SHIFT, warp % QUARTERS * WARP_SIZE
        yield Uniform("address", address)
        inside = all_of(less(own - 1, lane), less(lane + pattern.last_lane, own + WARP_SIZE))
        story = f"uses {pattern.last_lane + 1} lanes of tensor memory from lane {{}}, outside its warp's quarter"
        yield Rule(inside, story, lane)
        yield Rule(equal(lane % BAND, 0), f"starts at lane {{}}, which is not a multiple of {BAND}", lane)
        yield _columns(address, pattern)

    def of_product(self) -> Iterator[Demand]:
        from lanewise.sim.instructions.tcgen05.descriptors import mma_descriptor
        from lanewise.sim.instructions.tcgen05.multiplication import MOST_HALVINGS, SCALE_ADDRESS_BITS

        halvings, descriptor = self.constant("halvings"), self.value("shape")
        story = f"gives scale-input-d as {halvings}, which is not from 0 to {MOST_HALVINGS}"
        yield Rule(int(0 <= halvings <= MOST_HALVINGS), story)
        assert isinstance(descriptor, int)
        try:
            what = mma_descriptor(descriptor, self.decoded.op)
        except Illegal as illegal:
            yield Rule(0, f"gives the instruction descriptor {descriptor:#x}, which {illegal}")
            return
        yield from self.cells("d", what.path.d, what.d_lanes)
        for role in "ab":
            if (access := self.decoded.effects.access("read", role)).space != TENSOR:
                yield from self.matrix(access, what.in_shared(role))
                continue
            if what.a.unmodelled_in_cells:
                raise NotModelled(f"{what.a.unmodelled_in_cells} is not modelled")
            yield Rule(int(not what.a.flaw_in_cells), f"has a bad instruction descriptor: {what.a.flaw_in_cells}")
            lane = self.value(role) >> LANE_SHIFT
            yield Rule(equal(lane, self.value("d") >> LANE_SHIFT), "has A at lane {}, and D at another", lane)
            yield from self.cells(role, what.path.a, what.d_lanes)
        if what.scale:
            yield from self.cells("scale_a", what.path.a_scales, (0,), SCALE_ADDRESS_BITS)
            yield from self.cells("scale_b", what.path.b_scales, (0,), SCALE_ADDRESS_BITS)

    def cells(self, role: str, pattern: Pattern, lanes: Sequence[int], bits: int = 32) -> Iterator[Demand]:
        """`lanes` are those at which the address may be."""
        address = self.value(role, bits)
        lane = address >> LANE_SHIFT
        allowed = any_of(*(equal(lane, start) for start in lanes if start + pattern.last_lane < LANES))
        yield Rule(allowed, f"has [{role}] at lane {{}} of tensor memory, where it cannot start", lane)
        yield _columns(address, pattern)

    def matrix(self, access: Access, matrix: SharedMatrix) -> Iterator[Demand]:
        from lanewise.sim.instructions.tcgen05.descriptors import swizzle_of

        descriptor = self.value(access.role or "", 64)
        fixed, is_fixed = fixed_fields(descriptor)
        if flaw := matrix.flaw(fixed):
            yield Rule(negate(is_fixed), f"has a bad descriptor for {access.role}: {flaw}")
        elif what := matrix.unmodelled(fixed):
            raise NotModelled(f"{what} are not modelled")
        yield described(access, descriptor, matrix.addresses(fixed), swizzle_of(fixed))


def _columns(address: Value, pattern: Pattern) -> UsedColumns:
    column = unsigned(address, LANE_SHIFT)
    return UsedColumns(column + int(pattern.used_columns[0]), column + int(pattern.used_columns[-1]))
