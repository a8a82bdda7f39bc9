"""A @triton.jit function and its arguments as a launch, with no GPU."""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from lanewise.backend.errors import CompileError, MissingToolError
from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.arrays import address, as_array, is_array, root_address
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.tensor_map import TensorMap
from lanewise.specs.architectures import ARCHITECTURES, WARP_SIZE, target_number
from lanewise.specs.errors import InputError, InputTypeError, LanewiseError
from lanewise.specs.host import in_default_mode

from .compiled import key_cache_by_file, launch_of, require_supported, source_of

_SKIPPED_BY_AUTOTUNING = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")
_lock = threading.Lock()


@in_default_mode
def triton_launch(
    fn: Any, grid: Any, /, *args: Any, arch: str = "sm_90", fmad: bool | None = None, **constants: Any
) -> Launch:
    """The launch that `fn[grid](*args, **constants)` would make on `arch`, for CPU tensors or numpy arrays.

    `fmad` follows Triton's enable_fp_fusion, which is on unless it is turned off. Nothing can be timed here, so an
    autotuned kernel gets the first of its configurations that agrees with `constants` and fits the card.
    """
    try:
        import triton
    except ImportError:
        raise MissingToolError("Triton is not installed; install lanewise with its `triton` extra") from None
    number = target_number(arch)
    args, constants = tuple(map(_for_hooks, args)), {key: _for_hooks(value) for key, value in constants.items()}
    with _lock, _targeting(number):
        refusals: list[LanewiseError] = []
        for function, chosen in _choices(fn, args, constants):
            named = _bound(function, args, chosen)
            options = {key: value for key, value in chosen.items() if key not in named}
            given = {
                p.name: named[p.name] if p.is_constexpr else _stand_in(p.name, named[p.name]) for p in function.params
            }
            try:
                compiled = function.run(grid=None, warmup=True, **given, **options)
            except Exception as error:
                refusal = CompileError(f"Triton {triton.__version__} refused {function.__name__}: {_causes(error)}")
                if type(error).__name__ not in _SKIPPED_BY_AUTOTUNING:
                    raise refusal from error
                refusals.append(refusal)
                continue
            kernel = Kernel.from_text(compiled.asm["ptx"], compiled.metadata.name, source_of(compiled.src))
            values = [given[name] for name in compiled.src.signature]
            launch = launch_of(
                kernel, compiled.src, compiled.metadata, grid(named) if callable(grid) else grid, values, _array
            )
            launch.fmad = launch.fmad if fmad is None else fmad
            card = ARCHITECTURES.get(f"sm_{number}")
            if card is None or launch.shared_bytes <= card.shared_bytes:
                return launch
            refusals.append(
                InputError(f"a CTA needs {launch.shared_bytes} bytes of shared memory; {card} has {card.shared_bytes}")
            )
    raise refusals[0]


@contextlib.contextmanager
def _targeting(number: int) -> Iterator[None]:
    """Gives Triton a driver that only names the target, which is all that compiling asks of one."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    require_supported()
    earlier = driver._active
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", number, WARP_SIZE),
            get_current_device=lambda: f"lanewise sm_{number}",  # the key of Triton's cache of compiled kernels
            get_current_stream=lambda device: None,
        )
    )
    restore_keys = key_cache_by_file()
    try:
        yield
    finally:
        restore_keys()
        driver.set_active(earlier)


def _for_hooks(value: Any) -> Any:
    """A configuration's pre_hook sets a descriptor's block_shape."""
    if isinstance(value, TensorMap):
        value = copy.copy(value)
        value.block_shape = list(value.box)
    return value


def _choices(fn: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The JIT function under @triton.autotune and @triton.heuristics, with each set of constants that they can add."""
    from triton.runtime import Autotuner, Heuristics, JITFunction

    if isinstance(fn, JITFunction):
        yield fn, constants
        return
    if type(fn).__name__ == "InterpretedFunction":
        raise InputError("TRITON_INTERPRET is set, so Triton compiles nothing; unset it")
    if not isinstance(fn, Autotuner | Heuristics):
        raise InputTypeError(f"triton_launch takes a @triton.jit function, not a {type(fn).__name__}")
    positional = dict(zip(fn.arg_names, args, strict=False))
    if isinstance(fn, Heuristics):
        for name, heuristic in fn.values.items():
            constants = {**constants, name: heuristic({**positional, **constants})}
        yield from _choices(fn.fn, args, constants)
        return
    for config in _configurations(fn, positional, constants):
        chosen = {**config.all_kwargs(), **constants}
        if len(fn.configs) > 1:
            _reset(fn, {**positional, **chosen})
        if config.pre_hook:
            config.pre_hook({**positional, **chosen})
        yield from _choices(fn.fn, args, chosen)


def _configurations(tuner: Any, positional: dict[str, Any], constants: dict[str, Any]) -> list[Any]:
    tuner.nargs = positional
    try:
        configs = tuner.prune_configs(constants) if len(tuner.configs) > 1 else tuner.configs
    finally:
        tuner.nargs = None
    agreeing = [c for c in configs if all(constants.get(key, value) == value for key, value in c.all_kwargs().items())]
    return agreeing or configs


def _reset(tuner: Any, named: dict[str, Any]) -> None:
    """What the autotuner does between its trials and the launch that counts."""
    if tuner.user_defined_pre_hook:
        tuner.pre_hook(named, reset_only=True)
        return
    for name in tuner.reset_to_zero:
        as_array(named[name], name)[...] = 0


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
        if value.ftz or value.interleave or value.im2col:
            raise InputError(f"{name} is a tensor map with ftz, interleave or im2col, which Triton does not take")
        # Triton's own descriptor takes only torch tensors, and checks them as it is made.
        descriptor = object.__new__(TensorDescriptor)
        descriptor.base = _Pointer(value.array, value.element.dtype)
        descriptor.shape, descriptor.strides, descriptor.block_shape = (
            value.shape,
            value.strides,
            list(vars(value).get("block_shape", value.box)),
        )
        if hasattr(TensorDescriptor, "round_f32_to_tf32"):
            descriptor.round_f32_to_tf32 = value.element.name == "tf32"
        descriptor.padding = "nan" if value.nan_fill else "zero"
        return descriptor
    if isinstance(value, np.generic):
        return value.item()
    return _Pointer(as_array(value, name)) if is_array(value) else value


def _array(name: str, value: Any) -> Any:
    """A descriptor's base is still the caller's tensor, or Triton's wrapper of one."""
    value = _stand_in(name, value)
    return value.array if isinstance(value, _Pointer) else value


def _causes(error: BaseException) -> str:
    """Triton reports an error in a called function as a chain, with the reason last."""
    cause = error.__cause__
    own = str(error) or repr(error)
    return f"{own}\n{_causes(cause)}" if cause and str(cause) not in own else own
