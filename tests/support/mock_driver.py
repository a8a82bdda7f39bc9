"""Stands in for cuda.bindings.driver in the worker process. The environment variable MOCK_GPU says what it does.

Memory is the host's. A launch stores 7 in the word at its first parameter, or at an offset from it.
MOCK_LOCK names a file that stands for a card in exclusive-process mode.
"""

import ctypes
import fcntl
import os
from enum import IntEnum
from types import SimpleNamespace

MODE, _, DETAIL = os.environ.get("MOCK_GPU", "").partition(":")

_ERRORS = "NO_DEVICE NOT_READY ILLEGAL_ADDRESS DEVICE_UNAVAILABLE OUT_OF_MEMORY INVALID_IMAGE"
CUresult = IntEnum("CUresult", ["CUDA_SUCCESS", *(f"CUDA_ERROR_{name}" for name in _ERRORS.split())])
CUdevice_attribute = SimpleNamespace(
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR={"old": 7, "a100": 8}.get(MODE, 9),
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=0,
    CU_DEVICE_ATTRIBUTE_COMPUTE_MODE=3 if "MOCK_LOCK" in os.environ else 0,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN=1 << 16,
)
CUfunction_attribute = SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=0)
CUlaunchConfig = SimpleNamespace
OK = CUresult.CUDA_SUCCESS
_memory, _launches = [], []


def __getattr__(name):
    results = {"cuDeviceGetName": b"Mock GPU\0  ", "cuDriverGetVersion": 13000, "cuGetErrorString": b"as planned"}
    if not name.startswith("cu"):
        raise AttributeError(name)
    return lambda *_: (OK, results.get(name))


def cuInit(flags):
    if MODE == "no driver":
        raise RuntimeError("libcuda.so.1 not found")
    return (CUresult.CUDA_ERROR_NO_DEVICE if MODE == "no card" else OK,)


def cuDeviceGetAttribute(attribute, device):
    return OK, attribute


def cuDevicePrimaryCtxRetain(device):
    if "MOCK_LOCK" in os.environ:
        try:
            fcntl.flock(os.open(os.environ["MOCK_LOCK"], os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE, None
    return OK, None


def cuModuleLoadData(cubin):
    return (CUresult.CUDA_ERROR_INVALID_IMAGE if MODE == "bad image" else OK), None


def cuMemAlloc(size):
    if MODE == "fills up" and _launches:
        return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
    _memory.append(ctypes.create_string_buffer(size))
    return OK, ctypes.addressof(_memory[-1])


def cuMemcpyHtoD(address, data, size):
    ctypes.memmove(address, data, size)
    return (OK,)


def cuMemcpyDtoH(data, address, size):
    data[:] = ctypes.string_at(address, size)
    return (OK,)


def cuLaunchKernelEx(config, function, parameters, extra):
    if MODE == "crash":
        os._exit(3)
    _launches.append(config)
    pointer = ctypes.c_uint64.from_address(ctypes.c_uint64.from_address(parameters).value).value
    ctypes.c_uint32.from_address(pointer + int(DETAIL or 0)).value = len(_launches) if MODE == "counts" else 7
    return (OK,)


def cuStreamQuery(stream):
    return ({"slow": CUresult.CUDA_ERROR_NOT_READY, "fault": CUresult.CUDA_ERROR_ILLEGAL_ADDRESS}.get(MODE, OK),)
