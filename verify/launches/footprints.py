"""The memory that each instruction touches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from lanewise.ptx.ir import Address, Operand, Register
from lanewise.ptx.launches.tensor_map import SWIZZLES, TensorMap
from lanewise.sim.instructions.tensor.descriptors import MODES, row_addresses
from lanewise.sim.isa.decoded import Decoded
from lanewise.sim.isa.effects import TENSOR, Access
from lanewise.specs.fragments import WARPGROUP_WARPS
from lanewise.specs.layouts.swizzle import CHUNK_BYTES, Swizzle
from lanewise.verify.layouts.reading import box_taken
from lanewise.verify.terms.evaluation import evaluate
from lanewise.verify.terms.lookup import lookup
from lanewise.verify.terms.terms import Value, choose, equal, less, negate, signed, unknown, unsigned

from .symbolic_launch import SymbolicLaunch

Read = Callable[[Operand], Value]

_FAR = 1 << 32


@dataclass(frozen=True)
class Footprint:
    """`size` bytes at an address, if `when` holds. A space of "" is the generic one."""

    address: Value
    access: Access
    pointer: Operand | None  # what the address was made from
    space: str
    size: Value
    alignment: int
    when: Value = 1
    rows: int = 0  # how many lanes supply the rows of a matrix instruction
    premise: Value = 1  # what was taken for granted in working this out, and has to be proved


class NotModelled(Exception):
    pass


def named_accesses(decoded: Decoded) -> list[Access]:
    """Those that an operand points to. A tensor map is read whole by the hardware, and not through an offset."""
    return [access for access in decoded.effects.accesses if access.role and access.proxy != "tensormap"]


def steering_roles(decoded: Decoded) -> set[str]:
    """The operands that its footprints may depend on."""
    accesses = named_accesses(decoded)
    if any(access.size is None for access in accesses):
        return {role.name for role in decoded.form.sources if role.count is None}
    return {name for access in accesses for name in (access.role, access.size) if isinstance(name, str)}


def address_of(operand: Address, read: Read) -> Value:
    base = read(operand.base) if operand.base else 0
    bits = operand.base.type.bits if isinstance(operand.base, Register) else 64
    return (unsigned(base, bits) if bits < 64 else base) + operand.offset


def footprints(decoded: Decoded, world: SymbolicLaunch, read: Read) -> Iterator[Footprint]:
    """From what the form declares. Where that is not a run of bytes, the prover needs a rule of its own."""
    if "tensor" not in decoded.operands and any(access.role is None for access in decoded.effects.accesses):
        raise NotModelled(f"no operand says where all that {decoded.op.opcode} touches is")
    for access in named_accesses(decoded):
        if access.space == TENSOR or access.queue == "tcgen05":  # which are for `tensor_demands`
            continue
        operand = decoded.operands[access.role or ""]
        if not isinstance(operand, Address):
            yield _matrix_operand(decoded, access, read)
            continue
        start = Footprint(address_of(operand, read), access, operand.base, access.space or "", 0, access.alignment or 0)
        if access.size is not None:
            size = access.size if isinstance(access.size, int) else counted_size(decoded, access.size, read)
            rows = access.lanes if access.is_row else 0
            run = replace(start, size=size, when=less(world.lane, access.lanes), rows=rows)
            yield run if access.alignment else _aligned_to(run, size)
        elif access.queue == "cp.async" and "size" in decoded.operands:
            yield _cp_async_source(decoded, start, read)
        elif "tensor" in decoded.operands:
            yield _box(decoded, start, world, read)
        elif decoded.op.fragment:
            yield _wmma(decoded, start, read)
        else:
            raise NotModelled(f"the memory that {decoded.op.opcode} touches is not modelled")


def outer_bounds(decoded: Decoded, read: Read) -> Iterator[Footprint]:
    """All that it might write, where `footprints` cannot say: from each address on, however far."""
    for access in (access for access in decoded.effects.accesses if access.mode != "read"):
        operand, space = decoded.operands.get(access.role or ""), access.space or ""
        if isinstance(operand, Address):
            size = access.size if isinstance(access.size, int) else _FAR
            yield Footprint(address_of(operand, read), access, operand.base, space, size, 1)
        else:
            yield Footprint(0, access, None, space or "shared::cluster", _FAR, 1)


def _value(decoded: Decoded, role: str, read: Read) -> Value:
    operand = decoded.operands[role]
    return 0 if operand is None else read(operand)


def counted_size(decoded: Decoded, name: str, read: Read) -> Value:
    role = next(role for role in decoded.form.sources if role.name == name)
    return unsigned(_value(decoded, name, read), 32 if role.mark == "#" else role.type_in(decoded.op).bits)


def _aligned_to(footprint: Footprint, size: Value) -> Footprint:
    if not isinstance(size, int):
        raise NotModelled("its alignment is not a constant")
    return replace(footprint, alignment=max(size, 1))


def _cp_async_source(decoded: Decoded, start: Footprint, read: Read) -> Footprint:
    whole = taken = _value(decoded, "size", read)
    if ignored := decoded.operands.get("ignored"):
        taken = choose(read(ignored), 0, whole)
    elif wanted := decoded.operands.get("wanted"):
        taken = unsigned(read(wanted), 32)
    return _aligned_to(replace(start, size=taken, when=negate(less(taken, 1))), whole)


def tensor_map_of(decoded: Decoded, world: SymbolicLaunch, read: Read) -> TensorMap:
    tensor = decoded.operands["tensor"]
    assert isinstance(tensor, Address)
    offset = address_of(tensor, read) - world.generic("param")
    if not isinstance(offset, int) or offset not in world.tensor_maps:
        raise NotModelled("the box's size is known only for a tensor map among the parameters")
    if world.tensor_maps[offset].interleave:
        raise NotModelled("the box of an interleaved tensor map is not modelled")
    return world.tensor_maps[offset]


def _box(decoded: Decoded, start: Footprint, world: SymbolicLaunch, read: Read) -> Footprint:
    """The hardware clips the tensor's side of a copy, so only the box in shared memory can be out of bounds."""
    from lanewise.sim.instructions.tensor_boxes import GATHERED_ROWS

    tensor_map = tensor_map_of(decoded, world, read)
    if not world.holds(tensor_map):
        raise NotModelled("its tensor map may describe more than its buffer holds")
    if start.access.mode == "read" and not world.holds(tensor_map, CHUNK_BYTES):
        raise NotModelled(f"a store fills the last {CHUNK_BYTES} bytes of a row, and the buffer may end before they do")
    *outer, width = box_taken(tensor_map)
    rows = GATHERED_ROWS if decoded.op.gathers else math.prod(outer)
    width *= tensor_map.element.size
    if width >= tensor_map.swizzle:
        return replace(start, size=rows * width)
    # Rows that are shorter than the swizzle are spaced out to its width. This is any one piece of one.
    offset = (
        unknown("row", 0, rows - 1) * tensor_map.swizzle + unknown("piece", 0, width // CHUNK_BYTES - 1) * CHUNK_BYTES
    )
    address = Swizzle.mode(SWIZZLES.index(tensor_map.swizzle))(start.address + offset)
    return replace(start, address=address, size=CHUNK_BYTES, alignment=CHUNK_BYTES)


def _wmma(decoded: Decoded, start: Footprint, read: Read) -> Footprint:
    """Any one row of the matrix, or any one column."""
    fragment, stride = decoded.op.fragment, decoded.operands["stride"]
    lines, length = fragment.shape if decoded.op.order == "row" else fragment.shape[::-1]
    pitch = signed(read(stride), 32) if stride else length
    address = start.address + unknown("line", 0, lines - 1) * pitch * fragment.bits // 8
    size = length * fragment.bits // 8
    return replace(start, address=address, size=size, alignment=min(size, 16))


def _matrix_operand(decoded: Decoded, access: Access, read: Read) -> Footprint:
    """Of a wgmma, which names it by a descriptor."""
    if access.queue != "wgmma" or access.role is None:
        raise NotModelled(f"the memory that {decoded.op.opcode} touches is not modelled")
    op, transposed = decoded.op, bool(_value(decoded, f"trans_{access.role}", read))
    depth, blocks = (2, 2 * WARPGROUP_WARPS) if access.role == "a" else (op.form.b.registers, op.n // 8)
    descriptor = _value(decoded, access.role, read)
    fixed, _ = fixed_fields(descriptor)
    addresses = row_addresses(fixed, depth, blocks, transposed)
    return described(access, descriptor, addresses, Swizzle.mode(MODES[fixed >> 62]))


def fixed_fields(descriptor: Value) -> tuple[int, Value]:
    """One value of a matrix descriptor, with a start of 0, and the condition that the rest of it is that."""
    fields = unsigned(descriptor, 64) >> 16
    fixed = evaluate(fields, {})
    if fixed >> 33 & 7:
        raise NotModelled("its descriptor has a base offset")
    return fixed << 16, equal(fields, fixed)


def described(access: Access, descriptor: Value, addresses: np.ndarray, swizzle: Swizzle) -> Footprint:
    """Any one chunk behind a matrix descriptor, of which only the start may vary. `addresses` are for a start of 0."""
    offsets = swizzle(addresses.ravel().astype(int))  # a swizzle is its own inverse
    start = unsigned(descriptor, 14) * CHUNK_BYTES
    address = swizzle(start + lookup(offsets, unknown("row", 0, len(offsets) - 1)))
    return Footprint(address, access, None, "shared", CHUNK_BYTES, CHUNK_BYTES, premise=fixed_fields(descriptor)[1])
