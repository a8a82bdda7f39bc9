"""On the host: from a 2:4 sparse matrix to what mma.sp takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.lang.values.dtypes import as_dtype
from lanewise.ptx.launches.arrays import as_array
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.fragments import NIBBLES, ORDERED_NIBBLES, TF32_NIBBLES, mma_form

_GROUP, _KEPT = 4, 2
_TILE_ROWS = 16


def _nibbles(words: np.ndarray) -> np.ndarray:
    """Each word's nibbles along the last axis, lowest first."""
    shifts = np.arange(0, 8 * words.itemsize, 4)
    return (words[..., None].astype(np.int64) >> shifts & 15).reshape(*words.shape[:-1], -1)


def _packed(nibbles: np.ndarray, dtype: type) -> np.ndarray:
    count = 2 * np.dtype(dtype).itemsize
    return (nibbles.reshape(*nibbles.shape[:-1], -1, count) << 4 * np.arange(count)).sum(-1).astype(dtype)


def check_nibbles(words: np.ndarray, ordered: bool = False, tf32: bool = False) -> None:
    allowed = TF32_NIBBLES if tf32 else ORDERED_NIBBLES if ordered else NIBBLES
    nibbles = _nibbles(words)
    for place in np.argwhere(~np.isin(nibbles, list(allowed)))[:1]:
        raise InputError(
            f"metadata nibble {list(map(int, place))} is {nibbles[tuple(place)]}; "
            f"{'ordered metadata' if ordered else 'mma.sp'} allows only {', '.join(map(str, sorted(allowed)))}"
        )


def sparse_compress(dense: Any) -> tuple[np.ndarray, np.ndarray]:
    """(values, metadata) of an M × K matrix with at most two non-zeros in each four columns.

    The values are M × K/2. The metadata is M × K/16 uint16: one nibble for each four columns, lowest first, holding
    the two kept positions in rising order.
    """
    matrix = as_array(dense, "the matrix")
    if matrix.ndim != 2 or not matrix.size or matrix.shape[1] % 16 or matrix.itemsize > 2:
        raise InputError(
            f"a 2:4 matrix has 8- or 16-bit elements and 16n columns, not {matrix.dtype}{list(matrix.shape)}"
        )
    groups = matrix.reshape(len(matrix), -1, _GROUP)
    present = groups != 0
    for row, group in np.argwhere(present.sum(-1) > _KEPT)[:1]:
        first = group * _GROUP
        raise InputError(
            f"row {row} has more than two non-zeros in columns {first} to {first + 3}; prune it to 2:4 first"
        )
    positions = np.sort(np.argsort(~present, axis=-1, kind="stable")[..., :_KEPT])
    values = np.take_along_axis(groups, positions, -1).reshape(len(matrix), -1)
    return values, _packed(positions[..., 0] | positions[..., 1] << 2, np.uint16)


def sparse_metadata(metadata: Any, dtype: Any, selector: int = 0, ordered: bool = False) -> np.ndarray:
    """The 32 lanes' words for one instruction, from the 16 rows of its metadata. They depend on A's `dtype`.

    Lanes that the selector does not read get a valid word too.
    """
    words, operand = as_array(metadata, "the metadata"), as_dtype(dtype)
    if operand.bits > 16:
        raise InputTypeError(f"2:4 metadata is for 8- and 16-bit elements, not {operand}")
    if words.dtype != np.uint16 or words.ndim != 2 or len(words) != _TILE_ROWS:
        raise InputTypeError(f"one instruction's metadata is 16 rows of uint16, not {words.dtype}{list(words.shape)}")
    check_nibbles(words, ordered)
    form = mma_form(f"m16n8k{16 * words.shape[1]}", operand.element, sparse=True)
    threads, slots = form.metadata(selector).layout.holders()
    lanes = np.full((32, 8), min(ORDERED_NIBBLES))
    lanes[threads[:, 0], slots[:, 0]] = _nibbles(words).ravel()
    return _packed(lanes, np.uint32)[:, 0]
