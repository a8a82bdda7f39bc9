"""Runs the compiled loops of `loops.py` on arrays that broadcast."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray as Array

from .integers import raw

# Loading compiled code takes about as long as this many small calls of numpy, so short runs never wait for it.
_MANY_LANES, _MANY_CALLS = 1024, 4000
_calls: ContextVar[Iterator[int]] = ContextVar("calls", default=itertools.repeat(0))  # noqa: B039  (it never changes)


@contextmanager
def counting_calls() -> Iterator[None]:
    """One run. Its calls are counted apart, so which twin it uses does not depend on what ran before."""
    token = _calls.set(itertools.count())
    try:
        yield
    finally:
        _calls.reset(token)


@cache
def _loop(name: str) -> Any:
    from . import loops

    return getattr(loops, name).dispatcher


def run(name: str, result: type, *operands: Array, flags: tuple[int, ...] = ()) -> Array:
    """The loop's results, in the shape to which the operands broadcast."""
    shape = np.broadcast(*operands).shape
    d: Array = np.empty(shape, result)
    flat = [(a if a.size in (1, d.size) else spread(a, shape)).ravel() for a in operands]
    _loop(name)(d.ravel(), *flat, *flags)
    return d


def spread(a: Array, shape: tuple[int, ...]) -> Array:
    if a.shape == shape:
        return a
    full = np.empty(shape, a.dtype)
    full[...] = a
    return full


def are_many(*operands: Array) -> bool:
    """Whether there are enough lanes, or have been enough calls, for compiled code to pay."""
    return next(_calls.get()) >= _MANY_CALLS or np.broadcast(*operands).size >= _MANY_LANES


def select(condition: Array, a: Array, b: Array) -> Array:
    """np.where, without its branch on every lane."""
    if condition.all():
        return a
    if not condition.any():
        return b
    if a.itemsize == 4 and are_many(condition, a, b):
        return run("select", np.uint32, condition, raw(a), raw(b)).view(a.dtype)
    return (raw(b) ^ (raw(a) ^ raw(b)) * condition).view(a.dtype)
