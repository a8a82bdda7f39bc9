"""Says what is wrong with one output element: its terms, how the wrong one got there, and inputs that show it."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.kernel import Kernel
from lanewise.sim.engine.faults import Thread

from . import nodes as n
from .graph import Graph
from .running import plan_of
from .sides import Side, input_name
from .terms import Discrepancy, Expander, Monomial, Multiplication, Polynomial, TooManyTerms
from .trails import Hop, TrailFinder
from .witness import Witness

_MOST_INPUTS = 6  # that are listed
_MOST_HOPS = 8
_MOST_TERMS = 64


class Suspect(NamedTuple):
    """A factor of a multiplication: where it is used, what it is, and what it should be if that is known."""

    ways: list[tuple[Multiplication, int]]  # by which it may be found, best first: where it goes in, and as what
    held: str
    right: str


class Refutation:
    """`twin` is another element whose wanted value this one has."""

    def __init__(
        self, graph: Graph, sides: Sequence[Side], place: int, twin: int | None, arch: str, cleared: Container[int] = ()
    ) -> None:
        """`cleared` are the nodes that go into some element which is right."""
        self.cleared = cleared
        self.graph, self.sides, self.place, self.twin, self.arch = graph, sides, place, twin, arch
        self.got, self.wanted = (int(side.nodes[place]) for side in sides)
        self.expander = Expander(graph, lambda node: input_name(sides, node))
        self.discrepancy: Discrepancy | None = None
        self.is_expanded = min(self.got, self.wanted) >= 0
        try:
            self.discrepancy = self.expander.compare(self.got, self.wanted) if self.is_expanded else None
        except (TooManyTerms, RecursionError):
            self.is_expanded = False
        self.foreign, self.missing = self._pair(self.discrepancy) if self.discrepancy else (None, None)
        self.facts: dict[str, Any] = {}

    def _pair(self, found: Discrepancy) -> tuple[Monomial | None, Monomial | None]:
        """A foreign term, with a factor that has no business here if there is one, and the term that it displaced."""
        expected = self.expander.factors(found.wanted)
        foreign = min(found.foreign, key=expected.issuperset, default=None)
        factors = set(foreign or ())
        suspects = {x for x in factors if x < self.expander.first and self.expander.source(x) not in self.cleared}
        return foreign, max(
            found.missing, key=lambda term: (len(factors & set(term)), len(suspects - set(term))), default=None
        )

    @property
    def is_slight(self) -> bool:
        """Whether the difference is in a weight's last digits."""
        found, term = self.discrepancy, self.missing if self.foreign is None else self.foreign
        if found is None or term is None:
            return False
        return math.isclose(found.got.terms.get(term, 0), found.wanted.terms.get(term, 0), rel_tol=1e-2)

    def supports(self) -> list[Monomial]:
        """Sets of inputs that may show the difference by themselves."""
        inside = (
            self.expander.factors(Polynomial({term: 1})) for term in (self.missing, self.foreign) if term is not None
        )
        found = (
            tuple(self.expander.source(factor) for factor in factors if factor < self.expander.first)
            for factors in inside
        )
        return [support for support in found if len(support) <= _MOST_INPUTS]

    def terms(self) -> Iterator[str]:
        found, name = self.discrepancy, self.sides[0].name(self.place)
        if self._is_untouched():
            yield f"{name} is left as it was"
        elif self.twin is not None:
            yield f"{name} has what belongs in {self.sides[0].name(self.twin)}"
        if found is None:
            if self.is_expanded:
                yield f"{name} has the right terms, but a maximum that an exponential subtracts does not cancel"
            return
        subject = f"in {name}, {found.inside}" if found.inside else name
        for key, verb, term, listed, owner in (
            ("missing", "lacks the term", self.missing, found.missing, found.wanted),
            ("foreign", "has the foreign term", self.foreign, found.foreign, found.got),
        ):
            shown = [] if term is None else [term, *(other for other in listed[:_MOST_TERMS] if other != term)]
            self.facts[key] = texts = tuple(self.expander.text(x, owner.terms[x]) for x in shown[:_MOST_TERMS])
            if term is None or (key == "foreign" and term == self.missing):
                continue
            x, y = (side.terms.get(term) for side in (found.got, found.wanted))
            said = f"has {self.expander.text(term)} with the weight {x:.12g}, not {y:.12g}" if x and y else ""
            yield f"{subject} {said or f'{verb} {texts[0]}'}" + f", and {len(listed) - 1:,} more" * (len(listed) > 1)

    def _is_untouched(self) -> bool:
        inputs, is_input = self.sides[0].inputs, self.got > 0 and self.graph.kind(self.got) == n.INPUT
        return bool(inputs and is_input and inputs.locate(self.got) == self.sides[0].element(self.place))

    def _suspects(self) -> list[Suspect]:
        """The factors that the foreign term has in place of the missing one's, or else a 0 that took a term away."""
        found, expander, missing = self.discrepancy, self.expander, self.missing or ()
        if found is None:
            return []
        if self.foreign is None:
            zeroed = [(found.got.zeroed[x], [y for y in missing if y != x]) for x in missing if x in found.got.zeroed]
            return [Suspect([(site, n.ZERO)], "0", self._one_of(rest)) for site, rest in zeroed[:1]]
        wrong = [x for x in self.foreign if x not in missing and x < expander.first]
        right = self._one_of([x for x in missing if x not in self.foreign and x < expander.first]) * (len(wrong) == 1)
        suspects = []
        for x in wrong[:2]:
            if path := expander.path(found.got, self.foreign, x):
                # A tensor core decodes and scales its operands itself, so its registers have only the input.
                sums = [(site, expander.source(x)) for site, _ in path if self.graph.kind(site.node) == n.DOT]
                suspects.append(Suspect([path[-1], *sums[-1:]], expander.text((x,)), right))
        return suspects

    def _one_of(self, factors: list[int]) -> str:
        return self.expander.text((factors[0],)) if len(factors) == 1 else ""

    def trails(self) -> Iterator[str]:
        side, suspects = self.sides[0], self._suspects()
        is_misplaced = self.got > 0 and (self.twin is not None or self.graph.kind(self.got) == n.INPUT)
        if not (side.inputs and side.followed and (suspects or is_misplaced)) or self._is_untouched():
            return
        ways = [way for suspect in suspects for way in suspect.ways]
        finder = TrailFinder(self.graph, side.inputs, ways, [self.got] * bool(is_misplaced))
        plan, kernel = plan_of(side.followed, self.arch), side.followed.kernel
        plan.run(plan.machine(finder))
        self.graph.work_for(None)
        uses = [(x, use) for x in suspects if (use := next(filter(None, map(finder.uses.get, x.ways)), None))]
        name, index = side.element(self.place)
        number, places = side.inputs.places(name)
        stored = finder.hop_of(finder.allocations[number].read(places[index])) if is_misplaced else None
        for suspect, use in uses:
            first = use.hop or use
            self._blame(first.instruction.line, first.thread)
            said = f"{use.operand} has {suspect.held}" + f" where {suspect.right} should be" * bool(suspect.right)
            yield "either " * bool(stored and use is uses[0][1]) + said
            yield f"  at {kernel.describe(use.instruction)}\n  in {use.thread}"
            yield from self._trail(kernel, f"{suspect.held} came by", use.hop)
        if stored:
            self._blame(stored.instruction.line, stored.thread)
            yield from self._trail(kernel, "or the result goes astray, by" if uses else "it came by", stored)

    def _blame(self, line: int, thread: Thread) -> None:
        if "ptx_line" not in self.facts:
            self.facts |= {"ptx_line": line, "cta": thread.cta, "warp": thread.warp, "lane": thread.lane}

    def _trail(self, kernel: Kernel, opening: str, last: Hop | None) -> Iterator[str]:
        hops = last.trail() if last else []
        if hops:
            yield opening + f" {len(hops)} steps, of which the last are" * (len(hops) > _MOST_HOPS)
        for hop in hops[-_MOST_HOPS:]:
            yield textwrap.indent(f"{kernel.describe(hop.instruction)}\n  to {hop.place}, in {hop.thread}", "  ")

    def inputs(self, witness: Witness, rest: Array) -> str:
        name, (x, y) = self.sides[0].name(self.place), witness.results
        given, setting = np.flatnonzero(witness.values != rest), "on the inputs of the proof's launch"
        if len(given) <= _MOST_INPUTS:
            listed = [f"{input_name(self.sides, node)} = {witness.values[node]:.10g}" for node in given.tolist()]
            every = "every other" if listed else "every"
            listed += [f"{every} scale 2^0"] * bool(rest.any())
            setting = f"with {', '.join(listed)} and every other input 0" if listed else "with every input 0"
        other = "the claim" if self.sides[1].inputs is None else "the other kernel"
        return f"{setting}, the simulator gives {name} = {x:.10g}, and {other} {y:.10g}"
