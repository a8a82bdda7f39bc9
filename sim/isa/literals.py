"""Constants in the PTX, as values of an operand's type."""

from __future__ import annotations

import numpy as np

from lanewise.ptx import ir
from lanewise.specs.types import TYPES, ElementType


class OperandMismatch(Exception):
    """These operands do not fit this form."""


def constant(value: ir.Immediate, element: ElementType) -> np.ndarray:
    """A literal as one value of `element`, in the shape of a uniform register."""
    bits = value.value
    if element.kind == "pred":
        return np.full((1, 1, 1), bits != 0)
    if element.name in ("f32", "f64") and value.float_bits != element.bits:
        number = (
            np.array(bits, f"u{value.float_bits // 8}").view(f"f{value.float_bits // 8}") if value.float_bits else bits
        )
        with np.errstate(all="ignore"):
            return np.full((1, 1, 1), np.array(number).astype(element.carrier))
    if value.float_bits and element.kind != "float" and (element.kind != "bits" or value.float_bits != element.bits):
        if (element.name, value.float_bits) != ("b32", 64):
            raise OperandMismatch(f"a floating-point constant cannot be a .{element}")
        return constant(value, TYPES["f32"]).view(np.uint32)
    data = (bits % (1 << element.bits)).to_bytes(element.size, "little")
    return np.frombuffer(data, element.carrier).reshape(1, 1, 1).copy()
