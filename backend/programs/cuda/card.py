"""What a program is told of the card: its attributes, and the same as a cudaDeviceProp."""

from __future__ import annotations

import hashlib
import re
from functools import cache
from typing import Any

from lanewise.ptx.limits import MAX_BLOCK, MAX_GRID
from lanewise.specs import architectures
from lanewise.specs.architectures import Architecture
from lanewise.specs.data import read_table

_TABLE = read_table("attributes")
ATTRIBUTE_COUNT = _TABLE["count"]

# The fields whose names are not their attributes', even but for case, a MAX before and a SUPPORTED after.
_FIELDS = {
    "sharedMemPerBlock": "MAX_SHARED_MEMORY_PER_BLOCK",
    "sharedMemPerBlockOptin": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "sharedMemPerMultiprocessor": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "reservedSharedMemPerBlock": "RESERVED_SHARED_MEMORY_PER_BLOCK",
    "regsPerBlock": "MAX_REGISTERS_PER_BLOCK",
    "regsPerMultiprocessor": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "memPitch": "MAX_PITCH",
    "totalConstMem": "TOTAL_CONSTANT_MEMORY",
    "major": "COMPUTE_CAPABILITY_MAJOR",
    "minor": "COMPUTE_CAPABILITY_MINOR",
    "deviceOverlap": "GPU_OVERLAP",
    "memoryBusWidth": "GLOBAL_MEMORY_BUS_WIDTH",
    "persistingL2CacheMaxSize": "MAX_PERSISTING_L2_CACHE_SIZE",
    "accessPolicyMaxWindowSize": "MAX_ACCESS_POLICY_WINDOW_SIZE",
    "hostRegisterReadOnlySupported": "READ_ONLY_HOST_REGISTER_SUPPORTED",
    "memoryPoolSupportedHandleTypes": "MEMPOOL_SUPPORTED_HANDLE_TYPES",
    "deviceNumaId": "NUMA_ID",
    "maxThreadsDim": "MAX_BLOCK_DIM_X MAX_BLOCK_DIM_Y MAX_BLOCK_DIM_Z",
    "maxGridSize": "MAX_GRID_DIM_X MAX_GRID_DIM_Y MAX_GRID_DIM_Z",
}
_IMAGE_FIELD = re.compile(r"max((?:Texture|Surface).*?)(Mipmap|Alt)?")


@cache
def attributes(arch: Architecture) -> dict[str, int]:
    """By the ends of their names in CUdevice_attribute."""
    product = arch.product
    return {
        **_TABLE["all"],
        **_TABLE[arch.name],
        **{f"MAX_BLOCK_DIM_{axis}": most for axis, most in zip("XYZ", MAX_BLOCK, strict=True)},
        **{f"MAX_GRID_DIM_{axis}": most for axis, most in zip("XYZ", MAX_GRID, strict=True)},
        "COMPUTE_CAPABILITY_MAJOR": arch.number // 10,
        "COMPUTE_CAPABILITY_MINOR": arch.number % 10,
        "WARP_SIZE": architectures.WARP_SIZE,
        "MULTIPROCESSOR_COUNT": arch.multiprocessors,
        "MAX_THREADS_PER_BLOCK": architectures.MAX_CTA_THREADS,
        "MAX_THREADS_PER_MULTIPROCESSOR": arch.warps_per_multiprocessor * architectures.WARP_SIZE,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": arch.ctas_per_multiprocessor,
        "MAX_REGISTERS_PER_BLOCK": architectures.REGISTERS_PER_MULTIPROCESSOR,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": architectures.REGISTERS_PER_MULTIPROCESSOR,
        "MAX_SHARED_MEMORY_PER_BLOCK": architectures.DEFAULT_SHARED_BYTES,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": arch.shared_bytes,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": arch.shared_bytes + architectures.RESERVED_SHARED_BYTES,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": architectures.RESERVED_SHARED_BYTES,
        "CLOCK_RATE": product["clock_khz"],
        "MEMORY_CLOCK_RATE": product["memory_clock_khz"],
        "GLOBAL_MEMORY_BUS_WIDTH": product["memory_bus_bits"],
        "L2_CACHE_SIZE": product["l2_bytes"],
    }


def uuid(arch: Architecture) -> bytes:
    return hashlib.shake_128(f"lanewise {arch}".encode()).digest(16)


def fill_properties(ffi: Any, properties: Any, arch: Architecture) -> None:
    known = attributes(arch)
    plain = {_plain(name): value for name, value in known.items()}
    ffi.buffer(properties)[:] = bytes(ffi.sizeof(properties[0]))
    for name, field in ffi.typeof(properties).item.fields:
        if name in _FIELDS:
            values = [known.get(attribute, 0) for attribute in _FIELDS[name].split()]
        elif image := _IMAGE_FIELD.fullmatch(name):
            start, end = image[1] + "Mipmapped" * (image[2] == "Mipmap"), "Alternate" * (image[2] == "Alt")
            keys = (_plain(start + extent + end) for extent in ("Width", "Height", "Depth", "Layers", "Pitch"))
            values = [plain[key] for key in keys if key in plain]
        else:
            values = [plain[_plain(name)]] if _plain(name) in plain else []
        if values:
            setattr(properties, name, values if field.type.kind == "array" else values[0])
    properties.name, properties.totalGlobalMem = arch.product["name"].encode(), arch.product["memory_bytes"]
    properties.uuid.bytes = uuid(arch)


def _plain(name: str) -> str:
    return re.sub(r"^max(imum)?|supported$", "", name.replace("_", "").lower())
