"""What the operators mean on scalars. Floats always name their rounding, so that ptxas fuses nothing."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from lanewise.ptx import ir
from lanewise.specs.errors import InputError, InputTypeError

from . import integers
from .casts import adopt, as_scalar, cast, constant, require_value, select
from .dtypes import DType, bf16, bool_, common_type, f16, f32, f64, i32, is_integer, u32
from .scalar import Binary, Scalar, compute, known


def promoted(*values: Any, at_least: DType | None = None) -> list[Scalar]:
    """The values in their common type. `at_least` stands in for bool, and for integers if it is a float."""
    require_value(*values)
    dtype = common_type(*values)
    if dtype.is_restricted:
        raise InputTypeError(f"{dtype} has no arithmetic; convert it first, as in x.astype(lw.f32)")
    if at_least and (dtype is bool_ or (at_least.is_float and not dtype.is_float)):
        dtype = at_least
    return [adopt(value, dtype) for value in values]


def _integer(function: Callable[..., Scalar], *operands: Scalar) -> Scalar:
    """Narrow integers are computed in 32 bits, and wrap afterwards."""
    dtype = operands[0].dtype
    if dtype.bits >= 32:
        return function(*operands)
    return integers.convert(function(*(integers.convert(operand, i32) for operand in operands)), dtype)


def _float(opcode: str, *operands: Scalar) -> Scalar:
    """f32 has over twice the bits of f16 and bf16, so rounding in it first does not change their result."""
    dtype = operands[0].dtype
    if dtype is bf16 or (dtype is f16 and opcode == "div.rn"):
        return cast(_float(opcode, *(cast(operand, f32) for operand in operands)), dtype)
    return compute(f"{opcode}.{dtype.element}", dtype, *operands)


def _binary(on_integers: Callable[[Scalar, Scalar], Scalar], opcode: str) -> Binary:
    def function(a: Any, b: Any) -> Scalar:
        a, b = promoted(a, b, at_least=i32)
        return _float(opcode, a, b) if a.dtype.is_float else _integer(on_integers, a, b)

    return function


add: Binary = _binary(integers.add, "add.rn")
subtract: Binary = _binary(integers.subtract, "sub.rn")
multiply: Binary = _binary(integers.multiply, "mul.rn")


def _extreme(name: str, a: Any, b: Any) -> Scalar:
    a, b = promoted(a, b)
    if a.dtype is bool_:
        return a & b if name == "min" else a | b
    if a.dtype.is_float:
        return compute(f"{name}.{a.dtype.element}", a.dtype, a, b)
    return _integer(lambda x, y: integers.extreme(name, x, y), a, b)


def minimum(a: Any, b: Any) -> Scalar:
    """The smaller; a NaN loses to a number."""
    return _extreme("min", a, b)


def maximum(a: Any, b: Any) -> Scalar:
    """The larger; a NaN loses to a number."""
    return _extreme("max", a, b)


def divide(a: Any, b: Any) -> Scalar:
    return _float("div.rn", *promoted(a, b, at_least=f32))


def fma(a: Any, b: Any, c: Any) -> Scalar:
    """a × b + c, rounded once."""
    a, b, c = promoted(a, b, c, at_least=i32)
    return compute(f"fma.rn.{a.dtype.element}", a.dtype, a, b, c) if a.dtype.is_float else a * b + c


def _divisible(a: Any, b: Any) -> list[Scalar]:
    a, b = promoted(a, b, at_least=i32)
    if b.dtype.is_integer and b.is_constant and b.constant == 0:
        raise InputError("integer division by zero")
    return [a, b]


def floor_divide(a: Any, b: Any) -> Scalar:
    a, b = _divisible(a, b)
    if a.dtype.is_integer:
        return _integer(integers.floor_divide, a, b)
    return cast(_float_division(a, b)[0], a.dtype)


def remainder(a: Any, b: Any) -> Scalar:
    a, b = _divisible(a, b)
    if a.dtype.is_integer:
        return _integer(integers.remainder, a, b)
    return cast(_float_division(a, b)[1], a.dtype)


def _float_division(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """Python's divmod, for finite values whose quotient is below 2**53."""
    a, b = cast(a, f64), cast(b, f64)
    quotient = rounded(a / b, "rmi")
    rest = fma(-quotient, b, a)
    overshot = (rest != 0) & ((rest < 0) != (b < 0))  # a / b rounded up to a whole number
    return select(overshot, quotient - 1, quotient), select(overshot, rest + b, rest)


def rounded(x: Any, mode: str) -> Scalar:
    """To a whole number of the same type; `mode` is cvt's."""
    (x,) = promoted(x)
    if not x.dtype.is_float:
        return x
    wide = x if x.dtype is f64 else cast(x, f32)
    return cast(compute(f"cvt.{mode}.{wide.dtype.element}.{wide.dtype.element}", wide.dtype, wide.register), x.dtype)


def power(base: Any, exponent: Any) -> Scalar:
    from .elementary import real_power

    x, y = promoted(base, exponent, at_least=i32)
    count = known(exponent)
    if is_integer(count) and 0 <= count <= (4 if x.dtype.is_float else 1 << 16):
        y = constant(count, u32)
    elif x.dtype.is_float:
        return real_power(x, y)
    result, negative = constant(1, x.dtype), y < 0
    for place in range(y.facts.high.bit_length()):
        result = select((y >> place & 1) != 0, result * x if place else x, result)
        x = x * x
    if x.dtype.is_float or known(negative) is False:
        return result
    # As in C, a negative power of an integer is 0, unless the base is 1 or -1.
    unit = absolute(adopt(base, x.dtype)) == 1
    return select(negative & ~unit, constant(0, x.dtype), result)


def _bitwise(name: str, a: Any, b: Any) -> Scalar:
    require_value(a, b)
    dtype = common_type(a, b)
    if dtype.is_float:
        raise InputTypeError(f"bitwise operators take integers and bools, not {dtype}; use .bitcast for its bits")
    a, b = cast(a, dtype), cast(b, dtype)
    if dtype is not bool_:
        return _integer(lambda x, y: integers.bitwise(name, x, y), a, b)
    if a.is_constant:
        a, b = b, a
    if b.is_constant:
        return {"and": (b, a), "or": (a, b), "xor": (a, invert(a) if name == "xor" else a)}[name][b.constant]
    lanes = None if a.lanes is None or b.lanes is None else getattr(operator, f"__{name}__")(a.lanes, b.lanes)
    result = compute(f"{name}.pred", bool_, a, b, lanes=lanes)
    if name != "xor":
        result.implies = ((), (a, b)) if name == "and" else ((invert(a), invert(b)), ())
    return result


def bitwise_and(a: Any, b: Any) -> Scalar:
    return _bitwise("and", a, b)


def bitwise_or(a: Any, b: Any) -> Scalar:
    return _bitwise("or", a, b)


def bitwise_xor(a: Any, b: Any) -> Scalar:
    return _bitwise("xor", a, b)


def invert(x: Scalar) -> Scalar:
    if x.dtype is not bool_:
        return bitwise_xor(x, -1)
    if x.is_constant:
        return constant(not x.constant, bool_)
    result = compute("not.pred", bool_, x, lanes=None if x.lanes is None else 1 - x.lanes)
    result.implies = x.implies[1], x.implies[0]
    return result


def _shift(x: Any, places: Any, left: bool) -> Scalar:
    if not isinstance(x, Scalar):
        x = adopt(x, common_type(x, places))
    places = as_scalar(places)
    if x.dtype.is_float or places.dtype.is_float:
        raise InputTypeError(f"shifts take integers, not {x.dtype} and {places.dtype}")
    if places.facts.high < 0:
        raise InputError("negative shift count")
    return _integer(
        lambda value: integers.shift(value, cast(places, u32), left), cast(x, i32) if x.dtype is bool_ else x
    )


def shift_left(x: Any, places: Any) -> Scalar:
    return _shift(x, places, left=True)


def shift_right(x: Any, places: Any) -> Scalar:
    return _shift(x, places, left=False)


def _relation(name: str) -> Binary:
    def function(a: Any, b: Any) -> Scalar:
        a, b = promoted(a, b, at_least=i32)
        if a.dtype.is_integer:
            return integers.compare(name, a, b)
        if a.is_constant and b.is_constant:
            return constant(integers.RELATIONS[name](a.value, b.value), bool_)
        wide = f32 if a.dtype is bf16 else a.dtype
        return compute(f"setp.{'neu' if name == 'ne' else name}.{wide.element}", bool_, cast(a, wide), cast(b, wide))

    return function


less: Binary = _relation("lt")
less_equal: Binary = _relation("le")
equal: Binary = _relation("eq")
not_equal: Binary = _relation("ne")


def _with_sign(opcode: str, x: Scalar, mask: int) -> Scalar:
    """By its bits: what neg and abs do to a NaN depends on the instruction that ptxas folds them into."""
    if x.is_constant:
        return Scalar(x.dtype, constant=getattr(operator, f"__{opcode}__")(x.constant, mask))
    return compute(f"{opcode}.{x.dtype.holder}", x.dtype, x, ir.Immediate(mask))


def negative(x: Any) -> Scalar:
    (x,) = promoted(x, at_least=i32)
    return _with_sign("xor", x, 1 << x.dtype.bits - 1) if x.dtype.is_float else subtract(0, x)


def absolute(x: Any) -> Scalar:
    (x,) = promoted(x)
    if x.dtype.is_float:
        return _with_sign("and", x, (1 << x.dtype.bits - 1) - 1)
    return x if x.facts.low >= 0 else maximum(x, -x)


def where(condition: Any, chosen: Any, other: Any) -> Scalar:
    """`chosen` where the condition holds, else `other`. Both are evaluated, and nothing branches."""
    require_value(chosen, other)
    dtype = common_type(chosen, other)
    return select(cast(condition, bool_), adopt(chosen, dtype), adopt(other, dtype))


def cdiv(a: Any, b: Any) -> Any:
    """a / b, rounded up."""
    if isinstance(a, Scalar) and a.facts.low >= 0 and is_integer(b) and b > 0:
        return a // b + (a % b != 0)  # a + b - 1 could wrap
    return -(-a // b)
