"""What all CTAs of a launch share: global, constant and parameter memory."""

from __future__ import annotations

import math
import weakref
from functools import partial

import numpy as np

from lanewise.ptx.launches.addresses import window_of, windows_of
from lanewise.ptx.launches.arrays import raw_bytes
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.memory_image import allocations, pack_parameters
from lanewise.sim.address_map import WINDOWS, global_start, plain_name
from lanewise.sim.initialisers import initial_bytes
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError

from . import tensor_maps
from .binding import Executable
from .heap import Heap
from .kernel_heap import KernelHeap
from .memory import Region
from .staging import StagedRegion, commit_all

MAX_VARIABLE_BYTES = 1 << 32
MAX_CONSTANT_BYTES = 1 << 16
_WORKSPACE_BYTES = 64


class Grid:
    shared_bytes: int  # for each CTA
    explicit_cluster: bool
    workspace: int

    def __init__(self, launch: Launch, executable: Executable, heap: Heap | None, marks_reads: bool) -> None:
        self.heap, self._marks_reads = heap, marks_reads
        self.launch, self.executable, self.program = launch, executable, executable.program
        addresses, arch = self.program.addresses, self.program.arch
        self.shared_bytes = addresses.shared_end(launch.shared_bytes) - arch.shared_start
        if self.shared_bytes > arch.shared_bytes:
            raise InputError(f"a CTA needs {self.shared_bytes} bytes of shared memory; {arch} has {arch.shared_bytes}")
        self.cluster_size = math.prod(launch.cluster)
        declared = {name for name, _ in launch.kernel.function.directives}
        self.explicit_cluster = self.cluster_size > 1 or bool(declared & {"explicitcluster", "reqnctapercluster"})
        if self.cluster_size > 1:
            arch.require("sm_90", "a cluster of CTAs")
        self.cluster_count = math.prod(launch.grid) // self.cluster_size

        self.thread_count = math.prod(launch.block)
        self.warp_count = -(-self.thread_count // WARP_SIZE)
        threads = np.arange(self.warp_count * WARP_SIZE, dtype=np.uint32).reshape(1, -1, WARP_SIZE)
        self.exists = threads < self.thread_count
        self.thread_ids = coordinates(threads, launch.block)

        self.resident_ctas = arch.resident_ctas(self.thread_count, self.shared_bytes)
        if launch.cooperative:
            self._check_resident()

        self.globals: dict[int, StagedRegion] = {}  # by window
        # A cycle would keep the staged copies until Python next collects.
        self.kernel_heap = KernelHeap(heap, partial(Grid._add, weakref.proxy(self)))
        self.allocations = allocations(launch)
        starts = addresses.place(self.allocations)
        self.staged = [
            self._add(a.name, a.data, at, a.writable) for a, at in zip(self.allocations, starts, strict=True)
        ]
        packed = pack_parameters(launch, self.allocations, starts, tensor_maps.encode)
        parameters = np.frombuffer(addresses.padded(launch.kernel, packed), np.uint8)
        self._fixed = {WINDOWS["param"]: Region("the parameters", "param", parameters.copy(), 0)}
        self._place_variables(starts)
        # Where grid.sync() counts the CTAs that have arrived.
        self.workspace = global_start(-1) if launch.cooperative else 0
        if self.workspace:
            self._add("the grid's workspace", np.zeros(_WORKSPACE_BYTES, np.uint8), self.workspace)

    def afresh(self) -> Grid:
        return Grid(self.launch, self.executable, self.heap, self._marks_reads)

    def _check_resident(self) -> None:
        arch, ctas = self.program.arch, math.prod(self.launch.grid)
        if ctas > (most := self.resident_ctas):
            raise InputError(f"a cooperative launch has {ctas} CTAs, and {arch} holds only {most} of these at once")

    def _add(self, name: str, data: np.ndarray, start: int, writable: bool = True) -> StagedRegion:
        region = self.globals[window_of(start)] = StagedRegion(name, data, start, writable, self._marks_reads)
        return region

    def _place_variables(self, starts: list[int]) -> None:
        """Each is the launch's buffer of its name, or else starts afresh."""
        launch, addresses = self.launch, self.program.addresses
        if (total := sum(placed.variable.size for placed in addresses.constants)) > MAX_CONSTANT_BYTES:
            raise InputError(f"the constants take {total} bytes; a GPU has {MAX_CONSTANT_BYTES}")
        if (total := sum(placed.variable.size for placed in addresses.globals)) > MAX_VARIABLE_BYTES:
            raise InputError(f"the module's variables take {total} bytes; the limit is {MAX_VARIABLE_BYTES}")
        given = {
            view.name: start + view.offset
            for allocation, start in zip(self.allocations, starts, strict=True)
            for view in allocation.views
            if view.name in launch.variables
        }
        self.variables = [given.get(placed.name, placed.address) for placed in addresses.globals]
        for placed in addresses.globals:
            if placed.name not in given:
                self._add(placed.variable.name, initial_bytes(placed.variable, self._locate), placed.address)
        constants = {
            p.name: initial_bytes(p.variable, self._locate) for p in addresses.constants if p.name not in given
        }
        constants |= {name: raw_bytes(launch.buffers[name]).reshape(-1) for name in given if name in addresses.bank}
        bank = np.zeros(
            max((addresses.bank[name] + data.size for name, data in constants.items()), default=0), np.uint8
        )
        for name, data in constants.items():
            bank[addresses.bank[name] :][: data.size] = data
        self._fixed[WINDOWS["const"]] = Region("the constants", "const", bank, 0)

    def _locate(self, name: str) -> tuple[str | None, int] | None:
        addresses = self.program.addresses
        if placed := addresses.find("", name):
            is_global = placed.variable.space == "global"
            return placed.variable.space, self.variables[placed.index] if is_global else placed.address
        return (None, address) if (address := addresses.function_address(name)) else None

    @property
    def unset_constants(self) -> tuple[str, ...]:
        """Those that the kernel names, and that neither an initialiser nor the launch has set."""
        unset = (p for p in self.program.addresses.constants if not p.variable.initialiser)
        return tuple(plain_name(p.name) for p in unset if p.name not in self.launch.variables)

    def region(self, window: int) -> Region | None:
        return self._fixed.get(window) or self.allocation(window)

    def allocation(self, window: int) -> StagedRegion | None:
        """A device's allocations join the run as it comes to them."""
        if window in self.kernel_heap.freed:
            return None
        if window not in self.globals and self.heap and (found := self.heap.at(window)):
            self._add(found.name, found.bytes(), found.address)
        return self.globals.get(window)

    def was_freed(self, window: int) -> bool:
        return window in self.kernel_heap.freed or bool(self.heap and self.heap.was_freed(window))

    def holds(self, addresses: np.ndarray) -> np.ndarray:
        """Whether each global address lies in an allocation."""
        found = np.zeros(addresses.shape, bool)
        for region in filter(None, map(self.allocation, np.unique(windows_of(addresses)).tolist())):
            found |= (addresses >= region.start) & (addresses < region.start + region.size)
        return found

    def name_place(self, region: Region, offset: int) -> str:
        views = self.allocations[self.staged.index(region)].views if region in self.staged else ()
        return nearest([(start, name) for name, start, _ in views] or [(0, region.name)], offset)

    def commit(self) -> None:
        commit_all(self.globals.values())
        self.kernel_heap.commit()
        for window, region in self.globals.items() if self.heap else ():
            if region.is_written and self.heap and (block := self.heap.at(window)):
                block.changed()


def nearest(names: list[tuple[int, str]], offset: int) -> str:
    """An offset as the nearest name before it, plus bytes."""
    start, name = max((entry for entry in names if entry[0] <= offset), default=min(names))
    return f"{plain_name(name)}{offset - start:+d}"


def coordinates(numbers: np.ndarray, extents: tuple[int, ...]) -> list[np.ndarray]:
    """x, y and z of things numbered with x fastest. One that is always 0 is uniform."""
    found, stride = [], 1
    for extent in extents:
        values = numbers // stride % extent if extent > 1 else np.zeros((1, 1, 1))
        found.append(values.astype(np.uint32))
        stride *= extent
    return found
