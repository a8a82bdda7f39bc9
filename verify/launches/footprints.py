"""The memory that each instruction touches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from lanewise.ptx.ir import Address, Instruction, Not, Operand, Register, Vector
from lanewise.sim.address_map import window_start
from lanewise.sim.instructions.tensor.descriptors import row_addresses
from lanewise.specs.banks import ROW_BYTES
from lanewise.specs.fragments import WARPGROUP_WARPS, mma_form, parse_shape, wmma_fragment
from lanewise.specs.layouts.swizzle import CHUNK_BYTES, Swizzle
from lanewise.specs.types import TYPES, ElementType
from lanewise.verify.terms.evaluation import evaluate
from lanewise.verify.terms.lookup import lookup
from lanewise.verify.terms.terms import Value, choose, equal, less, negate, signed, unknown, unsigned

from .symbolic_launch import SymbolicLaunch

_SPACES = ("global", "shared", "local", "const", "param")
_HINTS = {"prefetch", "prefetchu", "applypriority", "createpolicy", "fence"}
BARRIER_BYTES = 8
TENSOR_ALIGNMENT = 128

Read = Callable[[Operand], Value]


@dataclass(frozen=True)
class Footprint:
    """`size` bytes at an address, if `when` holds. A space of "" is the generic one."""

    address: Value
    pointer: Operand | None  # what the address was made from
    space: str
    size: Value
    alignment: int
    when: Value = 1
    rows: int = 0  # how many lanes supply the rows of a matrix instruction
    premise: Value = 1  # what was taken for granted in working this out, and has to be proved


class NotModelled(Exception):
    pass


def touches_memory(instruction: Instruction) -> bool:
    if instruction.opcode == "wgmma":
        return "mma_async" in instruction.modifiers
    if instruction.opcode in _HINTS or "prefetch" in instruction.modifiers:
        return False
    return any(isinstance(operand, Address) for operand in instruction.operands)


def spaces(instruction: Instruction) -> list[str]:
    return [name for name in instruction.modifiers if name.partition("::")[0] in _SPACES]


def types_of(instruction: Instruction) -> list[ElementType]:
    return [TYPES[name] for name in instruction.modifiers if name in TYPES]


def access_bytes(instruction: Instruction) -> int:
    count = next((int(name[1]) for name in instruction.modifiers if name in ("v2", "v4", "v8")), 1)
    return count * types_of(instruction)[-1].size


def address_of(operand: Address, read: Read) -> Value:
    base = read(operand.base) if operand.base else 0
    is_short = isinstance(operand.base, Register) and operand.base.type.bits == 32
    return (unsigned(base, 32) if is_short else base) + operand.offset


def footprints(instruction: Instruction, world: SymbolicLaunch, read: Read) -> Iterator[Footprint]:
    opcode, modifiers = instruction.opcode, instruction.modifiers
    named = spaces(instruction) or [""]
    # Each address in the space that the instruction names for it. Any past those are mbarriers.
    ends = [
        Footprint(
            address_of(operand, read), operand.base, named[i if i < len(named) else 0], BARRIER_BYTES, BARRIER_BYTES
        )
        for i, operand in enumerate(operand for operand in instruction.operands if isinstance(operand, Address))
    ]
    if opcode in ("ld", "ldu", "st", "atom", "red"):
        size = access_bytes(instruction)
        yield from (replace(ends[0], size=size, alignment=size), *ends[1:])
    elif opcode in ("ldmatrix", "stmatrix"):
        rows = 8 * next(count for count in (1, 2, 4) if f"x{count}" in modifiers)
        yield replace(ends[0], size=ROW_BYTES, alignment=ROW_BYTES, when=less(world.lane, rows), rows=rows)
    elif opcode == "mbarrier" or (opcode == "cp" and "mbarrier" in modifiers):
        yield ends[0]
    elif opcode == "tensormap":
        yield from (replace(end, size=128, alignment=TENSOR_ALIGNMENT) for end in ends)
    elif opcode == "cp" and "tensor" in modifiers:
        yield from (_box(instruction, ends, world), *ends[2:])
    elif opcode == "cp" and "bulk" in modifiers:
        length = unsigned(read(instruction.operands[2]), 32)
        yield from (*(replace(end, size=length, alignment=16) for end in ends[:2]), *ends[2:])
    elif opcode == "cp":
        yield from _cp_async(instruction, ends, read)
    elif opcode == "wmma":
        yield _wmma(instruction, ends[0], read)
    elif opcode == "wgmma":
        yield from _wgmma(instruction, read)
    else:
        raise NotModelled(f"the memory that {opcode} touches is not modelled")


def _cp_async(instruction: Instruction, ends: list[Footprint], read: Read) -> Iterator[Footprint]:
    size, *extra = instruction.operands[2 : -1 if "L2::cache_hint" in instruction.modifiers else None]
    whole = taken = read(size)
    assert isinstance(whole, int)
    if extra and (isinstance(extra[0], Not) or (isinstance(extra[0], Register) and extra[0].type.kind == "pred")):
        taken = choose(read(extra[0]), 0, whole)
    elif extra:
        taken = unsigned(read(extra[0]), 32)
    yield replace(ends[0], size=whole, alignment=whole)
    yield replace(ends[1], size=taken, alignment=whole, when=negate(less(taken, 1)))


def _box(instruction: Instruction, ends: list[Footprint], world: SymbolicLaunch) -> Footprint:
    """The hardware clips the tensor's side of a copy, so only the box in shared memory can be out of bounds."""
    tensor, box = sorted(ends[:2], key=lambda end: end.space != "global")
    tensor_map = (
        world.tensor_maps.get(tensor.address - window_start("param")) if isinstance(tensor.address, int) else None
    )
    if tensor_map is None or max(tensor_map.element_strides) > 1 or any("im2col" in m for m in instruction.modifiers):
        raise NotModelled("the box's size is known only for a dense, tiled tensor map among the parameters")
    if not world.holds(tensor_map):
        raise NotModelled("its tensor map may describe more than its buffer holds")
    return replace(box, size=math.prod(tensor_map.box) * tensor_map.element.size, alignment=TENSOR_ALIGNMENT)


def _shape(instruction: Instruction) -> str:
    return next(name for name in instruction.modifiers if name[0] == "m" and name[1].isdigit())


def _wmma(instruction: Instruction, start: Footprint, read: Read) -> Footprint:
    """Any one row of the matrix, or any one column."""
    operand = next((name for name in ("a", "b") if name in instruction.modifiers), "c")
    fragment = wmma_fragment(operand, _shape(instruction), types_of(instruction)[-1])
    lines, length = fragment.shape if "row" in instruction.modifiers else fragment.shape[::-1]
    pitch = signed(read(instruction.operands[2]), 32) if len(instruction.operands) > 2 else length
    address = start.address + unknown("line", 0, lines - 1) * pitch * fragment.bits // 8
    size = length * fragment.bits // 8
    return replace(start, address=address, size=size, alignment=min(size, 16))


def _wgmma(instruction: Instruction, read: Read) -> Iterator[Footprint]:
    _, a, b, *rest = instruction.operands
    _, n, k = parse_shape(_shape(instruction))
    element = types_of(instruction)[1]
    flags = [bool(read(flag)) for flag in rest[-2:]] if element.bits == 16 else [False, False]
    if not isinstance(a, Vector):
        yield _described(read(a), 2, 2 * WARPGROUP_WARPS, flags[0])
    depth = mma_form(f"m16n8k{k}", element, "sp" in instruction.modifiers).b.registers
    yield _described(read(b), depth, n // 8, flags[1])


def _described(descriptor: Value, depth: int, blocks: int, transposed: bool) -> Footprint:
    """Any one row of the operand behind a matrix descriptor, of which only the start address may vary."""
    fields = unsigned(descriptor, 64) >> 16
    fixed = evaluate(fields, {})
    if fixed >> 33 & 7:
        raise NotModelled("its descriptor has a base offset")
    swizzle = Swizzle.mode(-(fixed >> 46) % 4)  # the field counts down from 128 bytes
    # A swizzle is its own inverse.
    offsets = swizzle(row_addresses(fixed << 16, depth, blocks, transposed).ravel().astype(int))
    start = unsigned(descriptor, 14) * CHUNK_BYTES
    address = swizzle(start + lookup(offsets, unknown("row", 0, len(offsets) - 1)))
    return Footprint(address, None, "shared", CHUNK_BYTES, CHUNK_BYTES, premise=equal(fields, fixed))
