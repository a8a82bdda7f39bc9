"""`@lw.kernel`: a Python function as the program of one thread."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, overload

import numpy as np

from lanewise.lang.buffers import global_buffer
from lanewise.lang.program import (
    CompiledKernel,
    Decorated,
    Parameters,
    alignment_of,
    block_shape,
    cluster_shape,
    const,
    scalar_argument,
)
from lanewise.lang.storage import VECTOR_BYTES, Storage
from lanewise.lang.values.dtypes import ArrayType, DType, as_dtype, i32, is_integer
from lanewise.lang.values.facts import Facts
from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.arrays import as_array
from lanewise.ptx.launches.launch import Launch
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.host import methods_in_default_mode

MAX_ELEMENTS = i32.limits[1]  # indices have 32 bits


@methods_in_default_mode
class KernelFunction(Decorated):
    """A thread-level kernel, ready to be compiled for an architecture and a set of constants."""

    def __init__(self, function: Callable[..., None], threads: Any, cluster: Any = 1) -> None:
        super().__init__(function)
        self.threads, self.cluster = threads, cluster
        self.types = {name: self._type(name) for name in self.signature.parameters}
        self.arrays = {name: kind for name, kind in self.types.items() if isinstance(kind, ArrayType)}
        self.extents = {e: None for kind in self.arrays.values() for e in kind.shape or () if isinstance(e, str)}
        for extent in self.extents:
            if self.types.get(extent, const) not in (const, i32):
                self.refuse(f"{extent} is the extent of an array, so as a parameter it is lw.i32 or lw.const")
        for option, size, check in (("threads", threads, block_shape), ("cluster", cluster, cluster_shape)):
            if not isinstance(size, str):
                check(size)
            elif self.types.get(size) is not const:
                self.refuse(f"{option}={size!r} has to name an lw.const parameter")

    def _type(self, name: str) -> Any:
        annotation = self.annotations.get(name)
        if annotation is const or isinstance(annotation, ArrayType | DType):
            return annotation
        if annotation not in (int, float, bool):
            self.refuse(f"annotate {name} as an array (lw.f32[16, 8] or lw.f32[:]), a scalar (lw.i32) or lw.const")
        return as_dtype(annotation)

    def compile(self, arch: str = "sm_90", **constants: Any) -> Kernel:
        """The PTX for an architecture. Arrays are taken to start at multiples of 16 bytes."""
        return self.build(arch, **constants).kernel

    def build(self, arch: str = "sm_90", **constants: Any) -> CompiledKernel:
        """The same, with the launch's shared memory and a record of every copy."""
        defaults = {name: p.default for name, p in self.signature.parameters.items() if p.default is not p.empty}
        wanted = [name for name in {**self.types, **self.extents} if self.types.get(name, const) is const]
        missing = [name for name in wanted if name not in constants and name not in defaults]
        if missing or set(constants) - set(wanted):
            problem = f"{missing[0]} has no value" if missing else f"{min(set(constants) - set(wanted))} is not one"
            raise InputTypeError(f"the constants of {self.name} are ({', '.join(wanted)}), and {problem}")
        return self._build(arch, defaults | constants, {})

    def launch(self, grid: Any, /, *args: Any, arch: str = "sm_90", **keywords: Any) -> Launch:
        """Compile for these arguments, and return the launch of `grid` CTAs on them. Nothing runs yet."""
        values = self.bind(args, keywords)
        given = {*list(self.types)[: len(args)], *keywords}
        values = {name: value for name, value in values.items() if name in given or name not in self.extents}
        arrays = {name: as_array(values[name], name) for name in self.arrays}
        for name, array in arrays.items():
            self._check(name, array, values)
        arguments = [
            arrays[name] if name in arrays else scalar_argument(values[name], kind, name)
            for name, kind in self.types.items()
            if kind is not const
        ]
        alignments = {name: alignment_of(array, name) for name, array in arrays.items()}
        return self.make_launch(self._build(arch, values, alignments), grid, arguments)

    def _check(self, name: str, array: np.ndarray, values: dict[str, Any]) -> None:
        """Hold an array to its annotation. An extent's name gets its value from the first array that has it."""
        dtype, shape = self.arrays[name].dtype, self.arrays[name].shape
        if array.dtype != dtype.dtype:
            raise InputTypeError(f"{name} is declared {dtype}, and the array is {array.dtype}; convert it with astype")
        if not array.flags.c_contiguous:
            raise InputError(f"{name} has to be contiguous in row-major order; pass np.ascontiguousarray({name})")
        if array.size > MAX_ELEMENTS:
            raise InputError(f"{name} has {array.size} elements, and the limit is {MAX_ELEMENTS}")
        if shape is not None:
            pairs = zip(shape, array.shape, strict=False)
            expected = tuple(values.setdefault(e, actual) if isinstance(e, str) else e for e, actual in pairs)
            if len(shape) != array.ndim or expected != array.shape:
                declared = ", ".join(f"{e}={values[e]}" if e in values else str(e) for e in shape)
                raise InputError(f"{name} is declared with shape ({declared}), and the array has {array.shape}")

    def _build(self, arch: str, values: dict[str, Any], alignments: dict[str, int]) -> CompiledKernel:
        for extent in self.extents:
            if self.types.get(extent, const) is const and not (is_integer(values[extent]) and values[extent] > 0):
                raise InputError(f"the extent {extent} has to be a positive integer, not {values[extent]!r}")

        def declare(parameters: Parameters) -> dict[str, Any]:
            seen = dict(values)
            for name, kind in self.types.items():
                if isinstance(kind, DType):
                    seen[name] = parameters.scalar(name, kind, Facts(0, MAX_ELEMENTS) if name in self.extents else None)
                elif kind is not const:
                    seen[name] = parameters.pointer(name, alignments.get(name, VECTOR_BYTES))
            for name, kind in self.arrays.items():
                shape = [seen[e] if isinstance(e, str) else e for e in kind.shape] if kind.shape else [None]
                seen[name] = global_buffer(Storage(name, "global", is_named=True), kind.dtype, seen[name], shape)
            return {name: seen[name] for name in self.types}

        threads, cluster = (values[size] if isinstance(size, str) else size for size in (self.threads, self.cluster))
        return self.translate(arch, block_shape(threads), declare, cluster_shape(cluster))


@overload
def kernel(function: Callable[..., None], /, *, threads: Any = 32, cluster: Any = 1) -> KernelFunction: ...
@overload
def kernel(
    function: None = None, /, *, threads: Any = 32, cluster: Any = 1
) -> Callable[[Callable[..., None]], KernelFunction]: ...
def kernel(
    function: Callable[..., None] | None = None, /, *, threads: Any = 32, cluster: Any = 1
) -> KernelFunction | Callable[[Callable[..., None]], KernelFunction]:
    """Mark a function as a kernel. `threads` is the CTA's size or shape, and `cluster` that of a cluster, in CTAs.

    Either may be the name of a constant that gives it.
    """
    if function is None:
        return lambda function: KernelFunction(function, threads, cluster)
    return KernelFunction(function, threads, cluster)


def unroll(items: Iterable[Any]) -> list[Any]:
    """`for i in lw.unroll(range(n))` always unrolls, so that `i` is a Python int."""
    return list(items)
