"""The user's unknowns, and what may be assumed about them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.layouts import expressions
from lanewise.specs.layouts.expressions import Expression
from lanewise.specs.layouts.layout import Layout

from . import terms
from .solver import DEFAULT_TIMEOUT, find
from .terms import Term, Value

DEFAULT_RANGE = (0, 2**31 - 1)


def _power(exponent: Value) -> Value:
    if not terms.within(exponent, 0, expressions.MAX_SHIFT):
        raise InputError(f"a shift is by 0 to {expressions.MAX_SHIFT} bits; assume a bound on the names in it")
    return terms.power_of_two(exponent)


_MEANINGS: dict[str, Callable[..., Any]] = {
    "<<": lambda a, b: a * _power(b),
    ">>": lambda a, b: a // _power(b),
    "//": terms.divide,
    "%": terms.remainder,
    "<": terms.less,
    ">": lambda a, b: terms.less(b, a),
    "<=": lambda a, b: terms.less(a, b + 1),
    ">=": lambda a, b: terms.less(b, a + 1),
    "==": terms.equal,
    "!=": lambda a, b: terms.negate(terms.equal(a, b)),
    "and": terms.all_of,
    "or": terms.any_of,
}
_MIRRORED = {"<": ">", ">": "<", "<=": ">=", ">=": "<=", "==": "=="}


class Assumptions:
    """A term for each name, and the condition that they satisfy.

    A name runs from 0 to 2**31 - 1 unless an assumption states another bound. `ranges` gives, for names that are
    machine integers, the bounds that no assumption can widen. No divisor is zero, in an assumption or among `used`.
    """

    def __init__(
        self,
        names: Iterable[str],
        assume: str | Sequence[str] = (),
        timeout: float = DEFAULT_TIMEOUT,
        ranges: Mapping[str, tuple[int, int]] | None = None,
        known: Mapping[str, Value] | None = None,
        used: Iterable[Any] = (),
    ) -> None:
        if not isinstance(assume, str | Sequence):
            raise InputTypeError("assumptions are text, such as 'pitch % 8 == 0'")
        texts = [assume] if isinstance(assume, str) else list(assume)
        conditions = [expressions.parse_condition(text) for text in texts]
        facts = [fact for condition in conditions for fact in _conjuncts(condition)]
        self.values: dict[str, Value] = dict(known or {})
        stated = []
        for name in dict.fromkeys(names):
            low, high, step = _shape(name, facts, (ranges or {}).get(name))
            if -(-low // step) > high // step:
                raise InputError(f"no value of {name} satisfies the assumptions, which leave it from {low} to {high}")
            self.values[name] = terms.multiple(name, low, high, step)
            unsaid = [f"{name} >= 0"] * (low == DEFAULT_RANGE[0]) + [f"{name} < 2**31"] * (high == DEFAULT_RANGE[1])
            stated += [" and ".join(unsaid)] if unsaid else []
        for text, condition in zip(texts, conditions, strict=True):
            if strays := [name for name in expressions.names_in(condition) if name not in self.values]:
                raise InputError(f"the assumption {text!r} names {strays[0]}, which is not an unknown of the claim")
        self.condition = terms.all_of(*map(self.term, conditions))
        for divisor in (found for value in (*conditions, *used) for found in expressions.divisors_in(value)):
            if find(terms.all_of(self.condition, zero := terms.equal(self.term(divisor), 0)), timeout) is not None:
                self.condition = terms.all_of(self.condition, terms.negate(zero))
                stated.append(f"{divisor} != 0")
        self.statements = (*texts, *stated)
        # Anything follows from a contradiction, so it must not pass for a proof.
        if not isinstance(find(self.condition, timeout), dict):
            raise InputError(f"no values were found that satisfy all the assumptions: {'; '.join(self.statements)}")

    @property
    def unknowns(self) -> list[Term]:
        return terms.unknowns(*self.values.values())

    def term(self, expression: Any) -> Value:
        if strays := [name for name in expressions.names_in(expression) if name not in self.values]:
            raise InputError(f"`{expression}` names {strays[0]}, which is not an unknown of the claim")
        value = expressions.evaluate(expression, self.values, _MEANINGS)
        if not isinstance(value, int | Term):
            raise InputTypeError(f"a proof needs integers and names, not {value!r}")
        return int(value) if isinstance(value, int) else value

    def layout(self, layout: Layout) -> Layout:
        return layout.mapped(self.term)


def _conjuncts(condition: Any) -> Iterator[Expression]:
    if isinstance(condition, Expression) and condition.operator == "and":
        for operand in condition.operands:
            yield from _conjuncts(operand)
    elif isinstance(condition, Expression):
        yield condition


def _shape(name: str, facts: list[Expression], limits: tuple[int, int] | None) -> tuple[int, int, int]:
    """The bounds and the common factor that the facts state outright for a name."""
    this = Expression(name)
    lows, highs, step = [], [], 1
    for fact in facts:
        relation, (left, right) = fact.operator, fact.operands
        if isinstance(left, int) and relation in _MIRRORED:
            relation, left, right = _MIRRORED[relation], right, left
        if not isinstance(right, int) or not isinstance(left, Expression):
            continue
        if left == this:
            lows += {">": [right + 1], ">=": [right], "==": [right]}.get(relation, [])
            highs += {"<": [right - 1], "<=": [right], "==": [right]}.get(relation, [])
        elif (relation, right, left.operator) == ("==", 0, "%") and left.operands[0] == this:
            step = math.lcm(step, left.operands[1]) if isinstance(left.operands[1], int) else step
    low, high = max(lows, default=DEFAULT_RANGE[0]), min(highs, default=DEFAULT_RANGE[1])
    return (max(low, limits[0]), min(high, limits[1]), step) if limits else (low, high, step)
