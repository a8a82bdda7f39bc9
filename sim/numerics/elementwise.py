"""Runs the compiled loops of `loops.py` on arrays that broadcast."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray as Array

from .integers import raw

# Below this many lanes numpy is quick enough, so small launches never wait for numba to load.
MANY_LANES = 1024


@cache
def _loop(name: str) -> Any:
    return getattr(importlib.import_module(".loops", __package__), name).dispatcher


def run(name: str, result: type, *operands: Array, flags: tuple[int, ...] = ()) -> Array:
    """The loop's results, in the shape to which the operands broadcast."""
    shape = np.broadcast(*operands).shape
    d: Array = np.empty(shape, result)
    flat = [(a if a.size in (1, d.size) else _spread(a, shape)).ravel() for a in operands]
    _loop(name)(d.ravel(), *flat, *flags)
    return d


def _spread(a: Array, shape: tuple[int, ...]) -> Array:
    full = np.empty(shape, a.dtype)
    full[...] = a
    return full


def are_many(*operands: Array) -> bool:
    return np.broadcast(*operands).size >= MANY_LANES


def select(condition: Array, a: Array, b: Array) -> Array:
    """np.where, without its branch on every lane."""
    if condition.all():
        return a
    if not condition.any():
        return b
    if a.itemsize == 4 and are_many(condition, a, b):
        return run("select", np.uint32, condition, raw(a), raw(b)).view(a.dtype)
    return np.where(condition, a, b)
