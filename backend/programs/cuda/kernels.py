"""A kernel's launch: what the card refuses, and how a failure comes back to the program."""

from __future__ import annotations

import ctypes
import math
import struct
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from lanewise.backend.programs.session import Submission
from lanewise.ptx import ir
from lanewise.ptx.launches.addresses import POINTER_BYTES, is_lasting, window_of
from lanewise.ptx.launches.launch import Dim3, Launch
from lanewise.ptx.launches.values import Argument, Struct
from lanewise.ptx.limits import MAX_BLOCK, MAX_CLUSTER_CTAS, MAX_GRID, PORTABLE_CLUSTER_CTAS
from lanewise.ptx.names import demangled
from lanewise.sim.device.calls import DeviceCall, pointer_argument
from lanewise.sim.device.order import Moment
from lanewise.sim.engine.faults import FailedAssertion, Fault, Kind
from lanewise.specs.architectures import MAX_CTA_THREADS
from lanewise.specs.errors import LanewiseError, RunError

from .modules import CudaFunction
from .table import ApiError, require
from .work import Work

if TYPE_CHECKING:
    from .process import Process

_SURE_THREADS = 256  # that have registers enough, whatever the kernel
_FAULT_CODES = {
    Kind.OUT_OF_BOUNDS: "IllegalAddress",
    Kind.MISALIGNED: "MisalignedAddress",
    Kind.INVALID_OPERAND: "IllegalInstruction",
}
_BUFFER, _BUFFER_SIZE = 1, 2  # CU_LAUNCH_PARAM_BUFFER_POINTER and CU_LAUNCH_PARAM_BUFFER_SIZE


@dataclass(frozen=True)
class Configuration:
    grid: Dim3
    block: Dim3
    shared_bytes: int
    cluster: tuple[int, ...] | None = None
    is_cooperative: bool = False
    is_dependent: bool = False


@dataclass(frozen=True)
class RunKernel(Work):
    function: CudaFunction
    configuration: Configuration
    parameters: tuple[bytes, ...]
    may_stall: bool = field(default=True, compare=False)
    kind = "Kernel"

    @staticmethod
    def of(function: CudaFunction, configuration: Configuration, pointers: int, extra: int = 0) -> RunKernel:
        """`pointers` and `extra` are cuLaunchKernel's two ways of passing the parameters."""
        kernel, process = function.kernel, function.module.process
        configuration = replace(configuration, cluster=configuration.cluster or function.required_cluster)
        try:
            _require_launchable(function, configuration)
        except ApiError as error:
            given = f"grid {configuration.grid}, block {configuration.block} and {configuration.shared_bytes} bytes"
            process.say(f"as on a card, a launch of {demangled(function.name)} with {given} fails: {error.code}")
            raise
        as_seen = process.memory.as_kernels_see
        sizes = [parameter.size for parameter in kernel.parameters]
        require(not (pointers and extra) and (pointers or extra or not sizes))
        if extra:
            options = dict(_pairs(extra))
            require(options.get(_BUFFER) and options.get(_BUFFER_SIZE))
            require(ctypes.c_size_t.from_address(options[_BUFFER_SIZE]).value >= kernel.parameter_bytes)
            places = [options[_BUFFER] + offset for offset in kernel.parameter_offsets]
        else:
            places = list(struct.unpack(f"{len(sizes)}Q", ctypes.string_at(pointers, 8 * len(sizes)))) if sizes else []
        require(all(places))
        return RunKernel(function, configuration, tuple(map(as_seen, map(ctypes.string_at, places, sizes))))

    @property
    def is_dependent(self) -> bool:
        return self.configuration.is_dependent

    def at_last(self) -> Work:
        return replace(self, may_stall=False)

    def run(self, process: Process, moment: Moment) -> None:
        try:
            given = Submission(moment, process.printed.append, key=self, may_stall=self.may_stall)
            error = process.session.submit(self.function.name, partial(self._call, process), given)
        except LanewiseError as refusal:
            process.give_up(f"a launch of {demangled(self.function.name)} was not simulated: {refusal}")
            process.failure = "NotSupported"
            return
        if error:
            process.failure = _code_of(error)
            if not (process.session.installation.settings.check and isinstance(error, Fault)):  # or it is a finding
                process.say(f"the kernel {demangled(self.function.name)} failed: {error}")

    def _call(self, process: Process) -> DeviceCall:
        function = self.function
        pairs = zip(function.kernel.parameters, self.parameters, strict=True)
        blank = _blank_launch(function, self.configuration)
        (launch := blank.unchecked(_argument(process, *pair) for pair in pairs)).hold({}, ())
        return DeviceCall(function.module.loaded, launch)


@lru_cache(maxsize=256)
def _blank_launch(function: CudaFunction, given: Configuration) -> Launch:
    """Its sizes are checked once, however often the program launches it."""
    args = [bytes(parameter.size) for parameter in function.kernel.parameters]
    sizes = given.shared_bytes, given.cluster, function.module.contracts
    return Launch(function.kernel, given.grid, given.block, args, *sizes, cooperative=given.is_cooperative)


def _pairs(address: int) -> list[tuple[int, int]]:
    found = []
    while key := ctypes.c_uint64.from_address(address).value:
        found.append((key, ctypes.c_uint64.from_address(address + 8).value))
        address += 16
    return found


def _argument(process: Process, parameter: ir.Variable, data: bytes) -> Argument:
    """Scalars keep their types, since launches that differ only in a float are checked as one."""
    if parameter.shape or parameter.size > POINTER_BYTES:
        return Struct(data)
    if parameter.type.kind == "float":
        return np.frombuffer(data, parameter.type.dtype)[0]
    value = int.from_bytes(data, "little")
    if is_lasting(window_of(value)) or (parameter.attributes and value):
        return pointer_argument(process.device, value)
    return np.frombuffer(data, f"u{parameter.size}")[0]


def _require_launchable(function: CudaFunction, given: Configuration) -> None:
    process, threads = function.module.process, math.prod(given.block)
    sizes = zip((*given.grid, *given.block), (*MAX_GRID, *MAX_BLOCK), strict=True)
    is_legal = all(1 <= size <= most for size, most in sizes) and threads <= MAX_CTA_THREADS
    require(is_legal, "InvalidConfiguration", "InvalidValue")
    require(threads <= function.declared_threads)
    required = function.kernel.directive("reqntid")
    require(given.shared_bytes <= function.dynamic_limit and (not required or given.block == (*required, 1, 1)[:3]))
    require(threads <= _SURE_THREADS or function.occupancy(threads, 0), "LaunchOutOfResources")
    if cluster := given.cluster:
        require(cluster == (function.required_cluster or cluster) and min(cluster) > 0, "InvalidClusterSize")
        require(not any(ctas % size for ctas, size in zip(given.grid, cluster, strict=True)), "InvalidClusterSize")
        require(math.prod(cluster) <= largest_cluster(function), "InvalidClusterSize")
    if given.is_cooperative:
        resident = function.occupancy(threads, given.shared_bytes) * process.arch.multiprocessors
        require(math.prod(given.grid) <= resident, "CooperativeLaunchTooLarge")


def largest_cluster(function: CudaFunction) -> int:
    if not function.module.process.arch.has("sm_90"):
        return 1
    most = MAX_CLUSTER_CTAS if function.attributes.get("NON_PORTABLE_CLUSTER_SIZE_ALLOWED") else PORTABLE_CLUSTER_CTAS
    return min((most, *(function.kernel.directive("maxclusterrank") or ())))


def _code_of(error: RunError) -> str:
    if isinstance(error, FailedAssertion):
        return "Assert"
    return _FAULT_CODES.get(error.kind, "LaunchFailure") if isinstance(error, Fault) else "LaunchFailure"
