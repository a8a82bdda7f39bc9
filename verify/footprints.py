"""The memory that each instruction touches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..ptx.ir import Address, Instruction, Not, Operand, Register
from ..sim.engine.addresses import window_start
from ..specs.banks import ROW_BYTES
from ..specs.types import TYPES
from .terms import Value, choose, less, negate, unsigned
from .world import World

_SPACES = ("global", "shared", "local", "const", "param")
_HINTS = {"prefetch", "prefetchu", "applypriority", "createpolicy", "fence"}
BARRIER_BYTES = 8


@dataclass(frozen=True)
class Footprint:
    """`size` bytes at an operand, if `when` holds. A space of "" is the generic one."""

    operand: Address
    space: str
    size: Value
    alignment: int
    when: Value = 1
    rows: int = 0  # how many lanes supply the rows of a matrix instruction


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


def access_bytes(instruction: Instruction) -> int:
    count = next((int(name[1]) for name in instruction.modifiers if name in ("v2", "v4", "v8")), 1)
    return count * next(TYPES[name].size for name in reversed(instruction.modifiers) if name in TYPES)


def footprints(instruction: Instruction, world: World, read: Callable[[Operand], Value]) -> Iterator[Footprint]:
    opcode, modifiers, operands = instruction.opcode, instruction.modifiers, instruction.operands
    addresses = [operand for operand in operands if isinstance(operand, Address)]
    space = next(iter(spaces(instruction)), "")
    if opcode in ("ld", "ldu", "st", "atom", "red") and "bulk" not in modifiers and TYPES.keys() & set(modifiers):
        size = access_bytes(instruction)
        yield Footprint(addresses[0], space, size, size)
        yield from (Footprint(barrier, space, BARRIER_BYTES, BARRIER_BYTES) for barrier in addresses[1:])
    elif opcode in ("ldmatrix", "stmatrix") and "m8n8" in modifiers:
        rows = 8 * next((count for count in (1, 2, 4) if f"x{count}" in modifiers), 4)
        yield Footprint(addresses[0], space, ROW_BYTES, ROW_BYTES, less(world.lane, rows), rows)
    elif opcode == "mbarrier" or (opcode == "cp" and "mbarrier" in modifiers):
        yield Footprint(addresses[0], space, BARRIER_BYTES, BARRIER_BYTES)
    elif opcode == "tensormap":
        places = spaces(instruction) or [""]
        yield from (Footprint(address, where, 128, 128) for address, where in zip(addresses, places, strict=False))
    elif opcode == "cp" and len(addresses) >= 2 and len(spaces(instruction)) == 2:
        yield from (_bulk if "bulk" in modifiers else _cp_async)(instruction, addresses, world, read)
    else:
        raise NotModelled(f"the memory that {opcode} touches is not modelled")


def _cp_async(
    instruction: Instruction, addresses: list[Address], world: World, read: Callable[[Operand], Value]
) -> Iterator[Footprint]:
    size, *extra = instruction.operands[2 : -1 if "L2::cache_hint" in instruction.modifiers else None]
    whole = read(size)
    if not isinstance(whole, int) or whole not in (4, 8, 16):
        raise NotModelled("cp.async copies a constant 4, 8 or 16 bytes")
    taken: Value = whole
    if extra and (isinstance(extra[0], Not) or (isinstance(extra[0], Register) and extra[0].type.kind == "pred")):
        taken = choose(read(extra[0]), 0, whole)
    elif extra:
        taken = unsigned(read(extra[0]), 32)
    yield Footprint(addresses[0], spaces(instruction)[0], whole, whole)
    yield Footprint(addresses[1], "global", taken, whole, negate(less(taken, 1)))


def _bulk(
    instruction: Instruction, addresses: list[Address], world: World, read: Callable[[Operand], Value]
) -> Iterator[Footprint]:
    ends = list(zip(addresses, spaces(instruction), strict=False))
    if "tensor" not in instruction.modifiers:
        size = unsigned(read(instruction.operands[2]), 32)
        yield from (Footprint(address, space, size, 16) for address, space in ends)
    else:
        # The hardware clips the tensor's side, so only the box in shared memory can be out of bounds.
        (tensor, _), (box, space) = sorted(ends, key=lambda end: end[1] != "global")
        where = read(tensor.base) + tensor.offset if tensor.base else None
        tensor_map = world.tensor_maps.get(where - window_start("param")) if isinstance(where, int) else None
        if tensor_map is None or any("im2col" in name for name in instruction.modifiers):
            raise NotModelled("its tensor map is not a tiled one among the parameters, so the box's size is not known")
        yield Footprint(box, space, math.prod(tensor_map.box) * tensor_map.element.size, 128)
    yield from (Footprint(barrier, ends[0][1], BARRIER_BYTES, BARRIER_BYTES) for barrier in addresses[2:])
