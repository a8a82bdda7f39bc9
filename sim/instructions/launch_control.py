"""clusterlaunchcontrol. A request gets the next cluster that would have started, for as long as there is one."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.isa.effects import OPAQUE, Access, Effects
from lanewise.sim.isa.table import Op, effect, pure
from lanewise.specs.evidence import Evidence

from .async_copy import SIGNAL, receivers, signal_bytes
from .mbarrier import mbarrier_at

RESPONSE_BYTES = 16  # ours has x, y, z and whether it succeeded, a word for each
NO_CTA = 0x7FFFFFFF  # so that a kernel which uses what a failure gives does not seem to work
EVERYONE = "multicast::cluster::all"
_QUERY = "clusterlaunchcontrol.query_cancel"


def _responds(op: Op) -> Effects:
    space = "shared::cluster" if op.space and op.multicast else op.space
    response = Access("to", "write", space, RESPONSE_BYTES, queue="mbarrier", proxy="async")
    return Effects((response, mbarrier_at("signal", space)), cancels=True)


@effect(
    f"clusterlaunchcontrol.try_cancel.async{{.space}}.{SIGNAL}{{.multicast}}.b128",
    "[to], [signal]",
    space="shared::cta",
    multicast=EVERYONE,
    requires=lambda op: "sm_100f or sm_120f" if op.multicast else "sm_100",
    evidence=Evidence.INFERRED,  # which cluster it gets
    effects=_responds,
)
def try_cancel(lanes: Lanes, op: Op, to: Pointer, signal: Pointer) -> None:
    ranks = np.full((1, 1, 1), (1 << lanes.batch.cluster_size) - 1) if op.multicast else None
    launch, words = lanes.machine.launch, np.zeros((4, *lanes.shape), np.uint32)
    words[:3] = NO_CTA
    extents = [g // c for g, c in zip(launch.grid, launch.cluster, strict=True)]
    for lane in np.argwhere(lanes.active):
        if (cluster := lanes.batch.cancel_cluster()) is not None:
            words[:, *lane] = *np.multiply(np.unravel_index(cluster, extents, order="F"), launch.cluster), 1
    for part, place, barrier in receivers(lanes, to.value, signal.value, ranks):
        space = to.space and "shared::cluster"
        part.store(Pointer(place, space=space), words)
        signal_bytes(part, Pointer(barrier.base, space=signal.space and "shared::cluster"), RESPONSE_BYTES)


def _word(response: Array, index: int) -> Array:
    return (response[("low", "high")[index // 2]] >> 32 * (index % 2)).astype(np.uint32)


def succeeded(response: Array) -> Array:
    return _word(response, 3) != 0


@pure(f"{_QUERY}.is_canceled.pred.b128", "p:pred = response", requires="sm_100", effects=OPAQUE)
def is_canceled(op: Op, response: Array) -> Array:
    return succeeded(response)


@pure(f"{_QUERY}.get_first_ctaid.v4.b32.b128", "d:b32*4 = response", requires="sm_100", effects=OPAQUE)
def first_cta(op: Op, response: Array) -> list[Array]:
    return [_word(response, index) for index in range(4)]


@pure(
    f"{_QUERY}.axis.b32.b128",
    "d:b32 = response",
    axis=" ".join(f"get_first_ctaid::{axis}" for axis in "xyz"),
    requires="sm_100",
    effects=OPAQUE,
)
def first_cta_along(op: Op, response: Array) -> Array:
    return _word(response, "xyz".index(op.axis[-1]))
