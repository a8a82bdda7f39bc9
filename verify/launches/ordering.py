"""Which of two threads' instructions comes first, as far as program order and barriers say.

A thread that has passed a barrier k times knows that the others have arrived at it k times. Visits outside loops happen
at most once, so their conditions count them. Those in loops need no counting if all threads take them alike.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from lanewise.specs.architectures import WARP_SIZE
from lanewise.verify.terms.evaluation import substitute
from lanewise.verify.terms.solver import find
from lanewise.verify.terms.terms import (
    Term,
    Value,
    all_of,
    any_of,
    bounds,
    conjuncts,
    equal,
    is_,
    less,
    negate,
    unknown,
    unknowns,
)

from .executor import SymbolicExecutor
from .induction import LEMMA_SECONDS
from .visits import Visit


@dataclass(frozen=True)
class Viewpoint:
    """A thread of the cluster. It has unknowns of its own, marked by `tag`, for all but those in `shared`."""

    tag: str = ""  # none for the thread that the walk followed
    ids: Mapping[Term, Value] = field(default_factory=dict)
    shared: Collection[Term] = ()
    reasons: dict[Term, str] = field(default_factory=dict)  # the walk's, which its unknowns join

    def sees(self, value: Value) -> Value:
        if not self.tag:
            return value
        own = [term for term in unknowns(value) if term not in self.shared and term not in self.ids]
        renamed = {term: unknown(f"{term} in {self.tag}", term.low, term.high) for term in own}
        self.reasons.update({new: self.reasons[old] for old, new in renamed.items() if old in self.reasons})
        return substitute([value], {**renamed, **self.ids})[0]


@dataclass(frozen=True)
class Event:
    visit: Visit
    thread: Viewpoint = field(default_factory=Viewpoint)

    @cached_property
    def reached(self) -> Value:
        return self.thread.sees(self.visit.reached)

    def given(self, role: str) -> Value:
        return self.thread.sees(self.visit.given[role])

    @property
    def line(self) -> int:
        return self.visit.decoded.instruction.line


@dataclass(eq=False)
class _Barrier:
    """One that the same warps meet at each time."""

    arrivals: list[Visit]
    waits: list[Visit]
    warps: Collection[int]
    spans_cluster: bool = False

    @cached_property
    def looped(self) -> list[Visit]:
        return [visit for visit in (*self.arrivals, *self.waits) if visit.iterations]


class Ordering:
    def __init__(self, executor: SymbolicExecutor) -> None:
        world = self.world = executor.world
        self.executor = executor
        self.visits = sorted(
            (visit for visits in executor.visits.values() for visit in visits if not is_(visit.reached, 0)),
            key=lambda visit: visit.number,
        )
        self._of_launch = {*world.assumptions.unknowns, *world.cta}
        self._of_cta = {*self._of_launch, *unknowns(*executor.known_loads.values())}
        self._steady: dict[_Barrier, bool] = {}

    # Threads

    def first_of(self, warp: int, in_peer: bool = False) -> Viewpoint:
        """Lane 0 of that warp, in this CTA or in the other of its pair."""
        world = self.world
        ids = {world.warp: warp, world.lane: 0, **(self._cta_at(world.rank ^ 1) if in_peer else {})}
        return Viewpoint(f"warp {warp}{' of the peer' * in_peer}", ids, self._of_cta, self.executor.reasons)

    def anyone(self, in_cluster: bool = False, shared: Collection[Term] = ()) -> Viewpoint:
        if not in_cluster:
            return Viewpoint("any thread", {}, {*self._of_cta, *shared}, self.executor.reasons)
        ids = self._cta_at(unknown("another rank", 0, self.world.cluster_size - 1))
        return Viewpoint("any CTA", ids, self._of_launch, self.executor.reasons)

    def _cta_at(self, rank: Value) -> dict[Term, Value]:
        ids = {}
        for id, side in zip(self.world.cta, self.world.launch.cluster, strict=True):
            ids[id], rank = id // side * side + rank % side, rank // side
        return ids

    def by_warp(self, visit: Visit, in_peer: bool = False) -> Iterator[tuple[int, Event]]:
        """For an instruction that whole warps execute: each that may."""
        for warp in range(self.world.warp.high + 1):
            event = Event(visit, self.first_of(warp, in_peer))
            if not self.is_impossible(event.reached):
                yield warp, event

    def is_sure(self, event: Event) -> Value:
        """Enough for the thread to get to a visit outside loops, however long those before it take."""
        return event.thread.sees(*substitute([event.visit.together], self.executor.in_the_end))

    def is_impossible(self, condition: Value) -> bool:
        """Which threads are meant mostly settles it, so what else is known of them comes second."""
        near = [fact for fact in conjuncts(condition) if self.executor.reasons.keys().isdisjoint(unknowns(fact))]
        return any(find(question, LEMMA_SECONDS) is None for question in dict.fromkeys((all_of(*near), condition)))

    # Order

    def before(self, first: Event, then: Event) -> Value:
        """Where both happen, a condition under which every time that the first does is before the second."""
        world, (a, b) = self.world, (first.visit, then.visit)

        def same(id: Value) -> Value:
            return equal(first.thread.sees(id), then.thread.sees(id))

        ways: list[Value] = []
        if a.number < b.number and not set(a.iterations) & set(b.iterations):
            is_joint = "warp" in (a.decoded.form.sync, b.decoded.form.sync)
            ways.append(all_of(same(world.rank), same(world.warp), 1 if is_joint else same(world.lane)))
        for barrier in self._barriers:
            meets = all_of(1 if barrier.spans_cluster else same(world.rank), self._meets(barrier, first.thread))
            arrived = _count(_once(barrier.arrivals), first)
            if not any(self._may_have_looped(a, visit) for visit in barrier.looped):
                ways.append(all_of(meets, less(arrived, _count(barrier.waits, then))))
            elif not is_(is_later := less(arrived, _count(_once(barrier.waits), then)), 0) and self._is_steady(barrier):
                ways.append(all_of(meets, is_later))
        return any_of(*ways)

    def _may_have_looped(self, here: Visit, looped: Visit) -> bool:
        """Whether a thread that is here may have made that visit, in any iteration."""
        entered, _ = self.executor.courses[outermost := looped.iterations[0]]
        is_earlier = looped.number < here.number or outermost in here.iterations
        return is_earlier and not is_(all_of(entered, here.reached), 0)

    def _meets(self, barrier: _Barrier, thread: Viewpoint) -> Value:
        warp = self.world.warp
        return all_of(*(negate(equal(thread.sees(warp), w)) for w in range(warp.high + 1) if w not in barrier.warps))

    @cached_property
    def _barriers(self) -> list[_Barrier]:
        everyone = range(self.world.warp.high + 1)
        arrivals, waits = (
            [visit for visit in self.visits if visit.decoded.effects.cluster_barrier == side]
            for side in ("arrive", "wait")
        )
        numbered: dict[Value, list[Visit]] = defaultdict(list)
        for visit in self.visits:
            if visit.decoded.effects.barrier:
                numbered[visit.given["a"]].append(visit)
        ranges = [bounds(number) for number in numbered if isinstance(number, Term)]
        found = [
            self._cta_barrier(visits, everyone)
            for number, visits in numbered.items()
            if isinstance(number, int) and not any(low <= number <= high for low, high in ranges)
        ]
        return [_Barrier(arrivals, waits, everyone, spans_cluster=True), *filter(None, found)]

    def _cta_barrier(self, visits: list[Visit], everyone: range) -> _Barrier | None:
        """None if it might let a warp through without one of the others, or count one twice."""
        world, threads = self.world, len(everyone) * WARP_SIZE
        count, *others = dict.fromkeys(visit.given.get("threads", threads) for visit in visits)
        if others or not isinstance(count, int):
            return None
        warps: Collection[int] = everyone
        if count != threads:
            reached = any_of(*(all_of(world.condition, visit.together) for visit in visits))
            warps = [warp for warp in everyone if not self.is_impossible(*substitute([reached], {world.warp: warp}))]
        waits = [visit for visit in visits if visit.decoded.op.action != "arrive"]
        for passing in (visit for visit in visits if visit.decoded.op.action == "arrive"):
            again = any_of(*(visit.reached for visit in visits if visit.number > passing.number))
            if passing.iterations or not self.is_impossible(all_of(passing.reached, again)):
                return None
        return _Barrier(visits, waits, warps) if len(warps) * WARP_SIZE <= count else None

    def _is_steady(self, barrier: _Barrier) -> bool:
        """Whether all its threads take it in a loop if one does, in the same iteration and after as many others."""
        if barrier not in self._steady:
            self._steady[barrier] = not barrier.spans_cluster and self._takes_alike(barrier)
        return self._steady[barrier]

    def _takes_alike(self, barrier: _Barrier) -> bool:
        def follows(ours: Value, theirs: Value, shared: Collection[Term], given: Value = 1) -> bool:
            other = self.anyone(shared=shared)
            both = (
                all_of(t.sees(all_of(self.world.condition, given)), self._meets(barrier, t))
                for t in (Viewpoint(), other)
            )
            return self.is_impossible(all_of(*both, ours, negate(other.sees(theirs))))

        alike: list[Term] = []  # the iterations of the loops that run as long in each thread that enters them
        for iteration, (entered, goes_on) in self.executor.courses.items():
            if follows(goes_on, goes_on, [*alike, iteration], entered):
                alike.append(iteration)
        for visit in barrier.looped:
            passed = _count(_once(barrier.arrivals), Event(visit))
            probe = unknown("the barriers passed", *bounds(passed))
            here = all_of(visit.together, equal(passed, probe))
            if not (set(visit.iterations) <= set(alike) and follows(here, here, [*alike, probe])):
                return False
        return True


def _once(visits: list[Visit]) -> list[Visit]:
    return [visit for visit in visits if not visit.iterations]


def _count(visits: list[Visit], event: Event) -> Value:
    """How many of these the thread has made when it is there. Of a loop, only the latest iteration counts."""
    here = event.visit
    known = set(conjuncts(here.reached))
    earlier = (v for v in visits if v.number < here.number)
    possible = (v.reached for v in earlier if not is_(all_of(v.reached, here.reached), 0))
    return event.thread.sees(sum(all_of(*(f for f in conjuncts(way) if f not in known)) for way in possible))
