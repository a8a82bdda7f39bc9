"""Binds a program to the numpy engine: one small function to read or write each operand of each step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ptx import ir
from lanewise.ptx.calls import Call
from lanewise.sim.address_map import RANK_SHIFT
from lanewise.sim.isa.decoded import coordinates_of, items_of, pair_of
from lanewise.sim.isa.effects import Control
from lanewise.sim.isa.literals import OperandMismatch, constant
from lanewise.sim.isa.table import Role
from lanewise.sim.program.decode import blaming
from lanewise.sim.program.steps import Program, Routine, Step, SymbolAddress
from lanewise.specs.evidence import Evidence
from lanewise.specs.types import B128, TYPES, ElementType

from .spaces import Pointer
from .specials import SPECIALS, UNREPEATABLE

if TYPE_CHECKING:
    from .lanes import Lanes

Reader = Callable[["Lanes"], Any]
Writer = Callable[["Lanes", Any], None]

CLEAN = np.zeros((1, 1, 1), np.uint8)  # the shadow of a register about which an observer has noted nothing


@dataclass(frozen=True, slots=True)
class Bound:
    readers: list[Reader]  # one for each source
    writers: list[Writer]  # one for each value that the meaning returns
    passed: list[Reader]


class Executable:
    """A program as the engine runs it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.inferred: dict[str, None] = {}  # an ordered set
        self.specials: set[str] = set()
        self.bound = [self._bind(step) for step in program.steps]
        # Each routine's registers as they start. With shadows, each has a second slot for an observer's use.
        self.blank = {routine: _zeros(routine) for routine in program.routines}
        self.blank_with_shadows = {routine: zeros + [CLEAN] * len(zeros) for routine, zeros in self.blank.items()}
        self.live = lru_cache(maxsize=1024)(self._live)

    @cached_property
    def uses_reserved_shared(self) -> bool:
        """As cooperative groups do, for scratch."""
        return any(name.startswith("%reserved_smem") for name in self.specials)

    def _live(self, pc: int, shadows: bool) -> list[int]:
        """The slots whose values matter on entry to a step."""
        slots, count = self.program.live(pc), len(self.program.steps[pc].routine.registers)
        return slots + [slot + count for slot in slots] if shadows else slots

    def _bind(self, step: Step) -> Bound:
        with blaming(self.program.kernel, step.instruction):
            if step.control is Control.CALL:
                self._check_callee(Call.of(step.instruction))
            readers = [self._source(step, role) for role in step.form.sources]
        if step.form.evidence_for(step.op) is Evidence.INFERRED:
            self.inferred[step.instruction.spelling] = None
        writers = [writer for role in step.form.results for writer in _results(step, role)]
        return Bound(readers, writers, [_symbol(address) for address in step.passed])

    def _check_callee(self, call: Call) -> None:
        name = call.target.name if isinstance(call.target, ir.Symbol) else ""
        callee = self.program.addresses.by_name.get(name)
        if callee and len(callee.results) + len(callee.parameters) != len(call.passed):
            raise OperandMismatch(f"the arguments and results are not those that {name} declares")

    def _source(self, step: Step, role: Role) -> Reader:
        operand = step.operand(role)
        if operand is None or role.mark == "@":
            return lambda lanes: operand
        if isinstance(operand, ir.Address):
            return self._pointer(step, role, operand)
        if isinstance(operand, ir.Immediate) and role.mark == "#":
            return lambda lanes: operand.value
        items, element = items_of(operand), role.type_in(step.op)
        if len(items) > 1 and _are_plain(items, element):
            pick = itemgetter(*step.reads[role.name])
            return lambda lanes: pick(lanes.group.registers)
        readers = [self._value(step.routine, item, element) for item in items]
        return readers[0] if role.count_in(step.op) is None else lambda lanes: [read(lanes) for read in readers]

    def _value(self, routine: Routine, operand: ir.Operand, element: ElementType) -> Reader:
        carrier = element.carrier
        match operand:
            case ir.Register():
                return _register(routine.slot(operand), operand.type, element)
            case ir.Not(predicate):
                read = self._value(routine, predicate, element)
                return lambda lanes: ~read(lanes)
            case ir.Immediate():
                value = constant(operand, element)
                return lambda lanes: value
            case ir.Special(name):
                read = self._special(name)
                return lambda lanes: read(lanes).astype(element.raw, copy=False).view(carrier)
        assert isinstance(operand, ir.Symbol)
        read = _symbol(routine.symbols[operand])
        return lambda lanes: read(lanes).astype(element.raw).view(carrier)

    def _special(self, name: str) -> Reader:
        if name not in SPECIALS:
            raise OperandMismatch(f"the special register {name} is not modelled")
        self.specials.add(name)
        if name in UNREPEATABLE:
            self.inferred[name] = None
        return SPECIALS[name]

    def _pointer(self, step: Step, role: Role, operand: ir.Address) -> Reader:
        routine, base, offset = step.routine, operand.base, (operand.offset + 2**63) % 2**64 - 2**63
        if isinstance(base, ir.Symbol):
            read = _symbol(routine.symbols[base])
        else:
            read = self._value(routine, base or ir.Immediate(0), TYPES[f"u{base.type.bits if base else 64}"])
        space = step.spaces.get(role.name)
        coordinates = [self._value(routine, item, TYPES["s32"]) for item in coordinates_of(operand)]
        if not coordinates:
            return lambda lanes: Pointer(read(lanes), offset, space)
        return lambda lanes: Pointer(read(lanes), offset, space, tuple(c(lanes) for c in coordinates))


bind = lru_cache(maxsize=32)(Executable)


def _zeros(routine: Routine) -> list[np.ndarray]:
    zeros = {type: np.zeros((1, 1, 1), type.raw) for type in {register.type for register in routine.registers}}
    return [zeros[register.type] for register in routine.registers]


def _are_plain(items: tuple[ir.Operand, ...], element: ElementType) -> bool:
    """Whether a vector is of registers that need no conversion, as a matrix instruction's many are."""
    whole = all(isinstance(item, ir.Register) and item.type.bits == element.bits for item in items)
    return whole and element.carrier == element.raw


def _register(slot: int, declared: ElementType, element: ElementType) -> Reader:
    carrier = element.carrier
    if declared.bits != element.bits:
        narrow = "low" if declared.raw == B128 else ...
        return lambda lanes: lanes.group.registers[slot][narrow].astype(element.raw).view(carrier)
    if carrier == element.raw:
        return lambda lanes: lanes.group.registers[slot]
    return lambda lanes: lanes.group.registers[slot].view(carrier)


def _symbol(address: SymbolAddress) -> Reader:
    def past(base: int) -> np.ndarray:
        return np.full((1, 1, 1), (base + address.offset) % 2**64, np.uint64)

    def in_own_cta(lanes: Lanes) -> np.ndarray:
        if lanes.batch.cluster_size == 1:
            return fixed
        return fixed + (lanes.take(lanes.batch.ranks) << RANK_SHIFT).astype(np.uint64)

    fixed = past(0)
    match address.base:
        case "frame":
            return lambda lanes: past(lanes.group.frame.base)
        case "formal":
            return lambda lanes: past(lanes.group.frame.passed[address.index])
        case "variable":
            return lambda lanes: past(lanes.machine.grid.variables[address.index])
        case "cta":
            return in_own_cta
    return lambda lanes: fixed


def _results(step: Step, role: Role) -> list[Writer]:
    routine, pair, element = step.routine, pair_of(role, step.operand(role)), role.type_in(step.op)
    items, raw = items_of(pair.first), element.raw
    writers = [_target(routine, item, element) for item in items]
    beside = [_target(routine, pair.second, TYPES["pred"])] if role.paired else []
    if role.count_in(step.op) is None:
        return [writers[0], *beside]
    slots = [routine.slot(item) for item in items if isinstance(item, ir.Register)]
    is_plain = _are_plain(items, element)

    def write_all(lanes: Lanes, values: Any) -> None:
        if is_plain and isinstance(values, np.ndarray) and values.dtype == raw:
            registers = lanes.group.registers
            for row, slot in enumerate(slots):
                registers[slot] = values[row]
            return
        for write, value in zip(writers, values, strict=True):
            write(lanes, value)

    return [write_all, *beside]


def _target(routine: Routine, operand: ir.Operand, element: ElementType) -> Writer:
    if not isinstance(operand, ir.Register):
        return lambda lanes, value: None
    slot, raw = routine.slot(operand), element.raw

    def write(lanes: Lanes, value: np.ndarray) -> None:
        lanes.group.registers[slot] = value if value.dtype == raw else value.view(raw)

    def extend(lanes: Lanes, value: np.ndarray) -> None:
        number = value.view(element.carrier if element.kind == "signed" else raw)
        lanes.group.registers[slot] = number.astype(operand.type.raw)

    return write if operand.type.bits == element.bits else extend
