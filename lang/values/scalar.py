"""Scalars: one thread's run-time numbers."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partialmethod
from typing import Any, Self, TypeVar

import numpy as np

from lanewise.lang.codegen.builder import current
from lanewise.ptx import ir
from lanewise.specs.errors import InputTypeError
from lanewise.specs.types import is_power_of_two

from .dtypes import DType, as_dtype, bool_, f32, f64, is_number, tf32
from .facts import Facts, log2

RUN_TIME_TEXT = "<run-time "  # how the text of a run-time value starts
LAST_REFUSAL: ContextVar[InputTypeError | None] = ContextVar("refusal", default=None)


def refusal(message: str) -> InputTypeError:
    """An error for Python's own use of a run-time value. It is remembered, in case the user's code catches it."""
    LAST_REFUSAL.set(error := InputTypeError(message))
    return error


@dataclass(frozen=True, eq=False)
class Atom:
    """A register, and what is known of its value."""

    register: ir.Register
    facts: Facts
    lanes: np.ndarray | None = None  # its value in each thread, if that depends on the thread's id alone
    sources: tuple[Scalar, ...] = ()  # what it was computed from


Terms = tuple[tuple[Atom, int], ...]
Binary = Callable[[Any, Any], "Scalar"]
Value = TypeVar("Value", bound="Operators")


def _operator(
    meaning: Callable[[], Binary], reflected: bool = False
) -> Callable[[Value, Value | Scalar | float | np.generic], Value]:
    """`meaning` gives a function of `arithmetic`, which does not exist yet when the class is defined."""

    def method(self: Value, other: Any) -> Value:
        if not self._accepts(other):
            return NotImplemented
        return self._apply(meaning(), *((other, self) if reflected else (self, other)))

    return method


class Operators:
    """Python's operators, for scalars and tiles alike."""

    __array_ufunc__ = None  # so that a numpy number on the left leaves the operation to us
    dtype: DType
    name = ""  # what the user calls it

    def _accepts(self, other: Any) -> bool:
        return isinstance(other, Scalar) or is_number(other)

    def _apply(self, function: Callable[..., Scalar], *operands: Any) -> Self:
        raise NotImplementedError

    __add__ = _operator(lambda: arithmetic.add)
    __radd__ = _operator(lambda: arithmetic.add, reflected=True)
    __sub__ = _operator(lambda: arithmetic.subtract)
    __rsub__ = _operator(lambda: arithmetic.subtract, reflected=True)
    __mul__ = _operator(lambda: arithmetic.multiply)
    __rmul__ = _operator(lambda: arithmetic.multiply, reflected=True)
    __truediv__ = _operator(lambda: arithmetic.divide)
    __rtruediv__ = _operator(lambda: arithmetic.divide, reflected=True)
    __floordiv__ = _operator(lambda: arithmetic.floor_divide)
    __rfloordiv__ = _operator(lambda: arithmetic.floor_divide, reflected=True)
    __mod__ = _operator(lambda: arithmetic.remainder)
    __rmod__ = _operator(lambda: arithmetic.remainder, reflected=True)
    __pow__ = _operator(lambda: arithmetic.power)
    __rpow__ = _operator(lambda: arithmetic.power, reflected=True)
    __and__ = _operator(lambda: arithmetic.bitwise_and)
    __rand__ = _operator(lambda: arithmetic.bitwise_and, reflected=True)
    __or__ = _operator(lambda: arithmetic.bitwise_or)
    __ror__ = _operator(lambda: arithmetic.bitwise_or, reflected=True)
    __xor__ = _operator(lambda: arithmetic.bitwise_xor)
    __rxor__ = _operator(lambda: arithmetic.bitwise_xor, reflected=True)
    __lshift__ = _operator(lambda: arithmetic.shift_left)
    __rlshift__ = _operator(lambda: arithmetic.shift_left, reflected=True)
    __rshift__ = _operator(lambda: arithmetic.shift_right)
    __rrshift__ = _operator(lambda: arithmetic.shift_right, reflected=True)
    __lt__ = _operator(lambda: arithmetic.less)
    __gt__ = _operator(lambda: arithmetic.less, reflected=True)
    __le__ = _operator(lambda: arithmetic.less_equal)
    __ge__ = _operator(lambda: arithmetic.less_equal, reflected=True)
    __eq__ = _operator(lambda: arithmetic.equal)  # type: ignore[assignment]
    __ne__ = _operator(lambda: arithmetic.not_equal)  # type: ignore[assignment]

    def __hash__(self) -> int:
        raise refusal(
            f"a key of a dict or a set needs a compile-time value, and got {self!r}; "
            "compare it with each key in an `if`, or keep the table in a buffer"
        )

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __pos__(self) -> Self:
        return self

    def __neg__(self) -> Self:
        return self._apply(arithmetic.negative, self)

    def __invert__(self) -> Self:
        return self._apply(arithmetic.invert, self)

    def __abs__(self) -> Self:
        return self._apply(arithmetic.absolute, self)

    def astype(self, dtype: Any) -> Self:
        """Convert: floats round to nearest even, floats become integers towards zero, and integers wrap."""
        target = as_dtype(dtype)
        return self if target is self.dtype else self._apply(lambda value: casts.cast(value, target), self)

    def bitcast(self, dtype: Any) -> Self:
        """The same bits, as another type of the same width."""
        return self._apply(lambda value: casts.bitcast(value, as_dtype(dtype)), self)


class Scalar(Operators):
    """A number in each thread.

    An integer is a constant plus a sum of registers times coefficients, and its instructions are emitted only when
    its operand is needed: so index arithmetic folds, and constants end up in the offsets of addresses. Any other
    value is one register, or with no terms the constant with these bits.
    """

    def __init__(self, dtype: DType, terms: Terms = (), constant: int = 0) -> None:
        self.dtype = dtype
        self.terms = terms
        self.constant = constant
        self.is_python = False  # it stands for a Python number in a constant loop that is not unrolled
        self.packed: tuple[ir.Register, int] | None = None  # the word that it was unpacked from, and its place there
        # Of a bool: the bools, and the integers that are not negative, that follow from its being false, and true.
        self.implies: tuple[tuple[Scalar, ...], tuple[Scalar, ...]] = (), ()

    @classmethod
    def of(
        cls,
        register: ir.Register,
        dtype: DType,
        facts: Facts | None = None,
        lanes: np.ndarray | None = None,
        sources: tuple[Scalar, ...] = (),
    ) -> Scalar:
        """The value in a register that will not change."""
        if lanes is not None:
            facts, current().lanes[register] = Facts.listing(lanes), lanes
        facts = facts.wrapped(dtype.limits) if facts else Facts(*dtype.limits)
        if facts.low == facts.high and not dtype.is_float:
            return cls(dtype, constant=facts.low)
        return cls(dtype, ((Atom(register, facts, lanes, sources), 1),))

    def _apply(self, function: Callable[..., Scalar], *operands: Any) -> Scalar:
        return function(*operands)

    def astype(self, dtype: Any) -> Scalar:
        return Operators.astype(Scalar(self.dtype, self.terms, self.constant) if self.is_python else self, dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}({self.value})" if self.is_constant else f"{RUN_TIME_TEXT}{self.dtype}>"

    def __hash__(self) -> int:
        return super().__hash__() if self.terms else hash(self.value)

    @property
    def is_constant(self) -> bool:
        return not self.terms

    @property
    def value(self) -> Any:
        if self.terms:
            raise refusal(
                f"this needs a compile-time value, and got a run-time {self.dtype}; pass it as an lw.const parameter, "
                "or loop over lw.unroll(range(...)). For maths at run time, use functions such as lw.sqrt"
            )
        if self.dtype.is_float:
            return float(np.array(self.constant, f"u{self.dtype.size}").view(self.dtype.dtype))
        return bool(self.constant) if self.dtype is bool_ else self.constant

    def __bool__(self) -> bool:
        if self.terms:
            raise refusal(
                "a run-time value has no truth while the kernel compiles; branch on it with `if` in the kernel or in "
                "a plain helper function, or use lw.where"
            )
        return bool(self.value)

    def __index__(self) -> int:
        return self.value.__index__()

    def __float__(self) -> float:
        return float(self.value)

    def _whole(self, mode: str) -> Scalar:
        return self if self.dtype.is_integer else arithmetic.rounded(self, mode).astype(int)

    __round__, __floor__, __ceil__ = (
        partialmethod(_whole, "rni"),
        partialmethod(_whole, "rmi"),
        partialmethod(_whole, "rpi"),
    )

    @cached_property
    def exact(self) -> Facts:
        """Facts about the sum, before it wraps."""
        facts = Facts.exactly(self.constant)
        for atom, coefficient in self.terms:
            facts = facts.plus(atom.facts.times(coefficient))
        return facts

    @property
    def wraps(self) -> bool:
        return not self.exact.fits(self.dtype.limits)

    @cached_property
    def facts(self) -> Facts:
        return self.exact.wrapped(self.dtype.limits)

    @cached_property
    def lanes(self) -> np.ndarray | None:
        """The value in each thread, if that depends on the thread's id alone."""
        if self.dtype.is_float or self.dtype.bits > 32 or any(atom.lanes is None for atom, _ in self.terms):
            return None
        total = np.full(current().threads, self.constant, np.int64)
        for atom, coefficient in self.terms:
            total = total + np.multiply(atom.lanes, coefficient)  # type: ignore[arg-type]
        return wrap(total, self.dtype)

    def same_as(self, other: Scalar) -> bool:
        """Whether the two are the same expression."""
        return (self.dtype, self.constant, self._key) == (other.dtype, other.constant, other._key)

    @property
    def _key(self) -> list[tuple[str, int]]:
        return [(atom.register.name, coefficient) for atom, coefficient in self.terms]

    @property
    def operand(self) -> ir.Register | ir.Immediate:
        """The value for an instruction: an immediate where PTX has them."""
        if self.terms or self.dtype.holder.bits < 32:
            return self.register
        if self.dtype in (f32, tf32, f64):
            return ir.Immediate(self.constant, 64 if self.dtype is f64 else 32)
        return ir.Immediate(self.constant)

    @property
    def register(self) -> ir.Register:
        builder, holder = current(), self.dtype.holder
        if not self.terms:
            if self.dtype is bool_:
                return builder.pure("setp.ne.s32", holder, ir.Immediate(self.constant), ir.Immediate(0))
            return builder.pure(f"mov.{holder}", holder, ir.Immediate(self.constant))
        first, *others = self.terms
        for atom, _ in self.terms:
            if not builder.reaches(atom.register):
                raise InputTypeError(
                    "this value was computed in a branch, a loop or a kernel that has ended; keep it in a variable"
                )
        kind = f"s{holder.bits}"
        total, coefficient = first[0].register, first[1]
        if coefficient != 1 and is_power_of_two(coefficient):
            total = builder.pure(f"shl.{holder}", holder, total, ir.Immediate(log2(coefficient)))
        elif coefficient != 1:
            total = builder.pure(f"mul.lo.{kind}", holder, total, ir.Immediate(coefficient))
        for atom, coefficient in others:
            if abs(coefficient) == 1:
                total = builder.pure(f"{'add' if coefficient > 0 else 'sub'}.{kind}", holder, total, atom.register)
            else:
                total = builder.pure(f"mad.lo.{kind}", holder, atom.register, ir.Immediate(coefficient), total)
        if self.constant:
            total = builder.pure(f"add.{kind}", holder, total, ir.Immediate(self.constant))
        if total != first[0].register:
            builder.sums[total] = self
        return total

    @property
    def address(self) -> ir.Address:
        """`[register + constant]`."""
        if self.terms and abs(self.constant) < 1 << 23:  # the hardware's offsets have 24 bits
            return ir.Address(Scalar(self.dtype, self.terms).register, self.constant)
        return ir.Address(self.register)


def wrap(value: Any, dtype: DType) -> Any:
    low, high = dtype.limits
    return ((value - low) & high - low) + low


def compute(
    spelling: str, dtype: DType, *operands: Scalar | ir.Operand, facts: Facts | None = None, lanes: Any = None
) -> Scalar:
    """The result of a pure instruction."""
    sources = [operand.operand if isinstance(operand, Scalar) else operand for operand in operands]
    register = current().pure(spelling, dtype.holder, *sources, hoist=not spelling.startswith(("div", "rem")))
    return Scalar.of(register, dtype, facts, lanes, tuple(item for item in operands if isinstance(item, Scalar)))


def is_value(value: Any) -> bool:
    return isinstance(value, Scalar) or is_number(value)


def known(value: Any) -> Any:
    """A constant scalar as a Python number; anything else as it is."""
    if isinstance(value, Scalar) and value.is_constant:
        return value.value
    return int(value) if isinstance(value, np.integer) else value


# These are written in terms of Scalar, so they load after it. The package sees to that order.
from . import arithmetic, casts  # noqa: E402
