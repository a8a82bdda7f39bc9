"""Raw bits as typed values."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from lanewise.ptx import flow, ir
from lanewise.sim.program.steps import Routine, Step
from lanewise.specs.errors import InputTypeError
from lanewise.specs.types import TYPES, ElementType

_NARROW = {"s4": np.dtype(ml_dtypes.int4), "u4": np.dtype(ml_dtypes.uint4)}
# What the formats that have no dtype of their own are shown as, in a matrix.
_SMALL_FLOATS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
    "ue4m3": ml_dtypes.float8_e4m3fn,
}
_MATRIX_ROLES = {"a": "atype", "b": "btype", "c": "ctype", "d": "dtype"}


def dtype_of(element: ElementType) -> np.dtype:
    """Of one element, in an array on the host. Untyped bits are unsigned."""
    element = element.element
    if element.bits == 128:
        return np.dtype(np.uint64)
    return _NARROW.get(element.name) or element.dtype or element.raw


def as_elements(bits: np.ndarray, element: ElementType) -> np.ndarray:
    """The values of raw elements. The spare bits in a small one's byte are ignored, as an instruction ignores them."""
    if dtype := _SMALL_FLOATS.get(element.name):
        width = element.exponent_bits + element.fraction_bits + (not element.name.startswith("u"))
        return (bits & (1 << width) - 1).view(dtype)
    return bits.view(dtype_of(element))


def named_dtype(given: Any) -> np.dtype:
    """From a PTX type's name, or from anything that numpy takes as a dtype."""
    if isinstance(given, str) and (element := TYPES.get(given.removeprefix("."))):
        dtype = dtype_of(element) if element.bits >= 8 or element.kind == "pred" else None
    else:
        try:
            dtype = np.dtype(given)
        except (TypeError, ValueError):
            dtype = None
    if dtype is None or dtype.hasobject or dtype.itemsize not in (1, 2, 4, 8) or dtype in _NARROW.values():
        raise InputTypeError(f"{given!r} is not a type of whole bytes; write one like 'f32', 'bf16x2' or np.int32")
    return dtype


def split(words: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Words as values of `dtype`. Several to a word get a last axis, the lowest first."""
    values = np.ascontiguousarray(words[..., None]).view(dtype)
    return values[..., 0] if values.shape[-1] == 1 else values


def masked(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A new array: a masked one if some values are not known. `known` covers the leading axes."""
    if known.all():
        return values.copy()
    hidden = np.broadcast_to(~known.reshape(known.shape + (1,) * (values.ndim - known.ndim)), values.shape)
    return np.ma.masked_array(values.copy(), hidden.copy(), fill_value=values.dtype.type(0))


@lru_cache(maxsize=16)
def _register_types(routine: Routine) -> list[ElementType]:
    """For each slot, its declared type; or for untyped bits, as compilers declare most, the type that it is used as."""
    steps = routine.steps
    types = {slot: register.type for slot, register in enumerate(routine.registers) if register.type.kind != "bits"}
    for results in (True, False):
        for step in steps:
            for slot, element in _uses(step, results):
                types.setdefault(slot, element)
    moves = [step for step in steps if (step.effects.moves or step.effects.selects) and len(step.writes) == 1]
    for step in (*moves, *reversed(moves)):
        bits = routine.registers[step.writes[0]].type.bits
        slots = [*step.writes, *(slot for read in step.reads.values() for slot in read)]
        alike = [slot for slot in slots if routine.registers[slot].type.bits == bits]
        for element in [types[slot] for slot in alike if slot in types][:1]:
            types |= {slot: element for slot in alike if slot not in types}
    return [types.get(slot, register.type) for slot, register in enumerate(routine.registers)]


def written_types(step: Step) -> dict[int, ElementType]:
    """The type of what an instruction puts in each slot. A register of untyped bits may serve for several in turn."""
    usual, own = _register_types(step.routine), dict(_uses(step, results=True))
    types = {slot: usual[slot] for slot in step.writes}
    return types | {slot: t for slot, t in own.items() if step.routine.registers[slot].type.kind == "bits"}


def _uses(step: Step, results: bool) -> Iterator[tuple[int, ElementType]]:
    """The type that an instruction gives to each register that it writes, or reads, where that fills the register."""
    is_product = step.effects.multiplies and step.op.atype is not None
    written = {role.name: step.writes for role in step.form.results[:1]}
    for role in step.form.results[:1] if results else step.form.sources:
        if role.mark not in ("", "@"):
            continue
        if is_product and role.type != "b64" and role.name in _MATRIX_ROLES:
            element = getattr(step.op, _MATRIX_ROLES[role.name])
        else:
            element = role.type_in(step.op)
        if not isinstance(element, ElementType) or element.kind == "bits" or element.element.name in _SMALL_FLOATS:
            continue
        for slot in (written if results else step.reads).get(role.name, ()):
            bits = step.routine.registers[slot].type.bits
            if element.bits == bits or (is_product and 8 <= element.bits < bits):
                yield slot, element


def stored_type(step: Step) -> ElementType | None:
    """What the words that an instruction writes to memory are, if it or its registers say."""
    element = step.op.type
    if element is None or element.kind != "bits":
        return element
    types = _register_types(step.routine)
    operands = [operand for operand in step.instruction.operands if not isinstance(operand, ir.Address)]
    registers = [leaf for operand in operands for leaf in flow.leaves(operand) if isinstance(leaf, ir.Register)]
    found = {types[step.routine.slot(register)] for register in registers}
    return found.pop() if len(found) == 1 and registers[0].type.bits == element.bits else element
