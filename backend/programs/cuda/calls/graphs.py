"""Building, changing and launching graphs."""

from collections.abc import Callable
from dataclasses import replace

from ..entry import Call
from ..graphs import CudaGraph, GraphNode, RunGraph, RunnableGraph
from ..kernels import RunKernel
from ..streams import Await, CudaEvent, CudaStream, Record
from ..table import ApiError, Needs, NotServed, Pointer, require, serves, write_wanted
from ..work import HostCall, Work
from .copies import box_transfer, fill, transfer
from .launches import address_of, find_function, plain_configuration, with_attribute
from .memory import reserved, to_free
from .streams import nodes_at


def _apis(names: str) -> str:
    return " ".join(f"cudaGraph{name} cuGraph{name}" for name in names.split())


def _given(pointer: Pointer) -> Pointer:
    require(pointer)
    return pointer


def _kernel(call: Call, given: Pointer) -> Work:
    function = find_function(call, _given(given).func or getattr(given, "kern", 0))
    configuration = plain_configuration(call, given, given.sharedMemBytes)
    return RunKernel.of(function, configuration, address_of(call, given.kernelParams), address_of(call, given.extra))


def _fill(call: Call, given: Pointer, *context: int) -> Work:
    shape = 1, _given(given).height, given.width * given.elementSize
    return fill(call, (given.dst, 0, given.pitch), shape, given.value, given.elementSize)


def _host(call: Call, given: Pointer) -> Work:
    function, data = _given(_given(given).fn), given.userData
    return HostCall(lambda: function(data))


def _allocation(call: Call, given: Pointer) -> Work:
    require(_given(given).bytesize)
    work = reserved(call, given.bytesize)
    given.dptr = work.block.address
    return work


# The work of each kind of node, from the arguments that its calls end with.
_NODES: dict[str, Callable[..., Work]] = {
    "KernelNode": _kernel,
    "MemcpyNode": lambda call, given, *context: box_transfer(call, _given(given)),
    "MemcpyNode1D": lambda call, to, of, size, kind: transfer(call, (to, 0, 0), (of, 0, 0), (1, 1, size), kind),
    "MemsetNode": _fill,
    "HostNode": _host,
    "EmptyNode": lambda call: Work(),
    "ChildGraphNode": lambda call, graph: RunGraph(RunnableGraph(call.process.find(graph, CudaGraph))),
    "EventRecordNode": lambda call, event: Record(call.process.find(event, CudaEvent)),
    "EventWaitNode": lambda call, event: Await(call.process.find(event, CudaEvent)),
    "MemAllocNode": _allocation,
    "MemFreeNode": to_free,
}
_SETTERS = {
    kind.replace("Node", "NodeSetParams"): kind for kind in _NODES if not kind.startswith(("MemAlloc", "Event"))
}


@serves(_apis("Create"))
def create(call: Call, graph: Pointer, flags: int) -> None:
    require(not flags)
    graph[0] = call.process.add(CudaGraph()).handle


@serves(_apis("Destroy"), Needs.DRIVER)
def destroy(call: Call, graph: CudaGraph) -> None:
    for handled in (graph, *graph.nodes):
        del call.process.handles[handled.handle]


@serves(_apis("Clone"))
def clone(call: Call, twin: Pointer, graph: CudaGraph) -> None:
    (made := CudaGraph()).take(graph)
    for node in made.nodes:
        call.process.add(node)
    twin[0] = call.process.add(made).handle


@serves(_apis("NodeFindInClone"))
def find_in_clone(call: Call, twin: Pointer, node: GraphNode, graph: CudaGraph) -> None:
    require(node in graph.copy_of)
    twin[0] = graph.copy_of[node].handle


@serves(_apis(" ".join(f"Add{kind}" for kind in _NODES)))
def add_node(call: Call, node: Pointer, graph: CudaGraph, after: Pointer | None, count: int, *given: Pointer) -> None:
    earlier, work = nodes_at(call, after, count, graph), _NODES[call.name.partition("Add")[2]](call, *given)
    node[0] = call.process.add(graph.add(work, earlier)).handle


@serves(_apis("AddNode"))
def add_any_node(call: Call, node: Pointer, graph: CudaGraph, after: Pointer | None, *rest: Pointer) -> None:
    count, given = rest[-2], _given(rest[-1])
    kind = call.named("enum cudaGraphNodeType", given.type).removeprefix("cudaGraphNodeType")
    makers: dict[str, Callable[[], Work]] = {
        "Kernel": lambda: _kernel(call, given.kernel),
        "Memcpy": lambda: box_transfer(call, given.memcpy.copyParams),
        "Memset": lambda: _fill(call, given.memset),
        "Host": lambda: _host(call, given.host),
        "Empty": Work,
        "Graph": lambda: _NODES["ChildGraphNode"](call, given.graph.graph),
        "EventRecord": lambda: _NODES["EventRecordNode"](call, given.eventRecord.event),
        "WaitEvent": lambda: _NODES["EventWaitNode"](call, given.eventWait.event),
        "MemAlloc": lambda: _allocation(call, given.alloc),
        "MemFree": lambda: to_free(call, given.free.dptr),
    }
    if kind not in makers:
        raise NotServed(f"a node of the type {kind}")
    earlier = nodes_at(call, after, count, graph)
    node[0] = call.process.add(graph.add(makers[kind](), earlier)).handle


@serves(_apis("DestroyNode"))
def destroy_node(call: Call, node: GraphNode) -> None:
    node.graph.nodes.remove(node)
    for other in node.graph.nodes:
        other.after = [each for each in other.after if each is not node]
    del call.process.handles[node.handle]


def _changed(old: Work, new: Work) -> Work:
    """A kernel keeps the attributes of its node."""
    require(new.kind == old.kind)
    if isinstance(old, RunKernel) and isinstance(new, RunKernel):
        sizes = {name: getattr(new.configuration, name) for name in ("grid", "block", "shared_bytes")}
        return replace(new, configuration=replace(old.configuration, **sizes))
    return new


@serves(_apis(" ".join(_SETTERS)))
def set_parameters(call: Call, node: GraphNode, *given: Pointer) -> None:
    kind = _SETTERS[call.name.partition("Graph")[2].removeprefix("Exec")]
    node.work = _changed(node.work, _NODES[kind](call, *given))


def _twin(runnable: RunnableGraph, node: GraphNode) -> GraphNode:
    require(node in runnable.graph.copy_of)
    return runnable.graph.copy_of[node]


@serves(_apis(" ".join(f"Exec{name}" for name in _SETTERS)))
def set_runnable_parameters(call: Call, runnable: RunnableGraph, node: GraphNode, *given: Pointer) -> None:
    set_parameters(call, _twin(runnable, node), *given)


def _kernel_of(node: GraphNode) -> RunKernel:
    if not isinstance(node.work, RunKernel):
        raise ApiError("InvalidValue")
    return node.work


@serves(_apis("KernelNodeGetParams"))
def kernel_parameters(call: Call, node: GraphNode, given: Pointer) -> None:
    ffi, work = call.ffi, _kernel_of(node)
    values, sizes = [ffi.new("char[]", data) for data in work.parameters], work.configuration
    node.shown = ffi.new("uintptr_t[]", [address_of(call, value) for value in values]), values
    ffi.buffer(given)[:] = bytes(ffi.sizeof(given[0]))
    given.kernelParams, given.sharedMemBytes = node.shown[0], sizes.shared_bytes
    if call.is_driver:
        given.func = work.function.handle
        given.gridDimX, given.gridDimY, given.gridDimZ = sizes.grid
        given.blockDimX, given.blockDimY, given.blockDimZ = sizes.block
    else:
        given.func, given.gridDim, given.blockDim = work.function.stub or work.function.handle, sizes.grid, sizes.block


@serves(_apis("KernelNodeSetAttribute"))
def set_kernel_attribute(call: Call, node: GraphNode, attribute: int, value: Pointer) -> None:
    work = _kernel_of(node)
    node.work = replace(work, configuration=with_attribute(call, work.configuration, attribute, value))


@serves(_apis("NodeSetEnabled"))
def set_enabled(call: Call, runnable: RunnableGraph, node: GraphNode, is_enabled: int) -> None:
    _twin(runnable, node).is_enabled = bool(is_enabled)


@serves(_apis("NodeGetEnabled"))
def get_enabled(call: Call, runnable: RunnableGraph, node: GraphNode, is_enabled: Pointer) -> None:
    is_enabled[0] = _twin(runnable, node).is_enabled


@serves(_apis("NodeGetType"))
def node_type(call: Call, node: GraphNode, kind: Pointer) -> None:
    kind[0] = call.constant(f"cudaGraphNodeType{node.work.kind}")


@serves(_apis("AddDependencies RemoveDependencies"))
def change_edges(call: Call, graph: CudaGraph, starts: Pointer | None, ends: Pointer | None, *rest: Pointer) -> None:
    *data, count = rest
    if data and data[0] and any(call.ffi.buffer(data[0], call.ffi.sizeof(data[0][0]) * count)[:]):
        raise NotServed("edges that are not plain")
    adds = "Add" in call.name
    edges = list(zip(nodes_at(call, starts, count, graph), nodes_at(call, ends, count, graph), strict=True))
    require(all(start is not end and (start in end.after) != adds for start, end in edges))
    for start, end in edges:
        end.after = [*end.after, start] if adds else [each for each in end.after if each is not start]


def _list(call: Call, columns: list[list[GraphNode]], places: tuple[Pointer, ...]) -> None:
    """`places` has room for each column, perhaps for the edges' data, and last the count."""
    count, wanted = _given(places[-1]), len(columns[0])
    for place, nodes in zip(places, columns, strict=False):
        if place:
            place[0 : count[0]] = ([node.handle for node in nodes] + [0] * count[0])[: count[0]]
    for data in places[len(columns) : -1]:
        if data:
            call.ffi.memmove(data, blank := bytes(call.ffi.sizeof(data[0]) * count[0]), len(blank))
    count[0] = min(count[0], wanted) if places[0] else wanted


@serves(_apis("GetNodes GetRootNodes"))
def nodes(call: Call, graph: CudaGraph, *places: Pointer) -> None:
    _list(call, [[node for node in graph.nodes if "Root" not in call.name or not node.after]], places)


@serves(_apis("GetEdges"))
def edges(call: Call, graph: CudaGraph, *places: Pointer) -> None:
    pairs = [(start, end) for end in graph.nodes for start in end.after]
    _list(call, [[start for start, _ in pairs], [end for _, end in pairs]], places)


@serves(_apis("NodeGetDependencies NodeGetDependentNodes"))
def neighbours(call: Call, node: GraphNode, *places: Pointer) -> None:
    is_before = call.name.endswith("Dependencies")
    _list(call, [node.after if is_before else [each for each in node.graph.nodes if node in each.after]], places)


@serves(_apis("Instantiate InstantiateWithFlags InstantiateWithParams"))
def instantiate(call: Call, runnable: Pointer, graph: CudaGraph, *rest: Pointer) -> None:
    runnable[0] = call.process.add(RunnableGraph(graph)).handle
    if call.name.endswith("Params"):
        _given(rest[0]).result_out = 0


@serves(_apis("ExecDestroy"), Needs.DRIVER)
def destroy_runnable(call: Call, runnable: RunnableGraph) -> None:
    del call.process.handles[runnable.handle]


@serves(_apis("ExecUpdate"))
def update(call: Call, runnable: RunnableGraph, graph: CudaGraph, *places: Pointer) -> None:
    def outline(nodes: list[GraphNode]) -> list[list[int]]:
        numbers = {node: number for number, node in enumerate(nodes)}
        return [[numbers[each] for each in node.after] for node in nodes]

    own, result = runnable.graph.nodes, "Success"
    if outline(own) != outline(graph.nodes):
        result = "ErrorTopologyChanged"
    elif [node.work.kind for node in own] != [node.work.kind for node in graph.nodes]:
        result = "ErrorNodeTypeChanged"
    code = call.constant(f"cudaGraphExecUpdate{result}")
    write_wanted(*zip(places, (0, code) if len(places) > 1 else ([code, 0, 0],), strict=True))
    require(not code, "GraphExecUpdateFailure")
    for node, given in zip(own, graph.nodes, strict=True):
        node.work = given.work


@serves(_apis("Upload"))
def upload(call: Call, runnable: RunnableGraph, stream: CudaStream) -> None:
    pass


@serves(_apis("Launch"))
def launch(call: Call, runnable: RunnableGraph, stream: CudaStream) -> None:
    call.process.streams.submit(call.process, stream, RunGraph(runnable))
