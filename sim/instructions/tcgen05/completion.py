"""How the end of tcgen05's operations is seen: commit, wait and the fences."""

from __future__ import annotations

from functools import partial

from numpy import ndarray as Array

from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.mbarriers import Found
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.instructions.async_copy import MULTICAST, receivers
from lanewise.sim.instructions.mbarrier import mbarrier_at
from lanewise.sim.isa.effects import CLUSTER, Depends, Effects
from lanewise.sim.isa.table import Op, effect
from lanewise.specs.tensor_memory import REQUIRES

from .issue import GROUPED, address_of, require_pair


@effect(
    "tcgen05.commit.cta_group.mbarrier::arrive::one{.space}{.multicast}.b64",
    "[a], ranks:b16?multicast",
    space="shared::cluster",
    multicast=MULTICAST,
    effects=Effects((mbarrier_at("a", "shared::cluster"),), arrives="tcgen05", scope=CLUSTER, depends=Depends.MACHINE),
    **GROUPED,
)
def commit(lanes: Lanes, op: Op, a: Pointer, ranks: Array | None) -> None:
    """Only the low 32 bits of a generic address count: Triton gives a shared address as one."""
    require_pair(lanes, op)
    address = address_of(a)

    def arrive(lanes: Lanes, is_late: bool = False) -> None:
        for part, _, barrier in receivers(lanes, address, address, ranks):
            found = Found.at(part, barrier)
            # Triton invalidates the mbarriers of its last stages while their commits are under way.
            (found.still_valid(part) if is_late else found).update(part, 1)

    if lanes.batch.backlog:
        lanes.batch.backlog.after_pipeline(lanes, arrive, partial(arrive, is_late=True))
    else:
        arrive(lanes)


@effect(
    "tcgen05.awaited.sync.aligned",
    awaited="wait::ld wait::st",
    sync="warp",
    requires=REQUIRES,
    effects=lambda op: Effects(settles="read" if op.awaited == "wait::ld" else "write"),
)
def wait(lanes: Lanes, op: Op) -> None:
    """Loads and stores take effect when they are issued. The checker finds the kernels that rely on that."""


@effect("tcgen05.side", side="fence::before_thread_sync fence::after_thread_sync", requires=REQUIRES)
def fence(lanes: Lanes, op: Op) -> None:
    if lanes.batch.backlog and op.side == "fence::before_thread_sync":
        lanes.batch.backlog.drain_pipeline(lanes)
