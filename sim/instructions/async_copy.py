"""cp.async, bulk copies, and stores that signal an mbarrier."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.address_map import RANK_SHIFT
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.mbarriers import Found
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.isa.effects import Access, Effects, Mode, Queue
from lanewise.sim.isa.lowering import lowered, lowers
from lanewise.sim.isa.table import Illegal, Op, derives, effect, pure
from lanewise.sim.llvm.values import Untranslatable, Value
from lanewise.sim.native.lanes import NativeLanes, NativePointer
from lanewise.specs.types import ElementType

from . import atomic
from .evidence import isa_defined
from .load_store import HINT, PREFETCH, vector_access, vector_count
from .mbarrier import mbarrier_at
from .move import RANK_BITS

SIGNAL = "mbarrier::complete_tx::bytes"
MULTICAST = "multicast::cluster"
CHUNK = 16
_WORD, _LONG = np.dtype(np.uint32), np.dtype(np.uint64)
_SIZES = {"ca": (4, 8, 16), "cg": (16,)}
_COPY = "cp.async.cache.space.global{.hint}{.prefetch}"


def _copies(op: Op) -> Effects:
    """How much of the source is read depends on the optional operand."""
    return Effects(
        (
            Access("to", "write", op.space, "size", queue="cp.async"),
            Access("source", "read", "global", queue="cp.async"),
        )
    )


_COPY_CHOICES: dict[str, Any] = {
    "cache": "ca cg",
    "space": "shared shared::cta",
    "hint": HINT,
    "prefetch": PREFETCH,
    "effects": _copies,
    "evidence": isa_defined,
}


@effect(_COPY, "[to], [source], #size, ignored:pred, policy:b64?hint", **_COPY_CHOICES)
@effect(_COPY, "[to], [source], #size, wanted:u32?, policy:b64?hint", **_COPY_CHOICES)
def copy(lanes: Lanes, op: Op, to: Pointer, source: Pointer, size: int, wanted: Array | None, _: object) -> None:
    if size not in _SIZES[op.cache]:
        lanes.fault(Kind.INVALID_OPERAND, True, f"cp.async.{op.cache} cannot copy {size} bytes")
    if wanted is not None and wanted.dtype == bool:
        wanted = size * ~wanted
    if wanted is None or (whole := wanted == size).all():
        return lanes.copy(to, source, size, None)
    if (whole | (wanted == 0)).all():
        return lanes.copy(to, source, size, whole)
    lanes.fault(Kind.INVALID_OPERAND, wanted > size, f"the source size is larger than the copy's {size} bytes")
    words = lanes.load(source, _WORD, size // 4, where=whole)
    for part in np.unique(wanted[(wanted > 0) & (wanted < size)]).tolist():
        some = lanes.load(source, np.dtype(np.uint8), part, where=wanted == part, alignment=size)
        padded = np.zeros((*some.shape[1:], size), np.uint8)
        padded[..., :part] = np.moveaxis(some, 0, -1)
        words = words | np.moveaxis(padded.view(_WORD), -1, 0)
    lanes.store(to, words)


@lowers(copy)
def _copy(lanes: NativeLanes, op: Op, to: NativePointer, source: NativePointer, size: int, wanted: Any, _: Any) -> None:
    if size not in _SIZES[op.cache]:
        raise Untranslatable("a bad size")
    whole: Value | None = None
    if wanted is not None:
        whole = ~wanted if wanted.dtype == bool else wanted == size
        if wanted.dtype != bool:
            lanes.hand_back(~whole & (wanted != 0))
    lanes.copy(to, source, size, whole)


@effect("cp.async.commit_group", evidence=isa_defined, effects=Effects(commits="cp.async"))
@lowered
def commit(lanes: Lanes, op: Op) -> None:
    lanes.commit()


@effect("cp.async.wait_group", "#pending", evidence=isa_defined, effects=Effects(waits="cp.async"))
@lowered
def wait(lanes: Lanes, op: Op, pending: int) -> None:
    lanes.wait(pending)


@effect("cp.async.wait_all", evidence=isa_defined, effects=Effects(commits="cp.async", waits="cp.async"))
@lowered
def wait_all(lanes: Lanes, op: Op) -> None:
    lanes.commit()
    lanes.wait(0)


@effect("cp.async.bulk.commit_group", evidence=isa_defined, requires="sm_90", effects=Effects(commits="bulk"))
@lowered
def bulk_commit(lanes: Lanes, op: Op) -> None:
    lanes.commit()


@effect(
    "cp.async.bulk.wait_group{.read}", "#pending", evidence=isa_defined, requires="sm_90", effects=Effects(waits="bulk")
)
@lowered
def bulk_wait(lanes: Lanes, op: Op, pending: int) -> None:
    lanes.wait(pending, reads_only=op.read)


@pure("cp.async.bulk.prefetch.L2.global{.hint}", "[a], size:u32, policy:b64?hint", hint=HINT, requires="sm_90")
def prefetch(op: Op, *operands: object) -> None:
    pass


def _beside(signal: Array, to: Array) -> Array:
    """The mbarrier that is signalled is in the CTA that gets the data, whichever CTA its own address names."""
    return signal & ~RANK_BITS | to & RANK_BITS


def receivers(lanes: Lanes, to: Array, signal: Array, ranks: Array | None) -> Iterator[tuple[Lanes, Array, Pointer]]:
    """The lanes, destination and mbarrier for each CTA that a multicast names; without one, those given.

    With .cta_group::2, the mbarrier's address chooses between that CTA and the other of its pair.
    """
    either = (lanes.step.op.cta_group == "cta_group::2" and lanes.step.effects.copies) << RANK_SHIFT

    def barrier_for(to: Array) -> Pointer:
        return Pointer(_beside(signal, to[..., :1]) & ~either | signal & either)

    if ranks is None:
        yield lanes, to, barrier_for(to)
        return
    size = lanes.batch.cluster_size
    lanes.fault(Kind.OUT_OF_BOUNDS, ranks >> size != 0, f"the multicast names a CTA beyond the cluster's {size}")
    for rank in range(size):
        part = lanes.only(ranks >> rank & 1 == 1)
        if part.first() is not None:
            there = to & ~RANK_BITS | rank << RANK_SHIFT
            yield part, there, barrier_for(there)


def delivery(op: Op) -> Mode:
    return "update" if op.operation else "write"


def deliver(lanes: Lanes, op: Op, element: ElementType, to: Array | Pointer, words: Any, **how: Any) -> None:
    """Stores words, or reduces them into memory as `element` if the instruction has an operation."""

    def write(lanes: Lanes) -> None:
        if op.operation:
            atomic.apply(lanes, op.operation, element, to, words, **how)
        else:
            lanes.store(to, words, **how)

    if lanes.batch.backlog:
        lanes.batch.backlog.write(lanes, write)
    else:
        write(lanes)


def signal_bytes(lanes: Lanes, signal: Pointer, size: Array | int) -> None:
    Found.at(lanes, signal).update(lanes, expect=-np.asarray(size, np.int64))


def _bulk_copies(op: Op) -> Effects:
    """A copy to shared memory signals an mbarrier, and one to global memory joins a bulk group."""
    queue: Queue = "bulk" if op.to == "global" else "mbarrier"
    ends = (
        Access("to", delivery(op), op.to, "size", CHUNK, queue, "async"),
        Access("source", "read", op.source, "size", CHUNK, queue, "async"),
    )
    return Effects(ends if queue == "bulk" else (*ends, mbarrier_at("signal", op.to)), commutes=atomic.commutes(op))


def _bulk_reduction(op: Op) -> None:
    atomic.check_operation(op)
    if op.noftz and (op.operation != "add" or op.type.bits != 16):
        raise Illegal(".noftz goes with .add of 16-bit floats")


_BULK: dict[str, Any] = {"hint": HINT, "requires": "sm_90", "effects": _bulk_copies}
_REDUCE: dict[str, Any] = {"operation": atomic.REDUCTIONS, "legal": _bulk_reduction, **_BULK}
_SIGNALLED = "[to], [source], size:u32, [signal], ranks:b16?multicast, policy:b64?hint"


@effect(
    f"cp.async.bulk.to.source.{SIGNAL}{{.multicast}}{{.hint}}",
    _SIGNALLED,
    evidence=isa_defined,
    to="shared::cta shared::cluster",
    source="global shared::cta",
    multicast=MULTICAST,
    **_BULK,
)
@effect(
    f"cp.reduce.async.bulk.to.source.{SIGNAL}.operation.type",
    _SIGNALLED,
    evidence=isa_defined,
    to="shared::cluster",
    source="shared::cta",
    type="b32 u32 s32 b64 u64",
    **_REDUCE,
)
def bulk_copy(
    lanes: Lanes,
    op: Op,
    to: Pointer,
    source: Pointer,
    size: Array,
    signal: Pointer | None,
    ranks: Array | None,
    _: object,
) -> None:
    lanes.fault(Kind.INVALID_OPERAND, size % CHUNK != 0, lambda at: f"{lanes.at(size, at)} bytes is no multiple of 16")
    lanes.fault(Kind.OUT_OF_BOUNDS, size > lanes.batch.shared.size, "the copy is larger than shared memory")
    word = op.type.carrier if op.operation else _LONG
    for one, pick in lanes.one_by_one():
        steps = np.arange(0, max(pick(size).max(), CHUNK), CHUNK).reshape(1, 1, -1)
        how: dict[str, Any] = {"where": steps < pick(size), "per_warp": True}
        words = one.load(pick(source.value) + steps, word, CHUNK // word.itemsize, **how)
        if signal is None:
            deliver(one, op, op.type, pick(to.value) + steps, words, **how)
            continue
        for part, start, barrier in receivers(
            one, pick(to.value), pick(signal.value), None if ranks is None else pick(ranks)
        ):
            deliver(part, op, op.type, start + steps, words, **how)
            signal_bytes(part, barrier, pick(size))


@effect(
    "cp.async.bulk.to.source.bulk_group{.hint}",
    "[to], [source], size:u32, policy:b64?hint",
    evidence=isa_defined,
    to="global",
    source="shared::cta",
    **_BULK,
)
@effect(
    "cp.reduce.async.bulk.to.source.bulk_group{.hint}.operation{.noftz}.type",
    "[to], [source], size:u32, policy:b64?hint",
    evidence=isa_defined,
    to="global",
    source="shared::cta",
    type="f16 bf16 b32 u32 s32 b64 u64 s64 f32 f64",
    **_REDUCE,
)
def bulk_store(lanes: Lanes, op: Op, to: Pointer, source: Pointer, size: Array, policy: object) -> None:
    bulk_copy(lanes, op, to, source, size, None, None, policy)


@derives("count")
def _remote_reduction(op: Op) -> None:
    if (op.operation, op.type.name) != ("add", "s64"):
        atomic.check_operation(op)
    op.count = 1


def _signalling(op: Op) -> Effects:
    accesses = vector_access(op, delivery(op), "mbarrier"), mbarrier_at("signal", op.space)
    return Effects(accesses, strength="atomic" if op.operation else "weak", commutes=atomic.commutes(op))


@effect(
    f"st.async{{.strength}}{{.space}}.{SIGNAL}{{.vector}}.type",
    "[a], b*count, [signal]",
    evidence=isa_defined,
    strength="weak cluster",
    space="shared::cluster",
    vector="v2 v4",
    type="b32 b64 u32 u64 s32 s64 f32 f64",
    legal=vector_count,
    requires="sm_90",
    effects=_signalling,
)
@effect(
    f"red.async.relaxed.cluster{{.space}}.{SIGNAL}.operation.type",
    "[a], b*count, [signal]",
    evidence=isa_defined,
    space="shared::cluster",
    operation=atomic.REDUCTIONS,
    type="b32 u32 s32 u64 s64",
    legal=_remote_reduction,
    requires="sm_90",
    effects=_signalling,
)
def signalling_store(lanes: Lanes, op: Op, a: Pointer, b: list[Array], signal: Pointer) -> None:
    deliver(lanes, op, op.type, a, b)
    mbarrier = Pointer(_beside(signal.value, a.value), space=signal.space and "shared::cluster")
    signal_bytes(lanes, mbarrier, op.count * op.type.size)
