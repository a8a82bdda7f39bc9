"""Inline PTX, for what the language has no call."""

from __future__ import annotations

import re
from typing import Any

from lanewise.lang.buffers import Buffer
from lanewise.lang.codegen.builder import current
from lanewise.lang.values.casts import as_scalar
from lanewise.lang.values.dtypes import DType, as_dtype, bool_
from lanewise.lang.values.scalar import Scalar, compute
from lanewise.ptx import ir
from lanewise.ptx.flow import leaves
from lanewise.ptx.text.parser import normalised, parse
from lanewise.ptx.text.scanner import without_comments
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError
from lanewise.specs.types import TYPES, ElementType

from . import ids
from .mbarriers import Mbarrier

_OPERAND = re.compile(r"%%|%(\d{1,4})")
_BY_THREAD = re.compile(r"%(tid|laneid|warpid|lanemask)|\belect\b")
_PREFIX = "%operand$"


def asm(text: str, *operands: Any, returns: Any = None) -> Any:
    """Emit PTX as it is written. %0, %1... are the results, whose types are `returns`, and then the operands.

    A number is a register of its width, memory is its address, and registers are a vector that may also be written.
    """
    if not isinstance(text, str):
        raise InputTypeError(f'asm takes PTX and then operands, as in asm("nanosleep.u32 %0;", time), not {text!r}')
    builder, several = current(), isinstance(returns, tuple | list)
    types = [as_dtype(dtype) for dtype in (returns if several else [] if returns is None else [returns])]
    results = [builder.register(_register_type(dtype)) for dtype in types]
    values = [_as_value(operand) for operand in operands]
    groups = [[result] for result in results] + [_registers(value) for value in values]
    is_vector = [False] * len(results) + [isinstance(value, Buffer) and len(value.words()) > 1 for value in values]
    actual: dict[Any, ir.Operand] = {}

    def spelled(match: re.Match[str]) -> str:
        if match[1] is None:
            return "%"
        if (number := int(match[1])) >= len(groups):
            raise InputError(f"the PTX names %{number}, and there are {len(groups)} results and operands")
        stand_ins = [ir.Register(f"{_PREFIX}{number}_{i}", word.type) for i, word in enumerate(groups[number])]
        actual.update(zip(stand_ins, groups[number], strict=True))
        names = ", ".join(register.name for register in stand_ins)
        return f"{{{names}}}" if is_vector[number] else names

    code = _OPERAND.sub(spelled, without_comments(normalised(text)))
    if unused := [n for n, result in enumerate(results) if result not in actual.values()]:
        raise InputError(f"the PTX never names its result %{unused[0]}")
    _emit(_parsed(code, list(actual)), actual)
    sources = [value for value in values if isinstance(value, Scalar)]
    if _BY_THREAD.search(text):
        sources.append(ids.thread_id())
    made = [_result(result, dtype, tuple(sources)) for result, dtype in zip(results, types, strict=True)]
    return tuple(made) if several else made[0] if made else None


def _register_type(dtype: DType) -> ElementType:
    if dtype is not bool_ and dtype.bits == 8:
        raise InputTypeError(f"PTX has no instructions on 8-bit registers; pass {dtype} in a wider type")
    return dtype.holder if dtype is bool_ else TYPES[f"b{dtype.bits}"]


def _as_value(operand: Any) -> Scalar | Buffer:
    if isinstance(operand, Mbarrier):
        return operand.address
    if isinstance(operand, Buffer):
        return operand if operand.space == "register" else operand.address()
    return as_scalar(operand)


def _registers(value: Scalar | Buffer) -> list[ir.Register]:
    """A number is copied, so that PTX which writes to it changes nothing else."""
    if isinstance(value, Buffer):
        return value.words()
    copy = current().register(_register_type(value.dtype))
    narrows = copy.type is not value.dtype.holder
    current().emit("cvt.u16.u32" if narrows else f"mov.{copy.type}", copy, value.register)
    return [copy]


def _result(register: ir.Register, dtype: DType, sources: tuple[Scalar, ...]) -> Scalar:
    if register.type is not dtype.holder:
        kind = "s" if dtype.is_signed else "u"
        register = compute(f"cvt.{kind}32.{kind}16", dtype, register).register
    return Scalar.of(register, dtype, sources=sources)


def _as_written(error: Exception) -> str:
    return re.sub(rf"{re.escape(_PREFIX)}(\d+)_\d+", r"%\1", str(error))


def _parsed(code: str, registers: list[ir.Register]) -> tuple[ir.Statement, ...]:
    """The wrapping is all on the first line, so that an error counts the user's own lines."""
    declarations = " ".join(f".reg .{register.type} {register.name};" for register in registers)
    head = f".version 8.7 .target {current().arch} .address_size 64 .entry inline() {{ {declarations} "
    try:
        module = parse(f"{head}{code}\n}}")
    except InputError as error:
        raise InputError(f"in the inline {_as_written(error)}") from None
    (function, *others), plain = module.functions, (ir.Instruction, ir.Label)
    body = function.body or ()
    if others or module.variables or function.variables or not all(isinstance(item, plain) for item in body):
        raise UnsupportedError("inline PTX has instructions, labels and .reg; for memory, pass a buffer")
    return body


def _emit(body: tuple[ir.Statement, ...], actual: dict[Any, ir.Operand]) -> None:
    builder = current()
    actual |= {ir.Symbol(item.name): builder.new_label() for item in body if isinstance(item, ir.Label)}

    def renamed(operand: ir.Operand) -> ir.Operand:
        if isinstance(operand, ir.Register) and operand not in actual:
            actual[operand] = builder.register(operand.type)
        return actual.get(operand, operand)

    for statement in body:
        if isinstance(statement, ir.Label):
            builder.place(actual[ir.Symbol(statement.name)])  # type: ignore[arg-type]
        elif isinstance(statement, ir.Instruction):
            for leaf in (leaf for operand in statement.operands for leaf in leaves(operand)):
                if isinstance(leaf, ir.Symbol) and leaf not in actual:
                    raise InputError(f"inline PTX can name only its own labels, and {leaf.name} is none")
            _check(statement)
            builder.append(statement.mapped(renamed))


def _check(instruction: ir.Instruction) -> None:
    """What the simulator knows to be wrong is refused now. What it does not model may still run on a card."""
    from lanewise.sim.isa.decoded import decode
    from lanewise.sim.isa.literals import OperandMismatch
    from lanewise.sim.isa.matching import MissingFeature

    try:
        decode(instruction, current().arch)
    except (OperandMismatch, MissingFeature) as error:
        raise InputError(f"{instruction.spelling}: {_as_written(error)}") from None
    except UnsupportedError:
        pass
