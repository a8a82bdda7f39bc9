"""torch.cuda, as the simulated card answers it. Whatever is not given an answer here raises an error with its name."""

from __future__ import annotations

import sys
import threading
import traceback
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from lanewise.specs.architectures import (
    DEFAULT_SHARED_BYTES,
    MAX_CTA_THREADS,
    REGISTERS_PER_MULTIPROCESSOR,
    RESERVED_SHARED_BYTES,
    WARP_SIZE,
    Architecture,
    architecture,
)
from lanewise.specs.errors import InputError, UnsupportedError

from . import autocast, streams
from .memory import holds, is_on_card, put_on_card
from .placement import CARD, CPU, is_card
from .streams import DEFAULT_STREAM, CardEvent, Stream, current_stream, for_any_device, set_stream
from .tensors import OnCard, Propagation

if TYPE_CHECKING:
    from lanewise.backend.programs.hooks import Installation

_DO_NOTHING = (
    "init empty_cache ipc_collect reset_peak_memory_stats reset_accumulated_memory_stats "
    "reset_max_memory_allocated reset_max_memory_cached set_per_process_memory_fraction set_sync_debug_mode"
)
_ZERO = (
    "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved get_sync_debug_mode "
    "_exchange_device _maybe_exchange_device"
)
# These would fail with no word of which call it was, or reach a real card.
_NOT_PROVIDED = "CUDAGraph graph graph_pool_handle make_graphed_callables MemPool cudart current_blas_handle"
_TYPES = "Bool Byte Char Short Int Long Half BFloat16 Float Double"


def install(installation: Installation) -> None:
    arch, mode = architecture(installation.settings.arch), OnCard(installation)
    installation.mode = mode
    streams.install(installation.order)
    answers = {name: _own(name, answer) for name, answer in _answers(arch).items()}
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.graphs, torch.cuda.streams):
        for name in answers.keys() & vars(module).keys():
            setattr(module, name, answers[name])
    _install_accelerator(answers)
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(torch.cuda.nvtx, name, lambda *args: 0)
    torch.version.cuda = torch.version.cuda or "13.0"
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._scatter = lambda tensor, *args: (tensor.cuda(),)  # nn.DataParallel, over one card
    torch._C._gather = lambda tensors, dim, device: torch.cat(tensors, dim).to(CPU if device == -1 else CARD)
    torch.Generator = _Generator
    torch.Stream, torch.Event = for_any_device(torch.Stream, Stream), for_any_device(torch.Event, CardEvent)
    torch.Tensor.record_stream = lambda tensor, stream: None  # torch's takes only streams of its own
    _move_storages()
    torch.serialization.register_package(0, _saved_as, _loaded_to)
    autocast.install()
    _enter_everywhere(mode)


def _own(name: str, answer: Any) -> Any:
    """Dynamo tells torch's functions apart by identity, so no two may be one object."""
    if isinstance(answer, type) or not callable(answer):
        return answer

    def function(*args: Any, **kwargs: Any) -> Any:
        return answer(*args, **kwargs)

    function.__name__ = function.__qualname__ = name
    return function


def _answers(arch: Architecture) -> dict[str, Any]:
    properties = _properties(arch)

    def constant(value: object) -> Any:
        return lambda *args, **kwargs: value

    def about_card(value: object) -> Any:
        def answer(device: Any = None) -> object:
            _require_card(device)
            return value

        return answer

    return {
        **{name: constant(None) for name in _DO_NOTHING.split()},
        **{name: constant(0) for name in _ZERO.split()},
        **{name: _refusing(name) for name in _NOT_PROVIDED.split()},
        **{
            name: constant(True)
            for name in ("is_available", "is_initialized", "is_bf16_supported", "is_tf32_supported")
        },
        **{f"{name}Tensor": _TensorType(f"{name}Tensor", (), {"__module__": "torch.cuda"}) for name in _TYPES.split()},
        "is_current_stream_capturing": constant(False),
        "device_count": constant(1),
        "get_arch_list": constant([arch.name]),
        "get_device_name": about_card(properties.name),
        "get_device_capability": about_card((properties.major, properties.minor)),
        "get_device_properties": about_card(properties),
        "set_device": about_card(None),
        "mem_get_info": about_card((properties.total_memory, properties.total_memory)),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_summary": constant("lanewise's simulated card keeps no memory statistics"),
        "memory_snapshot": lambda *args, **kwargs: [],
        "synchronize": streams.synchronize,
        "current_stream": current_stream,
        "default_stream": about_card(DEFAULT_STREAM),
        "set_stream": set_stream,
        "stream": lambda stream: stream or nullcontext(),
        "Stream": Stream,
        "ExternalStream": Stream,
        "Event": CardEvent,
        "device": DeviceContext,
        "device_of": lambda tensor: nullcontext(),
        # One generator serves both devices.
        "default_generators": (torch.default_generator,),
        **dict.fromkeys(
            ("manual_seed", "manual_seed_all"), lambda seed: torch.default_generator.manual_seed(int(seed)) and None
        ),
        **dict.fromkeys(("seed", "seed_all"), lambda: torch.default_generator.seed() and None),
        "initial_seed": torch.default_generator.initial_seed,
        "get_rng_state": lambda device="cuda": torch.get_rng_state(),
        "set_rng_state": lambda state, device="cuda": torch.set_rng_state(state),
        "_lazy_init": _refuse_caller,
    }


def _properties(arch: Architecture) -> SimpleNamespace:
    major, minor = divmod(arch.number, 10)
    return SimpleNamespace(
        name=arch.product["name"],
        gcnArchName=arch.product["name"],
        major=major,
        minor=minor,
        total_memory=arch.product["memory_bytes"],
        L2_cache_size=arch.product["l2_bytes"],
        clock_rate=arch.product["clock_khz"],
        memory_clock_rate=arch.product["memory_clock_khz"],
        memory_bus_width=arch.product["memory_bus_bits"],
        multi_processor_count=arch.multiprocessors,
        warp_size=WARP_SIZE,
        max_threads_per_block=MAX_CTA_THREADS,
        max_threads_per_multi_processor=arch.warps_per_multiprocessor * WARP_SIZE,
        regs_per_multiprocessor=REGISTERS_PER_MULTIPROCESSOR,
        shared_memory_per_block=DEFAULT_SHARED_BYTES,
        shared_memory_per_block_optin=arch.shared_bytes,
        shared_memory_per_multiprocessor=arch.shared_bytes + RESERVED_SHARED_BYTES,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def _require_card(device: Any) -> None:
    if device is not None and device != -1 and not is_card(device):
        raise InputError(f"Expected a cuda device, but got: {device}")


def _refusing(name: str) -> type:
    """A class, since torch gives some of these to isinstance."""
    return type(name, (), {"__new__": lambda *args, **kwargs: _refuse(f"torch.cuda.{name}")})


def _refuse(name: str) -> NoReturn:
    raise UnsupportedError(f"{name} is not provided by lanewise's simulated card")


def _refuse_caller() -> NoReturn:
    """All that needs a real card starts by initialising it."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    inside = [frame for frame in frames if str(frame.f_globals.get("__name__")).startswith("torch.cuda")]
    if inside:
        _refuse(f"torch.cuda.{inside[-1].f_code.co_qualname}")
    own = next((f for f in frames if not str(f.f_globals.get("__name__")).startswith("lanewise.")), frames[0])
    _refuse(f"the use of CUDA at {own.f_code.co_filename}:{own.f_lineno}")


class DeviceContext:
    def __init__(self, device: Any) -> None:
        _require_card(device)
        self.idx = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


def _install_accelerator(answers: dict[str, Any]) -> None:
    """The same answers under torch's names for any device."""
    same = [
        "is_available",
        "device_count",
        "synchronize",
        "current_stream",
        "set_stream",
        "empty_cache",
        "memory_allocated",
    ]
    names: dict[str, Any] = {name: answers[name] for name in same}
    names |= dict.fromkeys(("current_device_index", "current_device_idx"), answers["current_device"])
    names |= dict.fromkeys(("set_device_index", "set_device_idx"), answers["set_device"])
    names |= {"device_index": DeviceContext, "current_accelerator": lambda *args, **kwargs: torch.device("cuda")}
    vars(torch.accelerator).update((name, _own(name, answer)) for name, answer in names.items())


class _TensorType(type):
    """Of torch.cuda.FloatTensor and its kin."""

    is_cuda = True

    @property
    def dtype(cls) -> Any:
        return getattr(torch, cls.__name__).dtype

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        _require_card(device)
        return torch.empty(0, dtype=cls.dtype, device=CARD).new(*args)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor) and instance.is_cuda and instance.dtype == cls.dtype


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):  # type: ignore[misc]
    def __new__(cls, device: Any = CPU) -> Any:
        return torch._C.Generator(CPU if is_card(device) else device)


def _move_storages() -> None:
    """A storage's methods go round the mode."""
    clone, to_cpu = torch.UntypedStorage.clone, torch.UntypedStorage.cpu

    def copy_on_card(storage: Any) -> Any:
        return _loaded_to(clone(storage), "cuda")

    def to_card(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
        _require_card(device)
        return storage if holds(storage) else copy_on_card(storage)

    torch.UntypedStorage.cuda = to_card
    torch.UntypedStorage.cpu = lambda storage: clone(storage) if holds(storage) else to_cpu(storage)
    torch.UntypedStorage.clone = lambda storage: copy_on_card(storage) if holds(storage) else clone(storage)


def _saved_as(storage: Any) -> str | None:
    return str(CARD) if holds(getattr(storage, "_untyped_storage", storage)) else None


def _loaded_to(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    _require_card(location)
    put_on_card(storage)
    return storage


def _enter_everywhere(mode: OnCard) -> None:
    """A mode belongs to its thread, and is off in the call that starts a backward pass."""
    start_thread, run_backward = threading.Thread._bootstrap_inner, torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def start_in_mode(thread: threading.Thread) -> None:
        with mode:
            start_thread(thread)

    def backward_in_mode(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        on_card = [isinstance(output, torch.Tensor) and is_on_card(output) for output in outputs]
        with mode.resumed():
            # The ones that torch makes for a scalar's gradient were made with the mode off.
            gradients = tuple(
                g.cuda() if moves and g is not None else g for g, moves in zip(gradients, on_card, strict=True)
            )
            with Propagation(mode) if any(on_card) else nullcontext():
                streams.synchronize()  # a card's pass orders itself with the streams of the forward one
                return run_backward(outputs, gradients, *args, **kwargs)

    threading.Thread._bootstrap_inner = start_in_mode  # type: ignore[attr-defined]
    torch.autograd._engine_run_backward = backward_in_mode
    mode.__enter__()
