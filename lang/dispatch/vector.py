"""Copies in which each thread moves its own elements: cp.async, vectors, single elements, and register moves."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from lanewise.specs.layouts.layout import flatten, unflatten
from lanewise.verify.copies.claim import CopyEnd

from .call import VECTOR_BYTES, CopyCall, CopyStep
from .registry import OPERATIONS, Predicate, copy_variant

_TOUCHES_MEMORY: dict[str, Predicate] = {
    "memory": lambda call: call.memory.in_memory or "both ends are in registers",
}
_NO_RUNS = "no {} elements are side by side and aligned in {}, in every thread"


def _plans(call: CopyCall, fewest: int, asynchronous: bool = False) -> Iterator[Sequence[CopyStep]]:
    """Plans with vectors of at least `fewest` elements, the widest first."""
    ends = [region for region in call.claim.regions if region.in_memory]
    offsets = [call.offsets(region) for region in ends]
    for size in VECTOR_BYTES:
        count = size // call.itemsize
        if count >= fewest and all((region.alignment or call.itemsize) % size == 0 for region in ends):
            plan = (
                _register_plan(call, offsets[0], count)
                if len(ends) == 1
                else _memory_plan(call, offsets, count, asynchronous)
            )
            if plan:
                yield plan
    call.decline(_NO_RUNS.format(fewest, " and ".join(region.name for region in ends)))


def _register_plan(call: CopyCall, offsets: np.ndarray, widest: int) -> list[CopyStep]:
    """Runs of slots that are side by side in memory for every thread. Empty if no run has `widest` elements."""
    table = call.table
    held = table >= 0
    waiting = {int(slot): offsets[:, table[held[:, slot], slot]] for slot in np.flatnonzero(held.any(axis=0))}

    def signature(slot: int, distance: int) -> tuple[bytes, bytes]:
        return held[:, slot].tobytes(), (waiting[slot] + distance).tobytes()

    by_place = defaultdict(list)
    for slot in waiting:
        by_place[signature(slot, 0)].append(slot)
    runs = []
    for count in (size for size in VECTOR_BYTES if size <= widest):
        for slot in list(waiting):
            if slot not in waiting or (waiting[slot] % count).any():
                continue
            followers = [
                [s for s in by_place[signature(slot, distance)] if s in waiting] for distance in range(1, count)
            ]
            if all(followers):
                runs.append([slot, *(found[0] for found in followers)])
                for taken in runs[-1]:
                    del waiting[taken]
        if not runs:
            return []
    make = call.load if call.memory is call.source else call.store
    return [make(table[:, run[0]], run) for run in sorted(runs)]


def _fastest_first(region: CopyEnd, offsets: np.ndarray) -> tuple[list[int], list[int]]:
    """The extents above 1, and their order by distance in memory."""
    extents = [extent for extent in region.extents if extent > 1] or [1]
    nexts = [
        flatten([int(dim == d and extents[d] > 1) for d in range(len(extents))], extents) for dim in range(len(extents))
    ]
    return extents, sorted(range(len(extents)), key=lambda dim: abs(offsets[nexts[dim]] - offsets[0]))


def _memory_plan(call: CopyCall, offsets: list[np.ndarray], count: int, asynchronous: bool) -> list[CopyStep]:
    """Tile the region with a box of threads, so that neighbours touch neighbouring vectors of global memory."""
    lead = 0 if call.destination.space == "global" else 1
    extents, order = _fastest_first(call.claim.regions[lead], offsets[lead][0])
    if extents[order[0]] % count:
        return []
    elements = np.arange(call.source.size).reshape(extents).transpose(order[::-1])
    vectors = elements.reshape(*elements.shape[:-1], -1, count)
    for places in (side[:, vectors] for side in offsets):
        if (places[..., 0] % count).any() or (places - places[..., :1] != np.arange(count)).any():
            return []
    starts = vectors[..., 0]
    threads = np.flatnonzero(call.claim.active)
    box: list[int] = []
    for extent in reversed(starts.shape):
        box.insert(0, min(extent, len(threads) // int(np.prod(box))))
    threads = threads[: np.prod(box)]
    within = np.array([np.broadcast_to(c, len(threads)) for c in unflatten(np.arange(len(threads)), box)])
    steps = []
    for corner in itertools.product(*(range(0, extent, side) for extent, side in zip(starts.shape, box, strict=True))):
        position = within + np.array(corner)[:, None]
        inside = (position < np.array(starts.shape)[:, None]).all(axis=0)
        table = np.full(call.threads, -1)
        table[threads[inside]] = starts[tuple(position[:, inside])]
        steps.append(call.transfer(table, count, asynchronous))
    return steps


@copy_variant(
    "cp_async",
    priority=20,
    operations="copy_async",
    predicates={
        "architecture": lambda call: call.arch.has("sm_80") or "cp.async requires sm_80",
        "direction": lambda call: (
            (call.source.space, call.destination.space) == ("global", "shared") or "it copies global to shared"
        ),
    },
)
def _cp_async(call: CopyCall) -> Iterator[Sequence[CopyStep]]:
    return _plans(call, max(4 // call.itemsize, 1), asynchronous=True)


@copy_variant("vector", priority=10, operations=OPERATIONS, predicates=_TOUCHES_MEMORY)
def _vector(call: CopyCall) -> Iterator[Sequence[CopyStep]]:
    return _plans(call, 2)


@copy_variant("scalar", priority=0, operations=OPERATIONS, predicates=_TOUCHES_MEMORY)
def _scalar(call: CopyCall) -> Sequence[CopyStep]:
    ends = [region for region in call.claim.regions if region.in_memory]
    offsets = [call.offsets(region) for region in ends]
    return _register_plan(call, offsets[0], 1) if len(ends) == 1 else _memory_plan(call, offsets, 1, False)


@copy_variant(
    "move", priority=0, predicates={"registers": lambda call: not call.memory.in_memory or "one end is in memory"}
)
def _move(call: CopyCall) -> Sequence[CopyStep]:
    wanted, held = call.destination.table(call.threads), call.source.table(call.threads)
    moves: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
    for slot in np.flatnonzero((wanted >= 0).any(axis=0)):
        taking_part = wanted[:, slot] >= 0
        matches = np.flatnonzero((held[taking_part] == wanted[taking_part, slot, None]).all(axis=0))
        if not len(matches):
            call.decline(f"slot {slot} needs elements from other threads or slots; copy through shared memory")
        moves[taking_part.tobytes()].append((int(slot), int(matches[0])))
    steps = []
    for pairs in moves.values():
        slots, sources = zip(*pairs, strict=True)
        steps.append(CopyStep("move", wanted[:, slots[0]], len(slots), slots, sources=sources))
    return steps
