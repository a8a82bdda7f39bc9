"""Keeps a constant loop's answer the same whether or not it is unrolled.

Unrolled, its index and the numbers computed from it are Python's: unbounded integers and doubles. At run time they are
scalars marked `is_python`, which stand in for them only as long as that makes no difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any

from lanewise.lang.values.dtypes import bool_, dtype_of, is_literal
from lanewise.lang.values.integers import facts_here
from lanewise.lang.values.scalar import Operators, Scalar, is_value
from lanewise.specs.errors import InputTypeError


class Inexact(InputTypeError):
    def __init__(self) -> None:
        super().__init__(
            "this loop is too long to unroll, and at run time its Python numbers would round or wrap; "
            "give them a type, as in lw.f32(0), lw.i64(0) or lw.i32(i)"
        )


def is_python(value: Any) -> bool:
    return is_literal(value) or (isinstance(value, Scalar) and value.is_python)


def marked(value: Scalar) -> Scalar:
    value = copy(value)
    value.is_python = True
    return value


def exact(result: Any, *operands: Any) -> Any:
    """The result of an operator, if Python's numbers would have given the same."""
    if not any(isinstance(operand, Scalar) and operand.is_python for operand in operands):
        return result
    if not isinstance(result, Operators):
        return result
    typed: Sequence[Any] = [
        item for item in operands if not is_python(item) and (is_value(item) or isinstance(item, Operators))
    ]
    if typed:
        # A literal would have taken a narrow integer's type.
        if result.dtype is not bool_ and any(dtype_of(item).is_integer and dtype_of(item).bits < 32 for item in typed):
            raise Inexact
        return result
    if not isinstance(result, Scalar):
        return result
    if result.dtype is not bool_:
        if result.dtype.is_float:
            raise Inexact
        facts, (low, high) = facts_here(result), result.dtype.limits
        if facts.low - facts.divisor < low and facts.high + facts.divisor > high:  # all that is known after a wrap
            raise Inexact
    return marked(result)
