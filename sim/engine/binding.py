"""Binds the operands of an instruction to the roles of its form: one small function to read or write each."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from lanewise.ptx import ir
from lanewise.sim.isa.literals import OperandMismatch, constant
from lanewise.sim.isa.table import Form, Op, Role
from lanewise.specs.types import B128, TYPES, ElementType

from .spaces import Pointer
from .specials import SPECIALS

if TYPE_CHECKING:
    from lanewise.sim.program.decode import Routine

    from .lanes import Lanes

Reader = Callable[["Lanes"], Any]
Writer = Callable[["Lanes", Any], None]


class Binding:
    """The readers and writers of one instruction, and the register slots that they touch."""

    def __init__(self, routine: Routine, form: Form, op: Op, operands: tuple[ir.Operand, ...]) -> None:
        self.routine, self.op = routine, op
        self.reads: dict[str, list[int]] = {}  # by role
        self.writes: list[int] = []
        given = self._assign(form, operands)
        # A form that asks for an operand as written deals with its selector, and is given the whole register.
        whole = given | {
            r.name: o.register for r in form.sources if r.mark == "@" and isinstance(o := given[r.name], ir.Part)
        }
        self.readers = [self._source(role, (given if role.mark == "@" else whole)[role.name]) for role in form.sources]
        self.writers = [writer for role in form.results for writer in self._results(role, whole[role.name])]

    def _assign(self, form: Form, operands: tuple[ir.Operand, ...]) -> dict[str, ir.Operand | None]:
        roles = {role.name: role for role in (*form.results, *form.sources)}
        given: dict[str, ir.Operand | None] = dict.fromkeys(roles)
        written = []
        for role in roles.values():
            if role.mark == "%":
                given[role.name] = ir.Register(f"<{role.name}>", self._type(role))
            elif not role.when or getattr(self.op, role.when):
                written.append(role)
        optional = [role for role in written if role.when == ""]
        least = len(written) - len(optional)
        if not least <= len(operands) <= len(written):
            counts = f"{least} to {len(written)}" if optional else least
            raise OperandMismatch(f"it takes {counts} operands, not {len(operands)}")
        left_out = optional[len(operands) - least :]
        given.update(zip((role.name for role in written if role not in left_out), operands, strict=True))
        return given

    def _type(self, role: Role) -> ElementType:
        return TYPES.get(role.type) or getattr(self.op, role.type)

    def _items(self, role: Role, operand: ir.Operand) -> tuple[tuple[ir.Operand, ...], bool]:
        """The operand's elements, and whether the role is a vector."""
        count = role.count and (int(role.count) if role.count.isdigit() else getattr(self.op, role.count))
        items = operand.items if isinstance(operand, ir.Vector) else (operand,)
        if len(items) != (count or 1):
            raise OperandMismatch(f"operand {role.name} has {len(items)} elements, and needs {count or 1}")
        return items, count is not None

    def _source(self, role: Role, operand: ir.Operand | None) -> Reader:
        self._read = self.reads.setdefault(role.name, [])
        if operand is None or role.mark == "@":
            return lambda lanes: operand
        if role.mark == "[":
            return self._address(role, operand)
        if role.mark == "#":
            if not isinstance(operand, ir.Immediate):
                raise OperandMismatch(f"operand {role.name} must be a constant")
            return lambda lanes: operand.value
        items, is_vector = self._items(role, operand)
        readers = [self._value(role.name, item, self._type(role), role.loose) for item in items]
        if len(items) > 1 and self._are_plain(items, self._type(role)):
            pick = itemgetter(*self._read[-len(items) :])
            return lambda lanes: pick(lanes.group.registers)
        return (lambda lanes: [read(lanes) for read in readers]) if is_vector else readers[0]

    def _are_plain(self, items: tuple[ir.Operand, ...], element: ElementType) -> bool:
        """Whether a vector is of registers that need no conversion, as a matrix instruction's many are."""
        whole = all(isinstance(item, ir.Register) and item.type.bits == element.bits for item in items)
        return whole and element.carrier == element.raw

    def _value(self, name: str, operand: ir.Operand, element: ElementType, loose: bool = False) -> Reader:
        carrier = element.carrier
        match operand:
            case ir.Register():
                slot = self._slot(operand, element, loose)
                self._read.append(slot)
                if operand.type.bits != element.bits:
                    narrow = "low" if operand.type.raw == B128 else ...
                    return lambda lanes: lanes.group.registers[slot][narrow].astype(element.raw).view(carrier)
                if carrier == element.raw:
                    return lambda lanes: lanes.group.registers[slot]
                return lambda lanes: lanes.group.registers[slot].view(carrier)
            case ir.Not(predicate):
                read = self._value(name, predicate, element)
                return lambda lanes: ~read(lanes)
            case ir.Immediate():
                value = constant(operand, element)
                return lambda lanes: value
            case ir.Special(special) if special in SPECIALS:
                self.routine.program.note_special(special)
                return lambda lanes: SPECIALS[special](lanes).astype(element.raw, copy=False).view(carrier)
            case ir.Special(special):
                raise OperandMismatch(f"the special register {special} is not modelled")
            case ir.Symbol() if element.kind != "float" and element.bits in (16, 32, 64):
                read = self.routine.symbol(operand)[1]
                return lambda lanes: read(lanes).astype(element.raw).view(carrier)
        raise OperandMismatch(f"operand {name} must be a register or a constant")

    def _address(self, role: Role, operand: ir.Operand) -> Reader:
        if not isinstance(operand, ir.Address):
            raise OperandMismatch(f"operand {role.name} must be an address, in brackets")
        base, offset, space = operand.base, (operand.offset + 2**63) % 2**64 - 2**63, None
        if isinstance(base, ir.Symbol):
            space, read = self.routine.symbol(base)
            named = {word.partition("::")[0] for word in self.op.modifiers} & set(get_args(ir.Space))
            if space is None or (named and space not in named and (space, named) != ("local", {"param"})):
                raise OperandMismatch(f"{base.name} is not a variable in the state space that the instruction names")
            if named and named != {"param"}:
                space = None  # the instruction says which space it means
        elif base is None:
            read = self._value(role.name, ir.Immediate(0), TYPES["u64"])
        elif base.type.kind == "float" or base.type.bits not in (16, 32, 64):
            raise OperandMismatch(f"{base.name} is a .{base.type}, and cannot hold an address")
        else:
            read = self._value(role.name, base, TYPES[f"u{base.type.bits}"])
            if "param::entry" not in self.op.modifiers and not self.routine.function.is_entry:
                space = "local" if {"param", "param::func"} & set(self.op.modifiers) else None
        extra = [item for part in operand.extra for item in (part.items if isinstance(part, ir.Vector) else (part,))]
        if not extra:
            return lambda lanes: Pointer(read(lanes), offset, space)
        coordinates = [self._value(role.name, item, TYPES["s32"]) for item in extra]
        return lambda lanes: Pointer(read(lanes), offset, space, tuple(c(lanes) for c in coordinates))

    def _slot(self, register: ir.Register, element: ElementType, loose: bool) -> int:
        wide_enough = loose and register.type.bits > element.bits and element.kind != "pred"
        if register.type.bits != element.bits and not wide_enough:
            raise OperandMismatch(f"{register.name} is a .{register.type}, where a .{element} is needed")
        return self.routine.slot(register)

    def _results(self, role: Role, operand: ir.Operand | None) -> list[Writer]:
        pair = operand if role.paired and isinstance(operand, ir.Pair) else ir.Pair(operand or ir.Sink(), ir.Sink())
        items, is_vector = self._items(role, pair.first)
        writers = [self._target(role.name, item, self._type(role), role.loose) for item in items]
        beside = [self._target(role.name, pair.second, TYPES["pred"])] if role.paired else []

        slots, raw = self.writes[: len(items)], self._type(role).raw
        is_plain = self._are_plain(items, self._type(role)) and len(self.writes) == len(items)

        def write_all(lanes: Lanes, values: Any) -> None:
            if is_plain and isinstance(values, np.ndarray) and values.dtype == raw:
                registers = lanes.group.registers
                for row, slot in enumerate(slots):
                    registers[slot] = values[row]
                return
            for write, value in zip(writers, values, strict=True):
                write(lanes, value)

        return [write_all if is_vector else writers[0], *beside]

    def _target(self, name: str, operand: ir.Operand, element: ElementType, loose: bool = False) -> Writer:
        if isinstance(operand, ir.Sink):
            return lambda lanes, value: None
        if not isinstance(operand, ir.Register):
            raise OperandMismatch(f"operand {name} must be a register")
        slot, raw = self._slot(operand, element, loose), element.raw
        self.writes.append(slot)

        def write(lanes: Lanes, value: np.ndarray) -> None:
            lanes.group.registers[slot] = value if value.dtype == raw else value.view(raw)

        def extend(lanes: Lanes, value: np.ndarray) -> None:
            number = value.view(element.carrier if element.kind == "signed" else raw)
            lanes.group.registers[slot] = number.astype(operand.type.raw)

        if operand.type.bits == 128 != element.bits:
            raise OperandMismatch(f"{operand.name} is a .b128, where a .{element} is needed")
        return write if operand.type.bits == element.bits else extend
