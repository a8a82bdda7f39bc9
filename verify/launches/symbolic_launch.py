"""A launch with unknowns: its ids, its parameters, and the places in memory that it may touch.

Addresses are the simulator's, so they are plain numbers, and a counterexample means the same there.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx.ir import Function, Symbol
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.memory_image import Allocation, pack_parameters
from lanewise.ptx.launches.tensor_map import TENSOR_MAP_BYTES, TensorMap
from lanewise.ptx.launches.values import Scratch, Struct, arrays_in
from lanewise.ptx.limits import MAX_GRID
from lanewise.sim.address_map import LOCAL_START, RANK_SHIFT, align_up, generic_start
from lanewise.specs.architectures import WARP_SIZE, architecture
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.layouts.expressions import Expression, names_in
from lanewise.verify.layouts.prove import read_size
from lanewise.verify.terms.assumptions import Assumptions
from lanewise.verify.terms.solver import find
from lanewise.verify.terms.terms import Value, all_of, bounds, less, negate, unknown, unsigned

if TYPE_CHECKING:
    from lanewise.sim.engine.grid import Grid

Size = int | str

_SIDE_SECONDS = 0.1  # for a question that only decides whether an assumption is worth stating


@dataclass(frozen=True)
class MemoryObject:
    """A buffer or a variable: what a pointer that was derived from it may reach."""

    name: str
    space: str
    start: int
    size: Value
    writable: bool = True
    owner: str = ""  # the function that has to be running for it to exist
    steps: tuple[tuple[int, int], ...] = ()  # of a strided view: each stride, and the bytes used from a multiple of it

    def spans(self, offset: Value, size: Value) -> Value:
        return all_of(less(-1, offset), less(offset + size, self.size + 1))

    def holds(self, offset: Value, size: Value) -> Value:
        """That these bytes are inside it, and not between its elements."""
        inside = [self.spans(offset, size)]
        for stride, used in self.steps:
            offset %= stride
            inside.append(less(offset + size, used + 1))
        return all_of(*inside)


class SymbolicLaunch:
    def __init__(
        self,
        launch: Launch,
        symbolic: Mapping[str, int | str],
        grid: Size | Sequence[Size] | None,
        sizes: Mapping[str, Size],
        shared_bytes: Size | None,
        assume: str | Sequence[str],
        timeout: float,
        arch: str,
    ) -> None:
        # This loads every instruction, which proofs of layouts and copies can do without.
        from lanewise.sim.plan import Plan

        self.launch, self.kernel, self.arch = launch, launch.kernel, architecture(arch)
        simulated = Plan.of(launch, arch, [0]).machine().grid  # which refuses a launch that the card would
        simulated.program.require_modelled()
        self.map = simulated.program.addresses
        self.symbolic = {_parameter(launch, name, which): name for name, which in symbolic.items()}
        if len(self.symbolic) < len(symbolic):
            raise InputError("two symbolic names are given to one parameter")
        extents = [read_size(extent) for extent in _extents(launch.grid if grid is None else grid)]
        lengths = {name: read_size(size) for name, size in sizes.items()}
        dynamic = read_size(launch.shared_bytes if shared_bytes is None else shared_bytes)
        used = (*extents, *lengths.values(), dynamic)
        names = [*symbolic, *(name for value in used for name in names_in(value))]
        widths = {name: 8 * self.kernel.parameters[index].size for index, name in self.symbolic.items()}
        ranges = {name: (-(1 << bits - 1), (1 << bits) - 1) for name, bits in widths.items()}
        self.assumptions = Assumptions(names, assume, timeout, ranges, used=used)
        self.grid = [self.assumptions.term(extent) for extent in extents]
        self.sizes = {name: self.assumptions.term(length) for name, length in lengths.items()}
        self.shared_bytes = self.assumptions.term(dynamic)
        self.statements = (*self.assumptions.statements, *_said(extents, lengths))
        self._ids(self._launchable())
        self.places: list[MemoryObject] = []
        self._variables: dict[tuple[str, str], MemoryObject] = {}
        self._buffers: dict[str, MemoryObject] = {}
        self._place_arguments(simulated.allocations)
        self._place_variables(simulated)

    def _launchable(self) -> Value:
        """That there is such a launch. Whatever values of the unknowns this leaves out are stated."""
        room = self.arch.shared_start + self.arch.shared_bytes - self.map.dynamic_start
        needs = {
            f"the grid is at most {MAX_GRID}": all_of(*map(less, self.grid, (most + 1 for most in MAX_GRID))),
            "the grid is whole clusters": all_of(
                *(less(extent % side, 1) for extent, side in zip(self.grid, self.launch.cluster, strict=True))
            ),
            "no size is negative": all_of(*(less(-1, size) for size in (*self.sizes.values(), self.shared_bytes))),
            f"at most {max(room, 0)} bytes of dynamic shared memory": less(self.shared_bytes, max(room, 0) + 1),
        }
        runs = all_of(self.assumptions.condition, *(less(0, extent) for extent in self.grid))
        for said, holds in needs.items():
            if find(all_of(runs, negate(holds)), _SIDE_SECONDS) is not None:
                self.statements += (said,)
        return all_of(self.assumptions.condition, *needs.values())

    def _ids(self, launchable: Value) -> None:
        launch = self.launch
        threads = math.prod(launch.block)
        self.lane = unknown("lane", 0, min(threads, WARP_SIZE) - 1)
        self.warp = unknown("warp", 0, (threads - 1) // WARP_SIZE)
        self.cta = [
            unknown(f"ctaid.{axis}", 0, min(max(bounds(extent)[1], 1), most) - 1)
            for axis, extent, most in zip("xyz", self.grid, MAX_GRID, strict=True)
        ]
        linear = WARP_SIZE * self.warp + self.lane
        x, y, _ = launch.block
        self.condition = all_of(
            launchable,
            less(linear, threads),
            *(less(id, extent) for id, extent in zip(self.cta, self.grid, strict=True)),
        )
        inside = [id % side for id, side in zip(self.cta, launch.cluster, strict=True)]
        self.cluster_size = math.prod(launch.cluster)
        self.rank = inside[0] + launch.cluster[0] * (inside[1] + launch.cluster[1] * inside[2])
        vectors: dict[str, Sequence[Value]] = {
            "%tid": (linear % x, linear // x % y, linear // (x * y)),
            "%ntid": launch.block,
            "%ctaid": self.cta,
            "%nctaid": self.grid,
            "%cluster_ctaid": inside,
            "%cluster_nctaid": launch.cluster,
            "%clusterid": [id // side for id, side in zip(self.cta, launch.cluster, strict=True)],
            "%nclusterid": [extent // side for extent, side in zip(self.grid, launch.cluster, strict=True)],
        }
        self.specials: dict[str, Value] = {
            **{f"{name}.{axis}": values[i] for name, values in vectors.items() for i, axis in enumerate("xyz")},
            "%laneid": self.lane,
            "%lanemask_eq": 1 << self.lane,
            "%lanemask_lt": (1 << self.lane) - 1,
            "%lanemask_le": (2 << self.lane) - 1,
            "%lanemask_ge": (1 << WARP_SIZE) - (1 << self.lane),
            "%lanemask_gt": (1 << WARP_SIZE) - (2 << self.lane),
            "%cluster_ctarank": self.rank,
            "%cluster_nctarank": self.cluster_size,
            "%dynamic_smem_size": self.shared_bytes,
        }

    def _add(self, place: MemoryObject) -> MemoryObject:
        self.places.append(place)
        return place

    def _place_variables(self, simulated: Grid) -> None:
        end = LOCAL_START
        for routine in simulated.program.routines:  # a frame's place depends on the callers, but not its alignment
            base, owner = align_up(end, routine.alignment), routine.function.name
            end = base + routine.frame_bytes
            for variable in (variable for variable in routine.locals if variable.space == "local"):
                place = MemoryObject(variable.name, "local", base + routine.offsets[variable.name], variable.size)
                self._variables[owner, variable.name] = self._add(replace(place, owner=owner))
        self._placed: dict[tuple[str, int], MemoryObject] = {}
        for placed in (*self.map.globals, *self.map.constants, *self.map.shared):
            size = self.shared_bytes if placed.is_dynamic else placed.variable.size
            space = placed.variable.space
            self._placed[placed.name, placed.address] = (
                self._buffers[placed.name]
                if space == "global" and placed.name in self.launch.variables
                else self._add(MemoryObject(placed.variable.name, space, placed.address, size, space != "const"))
            )
        if not self.map.shared and bounds(self.shared_bytes)[1]:  # with no variable, a kernel counts from address 0
            self._add(MemoryObject("shared memory", "shared", 0, self.shared_bytes))
        for parameter, offset in zip(self.kernel.parameters, self.map.parameters, strict=True):
            place = MemoryObject(parameter.name, "param", offset, parameter.size, writable=False)
            self._variables[self.kernel.name, parameter.name] = self._add(place)

    def _place_arguments(self, found: list[Allocation]) -> None:
        launch, buffers = self.launch, self._buffers
        starts = self.map.place(found)
        if strays := [name for name in self.sizes if name not in launch.buffers]:
            raise InputError(f"the launch has no buffer {strays[0]!r}; it has {', '.join(launch.buffers) or 'none'}")
        if fixed := [name for name in self.sizes if name in launch.variables]:
            raise InputError(f"{fixed[0]} is a variable of the module, so its size is fixed")
        passed = {launch.name_of(array) for argument in launch.args for _, array in arrays_in(argument)}
        for allocation, start in zip(found, starts, strict=True):
            # As in the checker: the launch has all of it as a buffer, and its arguments only point into that.
            is_owned = any(view.nbytes == allocation.data.size and view.name not in passed for view in allocation.views)
            for name, offset, nbytes in allocation.views:
                if name in self.sizes and (len(allocation.views) > 1 or not launch.buffers[name].flags.c_contiguous):
                    raise InputError(f"{name} is strided or shares memory with another buffer, so its size is fixed")
                place = MemoryObject(name, "global", start + offset, self.sizes.get(name, nbytes), allocation.writable)
                if name in launch.buffers and launch.buffers[name].nbytes < nbytes:
                    place = replace(place, steps=() if is_owned else _steps(launch.buffers[name]))
                    if not place.steps:
                        self.statements += (f"the gaps between the elements of {name} count as inside it",)
                buffers[name] = self._add(place)
        packed = pack_parameters(launch, found, starts, lambda *_: bytes(TENSOR_MAP_BYTES))
        self._packed = self.map.padded(self.kernel, packed)
        self._pointers: dict[int, MemoryObject] = {}
        self.tensor_maps: dict[int, TensorMap] = {}
        scratch = iter(buffers[allocation.name] for allocation in found if allocation.is_scratch)
        for offset, argument in zip(self.map.parameters, launch.args, strict=True):
            if isinstance(argument, np.ndarray):
                self._pointers[offset] = buffers[launch.name_of(argument)]
            elif isinstance(argument, Scratch):
                self._pointers[offset] = next(scratch)
            elif isinstance(argument, TensorMap):
                self.tensor_maps[offset] = argument
            elif isinstance(argument, Struct):
                self._pointers |= {offset + at: buffers[launch.name_of(a)] for at, a in argument.pointers.items()}
                self.tensor_maps |= {offset + at: found_map for at, found_map in argument.tensor_maps.items()}

    def generic(self, space: str) -> int:
        """The generic address of address 0 of a state space."""
        return generic_start(space, self.arch)

    def buffer_of(self, tensor_map: TensorMap) -> MemoryObject:
        return self._buffers[self.launch.name_of(tensor_map.array)]

    def holds(self, tensor_map: TensorMap, unit: int = 1) -> bool:
        """Whether all that a tensor map describes is inside its buffer, with rows rounded up to `unit` bytes."""
        last = sum((extent - 1) * stride for extent, stride in zip(tensor_map.shape, tensor_map.strides, strict=True))
        return align_up((last + 1) * tensor_map.element.size, unit) <= bounds(self.buffer_of(tensor_map).size)[0]

    def symbol(self, function: Function, symbol: Symbol) -> tuple[Value, MemoryObject] | None:
        """A variable's address in its own state space."""
        place = self._variables.get((function.name, symbol.name))
        if place is None and (placed := self.map.find(function.name, symbol.name)):
            place = self._placed[placed.name, placed.address]
        if place is None:
            return None
        rank = self.rank << RANK_SHIFT if place.space == "shared" else 0
        return place.start + symbol.offset + rank, place

    def parameter(self, offset: int, size: int) -> tuple[Value, MemoryObject | None] | None:
        """Some bytes of the parameters, and the buffer that they point to; None if they are not known."""
        opaque = any(start - size < offset < start + TENSOR_MAP_BYTES for start in self.tensor_maps)
        if opaque or not 0 <= offset <= len(self._packed) - size:
            return None
        data = bytearray(self._packed[offset : offset + size])
        value: Value = 0
        for index, name in self.symbolic.items():
            start, length = self.map.parameters[index] - offset, self.kernel.parameters[index].size
            if (start, length) == (0, size):
                return self.assumptions.values[name], None
            if -length < start < size:
                data[max(start, 0) : start + length] = bytes(len(data[max(start, 0) : start + length]))
                field = unsigned(self.assumptions.values[name], 8 * length)
                value += field << 8 * start if start >= 0 else field >> -8 * start
        return value + int.from_bytes(data, "little"), self._pointers.get(offset) if size == 8 else None


def _steps(array: np.ndarray) -> tuple[tuple[int, int], ...]:
    """From the widest stride in. There are none if its dimensions interleave, as those of no slice do."""
    steps: list[tuple[int, int]] = []
    used = array.itemsize
    for stride, extent in sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if s and n > 1):
        if stride < used:
            return ()
        if steps or stride > used:
            steps.append((stride, used))
        used += stride * (extent - 1)
    return tuple(steps[::-1])


def _extents(grid: Size | Sequence[Size]) -> list[Size]:
    extents = [grid] if isinstance(grid, int | str) else list(grid) if isinstance(grid, Sequence) else []
    if not 1 <= len(extents) <= 3:
        raise InputError(f"a grid has one to three extents, not {grid!r}")
    return [*extents, 1, 1][:3]


def _said(extents: list[int | Expression], lengths: dict[str, int | Expression]) -> list[str]:
    grid = [f"a grid of ({', '.join(map(str, extents))})"]
    return grid + [f"{name} has {length} bytes" for name, length in lengths.items()]


def _parameter(launch: Launch, name: str, which: int | str) -> int:
    """The position of the integer parameter that `which` names."""
    if not isinstance(name, str) or not name.isidentifier():
        raise InputTypeError(f"{name!r} cannot name an unknown; use letters, digits and '_'")
    parameters = launch.kernel.parameters
    integers = [i for i, argument in enumerate(launch.args) if isinstance(argument, np.integer)]
    noted = launch.notes.get("parameters")  # the names in the source, where the compiler has not kept them
    source = noted if isinstance(noted, list) and len(noted) == len(parameters) else [None] * len(parameters)
    found = [
        i
        for i in integers
        if which in (i, parameters[i].name, parameters[i].name.removeprefix(f"{launch.kernel.name}_"))
    ][:1] or [i for i in integers if source[i] and which == source[i]]
    if len(found) != 1:
        listed = ", ".join(f"{i} ({source[i] or parameters[i].name} = {launch.args[i]})" for i in integers) or "none"
        problem = "names several integer parameters" if found else "is not an integer parameter"
        raise InputError(f"{which!r} {problem}; by position and name, those are: {listed}")
    return found[0]
