"""What all CTAs of a launch share: global, constant and parameter memory."""

from __future__ import annotations

import math

import numpy as np

from lanewise.ptx import ir
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.memory_image import allocations, pack_parameters
from lanewise.sim.address_map import WINDOW_BITS, WINDOWS, Placed, window_start
from lanewise.sim.isa.literals import OperandMismatch, constant
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError

from . import tensor_maps
from .binding import Executable
from .memory import Region, StagedRegion

MAX_VARIABLE_BYTES = 1 << 32
MAX_CONSTANT_BYTES = 1 << 16


class Grid:
    shared_bytes: int  # for each CTA
    explicit_cluster: bool

    def __init__(self, launch: Launch, executable: Executable) -> None:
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

        self.regions: dict[int, Region] = {}
        self._place_variables()
        self.allocations = allocations(launch)
        starts = addresses.place(self.allocations)
        self.staged = [
            StagedRegion(a.name, a.data, start, a.writable) for a, start in zip(self.allocations, starts, strict=True)
        ]
        self.regions |= {region.start >> WINDOW_BITS: region for region in self.staged}
        block = addresses.padded(launch.kernel, pack_parameters(launch, self.allocations, starts, tensor_maps.encode))
        self.regions[WINDOWS["param"]] = Region("the parameters", "param", np.frombuffer(block, np.uint8).copy(), 0)

    def _place_variables(self) -> None:
        addresses = self.program.addresses
        if addresses.constant_bytes > MAX_CONSTANT_BYTES:
            raise InputError(f"the constants take {addresses.constant_bytes} bytes; a GPU has {MAX_CONSTANT_BYTES}")
        if (total := sum(placed.variable.size for placed in addresses.globals)) > MAX_VARIABLE_BYTES:
            raise InputError(f"the module's variables take {total} bytes; the limit is {MAX_VARIABLE_BYTES}")
        for placed in addresses.globals:
            region = StagedRegion(placed.variable.name, self._initial(placed), placed.address, True)
            self.regions[placed.address >> WINDOW_BITS] = region
        constants = np.zeros(addresses.constant_bytes, np.uint8)
        for placed in addresses.constants:
            constants[placed.address : placed.address + placed.variable.size] = self._initial(placed)
        self.regions[WINDOWS["const"]] = Region("the constants", "const", constants, 0)

    def _initial(self, placed: Placed) -> np.ndarray:
        variable = placed.variable
        try:
            items = [constant(self._literal(item), variable.type).tobytes() for item in variable.initialiser or ()]
        except OperandMismatch as error:
            raise InputError(f"in the initialiser of {variable.name}: {error}") from None
        given = np.frombuffer(b"".join(items), np.uint8)[: variable.size]
        data = np.zeros(variable.size, np.uint8)
        data[: given.size] = given
        return data

    def _literal(self, item: ir.Immediate | ir.Symbol) -> ir.Immediate:
        if isinstance(item, ir.Immediate):
            return item
        addresses = self.program.addresses
        placed = addresses.find("", item.name)
        address = placed.address if placed else addresses.function_address(item.name)
        if address is None:
            raise OperandMismatch(f"{item.name} has no address that lanewise models")
        if placed and item.generic and placed.variable.space != "global":
            address += window_start(placed.variable.space)
        address += item.offset
        return ir.Immediate(address if item.byte is None else address >> 8 * item.byte & 0xFF)

    def holds(self, addresses: np.ndarray) -> np.ndarray:
        """Whether each global address lies in an argument's allocation."""
        found = np.zeros(addresses.shape, bool)
        for region in self.staged:
            found |= (addresses >= region.start) & (addresses < region.start + region.size)
        return found

    def commit(self) -> None:
        for region in self.staged:
            region.commit()


def coordinates(numbers: np.ndarray, extents: tuple[int, ...]) -> list[np.ndarray]:
    """x, y and z of things numbered with x fastest. One that is always 0 is uniform."""
    found, stride = [], 1
    for extent in extents:
        values = numbers // stride % extent if extent > 1 else np.zeros((1, 1, 1))
        found.append(values.astype(np.uint32))
        stride *= extent
    return found
