"""The thread level's functions of scalars, applied to every element of tiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lanewise.lang.values import arithmetic, elementary
from lanewise.lang.values.scalar import Scalar

from .tiles import elementwise


def _lifted(function: Callable[..., Scalar]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        return elementwise(function, *operands)

    apply.__name__, apply.__qualname__, apply.__doc__ = function.__name__, function.__name__, function.__doc__
    return apply


where, fma = _lifted(arithmetic.where), _lifted(arithmetic.fma)
minimum, maximum = _lifted(arithmetic.minimum), _lifted(arithmetic.maximum)
absolute, power = _lifted(arithmetic.absolute), _lifted(arithmetic.power)
exp, exp2, log, log2 = map(_lifted, (elementary.exp, elementary.exp2, elementary.log, elementary.log2))
sqrt, rsqrt, tanh = map(_lifted, (elementary.sqrt, elementary.rsqrt, elementary.tanh))
sin, cos = map(_lifted, (elementary.sin, elementary.cos))
floor, ceil, isnan = map(_lifted, (elementary.floor, elementary.ceil, elementary.isnan))
