"""How the lanes of a warp get at one another's values in compiled code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.sim.llvm.code import WORD, Code, Variable
from lanewise.sim.llvm.values import Value
from lanewise.specs.architectures import WARP_SIZE

from .context import ADDRESSES, DATA
from .lanes import NativeLanes


def from_lanes(lanes: NativeLanes, words: Value, source: Value | np.ndarray) -> Value:
    code, context, words = lanes.code, lanes.context, words.spread(WARP_SIZE)
    if isinstance(source, np.ndarray):
        return words.pick(source.ravel())
    code.store(context + DATA, words)
    code.store(context + ADDRESSES, source & WARP_SIZE - 1)
    code.call("exchange", _exchange, context)
    return code.load(context + ADDRESSES, words.dtype, WARP_SIZE)


def _exchange(code: Code, context: Value) -> None:
    for place in (context + (ADDRESSES + 4 * lane) for lane in range(WARP_SIZE)):
        code.store(place, code.load(context + DATA + 4 * code.load(place, np.uint32).astype(WORD), np.uint32))
    code.end()


def fold(lanes: NativeLanes, values: Value, start: Any, combine: Callable[[Value, Value, Value], Any]) -> Value:
    """For each lane that executes the step, the total becomes `combine(total, lane, its value)`."""
    code, data = lanes.code, lanes.context + DATA
    total = Variable(code.value(start).spread(WARP_SIZE))
    code.store(data, values.spread(WARP_SIZE))
    with code.each_bit(lanes.here) as lane:
        total.set(combine(total.get(), lane.astype(np.uint32), code.load(data + lane * values.itemsize, values.dtype)))
    return total.get()
