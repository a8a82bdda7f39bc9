"""The calls to the CUDA driver. Only the worker process makes them, as a fault spoils a process for good."""

from __future__ import annotations

import ctypes
import math
import re
import time
from dataclasses import dataclass
from typing import Any

from lanewise.backend.errors import CardError, GpuError, NoGpuError

_EXCLUSIVE_PROCESS = 3  # a CUcomputemode
# The errors for which no kernel is to blame.
_SETUP_ERRORS = re.compile(
    r"CUDA_ERROR_(OUT_OF_MEMORY|INVALID_IMAGE|NO_BINARY_FOR_GPU|DEVICE_|ECC_|NVLINK_|SYSTEM_|MPS_|OPERATING_SYSTEM"
    r"|NOT_PERMITTED|NOT_INITIALIZED|DEINITIALIZED|CALL_REQUIRES_NEWER_DRIVER|UNSUPPORTED_PTX_VERSION)"
)
_PORTABLE_CLUSTER = 8
_TENSOR_MAP_BYTES = 128
_TENSOR_MAP_TYPES = {
    "u32": "UINT32",
    "s32": "INT32",
    "u64": "UINT64",
    "s64": "INT64",
    "f16": "FLOAT16",
    "bf16": "BFLOAT16",
    "tf32": "TFLOAT32",
    "f32": "FLOAT32",
    "f64": "FLOAT64",
    "u16": "UINT16",
    "s16": "UINT16",
}  # the rest are bytes


@dataclass(frozen=True)
class Card:
    name: str
    arch: str  # "sm_90"
    shared_bytes: int  # the most that one CTA may have
    driver: str  # the CUDA version that the driver supports
    exclusive: bool = False  # its compute mode allows one process


@dataclass(frozen=True)
class TiledMap:
    """The arguments of cuTensorMapEncodeTiled: innermost dimension first, and strides in bytes."""

    element: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle: int
    nan_fill: bool


@dataclass(frozen=True)
class Job:
    cubin: bytes
    entry: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    cluster: tuple[int, int, int] | None
    shared_bytes: int
    parameters: list[bytes]
    timeout: float


class Driver:
    """The first visible card, and the memory of the launch in hand."""

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise NoGpuError("cuda-python is not installed; install lanewise with its `gpu` extra") from None
        self.api = driver
        try:
            (status,) = driver.cuInit(0)
        except (RuntimeError, OSError):
            raise NoGpuError("no NVIDIA driver is installed on this machine") from None
        if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
            raise NoGpuError("the NVIDIA driver finds no GPU on this machine")
        if status != driver.CUresult.CUDA_SUCCESS:
            raise NoGpuError(f"the NVIDIA driver does not start: {status.name}")
        self._device = self._call("cuDeviceGet", 0)
        try:
            self._call("cuCtxSetCurrent", self._call("cuDevicePrimaryCtxRetain", self._device))
        except GpuError as error:
            card = self.card()
            held = "; its compute mode allows one process, and another may hold it" * card.exclusive
            raise CardError(f"the {card.name} cannot be opened{held}: {error}") from None
        self._memory: list[tuple[int, int]] = []

    def card(self) -> Card:
        def attribute(name: str) -> int:
            key = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return self._call("cuDeviceGetAttribute", key, self._device)

        name = self._call("cuDeviceGetName", 256, self._device).partition(b"\0")[0].decode(errors="replace")
        arch = f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}"
        exclusive = attribute("COMPUTE_MODE") == _EXCLUSIVE_PROCESS
        return Card(name, arch, attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"), self._version(), exclusive)

    def _version(self) -> str:
        _, version = self.api.cuDriverGetVersion()
        return f"{version // 1000}.{version % 1000 // 10}"

    def upload(self, images: list[bytes]) -> list[int]:
        """Replaces the launch's memory with these images, and returns their addresses."""
        self._free()
        for image in images:
            self._memory.append((int(self._call("cuMemAlloc", len(image))), len(image)))
            self._call("cuMemcpyHtoD", self._memory[-1][0], image, len(image))
        return [address for address, _ in self._memory]

    def download(self) -> list[bytearray]:
        images = [bytearray(size) for _, size in self._memory]
        for image, (address, size) in zip(images, self._memory, strict=True):
            self._call("cuMemcpyDtoH", image, address, size)
        self._free()
        return images

    def encode(self, tiled: TiledMap) -> bytes:
        api = self.api
        element = _TENSOR_MAP_TYPES.get(tiled.element, "UINT8")
        swizzle = f"{tiled.swizzle}B" if tiled.swizzle else "NONE"
        fill = "NAN_REQUEST_ZERO_FMA" if tiled.nan_fill else "NONE"
        encoded = self._call(
            "cuTensorMapEncodeTiled",
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(tiled.shape),
            tiled.address,
            [api.cuuint64_t(extent) for extent in tiled.shape],
            # One dimension has no strides, but the driver refuses a null list.
            [api.cuuint64_t(stride) for stride in tiled.strides or (0,)],
            [api.cuuint32_t(extent) for extent in tiled.box],
            [api.cuuint32_t(stride) for stride in tiled.element_strides],
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
            getattr(api.CUtensorMapFloatOOBfill, f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{fill}"),
        )
        return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)

    def launch(self, job: Job) -> None:
        """Loads the module anew, so that its variables start from their initialisers, and runs the kernel."""
        module = self._call("cuModuleLoadData", job.cubin)
        function = self._call("cuModuleGetFunction", module, job.entry.encode())
        attributes = self.api.CUfunction_attribute
        if job.shared_bytes:
            key = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", function, key, job.shared_bytes)
        if job.cluster and math.prod(job.cluster) > _PORTABLE_CLUSTER:
            self._call(
                "cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1
            )
        values = [ctypes.create_string_buffer(parameter) for parameter in job.parameters]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self._call(
            "cuLaunchKernelEx", self._configuration(job), function, ctypes.addressof(pointers) if values else 0, 0
        )
        self._wait(job.timeout)
        self._call("cuModuleUnload", module)

    def _configuration(self, job: Job) -> Any:
        config = self.api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = job.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = job.block
        config.sharedMemBytes = job.shared_bytes
        if job.cluster:
            attribute = self.api.CUlaunchAttribute()
            attribute.id = self.api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = attribute.value.clusterDim
            size.x, size.y, size.z = job.cluster
            config.attrs, config.numAttrs = [attribute], 1
        return config

    def _wait(self, timeout: float) -> None:
        start = time.monotonic()
        while (status := self.api.cuStreamQuery(0)[0]) == self.api.CUresult.CUDA_ERROR_NOT_READY:
            waited = time.monotonic() - start
            if waited > timeout:
                raise GpuError(f"the kernel was stopped at its time limit of {timeout:g} s")
            time.sleep(min(waited / 8, 0.01))
        if status != self.api.CUresult.CUDA_SUCCESS:
            raise self._error("the kernel faulted on the GPU", status)
        self._call("cuCtxSynchronize")  # flushes the kernel's printf

    def _free(self) -> None:
        while self._memory:
            self._call("cuMemFree", self._memory.pop()[0])

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self.api, name)(*arguments)
        if status != self.api.CUresult.CUDA_SUCCESS:
            raise self._error(f"{name} failed", status)
        return results[0] if results else None

    def _error(self, what: str, status: Any) -> GpuError:
        _, text = self.api.cuGetErrorString(status)
        message = f"{what}: {status.name} ({text.decode()})" if text else f"{what}: {status.name}"
        if _SETUP_ERRORS.match(status.name):
            return CardError(f"{message}, with a driver for CUDA {self._version()}")
        return GpuError(message)
