"""One launch on a device: run in its memory, or taken out as a value."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx import flow
from lanewise.ptx.launches.addresses import POINTER_BYTES, likely_pointers, window_of, words_of
from lanewise.ptx.launches.arrays import address, root_address
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.relocation import raw_words
from lanewise.ptx.launches.tensor_map import TensorMap
from lanewise.ptx.launches.values import Argument, Struct, arrays_in
from lanewise.sim.engine import tensor_maps
from lanewise.sim.engine.grid import Grid
from lanewise.sim.engine.heap import HeapBlock
from lanewise.sim.plan import MAX_INSTRUCTIONS, Plan
from lanewise.sim.program.decode import decode_kernel
from lanewise.specs.architectures import architecture

if TYPE_CHECKING:
    from .device import Device
    from .module import LoadedModule


def pointer_argument(device: Device, pointer: int) -> np.ndarray | Struct:
    """One that points into an allocation is given its memory, so that it has a name. It may go anywhere in there."""
    if (block := device.heap.at(window_of(pointer))) and 0 <= pointer - block.address < block.array().nbytes:
        offset = pointer - block.address
        return Struct(bytes(POINTER_BYTES), {0: block.bytes()[offset:]}) if offset else block.array()
    return _as_bytes(pointer % 2**64)


def _as_bytes(pointer: int) -> Struct:
    return Struct(pointer.to_bytes(POINTER_BYTES, "little"))


class DeviceCall:
    """`given` is a launch whose arrays are all views of the device's."""

    def __init__(self, module: LoadedModule, given: Launch) -> None:
        self.module, self.device, self.given = module, module.device, given
        self.blocks: dict[HeapBlock, None] = {}  # those that the arguments point into
        self.addresses: dict[str, int] = {}
        for name, array in given.buffers.items():
            block = self.device.block_of(array)
            self.addresses[name] = block.address + address(array) - root_address(array)
            if block not in self.blocks and not block.is_variable:
                block.name = name
            self.blocks[block] = None

    def plan(self, max_instructions: int = MAX_INSTRUCTIONS) -> Plan:
        """Pointers go as plain numbers, and the run finds their memory if it ever uses them."""
        args = [np.uint64(self._address(a)) if isinstance(a, np.ndarray) else self._raw(a) for a in self.given.args]
        launch = self._placed(self.given.unchecked(args), {}, self._variables())
        return replace(Plan.of(launch, self.device.arch, None, max_instructions), heap=self.device.heap)

    def value(self, run: Grid | None = None, *, around_views: bool = False) -> Launch:
        """With every allocation that it has pointers to, as memory is now.

        An array argument brings only its own elements, which a check then holds it to, unless `around_views` is set.
        A `run` that is not yet committed adds what it reached by other means, such as the distance between two
        pointers, and leaves out the variables that are as the module starts them and that it did not write.
        """
        heap, variables = self.device.heap, self._variables()
        touched = [block for window in (run.globals if run else ()) if (block := heap.at(window))]
        own = {self.device.block_of(self.module.variables[name]): name for name in variables}
        if run:
            stored = self._stored_by(run) if own and around_views else set()
            own = {block: name for block, name in own.items() if block in stored or not self._is_pristine(block, run)}
            touched = [
                block for block in touched if block in own or block.name not in variables or not block.is_variable
            ]
        pointed_to = dict.fromkeys(block for argument in self.given.args for block in self._behind(argument))

        def follow(block: HeapBlock) -> list[HeapBlock]:
            found = list(self._pointed_to(words_of(block.bytes())))
            pointed_to.update(dict.fromkeys(found))
            return found

        blocks = flow.reachable((*self.blocks, *own, *touched, *pointed_to), follow)
        variables = [name for name in variables if self.device.block_of(self.module.variables[name]) in blocks]
        # An empty array has no bytes to be found by, so it goes as its address.
        args = [self._raw(a) if any(not array.size for _, array in arrays_in(a)) else a for a in self.given.args]
        buffers = {name: array for name, array in self.given.buffers.items() if array.size}
        addresses = {name: self.addresses[name] for name in buffers}
        whole = {(address(a), a.nbytes) for a in buffers.values() if a.flags.c_contiguous or a.flags.f_contiguous}
        for block in blocks:
            array = block.array()
            if (
                array.size
                and (around_views or block in pointed_to or block not in self.blocks)
                and (address(array), array.nbytes) not in whole
                and not (block.is_variable and block.name in variables)
            ):
                name = f"{block.name}_storage" if block in self.blocks else block.name
                while name in buffers or name in variables:
                    name += "_"
                buffers[name], addresses[name] = array, block.address
        launch = self._placed(self.given.unchecked(args), buffers, variables)
        launch.addresses = {**addresses, **launch.addresses}
        return launch

    def _variables(self) -> list[str]:
        """Those that the kernel names. Constants all lie in one bank, where a stored pointer can lead to any."""
        if not self.module.variables:
            return []
        program = decode_kernel(self.given.kernel, architecture(self.device.arch), self.given.fmad)
        return [*(placed.name for placed in program.addresses.globals), *self.module.bank]

    def _placed(self, launch: Launch, buffers: dict[str, np.ndarray], variables: Iterable[str]) -> Launch:
        arrays = {name: self.module.variables[name] for name in variables}
        launch.hold({**buffers, **arrays}, tuple(arrays))
        launch.addresses = {name: self.device.address(array) for name, array in arrays.items()}
        return launch

    def _is_pristine(self, block: HeapBlock, run: Grid) -> bool:
        region = run.globals.get(block.window)
        is_written = region is not None and region.is_written
        return not is_written and np.array_equal(block.bytes(), self.module.initial[block.name])

    def _stored_by(self, run: Grid) -> set[HeapBlock]:
        """What it leaves pointers to, as a constructor does to a table of virtual functions."""
        written = (region.current() for region in run.globals.values() if region.is_written)
        return {block for data in written for block in self._pointed_to(words_of(data))}

    def _behind(self, argument: Argument) -> Iterator[HeapBlock]:
        """The allocations that an argument points into without saying which part of them is its own."""
        yield from self._pointed_to(raw_words(argument))
        for _, array in arrays_in(argument):
            if array is not argument or not array.size:
                yield self.device.block_of(array)

    def _pointed_to(self, words: np.ndarray) -> Iterator[HeapBlock]:
        for pointer in np.unique(words[likely_pointers(words)]).tolist():
            block = self.device.heap.at(window_of(pointer))
            if block and 0 <= pointer - block.address <= block.array().nbytes:
                yield block

    def _raw(self, argument: Argument) -> Argument:
        if isinstance(argument, np.ndarray):
            return _as_bytes(self._address(argument))
        if isinstance(argument, TensorMap):
            return Struct(tensor_maps.encode(argument, self._address(argument.array)))
        if not isinstance(argument, Struct):
            return argument
        data = bytearray(argument.data)
        fields: dict[int, Argument] = {**argument.pointers, **argument.tensor_maps}
        for offset, field in fields.items():
            raw = self._raw(field)
            assert isinstance(raw, Struct)
            data[offset : offset + len(raw.data)] = raw.data
        return Struct(data)

    def _address(self, array: np.ndarray) -> int:
        return self.addresses[self.given.name_of(array)]
