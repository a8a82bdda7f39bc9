"""IR to PTX text, which ptxas accepts and which parses back to the same IR."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from lanewise.ptx.flow import leaves
from lanewise.ptx.ir import (
    Address,
    Arguments,
    Comment,
    Function,
    Immediate,
    Instruction,
    Label,
    Location,
    Module,
    Not,
    Operand,
    Pair,
    Part,
    Pragma,
    Prototype,
    Register,
    Sink,
    Special,
    Statement,
    Symbol,
    Targets,
    Variable,
    Vector,
)

from .locations import frames

_INDENT = "    "
_REGISTERS_PER_LINE = 12
_INLINED = "$L__inlined"  # a `.loc` with a caller must also name its function, which the IR does not keep


def print_module(module: Module) -> str:
    places = _Places()
    lines = [f".version {module.version[0]}.{module.version[1]}", f".target {module.target}", ".address_size 64", ""]
    lines += (f"{_signature(function)};" for function in _declared_first(module))
    lines += (f"{_variable(variable)};" for variable in module.variables)
    for function in module.functions:
        if function.body is not None:
            lines += ("", _signature(function), "{", *_body(function, function.body, places), "}")
    return "\n".join((*lines, *places.tables(), ""))


def print_instruction(instruction: Instruction) -> str:
    guard = f"@{print_operand(instruction.guard)} " if instruction.guard else ""
    return f"{guard}{instruction.spelling} {_listed(instruction.operands)}".rstrip() + ";"


def print_operand(operand: Operand) -> str:
    match operand:
        case Register(name) | Special(name):
            return name
        case Immediate(value, float_bits):
            return f"0f{value:08X}" if float_bits == 32 else f"0d{value:016X}" if float_bits else str(value)
        case Symbol(name, offset, generic, byte):
            address = (f"generic({name})" if generic else name) + _offset(offset)
            return address if byte is None else f"0x{0xFF << 8 * byte:X}({address})"
        case Sink():
            return "_"
        case Not(predicate):
            return f"!{predicate.name}"
        case Part(register, selector, negated):
            return "-" * negated + register.name + (f".{selector}" if selector else "")
        case Pair(first, second):
            return f"{print_operand(first)}|{print_operand(second)}"
        case Vector(items):
            return f"{{{_listed(items)}}}"
        case Arguments(items):
            return f"({_listed(items)})"
        case Address(base, offset, extra):
            start = print_operand(base) + _offset(offset) if base else str(offset)
            return f"[{start}, {_listed(extra)}]" if extra else f"[{start}]"


def _listed(operands: Iterable[Operand]) -> str:
    return ", ".join(map(print_operand, operands))


def _offset(offset: int) -> str:
    return f"+{offset}" if offset else ""  # ptxas takes `+-4`, and not `-4`


def _quoted(text: str) -> str:
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in data) + '"'


def _declared_first(module: Module) -> list[Function]:
    """Every function that anything may name before its definition, and those before it, to keep their order."""
    named: set[str] = set()
    for variable in (*module.variables, *(v for function in module.functions for v in function.variables)):
        named.update(value.name for value in variable.initialiser or () if isinstance(value, Symbol))
    if len(module.functions) > 1:
        for function in module.functions:
            for statement in function.body or ():
                if isinstance(statement, Instruction) and statement.opcode == "mov":
                    named.update(operand.name for operand in statement.operands if isinstance(operand, Symbol))
    needed = [n for n, f in enumerate(module.functions, 1) if f.body is None or not f.is_entry or f.name in named]
    return list(module.functions[: max(needed, default=0)])


def _variable(variable: Variable | Register) -> str:
    if isinstance(variable, Register):
        return f".reg .{variable.type} {variable.name}"
    words = [f".{variable.linkage}"] if variable.linkage else []
    words.append(f".{variable.space}")
    words += (text for text in variable.attributes if not text.startswith(".ptr"))
    if variable.align:
        words.append(f".align {variable.align}")
    words.append(f".{variable.opaque or variable.type}")
    words += (text for text in variable.attributes if text.startswith(".ptr"))
    words.append(variable.name + "".join(f"[{extent or ''}]" for extent in variable.shape))
    if variable.initialiser:
        words += ("=", _initialiser(variable.initialiser, variable.shape))
    return " ".join(words)


def _initialiser(values: Sequence[Operand], shape: tuple[int, ...]) -> str:
    if len(shape) <= 1:
        return f"{{{_listed(values)}}}" if shape else print_operand(values[0])
    row = math.prod(shape[1:])
    rows = (_initialiser(values[start : start + row], shape[1:]) for start in range(0, len(values), row))
    return f"{{{', '.join(rows)}}}"


def _parameters(parameters: Iterable[Variable | Register]) -> str:
    return f"({', '.join(map(_variable, parameters))})"


def _signature(function: Function) -> str:
    words = [f".{function.linkage}"] if function.linkage else []
    words.append(".entry" if function.is_entry else ".func")
    if function.results:
        words.append(_parameters(function.results))
    parameters = ",".join(f"\n{_INDENT}{_variable(parameter)}" for parameter in function.parameters)
    words.append(f"{function.name}({parameters}\n)" if parameters else f"{function.name}()")
    directives = (f".{name} {', '.join(map(str, numbers))}".rstrip() for name, numbers in function.directives)
    return "\n".join((" ".join(words), *directives))


def _register_declarations(function: Function, body: Sequence[Statement]) -> Iterator[str]:
    used: dict[str, Register] = {}
    for statement in body:
        if isinstance(statement, Instruction):
            for operand in (statement.guard, *statement.operands):
                used.update((leaf.name, leaf) for leaf in leaves(operand) if isinstance(leaf, Register))
    for parameter in (*function.parameters, *function.results):
        used.pop(parameter.name, None)
    by_type: dict[str, list[str]] = {}
    for register in used.values():
        by_type.setdefault(register.type.name, []).append(register.name)
    for type_name, names in by_type.items():
        for start in range(0, len(names), _REGISTERS_PER_LINE):
            yield f"{_INDENT}.reg .{type_name} {', '.join(names[start : start + _REGISTERS_PER_LINE])};"


def _body(function: Function, body: Sequence[Statement], places: _Places) -> Iterator[str]:
    yield from _register_declarations(function, body)
    yield from (f"{_INDENT}{_variable(variable)};" for variable in function.variables)
    yield ""
    location = None
    for statement in body:
        match statement:
            case Instruction():
                if statement.location != location:
                    location = statement.location
                    yield from places.directives(location)
                yield _INDENT + print_instruction(statement)
            case Label(name):
                yield f"{name}:"
            case Targets(name, kind, names):
                yield f"{name}: .{kind} {', '.join(names)};"
            case Prototype(name, results, parameters, noreturn):
                returned = f"{_parameters(results)} " if results else ""
                yield f"{name}: .callprototype {returned}_ {_parameters(parameters)}{' .noreturn' * noreturn};"
            case Pragma(texts):
                yield f"{_INDENT}.pragma {', '.join(map(_quoted, texts))};"
            case Comment(text):
                for line in text.splitlines() or [""]:
                    plain = "".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in line)
                    yield f"{_INDENT}// {plain}".rstrip("\\ ")  # a last backslash would join the next line


class _Places:
    """Writes `.loc` directives, and then the tables that they refer to."""

    def __init__(self) -> None:
        self._files: dict[str, int] = {}
        self._any_inlined = False

    def directives(self, location: Location | None) -> Iterator[str]:
        if location is None:
            yield f"{_INDENT}.loc 1 0 0"
        caller = ""
        for frame in reversed(frames(location)):
            place = f"{self._files.setdefault(frame.file, len(self._files) + 1)} {frame.line} {frame.column}"
            yield f"{_INDENT}.loc {place}{caller}"
            self._any_inlined |= bool(caller)
            caller = f", function_name {_INLINED}, inlined_at {place}"

    def tables(self) -> Iterator[str]:
        yield from (f".file {number} {_quoted(name)}" for name, number in self._files.items())
        if self._any_inlined:
            yield f".section .debug_str\n{{\n{_INLINED}:\n.b8 95, 0\n}}"
