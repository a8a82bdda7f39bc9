"""What each thread of a batch knows to have happened."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import partial

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .clocks import Agent, Clocks
from .pools import runs

_FENCED = {
    "shared": ((Agent.THREAD, Agent.FENCED_THREAD), (Agent.COPY, Agent.FENCED_COPY)),
    "global": ((Agent.THREAD, Agent.FENCED_GLOBAL),),
}


def active_threads(lanes: Lanes) -> Array:
    return lanes.threads.reshape(-1) if lanes.mask is None else lanes.threads[lanes.active]


def over_batch(lanes: Lanes, values: Array) -> Array:
    """These lanes' values, in a shape that broadcasts over their batch. Its other warps get zeros."""
    shape = lanes.batch.live.shape
    if lanes.shape == shape:
        return values
    spread = np.zeros((*shape[:2], values.shape[2]), values.dtype)
    spread[lanes.ctas[:, None], lanes.warps] = values
    return spread


class Knowledge:
    """Threads are flat indices into the batch. `held` has the clocks that barriers hold for those who will pass."""

    def __init__(self, batch: Batch, clocks: Clocks) -> None:
        self.batch, self.clocks = batch, clocks
        self.count = batch.live.size
        self.per_cta = batch.live[0].size
        self.per_cluster = self.per_cta * batch.cluster_size
        self._zeros = partial(np.zeros, self.count, np.int32)  # a method would make a cycle, and keep the batch alive
        self.clock = self._zeros()
        # Each thread's own column of each agent. It knows all its own accesses, so that row says instead when its
        # warp last executed a shuffle or the like as one. Reads up to then cannot see the warp's later writes.
        self.own = np.zeros((Agent.MBARRIER, self.count), np.int32)
        self.held: dict[Hashable, int] = {}
        self.released: list[tuple[Array, Array]] = []  # by barrier: the clocks that its warps left, and who waited
        self.issued: dict[str, Array] = defaultdict(self._zeros)  # operations so far, by queue
        self.issued_by: dict[str, Array] = defaultdict(self._zeros)  # the step of the latest
        self._commits: dict[str, list[Array]] = defaultdict(list)  # `issued` at each commit, latest first
        self.partial_barrier = np.zeros((2, self.count), np.int32)  # the time and step of the latest for part of a CTA
        # For advice, the time and step of each thread's latest: arrival that does not wait; wait at an mbarrier, if it
        # went on without success; read of a signal that acquired nothing; and wait for each queue.
        self.arrived, self.gave_up, self.glimpsed = np.zeros((3, 2, self.count), np.int32)
        self.waited: dict[str, Array] = defaultdict(partial(np.zeros, (2, self.count), np.int32))
        self.drained_at = self._zeros()  # when each thread last waited for all its bulk copies
        # By scope: the clock and the time at the latest fence, and what relaxed reads have seen since.
        self.fenced: dict[int, Array] = defaultdict(self._zeros)
        self.fenced_at: dict[int, Array] = defaultdict(self._zeros)
        self.observed: dict[int, Array] = defaultdict(self._zeros)
        # By wait: what its success gives each thread that has yet to heed it.
        self.peeked: dict[Step, Array] = defaultdict(self._zeros)
        self.fenced_by_others: dict[int, Array] = defaultdict(
            self._zeros
        )  # what others had fenced before a common barrier

    def roots(self) -> Iterator[Array]:
        yield from (self.clock, *self.fenced.values(), *self.observed.values(), *self.fenced_by_others.values())
        yield from self.peeked.values()
        yield np.fromiter(self.held.values(), np.int32)

    def column(self, agent: Agent, threads: Array) -> Array:
        return self.clocks.starts[agent] + (threads % self.per_cluster >> self.clocks.shifts[agent])

    def published(
        self, threads: Array, groups: Array, count: int, now: int | Array, clock: Array | None = None
    ) -> Array:
        """For each group of threads, a clock with all that they know and have done, up to the time `now`."""
        clocks = self.clocks
        rows = clocks.copies(clocks.join_groups(groups, self.clock[threads] if clock is None else clock, count))
        flat, base = rows.reshape(-1), groups * rows.shape[1]
        local = threads % self.per_cluster
        for agent in clocks.agents:
            if agent < Agent.MBARRIER:
                places = base + (clocks.starts[agent] + (local >> clocks.shifts[agent]))
                is_timed = agent in (Agent.THREAD, Agent.PUBLISHED)
                np.maximum.at(flat, places, np.asarray(now, np.int32) if is_timed else self.own[agent, threads])
        return clocks.add(rows)

    def awareness(self, threads: Array | slice) -> Array:
        """What each thread would know after a fence: what has happened, whether or not it is visible yet."""
        clock = self.clock[threads]
        for observed in self.observed.values():
            clock = self.clocks.join(clock, observed[threads])
        return clock

    def causes(self, threads: Array, groups: Array, count: int, now: int) -> Array:
        """What a signal tells though it releases nothing: how far warps, mbarriers' phases and tcgen05 have got."""
        clocks = self.clocks
        known = clocks.join_groups(groups, self.awareness(threads), count)
        rows, phases = clocks.copies(np.zeros(count, np.int32)), clocks.columns(Agent.MBARRIER)
        rows[:, phases], rows[:, clocks.columns(Agent.PROGRESS)] = clocks.rows[known, phases], clocks.progress(known)
        rows[:, clocks.columns(Agent.TCGEN05)] = clocks.rows[known, clocks.columns(Agent.TCGEN05)]
        rows[groups, self.column(Agent.PROGRESS, threads)] = now
        return clocks.add(rows)

    def at_exit(self) -> Array:
        """For each CTA, what its threads know between them when all have ended."""
        self.settle()
        ctas = np.arange(self.count) // self.per_cta
        return self.clocks.join_groups(ctas, self.awareness(slice(None)), self.batch.cta_count)

    def published_at_fence(self, scope: int, threads: Array, groups: Array, count: int) -> Array:
        """What a relaxed operation publishes: the same, as it stood at the last fence."""
        times = self.fenced_at[scope][threads]
        fenced, fenced_by_others = (
            times > 0,
            self.clocks.join_groups(groups, self.fenced_by_others[scope][threads], count),
        )
        if not fenced.any():
            return fenced_by_others
        threads = threads[fenced]
        own = self.published(threads, groups[fenced], count, times[fenced], self.fenced[scope][threads])
        return self.clocks.join(fenced_by_others, own)

    def share_fences(self, threads: Array, groups: Array, count: int) -> None:
        """At a barrier. After "all fence, barrier, one signals", the signal covers all; and likewise in reverse."""
        for scope in list(self.fenced_at):
            self.fenced_by_others[scope][threads] = self.published_at_fence(scope, threads, groups, count)[groups]
        for observed in self.observed.values():
            observed[threads] = self.clocks.join_groups(groups, observed[threads], count)[groups]

    def learn(self, threads: Array, clocks: Array) -> None:
        self.clock[threads] = self.clocks.join(self.clock[threads], clocks)

    def pass_on(self, threads: Array, sources: Array | None) -> None:
        """Each thread learns what its source has acquired, or without sources what any of its warp has."""
        for clock in (self.clock, *self.observed.values()):
            if sources is None:
                warps, group = np.unique(threads // WARP_SIZE, return_inverse=True)
                clock[threads] = self.clocks.join_groups(group, clock[threads], warps.size)[group]
            else:
                clock[threads] = self.clocks.join(clock[threads], clock[sources])

    def meet(self, threads: Array, keys: Array, now: int) -> None:
        """Threads with equal keys share all that they know."""
        firsts, run = runs(keys)
        unique, group = np.unique(keys[firsts], return_inverse=True)
        self.clock[threads] = self.published(threads, group[run], unique.size, now)[group][run]
        self.share_fences(threads, group[run], unique.size)

    def settle(self) -> None:
        """Lets go all the barriers in `released` at once, as a step may complete one in every CTA."""
        if not self.released:
            return
        (left, waiters), count = zip(*self.released, strict=True), len(self.released)
        warps, groups = (np.arange(count).repeat([part.size for part in parts]) for parts in (left, waiters))
        threads, self.released = np.concatenate(waiters), []
        # Those that wait have done nothing since they left their clocks, so the join has all that they know.
        self.clock[threads] = self.clocks.join_groups(warps, np.concatenate(left), count)[groups]
        self.share_fences(threads, groups, count)

    def deposit(self, keys: list[Hashable], clocks: Array) -> None:
        self.held.update(zip(keys, self.clocks.join(self.holding(keys), clocks).tolist(), strict=True))

    def holding(self, keys: list[Hashable], take: bool = False) -> Array:
        return np.array([(self.held.pop if take else self.held.get)(key, 0) for key in keys], np.int32)

    def knows(self, threads: Array, other: Array, time: Array) -> Array:
        """Whether each thread comes after what another thread of its cluster did at that time."""
        return (threads == other) | (self.clocks.rows[self.clock[threads], self.column(Agent.THREAD, other)] >= time)

    def waiter_beside(self, queue: str, thread: int) -> Step | None:
        """A wait for this queue that the thread's warp has executed, if the thread itself has executed none."""
        times, pcs = self.waited[queue].reshape(2, -1, WARP_SIZE)[:, thread // WARP_SIZE]
        is_left_out = times.any() and not times[thread % WARP_SIZE]
        return self.batch.machine.program.steps[pcs[times.argmax()]] if is_left_out else None

    def commit(self, queue: str, threads: Array, depth: int) -> None:
        """`depth` is how many commits a wait in this kernel can look back."""
        commits = self._commits[queue]
        commits += [self._zeros() for _ in range(depth - len(commits))]
        latest = self.issued[queue][threads]
        for commit in commits:
            commit[threads], latest = latest, commit[threads]

    def committed(self, queue: str, thread: int) -> int:
        commits = self._commits[queue]
        return int(commits[0][thread]) if commits else 0

    def complete(self, queue: str, agent: Agent, threads: Array, pending: int) -> None:
        if 0 <= pending < len(self._commits[queue]):
            self.own[agent, threads] = np.maximum(self.own[agent, threads], self._commits[queue][pending][threads])

    def fence_proxy(self, threads: Array, now: int, spaces: tuple[str, ...]) -> None:
        clocks = self.clocks
        views = [view for space in spaces for view in _FENCED[space] if view[1] in clocks.agents]
        if not views:
            return
        firsts, run = runs(self.clock[threads])
        rows = clocks.copies(self.clock[threads[firsts]])
        for plain, fenced in views:
            rows[:, clocks.columns(fenced)] = rows[:, clocks.columns(plain)]
            self.own[fenced, threads] = now if plain is Agent.THREAD else self.own[plain, threads]
        self.clock[threads] = clocks.add(rows)[run]
