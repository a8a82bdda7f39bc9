"""One step as LLVM: its operands, its form's lowering and its results. The twin of engine/binding.py and execute.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.ptx import ir
from lanewise.sim.address_map import LOCAL_START
from lanewise.sim.engine.specials import CLOCKS
from lanewise.sim.isa.decoded import items_of, pair_of
from lanewise.sim.isa.literals import constant
from lanewise.sim.isa.lowering import LOWERINGS, TOGETHER
from lanewise.sim.isa.table import Role
from lanewise.sim.llvm.code import WORD
from lanewise.sim.llvm.operations import where
from lanewise.sim.llvm.values import Untranslatable, Value
from lanewise.sim.program.steps import Step, SymbolAddress
from lanewise.specs.types import TYPES, ElementType

from .accesses import field
from .context import Called, Context
from .lanes import NativeLanes, NativePointer

# What a region is given beside registers: a special register by its name, or a global variable's address by its index.
Given = tuple[str | int, np.dtype]


class Translator:
    """Writes the steps of one block. `fetch` gets a slot, or what is given, when the block first reads it."""

    def __init__(self, lanes: NativeLanes, fetch: Callable[[int | Given], Value]) -> None:
        self.lanes, self.code, self._fetch = lanes, lanes.code, fetch
        self._values: dict[int | Given, Value] = {}
        self._written: dict[int, Value] = {}
        self._held: list[tuple[Step, list[Any]]] = []  # steps that will be lowered together, with their operands
        self._awaited: set[int] = set()  # the slots that they write
        lanes.begin(self._read)

    @property
    def written(self) -> dict[int, Value]:
        self._release()
        return self._written

    def _release(self) -> None:
        held, self._held, self._awaited = self._held, [], set()
        if held:
            first = held[0][0]
            results = LOWERINGS[first.form.meaning](self.lanes, first.op, [given for _, given in held])
            for (step, _), result in zip(held, results, strict=True):
                self._write_all(step, result)

    def _read(self, key: int | Given) -> Value:
        if key not in self._values:
            self._values[key] = self._fetch(key)
        return self._values[key]

    def guard_of(self, step: Step) -> Value | None:
        if step.guard is None:
            return None
        return ~self._read(step.guard) if step.negated else self._read(step.guard)

    def execute(self, step: Step) -> None:
        lanes, form = self.lanes, step.form
        if form.meaning not in LOWERINGS:
            raise Untranslatable(step.instruction.spelling)
        is_apart = form.meaning in TOGETHER and self._held and self._held[0][0].op is not step.op
        if is_apart or step.guard is not None or not self._awaited.isdisjoint((*step.used, *step.writes)):
            self._release()
        lanes.step, lanes.guard = step, self.guard_of(step)
        operands = {role.name: self._source(step, role) for role in form.sources if role.mark != "@"}
        if form.sync:
            members = operands["membermask"].view(np.uint32) if form.sync == "members" else np.uint32(0xFFFFFFFF)
            lanes.hand_back((members & lanes.living if form.sync == "members" else members) & ~lanes.here != 0)
            if form.sync == "warp" and step.guard is None:
                lanes.present = self.code.value(True).spread(lanes.width)
        given = [step.operand(role) if role.mark == "@" else operands[role.name] for role in form.sources]
        if form.meaning in TOGETHER:
            self._held.append((step, given))
            self._awaited.update(step.writes)
        else:
            self._write_all(step, LOWERINGS[form.meaning](*[lanes] * form.is_effect, step.op, *given))
        if step.guard is not None:
            self._release()
            lanes.guard = None

    def _source(self, step: Step, role: Role) -> Any:
        operand = step.operand(role)
        if operand is None:
            return None
        if isinstance(operand, ir.Address):
            return self._pointer(step, role, operand)
        if isinstance(operand, ir.Immediate) and role.mark == "#":
            return operand.value
        values = [self._value(step, item, role.type_in(step.op)) for item in items_of(operand)]
        return values[0] if role.count_in(step.op) is None else values

    def _value(self, step: Step, operand: ir.Operand, element: ElementType) -> Value:
        match operand:
            case ir.Register():
                value = self._read(step.routine.slot(operand))
            case ir.Not(predicate):
                return ~self._value(step, predicate, element)
            case ir.Immediate() if element.bits < 128:
                return self.code.value(constant(operand, element))
            case ir.Special(name) if name not in CLOCKS:
                value = self._read((name, element.raw))
            case ir.Symbol():
                value = self.symbol(step.routine.symbols[operand])
            case _:
                raise Untranslatable(str(operand))
        return value.astype(element.raw).view(element.carrier)

    def symbol(self, address: SymbolAddress) -> Value:
        offset = self.code.value(_wrapped(address.offset), WORD)
        match address.base:
            case "frame":
                return offset + self.lanes.in_frame(Called.BASE)
            case "formal":
                return offset + self.lanes.in_frame(Called.PASSED, address.index)
            case "variable":
                return offset + self._read((address.index, WORD))
            case "cta":
                return offset + field(self.lanes.context, Context.RANK)
        return offset

    def _pointer(self, step: Step, role: Role, operand: ir.Address) -> NativePointer:
        base, in_frame = operand.base, None
        if isinstance(base, ir.Symbol):
            symbol = step.routine.symbols[base]
            value = self.symbol(symbol)
            in_frame = symbol.offset + operand.offset - LOCAL_START if symbol.base == "frame" else None
        else:
            value = self._value(step, base or ir.Immediate(0), TYPES[f"u{base.type.bits if base else 64}"])
        return NativePointer(value.astype(WORD) + _wrapped(operand.offset), step.spaces.get(role.name), in_frame)

    def _write_all(self, step: Step, result: Any) -> None:
        roles = step.form.results
        count = sum(1 + role.paired for role in roles)
        results = iter([result] if count == 1 else result or ())
        assignments = []
        for role in roles:
            pair, element, value = pair_of(role, step.operand(role)), role.type_in(step.op), next(results)
            values = [value] if role.count_in(step.op) is None else value
            assignments += [(item, element, part) for item, part in zip(items_of(pair.first), values, strict=True)]
            assignments += [(pair.second, TYPES["pred"], next(results))] if role.paired else []
        for target, element, value in assignments:
            if isinstance(target, ir.Register) and step.routine.slot(target) not in step.dead:
                self._write(step.routine.slot(target), target.type, element, self.code.value(value))

    def _write(self, slot: int, declared: ElementType, element: ElementType, value: Value) -> None:
        value = value.view(element.carrier if element.kind == "signed" else element.raw)
        value = value.view(declared.raw) if declared.bits == element.bits else value.astype(declared.raw)
        if self.lanes.guard is not None:
            value = where(self.lanes.guard, value, self._read(slot))
        self._values[slot] = self._written[slot] = value


def _wrapped(offset: int) -> int:
    return (offset + 2**63) % 2**64 - 2**63
