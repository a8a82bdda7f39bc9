"""Terms: exact integers that depend on bounded unknowns.

A term never wraps. Machine arithmetic is said outright, with `unsigned` and `signed`, and disappears wherever the
bounds show that nothing wraps. Terms are kept as polynomials, and equal terms are one object, so much of a proof
is over before the solver is asked. A condition is a term whose value is 0 or 1.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from lanewise.specs.types import is_power_of_two

Value: TypeAlias = "int | Term"

MAX_EXPANSION = 64  # a product with more monomials than this stays in brackets
MAX_DEGREE = 4


class Term:
    """`operator` is one of:

    unknown (name, scale)       sum (constant, ((coefficient, term), ...))     product (factors...)
    div, mod (a, b)             and, or, xor (a, b)                            choose (condition, a, b)
    negative, zero, not (a)     all (conditions...)

    Division floors, as in Python; a // 0 is 0 and a % 0 is a. `ones` has every bit that may be set.
    """

    __slots__ = ("__weakref__", "high", "low", "ones", "operands", "operator", "rank")
    __array_ufunc__ = None

    operator: str
    operands: tuple[Any, ...]
    low: int
    high: int
    ones: int
    rank: int  # orders terms, the same way in every process

    def __repr__(self) -> str:
        return self.operands[0] if self.operator == "unknown" else f"{self.operator}{self.operands}"

    def __bool__(self) -> bool:
        raise TypeError("a symbolic value is neither true nor false")

    def __add__(self, other: Value) -> Value:
        return total([(1, self), (1, other)])

    def __sub__(self, other: Value) -> Value:
        return total([(1, self), (-1, other)])

    def __rsub__(self, other: Value) -> Value:
        return total([(-1, self), (1, other)])

    def __neg__(self) -> Value:
        return total([(-1, self)])

    def __mul__(self, other: Value) -> Value:
        return _multiply(self, other)

    def __floordiv__(self, other: Value) -> Value:
        return divide(self, other)

    def __rfloordiv__(self, other: Value) -> Value:
        return divide(other, self)

    def __mod__(self, other: Value) -> Value:
        return remainder(self, other)

    def __rmod__(self, other: Value) -> Value:
        return remainder(other, self)

    def __and__(self, other: Value) -> Value:
        return _and(self, other)

    def __or__(self, other: Value) -> Value:
        return _join("or", self, other)

    def __xor__(self, other: Value) -> Value:
        return _join("xor", self, other)

    def __lshift__(self, other: Value) -> Value:
        return self * power_of_two(other)

    def __rlshift__(self, other: Value) -> Value:
        return other * power_of_two(self)

    def __rshift__(self, other: Value) -> Value:
        return self // power_of_two(other)

    def __rrshift__(self, other: Value) -> Value:
        return other // power_of_two(self)

    def __lt__(self, other: Value) -> Value:
        return less(self, other)

    def __gt__(self, other: Value) -> Value:
        return less(other, self)

    def __le__(self, other: Value) -> Value:
        return less(self, other + 1)

    def __ge__(self, other: Value) -> Value:
        return less(other, self + 1)

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__


_terms: WeakValueDictionary[tuple[Any, ...], Term] = WeakValueDictionary()


def _rank(item: Any) -> int:
    if isinstance(item, Term):
        return item.rank
    if isinstance(item, tuple):
        return hash(tuple(map(_rank, item)))
    return zlib.crc32(item.encode()) if isinstance(item, str) else item


def _make(operator: str, operands: tuple[Any, ...], low: int, high: int, ones: int = -1) -> Value:
    if low >= 0:
        ones &= (1 << high.bit_length()) - 1
    if ones >= 0:
        low, high = max(low, 0), min(high, ones)
    if low == high and operator != "unknown":
        return low
    key = (operator, operands, low, high)
    term = _terms.get(key)
    if term is None:
        term = _terms[key] = Term()
        term.operator, term.operands, term.low, term.high, term.ones = operator, operands, low, high, ones
        term.rank = _rank(key)
    return term


def _unknown(operands: tuple[Any, ...], low: int, high: int) -> Term:
    if low > high:
        raise ValueError(f"{operands[0]} has no value from {low} to {high}")
    term = _make("unknown", operands, low, high)
    assert isinstance(term, Term)
    return term


def unknown(name: str, low: int, high: int) -> Term:
    """Any integer from `low` to `high`. The same name and bounds give the same unknown."""
    return _unknown((name, 1), low, high)


def multiple(name: str, low: int, high: int, of: int = 1) -> Value:
    """Any multiple of `of` from `low` to `high`, under a user's name, which never clashes with the prover's own."""
    return _unknown((name, of, "input"), -(-low // of), high // of) * of


def is_input(term: Term) -> bool:
    return term.operator == "unknown" and "input" in term.operands[2:]


def bounds(value: Value) -> tuple[int, int]:
    return (value.low, value.high) if isinstance(value, Term) else (value, value)


def ones(value: Value) -> int:
    return value.ones if isinstance(value, Term) else value


def within(value: Value, low: int, high: int) -> bool:
    """Whether the bounds alone put the value in this range."""
    least, most = bounds(value)
    return low <= least and most <= high


def is_(value: Value, number: int) -> bool:
    return not isinstance(value, Term) and value == number


def parts(value: Value) -> tuple[int, tuple[tuple[int, Term], ...]]:
    """A value as a constant and (coefficient, monomial) pairs."""
    if not isinstance(value, Term):
        return int(value), ()
    return (value.operands[0], value.operands[1]) if value.operator == "sum" else (0, ((1, value),))


def factors(monomial: Term) -> tuple[Term, ...]:
    return monomial.operands if monomial.operator == "product" else (monomial,)


def children(term: Term) -> Iterable[Term]:
    operands = (monomial for _, monomial in term.operands[1]) if term.operator == "sum" else term.operands
    return (operand for operand in operands if isinstance(operand, Term))


def walk(*values: Value) -> Iterator[Term]:
    """Every term in the values once, operands first."""
    seen: set[Term] = set()
    stack = [(value, False) for value in reversed(values) if isinstance(value, Term)]
    while stack:
        term, ready = stack.pop()
        if ready:
            yield term
        elif term not in seen:
            seen.add(term)
            stack.append((term, True))
            stack.extend((child, False) for child in children(term))


def unknowns(*values: Value) -> list[Term]:
    return [term for term in walk(*values) if term.operator == "unknown"]


def _lowest(bits: int) -> int:
    return bits & -bits


def _scaled_ones(coefficient: int, term: Term) -> int:
    if is_power_of_two(coefficient):
        return term.ones * coefficient
    above = -_lowest(term.ones) * _lowest(coefficient)
    bounded = coefficient > 0 and term.low >= 0
    return above & (1 << (coefficient * term.high).bit_length()) - 1 if bounded else above


def _summed_ones(a: int, b: int) -> int:
    """A carry may start at the lowest bit that the two share."""
    if not a & b:
        return a | b
    carried = a | b | -_lowest(a & b)
    return carried if a < 0 or b < 0 else carried & (1 << (a + b).bit_length()) - 1


def total(items: Iterable[tuple[int, Value]], constant: int = 0) -> Value:
    """The sum of coefficient × value, plus a constant."""
    gathered: dict[Term, int] = {}
    for scale, value in items:
        number, pairs = parts(value)
        constant += scale * number
        for coefficient, monomial in pairs:
            gathered[monomial] = gathered.get(monomial, 0) + scale * coefficient
    pairs = tuple(sorted(((c, term) for term, c in gathered.items() if c), key=lambda pair: pair[1].rank))
    if not pairs:
        return constant
    if not constant and len(pairs) == 1 and pairs[0][0] == 1:
        return pairs[0][1]
    low = high = possible = constant
    for coefficient, term in pairs:
        ends = coefficient * term.low, coefficient * term.high
        low, high = low + min(ends), high + max(ends)
        possible = _summed_ones(possible, _scaled_ones(coefficient, term))
    return _make("sum", (constant, pairs), low, high, possible)


def _product(terms: Iterable[Term]) -> Value:
    ordered = tuple(sorted(terms, key=lambda term: term.rank))
    low = high = lowest = 1
    for term in ordered:
        corners = [a * b for a in (low, high) for b in (term.low, term.high)]
        low, high, lowest = min(corners), max(corners), lowest * _lowest(term.ones)
    return _make("product", ordered, low, high, -lowest)


def _multiply(a: Term, b: Value) -> Value:
    if not isinstance(b, Term):
        return total([(int(b), a)])
    (a_constant, a_pairs), (b_constant, b_pairs) = parts(a), parts(b)
    degree = sum(max(len(factors(monomial)) for _, monomial in pairs) for pairs in (a_pairs, b_pairs))
    if len(a_pairs) * len(b_pairs) > MAX_EXPANSION or degree > MAX_DEGREE:
        return _product((a, b))
    crossed = [(c * d, _product(factors(x) + factors(y))) for c, x in a_pairs for d, y in b_pairs]
    return total([*crossed, (b_constant, a), (a_constant, b)], -a_constant * b_constant)


def _carries(constant: int, pairs: Iterable[tuple[int, Term]], divisor: int) -> bool:
    """Whether the parts' remainders may add up to the divisor."""
    if not is_power_of_two(divisor):
        return True
    return constant % divisor + sum(_scaled_ones(*pair) % divisor for pair in pairs) >= divisor


def divide(a: Value, b: Value) -> Value:
    if isinstance(b, Term):
        low, high = bounds(a)
        most = max(-low, high)
        natural = low >= 0 and b.low >= 0
        return _make("div", (a, b), 0 if natural else -most, high // max(b.low, 1) if natural else most)
    if b <= 0:
        return divide(-a, -b) if b else 0
    if not isinstance(a, Term) or b == 1:
        return a if b == 1 else a // b
    if a.low // b == a.high // b:
        return a.low // b
    constant, pairs = parts(a)
    whole = [(c // b, term) for c, term in pairs if c % b == 0]
    if whole or not 0 <= constant < b:
        rest = total([(c, term) for c, term in pairs if c % b], constant % b)
        return total([*whole, (1, divide(rest, b))], constant // b)
    if (common := math.gcd(b, *(c for c, _ in pairs))) > 1:
        return divide(total([(c // common, term) for c, term in pairs], constant // common), b // common)
    if (constant or len(pairs) > 1) and not _carries(constant, pairs, b):
        return total((1, divide(c * term, b)) for c, term in pairs)
    if a.operator in ("div", "mod") and isinstance(inner := a.operands[1], int):
        if a.operator == "div":
            return divide(a.operands[0], inner * b)
        if inner % b == 0:
            return remainder(divide(a.operands[0], b), inner // b)
    return _make("div", (a, b), a.low // b, a.high // b, a.ones // b if is_power_of_two(b) else -1)


def _unwrapped(coefficient: int, monomial: Term, modulus: int) -> Value:
    """The monomial without those remainders of its factors that a remainder by `modulus` undoes."""

    def undone(term: Term) -> bool:
        return (
            term.operator == "mod"
            and isinstance(term.operands[1], int)
            and coefficient * term.operands[1] % modulus == 0
        )

    if not any(map(undone, factors(monomial))):
        return monomial
    return math.prod(term.operands[0] if undone(term) else term for term in factors(monomial))


def remainder(a: Value, b: Value) -> Value:
    if isinstance(b, Term):
        low, high = bounds(a)
        if b.low > 0:
            return _make("mod", (a, b), 0, min(high, b.high - 1) if low >= 0 else b.high - 1)
        natural = low >= 0 and b.low == 0
        return _make("mod", (a, b), 0 if natural else min(low, b.low), high if natural else max(high, b.high, 0))
    if b <= 0:
        return -remainder(-a, -b) if b else a
    if not isinstance(a, Term):
        return a % b
    if a.low // b == a.high // b:
        return a - a.low // b * b
    constant, pairs = parts(a)
    reduced = total([(c, _unwrapped(c, term, b)) for c, term in pairs if c % b], constant % b)
    if reduced is not a:
        return remainder(reduced, b)
    if (common := math.gcd(b, *(c for c, _ in pairs))) > 1:
        smaller = total([(c // common, term) for c, term in pairs], constant // common)
        return common * remainder(smaller, b // common) + constant % common
    if (constant or len(pairs) > 1) and not _carries(constant, pairs, b):
        return total([(1, remainder(c * term, b)) for c, term in pairs], constant)
    return _make("mod", (a, b), 0, b - 1, a.ones % b if is_power_of_two(b) else -1)


def _and(a: Term, b: Value) -> Value:
    if a is b:
        return a
    if isinstance(b, Term):
        return _bitwise("and", a, b, a.ones & b.ones)
    if b < 0:
        return a - _and(a, ~b)
    # Each run of ones in a mask is a digit.
    digits = []
    while b & a.ones:
        lowest = _lowest(b)
        above = _lowest(b + lowest)
        digits.append((lowest, a // lowest % (above // lowest)))
        b &= -above
    return total(digits)


def _join(operator: str, a: Term, b: Value) -> Value:
    if not a.ones & ones(b):
        return a + b
    if a is b:
        return a if operator == "or" else 0
    if operator == "xor" and is_(b, -1):
        return -1 - a
    return _bitwise(operator, a, b, a.ones | ones(b))


def _bitwise(operator: str, a: Term, b: Value, possible: int) -> Value:
    reach = 1 << max(end.bit_length() for end in (*bounds(a), *bounds(b)))
    operands = (b, a) if isinstance(b, Term) and b.rank < a.rank else (a, b)
    return _make(operator, operands, -reach, reach - 1, possible)


def power_of_two(exponent: Value) -> Value:
    """2 ** exponent, with the exponent held to 0…64."""
    low, high = (min(max(end, 0), 64) for end in bounds(exponent))
    power: Value = 1 << high
    for candidate in reversed(range(low, high)):
        power = choose(less(exponent, candidate + 1), 1 << candidate, power)
    return power


def unsigned(value: Value, bits: int) -> Value:
    """What a register of this width holds, read as unsigned."""
    return value % (1 << bits)


def signed(value: Value, bits: int) -> Value:
    half = 1 << bits - 1
    return value if within(value, -half, half - 1) else (value + half) % (2 * half) - half


def choose(condition: Value, a: Value, b: Value) -> Value:
    if not isinstance(condition, Term):
        return a if condition else b
    if a == b:
        return a
    if condition.operator == "not":
        return choose(condition.operands[0], b, a)
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _make("choose", (condition, a, b), min(a_low, b_low), max(a_high, b_high), ones(a) | ones(b))


def smaller(a: Value, b: Value) -> Value:
    return _extreme(less(a, b), a, b, *map(min, bounds(a), bounds(b)))


def larger(a: Value, b: Value) -> Value:
    return _extreme(less(a, b), b, a, *map(max, bounds(a), bounds(b)))


def _extreme(condition: Value, a: Value, b: Value, low: int, high: int) -> Value:
    if not isinstance(condition, Term):
        return a if condition else b
    return _make("choose", (condition, a, b), low, high, ones(a) | ones(b))


def less(a: Value, b: Value) -> Value:
    gap = a - b
    low, high = bounds(gap)
    return 1 if high < 0 else 0 if low >= 0 else _make("negative", (gap,), 0, 1)


def equal(a: Value, b: Value) -> Value:
    gap = a - b
    if not isinstance(gap, Term):
        return int(gap == 0)
    constant, pairs = parts(gap)
    if gap.low > 0 or gap.high < 0 or constant % math.gcd(*(c for c, _ in pairs)):
        return 0
    return _make("zero", (gap if pairs[0][0] > 0 else -gap,), 0, 1)


def negate(condition: Value) -> Value:
    if not isinstance(condition, Term):
        return int(not condition)
    return condition.operands[0] if condition.operator == "not" else _make("not", (condition,), 0, 1)


def conjuncts(condition: Value) -> tuple[Any, ...]:
    return condition.operands if isinstance(condition, Term) and condition.operator == "all" else (condition,)


def all_of(*conditions: Value) -> Value:
    kept: dict[Term, None] = {}
    for condition in conditions:
        if isinstance(condition, Term):
            kept.update(dict.fromkeys(conjuncts(condition)))
        elif not condition:
            return 0
    denied = (conjuncts(term.operands[0]) for term in kept if term.operator == "not")
    if any(all(fact in kept for fact in facts) for facts in denied):
        return 0
    if len(kept) <= 1:
        return next(iter(kept), 1)
    return _make("all", tuple(sorted(kept, key=lambda term: term.rank)), 0, 1)


def any_of(*conditions: Value) -> Value:
    return negate(all_of(*map(negate, conditions)))
