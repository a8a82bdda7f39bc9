"""A driver for Triton whose card is the session's device. JIT, Gluon, autotuning and Inductor all launch through it."""

from __future__ import annotations

import dataclasses
import functools
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel
from triton.runtime import _allocation

from lanewise.ptx.launches.addresses import window_of
from lanewise.specs.architectures import MAX_CTA_THREADS, REGISTERS_PER_MULTIPROCESSOR, WARP_SIZE, architecture
from lanewise.specs.errors import InputError, UnsupportedError

from . import triton_cublas, triton_timing

if TYPE_CHECKING:
    from lanewise.sim.device.module import LoadedModule
    from lanewise.sim.device.order import Moment

    from .hooks import Installation


def install(installation: Installation) -> None:
    from lanewise.backend.triton.compiled import key_cache_by_file

    class InstalledDriver(SimulatedDriver):
        def __init__(self) -> None:
            super().__init__(installation)

    backends["nvidia"] = dataclasses.replace(backends["nvidia"], driver=InstalledDriver)
    triton.runtime.driver._default = triton.runtime.driver._active = None
    triton_timing.install(installation)
    triton_cublas.install()
    key_cache_by_file()
    load = CompiledKernel._init_handles

    @functools.wraps(load)
    def load_with_ptx(kernel: Any) -> None:
        """Triton gives its driver only the cubin."""
        if kernel.module is None:
            triton.runtime.driver.active.utils.ptx[kernel.kernel] = kernel.asm.get("ptx"), kernel.src
            load(kernel)

    CompiledKernel._init_handles = load_with_ptx


class SimulatedDriver(CudaDriver):  # type: ignore[misc]
    def __init__(self, installation: Installation) -> None:
        from lanewise.backend.triton.compiled import require_supported

        require_supported()
        self.installation, self.arch = installation, architecture(installation.settings.arch)
        self.utils = _Utilities(installation)
        self.launcher_cls = functools.partial(_Launcher, installation)

    @staticmethod
    def is_active() -> bool:
        return True

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.arch.number, WARP_SIZE)

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return divmod(self.arch.number, 10)

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: int) -> None:
        if device != 0:
            raise UnsupportedError(f"there is one simulated card, and no device {device}")

    def get_current_stream(self, device: object = None) -> int:
        """Launches run one after another, which is an order that every stream allows."""
        return 0

    def get_benchmarker(self) -> Callable[..., Any]:
        return self._try_configuration

    def _try_configuration(self, call: Callable[[], object], quantiles: Sequence[float], **_: object) -> list[float]:
        """Every configuration takes the same time, so the autotuner picks the first that compiles and fits."""
        with self.installation.session.tuning():
            call()
        return [1.0] * len(quantiles)

    def get_empty_cache_for_benchmark(self) -> None:
        return None

    def clear_cache(self, cache: object) -> None:
        pass


@dataclasses.dataclass(eq=False)
class _Function:
    """A loaded kernel. Its PTX is read at the first launch."""

    installation: Installation
    ptx: str
    src: Any

    @functools.cached_property
    def module(self) -> LoadedModule:
        from lanewise.backend.triton.compiled import source_of
        from lanewise.sim.device.module import LoadedModule

        return LoadedModule(self.installation.session.device, self.ptx, source_of(self.src))


class _Utilities:
    """Stands for the C module of Triton's own driver."""

    def __init__(self, installation: Installation) -> None:
        self.installation, self.arch = installation, architecture(installation.settings.arch)
        self.ptx: dict[bytes, tuple[str | None, Any]] = {}  # and the source, by the cubin that is about to be loaded

    def __getattr__(self, name: str) -> Any:
        raise _NotProvided(f"Triton's driver.utils.{name} is not provided by lanewise's simulated card")

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[Any, Any, int, int, int]:
        ptx, src = self.ptx.pop(cubin, (None, None))
        if ptx is None:
            with self.installation.session.attempt(name):
                raise UnsupportedError(f"{name} has no PTX to simulate; is TRITON_STORE_BINARY_ONLY set?")
        registers, local_bytes = _resources(cubin)
        # Registers are given to each warp in blocks of 256, and to four warps at a time.
        warps = REGISTERS_PER_MULTIPROCESSOR // (-(-registers // 8) * 8 * WARP_SIZE) // 4 * 4
        function = _Function(self.installation, ptx, src)
        return function, function, registers, local_bytes // 4, min(warps * WARP_SIZE, MAX_CTA_THREADS)

    def unload_module(self, module: object) -> None:
        pass

    def set_printf_fifo_size(self, size: int) -> None:
        pass

    def get_device_properties(self, device: int) -> dict[str, int]:
        arch = self.arch
        return {
            "max_shared_mem": arch.shared_bytes,
            "max_num_regs": REGISTERS_PER_MULTIPROCESSOR,
            "multiprocessor_count": arch.multiprocessors,
            "warpSize": WARP_SIZE,
            "sm_clock_rate": arch.product["clock_khz"],
            "mem_clock_rate": arch.product["memory_clock_khz"],
            "mem_bus_width": arch.product["memory_bus_bits"],
        }


class _NotProvided(UnsupportedError, AttributeError):
    pass


def _resources(cubin: bytes) -> tuple[int, int]:
    """A thread's registers and bytes of stack, as the cuobjdump that comes with Triton reads them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = re.findall(r"REG:(\d+) STACK:(\d+)", subprocess.run(command, capture_output=True, text=True).stdout)
    return max([1, *(int(registers) for registers, _ in usage)]), max([0, *(int(stack) for _, stack in usage)])


class _Launcher:
    def __init__(self, installation: Installation, src: Any, metadata: Any) -> None:
        self.installation, self.src, self.metadata = installation, src, metadata
        names, given = list(src.signature), getattr(src, "constants", {})
        constants = {names[at[0]]: v for at, v in given.items() if len(at) == 1 and isinstance(v, int | float)}
        constants |= {option: getattr(metadata, option) for option in ("num_warps", "num_stages")}
        self.constants = ", ".join(f"{name}={value}" for name, value in constants.items())

    def __call__(
        self,
        x: int,
        y: int,
        z: int,
        stream: object,
        function: _Function,
        packed_metadata: object,
        launch_metadata: object,
        enter_hook: Callable[[object], None] | None,
        exit_hook: Callable[[object], None] | None,
        *args: Any,
    ) -> None:
        from lanewise.backend.triton.compiled import launch_of
        from lanewise.sim.device.calls import DeviceCall

        metadata, ctas = self.metadata, x * y * z
        # The launch has scratch memory of its own, but a program that set no allocator would fail on a card.
        if metadata.global_scratch_size:
            size = ctas * metadata.num_ctas * metadata.global_scratch_size
            _allocation._allocator.get()(size, metadata.global_scratch_align, stream)
        if enter_hook:
            enter_hook(launch_metadata)
        if ctas:
            with self.installation.session.attempt(metadata.name, self.constants):
                kernel = function.module.kernel(metadata.name)
                launch = launch_of(kernel, self.src, metadata, (int(x), int(y), int(z)), args, self._pointer)
                moment = self._moment(bool(getattr(metadata, "launch_pdl", False)))
                self.installation.session.launch(DeviceCall(function.module, launch), moment, self.constants)
        if exit_hook:
            exit_hook(launch_metadata)

    def _moment(self, is_dependent: bool) -> Moment:
        order = self.installation.session.order
        if "torch" not in sys.modules:
            return order.default.advance(order.clock, is_kernel=True, is_dependent=is_dependent)
        from .torch.streams import current_stream

        return current_stream().timeline.advance(order.clock, is_kernel=True, is_dependent=is_dependent)

    def _pointer(self, name: str, value: Any) -> Any:
        from lanewise.sim.device.calls import pointer_argument

        device, tensor = (
            self.installation.session.device,
            value.base if isinstance(value, triton.TensorWrapper) else value,
        )
        if "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor):
            from .torch.memory import array_on_device, is_reachable

            if is_reachable(tensor):
                return array_on_device(device, tensor)
        elif not (pointer := value.data_ptr() if hasattr(value, "data_ptr") else value):
            return None
        elif isinstance(value, int) or device.heap.at(window_of(pointer)):
            return pointer_argument(device, pointer)
        raise InputError(f"Pointer argument ({name}) cannot be accessed from Triton (cpu tensor?)")
