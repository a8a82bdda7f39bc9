"""PTX's element types, and the reading of a type from its name."""

from __future__ import annotations

import importlib
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from .errors import InputError

B128 = np.dtype([("low", np.uint64), ("high", np.uint64)])


def _scalar_type(name: str) -> Any:
    """What numpy or ml_dtypes has by this name, or None. ml_dtypes can take a second to load, so it waits for need."""
    return np.sctypeDict.get(name) or getattr(importlib.import_module("ml_dtypes"), name, None)


def unsigned(bits: int) -> np.dtype:
    """The dtype that holds `bits` raw bits."""
    return B128 if bits == 128 else np.dtype(f"u{max(bits // 8, 1)}")


@dataclass(frozen=True, eq=False, repr=False)
class ElementType:
    """One PTX type. There is one object for each, in `TYPES`, so they compare by identity."""

    name: str
    kind: Literal["pred", "bits", "unsigned", "signed", "float"]
    bits: int  # storage, of all the packed elements together
    exponent_bits: int = 0
    fraction_bits: int = 0
    dtype_name: str | None = None  # in numpy or ml_dtypes, where either has such a type
    count: int = 1  # 2 for f16x2

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _named, (self.name,)

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def element(self) -> ElementType:
        """f16 for f16x2; an unpacked type is its own element."""
        return TYPES[self.name.rpartition("x")[0]] if self.count > 1 else self

    @cached_property
    def dtype(self) -> np.dtype | None:
        """The numpy dtype of these values, or None if there is none, as for b32 and f16x2."""
        return None if self.dtype_name is None else np.dtype(_scalar_type(self.dtype_name))

    @cached_property
    def raw(self) -> np.dtype:
        """How a register of this type is stored."""
        return np.dtype(bool) if self.kind == "pred" else unsigned(self.bits)

    @cached_property
    def carrier(self) -> np.dtype:
        """How an instruction sees it: as numbers for signed integers, f32 and f64, otherwise as raw bits."""
        numeric = self.kind == "signed" or self.name in ("f32", "f64")
        return self.dtype if numeric and self.dtype is not None else self.raw


def _named(name: str) -> ElementType:
    return TYPES[name]


_WIDTHS = (8, 16, 32, 64)
_SCALARS = (
    ElementType("pred", "pred", 1, dtype_name="bool"),
    *(ElementType(f"b{n}", "bits", n) for n in (1, *_WIDTHS, 128)),
    *(ElementType(f"u{n}", "unsigned", n, dtype_name=f"uint{n}") for n in _WIDTHS),
    *(ElementType(f"s{n}", "signed", n, dtype_name=f"int{n}") for n in _WIDTHS),
    *(ElementType(f"u{n}", "unsigned", n) for n in (2, 4)),
    *(ElementType(f"s{n}", "signed", n) for n in (2, 4)),
    ElementType("e2m1", "float", 4, 2, 1),  # these three have no infinity and no NaN
    ElementType("e2m3", "float", 6, 2, 3),
    ElementType("e3m2", "float", 6, 3, 2),
    ElementType("ue8m0", "float", 8, 8, 0),  # the scales of blocks, which have no sign
    ElementType("ue4m3", "float", 8, 4, 3),
    ElementType("e4m3", "float", 8, 4, 3, "float8_e4m3fn"),
    ElementType("e5m2", "float", 8, 5, 2, "float8_e5m2"),
    ElementType("f16", "float", 16, 5, 10, "float16"),
    ElementType("bf16", "float", 16, 8, 7, "bfloat16"),
    ElementType("tf32", "float", 32, 8, 10, "float32"),
    ElementType("f32", "float", 32, 8, 23, "float32"),
    ElementType("f64", "float", 64, 11, 52, "float64"),
)
_PAIRS = tuple(  # six bits take a byte
    ElementType(f"{t.name}x2", t.kind, 2 * (t.bits + t.bits % 4), t.exponent_bits, t.fraction_bits, count=2)
    for t in _SCALARS
    if t.name in ("u16", "s16", "e2m1", "e2m3", "e3m2", "ue8m0", "e4m3", "e5m2", "f16", "bf16", "f32")
)
TYPES: dict[str, ElementType] = {t.name: t for t in (*_SCALARS, *_PAIRS)}
# tf32 is held in float32 too, but such an array means f32.
_BY_DTYPE_NAME = {t.dtype_name: t for t in _SCALARS if t.dtype_name and t.name != "tf32"}


def is_extension(dtype: np.dtype) -> bool:
    """Whether it is one of ml_dtypes', which .npy files cannot name."""
    return dtype.type.__module__ == "ml_dtypes"


def find_type(given: object) -> ElementType | None:
    """From PTX's name, a type of the kernel language, or whatever names a dtype in numpy or ml_dtypes."""
    # PTX's names come first: to numpy, f16 and u8 count bytes.
    for candidate in (given, getattr(given, "element", None), getattr(given, "name", None)):
        if isinstance(candidate, ElementType | str) and str(candidate) in TYPES:
            return TYPES[str(candidate)]
    try:
        dtype = np.dtype(_numeric_type(given) or given)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        return None
    return _BY_DTYPE_NAME.get(dtype.name) if dtype.isnative else None


def element_type(given: object) -> ElementType:
    """`find_type`, for a user's argument."""
    if element := find_type(given):
        return element
    raise InputError(f"{given!r} is not an element type; write one like f16, bf16, f32 or s8")


def named_dtype(name: object, what: str, ptx_names: bool = False) -> np.dtype:
    """The numeric dtype of numpy or ml_dtypes with this name, whether or not PTX has it. `what` is its owner in errors.

    With `ptx_names`, those are taken too, and i32 for s32.
    """
    element = TYPES.get(re.sub(r"^i(?=\d)", "s", str(name))) if ptx_names else None
    if element and element.dtype is not None:
        return element.dtype
    if found := _numeric_type(name):
        return np.dtype(found)
    raise InputError(f"{what} has the unknown type {name!r}")


def _numeric_type(name: object) -> type[np.generic] | None:
    found = _scalar_type(name) if isinstance(name, str) else None
    if not (isinstance(found, type) and issubclass(found, np.generic)):
        return None
    return found if np.dtype(found).kind in "biufc" or is_extension(np.dtype(found)) else None


def is_power_of_two(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0
