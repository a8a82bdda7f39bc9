"""Exchanges between the lanes of a warp."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.group import lane_bits
from lanewise.sim.engine.lanes import LANE, Lanes
from lanewise.sim.isa.effects import Depends, Effects
from lanewise.sim.isa.lowering import lowered, lowers
from lanewise.sim.isa.table import Illegal, Op, derives, effect
from lanewise.sim.llvm.values import Value
from lanewise.sim.native import exchanges
from lanewise.sim.native.accesses import bits_of
from lanewise.sim.native.lanes import NativeLanes
from lanewise.sim.numerics import floats
from lanewise.sim.numerics.formats import F32, patterns, replace
from lanewise.specs.architectures import WARP_SIZE

from .evidence import isa_defined

_ACROSS_WARP = Effects(depends=Depends.WARP)
_SHUFFLE = Effects(pointer_from=("a",), depends=Depends.WARP)
_BY_SCHEDULE = Effects(depends=Depends.SCHEDULE)
_WIDE = 4096  # lanes, from which a compiled shuffle is worth loading


def _per_lane(values: Array) -> Array:
    return values if values.shape[2] == WARP_SIZE else values.repeat(WARP_SIZE, 2)


def _bits(mask: Array | Value) -> Any:
    return bits_of(mask) if isinstance(mask, Value) else lane_bits(mask)


def _here(lanes: Lanes) -> Array:
    return _bits(np.ones((1, 1, 1), bool) if lanes.mask is None else lanes.mask)


def _partners(lanes: Lanes, membermask: Array) -> Array:
    """The members that take part: exited lanes do not."""
    if lanes.observer:
        lanes.observer.exchange(lanes, membermask, None)
    return membermask & _here(lanes)


@effect("activemask.b32", "d = ", evidence=isa_defined, effects=_BY_SCHEDULE)
@lowered
def activemask(lanes: Lanes, op: Op) -> Array:
    return _here(lanes)


@effect(
    "shfl.sync.mode.b32",
    "d|p = a, b, c, membermask",
    evidence=isa_defined,
    mode="up down bfly idx",
    sync="members",
    effects=_SHUFFLE,
)
def shfl(lanes: Lanes, op: Op, a: Array, b: Array, c: Array, membermask: Array) -> tuple[Array, Array]:
    """A source lane that is not executing it gives 0, as on an H200. One that is gives its value, member or not."""
    source, in_range = _same_sources(op, b.item(), c.item()) if b.size == c.size == 1 else _sources(op, b, c)
    if lanes.observer:
        lanes.observer.exchange(lanes, membermask, source)
    return from_lanes(a if lanes.mask is None else a * lanes.mask, source), in_range


@lowers(shfl)
def _shfl(lanes: NativeLanes, op: Op, a: Value, b: Value, c: Value, membermask: object = None) -> tuple[Value, Any]:
    source, in_range = _sources(op, *(x if x.known is None else x.known for x in (b, c)))
    return exchanges.from_lanes(lanes, np.where(lanes.mask, a, 0), source), in_range  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _same_sources(op: Op, b: int, c: int) -> tuple[Array, Array]:
    return _sources(op, np.uint32(b), np.uint32(c))


def _sources(op: Op, b: Any, c: Any) -> tuple[Any, Any]:
    lane, b, c = LANE.view(np.int32), b.view(np.int32) & 31, c.view(np.int32)
    segment = c >> 8 & 31
    first = lane & segment
    last = first | c & 31 & ~segment
    source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": first | b & ~segment}[op.mode]
    in_range = source >= last if op.mode == "up" else source <= last
    return np.where(in_range, source, lane), in_range


def from_lanes(values: Array, source: Array) -> Array:
    if values.shape[2] == 1:
        return values
    if source.size != WARP_SIZE:
        return np.take_along_axis(values, source, 2)
    if values.itemsize != 4 or values.size < _WIDE:
        return values.take(source[0, 0], 2)
    from lanewise.sim.numerics.warp_loops import permuted  # which loads numba

    return permuted(values, source)


@effect("vote.sync.mode.pred", "d = a, membermask:b32", evidence=isa_defined, mode="all any uni", sync="members")
@effect("vote.sync.ballot.b32", "d = a:pred, membermask", evidence=isa_defined, sync="members")
@lowered
def vote(lanes: Lanes, op: Op, a: Array, membermask: Array) -> Array:
    voters = _partners(lanes, membermask)
    ayes = _bits(a) & voters
    return {"all": ayes == voters, "any": ayes != 0, "uni": (ayes == voters) | (ayes == 0), None: ayes}[op.mode]


@effect("shfl.mode.b32", "d|p = a, b, c", mode="up down bfly idx", effects=_SHUFFLE)
def old_shfl(lanes: Lanes, op: Op, a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """PTX for targets before sm_70 may leave out .sync, and then means the lanes that happen to be here."""
    return shfl(lanes, op, a, b, c, _here(lanes))


lowers(old_shfl)(_shfl)


@effect("vote.mode.pred", "d = a", mode="all any uni", effects=_ACROSS_WARP)
@effect("vote.ballot.b32", "d = a:pred", effects=_ACROSS_WARP)
@lowered
def old_vote(lanes: Lanes, op: Op, a: Array) -> Array:
    return vote(lanes, op, a, _here(lanes))


def _equal_lanes(lanes: Any, a: Array) -> Any:
    if isinstance(a, Value):
        return exchanges.fold(lanes, a, np.uint32(0), lambda bits, lane, other: bits | (a == other) * (1 << lane))
    a = _per_lane(a)
    return np.packbits(a[..., None] == a[:, :, None, :], axis=3, bitorder="little").view("<u4")[..., 0]


@effect("match.any.sync.type", "d:b32 = a, membermask:b32", evidence=isa_defined, type="b32 b64", sync="members")
@lowered
def match_any(lanes: Lanes, op: Op, a: Array, membermask: Array) -> Array:
    return _equal_lanes(lanes, a) & _partners(lanes, membermask)


@effect("match.all.sync.type", "d|p:b32 = a, membermask:b32", evidence=isa_defined, type="b32 b64", sync="members")
@lowered
def match_all(lanes: Lanes, op: Op, a: Array, membermask: Array) -> tuple[Array, Array]:
    partners = _partners(lanes, membermask)
    agree = _equal_lanes(lanes, a) & partners == partners
    return partners * agree, agree


@derives("function", "identity")
def _reduction(op: Op) -> None:
    if (op.operation in ("and", "or", "xor")) != (op.type.kind == "bits"):
        raise Illegal(".and, .or and .xor take .b32; the others .u32 or .s32")
    limits = np.iinfo(op.type.carrier)
    op.function, op.identity = {
        "add": (np.add, 0),
        "min": (np.minimum, limits.max),
        "max": (np.maximum, limits.min),
        "and": (np.bitwise_and, limits.max),
        "or": (np.bitwise_or, 0),
        "xor": (np.bitwise_xor, 0),
    }[op.operation]


@effect(
    "redux.sync.operation.type",
    "d = a, membermask:b32",
    evidence=isa_defined,
    operation="add min max and or xor",
    type="u32 s32 b32",
    legal=_reduction,
    sync="members",
)
def redux(lanes: Lanes, op: Op, a: Array, membermask: Array) -> Array:
    counted = _partners(lanes, membermask)[..., None] >> LANE & 1 == 1
    terms = np.where(counted, a[:, :, None, :], a.dtype.type(op.identity))
    return op.function.reduce(terms, axis=3, dtype=a.dtype)


@lowers(redux)
def _redux(lanes: NativeLanes, op: Op, a: Value, membermask: Value) -> Value:
    def add(total: Value, lane: Value, other: Value) -> Any:
        return np.where(membermask >> lane & 1 == 1, op.function(total, other), total)

    return exchanges.fold(lanes, a, a.dtype.type(op.identity), add)


@effect(
    "redux.sync.operation{.abs}{.NaN}.f32",
    "d = a, membermask:b32",
    evidence=isa_defined,
    operation="min max",
    sync="members",
    requires="sm_100f",
)
def redux_of_floats(lanes: Lanes, op: Op, a: Array, membermask: Array) -> Array:
    counted = _partners(lanes, membermask)[..., None] >> LANE & 1 == 1
    given = _per_lane(np.abs(a) if op.abs else a)[:, :, None, :]
    terms = np.where(counted, given, np.float32("nan"))  # which loses to any number
    while (half := terms.shape[3] // 2) > 0:
        terms = floats.extreme_reference(terms[..., :half], terms[..., half:], F32, op.operation == "max")
    return replace(terms[..., 0], (counted & np.isnan(given)).any(3) & op.NaN, patterns(F32).nan)


@effect(
    "elect.sync",
    "d|p:b32 = membermask:b32",
    evidence=isa_defined,
    sync="members",
    requires="sm_90",
    effects=_BY_SCHEDULE,
)
@lowered
def elect(lanes: Lanes, op: Op, membermask: Array) -> tuple[Array, Array]:
    partners = _partners(lanes, membermask)
    leader = np.bitwise_count((partners & -partners) - 1).astype(np.uint32)
    return leader, leader == LANE


@effect("bar.warp.sync", "membermask:b32", evidence=isa_defined, sync="members")
@lowered
def warp_sync(lanes: Lanes, op: Op, membermask: Array) -> None:
    if lanes.observer:
        lanes.observer.warp_sync(lanes, _partners(lanes, membermask))
