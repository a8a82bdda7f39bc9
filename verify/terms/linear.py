"""Terms in linear integer arithmetic, with each product of unknowns as an unknown of its own.

What is known about a product comes from multiplying out the comparisons of the question: from `row < M`, that
`row * pitch + pitch <= M * pitch`. That is the argument by which an index is in bounds, and z3 decides the linear
question that is left far more reliably than one with products. So `unsat` holds for the term, and a model may not.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

from .smtlib import CONDITIONS, Script, number
from .terms import Term, Value, bounds, factors, is_input, parts, unknowns

MAX_LEMMAS = 1500
ROUNDS = 2  # a lemma brings in new products, which the comparisons are then tried on

Monomial = tuple[Term, ...]
Polynomial = dict[Monomial, int]


def _ordered(*terms: Term) -> Monomial:
    return tuple(sorted(terms, key=lambda term: term.rank))


def _polynomial(value: Value) -> Polynomial:
    constant, pairs = parts(value)
    return {(): constant} | {factors(monomial): coefficient for coefficient, monomial in pairs}


def _combined(*scaled: tuple[int, Polynomial]) -> Polynomial:
    total: Polynomial = defaultdict(int)
    for scale, polynomial in scaled:
        for monomial, coefficient in polynomial.items():
            total[monomial] += scale * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    return _combined(*((c * d, {_ordered(*x, *y): 1}) for x, c in a.items() for y, d in b.items()))


def _range(monomial: Monomial) -> tuple[int, int]:
    corners = [math.prod(corner) for corner in itertools.product(*map(bounds, monomial))]
    return min(corners), max(corners)


class Linearised(Script):
    def __init__(self, condition: Value) -> None:
        self._variables: dict[Monomial, str] = {}
        self._compared: list[Polynomial] = []  # with zero
        super().__init__(condition)

    def _prepare(self, term: Term) -> None:
        if term.operator in CONDITIONS:
            self._condition(term)
        elif term.operator not in ("sum", "product"):
            self._variable((term,))

    def _variable(self, monomial: Monomial) -> str:
        if monomial not in self._variables:
            name = self._variables[monomial] = self._declare("Int")
            low, high = _range(monomial)
            self._facts.append(f"(<= {number(low)} {name} {number(high)})")
            if len(monomial) == 1:
                self._define(monomial[0], name)
            for term in monomial:
                self._variable((term,))
        return self._variables[monomial]

    def _define(self, term: Term, name: str) -> None:
        """Bitwise results are only bounded."""
        operator, operands = term.operator, term.operands

        def equals(polynomial: Polynomial) -> str:
            return self._compare("=", _combined((1, {(term,): 1}), (-1, polynomial)))

        if operator == "unknown":
            self.names[term] = name
        elif operator in CONDITIONS:
            self._facts.append(f"(= {name} (ite {self._condition(term)} 1 0))")
        elif operator in ("sum", "product"):  # a factor that stayed in brackets
            self._facts.append(equals(_polynomial(term)))
        elif operator == "choose":
            first, second = (equals(_polynomial(operand)) for operand in operands[1:])
            self._facts.append(f"(ite {self._condition(operands[0])} {first} {second})")
        elif operator in ("div", "mod"):
            self._divide(term, *operands)
        else:
            if (step := term.ones & -term.ones) > 1:
                self._facts.append(f"(= (mod {name} {step}) 0)")
            if operator in ("and", "or", "xor") and min(bounds(operand)[0] for operand in operands) >= 0:
                a, b = (self._text(_polynomial(operand)) for operand in operands)
                self._facts.append(f"(<= {name} (+ {a} {b}))")
                if operator != "xor":
                    relation = "<=" if operator == "and" else ">="
                    self._facts += [f"({relation} {name} {a})", f"({relation} {name} {b})"]

    def _divide(self, term: Term, a: Value, b: Value) -> None:
        quotient = term if term.operator == "div" else a // b
        rest = _combined((1, _polynomial(a)), (-1, _times(_polynomial(quotient), _polynomial(b))))
        if term.operator == "mod":
            self._facts.append(self._compare("=", _combined((1, {(term,): 1}), (-1, rest))))
            rest = {(term,): 1}
        inside = f"(and {self._compare('>=', rest)} {self._compare('<', _combined((1, rest), (-1, _polynomial(b))))})"
        if bounds(b)[0] <= 0:  # a quotient by less than 1 is only bounded
            inside = f"(=> {self._compare('>', _polynomial(b))} {inside})"
        self._facts.append(inside)

    def _test(self, operator: str, operand: Term) -> str:
        return self._compare("=" if operator == "zero" else "<", _polynomial(operand))

    def _compare(self, relation: str, polynomial: Polynomial) -> str:
        if polynomial not in self._compared:
            self._compared.append(polynomial)
        return f"({relation} {self._text(polynomial)} 0)"

    def _text(self, polynomial: Polynomial) -> str:
        scaled = (f"(* {number(c)} {self._variable(m)})" if m else number(c) for m, c in polynomial.items())
        return f"(+ 0 0 {' '.join(scaled)})"

    def _finish(self) -> None:
        products = [monomial for monomial in self._variables if len(monomial) > 1]
        degree = max(map(len, products), default=0)
        beside: dict[Monomial, dict[Monomial, None]] = defaultdict(dict)  # what each multiplier multiplies
        for monomial in products:
            splits = [((term,), monomial[:i] + monomial[i + 1 :]) for i, term in enumerate(monomial)]
            for factor, multiplier in splits:
                self._envelope(factor, multiplier)
            # A size or a pitch is what a comparison gets multiplied by, and a lane's number is not.
            for factor, multiplier in [s for s in splits if any(map(is_input, unknowns(*s[1])))] or splits:
                beside[multiplier][factor] = None
        for multiplier, known in beside.items():
            for polynomial in self._compared:
                self._factor_out(polynomial, multiplier, known)
            for first, second in itertools.combinations(known, 2):
                if any(map(is_input, unknowns(*first, *second))):
                    self._multiply({first: 1, second: -1}, multiplier)
        waiting = [(p, y) for y in beside for p in self._compared if max(map(len, p), default=0) + len(y) <= degree]
        room = MAX_LEMMAS
        for _ in range(ROUNDS):
            near = [any(monomial in beside[y] for monomial in p) for p, y in waiting]
            for polynomial, multiplier in itertools.islice(itertools.compress(waiting, near), max(room, 0)):
                self._multiply(polynomial, multiplier)
                beside[multiplier] |= dict.fromkeys(filter(None, polynomial))
            waiting, room = [pair for pair, done in zip(waiting, near, strict=True) if not done], room - sum(near)

    def _factor_out(self, polynomial: Polynomial, multiplier: Monomial, known: Iterable[Monomial]) -> None:
        """`row * pitch - M * pitch` has the sign of `row - M`, however the question comes to know that."""
        cofactor = {x: polynomial[m] for x in known if (m := _ordered(*x, *multiplier)) in polynomial}
        if len(cofactor) > 1:
            common = math.gcd(*cofactor.values())
            cofactor = {x: coefficient // common for x, coefficient in cofactor.items()}
            self._multiply(cofactor | {(): polynomial.get(multiplier, 0) // common}, multiplier)

    def _envelope(self, x: Monomial, y: Monomial) -> None:
        """McCormick's: each factor's distance from each of its bounds is not negative, nor is their product."""
        gaps = [({m: 1, (): -_range(m)[0]}, {m: -1, (): _range(m)[1]}) for m in (x, y)]
        self._facts += [f"(>= {self._text(_times(a, b))} 0)" for a, b in itertools.product(*gaps)]

    def _multiply(self, polynomial: Polynomial, multiplier: Monomial) -> None:
        """An integer is zero, at least 1 or at most -1, and its product with y is 0, at least y or at most -y."""
        p, y = self._text(polynomial), self._variable(multiplier)
        product = self._text(_times(polynomial, {multiplier: 1}))
        lemma = (
            f"(and (=> (>= {p} 0) (>= {product} 0)) (=> (<= {p} 0) (<= {product} 0)) "
            f"(=> (> {p} 0) (>= {product} {y})) (=> (< {p} 0) (<= {product} (- {y}))))"
        )
        self._facts.append(lemma if _range(multiplier)[0] >= 0 else f"(=> (>= {y} 0) {lemma})")
