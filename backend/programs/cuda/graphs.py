"""Graphs of work, and their launch."""

from __future__ import annotations

import graphlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lanewise.ptx.flow import reachable
from lanewise.sim.device.order import Clock, Moment, joined

from .handles import Handled
from .table import ApiError
from .work import Work

if TYPE_CHECKING:
    from .process import Process


class GraphNode(Handled):
    when_unknown = "InvalidValue"

    def __init__(self, graph: CudaGraph, work: Work, after: Iterable[GraphNode]) -> None:
        super().__init__()
        self.graph, self.work, self.after = graph, work, list(after)
        self.is_enabled = True
        self.shown: Any = None  # its parameters as C arrays, which the program may still be reading


class CudaGraph(Handled):
    when_unknown = "InvalidValue"

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[GraphNode] = []
        self.copy_of: dict[GraphNode, GraphNode] = {}  # for each node of the graph that this was copied from

    def add(self, work: Work, after: Iterable[GraphNode]) -> GraphNode:
        self.nodes.append(node := GraphNode(self, work, after))
        return node

    def ancestors(self, nodes: list[GraphNode]) -> set[GraphNode]:
        return set(reachable(nodes, lambda node: node.after))

    def take(self, other: CudaGraph) -> None:
        self.copy_of = {node: self.add(node.work, ()) for node in other.nodes}
        for node, twin in self.copy_of.items():
            twin.after = [self.copy_of[earlier] for earlier in node.after]


class RunnableGraph(Handled):
    when_unknown = "InvalidValue"

    def __init__(self, graph: CudaGraph) -> None:
        super().__init__()
        self.graph = CudaGraph()
        self.graph.take(graph)
        try:
            self.order = list(graphlib.TopologicalSorter({n: n.after for n in self.graph.nodes}).static_order())
        except graphlib.CycleError:
            raise ApiError("InvalidValue") from None
        self.clock: Clock = {}  # of its latest launch, which the next one waits for
        # Each node goes on with the chain of one that it follows, so that clocks are as long as the graph is wide.
        self.chains: dict[GraphNode, Hashable] = {}
        ends: set[GraphNode | None] = set()
        for node in self.order:
            earlier = next((each for each in node.after if each in ends), None)
            self.chains[node] = self.chains[earlier] if earlier else (self.handle, len(self.chains))
            ends.discard(earlier)
            ends.add(node)


@dataclass(frozen=True)
class RunGraph(Work):
    runnable: RunnableGraph
    kind = "Graph"

    def follows(self) -> Clock:
        return self.runnable.clock

    def submit(self, process: Process, moment: Moment) -> Clock:
        runnable, moments = self.runnable, dict[GraphNode, Moment]()
        clocks: dict[GraphNode, Clock] = {}
        for node in runnable.order:
            clock = joined(moment.clock, node.work.follows(), *(clocks[earlier] for earlier in node.after))
            kernels = [each for each in node.after if each.work.kind == "Kernel"] if node.work.is_dependent else []
            overlaps = moments[kernels[0]] if kernels else None
            moments[node] = Moment.after(clock, runnable.chains[node], f"a graph in {moment.where}", overlaps)
            clocks[node] = (node.work if node.is_enabled else Work()).submit(process, moments[node])
        runnable.clock = joined(moment.clock, *clocks.values())
        return runnable.clock
