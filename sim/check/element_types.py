"""Arrays of numpy's default types, which have 8 bytes, given to a kernel that takes them for something narrower."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache

from lanewise.ptx import ir
from lanewise.sim.program.steps import Program, Step

from .dependence import Dependence
from .provenance import Origin, Provenance

_NARROW_FLOATS = {"f32", "tf32", "f16", "f16x2", "bf16", "bf16x2"}


@lru_cache(maxsize=32)
def misread_pointers(program: Program) -> dict[tuple[Origin, str], Step]:
    """For a pointer's address among the parameters and a dtype, an access which shows that it points to no such dtype.

    Compilers load floats as plain bits, copy doubles as vectors of words, and load half of an int64. So an access that
    names no float counts only against a float64, and only in a kernel that does nothing with one.
    """
    provenance, accesses = Provenance(Dependence(program)), defaultdict(list)
    for step in program.steps:
        for access in step.effects.accesses:
            address = step.operands.get(access.role or "")
            if access.may_be_global and isinstance(address, ir.Address):
                for origin in provenance.of(step, address):
                    accesses[origin].append((step, access.size))
    words = {word for step in program.steps for word in step.op.modifiers}
    found = {}
    for origin, own in accesses.items():
        if any(step.op.type and step.op.type.bits == 64 for step, _ in own):
            continue
        for step, size in reversed(own):
            is_narrow_float = not _NARROW_FLOATS.isdisjoint(step.op.modifiers)
            if is_narrow_float:
                found[origin, "int64"] = step
            if is_narrow_float or ("f64" not in words and (size == 4 or words & _NARROW_FLOATS)):
                found[origin, "float64"] = step
    return found
