"""Bit-for-bit comparison of arrays, and the words for a difference."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.ptx.launches.arrays import as_array, raw_bytes
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.host import in_default_mode
from lanewise.specs.types import is_extension

_ELEMENTS_SHOWN = 5


@dataclass(frozen=True, eq=False)
class BufferDifference:
    """Two versions of one buffer that differ."""

    name: str
    actual: np.ndarray
    expected: np.ndarray
    mask: np.ndarray  # True where the bits differ, in the buffer's shape

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.mask))

    @property
    def first(self) -> tuple[int, ...]:
        return self._index(int(self.mask.argmax()))

    @property
    def max_ulps(self) -> int | None:
        """The largest distance between two floats, neither of them NaN. None if there is no such pair."""
        if not is_float(self.actual.dtype):
            return None
        actual, expected = self.actual[self.mask], self.expected[self.mask]
        with np.errstate(invalid="ignore"):
            numbers = ~(np.isnan(actual) | np.isnan(expected))
        return int(ulps(actual[numbers], expected[numbers]).max()) if numbers.any() else None

    def element(self, index: tuple[int, ...], reference: str) -> str:
        place = f"{self.name}[{', '.join(map(str, index))}]" if index else self.name
        return f"{place} is {contrast(self.actual[index], self.expected[index], reference)}"

    def lines(self, reference: str) -> list[str]:
        heading = f"{self.name}: {self.count} of {self.mask.size} differ"
        if self.mask.ndim and self.count > 1:
            heading += f", within [{', '.join(self._extent(axis) for axis in range(self.mask.ndim))}]"
        if (most := self.max_ulps) is not None:
            heading += f", by at most {_in_ulps(most)}"
        shown = np.flatnonzero(self.mask)[:_ELEMENTS_SHOWN]
        return [heading, *(f"  {self.element(self._index(int(flat)), reference)}" for flat in shown)]

    def _index(self, flat: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(flat, self.mask.shape)))

    def _extent(self, axis: int) -> str:
        hit = np.flatnonzero(self.mask.any(axis=tuple(other for other in range(self.mask.ndim) if other != axis)))
        return f"{hit[0]}:{hit[-1] + 1}"


@dataclass(frozen=True)
class Difference:
    """How two sets of buffers differ. It is false when their bits are equal."""

    buffers: tuple[BufferDifference, ...]  # those that differ
    compared: int  # elements, in all buffers
    reference: str = "expected"  # what to call the second side

    def __bool__(self) -> bool:
        return bool(self.buffers)

    @property
    def count(self) -> int:
        return sum(buffer.count for buffer in self.buffers)

    def __str__(self) -> str:
        if not self:
            return f"all {self.compared} elements have the same bits"
        first, size = self.buffers[0], sum(buffer.mask.size for buffer in self.buffers)
        return f"{self.count} of {size} elements differ; {first.element(first.first, self.reference)}"

    def details(self) -> str:
        """For each buffer: how many elements differ, where, by how much, and the first few."""
        return "\n".join(
            line for buffer in self.buffers for line in buffer.lines(self.reference)
        ) or Difference.__str__(self)


@in_default_mode
def compare(actual: Mapping[str, Any], expected: Mapping[str, Any], reference: str = "expected") -> Difference:
    """Compares every buffer of `expected` with the one of the same name in `actual`."""
    differing, compared = [], 0
    for name, value in expected.items():
        if name not in actual:
            raise InputError(f"there is no buffer {name!r} to compare; there are {', '.join(actual) or 'none'}")
        got, want = _comparable(name, actual[name], value)
        compared += want.size
        got_bytes, want_bytes = raw_bytes(got), raw_bytes(want)
        if not np.array_equal(got_bytes, want_bytes):
            mask = (got_bytes != want_bytes).any(axis=1).reshape(want.shape)
            differing.append(BufferDifference(name, got.copy(), want.copy(), mask))
    return Difference(tuple(differing), compared, reference)


@in_default_mode
def assert_same_bits(actual: Any, expected: Any) -> None:
    """Raises an AssertionError that explains any difference between two arrays, or two dicts of them."""
    __tracebackhide__ = True
    if isinstance(actual, Mapping) != isinstance(expected, Mapping):
        raise InputTypeError("assert_same_bits compares two arrays, or two dicts of arrays")
    if not isinstance(expected, Mapping):
        actual, expected = {"array": actual}, {"array": expected}
    if not expected:
        raise InputError("assert_same_bits was given nothing to compare with")
    if difference := compare(actual, expected):
        raise AssertionError(difference.details())


def is_float(dtype: np.dtype) -> bool:
    return dtype.itemsize <= 8 and (dtype.kind == "f" or (is_extension(dtype) and "float" in dtype.name))


@in_default_mode
def ulps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How many floats of their type lie from each of `a` to each of `b`. The two zeros count as one."""
    bits = [np.asarray(x).view(f"u{x.itemsize}").astype(np.uint64) for x in (a, b)]
    sign = np.uint64(1 << 8 * a.itemsize - 1)
    low, high = np.minimum(bits[0] & ~sign, bits[1] & ~sign), np.maximum(bits[0] & ~sign, bits[1] & ~sign)
    return np.where((bits[0] ^ bits[1]) & sign, high + low, high - low)


@in_default_mode
def show(value: np.generic) -> str:
    """A value with its bits: "1.5 (0x3fc00000)"."""
    return f"{value!s} (0x{value.tobytes()[::-1].hex()})"


def contrast(actual: np.generic, expected: np.generic, reference: str) -> str:
    """For example "1.0 (0x3c00), expected 1.001 (0x3c01): 1 ulp apart"."""
    text = f"{show(actual)}, {reference} {show(expected)}"
    if is_float(actual.dtype) and not (math.isnan(actual.item()) or math.isnan(expected.item())):
        distance = int(ulps(np.asarray(actual), np.asarray(expected)))
        text += f": {_in_ulps(distance)} apart" if distance else ": zeros of opposite sign"
    return text


def _in_ulps(distance: int) -> str:
    return f"{distance} ulp{'s' * (distance != 1)}"


def _comparable(name: str, actual: Any, expected: Any) -> tuple[np.ndarray, np.ndarray]:
    got, want = (np.asarray(x) if isinstance(x, np.generic) else as_array(x, name) for x in (actual, expected))
    if got.shape != want.shape:
        raise InputError(f"{name} has shape {got.shape}, and is compared with one of shape {want.shape}")
    # Unsigned integers may stand for the raw bits of any type of their width.
    if got.dtype != want.dtype and (got.itemsize != want.itemsize or "u" not in (got.dtype.kind, want.dtype.kind)):
        raise InputTypeError(f"{name} has dtype {got.dtype}, and is compared with one of dtype {want.dtype}")
    dtype = want.dtype if got.dtype.kind == "u" else got.dtype
    return got.view(dtype), want.view(dtype)
