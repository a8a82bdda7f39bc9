"""The search for the smallest point at which a condition holds. This is the only module that talks to z3."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lanewise.specs.errors import InputError
from lanewise.specs.types import is_power_of_two

from .evaluation import Point, evaluate, smallest, substitute
from .linear import Linearised
from .smtlib import BitVectors, Integers, Script, width
from .terms import Term, Value, all_of, any_of, children, conjuncts, less, unknowns, walk

# z3 is limited by its own count of the work done, so that a verdict does not depend on the machine or its load.
DEFAULT_TIMEOUT = 10.0  # nominal seconds for one question
WORK_PER_SECOND = 3_000_000
_MAX_WORK = (1 << 32) - 1  # the most that z3 takes as a limit
MAX_ENUMERATION = 1 << 16
_NARROW_BITS = 10  # a division this narrow is cheap in bit vectors
_SHRINKING = 0.1  # of a question's limit, for each step towards a smaller counterexample
WRAP = 1 << 16  # a remainder by at least this is a register wrapping, not the program's own arithmetic
_WRAP_SHARE, _PLAIN_SHARE = 0.05, 0.5  # beyond the limit: to rule out one wraparound, and for the question without it

# The encodings to try, each with its share of the limit. Only bit vectors are exact, and they are poor at products.
_BITWISE: tuple[tuple[type[Script], float], ...] = ((BitVectors, 1.0),)
_ARITHMETIC = ((Integers, 0.01), (Linearised, 0.12), (BitVectors, 0.04), (Integers, 0.25), (BitVectors, 0.58))


@dataclass(frozen=True)
class Undecided:
    reason: str


def check_timeout(timeout: float) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout <= 86400:
        raise InputError(f"a timeout is a number of seconds above 0 and at most 86400, not {timeout!r}")


def find(condition: Value, timeout: float = DEFAULT_TIMEOUT) -> Point | Undecided | None:
    """A point where the condition holds, confirmed by evaluating it; None if there is no such point."""
    if not isinstance(condition, Term):
        return {} if condition else None
    try:
        point = _decide(condition, timeout)
    except _GaveUp as error:
        return Undecided(str(error))
    return None if point is None else dict(point)


class _GaveUp(Exception):
    """Raised, not returned, so that it is never cached."""


@lru_cache(maxsize=4096)
def _decide(condition: Term, timeout: float) -> Point | None:
    reason = "z3's counterexample did not hold when evaluated"
    for encoding, share in _ARITHMETIC if any(map(_multiplies, walk(condition))) else _BITWISE:
        try:
            script = encoding(condition)
        except RecursionError:
            raise _GaveUp("the expression nests too deeply") from None
        answer = _ask(script, timeout * share)
        if answer is None or (not isinstance(answer, Undecided) and evaluate(condition, answer)):
            return answer
        reason = answer.reason if isinstance(answer, Undecided) else reason
        plain = _without_wraps(condition, timeout * _WRAP_SHARE) if encoding is Linearised else condition
        if plain is not condition and find(plain, timeout * _PLAIN_SHARE) is None:
            return None
    raise _GaveUp(reason)


def _without_wraps(condition: Term, timeout: float) -> Value:
    """The same condition, without the wraparounds that its other facts rule out.

    Bounds alone do not show that `a - a // b * b` is small, and an index that may wrap hides its product with a pitch.
    """
    for term in walk(condition):
        if term.operator == "mod" and isinstance(modulus := term.operands[1], int) and modulus >= WRAP:
            plain = term.operands[0] - evaluate(term.operands[0], {}) // modulus * modulus
            others = (fact for fact in conjuncts(condition) if term not in walk(fact))
            wraps = all_of(*others, any_of(less(plain, 0), less(modulus - 1, plain)))
            if isinstance(wraps, Term) and _ask(Linearised(wraps), timeout) is None:
                return substitute([condition], {term: plain})[0]
    return condition


def _multiplies(term: Term) -> bool:
    """Whether bit vectors would need a multiplier of unknowns for it, or a wide multiplier or divider."""
    if term.operator == "sum":
        return any(
            width(monomial) > 2 * _NARROW_BITS and not is_power_of_two(abs(c)) for c, monomial in term.operands[1]
        )
    if term.operator not in ("div", "mod") or (isinstance(term.operands[1], int) and is_power_of_two(term.operands[1])):
        return term.operator == "product"
    return max(map(width, children(term))) > _NARROW_BITS


def _ask(script: Script, timeout: float) -> Point | Undecided | None:
    import z3

    # What a context has seen steers its heuristics, so each question gets its own.
    context = z3.Context()
    # z3's own strategy for bounded integers would turn them back into bit vectors.
    solver = z3.SolverFor("QF_BV", context) if isinstance(script, BitVectors) else z3.SimpleSolver(context)
    solver.set("rlimit", min(max(1, round(timeout * WORK_PER_SECOND)), _MAX_WORK))
    solver.from_string(script.text)
    answer = solver.check()
    if answer == z3.unsat:
        return None
    if answer != z3.sat:
        reason = solver.reason_unknown()
        if "keyboard" in reason:
            raise KeyboardInterrupt
        spent = "resource" in reason or "canceled" in reason
        return Undecided("z3 reached its limit; a larger timeout may decide it" if spent else f"z3 gave up: {reason}")
    model = solver.model()
    found = {declaration.name(): model[declaration] for declaration in model.decls()}
    point = {}
    for term, name in script.names.items():
        if name not in found:
            point[term] = smallest(term)
        else:
            signed = z3.is_bv(found[name]) and term.low < 0
            point[term] = found[name].as_signed_long() if signed else found[name].as_long()
    return point


def find_smallest(
    condition: Value, order: Sequence[Term] = (), timeout: float = DEFAULT_TIMEOUT
) -> Point | Undecided | None:
    """As `find`, with each unknown as near to zero as those before it in `order` allow, as far as z3 can tell."""
    point = find(condition, timeout)
    if not isinstance(point, dict):
        return point
    used = unknowns(condition)
    waiting = [term for term in dict.fromkeys((*order, *used)) if term in used]
    while waiting:
        if _count(waiting) <= MAX_ENUMERATION:
            return point | (enumerate_first(condition, waiting) or {})
        term = waiting.pop(0)
        point = _shrink(condition, point, term, timeout * _SHRINKING)
        (condition,) = substitute([condition], {term: point[term]})
    return point


def _shrink(condition: Value, point: Point, term: Term, timeout: float) -> Point:
    """Bring one unknown towards zero: gallop out from its smallest value, then bisect."""
    start = smallest(term)
    if evaluate(condition, point | {term: start}):
        return point | {term: start}
    impossible = -1  # no point is this near to the start
    while (distance := abs(point[term] - start)) > impossible + 1:
        reach = min(16 * (impossible + 1), (impossible + distance) // 2)
        if reach:
            nearer = find(all_of(condition, less(term, start + reach + 1), less(start - reach - 1, term)), timeout)
        else:
            nearer = find(substitute([condition], {term: start})[0], timeout)
        if isinstance(nearer, Undecided):
            break
        if nearer is None:
            impossible = reach
        else:
            point = point | {term: start} | nearer
    return point


def _count(terms: Sequence[Term]) -> int:
    return math.prod(term.high - term.low + 1 for term in terms)


def enumerate_first(condition: Value, order: Sequence[Term]) -> Point | None:
    """The smallest point that satisfies the condition, by trying them all. `order` lists every unknown."""
    ranges = [np.array(sorted(range(term.low, term.high + 1), key=abs)) for term in order]
    shape = tuple(map(len, ranges))
    grid = {term: np.broadcast_to(axis, shape).ravel() for term, axis in zip(order, _spread(ranges), strict=True)}
    holds = np.flatnonzero(np.broadcast_to(evaluate(condition, grid), math.prod(shape)))
    return {term: int(values[holds[0]]) for term, values in grid.items()} if len(holds) else None


def _spread(ranges: list[np.ndarray]) -> list[np.ndarray]:
    return [values.reshape(-1, *[1] * (len(ranges) - 1 - i)) for i, values in enumerate(ranges)]
