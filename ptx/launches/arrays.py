"""Host arrays: taking them in without a copy, and finding the memory under them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from lanewise.specs.errors import InputTypeError
from lanewise.specs.types import named_dtype


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "__dlpack__")


def as_array(value: Any, what: str) -> np.ndarray:
    """A numpy view of a numpy array or a CPU tensor. `what` names it in errors."""
    if isinstance(value, np.ndarray):
        array = np.asarray(value)
    elif hasattr(value, "untyped_storage"):
        array = _from_torch(value, what)
    elif hasattr(value, "__dlpack__"):
        try:
            array = np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputTypeError(f"{what} cannot be used as an array in host memory: {error}") from None
    else:
        raise InputTypeError(f"{what} must be a numpy array or a CPU tensor, not {type(value).__name__}")
    if array.dtype.hasobject or array.dtype.kind in "UT" or not array.itemsize:
        raise InputTypeError(f"{what} has dtype {array.dtype}, which a GPU cannot hold")
    if not array.dtype.isnative:
        raise InputTypeError(f"{what} is big-endian; convert it with astype")
    return array


def _from_torch(tensor: Any, what: str) -> np.ndarray:
    """Through its storage: DLPack loses a view's place in it, and numpy takes no bf16 or fp8 that way."""
    if tensor.device.type != "cpu":
        raise InputTypeError(f"{what} is on the device {tensor.device}; pass tensor.cpu()")
    if str(tensor.layout) != "torch.strided" or tensor.is_conj() or tensor.is_neg():
        raise InputTypeError(f"{what} is a sparse or lazily negated tensor; pass a dense one")
    dtype = named_dtype(str(tensor.dtype).removeprefix("torch."), what)
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    storage = tensor.untyped_storage()
    memory = memory_at(storage.data_ptr(), storage.nbytes(), True, storage)
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    return np.ndarray(tuple(tensor.shape), dtype, memory, tensor.storage_offset() * dtype.itemsize, strides)


def address(array: np.ndarray) -> int:
    """The host address of the element whose indices are all 0."""
    return array.__array_interface__["data"][0]


def bounds(array: np.ndarray) -> tuple[int, int]:
    """The host addresses of its lowest byte, and just past its highest."""
    return byte_bounds(array) if array.size else (address(array), address(array))


def root_address(array: np.ndarray) -> int:
    """Where the array that this is a view of starts. A GPU would have allocated that one."""
    root, owner = array, array.base
    while owner is not None:
        if isinstance(owner, np.ndarray):
            root = owner
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return bounds(root)[0]


def identity(array: np.ndarray) -> tuple[object, ...]:
    """Equal for arrays that are the same view of the same memory."""
    return address(array), array.shape, array.strides, array.dtype


class _Memory:
    def __init__(self, start: int, size: int, writable: bool, owner: object) -> None:
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (start, not writable)}
        self.owner = owner


def memory_at(start: int, size: int, writable: bool, owner: object) -> np.ndarray:
    """Host memory as bytes. The result keeps `owner` alive."""
    return np.asarray(_Memory(start, size, writable, owner)) if size else np.empty(0, np.uint8)


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes of each element in C order, as (elements, itemsize)."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(-1, array.itemsize)
