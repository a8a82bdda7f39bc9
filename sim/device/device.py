"""`Device`: memory at fixed addresses, and the modules loaded there."""

from __future__ import annotations

import os
import threading
from typing import Any

import numpy as np

from lanewise.ptx.kernel import Kernel, read_ptx
from lanewise.ptx.launches.arrays import address, as_array, root_address
from lanewise.ptx.launches.tensor_map import TensorMap
from lanewise.sim.engine import tensor_maps
from lanewise.sim.engine.heap import Heap, HeapBlock
from lanewise.specs.architectures import simulated_architecture
from lanewise.specs.errors import InputError, InputTypeError

from .module import LoadedModule


class Device:
    """A card with memory that lasts from one launch to the next. Its arrays are numpy arrays: read and write them."""

    def __init__(self, arch: str = "sm_90") -> None:
        self.arch = simulated_architecture(arch).name
        self.heap = Heap()
        self.lock = threading.RLock()  # launches take turns, as on one stream

    def __repr__(self) -> str:
        return f"<Device {self.arch} with {len(self.heap.owned)} arrays>"

    def array(self, values: Any) -> np.ndarray:
        """A copy of an array, in a new allocation."""
        given = as_array(values, "what goes to the device")
        host = np.empty(max(given.nbytes, 1), np.uint8)
        array = np.ndarray(given.shape, given.dtype, host)
        array[...] = given
        self.heap.add(address(host), array.view)
        return array.view()  # so that reshaping it in place changes nothing here

    def address(self, array: np.ndarray) -> int:
        """The pointer to the first element of one of its arrays, or of a view of one."""
        return self.block_of(array).address + address(array) - root_address(array)

    def free(self, array: np.ndarray) -> None:
        """From now on a kernel that uses it is at fault."""
        block = self.block_of(array)
        if block.is_variable:
            raise InputError(f"{block.name} is a variable of a module, and cannot be freed")
        if self.address(array) != block.address:
            raise InputError("the array starts inside its allocation; free the one that device.array() returned")
        self.heap.remove(block)

    def tensor_map(self, tensor_map: TensorMap) -> np.ndarray:
        """The descriptor's 128 bytes, in a new allocation, for a kernel that takes it by pointer."""
        if not isinstance(tensor_map, TensorMap):
            raise InputTypeError(f"a TensorMap is needed, not a {type(tensor_map).__name__}")
        return self.array(np.frombuffer(tensor_maps.encode(tensor_map, self.address(tensor_map.array)), np.uint8))

    def load(self, ptx: Any) -> LoadedModule:
        """A module from a path, PTX text or a Kernel. Its variables last as long as the device."""
        if isinstance(ptx, str | bytes | os.PathLike):
            return LoadedModule(self, read_ptx(ptx, self.arch))
        if not isinstance(ptx, Kernel):
            raise InputTypeError(f"a module is loaded from a path, PTX text or a Kernel, not a {type(ptx).__name__}")
        return LoadedModule(self, ptx.ptx, ptx.source, ptx.module)

    def block_of(self, array: np.ndarray) -> HeapBlock:
        if not isinstance(array, np.ndarray):
            raise InputTypeError(f"an array of the device is needed, not a {type(array).__name__}")
        if (block := self.heap.owned.get(root_address(array))) is None:
            raise InputError(
                "the array is not in this device's memory, or has been freed; device.array() copies it there"
            )
        return block
