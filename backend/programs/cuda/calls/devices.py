"""The one card, its contexts and its settings."""

from lanewise.sim.engine.heap import KERNEL_HEAP_BYTES

from .. import card
from ..entry import Call
from ..handles import CudaContext
from ..modules import CudaModule
from ..table import ApiError, Needs, Pointer, require, serves

_LIMITS = {0: 1024, 1: 8650752, 2: KERNEL_HEAP_BYTES, 4: 2048, 5: 64, 6: 9830400}  # as an H100 starts, by cudaLimit
_DEVICE_FLAGS = 0xFF
_BUS = "0000:00:06.0"
_CONTEXT_VERSION = 3020


def require_device(device: int) -> None:
    require(device == 0, "InvalidDevice")


@serves("cuInit", Needs.NOTHING)
def initialise(call: Call, flags: int) -> None:
    require(not flags)
    call.process.is_initialised = True


@serves("cudaDriverGetVersion cuDriverGetVersion cudaRuntimeGetVersion", Needs.NOTHING)
def version(call: Call, version: Pointer) -> None:
    version[0] = call.constant("CUDA_VERSION")


@serves("cudaGetDeviceCount cuDeviceGetCount", Needs.DRIVER)
def count(call: Call, count: Pointer) -> None:
    count[0] = 1


@serves("cudaGetDevice cudaChooseDevice cudaDeviceGetByPCIBusId cuDeviceGetByPCIBusId", Needs.DRIVER)
def the_device(call: Call, device: Pointer) -> None:
    device[0] = 0


@serves("cuDeviceGet", Needs.DRIVER)
def get(call: Call, device: Pointer, ordinal: int) -> None:
    require_device(ordinal)
    device[0] = 0


@serves("cudaSetDevice cudaInitDevice", Needs.DRIVER)
def set_device(call: Call, device: int) -> None:
    require_device(device)
    call.process.thread.contexts[-1:] = [call.process.primary]


@serves("cudaDeviceGetAttribute cuDeviceGetAttribute", Needs.DRIVER)
def attribute(call: Call, value: Pointer, attribute: int, device: int) -> None:
    require_device(device)
    require(0 < attribute < call.constant("CU_DEVICE_ATTRIBUTE_MAX") or 0 < attribute <= card.ATTRIBUTE_COUNT)
    known = card.attributes(call.process.arch)
    names = call.ffi.typeof("CUdevice_attribute").elements
    value[0] = known.get(names.get(attribute, "").removeprefix("CU_DEVICE_ATTRIBUTE_"), 0)


@serves("cudaGetDeviceProperties", Needs.DRIVER)
def properties(call: Call, properties: Pointer, device: int) -> None:
    require_device(device)
    card.fill_properties(call.ffi, properties, call.process.arch)


@serves("cuDeviceGetName cuDeviceGetPCIBusId cudaDeviceGetPCIBusId", Needs.DRIVER)
def name(call: Call, room: Pointer, size: int, device: int) -> None:
    require_device(device)
    require(size > 0)
    text = (call.process.arch.product["name"] if call.name.endswith("Name") else _BUS).encode()[: size - 1] + b"\0"
    call.ffi.memmove(room, text, len(text))


@serves("cuDeviceGetUuid", Needs.DRIVER)
def uuid(call: Call, uuid: Pointer, device: int) -> None:
    require_device(device)
    uuid.bytes = card.uuid(call.process.arch)


@serves("cuDeviceTotalMem", Needs.DRIVER)
def total_memory(call: Call, size: Pointer, device: int) -> None:
    require_device(device)
    size[0] = call.process.memory.total


@serves("cuDeviceComputeCapability", Needs.DRIVER)
def capability(call: Call, major: Pointer, minor: Pointer, device: int) -> None:
    require_device(device)
    major[0], minor[0] = divmod(call.process.arch.number, 10)


@serves("cudaDeviceCanAccessPeer cuDeviceCanAccessPeer", Needs.DRIVER)
def can_access_peer(call: Call, can: Pointer, device: int, peer: int) -> None:
    require_device(device or peer)
    can[0] = 0


@serves("cudaDeviceEnablePeerAccess")
def enable_peer(call: Call, peer: int) -> None:
    require_device(peer)
    raise ApiError("PeerAccessUnsupported")


@serves("cudaDeviceGetLimit cuCtxGetLimit")
def get_limit(call: Call, value: Pointer, limit: int) -> None:
    require(limit in _LIMITS)
    value[0] = call.process.settings.get(limit, _LIMITS[limit])


@serves("cudaDeviceSetLimit cuCtxSetLimit")
def set_limit(call: Call, limit: int, value: int) -> None:
    call.named("enum cudaLimit", limit)
    call.process.settings[limit] = value
    if limit == call.constant("cudaLimitMallocHeapSize"):
        call.process.device.heap.kernel_limit = value


@serves("cudaSetDeviceFlags cuCtxSetFlags", Needs.DRIVER)
def set_flags(call: Call, flags: int) -> None:
    require(flags <= _DEVICE_FLAGS)
    call.process.settings["flags"] = flags


@serves("cudaGetDeviceFlags cuCtxGetFlags", Needs.DRIVER)
def get_flags(call: Call, flags: Pointer) -> None:
    flags[0] = call.process.settings.get("flags", 0) | call.constant("cudaDeviceMapHost") * (not call.is_driver)


@serves("cudaDeviceSetCacheConfig cuCtxSetCacheConfig cudaDeviceSetSharedMemConfig cuCtxSetSharedMemConfig")
def set_preference(call: Call, choice: int) -> None:
    call.process.settings[call.name.partition("Set")[2]] = choice


@serves("cudaDeviceGetCacheConfig cuCtxGetCacheConfig cudaDeviceGetSharedMemConfig cuCtxGetSharedMemConfig")
def get_preference(call: Call, choice: Pointer) -> None:
    choice[0] = call.process.settings.get(call.name.partition("Get")[2], 0)


@serves("cudaProfilerStart cudaProfilerStop cuProfilerStart cuProfilerStop")
@serves("cudaCtxResetPersistingL2Cache cuCtxResetPersistingL2Cache")
def concerns_only_time(call: Call) -> None:
    pass


@serves("cudaDeviceSynchronize cuCtxSynchronize")
def synchronise(call: Call) -> None:
    call.process.streams.forbid_in_capture(always=True)
    call.process.wait_for_all()


@serves("cudaDeviceReset cuDevicePrimaryCtxReset", Needs.DRIVER)
def reset(call: Call) -> None:
    process = call.process
    process.recover()
    process.settings.clear()
    for block in list(process.memory.grants):
        process.memory.release(block)
    heap = process.device.heap
    heap.kernel_limit = KERNEL_HEAP_BYTES
    for block in filter(None, map(heap.at, list(heap.by_kernels))):
        heap.remove(block)
    for module in process.handles.values():
        if isinstance(module, CudaModule):
            module.reset()


@serves("cuDevicePrimaryCtxRetain", Needs.DRIVER)
def retain(call: Call, context: Pointer, device: int) -> None:
    require_device(device)
    context[0] = call.process.primary.handle


@serves("cuDevicePrimaryCtxRelease cuDevicePrimaryCtxSetFlags", Needs.DRIVER)
def release(call: Call, device: int) -> None:
    require_device(device)


@serves("cuDevicePrimaryCtxGetState", Needs.DRIVER)
def primary_state(call: Call, device: int, flags: Pointer, is_active: Pointer) -> None:
    require_device(device)
    flags[0], is_active[0] = call.process.settings.get("flags", 0), 1


@serves("cuCtxCreate", Needs.DRIVER)
def create_context(call: Call, context: Pointer, *rest: int) -> None:
    require_device(rest[-1])
    call.process.thread.contexts.append(made := call.process.add(CudaContext()))
    context[0] = made.handle


@serves("cuCtxDestroy", Needs.DRIVER)
def destroy_context(call: Call, context: CudaContext) -> None:
    process = call.process
    require(context is not process.primary, "DeviceUninitialized")
    process.recover()
    process.thread.contexts = [each for each in process.thread.contexts if each is not context]
    del process.handles[context.handle]


@serves("cuCtxSetCurrent", Needs.DRIVER)
def set_current(call: Call, context: int) -> None:
    call.process.thread.contexts[-1:] = [call.process.find(context, CudaContext)] if context else []


@serves("cuCtxGetCurrent", Needs.DRIVER)
def get_current(call: Call, context: Pointer) -> None:
    stack = call.process.thread.contexts
    context[0] = stack[-1].handle if stack else 0


@serves("cuCtxPushCurrent", Needs.DRIVER)
def push(call: Call, context: CudaContext) -> None:
    call.process.thread.contexts.append(context)


@serves("cuCtxPopCurrent", Needs.DRIVER)
def pop(call: Call, context: Pointer | None) -> None:
    require(call.process.thread.contexts, "DeviceUninitialized")
    popped = call.process.thread.contexts.pop()
    if context:
        context[0] = popped.handle


@serves("cuCtxGetDevice", Needs.DRIVER)
def context_device(call: Call, device: Pointer, context: int = 0) -> None:
    require(context or call.process.thread.contexts, "DeviceUninitialized")
    device[0] = 0


@serves("cuCtxGetApiVersion", Needs.DRIVER)
def context_version(call: Call, context: int, version: Pointer) -> None:
    version[0] = _CONTEXT_VERSION


@serves("cuCtxGetId", Needs.DRIVER)
def context_id(call: Call, context: int, number: Pointer) -> None:
    require(context or call.process.thread.contexts, "DeviceUninitialized")
    number[0] = context or call.process.thread.contexts[-1].handle
