"""What one thread's terms say about another thread of its CTA."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from lanewise.verify.terms.evaluation import substitute
from lanewise.verify.terms.solver import find
from lanewise.verify.terms.terms import Term, Value, all_of, negate, unknown, unknowns

from .induction import LEMMA_SECONDS
from .symbolic_launch import SymbolicLaunch


def other(term: Term) -> Term:
    """The same unknown in the other thread."""
    return unknown(f"{term}'", term.low, term.high)


class Convergence:
    """Two threads share the parameters, and the iteration of a loop that they run in step. Loaded data is their own."""

    def __init__(self, world: SymbolicLaunch, reasons: dict[Term, str]) -> None:
        self.world, self.reasons = world, reasons
        self.in_step: set[Term] = set()

    def seen_by(self, ids: Mapping[Term, Value], values: Sequence[Value], shared: Collection[Term] = ()) -> list[Value]:
        """The values in the thread with these ids."""
        own = [t for t in unknowns(*values) if t in self.reasons and t not in self.in_step and t not in shared]
        self.reasons |= {other(term): self.reasons[term] for term in own}
        return substitute(values, {**{term: other(term) for term in own}, **ids})

    def includes(self, together: Value, lane: Value, shared: Collection[Term] = ()) -> bool:
        """Whether that lane of the warp, if it exists, is sure to be with this one."""
        here = self.world.condition
        there, exists = self.seen_by({self.world.lane: lane}, [together, here], shared)
        return find(all_of(here, exists, together, negate(there)), LEMMA_SECONDS) is None

    def is_whole(self, together: Value, shared: Collection[Term] = ()) -> bool:
        return self.includes(together, other(self.world.lane), shared)
