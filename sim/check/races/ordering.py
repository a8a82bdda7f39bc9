"""Happens-before: turns barriers, fences and waits into what each thread knows."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.lanes import LANE, Lanes
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import CLUSTER
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .clocks import Agent, Clocks
from .knowledge import Knowledge, active_threads
from .memory_model import MemoryModel
from .release_acquire import ReleaseAcquire

_QUEUE_AGENTS = {"cp.async": (Agent.COPY,), "wgmma": (Agent.WGMMA,), "bulk": (Agent.BULK_READ, Agent.BULK)}


class Ordering(Observer):
    def __init__(self, clocks: Clocks, model: MemoryModel, signals: ReleaseAcquire | None) -> None:
        self.clocks, self.model, self.signals = clocks, model, signals
        self.batches: dict[Batch, Knowledge] = {}
        self.now = 0
        self._unsettled: set[Knowledge] = set()
        self.executors: dict[Step, Array] = {}  # of each strong access: whether a thread of that number has made it

    def start(self, batch: Batch) -> None:
        self.batches[batch] = Knowledge(batch, self.clocks)

    def finish(self, batch: Batch) -> None:
        self._unsettled.discard(self.batches.pop(batch))

    def before(self, lanes: Lanes) -> None:
        self.now += 1
        while self._unsettled:
            self._unsettled.pop().settle()
        if lanes.step.form.sync:
            converged = self.batches[lanes.batch].own[Agent.THREAD].reshape(lanes.batch.live.shape)
            if lanes.mask is None and lanes.shape == converged.shape:
                converged[...] = self.now
            else:
                whole = (lanes.active == lanes.take(lanes.batch.live)).all(2, keepdims=True)
                converged.flat[lanes.threads[lanes.active & whole]] = self.now
        step = lanes.step
        if step.effects.is_strong:
            executors = self.executors.setdefault(step, np.zeros(lanes.batch.live[0].size, bool))
            executors.reshape(-1, WARP_SIZE)[lanes.warps] |= lanes.active.any(0)
        elif step.effects.barrier and step.operands.get("threads") is not None:
            self._mark_partial_barrier(lanes)
        if self.clocks.is_cluttered or self.clocks.trees.is_cluttered:
            roots = [root for knowledge in self.batches.values() for root in knowledge.roots()]
            self.clocks.collect([*roots, self.signals.roots()] if self.signals else roots)

    def _mark_partial_barrier(self, lanes: Lanes) -> None:
        self.batches[lanes.batch].partial_barrier[:, active_threads(lanes)] = [[self.now], [lanes.step.pc]]

    def commit(self, lanes: Lanes, queue: str) -> None:
        self.batches[lanes.batch].commit(queue, active_threads(lanes), self.model.commit_depth)

    def wait(self, lanes: Lanes, queue: str, pending: int, reads_only: bool) -> None:
        knowledge, threads = self.batches[lanes.batch], active_threads(lanes)
        for agent in _QUEUE_AGENTS[queue][: 1 if reads_only else None]:
            knowledge.complete(queue, agent, threads, pending)
        knowledge.waited[queue][:, threads] = [[self.now], [lanes.step.pc]]
        if queue == "bulk" and not pending:
            knowledge.drained_at[threads] = self.now

    def exchange(self, lanes: Lanes, members: Array, source: Array | None) -> None:
        if lanes.step in self.model.relays:
            sources = None if source is None else (lanes.threads - LANE + source)[lanes.active]
            self.batches[lanes.batch].pass_on(active_threads(lanes), sources)

    def fence(self, lanes: Lanes) -> None:
        knowledge, threads, effects = self.batches[lanes.batch], active_threads(lanes), lanes.step.effects
        if effects.fence == "async":
            knowledge.fence_proxy(threads, self.now, effects.fenced_spaces)
        scopes = range(effects.scope + 1)
        if effects.acquires:
            for scope in set(scopes) & knowledge.observed.keys():
                knowledge.learn(threads, knowledge.observed[scope][threads])
        if effects.releases:
            for scope in scopes:
                knowledge.fenced[scope][threads], knowledge.fenced_at[scope][threads] = (
                    knowledge.clock[threads],
                    self.now,
                )

    def warp_sync(self, lanes: Lanes, members: Array) -> None:
        threads = active_threads(lanes)
        self._mark_partial_barrier(lanes)
        masks = np.broadcast_to(members, lanes.shape)[lanes.active]
        self.batches[lanes.batch].meet(threads, threads // WARP_SIZE << 32 | masks, self.now)

    def cta_sync(self, lanes: Lanes) -> None:
        knowledge, threads = self.batches[lanes.batch], active_threads(lanes)
        knowledge.meet(threads, threads // knowledge.per_cta, self.now)

    def arrive(self, lanes: Lanes, barrier: Array | None) -> None:
        knowledge, threads = self.batches[lanes.batch], active_threads(lanes)
        # Which warps a CTA barrier joins is known only when it completes, so each warp leaves a clock of its own.
        name, size = ("cluster", knowledge.per_cluster) if barrier is None else ("warp", WARP_SIZE)
        numbers = 0 if barrier is None else np.broadcast_to(barrier, lanes.shape)[lanes.active]
        keys, groups = np.unique(threads // size * 16 + numbers, return_inverse=True)
        if "arrive" in lanes.step.op.modifiers:
            knowledge.arrived[:, threads] = [[self.now], [lanes.step.pc]]
        if not lanes.step.effects.releases:
            fenced = knowledge.published_at_fence(CLUSTER, threads, groups, keys.size)
            clocks = self.clocks.join(fenced, knowledge.causes(threads, groups, keys.size, self.now))
        else:
            clocks = knowledge.published(threads, groups, keys.size, self.now)
        knowledge.deposit([(name, *divmod(key, 16)) for key in keys.tolist()], clocks)

    def release(self, batch: Batch, cta: int, barrier: int, warps: list[int], waiting: Array) -> None:
        knowledge = self.batches[batch]
        keys: list[Hashable] = [("warp", cta * batch.warp_count + warp, barrier) for warp in warps]
        knowledge.released.append(
            (knowledge.holding(keys, take=True), cta * knowledge.per_cta + np.flatnonzero(waiting))
        )
        self._unsettled.add(knowledge)

    def cluster_release(self, batch: Batch, clusters: Array) -> None:
        knowledge = self.batches[batch]
        arrived = knowledge.holding([("cluster", cluster, 0) for cluster in clusters.tolist()], take=True)
        knowledge.deposit([("cluster done", cluster) for cluster in clusters.tolist()], arrived)

    def cluster_wait(self, lanes: Lanes) -> None:
        knowledge, threads = self.batches[lanes.batch], active_threads(lanes)
        done = knowledge.holding([("cluster done", cluster) for cluster in range(len(lanes.batch.clusters))])
        knowledge.learn(threads, done[threads // knowledge.per_cluster])
