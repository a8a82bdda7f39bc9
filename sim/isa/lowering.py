"""How a form runs in compiled code. A lowering takes what its meaning takes, with `Value`s in place of arrays:

    @pure("sad.type", "d = a, b, c", type=INTEGERS)
    @lowered
    def sad(op, a, b, c): ...        # is its own lowering

    @lowers(popc)
    def _popc(op, a): ...            # stands in for a meaning that looks at its arrays' shapes or elements

An effect's lowering gets `NativeLanes` (sim/native/lanes.py). A form with no lowering is left to the numpy engine, and
so is a spelling whose lowering raises `Untranslatable`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .table import Meaning

LOWERINGS: dict[Callable[..., Any], Callable[..., Any]] = {}  # by meaning
TOGETHER: set[Callable[..., Any]] = set()


def lowers(*meanings: Callable[..., Any]) -> Callable[[Meaning], Meaning]:
    def register(lowering: Meaning) -> Meaning:
        LOWERINGS.update(dict.fromkeys(meanings, lowering))
        return lowering

    return register


def lowered(meaning: Meaning) -> Meaning:
    return lowers(meaning)(meaning)


def lowers_together(meaning: Callable[..., Any]) -> Callable[[Meaning], Meaning]:
    """For a pure form of which several steps are cheaper at once. The lowering gets the lanes, the op and a list of
    operands for each of some steps that do not depend on one another, and returns a result for each."""
    TOGETHER.add(meaning)
    return lowers(meaning)
