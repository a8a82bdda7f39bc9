"""Multiplies out two nodes that differ, to name the terms that one has and the other lacks.

This only explains a refutation. Coefficients are doubles, and the maxima that a softmax subtracts are taken to cancel.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from . import nodes as n
from .graph import Graph

MAX_WORK = 600_000  # products of terms
_NAMES = {n.RECIPROCAL: "1/", n.MAX: "max", n.EXP2: "exp2", n.LOG2: "log2", n.SQRT: "sqrt", n.TANH: "tanh"}
_NAMES |= {n.SIN: "sin", n.COS: "cos", n.FLOOR: "floor", n.POSITIVE: "is_positive", n.BIT: "bit", n.DECODED: "decoded"}

Monomial = tuple[int, ...]  # its factors in order: leaves, and numbers from the end of the graph on for functions


class Multiplication(NamedTuple):
    """An FMA, or product number `k` of a DOT."""

    node: int
    k: int
    factors: tuple[int, int]


@dataclass
class Polynomial:
    terms: dict[Monomial, float] = field(default_factory=dict)
    sites: dict[Monomial, tuple[Multiplication, Monomial, Monomial]] = field(default_factory=dict)  # and its halves
    zeroed: dict[int, Multiplication] = field(default_factory=dict)  # by the factor that was multiplied by 0


class Application(NamedTuple):
    kind: int
    parameter: int
    argument: Polynomial  # of a maximum, the sum of its operands


@dataclass(frozen=True)
class Discrepancy:
    """What `got` has and `wanted` has not, and the reverse. A term whose weight differs counts where it is larger."""

    inside: str  # such as "a divisor", unless these are the two nodes themselves
    got: Polynomial
    wanted: Polynomial
    foreign: list[Monomial]
    missing: list[Monomial]


class TooManyTerms(Exception):
    pass


class Expander:
    def __init__(self, graph: Graph, name: Callable[[int], str]) -> None:
        self.graph, self.name, self.first = graph, name, len(graph)
        self.applications: list[Application] = []
        self._numbers: dict[object, int] = {}
        self._known: dict[int, Polynomial] = {}
        self._leaves: dict[int, tuple[str, int]] = {}  # that are not inputs: a text with a gap for one, and that one
        self._work = 0

    def source(self, leaf: int) -> int:
        """The input that it stands for."""
        return self._leaves.get(leaf, ("", leaf))[1]

    def _leaf(self, node: int) -> tuple[str, int] | None:
        """What is shown as an input is: a float whose code is part of one, or the magnitude of either."""
        graph, (a, b, _) = self.graph, self.graph.arrays.operands[node].tolist()
        if graph.arrays.kinds[node] == n.MAX:
            if graph.kind(b) != n.FMA or graph.parts(b) != [n.MINUS_ONE, a, n.ZERO]:
                return None
            inner = ("{}", a) if graph.kind(a) == n.INPUT else self._leaf(a)
            return inner and (f"abs({inner[0]})", inner[1])
        for element, fields in graph.fields.items():
            if node in fields:
                whole, lowest = fields[node]
                has_more = not graph.within(whole, 0, 2.0 ** (lowest + element.bits) - 1)
                shift, mask = f" >> {lowest}" * (lowest > 0), f" & {2**element.bits - 1}" * has_more
                return f"{element}({{}}{shift}{mask})", whole
        return None

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise TooManyTerms

    def expand(self, node: int) -> Polynomial:
        if node not in self._known:
            self._known[node] = self._expand(node)
        return self._known[node]

    def _expand(self, node: int) -> Polynomial:
        arrays = self.graph.arrays
        kind, (a, b, c) = int(arrays.kinds[node]), arrays.operands[node].tolist()
        if kind == n.INPUT:
            return Polynomial({(node,): 1.0})
        if kind == n.CONSTANT:
            return Polynomial({(): self.graph.value(node).item()} if node != n.ZERO else {})
        if kind in (n.DOT, n.FMA):
            return self._sum(node)
        if leaf := self._leaf(node):
            self._leaves[node] = leaf
            return Polynomial({(node,): 1.0})
        if kind == n.EITHER:
            return self.expand(a)
        if kind == n.SELECT:
            found = Polynomial(defaultdict(float, self.expand(a).terms))
            for weight, side in ((1, b), (-1, a)):
                self._add_product(found, weight, Multiplication(node, 0, (c, side)))
            return _without_zeros(found)
        if kind == n.EXP2 and arrays.flags[a] & n.SHIFTED:
            return Polynomial({(): 1.0})
        argument = self._operands_of_maximum(node) if kind == n.MAX else self.expand(a)
        if argument.terms.keys() <= {()} and kind in (n.RECIPROCAL, n.EXP2):
            x = argument.terms.get((), 0.0)
            return Polynomial({(): 2.0 ** min(x, 1000) if kind == n.EXP2 else 1 / (x or math.nan)})
        return Polynomial({(self._apply(kind, b if kind in (n.BIT, n.DECODED) else 0, argument),): 1.0})

    def _apply(self, kind: int, parameter: int, argument: Polynomial) -> int:
        key = kind, parameter, frozenset((term, f"{weight:.11g}") for term, weight in argument.terms.items())
        if key not in self._numbers:
            self._numbers[key] = self.first + len(self.applications)
            self.applications.append(Application(kind, parameter, argument))
        return self._numbers[key]

    def _operands_of_maximum(self, node: int) -> Polynomial:
        reached, found = [node], Polynomial()
        seen = set(reached)
        for top in reached:
            self._spend(1)
            if self.graph.arrays.kinds[top] == n.MAX:
                fresh = set(self.graph.arrays.operands[top, :2].tolist()) - seen
                reached += fresh
                seen |= fresh
            elif list((operand := self.expand(top)).terms.values()) == [1] or operand.terms.keys() == {()}:
                found.terms |= operand.terms
            else:
                found.terms[(self._apply(n.FMA, 0, operand),)] = 1.0
        return found

    def _sum(self, root: int) -> Polynomial:
        """Each partial sum is visited once, with all the weight that it has in the root."""
        arrays, found = self.graph.arrays, Polynomial(defaultdict(float))
        weights, waiting = {root: 1.0}, [-root]

        def add(weight: float, site: Multiplication) -> None:
            x, y = sorted(site.factors, key=lambda factor: arrays.kinds[factor] != n.CONSTANT)
            if x == n.ZERO:
                found.zeroed[y] = site
            elif arrays.kinds[x] == n.CONSTANT and arrays.kinds[y] in (n.DOT, n.FMA):
                if y not in weights:
                    heapq.heappush(waiting, -y)
                weights[y] = weights.get(y, 0.0) + weight * self.expand(x).terms[()]
            else:
                self._add_product(found, weight, site)

        while waiting:
            node = -heapq.heappop(waiting)
            (a, b, c), weight = arrays.operands[node].tolist(), weights.pop(node)
            is_dot = arrays.kinds[node] == n.DOT
            pairs = zip(self.graph.row(a).tolist(), self.graph.row(b).tolist(), strict=True) if is_dot else [(a, b)]
            for k, pair in enumerate(pairs):
                add(weight, Multiplication(node, k, pair))
            if c != n.ZERO:
                add(weight, Multiplication(node, -1, (n.ONE, c)))
        return _without_zeros(found)

    def _add_product(self, total: Polynomial, weight: float, site: Multiplication) -> None:
        left, right = map(self.expand, site.factors)
        self._spend(1 + len(left.terms) * len(right.terms))
        total.zeroed |= left.zeroed | right.zeroed
        for x, first in left.terms.items():
            for y, second in right.terms.items():
                term = tuple(sorted(x + y))
                total.terms[term] += weight * first * second
                total.sites[term] = site, x, y

    def compare(self, got: int, wanted: int) -> Discrepancy | None:
        """The innermost difference: in a function's argument if both have that function, of nearly the same terms."""
        theirs = self.expand(wanted)
        known = len(self.applications)
        ours = self.expand(got)
        whole, used = _discrepancy("", ours, theirs), self.factors(ours)
        if whole is None or any(max(term, default=0) < self.first for term in (*whole.foreign, *whole.missing)):
            return whole
        unused = [self.applications[i] for i in range(known) if self.first + i not in used]
        for own in (self.applications[i] for i in range(known, len(self.applications)) if self.first + i in used):
            alike = [other.argument for other in unused if other[:2] == own[:2]]
            self._spend(len(alike))
            nearest = max(alike, key=lambda other: len(other.terms.keys() & own.argument.terms.keys()), default=None)
            if nearest and nearest.terms.keys() & own.argument.terms.keys():
                inside = "a divisor" if own.kind == n.RECIPROCAL else f"an argument of {_NAMES.get(own.kind, 'max')}"
                return _discrepancy(inside, own.argument, nearest)
        return whole

    def path(self, polynomial: Polynomial, term: Monomial, factor: int) -> list[tuple[Multiplication, int]]:
        """The products and sums that one factor of a term goes into, last first, and the node that it is in each."""
        found = []
        while term in polynomial.sites:
            site, *halves = polynomial.sites[term]
            side = int(factor not in halves[0])
            found.append((site, site.factors[side]))
            polynomial, term = self.expand(site.factors[side]), halves[side]
        return found

    def factors(self, polynomial: Polynomial) -> set[int]:
        """Those inside functions too."""
        found = {factor for term in polynomial.terms for factor in term}
        for number in range(len(self.applications) - 1, -1, -1):
            if self.first + number in found:
                found.update(factor for term in self.applications[number].argument.terms for factor in term)
        return found

    def text(self, term: Monomial, weight: float = 1.0, depth: int = 0) -> str:
        parts = [self._factor(x, depth) + f"**{count}" * (count > 1) for x, count in Counter(term).items()]
        return " * ".join([f"{weight:.9g}"] * (weight != 1 or not parts) + parts).replace(" * 1/", " / ")

    def _factor(self, factor: int, depth: int) -> str:
        if factor < self.first:
            return self._leaves.get(factor, ("{}",))[0].format(self.name(self.source(factor)))
        kind, parameter, argument = self.applications[factor - self.first]
        terms = sorted(argument.terms.items())
        shown = [self.text(*term, depth + 1) for term in terms[: 1 if depth < 2 else 0]] + ["..."] * (
            len(terms) > 1 or depth > 1
        )
        inner = (", " if kind == n.MAX else " + ").join(shown) or "0"
        return f"{_NAMES.get(kind, '')}({inner}{f', {parameter}' * (kind == n.BIT)})"


def _without_zeros(found: Polynomial) -> Polynomial:
    least = 1e-13 * max(map(abs, found.terms.values()), default=0)
    return Polynomial({term: x for term, x in found.terms.items() if abs(x) > least}, found.sites, found.zeroed)


def _discrepancy(inside: str, got: Polynomial, wanted: Polynomial) -> Discrepancy | None:
    def surplus(one: Polynomial, other: Polynomial) -> list[Monomial]:
        pairs = ((term, x, other.terms.get(term, 0)) for term, x in one.terms.items())
        found = [term for term, x, y in pairs if abs(x) >= abs(y) and not math.isclose(x, y, rel_tol=1e-11)]
        return sorted(found, key=lambda term: (term in other.terms, term))

    foreign, missing = surplus(got, wanted), surplus(wanted, got)
    return Discrepancy(inside, got, wanted, foreign, missing) if foreign or missing else None
