"""A kernel's attributes and occupancy. The runtime's stubs, CUfunction and CUkernel are all one kind of handle."""

import math
from collections.abc import Callable

from lanewise.sim.address_map import constant_bank
from lanewise.specs.architectures import WARP_SIZE, target_number

from ..entry import Call
from ..kernels import largest_cluster
from ..modules import CudaFunction
from ..table import Needs, Pointer, require, serves, write_wanted
from .launches import configuration_of, find_function

# Each field of cudaFuncAttributes, by the end of its CUfunction_attribute's name.
_FIELDS = {
    "SHARED_SIZE_BYTES": "sharedSizeBytes",
    "CONST_SIZE_BYTES": "constSizeBytes",
    "LOCAL_SIZE_BYTES": "localSizeBytes",
    "MAX_THREADS_PER_BLOCK": "maxThreadsPerBlock",
    "NUM_REGS": "numRegs",
    "PTX_VERSION": "ptxVersion",
    "BINARY_VERSION": "binaryVersion",
    "CACHE_MODE_CA": "cacheModeCA",
    "MAX_DYNAMIC_SHARED_SIZE_BYTES": "maxDynamicSharedSizeBytes",
    "PREFERRED_SHARED_MEMORY_CARVEOUT": "preferredShmemCarveout",
    "CLUSTER_SIZE_MUST_BE_SET": "clusterDimMustBeSet",
    "REQUIRED_CLUSTER_WIDTH": "requiredClusterWidth",
    "REQUIRED_CLUSTER_HEIGHT": "requiredClusterHeight",
    "REQUIRED_CLUSTER_DEPTH": "requiredClusterDepth",
    "CLUSTER_SCHEDULING_POLICY_PREFERENCE": "clusterSchedulingPolicyPreference",
    "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": "nonPortableClusterSizeAllowed",
}
_FIRST_SETTABLE = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_PERCENT = 100


def _attribute(function: CudaFunction, name: str) -> int:
    module, arch = function.kernel.module, function.module.process.arch
    axes = ("REQUIRED_CLUSTER_WIDTH", "REQUIRED_CLUSTER_HEIGHT", "REQUIRED_CLUSTER_DEPTH")
    if name in axes:
        return (function.required_cluster or (0, 0, 0))[axes.index(name)]
    variables = function.module.loaded.variables
    known: dict[str, Callable[[], int]] = {
        "SHARED_SIZE_BYTES": lambda: function.static_bytes,
        "CONST_SIZE_BYTES": lambda: max(
            (at + variables[n].nbytes for n, at in constant_bank(module).items()), default=0
        ),
        "LOCAL_SIZE_BYTES": lambda: function.local_bytes,
        "MAX_THREADS_PER_BLOCK": lambda: function.max_threads,
        "NUM_REGS": lambda: function.registers,
        "PTX_VERSION": lambda: target_number(module.target),
        "BINARY_VERSION": lambda: arch.number,
        "MAX_DYNAMIC_SHARED_SIZE_BYTES": lambda: function.dynamic_limit,
        "PREFERRED_SHARED_MEMORY_CARVEOUT": lambda: function.attributes.get(name, -1),
        "CLUSTER_SIZE_MUST_BE_SET": lambda: function.kernel.directive("explicitcluster") is not None,
    }
    return known[name]() if name in known else function.attributes.get(name, 0)


def _name(call: Call, attribute: int) -> str:
    return call.named("CUfunction_attribute", attribute).removeprefix("CU_FUNC_ATTRIBUTE_")


@serves("cudaFuncGetAttributes")
def attributes(call: Call, about: Pointer, handle: int) -> None:
    function = find_function(call, handle)
    for name, field in _FIELDS.items():
        setattr(about, field, _attribute(function, name))


@serves("cuFuncGetAttribute cuKernelGetAttribute", Needs.DRIVER)
def attribute(call: Call, value: Pointer, attribute: int, function: CudaFunction) -> None:
    value[0] = _attribute(function, _name(call, attribute))


@serves("cudaFuncSetAttribute cuFuncSetAttribute cudaKernelSetAttributeForDevice")
def set_attribute(call: Call, handle: int, attribute: int, value: int) -> None:
    function, name = find_function(call, handle), _name(call, attribute)
    require(attribute >= _FIRST_SETTABLE and name != "CLUSTER_SIZE_MUST_BE_SET")
    if name == "MAX_DYNAMIC_SHARED_SIZE_BYTES":
        require(0 <= value <= call.process.arch.shared_bytes - function.static_bytes)
    require(name != "PREFERRED_SHARED_MEMORY_CARVEOUT" or -1 <= value <= _PERCENT)
    function.attributes[name] = value


@serves("cuKernelSetAttribute", Needs.DRIVER)
def set_kernel_attribute(call: Call, attribute: int, value: int, handle: int) -> None:
    set_attribute(call, handle, attribute, value)


@serves("cudaFuncSetCacheConfig cuFuncSetCacheConfig cuKernelSetCacheConfig cuFuncLoad")
@serves("cudaFuncSetSharedMemConfig cuFuncSetSharedMemConfig")
def concerns_only_time(call: Call, handle: int) -> None:
    find_function(call, handle)


@serves("cudaGetKernel cudaGetFuncBySymbol cuKernelGetFunction", Needs.DRIVER)
def same_function(call: Call, function: Pointer, handle: int) -> None:
    function[0] = find_function(call, handle).handle


@serves("__cudaGetKernel", Needs.NOTHING)
def stub_kernel(call: Call, kernel: Pointer, stub: int) -> None:
    kernel[0] = stub


@serves("cudaFuncGetName cuFuncGetName cuKernelGetName", Needs.DRIVER)
def name(call: Call, name: Pointer, handle: int) -> None:
    name[0] = call.lasting(find_function(call, handle).name)


@serves("cuFuncGetModule cuKernelGetLibrary", Needs.DRIVER)
def module(call: Call, module: Pointer, function: CudaFunction) -> None:
    module[0] = function.module.handle


@serves("cudaFuncGetParamInfo cuFuncGetParamInfo cuKernelGetParamInfo", Needs.DRIVER)
def parameter(call: Call, handle: int, index: int, offset: Pointer | None, size: Pointer | None) -> None:
    kernel = find_function(call, handle).kernel
    require(index < len(kernel.parameters))
    write_wanted((offset, kernel.parameter_offsets[index]), (size, kernel.parameters[index].size))


@serves("cudaOccupancyMaxActiveBlocksPerMultiprocessor cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
@serves("cuOccupancyMaxActiveBlocksPerMultiprocessor cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
def active_blocks(call: Call, count: Pointer, handle: int, threads: int, shared_bytes: int) -> None:
    require(threads > 0)
    count[0] = find_function(call, handle).occupancy(threads, shared_bytes)


@serves("cuOccupancyMaxPotentialBlockSize cuOccupancyMaxPotentialBlockSizeWithFlags")
def best_block(
    call: Call, grid: Pointer, block: Pointer, function: CudaFunction, needs: Pointer | None, shared: int, limit: int
) -> None:
    most = min(limit or function.max_threads, function.max_threads)
    sizes = [most, *range((most - 1) // WARP_SIZE * WARP_SIZE, 0, -WARP_SIZE)]
    counts = {size: function.occupancy(size, needs(size) if needs else shared) for size in sizes}
    best = max(sizes, key=lambda size: size * counts[size])
    grid[0], block[0] = counts[best] * call.process.arch.multiprocessors, best if counts[best] else 0


@serves("cudaOccupancyAvailableDynamicSMemPerBlock cuOccupancyAvailableDynamicSMemPerBlock")
def spare_shared(call: Call, size: Pointer, handle: int, blocks: int, threads: int) -> None:
    function = find_function(call, handle)
    require(0 < blocks <= function.occupancy(threads, 0))
    size[0] = next(n for n in range(function.dynamic_limit, -1, -1) if function.occupancy(threads, n) >= blocks)


@serves("cudaOccupancyMaxPotentialClusterSize cuOccupancyMaxPotentialClusterSize")
def best_cluster(call: Call, size: Pointer, handle: int) -> None:
    function = find_function(call, handle)
    size[0] = math.prod(function.required_cluster or (largest_cluster(function),))


@serves("cudaOccupancyMaxActiveClusters cuOccupancyMaxActiveClusters")
def active_clusters(call: Call, count: Pointer, handle: int, given: Pointer) -> None:
    """At most this many: how a card's SMs are grouped differs from one to the next."""
    function, configuration = find_function(call, handle), configuration_of(call, given)
    ctas = function.occupancy(math.prod(configuration.block), configuration.shared_bytes)
    size = math.prod(configuration.cluster or function.required_cluster or (1,))
    require(size, "InvalidClusterSize")
    count[0] = ctas * call.process.arch.multiprocessors // size
