"""Loops by induction: each register's value, and whether the loop is still running, at any iteration.

One symbolic trip round the loop gives each register's next value in terms of its last. Counters and pointers that
take a fixed step, small state machines such as a pipeline's stage, and steps that such a machine chooses all have
closed forms, which are exact, wraparound included.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lanewise.verify.terms.evaluation import evaluate, evaluate_all, substitute
from lanewise.verify.terms.lookup import lookup
from lanewise.verify.terms.solver import WRAP, find
from lanewise.verify.terms.terms import (
    Term,
    Value,
    all_of,
    bounds,
    choose,
    conjuncts,
    equal,
    is_,
    less,
    negate,
    ones,
    signed,
    total,
    unknowns,
    unsigned,
    walk,
)

MAX_ITERATIONS = 1 << 48  # days of a GPU's time; no loop is taken to run longer
MAX_ORBIT = 128
MAX_STAGES = 16
MAX_ALIGNMENT = 1024
LEMMA_SECONDS = 0.5

ClosedForm = Callable[[Value], Value]


@dataclass(frozen=True)
class Carried:
    """A register that the loop changes. `last` stands for its unsigned value at the top of a trip."""

    first: Value
    last: Term
    next: Value

    @property
    def bits(self) -> int:
        return self.last.high.bit_length()


@dataclass(frozen=True)
class _Orbit:
    """The states of some registers, which repeat from number `lead` on."""

    states: list[dict[Term, int]]
    lead: int

    def position(self, iteration: Value) -> Value:
        period = len(self.states) - self.lead
        return choose(
            less(iteration, self.lead), iteration % max(self.lead, 1), self.lead + (iteration - self.lead) % period
        )


def closed_forms(carried: Sequence[Carried], varying: set[Term]) -> tuple[dict[Term, ClosedForm], int]:
    """The forms that were found, and how many iterations the longest state machine takes to repeat.

    `varying` are the unknowns that may differ from one trip to the next.
    """
    by_last = {register.last: register for register in carried}
    forms: dict[Term, ClosedForm] = {}
    longest = 0
    for register in carried:
        step = (
            signed(register.next - register.last, register.bits) if register.bits > 1 else register.next - register.last
        )
        if not varying.intersection(unknowns(register.next - register.last)):
            step = register.next - register.last
        drivers = varying.intersection(unknowns(step))
        if not drivers:
            forms[register.last] = _stepping(register.first, step)
        elif orbit := _orbit({register.last}, by_last):
            forms[register.last] = _cycling(orbit, register.last)
        elif register.last not in drivers and (orbit := _orbit(drivers, by_last)):
            forms[register.last] = _driven(register.first, step, orbit)
        elif varying.intersection(unknowns(register.next)) == {register.last} and _swaps(register):
            forms[register.last] = _alternating(register)
        if drivers and orbit:
            longest = max(longest, len(orbit.states))
    for register in carried:
        needs = varying.intersection(unknowns(register.next))
        if register.last not in forms and needs <= forms.keys():
            forms[register.last] = _lagging(register, {term: forms[term] for term in needs})
    return forms, longest


def at_iteration(value: Value, forms: Mapping[Term, ClosedForm], iteration: Value) -> Value:
    """A value of one trip, with the closed forms in place of the registers at its top."""
    used = [term for term in unknowns(value) if term in forms]
    return substitute([value], {term: forms[term](iteration) % (term.high + 1) for term in used})[0]


def _before(iteration: Value) -> Value:
    """The previous iteration, and at the first one any other."""
    return (iteration - 1) % (1 << bounds(iteration)[1].bit_length())


def _lagging(register: Carried, forms: Mapping[Term, ClosedForm]) -> ClosedForm:
    """A register that is set afresh on each trip, from others that have closed forms."""
    return lambda n: choose(equal(n, 0), register.first, at_iteration(register.next, forms, _before(n)))


def _stepping(first: Value, step: Value) -> ClosedForm:
    return lambda iteration: first + step * iteration


def _cycling(orbit: _Orbit, register: Term) -> ClosedForm:
    bits = register.high.bit_length()
    table = np.array(
        [signed(state[register], bits) if bits > 1 else state[register] for state in orbit.states], dtype=object
    )
    return lambda iteration: lookup(table, orbit.position(iteration))


def _driven(first: Value, step: Value, orbit: _Orbit) -> ClosedForm:
    sums: list[Value] = [0]
    for state in orbit.states:
        sums.append(sums[-1] + substitute([step], state)[0])

    def form(iteration: Value) -> Value:
        position, partial = orbit.position(iteration), sums[-2]
        for number in reversed(range(len(orbit.states) - 1)):
            partial = choose(less(position, number + 1), sums[number], partial)
        rounds = choose(less(iteration, orbit.lead), 0, (iteration - orbit.lead) // (len(orbit.states) - orbit.lead))
        return first + partial + rounds * (sums[-1] - sums[orbit.lead])

    return form


def _after(register: Carried, value: Value) -> Value:
    return substitute([register.next], {register.last: unsigned(value, register.bits)})[0]


def _swaps(register: Carried) -> bool:
    """Whether two trips bring it back, as with a pointer that is XORed between two buffers."""
    twice = _after(register, _after(register, register.first))
    return find(negate(equal(unsigned(twice - register.first, register.bits), 0)), LEMMA_SECONDS) is None


def _alternating(register: Carried) -> ClosedForm:
    return lambda iteration: choose(equal(iteration % 2, 0), register.first, _after(register, register.first))


def _orbit(wanted: set[Term], by_last: Mapping[Term, Carried]) -> _Orbit | None:
    """Run the registers, and all that they depend on, if those start as constants and depend on nothing else."""
    members = sorted(wanted, key=lambda term: term.rank)
    for term in members:
        if term not in by_last or not isinstance(by_last[term].first, int):
            return None
        members.extend(other for other in unknowns(by_last[term].next) if other not in members)
    registers = [by_last[term] for term in members]
    states: list[dict[Term, int]] = []
    values = evaluate_all([register.first for register in registers], {})
    while len(states) <= MAX_ORBIT:
        state = {r.last: value % (1 << r.bits) for r, value in zip(registers, values, strict=True)}
        if state in states:
            return _Orbit(states, states.index(state))
        states.append(state)
        values = evaluate_all([register.next for register in registers], state)
    return None


def likely_exits(continues: Value, iteration: Term) -> Iterator[Value]:
    """For each comparison in the loop's condition, the iteration at which it turns, were nothing to wrap."""
    for term in walk(continues):
        if term.operator not in ("negative", "zero"):
            continue
        slope = _slope(term.operands[0], iteration)
        if slope is None or is_(slope, 0) or iteration in unknowns(slope):
            continue
        (start,) = substitute([term.operands[0]], {iteration: 0})
        falling = bounds(slope)[1] < 0
        pace, ahead = (-slope, start) if falling else (slope, -start)
        if term.operator == "zero":
            turn = (ahead if bounds(ahead)[0] >= 0 else unsigned(ahead, 32)) // pace
        else:
            turn = ahead // pace + 1 if falling else (ahead + pace - 1) // pace
        turn = choose(less(turn, 0), 0, turn % MAX_ITERATIONS if bounds(turn)[1] >= MAX_ITERATIONS else turn)
        yield turn % (1 << max(bounds(turn)[1], 0).bit_length())


def _slope(value: Value, iteration: Term) -> Value | None:
    """How much the value grows each iteration between wraps, if that is steady."""
    if not isinstance(value, Term) or iteration not in unknowns(value):
        return 0
    operator, operands = value.operator, value.operands
    if operator == "unknown":
        return 1
    if operator == "mod" and isinstance(operands[1], int) and operands[1] >= WRAP:
        return _slope(operands[0], iteration)
    if operator == "sum":
        slopes = [(coefficient, _slope(monomial, iteration)) for coefficient, monomial in operands[1]]
        steady = [(coefficient, slope) for coefficient, slope in slopes if slope is not None]
        return total(steady) if len(steady) == len(slopes) else None
    if operator == "product":
        moving, *fixed = sorted(operands, key=lambda factor: iteration not in unknowns(factor))
        slope = _slope(moving, iteration)
        return None if slope is None else slope * math.prod(fixed)
    return None


def last_iteration(exits: Sequence[Value], continues: ClosedForm, entered: Value) -> int:
    """A bound on the iterations, from each candidate exit that is proved to be one."""
    most = MAX_ITERATIONS
    for turn in sorted(exits, key=lambda turn: bounds(turn)[1]):
        if bounds(turn)[1] < most and find(all_of(entered, continues(turn)), LEMMA_SECONDS) is None:
            most = bounds(turn)[1]
    return most


def reaches(iteration: Term, exits: Sequence[Value], continues: ClosedForm) -> Value:
    """What must hold for the loop to get to this iteration: it went on at every earlier one.

    Only some of those are stated: the first, the one just before, and the likely exits. So this may allow an
    iteration that is never reached, and never rules out one that is.
    """
    previous = _before(iteration)
    earlier = [negate(all_of(less(turn, iteration), negate(continues(turn)))) for turn in dict.fromkeys((0, *exits))]
    return all_of(*earlier, negate(all_of(less(0, iteration), negate(continues(previous)))))


def invariant(carried: Sequence[Carried], varying: set[Term], entered: Value, continues: Value) -> Value:
    """What holds at the top of every trip for counters with a symbolic step, such as that of a grid-stride loop.

    Their closed forms multiply two unknowns, which hides from z3 that they never wrap. So that is guessed, with the
    loop's condition as of the trip before, and the guesses that survive one step of induction are kept.
    """
    steps = {register: register.next - register.last for register in carried}
    counters = [r for r, step in steps.items() if isinstance(step, Term) and not varying.intersection(unknowns(step))]
    tested = unknowns(continues)
    if not (counters := [register for register in counters if register.last in tested]):
        return 1

    def with_values(condition: Value, value: Callable[[Carried], Value]) -> Value:
        return substitute([condition], {r.last: unsigned(value(r), r.bits) for r in counters})[0]

    guesses = list(conjuncts(with_values(continues, lambda register: register.last - steps[register])))
    for register in counters:
        for number in (signed, unsigned):
            first, last = number(register.first, register.bits), number(register.last, register.bits)
            guesses += [less(first, last + 1), less(last, first + 1)]

    def surviving(given: Value, value: Callable[[Carried], Value]) -> list[Value]:
        return [g for g in guesses if find(all_of(given, negate(with_values(g, value))), LEMMA_SECONDS) is None]

    own = {register.last for register in counters}
    guesses = [guess for guess in guesses if own >= varying.intersection(unknowns(guess))]
    guesses = surviving(entered, lambda register: register.first)
    while (kept := surviving(all_of(entered, continues, *guesses), lambda register: register.next)) != guesses:
        guesses = kept
    return all_of(*guesses)


def ceiling(register: Carried) -> int | None:
    """A small bound that each trip keeps, as for a pipeline's stage that carries on from one tile to the next."""
    after = unsigned(register.next, register.bits)
    for most in range(1, MAX_STAGES) if register.bits > 1 and register.last in unknowns(after) else ():
        escapes = all_of(less(register.last, most + 1), less(most, after))
        if not evaluate(escapes, {register.last: most}) and find(escapes, LEMMA_SECONDS) is None:
            return most
    return None


def alignments(carried: Sequence[Carried]) -> dict[Term, int]:
    """For each register, a power of two that it starts as a multiple of, and stays one."""

    def lowest(value: Value, most: int) -> int:
        bits = ones(value) | most
        return bits & -bits

    found = {r.last: lowest(r.first, min(MAX_ALIGNMENT, 1 << r.bits - 1)) for r in carried}
    while True:
        after = substitute([r.next for r in carried], {last: last // unit * unit for last, unit in found.items()})
        kept = {r.last: lowest(value, found[r.last]) for r, value in zip(carried, after, strict=True)}
        if kept == found:
            return found
        found = kept
