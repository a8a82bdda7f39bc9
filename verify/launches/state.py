"""Where one thread may be, and what its registers hold there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lanewise.ptx.flow import leaves, reachable, reads, writes
from lanewise.ptx.ir import Address, Function, Instruction, Operand, Register, Symbol, Vector
from lanewise.specs.types import TYPES
from lanewise.verify.terms.terms import Value, all_of, any_of, choose, conjuncts, is_

from .footprints import access_bytes, spaces, touches_memory
from .symbolic_launch import MemoryObject

Provenance = frozenset[MemoryObject]
NOWHERE: Provenance = frozenset()


@dataclass
class State:
    reached: Value  # the condition for being here
    values: dict[Register, Value] = field(default_factory=dict)
    provenance: dict[Register, Provenance] = field(
        default_factory=dict
    )  # the places that each pointer was derived from

    def when(self, condition: Value) -> State:
        return State(all_of(self.reached, condition), dict(self.values), dict(self.provenance))


def merge(states: Sequence[State]) -> State | None:
    """The meeting of paths that exclude each other. A register that only some have set may hold anything."""
    live = [state for state in states if not is_(state.reached, 0)]
    if not live:
        return None
    merged = live.pop()
    while live:
        other = live.pop()
        common = [fact for fact in conjuncts(merged.reached) if fact in conjuncts(other.reached)]
        here, there = (all_of(*(f for f in conjuncts(state.reached) if f not in common)) for state in (merged, other))
        values = {r: choose(there, other.values[r], value) for r, value in merged.values.items() if r in other.values}
        provenance = {
            r: merged.provenance.get(r, NOWHERE) | other.provenance.get(r, NOWHERE)
            for r in merged.provenance | other.provenance
        }
        merged = State(all_of(*common, any_of(here, there)), values, provenance)
    return merged


def slot(name: str, offset: int, size: int) -> Register:
    """Part of a call's parameter, as a register."""
    return Register(f"{name}+{offset}", TYPES[f"b{8 * size}"])


def with_parameters_in_registers(function: Function) -> Function:
    """The function with moves in place of its loads and stores of the parameters of calls."""
    own = () if function.is_entry else (*function.parameters, *function.results)
    names = {v.name for v in (*function.variables, *own) if not isinstance(v, Register) and v.space == "param"}
    body = []
    for statement in function.body or ():
        if isinstance(statement, Instruction) and (address := _parameter_address(statement, names)):
            body += _as_moves(statement, address)
        else:
            body.append(statement)  # type: ignore[arg-type]
    return replace(function, body=tuple(body))


def _parameter_address(instruction: Instruction, names: set[str]) -> Address | None:
    if instruction.opcode not in ("ld", "st") or not any(space.startswith("param") for space in spaces(instruction)):
        return None
    address = instruction.operands[instruction.opcode == "ld"]
    return (
        address
        if isinstance(address, Address) and isinstance(address.base, Symbol) and address.base.name in names
        else None
    )


def _as_moves(instruction: Instruction, address: Address) -> list[Instruction]:
    assert isinstance(address.base, Symbol)
    data = instruction.operands[instruction.opcode == "st"]
    items: tuple[Operand, ...] = data.items if isinstance(data, Vector) else (data,)
    size, name = access_bytes(instruction) // len(items), instruction.modifiers[-1]
    moves = []
    for i, item in enumerate(items):
        home = slot(address.base.name, address.base.offset + address.offset + i * size, size)
        operands = (item, home) if instruction.opcode == "ld" else (home, item)
        moves.append(replace(instruction, opcode="cvt", modifiers=(name, name), operands=operands))
    return moves


def relevant_registers(instructions: Sequence[Instruction]) -> set[Register]:
    """Those that an address, a branch or a call may depend on. The rest, such as all the data, need no terms."""
    sources: dict[Register, list[Register]] = {}
    wanted: list[Register] = []
    for instruction in instructions:
        in_memory = touches_memory(instruction)
        for register in writes(instruction):
            sources.setdefault(register, []).extend(() if in_memory else reads(instruction))
            wanted += [register] if "+" in register.name else []
        if instruction.opcode in ("bra", "brx", "ret", "exit", "trap", "call", "cp"):
            wanted += reads(instruction)
        elif instruction.opcode == "wgmma" and in_memory:
            wanted += [operand for operand in instruction.operands[1:3] if isinstance(operand, Register)]
            wanted += [leaf for leaf in leaves(instruction.guard) if isinstance(leaf, Register)]
        elif in_memory:
            stride = instruction.operands[2:] if instruction.opcode == "wmma" else ()
            steering = (instruction.guard, *stride, *(o for o in instruction.operands if isinstance(o, Address)))
            wanted += [leaf for operand in steering for leaf in leaves(operand) if isinstance(leaf, Register)]
    return set(reachable(wanted, lambda register: sources.get(register, ())))
