"""Modules and their kernels, as a program's handles name them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx.kernel import Kernel
from lanewise.ptx.link import link
from lanewise.sim.address_map import AddressMap
from lanewise.sim.device.module import LoadedModule
from lanewise.sim.engine.heap import HeapBlock
from lanewise.specs.architectures import DEFAULT_SHARED_BYTES, MAX_CTA_THREADS, WARP_SIZE
from lanewise.specs.errors import LanewiseError

from .handles import Handled
from .images import Image, fits, resources_in
from .table import ApiError

if TYPE_CHECKING:
    from .process import Process

_ASSUMED_REGISTERS = 32
_UNKNOWN_STACK = 2**32 - 1  # as a recursive kernel has


class CudaModule(Handled):
    """It is read when it is first used, as most that a large program registers never are."""

    def __init__(self, process: Process, find: Callable[[], Image]) -> None:
        super().__init__()
        self.process, self._find = process, find
        self.functions: dict[str, CudaFunction] = {}

    @cached_property
    def image(self) -> Image:
        return self._find()

    @cached_property
    def loaded(self) -> LoadedModule:
        process, texts = self.process, self.image.texts
        if not texts:
            arch = process.arch
            process.give_up(
                f"the program's kernels have no PTX that {arch} can run, and lanewise runs no machine code; "
                f"build them with -arch={arch}, or add -gencode arch=compute_{arch.number},code=compute_{arch.number}"
            )
            raise ApiError("NoKernelImageForDevice")
        if not fits(texts, process.arch):
            process.say(f"a module's PTX is for a card that is not an {process.arch}")
            raise ApiError("NoKernelImageForDevice" if self.image.cubin else "InvalidPtx")
        try:
            loaded = LoadedModule(process.device, link(texts))
        except LanewiseError as error:
            process.give_up(f"a module's PTX cannot be read: {error}")
            raise ApiError("InvalidPtx") from None
        for block in map(process.device.block_of, loaded.variables.values()):
            block.version = None if block.address == block.host_address else 0
        return loaded

    @cached_property
    def contracts(self) -> bool:
        """Whether ptxas fuses multiplies with adds. Under -G it does not, and -fmad=false shows in the PTX itself."""
        return not any(re.search(r"^\s*\.target\b.*\bdebug\b", text, re.M) for text in self.image.texts)

    @cached_property
    def resources(self) -> dict[tuple[str, str], int]:
        """From the program's own cubin, or else from ptxas, if there is one."""
        from lanewise.backend.compilers.ptxas import assemble

        with suppress(LanewiseError):
            suffix = self.loaded.module.target.lstrip("sm_0123456789")
            return resources_in(self.image.cubin or assemble(self.loaded.ptx, self.process.arch.name + suffix, True))
        return {}

    @cached_property
    def entries(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in self.loaded.module.functions if each.is_entry))

    def function(self, name: str) -> CudaFunction:
        if name not in self.functions:
            self.functions[name] = self.process.add(CudaFunction(self, name))
        return self.functions[name]

    def variable(self, name: str) -> HeapBlock | None:
        array = self.loaded.variables.get(name)
        return None if array is None else self.process.device.block_of(array)

    def reset(self) -> None:
        for function in self.functions.values():
            function.attributes.clear()
        for name, data in self.loaded.initial.items() if "loaded" in vars(self) else ():
            block = self.variable(name)
            assert block is not None
            np.copyto(block.bytes(), data)
            block.changed()

    def unload(self) -> None:
        for handled in (self, *self.functions.values()):
            del self.process.handles[handled.handle]
        for block in filter(None, map(self.variable, self.loaded.variables)):
            self.process.device.heap.remove(block)


class CudaFunction(Handled):
    def __init__(self, module: CudaModule, name: str) -> None:
        super().__init__()
        self.module, self.name = module, name
        self.stub = 0  # the host's function that stands for it
        self.attributes: dict[str, int] = {}  # that the program has set, by the end of a CUfunction_attribute's name

    @cached_property
    def kernel(self) -> Kernel:
        return self.module.loaded.kernel(self.name)

    @cached_property
    def _addresses(self) -> AddressMap:
        return AddressMap(self.kernel.module, self.kernel.function, self.module.process.arch)

    @property
    def static_bytes(self) -> int:
        return self._addresses.static_end - self.module.process.arch.shared_start

    @property
    def dynamic_limit(self) -> int:
        return self.attributes.get("MAX_DYNAMIC_SHARED_SIZE_BYTES", DEFAULT_SHARED_BYTES - self.static_bytes)

    @property
    def local_bytes(self) -> int:
        return self.module.resources.get((self.name, "stack"), 0) % _UNKNOWN_STACK

    @property
    def registers(self) -> int:
        return self.module.resources.get((self.name, "registers"), _ASSUMED_REGISTERS)

    @property
    def declared_threads(self) -> int:
        return math.prod(self.kernel.directive("maxntid") or self.kernel.directive("reqntid") or (MAX_CTA_THREADS,))

    @property
    def max_threads(self) -> int:
        fitting = (n for n in range(MAX_CTA_THREADS, 0, -WARP_SIZE) if self.occupancy(n, 0))
        return min(self.declared_threads, next(fitting, 0))

    @property
    def required_cluster(self) -> tuple[int, ...] | None:
        chosen = tuple(self.attributes.get(f"REQUIRED_CLUSTER_{axis}", 0) for axis in ("WIDTH", "HEIGHT", "DEPTH"))
        declared = self.kernel.directive("reqnctapercluster")
        return (*declared, 1, 1)[:3] if declared else chosen if all(chosen) else None

    def occupancy(self, threads: int, dynamic_bytes: int) -> int:
        fits = dynamic_bytes <= self.dynamic_limit
        return fits * self.module.process.arch.occupancy(threads, self.static_bytes + dynamic_bytes, self.registers)
