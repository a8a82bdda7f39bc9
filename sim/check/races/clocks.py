"""Vector clocks, shared between the threads that know the same.

A clock is a row of a pool and never changes; a thread holds the row's number. Each column says how far some
agent of the thread's cluster is known to have got. A thread's knowledge of itself is kept apart, so that all the
threads which leave a barrier share one row. Row 0 knows nothing.

Knowledge of another cluster is one column that holds the number of a row about that cluster's agents.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from enum import IntEnum

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.check.report import Incomplete

MAX_BYTES = 1 << 30
WARP_SHIFT = 5


class Agent(IntEnum):
    """Each kind has a column for every thread of a cluster, or as noted."""

    THREAD = 0  # the time of its latest access
    COPY = 1  # how many of its cp.async are complete
    FENCED_THREAD = 2  # these two, as known at some proxy fence
    FENCED_COPY = 3
    BULK_READ = 4  # how many of its bulk copies have read their source
    BULK = 5  # and how many are complete
    WGMMA = 6  # for each warp, how many of its wgmma are complete
    MBARRIER = 7  # for each mbarrier, the time at which its latest phase completed


def runs(*keys: Array) -> tuple[Array, Array]:
    """Where each run of equal keys starts, and for each item the number of its run."""
    starts = np.zeros(keys[0].size, bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(starts), np.cumsum(starts) - 1


class Clocks:
    def __init__(self, threads: int, mbarriers: int, agents: Collection[Agent], clusters: int) -> None:
        """`clusters` is 0 where they do not synchronise with each other."""
        self.shifts = np.array([WARP_SHIFT * (agent is Agent.WGMMA) for agent in Agent], np.int32)
        sizes = {Agent.WGMMA: (threads >> WARP_SHIFT) + 3, Agent.MBARRIER: mbarriers}
        widths = [sizes.get(agent, threads) if agent in agents else 0 for agent in Agent]
        self.starts = np.cumsum([0, *widths]).astype(np.int32)
        self.agents, self.foreign = sorted(agents), int(self.starts[-1])
        self.rows = np.zeros((1, self.foreign + clusters), np.int32)
        self._free = np.zeros(0, np.int32)
        self._made, self._collect_at = 0, 0

    def columns(self, agent: Agent) -> slice:
        return slice(self.starts[agent], self.starts[agent + 1])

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

    def join(self, a: Array, b: Array) -> Array:
        """For each pair, the clock that knows what either does."""
        joined = np.maximum(a, b)
        differ = np.flatnonzero((a != b) & (a != 0) & (b != 0))
        if not differ.size:
            return joined
        firsts, run = runs(a[differ], b[differ])
        keys = a[differ[firsts]].astype(np.int64) << 32 | b[differ[firsts]]
        pairs, pair = np.unique(keys, return_inverse=True)
        left, right = (pairs >> 32).astype(np.int32), pairs.astype(np.int32)
        x, y = self.copies(left), self.copies(right)
        both = np.maximum(x, y)
        if self.rows.shape[1] > self.foreign:
            far = np.s_[:, self.foreign :]
            both[far] = self.join(x[far].reshape(-1), y[far].reshape(-1)).reshape(len(pairs), -1)
        numbers = np.where((both == y).all(1), right, np.where((both == x).all(1), left, -1))
        numbers[numbers < 0] = self.add(both[numbers < 0])
        joined[differ] = numbers[pair][run]
        return joined

    def join_groups(self, groups: Array, clocks: Array, count: int) -> Array:
        """For each of `count` groups, the join of the clocks in it."""
        firsts, _ = runs(groups, clocks)
        keys = np.unique(groups[firsts].astype(np.int64) << 32 | clocks[firsts])
        groups, clocks = keys >> 32, keys.astype(np.int32)
        while (groups[1:] == groups[:-1]).any():
            odd = (np.arange(groups.size) - np.searchsorted(groups, groups)) % 2 == 1
            second = np.flatnonzero(odd)
            clocks[second - 1] = self.join(clocks[second - 1], clocks[second])
            groups, clocks = groups[~odd], clocks[~odd]
        joined = np.zeros(count, np.int32)
        joined[groups] = clocks
        return joined

    def exported(self, clocks: Array, clusters: Array) -> Array:
        """The same knowledge, in the form in which other clusters hold it."""
        near, far = self.copies(clocks), self.copies(clocks)
        near[:, self.foreign :], far[:, : self.foreign] = 0, 0
        own = np.arange(len(far)), self.foreign + clusters
        far[own] = self.join(far[own], self.add(near))
        return self.add(far)

    def imported(self, clocks: Array, clusters: Array) -> Array:
        return self.join(clocks, self.rows[clocks, self.foreign + clusters])

    @property
    def is_cluttered(self) -> bool:
        return self._made > max(self._collect_at, (8 << 20) // self.rows[0].nbytes)

    def collect(self, roots: Iterable[Array]) -> None:
        """Frees every row that is not among the roots or named by one."""
        used = np.zeros(len(self.rows), bool)
        used[0] = True
        for numbers in roots:
            used[numbers] = True
        used[self.rows[used, self.foreign :]] = True
        self._free = np.flatnonzero(~used).astype(np.int32)
        self._made, self._collect_at = 0, int(used.sum())
