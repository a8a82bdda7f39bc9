"""On a card, torch sums 16-bit floats in float32 and rounds once. Some of its CPU operators round as they go."""

from __future__ import annotations

from typing import Any

import torch

_NARROW = (torch.float16, torch.bfloat16)
# The products are here for speed too: few CPUs have 16-bit arithmetic.
_NAMES = (
    "layer_norm group_norm embedding softmax log_softmax cross_entropy nll_loss scaled_dot_product_attention "
    "matmul __matmul__ mm bmm addmm baddbmm linear einsum conv1d conv2d conv3d"
)
_SUMMING = frozenset(_NAMES.split())


def call_widened(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A backward pass then sums in float32 too. Operands of mixed types are left for torch to judge."""
    if getattr(func, "__name__", None) not in _SUMMING or kwargs.get("out") is not None or kwargs.get("max_norm"):
        return func(*args, **kwargs)
    values = (*args, *kwargs.values())
    types = {value.dtype for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()}
    types |= {None for value in values if isinstance(value, torch.dtype)}
    if len(types) != 1 or (narrow := types.pop()) not in _NARROW or torch.is_autocast_enabled("cpu"):
        return func(*args, **kwargs)

    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype == narrow else value

    return func(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()}).to(narrow)
