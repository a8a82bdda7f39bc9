"""Rewrites a kernel so that each thread writes a trace of its own instructions.

A thread's part of the trace is 64-bit words. The first is where it keeps its place across calls. Then comes a
record for each instruction: the number of its site (from 1), its source registers, and its results. The rewritten
entry takes four more parameters: the trace, the first CTA to trace, how many, and the bytes for each thread.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from lanewise.ptx import flow
from lanewise.ptx.calls import in_reach
from lanewise.ptx.ir import (
    Address,
    Function,
    Immediate,
    Instruction,
    Not,
    Operand,
    Register,
    Special,
    Statement,
    Symbol,
    Variable,
    Vector,
)
from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.isa.decoded import Code, Decoded, decode_function
from lanewise.sim.isa.effects import Control, Depends
from lanewise.sim.isa.table import Role
from lanewise.sim.ptxas.rewrite import as_assembled
from lanewise.specs.architectures import Architecture
from lanewise.specs.types import TYPES

from .traceable import is_comparable, waiting_instructions

WORD_BYTES = 8
_CARRY = Register("carry", TYPES["pred"])  # stands for the carry flag among a site's sources
_PREFIX = "lanewise$"
_PARAMETERS = tuple(Variable(_PREFIX + name, "param", TYPES["u64"]) for name in ("trace", "first", "count", "stride"))
# A called function cannot read the entry's parameters, so the entry leaves them here.
_SETTINGS = Variable(f"{_PREFIX}settings", "global", TYPES["u64"], (len(_PARAMETERS),))


def _register(name: str, type_name: str) -> Register:
    return Register(f"%{_PREFIX}{name}", TYPES[type_name])


_TRACE, _FIRST, _COUNT, _STRIDE = _SETTING_REGISTERS = [_register(f"setting{i}", "u64") for i in range(4)]
_START, _CURSOR, _END, _LOW, _HIGH = (_register(name, "u64") for name in ("start", "cursor", "end", "low", "high"))
_SMALL, _TRACED, _ON = _register("small", "u32"), _register("traced", "pred"), _register("on", "pred")


@dataclass(frozen=True)
class Value:
    """A register in a record."""

    register: Register
    role: str
    operand: int  # which of the instruction's operands holds it
    word: int  # where it starts in the record

    @property
    def words(self) -> range:
        return range(self.word, self.word + (2 if self.register.type.bits > 64 else 1))


@dataclass(frozen=True)
class TracePoint:
    decoded: Decoded
    sources: tuple[Value, ...]
    results: tuple[Value, ...]

    @property
    def instruction(self) -> Instruction:
        """With its line in the original PTX."""
        return self.decoded.instruction

    @property
    def depends(self) -> Depends:
        return self.decoded.depends

    @property
    def size(self) -> int:
        return self.results[-1].words.stop


@dataclass(frozen=True)
class Instrumented:
    kernel: Kernel
    sites: list[TracePoint]

    @property
    def longest_record(self) -> int:
        return max((site.size for site in self.sites), default=1)


def instrument(launch: Launch, arch: Architecture) -> Instrumented:
    """The result is for fmad=False. Storing a product would stop ptxas fusing it, so fusions are written out."""
    module, entry = launch.kernel.module, launch.kernel.function
    reached = {entry.name, *(function.name for function in in_reach(module, entry, entry.instructions)[0])}
    functions = [f for f in module.functions if not f.is_entry or f is entry]
    if launch.fmad:
        functions = [as_assembled(f, True, arch)[0] for f in functions]
    module = replace(module, functions=tuple(functions))
    traced = [f for f in functions if f.name in reached and f.body is not None]
    code = {
        key: decoded
        for function in traced
        for key, decoded in decode_function(function, arch, skip_refused=True).items()
    }
    writer = _Writer(launch, code, waiting_instructions(module, code), has_calls=len(traced) > 1)
    rewritten = tuple(writer.function(f) if f in traced else f for f in functions)
    others = tuple(replace(f, body=None, linkage="extern") for f in _other_entries(launch))
    module = replace(module, variables=(*module.variables, _SETTINGS), functions=(*others, *rewritten))
    return Instrumented(Kernel.from_module(module, launch.kernel.name), writer.sites)


def _other_entries(launch: Launch) -> list[Function]:
    """Those whose address a variable holds. The rest are left out, to save assembling them."""
    module = launch.kernel.module
    named = {value.name for v in module.variables for value in v.initialiser or () if isinstance(value, Symbol)}
    return [f for f in module.functions if f.is_entry and f.name in named and f is not launch.kernel.function]


def _trace_point(decoded: Decoded) -> TracePoint:
    form, word = decoded.form, 1
    positions = [name for name, operand in decoded.operands.items() if operand is not None]

    def values(roles: Iterable[Role]) -> tuple[Value, ...]:
        nonlocal word
        found = []
        for role in roles:
            for register in [_CARRY] if role.mark == "%" else decoded.registers(role):
                found.append(Value(register, role.name, positions.index(role.name), word))
                word = found[-1].words.stop
        return tuple(found)

    return TracePoint(decoded, values(form.sources), values(role for role in form.results if role.mark != "%"))


class _Writer:
    def __init__(self, launch: Launch, code: Code, waiting: set[int], has_calls: bool) -> None:
        self.launch, self.code, self.waiting, self.has_calls = launch, code, waiting, has_calls
        self.sites: list[TracePoint] = []
        self._body: list[Statement] = []

    def function(self, function: Function) -> Function:
        self._body = []
        self._clear_registers(function)
        is_traced = function.is_entry or any(id(i) not in self.waiting for i in function.instructions)
        if is_traced:
            self._begin(function.is_entry)
        for statement in function.body or ():
            if id(statement) in self.code and id(statement) not in self.waiting:
                self._instruction(self.code[id(statement)], function.is_entry)
            else:
                self._body.append(statement)
        if not function.is_entry:
            if is_traced:
                self._keep_place()
            return replace(function, body=tuple(self._body))
        directives = function.directives
        if not {"reqntid", "maxntid", "maxnreg"} & dict(directives).keys():
            directives += (("maxntid", self.launch.block),)  # or ptxas may take more registers than the block has
            # With no such limit ptxas ignored these, and they could now wait for registers that are not there.
            self._body = [s for s in self._body if not (isinstance(s, Instruction) and s.opcode == "setmaxnreg")]
        parameters = (*function.parameters, *_PARAMETERS)
        return replace(function, parameters=parameters, directives=directives, body=tuple(self._body))

    def _emit(self, spelling: str, *operands: Operand | int, guard: Register | None = None) -> None:
        given = tuple(Immediate(operand) if isinstance(operand, int) else operand for operand in operands)
        self._body.append(Instruction.of(spelling, *given, guard=guard))

    def _clear_registers(self, function: Function) -> None:
        """ptxas may give a register that was never written one value in the trace and another in the instruction."""
        read = dict.fromkeys(register for i in function.instructions for register in flow.reads(i))
        for register in (register for register in read if register not in function.parameters):
            kind = register.type
            if kind.bits == 8:
                self._emit("cvt.u8.u32", register, 0)
            elif kind.bits == 128:
                self._emit("mov.b64", _LOW, 0)
                self._emit("mov.b128", register, Vector((_LOW, _LOW)))
            else:
                self._emit("mov.pred" if kind.kind == "pred" else f"mov.b{kind.bits}", register, 0)

    def _flat_index(self, into: Register, special: str, extents: tuple[int, ...]) -> None:
        """into = into * prod(extents) + the special register's index, with x fastest."""
        for axis, extent in zip("zyx", reversed(extents), strict=True):
            self._emit("mov.u32", _SMALL, Special(f"%{special}.{axis}"))
            self._emit("cvt.u64.u32", _LOW, _SMALL)
            self._emit("mad.lo.u64", into, into, extent, _LOW)

    def _begin(self, is_entry: bool) -> None:
        for index, (parameter, register) in enumerate(zip(_PARAMETERS, _SETTING_REGISTERS, strict=True)):
            kept = Address(Symbol(_SETTINGS.name), WORD_BYTES * index)
            if not is_entry:
                self._emit("ld.global.u64", register, kept)
                continue
            self._emit("ld.param.u64", register, Address(Symbol(parameter.name)))
            if self.has_calls:
                self._emit("st.global.u64", kept, register)
        self._emit("mov.u64", _START, 0)
        self._flat_index(_START, "ctaid", self.launch.grid)
        self._emit("sub.u64", _START, _START, _FIRST)
        self._emit("setp.lt.u64", _TRACED, _START, _COUNT)
        self._flat_index(_START, "tid", self.launch.block)
        self._emit("mad.lo.u64", _START, _START, _STRIDE, _TRACE)
        self._emit("add.u64", _END, _START, _STRIDE)
        self._emit("selp.u64", _END, _END, 0, _TRACED)
        self._emit("add.u64", _CURSOR, _START, WORD_BYTES)
        if not is_entry:
            self._take_place()

    def _keep_place(self) -> None:
        self._emit("st.global.u64", Address(_START), _CURSOR, guard=_TRACED)

    def _take_place(self) -> None:
        self._emit("ld.global.u64", _CURSOR, Address(_START), guard=_TRACED)

    def _instruction(self, decoded: Decoded, in_entry: bool) -> None:
        if is_comparable(decoded):
            self._record(_trace_point(decoded))
            return
        control = decoded.effects.control
        if control is Control.CALL or (control is Control.RETURN and not in_entry):
            self._keep_place()
        self._body.append(decoded.instruction)
        if control is Control.CALL:
            self._take_place()

    def _record(self, site: TracePoint) -> None:
        self.sites.append(site)
        instruction = site.instruction
        self._emit("add.u64", _LOW, _CURSOR, WORD_BYTES * site.size)
        if isinstance(instruction.guard, Register | Not):
            self._emit("setp.lt.and.u64", _ON, _LOW, _END, instruction.guard)
        else:
            self._emit("setp.lt.u64", _ON, _LOW, _END)
        self._emit("st.global.u32", Address(_CURSOR), len(self.sites), guard=_ON)
        for value in site.sources:
            self._store(value)
        if site.decoded.effects.issues == "wgmma":
            # Its accumulators may be read only once it has finished.
            fence = replace(instruction, modifiers=("fence", "sync", "aligned"), operands=())
            commit = replace(fence, modifiers=("commit_group", "sync", "aligned"))
            wait = replace(fence, modifiers=("wait_group", "sync", "aligned"), operands=(Immediate(0),))
            self._body += (fence, instruction, commit, wait)
        else:
            self._body.append(instruction)
        for value in site.results:
            self._store(value)
        self._emit("add.u64", _CURSOR, _CURSOR, WORD_BYTES * site.size, guard=_ON)

    def _store(self, value: Value) -> None:
        register, offset = value.register, WORD_BYTES * value.word
        if register.type.bits == 128:
            self._emit("mov.b128", Vector((_LOW, _HIGH)), register)
            self._emit("st.global.b64", Address(_CURSOR, offset + WORD_BYTES), _HIGH, guard=_ON)
            register = _LOW
        elif register is _CARRY:
            self._emit("addc.u32", _SMALL, 0, 0)
            register = _SMALL
        elif register.type.kind == "pred":
            self._emit("selp.u32", _SMALL, 1, 0, register)
            register = _SMALL
        self._emit(f"st.global.b{register.type.bits}", Address(_CURSOR, offset), register, guard=_ON)
