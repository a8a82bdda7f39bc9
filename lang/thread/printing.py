"""Printing while a kernel runs, through the driver's vprintf."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from lanewise.lang.codegen.builder import current
from lanewise.lang.storage import guard_of
from lanewise.lang.values.casts import as_scalar, cast
from lanewise.lang.values.dtypes import f32, f64, i32, u32
from lanewise.lang.values.scalar import Scalar
from lanewise.ptx import ir
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.types import TYPES

MAX_VALUES = 32  # CUDA's limit
_CONVERSION = re.compile(r"%([-+ #0]*\d{0,4}(?:\.\d{0,4})?)(?:hh?|ll?|z)?(.?)", re.DOTALL)
_B32, _B64 = TYPES["b32"], TYPES["b64"]
_ARGUMENTS = ir.Variable("$printed", "local", TYPES["b8"], (8 * MAX_VALUES,), 8)
_VPRINTF = ir.Function(
    "vprintf",
    False,
    (ir.Variable("template", "param", _B64), ir.Variable("arguments", "param", _B64)),
    (ir.Variable("count", "param", _B32),),
    linkage="extern",
)


def printf(template: str, *values: Any) -> None:
    """C's printf, in each thread that gets here. A conversion takes its size and signedness from its value's type.

    Python's own `print` runs once, while the kernel compiles.
    """
    print_where(None, template, values)


def print_where(condition: Scalar | None, template: str, values: Sequence[Any]) -> None:
    builder, offset = current(), 0
    text, numbers = _fitted(template, values)
    for number in numbers:
        offset += -offset % number.dtype.size
        builder.emit(f"st.local.{number.dtype.holder}", ir.Address(ir.Symbol(_ARGUMENTS.name), offset), number.register)
        offset += number.dtype.size
    data = tuple(map(ir.Immediate, text.encode(errors="replace") + b"\0"))
    name = f"$text{len(builder.declarations)}"
    string = ir.Variable(name, "global", TYPES["b8"], (len(data),), initialiser=data)
    name = builder.declarations.setdefault(("text", text), string).name
    builder.declarations.update({"vprintf": _VPRINTF, "arguments": _ARGUMENTS})
    pointers = (
        builder.pure("cvta.global.u64", _B64, ir.Symbol(name)),
        builder.pure("cvta.local.u64", _B64, ir.Symbol(_ARGUMENTS.name)),
    )
    count = ir.Arguments((builder.register(_B32),))
    builder.emit("call", count, ir.Symbol(_VPRINTF.name), ir.Arguments(pointers), guard=guard_of(condition))


def _fitted(template: str, values: Sequence[Any]) -> tuple[str, list[Scalar]]:
    """The template as C needs it for these values, and the values as C passes them."""
    if not isinstance(template, str):
        raise InputTypeError(f'printf takes a template and then values, as in printf("x = %f\\n", x), not {template!r}')
    if "<run-time " in template:
        raise InputTypeError('an f-string cannot hold a run-time value; write printf("x = %f\\n", x)')
    wanted = sum(match[2] != "%" for match in _CONVERSION.finditer(template))
    if wanted != len(values):
        raise InputError(f"the template {template!r} takes {wanted} values, and printf was given {len(values)}")
    waiting, numbers = iter(values), []

    def fit(match: re.Match[str]) -> str:
        style, kind = match.groups()
        if kind == "%":
            return "%%"
        if not kind or kind not in "diuxXoceEfFgGaAs":
            raise InputError(f"printf has no conversion {match[0]!r}; for a percent sign, write %%")
        value = next(waiting)
        if kind == "s":
            if not isinstance(value, str):
                raise InputTypeError(f"%s takes text that is known when the kernel compiles, not {value!r}")
            return (f"%{style}s" % value).replace("%", "%%")
        number, kind = _passed(value, kind)
        numbers.append(number)
        return f"%{style}{kind}"

    text = _CONVERSION.sub(fit, template)
    if len(numbers) > MAX_VALUES:
        raise InputError(f"one printf takes at most {MAX_VALUES} numbers, not {len(numbers)}")
    return text, numbers


def _passed(value: Any, kind: str) -> tuple[Scalar, str]:
    if kind in "eEfFgGaA" and isinstance(value, float):
        return cast(value, f64), kind
    number = as_scalar(value)
    dtype = number.dtype
    if kind in "eEfFgGaA":
        return cast(cast(number, f32) if dtype.is_float and dtype is not f64 else number, f64), kind
    if dtype.is_float:
        raise InputTypeError(f"%{kind} takes an integer, and this value is {dtype}; use %f, or .bitcast for its bits")
    if kind in "di" and not dtype.is_signed:
        kind = "u"
    if dtype.bits == 64 and kind != "c":
        return number, f"ll{kind}"
    return cast(number, i32 if dtype.is_signed else u32), kind
