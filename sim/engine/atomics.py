"""Atomic updates, applied lane after lane."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.numerics import floats
from lanewise.sim.numerics.compiled import compiled
from lanewise.specs.types import ElementType

from .memory import ABSENT, peek, poke

# Who does the arithmetic. For shared memory, ptxas puts an ordinary add in a loop, with the old value as its second
# operand unless the other is a constant. An atomic in global memory flushes f32 subnormals; a bulk reduction keeps
# them, although the ISA says otherwise.
Unit = Literal["shared", "shared, constant", "global", "bulk"]
OPERATIONS = ("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec")
_ADD, _MIN, _MAX, _AND, _OR, _XOR, _EXCH, _CAS, _INC, _DEC = range(len(OPERATIONS))


def combine(operation: str, type: ElementType, old: Array, b: Array, c: Array, unit: Unit) -> Array:
    """What memory holds after one update."""
    if type.name == "f64" and unit in ("global", "bulk"):  # a NaN passes through untouched, even a signalling one
        return np.where(np.isnan(b), b, np.where(np.isnan(old), old, floats.add(b, old, type)))
    if type.kind == "float":
        if operation == "add":
            first, second = (old, b) if unit == "shared, constant" else (b, old)  # of two f64 NaNs, the second wins
            return floats.add(first, second, type, ftz=type.name == "f32" and unit == "global")
        return (floats.minimum if operation == "min" else floats.maximum)(old, b, type)
    match operation:
        case "exch":
            return b
        case "cas":
            return np.where(old == b, c, old)
        case "inc":
            return np.where(old >= b, 0, old + 1)
        case "dec":
            return np.where((old == 0) | (old > b), b, old - 1)
    functions = {"add": np.add, "min": np.minimum, "max": np.maximum}
    return (functions.get(operation) or getattr(np, f"bitwise_{operation}"))(old, b)


def update_reference(
    data: Array, offsets: Array, operation: str, type: ElementType, b: Array, c: Array, unit: Unit
) -> tuple[Array, bool]:
    """Each lane's old value, and whether memory changed. In each round, every address serves its next lane."""
    found, changed = np.zeros(offsets.size, type.carrier), False
    lanes = np.flatnonzero(offsets != ABSENT)
    lanes = lanes[np.argsort(offsets[lanes], kind="stable")]
    turns = np.arange(lanes.size) - np.searchsorted(offsets[lanes], offsets[lanes])
    for served in np.split(lanes[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1]):
        places = offsets[served, None] + np.arange(type.size)
        before = data[places]
        found[served] = before.view(type.carrier)[:, 0]
        after = combine(operation, type, found[served], b[served], c[served], unit)
        data[places] = np.ascontiguousarray(after).view(np.uint8).reshape(-1, type.size)
        changed |= bool((data[places] != before).any())
    return found, changed


def update(
    data: Array, offsets: Array, operation: str, type: ElementType, b: Array, c: Array, unit: Unit
) -> tuple[Array, bool]:
    """As `update_reference`, which takes a round for each lane when all of them share an address."""
    found = np.zeros(offsets.size, type.carrier)
    if type.kind != "float" and type.bits in (32, 64):
        flip = type.raw.type(1 << type.bits - 1 if type.kind == "signed" else 0)
        words = (values.view(type.raw) for values in (b, c, found))
        return found, _update_integers(data, offsets, OPERATIONS.index(operation), flip, *words)
    if type.name == "f32":
        return found, _add_floats(data, offsets, np.float32(2.0**-126 if unit == "global" else 0), b, found)
    return update_reference(data, offsets, operation, type, b, c, unit)


@compiled
def _update_integers(data: Array, offsets: Array, code: int, flip: int, b: Array, c: Array, found: Array) -> bool:
    changed, new = False, np.empty(1, b.dtype)  # storing in `new` wraps a result to the word
    for lane in range(offsets.size):
        if offsets[lane] == ABSENT:
            continue
        old, value = peek(data, offsets[lane], b), b[lane]
        found[lane] = new[0] = old
        if code == _ADD:
            new[0] += value
        elif code in (_MIN, _MAX):
            new[0] = value if ((value ^ flip) < (old ^ flip)) == (code == _MIN) else old
        elif code == _AND:
            new[0] &= value
        elif code == _OR:
            new[0] |= value
        elif code == _XOR:
            new[0] ^= value
        elif code == _EXCH:
            new[0] = value
        elif code == _CAS:
            new[0] = c[lane] if old == value else old
        elif code == _INC:
            new[0] = 0 if old >= value else np.int64(old) + 1
        else:
            new[0] = np.int64(value) if old == 0 or old > value else np.int64(old) - 1
        changed |= new[0] != old
        poke(data, offsets[lane], new[0])
    return changed


@compiled
def _add_floats(data: Array, offsets: Array, least: float, b: Array, found: Array) -> bool:
    """Magnitudes below `least` become zeros of their own sign."""
    changed, bits, zero = False, found.view(np.uint32), np.float32(0)
    for lane in range(offsets.size):
        if offsets[lane] == ABSENT:
            continue
        found[lane] = peek(data, offsets[lane], b)
        old, value = found[lane], b[lane]
        total = (old * zero if abs(old) < least else old) + (value * zero if abs(value) < least else value)
        if total != total:
            poke(data, offsets[lane], np.uint32(0x7FFFFFFF))
        else:
            poke(data, offsets[lane], total * zero if abs(total) < least else total)
        changed |= peek(data, offsets[lane], bits) != bits[lane]
    return changed
