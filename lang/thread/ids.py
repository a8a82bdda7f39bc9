"""Where a thread is in its CTA and its grid, and what the compiler knows about run-time integers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lanewise.lang.codegen.builder import current
from lanewise.lang.values import integers
from lanewise.lang.values.casts import as_scalar
from lanewise.lang.values.dtypes import i32
from lanewise.lang.values.facts import Facts
from lanewise.lang.values.scalar import Scalar, compute, known
from lanewise.ptx import ir
from lanewise.ptx.limits import MAX_GRID
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.fragments import WARPGROUP_WARPS


def _special(name: str, axis: Any, facts: Facts | None = None, lanes: np.ndarray | None = None) -> Scalar:
    builder = current()
    with builder.at(builder.prologue):
        return compute("mov.u32", i32, ir.Special(f"%{name}.{'xyz'[axis]}"), facts=facts, lanes=lanes)


def _axis(axis: Any) -> int:
    axis = known(axis)
    if not isinstance(axis, int) or not 0 <= axis < 3:
        raise InputError(f"an axis is 0, 1 or 2, not {axis!r}")
    return axis


def thread_id(axis: int | None = None) -> Scalar:
    """The thread's number in its CTA, x fastest; or its index along one axis."""
    builder = current()
    steps = [math.prod(builder.shape[:i]) for i in range(3)]
    if axis is not None:
        axis = _axis(axis)
        return _special("tid", axis, lanes=np.arange(builder.threads) // steps[axis] % builder.shape[axis])
    if builder.thread_id is None:
        with builder.at(builder.prologue):
            x, y, z = (thread_id(i) * steps[i] for i in range(3))
            builder.thread_id = integers.in_register(x + y + z)
    return builder.thread_id


def _part(divisor: int, modulus: int = 1 << 10) -> Scalar:
    builder = current()
    with builder.at(builder.prologue):
        return thread_id() // divisor % modulus


def lane_id() -> Scalar:
    return _part(1, WARP_SIZE)


def warp_id() -> Scalar:
    return _part(WARP_SIZE)


def warp_in_warpgroup() -> Scalar:
    return _part(WARP_SIZE, WARPGROUP_WARPS)


def warpgroup_id() -> Scalar:
    return _part(WARP_SIZE * WARPGROUP_WARPS)


def thread_count(axis: int | None = None) -> int:
    """Threads in the CTA, or along one axis of it: a compile-time constant."""
    return current().threads if axis is None else current().shape[_axis(axis)]


def cta_id(axis: int = 0) -> Scalar:
    return _special("ctaid", _axis(axis), Facts(0, MAX_GRID[axis] - 1))


def cta_count(axis: int = 0) -> Scalar:
    return _special("nctaid", _axis(axis), Facts(1, MAX_GRID[axis]))


def cluster_rank() -> Scalar:
    """The CTA's number in its cluster, x fastest."""
    builder = current()
    with builder.at(builder.prologue):
        return compute("mov.u32", i32, ir.Special("%cluster_ctarank"), facts=Facts(0, builder.cluster_size - 1))


def assume(value: Any, multiple_of: int = 1, low: int | None = None, high: int | None = None) -> Scalar:
    """`value`, with a promise that the compiler and its proofs may rely on. `low` and `high` are included."""
    x = as_scalar(value)
    if not x.dtype.is_integer or not isinstance(multiple_of, int) or multiple_of < 1:
        raise InputTypeError("lw.assume takes an integer, and a positive compile-time multiple_of")
    low = x.facts.low if low is None else max(int(low), x.facts.low)
    high = x.facts.high if high is None else min(int(high), x.facts.high)
    if low + -low % multiple_of > high:
        raise InputError("this assumption is false for every value that the integer can have")
    if x.is_constant:
        return x
    promised = integers.in_register(x, Facts.of(low, high, math.lcm(x.facts.divisor, multiple_of), x.facts.ones))
    promised.name = x.name
    return promised
