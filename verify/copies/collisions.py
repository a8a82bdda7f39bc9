"""Whether two elements of one end of a copy share their place in memory."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.verify.layouts.prover import overlapping, same, unknown_digits
from lanewise.verify.terms.evaluation import Point
from lanewise.verify.terms.solver import Undecided, find, find_smallest
from lanewise.verify.terms.terms import Term, Value, all_of, equal, negate

from .claim import CopyEnd


def find_collision(region: CopyEnd, assumed: Value, order: Sequence[Term], timeout: float) -> Point | Undecided | None:
    """Values of the unknowns at which two elements of a region in memory share an offset."""
    if region.bounded and region.extents == region.shape:
        return find_smallest(all_of(assumed, overlapping(region.layout)), order, timeout)
    if region.bounded and find(all_of(assumed, overlapping(region.layout)), timeout) is None:
        return None
    first, second = unknown_digits("first", region.extents), unknown_digits("second", region.extents)
    collide = equal(region.place(first)["m"], region.place(second)["m"])
    return find_smallest(all_of(assumed, collide, negate(same(first, second))), order, timeout)
