"""Finding the driver's calls by name and version."""

import ctypes
import os
import re
from collections import defaultdict
from functools import cache

from ..command import unserved_library
from ..entry import Call, Release
from ..table import ApiError, Needs, Pointer, require, serves, write_wanted

_DO_WITHOUT = ("libnvrtc", "libnvJitLink", "libnvvm", "libnvfatbin", "CMakeDetermineCompilerABI")
_MOST_FRAMES = 256
_PER_THREAD = 2  # CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, and cudaEnablePerThreadDefaultStream


@cache
def _versions(release: Release) -> dict[str, list[tuple[int, bool, str]]]:
    """For each call its types in cudaTypedefs.h: the first version that has each, and whether it is per-thread."""
    found = defaultdict(list)
    for name in release.ffi.list_types()[0]:
        if match := re.fullmatch(r"PFN_(\w+)_v(\d+)(_pt[sd][zs])?", name):
            found[match[1]].append((int(match[2]), bool(match[3]), name))
    return found


@serves("cuGetProcAddress cudaGetDriverEntryPointByVersion", Needs.NOTHING)
def find(call: Call, name: Pointer, function: Pointer, version: int, flags: int, status: Pointer | None = None) -> None:
    require(flags <= _PER_THREAD)
    is_per_thread = flags == _PER_THREAD or (not flags and call.is_per_thread)
    known = _versions(call.release).get(call.text(name), [])
    fitting = [each for each in known if each[0] <= version and (is_per_thread or not each[1])]
    best = max(fitting, key=lambda each: (each[1], each[0]), default=None)
    function[0] = call.release.function(best[2]) if best else 0
    if call.text(name) == "cuGetExportTable":  # which has no type there
        function[0] = call.release.function("cuGetExportTable")
    outcome = "SUCCESS" if function[0] else "VERSION_NOT_SUFFICIENT" if known else "SYMBOL_NOT_FOUND"
    write_wanted((status, call.constant(f"CU_GET_PROC_ADDRESS_{outcome}")))


@serves("cudaGetDriverEntryPoint", Needs.NOTHING)
def find_current(call: Call, name: Pointer, function: Pointer, flags: int, status: Pointer | None = None) -> None:
    find(call, name, function, call.constant("CUDA_VERSION"), flags, status)


@serves("cuGetExportTable cudaGetExportTable", Needs.NOTHING)
def private_interface(call: Call) -> None:
    """NVIDIA's compilers ask too, as does CMake's probe for the card, and both do without."""
    callers = _libraries_on_the_stack()
    if not any(name.startswith(_DO_WITHOUT) for name in callers):
        call.process.give_up(f"{os.readlink('/proc/self/exe')}: {unserved_library(callers)}")
    raise ApiError("NotSupported")


def _libraries_on_the_stack() -> list[str]:
    libc, frames = ctypes.CDLL(None), (ctypes.c_void_p * _MOST_FRAMES)()
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    places = map(ctypes.c_void_p, frames[: libc.backtrace(frames, _MOST_FRAMES)])
    return [os.path.basename(os.fsdecode(found[0] or b"")) for place in places if libc.dladdr(place, found)]
