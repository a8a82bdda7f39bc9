"""Real arithmetic on whole arrays of nodes.

A negative number in place of a node is minus the number of a reason why the value is not followed, and whatever is made
from it is not followed either. An infinity is never an operand: what is made from one is worked out here.
"""

from __future__ import annotations

import bisect
import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.kernel import Kernel
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.origins.follower import Reasons
from lanewise.sim.program.steps import Step
from lanewise.specs.types import ElementType
from lanewise.verify.errors import Unfollowable

from . import nodes as n
from .nodes import INFINITY, MINUS_INFINITY, MINUS_ONE, ONE, ZERO, NodeArrays

MAX_NODES = 1 << 25
MAX_POOL = 1 << 29
LOG2_E, LN_2 = float(np.float32(math.log2(math.e))), float(np.float32(math.log(2)))
_DEEPEST_SHIFT = 8  # sums and products between an exponential and the maximum in it

Nodes = Any  # an array of nodes, or one
Combine = Callable[[Nodes, Nodes], Array]


def is_infinite(x: Nodes) -> Array:
    return np.right_shift(x, 1) == 1


def _grown(array: Array, length: int) -> Array:
    larger = np.zeros((max(length, 2 * len(array)), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


def _table_for(count: int) -> Array:
    return np.zeros(2 << (2 * count).bit_length(), np.int32)


class Graph:
    def __init__(self) -> None:
        self.reasons = Reasons()
        self.lanes: Lanes | None = None  # that are making nodes now, if a kernel is
        self.left_out: dict[str, int] = {}  # with the first PTX line of each
        self.cuts: list[tuple[Array, int]] = []  # floats whose bytes were parted, and a reason that says where
        # By format and float: the input that has its code, and from which bit on.
        self.fields: dict[ElementType, dict[int, tuple[int, int]]] = {}
        self.literals: dict[object, Array] = {}  # operands that have been read before
        self._starts, self._makers = [0], list[tuple[Kernel, Step] | None]([None])
        self._asked: list[tuple[Array, tuple[Kernel, Step] | None]] = []
        kinds, flags = np.zeros((2, 64), np.uint8)
        words = (_table_for(0), np.zeros(64, np.int32), _table_for(0), np.zeros(3, np.int64))
        self.arrays = NodeArrays(kinds, flags, np.zeros((64, 3), np.int32), np.zeros((64, 2)), *words)
        self.constant([0, 1, np.inf, -np.inf, -1])

    def __len__(self) -> int:
        return int(self.arrays.counts[0])

    def work_for(self, lanes: Lanes | None) -> None:
        if self._starts[-1] == len(self):
            del self._starts[-1], self._makers[-1]
        self.lanes = lanes
        self._starts.append(len(self))
        self._makers.append((lanes.machine.kernel, lanes.step) if lanes else None)

    def maker(self, node: int) -> tuple[Kernel, Step] | None:
        """The instruction that first made a node; or first asked for it, if it is a function that a claim made."""
        first = self._makers[bisect.bisect_right(self._starts, node) - 1]
        return first or next((maker for nodes, maker in self._asked if maker and node in nodes), None)

    def unfollowed(self, why: str) -> int:
        return -self.reasons.number(why, self.lanes)

    def leave_out(self, what: str) -> None:
        """Notes a way in which the graph is not the instruction that is making it. The text has a gap for the line."""
        if self.lanes:
            self.left_out.setdefault(what, self.lanes.step.instruction.line)

    # Looking

    def kind(self, x: Nodes) -> Array:
        """What is not followed counts as an input."""
        return np.where(np.less(x, 0), n.INPUT, self.arrays.kinds.take(x, mode="clip"))

    def has(self, x: Nodes, flag: int) -> Array:
        return np.greater_equal(x, 0) & (self.arrays.flags.take(x, mode="clip") & flag != 0)

    def operands(self, x: Nodes) -> Any:
        """Along a new first axis."""
        return np.moveaxis(self.arrays.operands.take(x, 0, mode="clip"), -1, 0)

    def bounds(self, x: Nodes) -> tuple[Array, Array]:
        found = self.arrays.bounds.take(x, 0, mode="clip")
        return np.where(np.less(x, 0), -np.inf, found[..., 0]), np.where(np.less(x, 0), np.inf, found[..., 1])

    def within(self, x: Nodes, low: float, high: float) -> Array:
        least, most = self.bounds(x)
        return (least >= low) & (most <= high)

    def is_positive(self, x: Nodes) -> Array:
        return self.has(x, n.NONZERO) & (self.bounds(x)[0] >= 0)

    def value(self, x: Nodes) -> Array:
        """Of constants, and NaN for the rest."""
        halves = np.ascontiguousarray(self.arrays.operands.take(x, 0, mode="clip")[..., :2])
        return np.where(self.kind(x) == n.CONSTANT, halves.view(np.float64)[..., 0], np.nan)

    def row(self, place: int) -> Array:
        return self.arrays.pool[place + 1 :][: self.arrays.pool[place]]

    def cone(self, *roots: Nodes, is_strict: bool = False) -> Array:
        """The roots and all that they are made of, in order. If strict, without what a selection may discard."""
        reached = np.zeros(len(self), np.uint8)
        for some in map(np.asarray, roots):
            reached[some[some >= 0]] = 1
        n.spread(self.arrays, reached, is_strict)
        return np.flatnonzero(reached)

    def parts(self, node: int) -> list[int]:
        """What one node is made of directly."""
        kind, (a, b, c) = self.arrays.kinds[node], self.arrays.operands[node].tolist()
        if kind == n.DOT:
            return [*self.row(a).tolist(), *self.row(b).tolist(), c]
        return [] if kind < n.DOT else [a, b, c] if kind < n.RECIPROCAL else [a]

    def with_kind(self, x: Array, kind: int) -> Graph:
        """A copy to look at, in which these nodes are of another kind."""
        twin = copy.copy(self)
        twin.arrays = self.arrays._replace(kinds=self.arrays.kinds.copy())
        twin.arrays.kinds[x] = kind
        return twin

    # Making room

    def _reserve(self, count: int) -> None:
        arrays, needed = self.arrays, len(self) + count
        if needed > MAX_NODES:
            raise Unfollowable(f"it takes over {MAX_NODES:,} values to follow; prove it at a smaller shape")
        if needed > len(arrays.kinds):
            names = ("kinds", "flags", "operands", "bounds")
            self.arrays = arrays._replace(**{name: _grown(getattr(arrays, name), needed) for name in names})
        if 2 * needed > len(arrays.table):
            self.arrays = self.arrays._replace(table=_table_for(needed))
            n.fill_table(self.arrays)

    def _rows(self, rows: Array) -> Array:
        flat = np.ascontiguousarray(rows, np.int32).reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
        words, count = self.arrays.counts[1] + flat.size + len(flat), int(self.arrays.counts[2]) + len(flat)
        if words > MAX_POOL:
            raise Unfollowable(f"its products have over {MAX_POOL:,} factors; prove it at a smaller shape")
        if words > len(self.arrays.pool):
            self.arrays = self.arrays._replace(pool=_grown(self.arrays.pool, words))
        if 2 * count > len(self.arrays.row_table):
            self.arrays = self.arrays._replace(row_table=_table_for(count))
            n.fill_row_table(self.arrays)
        found = np.empty(len(flat), np.int32)
        n.add_rows(self.arrays, flat if flat.flags.writeable else flat.copy(), found)
        return found.reshape(rows.shape[:-1])

    def _make(self, kind: int, a: Nodes, b: Nodes = ZERO, c: Nodes = ZERO, unless: Nodes = False) -> Array:
        """Where `unless` holds no node is made, and the result is meaningless."""
        shape = np.broadcast(a, b, c, unless).shape
        self._reserve(math.prod(shape))
        operands, found = np.empty((3, *shape), np.int32), np.empty(shape, np.int32)
        operands[0], operands[1], operands[2] = a if unless is False else np.where(unless, -1, a), b, c
        n.add_nodes(self.arrays, kind, operands.reshape(3, -1), found.reshape(-1))
        return found

    def _drop(self, where: Array | np.bool_, *operands: Nodes) -> None:
        for x in operands:
            x, chosen = np.broadcast_arrays(x, where)
            self.arrays.flags[x[chosen & (x >= 0)]] |= n.DROPPED

    def take_dropped(self) -> Array:
        """The nodes that were simplified away since the last call."""
        dropped = np.flatnonzero(self.arrays.flags & n.DROPPED)
        self.arrays.flags[dropped] ^= n.DROPPED
        return dropped

    def _known_within(self, x: Array, low: float, high: float) -> Array:
        """For what holds of a node, and does not follow from its operands' bounds."""
        self.arrays.bounds[x[x >= 0]] = self.arrays.bounds[x[x >= 0]].clip(low, high)
        return x

    # Leaves

    def inputs(self, count: int, low: float, high: float) -> None:
        """Gives the next `count` numbers to inputs."""
        self._reserve(count)
        self.arrays.bounds[len(self) : len(self) + count] = low, high
        self.arrays.counts[0] += count

    def constant(self, values: Any) -> Array:
        values = np.array(values, np.float64)
        self._reserve(values.size)
        found, is_nan = np.empty(values.shape, np.int32), np.isnan(values)
        n.add_constants(self.arrays, np.where(is_nan, 0, values).reshape(-1), found.reshape(-1))
        return np.where(is_nan, self.unfollowed("it meets a NaN"), found) if is_nan.any() else found

    def integer(self, values: Array) -> Array:
        """A constant, which may have more bits than a double."""
        if values.itemsize < 8 or (np.abs(values.astype(np.float64)) < 2.0**53).all():
            return self.constant(values)
        return self.add(self.constant((values >> 32) * 2.0**32), self.constant(values & 0xFFFFFFFF))

    def either(self, exact: Array, rounded: Array) -> Array:
        return np.where(exact == rounded, exact, self._make(n.EITHER, exact, rounded, unless=exact == rounded))

    def pair(self, low: Array, high: Array) -> Array:
        """A whole constant stands for two of itself."""
        return self._make(n.PAIR, low, high)

    def halves(self, pairs: Array) -> Array:
        """Along a new first axis."""
        return np.where(self.kind(pairs) == n.PAIR, self.operands(pairs)[:2], pairs)

    # Sums and products

    def fma(self, a: Nodes, b: Nodes, c: Nodes) -> Array:
        found = self._make(n.FMA, a, b, c)
        if (infinite := found == INFINITY).any():
            found = np.where(infinite, self._infinite_fma(a, b, c), found)
            self._drop(infinite, a, b, c)
        return found

    def _infinite_fma(self, a: Nodes, b: Nodes, c: Nodes) -> Array:
        def sign(x: Nodes) -> Array:
            return self.has(x, n.NONZERO) * (1 * (self.bounds(x)[0] >= 0) - (self.bounds(x)[1] <= 0))

        product = np.where(is_infinite(a) | is_infinite(b), sign(a) * sign(b), sign(c))
        why = "it multiplies an infinity by a value that may be 0 or of either sign"
        found = np.where(product > 0, INFINITY, np.where(product < 0, MINUS_INFINITY, self.unfollowed(why)))
        return np.where(is_infinite(c) & (product == -sign(c)), self.unfollowed("it adds opposite infinities"), found)

    def add(self, a: Nodes, b: Nodes) -> Array:
        return self.fma(ONE, a, b)

    def mul(self, a: Nodes, b: Nodes) -> Array:
        return self.fma(a, b, ZERO)

    def sub(self, a: Nodes, b: Nodes) -> Array:
        return self.add(a, self.neg(b))

    def neg(self, x: Nodes) -> Array:
        (a, b, c), values = self.operands(x), self.value(x)
        is_negation, is_constant = (self.kind(x) == n.FMA) & (a == MINUS_ONE) & (c == ZERO), ~np.isnan(values)
        found = np.where(is_negation, b, self.mul(MINUS_ONE, np.where(is_negation | is_constant, ZERO, x)))
        return np.where(is_constant, self.constant(np.where(is_constant, -values, 0)), found)

    def dot(self, a: Array, b: Array, c: Nodes = ZERO) -> Array:
        """c + the sum of a * b along their last axis."""
        why = "it has an infinity in a matrix product or a sum"
        x, y = (
            self._rows(np.where(is_infinite(v), self.unfollowed(why), v) if is_infinite(v).any() else v) for v in (a, b)
        )
        if not (infinite := is_infinite(c)).any():
            return self._make(n.DOT, x, y, c)
        return self.add(self._make(n.DOT, x, y, np.where(infinite, ZERO, c)), np.where(infinite, c, ZERO))

    def matmul(self, a: Array, b: Array, c: Nodes = ZERO) -> Array:
        return self.dot(a[..., :, None, :], b.swapaxes(-1, -2)[..., None, :, :], c)

    def sum(self, x: Array) -> Array:
        return self.dot(x, np.full(x.shape[-1], ONE))

    def reduce(self, combine: Combine, x: Array) -> Array:
        """Along the last axis, which is not empty."""
        while (half := x.shape[-1] // 2) > 0:
            x = np.concatenate([combine(x[..., :half], x[..., half : 2 * half]), x[..., 2 * half :]], -1)
        return x[..., 0]

    def by_group(self, combine: Combine, x: Array, groups: Array) -> Array:
        """One result for each group. They are numbered from 0, and none is empty."""
        order = np.argsort(groups, kind="stable")
        x, groups = x[order], groups[order]
        while len(x) > groups[-1] + 1:
            is_second = (np.arange(len(x)) - np.searchsorted(groups, groups)) % 2 == 1
            x[np.flatnonzero(is_second) - 1] = combine(x[np.flatnonzero(is_second) - 1], x[is_second])
            x, groups = x[~is_second], groups[~is_second]
        return x

    def reciprocal(self, x: Nodes) -> Array:
        found = self.function(n.RECIPROCAL, x)
        return np.where(np.equal(x, ZERO), self.unfollowed("it divides by 0"), found)

    def div(self, a: Nodes, b: Nodes) -> Array:
        return self.mul(a, self.reciprocal(b))

    # Order

    def maximum(self, a: Nodes, b: Nodes) -> Array:
        """A clamp has one form, min(max(x, low), high), whichever end is applied first."""
        found = self._greatest(a, b)
        for low, capped in ((a, b), (b, a)):
            if not (is_clamp := (self.kind(low) == n.CONSTANT) & (self.kind(found) == n.MAX)).any():
                continue
            factor, inner, rest = self.operands(capped)
            is_clamp &= (self.kind(capped) == n.FMA) & (factor == MINUS_ONE) & (rest == ZERO)
            x, y, _ = self.operands(inner)
            x, y = np.where(self.kind(x) == n.CONSTANT, (y, x), (x, y))
            if (is_clamp := is_clamp & (self.kind(inner) == n.MAX) & (self.value(low) < -self.value(y))).any():
                x, low, high = (np.where(is_clamp, v, ZERO) for v in (x, low, y))
                found = np.where(is_clamp, self.minimum(self._greatest(self.neg(x), low), self.neg(high)), found)
        return found

    def _greatest(self, a: Nodes, b: Nodes) -> Array:
        a, b = np.minimum(a, b), np.maximum(a, b)
        (x, y), (low, high), (least, most) = (self.value(a), self.value(b)), self.bounds(a), self.bounds(b)
        is_a = (a < 0) | (a == b) | (x > y) | (most <= low) | (a == INFINITY) | (b == MINUS_INFINITY)
        is_b = ~is_a & ((x < y) | (high <= least) | (b == INFINITY) | (a == MINUS_INFINITY))
        self._drop(is_a & (a != b) & (a >= 0), b)
        self._drop(is_b, a)
        return np.where(is_a, a, np.where(is_b, b, self._make(n.MAX, a, b, unless=is_a | is_b)))

    def minimum(self, a: Nodes, b: Nodes) -> Array:
        return self.neg(self._greatest(self.neg(a), self.neg(b)))

    def absolute(self, x: Nodes) -> Array:
        return self._known_within(self._greatest(x, self.neg(x)), 0, np.inf)

    def clamp(self, x: Nodes, low: float, high: float) -> Array:
        inside = self.within(x, low, high)
        return np.where(inside, x, self.minimum(self.maximum(x, self.constant(low)), self.constant(high)))

    def greater(self, a: Nodes, b: Nodes) -> Array:
        """1 or 0."""
        x, y = self.value(a), self.value(b)
        is_known = ~np.isnan(x) & ~np.isnan(y)
        return np.where(is_known, x > y, self.function(n.POSITIVE, self.sub(a, np.where(is_known, ZERO, b))))

    def given_defined(self, truth: bool, a: Array, b: Array) -> Array:
        """A truth that holds of any two numbers."""
        self._drop(np.True_, a, b)
        return np.where(np.minimum(a, b) < 0, np.minimum(a, b), int(truth))

    def inverted(self, truth: Nodes) -> Array:
        inner = self._inverse_of(truth)
        return np.where(inner >= 0, inner, self.fma(MINUS_ONE, np.where(inner >= 0, ZERO, truth), ONE))

    def _inverse_of(self, truth: Nodes) -> Array:
        a, b, c = self.operands(truth)
        return np.where((self.kind(truth) == n.FMA) & (a == MINUS_ONE) & (c == ONE), b, -1)

    def compare(self, relation: str, a: Nodes, b: Nodes) -> Array:
        """The relation is one of eq, ne, lt, le, gt and ge."""
        if relation in ("eq", "ne"):
            found = self._known_within(self.add(self.greater(a, b), self.greater(b, a)), 0, 1)
        else:
            found = self.greater(a, b) if relation in ("gt", "le") else self.greater(b, a)
        return self.inverted(found) if relation in ("eq", "le", "ge") else found

    def logic(self, operation: str, a: Nodes, b: Nodes) -> Array:
        """and, or or xor, of values that are 0 or 1."""
        both = self.mul(a, b)
        if operation == "and":
            return both
        found = self._known_within(self.sub(self.add(a, b), both if operation == "or" else self.add(both, both)), 0, 1)
        for one, other in ((a, b), (b, a)):
            is_one = np.equal(one, ONE)
            found = np.where(is_one, ONE if operation == "or" else self.inverted(np.where(is_one, other, ZERO)), found)
        return found

    def select(self, truth: Nodes, a: Nodes, b: Nodes) -> Array:
        """`a` where `truth` is 1. Choosing the greater or the less of the two is their maximum or minimum."""
        inner = self._inverse_of(truth)
        truth, a, b = np.where(inner >= 0, inner, truth), np.where(inner >= 0, b, a), np.where(inner >= 0, a, b)
        is_a, is_b = (truth == ONE) | ((a == b) & (truth >= 0)), truth == ZERO
        is_open = ~(is_a | is_b)
        found = np.where(is_a, a, b)
        if not is_open.any():
            return np.asarray(found)
        infinite = is_infinite(a) | is_infinite(b)
        made = self._make(n.SELECT, b, a, truth, ~is_open | infinite)
        made = np.where(infinite, self.unfollowed("data decides whether it gives an infinity"), made)
        if (self.kind(truth) == n.POSITIVE).any():
            is_comparison = is_open & ~infinite & (self.kind(truth) == n.POSITIVE)
            x, y = (np.where(is_comparison, v, ZERO) for v in (a, b))
            for gap, choose in ((self.sub(y, x), self.minimum), (self.sub(x, y), self.maximum)):
                if (is_extreme := is_comparison & (self.operands(truth)[0] == gap)).any():
                    made = np.where(is_extreme, choose(*(np.where(is_extreme, v, ZERO) for v in (a, b))), made)
        return np.where(is_open, np.where(truth < 0, truth, made), found)

    # Functions

    def function(self, kind: int, x: Nodes) -> Array:
        """One of the kinds with one operand."""
        values = self.value(x)
        with np.errstate(all="ignore"):
            results = _FUNCTIONS[kind](values)
        is_known = (values == 0) | np.isinf(values)
        if kind == n.EXP2:
            is_known |= (values == np.round(values)) & (np.abs(values) < 1000)
        found = self._make(kind, x, unless=is_known)
        self._asked.append((found, self._makers[-1]))
        return np.where(is_known, self.constant(np.where(is_known, results, 0)), found) if is_known.any() else found

    def decoded(self, codes: Array, format: int) -> Array:
        found = self._make(n.DECODED, codes, format)
        self._asked.append((found, self._makers[-1]))
        return found

    def exp2(self, x: Nodes) -> Array:
        """2^(s - m) is 2^s * 2^-m for a maximum m, which so cancels from a softmax, whatever it is the maximum of."""
        rest, shifts = self._without_shifts(np.asarray(x), np.asarray(ONE), _DEEPEST_SHIFT)
        found = self.function(n.EXP2, rest)
        for shift in shifts:
            found = self.mul(found, self.function(n.EXP2, shift))
        return found

    def _without_shifts(self, x: Array, factor: Array, depth: int) -> tuple[Array, list[Array]]:
        """factor * x as a sum."""
        is_shifted = self.has(x, n.SHIFTED)
        opens = is_shifted & (self.kind(x) == n.FMA) & (depth > 0)
        rest, shifts = self.mul(factor, np.where(is_shifted, ZERO, x)), []
        if (is_shifted & ~opens).any():
            shifts.append(self.mul(factor, np.where(is_shifted & ~opens, x, ZERO)))
        if opens.any():
            a, b, c = np.where(opens, self.operands(x), ZERO)
            a, b = np.where(self.has(b, n.SHIFTED), (b, a), (a, b))
            for term, scale in ((a, self.mul(factor, b)), (c, factor)):
                more, inside = self._without_shifts(term, scale, depth - 1)
                rest, shifts = self.add(rest, more), shifts + inside
        return rest, shifts

    # Bits of integers

    def bits(self, x: Nodes, positions: Nodes) -> Array:
        """Of the two's complement. The bits above a bounded value's sign are the same node as that."""
        x, positions = np.broadcast_arrays(x, positions)
        (a, b, c), kinds, (low, high) = self.operands(x), self.kind(x), self.bounds(x)
        is_bounded = np.isfinite(low) & np.isfinite(high)
        width = np.where(is_bounded, np.frexp(np.where(is_bounded, np.maximum(high, -1 - low), 0))[1], 1 << 20)
        is_zero, positions = (low >= 0) & (positions >= width), np.minimum(positions, width)

        values = self.value(x)
        is_constant = np.abs(values) < 2.0**63
        found = np.where(is_constant, np.where(is_constant, values, 0).astype(np.int64) >> positions.clip(0, 63) & 1, x)
        is_known = is_constant | ((low >= 0) & (high <= 1))
        if (is_assembled := self.has(x, n.ASSEMBLED) & ~is_known).any():
            pool, (left, right) = self.arrays.pool, np.where(is_assembled, (a, b), 0)
            is_signed = self.value(pool[right + pool[right]]) < 0
            inside = np.where(
                (positions < pool[left]) | is_signed, pool[left + 1 + positions.clip(0, pool[left] - 1)], 0
            )
            found, is_known = np.where(is_assembled, inside, found), is_known | is_assembled
        for factor, other in ((a, b), (b, a)):  # a shift to the left
            fraction, exponent = np.frexp(self.value(factor))
            is_shift = (kinds == n.FMA) & (c == ZERO) & (fraction == 0.5) & (exponent > 1) & ~is_known
            if is_shift.any():
                moved = positions - (exponent - 1)
                inner = self.bits(np.where(is_shift & (moved >= 0), other, ZERO), moved.clip(0))
                found, is_known = np.where(is_shift, inner, found), is_known | is_shift
        self._drop(is_zero, x)
        found = np.where(is_known, found, self._make(n.BIT, x, positions, unless=is_known | is_zero))
        return np.where(x < 0, x, np.where(is_zero, ZERO, found))

    def assembled(self, bits: Array, is_signed: bool) -> Array:
        """The integer with these bits along the last axis."""
        count = bits.shape[-1]
        weights = np.exp2(np.arange(count))
        weights[-1] *= -1 if is_signed else 1
        found = self.dot(bits, self.constant(weights))
        self.arrays.flags[found[self.kind(found) == n.DOT]] |= n.ASSEMBLED
        # All the bits of a value are that value.
        whole = np.where(self.kind(bits[..., 0]) == n.BIT, self.operands(bits[..., 0])[0], ZERO)
        fits = self.within(whole, min(weights[-1], 0), weights.clip(0).sum())
        is_whole = fits & (self.bits(whole[..., None], np.arange(count)) == bits).all(-1)
        return np.where(is_whole, whole, found)

    def wrapped(self, x: Array, count: int, is_signed: bool) -> Array:
        """The integer that has only the low `count` bits."""
        low, found = -(is_signed << count - 1), x.copy()
        if (wraps := ~self.within(x, low, low + 2**count - 1)).any():
            found[wraps] = self.assembled(self.bits(x[wraps][:, None], np.arange(count)), is_signed)
        return found

    def unwrapped(self, x: Array, count: int) -> Array:
        """Of `wrapped`, where only the low `count` bits matter."""
        found, pool = x.copy(), self.arrays.pool
        is_assembled = self.has(x, n.ASSEMBLED)
        rows = self.operands(x[is_assembled])[0]
        bits = pool[rows[:, None] + 1 + np.minimum(np.arange(count), pool[rows][:, None] - 1)]
        whole, positions, _ = self.operands(bits)
        are_low = ((self.kind(bits) == n.BIT) & (whole == whole[:, :1]) & (positions == np.arange(count))).all(1)
        found[is_assembled] = np.where(are_low & (pool[rows] >= count), whole[:, 0], x[is_assembled])
        return found


_FUNCTIONS: dict[int, Any] = {
    n.RECIPROCAL: np.reciprocal,
    n.EXP2: np.exp2,
    n.LOG2: np.log2,
    n.SQRT: np.sqrt,
    n.TANH: np.tanh,
    n.SIN: np.sin,
    n.COS: np.cos,
    n.FLOOR: np.floor,
    n.POSITIVE: lambda values: values > 0,
}
