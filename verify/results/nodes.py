"""The nodes of a graph of real arithmetic, and the compiled routines that add them and walk them.

A node is a number. Its operands are lower numbers, and no two nodes have the same kind and operands. Each has bounds,
which are whole numbers or infinite so that arithmetic on them is exact.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.numerics.compiled import compiled

# Kinds, with their operands a, b and c.
INPUT = 0
CONSTANT = 1  # a and b are the halves of a double
DOT = 2  # c + the sum of products of the rows at a and b in the pool
FMA = 3  # a * b + c
SELECT = 4  # b where c is 1, and a where it is 0
EITHER = 5  # a constant that the kernel works out: a if that is exact, and b as it is rounded
PAIR = 6  # a and b in the halves of a byte, for its mark; no other node is made of one
MAX = 7
RECIPROCAL = 8  # this and all that follow have one operand
EXP2, LOG2, SQRT, TANH, SIN, COS, FLOOR = range(9, 16)
POSITIVE = 16  # 1 if a > 0, else 0
BIT = 17  # bit number b of the integer a
DECODED = 18  # the float whose code is the integer a, in format number b of codes.py
GUARDED_RECIPROCAL = 19  # of what may be 0 where a selection discards it; nothing cancels with it

# The first nodes.
ZERO, ONE, INFINITY, MINUS_INFINITY, MINUS_ONE = range(5)

# Flags.
NONZERO = 1
SHIFTED = 2  # it is a maximum or a floor, or a sum or product with one: what a softmax takes from its scores
DROPPED = 4  # a node that used it was simplified away, and is what it is only if this one is defined
ASSEMBLED = 8  # a DOT of bits with their weights

_EXACT = 2.0**52


class NodeArrays(NamedTuple):
    kinds: Array
    flags: Array
    operands: Array
    bounds: Array
    table: Array  # open addressing: a node + 1, or 0
    pool: Array  # rows, each after its length
    row_table: Array  # a row's place + 1, or 0
    counts: Array  # of nodes, of the pool's words and of rows


@compiled(forceinline=True)
def mixed(state: int, word: int) -> int:
    product = (np.uint64(state) ^ np.uint64(word)) * np.uint64(0x9E3779B97F4A7C15)
    return np.int64((product ^ product >> np.uint64(29)) >> np.uint64(1))  # type: ignore[return-value]


@compiled(forceinline=True)
def value_of(operands: Array, node: int) -> float:
    """Of a constant."""
    bits = np.int64(operands[node, 1]) << 32 | np.int64(operands[node, 0]) & 0xFFFFFFFF
    return np.int64(bits).view(np.float64)


@compiled(_nrt=False)
def _slot(nodes: NodeArrays, kind: int, a: int, b: int, c: int) -> int:
    """Where the table has this node, or would have."""
    last = len(nodes.table) - 1
    slot = mixed(mixed(mixed(mixed(0, kind), a), b), c) & last
    while nodes.table[slot]:
        node = nodes.table[slot] - 1
        x, y, z = nodes.operands[node, 0], nodes.operands[node, 1], nodes.operands[node, 2]
        if nodes.kinds[node] == kind and x == a and y == b and z == c:
            break
        slot = slot + 1 & last
    return slot


@compiled(forceinline=True)
def _widened(low: float, high: float) -> tuple[float, float]:
    return -np.inf if low < -_EXACT else min(low, _EXACT), np.inf if high > _EXACT else max(high, -_EXACT)


@compiled(forceinline=True)
def _times(x: float, y: float) -> float:
    return 0.0 if x == 0 or y == 0 else x * y


@compiled(_nrt=False)
def _plus_product(
    nodes: NodeArrays, low: float, high: float, nonzero: bool, a: int, b: int
) -> tuple[float, float, bool]:
    """The bounds of a sum, and whether it cannot be 0, after a * b is added to it."""
    w, x, y, z = nodes.bounds[a, 0], nodes.bounds[a, 1], nodes.bounds[b, 0], nodes.bounds[b, 1]
    corners = _times(w, y), _times(w, z), _times(x, y), _times(x, z)
    least, most = _widened(max(min(corners), 0.0) if a == b else min(corners), max(corners))
    own = nodes.flags[a] & nodes.flags[b] & NONZERO != 0
    has_one_sign = min(low, least) >= 0 or max(high, most) <= 0
    nonzero = own if low == high == 0 else nonzero if least == most == 0 else has_one_sign and (own or nonzero)
    low, high = _widened(low + least, high + most)
    return low, high, nonzero


@compiled(_nrt=False)
def _bounds(nodes: NodeArrays, kind: int, a: int, b: int, c: int) -> tuple[float, float, bool]:
    """They hold wherever each divisor is not 0, and each root and logarithm is defined."""
    bounds, flags = nodes.bounds, nodes.flags
    if kind == FMA:
        return _plus_product(nodes, bounds[c, 0], bounds[c, 1], flags[c] & NONZERO != 0, a, b)
    if kind == DOT:
        low, high, nonzero = bounds[c, 0], bounds[c, 1], flags[c] & NONZERO != 0
        for k in range(1, nodes.pool[a] + 1):
            low, high, nonzero = _plus_product(nodes, low, high, nonzero, nodes.pool[a + k], nodes.pool[b + k])
            if low == -np.inf and high == np.inf and not nonzero:
                break
        return low, high, nonzero
    low, high, nonzero = bounds[a, 0], bounds[a, 1], flags[a] & NONZERO != 0
    if kind <= MAX:
        least, most, own = bounds[b, 0], bounds[b, 1], flags[b] & NONZERO != 0
        if kind != MAX:
            return min(low, least), max(high, most), nonzero and own
        return max(low, least), max(high, most), (nonzero and (own or low >= 0)) or (own and least >= 0)
    if kind == RECIPROCAL:
        return 0.0 if low >= 0 else -np.inf, 0.0 if high <= 0 and low < 0 else np.inf, True
    if kind in (EXP2, SQRT):
        return 0.0, np.inf, kind == EXP2 or nonzero
    if kind in (LOG2, DECODED):
        return -np.inf, np.inf, False
    if kind == FLOOR:
        return low, high, False
    if kind == POSITIVE:
        return 1.0 if low >= 0 and nonzero else 0.0, 0.0 if high <= 0 else 1.0, False
    return 0.0 if kind == BIT else -1.0, 1.0, False


@compiled(_nrt=False)
def _append(nodes: NodeArrays, slot: int, kind: int, a: int, b: int, c: int) -> int:
    node = nodes.counts[0]
    nodes.kinds[node], nodes.table[slot], nodes.counts[0] = kind, node + 1, node + 1
    nodes.operands[node, 0], nodes.operands[node, 1], nodes.operands[node, 2] = a, b, c
    return node


@compiled(_nrt=False)
def _constant(nodes: NodeArrays, value: float) -> int:
    bits = np.float64(value + 0.0).view(np.int64)  # there is no negative zero
    a, b = np.int64(np.int32(bits)), bits >> 32
    slot = _slot(nodes, np.int64(CONSTANT), a, b, np.int64(0))
    if nodes.table[slot]:
        return nodes.table[slot] - 1
    node = _append(nodes, slot, np.int64(CONSTANT), a, b, np.int64(0))
    nodes.bounds[node, 0], nodes.bounds[node, 1] = _widened(np.floor(value), np.ceil(value))
    nodes.flags[node] = NONZERO * (value != 0)
    return node


@compiled(_nrt=False)
def add_constants(nodes: NodeArrays, values: Array, found: Array) -> None:
    for i in range(len(values)):
        found[i] = _constant(nodes, values[i])


@compiled(_nrt=False)
def _flag_operands(nodes: NodeArrays, flags: Array, flag: int, kind: int, a: int, b: int, c: int) -> None:
    if kind == DOT:
        for k in range(1, nodes.pool[a] + 1):
            flags[nodes.pool[a + k]] |= flag
            flags[nodes.pool[b + k]] |= flag
    elif kind > DOT:
        flags[a] |= flag
        flags[b if kind < RECIPROCAL else a] |= flag
    if kind >= DOT:
        flags[c] |= flag


@compiled(_nrt=False)
def add_nodes(nodes: NodeArrays, kind: int, operands: Array, found: Array) -> None:
    """A negative operand is not a node, and is the result. A node that its bounds fix is that constant.

    An FMA with an infinity in it gives `INFINITY`, for the caller to work out.
    """
    for i in range(len(found)):
        a, b, c = np.int64(operands[0, i]), np.int64(operands[1, i]), np.int64(operands[2, i])
        if min(a, b, c) < 0:
            found[i] = min(a, b, c)
            continue
        if kind == FMA:
            a, b = min(a, b), max(a, b)
            if a >> 1 == 1 or b >> 1 == 1 or c >> 1 == 1:
                found[i] = INFINITY
                continue
            if (a == ONE and c == ZERO) or (a == ZERO and b <= MINUS_ONE):
                found[i] = b if a == ONE else c
                continue
            if a == ONE:  # a sum, whose terms commute too
                b, c = min(b, c), max(b, c)
        slot = _slot(nodes, kind, a, b, c)
        if nodes.table[slot]:
            found[i] = nodes.table[slot] - 1
            continue
        low, high, nonzero = _bounds(nodes, kind, a, b, c)
        if low == high:
            _flag_operands(nodes, nodes.flags, np.int64(DROPPED), kind, a, b, c)
            found[i] = _constant(nodes, low)
            continue
        node = found[i] = _append(nodes, slot, kind, a, b, c)
        inherited = (nodes.flags[a] | nodes.flags[b] | nodes.flags[c]) & SHIFTED if kind == FMA else 0
        nodes.bounds[node, 0], nodes.bounds[node, 1] = low, high
        nodes.flags[node] = NONZERO * (nonzero or low > 0 or high < 0) | SHIFTED * (kind in (MAX, FLOOR)) | inherited


@compiled(_nrt=False)
def _row_slot(nodes: NodeArrays, start: int) -> int:
    pool, last, state = nodes.pool, len(nodes.row_table) - 1, 0
    for k in range(pool[start] + 1):
        state = mixed(state, pool[start + k])
    slot = state & last
    while nodes.row_table[slot]:
        other, k = nodes.row_table[slot] - 1, 0
        while k <= pool[start] and pool[start + k] == pool[other + k]:
            k += 1
        if k > pool[start]:
            break
        slot = slot + 1 & last
    return slot


@compiled(_nrt=False)
def add_rows(nodes: NodeArrays, rows: Array, found: Array) -> None:
    """The place of each in the pool, or its lowest item if that is negative."""
    for i in range(len(rows)):
        start, lowest = nodes.counts[1], 0
        nodes.pool[start] = rows.shape[1]
        for k in range(rows.shape[1]):
            nodes.pool[start + 1 + k], lowest = rows[i, k], min(lowest, rows[i, k])
        slot = _row_slot(nodes, start)
        if lowest == 0 and not nodes.row_table[slot]:
            nodes.row_table[slot] = start + 1
            nodes.counts[1] += rows.shape[1] + 1
            nodes.counts[2] += 1
        found[i] = lowest or nodes.row_table[slot] - 1


@compiled(_nrt=False)
def fill_table(nodes: NodeArrays) -> None:
    for node in range(nodes.counts[0]):
        if nodes.kinds[node] != INPUT:
            a, b, c = nodes.operands[node, 0], nodes.operands[node, 1], nodes.operands[node, 2]
            nodes.table[_slot(nodes, np.int64(nodes.kinds[node]), np.int64(a), np.int64(b), np.int64(c))] = node + 1


@compiled(_nrt=False)
def fill_row_table(nodes: NodeArrays) -> None:
    start = np.int64(0)
    while start < nodes.counts[1]:
        nodes.row_table[_row_slot(nodes, start)] = start + 1
        start += nodes.pool[start] + 1


@compiled(_nrt=False)
def spread(nodes: NodeArrays, reached: Array, is_strict: bool) -> None:
    """From the nodes that are 1 in `reached` to all that they are made of; if strict, not to what is selected."""
    for node in range(len(reached) - 1, -1, -1):
        if reached[node]:
            a, b, c = nodes.operands[node, 0], nodes.operands[node, 1], nodes.operands[node, 2]
            kind = np.int64(nodes.kinds[node])
            if is_strict and kind == SELECT:
                reached[c] = 1
            else:
                _flag_operands(nodes, reached, np.int64(1), kind, np.int64(a), np.int64(b), np.int64(c))


@compiled(_nrt=False)
def spread_to_users(nodes: NodeArrays, reached: Array) -> None:
    """From the nodes that are true in `reached` to all that are made of them."""
    for node in range(len(reached)):
        kind, a, b, c = nodes.kinds[node], nodes.operands[node, 0], nodes.operands[node, 1], nodes.operands[node, 2]
        if kind == DOT:
            reached[node] |= reached[c]
            for k in range(1, nodes.pool[a] + 1):
                reached[node] |= reached[nodes.pool[a + k]] | reached[nodes.pool[b + k]]
        elif kind > DOT:
            reached[node] |= reached[a] | reached[b if kind < RECIPROCAL else a] | reached[c]
