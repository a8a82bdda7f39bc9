"""The pass that applies them all."""

from __future__ import annotations

from lanewise.ptx.ir import Function
from lanewise.specs.architectures import Architecture

from .contraction import Fused, contract
from .folding import fold
from .narrow_stores import mark_converting_stores
from .signs import merge_signs


def as_assembled(function: Function, fmad: bool, arch: Architecture) -> tuple[Function, Fused]:
    """The function with every change by ptxas that shows in the bits, and the (mul, add) pairs that it fused."""
    if not function.body:
        return function, []
    function = merge_signs(fold(mark_converting_stores(function, arch), arch))
    return contract(function, arch, fmad)
