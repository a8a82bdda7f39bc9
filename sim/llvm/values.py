"""`Value`: a stand-in for an array of lanes. What numpy would compute from it is written down as LLVM instead.

Dtypes are promoted as numpy promotes them, and every operation is defined for all operands, as it is in numpy.
Whatever has no translation raises `Untranslatable`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from lanewise.specs.architectures import WARP_SIZE

if TYPE_CHECKING:
    from .code import Code

# The translations of numpy's ufuncs and functions, which operations.py fills in.
OPERATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


class Untranslatable(Exception):
    pass


@cache
def llvm_type(dtype: np.dtype, width: int = 1) -> str:
    if dtype.kind == "f" and dtype.itemsize > 2:
        element = "float" if dtype.itemsize == 4 else "double"
    elif dtype.kind in "biu":
        element = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    else:
        raise Untranslatable(f"the dtype {dtype}")
    return element if width == 1 else f"<{width} x {element}>"


class Value(NDArrayOperatorsMixin):
    """`width` elements of one dtype. One that is the same in all lanes has the width 1, and broadcasts.

    The last axis that `integers.elements` adds makes it that many times wider, with each lane's parts together.
    """

    __slots__ = ("code", "dtype", "known", "loose", "name", "width")

    def __init__(self, code: Code, name: str, dtype: Any, width: int = 1, known: Any = None) -> None:
        self.code, self.name, self.width = code, name, width
        self.dtype: np.dtype = np.dtype(dtype)
        self.known = known  # the number, if this is a constant
        # The same but for the bits of NaNs. Arithmetic that ignores those takes it, and so need not wait for them.
        self.loose = self

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def parts(self) -> int:
        """The length of the last axis."""
        return self.width // WARP_SIZE or self.width

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or ufunc not in OPERATIONS or options.keys() - {"dtype", "out"}:
            raise Untranslatable(ufunc.__name__)
        given = [type(x) if type(x) in (int, float) else np.dtype(getattr(x, "dtype", bool)) for x in inputs]
        result = np.dtype(options["dtype"]) if "dtype" in options else None
        types = ufunc.resolve_dtypes(
            (*given, *[None] * ufunc.nout), signature=(None,) * ufunc.nin + (result,) * ufunc.nout
        )
        values = [self.code.value(x, dtype) for x, dtype in zip(inputs, types, strict=False)]
        return OPERATIONS[ufunc](*alike(values))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function not in OPERATIONS:
            raise Untranslatable(function.__name__)
        return OPERATIONS[function](*arguments, **options)

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise Untranslatable("an array's own elements")

    def __bool__(self) -> bool:
        raise Untranslatable("a choice that depends on the data")

    def __getitem__(self, index: Any) -> Any:
        """Only along the last axis."""
        if not (isinstance(index, tuple) and index[0] is ... and isinstance(index[-1], int | slice)):
            raise Untranslatable("indexing")
        return self.pick(np.arange(self.width).reshape(-1, self.parts)[index].ravel())

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("_") else Untranslatable)(name)

    # A meaning asks these only to skip work, so the answers lead it to the general case.

    def any(self) -> bool:
        return self.known is None or bool(self.known)

    def all(self) -> bool:
        return self.known is not None and bool(self.known)

    def clip(self, low: Any, high: Any) -> Any:
        return np.clip(self, low, high)

    def astype(self, dtype: Any, copy: bool = True) -> Value:
        old, new = self.dtype, np.dtype(dtype)
        if old == new:
            return self
        if self.known is not None and old.kind != "f":
            return self.code.value(np.array(self.known).astype(new)).spread(self.width)
        if new.kind == "b":
            return np.not_equal(self, 0)  # type: ignore[return-value]
        if old.kind == "f" and self.loose is not self and self.loose.dtype == old:
            return self.loose.astype(new)
        sign = "s" if "i" in (old.kind, new.kind) and old.kind != "u" and old.kind != "b" else "u"
        if old.kind == "f" and new.kind != "f":  # out of range the result is arbitrary, but no poison
            return self.code.compute(f"freeze {self._cast(f'fpto{sign}i', new)}", new, self.width)
        if new.kind == "f":
            return self._cast(f"{sign}itofp" if old.kind != "f" else "fpext" if new > old else "fptrunc", new)
        if old.kind != "b" and new.itemsize <= old.itemsize:
            return self.view(new) if new.itemsize == old.itemsize else self._cast("trunc", new)
        return self._cast("sext" if old.kind == "i" else "zext", new)

    def _cast(self, how: str, dtype: np.dtype) -> Value:
        return self.code.compute(f"{how} {self} to {llvm_type(dtype, self.width)}", dtype, self.width)

    def view(self, dtype: Any) -> Value:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype.itemsize != self.itemsize:
            raise Untranslatable("a view of another size")
        if "b" in (dtype.kind, self.dtype.kind):
            return self.astype(dtype)
        if self.known is not None:
            return self.code.value(self.known.view(dtype)).spread(self.width)
        viewed = self.recast(dtype)
        viewed.loose = viewed if self.loose is self else self.loose
        return viewed

    # What arrays of lanes do not have

    def recast(self, dtype: Any) -> Value:
        """All the bits, end to end, as elements of another dtype. A bool counts as one bit."""
        dtype = np.dtype(dtype)
        old, new = (1 if t.kind == "b" else 8 * t.itemsize for t in (self.dtype, dtype))
        width = self.width * old // new
        if llvm_type(dtype, width) == self.type:
            return Value(self.code, self.name, dtype, width)
        return self.code.shared(f"bitcast {self} to {llvm_type(dtype, width)}", dtype, width)

    def spread(self, width: int) -> Value:
        if self.width == width:
            return self
        if self.width > 1:  # the parts of one value for all lanes
            assert width % self.width == 0
            return self.pick(np.arange(width) % self.width)
        if self.known is not None:
            return Value(self.code, f"splat ({self})", self.dtype, width, self.known)
        kind = llvm_type(self.dtype, width)
        first = self.code.compute(f"insertelement {kind} poison, {self}, i32 0", self.dtype, width)
        text = f"shufflevector {first}, {kind} poison, <{width} x i32> zeroinitializer"
        return self.code.compute(text, self.dtype, width)

    def pick(self, indices: Sequence[int] | np.ndarray, beyond: Value | None = None) -> Value:
        """The elements at these places. Those of `beyond`, which is as wide, follow its own."""
        if len(indices) == 1:
            return self.code.compute(f"extractelement {self}, i32 {indices[0]}", self.dtype) if self.width > 1 else self
        places = self.code.value(np.asarray(indices, np.int32))
        text = f"shufflevector {self}, {beyond if beyond is not None else f'{self.type} poison'}, {places}"
        return self.code.compute(text, self.dtype, len(indices))


def alike(values: Sequence[Value]) -> list[Value]:
    """The values, in one width."""
    width = max(value.width for value in values)
    return [value.spread(width) for value in values]


def joined(values: Sequence[Value]) -> Value:
    """Vectors of one type end to end. Their number is a power of two."""
    while len(values) > 1:
        values = [a.pick(range(2 * a.width), b) for a, b in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def is_traced(*operands: object) -> bool:
    return Value in map(type, operands)


def is_vector(*operands: object) -> bool:
    """Whether one is traced, and differs between lanes."""
    return any(isinstance(a, Value) and a.width > 1 for a in operands)
