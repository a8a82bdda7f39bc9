"""Rows of numbers that never change, and so can be shared and named by their place. Row 0 is all zeros."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.check.report import Incomplete

MAX_BYTES = 1 << 30
BRANCH_BITS = 4
BRANCHES = 1 << BRANCH_BITS

Join = Callable[[Array, Array], Array]


def runs(*keys: Array) -> tuple[Array, Array]:
    """Where each run of equal keys starts, and for each item the number of its run."""
    starts = np.zeros(keys[0].size, bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(starts), np.cumsum(starts) - 1


class Pool:
    def __init__(self, width: int) -> None:
        self.rows = np.zeros((1, width), np.int32)
        self._free = np.zeros(0, np.int32)
        self._least = (8 << 20) // self.rows.nbytes  # rows that are worth a collection
        self._made, self._collect_at = 0, self._least

    def add(self, rows: Array) -> Array:
        count = len(rows)
        if count > self._free.size:
            old = len(self.rows)
            size = min(max(2 * old, old + count, 256), MAX_BYTES // self.rows[0].nbytes)
            if size - old + self._free.size < count:
                raise Incomplete(f"the order between threads takes over {MAX_BYTES >> 20} MiB to track")
            grown = np.empty((size, self.rows.shape[1]), np.int32)
            grown[:old] = self.rows
            self.rows, self._free = grown, np.concatenate([self._free, np.arange(old, size, dtype=np.int32)])
        numbers, self._free = self._free[:count], self._free[count:]
        self.rows[numbers] = rows
        self._made += count
        return numbers

    def copies(self, numbers: Array) -> Array:
        if numbers.size * self.rows[0].nbytes > MAX_BYTES // 4:
            raise Incomplete(f"{numbers.size:,} threads synchronise at once, each in its own way")
        return self.rows[numbers]

    def merged(self, a: Array, b: Array, combine: Join) -> Array:
        """For each pair of numbers, that of their rows combined. A row with itself or with row 0 is that row."""
        joined = np.maximum(a, b)
        differ = np.flatnonzero((a != b) & (a != 0) & (b != 0))
        if not differ.size:
            return joined
        firsts, run = runs(a[differ], b[differ])
        keys = a[differ[firsts]].astype(np.int64) << 32 | b[differ[firsts]]
        pairs, pair = np.unique(keys, return_inverse=True)
        left, right = (pairs >> 32).astype(np.int32), pairs.astype(np.int32)
        x, y = self.copies(left), self.copies(right)
        both = combine(x, y)
        numbers = np.where((both == y).all(1), right, np.where((both == x).all(1), left, -1))
        numbers[numbers < 0] = self.add(both[numbers < 0])
        joined[differ] = numbers[pair][run]
        return joined

    @property
    def is_cluttered(self) -> bool:
        return self._made > self._collect_at

    def keep(self, used: Array) -> None:
        """Frees the rows outside this mask."""
        used[0] = True
        self._free = np.flatnonzero(~used).astype(np.int32)
        self._made, self._collect_at = 0, max(int(used.sum()), self._least)


class Trees(Pool):
    """Maps from `count` keys to numbers. Those that differ in one key share all but one path, so each costs little."""

    def __init__(self, count: int) -> None:
        super().__init__(BRANCHES)
        self.levels = -(-count.bit_length() // BRANCH_BITS)

    def holding(self, keys: Array, values: Array) -> Array:
        """The roots of maps with one key each."""
        for level in range(self.levels):
            nodes = np.zeros((keys.size, BRANCHES), np.int32)
            nodes[np.arange(keys.size), (keys >> level * BRANCH_BITS) % BRANCHES] = values
            values = self.add(nodes)
        return values

    def at(self, roots: Array, keys: Array) -> Array:
        for level in reversed(range(self.levels)):
            roots = self.rows[roots, (keys >> level * BRANCH_BITS) % BRANCHES]
        return roots

    def join(self, a: Array, b: Array, join_values: Join, depth: int = 0) -> Array:
        if depth == self.levels:
            return join_values(a, b)
        return self.merged(a, b, lambda x, y: self.join(x.ravel(), y.ravel(), join_values, depth + 1).reshape(x.shape))

    def collect(self, roots: Array) -> Array:
        """Frees every tree but these, and returns their values."""
        used = np.zeros(len(self.rows), bool)
        for _ in range(self.levels):
            used[roots] = True
            roots = self.rows[np.unique(roots)]
        self.keep(used)
        return roots
