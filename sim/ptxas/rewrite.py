"""The pass that applies them all."""

from __future__ import annotations

from lanewise.ptx.ir import Function

from .contraction import Fused, contract
from .folding import fold
from .signs import merge_signs


def as_assembled(function: Function, fmad: bool) -> tuple[Function, Fused]:
    """The function with every change by ptxas that shows in the bits, and the (mul, add) pairs that it fused."""
    function = merge_signs(fold(function))
    return contract(function) if fmad else (function, [])
