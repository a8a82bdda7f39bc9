"""The two things that a proof compares: a kernel, and a claim or another kernel."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.memory_image import allocations
from lanewise.sim.origins.inputs import Cells, Inputs, element_name
from lanewise.sim.origins.marks import values_in
from lanewise.specs.errors import InputError

from .graph import Graph
from .reading import limits


class GraphInputs(Inputs):
    """A launch's inputs as nodes of a graph. With `like`, buffers of the same name have that launch's nodes."""

    def __init__(self, graph: Graph, launch: Launch, fixed: Collection[str], like: Inputs | None = None) -> None:
        super().__init__(launch, len(graph), fixed)
        for allocation in self.allocations:
            if len({view.name in fixed for view in allocation.views}) > 1:
                raise InputError(f"{allocation.name} share memory, so `fixed` must name all of them or none")
        for cells in self.cells:
            low, high = (-np.inf, np.inf) if cells.element.kind == "float" else limits(cells.element)
            low, high = (0, 1) if cells.dtype.kind == "b" else (low if low > -(2**52) else -np.inf, high)
            graph.inputs(cells.count, low, high if high < 2**52 else np.inf)
        self._numbers: Array | None = None
        if like:
            self._numbers = self._shared_with(like, [name for name in launch.buffers if name in like.launch.buffers])

    def _shared_with(self, like: Inputs, names: list[str]) -> Array:
        numbers = np.arange(self.first, self.end)
        pairs = [[values_in(side.marks(*side.places(name))[..., 0]).ravel() for side in (self, like)] for name in names]
        own, theirs = np.concatenate(pairs, axis=1)
        own, theirs = own[own > 0], theirs[own > 0]
        numbers[own - self.first] = theirs
        if (numbers[own - self.first] != theirs).any() or len(np.unique(own)) != len(np.unique(theirs)):
            raise InputError("buffers share memory in one launch as they do not in the other")
        return numbers

    def number(self, cells: Cells, index: Array) -> Array:
        return cells.first + index if self._numbers is None else self._numbers[cells.first - self.first + index]

    def numbered(self) -> Iterator[tuple[Cells, Array]]:
        return ((cells, self.number(cells, np.arange(cells.count))) for cells in self.cells)

    def filled(self, values: Array) -> Launch:
        """A copy of the launch in which each input has the value of its node."""
        launch = self.launch.copy()
        launch.recorded, memory = None, allocations(launch)
        for cells, numbers in self.numbered():
            memory[cells.allocation].data[cells.start : cells.end].view(cells.held)[:] = values[numbers].astype(
                cells.held
            )
        return launch


@dataclass
class Side:
    title: str  # "the kernel"
    inputs: GraphInputs | None  # None for a claim
    buffers: dict[str, Array] = field(default_factory=dict)  # the nodes that they hold at the end
    followed: Launch | None = None  # the launch that was run to make the graph, if that went through

    @property
    def nodes(self) -> Array:
        """All its elements, end to end."""
        return np.concatenate([nodes.ravel() for nodes in self.buffers.values()])

    def element(self, place: int) -> tuple[str, tuple[int, ...]]:
        """The buffer and index of one of `nodes`."""
        for name, nodes in self.buffers.items():
            if place < nodes.size:
                return name, tuple(map(int, np.unravel_index(place, nodes.shape)))
            place -= nodes.size
        raise IndexError(place)

    def name(self, place: int) -> str:
        return element_name(*self.element(place))


def input_name(sides: Collection[Side], node: int) -> str:
    return next(s.inputs.name(node) for s in sides if s.inputs and s.inputs.first <= node < s.inputs.end)
