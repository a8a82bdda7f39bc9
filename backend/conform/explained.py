"""Differences that come from ptxas's handling of constants, and are not modelled. They are counted, and do not fail."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy import ndarray as Array

from ...sim.numerics.formats import is_nan
from ...sim.numerics.integers import elements
from .bench import Probe
from .spelling import type_of

_EVERY_LANE = np.ones(1, bool)


def explain(probe: Probe, ours: Array, theirs: Array) -> Iterator[tuple[str, Array]]:
    """Each cause that applies to this instruction, with the lanes that it covers."""
    op, result = probe.op, type_of(probe.form.results[0], probe.op).element
    constants = [bits if isinstance(bits, int) else None for _, bits in probe.operands]
    if all(bits is None for bits in constants):
        return
    last = constants[-1]
    if result.kind == "float" and op.opcode not in ("mov", "selp", "slct", "copysign"):
        x, y = elements(ours, result.raw), elements(theirs, result.raw)
        yield (
            "a different NaN, as ptxas folds or swaps constant operands",
            ((x == y) | is_nan(x, result) & is_nan(y, result)).all(-1),
        )
    if op.opcode in ("shl", "shr") and op.type.bits == 16 and last is not None and last > 0xFFFF:
        yield "ptxas cuts the constant count of a 16-bit shift to 16 bits", _EVERY_LANE
    if op.opcode == "madc" and op.half == "hi" and op.type.bits == 64 and last == 0:
        yield "ptxas miscompiles a 64-bit madc.hi whose carry it knows to be 0", _EVERY_LANE
    if op.spelling == "slct.s32.s32" and last is not None and (last < 2**31) != (np.uint32(last).view(np.float32) >= 0):
        yield "ptxas reads the constant selector of slct.s32.s32 as a float", _EVERY_LANE
