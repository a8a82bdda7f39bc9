"""Allocating and freeing columns of tensor memory."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes, Wait
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.engine.tensor_memory import Columns, refuse, whole_warps
from lanewise.sim.isa.effects import Access, Depends, Effects
from lanewise.sim.isa.table import Op, effect
from lanewise.specs.evidence import Evidence
from lanewise.specs.tensor_memory import COLUMN_COUNTS, COLUMNS, LEAST_COLUMNS

from .issue import GROUPED, ctas_of, require_pair, uniform


def _requests(lanes: Lanes, count: Array) -> list[tuple[int, int, int]]:
    """The CTA, the first thread and the number of columns of each warp."""
    wrong = ~np.isin(count, COLUMN_COUNTS)
    rule = f"columns is not a power of two from {LEAST_COLUMNS} to {COLUMNS}"
    lanes.fault(Kind.INVALID_OPERAND, wrong, lambda at: f"{lanes.at(count, at)} {rule}")
    threads, counts = lanes.threads[..., 0][whole_warps(lanes)], uniform(lanes, count, "the number of columns")
    return list(zip((threads // lanes.batch.live[0].size).tolist(), threads.tolist(), counts.tolist(), strict=True))


def _with_peer(lanes: Lanes, op: Op, *operands: Array) -> Wait | None:
    """The ISA lets the first warp of a pair block, so a kernel that cannot afford that deadlocks here."""
    if ctas_of(op) == 1:
        return None
    asked, per_cta = lanes.batch.tensor.collectives[op.modifiers[0]], lanes.batch.live[0].size
    columns = [lanes.threads[..., 0][whole_warps(lanes)], *(uniform(lanes, x, "an operand") for x in operands)]
    for thread, *given in np.stack(columns, 1).tolist():
        own, other = asked[thread // per_cta], asked[thread // per_cta ^ 1]
        if len(other) > len(own) and other[len(own)] != given:
            mine, theirs = (", ".join(map(str, values)) for values in (given, other[len(own)]))
            refuse(
                lanes,
                Kind.INVALID_OPERAND,
                thread,
                f"has the operands ({mine}), and the other CTA of its pair has ({theirs})",
            )
        own.append(given)

    def ready(lanes: Lanes) -> Array:
        return np.array([len(asked[cta ^ 1]) >= len(asked[cta]) for cta in lanes.ctas.tolist()])[:, None, None]

    if (ready(lanes) | ~lanes.active).all():
        return None
    return Wait(ready, lambda lanes: "waits for a warp of the other CTA of its pair to execute the same")


@effect(
    "tcgen05.alloc.cta_group.sync.aligned{.space}.b32",
    "[a], count:u32",
    space="shared::cta",
    sync="warp",
    evidence=Evidence.INFERRED,  # which columns it gives
    effects=lambda op: Effects((Access("a", "write", op.space, 4, confined="cta"),), columns="allocate"),
    **GROUPED,
)
def allocate(lanes: Lanes, op: Op, a: Pointer, count: Array) -> Wait | None:
    require_pair(lanes, op)
    uniform(lanes, a.value, "the address")  # as in ptxas's code only one lane writes
    memory = lanes.batch.tensor

    def fits(lanes: Lanes) -> Array:
        """One warp of a CTA at a time."""
        found = np.zeros(lanes.batch.live.shape, bool)
        for cta, thread, wanted in _requests(lanes, lanes.source("count")):
            if wanted > (most := memory.most[cta]):
                larger = f"allocates {wanted} columns after {most}, and no allocation may be larger than the last"
                late = "allocates tensor memory after its CTA's tcgen05.relinquish_alloc_permit"
                refuse(lanes, Kind.INVALID_OPERAND, thread, larger if most else late)
            found.flat[thread] = memory.room(cta, wanted) is not None and not found[cta].any()
        return lanes.take(found[..., :1])

    def take(lanes: Lanes) -> None:
        firsts = []
        for cta, thread, wanted in _requests(lanes, lanes.source("count")):
            first, memory.most[cta] = memory.room(cta, wanted), wanted
            assert first is not None
            memory.allocate(lanes, cta, Columns(first, wanted, lanes.step.pc, thread))
            firsts.append(first)
        addresses = np.zeros(lanes.shape, np.uint32)
        addresses[whole_warps(lanes)] = np.array(firsts)[:, None]
        lanes.store(lanes.source("a"), [addresses])

    if (fits(lanes) | ~lanes.active).all():
        take(lanes)
        return _with_peer(lanes, op, count)
    _with_peer(lanes, op, count)
    return Wait(fits, lambda lanes: "waits for columns of tensor memory that its own CTA holds", take)


@effect(
    "tcgen05.dealloc.cta_group.sync.aligned.b32",
    "address:b32, count:u32",
    sync="warp",
    effects=Effects(columns="free", depends=Depends.MACHINE),
    **GROUPED,
)
def free(lanes: Lanes, op: Op, address: Array, count: Array) -> Wait | None:
    require_pair(lanes, op)
    memory, firsts = lanes.batch.tensor, uniform(lanes, address, "the address").tolist()
    for (cta, thread, wanted), first in zip(_requests(lanes, count), firsts, strict=True):
        held = memory.allocations[cta].get(first)
        if held is None or held.count != wanted:
            found = f"the allocation there has {held.count}" if held else "no allocation starts there"
            refuse(lanes, Kind.INVALID_OPERAND, thread, f"frees {wanted} columns at {first:#x}, and {found}")
        memory.free(lanes, cta, thread, first)
    return _with_peer(lanes, op, address, count)


@effect(
    "tcgen05.relinquish_alloc_permit.cta_group.sync.aligned", sync="warp", effects=Effects(relinquishes=True), **GROUPED
)
def relinquish(lanes: Lanes, op: Op) -> Wait | None:
    require_pair(lanes, op)
    lanes.batch.tensor.most[lanes.ctas[whole_warps(lanes).any(1)]] = 0
    return _with_peer(lanes, op)
