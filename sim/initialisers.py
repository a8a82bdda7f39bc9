"""The bytes with which a variable starts."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lanewise.ptx import ir
from lanewise.specs.errors import InputError

from .address_map import window_start
from .isa.literals import OperandMismatch, constant

# The state space of a name (None for a function) and its address there, or None if it has none.
Locate = Callable[[str], tuple[str | None, int] | None]


def initial_bytes(variable: ir.Variable, locate: Locate) -> np.ndarray:
    try:
        items = [constant(_literal(item, locate), variable.type).tobytes() for item in variable.initialiser or ()]
    except OperandMismatch as error:
        raise InputError(f"in the initialiser of {variable.name}: {error}") from None
    given = np.frombuffer(b"".join(items), np.uint8)[: variable.size]
    data = np.zeros(variable.size, np.uint8)
    data[: given.size] = given
    return data


def _literal(item: ir.Immediate | ir.Symbol, locate: Locate) -> ir.Immediate:
    if isinstance(item, ir.Immediate):
        return item
    if not (found := locate(item.name)):
        raise OperandMismatch(f"{item.name} has no address that lanewise models")
    space, address = found
    if item.generic and space not in (None, "global"):
        address += window_start(str(space))
    address += item.offset
    return ir.Immediate(address if item.byte is None else address >> 8 * item.byte & 0xFF)
