"""Where one thread may be, and what its registers hold there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from lanewise.ptx.flow import ends_block, leaves, reachable, reads, writes
from lanewise.ptx.ir import Address, Function, Instruction, Register, Statement, Symbol
from lanewise.sim.isa.decoded import Code, Decoded, items_of
from lanewise.sim.isa.effects import Access, Control
from lanewise.specs.types import TYPES
from lanewise.verify.terms.terms import Value, all_of, any_of, choose, conjuncts, is_

from .footprints import named_accesses, steering_roles
from .rules import is_recorded, ruled_roles, stops
from .symbolic_launch import MemoryObject

# The places that a pointer may have been derived from, each with the condition that it was.
Provenance = Mapping[MemoryObject, Value]
NOWHERE: Provenance = {}


def chosen(condition: Value, a: Provenance, b: Provenance) -> Provenance:
    if a is b:
        return a
    found = {place: choose(condition, a.get(place, 0), b.get(place, 0)) for place in {**a, **b}}
    return {place: when for place, when in found.items() if not is_(when, 0)}


def joined(*origins: Provenance) -> Provenance:
    places = dict.fromkeys(place for origin in origins for place in origin)
    return {place: any_of(*(origin.get(place, 0) for origin in origins)) for place in places}


@dataclass
class State:
    reached: Value  # the condition for being here
    values: dict[Register, Value] = field(default_factory=dict)
    provenance: dict[Register, Provenance] = field(default_factory=dict)
    # Two lanes for which this holds are both here, and have made as many shuffles. Unlike `reached`, it forgets how
    # a loop with one way out was left.
    together: Value = 1

    def require(self, condition: Value) -> None:
        self.reached, self.together = all_of(self.reached, condition), all_of(self.together, condition)

    def when(self, condition: Value) -> State:
        state = replace(self, values=dict(self.values), provenance=dict(self.provenance))
        state.require(condition)
        return state


def either(a: Value, b: Value) -> tuple[Value, Value]:
    """The condition for one path or the other, and what tells the second from the first."""
    if is_(a, 0) or is_(b, 0):
        return any_of(a, b), b
    common = [fact for fact in conjuncts(a) if fact in conjuncts(b)]
    first, second = (all_of(*(fact for fact in conjuncts(path) if fact not in common)) for path in (a, b))
    return all_of(*common, any_of(first, second)), second


def merge(states: Sequence[State]) -> State | None:
    """The meeting of paths that exclude each other. A register that only some have set may hold anything."""
    live = [state for state in states if not is_(state.reached, 0)]
    if not live:
        return None
    merged = live.pop()
    while live:
        other = live.pop()
        reached, there = either(merged.reached, other.reached)
        values = {r: choose(there, other.values[r], value) for r, value in merged.values.items() if r in other.values}
        provenance = {r: chosen(there, *(s.provenance.get(r, NOWHERE) for s in (other, merged))) for r in values}
        merged = State(reached, values, provenance, either(merged.together, other.together)[0])
    return merged


def slot(name: str, offset: int, size: int) -> Register:
    """Part of a call's parameter, as a register."""
    return Register(f"{name}+{offset}", TYPES[f"b{8 * size}"])


def overlaps(a: Register, b: Register) -> bool:
    """Whether they are different parts of one parameter, with bytes in common."""
    (name, _, first), (other, _, second) = a.name.partition("+"), b.name.partition("+")
    return bool(a != b and name == other and first and second and -a.type.size < int(first) - int(second) < b.type.size)


def with_parameters_in_registers(function: Function, code: Code) -> Function:
    """The function with moves in place of its loads and stores of the parameters of calls. They are not in `code`."""
    own = () if function.is_entry else (*function.parameters, *function.results)
    sizes = {v.name: v.size for v in (*function.variables, *own) if not isinstance(v, Register) and v.space == "param"}
    body: list[Statement] = []
    for statement in function.body or ():
        body += (_as_moves(code[id(statement)], sizes) if id(statement) in code else None) or [statement]
    return replace(function, body=tuple(body))


def _as_moves(decoded: Decoded, sizes: Mapping[str, int]) -> list[Instruction]:
    """Empty, unless it loads or stores one of these parameters, aligned and inside it."""
    match named_accesses(decoded):
        case [Access(str(role), mode, str(space), int(size))] if space.startswith("param"):
            address = decoded.operands[role]
        case _:
            return []
    if not (isinstance(address, Address) and isinstance(address.base, Symbol) and address.base.name in sizes):
        return []
    start = address.base.offset + address.offset
    if start % size or not 0 <= start <= sizes[address.base.name] - size:
        return []
    instruction, element, loads = decoded.instruction, decoded.op.type, mode == "read"
    moves = []
    for i, item in enumerate(items_of(instruction.operands[not loads])):
        home = slot(address.base.name, start + i * element.size, element.size)
        moves.append(instruction.derived(f"cvt.{element}.{element}", *((item, home) if loads else (home, item))))
    return moves


def relevant_registers(function: Function, instructions: Sequence[Instruction], code: Code) -> set[Register]:
    """Those that an address, a branch, a call or a return may depend on. The rest, such as all data, need no terms."""
    sources: dict[Register, list[Register]] = {}
    wanted = [result for result in function.results if isinstance(result, Register)]
    for instruction in instructions:
        decoded = code.get(id(instruction))
        in_memory = decoded is not None and bool(named_accesses(decoded))
        is_data = decoded is not None and in_memory and not decoded.effects.pointer_from
        for register in writes(instruction):
            sources.setdefault(register, []).extend(() if is_data else reads(instruction))
            wanted += [register] if "+" in register.name else []
        if decoded and is_recorded(decoded):
            roles = (*steering_roles(decoded), *ruled_roles(decoded))
            steering = (instruction.guard, *(decoded.operands[role] for role in roles))
            wanted += [leaf for operand in steering for leaf in leaves(operand) if isinstance(leaf, Register)]
        elif instruction.opcode == "shfl":  # whose guard says which lanes stay together
            wanted += [leaf for leaf in leaves(instruction.guard) if isinstance(leaf, Register)]
        elif ends_block(instruction) or (decoded and (decoded.effects.control is Control.CALL or stops(decoded))):
            wanted += reads(instruction)
    return set(reachable(wanted, lambda register: sources.get(register, ())))
