"""Proofs about one layout, or two: one-to-one, in bounds, covering, equal."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.layouts.layout import AXES, MAX_TABLE, Layout, flatten, unflatten
from lanewise.verify.proof import LayoutCase, Proof, given, named
from lanewise.verify.terms.assumptions import Assumptions
from lanewise.verify.terms.evaluation import Point, evaluate, evaluate_all, smallest
from lanewise.verify.terms.solver import Undecided, find_smallest
from lanewise.verify.terms.terms import Term, Value, all_of, any_of, equal, less, negate, unknown

MAX_COPIES = 1024  # that z3 is asked to compare


def _holder(place: dict[str, Any]) -> tuple[Value, Value]:
    return Layout.thread_of(place), place["m"]


def same(first: Sequence[Value], second: Sequence[Value]) -> Value:
    return all_of(*(equal(a, b) for a, b in zip(first, second, strict=True)))


def unknown_digits(name: str, extents: Sequence[int]) -> list[Term]:
    return [unknown(f"{name} {i}", 0, extent - 1) for i, extent in enumerate(extents)]


def overlapping(layout: Layout) -> Value:
    """That two different elements share a holder, said in the differences of their digits.

    Offsets cancel and a swizzle is a bijection, so this is exact, and has half the products of the plain question.
    """
    triples = layout.shard + layout.replica
    gaps = [unknown(f"gap {i}", 1 - triple.extent, triple.extent - 1) for i, triple in enumerate(triples)]
    moved = _holder(Layout(triples).at_digits(gaps))
    return all_of(same(moved, (0, 0)), any_of(*(negate(equal(gap, 0)) for gap in gaps[: len(layout.shard)])))


@dataclass(frozen=True)
class LayoutProver:
    """Claims about `layout`, whose elements are named by their coordinates in `shape`."""

    layout: Layout
    shape: tuple[int, ...]
    assumptions: Assumptions
    timeout: float

    def _element(self, name: str, layout: Layout | None = None) -> tuple[list[Term], Value, dict[str, Any]]:
        """Any holder of any element: its unknowns, the element's index, and the place."""
        layout = layout or self.assumptions.layout(self.layout)
        extents = [triple.extent for triple in layout.shard]
        digits, copy = unknown_digits(name, extents), unknown(f"{name} copy", 0, layout.copies - 1)
        return [*digits, copy], flatten(digits, extents), layout.at_digits(digits, copy)

    def _search(self, condition: Value, order: Sequence[Term]) -> Point | Undecided | None:
        order = [*self.assumptions.unknowns, *order]
        point = find_smallest(all_of(self.assumptions.condition, condition), order, self.timeout)
        return {term: smallest(term) for term in order} | point if isinstance(point, dict) else point

    def _settled(self, claim: str, answer: Undecided | None) -> Proof:
        return Proof(claim, "proved") if answer is None else Proof(claim, "unknown", answer.reason)

    def _refuted(
        self,
        claim: str,
        point: Point,
        detail: str,
        size: Value | None = None,
        other: Layout | None = None,
        **values: object,
    ) -> Proof:
        parameters = named(point, self.assumptions.unknowns)
        limit = None if size is None else evaluate(size, point)
        case = LayoutCase(self._at(point), self.shape, limit, other and other.mapped(lambda a: evaluate(a, point)))
        return Proof(claim, "refuted", given(parameters) + detail, parameters | values, case=case)

    def _coordinates(self, index: Value, point: Point) -> tuple[int, ...]:
        return unflatten(evaluate(index, point), self.shape)

    def _at(self, point: Point) -> Layout:
        return self.assumptions.layout(self.layout).mapped(lambda amount: evaluate(amount, point))

    def _place(self, thread: int, m: int) -> str:
        if self.layout.axes in ((), ("m",)):
            return f"offset {m}"
        return f"{'lane' if set(self.layout.axes) <= {'m', 'laneid'} else 'thread'} {thread}, slot {m}"

    def one_to_one(self) -> Proof:
        claim = "one-to-one"
        # An Xor may give one index to two holders' elements, so differences of digits do not settle it.
        overlap = {} if self.layout.xor else self._search(overlapping(self.assumptions.layout(self.layout)), ())
        if not isinstance(overlap, dict):
            return self._settled(claim, overlap)
        first_unknowns, first, first_place = self._element("first", self._at(overlap))
        second_unknowns, second, second_place = self._element("second", self._at(overlap))
        collide = all_of(less(first, second), same(_holder(first_place), _holder(second_place)))
        point = find_smallest(collide, first_unknowns + second_unknowns, self.timeout)
        point = overlap | point if isinstance(point, dict) else point
        if not isinstance(point, dict):
            return self._settled(claim, point)
        a, b = self._coordinates(first, point), self._coordinates(second, point)
        thread, m = evaluate_all(_holder(first_place), point)
        detail = f"elements {_show(a)} and {_show(b)} are both at {self._place(thread, m)}"
        if self.layout.axes == ("m",) and self.layout.size <= MAX_TABLE and self.layout.copies == 1:
            places = self._at(point).holders()[1]
            detail += f"; {self.layout.size} elements share {len(np.unique(places))} offsets"
            if len(free := np.setdiff1d(np.arange(self.layout.size), places)):
                detail += f", and {_runs(free)} {'have' if len(free) > 1 else 'has'} no owner"
        return self._refuted(claim, point, detail, None, None, first=a, second=b, thread=thread, m=m)

    def in_bounds(self, size: Value) -> Proof:
        """Each thread axis stays in its range, and m below `size`."""
        claim = "in bounds"
        order, index, place = self._element("element")
        limits = {axis: AXES[axis].extent or size for axis in place}
        outside = {axis: any_of(less(place[axis], 0), less(limit - 1, place[axis])) for axis, limit in limits.items()}
        point = self._search(any_of(*outside.values()), order)
        if not isinstance(point, dict):
            return self._settled(claim, point)
        axis = next(axis for axis, condition in outside.items() if evaluate(condition, point))
        element, value, limit = self._coordinates(index, point), evaluate(place[axis], point), limits[axis]
        allowed = f"outside 0..{evaluate(limit, point) - 1}"
        detail = f"element {_show(element)} lands on {'offset' if axis == 'm' else axis} {value}, {allowed}"
        return self._refuted(claim, point, detail, size, None, element=element, **{axis: value})

    def covers(self, size: Value) -> Proof:
        """Every m below `size` has an element, in every thread of the warps that the layout reaches."""
        claim = "covering"
        start = self._search(1, self.assumptions.unknowns)
        if not isinstance(start, dict):
            return self._settled(claim, start or Undecided("the assumptions have no solution"))
        order, _, place = self._element("element")
        thread, m = _holder(place)
        threads = self._threads(start)
        # As many distinct holders as there are places, all of them inside, leave no place empty.
        outside = any_of(less(m, 0), negate(less(m, size)), less(thread, 0), less(threads - 1, thread))
        doubts = [
            self._search(any_of(outside, negate(equal(size * threads, self.layout.size * self.layout.copies))), order)
        ]
        if doubts == [None]:
            layout = self.assumptions.layout(self.layout)
            doubts = [self._search(overlapping(Layout(layout.shard + layout.replica)), ())]
        if not isinstance(point := doubts[0], dict):
            return self._settled(claim, point)
        return self._count_owners(claim, size, point)

    def _threads(self, point: Point) -> int:
        layout = self._at(point)
        last = sum((layout.span(axis) - 1) * AXES[axis].threads for axis in layout.axes)
        return 1 if set(layout.axes) <= {"m"} else (max(last, 0) // WARP_SIZE + 1) * WARP_SIZE

    def _count_owners(self, claim: str, size: Value, point: Point) -> Proof:
        threads, slots = self._threads(point), max(evaluate(size, point), 0)
        if max(threads * slots, self.layout.size * self.layout.copies) > MAX_TABLE:
            return Proof(claim, "unknown", f"it is no bijection, and more than {MAX_TABLE} places are too many to list")
        thread, m = self._at(point).holders()
        inside = (m >= 0) & (m < slots) & (thread >= 0) & (thread < threads)
        owned = np.zeros((threads, slots), dtype=bool)
        owned[thread[inside].astype(int), m[inside].astype(int)] = True
        if owned.all():
            reason = Undecided("it is no bijection, so it was only counted for one value of its unknowns")
            return self._settled(claim, reason if self.assumptions.unknowns else None)
        first_thread, first_m = map(int, np.argwhere(~owned)[0])
        detail = f"{self._place(first_thread, first_m)} has no owner"
        detail += f"; unowned: {_runs(np.flatnonzero(~owned))}" if threads == 1 else ""
        return self._refuted(claim, point, detail, size, thread=first_thread, m=first_m)

    def equals(self, other: Layout) -> Proof:
        """Each element has the same holders in both."""
        claim = f"equal to {other}"
        if other.size != self.layout.size:
            return Proof(claim, "refuted", f"one lays out {self.layout.size} elements and the other {other.size}")
        pair = self.assumptions.layout(self.layout), self.assumptions.layout(other)
        index, copies = unknown("index", 0, other.size - 1), max(layout.copies for layout in pair)
        if copies <= MAX_COPIES:
            copy = unknown("copy", 0, copies - 1)
            lacking = [
                all_of(
                    *(
                        negate(same(one.holder(index, copy % one.copies), two.holder(index, i)))
                        for i in range(two.copies)
                    )
                )
                for one, two in (pair, pair[::-1])
            ]
            point = self._search(any_of(*lacking), [index, copy])
        elif self.assumptions.unknowns or other.size * copies > MAX_TABLE:
            point = Undecided(f"more than {MAX_COPIES} replicas are compared only by listing them, and these cannot be")
        else:
            listed = ((set(zip(*row, strict=True)) for row in zip(*layout.holders(), strict=True)) for layout in pair)
            point = next(({index: i} for i, (a, b) in enumerate(zip(*listed, strict=True)) if a != b), None)
        if not isinstance(point, dict):
            return self._settled(claim, point)
        element = self._coordinates(index, point)
        here, there = (
            dict.fromkeys(tuple(evaluate_all(layout.holder(index, i), point)) for i in range(layout.copies))
            for layout in pair
        )
        first, second = self._listed(here, there), self._listed(there, here)
        detail = f"element {_show(element)} is at {first} in the first, and at {second} in the second"
        return self._refuted(claim, point, detail, other=pair[1], element=element)

    def _listed(self, holders: Collection[tuple[int, ...]], others: Collection[tuple[int, ...]]) -> str:
        """Of many, only the first that the other layout lacks."""
        if len(holders) <= 4:
            return " and ".join(self._place(*holder) for holder in holders)
        return f"{self._place(*min(holders, key=others.__contains__))} and {len(holders) - 1} more places"


def _show(coordinates: tuple[int, ...]) -> str:
    return str(coordinates[0]) if len(coordinates) == 1 else str(coordinates)


def _runs(numbers: np.ndarray, most: int = 4) -> str:
    """Sorted numbers as "3, 8..15"."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-math.inf) != 1)
    ends = [*(starts[1 : most + 1] - 1), len(numbers) - 1]
    runs = [
        f"{numbers[a]}..{numbers[b]}" if b > a else str(numbers[a]) for a, b in zip(starts[:most], ends, strict=False)
    ]
    return ", ".join(runs) + (", ..." if len(starts) > most else "")
