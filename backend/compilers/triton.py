"""A @triton.jit function and its arguments as a launch, with no GPU."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import math
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from lanewise.backend.errors import CompileError, MissingToolError
from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.arrays import address, as_array, is_array, root_address
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.tensor_map import SWIZZLES, TensorMap
from lanewise.ptx.launches.values import Scratch
from lanewise.specs.architectures import WARP_SIZE, target_number
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError

_FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "fp64": np.float64}
_TF32_ELEMENT = 11  # in Triton's metadata for a tensor descriptor
_lock = threading.Lock()


def triton_launch(
    fn: Any, grid: Any, /, *args: Any, arch: str = "sm_90", fmad: bool | None = None, **constants: Any
) -> Launch:
    """The launch that `fn[grid](*args, **constants)` would make on `arch`, for CPU tensors or numpy arrays.

    `fmad` follows Triton's enable_fp_fusion, which is on unless it is turned off. Nothing can be timed here, so an
    autotuned kernel gets the first of its configurations that agrees with `constants`.
    """
    try:
        import triton
    except ImportError:
        raise MissingToolError("Triton is not installed; install lanewise with its `triton` extra") from None
    number = target_number(arch)
    with _lock, _targeting(number):
        function, constants = _unwrapped(fn, args, constants)
        named = _bound(function, args, constants)
        options = {key: value for key, value in constants.items() if key not in named}
        stand_ins = {
            p.name: named[p.name] if p.is_constexpr else _stand_in(p.name, named[p.name]) for p in function.params
        }
        try:
            compiled = function.run(grid=None, warmup=True, **stand_ins, **options)
        except Exception as error:
            raise CompileError(f"Triton {triton.__version__} refused {function.__name__}: {_causes(error)}") from error

    metadata = compiled.metadata
    kernel = Kernel.from_text(compiled.asm["ptx"], metadata.name, _source(function))
    sizes = _grid(grid(named) if callable(grid) else grid, metadata.num_ctas)
    flat = _Flattener(list(getattr(metadata, "tensordesc_meta", None) or ()))
    names: list[str | None] = []
    for name, kind in compiled.src.signature.items():
        flat.add(name, kind, stand_ins[name])
        names += [name] * (len(flat.values) - len(names))
    # Triton appends pointers to scratch memory: its own, and in later releases its profiler's.
    hidden = [getattr(metadata, f"{kind}_scratch_size", 0) * math.prod(sizes) for kind in ("global", "profile")]
    flat.values += [Scratch(size) if size else None for size in hidden[: len(kernel.parameters) - len(flat.values)]]
    fused = metadata.enable_fp_fusion if fmad is None else fmad
    block, cluster = metadata.num_warps * WARP_SIZE, metadata.num_ctas
    launch = Launch(kernel, sizes, block, flat.values, metadata.shared, cluster, fused, buffers=flat.buffers)
    launch.notes["parameters"] = names + [None] * (len(flat.values) - len(names))
    return launch


@contextlib.contextmanager
def _targeting(number: int) -> Iterator[None]:
    """Gives Triton a driver that only names the target, which is all that compiling asks of one."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    if not hasattr(driver, "_active"):
        raise UnsupportedError("this release of Triton is not supported; lanewise is tested with 3.6")
    earlier = driver._active
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", number, WARP_SIZE),
            get_current_device=lambda: f"lanewise sm_{number}",  # the key of Triton's cache of compiled kernels
            get_current_stream=lambda device: None,
        )
    )
    try:
        yield
    finally:
        driver.set_active(earlier)


def _unwrapped(fn: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The JIT function under @triton.autotune and @triton.heuristics, and the constants that they add."""
    from triton.runtime import Autotuner, Heuristics, JITFunction

    constants = dict(constants)
    while isinstance(fn, Autotuner | Heuristics):
        positional = dict(zip(fn.arg_names, args, strict=False))
        if isinstance(fn, Heuristics):
            for name, heuristic in fn.values.items():
                constants[name] = heuristic({**positional, **constants})
        else:
            config = _configuration(fn, positional, constants)
            constants = {**config.all_kwargs(), **constants}
            if config.pre_hook:
                config.pre_hook({**positional, **constants})
        fn = fn.fn
    if type(fn).__name__ == "InterpretedFunction":
        raise InputError("TRITON_INTERPRET is set, so Triton compiles nothing; unset it")
    if not isinstance(fn, JITFunction):
        raise InputTypeError(f"triton_launch takes a @triton.jit function, not a {type(fn).__name__}")
    return fn, constants


def _configuration(tuner: Any, positional: dict[str, Any], constants: dict[str, Any]) -> Any:
    tuner.nargs = positional
    try:
        configs = tuner.prune_configs(constants) if len(tuner.configs) > 1 else tuner.configs
    finally:
        tuner.nargs = None
    agreeing = (c for c in configs if all(constants.get(key, value) == value for key, value in c.all_kwargs().items()))
    return next(agreeing, configs[0])


def _bound(function: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in constants.items() if name in function.arg_names}
    try:
        bound = inspect.signature(function.fn).bind(*args, **own)
    except TypeError as error:
        raise InputTypeError(f"{function.__name__}: {error}") from None
    bound.apply_defaults()
    return dict(bound.arguments)


class _Pointer:
    """An array as Triton specialises on it: by its type, and by the alignment that it would have on a GPU."""

    def __init__(self, array: np.ndarray, dtype: Any = None) -> None:
        self.array, self.dtype = array, array.dtype if dtype is None else dtype

    def data_ptr(self) -> int:
        return address(self.array) - root_address(self.array)


def _stand_in(name: str, value: Any) -> Any:
    from triton.runtime.jit import TensorWrapper
    from triton.tools.tensor_descriptor import TensorDescriptor

    if isinstance(value, tuple):
        items = [_stand_in(name, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, TensorWrapper):
        return _Pointer(as_array(value.base, name), value.dtype)
    if isinstance(value, TensorMap):
        # Triton's own descriptor takes only torch tensors, and checks them as it is made.
        descriptor = object.__new__(TensorDescriptor)
        descriptor.base = _Pointer(value.array, value.element.dtype)
        descriptor.shape, descriptor.strides, descriptor.block_shape = value.shape, value.strides, list(value.box)
        descriptor.padding = "nan" if value.nan_fill else "zero"
        return descriptor
    if isinstance(value, np.generic):
        return value.item()
    return _Pointer(as_array(value, name)) if is_array(value) else value


class _Flattener:
    """Turns Triton's arguments into the PTX entry's, as Triton's launcher does."""

    def __init__(self, descriptors: list[dict[str, Any]]) -> None:
        self.values: list[Any] = []
        self.buffers: dict[str, np.ndarray] = {}
        self._descriptors = descriptors

    def add(self, name: str, kind: Any, value: Any) -> None:
        if isinstance(kind, tuple):
            for index, (inner, item) in enumerate(zip(kind, value, strict=True)):
                self.add(f"{name}_{index}", inner, item)
        elif kind.startswith("tensordesc"):
            self._add_descriptor(name, value)
        elif isinstance(value, _Pointer):
            self.values.append(self._buffer(name, value))
        elif kind in _FLOATS:
            with np.errstate(over="ignore"):
                self.values.append(_FLOATS[kind](value))
        elif kind != "constexpr":
            self.values.append(value)

    def _buffer(self, name: str, value: Any) -> np.ndarray:
        self.buffers[name] = value.array if isinstance(value, _Pointer) else as_array(value, name)
        return self.buffers[name]

    def _add_descriptor(self, name: str, descriptor: Any) -> None:
        array, shape, strides = self._buffer(name, descriptor.base), descriptor.shape, descriptor.strides
        nan_fill = descriptor.padding == "nan"
        if not self._descriptors:  # before sm_90 there is no TMA, and the kernel does its own addressing
            self.values += [array, *shape, *strides, nan_fill, *shape, *strides]
            return
        chosen = self._descriptors.pop(0)
        dtype = descriptor.base.dtype if isinstance(descriptor.base, _Pointer) else array.dtype
        tensor_map = TensorMap(
            array,
            chosen["block_size"],
            SWIZZLES[chosen["swizzle"]],
            shape=shape,
            strides=strides,
            dtype="tf32" if chosen["elem_type"] == _TF32_ELEMENT else dtype,
            nan_fill=nan_fill,
        )
        self.values += [tensor_map, *shape, *strides]


def _grid(grid: Any, ctas: int) -> tuple[int, ...]:
    sizes = tuple(grid) if isinstance(grid, tuple | list) else (grid,)
    if not sizes or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise InputError(f"a grid is one to three positive integers, not {grid!r}")
    return int(sizes[0]) * ctas, *map(int, sizes[1:])


def _source(function: Any) -> str | None:
    return "".join(linecache.getlines(function.fn.__code__.co_filename)) or None


def _causes(error: BaseException) -> str:
    """Triton reports an error in a called function as a chain, with the reason last."""
    cause = error.__cause__
    own = str(error) or repr(error)
    return f"{own}\n{_causes(cause)}" if cause and str(cause) not in own else own
