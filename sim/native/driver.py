"""Takes one group's lanes through a region's functions, in an order that no lane can tell from lockstep.

The lanes at the lowest block run first, as in the scheduler. But between blocks that the whole batch passes together
each CTA runs alone, and so on down: a warp between the CTA's, and a lane between the warp's.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy import ndarray as Array

from lanewise.sim.numerics.compiled import compiled, intrinsic
from lanewise.specs.architectures import WARP_SIZE

from .context import Context, Reason
from .traits import BlockKind, Level

NOWHERE = 1 << 30
_LOW = (1 << WARP_SIZE) - 1

CONTEXT = np.dtype([(field.name.lower(), np.int64) for field in Context])
# `ends` are where a lane, a warp and a CTA must wait for the rest. `few` lanes, or fewer, run one by one.
BLOCK = np.dtype([*((name, np.int32) for name in ("kind", "level", "cost", "next", "few")), ("ends", np.int32, 3)])
WARP = np.dtype(
    [
        *((name, np.int64) for name in ("rows", "shared", "local", "rank")),
        *((name, np.int64) for name in ("living", "present", "gone")),  # a bit for each lane
        ("is_whole", np.int64),  # whether all the living lanes of its CTA are present
        ("steps", np.int64),  # that all its lanes have taken together
        ("most", np.int64),  # that one has taken besides
        ("count", np.int64),
        ("parts", np.int64, WARP_SIZE),  # a block above the bits of the lanes that are there; the lowest last
    ]
)

_inline = compiled(forceinline=True, _nrt=False)


@intrinsic
def _call(typing: Any, function: Any, context: Any, rows: Any, lanes: Any, block: Any, until: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        return builder.call(
            builder.inttoptr(arguments[0], ir.FunctionType(word, [word] * 5).as_pointer()), arguments[1:]
        )

    return types.int64(*[types.int64] * 6), emit


@intrinsic
def _count_bits(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@_inline
def _lowest_bit(bits: int) -> Any:
    return _count_bits((bits & -bits) - 1)


@_inline
def _lowest(warp: Any) -> Any:
    return warp.parts[warp.count - 1] >> WARP_SIZE if warp.count else NOWHERE


@compiled(_nrt=False)
def _put(warp: Any, block: int, lanes: int) -> None:
    parts, place = warp.parts, warp.count
    while place and parts[place - 1] >> WARP_SIZE < block:
        place -= 1
    if place and parts[place - 1] >> WARP_SIZE == block:
        parts[place - 1] |= lanes
        return
    for later in range(warp.count, place, -1):
        parts[later] = parts[later - 1]
    parts[place] = block << WARP_SIZE | lanes
    warp.count += 1


@_inline
def _charge(warp: Any, own: Array, lanes: int, steps: int) -> None:
    if lanes == warp.present & ~warp.gone:
        warp.steps += steps
        return
    while lanes:
        lane = _lowest_bit(lanes)
        own[lane] += steps
        warp.most = max(warp.most, own[lane])
        lanes &= lanes - 1


@_inline
def _run_code(
    context: Any, blocks: Array, warp: Any, own: Array, lanes: int, block: int, until: int, alone: bool
) -> Any:
    """One call of a function, for lanes that have been taken from the warp's parts."""
    function, lane = context.one_lane if alone else context.whole_warp, _lowest_bit(lanes)
    room = context.room - warp.steps - (own[lane] if alone else warp.most)
    budget, stop = min(room, context.work), Reason.NONE.value
    if not function:
        stop = Reason.ONE_LANE.value if alone else Reason.WHOLE_WARP.value
    elif budget < blocks[block].cost:
        stop = Reason.HAND_BACK.value if room < blocks[block].cost else Reason.PAUSED.value
    else:
        context.shared, context.local, context.rank = (
            warp.shared,
            warp.local + alone * lane * context.local_size,
            warp.rank,
        )
        context.living, context.budget, context.taken = warp.living & ~warp.gone, budget, 0
        block = _call(function, context.itself, warp.rows, lane if alone else lanes, block, until)
        context.work -= budget - context.budget
        _charge(warp, own, lanes, budget - context.budget)
        taken = context.taken
        if taken:
            _put(warp, context.target, taken)
            lanes &= ~taken
        stop, context.stopped = context.stopped, 0
    if blocks[block].ends[0]:
        _put(warp, block, lanes)
    else:  # a block of a called function
        context.inner, context.lane, context.until = block, lane, until
    return stop


@_inline
def _run_warp(context: Any, blocks: Array, warp: Any, own: Array, end: int) -> Any:
    while True:
        number = context.inner
        if number:
            lanes, until, alone, context.inner = 1 << context.lane, context.until, True, 0
        else:
            number = _lowest(warp)
            if number >= end or blocks[number].kind >= BlockKind.BARRIER:
                return Reason.NONE.value
            warp.count -= 1
            block, lanes, until = blocks[number], warp.parts[warp.count] & _LOW, min(end, _lowest(warp))
            if block.kind == BlockKind.EXIT:
                warp.gone |= lanes
                continue
            count, is_free = _count_bits(lanes), block.level == Level.LANE
            alone = block.kind == BlockKind.CALL or (
                block.kind != BlockKind.WARP and count <= (block.few if is_free else 1)
            )
            if alone and count > 1:
                warp.parts[warp.count] &= ~(lanes & -lanes)
                warp.count += 1
                lanes, until = lanes & -lanes, 0
            if alone and is_free:
                until = max(until, min(end, block.ends[0]))
        stop = _run_code(context, blocks, warp, own, lanes, number, until, alone)
        if stop:
            return stop


@_inline
def _can_pass(warps: Array, first: int, last: int, width: int, barrier: int) -> bool:
    """Whether each CTA that has a lane at the barrier has all of them there."""
    for start in range(first, last, width):
        some, every = False, True
        for warp in warps[start : start + width]:
            some |= _lowest(warp) == barrier
            every &= warp.is_whole != 0 and (warp.count == 0 or (warp.count == 1 and _lowest(warp) == barrier))
        if some and not every:
            return False
    return True


@_inline
def _two_lowest(lowest: Array, first: int, last: int) -> Any:
    least = second = NOWHERE
    for block in lowest[first:last]:
        least, second = min(least, block), min(second, max(least, block))
    return least, second


@compiled(_nrt=False)
def drive(
    context: Any, blocks: Array, warps: Array, own: Array, lowest: Array, width: int, end: int, pause: int
) -> Any:
    """Returns a `Reason`, and can be called again after any that is not final.

    A CTA has `width` warps, and `lowest` is each one's lowest block. Lanes go no further than the block `end`. Below
    `pause` steps of work, it pauses at the next latch that lanes pass together.
    """
    first, last, limit, is_apart = 0, len(warps), end, False
    while True:
        number, second = _two_lowest(lowest, first, last)
        if context.inner:  # a lane goes on inside its call, and then the rest of its warp takes its turn again
            chosen, until = range(context.warp, context.warp + 1), 0
        elif number >= limit or blocks[number].kind == BlockKind.HOLE:
            if not is_apart:
                return Reason.DONE.value
            is_apart = last < len(warps)
            first, last, limit = (last, last + width, limit) if is_apart else (0, len(warps), end)
            continue
        elif not is_apart and blocks[number].level < Level.BATCH and second < NOWHERE:
            first, last, limit, is_apart = 0, width, min(end, blocks[number].ends[2]), True
            continue
        else:
            block, chosen = blocks[number], range(first, last)
            until = min(limit, max(block.ends[1], second))
            if block.kind == BlockKind.BARRIER and not _can_pass(warps, first, last, width, number):
                return Reason.HAND_BACK.value
            if block.kind == BlockKind.BARRIER or (block.kind == BlockKind.LATCH and block.level >= Level.CTA):
                # All at once: a lane that had gone round would otherwise be taken to come first.
                for index in chosen:
                    if lowest[index] == number:
                        warp = warps[index]
                        warp.count -= 1
                        lanes = warp.parts[warp.count] & _LOW
                        _put(warp, block.next, lanes)
                        _charge(warp, own[index], lanes, 1)
                        lowest[index], context.warp = _lowest(warp), index
                        context.work -= 1
                context.lapped |= block.kind == BlockKind.LATCH
                if block.kind == BlockKind.LATCH and context.work < pause:
                    return Reason.PAUSED.value
                continue
        for index in chosen:
            if lowest[index] < until or context.inner:
                stop = _run_warp(context, blocks, warps[index], own[index], until)
                lowest[index], context.warp = _lowest(warps[index]), index
                if stop:
                    return stop
