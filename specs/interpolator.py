"""The rows of the quadratic interpolator behind the approximate instructions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from operator import add
from typing import Any

import numpy as np

from .data import read_table

OFFSET_BITS = 17  # the width of the squarer
ROW_COUNTS = {"ex2": 64, "lg2": 64, "rcp": 128, "rsqrt": 128, "sqrt": 128, "sin": 64, "tanh": 51}
ROW = np.dtype([("base", np.int64), ("slope", np.int64), ("curve", np.int64)])

# Sums count units of 2^-SCALE.
SCALE = 40

# tanh has rows for each binade from 2^-8 up to 8. These many leading fraction bits choose among them.
TANH_FIRST_EXPONENT = -8
TANH_INDEX_BITS = (0, 0, 0, 1, 1, 2, 2, 2, 3, 4, 3)
TANH_FIRST_ROWS = tuple(sum(1 << bits for bits in TANH_INDEX_BITS[:i]) for i in range(len(TANH_INDEX_BITS)))


def square(offset: np.ndarray) -> np.ndarray:
    """What the squarer gives for an offset v: about v² / 2^19, with the low bits of each partial product lost."""
    return partial_products((offset >> 2).astype(np.uint16)) >> 1  # its two lowest bits are lost in all of them


def partial_products(v: Any, where: Callable[..., Any] = np.where) -> Any:
    """Their sum, in 16 bits."""
    return reduce(add, (where(v & 1 << bit > 0, v >> OFFSET_BITS - 3 - bit, 0) for bit in range(OFFSET_BITS - 2)))


@cache
def squares() -> np.ndarray:
    return square(np.arange(1 << OFFSET_BITS))


@dataclass(frozen=True, eq=False)
class Interpolator:
    """One function. Each row holds the base, slope and curve of one segment."""

    name: str
    rows: np.ndarray

    def __post_init__(self) -> None:
        assert self.rows.shape == (ROW_COUNTS[self.name],), f"{self.name} has rows of shape {self.rows.shape}"

    @cached_property
    def columns(self) -> list[np.ndarray]:
        return [self.rows["base"].copy(), self.rows["slope"].astype(np.int32), self.rows["curve"].astype(np.int32)]

    def __call__(
        self,
        position: np.ndarray,
        take: Callable[..., np.ndarray] = np.take,
        squarer: Callable[..., np.ndarray] = lambda offset: squares()[offset],
    ) -> np.ndarray:
        """The sums at these positions, each a row number followed by an offset of `OFFSET_BITS` bits.

        The other arguments are for positions that stand in for arrays.
        """
        base, slope, curve = (take(column, position >> OFFSET_BITS) for column in self.columns)
        offset = position & (1 << OFFSET_BITS) - 1
        return base + slope * offset.astype(np.int64) + curve * squarer(offset).astype(np.int64)


@cache
def interpolators() -> dict[str, Interpolator]:
    table = read_table("interpolator")
    return {name: Interpolator(name, np.array(list(map(tuple, rows)), ROW)) for name, rows in table.items()}
