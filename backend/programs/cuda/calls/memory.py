"""Allocating and freeing, and what a program can ask of a pointer."""

from lanewise.ptx.launches.addresses import window_of
from lanewise.sim.address_map import align_up

from ..allocations import MemoryKind
from ..entry import Call
from ..handles import Handled
from ..streams import CudaStream
from ..table import ApiError, Needs, NotServed, Pointer, require, serves, write_wanted
from ..work import Allocate, Deallocate
from .devices import require_device

_PITCH_ALIGNMENT = 512
_HOST_FLAGS = 0xF
_ON_HOST = (MemoryKind.PINNED, MemoryKind.REGISTERED)
_NO_DEVICE = -2  # cudaInvalidDeviceId


class MemoryPool(Handled):
    """It keeps nothing back: each allocation from it is a new one."""

    when_unknown = "InvalidValue"

    def __init__(self, kind: MemoryKind) -> None:
        super().__init__()
        self.kind = kind
        self.attributes: dict[int, int] = {}


def _allocate(call: Call, pointer: Pointer, size: int, kind: MemoryKind, flags: int = 0) -> None:
    call.process.streams.forbid_in_capture()
    require(size or not call.is_driver or kind is MemoryKind.PINNED)
    pointer[0] = call.process.memory.allocate(size, kind, flags).address if size else 0


@serves("cudaMalloc cuMemAlloc")
def allocate(call: Call, pointer: Pointer, size: int) -> None:
    _allocate(call, pointer, size, MemoryKind.DEVICE)


@serves("cudaMallocPitch cuMemAllocPitch")
def allocate_rows(call: Call, pointer: Pointer, pitch: Pointer, width: int, height: int) -> None:
    pitch[0] = align_up(width, _PITCH_ALIGNMENT)
    _allocate(call, pointer, pitch[0] * height, MemoryKind.DEVICE)


@serves("cudaMalloc3D")
def allocate_slices(call: Call, pitched: Pointer, extent: Pointer) -> None:
    pointer, pitch = (call.ffi.addressof(pitched, name) for name in ("ptr", "pitch"))
    allocate_rows(call, pointer, pitch, extent.width, extent.height * extent.depth)
    pitched.xsize, pitched.ysize = extent.width, extent.height


@serves("cudaMallocManaged cuMemAllocManaged")
def allocate_managed(call: Call, pointer: Pointer, size: int, flags: int) -> None:
    require(flags in (call.constant("cudaMemAttachGlobal"), call.constant("cudaMemAttachHost")))
    _allocate(call, pointer, size, MemoryKind.MANAGED)


@serves("cudaMallocHost cudaHostAlloc cuMemAllocHost cuMemHostAlloc")
def allocate_pinned(call: Call, pointer: Pointer, size: int, flags: int = 0) -> None:
    require(flags <= _HOST_FLAGS)
    _allocate(call, pointer, size, MemoryKind.PINNED, flags)


@serves("cudaFree cudaFreeHost")
@serves("cuMemFree cuMemFreeHost", Needs.DRIVER)
def free(call: Call, pointer: int) -> None:
    if pointer:
        process = call.process
        kinds = (MemoryKind.PINNED,) if call.name.endswith("Host") else (MemoryKind.DEVICE, MemoryKind.MANAGED)
        process.streams.forbid_in_capture()
        block = process.memory.owned(pointer, *kinds)
        process.wait_for_all()
        process.memory.release(block)


@serves("cudaHostRegister cuMemHostRegister")
def register(call: Call, start: int, size: int, flags: int) -> None:
    require(flags <= _HOST_FLAGS)
    call.process.memory.register(start, size, flags)


@serves("cudaHostUnregister cuMemHostUnregister")
def unregister(call: Call, start: int) -> None:
    memory = call.process.memory
    require(memory.find(start), "HostMemoryNotRegistered")
    block = memory.owned(start, MemoryKind.REGISTERED)
    call.process.wait_for_all()
    memory.release(block)


@serves("cudaHostGetDevicePointer cuMemHostGetDevicePointer")
def device_pointer(call: Call, pointer: Pointer, start: int, flags: int) -> None:
    block, offset = call.process.memory.require(start)
    require(not flags and call.process.memory.kind_of(block) is not MemoryKind.DEVICE)
    pointer[0] = block.address + offset


@serves("cudaHostGetFlags cuMemHostGetFlags")
def host_flags(call: Call, flags: Pointer, start: int) -> None:
    memory = call.process.memory
    require(memory.kind_of(block := memory.require(start)[0]) in _ON_HOST)
    flags[0] = memory.grants[block].flags | call.constant("cudaHostAllocMapped")


@serves("cudaMemGetInfo cuMemGetInfo")
def free_and_total(call: Call, free: Pointer | None, total: Pointer | None) -> None:
    memory = call.process.memory
    write_wanted((free, memory.total - memory.used), (total, memory.total))


@serves("cuMemGetAddressRange")
def address_range(call: Call, start: Pointer | None, size: Pointer | None, pointer: int) -> None:
    if not (found := call.process.memory.find(pointer)):
        raise ApiError("SymbolNotFound")
    write_wanted((start, pointer - found[1]), (size, found[0].array().nbytes))


@serves("cudaMemPrefetchAsync cuMemPrefetchAsync cudaMemAdvise cuMemAdvise")
def advise(call: Call, pointer: int, size: int) -> None:
    block, offset = call.process.memory.require(pointer)
    require(call.process.memory.kind_of(block) is MemoryKind.MANAGED and offset + size <= block.array().nbytes)


@serves("cudaStreamAttachMemAsync cuStreamAttachMemAsync")
def attach(call: Call, stream: CudaStream, pointer: int, size: int) -> None:
    advise(call, pointer, size)


@serves("cudaPointerGetAttributes")
def runtime_attributes(call: Call, about: Pointer, pointer: int) -> None:
    known = _about(call, pointer)
    kind = "Managed" if known["IS_MANAGED"][1] else ("Unregistered", "Host", "Device")[known["MEMORY_TYPE"][1]]
    about.type, about.device = call.constant(f"cudaMemoryType{kind}"), known["DEVICE_ORDINAL"][1]
    about.devicePointer, about.hostPointer = known["DEVICE_POINTER"][1], known["HOST_POINTER"][1]


@serves("cuPointerGetAttribute", Needs.DRIVER)
def driver_attribute(call: Call, place: int, attribute: int, pointer: int) -> None:
    call.process.memory.require(pointer)
    driver_attributes(call, 1, [attribute], [place], pointer)


@serves("cuPointerGetAttributes", Needs.DRIVER)
def driver_attributes(call: Call, count: int, attributes: Pointer, places: Pointer, pointer: int) -> None:
    known = _about(call, pointer)
    for index in range(count):
        name = call.named("CUpointer_attribute", attributes[index])
        if not (found := known.get(name.removeprefix("CU_POINTER_ATTRIBUTE_"))):
            raise NotServed(name)
        require(places[index])
        call.ffi.cast(f"{found[0]} *", places[index])[0] = found[1]


def _about(call: Call, pointer: int) -> dict[str, tuple[str, int]]:
    """The C type and the value of each attribute."""
    memory = call.process.memory
    block, offset = memory.find(pointer) or (None, 0)
    kind = memory.kind_of(block) if block else None
    on_host = block.host_address + offset if block else pointer
    return {
        "CONTEXT": ("uintptr_t", call.process.primary.handle if block else 0),
        "MEMORY_TYPE": ("int", 0 if not block else 1 if kind in _ON_HOST else 2),
        "DEVICE_POINTER": ("uintptr_t", block.address + offset if block else 0),
        "HOST_POINTER": ("uintptr_t", 0 if kind is MemoryKind.DEVICE else on_host),
        "IS_MANAGED": ("int", kind is MemoryKind.MANAGED),
        "DEVICE_ORDINAL": ("int", 0 if block else _NO_DEVICE),
        "RANGE_START_ADDR": ("uintptr_t", pointer - offset if block else 0),
        "RANGE_SIZE": ("size_t", block.array().nbytes if block else 0),
        "MAPPED": ("int", block is not None),
        "BUFFER_ID": ("uint64_t", block.window if block else 0),
    }


# Memory that is allocated and freed in a stream's order


def reserved(call: Call, size: int, kind: MemoryKind = MemoryKind.DEVICE) -> Allocate:
    """An address now, for memory that is there once the work has run."""
    memory = call.process.memory
    block = memory.allocate(size, kind)
    memory.reserved[block.window] = block
    return Allocate(block, memory.release(block))


def to_free(call: Call, pointer: int) -> Deallocate:
    memory = call.process.memory
    block = memory.reserved.get(window_of(pointer))
    return Deallocate(block if block and block.address == pointer else memory.owned(pointer, *MemoryKind))


@serves("cudaMallocAsync cuMemAllocAsync")
def allocate_in_order(
    call: Call, pointer: Pointer, size: int, stream: CudaStream, kind: MemoryKind = MemoryKind.DEVICE
) -> None:
    pointer[0] = 0
    if size:
        work = reserved(call, size, kind)
        call.process.streams.submit(call.process, stream, work)
        pointer[0] = work.block.address
        if not stream.capture:
            del call.process.memory.reserved[work.block.window]


@serves("cudaMallocFromPoolAsync cuMemAllocFromPoolAsync")
def allocate_from_pool(call: Call, pointer: Pointer, size: int, pool: MemoryPool, stream: CudaStream) -> None:
    allocate_in_order(call, pointer, size, stream, pool.kind)


@serves("cudaFreeAsync cuMemFreeAsync")
def free_in_order(call: Call, pointer: int, stream: CudaStream) -> None:
    if pointer:
        call.process.streams.submit(call.process, stream, to_free(call, pointer))


@serves("cudaDeviceGetDefaultMemPool cuDeviceGetDefaultMemPool cudaDeviceGetMemPool cuDeviceGetMemPool", Needs.DRIVER)
def default_pool(call: Call, pool: Pointer, device: int) -> None:
    require_device(device)
    settings = call.process.settings
    if "default pool" not in settings:
        settings["default pool"] = call.process.add(MemoryPool(MemoryKind.DEVICE)).handle
    pool[0] = settings.get("pool" if "Default" not in call.name else None, settings["default pool"])


@serves("cudaDeviceSetMemPool cuDeviceSetMemPool", Needs.DRIVER)
def set_pool(call: Call, device: int, pool: MemoryPool) -> None:
    require_device(device)
    call.process.settings["pool"] = pool.handle


@serves("cudaMemPoolCreate cuMemPoolCreate", Needs.DRIVER)
def create_pool(call: Call, pool: Pointer, wishes: Pointer) -> None:
    if call.named("CUmemAllocationType", wishes.allocType).endswith("MANAGED"):
        kind = MemoryKind.MANAGED
    else:
        is_on_device = wishes.location.type == call.constant("CU_MEM_LOCATION_TYPE_DEVICE")
        kind = MemoryKind.DEVICE if is_on_device else MemoryKind.PINNED
    pool[0] = call.process.add(MemoryPool(kind)).handle


@serves("cudaMemPoolDestroy cuMemPoolDestroy", Needs.DRIVER)
def destroy_pool(call: Call, pool: MemoryPool) -> None:
    del call.process.handles[pool.handle]


@serves("cudaMemPoolTrimTo cuMemPoolTrimTo cudaMemPoolSetAccess cuMemPoolSetAccess", Needs.DRIVER)
def changes_nothing(call: Call, pool: MemoryPool) -> None:
    pass


@serves("cudaMemPoolSetAttribute cuMemPoolSetAttribute", Needs.DRIVER)
def set_pool_attribute(call: Call, pool: MemoryPool, attribute: int, value: int) -> None:
    pool.attributes[attribute] = _pool_value(call, attribute, value)[0]


@serves("cudaMemPoolGetAttribute cuMemPoolGetAttribute", Needs.DRIVER)
def get_pool_attribute(call: Call, pool: MemoryPool, attribute: int, value: int) -> None:
    name = call.named("CUmemPool_attribute", attribute)
    if "_MEM_" in name:
        raise NotServed(name)
    _pool_value(call, attribute, value)[0] = pool.attributes.get(attribute, "REUSE" in name)


def _pool_value(call: Call, attribute: int, place: int) -> Pointer:
    require(place)
    return call.ffi.cast("int *" if "REUSE" in call.named("CUmemPool_attribute", attribute) else "uint64_t *", place)


@serves("cudaDeviceGetGraphMemAttribute cuDeviceGetGraphMemAttribute", Needs.DRIVER)
def graph_memory(call: Call, device: int, attribute: int, value: int) -> None:
    require_device(device)
    require(value)
    grants = call.process.memory.grants
    live = (grants[block].size for block in call.process.memory.reserved.values() if block in grants)
    call.ffi.cast("uint64_t *", value)[0] = sum(live)


@serves("cudaDeviceGraphMemTrim cuDeviceGraphMemTrim", Needs.DRIVER)
def trim_graph_memory(call: Call, device: int) -> None:
    require_device(device)
