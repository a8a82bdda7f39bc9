"""A store that is narrower than its register should keep the low bits. If ptxas takes either for floating-point, it
converts the number instead: `st.b16` of an f32 stores its integer part. Such a store is marked, and so refused."""

from __future__ import annotations

from dataclasses import replace

from lanewise.ptx import flow
from lanewise.ptx.ir import Function, Instruction, Register
from lanewise.sim.isa.decoded import decode, items_of
from lanewise.sim.isa.literals import OperandMismatch
from lanewise.sim.isa.refused import CONVERTING
from lanewise.specs.architectures import Architecture
from lanewise.specs.errors import UnsupportedError
from lanewise.specs.types import TYPES

_FLOATS = ("f16", "bf16", "f32", "f64")


def mark_converting_stores(function: Function, arch: Architecture) -> Function:
    if not any(_narrowed(instruction) for instruction in function.instructions):
        return function
    marked = set()
    for block in flow.blocks(function):
        writers: dict[Register, Instruction] = {}  # within a basic block, a register has the type of its last write
        for instruction in block.instructions:
            for register in _narrowed(instruction):
                if (
                    register.type.name in _FLOATS
                    or not set(_FLOATS).isdisjoint(instruction.modifiers)
                    or (register in writers and _writes_float(writers[register], register, arch))
                ):
                    marked.add(id(instruction))
            writers.update(dict.fromkeys(flow.writes(instruction), instruction))
    body = (
        replace(s, modifiers=(*s.modifiers, CONVERTING)) if isinstance(s, Instruction) and id(s) in marked else s
        for s in function.body or ()
    )
    return replace(function, body=tuple(body)) if marked else function


def _narrowed(instruction: Instruction) -> list[Register]:
    """The registers of which a store takes only a part."""
    if instruction.opcode != "st" or len(instruction.operands) < 2:
        return []
    bits = next((TYPES[word].bits for word in instruction.modifiers if word in TYPES), 128)
    return [item for item in items_of(instruction.operands[1]) if isinstance(item, Register) and item.type.bits > bits]


def _writes_float(instruction: Instruction, register: Register, arch: Architecture) -> bool:
    try:
        found = decode(instruction, arch)
    except (UnsupportedError, OperandMismatch):  # it is refused on its own account
        return False
    types = [role.type_in(found.op) for role in found.form.results if register in found.registers(role)]
    return any(type.name in _FLOATS and type.bits == register.type.bits for type in types)
