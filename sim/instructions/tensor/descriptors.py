"""Matrix descriptors: where wgmma finds an operand in shared memory."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from lanewise.specs.layouts.swizzle import CHUNK_BYTES, Swizzle

MODES = (0, 3, 2, 1)  # the swizzle mode that each value of the top two bits stands for
_FIELD = 0x3FFF


@lru_cache(maxsize=1024)
def row_addresses(descriptor: int, depth: int, blocks: int, transposed: bool) -> np.ndarray:
    """The address of each 16-byte row of each atom, by [atom along K, atom along M or N, row]."""
    k, block, row = np.ogrid[:depth, :blocks, :8]
    return row_address(fields_of(descriptor), MODES[descriptor >> 62], k, block, row, transposed).astype(np.uint32)


def fields_of(descriptor: Any) -> list[Any]:
    return [*((descriptor >> shift & _FIELD) * CHUNK_BYTES for shift in (0, 16, 32)), descriptor >> 49 & 7]


def row_address(fields: list[Any], mode: int, k: Any, block: Any, row: Any, transposed: bool) -> Any:
    start, leading, stride, base = fields
    side_by_side = 1 << mode  # atoms whose rows make one line of the swizzle pattern
    along, across = (block, k) if transposed and mode else (k, block)
    lines = start + (along >> mode) * leading + across * stride + row * side_by_side * CHUNK_BYTES
    plain = lines + (along & side_by_side - 1) * CHUNK_BYTES
    # The base offset says in which 128 bytes the pattern starts.
    return Swizzle.mode(mode)(plain - 128 * base) + 128 * base
