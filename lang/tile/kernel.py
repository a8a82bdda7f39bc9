"""`@tile.kernel`: a Python function as the program of one CTA."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from lanewise.lang.codegen.builder import current
from lanewise.lang.program import CompiledKernel, Decorated, Parameters, alignment_of, const, scalar_argument
from lanewise.lang.storage import VECTOR_BYTES
from lanewise.lang.values.casts import constant
from lanewise.lang.values.dtypes import ArrayType, DType, as_dtype, dtype_of, f32, f64, i32, i64, is_integer, is_number
from lanewise.lang.values.facts import Facts
from lanewise.ptx.launches.arrays import as_array, is_array
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.tensor_map import TensorMap
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError
from lanewise.specs.host import methods_in_default_mode

from .arrays import AliasGroup, Array
from .errors import TileTypeError, TileUnsupportedFeatureError

_WARP_COUNTS = (1, 2, 4, 8, 16, 32)
_MAX_STAGES = 8
_MAX_EXTENT = 1 << 30  # so that the corner of a tile has 32 bits
_KNOWN_FACTOR = 256  # a kernel is compiled for the powers of two, up to this, that divide its extents and strides


@methods_in_default_mode
class TileKernel(Decorated):
    """A tile kernel. It is compiled for its arguments' types, ranks, alignments and unit strides, and its constants."""

    def __init__(self, function: Callable[..., None], warps: int, stages: int) -> None:
        super().__init__(function)
        if not is_integer(warps) or warps not in _WARP_COUNTS:
            raise InputError(f"warps is a power of two from 1 to 32, not {warps!r}")
        if not is_integer(stages) or not 1 <= stages <= _MAX_STAGES:
            raise InputError(f"stages is from 1 to {_MAX_STAGES}, not {stages!r}")
        self.warps, self.stages = int(warps), int(stages)

    def launch(self, grid: Any, /, *args: Any, arch: str = "sm_90", **keywords: Any) -> Launch:
        """Compile for these arguments, and return the launch of `grid` CTAs on them. Nothing runs yet."""
        program, arguments = self._build(arch, self.bind(args, keywords))
        return self.make_launch(program, grid, arguments)

    def build(self, *args: Any, arch: str = "sm_90", **keywords: Any) -> CompiledKernel:
        """Compile for these arguments. The result has the `.kernel`, and can `.explain()` its layouts and copies."""
        return self._build(arch, self.bind(args, keywords))[0]

    def _build(self, arch: str, values: dict[str, Any]) -> tuple[CompiledKernel, list[Any]]:
        arguments: list[Any] = []
        given = {name: value for name, value in values.items() if self.annotations.get(name) is not const}
        arrays = {name: as_array(value, name) for name, value in given.items() if is_array(value)}

        def declare(parameters: Parameters) -> dict[str, Any]:
            current().stages = self.stages
            seen, allocations = dict(values), _allocations(arrays)
            for name, value in given.items():
                if name in arrays:
                    seen[name] = self._array(name, arrays[name], allocations[name], parameters, arguments)
                elif value is not None:
                    dtype = self._scalar_type(name, value, any(a.dtype == np.float64 for a in arrays.values()))
                    arguments.append(scalar_argument(value, dtype, name))
                    seen[name] = parameters.scalar(name, dtype)
            return seen

        try:
            return self.translate(arch, (self.warps * WARP_SIZE, 1, 1), declare), arguments
        except (TileTypeError, TileUnsupportedFeatureError):
            raise
        except InputTypeError as error:
            raise TileTypeError(str(error)) from error.__cause__
        except UnsupportedError as error:
            raise TileUnsupportedFeatureError(str(error)) from error.__cause__

    def _scalar_type(self, name: str, value: Any, doubles: bool) -> DType:
        annotation = self.annotations.get(name)
        if not is_number(value) or isinstance(annotation, ArrayType):
            raise TileTypeError(f"{name} cannot be {value!r}: pass an array or a number, or annotate it as const")
        if isinstance(annotation, DType):
            return annotation
        return (f64 if doubles else f32) if annotation is float or isinstance(value, float) else dtype_of(value)

    def _array(
        self, name: str, array: np.ndarray, allocation: AliasGroup, parameters: Parameters, arguments: list[Any]
    ) -> Array:
        annotation = self.annotations.get(name)
        dtype = annotation.dtype if isinstance(annotation, ArrayType) else as_dtype(array.dtype)
        if dtype.dtype != array.dtype or isinstance(annotation, DType):
            raise TileTypeError(
                f"{name} is annotated {getattr(annotation, 'dtype', '')}, and is an array of {array.dtype}"
            )
        if any(stride % array.itemsize for stride in array.strides) or max(array.shape, default=0) > _MAX_EXTENT:
            raise InputError(f"{name} needs strides of whole elements, and extents of at most {_MAX_EXTENT}")

        def number(label: str, value: int, kind: DType, low: int) -> Any:
            arguments.append(value)
            high = _MAX_EXTENT if kind is i32 else 1 << 40
            return parameters.scalar(label, kind, Facts.of(low, high, math.gcd(value, _KNOWN_FACTOR)))

        arguments.append(array)
        base = parameters.pointer(name, alignment_of(array, name))
        shape = [number(f"{name}_shape{n}", extent, i32, 0) for n, extent in enumerate(array.shape)]
        strides = [
            constant(1, i64) if step == 1 else number(f"{name}_stride{n}", step, i64, -(1 << 40))
            for n, step in enumerate(stride // array.itemsize for stride in array.strides)
        ]
        return Array(name, dtype, base, tuple(shape), tuple(strides), allocation, _has_map(array))


def _has_map(array: np.ndarray) -> bool:
    ordered = array.transpose(np.argsort([stride == array.itemsize for stride in array.strides], kind="stable"))
    try:
        TensorMap(ordered, [1] * (array.ndim - 1) + [VECTOR_BYTES // array.itemsize])
    except InputError:
        return False
    return min(array.strides) > 0


def _allocations(arrays: dict[str, np.ndarray]) -> dict[str, AliasGroup]:
    """Arrays that may overlap get the same one."""
    found = {name: AliasGroup(number) for number, name in enumerate(arrays)}
    for name, array in arrays.items():
        for other in arrays:
            if np.may_share_memory(array, arrays[other]):
                old = found[other]
                found = {key: found[name] if value is old else value for key, value in found.items()}
    return found


@overload
def kernel(function: Callable[..., None], /, *, warps: int = 4, stages: int = 3) -> TileKernel: ...
@overload
def kernel(
    function: None = None, /, *, warps: int = 4, stages: int = 3
) -> Callable[[Callable[..., None]], TileKernel]: ...
def kernel(
    function: Callable[..., None] | None = None, /, *, warps: int = 4, stages: int = 3
) -> TileKernel | Callable[[Callable[..., None]], TileKernel]:
    """Mark a function as a tile kernel. A loop keeps `stages` buffers for each operand that it loads for mma."""
    if function is None:
        return lambda function: TileKernel(function, warps, stages)
    return TileKernel(function, warps, stages)
