"""The two ends of a copy, and everything else that its proof needs to know."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from lanewise.ptx.ir import Operand, Register
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.layouts.layout import Layout, unflatten
from lanewise.specs.types import ElementType
from lanewise.verify.terms.evaluation import Point, evaluate, evaluate_all, smallest
from lanewise.verify.terms.solver import find_smallest
from lanewise.verify.terms.terms import Term, Value, unknown, unknowns

ADDRESS_BITS = {"global": 64, "shared": 32, "shared::cluster": 32}


@dataclass(frozen=True)
class CopyEnd:
    """A box of a buffer. Its elements are numbered row-major over `extents`.

    Strides, offsets and origins that are not ints are terms for the prover, and `RunTime` values for dispatch.
    """

    name: str
    space: Literal["global", "shared", "shared::cluster", "register"]
    element: ElementType
    layout: Layout  # of the whole buffer
    shape: tuple[int, ...]  # of the whole buffer
    origin: tuple[Any, ...]  # by the buffer's dimensions
    extents: tuple[int, ...]
    dims: tuple[int, ...]  # the buffer's dimension along which each of the region's runs
    base: Operand | None = None  # holds the address of offset 0
    alignment: int = 0  # of that address, in bytes
    capacity: int | None = None  # elements in the buffer
    registers: tuple[Register, ...] = ()  # a thread's storage, with the slots packed from the low bits up
    bounded: bool = True  # False: the size is unknown, and the layout is one triple for each dimension
    steps: tuple[int, ...] = ()  # by the region's dimensions; all 1 if empty

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def long_extents(self) -> tuple[int, ...]:
        return tuple(extent for extent in self.extents if extent != 1)

    @property
    def long_dims(self) -> tuple[int, ...]:
        """The buffer's dimension for each of those."""
        return tuple(dim for dim, extent in zip(self.dims, self.extents, strict=True) if extent != 1)

    @property
    def lies_inside(self) -> str:
        """What is assumed of a buffer whose size is not known."""
        return f"the region of {self.name} lies inside it"

    @property
    def in_memory(self) -> bool:
        return self.space != "register"

    @property
    def slots(self) -> int:
        return sum(register.type.size for register in self.registers) // self.element.size

    def with_unit_extents(self, coordinates: Sequence[Any]) -> list[Any]:
        """Coordinates along the long extents, as the region's."""
        along = iter(coordinates)
        return [next(along) if extent != 1 else 0 for extent in self.extents]

    def in_buffer(self, coordinates: Sequence[Any]) -> list[Any]:
        """The buffer's coordinates of the region's."""
        result = list(self.origin)
        for dim, step, coordinate in zip(self.dims, self.steps or [1] * len(self.dims), coordinates, strict=True):
            result[dim] = result[dim] + step * coordinate
        return result

    def place(self, coordinates: Sequence[Any], copy: Any = 0) -> dict[str, Any]:
        """Where the layout puts an element, by axis."""
        position = self.in_buffer(coordinates)
        if self.bounded:
            return self.layout.at(self.shape, position, copy)
        start = dict(self.layout.offset).get("m", 0)
        return {"m": sum((c * triple.stride for c, triple in zip(position, self.layout.shard, strict=True)), start)}

    @cached_property
    def coordinates(self) -> tuple[np.ndarray, ...]:
        """Each dimension's coordinate of every element."""
        return tuple(np.broadcast_to(c, self.size) for c in unflatten(np.arange(self.size), self.extents))

    @cached_property
    def _offset(self) -> tuple[Value, list[Term]]:
        coordinates = [unknown(f"coordinate {i}", 0, extent - 1) for i, extent in enumerate(self.extents)]
        return self.place(coordinates)["m"], coordinates

    def offsets(self, point: Point) -> np.ndarray:
        """The offset of every element of a region in memory, with its unknowns at `point`."""
        offset, coordinates = self._offset
        return np.broadcast_to(
            evaluate(offset, point | dict(zip(coordinates, self.coordinates, strict=True))), self.size
        )

    @cached_property
    def holders(self) -> tuple[np.ndarray, np.ndarray]:
        """The thread and the slot of every holder of a region in registers, as (elements, copies)."""
        shape = self.size, self.layout.copies
        place = self.place([c[:, None] for c in self.coordinates], np.arange(shape[1]))
        return np.broadcast_to(self.layout.thread_of(place), shape), np.broadcast_to(place["m"], shape)

    def table(self, threads: int) -> np.ndarray:
        """table[thread, slot] is the element held there, or -1."""
        table = np.full((threads, self.slots), -1)
        table[self.holders] = np.arange(self.size)[:, None]
        return table

    def describe(self, element: int, point: Point | None = None) -> str:
        """An element by its coordinates in the buffer, such as tile[0, 8]."""
        position = evaluate_all(self.in_buffer(unflatten(int(element), self.extents)), point or {})
        return f"{self.name}[{', '.join(map(str, position))}]"


@dataclass(frozen=True)
class CopyClaim:
    """That some code, run by the `active` ones of a scope's threads, copies `source` to `destination`."""

    destination: CopyEnd
    source: CopyEnd
    active: tuple[bool, ...]  # for each thread of the scope
    block: tuple[int, int, int]
    inputs: tuple[tuple[Operand, Value], ...]  # what the code may read, beside the ids and the regions' registers
    assumed: Value = 1
    assumptions: tuple[str, ...] = ()
    strides_keep_apart: bool = False  # assumed, not proved: symbolic strides give each element a place of its own

    @property
    def threads(self) -> int:
        return len(self.active)

    @property
    def regions(self) -> tuple[CopyEnd, CopyEnd]:
        return self.destination, self.source

    @cached_property
    def thread(self) -> Term:
        """The thread's number in its scope."""
        return unknown("thread", 0, self.threads - 1)

    @cached_property
    def group(self) -> Term:
        """Which of the CTA's scopes runs the copy."""
        return unknown("scope number", 0, max(math.prod(self.block) // self.threads, 1) - 1)

    @cached_property
    def parameters(self) -> list[Term]:
        """The unknowns of the inputs, other than the buffers' addresses."""
        bases = [region.base for region in self.regions]
        return unknowns(*(value for operand, value in self.inputs if operand not in bases))

    def base(self, region: CopyEnd) -> Value:
        return next(value for operand, value in self.inputs if operand == region.base)

    @cached_property
    def sample(self) -> Point:
        """Small values of the parameters that meet the assumptions, with strides that keep the elements apart."""
        point = {term: smallest(term) for term in self.parameters}
        for region in self.regions:
            shard = list(region.layout.shard)
            steps = region.steps or [1] * len(region.dims)
            for dim, extent, step in zip(region.dims, region.extents, steps, strict=True):
                if not region.bounded:  # its layout may not know the extent, which is at least the region's
                    shard[dim] = shard[dim]._replace(extent=max(shard[dim].extent, extent * step))
            reach = 1 + sum(abs(t.stride) * (t.extent - 1) for t in shard if isinstance(t.stride, int))
            for triple in reversed(shard if unknowns(*(triple.stride for triple in shard)) else ()):
                for term in unknowns(triple.stride):
                    point[term] = min(max(-(-reach // term.operands[1]), point[term]), term.high)
                    reach += abs(evaluate(triple.stride, point)) * triple.extent
        if not evaluate(self.assumed, point):
            found = find_smallest(self.assumed, self.parameters)
            point |= found if isinstance(found, dict) else {}
        return point

    def name_thread(self, thread: int) -> str:
        warp, lane = divmod(int(thread), WARP_SIZE)
        return (
            "the thread"
            if self.threads == 1
            else f"lane {lane}"
            if self.threads == WARP_SIZE
            else f"warp {warp} lane {lane}"
        )
