"""Where one thread may be, and what its registers hold there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lanewise.ptx.flow import ends_block, leaves, reachable, reads, writes
from lanewise.ptx.ir import Address, Function, Instruction, Register, Statement, Symbol
from lanewise.sim.isa.decoded import Code, Decoded, items_of
from lanewise.sim.isa.effects import Access, Control
from lanewise.specs.types import TYPES
from lanewise.verify.terms.terms import Value, all_of, any_of, choose, conjuncts, is_

from .footprints import named_accesses, steering_roles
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


def with_parameters_in_registers(function: Function, code: Code) -> Function:
    """The function with moves in place of its loads and stores of the parameters of calls. They are not in `code`."""
    own = () if function.is_entry else (*function.parameters, *function.results)
    names = {v.name for v in (*function.variables, *own) if not isinstance(v, Register) and v.space == "param"}
    body: list[Statement] = []
    for statement in function.body or ():
        body += (_as_moves(code[id(statement)], names) if id(statement) in code else None) or [statement]
    return replace(function, body=tuple(body))


def _as_moves(decoded: Decoded, names: set[str]) -> list[Instruction]:
    """Empty, unless it loads or stores one of these parameters."""
    match named_accesses(decoded):
        case [Access(str(role), mode, str(space))] if space.startswith("param"):
            address = decoded.operands[role]
        case _:
            return []
    if not (isinstance(address, Address) and isinstance(address.base, Symbol) and address.base.name in names):
        return []
    instruction, element, loads = decoded.instruction, decoded.op.type, mode == "read"
    moves = []
    for i, item in enumerate(items_of(instruction.operands[not loads])):
        home = slot(address.base.name, address.base.offset + address.offset + i * element.size, element.size)
        moves.append(instruction.derived(f"cvt.{element}.{element}", *((item, home) if loads else (home, item))))
    return moves


def relevant_registers(instructions: Sequence[Instruction], code: Code) -> set[Register]:
    """Those that an address, a branch or a call may depend on. The rest, such as all the data, need no terms."""
    sources: dict[Register, list[Register]] = {}
    wanted: list[Register] = []
    for instruction in instructions:
        decoded = code.get(id(instruction))
        in_memory = decoded is not None and bool(named_accesses(decoded))
        for register in writes(instruction):
            sources.setdefault(register, []).extend(() if in_memory else reads(instruction))
            wanted += [register] if "+" in register.name else []
        if decoded and in_memory:
            steering = (instruction.guard, *(decoded.operands[role] for role in steering_roles(decoded)))
            wanted += [leaf for operand in steering for leaf in leaves(operand) if isinstance(leaf, Register)]
        elif ends_block(instruction) or (decoded and decoded.effects.control is Control.CALL):
            wanted += reads(instruction)
    return set(reachable(wanted, lambda register: sources.get(register, ())))
