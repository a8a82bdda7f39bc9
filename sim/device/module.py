"""A module on a device: its variables, and the launches of its kernels."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ptx import ir
from lanewise.ptx.calls import address_taken
from lanewise.ptx.kernel import Kernel, find_entry
from lanewise.ptx.launches.addresses import POINTER_BYTES, function_address, likely_pointers
from lanewise.ptx.launches.launch import Launch, Size
from lanewise.ptx.text.parser import normalised, parse
from lanewise.ptx.variables import lasting_variables
from lanewise.sim.address_map import constant_bank, plain_name
from lanewise.sim.initialisers import initial_bytes
from lanewise.sim.plan import MAX_INSTRUCTIONS
from lanewise.sim.simulate import Run, finish, run_staged
from lanewise.specs.errors import InputError

from .calls import DeviceCall, pointer_argument
from .host_memory import allocate_on_host

if TYPE_CHECKING:
    from .device import Device


class LoadedModule:
    def __init__(self, device: Device, ptx: str, source: str | None = None, module: ir.Module | None = None) -> None:
        self.device, self.ptx, self._source = device, normalised(ptx), source
        self.module = module or parse(ptx)
        self._kernels: dict[str | None, Kernel] = {}
        self._declared = lasting_variables(self.module)
        self.bank = constant_bank(self.module)
        self._unset = {name for name in self.bank if not self._declared[name].initialiser}  # until it is handed out
        self.variables = {name: self._allocate(variable) for name, variable in self._declared.items()}
        self.initial = {name: initial_bytes(variable, self._locate) for name, variable in self._declared.items()}
        for name, array in self.variables.items():
            block = device.block_of(array)
            block.name, block.is_variable = name, True
            block.bytes()[:] = self.initial[name]

    def __repr__(self) -> str:
        entries = [function.name for function in self.module.functions if function.is_entry]
        return f"<Module with the kernels {entries} and the variables {list(self.variables)}>"

    def variable(self, name: str) -> np.ndarray:
        """A variable in global or constant memory, as an array of the device. One that has no type is bytes."""
        found = [name] if name in self.variables else [known for known in self.variables if plain_name(known) == name]
        if len(found) != 1:
            raise InputError(f"the module has no one variable {name!r}; it has {', '.join(self.variables) or 'none'}")
        self._unset.discard(found[0])
        return self.variables[found[0]]

    def address(self, function: str) -> int:
        """The pointer to a device function. As on a card, only one whose address the module takes has any."""
        if function not in (taken := address_taken(self.module)):
            raise InputError(
                f"the module takes the address of {', '.join(taken) or 'no function'}, not of {function!r}"
            )
        return function_address(function)

    def run(
        self,
        entry: str | None,
        grid: Size,
        block: Size,
        args: Iterable[Any] = (),
        shared_bytes: int = 0,
        cluster: Size | None = None,
        fmad: bool = False,
        *,
        cooperative: bool = False,
        workers: int | None = None,
        max_instructions: int = MAX_INSTRUCTIONS,
    ) -> Run:
        """Simulates a launch on the device, at the cost of what it touches. After an error, memory is as it was."""
        call = self._call(entry, grid, block, args, shared_bytes, cluster, fmad, cooperative=cooperative)
        with self.device.lock:
            machine, error = run_staged(call.plan(max_instructions), workers)
            run = finish(machine, error)
        print(end=run.printed)
        named = [placed.name for placed in machine.program.addresses.constants if placed.name in self._unset]
        return replace(run, unset=tuple(plain_name(name) for name in named if not self.variables[name].any()))

    def launch(
        self,
        entry: str | None,
        grid: Size,
        block: Size,
        args: Iterable[Any] = (),
        shared_bytes: int = 0,
        cluster: Size | None = None,
        fmad: bool = False,
        *,
        cooperative: bool = False,
    ) -> Launch:
        """The same launch as a value. Its buffers are the device's own arrays: all that it has pointers to."""
        return self._call(entry, grid, block, args, shared_bytes, cluster, fmad, cooperative=cooperative).value()

    def kernel(self, entry: str | None) -> Kernel:
        if not isinstance(entry, str | None) or entry not in self._kernels:
            self._kernels[entry] = Kernel(self.module, find_entry(self.module, entry), self.ptx, self._source)
        return self._kernels[entry]

    def _call(
        self, entry: str | None, grid: Size, block: Size, args: Any, *options: Any, cooperative: bool
    ) -> DeviceCall:
        kernel = self.kernel(entry)
        if isinstance(args, list | tuple) and len(args) == len(
            kernel.parameters
        ):  # otherwise Launch says what is wrong
            args = [self._argument(*pair) for pair in zip(args, kernel.parameters, strict=True)]
        return DeviceCall(self, Launch(kernel, grid, block, args, *options, cooperative=cooperative))

    def _argument(self, value: Any, parameter: ir.Variable) -> Any:
        fits = (
            isinstance(value, int | np.integer) and parameter.size == POINTER_BYTES and parameter.type.kind != "float"
        )
        is_pointer = fits and likely_pointers(np.array([int(value) % 2**64], np.uint64).view(np.int64)).size
        return pointer_argument(self.device, int(value)) if is_pointer else value

    def _allocate(self, variable: ir.Variable) -> np.ndarray:
        dtype = variable.type.dtype or variable.type.raw
        if any(".managed" in attribute for attribute in variable.attributes):
            return allocate_on_host(self.device.heap, variable.size).bytes().view(dtype).reshape(variable.shape)
        return self.device.array(np.zeros(variable.shape, dtype))

    def _locate(self, name: str) -> tuple[str | None, int] | None:
        if name in self.bank:
            return "const", self.bank[name]
        if name in self.variables:
            return "global", self.device.address(self.variables[name])
        return (None, function_address(name)) if any(f.name == name for f in self.module.functions) else None
