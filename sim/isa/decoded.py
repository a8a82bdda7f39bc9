"""One instruction with its form, and its operands sorted into the form's roles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from lanewise.ptx import flow, ir
from lanewise.ptx.calls import Call
from lanewise.specs.architectures import Architecture
from lanewise.specs.errors import UnsupportedError
from lanewise.specs.types import TYPES, ElementType

from .effects import Control, Depends, Effects
from .literals import OperandMismatch, constant
from .matching import matches
from .table import Form, Op, Role


@dataclass(eq=False, slots=True)
class Decoded:
    instruction: ir.Instruction
    form: Form
    op: Op
    effects: Effects
    operands: Mapping[str, ir.Operand | None]  # by role; None for one that is left out

    def operand(self, role: Role) -> ir.Operand | None:
        """A form that also asks for an operand as written deals with its selector, and gets the whole register."""
        operand = self.operands[role.name]
        if isinstance(operand, ir.Part) and role.mark != "@":
            as_written = any(other.mark == "@" and other.name == role.name for other in self.form.sources)
            return operand.register if as_written else operand
        return operand

    def registers(self, role: Role) -> list[ir.Register]:
        """Those that are read or written through a role."""
        if role.mark == "@":
            return []
        return [leaf for leaf in flow.leaves(self.operands[role.name]) if isinstance(leaf, ir.Register)]

    @property
    def depends(self) -> Depends:
        effects = self.effects
        if effects.depends:
            return effects.depends
        if effects.is_strong:
            return Depends.SCHEDULE
        if effects.accesses and not effects.multiplies:
            return Depends.MEMORY
        return Depends.WARP if self.form.sync else Depends.LANE


Code = Mapping[int, Decoded]  # by the `id` of the instruction, as two may be equal


def decode(instruction: ir.Instruction, arch: Architecture) -> Decoded:
    """By the first form that fits. Raises `UnsupportedError` for a spelling, and `OperandMismatch` for operands."""
    mismatches = []
    for form, op, effects in matches(instruction.opcode, instruction.modifiers, arch):
        operands = instruction.operands
        if effects.control is Control.CALL and (target := Call.of(instruction).target):
            operands = (target,)  # the rest travel in memory
        try:
            decoded = Decoded(instruction, form, op, effects, _by_role(form, op, operands))
            for role in form.sources:
                _check_source(role, op, decoded.operand(role))
            for role in form.results:
                _check_result(role, op, decoded.operand(role))
        except OperandMismatch as mismatch:
            mismatches.append(mismatch)
        else:
            return decoded
    raise mismatches[0]


def decode_function(function: ir.Function, arch: Architecture, skip_refused: bool = False) -> Code:
    """Each instruction that can run. The function must be known to decode, bar those that are skipped."""
    blocks = flow.blocks(function)
    reached = flow.reachable([0], lambda number: blocks[number].successors)
    code = {}
    for instruction in (i for number in reached for i in blocks[number].instructions):
        try:
            code[id(instruction)] = decode(instruction, arch)
        except UnsupportedError:
            if not skip_refused:
                raise
    return code


def items_of(operand: ir.Operand) -> tuple[ir.Operand, ...]:
    return operand.items if isinstance(operand, ir.Vector) else (operand,)


def coordinates_of(address: ir.Address) -> list[ir.Operand]:
    return [item for part in address.extra for item in items_of(part)]


def pair_of(role: Role, operand: ir.Operand | None) -> ir.Pair:
    """A result, and the predicate that may stand beside it."""
    return operand if role.paired and isinstance(operand, ir.Pair) else ir.Pair(operand or ir.Sink(), ir.Sink())


def _by_role(form: Form, op: Op, operands: tuple[ir.Operand, ...]) -> dict[str, ir.Operand | None]:
    roles = {role.name: role for role in (*form.results, *form.sources)}
    given: dict[str, ir.Operand | None] = dict.fromkeys(roles)
    written = []
    for role in roles.values():
        if role.mark == "%":
            given[role.name] = ir.Register(f"<{role.name}>", role.type_in(op))
        elif role.is_in(op):
            written.append(role)
    optional = [role for role in written if role.when == ""]
    least = len(written) - len(optional)
    if not least <= len(operands) <= len(written):
        counts = f"{least} to {len(written)}" if optional else least
        raise OperandMismatch(f"it takes {counts} operands, not {len(operands)}")
    left_out = optional[len(operands) - least :]
    given.update(zip((role.name for role in written if role not in left_out), operands, strict=True))
    return given


def _counted(role: Role, op: Op, operand: ir.Operand) -> tuple[ir.Operand, ...]:
    items, count = items_of(operand), role.count_in(op) or 1
    if len(items) != count:
        raise OperandMismatch(f"operand {role.name} has {len(items)} elements, and needs {count}")
    return items


def _check_source(role: Role, op: Op, operand: ir.Operand | None) -> None:
    if operand is None or role.mark == "@":
        return
    if role.mark == "[":
        _check_address(role, operand)
    elif role.mark != "#":
        element = role.type_in(op)
        if isinstance(operand, ir.Immediate) and element.kind == "bits" and operand.float_bits not in (0, element.bits):
            raise OperandMismatch(f"a floating-point constant of {operand.float_bits} bits cannot be a .{element}")
        for item in _counted(role, op, operand):
            _check_value(role.name, item, element, role.loose)
    elif not isinstance(operand, ir.Immediate):
        raise OperandMismatch(f"operand {role.name} must be a constant")


def _check_address(role: Role, operand: ir.Operand) -> None:
    if not isinstance(operand, ir.Address):
        raise OperandMismatch(f"operand {role.name} must be an address, in brackets")
    base = operand.base
    if isinstance(base, ir.Register) and not _can_hold_address(base.type):
        raise OperandMismatch(f"{base.name} is a .{base.type}, and cannot hold an address")
    for item in coordinates_of(operand):
        _check_value(role.name, item, TYPES["s32"])


def _can_hold_address(element: ElementType) -> bool:
    return element.kind != "float" and element.bits in (16, 32, 64)


def _check_value(name: str, operand: ir.Operand, element: ElementType, loose: bool = False) -> None:
    match operand:
        case ir.Register():
            _check_width(operand, element, loose)
        case ir.Not(predicate):
            _check_width(predicate, element, False)
        case ir.Immediate(_, float_bits):
            if float_bits:
                constant(operand, element)
        case ir.Special():
            pass
        case ir.Symbol() if _can_hold_address(element):
            pass
        case _:
            raise OperandMismatch(f"operand {name} must be a register or a constant")


def _check_width(register: ir.Register, element: ElementType, loose: bool) -> None:
    wide_enough = loose and register.type.bits > element.bits and element.kind != "pred"
    if register.type.bits != element.bits and not wide_enough:
        raise OperandMismatch(f"{register.name} is a .{register.type}, where a .{element} is needed")


def _check_result(role: Role, op: Op, operand: ir.Operand | None) -> None:
    pair, element = pair_of(role, operand), role.type_in(op)
    for item in _counted(role, op, pair.first):
        if isinstance(item, ir.Register):
            _check_width(item, element, role.loose and item.type.bits < 128)
        elif not isinstance(item, ir.Sink):
            raise OperandMismatch(f"operand {role.name} must be a register")
    if isinstance(pair.second, ir.Register):
        _check_width(pair.second, TYPES["pred"], False)
