"""Loads, stores, fences and cache hints. Memory is sequentially consistent here, so orderings only inform observers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.address_map import WINDOW_BITS, WINDOWS
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.isa.effects import CLUSTER, OPAQUE, Access, Depends, Effects, Mode, Queue, ordered, scope_named
from lanewise.sim.isa.lowering import lowered, lowers
from lanewise.sim.isa.table import Illegal, Op, derives, effect, pure
from lanewise.sim.native.lanes import NativeLanes

from .evidence import isa_defined

SHARED = "shared shared::cta shared::cluster"
SCOPES = "cta cluster gpu sys"
HINT = "L2::cache_hint"
PREFETCH = "L2::64B L2::128B L2::256B"
GATES = {"cluster": "sm_90", "shared::cluster": "sm_90"}
_CHOICES = {
    "scope": SCOPES,
    "eviction": "L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last L1::no_allocate",
    "hint": HINT,
    "vector": "v2 v4 v8",
    "type": "b8 b16 b32 b64 b128 u8 u16 u32 u64 s8 s16 s32 s64 f32 f64",
}
WIDE_BYTES = 32
_ZEROS = np.zeros((16, 1, 1, 1), np.uint64)  # what st.bulk writes at a time
_PRIORITIES = "L2::evict_last L2::evict_normal L2::evict_first L2::evict_unchanged"


@derives("count")
def vector_count(op: Op) -> None:
    op.count = int(op.vector[1:]) if op.vector else 1
    if op.count * op.type.size > 16:
        raise Illegal("an access has at most 16 bytes, or from sm_100 on 32 of global memory as .v8.b32 or .v4.b64")


def _access(op: Op) -> None:
    vector_count(op)
    if op.vector == "v8":
        raise Illegal(".v8 is for 32-bit types on sm_100; ptxas takes narrower ones, but moves only the first element")
    _qualifiers(op)


def _wide_access(op: Op) -> None:
    op.count = int(op.vector[1:])
    if op.count * op.type.size != WIDE_BYTES:
        raise Illegal(f"an L2 eviction priority needs an access of {WIDE_BYTES} bytes")
    _qualifiers(op)


def _qualifiers(op: Op) -> None:
    if (op.order in ("relaxed", "acquire", "release")) != bool(op.scope):
        raise Illegal("a scope goes with .relaxed, .acquire or .release, and they need one")
    if op.nc and op.space != "global":
        raise Illegal(".nc is for .global")


def vector_access(op: Op, mode: Mode, queue: Queue | None = None) -> Access:
    """Of `op.count` elements at the operand `a`."""
    size = op.count * op.type.size
    return Access("a", mode, op.space, size, queue=queue, confined="global" if size == WIDE_BYTES else None)


def _loads(op: Op) -> Effects:
    access = replace(vector_access(op, "read"), is_coherent=not (op.nc or op.opcode == "ldu"))
    effects = ordered(op.order, op.scope, access, default="relaxed" if op.mmio else "weak")
    is_parameter = (op.space or "").startswith("param")  # and so, often, an address
    return replace(effects, polls=effects.is_strong, depends=Depends.MACHINE if is_parameter else None)


def _stores(op: Op) -> Effects:
    return ordered(op.order, op.scope, vector_access(op, "write"), default="relaxed" if op.mmio else "weak")


@effect(
    "ld{.mmio}{.order}{.scope}{.space}{.cache}{.nc}{.eviction}{.hint}{.prefetch}{.vector}.type",
    "d:~type*count = [a], policy:b64?hint",
    evidence=isa_defined,
    order="weak volatile relaxed acquire",
    space=f"const global local param param::entry param::func {SHARED}",
    cache="ca cg cs lu cv",
    prefetch=PREFETCH,
    legal=_access,
    requires=GATES,
    effects=_loads,
    **_CHOICES,
)
@lowered
def ld(lanes: Lanes, op: Op, a: Pointer, policy: Array | None = None) -> Array:
    return lanes.load(a, op.type.raw, op.count)


effect(
    "ldu{.space}{.vector}.type",
    "d:~type*count = [a]",
    evidence=isa_defined,
    space="global",
    vector="v2 v4",
    type=_CHOICES["type"],
    legal=vector_count,
    effects=_loads,
)(ld)


@effect(
    "st{.mmio}{.order}{.scope}{.space}{.cache}{.eviction}{.hint}{.vector}.type",
    "[a], b:~type*count, policy:b64?hint",
    evidence=isa_defined,
    order="weak volatile relaxed release",
    space=f"global local param param::func {SHARED}",
    cache="wb cg cs wt",
    legal=_access,
    requires=GATES,
    effects=_stores,
    **_CHOICES,
)
@lowered
def st(lanes: Lanes, op: Op, a: Pointer, b: list[Array], policy: Array | None) -> None:
    lanes.store(a, b)


_WIDE: dict[str, Any] = _CHOICES | {
    "space": "global",
    "priority": "L2::evict_last L2::evict_normal L2::evict_first",
    "vector": "v4 v8",
    "type": "b32 b64 u32 u64 s32 s64 f32 f64",
    "legal": _wide_access,
    "requires": "sm_100",
    "evidence": isa_defined,
}


@effect(
    "ld{.order}{.scope}{.space}{.cache}{.nc}{.eviction}{.priority}{.hint}{.prefetch}.vector.type",
    "d:~type*count = [a], policy:b64?hint",
    order="weak volatile relaxed acquire",
    cache="ca cg cs lu cv",
    prefetch=PREFETCH,
    effects=_loads,
    **_WIDE,
)
def wide_load(lanes: Lanes, op: Op, a: Pointer, policy: Array | None) -> Array:
    _require_window(lanes, op, a, "global")
    return lanes.load(a, op.type.raw, op.count)


@effect(
    "st{.order}{.scope}{.space}{.cache}{.eviction}{.priority}{.hint}.vector.type",
    "[a], b:~type*count, policy:b64?hint",
    order="weak volatile relaxed release",
    cache="wb cg cs wt",
    effects=_stores,
    **_WIDE,
)
def wide_store(lanes: Lanes, op: Op, a: Pointer, b: list[Array], policy: Array | None) -> None:
    _require_window(lanes, op, a, "global")
    lanes.store(a, b)


@effect(
    "st.bulk{.weak}{.space}",
    "[a], size:u64, #value",
    space="shared::cta",
    requires="sm_100",
    effects=lambda op: Effects((Access("a", "write", op.space, "size", _ZEROS.itemsize, confined="cta"),)),
)
def zero_fill(lanes: Lanes, op: Op, a: Pointer, size: Array, value: int) -> None:
    unit = _ZEROS.itemsize
    _require_window(lanes, op, a, "shared")
    lanes.fault(Kind.INVALID_OPERAND, value != 0, "st.bulk can only write zeros")
    lanes.fault(Kind.INVALID_OPERAND, size % unit != 0, lambda at: f"{lanes.at(size, at)} bytes is no multiple of 8")
    lanes.fault(Kind.OUT_OF_BOUNDS, size > lanes.batch.shared.size, "the region is larger than shared memory")
    done, total = np.zeros((1, 1, 1), np.int64), size.astype(np.int64) * lanes.active
    for zeros in (_ZEROS, _ZEROS[:1]):
        while (fits := done + zeros.nbytes <= total).any():
            lanes.store(Pointer(a.value + done, space=a.space), zeros, where=fits, alignment=unit)
            done = done + fits * zeros.nbytes


def _require_window(lanes: Lanes, op: Op, address: Pointer, space: str) -> None:
    if not op.space:
        window = address.value >> WINDOW_BITS
        inside = window == WINDOWS[space] if space in WINDOWS else ~np.isin(window, list(WINDOWS.values()))
        outside = address.space != space if address.space else ~inside
        lanes.fault(Kind.INVALID_OPERAND, outside, f"{op.spelling} needs an address in {space} memory")


def _memory_fence(op: Op) -> Effects:
    """Without an order, and with .sc, it is .acq_rel."""
    return Effects(
        fence="generic",
        acquires=op.order != "release",
        releases=op.order != "acquire",
        scope=scope_named(op.scope, CLUSTER),
    )


def _async_proxy_fence(op: Op) -> Effects:
    return Effects(fence="async", fenced_spaces=(op.space.partition("::")[0],) if op.space else ("shared", "global"))


@effect("membar.scope", scope="cta gl sys", effects=_memory_fence)
@effect("membar.proxy.alias", effects=Effects(fence="alias"))
@effect("fence{.order}.scope", order="sc acq_rel acquire release", scope=SCOPES, requires=GATES, effects=_memory_fence)
@effect(
    "fence.mbarrier_init.release.cluster",
    requires="sm_90",
    effects=Effects(fence="generic", releases=True, scope=CLUSTER),
)
@effect(
    "fence.order.limit.cluster",
    order="acquire release",
    limit="sync_restrict::shared::cluster sync_restrict::shared::cta",
    requires="sm_90",
    effects=_memory_fence,
)
@effect("fence.proxy.alias", effects=Effects(fence="alias"))
@effect(
    "fence.proxy.async{.space}",
    space="global shared::cta shared::cluster",
    requires="sm_90",
    effects=_async_proxy_fence,
)
@effect(
    "fence.proxy.async::generic.order.limit.cluster",
    order="acquire release",
    limit="sync_restrict::shared::cluster sync_restrict::shared::cta",
    requires="sm_90",
    effects=Effects(fence="async", fenced_spaces=("shared",)),
)
@effect(
    "fence.proxy.tensormap::generic.release.scope", scope=SCOPES, requires="sm_90", effects=Effects(fence="tensormap")
)
@effect(
    "fence.proxy.tensormap::generic.acquire.scope",
    "[a], #size",
    scope=SCOPES,
    requires="sm_90",
    effects=Effects(fence="tensormap"),
)
def fence(lanes: Lanes, op: Op, *operands: object) -> None:
    if lanes.observer:
        lanes.observer.fence(lanes)


@pure("prefetch{.space}.level", "[a]", space="global local", level="L1 L2 L2::evict_last L2::evict_normal")
@pure("prefetch{.space}.tensormap", "[a]", space="const param", requires="sm_90")
@pure("prefetchu.L1", "[a]")
@pure("applypriority{.global}.L2::evict_normal", "[a], #size")
@pure("discard{.global}.L2", "[a], #size", effects=Effects((Access("a", "write", "global"),)))
@lowered
def cache_hint(op: Op, *operands: object) -> None:
    """No bit depends on a cache. After `discard` the data is undefined, and keeping it is one possibility."""


@pure(
    "createpolicy.fractional.first{.second}.b64",
    "d = fraction:f32?",
    first=_PRIORITIES,
    second=_PRIORITIES,
    effects=OPAQUE,
)
@pure(
    "createpolicy.range{.global}.first{.second}.b64",
    "d = [a], some:b32, total:b32",
    first=_PRIORITIES,
    second=_PRIORITIES,
    effects=OPAQUE,
)
@pure("createpolicy.cvt.L2.b64", "d = property", effects=OPAQUE)
@lowered
def createpolicy(op: Op, *operands: object) -> Array:
    """A policy is opaque."""
    return np.zeros((1, 1, 1), np.uint64)


@lowers(fence)
def _fence(lanes: NativeLanes, op: Op, *operands: object) -> None:
    pass
