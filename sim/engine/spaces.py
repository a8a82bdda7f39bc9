"""Turns addresses in a state space into checked places in regions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx.launches.addresses import window_of, windows_of
from lanewise.sim.address_map import RANK_SHIFT, WINDOWS, generic_start, plain_name
from lanewise.sim.program.subwords import WORD

from .faults import Kind
from .memory import ABSENT, Region, Span, locate
from .staging import StagedRegion

if TYPE_CHECKING:
    from .lanes import Lanes

Index = tuple[int, int, int]

_SPACE_OF_WINDOW = {window: space for space, window in WINDOWS.items()}
_NO_ROWS = np.zeros((1, 1, 1), np.int64)
_IN_CTA = (1 << RANK_SHIFT) - 1
_VERBS = {"read": "reads", "write": "writes", "update": "updates", "sync": "uses"}


@dataclass(slots=True)
class Pointer:
    """`[base + offset]`. One written with a variable's name is in that variable's space."""

    base: np.ndarray
    offset: int = 0
    space: str | None = None
    coordinates: tuple[np.ndarray, ...] = ()  # of a tensor

    @property
    def value(self) -> np.ndarray:
        """base + offset, as int64."""
        return self.base.astype(np.int64) + self.offset


def resolve(
    lanes: Lanes,
    space: str | None,
    address: Pointer,
    active: np.ndarray | None,
    size: int,
    alignment: int,
    mode: str,
    per_warp: bool,
) -> list[Span]:
    """Nearly always the lanes lie in one region, and one compiled pass finds them. `resolve_plainly` is the rule."""
    batch, base = lanes.batch, address.base
    name, keep, origin = space and space.partition("::")[0], -1, 0
    if name in (None, "global"):
        window = window_of(base.item(0) + address.offset)
        name = name or _SPACE_OF_WINDOW.get(window, "global")
        origin = 0 if name == "global" else generic_start(name, lanes.machine.program.arch)
    else:
        window, keep = WINDOWS[name], kept_bits(lanes, space)
    region = batch.region(window) if name != "global" or window not in _SPACE_OF_WINDOW else None
    remote = name == "shared" and batch.cluster_size > 1 and keep != _IN_CTA
    if region and not remote and (mode == "read" or region.writable):
        rows, lane_stride, limit = _NO_ROWS, 0, region.size
        if name == "shared":
            rows = lanes.take(batch.shared_rows)
        elif name == "local":
            rows, lane_stride, limit = lanes.take(batch.local_rows), region.size, lanes.group.frame.top
        width = 32 if lane_stride else max(base.shape[2], 1 if active is None else active.shape[2])
        base = _widen(base if base.dtype.kind == "u" else base.astype(np.uint64), width)
        taking_part = _everyone(width) if active is None else _widen(active, width)
        shape = [max(base.shape[axis], taking_part.shape[axis], rows.shape[axis]) for axis in (0, 1)]
        offsets = np.empty((*shape, width), np.int64)
        start, last = origin + region.start, limit - size
        if locate(base, taking_part, rows, lane_stride, address.offset, keep, start, last, alignment, offsets):
            return [Span(region, offsets)]
    return resolve_plainly(lanes, space, address, active, size, alignment, mode, per_warp)


def kept_bits(lanes: Lanes, space: str | None) -> int:
    """Addresses in the small spaces have 32 bits, and a CTA's own shared memory ignores the rank."""
    return _IN_CTA if space in ("shared", "shared::cta") and lanes.batch.cluster_size > 1 else 0xFFFFFFFF


@cache
def _everyone(width: int) -> np.ndarray:
    return np.ones((1, 1, width), bool)


def _widen(values: np.ndarray, width: int) -> np.ndarray:
    if values.shape[2] != width:
        return values.repeat(width, 2)
    return values if values.flags.carray else values.copy()


def resolve_plainly(
    lanes: Lanes,
    space: str | None,
    address: Pointer,
    active: np.ndarray | None,
    size: int,
    alignment: int,
    mode: str,
    per_warp: bool,
) -> list[Span]:
    batch, generic, arch = lanes.batch, address.value, lanes.machine.program.arch
    if space not in (None, "global"):
        generic = (generic & kept_bits(lanes, space)) + generic_start(space.partition("::")[0], arch)
    shape = (*lanes.shape[:2], generic.shape[2] if per_warp else lanes.shape[2])
    generic = np.broadcast_to(generic, shape)
    active = np.broadcast_to(True if active is None and per_warp else lanes.active if active is None else active, shape)
    windows = windows_of(generic)

    def refuse(kind: Kind, wrong: np.ndarray, region: Region | None, offsets: np.ndarray, why: str) -> None:
        if not wrong.any():
            return
        cta, warp, item = (int(i) for i in np.unravel_index(wrong.argmax(), shape))
        index = (cta, warp, int(lanes.active[cta, warp].argmax()) if per_warp else item)
        target = f"address {int(generic[cta, warp, item]) % (1 << (64 if space in (None, 'global') else 32)):#x}"
        if region:
            target = f"{batch.name_place(region, int(offsets[cta, warp, item]), lanes.group.frame)} ({target})"
        fault = lanes.error(kind, index, f"{_VERBS[mode]} {size} bytes at {target}, {why}")
        fault.space = region.space if region else None
        if not (lanes.observer and lanes.observer.survives(fault, int(wrong.sum()))):
            raise fault

    spans = []
    for window in np.unique(windows[active]).tolist():
        here = active & (windows == window)
        region = None if space == "global" and window in _SPACE_OF_WINDOW else batch.region(window)
        if region is None:
            why = "which has been freed" if lanes.machine.grid.was_freed(window) else "which is in no allocation"
            refuse(Kind.OUT_OF_BOUNDS, here, None, generic, why)
            continue
        offsets = generic - (0 if region.space == "global" else generic_start(region.space, arch)) - region.start
        rows: np.ndarray = _NO_ROWS
        limit, outside = region.size, np.zeros(shape, bool)
        if region.space == "shared":
            rows = lanes.take(batch.shared_rows)
            if batch.cluster_size > 1 and space not in ("shared", "shared::cta"):
                rank = (offsets + region.start) >> RANK_SHIFT
                outside = rank >= batch.cluster_size
                offsets = offsets - (rank << RANK_SHIFT)
                rows = rows + (rank - lanes.take(batch.ranks)) * batch.shared_stride
                refuse(Kind.OUT_OF_BOUNDS, here & outside, None, offsets, "which is in no CTA of the cluster")
        elif region.space == "local":
            rows, limit = lanes.threads * region.size, lanes.group.frame.top
        last = limit - size
        if lanes.step.overhangs and isinstance(region, StagedRegion) and not region.start % WORD:
            region.stage()
            last += -limit % WORD
        beyond = here & ~outside & ((offsets < 0) | (offsets > last))
        owner = plain_name(region.name) if region.space == "global" else f"{region.space} memory"
        refuse(Kind.OUT_OF_BOUNDS, beyond, region, offsets, f"outside the {limit} bytes of {owner}")
        here = here & ~outside & ~beyond
        askew = here & (generic % alignment != 0)
        refuse(Kind.MISALIGNED, askew, region, offsets, f"which is not a multiple of {alignment}")
        if mode != "read" and not region.writable:
            refuse(Kind.INVALID_OPERAND, here, region, offsets, f"but {owner} is read-only")
            continue
        spans.append(Span(region, np.where(here & ~askew, rows + offsets, ABSENT)))
    return spans
