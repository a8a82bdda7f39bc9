"""Proves that the columns of tensor memory that an instruction uses are allocated then, and are freed once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from lanewise.specs.tensor_memory import LEAST_COLUMNS
from lanewise.verify.terms.evaluation import Point, evaluate_all
from lanewise.verify.terms.solver import Undecided
from lanewise.verify.terms.terms import Value, all_of, any_of, conjuncts, equal, less, negate, unknowns

from .allocations import Allocation, Allocations
from .ordering import Event
from .rules import is_paired
from .search import Answer
from .tensor_operands import UsedColumns
from .visits import Visit

_ANYWHERE = f"an allocation starts at lane 0, and any multiple of {LEAST_COLUMNS} columns"


class ColumnProver:
    def __init__(self, allocations: Allocations) -> None:
        self.allocations, self.ordering, self.search = allocations, allocations.ordering, allocations.search
        self.world = allocations.world
        self._frees: dict[bool, list[tuple[int, Event]]] = {}

    def answers(self, visit: Visit) -> Iterator[Answer]:
        effects = visit.decoded.effects
        if (effects.columns or effects.relinquishes) and is_paired(visit.decoded) and self.world.cluster_size % 2 == 0:
            yield from self._is_mirrored(visit)
        if not effects.uses_tensor_memory:
            return
        if self.allocations.trouble:
            yield Undecided(self.allocations.trouble)
        elif effects.columns == "allocate":
            for allocation in (made for made in self.allocations.made if made.event.visit is visit):
                self.search.assumed[_ANYWHERE] = None
                own = replace(visit, reached=all_of(visit.reached, equal(self.world.warp, allocation.warp)))
                yield from self._is_allowed(own)
                yield self._is_freed(own, allocation)
        elif effects.columns == "free":
            yield from self._frees_one(visit)
        else:
            for columns in visit.columns:
                yield from self._uses(visit, columns)

    def _candidates(self, address: Value) -> list[Allocation]:
        return self.allocations.behind(address) or self.allocations.made

    def frees(self, in_peer: bool = False) -> list[tuple[int, Event]]:
        if in_peer not in self._frees:
            visits = self.allocations.visits("free")
            self._frees[in_peer] = [found for visit in visits for found in self.ordering.by_warp(visit, in_peer)]
        return self._frees[in_peer]

    # Where

    def _uses(self, visit: Visit, columns: UsedColumns) -> Iterator[Answer]:
        inside = {
            made: all_of(less(made.base - 1, columns.first), less(columns.last, made.base + made.count))
            for made in self._candidates(columns.first)
        }

        def story(point: Point) -> str:
            return "uses columns {} to {} of tensor memory".format(*evaluate_all([columns.first, columns.last], point))

        yield from self._fits(visit, inside, columns.first, story)

    def _frees_one(self, visit: Visit) -> Iterator[Answer]:
        address, count = visit.given["address"], visit.given["count"]
        whole = {a: all_of(equal(address, a.base), equal(count, a.count)) for a in self._candidates(address)}

        def story(point: Point) -> str:
            return "frees {} columns at {:#x}".format(*evaluate_all([count, address], point))

        yield from self._fits(visit, whole, address, story)

    def _fits(
        self, visit: Visit, fits: dict[Allocation, Value], address: Value, story: Callable[[Point], str]
    ) -> Iterator[Answer]:
        """One of the conditions holds, and at a time when its allocation does."""
        search, wrong = self.search, negate(any_of(*fits.values()))
        point = search.counterexample(visit.reached, wrong)
        if point is None:
            for allocation, meant in fits.items():
                yield from self._is_held(replace(visit, reached=all_of(visit.reached, meant)), allocation, address)
        elif isinstance(point, Undecided):
            yield point
        else:  # A fault that needs no other base than 0 is the plainest.
            lowest = search.counterexample(all_of(visit.reached, *(equal(made.base, 0) for made in fits)), wrong)
            point = lowest if isinstance(lowest, dict) else point
            told = f"{story(point)}, and {_holdings(fits, point)}"
            if lowest is None:
                doubt = Undecided(f"it counts on where its columns start: {search.refuted(visit, point, told).detail}")
                shown = (show(visit, point, told) for show in (search.shown, search.shown_crowded))
                yield next((proof for proof in shown if proof is not None), doubt)
            else:
                yield search.confirmed(visit.decoded, visit, wrong, point, told)

    # When

    def _is_held(self, here: Visit, allocation: Allocation, address: Value) -> Iterator[Answer]:
        """An address that was made from the allocation's own shows that it has been made."""
        before, use, made, is_use = (
            self.ordering.before,
            Event(here),
            allocation.event,
            not here.decoded.effects.columns,
        )
        what = f"{'uses' if is_use else 'frees'} the columns of {allocation}"
        if allocation not in self.allocations.behind(address):
            never = any_of(negate(self.ordering.is_sure(made)), before(use, made))
            statement = f"{allocation} comes before each use of its columns"
            yield self._settled(here, never, negate(before(made, use)), f"{what} before it is made", statement)
        in_pair = is_use and is_paired(here.decoded) and self.world.cluster_size % 2 == 0
        if in_pair:
            yield self._is_twinned(here, allocation)
        for in_peer in (False, True)[: 1 + in_pair]:
            source = Event(made.visit, self.ordering.first_of(allocation.warp, in_peer))
            for warp, free in self.frees(in_peer):
                is_other = negate(equal(self.world.warp, warp)) if free.visit.number == here.number else 1
                ends = all_of(is_other, free.reached, self._may_end(free, allocation), negate(before(free, source)))
                by = f"{'the other CTA' if in_peer else f'warp {warp}'} has freed them at line {free.line}"
                statement = f"the dealloc at PTX line {free.line} comes after each use of its columns"
                late, unordered = all_of(ends, before(free, use)), all_of(ends, negate(before(use, free)))
                yield self._settled(here, late, unordered, f"{what} after {by}", statement * is_use)

    def _may_end(self, free: Event, allocation: Allocation) -> Value:
        """Unless it frees another."""
        address = free.given("address")
        fits = {made: equal(address, made.base) for made in self._candidates(address)}
        return any_of(fits.pop(allocation, 0), negate(any_of(*fits.values())))

    def _is_twinned(self, visit: Visit, allocation: Allocation) -> Answer:
        """An operation of a pair uses the same columns in both CTAs."""
        twin = Event(allocation.event.visit, self.ordering.first_of(allocation.warp, in_peer=True))
        alike = all_of(self.ordering.is_sure(twin), equal(twin.given("count"), allocation.count))
        are_paired = all(is_paired(made.event.visit.decoded) for made in self.allocations.made)
        if not (are_paired and self.ordering.is_impossible(all_of(visit.reached, negate(alike)))):
            return Undecided(f"the other CTA of the pair may not share {allocation}")
        self.search.assumed["the two CTAs of a pair get the same columns, at the same time"] = None
        return None

    def _is_mirrored(self, visit: Visit) -> Iterator[Answer]:
        """What a pair does together, the same warp of the other CTA does too, with the same operands."""
        statement = f"both CTAs of a pair execute PTX line {visit.decoded.instruction.line}"
        for warp, _ in self.ordering.by_warp(visit):
            own = replace(visit, reached=all_of(visit.reached, equal(self.world.warp, warp)))
            twin = Event(visit, self.ordering.first_of(warp, in_peer=True))
            differs = any_of(*(negate(equal(value, twin.given(role))) for role, value in visit.given.items()))
            wrong, unsure = all_of(twin.reached, differs), negate(self.ordering.is_sure(twin))
            yield self._settled(own, wrong, unsure, "does what the other CTA of its pair does not", statement)

    def _is_allowed(self, visit: Visit) -> Iterator[Answer]:
        """No allocation is larger than an earlier one, or follows the end of the permit."""
        before, own, count = self.ordering.before, Event(visit), visit.given["count"]
        limits = [
            (a.event, less(a.count, count), f"allocates more columns than {a} did") for a in self.allocations.made
        ]
        for ending in (each for each in self.ordering.visits if each.decoded.effects.relinquishes):
            story = f"allocates after its CTA has given up the permit at line {ending.decoded.instruction.line}"
            limits += [(event, 1, story) for _, event in self.ordering.by_warp(ending)]
        for other, exceeds, story in limits:
            is_same = other.visit.number == visit.number
            is_itself = equal(other.thread.sees(self.world.warp), self.world.warp) if is_same else 0
            wrong = all_of(other.reached, exceeds, negate(is_itself))
            statement = f"the allocation at PTX line {own.line} comes before line {other.line}"
            late, unordered = all_of(wrong, before(other, own)), all_of(wrong, negate(before(own, other)))
            yield self._settled(visit, late, unordered, story, statement)

    def _is_freed(self, visit: Visit, allocation: Allocation) -> Answer:
        ways = []
        for warp, free in self.frees():
            free = Event(free.visit) if warp == allocation.warp else free  # which then shares this thread's data
            address = free.given("address")
            is_later = 1 if self.allocations.behind(address) else self.ordering.before(Event(visit), free)
            if allocation in self._candidates(address):
                ways.append(all_of(self.ordering.is_sure(free), equal(address, allocation.base), is_later))
        reasons = self.search.executor.reasons.keys()
        needs = (all_of(*(fact for fact in conjuncts(way) if reasons.isdisjoint(unknowns(fact)))) for way in ways)
        story, statement = "allocates columns that are never freed", f"{allocation} is freed"
        return self._settled(visit, negate(any_of(*needs)), negate(any_of(*ways)), story, statement)

    def _settled(self, visit: Visit, wrong: Value, unsure: Value, story: str, statement: str) -> Answer:
        """What is `wrong` is never taken for granted. Where it is only `unsure`, the statement may be."""
        for condition, may_assume in ((wrong, False), (unsure, bool(statement))):
            condition = all_of(visit.reached, condition)
            if self.ordering.is_impossible(condition):
                continue
            if not isinstance(point := self.search.counterexample(condition, 1), dict):
                if point is None:
                    continue
                return point
            if (refutation := self.search.shown(visit, point, story)) is not None:
                return refutation
            if not (may_assume and self.search.assumes(statement, condition)):
                return Undecided(f"could not rule out that {self.search.refuted(visit, point, story).detail}")
        return None


def _holdings(allocations: Iterable[Allocation], point: Point) -> str:
    ends = {made: evaluate_all([made.base, made.base + made.count - 1], point) for made in allocations}
    said = (f"{made} {'may have' if first else 'has'} {first} to {last}" for made, (first, last) in ends.items())
    return " and ".join(said) or "nothing allocates any"
