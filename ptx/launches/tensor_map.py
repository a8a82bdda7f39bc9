"""A TMA descriptor as a value."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from lanewise.ptx.limits import MAX_SHARED_BYTES
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.types import TYPES, ElementType, named_dtype

from .arrays import address, as_array, root_address

TENSOR_MAP_BYTES = 128
SWIZZLES = (0, 32, 64, 128)
_MAX_RANK, _MAX_BOX, _MAX_ELEMENT_STRIDE, _ALIGNMENT = 5, 256, 8, 16
_ELEMENTS = {t.dtype_name: t for t in TYPES.values() if t.dtype_name and t.name not in ("pred", "tf32")}
_ELEMENTS["bool"] = TYPES["u8"]


class TensorMap:
    """What cuTensorMapEncodeTiled encodes, checked by the same rules.

    Every tuple has the outermost dimension first. `strides` are in elements and `swizzle` in bytes. The map starts
    at the array's first element, and has the array's shape, strides and type unless they are given. `dtype` may
    also be "tf32". `element_strides` takes every nth element, and `nan_fill` reads NaN instead of zero outside.
    """

    def __init__(
        self,
        array: Any,
        box: Iterable[int],
        swizzle: int = 0,
        *,
        shape: Iterable[int] | None = None,
        strides: Iterable[int] | None = None,
        dtype: Any = None,
        element_strides: Iterable[int] | None = None,
        nan_fill: bool = False,
    ) -> None:
        self.array = as_array(array, "a tensor map's array")
        self.element = _element(self.array.dtype if dtype is None else dtype)
        if shape is None and self.element.size != self.array.itemsize:
            raise InputError(f"a tensor map of {self.element} over an array of {self.array.dtype} needs a shape")
        self.shape = _integers("shape", self.array.shape if shape is None else shape)
        if strides is None:
            strides = self._array_strides() if shape is None else _dense_strides(self.shape)
        self.strides = _integers("strides", strides)
        self.box = _integers("box", box)
        self.swizzle = _integers("swizzle", (swizzle,))[0]
        ones = (1,) * len(self.shape)
        self.element_strides = _integers("element_strides", ones if element_strides is None else element_strides)
        self.nan_fill = bool(nan_fill)
        self._validate()

    def __repr__(self) -> str:
        return f"<TensorMap of {self.element}{list(self.shape)}, box {list(self.box)}, swizzle {self.swizzle}>"

    def over(self, array: np.ndarray) -> TensorMap:
        """The same map over a copy of its array."""
        moved = copy.copy(self)
        moved.array = array
        return moved

    def _array_strides(self) -> list[int]:
        size = self.array.itemsize
        if any(stride % size for stride in self.array.strides):
            raise InputError("a tensor map's array has strides that are not whole elements")
        return [stride // size for stride in self.array.strides]

    def _validate(self) -> None:
        rank, size = len(self.shape), self.element.size
        _require(1 <= rank <= _MAX_RANK, f"has 1 to {_MAX_RANK} dimensions, not {rank}")
        for name in ("strides", "box", "element_strides"):
            _require(len(getattr(self, name)) == rank, f"of {rank} dimensions has {name} {getattr(self, name)}")
        for name, most in (("shape", 1 << 32), ("box", _MAX_BOX), ("element_strides", _MAX_ELEMENT_STRIDE)):
            values = getattr(self, name)
            _require(all(1 <= n <= most for n in values), f"needs each of its {name} from 1 to {most}, not {values}")
        _require(self.strides[-1] == 1, f"needs a last stride of 1, not {self.strides[-1]}")
        for stride in self.strides[:-1]:
            _require(
                0 <= stride * size < 1 << 40 and stride * size % _ALIGNMENT == 0,
                f"needs strides that are multiples of {_ALIGNMENT} bytes from 0 to 2^40, not {stride * size} bytes",
            )
        start = address(self.array) - root_address(self.array)
        _require(start % _ALIGNMENT == 0, f"must start {_ALIGNMENT}-byte aligned, not at byte {start} of its array")
        row = self.box[-1] * size
        _require(row % _ALIGNMENT == 0, f"needs box rows of a multiple of {_ALIGNMENT} bytes, not {row}")
        _require(self.swizzle in SWIZZLES, f"has a swizzle of 0, 32, 64 or 128 bytes, not {self.swizzle}")
        _require(
            row <= (self.swizzle or row), f"with a {self.swizzle}-byte swizzle cannot have box rows of {row} bytes"
        )
        taken = size * math.prod(-(-n // step) for n, step in zip(self.box, self.element_strides, strict=True))
        _require(taken <= MAX_SHARED_BYTES, f"has a box of {taken} bytes, which shared memory cannot hold")
        fills = self.element.kind == "float" and size > 1
        _require(fills or not self.nan_fill, f"of {self.element} cannot fill with NaN")


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputError(f"a tensor map {complaint}")


def _integers(name: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values if isinstance(values, Iterable) else (values,)))
    except TypeError:
        raise InputTypeError(f"a tensor map's {name} must be integers, not {values!r}") from None


def _dense_strides(shape: tuple[int, ...]) -> list[int]:
    strides = [1]
    for extent in reversed(shape[1 : _MAX_RANK + 1]):
        strides.insert(0, strides[0] * extent)
    return strides


def _element(dtype: Any) -> ElementType:
    if isinstance(dtype, str) and dtype in ("tf32", "tfloat32"):
        return TYPES["tf32"]
    try:
        return _ELEMENTS[(named_dtype(dtype, "a tensor map") if isinstance(dtype, str) else np.dtype(dtype)).name]
    except (KeyError, TypeError):
        raise InputTypeError(f"a tensor map cannot hold {dtype}") from None
