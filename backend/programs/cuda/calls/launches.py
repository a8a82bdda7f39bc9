"""The ways to launch a kernel."""

from dataclasses import replace

from lanewise.ptx.launches.launch import Dim3

from ..entry import Call
from ..kernels import Configuration, RunKernel
from ..modules import CudaFunction
from ..streams import CudaStream
from ..table import Needs, NotServed, Pointer, require, serves

# The attributes that order other work by this launch. The rest that are not read below concern only its speed.
_NOT_MODELLED = ("ProgrammaticEvent", "LaunchCompletionEvent", "DeviceUpdatableKernelNode")


def find_function(call: Call, handle: int) -> CudaFunction:
    require(handle, "InvalidDeviceFunction", "InvalidResourceHandle")
    return call.process.find(handle, CudaFunction)


def sizes_of(given: Pointer) -> Dim3:
    return given.x, given.y, given.z


def plain_configuration(call: Call, given: Pointer, shared_bytes: int) -> Configuration:
    """From a launch's configuration or a kernel node's parameters."""
    if not call.is_driver:
        return Configuration(sizes_of(given.gridDim), sizes_of(given.blockDim), shared_bytes)
    grid, block = (tuple(getattr(given, f"{name}Dim{axis}") for axis in "XYZ") for name in ("grid", "block"))
    return Configuration(grid, block, shared_bytes)


def configuration_of(call: Call, given: Pointer) -> Configuration:
    found = plain_configuration(call, given, given.sharedMemBytes if call.is_driver else given.dynamicSmemBytes)
    require(given.attrs or not given.numAttrs)
    for attribute in given.attrs[0 : given.numAttrs] if given.numAttrs else ():
        found = with_attribute(call, found, attribute.id, attribute.value if call.is_driver else attribute.val)
    return found


def with_attribute(call: Call, found: Configuration, attribute: int, value: Pointer) -> Configuration:
    name = call.named("cudaLaunchAttributeID", attribute).removeprefix("cudaLaunchAttribute")
    if name in _NOT_MODELLED:
        raise NotServed(f"the attribute {name}")
    if name == "ClusterDimension":
        return replace(found, cluster=sizes_of(value.clusterDim))
    if name == "ProgrammaticStreamSerialization":
        return replace(found, is_dependent=bool(value.programmaticStreamSerializationAllowed))
    return replace(found, is_cooperative=bool(value.cooperative)) if name == "Cooperative" else found


def address_of(call: Call, pointer: Pointer | None) -> int:
    return int(call.ffi.cast("uintptr_t", pointer or 0))


def _launch(
    call: Call, handle: int, configuration: Configuration, stream: CudaStream, *parameters: Pointer | None
) -> None:
    work = RunKernel.of(find_function(call, handle), configuration, *(address_of(call, each) for each in parameters))
    call.process.streams.submit(call.process, stream, work)


@serves("__cudaPushCallConfiguration", Needs.NOTHING)
def push_configuration(call: Call, grid: Pointer, block: Pointer, shared_bytes: int, stream: int) -> None:
    call.process.thread.configurations.append((sizes_of(grid), sizes_of(block), shared_bytes, stream))


@serves("__cudaPopCallConfiguration", Needs.NOTHING)
def pop_configuration(call: Call, grid: Pointer, block: Pointer, shared_bytes: Pointer, stream: Pointer) -> None:
    require(call.process.thread.configurations, "MissingConfiguration")
    grid[0], block[0], shared_bytes[0], stream[0] = call.process.thread.configurations.pop()


@serves("cudaLaunchKernel __cudaLaunchKernel cudaLaunchCooperativeKernel")
def launch(
    call: Call, handle: int, grid: Pointer, block: Pointer, args: Pointer | None, shared_bytes: int, stream: CudaStream
) -> None:
    configuration = Configuration(sizes_of(grid), sizes_of(block), shared_bytes, None, "Cooperative" in call.name)
    _launch(call, handle, configuration, stream, args)


@serves("cuLaunchKernel cuLaunchCooperativeKernel")
def driver_launch(call: Call, handle: int, *given: Pointer) -> None:
    configuration = Configuration(given[:3], given[3:6], given[6], None, "Cooperative" in call.name)
    _launch(call, handle, configuration, call.stream(given[7]), *given[8:])


@serves("cudaLaunchKernelExC cuLaunchKernelEx")
def launch_with_attributes(call: Call, given: Pointer, handle: int, *parameters: Pointer) -> None:
    stream = call.stream(given.hStream if call.is_driver else given.stream)
    _launch(call, handle, configuration_of(call, given), stream, *parameters)
