"""On a card, torch sums 16-bit floats in float32, and long rows as a tree. Some of its CPU operators round more."""

from __future__ import annotations

from typing import Any

import torch

_HALVES = dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_ROWS = ("softmax", "log_softmax", "cross_entropy", "nll_loss", "layer_norm", "group_norm")
_OTHERS = "embedding scaled_dot_product_attention matmul __matmul__ linear einsum"
# For each operator, the types to widen. Products gain speed too, as few CPUs have 16-bit arithmetic.
_WIDER = {
    **dict.fromkeys((*_PRODUCTS, *_OTHERS.split(), "conv1d", "conv2d", "conv3d"), _HALVES),
    **dict.fromkeys(_ROWS, _HALVES | {torch.float32: torch.float64}),
}


def call_widened(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A backward pass is then widened too. Operands of mixed types are left for torch to judge."""
    name = getattr(func, "__name__", None)
    if name not in _WIDER:
        return func(*args, **kwargs)
    if name in _PRODUCTS and isinstance(args[-1] if args else None, torch.dtype):
        args, kwargs = args[:-1], kwargs | {"out_dtype": args[-1]}
    options = {key: value for key, value in kwargs.items() if key not in ("out", "out_dtype")}
    values, asked = (*args, *options.values()), kwargs.get("out_dtype")  # which only a card's products take
    types = {value.dtype for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()}
    names_type = any(isinstance(value, torch.dtype) for value in values)
    is_plain = len(types) == 1 and not (names_type or kwargs.get("max_norm") or torch.is_autocast_enabled("cpu"))
    if not (asked or (is_plain and types <= _WIDER[name].keys())):
        return func(*args, **kwargs)

    def widened(value: Any) -> Any:
        return value.to(_WIDER[name].get(value.dtype, value.dtype)) if isinstance(value, torch.Tensor) else value

    result = func(*map(widened, args), **{key: widened(value) for key, value in options.items()})
    result, out = result.to(asked or types.pop()), kwargs.get("out")
    return result if out is None else out.resize_(result.shape).copy_(result)
