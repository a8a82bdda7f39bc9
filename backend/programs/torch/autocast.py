"""Autocast for CUDA. The operators run on the CPU, so the CPU's autocast stands in, and is taught CUDA's rules."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._pytree import tree_leaves, tree_map

# The operators that a card casts and the CPU does not, from torch's ATen/autocast_mode.h.
_TO_HALF = "addmv addr einsum mv chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"
_TO_FLOAT = (
    "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm "
    "native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity nll_loss dist pdist renorm "
    "logsumexp upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d upsample_bicubic2d softmax log_softmax cumprod cumsum sum norm linalg_vector_norm"
)
_TO_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot index_put tensordot scatter_add"

_CPU_AUTOCAST = torch._C.DispatchKeySet(DispatchKey.AutocastCPU)
_is_enabled = torch.is_autocast_enabled


class _Own(threading.local):
    settings: tuple[bool, Any] | None = None  # the program's for the CPU, while CUDA's take their place


def install() -> None:
    own, set_enabled, set_dtype = _Own(), torch.set_autocast_enabled, torch.set_autocast_dtype

    def followed(setter: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            setter(*args)
            if isinstance(args[0], str) and args[0] != "cuda":
                return
            if _is_enabled("cuda"):
                _add_cudas_rules()
                own.settings = own.settings or (_is_enabled("cpu"), torch.get_autocast_dtype("cpu"))
                set_enabled("cpu", True)
                set_dtype("cpu", torch.get_autocast_dtype("cuda"))
            elif own.settings:
                set_enabled("cpu", own.settings[0])
                set_dtype("cpu", own.settings[1])
                own.settings = None

        return call

    torch.set_autocast_enabled, torch.set_autocast_dtype = followed(set_enabled), followed(set_dtype)


def autocast_for(on_card: bool) -> AbstractContextManager[Any]:
    """Keeps one side's autocast from the other side's tensors."""
    is_other = _is_enabled("cpu") and _is_enabled("cuda") != on_card
    return torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST) if is_other else nullcontext()


@cache
def _add_cudas_rules() -> Any:
    """They last as long as the library that this returns."""
    library, has_rule = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    for names, choose in ((_TO_HALF, _half), (_TO_FLOAT, _float), (_TO_WIDEST, _widest)):
        for packet in (getattr(torch.ops.aten, name) for name in names.split()):
            for operator in (getattr(packet, overload) for overload in packet.overloads()):
                name = operator.name()
                if torch._C._dispatch_has_kernel(name) and (
                    has_rule(name, DispatchKey.AutocastCUDA) and not has_rule(name, DispatchKey.AutocastCPU)
                ):
                    library.impl(operator, partial(_cast_and_call, operator, choose), "AutocastCPU")
    return library


def _cast_and_call(operator: Any, choose: Callable[[list[Any]], Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST):
        if _is_enabled("cuda"):  # or else the program asked for the CPU's own autocast
            dtype = choose([value.dtype for value in tree_leaves((args, kwargs)) if _is_cast(value)])
            args, kwargs = tree_map(lambda value: value.to(dtype) if _is_cast(value) else value, (args, kwargs))
        return operator(*args, **kwargs)


def _is_cast(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _half(types: list[Any]) -> Any:
    return torch.get_autocast_dtype("cuda")


def _float(types: list[Any]) -> Any:
    return torch.float32


def _widest(types: list[Any]) -> Any:
    return torch.float32 if torch.float32 in types else _half(types)
