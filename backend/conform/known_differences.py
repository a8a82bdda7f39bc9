"""Differences that ptxas causes, and that are not modelled. They are counted, and do not fail."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.isa.table import Op
from lanewise.sim.numerics.formats import is_nan
from lanewise.sim.numerics.integers import elements

from .kernel_builder import Probe

_EVERY_LANE = np.ones(1, bool)


def loses_its_guard(op: Op) -> bool:
    """Whether ptxas 13.0 lets this instruction write to lanes whose guard is false."""
    return op.opcode == "testp" or (op.opcode == "set" and (op.dtype.kind == "float" or op.type.bits == 16))


def explain(probe: Probe, ours: Array, theirs: Array) -> Iterator[tuple[str, Array]]:
    """Each cause that applies to this instruction, with the lanes that it covers."""
    if probe.form.is_effect:
        return
    op, result = probe.op, probe.form.results[0].type_in(probe.op).element
    if probe.skipped is not None and loses_its_guard(op):
        yield "ptxas loses the instruction's guard", probe.skipped
    constants = [bits if isinstance(bits, int) else None for _, bits in probe.operands]
    last = constants[-1] if constants else None
    is_rewritten = any(bits is not None for bits in constants) or (
        probe.skipped is not None and op.opcode in ("abs", "neg")
    )
    if is_rewritten and result.kind == "float" and op.opcode not in ("mov", "selp", "slct", "copysign"):
        x, y = elements(ours, result.raw), elements(theirs, result.raw)
        yield (
            "a different NaN, as ptxas folds a constant, or merges abs or neg with a guard",
            ((x == y) | is_nan(x, result) & is_nan(y, result)).all(-1),
        )
    if op.opcode in ("shl", "shr") and op.type.bits == 16 and last is not None and last > 0xFFFF:
        yield "ptxas cuts the constant count of a 16-bit shift to 16 bits", _EVERY_LANE
    if op.opcode == "madc" and op.half == "hi" and op.type.bits == 64 and last == 0:
        yield "ptxas miscompiles a 64-bit madc.hi whose carry it knows to be 0", _EVERY_LANE
    if op.spelling == "slct.s32.s32" and last is not None and (last < 2**31) != (np.uint32(last).view(np.float32) >= 0):
        yield "ptxas reads the constant selector of slct.s32.s32 as a float", _EVERY_LANE
