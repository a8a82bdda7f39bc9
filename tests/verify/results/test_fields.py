"""The arithmetic of a proof: exact in its fields, with bounds that hold and points that cannot be aimed at."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest

import lanewise as lw
from lanewise.verify.errors import Unfollowable
from lanewise.verify.results import fields, nodes as n
from lanewise.verify.results.graph import Graph
from support.results import named


def random_graph(seed, size):
    """A graph, its three inputs, and for each node its exact value as a function of theirs. Even seeds are rational."""
    choose, graph = random.Random(seed), Graph()
    first = len(graph)
    graph.inputs(3, -3, 5)
    known = [(first + i, lambda x, i=i: x[i]) for i in range(3)]
    known += [(int(graph.constant(c)), lambda x, c=c: Fraction(c)) for c in (0, 1, -1, 0.375, -7, 2.0**70, 1e-30)]

    def another(first, second, third):
        (a, f), (b, g), (c, h) = first, second, third
        return [
            (graph.fma(a, b, c), lambda x: f(x) * g(x) + h(x)),
            (graph.sub(a, b), lambda x: f(x) - g(x)),
            (graph.mul(a, a), lambda x: f(x) ** 2),
            (graph.dot(np.array([a, b]), np.array([b, c])), lambda x: g(x) * (f(x) + h(x))),
            (graph.div(a, graph.fma(b, b, n.ONE)), lambda x: f(x) / (g(x) ** 2 + 1)),
            (graph.maximum(a, b), lambda x: max(f(x), g(x))),
            (graph.select(graph.compare("le", a, b), c, a), lambda x: h(x) if f(x) <= g(x) else f(x)),
        ][choose.randrange(7 if seed % 2 else 5)]

    for _ in range(size):
        node, exact = another(*choose.choices(known, k=3))
        known.append((int(node), exact))
    return graph, range(first, first + 3), known


@pytest.mark.parametrize("seed", range(0, 24, 2))
def test_a_fingerprint_is_the_exact_value_modulo_the_prime(seed):
    graph, inputs, known = random_graph(seed, 12)
    primes, roots = [fields.random_prime(), 2**61 + 15], np.array([node for node, _ in known])
    values = fields.evaluate(graph, graph.cone(roots), roots, primes, True)
    for column, prime in zip(values.T.tolist(), primes, strict=True):
        plain = [value * pow(2, -64, prime) % prime for value in column]
        for node, exact in known:
            wanted = exact([Fraction(plain[i]) for i in inputs])
            assert plain[node] == wanted.numerator * pow(wanted.denominator, -1, prime) % prime


@pytest.mark.parametrize("seed", range(24))
def test_every_value_keeps_its_bounds(seed):
    graph, _, known = random_graph(seed, 16)
    for point in np.random.default_rng(seed).integers(-3, 6, (12, 3)).tolist():
        for node, exact in known:
            value, (low, high) = exact(list(map(Fraction, point))), graph.bounds(node)
            assert float(low) <= value <= float(high) and not (value == 0 and graph.has(node, n.NONZERO))


def test_primes_are_prime_and_new_each_time():
    small = [k for k in range(2, 2000) if all(k % d for d in range(2, math.isqrt(k) + 1))]
    assert [k for k in range(2, 2000) if fields.is_prime(k)] == small
    assert fields.is_prime(2**61 - 1) and not fields.is_prime(3825123056546413051)  # which fools the bases up to 23
    found = set()
    for _ in range(8):
        random.seed(0), np.random.seed(0)
        found.add(fields.random_prime())
    assert len(found) == 8 and all(2**61 < prime < 2**62 for prime in found)
    drawn = fields.random_elements(4096, [2**61 + 15])
    assert drawn.min() > 0 and 0.99 * 2**61 < drawn.max() < 2**61 + 15 and len(np.unique(drawn)) == 4096


def squared(times):
    graph = Graph()
    node = len(graph)
    graph.inputs(1, -np.inf, np.inf)
    for _ in range(times):
        node = graph.mul(node, node)
    return fields.fields_needed(graph, graph.cone(node))


def test_a_higher_degree_takes_more_fields_until_none_will_do():
    for times in (1, 20, 35, 45):
        assert (2.0**times / 2**61) ** squared(times) <= 2.0**-60
    assert squared(1) == 2 < squared(45)
    with pytest.raises(Unfollowable, match="too high a degree"):
        squared(61)


def test_a_kernel_of_too_high_a_degree_is_unknown():
    body = "ld.global.f32 %r1, [%w0];" + "mul.f32 %r1, %r1, %r1;" * 61 + "st.global.f32 [%w0], %r1;"
    proof = lw.prove_result(named(body, x=np.zeros(32, np.float32)), "x = x * x")
    assert proof.verdict == "unknown" and "too high a degree" in proof.detail
