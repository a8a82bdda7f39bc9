"""Which storages are on the card, and their addresses there."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch._C import DisableTorchFunction, _functorch

from lanewise.ptx.launches.arrays import memory_at
from lanewise.specs.errors import InputError
from lanewise.specs.types import named_dtype

if TYPE_CHECKING:
    from lanewise.sim.device.device import Device
    from lanewise.sim.engine.heap import HeapBlock

_MARK = "_lanewise"  # torch keeps a storage's Python object, and its attributes, for as long as the storage


@dataclass(eq=False)
class Mark:
    """A storage gets its address when something first asks for it."""

    is_pinned: bool = False  # it is the host's, but a kernel can reach it
    block: HeapBlock | None = None
    extent: tuple[int, int] = (0, 0)  # the host's address and size that `block` was made for
    release: weakref.finalize[..., Any] | None = None


def storage_of(tensor: Any) -> Any:
    """None for a tensor that has none, such as a sparse one."""
    with DisableTorchFunction():
        while _functorch.is_functorch_wrapped_tensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def mark_of(storage: Any) -> Mark | None:
    return getattr(storage, _MARK, None)


def put_on_card(storage: Any, is_pinned: bool = False) -> None:
    if storage is not None and mark_of(storage) is None and storage.device.type == "cpu":
        setattr(storage, _MARK, Mark(is_pinned))


def holds(storage: Any) -> bool:
    mark = getattr(storage, _MARK, None)
    return mark is not None and not mark.is_pinned


def is_on_card(tensor: Any) -> bool:
    return holds(storage_of(tensor))


def is_reachable(tensor: Any) -> bool:
    storage = storage_of(tensor)
    return storage is not None and (mark_of(storage) is not None or not storage.nbytes())


def block_of(device: Device, tensor: Any) -> HeapBlock:
    with DisableTorchFunction():
        return _block(device, storage_of(tensor), _dtype(tensor.dtype))


def address_of(device: Device, tensor: Any) -> int:
    with DisableTorchFunction():
        if not tensor.numel():
            return 0
        block = _block(device, tensor.untyped_storage(), _dtype(tensor.dtype))
        return block.address + tensor.storage_offset() * tensor.element_size()


def array_on_device(device: Device, tensor: Any) -> np.ndarray | None:
    """The tensor as a view of its allocation. An empty one is a null pointer."""
    with DisableTorchFunction():
        if not tensor.numel():
            return None
        dtype = _dtype(tensor.dtype)
        memory = _block(device, tensor.untyped_storage(), dtype).bytes()
        strides = [stride * dtype.itemsize for stride in tensor.stride()]
        return np.ndarray(tensor.shape, dtype, memory, tensor.storage_offset() * dtype.itemsize, strides)


def _block(device: Device, storage: Any, dtype: np.dtype) -> HeapBlock:
    """A storage that has been resized gets a new address, as on a card."""
    mark, extent = mark_of(storage), (storage.data_ptr(), storage.nbytes())
    assert mark is not None
    if mark.block is None or mark.extent != extent:
        if mark.release:
            mark.release()
        alive = weakref.ref(storage)

        def array() -> np.ndarray:
            owner = alive()
            if owner is None or (owner.data_ptr(), owner.nbytes()) != extent:
                return np.zeros(0, np.uint8)
            data = memory_at(*extent, True, owner)
            return data if data.size % dtype.itemsize else data.view(dtype)

        mark.block, mark.extent = device.heap.add(extent[0], array), extent
        mark.release = weakref.finalize(storage, device.heap.remove, mark.block)
    return mark.block


@cache
def _dtype(dtype: Any) -> np.dtype:
    """Plain words for the types that numpy lacks, or holds otherwise."""
    try:
        found = named_dtype(str(dtype).removeprefix("torch."), "a tensor")
    except InputError:
        found = None
    return found if found is not None and found.itemsize == dtype.itemsize else np.dtype(f"u{dtype.itemsize}")
