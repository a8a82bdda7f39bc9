"""Stands in for cuda.bindings.driver in the worker process. The environment variable MOCK_GPU says what it does.

Memory is the host's. A launch stores 7 in the word at its first parameter, or at an offset from it.
"""

import ctypes
import os
from enum import IntEnum
from types import SimpleNamespace

MODE, _, DETAIL = os.environ.get("MOCK_GPU", "").partition(":")

CUresult = IntEnum("CUresult", "CUDA_SUCCESS CUDA_ERROR_NO_DEVICE CUDA_ERROR_NOT_READY CUDA_ERROR_ILLEGAL_ADDRESS")
CUdevice_attribute = SimpleNamespace(
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=7 if MODE == "old" else 9,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=0,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN=1 << 16,
)
CUfunction_attribute = None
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


def cuMemAlloc(size):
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
