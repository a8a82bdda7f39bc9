"""Order through memory: a release that is read by an acquire, with or without fences."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import Span
from lanewise.sim.isa.effects import CLUSTER, CTA, GPU

from .clocks import Agent, Clocks
from .knowledge import Knowledge


class ReleaseAcquire:
    """For each location and scope, what the writes that led to its value have released."""

    def __init__(self, clocks: Clocks) -> None:
        self.clocks = clocks
        self.held: dict[tuple[int, int, int, int], int] = {}  # by region, scope, the CTA or cluster, and offset

    def roots(self) -> Array:
        return np.fromiter(self.held.values(), np.int32)

    def access(self, lanes: Lanes, knowledge: Knowledge, span: Span, mode: str, now: int) -> None:
        clocks, step, batch = self.clocks, lanes.step, lanes.batch
        present = lanes.present(span)
        threads, offsets = lanes.threads[present], np.broadcast_to(span.offsets, lanes.shape)[present]
        clusters = batch.clusters[threads // knowledge.per_cluster]
        everyone, effects = np.arange(threads.size), step.effects
        # An acquire whose value nobody looks at orders things by luck alone.
        reads = step.result_is_used
        released = knowledge.published(threads, everyone, threads.size, now) if effects.releases else None

        scopes = [CTA, CLUSTER] if batch.cluster_size > 1 else [CTA]
        scopes += [GPU] if span.region.space == "global" and clocks.trees.levels else []
        for scope in (scope for scope in scopes if scope <= effects.scope):
            domains = (batch.numbers.flat[threads // knowledge.per_cta], clusters, 0 * clusters)[scope]
            unique, location = np.unique(np.stack([domains, offsets], 1), axis=0, return_inverse=True)
            region = id(span.region) if span.region.space == "global" else 0
            keys = [(region, scope, domain, offset) for domain, offset in unique.tolist()]
            held = np.array([self.held.get(key, 0) for key in keys], np.int32)
            seen = held[location]
            if mode != "read":
                given = (
                    knowledge.published_at_fence(scope, threads, everyone, threads.size)
                    if released is None
                    else released
                )
                if released is None and scope < GPU and Agent.TCGEN05 in clocks.agents:
                    # Tensor memory needs no release, only to know who has got how far.
                    given = clocks.join(given, knowledge.causes(threads, everyone, threads.size, now))
                if scope == GPU and given.any():
                    given = clocks.exported(given, clusters)
                if mode == "update" and reads:
                    seen = clocks.join(seen, self._from_earlier_lanes(location, given))
                total = clocks.join_groups(location, given, len(keys))
                # A store starts a location's story afresh; an atomic carries it on.
                total = clocks.join(held, total) if mode == "update" else total
                self.held.update(
                    (key, new) for key, old, new in zip(keys, held, total.tolist(), strict=True) if old or new
                )
            if reads and seen.any():
                seen = clocks.imported(seen, clusters) if scope == GPU else seen
                if effects.acquires:
                    knowledge.learn(threads, seen)
                else:
                    knowledge.observed[scope][threads] = clocks.join(knowledge.observed[scope][threads], seen)
                    knowledge.glimpsed[:, threads[seen != 0]] = [[now], [step.pc]]

    def _from_earlier_lanes(self, location: Array, given: Array) -> Array:
        """For each lane, the join of what the lanes before it gave to the same location."""
        order = np.argsort(location, kind="stable")
        location, shifted = location[order], np.roll(given[order], 1)
        shifted[np.searchsorted(location, location)] = 0
        return self._running_join(location, shifted)[np.argsort(order)]

    def _running_join(self, keys: Array, clocks: Array) -> Array:
        """Within each run of equal keys. Pairs are joined first, so that there are under two joins for each clock."""
        follows = keys[1:] == keys[:-1]
        if not follows.any():
            return clocks
        total, join = clocks.copy(), self.clocks.join
        total[1::2] = self._running_join(keys[1::2], join(clocks[:-1:2] * follows[::2], clocks[1::2]))
        total[2::2] = join(total[1:-1:2] * follows[1::2], clocks[2::2])
        return total
