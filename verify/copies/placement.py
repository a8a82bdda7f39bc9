"""Whether hardware that walks a box of memory by itself, as TMA and wgmma do, finds each element where a layout has it.

Extents of 1 are left out throughout, since the two ends of a copy may differ in those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.specs.layouts.swizzle import Swizzle
from lanewise.verify.errors import Unfollowable
from lanewise.verify.proof import Proof, given, named
from lanewise.verify.terms.evaluation import Point, evaluate
from lanewise.verify.terms.lookup import lookup
from lanewise.verify.terms.terms import Value, any_of, equal, negate, unknown

from .claim import CopyClaim, CopyEnd
from .deliveries import Counterexample, elements_at
from .prove import counterexample

Corner = tuple[int, ...]


def elements_in(region: CopyEnd, corner: Corner, extents: Sequence[int]) -> np.ndarray:
    """The numbers of a box's elements."""
    box = tuple(slice(start, start + extent) for start, extent in zip(corner, extents, strict=True))
    return np.arange(region.size).reshape(region.long_extents)[box]


def any_place_in(extents: Sequence[int]) -> list[Value]:
    return [unknown(f"place {axis}", 0, extent - 1) if extent > 1 else 0 for axis, extent in enumerate(extents)]


def address_of(claim: CopyClaim, region: CopyEnd, corner: Corner, place: Sequence[Any] = ()) -> Value:
    """Where the layout has the element at `place` in a box."""
    coordinates = region.with_unit_extents([a + b for a, b in zip(corner, place, strict=True)] if place else corner)
    return claim.base(region) + region.place(coordinates)["m"] * region.element.size


@dataclass(frozen=True, eq=False)
class Walk:
    """What one instruction does at one end: for the element at `corner` + i, it goes to swizzle(start + pattern[i])."""

    corner: Corner
    start: Value
    pattern: np.ndarray
    swizzle: Swizzle

    def address(self, place: Sequence[Value]) -> Value:
        lines = [np.moveaxis(self.pattern, axis, 0).reshape(n, -1)[:, 0] for axis, n in enumerate(self.pattern.shape)]
        if not np.array_equal(sum(np.ix_(*lines)), self.pattern):
            raise Unfollowable("the hardware's pattern is not a sum over the dimensions")
        return self.swizzle(sum(map(lookup, lines, place), self.start))


def check_walks(claim: CopyClaim, region: CopyEnd, walks: Sequence[Walk], who: str, bits: int, timeout: float) -> None:
    """Raises a Counterexample unless every walk is right in its low `bits`, for every value of the unknowns."""

    def look(point: Point) -> None:
        for walk in walks:
            actual = walk.swizzle(evaluate(walk.start, point) % (1 << bits) + walk.pattern)
            compare(claim, region, elements_in(region, walk.corner, walk.pattern.shape), actual, who, bits, point)

    def wrong(walk: Walk) -> Value:
        place = any_place_in(walk.pattern.shape)
        return differ(walk.address(place), address_of(claim, region, walk.corner, place), bits)

    look(claim.sample)
    refute(claim, any_of(*map(wrong, walks)), look, timeout)


def differ(a: Value, b: Value, bits: int) -> Value:
    return negate(equal((a - b) % (1 << bits), 0))


def refute(claim: CopyClaim, wrong: Value, look: Callable[[Point], None], timeout: float) -> None:
    """If `wrong` can hold, `look` has to raise the Counterexample at that point."""
    if (point := counterexample(claim, wrong, timeout)) is not None:
        look(point)
        raise Unfollowable("z3's counterexample shows no fault when the code is evaluated")


def compare(
    claim: CopyClaim, region: CopyEnd, elements: np.ndarray, actual: np.ndarray, who: str, bits: int, point: Point
) -> None:
    """Raises a Counterexample unless `actual` has the addresses of these elements."""
    size, base = region.element.size, evaluate(claim.base(region), point)
    elements, mask = elements.ravel(), (1 << min(bits, 62)) - 1
    declared, reached = region.offsets(point)[elements] * size, actual.ravel() - (base & mask)
    wrong = (reached - declared) & mask != 0
    if not wrong.any():
        return
    first = int(np.argmax(wrong))
    byte = int(reached[first])
    (met,) = elements_at(region, point, np.array([byte // size]))
    there = f"which is {region.describe(met, point)}" if met >= 0 and byte % size == 0 else "outside the region"
    raise Counterexample(
        f"{f'if {region.name} starts at address {base}: ' * bool(base)}for {region.describe(elements[first], point)}, "
        f"at byte {declared[first]}, {who} byte {byte}, {there}; {np.count_nonzero(~wrong)} of {wrong.size} are right",
        point,
        byte=byte,
    )


def check_multiple(claim: CopyClaim, value: Value, of: int, what: str, timeout: float) -> None:
    if (point := counterexample(claim, negate(equal(value % of, 0)), timeout)) is not None:
        raise Counterexample(f"{what} is {evaluate(value, point)}, and has to be a multiple of {of}", point)


def verdict(claim: CopyClaim, statement: str, assumptions: Sequence[str], check: Callable[[], None]) -> Proof:
    try:
        check()
    except Counterexample as fault:
        values = named(fault.point, claim.parameters)
        return Proof(statement, "refuted", given(values) + str(fault), values | fault.values, tuple(assumptions))
    except Unfollowable as reason:
        return Proof(statement, "unknown", str(reason), assumptions=tuple(assumptions))
    return Proof(statement, "proved", assumptions=tuple(assumptions))
