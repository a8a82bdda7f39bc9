"""Refuses a copy whose two views of one buffer overlap whatever the run-time values are.

Dispatch takes each run-time start for a separate unknown, and assumes that the regions are apart. Here it is known how
the starts were computed, and so whether that assumption can hold.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from lanewise.lang.buffers import Buffer
from lanewise.lang.values.casts import as_scalar, cast
from lanewise.lang.values.dtypes import i32, i64
from lanewise.lang.values.integers import facts_here
from lanewise.lang.values.scalar import Scalar, known
from lanewise.specs.errors import InputError

_MAX_DISTANCES = 1024  # with more, some are taken to be far enough


def require_apart(destination: Buffer, source: Buffer) -> None:
    views = destination, source
    if destination.storage is not source.storage or destination.base is None or source.base is None:
        return
    values = [value for view in views for value in (*view.origin, *view.layout.amounts)]
    one_base = destination.base.same_as(source.base)
    if one_base and not any(isinstance(known(value), Scalar) for value in values):
        return  # dispatch decides this
    one_frame = one_base and destination.layout is source.layout and destination.dtype is source.dtype
    if _boxes_meet(*views) if one_frame else _bytes_meet(*views):
        raise InputError(
            f"the two regions overlap, wherever they start: threads run in no fixed order, so a copy within "
            f"{source.name} must not write what it reads; go through registers, with a barrier in between"
        )


def _always(distance: Any, meet: Callable[[int], bool]) -> bool:
    low, high, divisor, _ = facts_here(as_scalar(distance))
    distances = range(low, high + 1, divisor or 1)
    return high - low <= _MAX_DISTANCES * (divisor or 1) and all(map(meet, distances))


def _meeting(one: np.ndarray, other: np.ndarray) -> Callable[[int], bool]:
    return lambda distance: bool(np.isin(one + distance, other).any())


def _boxes_meet(one: Buffer, other: Buffer) -> bool:
    def along(view: Buffer, dim: int) -> np.ndarray:
        axes = zip(view.dims, view.shape, view.steps, strict=True)
        return next((np.arange(extent) * step for each, extent, step in axes if each == dim), np.zeros(1, int))

    return all(
        _always(one.origin[dim] - other.origin[dim], _meeting(along(one, dim), along(other, dim)))
        for dim in range(len(one.whole))
    )


def _bytes_meet(one: Buffer, other: Buffer) -> bool:
    starts, offsets = [], []
    for view in (one, other):
        assert view.base is not None
        moves = any(isinstance(known(start), Scalar) for start in view.origin)
        # Only in a plain strided layout do the elements keep their distances as the view moves.
        if not view.layout.is_static or (moves and (view.layout.swizzle or len(view.layout.shard) != len(view.whole))):
            return False
        still = replace(view, origin=(0,) * len(view.whole)) if moves else view
        first = int(still.offset())
        offsets.append((np.ravel(still.offset(list(np.indices(view.shape)))) - first) * view.dtype.size)
        starts.append(view.address())
    distance = starts[0] - starts[1]
    return _always(cast(distance, i32 if distance.dtype.bits == 32 else i64), _meeting(*offsets))
