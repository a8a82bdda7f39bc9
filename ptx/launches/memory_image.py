"""The memory image of a launch: the same for the simulator and for the GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lanewise.specs.errors import InputError

from .addresses import POINTER_BYTES
from .arrays import address, bounds, memory_at, root_address
from .tensor_map import TENSOR_MAP_BYTES, TensorMap
from .values import Scratch, Struct

if TYPE_CHECKING:
    from .launch import Launch

ALLOCATION_ALIGNMENT = 256


class View(NamedTuple):
    """The bytes that one buffer spans in its allocation."""

    name: str
    offset: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class Allocation:
    name: str
    data: np.ndarray  # the caller's own memory as bytes, from the first view's first byte to the last one's last
    skew: int  # the device address of data[0], modulo 256
    writable: bool
    views: tuple[View, ...]
    is_scratch: bool = False
    address: int | None = None  # of data[0], if a device has fixed it

    def place(self, array: np.ndarray) -> int:
        """The offset in `data` of a buffer's first element, which negative strides put after its lowest byte."""
        return address(array) - address(self.data) if array.size else 0

    def view_of(self, array: np.ndarray, image: np.ndarray, start: int = 0) -> np.ndarray:
        """One of this allocation's buffers as it lies in `image`, which holds a copy of `data` from `start`."""
        return np.ndarray(array.shape, array.dtype, image, start + self.place(array), array.strides)

    def padded(self) -> np.ndarray:
        """A copy of `data` after `skew` zeros, in which views keep their alignment."""
        return np.concatenate((np.zeros(self.skew, np.uint8), self.data))


def allocations(launch: Launch) -> list[Allocation]:
    """Buffers that overlap or are views of one array share an allocation. Scratch memory comes last."""
    order = {name: index for index, name in enumerate(launch.buffers)}
    groups = [sorted(group, key=order.__getitem__) for group in _groups(launch)]
    found = [_allocation(launch, group) for group in sorted(groups, key=lambda group: order[group[0]])]
    for parameter, argument in zip(launch.kernel.parameters, launch.args, strict=True):
        if isinstance(argument, Scratch):
            name, size = _scratch_name(parameter.name), argument.nbytes
            found.append(Allocation(name, np.zeros(size, np.uint8), 0, True, (View(name, 0, size),), is_scratch=True))
    return found


def pack_parameters(
    launch: Launch,
    allocations: Sequence[Allocation],
    addresses: Sequence[int],
    encode_tensor_map: Callable[[TensorMap, int], bytes],
) -> bytes:
    """The kernel's parameters, given the device address of each allocation's `data[0]`."""
    places = {view.name: (a, int(start)) for a, start in zip(allocations, addresses, strict=True) for view in a.views}
    packed = bytearray(launch.kernel.parameter_bytes)

    def device_address(array: np.ndarray) -> int:
        allocation, start = places[launch.name_of(array)]
        return start + allocation.place(array)

    def write(at: int, value: object) -> None:
        if isinstance(value, np.ndarray):
            write(at, device_address(value))
        elif isinstance(value, int):
            packed[at : at + POINTER_BYTES] = value.to_bytes(POINTER_BYTES, "little")
        elif isinstance(value, TensorMap):
            packed[at : at + TENSOR_MAP_BYTES] = encode_tensor_map(value, device_address(value.array))
        elif isinstance(value, Struct):
            packed[at : at + len(value.data)] = value.data
            for offset, field in (*value.pointers.items(), *value.tensor_maps.items()):
                write(at + offset, field)
        elif isinstance(value, np.generic):
            packed[at : at + value.itemsize] = value.tobytes()

    kernel = launch.kernel
    for parameter, offset, argument in zip(kernel.parameters, kernel.parameter_offsets, launch.args, strict=True):
        write(offset, places[_scratch_name(parameter.name)][1] if isinstance(argument, Scratch) else argument)
    return bytes(packed)


def _scratch_name(parameter: str) -> str:
    return f"scratch of {parameter}"  # no buffer's name has spaces


def _groups(launch: Launch) -> list[list[str]]:
    """A view reaches back to the start of its root array here, so that views of one array always overlap."""
    groups = [[name] for name, array in launch.buffers.items() if not array.size]
    spans = [(root_address(array), bounds(array)[1], name) for name, array in launch.buffers.items() if array.size]
    reach = 0
    for start, end, name in sorted(spans):
        if start >= reach:
            groups.append([])
        groups[-1].append(name)
        reach = max(reach, end)
    return groups


def _allocation(launch: Launch, names: list[str]) -> Allocation:
    arrays = [launch.buffers[name] for name in names]
    spans = [bounds(array) for array in arrays]
    low, high = min(start for start, _ in spans), max(end for _, end in spans)
    writable = any(array.flags.writeable for array in arrays)
    skew = (low - min(map(root_address, arrays))) % ALLOCATION_ALIGNMENT if high > low else 0
    views = tuple(View(name, start - low, end - start) for name, (start, end) in zip(names, spans, strict=True))
    fixed = {launch.addresses[name] + low - address(launch.buffers[name]) for name in names if name in launch.addresses}
    if len(fixed) > 1:
        raise InputError(f"the addresses of {' and '.join(names)} are not as far apart as the arrays are")
    data = memory_at(low, high - low, writable, arrays)
    return Allocation("/".join(names), data, skew, writable, views, address=fixed.pop() if fixed else None)
