"""Constants in the PTX, as values of an operand's type."""

from __future__ import annotations

import numpy as np

from lanewise.ptx import ir
from lanewise.ptx.text.constants import as_single
from lanewise.specs.types import ElementType


class OperandMismatch(Exception):
    """These operands do not fit this form."""


def constant(value: ir.Immediate, element: ElementType) -> np.ndarray:
    """A literal as one value of `element`, in the shape of a uniform register.

    ptxas converts a double for an f32, and no other float: the rest give their bits, cut or extended with zeros.
    """
    bits = value.value
    if element.kind == "pred":
        return np.full((1, 1, 1), bits != 0)
    if element.name in ("f32", "f64") and not value.float_bits:
        return np.full((1, 1, 1), np.array(bits).astype(element.carrier))
    if (element.name, value.float_bits) == ("f32", 64):
        bits = as_single(value).value
    if value.float_bits and element.kind != "bits" and element.name not in ("f32", "f64"):
        raise OperandMismatch(f"a floating-point constant cannot be a .{element}")
    data = (bits % (1 << min(element.bits, 64))).to_bytes(element.size, "little")
    return np.frombuffer(data, element.carrier).reshape(1, 1, 1).copy()
