"""A kernel launch as a value."""

from __future__ import annotations

import math
import operator
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from lanewise.ptx.kernel import Kernel
from lanewise.ptx.limits import MAX_BLOCK, MAX_CLUSTER_CTAS, MAX_GRID, MAX_SCRATCH_BYTES, MAX_SHARED_BYTES
from lanewise.ptx.variables import lasting_variables
from lanewise.specs.architectures import MAX_CTA_THREADS
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError

from .arrays import as_array, identity, is_array, raw_bytes
from .memory_image import allocations
from .values import Argument, Scratch, arrays_in, convert, with_arrays

Size = int | Sequence[int]
Dim3 = tuple[int, int, int]

_BUFFER_NAME = re.compile(r"[\w$%][\w$%.-]*")


class Launch:
    """A kernel with its grid, block and arguments. It refers to the caller's arrays, and does not copy them.

    `fmad` lets ptxas fuse multiplies with adds. `buffers` names the arrays; otherwise each has its parameter's name.
    `variables` has arrays for variables of the module. The CTAs of a `cooperative` launch may wait for each other.
    """

    def __init__(
        self,
        kernel: Kernel,
        grid: Size,
        block: Size,
        args: Iterable[Any] = (),
        shared_bytes: int = 0,
        cluster: Size | None = None,
        fmad: bool = False,
        *,
        buffers: Mapping[str, Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        cooperative: bool = False,
    ) -> None:
        if not isinstance(kernel, Kernel):
            raise InputTypeError(f"a launch takes a Kernel, as load_ptx returns, not a {type(kernel).__name__}")
        for name, flag in (("fmad", fmad), ("cooperative", cooperative)):
            if not isinstance(flag, bool | np.bool_):
                raise InputTypeError(f"{name} is True or False, not {flag!r}")
        self.kernel = kernel
        self.grid = _dimensions("grid", grid, MAX_GRID)
        self.block = _block(kernel, block)
        self.cluster = _cluster(kernel, cluster, self.grid)
        self.shared_bytes = _shared_bytes(shared_bytes)
        self.fmad, self.cooperative = bool(fmad), bool(cooperative)
        self.args = _arguments(kernel, args)
        self._recording: tuple[dict[str, np.ndarray], list[int]] | None = None  # outputs, and the inputs' checksums
        self.notes: dict[str, Any] = {}  # what else the launch file says: "about", "recorded", "expect"...
        self.addresses: Mapping[str, int] = {}  # of the buffers that a device has placed
        arrays = _variables(kernel, variables or {}, buffers or {})
        self.hold({**(buffers or {}), **arrays}, tuple(arrays))

    @property
    def buffers(self) -> Mapping[str, np.ndarray]:
        """The launch's arrays by name. Write into them; they cannot be replaced."""
        return MappingProxyType(self._buffers)

    @property
    def recorded(self) -> dict[str, np.ndarray] | None:
        """Every buffer as a GPU left it, or None."""
        return self._recording[0] if self._recording else None

    @recorded.setter
    def recorded(self, outputs: Mapping[str, np.ndarray] | None) -> None:
        self._recording = None if outputs is None else (dict(outputs), self._checksums())

    @property
    def has_current_recording(self) -> bool:
        """Whether there is a recording, and the arrays still hold the inputs that it was made from."""
        return self._recording is not None and self._recording[1] == self._checksums()

    @property
    def is_clustered(self) -> bool:
        return self.cluster != (1, 1, 1) or self.kernel.directive("explicitcluster") is not None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Launch:
        from .reader import read_launch

        return read_launch(path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a launch file with the arrays as they are now, and with the recording unless they have changed since.

        A failure leaves any earlier file as it was.
        """
        from .writer import write_launch

        write_launch(self, path)

    def copy(self) -> Launch:
        """The same launch with arrays of its own, which alias each other as these do."""
        arrays = {}
        for allocation in allocations(self):
            if not allocation.is_scratch:
                image = allocation.padded()
                for view in allocation.views:
                    arrays[view.name] = allocation.view_of(self._buffers[view.name], image, allocation.skew)
        twin = self.unchecked(
            with_arrays(argument, lambda array: arrays[self.name_of(array)]) for argument in self.args
        )
        twin.hold({name: arrays[name] for name in self._buffers}, self.variables)
        return twin

    def unchecked(self, args: Iterable[Argument]) -> Launch:
        """With other arguments, which are known to fit. `hold` must follow."""
        twin = object.__new__(Launch)
        twin.__dict__.update(self.__dict__)
        twin.args, twin.notes = tuple(args), dict(self.notes)
        return twin

    def altered(self, **changes: Any) -> Launch:
        """With other values for some parameters of the constructor. New `buffers` must keep the old ones' names."""
        given = {name: getattr(self, name) for name in ("kernel", "grid", "block", "args", "shared_bytes", "fmad")}
        given |= {"cluster": self.cluster if self.is_clustered else None, "cooperative": self.cooperative}
        buffers = changes.setdefault("buffers", self.buffers)
        launch = Launch(**given | changes, variables={name: buffers[name] for name in self.variables})
        launch.addresses = self.addresses
        return launch

    def name_of(self, array: np.ndarray) -> str:
        """The name in `buffers` of an array among the arguments."""
        return self._names[identity(array)]

    def __repr__(self) -> str:
        return f"<Launch of {self.kernel!r}: grid {self.grid}, block {self.block}, buffers {list(self._buffers)}>"

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        """Through the launch file, since pickle would part arrays that alias."""
        from .reader import from_bytes
        from .writer import to_bytes

        return from_bytes, (to_bytes(self),)

    def _checksums(self) -> list[int]:
        return [zlib.crc32(raw_bytes(array).reshape(-1).data) for array in self._buffers.values()]

    def hold(self, given: Mapping[str, Any], variables: tuple[str, ...]) -> None:
        """Takes these buffers, some of which are variables of the module, and names the other arguments' arrays."""
        self.variables = variables
        self._buffers: dict[str, np.ndarray] = {}
        self._names: dict[tuple[object, ...], str] = {}
        for name, value in given.items():
            if not isinstance(name, str) or not _BUFFER_NAME.fullmatch(name):
                raise InputError(f"{name!r} cannot name a buffer; use letters, digits and '_'")
            self._buffers[name] = as_array(value, f"buffer {name}")
            self._names.setdefault(identity(self._buffers[name]), name)
        for parameter, argument in zip(self.kernel.parameters, self.args, strict=True):
            for suffix, array in arrays_in(argument):
                if identity(array) not in self._names:
                    name = parameter.name + suffix
                    while name in self._buffers:
                        name += "_"
                    self._buffers[name] = array
                    self._names[identity(array)] = name


def _variables(kernel: Kernel, given: Any, buffers: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if not isinstance(given, Mapping):
        raise InputTypeError(f"variables is a dict from names to arrays, not a {type(given).__name__}")
    declared, arrays = lasting_variables(kernel.module) if given else {}, {}
    for name, value in given.items():
        if name not in declared:
            raise InputError(f"the module has no variable {name!r}; it has {', '.join(list(declared)[:8]) or 'none'}")
        array = arrays[name] = as_array(value, f"the variable {name}")
        if array.nbytes != declared[name].size or not array.flags.c_contiguous:
            raise InputError(f"the variable {name} needs a contiguous array of {declared[name].size} bytes")
        if name in buffers and identity(as_array(buffers[name], f"buffer {name}")) != identity(array):
            raise InputError(f"{name} names both a variable and another buffer")
    return arrays


def _dimensions(what: str, size: Any, most: Dim3) -> Dim3:
    try:
        extents = [operator.index(extent) for extent in (size if isinstance(size, Iterable) else (size,))]
    except TypeError:
        raise InputTypeError(f"{what} is an integer or up to three of them, not {size!r}") from None
    if not 1 <= len(extents) <= 3:
        raise InputError(f"{what} has one to three dimensions, not {len(extents)}")
    x, y, z = (*extents, 1, 1)[:3]
    for axis, extent, limit in zip("xyz", (x, y, z), most, strict=True):
        if not 1 <= extent <= limit:
            raise InputError(f"{what}.{axis} must be from 1 to {limit}, not {extent}")
    return x, y, z


def _block(kernel: Kernel, size: Size) -> Dim3:
    block = _dimensions("block", size, MAX_BLOCK)
    threads = math.prod(block)
    if threads > MAX_CTA_THREADS:
        raise InputError(f"block {block} has {threads} threads, and a CTA holds at most {MAX_CTA_THREADS}")
    required, most = kernel.directive("reqntid"), kernel.directive("maxntid")
    if required and block != (*required, 1, 1)[:3]:
        raise InputError(f"block is {block}, but the kernel's .reqntid requires {(*required, 1, 1)[:3]}")
    if most and threads > math.prod(most):
        raise InputError(f"block {block} has {threads} threads, but the kernel's .maxntid allows {math.prod(most)}")
    return block


def _cluster(kernel: Kernel, size: Size | None, grid: Dim3) -> Dim3:
    if kernel.directive("blocksareclusters") is not None:
        raise UnsupportedError("a kernel with .blocksareclusters is not modelled")
    required = kernel.directive("reqnctapercluster")
    if size is None and required is None and kernel.directive("explicitcluster") is not None:
        raise InputError("cluster must be given, as the kernel has .explicitcluster")
    cluster = _dimensions("cluster", (required or 1) if size is None else size, (MAX_CLUSTER_CTAS,) * 3)
    if required and cluster != (*required, 1, 1)[:3]:
        raise InputError(f"cluster is {cluster}, but the kernel's .reqnctapercluster requires {(*required, 1, 1)[:3]}")
    most = min((MAX_CLUSTER_CTAS, *(kernel.directive("maxclusterrank") or ())))
    if math.prod(cluster) > most:
        raise InputError(f"cluster {cluster} has {math.prod(cluster)} CTAs, and at most {most} are allowed")
    if any(ctas % extent for ctas, extent in zip(grid, cluster, strict=True)):
        raise InputError(f"grid {grid} is not a whole number of clusters of {cluster}")
    return cluster


def _shared_bytes(size: Any) -> int:
    if not isinstance(size, int | np.integer):
        raise InputTypeError(f"shared_bytes is an integer, not {size!r}")
    if not 0 <= size <= MAX_SHARED_BYTES:
        raise InputError(f"shared_bytes must be from 0 to {MAX_SHARED_BYTES}, not {size}")
    return int(size)


def _arguments(kernel: Kernel, args: Any) -> tuple[Argument, ...]:
    if is_array(args) or isinstance(args, str | bytes | Mapping) or not isinstance(args, Iterable):
        raise InputTypeError(f"args is a list with one value for each parameter, not a {type(args).__name__}")
    values, parameters = list(args), kernel.parameters
    if len(values) != len(parameters):
        if len(values) < len(parameters):
            detail = f"nothing is given for {_label(kernel, len(values))}"
        else:
            detail = f"the last is {_label(kernel, len(parameters) - 1)}" if parameters else "pass none"
        raise InputTypeError(f"the kernel takes {len(parameters)} arguments, not {len(values)}: {detail}")
    if sum(value.nbytes for value in values if isinstance(value, Scratch)) > MAX_SCRATCH_BYTES:
        raise InputError(f"the launch has over {MAX_SCRATCH_BYTES >> 30} GiB of scratch memory")
    return tuple(convert(value, parameters[i], _label(kernel, i)) for i, value in enumerate(values))


def _label(kernel: Kernel, index: int) -> str:
    parameter = kernel.parameters[index]
    name = parameter.name if len(parameter.name) <= 60 else "..." + parameter.name[-57:]
    return f"parameter {index} ({name}: .{parameter.type}{''.join(f'[{n}]' for n in parameter.shape)})"
