"""What Triton's launcher does with a compiled kernel and its arguments, for Triton 3.6 to 3.9."""

from __future__ import annotations

import hashlib
import linecache
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from lanewise.ptx.ir import Instruction
from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.tensor_map import SWIZZLES, TensorMap
from lanewise.ptx.launches.values import Scratch
from lanewise.sim.engine.tensor_maps import ELEMENTS
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError, UnsupportedError
from lanewise.specs.types import TYPES

_FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "fp64": np.float64}
# Options of ptxas that change no result, by their long and short names.
_HARMLESS = (
    "--verbose",
    "-v",
    "--maxrregcount",
    "-maxrregcount",
    "--warn",
    "-warn",
    "--generate-line-info",
    "-lineinfo",
)

# The array behind a pointer argument of this name, or anything else that a launch takes for a pointer.
Resolve = Callable[[str, Any], Any]


def require_supported() -> None:
    from triton import __version__

    if tuple(map(int, __version__.split(".")[:2])) < (3, 6):
        raise UnsupportedError(f"Triton {__version__} is too old; lanewise is tested with 3.6 to 3.9")


def source_of(src: Any) -> str | None:
    """The text of the file that a kernel was written in."""
    code = getattr(getattr(getattr(src, "fn", None), "fn", None), "__code__", None)
    return "".join(linecache.getlines(code.co_filename)) or None if code else None


def key_cache_by_file() -> Callable[[], None]:
    """Triton's cache knows a kernel by its text, so PTX from it can name the file of another checkout. This adds the
    file to the key, and returns what undoes that."""
    from triton.compiler import ASTSource

    plain = ASTSource.hash

    def with_file(src: Any) -> str:
        return hashlib.sha256(f"{plain(src)} {src.fn.fn.__code__.co_filename!a}".encode()).hexdigest()

    ASTSource.hash = with_file
    return lambda: setattr(ASTSource, "hash", plain)


def fuses(metadata: Any) -> bool:
    """Whether ptxas may contract. It takes the last of its options."""
    fused = bool(metadata.enable_fp_fusion)
    words = (getattr(metadata, "ptx_options", None) or "").replace("fmad ", "fmad=").split()
    for word in words:
        if word.lstrip("-") in ("fmad=true", "fmad=false"):
            fused = word.endswith("true")
        elif word.startswith("-") and not word.startswith(_HARMLESS):
            raise UnsupportedError(f"what the ptxas option {word} does to a kernel's results is not modelled")
    return fused


def launch_of(kernel: Kernel, src: Any, metadata: Any, grid: Any, args: Sequence[Any], resolve: Resolve) -> Launch:
    """`args` has a value for each name in the signature, constants too."""
    sizes = _grid(grid, metadata.num_ctas)
    flat = _Flattener(list(getattr(metadata, "tensordesc_meta", None) or ()), resolve)
    names = src.signature if hasattr(src, "fn") else (f"arg{index}" for index in src.signature)
    passed = [pair for named in zip(names, src.signature.values(), args, strict=True) for pair in flat.of(*named)]
    # Triton appends pointers to scratch memory: its own, and its profiler's.
    scratch = [getattr(metadata, f"{kind}_scratch_size", 0) * math.prod(sizes) for kind in ("global", "profile")]
    passed += [(None, Scratch(size) if size else None) for size in scratch[: len(kernel.parameters) - len(passed)]]
    if not all(sizes):
        kernel, sizes = _doing_nothing(kernel), (metadata.num_ctas,)
    launch = Launch(
        kernel,
        sizes,
        metadata.num_warps * WARP_SIZE,
        [value for _, value in passed],
        metadata.shared,
        metadata.num_ctas,
        fuses(metadata),
        buffers=flat.buffers,
        cooperative=bool(metadata.launch_cooperative_grid),
    )
    launch.notes["parameters"] = [name for name, _ in passed]
    if getattr(metadata, "launch_pdl", False):
        launch.notes["dependent"] = True
    return launch


def _grid(grid: Any, ctas: int) -> tuple[int, ...]:
    sizes = tuple(grid) if isinstance(grid, tuple | list) else (grid,)
    if not sizes or not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise InputError(f"a grid is one to three integers, none negative, not {grid!r}")
    return int(sizes[0]) * ctas, *map(int, sizes[1:])


def _doing_nothing(kernel: Kernel) -> Kernel:
    """Triton launches nothing for an empty grid. A launch has at least one CTA, which then returns at once."""
    function = replace(kernel.function, variables=(), body=(Instruction("ret"),))
    return Kernel.from_module(replace(kernel.module, variables=(), functions=(function,)))


class _Flattener:
    """Turns Triton's arguments into the PTX entry's, each with a name."""

    def __init__(self, descriptors: list[dict[str, Any]], resolve: Resolve) -> None:
        self.buffers: dict[str, np.ndarray] = {}
        self._descriptors, self._resolve = descriptors, resolve

    def of(self, name: str, kind: Any, value: Any) -> Iterator[tuple[str | None, Any]]:
        if isinstance(kind, tuple):
            for index, (inner, item) in enumerate(zip(kind, value, strict=True)):
                yield from self.of(f"{name}_{index}", inner, item)
        elif kind.startswith("tensordesc"):
            yield from self._descriptor(name, value)
        elif kind.startswith("*"):
            yield name, self._pointer(name, value)
        elif kind in _FLOATS:
            with np.errstate(over="ignore"):
                yield name, _FLOATS[kind](value)
        elif kind != "constexpr":
            yield name, value

    def _pointer(self, name: str, value: Any) -> Any:
        found = self._resolve(name, value)
        if isinstance(found, np.ndarray):
            self.buffers[name] = found
        return found

    def _descriptor(self, name: str, descriptor: Any) -> Iterator[tuple[str | None, Any]]:
        array, nan_fill = self._pointer(name, descriptor.base), descriptor.padding == "nan"
        rounds = getattr(descriptor, "round_f32_to_tf32", None)  # from Triton 3.7 on
        sizes = [(f"{name}_shape_{i}", int(extent)) for i, extent in enumerate(descriptor.shape)]
        sizes += [(f"{name}_stride_{i}", int(stride)) for i, stride in enumerate(descriptor.strides)]
        if not self._descriptors:  # before sm_90 there is no TMA, and the kernel does its own addressing
            flags = [nan_fill] if rounds is None else [nan_fill, rounds]
            yield from ((name, array), *sizes, *((None, value) for value in (*flags, *(size for _, size in sizes))))
            return
        chosen = self._descriptors.pop(0)
        if chosen["fp4_padded"]:
            raise UnsupportedError(f"{name} is a descriptor of padded fp4, which is not modelled")
        corners = (
            (descriptor.pixel_box_lower_corner, descriptor.pixel_box_upper_corner) if chosen.get("is_im2col") else None
        )
        element = "tf32" if rounds else ELEMENTS[chosen["elem_type"]]
        tensor_map = TensorMap(
            array,
            chosen["block_size"],
            SWIZZLES[chosen["swizzle"]],
            shape=descriptor.shape,
            strides=descriptor.strides,
            dtype=element if element == "tf32" else TYPES[element].dtype,
            element_strides=descriptor.element_strides if corners else None,
            nan_fill=nan_fill,
            im2col=corners,
        )
        yield from ((name, tensor_map), *sizes)
