"""What every copy must satisfy, whichever variant takes it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lanewise.specs.layouts.layout import AXES
from lanewise.verify.copies.claim import CopyEnd

from .call import CopyCall

MAX_ELEMENTS = 1 << 18
MAX_ELEMENTS_PER_THREAD = 4096  # a copy is unrolled


def objections(call: CopyCall) -> Iterator[tuple[str, str]]:
    """The name and the reason of each requirement that the call fails."""
    destination, source = call.claim.regions
    if destination.element is not source.element:
        types = f"{destination.name} is {destination.element} and {source.name} is {source.element}"
        yield "equal dtypes", f"{types}; a copy does not convert, so cast or reinterpret one of them"
    if destination.long_extents != source.long_extents:
        yield "matching extents", f"{destination.name} is {destination.extents} and {source.name} is {source.extents}"
    if source.element.bits not in (8, 16, 32, 64):
        yield "whole bytes", f"a copy moves elements of 8 to 64 bits, and {source.element} has {source.element.bits}"
        return
    if not any(call.claim.active):
        yield "active threads", "the branches around the copy narrow its scope to no thread that is always there"
        return
    for region in call.claim.regions:
        limit = MAX_ELEMENTS if call.bulk else min(MAX_ELEMENTS, MAX_ELEMENTS_PER_THREAD * sum(call.claim.active))
        if not 0 < region.size * region.layout.copies <= limit:
            yield "size", f"a copy by these threads moves 1 to {limit} elements; loop over smaller tiles"
        elif reason := _outside(region):
            yield "in range", reason
        elif reason := _memory_fault(region) if region.in_memory else _register_fault(call, region):
            yield "memory layout" if region.in_memory else "register layout", reason


def _outside(region: CopyEnd) -> str | None:
    """Origins that are known only at run time are left to the prover."""
    for corner in ([0] * len(region.extents), [extent - 1 for extent in region.extents]) if region.bounded else ():
        for dim, (position, extent) in enumerate(zip(region.in_buffer(corner), region.shape, strict=True)):
            if isinstance(position, int) and not 0 <= position < extent:
                return f"index {position} is out of range for dimension {dim} of {region.name}, of shape {region.shape}"
    return None


def _memory_fault(region: CopyEnd) -> str | None:
    if set(region.layout.axes) - {"m"} or region.layout.copies > 1:
        return f"{region.name} is in memory, so its layout {region.layout} can have no thread axis or replica"
    return None


def _register_fault(call: CopyCall, region: CopyEnd) -> str | None:
    name, layout = region.name, region.layout
    if not layout.is_static or not all(isinstance(start, int) for start in region.origin):
        return f"{name} is in registers, which cannot be indexed at run time"
    widths = {register.type.size for register in region.registers}
    if widths != {4} and (widths, region.element.size) != ({8}, 8):
        return f"{name} must be in 32-bit registers, or be 64-bit elements in 64-bit registers"
    if call.threads > 1 and set(layout.axes) <= {"m"}:
        return f"the layout of {name}, {layout}, has no lane axis; give it one, or copy at thread scope"
    place = region.place([c[:, None] for c in region.coordinates], np.arange(layout.copies))
    for axis, values in place.items():
        limit = AXES[axis].extent or region.slots
        if np.min(values) < 0 or np.max(values) >= limit:
            value = np.min(values) if np.min(values) < 0 else np.max(values)
            if axis == "m":
                return f"the layout of {name} uses slot {value}, and it has {limit}: too few registers"
            return f"the layout of {name} reaches {axis} {value}, outside 0..{limit - 1}"
    thread, slot = region.holders
    if thread.max() >= call.threads:
        return f"the layout of {name} reaches thread {thread.max()}, and {call.scope} scope has {call.threads}"
    clashes = np.argwhere(region.table(call.threads)[thread, slot] != np.arange(region.size)[:, None])
    if len(clashes):
        where = tuple(clashes[0])
        other = region.table(call.threads)[thread[where], slot[where]]
        both = f"{region.describe(where[0])} and {region.describe(other)}"
        return f"{both} are both in {call.claim.name_thread(thread[where])}, slot {slot[where]}"
    needed = thread if region is call.destination else thread[:, 0]
    if absent := sorted(set(needed.ravel().tolist()) - set(np.flatnonzero(call.claim.active).tolist())):
        return f"{call.claim.name_thread(absent[0])} holds part of {name}, and {describe_narrowing(call)}"
    return None


def describe_narrowing(call: CopyCall) -> str:
    ranges = " and ".join(f"{axis} to {start}..{stop - 1}" for axis, start, stop in call.narrowed)
    return f"the branches around the copy narrow {ranges}"
