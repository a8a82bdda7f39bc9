"""Arithmetic on 32- and 64-bit integers of one type, simplified with what is known of their ranges and bits."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from lanewise.lang.codegen.builder import current
from lanewise.ptx import ir
from lanewise.specs.types import is_power_of_two

from .dtypes import DType, bool_, i32, i64, u32
from .facts import Facts, log2
from .scalar import Atom, Scalar, compute, wrap

MAX_TERMS = 8  # a longer sum goes into a register, so that a long chain of additions stays cheap to compile
RELATIONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def number(value: int, dtype: DType) -> Scalar:
    return Scalar(dtype, constant=wrap(value, dtype))


def total(dtype: DType, terms: Iterable[tuple[Atom, int]], constant: int = 0) -> Scalar:
    """A sum in its one spelling: like terms together, and those that change least often first, so that they hoist."""
    signed = i64 if dtype.bits == 64 else i32
    merged: dict[str, tuple[Atom, int]] = {}
    for atom, coefficient in terms:
        earlier = merged.get(atom.register.name, (atom, 0))[1]
        merged[atom.register.name] = atom, wrap(earlier + coefficient, signed)
    depth = current().depth
    kept = sorted((t for t in merged.values() if t[1]), key=lambda t: (depth(t[0].register), _age(t[0].register)))
    if not kept:
        return number(constant, dtype)
    result = Scalar(dtype, tuple(kept), wrap(constant, signed))
    return result if len(kept) <= MAX_TERMS else in_register(result)


def _age(register: ir.Register) -> int:
    return int(register.name[2:])


def in_register(x: Scalar, facts: Facts | None = None) -> Scalar:
    """`x` as one term, with `facts` in place of its own."""
    return Scalar.of(x.register, x.dtype, facts or x.facts, None if facts else x.lanes, (x,))


def _lanes(function: Callable[..., Any], dtype: DType, *operands: Scalar) -> Any:
    values = [operand.lanes for operand in operands]
    return None if any(value is None for value in values) else wrap(function(*values).astype("int64"), dtype)


def _kind(*operands: Scalar) -> str:
    signed = any(operand.facts.low < 0 for operand in operands)
    return f"{'s' if signed else 'u'}{operands[0].dtype.holder.bits}"


def add(a: Scalar, b: Scalar) -> Scalar:
    return total(a.dtype, a.terms + b.terms, a.constant + b.constant)


def scale(x: Scalar, factor: int) -> Scalar:
    return total(x.dtype, [(atom, coefficient * factor) for atom, coefficient in x.terms], x.constant * factor)


def subtract(a: Scalar, b: Scalar) -> Scalar:
    return add(a, scale(b, -1))


def multiply(a: Scalar, b: Scalar) -> Scalar:
    if a.is_constant or b.is_constant:
        return scale(b, a.constant) if a.is_constant else scale(a, b.constant)
    ends = [x * y for x in a.facts[:2] for y in b.facts[:2]]
    facts = Facts.of(min(ends), max(ends), a.facts.divisor * b.facts.divisor)
    lanes = _lanes(operator.mul, a.dtype, a, b)
    return compute(f"mul.lo.s{a.dtype.bits}", a.dtype, a, b, facts=facts, lanes=lanes)


def _multiples(x: Scalar, divisor: int) -> tuple[Scalar, Scalar]:
    """(q, rest) with x = q × divisor + rest."""
    whole = [(atom, coefficient // divisor) for atom, coefficient in x.terms if coefficient % divisor == 0]
    others = [(atom, coefficient) for atom, coefficient in x.terms if coefficient % divisor]
    return total(x.dtype, whole, x.constant // divisor), total(x.dtype, others, x.constant % divisor)


def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    if b.is_constant and b.constant > 0:
        return _floor_divide_by(a, b.constant)
    if a.is_constant and b.is_constant:
        return number(a.constant // b.constant, a.dtype)
    return _quotient(a, b)


def _floor_divide_by(x: Scalar, divisor: int) -> Scalar:
    if divisor == 1:
        return x
    whole, rest = _multiples(x, divisor)
    if x.wraps or rest.wraps or rest.exact.low > x.dtype.limits[1] or whole.wraps:
        whole, rest = number(0, x.dtype), x
    low, high, multiple, ones = rest.facts
    if low // divisor == high // divisor:
        return add(whole, number(low // divisor, x.dtype))
    if not is_power_of_two(divisor):
        return add(whole, _quotient(rest, number(divisor, x.dtype)))
    places = log2(divisor)
    facts = Facts.of(
        low >> places, high >> places, multiple // divisor if multiple % divisor == 0 else 1, ones >> places
    )
    lanes = _lanes(lambda value: value >> places, x.dtype, rest)
    return add(whole, compute(f"shr.{_kind(rest)}", x.dtype, rest, ir.Immediate(places), facts=facts, lanes=lanes))


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    kind = _kind(a, b)
    if kind.startswith("u"):
        facts = Facts.of(a.facts.low // max(b.facts.high, 1), a.facts.high // max(b.facts.low, 1))
        lanes = _lanes(operator.floordiv, a.dtype, a, b) if b.facts.low > 0 else None
        return compute(f"div.{kind}", a.dtype, a, b, facts=facts, lanes=lanes)
    # PTX rounds towards zero, and Python down.
    truncated = compute(f"div.{kind}", a.dtype, a, b)
    rest = subtract(a, multiply(truncated, b))
    return truncated - ((rest != 0) & ((rest ^ b) < 0)).astype(a.dtype)


def remainder(a: Scalar, b: Scalar) -> Scalar:
    if b.is_constant and is_power_of_two(b.constant):
        return bitwise("and", a, number(b.constant - 1, a.dtype))
    if b.is_constant and b.constant > 0 and not a.wraps:
        rest = _multiples(a, b.constant)[1]
        a = rest if rest.exact.low >= 0 and not rest.wraps else a
    if a.is_constant and b.is_constant:
        return number(a.constant % b.constant, a.dtype)
    if a.facts.low >= 0 and a.facts.high < b.facts.low:
        return a
    facts = Facts.of(0, max(b.facts.high - 1, 1), math.gcd(a.facts.divisor, b.facts.divisor))
    if _kind(a, b).startswith("s"):
        rest = subtract(a, multiply(_quotient(a, b), b))
        return in_register(rest, facts) if b.facts.low >= 0 else rest
    lanes = _lanes(operator.mod, a.dtype, a, b) if b.facts.low > 0 else None
    return compute(f"rem.{_kind(a, b)}", a.dtype, a, b, facts=facts, lanes=lanes)


def _split(x: Scalar, mask: int) -> tuple[Scalar, Scalar]:
    """(outside, inside) with x = outside + inside, where outside shares no bit with `mask` or with inside."""
    if x.is_constant:
        return number(x.constant & ~mask, x.dtype), number(x.constant & mask, x.dtype)
    if len(x.terms) == 1 and not x.constant:
        return (number(0, x.dtype), x) if x.facts.ones & mask else (x, number(0, x.dtype))
    constants = [1 << n for n in range(x.constant.bit_length()) if x.constant >> n & 1]
    parts = [Scalar(x.dtype, (term,)) for term in x.terms]
    parts += [number(value, x.dtype) for value in (constants if x.constant >= 0 else [x.constant])]
    parts.sort(key=lambda part: part.facts.ones & -part.facts.ones)
    inside = number(0, x.dtype)
    while parts:
        taken = mask | inside.facts.ones
        clashing = [part for part in parts if part.facts.ones & taken]
        if not clashing:
            outside = subtract(x, inside)
            if not outside.facts.ones & taken:
                return outside, inside
            clashing = parts[:1]  # a carry can reach those bits
        parts = [part for part in parts if all(part is not other for other in clashing)]
        terms = [term for part in (inside, *clashing) for term in part.terms]
        inside = total(x.dtype, terms, sum(part.constant for part in (inside, *clashing)))
    return number(0, x.dtype), x


def bitwise(name: str, a: Scalar, b: Scalar) -> Scalar:
    if a.is_constant and b.is_constant:
        return number(_BITWISE[name](a.constant, b.constant), a.dtype)
    if name != "and":
        (a_only, a), (b_only, b) = _split(a, b.facts.ones), _split(b, a.facts.ones)
        return add(add(a_only, b_only), _bit_operation(name, a, b))
    if a.is_constant:
        a, b = b, a
    if not b.is_constant:
        return _bit_operation(name, a, b)
    if b.constant >= 0:
        a = _multiples(a, 1 << b.constant.bit_length())[1]
    kept, rest = _split(_split(a, b.constant)[1], ~b.constant)
    return add(kept, _bit_operation(name, rest, b))


def _bit_operation(name: str, a: Scalar, b: Scalar) -> Scalar:
    if a.is_constant and b.is_constant:
        return number(_BITWISE[name](a.constant, b.constant), a.dtype)
    if not a.facts.ones & b.facts.ones:
        return number(0, a.dtype) if name == "and" else add(a, b)
    if a.is_constant:
        a, b = b, a
    ones = a.facts.ones & b.facts.ones if name == "and" else a.facts.ones | b.facts.ones
    facts = Facts.of(*a.dtype.limits, 1, ones)
    lanes = _lanes(_BITWISE[name], a.dtype, a, b)
    return compute(f"{name}.b{a.dtype.bits}", a.dtype, a, b, facts=facts, lanes=lanes)


def shift(x: Scalar, places: Scalar, left: bool) -> Scalar:
    """`places` is a u32. Shifting by the width or more shifts everything out."""
    bits = x.dtype.bits
    if places.is_constant and left:
        return scale(x, 1 << min(places.constant, bits))
    if places.is_constant and places.constant < bits - 1:
        return _floor_divide_by(x, 1 << places.constant)
    short = places.facts.high < 32
    if left:
        facts = Facts.of(0, x.facts.high << places.facts.high) if short and x.facts.low >= 0 else None
    else:
        facts = Facts.of(min(x.facts.low, 0), max(x.facts.high, 0))
    lanes = _lanes(operator.lshift if left else operator.rshift, x.dtype, x, places) if short else None
    return compute(f"shl.b{bits}" if left else f"shr.{_kind(x)}", x.dtype, x, places, facts=facts, lanes=lanes)


def compare(relation: str, a: Scalar, b: Scalar) -> Scalar:
    holds = RELATIONS[relation]
    gap = None if a.wraps or b.wraps else _difference(b, a)
    low, high = gap.exact[:2] if gap is not None else (b.facts.low - a.facts.high, b.facts.high - a.facts.low)
    outcomes = {holds(0, value) for value in (low, high, min(max(0, low), high))}
    if len(outcomes) == 1:
        return Scalar(bool_, constant=int(outcomes.pop()))
    result = compute(f"setp.{relation}.{_kind(a, b)}", bool_, a, b, lanes=_lanes(holds, bool_, a, b))
    if gap is not None:
        at_most = _difference(a, b)
        above, below = (Scalar(x.dtype, x.terms, x.constant - 1) for x in (gap, at_most))
        implied = {"lt": ((at_most,), (above,)), "le": ((below,), (gap,)), "eq": ((), (gap, at_most))}
        result.implies = implied.get(relation, ((gap, at_most), ()))
    return result


def _difference(a: Scalar, b: Scalar) -> Scalar:
    """a - b as whole numbers: only its terms and its exact facts have a meaning."""
    terms = {(atom.register.name, atom.facts.low < 0): (atom, coefficient) for atom, coefficient in a.terms}
    for atom, coefficient in b.terms:
        key = atom.register.name, atom.facts.low < 0
        terms[key] = atom, terms.get(key, (atom, 0))[1] - coefficient
    return Scalar(a.dtype, tuple(term for term in terms.values() if term[1]), a.constant - b.constant)


def extreme(name: str, a: Scalar, b: Scalar) -> Scalar:
    """`name` is min or max."""
    if a.facts.high <= b.facts.low or b.facts.high <= a.facts.low:
        return a if (a.facts.high <= b.facts.low) == (name == "min") else b
    pick = min if name == "min" else max
    facts = a.facts.either(b.facts)
    facts = Facts.of(pick(a.facts.low, b.facts.low), pick(a.facts.high, b.facts.high), facts.divisor, facts.ones)
    return compute(f"{name}.{_kind(a, b)}", a.dtype, a, b, facts=facts)


def convert(x: Scalar, dtype: DType) -> Scalar:
    """Between any two integer types, wrapping."""
    if x.is_constant:
        return number(x.constant, dtype)
    if x.dtype.holder.bits < dtype.holder.bits:
        # The constant stays outside, where it can become the offset of an address.
        rest = Scalar(x.dtype, x.terms)
        rest, constant = (x, 0) if x.wraps or rest.wraps else (rest, x.constant)
        wide = compute(f"cvt.{_kind(rest)[0]}64.{_kind(rest)}", i64, rest, facts=rest.facts)
        return total(dtype, wide.terms, wide.constant + constant)
    if x.dtype.holder.bits > dtype.holder.bits:
        x = compute("cvt.u32.u64", i32, x, facts=x.facts)
    if dtype.bits >= 32 or x.exact.fits(dtype.limits):
        return total(dtype, x.terms, x.constant)
    if dtype.is_signed:
        return compute(f"cvt.s32.s{dtype.bits}", dtype, x)
    masked = bitwise("and", total(u32, x.terms, x.constant), number(dtype.limits[1], u32))
    return total(dtype, masked.terms, masked.constant)


def facts_here(x: Scalar) -> Facts:
    """The facts of `x`, narrowed by the branches that lead to this point."""
    block = current().block
    if x.lanes is not None and block.active.any():
        return Facts.listing(x.lanes[block.active])
    narrowed = Scalar(x.dtype, tuple((_narrowed(atom), c) for atom, c in x.terms), x.constant)
    if narrowed.wraps:
        return x.facts
    return _bounded(narrowed)


def _narrowed(atom: Atom) -> Atom:
    active = current().block.active
    if atom.lanes is not None and active.any():
        return replace(atom, facts=Facts.listing(atom.lanes[active]))
    return replace(atom, facts=_bounded(Scalar(i64, ((atom, 1),))))


def _bounded(x: Scalar) -> Facts:
    """Apply each condition whose terms are a multiple of those of `x`, or the other way round."""
    low, high, divisor, ones = x.exact
    mine = {(atom.register.name, atom.facts.low < 0): coefficient for atom, coefficient in x.terms}
    for condition in current().block.conditions:
        theirs = {(atom.register.name, atom.facts.low < 0): coefficient for atom, coefficient in condition.terms}
        if not mine or theirs.keys() != mine.keys():
            continue
        p, q = next((mine[key], theirs[key]) for key in mine)
        if all(mine[key] * q == theirs[key] * p for key in mine):
            # q × (x - x.constant) / p + condition.constant >= 0
            if p * q > 0:
                low = max(low, x.constant - p * condition.constant // q)
            else:
                high = min(high, x.constant + -p * condition.constant // q)
    return Facts.of(low, high, divisor, ones) if low <= high else x.exact
