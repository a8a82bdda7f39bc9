"""The calls to the CUDA driver. Only the worker process makes them, as a fault spoils a process for good."""

from __future__ import annotations

import ctypes
import math
import re
import time
from dataclasses import dataclass
from typing import Any

from lanewise.backend.errors import CardError, GpuError, NoGpuError
from lanewise.ptx.limits import PORTABLE_CLUSTER_CTAS

_EXCLUSIVE_PROCESS = 3  # a CUcomputemode
# The errors for which no kernel is to blame.
_SETUP_ERRORS = re.compile(
    r"CUDA_ERROR_(OUT_OF_MEMORY|INVALID_IMAGE|NO_BINARY_FOR_GPU|DEVICE_|ECC_|NVLINK_|SYSTEM_|MPS_|OPERATING_SYSTEM"
    r"|NOT_PERMITTED|NOT_INITIALIZED|DEINITIALIZED|CALL_REQUIRES_NEWER_DRIVER|UNSUPPORTED_PTX_VERSION)"
)
_TENSOR_MAP_BYTES = 128


@dataclass(frozen=True)
class Card:
    name: str
    arch: str  # "sm_90"
    shared_bytes: int  # the most that one CTA may have
    driver: str  # the CUDA version that the driver supports
    exclusive: bool = False  # its compute mode allows one process


@dataclass(frozen=True)
class MapArguments:
    """Those of cuTensorMapEncodeTiled, or with `corners` of cuTensorMapEncodeIm2col. Innermost dimension first."""

    element: str  # the end of a CUtensorMapDataType's name
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, as are the interleave and the swizzle
    box: tuple[int, ...]  # with `corners`, the channels and the pixels
    element_strides: tuple[int, ...]
    interleave: int
    swizzle: int
    nan_fill: bool
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None


@dataclass(frozen=True)
class Job:
    entry: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    cluster: tuple[int, int, int] | None
    shared_bytes: int
    cooperative: bool
    parameters: list[bytes]
    timeout: float


class Driver:
    """The first visible card, and the module and memory of the launch in hand."""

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
        self._module: Any = None
        self._memory: list[tuple[int, int]] = []  # addresses and sizes
        self._allocated: list[int] = []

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

    def load(self, cubin: bytes, memory: list[tuple[str | None, int]]) -> list[int]:
        """Loads the module anew, so that its variables start from their initialisers, and returns addresses.

        Each piece of memory is a variable's name or None, and a size.
        """
        self._free()
        self._module = self._call("cuModuleLoadData", cubin)
        for name, size in memory:
            if name is None:
                self._allocated.append(int(self._call("cuMemAlloc", size)))
            self._memory.append((self._variable(name) if name else self._allocated[-1], size))
        return [address for address, _ in self._memory]

    def pointers_in(self, variable: str, count: int) -> list[int]:
        data = bytearray(8 * count)
        self._call("cuMemcpyDtoH", data, self._variable(variable), len(data))
        return memoryview(data).cast("q").tolist()

    def _variable(self, name: str) -> int:
        return int(self._call("cuModuleGetGlobal", self._module, name.encode()))

    def upload(self, images: list[bytes]) -> None:
        for image, (address, size) in zip(images, self._memory, strict=True):
            self._call("cuMemcpyHtoD", address, image, size)

    def download(self) -> list[bytearray]:
        images = [bytearray(size) for _, size in self._memory]
        for image, (address, size) in zip(images, self._memory, strict=True):
            self._call("cuMemcpyDtoH", image, address, size)
        self._free()
        return images

    def encode(self, given: MapArguments) -> bytes:
        api = self.api
        interleave, swizzle = (f"{size}B" if size else "NONE" for size in (given.interleave, given.swizzle))
        fill = "NAN_REQUEST_ZERO_FMA" if given.nan_fill else "NONE"
        box = (*given.corners, *given.box) if given.corners else ([api.cuuint32_t(extent) for extent in given.box],)
        encoded = self._call(
            "cuTensorMapEncodeIm2col" if given.corners else "cuTensorMapEncodeTiled",
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{given.element}"),
            len(given.shape),
            given.address,
            [api.cuuint64_t(extent) for extent in given.shape],
            # One dimension has no strides, but the driver refuses a null list.
            [api.cuuint64_t(stride) for stride in given.strides or (0,)],
            *box,
            [api.cuuint32_t(stride) for stride in given.element_strides],
            getattr(api.CUtensorMapInterleave, f"CU_TENSOR_MAP_INTERLEAVE_{interleave}"),
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
            getattr(api.CUtensorMapFloatOOBfill, f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{fill}"),
        )
        return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)

    def launch(self, job: Job) -> None:
        function = self._call("cuModuleGetFunction", self._module, job.entry.encode())
        attributes = self.api.CUfunction_attribute
        if job.shared_bytes:
            key = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", function, key, job.shared_bytes)
        if job.cluster and math.prod(job.cluster) > PORTABLE_CLUSTER_CTAS:
            self._call(
                "cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1
            )
        values = [ctypes.create_string_buffer(parameter) for parameter in job.parameters]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self._call(
            "cuLaunchKernelEx", self._configuration(job), function, ctypes.addressof(pointers) if values else 0, 0
        )
        self._wait(job.timeout)

    def _configuration(self, job: Job) -> Any:
        config = self.api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = job.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = job.block
        config.sharedMemBytes = job.shared_bytes
        attributes = []
        if job.cluster:
            attributes.append(self._attribute("CLUSTER_DIMENSION"))
            size = attributes[-1].value.clusterDim
            size.x, size.y, size.z = job.cluster
        if job.cooperative:
            attributes.append(self._attribute("COOPERATIVE"))
            attributes[-1].value.cooperative = 1
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def _attribute(self, name: str) -> Any:
        attribute = self.api.CUlaunchAttribute()
        attribute.id = getattr(self.api.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attribute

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
        module, self._module, self._memory = self._module, None, []
        while self._allocated:
            self._call("cuMemFree", self._allocated.pop())
        if module is not None:
            self._call("cuModuleUnload", module)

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
