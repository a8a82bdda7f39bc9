"""Tensors that say cuda:0.

Every call that Python makes into torch passes through `OnCard`, which asks for the CPU where the program asked for the
card, and marks the results. Inside such a call the mode is off, so torch's own code sees only CPU tensors. Two things
call back into the program from there, a backward pass and a custom operator, and both turn it on again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

from lanewise.specs.errors import InputError, InputTypeError, RunError, UnsupportedError

from .accumulation import call_widened
from .autocast import autocast_for
from .memory import address_of, holds, is_on_card, is_reachable, mark_of, put_on_card, storage_of
from .placement import CARD, CPU, TRACED_CARD, is_card
from .watch import Watcher, leaves_unwritten

if TYPE_CHECKING:
    from lanewise.backend.programs.hooks import Installation

Tensor = torch.Tensor

# These never return a new tensor, and are asked so often that it pays to let them straight through.
_PLAIN = {
    *(getattr(Tensor, name).__get__ for name in ("dtype", "shape", "ndim", "requires_grad", "layout")),
    *(getattr(Tensor, name) for name in ("size", "stride", "numel", "dim", "element_size", "is_contiguous", "item")),
}
_TO_HOST = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__repr__}
# Besides the pointwise operators, those that a card refuses to give tensors of two devices.
_ONE_DEVICE = (
    "matmul mm bmm addmm baddbmm mv dot outer einsum tensordot linear conv1d conv2d conv3d cat concat stack hstack "
    "vstack equal allclose isclose isin searchsorted bucketize embedding gather take_along_dim index_select index_add "
    "index_copy index_fill scatter scatter_add scatter_reduce masked_fill masked_select masked_scatter layer_norm "
    "rms_norm group_norm batch_norm scaled_dot_product_attention cross_entropy nll_loss mse_loss l1_loss kl_div"
)


class _Depth(threading.local):
    calls = 0  # of `OnCard` that are under way, and will mark their own results


_depth = _Depth()


def _tensors(values: Any, found: list[Any]) -> list[Any]:
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif (
            isinstance(value, list | tuple)
            and value
            and not isinstance(value[0], float | int if len(value) > 64 else ())
        ):
            _tensors(value, found)
    return found


def _mark_new(result: Any, given: list[Any]) -> None:
    """`given` has the storages of the operands. A result that shares one stays where that is."""
    for tensor in _tensors((result,), []):
        storage = storage_of(tensor)
        if not any(storage is other for other in given):
            put_on_card(storage)


class _Copy(torch.autograd.Function):  # type: ignore[misc]
    """To the card or from it. The gradient goes the other way."""

    @staticmethod
    def forward(tensor: Any, to_card: bool) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            copy = tensor.clone()
        if to_card:
            put_on_card(storage_of(copy))
        return copy

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, bool], output: Any) -> None:
        context.to_card = inputs[1]

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        return _Copy.apply(gradient, not context.to_card), None


def _moved(mode: OnCard, tensor: Any, to_card: bool, *args: Any, **kwargs: Any) -> Any:
    """`tensor.to(*args, **kwargs)`, which names no device, on the given side."""
    if tensor.is_meta or storage_of(tensor) is None:
        if to_card:
            raise UnsupportedError(
                f"a tensor of layout {tensor.layout} on {tensor.device} cannot go to the simulated card"
            )
        return tensor.to(CPU, *args, **kwargs)
    if is_on_card(tensor) != to_card:
        waits = not (any(args[1:2]) or kwargs.get("non_blocking"))
        if not to_card:
            mode.watcher.to_host(tensor, Tensor.cpu, waits)
        tensor = _Copy.apply(tensor, to_card)
        if to_card:
            mode.watcher.from_host(tensor, waits)
    with mode.watcher.over(Tensor.to, [storage_of(tensor)]):
        result = tensor.to(*args, **kwargs)
    if to_card:
        put_on_card(storage_of(result))
    return result


def _traced(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Dynamo runs this symbolically, and only the last call goes into its graph."""
    if func is Tensor.cuda:
        return args[0].to(TRACED_CARD)
    if func is Tensor.to and len(args) > 1:
        args = (args[0], _traced_device(args[1]), *args[2:])
    if "device" in kwargs:
        kwargs = {**kwargs, "device": _traced_device(kwargs["device"])}
    return func(*args, **kwargs)


def _traced_device(device: Any) -> Any:
    """Dynamo cannot follow a call of torch.device from here."""
    name = device.type if isinstance(device, torch.device) else device
    return TRACED_CARD if isinstance(name, int) or (isinstance(name, str) and name.startswith("cuda")) else device


def _is_fake(args: Any) -> bool:
    """A compiler's tensors have no memory, and say for themselves where they are."""
    in_fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return bool(in_fake_mode or (args and isinstance(args[0], FakeTensor)))


class OnCard(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, installation: Installation) -> None:
        super().__init__()
        self.installation, self.watcher = installation, Watcher(installation)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _traced(func, args, kwargs or {})
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _TO_HOST and not _is_fake(args):
            self.watcher.to_host(args[0], func)
        if func in _PLAIN or _is_fake(args):
            return func(*args, **kwargs)
        _depth.calls += 1
        try:
            if func in _SPECIAL and (result := _SPECIAL[func](self, *args, **kwargs)) is not NotImplemented:
                return result
            return self._ordinary(func, args, kwargs)
        finally:
            _depth.calls -= 1

    def _ordinary(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = _tensors(kwargs.values(), _tensors(args, []))
        storages = [storage_of(tensor) for tensor in tensors]
        device, pinned = kwargs.get("device"), kwargs.get("pin_memory")
        if device is None and _device.CURRENT_DEVICE is not None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        is_unwritten = leaves_unwritten(func, args)
        if pinned:
            kwargs = kwargs | {"pin_memory": False}
        if device is not None:
            result = self._placed(func, args, kwargs, is_card(device), storages)
        elif not any(map(holds, storages)):
            with autocast_for(False):
                result = func(*args, **kwargs)
        else:
            if not all(map(holds, storages)):
                _require_one_device(func, tensors)
            with Propagation(self) if _is_custom(func) else self.watcher.over(func, storages), autocast_for(True):
                result = call_widened(func, args, kwargs)
            _mark_new(result, storages)
        if pinned:
            put_on_card(storage_of(result), is_pinned=True)
        if device is not None or is_unwritten:
            self.watcher.placed(func, result, is_unwritten)
        return result

    def _placed(self, func: Any, args: Any, kwargs: dict[str, Any], to_card: bool, given: list[Any]) -> Any:
        """A call that names a device. Some, like as_tensor, would share the memory of a tensor or an array."""
        result = func(*args, **kwargs | {"device": CPU} if to_card else kwargs)
        if isinstance(result, Tensor) and (storage := storage_of(result)) is not None:
            is_shared = any(storage is other for other in given) or not storage.resizable()
            if is_shared and holds(storage) != to_card:
                return _Copy.apply(result, to_card)
        if to_card:
            _mark_new(result, given)
        return result

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """For the program's own code, called from inside torch."""
        calls, _depth.calls = _depth.calls, 0
        try:
            with nullcontext() if self in torch.overrides._get_current_function_mode_stack() else self:
                yield
        finally:
            _depth.calls = calls


class Propagation(TorchDispatchMode):  # type: ignore[misc]
    """Marks what torch's C++ makes on its own: in a backward pass, and round a custom operator."""

    supports_higher_order_operators = True

    def __init__(self, mode: OnCard) -> None:
        super().__init__()
        self.mode = mode

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, marks = kwargs or {}, not _depth.calls
        with torch._C.DisableTorchFunction():
            storages = [storage_of(tensor) for tensor in _tensors(kwargs.values(), _tensors(args, []))]
        on_card = any(map(holds, storages))
        if on_card and _is_custom(func):
            key = torch._C.DispatchKey.CUDA
            key = key if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key) else torch._C.DispatchKey.CPU
            with self.mode.resumed():
                return func._handle.redispatch_boxed(torch._C.DispatchKeySet(key), *args, **kwargs)
        with torch._C.DisableTorchFunction():
            result = self.mode.watcher.operator(func, args, kwargs) if on_card else func(*args, **kwargs)
            if marks and (on_card or not storages):
                _mark_new(result, storages)
        return result


def _is_custom(func: Any) -> bool:
    if isinstance(func, torch._ops.OpOverloadPacket):
        return not func._qualified_op_name.startswith(("aten::", "prim::", "prims::", "profiler::"))
    return isinstance(func, torch._ops.OpOverload) and _is_custom(func.overloadpacket)


def _require_one_device(func: Any, tensors: list[Any]) -> None:
    if _takes_one_device(getattr(func, "__name__", "")) and any(t.dim() and not is_on_card(t) for t in tensors):
        raise RunError("Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!")


@cache
def _takes_one_device(name: str) -> bool:
    name = name.removeprefix("__").removesuffix("__") if name.startswith("__") else name
    if name.removesuffix("_") in _ONE_DEVICE.split():
        return True
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    if not isinstance(packet, torch._ops.OpOverloadPacket) or (name.startswith("copy") and name != "copysign"):
        return False
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


# What a tensor on the card answers, where that is not what a CPU tensor would. NotImplemented leaves it to torch.

Handler = Callable[..., Any]
_SPECIAL: dict[Any, Handler] = {}


def _handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _SPECIAL.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _answers(function: Any, answer: object) -> None:
    _SPECIAL[function] = lambda mode, tensor: answer if is_on_card(tensor) else NotImplemented


_answers(Tensor.device.__get__, CARD)
_answers(Tensor.is_cuda.__get__, True)
_answers(Tensor.is_cpu.__get__, False)
_answers(Tensor.get_device, 0)
_answers(torch.get_device, 0)


@_handles(torch.device)
def _device_by_number(mode: OnCard, *args: Any, **kwargs: Any) -> Any:
    return torch.device("cuda", args[0]) if args and isinstance(args[0], int) else NotImplemented


@_handles(Tensor.data_ptr, getattr(Tensor, "const_data_ptr", Tensor.data_ptr))
def _data_ptr(mode: OnCard, tensor: Any) -> Any:
    return address_of(mode.installation.session.device, tensor) if is_reachable(tensor) else NotImplemented


@_handles(Tensor.cuda)
def _cuda(mode: OnCard, tensor: Any, device: Any = None, non_blocking: bool = False, **format: Any) -> Any:
    if device is not None and not is_card(device):
        raise InputError(f"Invalid device, must be cuda device, not {device}")
    return _moved(mode, tensor, True, tensor.dtype, non_blocking, **format)


@_handles(Tensor.cpu)
def _cpu(mode: OnCard, tensor: Any, **format: Any) -> Any:
    return _moved(mode, tensor, False, tensor.dtype, **format) if is_on_card(tensor) else NotImplemented


@_handles(Tensor.to)
def _to(mode: OnCard, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    other = kwargs.get("tensor", args[0] if args else None)
    if isinstance(other, Tensor):
        device, rest = CARD if is_on_card(other) else other.device, (other.dtype, *args[1:])
    elif args and not isinstance(other, torch.dtype):
        device, rest = other, args[1:]
    else:
        device, rest = kwargs.get("device"), args
    if device is None or not (is_card(device) or (is_on_card(tensor) and torch.device(device).type == "cpu")):
        return NotImplemented
    options = {name: value for name, value in kwargs.items() if name not in ("device", "tensor")}
    dtype = (rest[0] if rest else options.pop("dtype", None)) or tensor.dtype
    return _moved(mode, tensor, is_card(device), dtype, *rest[1:], **options)


@_handles(Tensor.type_as)
def _type_as(mode: OnCard, tensor: Any, other: Any) -> Any:
    return _to(mode, tensor, other)


@_handles(Tensor.type)
def _type(mode: OnCard, tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return tensor.type().replace("torch.", "torch.cuda.") if is_on_card(tensor) else NotImplemented
    if isinstance(dtype, torch.dtype):
        return NotImplemented
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    return _moved(mode, tensor, ".cuda." in name, getattr(torch, name.rpartition(".")[2]).dtype)


@_handles(Tensor.pin_memory)
def _pin_memory(mode: OnCard, tensor: Any, device: Any = None) -> Any:
    if is_on_card(tensor):
        raise RunError("cannot pin a tensor on cuda:0: only dense CPU tensors can be pinned")
    if not _is_pinned(mode, tensor):
        tensor = tensor.clone()
        put_on_card(storage_of(tensor), is_pinned=True)
    return tensor


@_handles(Tensor.is_pinned)
def _is_pinned(mode: OnCard, tensor: Any, device: Any = None) -> bool:
    mark = mark_of(storage_of(tensor))
    return mark is not None and mark.is_pinned


@_handles(Tensor.share_memory_)
def _share_memory(mode: OnCard, tensor: Any) -> Any:
    """The CPU's would move it, from under the pointers to it."""
    return tensor if is_on_card(tensor) else NotImplemented


@_handles(Tensor.__getitem__, Tensor.__setitem__)
def _index(mode: OnCard, tensor: Any, index: Any, *value: Any) -> Any:
    by_card = any(is_on_card(each) and each.dim() for each in _tensors((index,), []))
    if by_card and type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and not is_on_card(tensor):
        raise RunError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    return NotImplemented


def _keeps_lengths_on_host(function: Any) -> None:
    @_handles(function)
    def call(mode: OnCard, data: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_on_card(data):
            return NotImplemented
        result, lengths = function(data, *args, **kwargs)
        put_on_card(storage_of(result))
        return result, lengths


_keeps_lengths_on_host(torch._pack_padded_sequence)
_keeps_lengths_on_host(torch._pad_packed_sequence)


@_handles(Tensor.numpy, Tensor.__array__)
def _numpy(mode: OnCard, tensor: Any, *args: Any, force: bool = False, **kwargs: Any) -> Any:
    if not is_on_card(tensor):
        return NotImplemented
    if not force:
        raise InputTypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it first.")
    return tensor.numpy(force=True).copy()


@_handles(Tensor.__dlpack__, Tensor.__dlpack_device__)
def _dlpack(mode: OnCard, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if is_on_card(tensor):
        raise UnsupportedError("DLPack is not provided for a tensor on lanewise's simulated card; pass tensor.cpu()")
    return NotImplemented


@_handles(Tensor.__repr__)
def _repr(mode: OnCard, tensor: Any, **kwargs: Any) -> Any:
    if not is_on_card(tensor):
        return NotImplemented
    with mode.resumed():
        return torch._tensor_str._str(tensor, **kwargs)
