"""Streams, events, host functions and capture."""

from collections.abc import Iterable

from lanewise.sim.device.order import Clock

from ..entry import Call
from ..graphs import CudaGraph, GraphNode
from ..streams import CudaEvent, CudaStream
from ..table import ApiError, Needs, Pointer, require, serves, write_wanted
from ..work import HostCall

_HIGHEST_PRIORITY = -5
_EVENT_FLAGS = 0x7
_LEAST_MILLISECONDS = 0.001


@serves("cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority")
@serves("cuStreamCreate cuStreamCreateWithPriority")
def create(call: Call, stream: Pointer, flags: int = 0, priority: int = 0) -> None:
    require(flags <= call.constant("cudaStreamNonBlocking"))
    process = call.process
    stream[0] = process.add(process.streams.create(flags, min(max(priority, _HIGHEST_PRIORITY), 0))).handle


@serves("cudaStreamDestroy cuStreamDestroy")
def destroy(call: Call, handle: int) -> None:
    call.process.streams.destroy(call.process.find(handle, CudaStream))
    del call.process.handles[handle]


@serves("cudaDeviceGetStreamPriorityRange cuCtxGetStreamPriorityRange")
def priorities(call: Call, least: Pointer | None, greatest: Pointer | None) -> None:
    write_wanted((least, 0), (greatest, _HIGHEST_PRIORITY))


@serves("cudaStreamGetFlags cuStreamGetFlags cudaStreamGetPriority cuStreamGetPriority cudaStreamGetId cuStreamGetId")
@serves("cudaStreamGetDevice cuStreamGetDevice")
def describe(call: Call, stream: CudaStream, value: Pointer) -> None:
    known = {"Flags": stream.flags, "Priority": stream.priority, "Id": stream.timeline.number + 1, "Device": 0}
    value[0] = known[call.name.partition("Get")[2]]


@serves("cuStreamGetCtx")
def context(call: Call, stream: CudaStream, context: Pointer | None, green: Pointer | None = None) -> None:
    write_wanted((context, call.process.thread.contexts[-1].handle), (green, 0))


@serves("cudaStreamSetAttribute cuStreamSetAttribute")
def set_attribute(call: Call, stream: CudaStream, attribute: int, value: Pointer) -> None:
    stream.attributes[attribute] = call.ffi.buffer(value)[:]


@serves("cudaStreamGetAttribute cuStreamGetAttribute")
def get_attribute(call: Call, stream: CudaStream, attribute: int, value: Pointer) -> None:
    room = call.ffi.buffer(value)
    room[:] = stream.attributes.get(attribute, bytes(len(room)))


def _wait_or_query(call: Call, clock: Clock) -> None:
    (call.process.query if call.name.endswith("Query") else call.process.wait)(clock)


@serves("cudaStreamSynchronize cuStreamSynchronize cudaStreamQuery cuStreamQuery")
def synchronise(call: Call, stream: CudaStream) -> None:
    if stream.capture:
        raise stream.capture.spoil("StreamCaptureUnsupported")
    _wait_or_query(call, call.process.streams.pending(stream))


@serves("cudaLaunchHostFunc cuLaunchHostFunc")
def host_function(call: Call, stream: CudaStream, function: Pointer, data: int) -> None:
    call.process.streams.submit(call.process, stream, HostCall(lambda: function(data)))


@serves("cudaStreamAddCallback cuStreamAddCallback")
def callback(call: Call, handle: int, function: Pointer, data: int, flags: int) -> None:
    require(not flags)
    host_function(call, call.stream(handle), lambda data: function(handle, 0, data), data)


@serves("cudaEventCreate cudaEventCreateWithFlags cuEventCreate")
def create_event(call: Call, event: Pointer, flags: int = 0) -> None:
    require(flags <= _EVENT_FLAGS)
    event[0] = call.process.add(CudaEvent(not flags & call.constant("cudaEventDisableTiming"))).handle


@serves("cudaEventDestroy cuEventDestroy")
def destroy_event(call: Call, event: CudaEvent) -> None:
    del call.process.handles[event.handle]


@serves("cudaEventRecord cuEventRecord cudaEventRecordWithFlags cuEventRecordWithFlags")
def record(call: Call, event: CudaEvent, stream: CudaStream, is_external: int = 0) -> None:
    call.process.streams.record(call.process, stream, event, bool(is_external))


@serves("cudaStreamWaitEvent cuStreamWaitEvent")
def await_event(call: Call, stream: CudaStream, event: CudaEvent, is_external: int) -> None:
    call.process.streams.await_event(call.process, stream, event, bool(is_external))


@serves("cudaEventSynchronize cuEventSynchronize cudaEventQuery cuEventQuery")
def synchronise_event(call: Call, event: CudaEvent) -> None:
    if event.capture:
        raise event.capture.spoil("CapturedEvent")
    _wait_or_query(call, event.clock)


@serves("cudaEventElapsedTime cuEventElapsedTime")
def elapsed(call: Call, milliseconds: Pointer, start: CudaEvent, end: CudaEvent) -> None:
    require(start.is_timed and end.is_timed and start.clock and end.clock, "InvalidResourceHandle")
    call.process.query(start.clock, end.clock)
    milliseconds[0] = (end.time - start.time) * 1000 or _LEAST_MILLISECONDS * (start is not end)


# Capture


def nodes_at(call: Call, handles: Pointer | None, count: int, graph: CudaGraph) -> list[GraphNode]:
    require(handles or not count)
    nodes = [call.process.find(handle, GraphNode) for handle in (handles[0:count] if handles else ())]
    require(all(node.graph is graph for node in nodes))
    return nodes


def _mode(call: Call, mode: int) -> str:
    return call.named("enum cudaStreamCaptureMode", mode).removeprefix("cudaStreamCaptureMode")


@serves("cudaStreamBeginCapture cuStreamBeginCapture")
def begin_capture(call: Call, stream: CudaStream, mode: int = 0) -> None:
    call.process.streams.begin_capture(stream, call.process.add(CudaGraph()), _mode(call, mode), [])


@serves("cudaStreamBeginCaptureToGraph cuStreamBeginCaptureToGraph")
def capture_into(
    call: Call,
    stream: CudaStream,
    graph: CudaGraph,
    after: Pointer | None,
    edges: Pointer | None,
    count: int,
    mode: int,
) -> None:
    call.process.streams.begin_capture(stream, graph, _mode(call, mode), nodes_at(call, after, count, graph))


@serves("cudaStreamEndCapture cuStreamEndCapture")
def end_capture(call: Call, stream: CudaStream, graph: Pointer | None) -> None:
    write_wanted((graph, 0))
    write_wanted((graph, call.process.streams.end_capture(stream).handle))


@serves("cudaStreamIsCapturing cuStreamIsCapturing cudaStreamGetCaptureInfo cuStreamGetCaptureInfo")
def capture_info(call: Call, stream: CudaStream, status: Pointer, *places: Pointer) -> None:
    capture = stream.capture
    name = "None" if not capture else "Active" if capture.is_valid else "Invalidated"
    status[0] = call.constant(f"cudaStreamCaptureStatus{name}")
    if capture:
        handles: Iterable[int] = [node.handle for node in stream.tail]
        stream.shown = call.ffi.new("uintptr_t[]", handles), call.ffi.new("char[]", 8 * len(stream.tail))
        write_wanted(*zip(places, (capture.number, capture.graph.handle, stream.shown[0]), strict=False))
        write_wanted(*((place, len(stream.tail)) for place in places[3:][-1:]))
        if len(places) > 4 and places[3]:  # the edges' data, all zeros
            places[3][0] = call.ffi.cast(call.ffi.typeof(places[3]).item, stream.shown[1])


@serves("cudaStreamUpdateCaptureDependencies cuStreamUpdateCaptureDependencies")
def update_capture(call: Call, stream: CudaStream, handles: Pointer | None, *rest: int) -> None:
    if not stream.capture:
        raise ApiError("IllegalState")
    count, replaces = rest[-2:]
    nodes = nodes_at(call, handles, count, stream.capture.graph)
    stream.tail = nodes if replaces else [*stream.tail, *nodes]


@serves("cudaThreadExchangeStreamCaptureMode cuThreadExchangeStreamCaptureMode", Needs.DRIVER)
def exchange_mode(call: Call, mode: Pointer) -> None:
    modes = call.process.streams.modes
    modes.mode, mode[0] = _mode(call, mode[0]), call.constant(f"cudaStreamCaptureMode{modes.mode}")
