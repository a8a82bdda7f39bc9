"""Barriers among the threads of a CTA and of a cluster."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.barriers import ALL_WARPS, BARRIER_COUNT, NOWHERE
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes, Wait
from lanewise.sim.isa.effects import CLUSTER, CTA, Depends, Effects
from lanewise.sim.isa.table import Op, effect
from lanewise.specs.architectures import MAX_CTA_THREADS, WARP_SIZE

from .evidence import isa_defined

_EVERYONE = np.full((1, 1, 1), ALL_WARPS, np.uint32)
_NO_VOTE = np.zeros((1, 1, 1), bool)


def _cta_barrier(op: Op) -> Effects:
    barrier: Literal["aligned", "unaligned"] = "aligned" if op.opcode == "bar" or op.aligned else "unaligned"
    return Effects(barrier=barrier, acquires=True, releases=True, scope=CTA, depends=Depends.MEMORY)


def _warps_wanted(lanes: Lanes, number: Array, threads: Array | None) -> Array:
    lanes.fault(Kind.INVALID_OPERAND, number >= BARRIER_COUNT, f"barriers are numbered below {BARRIER_COUNT}")
    if threads is None:
        return _EVERYONE
    wrong = (threads % WARP_SIZE != 0) | (threads > MAX_CTA_THREADS)
    lanes.fault(
        Kind.INVALID_OPERAND, wrong, lambda at: f"a barrier counts whole warps, not {lanes.at(threads, at)} threads"
    )
    return threads // WARP_SIZE


def _released(lanes: Lanes) -> Array:
    return lanes.take(lanes.batch.barriers.at) == NOWHERE


def _why(lanes: Lanes) -> str:
    index = lanes.first()
    assert index is not None
    return lanes.batch.barriers.explain(lanes.ctas[index[0]], lanes.warps[index[1]], index[2])


def _pass_together(lanes: Lanes, number: Array, wanted: Array, stays: bool, vote: Array) -> bool:
    """Arrives, and says whether the barrier needed no other lanes."""
    whole = stays and lanes.batch.barriers.is_whole(lanes, number, wanted)
    if lanes.observer:
        lanes.observer.cta_sync(lanes) if whole else lanes.observer.arrive(lanes, number)
    if not whole:
        lanes.batch.barriers.arrive(lanes, number, wanted, stays, vote)
    return whole


@effect("bar{.cta}.action", "a:u32, threads:u32?", evidence=isa_defined, action="sync arrive", effects=_cta_barrier)
@effect(
    "barrier{.cta}.action{.aligned}",
    "a:u32, threads:u32?",
    evidence=isa_defined,
    action="sync arrive",
    effects=_cta_barrier,
)
def barrier(lanes: Lanes, op: Op, a: Array, threads: Array | None) -> Wait | None:
    whole = _pass_together(lanes, a, _warps_wanted(lanes, a, threads), op.action == "sync", _NO_VOTE)
    return None if whole else Wait(_released, _why)


@effect("bar{.cta}.red.popc.u32", "d = a, threads?, c:pred", evidence=isa_defined, effects=_cta_barrier)
@effect("barrier{.cta}.red.popc{.aligned}.u32", "d = a, threads?, c:pred", evidence=isa_defined, effects=_cta_barrier)
@effect(
    "bar{.cta}.red.operation.pred",
    "d = a:u32, threads:u32?, c",
    evidence=isa_defined,
    operation="and or",
    effects=_cta_barrier,
)
@effect(
    "barrier{.cta}.red.operation{.aligned}.pred",
    "d = a:u32, threads:u32?, c",
    evidence=isa_defined,
    operation="and or",
    effects=_cta_barrier,
)
def barrier_reduce(lanes: Lanes, op: Op, a: Array, threads: Array | None, c: Array) -> Array | Wait:
    def outcome(ayes: Array, voters: Array) -> Array:
        return {"and": ayes == voters, "or": ayes != 0, None: ayes}[op.operation]

    barriers = lanes.batch.barriers
    if _pass_together(lanes, a, _warps_wanted(lanes, a, threads), True, c):
        return outcome(*(mask.sum((1, 2), np.uint32, keepdims=True) for mask in (lanes.active & c, lanes.active)))
    # A copy, since the next release changes the counts in place.
    return Wait(_released, _why, lambda lanes: outcome(lanes.take(barriers.ayes).copy(), lanes.take(barriers.voters)))


@effect(
    "barrier.cluster.arrive{.order}{.aligned}",
    evidence=isa_defined,
    order="release relaxed",
    requires="sm_90",
    effects=lambda op: Effects(releases=op.order != "relaxed", scope=CLUSTER, cluster_barrier="arrive"),
)
def cluster_arrive(lanes: Lanes, op: Op) -> None:
    if lanes.observer:
        lanes.observer.arrive(lanes, None)
    lanes.batch.cluster_barrier.arrive(lanes)


@effect(
    "barrier.cluster.wait{.acquire}{.aligned}",
    evidence=isa_defined,
    requires="sm_90",
    effects=Effects(acquires=True, scope=CLUSTER, cluster_barrier="wait"),
)
def cluster_wait(lanes: Lanes, op: Op) -> Wait:
    state = lanes.batch.cluster_barrier
    state.waits.flat[lanes.threads[lanes.active]] += 1

    def finish(lanes: Lanes) -> None:
        if lanes.observer:
            lanes.observer.cluster_wait(lanes)

    return Wait(state.is_complete, lambda lanes: "waits for the rest of its cluster to arrive", finish)
