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
INTERLEAVES = (0, 16, 32)
CORNER_BITS = {3: 16, 4: 8, 5: 5}  # of an im2col corner or offset, by rank; only these ranks can be interleaved, too
MAX_BOX, MAX_ELEMENT_STRIDE, MAX_STRIDE = 256, 8, 1 << 40
_MAX_RANK, _MAX_PIXELS, _ALIGNMENT = 5, 1024, 16
_ELEMENTS = {t.dtype_name: t for t in TYPES.values() if t.dtype_name and t.name not in ("pred", "tf32")}
_ELEMENTS["bool"] = TYPES["u8"]


class TensorMap:
    """What cuTensorMapEncodeTiled or cuTensorMapEncodeIm2col encodes, checked by the same rules.

    Every tuple has the outermost dimension first. `strides` are in elements and `swizzle` in bytes. The map starts
    at the array's first element, and has the array's shape, strides and type unless they are given. `dtype` may
    also be "tf32". `element_strides` takes every nth element, and `nan_fill` reads NaN instead of zero outside.
    With `ftz`, a reduction into float32 or tf32 flushes subnormals.

    With an `interleave` of 16 or 32 bytes, the array's last axis is one such slice of channels, as in
    (N, C/8, H, W, 8). The map's dimensions are the other axes. `im2col` is the lower and the upper corner of the
    bounding box, each an offset for every spatial dimension, and `box` is then (pixels, channels).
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
        ftz: bool = False,
        interleave: int = 0,
        im2col: tuple[Iterable[int], Iterable[int]] | None = None,
    ) -> None:
        self.array = as_array(array, "a tensor map's array")
        self.element = _element(self.array.dtype if dtype is None else dtype)
        if shape is None and self.element.size != self.array.itemsize:
            raise InputError(f"a tensor map of {self.element} over an array of {self.array.dtype} needs a shape")
        self.interleave = _integers("interleave", (interleave,))[0]
        _require(self.interleave in INTERLEAVES, f"has an interleave of 0, 16 or 32 bytes, not {self.interleave}")
        self.shape = self._array_shape() if shape is None else _integers("shape", shape)
        if strides is None:
            strides = self._array_strides() if shape is None else _dense_strides(self.shape, self._last_stride)
        self.strides = _integers("strides", strides)
        self.box = _integers("box", box)
        self.swizzle = _integers("swizzle", (swizzle,))[0]
        ones = (1,) * len(self.shape)
        self.element_strides = _integers("element_strides", ones if element_strides is None else element_strides)
        self.nan_fill, self.ftz = bool(nan_fill), bool(ftz)
        self.im2col = None if im2col is None else _corners(im2col)
        self._validate()

    def __repr__(self) -> str:
        modes = "".join(
            f", {name} {value}" for name in ("ftz", "interleave", "im2col") if (value := getattr(self, name))
        )
        return f"<TensorMap of {self.element}{list(self.shape)}, box {list(self.box)}, swizzle {self.swizzle}{modes}>"

    def over(self, array: np.ndarray) -> TensorMap:
        """The same map over a copy of its array."""
        moved = copy.copy(self)
        moved.array = array
        return moved

    @property
    def _last_stride(self) -> int:
        return self.interleave // self.element.size or 1

    def _array_shape(self) -> tuple[int, ...]:
        if not self.interleave:
            return self.array.shape
        is_slice = self.array.shape[-1:] == (self._last_stride,) and self.array.strides[-1] == self.array.itemsize
        _require(is_slice, f"that is interleaved needs a shape, or a last axis of {self.interleave} adjacent bytes")
        return self.array.shape[:-1]

    def _array_strides(self) -> list[int]:
        size = self.array.itemsize
        if any(stride % size for stride in self.array.strides):
            raise InputError("a tensor map's array has strides that are not whole elements")
        return [stride // size for stride in self.array.strides[: len(self.shape)]]

    def _validate(self) -> None:
        rank, size = len(self.shape), self.element.size
        _require(1 <= rank <= _MAX_RANK, f"has 1 to {_MAX_RANK} dimensions, not {rank}")
        is_image = rank in CORNER_BITS
        _require(is_image or not (self.interleave or self.im2col), "needs 3 to 5 dimensions for interleave or im2col")
        for name in ("strides", "element_strides"):
            _require(len(getattr(self, name)) == rank, f"of {rank} dimensions has {name} {getattr(self, name)}")
        for name, most in (("shape", 1 << 32), ("element_strides", MAX_ELEMENT_STRIDE)):
            values = getattr(self, name)
            _require(all(1 <= n <= most for n in values), f"needs each of its {name} from 1 to {most}, not {values}")
        taken = size * (self._im2col_elements(*self.im2col) if self.im2col else self._tile_elements())
        last = self._last_stride
        _require(self.strides[-1] == last, f"needs a last stride of {last}, not {self.strides[-1]}")
        unit = max(_ALIGNMENT, self.interleave)
        for stride in self.strides[:-1]:
            _require(
                0 <= stride * size < MAX_STRIDE and stride * size % unit == 0,
                f"needs strides that are multiples of {unit} bytes from 0 to 2^40, not {stride * size} bytes",
            )
        start = address(self.array) - root_address(self.array)
        _require(start % unit == 0, f"must start {unit}-byte aligned, not at byte {start} of its array")
        row = self.box[-1] * size
        _require(row % _ALIGNMENT == 0, f"needs box rows of a multiple of {_ALIGNMENT} bytes, not {row}")
        _require(self.swizzle in SWIZZLES, f"has a swizzle of 0, 32, 64 or 128 bytes, not {self.swizzle}")
        fits = bool(self.interleave) or row <= (self.swizzle or row)
        _require(fits, f"with a {self.swizzle}-byte swizzle cannot have box rows of {row} bytes")
        _require(taken <= MAX_SHARED_BYTES, f"has a box of {taken} bytes, which shared memory cannot hold")
        fills = self.element.kind == "float" and size > 1
        _require(fills or not self.nan_fill, f"of {self.element} cannot fill with NaN")
        _require(self.element.name in ("f32", "tf32") or not self.ftz, f"of {self.element} cannot be ftz")

    def _tile_elements(self) -> int:
        _require(len(self.box) == len(self.shape), f"of {len(self.shape)} dimensions has box {self.box}")
        _require(all(1 <= n <= MAX_BOX for n in self.box), f"needs each of its box from 1 to {MAX_BOX}, not {self.box}")
        return math.prod(-(-n // step) for n, step in zip(self.box, self.element_strides, strict=True))

    def _im2col_elements(self, lower: tuple[int, ...], upper: tuple[int, ...]) -> int:
        _require(
            len(self.box) == 2 and 1 <= self.box[0] <= _MAX_PIXELS and 1 <= self.box[1] <= MAX_BOX,
            f"for im2col needs a box of 1 to {_MAX_PIXELS} pixels by 1 to {MAX_BOX} channels, not {self.box}",
        )
        spatial = self.shape[2:] if self.interleave else self.shape[1:-1]
        reach = 1 << CORNER_BITS[len(self.shape)] - 1
        for corner in (lower, upper):
            _require(
                len(corner) == len(spatial) and all(-reach <= offset < reach for offset in corner),
                f"of {len(self.shape)} dimensions needs im2col corners of {len(spatial)} offsets "
                f"from {-reach} to {reach - 1}, not {corner}",
            )
        _require(
            all(low < extent + high < 1 << 31 for low, extent, high in zip(lower, spatial, upper, strict=True)),
            f"of images of {spatial} needs a bounding box that is not empty and ends below 2^31, not {self.im2col}",
        )
        return math.prod(self.box)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputError(f"a tensor map {complaint}")


def _integers(name: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values if isinstance(values, Iterable) else (values,)))
    except TypeError:
        raise InputTypeError(f"a tensor map's {name} must be integers, not {values!r}") from None


def _corners(corners: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    try:
        lower, upper = corners
    except (TypeError, ValueError):
        raise InputTypeError(f"a tensor map's im2col must be a lower and an upper corner, not {corners!r}") from None
    return _integers("im2col corners", lower), _integers("im2col corners", upper)


def _dense_strides(shape: tuple[int, ...], last: int) -> list[int]:
    strides = [last]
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
