"""The answer to a claim."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from .terms.evaluation import Point
from .terms.terms import Term

if TYPE_CHECKING:
    from lanewise.ptx.launches.launch import Launch
    from lanewise.specs.layouts.layout import Layout


Verdict = Literal["proved", "refuted", "unknown"]


class LayoutCase(NamedTuple):
    """A refuted claim about a layout, with the counterexample's numbers in place of the unknowns."""

    layout: Layout
    shape: tuple[int, ...]
    size: int | None = None  # that it had to stay within, or to cover
    other: Layout | None = None  # that it had to equal


@dataclass(frozen=True, repr=False)
class Proof:
    """A claim and its verdict. It is true only if proved, so `assert proof, proof` does the right thing."""

    claim: str
    verdict: Verdict
    detail: str = ""  # the counterexample in words, or why the answer is unknown
    counterexample: Mapping[str, object] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    parts: tuple[Proof, ...] = ()
    notes: tuple[str, ...] = ()
    launch: Launch | None = None  # for a refuted kernel, a launch that shows the fault in the simulator
    case: object = field(default=None, compare=False)  # the LayoutCase or CopyCase that a picture of it is drawn from

    def __bool__(self) -> bool:
        return self.verdict == "proved"

    def __repr__(self) -> str:
        lines = [self.detail] if self.detail else []
        lines += [f"assuming {assumption}" for assumption in self.assumptions]
        lines += [*map(repr, self.parts), *(f"note: {note}" for note in self.notes)]
        return "\n".join([f"{self.verdict}: {self.claim}", *(textwrap.indent(line, "  ") for line in lines)])


def conjunction(claim: str, parts: Iterable[Proof], assumptions: Sequence[str] = ()) -> Proof:
    """Proved if every part is; otherwise a refutation outweighs an unknown."""
    parts = tuple(parts)
    refuted = next((part for part in parts if part.verdict == "refuted"), None)
    if refuted is not None:
        return Proof(claim, "refuted", "", refuted.counterexample, tuple(assumptions), parts, launch=refuted.launch)
    return Proof(claim, "proved" if all(parts) else "unknown", assumptions=tuple(assumptions), parts=parts)


def named(point: Point, shown: Iterable[Term]) -> dict[str, int]:
    """Some of a point's unknowns as the user knows them."""
    return {term.operands[0]: point[term] * term.operands[1] for term in shown if term in point}


def given(values: Mapping[str, object]) -> str:
    """The opening of a counterexample, such as "with k = 2, pitch = 40: "."""
    return f"with {', '.join(f'{name} = {value}' for name, value in values.items())}: " if values else ""
