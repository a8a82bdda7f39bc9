"""numpy's operations as LLVM. A ufunc's operands arrive in the dtypes of its loop, and in one width."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .values import OPERATIONS, Untranslatable, Value, alike, llvm_type


def _translates(function: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda translation: OPERATIONS.setdefault(function, translation)


def intrinsic(name: str, *operands: Value, flag: bool | None = None) -> Value:
    """One of LLVM's that is overloaded on its first operand's type, and returns that type."""
    a, *others = alike(operands)
    suffix = f"v{a.width}" * (a.width > 1) + ("f" if a.dtype.kind == "f" else "i") + str(8 * a.itemsize)
    flags = [] if flag is None else [a.code.value(np.bool_(flag))]
    return a.code.call_declared(f"llvm.{name}.{suffix}", a, *others, *flags, result=a.dtype, width=a.width)


def _by_kind(names: dict[str, str], a: Value) -> str:
    for kinds, name in names.items():
        if a.dtype.kind in kinds:
            return name
    raise Untranslatable(f"{names} for {a.dtype}")


def _binary(names: dict[str, str], a: Value, b: Value) -> Value:
    return a.code.compute(f"{_by_kind(names, a)} {a}, {b.name}", a.dtype, a.width)


def _comparison(integers: str, floats: str, a: Value, b: Value) -> Value:
    if a.dtype != b.dtype:  # a signed and an unsigned 64-bit integer
        raise Untranslatable("a comparison of mixed signs")
    sign = "" if integers in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u"
    if a.dtype.kind == "f":
        a, b = alike([numeric(a), numeric(b)])
    test = f"fcmp {floats}" if a.dtype.kind == "f" else f"icmp {sign}{integers}"
    return a.code.compute(f"{test} {a}, {b.name}", bool, a.width)


def numeric(a: Value) -> Value:
    """For a use to which the bits of a NaN do not matter."""
    return a.loose if a.loose.dtype == a.dtype else a


def _folding(ufunc: np.ufunc, translation: Callable[..., Value], *operands: Value) -> Value:
    """Constants stay known, so that meanings can skip what an immediate rules out."""
    if any(a.known is None or a.dtype.kind == "f" for a in operands):
        return translation(*operands)
    with np.errstate(all="ignore"):
        return operands[0].code.value(ufunc(*(a.known for a in operands)))


def _ufunc(ufunc: np.ufunc, translation: Callable[..., Value]) -> None:
    OPERATIONS[ufunc] = partial(_folding, ufunc, translation)


_function: np.ufunc
for _function, _names in {
    np.add: {"iu": "add", "f": "fadd", "b": "or"},
    np.subtract: {"iu": "sub", "f": "fsub"},
    np.multiply: {"iu": "mul", "f": "fmul", "b": "and"},
    np.divide: {"f": "fdiv"},
    np.bitwise_and: {"biu": "and"},
    np.bitwise_or: {"biu": "or"},
    np.bitwise_xor: {"biu": "xor"},
}.items():
    _ufunc(_function, partial(_binary, _names))

for _function, _tests in {
    np.equal: ("eq", "oeq"),
    np.not_equal: ("ne", "une"),
    np.less: ("lt", "olt"),
    np.less_equal: ("le", "ole"),
    np.greater: ("gt", "ogt"),
    np.greater_equal: ("ge", "oge"),
}.items():
    _ufunc(_function, partial(_comparison, *_tests))

for _function, _name in {
    np.sqrt: "sqrt",
    np.rint: "roundeven",
    np.trunc: "trunc",
    np.floor: "floor",
    np.ceil: "ceil",
    np.copysign: "copysign",
}.items():
    OPERATIONS[_function] = partial(intrinsic, _name)


@_translates(np.where)
def where(condition: Any, a: Any, b: Any) -> Value:
    code = next(x for x in (condition, a, b) if isinstance(x, Value)).code
    dtype = np.result_type(*(x if type(x) in (int, float, bool) else x.dtype for x in (a, b)))
    test, (yes, no) = code.value(condition, bool), (code.value(x, dtype) for x in (a, b))
    if test.known is not None:
        return yes if test.known else no
    test, yes, no = alike([test, yes, no])
    return code.compute(f"select {test}, {yes}, {no}", dtype, test.width)


def _shift(left: bool, a: Value, count: Value) -> Value:
    """A count of the width or more shifts every bit out. So does a negative one."""
    bits, amount = 8 * a.itemsize, count.view(f"u{a.itemsize}")
    name = "shl" if left else "ashr" if a.dtype.kind == "i" else "lshr"
    limited: Any = np.minimum(amount, bits - 1) if name == "ashr" else amount & bits - 1
    shifted = _binary({"iu": name}, *alike([a, limited]))
    return shifted if name == "ashr" else where(amount < bits, shifted, 0)


def _extreme(name: str, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":  # a NaN wins
        return where(((a < b) if name == "min" else (a > b)) | (a != a), a, b)
    return intrinsic(_by_kind({"i": f"s{name}", "u": f"u{name}"}, a), a, b)


def _quotient(a: Value, b: Value) -> Value:
    """Of unsigned integers; 0 where `b` is."""
    return where(b == 0, 0, _binary({"u": "udiv"}, *alike([a, b | (b == 0)])))


_ufunc(np.left_shift, partial(_shift, True))
_ufunc(np.right_shift, partial(_shift, False))
_ufunc(np.minimum, partial(_extreme, "min"))
_ufunc(np.maximum, partial(_extreme, "max"))
_ufunc(np.floor_divide, _quotient)
_ufunc(np.invert, lambda a: a ^ ~a.dtype.type(0))
_ufunc(np.bitwise_count, lambda a: intrinsic("ctpop", abs(a)).astype(np.uint8))
_ufunc(np.isnan, lambda a: a != a)
_ufunc(np.isinf, lambda a: abs(a) == np.inf)
_ufunc(np.isfinite, lambda a: abs(a) < np.inf)
_ufunc(np.signbit, lambda a: a.view(f"i{a.itemsize}") < 0)
_ufunc(np.negative, lambda a: a.code.compute(f"fneg {a}", a.dtype, a.width) if a.dtype.kind == "f" else 0 - a)


@_translates(np.absolute)
def _absolute(a: Value) -> Value:
    if a.dtype.kind == "f":
        return intrinsic("fabs", a)
    return intrinsic("abs", a, flag=False) if a.dtype.kind == "i" else a


@_translates(np.clip)
def _clip(a: Value, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(a, low), high)


def any_of(mask: Value) -> Value:
    """Whether it holds in some lane, at run time."""
    if mask.width == 1:
        return mask
    bits = mask.code.compute(f"bitcast {mask} to {llvm_type(np.dtype(f'u{mask.width // 8}'))}", f"u{mask.width // 8}")
    return bits != 0
