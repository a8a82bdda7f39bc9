"""Says what is wrong with one output element: its terms, how the wrong one got there, and inputs that show it."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lanewise.ptx.kernel import Kernel
from lanewise.sim.engine.faults import Thread

from . import nodes as n
from .graph import Graph
from .running import plan_of
from .sides import Side, input_name
from .terms import Discrepancy, Expander, Monomial, Multiplication, TooManyTerms
from .trails import Hop, TrailFinder
from .witness import Witness

_MOST_INPUTS = 6  # that are listed
_MOST_HOPS = 8


class Refutation:
    """`twin` is another element whose wanted value this one has."""

    def __init__(self, graph: Graph, sides: Sequence[Side], place: int, twin: int | None, arch: str) -> None:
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
        """A foreign term, with an element that has no business here if there is one, and the term that it displaced."""
        expected = self.expander.factors(found.wanted)
        foreign = min(found.foreign, key=lambda term: (term in found.missing, expected.issuperset(term)), default=None)
        missing = max(
            found.missing, key=lambda term: (term == foreign, len(set(term) & set(foreign or ()))), default=None
        )
        return foreign, missing

    def supports(self) -> list[Monomial]:
        """Sets of inputs that may show the difference by themselves."""
        terms = [term for term in (self.missing, self.foreign) if term is not None]
        return [term for term in terms if all(factor < self.expander.first for factor in term)]

    def terms(self) -> Iterator[str]:
        found, name = self.discrepancy, self.sides[0].name(self.place)
        if self._is_untouched():
            yield f"{name} is left as it was"
        elif self.twin is not None:
            yield f"{name} has what belongs in {self.sides[0].name(self.twin)}"
        if found is None:
            if self.is_expanded:
                yield f"{name} has the right terms, but a maximum that is subtracted in an exponential does not cancel"
            return
        subject = (
            f"in {name}, {'the argument of ' * ('divisor' not in found.inside)}{found.inside}" if found.inside else name
        )
        if self.foreign is not None and self.foreign == self.missing:
            x, y = found.got.terms[self.foreign], found.wanted.terms[self.foreign]
            yield f"{subject} has {self.expander.text(self.foreign)} with the weight {x:.12g}, not {y:.12g}"
        for verb, term, listed, owner in (
            ("lacks the term", self.missing, found.missing, found.wanted),
            ("has the foreign term", self.foreign, found.foreign, found.got),
        ):
            key, texts = "missing" if owner is found.wanted else "foreign", []
            if term is not None:
                texts = [self.expander.text(x, owner.terms[x]) for x in (term, *(x for x in listed[:64] if x != term))]
                if self.foreign != self.missing:
                    yield f"{subject} {verb} {texts[0]}" + f", and {len(listed) - 1:,} more" * (len(listed) > 1)
            self.facts[key] = tuple(texts)

    def _is_untouched(self) -> bool:
        inputs, (name, index) = self.sides[0].inputs, self.sides[0].element(self.place)
        is_input = self.got > 0 and self.graph.kind(self.got) == n.INPUT
        return bool(inputs and is_input and inputs.locate(self.got) == (name, index))

    def _site(self) -> Multiplication | None:
        found = self.discrepancy
        if found and self.foreign is not None:
            return found.got.sites.get(self.foreign)
        return next((found.got.zeroed[x] for x in self.missing or () if x in found.got.zeroed), None) if found else None

    def trails(self) -> Iterator[str]:
        side, site = self.sides[0], self._site()
        is_misplaced = self.twin is not None or self.graph.kind(self.got) == n.INPUT
        if not (side.inputs and side.followed) or self.got < 0 or self._is_untouched() or not (site or is_misplaced):
            return
        suspects = [x for x in site.factors if self._is_suspect(x)] if site else []
        finder = TrailFinder(self.graph, side.inputs, [*suspects, *[self.got] * bool(is_misplaced)], site)
        plan, kernel = plan_of(side.followed, self.arch), side.followed.kernel
        plan.run(plan.machine(finder))
        self.graph.work_for(None)
        for factor in (x for x in suspects if x in finder.uses):
            use, held, right = finder.uses[factor], self._value(factor), self._displaced(factor)
            yield f"{use.operand} has {held}" + f" where {right} should be" * bool(right)
            yield f"  at {kernel.describe(use.instruction)}\n  in {use.thread}"
            first = use.hop or use
            self._blame(first.instruction.line, first.thread)
            yield from self._trail(kernel, held, use.hop)
        if site and not finder.uses and (maker := self.graph.maker(site.node)):
            yield f"that term is made at {kernel.describe(maker[1].instruction)}"
        if is_misplaced:
            name, index = side.element(self.place)
            number, places = side.inputs.places(name)
            if hop := finder.hop_of(finder.allocations[number].read(places[index])):
                self._blame(hop.instruction.line, hop.thread)
                yield from self._trail(kernel, self._value(self.got), hop)

    def _is_suspect(self, factor: int) -> bool:
        """Whether a factor of the multiplication is not one that the missing term has."""
        if self.foreign is None:
            return factor == n.ZERO
        own = self.expander.factors(self.expander.expand(factor)) & set(self.foreign)
        return not own <= set(self.missing or ())

    def _value(self, node: int) -> str:
        terms = self.expander.expand(node).terms if self.is_expanded else {}
        if len(terms) == 1:
            return self.expander.text(*next(iter(terms.items())))
        return "0" if node == n.ZERO else "that value"

    def _displaced(self, factor: int) -> str:
        site, missing = self._site(), self.missing or ()
        kept = {
            x
            for other in (site.factors if site else ())
            if other != factor
            for x in self.expander.factors(self.expander.expand(other))
        }
        right = tuple(x for x in missing if x not in kept and x not in (self.foreign or ()))
        return self.expander.text(right) if len(right) == 1 else ""

    def _blame(self, line: int, thread: Thread) -> None:
        if "ptx_line" not in self.facts:
            self.facts |= {"ptx_line": line, "cta": thread.cta, "warp": thread.warp, "lane": thread.lane}

    def _trail(self, kernel: Kernel, value: str, last: Hop | None) -> Iterator[str]:
        hops = last.trail() if last else []
        if hops:
            yield f"{value} came by" + f" {len(hops)} steps, of which the last are" * (len(hops) > _MOST_HOPS)
        for hop in hops[-_MOST_HOPS:]:
            yield textwrap.indent(f"{kernel.describe(hop.instruction)}\n  to {hop.place}, in {hop.thread}", "  ")

    def inputs(self, witness: Witness) -> str:
        name, (x, y) = self.sides[0].name(self.place), witness.results
        given, setting = np.flatnonzero(witness.values), "on the inputs of the proof's launch"
        if len(given) <= _MOST_INPUTS:
            listed = [f"{input_name(self.sides, node)} = {witness.values[node]:.10g}" for node in given.tolist()]
            setting = f"with {', '.join(listed)} and every other input 0" if listed else "with every input 0"
        other = "the claim" if self.sides[1].inputs is None else "the other kernel"
        return f"{setting}, the simulator gives {name} = {x:.10g}, and {other} {y:.10g}"
