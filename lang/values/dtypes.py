"""The types of values in a kernel, and how they promote."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lanewise.specs.errors import InputTypeError
from lanewise.specs.types import TYPES, ElementType, find_type


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. Call it to convert a value; index it, as in `f16[16, 8]`, to annotate an array."""

    name: str
    element: ElementType

    def __repr__(self) -> str:
        return self.name

    def __call__(self, value: Any) -> Any:
        from .casts import cast

        return value.astype(self) if hasattr(value, "astype") and not is_number(value) else cast(value, self)

    def __getitem__(self, shape: Any) -> ArrayType:
        if shape is ... or shape == slice(None):
            return ArrayType(self, None)
        extents = shape if isinstance(shape, tuple) else (shape,)
        for extent in extents:
            if not (extent.isidentifier() if isinstance(extent, str) else is_integer(extent) and extent > 0):
                raise InputTypeError(f"an array's extent is a positive integer or a name in quotes, not {extent!r}")
        return ArrayType(self, tuple(extent if isinstance(extent, str) else int(extent) for extent in extents))

    @cached_property
    def dtype(self) -> np.dtype:
        """The host's dtype. numpy reads this attribute, so a DType serves wherever numpy takes a dtype."""
        assert self.element.dtype is not None
        return self.element.dtype

    @cached_property
    def size(self) -> int:
        return self.dtype.itemsize

    @cached_property
    def bits(self) -> int:
        return 8 * self.size

    @cached_property
    def is_float(self) -> bool:
        return self.element.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.element.kind in ("signed", "unsigned")

    @cached_property
    def is_signed(self) -> bool:
        return self.element.kind == "signed"

    @cached_property
    def is_restricted(self) -> bool:
        """A type that only conversions, memory and tensor cores take."""
        return self in (tf32, e4m3, e5m2)

    @cached_property
    def limits(self) -> tuple[int, int]:
        if self is bool_:
            return 0, 1
        return (-(1 << self.bits - 1), (1 << self.bits - 1) - 1) if self.is_signed else (0, (1 << self.bits) - 1)

    @cached_property
    def holder(self) -> ElementType:
        """The register of one value. Narrow integers are kept extended to 32 bits."""
        if self is bool_:
            return TYPES["pred"]
        return TYPES[f"b{max(self.bits, 16 if self.is_float else 32)}"]


@dataclass(frozen=True)
class ArrayType:
    """The annotation of a row-major array in global memory. Without a shape, it is flat and of any length."""

    dtype: DType
    shape: tuple[int | str, ...] | None


bool_ = DType("bool", TYPES["pred"])
i8, i16, i32, i64 = (DType(f"int{bits}", TYPES[f"s{bits}"]) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (DType(f"uint{bits}", TYPES[f"u{bits}"]) for bits in (8, 16, 32, 64))
f16, f32, f64 = (DType(f"float{bits}", TYPES[f"f{bits}"]) for bits in (16, 32, 64))
bf16 = DType("bfloat16", TYPES["bf16"])
tf32 = DType("tfloat32", TYPES["tf32"])
e4m3 = DType("float8_e4m3fn", TYPES["e4m3"])
e5m2 = DType("float8_e5m2", TYPES["e5m2"])

UNSIGNED = {dtype.bits: dtype for dtype in (u8, u16, u32, u64)}
_BY_ELEMENT = {t.element: t for t in (bool_, i8, i16, i32, i64, u8, u16, u32, u64, f16, f32, f64, bf16, e4m3, e5m2)}
_HOST_DTYPES = {element.dtype for element in _BY_ELEMENT}
_BY_PYTHON = {bool: bool_, int: i32, float: f32}


def as_dtype(given: Any) -> DType:
    """From a DType, a numpy dtype, or Python's bool, int or float."""
    if isinstance(given, DType):
        return given
    if isinstance(given, type) and given in _BY_PYTHON:
        return _BY_PYTHON[given]
    if isinstance(given, type | np.dtype) and (element := find_type(given)):
        return _BY_ELEMENT[element]
    raise InputTypeError(f"{given!r} is not an element type; use one such as lw.f32 or lw.i32")


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    """Whether this is a Python or numpy number, which the compiler knows."""
    return isinstance(value, int | float) or (isinstance(value, np.generic) and value.dtype in _HOST_DTYPES)


def is_literal(value: Any) -> bool:
    """A literal takes the type of what it meets. numpy's float64 is a Python float, and its int64 counts as an int."""
    return isinstance(value, int | float | np.int64)


def dtype_of(value: Any) -> DType:
    """The type that a value has by itself."""
    if not is_literal(value):
        return as_dtype(value.dtype)
    if isinstance(value, bool | float):
        return bool_ if isinstance(value, bool) else f32
    return next((dtype for dtype in (i32, i64) if dtype.limits[0] <= value <= dtype.limits[1]), u64)


def _rank(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def promote(left: DType, right: DType) -> DType:
    """bool < integer < float, and the wider wins within a class."""
    if left is right:
        return left
    same_class = _rank(left) == _rank(right)
    clash = same_class and (left.is_signed != right.is_signed or left.bits == right.bits)
    if clash or left.is_restricted or right.is_restricted:
        raise InputTypeError(
            f"Implicit promotion of {left} and {right} is not supported; convert one of them with .astype"
        )
    return max(left, right, key=lambda dtype: (_rank(dtype), dtype.bits))


def common_type(*values: Any) -> DType:
    """What typed values and literals promote to: a literal adopts the others' type unless it is of a higher class."""
    typed = [dtype_of(value) for value in values if not is_literal(value)]
    highest = max(map(_rank, typed), default=-1)
    typed += [dtype_of(value) for value in values if is_literal(value) and _rank(dtype_of(value)) > highest]
    result = typed[0]
    for dtype in typed[1:]:
        result = promote(result, dtype)
    return result
