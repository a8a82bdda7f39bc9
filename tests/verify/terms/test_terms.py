import itertools
import operator
import os
import random

import numpy as np
import pytest

from lanewise.verify.terms import terms
from lanewise.verify.terms.evaluation import evaluate, substitute
from lanewise.verify.terms.linear import Linearised
from lanewise.verify.terms.smtlib import BitVectors, Integers
from lanewise.verify.terms.solver import Undecided, _ask, _without_wraps, enumerate_first, find, find_smallest
from lanewise.verify.terms.terms import all_of, equal, less, negate, unknown

UNKNOWNS = (unknown("a", 0, 11), unknown("b", -5, 6), unknown("c", 3, 9))
POINTS = list(itertools.product(*(range(term.low, term.high + 1) for term in UNKNOWNS)))
COLUMNS = [np.array(column, dtype=object) for column in zip(*POINTS, strict=True)]
CONSTANTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 255, -1, -4, -7, 1 << 31, 1 << 32, (1 << 64) - 8)

# Each operation on terms, and the same on plain ints.
OPERATIONS = [
    *((f, f) for f in (operator.add, operator.add, operator.sub, operator.mul, operator.mul)),
    *((f, f) for f in (operator.and_, operator.or_, operator.xor)),
    *[(terms.divide, lambda a, b: a // b if b else 0), (terms.remainder, lambda a, b: a % b if b else a)] * 2,
    (lambda a, b: terms.signed(a + b, 4), lambda a, b: (a + b + 8) % 16 - 8),
    (lambda a, b: terms.choose(less(a, b), a, b + 1), lambda a, b: a if a < b else b + 1),
    (lambda a, b: terms.any_of(equal(a, b), less(b, 2)), lambda a, b: int(a == b or b < 2)),
    (terms.smaller, min),
    (terms.larger, max),
    (lambda a, b: terms.remainder(-1 - a % 4, -1 - b % 3), lambda a, b: (-1 - a % 4) % (-1 - b % 3)),
    (lambda a, b: a << (b % 4), lambda a, b: a << (b % 4)),
]


def random_term(rng, depth):
    """A term, and its value at every point by Python's own arithmetic."""
    if depth == 0:
        if rng.random() < 0.35:
            constant = rng.choice(CONSTANTS)
            return constant, np.full(len(POINTS), constant, dtype=object)
        which = rng.randrange(3)
        return UNKNOWNS[which], COLUMNS[which]
    symbolic, plain = rng.choice(OPERATIONS)
    (a, a_values), (b, b_values) = random_term(rng, depth - 1), random_term(rng, rng.choice((0, 0, depth - 1)))
    return symbolic(a, b), np.frompyfunc(plain, 2, 1)(a_values, b_values)


def test_simplified_terms_keep_their_values_bounds_and_bits():
    rng = random.Random(0)
    grid = {term: column.astype(np.int64) for term, column in zip(UNKNOWNS, COLUMNS, strict=True)}
    for _ in range(600):
        term, expected = random_term(rng, rng.randrange(1, 6))
        assert (evaluate(term, grid) == expected).all(), term
        low, high = terms.bounds(term)
        assert low <= expected.min() and expected.max() <= high, term
        assert not (expected & ~terms.ones(term)).any(), term
        which = rng.randrange(len(POINTS))
        assert substitute([term], dict(zip(UNKNOWNS, POINTS[which], strict=True))) == [expected[which]]


def test_z3_agrees_with_enumeration():
    rng = random.Random(1)
    verdicts = set()
    for _ in range(40):
        term, values = random_term(rng, rng.randrange(1, 5))
        target = rng.choice(values) + rng.choice((0, 1))
        condition = equal(term, target)
        found = find_smallest(condition, UNKNOWNS)
        assert (found is not None) == (values == target).any(), term
        if found is not None:
            first = enumerate_first(condition, UNKNOWNS)
            assert all(first[name] == value for name, value in found.items())
            assert all(_ask(encoding(condition), 5) is not None for encoding in (BitVectors, Integers, Linearised))
        verdicts.add(found is None)
    assert verdicts == {True, False}


def test_linearising_rules_out_no_point():
    """Its lemmas hold at every point, so pinning the unknowns to one leaves the question satisfiable."""
    rng = random.Random(2)
    for _ in range(int(os.environ.get("LANEWISE_EXAMPLES", "60"))):
        (a, x), (b, y), (c, z) = (random_term(rng, rng.randrange(4)) for _ in range(3))
        which = rng.randrange(len(POINTS))
        pinned = [equal(term, value) for term, value in zip(UNKNOWNS, POINTS[which], strict=True)]
        ordered = less(a, c) if x[which] < z[which] else negate(less(a, c))
        condition = all_of(*pinned, ordered, equal(a * b - c * b, (x * y - z * y)[which]))
        assert _ask(Linearised(condition), 5) is not None, condition


def test_linearising_bounds_an_index_into_a_strided_matrix():
    rows, columns, pitch = (terms.multiple(name, 1, 2**31) for name in ("rows", "columns", "pitch"))
    i, j = unknown("i", 0, 2**31), unknown("j", 0, 2**31)
    inside = all_of(less(i, rows), less(j, columns), columns <= pitch)
    assert _ask(Linearised(all_of(inside, i * pitch + j >= rows * pitch)), 1) is None


def test_the_limit_is_a_count_of_work_and_not_a_time(monkeypatch):
    import z3

    options, original = {}, z3.Solver.set
    monkeypatch.setattr(
        z3.Solver, "set", lambda self, key, value: (options.update({key: value}), original(self, key, value))
    )
    assert find(equal(UNKNOWNS[0] ^ UNKNOWNS[2], 13), timeout=86400)
    assert list(options) == ["rlimit"] and 0 < options["rlimit"] < 2**32


def test_the_smallest_counterexample_is_found_in_a_large_range():
    n, k = unknown("n", 0, 2**31 - 1), unknown("k", -(2**20), 2**20)
    wraps = all_of(negate(equal(terms.signed(12 * n, 32), 12 * n)), less(k, -77))
    assert find_smallest(wraps, [n, k]) == {n: -(-(2**31) // 12), k: -78}


def test_reaching_the_limit_is_not_a_proof():
    p, q = unknown("p", 2, 2**62), unknown("q", 2, 2**62)
    assert isinstance(find(equal(p * q, (2**61 - 1) * 1000000000000000003), timeout=0.05), Undecided)


def test_a_term_has_no_truth_value():
    with pytest.raises(TypeError):
        bool(UNKNOWNS[0] < 3)


@pytest.mark.parametrize(("guarded", "wraps"), [(True, False), (False, True)])
def test_a_wraparound_is_dropped_only_where_other_facts_rule_it_out(guarded, wraps):
    a, b, pitch = (terms.unknown(name, 1, 1 << 20) for name in ("a", "b", "pitch"))
    row = terms.unsigned(a - b, 32)
    condition = terms.all_of(terms.less(pitch * pitch, row * pitch), terms.less(b, a) if guarded else 1)
    assert (row in terms.walk(_without_wraps(condition, 1))) == wraps
