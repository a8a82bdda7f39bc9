"""Explicit LLVM vectors of 128 bytes as values in numba code. Importing this loads numba.

LLVM splits such a vector into whatever registers the CPU has. Operators work lane by lane, a scalar stands for a
vector of it, `>>` keeps the sign, and a comparison gives a lane of all ones or all zeros. Addresses are plain
integers, and nothing checks them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from lanewise.sim.numerics.compiled import intrinsic

BYTES = 128


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element, self.count = element, 8 * BYTES // element.bitwidth
        self.is_float = isinstance(element, types.Float)
        super().__init__(f"Vector({element})")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(ir.FloatType() if self.is_float else ir.IntType(self.element.bitwidth), self.count)


@register_model(VectorType)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


FLOATS, WORDS, HALVES = VectorType(types.float32), VectorType(types.int32), VectorType(types.int16)


def _shuffle(builder: Any, first: Any, second: Any, indices: Iterable[int]) -> Any:
    picks = [int(index) for index in indices]
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), picks))


def _repeat(builder: Any, scalar: Any, count: int) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined), scalar, ir.IntType(32)(0))
    return _shuffle(builder, one, one, [0] * count)


def _vector_among(*kinds: Any) -> VectorType | None:
    return next((kind for kind in kinds if isinstance(kind, VectorType)), None)


def _widened(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    """The values, each scalar made a vector like the others."""
    vector = _vector_among(*kinds)
    assert vector
    return [
        value if kind == vector else _repeat(builder, context.cast(builder, value, kind, vector.element), vector.count)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _compare(builder: Any, sign: str, left: Any, right: Any) -> Any:
    is_float = left.type == FLOATS.llvm
    return (builder.fcmp_ordered if is_float else builder.icmp_signed)(sign, left, right)


def _binary(function: Callable[..., Any], emit: Callable[..., Any], compares: bool = False) -> None:
    """Gives `function` a meaning on vectors: emit(builder, result type, left, right)."""

    def result(left: Any, right: Any) -> VectorType | None:
        vector = _vector_among(left, right)
        return WORDS if compares and vector == FLOATS else vector

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, signature.return_type, *_widened(context, builder, signature.args, values))

    type_callable(function)(lambda context: result)
    for kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *kinds)(lower)


def _instruction(on_integers: str, on_floats: str = "") -> Callable[..., Any]:
    return lambda builder, vector, *values: getattr(builder, on_floats if vector.is_float else on_integers)(*values)


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, vector, *values: builder.sext(_compare(builder, sign, *values), vector.llvm)


def _choice(sign: str) -> Callable[..., Any]:
    return lambda builder, vector, *values: builder.select(_compare(builder, sign, *values), *values)


_INSTRUCTIONS = {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "and": ("and_",),
    "or": ("or_",),
    "xor": ("xor",),
    "lshift": ("shl",),
    "rshift": ("ashr",),
}
for _name, _instructions in _INSTRUCTIONS.items():
    _binary(getattr(operator, f"__{_name}__"), _instruction(*_instructions))
    _binary(getattr(operator, f"__i{_name}__"), _instruction(*_instructions))
for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _binary(getattr(operator, _name), _comparison(_sign), compares=True)


def maximum(left: Any, right: Any) -> Any:
    """Only for compiled code."""


def minimum(left: Any, right: Any) -> Any:
    """Only for compiled code."""


_binary(maximum, _choice(">"))
_binary(minimum, _choice("<"))


def _unary(result: Any, emit: Callable[[Any, Any], Any]) -> Any:
    """A function of one argument for compiled code: emit(builder, value)."""

    def define(typing: Any, argument: Any) -> Any:
        argument = argument if isinstance(argument, VectorType) else types.intp
        return result(argument), lambda context, builder, signature, values: emit(builder, values[0])

    return intrinsic(define)


def _read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=4)


def _any_set(builder: Any, mask: Any) -> Any:
    while mask.type.count > 8:
        count = mask.type.count
        mask = builder.or_(*(_shuffle(builder, mask, mask, range(i, i + count // 2)) for i in (0, count // 2)))
    bits = builder.bitcast(builder.icmp_signed("<", mask, mask.type(None)), ir.IntType(mask.type.count))
    return cgutils.is_not_null(builder, bits)


# The same bits as another type.
as_floats = _unary(FLOATS, lambda builder, value: builder.bitcast(value, FLOATS.llvm))
as_words = _unary(WORDS, lambda builder, value: builder.bitcast(value, WORDS.llvm))
as_halves = _unary(HALVES, lambda builder, value: builder.bitcast(value, HALVES.llvm))

# Conversions of value. `truncate` must be given floats that fit.
truncate = _unary(WORDS, lambda builder, value: builder.fptosi(value, WORDS.llvm))
to_floats = _unary(FLOATS, lambda builder, value: builder.sitofp(value, FLOATS.llvm))


@intrinsic
def cpu_converts_halves(typing: Any) -> Any:
    """Whether `half_to_floats` may be used. Without the instruction, LLVM calls a library that may not be there."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        triple, _, features = context.codegen().magic_tuple()
        return ir.IntType(1)(triple.startswith(("aarch64", "arm64")) or "+f16c" in features)

    return types.boolean(), emit


def _half_to_floats(builder: Any, words: Any) -> Any:
    halves = builder.trunc(words, ir.VectorType(ir.IntType(16), WORDS.count))
    return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), WORDS.count)), FLOATS.llvm)


half_to_floats = _unary(FLOATS, _half_to_floats)  # of each word's low half
any_set = _unary(types.boolean, _any_set)
filled = _unary(WORDS, lambda builder, value: _repeat(builder, builder.trunc(value, ir.IntType(32)), WORDS.count))
load = _unary(WORDS, lambda builder, address: _read(builder, address, WORDS.llvm))


def _joined(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [_shuffle(builder, first, second, both) for first, second in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _load_eight(builder: Any, address: Any) -> Any:
    eight = _read(builder, address, ir.VectorType(ir.IntType(32), 8))
    return _shuffle(builder, eight, eight, [*range(8)] * 4)


def _load_four(builder: Any, address: Any) -> Any:
    words = [_read(builder, builder.add(address, address.type(16 * i)), ir.IntType(32)) for i in range(4)]
    return _joined(builder, [_repeat(builder, word, 8) for word in words])


# A vector as 4 rows of 8: every row is the 8 words at an address, or row i is the word 16i bytes after it.
load_across = _unary(WORDS, _load_eight)
load_down = _unary(WORDS, _load_four)


@intrinsic
def load_rows(typing: Any, origin: Any, offsets: Any) -> Any:
    """8 runs of 16 bytes, whose int64 offsets from `origin` lie at the address `offsets`. Below 0 counts as 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = []
        for row in range(8):
            offset = _read(builder, builder.add(values[1], values[1].type(8 * row)), ir.IntType(64))
            address = builder.add(values[0], _choice(">")(builder, None, offset, offset.type(0)))
            rows.append(_read(builder, address, ir.VectorType(ir.IntType(32), 4)))
        return _joined(builder, rows)

    return WORDS(types.intp, types.intp), emit


@intrinsic
def store(typing: Any, address: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[1], builder.inttoptr(values[0], vector.llvm.as_pointer()), align=4)

    return types.none(types.intp, vector), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Asks for a vector's bytes to be brought into the cache. Any address will do."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(0, BYTES, 64):
            pointer = builder.inttoptr(builder.add(values[0], values[0].type(line)), cgutils.voidptr_t)
            builder.call(function, [pointer, word(0), word(3), word(1)])  # to read, keep near, data

    return types.none(types.intp), emit


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        choices = _widened(context, builder, signature.args[1:], values[1:])
        return builder.select(builder.icmp_signed("<", values[0], values[0].type(None)), *choices)

    return _vector_among(chosen, other)(mask, chosen, other), emit  # type: ignore[misc]


def permutation(indices: Iterable[int]) -> Any:
    """A function of two vectors for compiled code, whose lane i is lane indices[i] of the two end to end."""
    picks = list(indices)

    def define(typing: Any, first: Any, second: Any) -> Any:
        return first(first, second), lambda context, builder, signature, values: _shuffle(
            builder, values[0], values[1], picks
        )

    return intrinsic(define)
