"""mbarrier. A wait only tests; the scheduler sees when the loop round it is stuck."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine import mbarriers
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.mbarriers import MAX_COUNT, MBARRIER_BYTES, Found
from lanewise.sim.engine.memory import ABSENT, scatter
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.isa.effects import CTA, OPAQUE, Access, Depends, Effects, scope_named
from lanewise.sim.isa.table import Op, derives, effect, pure
from lanewise.specs.types import TYPES

from .evidence import isa_defined
from .load_store import SHARED

OWN = "shared shared::cta"
_GATES = dict.fromkeys(("cluster", "shared::cluster", "expect_tx", "try_wait", "relaxed"), "sm_90")


def mbarrier_at(role: str, space: str | None) -> Access:
    return Access(role, "sync", space, MBARRIER_BYTES)


def _uses(op: Op) -> Effects:
    return Effects((mbarrier_at("a", op.space),), scope=scope_named(op.scope, CTA), depends=Depends.MACHINE)


def _uses_own(op: Op) -> Effects:
    return replace(_uses(op), accesses=(replace(mbarrier_at("a", op.space), confined="cta"),))


def _arrives(op: Op) -> Effects:
    return replace(_uses(op), arrives="thread", releases=op.order != "relaxed", may_complete=op.kind != "noComplete")


def _waits(op: Op) -> Effects:
    return replace(_uses_own(op), polls=True, acquires=op.order != "relaxed")


def _in_range(lanes: Lanes, count: Array, least: int) -> Array:
    wrong = (count < least) | (count > MAX_COUNT)
    lanes.fault(
        Kind.INVALID_OPERAND, wrong, lambda at: f"{lanes.at(count, at)} is not a count from {least} to {MAX_COUNT}"
    )
    return count.astype(np.int64)


@effect("mbarrier.init{.space}.b64", "[a], count:u32", evidence=isa_defined, space=OWN, effects=_uses_own)
@effect("mbarrier.inval{.space}.b64", "[a]", evidence=isa_defined, space=OWN, effects=_uses_own)
def init(lanes: Lanes, op: Op, a: Pointer, count: Array | None = None) -> None:
    offsets = Found.at(lanes, a).offsets
    states = np.full(offsets.shape, 0 if count is None else mbarriers.fresh(_in_range(lanes, count, 1)), np.int64)
    scatter(lanes.batch.shared.for_writing(), offsets.reshape(-1), states.view(np.uint64).reshape(1, -1))
    lanes.batch.mbarrier_history[offsets[offsets != ABSENT] // 8] = 0
    lanes.machine.changed()
    if lanes.observer:
        lanes.observer.mbarrier(lanes, offsets, "init")


@effect(
    "mbarrier.action{.order}{.scope}{.space}.b64",
    "[a], count:u32",
    evidence=isa_defined,
    action="expect_tx complete_tx",
    order="relaxed",
    scope="cta cluster",
    space=SHARED,
    requires="sm_90",
    effects=_uses,
)
def transaction(lanes: Lanes, op: Op, a: Pointer, count: Array) -> None:
    size = _in_range(lanes, count, 0)
    Found.at(lanes, a).update(lanes, expect=size if op.action == "expect_tx" else -size)


@effect(
    "mbarrier.action{.kind}{.order}{.scope}{.space}.b64",
    "state = [a], count:u32?",
    evidence=isa_defined,
    action="arrive arrive_drop",
    kind="expect_tx noComplete",
    order="release relaxed",
    scope="cta cluster",
    space=SHARED,
    requires=_GATES,
    effects=_arrives,
)
def arrive(lanes: Lanes, op: Op, a: Pointer, count: Array | None) -> Array:
    found, drop = Found.at(lanes, a), op.action == "arrive_drop"
    if count is None:
        return found.update(lanes, 1, drop=drop)
    if op.kind == "expect_tx":
        return found.update(lanes, 1, _in_range(lanes, count, 0), drop)
    return found.update(lanes, _in_range(lanes, count, 1), drop=drop)


@effect(
    "cp.async.mbarrier.arrive{.noinc}{.space}.b64",
    "[a]",
    evidence=isa_defined,
    space=OWN,
    effects=lambda op: replace(_uses_own(op), arrives="cp.async"),
)
def arrive_after_copies(lanes: Lanes, op: Op, a: Pointer) -> None:
    """Without .noinc the arrival only cancels one that the instruction adds."""
    found, backlog = Found.at(lanes, a), lanes.batch.backlog
    if not (backlog and backlog.is_late):
        found.update(lanes, int(op.noinc))
        return
    found.update(lanes, 0 if op.noinc else -1)
    backlog.after_copies(lanes, lambda lanes: found.update(lanes, 1))


@derives("phase")
def _phase_operand(op: Op) -> None:
    op.phase = TYPES["u32" if op.parity else "b64"]


@effect(
    "mbarrier.action{.parity}{.order}{.scope}{.space}.b64",
    "done:pred = [a], phase:phase, patience:u32?",
    evidence=isa_defined,
    action="test_wait try_wait",
    order="acquire relaxed",
    scope="cta cluster",
    space=OWN,
    legal=_phase_operand,
    requires=_GATES,
    effects=_waits,
)
def wait(lanes: Lanes, op: Op, a: Pointer, phase: Array, patience: Array | None) -> Array:
    found = Found.at(lanes, a)
    done = mbarriers.parity(found.read(lanes)) != (phase & 1 if op.parity else mbarriers.parity(phase.view(np.int64)))
    if (index := lanes.first(~done)) is not None:
        lanes.group.why = partial(found.explain, lanes.only(~done), index)
    if lanes.observer:
        lanes.observer.mbarrier(lanes, np.where(done, found.offsets, ABSENT), "passed")
    return done


@pure("mbarrier.pending_count.b64", "count:u32 = state", evidence=isa_defined, effects=OPAQUE)
def pending_count(op: Op, state: Array) -> Array:
    return mbarriers.pending(state).astype(np.uint32)
