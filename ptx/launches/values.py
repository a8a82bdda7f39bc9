"""The forms that an argument takes, and the check of each against its parameter."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.ptx.ir import Variable
from lanewise.ptx.limits import MAX_SCRATCH_BYTES
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.types import is_extension

from .addresses import POINTER_BYTES
from .arrays import as_array, is_array
from .tensor_map import TENSOR_MAP_BYTES, TensorMap


@dataclass(frozen=True, eq=False)
class Scratch:
    """A pointer to zeroed bytes that are never compared."""

    nbytes: int

    def __post_init__(self) -> None:
        if type(self.nbytes) is not int or not 0 <= self.nbytes <= MAX_SCRATCH_BYTES:
            raise InputError(f"scratch memory is 0 to {MAX_SCRATCH_BYTES} bytes, not {self.nbytes!r}")


class Struct:
    """A struct passed by value: its bytes, with pointers to arrays and tensor maps written over them at offsets."""

    def __init__(
        self,
        data: Any,
        pointers: Mapping[int, Any] | None = None,
        tensor_maps: Mapping[int, TensorMap] | None = None,
    ) -> None:
        try:
            self.data = data.tobytes() if isinstance(data, np.generic) else memoryview(data).tobytes()
        except (TypeError, ValueError):
            raise InputTypeError(f"a struct is made from bytes, not {type(data).__name__}") from None
        if not all(isinstance(fields, Mapping | None) for fields in (pointers, tensor_maps)):
            raise InputTypeError("a struct's pointers and tensor maps are dicts whose keys are byte offsets")
        self.pointers = {at: as_array(array, f"a struct's pointer at {at}") for at, array in (pointers or {}).items()}
        self.tensor_maps = dict(tensor_maps or {})
        if not all(isinstance(tensor_map, TensorMap) for tensor_map in self.tensor_maps.values()):
            raise InputTypeError("a struct's tensor maps must each be a TensorMap")
        self._check_places()

    def __repr__(self) -> str:
        return f"<Struct of {len(self.data)} bytes>"

    def _check_places(self) -> None:
        places = [(at, POINTER_BYTES, "pointer") for at in self.pointers]
        places += [(at, TENSOR_MAP_BYTES, "tensor map") for at in self.tensor_maps]
        if not all(isinstance(at, int | np.integer) for at, _, _ in places):
            raise InputTypeError("offsets in a struct must be integers")
        end = 0
        for at, size, kind in sorted(places):
            if not 0 <= at <= len(self.data) - size:
                raise InputError(f"the {kind} at offset {at} is outside its struct of {len(self.data)} bytes")
            if at < end:
                raise InputError(f"the {kind} at offset {at} of a struct overlaps the field before it")
            end = at + size


Argument = np.ndarray | np.generic | TensorMap | Struct | Scratch | None


def arrays_in(argument: Argument) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays that an argument points to, each with a suffix that tells it from the others."""
    if isinstance(argument, np.ndarray):
        yield "", argument
    elif isinstance(argument, TensorMap):
        yield "", argument.array
    elif isinstance(argument, Struct):
        yield from ((f"_{at}", array) for at, array in argument.pointers.items())
        yield from ((f"_{at}", tensor_map.array) for at, tensor_map in argument.tensor_maps.items())


def with_arrays(argument: Argument, replace: Callable[[np.ndarray], np.ndarray]) -> Argument:
    if isinstance(argument, np.ndarray):
        return replace(argument)
    if isinstance(argument, TensorMap):
        return argument.over(replace(argument.array))
    if isinstance(argument, Struct):
        pointers = {at: replace(array) for at, array in argument.pointers.items()}
        return Struct(argument.data, pointers, {at: m.over(replace(m.array)) for at, m in argument.tensor_maps.items()})
    return argument


def convert(value: Any, parameter: Variable, what: str) -> Argument:
    """`value` as an argument of exactly the parameter's size. `what` names the parameter in errors."""
    if isinstance(value, bytes | bytearray | np.void | ctypes.Structure):
        value = Struct(value)
    if isinstance(value, Struct | TensorMap):
        size = len(value.data) if isinstance(value, Struct) else TENSOR_MAP_BYTES
        if size != parameter.size:
            raise InputTypeError(f"{what} takes {parameter.size} bytes, and this {type(value).__name__} has {size}")
        return value
    if value is None or isinstance(value, Scratch) or is_array(value):
        if parameter.size != POINTER_BYTES or parameter.type.kind == "float":
            raise InputTypeError(f"{what} is not a pointer, so it cannot take {_kind(value)}")
        return as_array(value, what) if is_array(value) else value
    if isinstance(value, int | np.integer | np.bool_):
        return _from_integer(value, parameter, what)
    if isinstance(value, float | np.floating) or (isinstance(value, np.generic) and is_extension(value.dtype)):
        return _from_float(value, parameter, what)
    raise InputTypeError(f"{what} cannot take {_kind(value)}; pass an array, a number, None, a TensorMap or a Struct")


def _kind(value: object) -> str:
    return "None" if value is None else "an array" if is_array(value) else f"a {type(value).__name__}"


def _from_integer(value: Any, parameter: Variable, what: str) -> np.generic:
    if parameter.type.kind == "float" and not parameter.shape:
        return _from_float(int(value), parameter, what)
    if parameter.size not in (1, 2, 4, 8):
        raise InputTypeError(f"{what} takes {parameter.size} bytes, not an integer")
    if ".ptr" in "".join(parameter.attributes) and value:
        raise InputTypeError(f"{what} is a pointer; pass an array or None, not the integer {value}")
    number, bits = int(value), 8 * parameter.size
    if not -(1 << bits - 1) <= number < 1 << bits:
        shown = number if number.bit_length() <= 128 else f"an integer of {number.bit_length()} bits"
        raise InputError(f"{what} has {bits} bits, and {shown} does not fit")
    if isinstance(value, np.integer) and value.itemsize == parameter.size:
        return value
    return np.dtype(f"{'u' if number >> bits - 1 > 0 else 'i'}{parameter.size}").type(number)


def _from_float(value: Any, parameter: Variable, what: str) -> np.generic:
    kind, size = parameter.type.kind, parameter.size
    exact = isinstance(value, np.generic) and value.itemsize == size
    # Compilers declare half-precision parameters as plain 16-bit integers, or as bytes.
    if exact and (kind == "bits" or (kind != "float" and size <= 2)):
        return value
    if kind == "float" and not parameter.shape and parameter.type.dtype is not None:
        dtype = parameter.type.dtype
    elif kind == "bits" and size in (4, 8) and not parameter.shape:
        dtype = np.dtype(f"f{size}")
    elif size <= 2 or parameter.shape:
        raise InputTypeError(f"{what} does not say its float type; pass a numpy scalar or a Struct of {size} bytes")
    else:
        raise InputTypeError(f"{what} is an integer, so it cannot take the float {value}")
    try:
        with np.errstate(over="ignore"):
            converted = value if exact and value.dtype == dtype else dtype.type(float(value))
        if math.isfinite(converted) or not math.isfinite(value):
            return converted
    except OverflowError:
        pass
    raise InputError(f"{what} is a {dtype.name}, and the value given is too large for one")
