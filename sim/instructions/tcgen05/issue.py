"""Who issues a tcgen05 instruction: a whole warp, or one thread for its CTA or its pair of CTAs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.address_map import RANK_SHIFT
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.engine.tensor_memory import CellSpan, whole_warps
from lanewise.sim.isa.effects import TENSOR, Access, Mode
from lanewise.sim.isa.table import Op
from lanewise.specs.errors import UnsupportedError
from lanewise.specs.tensor_memory import LANE_SHIFT, REQUIRES, Pattern

GROUPS = "cta_group::1 cta_group::2"
GROUPED: dict[str, Any] = {"cta_group": GROUPS, "requires": REQUIRES}


def ctas_of(op: Op) -> int:
    return 2 if op.cta_group == "cta_group::2" else 1


def require_pair(lanes: Lanes, op: Op) -> None:
    if ctas_of(op) == 1:
        return
    if lanes.batch.cluster_size % 2:
        cause = f".cta_group::2 needs a cluster of an even number of CTAs, and this one has {lanes.batch.cluster_size}"
        lanes.fault(Kind.INVALID_OPERAND, True, cause)
    is_alone = ~lanes.batch.live[lanes.ctas ^ 1].any((1, 2), keepdims=True)
    lanes.fault(Kind.INVALID_OPERAND, is_alone, ".cta_group::2 needs the other CTA of its pair, which has exited")


def not_modelled(lanes: Lanes, what: str) -> NoReturn:
    raise UnsupportedError(f"{lanes.step.instruction.spelling} with {what} is not modelled{lanes.whereabouts()}")


def queued_cells(role: str, mode: Mode) -> Access:
    return Access(role, mode, TENSOR, queue="tcgen05")


def described(role: str, op: Op) -> Access:
    return Access(role, "read", "shared::cluster" if ctas_of(op) == 2 else "shared", queue="tcgen05", proxy="async")


def uniform(lanes: Lanes, values: Array, what: str) -> Array:
    """The value that all the lanes of each active warp must give."""
    lanes.fault(Kind.INVALID_OPERAND, values != values[..., :1], f"{what} must be the same in every lane of the warp")
    return np.broadcast_to(values[..., 0], lanes.shape[:2])[whole_warps(lanes)].astype(np.int64)


def address_of(pointer: Pointer) -> Array:
    return pointer.value & 0xFFFFFFFF


@dataclass(frozen=True)
class Issue:
    """One thread of each of some CTAs, with the same operands. What it reads is by CTA, and by member of the pair."""

    lanes: Lanes
    members: int

    def fault(self, is_wrong: bool, cause: str) -> None:
        self.lanes.fault(Kind.INVALID_OPERAND, is_wrong, cause)

    def cells(self, role: str, address: int, pattern: Pattern, lanes: tuple[int, ...] | range = (0,)) -> CellSpan:
        """`lanes` are those at which the address may be."""
        if (lane := address >> LANE_SHIFT) not in lanes:
            allowed = f"below {len(lanes)}" if isinstance(lanes, range) else " or ".join(map(str, lanes))
            self.lanes.fault(Kind.MISALIGNED, True, f"[{role}] is at lane {lane}, and must be at lane {allowed}")
        own = self.lanes.ctas
        ctas = own if self.members == 1 else ((own & ~1)[:, None] + np.arange(2)).reshape(-1)
        threads = self.lanes.threads[self.lanes.active].repeat(self.members)
        return self.lanes.batch.tensor.reach(self.lanes, role, threads, ctas, np.full(len(ctas), address), pattern)

    def read(self, cells: CellSpan) -> Array:
        return self.lanes.batch.tensor.read(self.lanes, cells)

    def bytes_in(self, cells: CellSpan) -> Array:
        return self.read(cells)[..., None].view(np.uint8)

    def write(self, cells: CellSpan, words: Array) -> None:
        self.lanes.batch.tensor.write(self.lanes, cells, words)

    def in_members(self, addresses: Array) -> Array:
        """Addresses of shared memory in each member, listed as for one warp."""
        lanes, places = self.lanes, addresses.reshape(1, 1, -1).astype(np.int64)
        if self.members == 1:
            return places
        ranks = (lanes.take(lanes.batch.ranks) & ~1) + np.arange(2).reshape(1, 2, 1)
        return (places + (ranks << RANK_SHIFT)).reshape(len(ranks), 1, -1)

    def chunks(self, role: str, addresses: Array) -> Array:
        """The 16 bytes at each address of shared memory."""
        lanes, places = self.lanes, self.in_members(addresses)
        halves = lanes.load(places, np.dtype(np.uint64), 2, role=role, per_warp=True)
        halves = np.broadcast_to(halves, (2, len(lanes.ctas), 1, places.shape[2]))
        return np.stack(list(halves), -1).view(np.uint8).reshape(-1, *addresses.shape, 16)


def issues(lanes: Lanes, op: Op, *operands: Array | Pointer) -> Iterator[tuple[Issue, list[int]]]:
    """Each lane starts an operation of its own."""
    require_pair(lanes, op)
    values = [address_of(operand) if isinstance(operand, Pointer) else operand for operand in operands]
    for one, pick in lanes.one_by_one():
        table = np.stack([pick(value).reshape(-1).astype(np.uint64) for value in values], 1)
        if (table == table[0]).all():
            yield Issue(one, ctas_of(op)), table[0].tolist()
            continue
        rows, which = np.unique(table, axis=0, return_inverse=True)
        lane = int(one.active[0, 0].argmax())
        for number, row in enumerate(rows.tolist()):
            yield Issue(one.thread_across(np.flatnonzero(which == number), 0, lane), ctas_of(op)), row
