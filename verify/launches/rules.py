"""What instructions demand of their operands, beside the bounds and alignment of what they touch.

Each rule that the simulator enforces is either stated here, or named by `left_out`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from lanewise.ptx.calls import Call
from lanewise.ptx.ir import Address, Symbol
from lanewise.ptx.launches.tensor_map import CORNER_BITS, TensorMap
from lanewise.sim.address_map import RANK_SHIFT
from lanewise.sim.isa.decoded import Decoded, coordinates_of, items_of
from lanewise.sim.isa.effects import Access, Control
from lanewise.specs.architectures import MAX_CTA_THREADS, WARP_SIZE
from lanewise.specs.fragments import WARPGROUP_WARPS
from lanewise.specs.layouts.swizzle import CHUNK_BYTES
from lanewise.verify.terms.terms import Value, all_of, any_of, equal, less, negate, signed, unsigned

from .footprints import Read, address_of, counted_size, named_accesses, tensor_map_of
from .symbolic_launch import MemoryObject, SymbolicLaunch


@dataclass(frozen=True)
class Rule:
    holds: Value
    story: str  # what a thread that breaks it does, with {} for the value
    value: Value = 0
    aside: str = ""  # if it may be left out of a proof that cannot decide it, how that proof names it


@dataclass(frozen=True)
class Uniform:
    """An operand that must be the same in every thread of so many warps."""

    name: str
    value: Value
    warps: int = 1


def ruled_roles(decoded: Decoded) -> list[str]:
    """The operands that have a rule, other than those which say where an access is."""
    effects = decoded.effects
    if effects.barrier:
        return ["a", "threads"]
    if effects.columns:
        return ["count", "address"] if effects.columns == "free" else ["count"]
    if effects.control is Control.TABLE:
        return ["index"]
    return [role for role in ("count", "ranks", "offsets") if role in decoded.operands and "sync" in effects.modes]


def is_paired(decoded: Decoded) -> bool:
    return decoded.op.cta_group == "cta_group::2"


def is_recorded(decoded: Decoded) -> bool:
    """Whether a proof has something to say of it, or of others because of it."""
    effects = decoded.effects
    return bool(named_accesses(decoded) or ruled_roles(decoded) or effects.cluster_barrier or effects.relinquishes)


def forbidden(access: Access, place: MemoryObject) -> str:
    """Why the access may not be made to this place, wherever in it."""
    if (access.mode == "sync" or access.confined == "cta") and place.space != "shared":
        return "is not in shared memory"
    if access.confined == "global" and place.space != "global":
        return "is not in global memory"
    if access.mode == "update" and place.space == "local":
        return "is in local memory, where there are no atomics"
    return "" if access.mode == "read" or place.writable else "is read-only"


def rules(decoded: Decoded, world: SymbolicLaunch, read: Read, targets: int) -> Iterator[Rule | Uniform]:
    """`targets` is how many labels a branch has."""
    # These load every instruction, which proofs of layouts and copies can do without.
    from lanewise.sim.engine.barriers import BARRIER_COUNT
    from lanewise.sim.engine.mbarriers import MAX_COUNT

    op, effects, operands = decoded.op, decoded.effects, decoded.operands

    def given(role: str, bits: int = 32) -> Iterator[Value]:
        if operand := operands.get(role):
            yield unsigned(read(operand), bits)

    if is_paired(decoded):
        yield Rule(1 - world.cluster_size % 2, f"works in a pair of CTAs, and the cluster has {world.cluster_size}")
    for access in effects.accesses if world.cluster_size > 1 else ():
        if access.confined == "cta" and not access.space and isinstance(at := operands[access.role or ""], Address):
            rank = signed(address_of(at, read) - world.generic("shared"), 64) >> RANK_SHIFT
            is_remote = all_of(less(-1, rank), less(rank, world.cluster_size), negate(equal(rank, world.rank)))
            story = "is aimed at the shared memory of CTA {} of its cluster, and works only in its own"
            yield Rule(negate(all_of(less(world.lane, access.lanes), is_remote)), story, rank)
    if world.cluster_size > 1 and isinstance(signal := operands.get("signal"), Address) and not op.multicast:
        data = operands[effects.accesses[0].role or ""]
        assert isinstance(data, Address)
        to, beside = (unsigned(address_of(x, read), 32) >> RANK_SHIFT + is_paired(decoded) for x in (data, signal))
        aside = f"whether the data and the mbarrier at PTX line {decoded.instruction.line} are in one CTA"
        yield Rule(equal(to, beside), "signals an mbarrier of another CTA than gets the data", aside=aside)
    if effects.barrier:
        for number in given("a"):
            yield Rule(less(number, BARRIER_COUNT), f"names barrier {{}}, and there are {BARRIER_COUNT}", number)
        for count in given("threads"):
            whole = all_of(equal(count % WARP_SIZE, 0), less(count, MAX_CTA_THREADS + 1))
            yield Rule(whole, "waits for {} threads, which is not a number of whole warps of a CTA", count)
    for index in given("index") if effects.control is Control.TABLE else ():
        yield Rule(less(index, targets), f"branches to label {{}} of a table of {targets}", index)
    if "sync" in effects.modes:
        least = int(op.action not in ("expect_tx", "complete_tx") and op.kind != "expect_tx")
        for count in given("count"):
            allowed = all_of(less(least - 1, count), less(count, MAX_COUNT + 1))
            yield Rule(allowed, f"gives the count {{}}, which is not from {least} to {MAX_COUNT}", count)
        for ranks in given("ranks", 16):
            story = f"multicasts to the CTAs {{:#b}}, and the cluster has {world.cluster_size}"
            yield Rule(less(ranks, 1 << world.cluster_size), story, ranks)
    if effects.issues == "cp.async":
        (size,) = given("size")
        sizes = (16,) if op.cache == "cg" else (4, 8, 16)
        yield Rule(any_of(*(equal(size, n) for n in sizes)), f"copies {{}} bytes, which .{op.cache} cannot", size)
        for wanted in given("wanted"):
            yield Rule(less(wanted, size + 1), f"reads {{}} bytes for a copy of {size}", wanted)
    elif counted := next((access for access in effects.accesses if isinstance(access.size, str)), None):
        size, unit = counted_size(decoded, str(counted.size), read), counted.alignment or 1
        verb = "copies" if effects.copies else "fills"
        yield Rule(equal(size % unit, 0), f"{verb} {{}} bytes, which is not a multiple of {unit}", size)
        for value in given("value", 64):
            yield Rule(equal(value, 0), "fills with {}, and can only write zeros", value)
    elif "tensor" in operands and effects.accesses:
        yield from _tensor_copy(decoded, world, read)
    elif effects.issues == "wgmma":
        for role, values in (("scale", (1, -1)), ("trans", (0, 1))):
            for value in (signed(value, 32) for side in "ab" for value in given(f"{role}_{side}")):
                story = f"gives imm-{role} as {{}}, and not {values[0]} or {values[1]}"
                yield Rule(any_of(*(equal(value, allowed) for allowed in values)), story, value)
        for access in effects.accesses:
            yield from (Uniform("descriptor", value, WARPGROUP_WARPS) for value in given(access.role or "", 64))
    elif isinstance(start := operands.get("start"), Address) and op.fragment:
        yield Uniform("address", unsigned(address_of(start, read), 64))
        for stride in given("stride"):
            yield Uniform("stride", stride)
            story = "gives the stride {}, which is not a whole number of bytes"
            yield Rule(equal(stride * op.fragment.bits % 8, 0), story, stride)
    elif op.opcode == "tensormap":
        for dimension in given("dimension"):
            yield Rule(less(dimension, 5), "names dimension {}, and a tensor map has 0 to 4", dimension)


def _tensor_copy(decoded: Decoded, world: SymbolicLaunch, read: Read) -> Iterator[Rule]:
    tensor_map, tensor = tensor_map_of(decoded, world, read), decoded.operands["tensor"]
    assert isinstance(tensor, Address)
    corner, rank = [signed(read(item), 32) for item in coordinates_of(tensor)], len(tensor_map.shape)
    story = f"gives {len(corner)} coordinates to a .{decoded.op.dimensions} copy, with a tensor map of rank {rank}"
    yield Rule(int(len(corner) == decoded.op.coordinate_count and rank == decoded.op.rank), story)
    yield Rule(int(decoded.op.is_im2col == bool(tensor_map.im2col)), "has a copy and a map of which only one is im2col")
    yield Rule(int(max(tensor_map.shape) <= 1 << 31), "uses a tensor map with an extent of more than 2^31")
    if decoded.op.gathers and rank == 2:
        yield Rule(
            int(tensor_map.box[0] == 1), f"has a box of {tensor_map.box[0]} rows, and .{decoded.op.mode} needs 1"
        )
    if tensor_map.im2col:
        yield from _im2col(decoded, tensor_map.shape, *tensor_map.im2col, corner, read)
    for access in decoded.effects.accesses:
        if isinstance(operand := decoded.operands.get(access.role or ""), Address) and access.alignment:
            skew = address_of(operand, read) % access.alignment
            what = "tensor map" if operand is tensor else "box"
            yield Rule(equal(skew, 0), f"has its {what} {{}} bytes past a multiple of {access.alignment}", skew)
    for innermost in corner[:1]:
        story = f"starts its box at the innermost coordinate {{}}, which is not a multiple of {CHUNK_BYTES} bytes"
        yield Rule(equal(innermost * tensor_map.element.size % CHUNK_BYTES, 0), story, innermost)
    if decoded.effects.issues == "bulk":
        aside = f"whether the box stored at PTX line {decoded.instruction.line} has a negative coordinate"
        yield from (Rule(less(-1, c), "stores a box at the negative coordinate {}", c, aside) for c in corner)
        yield Rule(int(world.buffer_of(tensor_map).writable), "stores to a tensor that is read-only")
        yield Rule(
            int(_reduces(decoded.op.operation, tensor_map)), f"cannot reduce a tensor of {tensor_map.element} so"
        )


def _im2col(
    decoded: Decoded, shape: Sequence[int], lower: Sequence[int], upper: Sequence[int], corner: list[Value], read: Read
) -> Iterator[Rule]:
    for start, extent, low, high in zip(corner[-2:0:-1], shape[1:-1], lower, upper, strict=False):
        inside = all_of(less(low - 1, start), less(start, extent + high))
        yield Rule(inside, "starts at the coordinate {}, outside its map's bounding box", start)
    if decoded.effects.issues == "bulk":
        yield Rule(int(min(lower) >= 0 >= max(upper)), "stores through a bounding box that leaves the tensor")
    offsets, limit = decoded.operands.get("offsets"), 1 << CORNER_BITS[len(shape)]
    for offset in (unsigned(read(item), 16) for item in (items_of(offsets) if offsets else ())):
        yield Rule(less(offset, limit), f"gives the im2col offset {{}}, and the most is {limit - 1}", offset)


def _reduces(operation: str | None, tensor_map: TensorMap) -> bool:
    from lanewise.sim.instructions.tensor_copy import REDUCED_TYPES

    return operation is None or tensor_map.element.name.replace("tf32", "f32") in REDUCED_TYPES[operation].split()


def left_out(code: Iterable[Decoded]) -> list[str]:
    """The rules that these instructions have, and that a proof of addresses does not cover."""
    found = ["races, divergence, deadlock and uninitialized data"]
    for decoded in code:
        op = decoded.op
        if decoded.effects.uses_tensor_memory:
            found.append(
                "whether tcgen05's operations end in time, keep to one .cta_group, keep D apart from its operands, "
                "and fill a collector before its use"
            )
        elif "sync" in decoded.effects.modes:
            found.append(
                "whether an mbarrier is initialized, expects each arrival, and can count the bytes outstanding"
            )
        elif op.opcode in ("mma", "wgmma") and {"sp", "sp::ordered_metadata"}.intersection(op.modifiers):
            found.append("sparse metadata and its selector")
        elif op.stype:
            found.append("the selectors of block scales")
        elif op.opcode == "alloca":
            found.append("the size of an alloca")
        elif stops(decoded):
            found.append("whether a trap or an assert fires")
        elif decoded.effects.control is Control.CALL:
            target = Call.of(decoded.instruction).target
            if not isinstance(target, Symbol):
                found.append("the target of an indirect call")
            elif target.name == "vprintf":
                found.append("the pointers given to printf")
    return list(dict.fromkeys(found))


def stops(decoded: Decoded) -> bool:
    """Whether it ends the whole launch."""
    if decoded.effects.control is Control.CALL:
        return getattr(Call.of(decoded.instruction).target, "name", "") == "__assertfail"
    return decoded.op.opcode in ("trap", "brkpt")
