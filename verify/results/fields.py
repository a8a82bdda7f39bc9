"""Tells whether two nodes are the same function, by valuing a graph at random points of random prime fields.

docs/results.md derives the chance of error. The randomness is the operating system's, drawn once the graph is made.
"""

from __future__ import annotations

import math
import os
import secrets
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy import ndarray as Array

from lanewise.sim.numerics.compiled import compiled, intrinsic
from lanewise.verify.errors import Unfollowable

from .graph import Graph
from .nodes import (
    CONSTANT,
    DOT,
    EITHER,
    EXP2,
    FMA,
    INPUT,
    MAX,
    RECIPROCAL,
    SELECT,
    NodeArrays,
    mixed,
    value_of,
)

ERROR_BITS = 60
MAX_FIELDS = 8
READINGS = 2  # of a kernel's own constants, each of which is a chance to err
_CHANCE_BITS = 59  # a polynomial of size s that is not zero vanishes in one field with a chance below s / 2^59
_MAX_VISITS = 1 << 27  # to the operands of maxima; the maxima that are left after that equal nothing else
_WITNESSES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)  # enough for Miller and Rabin's test below 2^64


class PrimeFields(NamedTuple):
    """Elements are kept times 2^64, in Montgomery's form."""

    primes: Array
    inverses: Array  # of each prime, modulo 2^64
    ones: Array
    squares: Array  # 2^128


class FunctionTable(NamedTuple):
    """A random function, drawn as it is needed: entry i has the value `values[i]`."""

    slots: Array  # an entry + 1, or 0
    kinds: Array
    arguments: Array
    values: Array
    used: Array


class SetWalk(NamedTuple):
    """Scratch for finding the operands of maxima."""

    seen: Array  # by node and by entry: the latest maximum that has reached it
    counted: Array
    waiting: Array
    visits: Array


def is_prime(number: int) -> bool:
    if any(number % witness == 0 for witness in _WITNESSES):
        return number in _WITNESSES
    twos = ((number - 1) & (1 - number)).bit_length() - 1
    for witness in _WITNESSES:
        powers = [pow(witness, (number - 1) >> twos - i, number) for i in range(twos)]
        if powers[0] != 1 and number - 1 not in powers:
            return False
    return True


def random_prime() -> int:
    """Each between 2^61 and 2^62 is as likely as any other."""
    while not is_prime(number := 1 << 61 | secrets.randbits(61) | 1):
        pass
    return number


def random_elements(count: int, primes: list[int]) -> Array:
    """Uniform, and never 0."""
    found = np.zeros((count, len(primes)), np.uint64)
    for column, prime in zip(found.T, primes, strict=True):
        filled = 0
        while filled < count:
            drawn = np.frombuffer(os.urandom(8 * (count - filled)), np.uint64) >> 2
            drawn = drawn[(drawn > 0) & (drawn < prime)]
            column[filled : filled + len(drawn)] = drawn
            filled += len(drawn)
    return found


def fields_needed(graph: Graph, order: Array, compared: int = 0) -> int:
    """How many fields bring the chance that different values of `order` look alike below 2^-60.

    That covers one pair of results, all pairs of functions' arguments, and all pairs of `compared` more values.
    """
    size = _largest_size(graph.arrays, order, np.empty((len(graph), 3)))
    comparisons = READINGS * (2 * (_entries(graph, order) + compared) + 1) ** 2
    gained = _CHANCE_BITS - math.log2(2 * size + 1)
    if not gained * MAX_FIELDS >= ERROR_BITS + math.log2(comparisons):
        raise Unfollowable("its arithmetic is of too high a degree for the chance of error to be bounded")
    return math.ceil((ERROR_BITS + math.log2(comparisons)) / gained)


def _entries(graph: Graph, order: Array) -> int:
    kinds = graph.arrays.kinds[order]
    return int((kinds >= RECIPROCAL).sum() + 3 * (kinds == MAX).sum())


def fingerprints(graph: Graph, order: Array, roots: Array, compared: int, is_exact: bool) -> Array:
    """A row for each node of the graph, which is filled for the roots, and for the operands of all but maxima.

    `order` is the cone of the roots. `is_exact` says how to read the constants that a kernel works out.
    """
    primes = [random_prime() for _ in range(fields_needed(graph, order, compared))]
    return evaluate(graph, order, roots, primes, is_exact)


def evaluate(graph: Graph, order: Array, roots: Array, primes: list[int], is_exact: bool) -> Array:
    rows = [(p, pow(p, -1, 1 << 64), (1 << 64) % p, (1 << 128) % p) for p in primes]
    fields = PrimeFields(*np.array(rows, np.uint64).T.copy())
    arrays, count = graph.arrays, _entries(graph, order)
    table = FunctionTable(
        np.zeros(2 << count.bit_length(), np.int32),
        np.zeros(count, np.int32),
        np.zeros((count, len(primes)), np.uint64),
        random_elements(count, primes),
        np.zeros(1, np.int64),
    )
    values = np.zeros((len(graph), len(primes)), np.uint64)
    inputs = order[arrays.kinds[order] == INPUT]
    values[inputs] = random_elements(len(inputs), primes)
    if (is_maximum := arrays.kinds[order] == MAX).any():  # one that is only an operand of others is seen through
        is_used = np.zeros(len(graph), bool)
        is_used[roots[roots >= 0]] = True
        _note_uses(arrays, order, is_used)
        order = order[is_used[order] | ~is_maximum]
    walk = SetWalk(*(np.zeros(size, np.int64) for size in (len(graph), count, count + 2, 1)))
    if (node := _evaluate(arrays, order, fields, table, walk, is_exact, values)) >= 0:
        raise DividesByZero(node)
    return values


class DividesByZero(Exception):
    """The argument is the reciprocal's node. Its divisor is always 0, but for a negligible chance."""


@compiled(_nrt=False)
def _largest_size(nodes: NodeArrays, order: Array, sizes: Array) -> float:
    """A node is N / D. The size of a polynomial is log2 of the sum of its coefficients' magnitudes, with each variable
    counting as 2. D's coefficients are integers, and 2^e makes N's so. Each node keeps bounds on N's size less D's, on
    D's size, and on e."""
    largest = 1.0
    for node in order:
        kind, a, b, c = nodes.kinds[node], nodes.operands[node, 0], nodes.operands[node, 1], nodes.operands[node, 2]
        excess, below, twos = 1.0, 1.0 * (kind == EXP2), 0.0  # a variable, or the reciprocal of one
        if kind == CONSTANT:
            exponent = math.frexp(value_of(nodes.operands, node))[1]
            is_whole = value_of(nodes.operands, node) % 1 == 0
            excess, twos = max(exponent, 0.0), 0.0 if is_whole else 53.0 - exponent
        elif kind == RECIPROCAL:
            excess, below = -sizes[a, 0], sizes[a, 0] + sizes[a, 1] + sizes[a, 2]
        elif kind == FMA:
            excess = max(sizes[a, 0] + sizes[b, 0], sizes[c, 0]) + 1
            below, twos = sizes[a, 1] + sizes[b, 1] + sizes[c, 1], max(sizes[a, 2] + sizes[b, 2], sizes[c, 2])
        elif kind == DOT:
            excess, below, twos = sizes[c, 0], sizes[c, 1], sizes[c, 2]
            for k in range(1, nodes.pool[a] + 1):
                x, y = nodes.pool[a + k], nodes.pool[b + k]
                excess, twos = max(excess, sizes[x, 0] + sizes[y, 0]), max(twos, sizes[x, 2] + sizes[y, 2])
                below += sizes[x, 1] + sizes[y, 1]
            excess += math.log2(nodes.pool[a] + 1.0)
        elif kind == SELECT:  # a + c * (b - a), over the product of the three denominators
            excess = max(sizes[a, 0], sizes[b, 0]) + max(sizes[c, 0], 0.0) + 2
            below, twos = sizes[a, 1] + sizes[b, 1] + sizes[c, 1], max(sizes[a, 2], sizes[b, 2]) + sizes[c, 2]
        elif kind in (EITHER, MAX):  # one of its operands, or a variable
            excess = max(sizes[a, 0], sizes[b, 0], 1.0)
            below, twos = max(sizes[a, 1], sizes[b, 1]), max(sizes[a, 2], sizes[b, 2])
        sizes[node, 0], sizes[node, 1], sizes[node, 2] = excess, below, twos
        size = max(excess, 0.0) + below + twos
        if not size < 2.0**_CHANCE_BITS:
            return 2.0**_CHANCE_BITS
        largest = max(largest, size, 32.0 * (kind == MAX))  # the sum that stands for a set has under 2^30 variables
    return largest


@compiled(_nrt=False)
def _note_uses(nodes: NodeArrays, order: Array, is_used: Array) -> None:
    for node in order:
        kind, a, b, c = nodes.kinds[node], nodes.operands[node, 0], nodes.operands[node, 1], nodes.operands[node, 2]
        if kind == DOT:
            is_used[c] = True
            for k in range(1, nodes.pool[a] + 1):
                is_used[nodes.pool[a + k]] = is_used[nodes.pool[b + k]] = True
        elif kind > DOT and kind != MAX:
            is_used[a] = is_used[c] = is_used[b if kind < RECIPROCAL else a] = True


@intrinsic
def _high(typing: Any, a: Any, b: Any) -> Any:
    """The upper half of a product."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = arguments[0].type
        wide = type(word)(128)
        product = builder.mul(*(builder.zext(argument, wide) for argument in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), word)

    return types.uint64(types.uint64, types.uint64), emit


@compiled(forceinline=True)
def _minus(a: int, b: int, prime: int) -> int:
    return min(a - b, a - b + prime)  # whichever did not wrap


@compiled(forceinline=True)
def _plus(a: int, b: int, prime: int) -> int:
    return min(a + b, a + b - prime)


@compiled(forceinline=True)
def _times(a: int, b: int, prime: int, inverse: int) -> int:
    return _minus(_high(a, b), _high(a * b * inverse, prime), prime)


@compiled(_nrt=False)
def _power(fields: PrimeFields, field: int, base: int, exponent: int) -> int:
    prime, inverse, found = fields.primes[field], fields.inverses[field], fields.ones[field]
    while exponent:
        found = _times(found, base, prime, inverse) if exponent & 1 else found
        base, exponent = _times(base, base, prime, inverse), exponent >> 1
    return found


@compiled(_nrt=False)
def _reciprocal(fields: PrimeFields, field: int, value: int) -> int:
    return _power(fields, field, value, np.int64(fields.primes[field]) - 2)


@compiled(_nrt=False)
def _number(fields: PrimeFields, field: int, value: float) -> int:
    prime, inverse, one = fields.primes[field], fields.inverses[field], fields.ones[field]
    fraction, exponent = math.frexp(abs(value))
    half = (one + prime * (one & np.uint64(1))) >> np.uint64(1)
    scale = _power(fields, field, half if exponent < 53 else _plus(one, one, prime), np.int64(abs(exponent - 53)))
    whole = _times(np.uint64(fraction * 2.0**53), fields.squares[field], prime, inverse)
    size = _times(whole, scale, prime, inverse)
    return _minus(np.uint64(0), size, prime) if value < 0 else size


@compiled(_nrt=False)
def _entry(table: FunctionTable, kind: int, argument: Array, adds: bool | np.bool_) -> int:
    """-1 if there is none, and none is to be added."""
    last = len(table.slots) - 1
    slot = mixed(mixed(0, kind), argument[0]) & last
    while table.slots[slot]:
        entry = int(table.slots[slot]) - 1
        is_same = table.kinds[entry] == kind
        for field in range(len(argument)):
            is_same &= table.arguments[entry, field] == argument[field]
        if is_same:
            return entry
        slot = slot + 1 & last
    if not adds:
        return -1
    entry = table.used[0]
    table.slots[slot], table.kinds[entry], table.used[0] = entry + 1, kind, entry + 1
    for field in range(len(argument)):
        table.arguments[entry, field] = argument[field]
    return entry


@compiled(_nrt=False)
def _arithmetic(nodes: NodeArrays, node: int, fields: PrimeFields, field: int, values: Array) -> int:
    kind, a, b, c = nodes.kinds[node], nodes.operands[node, 0], nodes.operands[node, 1], nodes.operands[node, 2]
    prime, inverse = fields.primes[field], fields.inverses[field]
    if kind == DOT:
        value = values[c, field]
        for k in range(1, nodes.pool[a] + 1):
            product = _times(values[nodes.pool[a + k], field], values[nodes.pool[b + k], field], prime, inverse)
            value = _plus(value, product, prime)
        return value
    if kind == FMA:
        return _plus(_times(values[a, field], values[b, field], prime, inverse), values[c, field], prime)
    if kind == SELECT:
        gap = _minus(values[b, field], values[a, field], prime)
        return _plus(_times(gap, values[c, field], prime, inverse), values[a, field], prime)
    if kind == RECIPROCAL:
        return _reciprocal(fields, field, values[a, field])
    number = value_of(nodes.operands, node)
    return _number(fields, field, number if abs(number) < np.inf else 0.0)  # infinities are compared by their nodes


@compiled(_nrt=False)
def _function(nodes: NodeArrays, node: int, fields: PrimeFields, table: FunctionTable, values: Array) -> None:
    """Any function at all, except that 2^0 is 1 and 2^-x is the reciprocal of 2^x."""
    kind, a, own = np.int64(nodes.kinds[node]), nodes.operands[node, 0], values[node]
    is_zero, opposite = kind == EXP2, -1
    for field in range(len(own)):
        own[field] = _minus(np.uint64(0), values[a, field], fields.primes[field])
        is_zero = is_zero and own[field] == 0
    if kind == EXP2:
        opposite = _entry(table, kind, own, np.bool_(False))
    entry = _entry(table, kind | nodes.operands[node, 1] << 8, values[a], opposite < 0)
    for field in range(len(own)):
        if is_zero:
            own[field] = fields.ones[field]
        elif opposite >= 0:
            own[field] = _reciprocal(fields, field, table.values[opposite, field])
        else:
            own[field] = table.values[entry, field]


@compiled(_nrt=False)
def _maximum(
    nodes: NodeArrays, node: int, fields: PrimeFields, table: FunctionTable, walk: SetWalk, values: Array
) -> None:
    """A function of the set of its operands' values, in any order: of a sum with a variable for each."""
    own, left, distinct, last = values[node], 1, 0, node
    walk.waiting[0] = node
    while left and walk.visits[0] < _MAX_VISITS:
        left, walk.visits[0] = left - 1, walk.visits[0] + 1
        top = walk.waiting[left]
        if nodes.kinds[top] == MAX:
            for operand in nodes.operands[top, :2]:
                if walk.seen[operand] != node:
                    walk.seen[operand], walk.waiting[left], left = node, operand, left + 1
            continue
        entry = _entry(table, np.int64(INPUT), values[top], np.bool_(True))
        if walk.counted[entry] != node:
            walk.counted[entry], distinct, last = node, distinct + 1, top
            for field in range(len(own)):
                own[field] = _plus(own[field], table.values[entry, field], fields.primes[field])
    if left:
        entry, table.used[0] = table.used[0], table.used[0] + 1
    else:
        entry = _entry(table, np.int64(MAX), own, np.bool_(True))
    for field in range(len(own)):
        own[field] = values[last, field] if distinct == 1 and not left else table.values[entry, field]


@compiled(_nrt=False)
def _evaluate(
    nodes: NodeArrays,
    order: Array,
    fields: PrimeFields,
    table: FunctionTable,
    walk: SetWalk,
    is_exact: bool,
    values: Array,
) -> int:
    """Returns a reciprocal of 0, or else -1."""
    for node in order:
        kind, a, b = nodes.kinds[node], nodes.operands[node, 0], nodes.operands[node, 1]
        if kind == MAX:
            _maximum(nodes, node, fields, table, walk, values)
        elif kind > RECIPROCAL:
            _function(nodes, node, fields, table, values)
        elif kind != INPUT:
            for field in range(len(fields.primes)):
                if kind == RECIPROCAL and values[a, field] == 0:
                    return node
                if kind == EITHER:
                    values[node, field] = values[a if is_exact else b, field]
                else:
                    values[node, field] = _arithmetic(nodes, node, fields, np.int64(field), values)
    return -1
