"""numpy's operations as LLVM. A ufunc's operands arrive in the dtypes of its loop, and in one width."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from .values import OPERATIONS, Untranslatable, Value, alike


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
    name = _by_kind(names, a)
    if name in ("lshr", "ashr", "udiv") and a.itemsize == 8 and a.width > 1 and a.known is None:
        # For x86, LLVM 22 gets 16 bits from the middle of a product wrong if its factors are short. This hides them.
        a = _fenced(a.view(np.float64)).view(a.dtype)
    return a.code.compute(f"{name} {numeric(a)}, {numeric(b).name}", a.dtype, a.width)


def _fenced(a: Value) -> Value:
    """The same floats, of whose origin LLVM knows nothing. It takes no instruction."""
    return intrinsic("arithmetic.fence", a)


def _comparison(integers: str, floats: str, a: Value, b: Value) -> Value:
    if a.dtype != b.dtype:  # a signed and an unsigned 64-bit integer
        raise Untranslatable("a comparison of mixed signs")
    sign = "" if integers in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u"
    if a.dtype.kind == "f":
        a, b = alike([numeric(a), numeric(b)])
    test = f"fcmp {floats}" if a.dtype.kind == "f" else f"icmp {sign}{integers}"
    return a.code.compute(f"{test} {a}, {b.name}", bool, a.width)


def numeric(a: Any) -> Any:
    """For a use to which the bits of a NaN do not matter. An array stays as it is."""
    return a.loose if isinstance(a, Value) and a.loose.dtype == a.dtype else a


def loosely(strict: Any, loose: Any) -> Any:
    """`strict`, with the note that `loose` differs from it only in the bits of NaNs."""
    if isinstance(strict, Value) and strict.dtype.kind == "f":
        strict.loose = numeric(loose).spread(strict.width)
    return strict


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
    np.rint: "rint",  # C has had this for longer than roundeven, where the CPU has neither
    np.trunc: "trunc",
    np.floor: "floor",
    np.ceil: "ceil",
}.items():
    OPERATIONS[_function] = partial(lambda name, a: intrinsic(name, numeric(a)), _name)
OPERATIONS[np.copysign] = partial(intrinsic, "copysign")
# Without the fence LLVM drops a choice between a root and a NaN, as though all NaNs were alike.
OPERATIONS[np.sqrt] = lambda a: _fenced(intrinsic("sqrt", numeric(a)))


@_translates(np.where)
def where(condition: Any, a: Any, b: Any) -> Value:
    code = next(x for x in (condition, a, b) if isinstance(x, Value)).code
    dtype = np.result_type(*(x if type(x) in (int, float, bool) else x.dtype for x in (a, b)))
    test, (yes, no) = code.value(condition, bool), (code.value(x, dtype) for x in (a, b))
    if test.known is not None:
        return yes if test.known else no
    test, yes, no = alike([test, yes, no])
    return code.compute(f"select {test}, {yes}, {no}", dtype, test.width)


@_translates(np.select)
def _select(conditions: list[Any], choices: list[Any], default: Any = 0) -> Any:
    dtype = np.result_type(*(x if type(x) in (int, float, bool) else x.dtype for x in (*choices, default)))
    code = next(x for x in (*conditions, *choices) if isinstance(x, Value)).code
    chosen = code.value(default, dtype)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        chosen = where(condition, choice, chosen)
    return chosen


def _shift(left: bool, a: Value, count: Value) -> Value:
    """A count of the width or more shifts every bit out. So does a negative one."""
    bits, amount = 8 * a.itemsize, count.view(f"u{a.itemsize}")
    name = "shl" if left else "ashr" if a.dtype.kind == "i" else "lshr"
    limited: Any = np.minimum(amount, bits - 1) if name == "ashr" else amount & bits - 1
    shifted = _binary({"iu": name}, *alike([a, limited]))
    return shifted if name == "ashr" else where(amount < bits, shifted, 0)


def _extreme(name: str, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":  # a NaN wins
        loses = a > b if name == "min" else a < b
        return where(loses if b.known is not None and b.known == b.known else loses | (b != b), b, a)
    return intrinsic(_by_kind({"i": f"s{name}", "u": f"u{name}"}, a), a, b)


def _quotient(a: Value, b: Value) -> Value:
    """Of unsigned integers; 0 where `b` is."""
    a, divisor = alike([a, b | (b == 0)])
    if a.width > 1 and b.known is None and a.dtype.kind == "u" and a.itemsize < 8:
        # Vectors divide only floats. With twice the bits, rounding never reaches the next integer.
        real = f"f{max(2 * a.itemsize, 4)}"
        return where(b == 0, 0, (a.astype(real) / divisor.astype(real)).astype(a.dtype))
    return where(b == 0, 0, _binary({"u": "udiv"}, a, divisor))


def _with_sign(change: Callable[[Value], Value], a: Value) -> Value:
    """It changes the sign of a NaN too."""
    return change(a) if numeric(a) is a else loosely(change(a), change(numeric(a)))


def _negative(a: Value) -> Value:
    if a.dtype.kind == "f":
        return _with_sign(lambda x: x.code.compute(f"fneg {x}", x.dtype, x.width), a)
    return 0 - a


def _absolute(a: Value) -> Value:
    if a.dtype.kind == "f":
        return _with_sign(partial(intrinsic, "fabs"), a)
    return intrinsic("abs", a, flag=False) if a.dtype.kind == "i" else a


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
_ufunc(np.negative, _negative)
_ufunc(np.absolute, _absolute)
_ufunc(np.fmin, lambda a, b: where((a < b) | (b != b), a, b))


@_translates(np.nan_to_num)
def _nan_to_num(a: Value) -> Value:
    largest = np.finfo(a.dtype).max
    return where(a != a, 0, np.clip(a, -largest, largest))


@_translates(np.isin)
def _isin(a: Value, members: list[int]) -> Any:
    return reduce(np.bitwise_or, (a == member for member in members))


@_translates(np.frexp)
def _frexp(a: Value) -> tuple[Value, Value]:
    """This and `_ldexp` work on bits: LLVM's own would call the C library, a lane at a time."""
    _only_doubles(a)
    is_subnormal, is_special = abs(a) < 2.0**-1022, (a == 0) | ~np.isfinite(a)
    bits = where(is_subnormal, a * 2.0**54, a).view(np.int64)
    exponent = ((bits >> 52 & 0x7FF) - where(is_subnormal, 1022 + 54, 1022)).astype(np.int32)
    return where(is_special, a, (bits & ~(0x7FF << 52) | 1022 << 52).view(a.dtype)), where(is_special, 0, exponent)


@_translates(np.ldexp)
def _ldexp(a: Value, exponent: Value) -> Value:
    _only_doubles(a)
    significand, own = _frexp(a)
    total = (exponent.clip(-4096, 4096).astype(np.int32) + own).clip(-1100, 1100)
    # The first product is exact, so the result is rounded once.
    return significand * two_to(total >> 1) * two_to(total - (total >> 1))


def two_to(exponent: Any) -> Any:
    """As float64, for the exponent of a normal number. It takes arrays too."""
    return (exponent.astype(np.int64) + 1023 << 52).view(np.float64)


def _only_doubles(a: Value) -> None:
    if a.dtype != np.float64:
        raise Untranslatable(f"the exponent of a {a.dtype}")


@_translates(np.clip)
def _clip(a: Value, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(a, low), high)


def high_product(a: Value, b: Value) -> Value:
    """The upper half of the product of two 64-bit integers, for one lane."""
    code, extend = a.code, "sext" if a.dtype.kind == "i" else "zext"
    x, y = (code.compute(f"{extend} {factor} to i128", a.dtype).name for factor in (a, b))
    high = code.compute(f"lshr i128 {code.compute(f'mul i128 {x}, {y}', a.dtype).name}, 64", a.dtype)
    return code.compute(f"trunc i128 {high.name} to i64", a.dtype)


def any_of(mask: Value) -> Value:
    """Whether it holds in some lane, at run time."""
    if mask.width == 1:
        return mask
    bits = mask.code.fresh("%v")
    mask.code.do(f"{bits} = bitcast {mask} to i{mask.width}")
    return mask.code.compute(f"icmp ne i{mask.width} {bits}, 0", bool)
