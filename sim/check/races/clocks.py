"""Vector clocks, shared between the threads that know the same.

A clock is a row of a pool and never changes; a thread holds the row's number. Each column says how far some
agent of the thread's cluster is known to have got. A thread's knowledge of itself is kept apart, so that all the
threads which leave a barrier share one row. Row 0 knows nothing.

Where clusters synchronise, a last column holds the root of a tree: for each other cluster, a row about its agents.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from enum import IntEnum

import numpy as np
from numpy import ndarray as Array

from .pools import Pool, Trees, runs

WARP_SHIFT = 5


class Agent(IntEnum):
    """Each kind has a column for every thread of a cluster, or as noted."""

    THREAD = 0  # the time of its latest access
    COPY = 1  # how many of its cp.async are complete
    FENCED_THREAD = 2  # these two, as known at some proxy fence for shared memory
    FENCED_COPY = 3
    FENCED_GLOBAL = 4  # the first, as known at one for global memory
    PUBLISHED = 5  # and as known by way of no arrival whose scope is too narrow to hand over writes
    BULK_READ = 6  # how many of its bulk copies have read their source
    BULK = 7  # and how many are complete
    TCGEN05 = 8  # how many of its tcgen05.mma and tcgen05.cp are complete
    WGMMA = 9  # for each warp, how many of its wgmma are complete
    MBARRIER = 10  # for each mbarrier, the time at which its latest phase completed
    PROGRESS = 11  # for each warp, a time that it has reached, though what it wrote until then may not be visible


class Clocks(Pool):
    def __init__(self, threads: int, mbarriers: int, agents: Collection[Agent], clusters: int) -> None:
        """`clusters` is 0 where they do not synchronise with each other."""
        self.shifts = np.array([WARP_SHIFT * (agent in (Agent.WGMMA, Agent.PROGRESS)) for agent in Agent], np.int32)
        warps = threads >> WARP_SHIFT
        sizes = {Agent.WGMMA: warps + 3, Agent.MBARRIER: mbarriers, Agent.PROGRESS: warps}
        widths = [sizes.get(agent, threads) if agent in agents else 0 for agent in Agent]
        self.starts = np.cumsum([0, *widths]).astype(np.int32)
        self.agents, self.foreign = sorted(agents), int(self.starts[-1])
        super().__init__(self.foreign + bool(clusters))
        self.trees = Trees(clusters)

    def columns(self, agent: Agent) -> slice:
        return slice(self.starts[agent], self.starts[agent + 1])

    def join(self, a: Array, b: Array) -> Array:
        """For each pair, the clock that knows what either does."""
        return self.merged(a, b, self._both)

    def _both(self, x: Array, y: Array) -> Array:
        both = np.maximum(x, y)
        if self.trees.levels:
            both[:, -1] = self.trees.join(x[:, -1], y[:, -1], self.join)
        return both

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

    def progress(self, clocks: Array) -> Array:
        """For each clock and each warp of its cluster, the latest time that some lane is known to have reached."""
        unique, which = np.unique(clocks, return_inverse=True)
        rows = self.copies(unique)
        by_lane = rows[:, self.columns(Agent.THREAD)].reshape(len(rows), -1, 1 << WARP_SHIFT)
        return np.maximum(by_lane.max(2), rows[:, self.columns(Agent.PROGRESS)])[which]

    def exported(self, clocks: Array, clusters: Array) -> Array:
        """The same knowledge, in the form in which other clusters hold it."""
        near = self.copies(clocks)
        far = np.zeros_like(near)
        roots, near[:, -1] = near[:, -1].copy(), 0
        far[:, -1] = self.trees.join(roots, self.trees.holding(clusters, self.add(near)), self.join)
        return self.add(far)

    def imported(self, clocks: Array, clusters: Array) -> Array:
        return self.join(clocks, self.trees.at(self.rows[clocks, -1], clusters))

    def collect(self, roots: Iterable[Array]) -> None:
        """Frees every row that is not among the roots or named by one."""
        used = np.zeros(len(self.rows), bool)
        for numbers in roots:
            used[numbers] = True
        if self.trees.levels:
            used[self.trees.collect(self.rows[used, -1])] = True
        self.keep(used)
