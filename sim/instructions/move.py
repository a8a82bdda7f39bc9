"""Moves between registers, and conversions between the state spaces' addresses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.address_map import RANK_SHIFT, WINDOW_BITS, WINDOWS, generic_start
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.isa.effects import OPAQUE, Depends, Effects
from lanewise.sim.isa.lowering import lowered, lowers
from lanewise.sim.isa.table import Illegal, Op, derives, effect, pure
from lanewise.sim.native.accesses import field
from lanewise.sim.native.context import Context
from lanewise.sim.native.lanes import NativeLanes
from lanewise.specs.types import B128, TYPES

from .evidence import isa_defined

WORDS = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64"
SPACES = "const global local shared shared::cta shared::cluster param param::entry"
CLUSTER = {"shared::cluster": "sm_90"}
RANK_BITS = 0xFF << RANK_SHIFT
_MOVE = Effects(pointer_from=("a",), moves=True)
_NEW_ADDRESS = Effects(pointer_from=("a",), depends=Depends.MACHINE)


@pure("mov.type", "d = a", evidence=isa_defined, type=f"pred b128 {WORDS}", effects=_MOVE)
@lowered
def mov(op: Op, a: Array) -> Array:
    return a


@pure("mov.v2.type", "d*2 = a*2", evidence=isa_defined, type=WORDS, effects=_MOVE)
@pure("mov.v4.type", "d*4 = a*4", evidence=isa_defined, type=WORDS, effects=_MOVE)
@lowered
def mov_vector(op: Op, a: list[Array]) -> list[Array]:
    return a


@derives("part", "parts")
def _halves(op: Op) -> None:
    op.part, op.parts = TYPES[f"b{op.type.bits // 2}"], 2


@derives("part", "parts")
def _quarters(op: Op) -> None:
    op.part, op.parts = TYPES[f"b{op.type.bits // 4}"], 4


@pure("mov.type", "d = a:part*parts", evidence=isa_defined, type="b32 b64 b128", legal=_quarters, effects=_MOVE)
@pure("mov.type", "d = a:part*parts", evidence=isa_defined, type="b16 b32 b64 b128", legal=_halves, effects=_MOVE)
@lowered
def pack(op: Op, a: list[Array]) -> Array:
    if op.type.raw == B128:
        return np.stack(np.broadcast_arrays(*a), -1).view(B128)[..., 0]
    d = a[0].astype(op.type.raw)
    for place, part in enumerate(a[1:], 1):
        d = d | part.astype(op.type.raw) << place * op.part.bits
    return d


@pure("mov.type", "d:part*parts = a", evidence=isa_defined, type="b32 b64 b128", legal=_quarters, effects=_MOVE)
@pure("mov.type", "d:part*parts = a", evidence=isa_defined, type="b16 b32 b64 b128", legal=_halves, effects=_MOVE)
@lowered
def unpack(op: Op, a: Array) -> list[Array]:
    if op.type.raw == B128:
        return list(np.moveaxis(a.copy()[..., None].view(op.part.raw), -1, 0).copy())
    return [(a >> place * op.part.bits if place else a).astype(op.part.raw) for place in range(op.parts)]


@derives("start")
def _window(op: Op) -> None:
    space = op.space.partition("::")[0]
    op.start = 0 if space == "global" else generic_start(space, op.arch)
    if op.type is TYPES["u32"]:
        raise Illegal("generic addresses have 64 bits")


@pure(
    "cvta{.to}.space.type",
    "d = a",
    evidence=isa_defined,
    space=SPACES,
    type="u32 u64",
    legal=_window,
    requires=CLUSTER,
    effects=_NEW_ADDRESS,
)
@lowered
def cvta(op: Op, a: Array) -> Array:
    if not op.start:
        return a
    return a - op.start if op.to else (a & 0xFFFFFFFF) + op.start


@effect("isspacep.space", "p:pred = a:u64", evidence=isa_defined, space=SPACES, requires=CLUSTER, effects=OPAQUE)
def isspacep(lanes: Lanes, op: Op, a: Array) -> Array:
    return _is_in_space(op, a, lambda: lanes.take(lanes.batch.ranks))


@lowers(isspacep)
def _isspacep(lanes: NativeLanes, op: Op, a: Array) -> Array:
    return _is_in_space(op, a, lambda: field(lanes.context, Context.RANK) >> RANK_SHIFT)


def _is_in_space(op: Op, a: Array, own_rank: Callable[[], Any]) -> Array:
    window = a >> WINDOW_BITS
    if op.space == "global":  # the parameters' window lies inside the global one
        return ~np.isin(window, [WINDOWS[space] for space in ("shared", "local", "const")])
    inside = window == WINDOWS[op.space.partition("::")[0]]
    if op.space in ("shared", "shared::cta"):
        return inside & (getctarank(op, a) == own_rank())
    return inside


@pure(
    "mapa{.space}.type",
    "d = a, rank:u32",
    evidence=isa_defined,
    space="shared::cluster",
    type="u32 u64",
    requires="sm_90",
    effects=_NEW_ADDRESS,
)
@lowered
def mapa(op: Op, a: Array, rank: Array) -> Array:
    # CUTLASS maps ranks that do not exist and never uses the result, so only an access can be at fault.
    return a & ~a.dtype.type(RANK_BITS) | (rank.astype(a.dtype) & 0xFF) << RANK_SHIFT


@pure(
    "getctarank{.space}.type",
    "d:u32 = a",
    evidence=isa_defined,
    space="shared::cluster",
    type="u32 u64",
    requires="sm_90",
    effects=OPAQUE,
)
@lowered
def getctarank(op: Op, a: Array) -> Array:
    return ((a & RANK_BITS) >> RANK_SHIFT).astype(np.uint32)
