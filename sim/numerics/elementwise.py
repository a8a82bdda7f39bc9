"""Runs the compiled loops of `loops.py` on arrays that broadcast, and their twins on traced values."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.llvm.values import Value, is_traced

from .integers import raw

# A warp's worth. Uniform values and ptxas's constants stay with numpy, and so load no compiled code.
_MANY_LANES = 32


@cache
def _loop(name: str) -> Any:
    from . import loops

    return getattr(loops, name).dispatcher


def run(name: str, result: type, *operands: Array, flags: tuple[int, ...] = ()) -> Array:
    """The loop's results, in the shape to which the operands broadcast."""
    if is_traced(*operands):
        from . import traced_loops

        return getattr(traced_loops, name)(*traced(*operands), *flags).view(result)
    shape = np.broadcast(*operands).shape
    d: Array = np.empty(shape, result)
    flat = [(a if a.size in (1, d.size) else spread(a, shape)).ravel() for a in operands]
    _loop(name)(d.ravel(), *flat, *flags)
    return d


def traced(*operands: Any) -> list[Any]:
    """All as `Value`s, given that one is."""
    code = next(a.code for a in operands if isinstance(a, Value))
    return [code.value(a) for a in operands]


def spread(a: Array, shape: tuple[int, ...]) -> Array:
    if a.shape == shape:
        return a
    full = np.empty(shape, a.dtype)
    full[...] = a
    return full


def are_many(*operands: Array) -> bool:
    """Whether there are enough lanes for compiled code to pay. Traced operands are being compiled anyway."""
    return is_traced(*operands) or np.broadcast(*operands).size >= _MANY_LANES


def select(condition: Array, a: Array, b: Array) -> Array:
    """np.where, without its branch on every lane."""
    if is_traced(condition):
        return np.where(condition, a, b)
    if condition.all():
        return a
    if not condition.any():
        return b
    if a.itemsize == 4 and are_many(condition, a, b):
        return run("select", np.uint32, condition, raw(a), raw(b)).view(a.dtype)
    return (raw(b) ^ (raw(a) ^ raw(b)) * condition).view(a.dtype)
